//! A wall time split into the fields that patterns show, and the helpers that Postgres's and Java's patterns share.

use std::fmt::Write;

use hopgate_types::time::{DAY, Nanos, SECOND};

pub(super) const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
pub(super) const SHORT_MONTHS: [&str; 12] =
    ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];
pub(super) const WEEKDAYS: [&str; 7] = ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"];
pub(super) const SHORT_WEEKDAYS: [&str; 7] = ["Sun", "Mon", "Tue", "Wed", "Thu", "Fri", "Sat"];

/// Days from 0000-03-01, where a 400-year cycle starts, to 1970-01-01.
const CYCLE_TO_EPOCH: i64 = 719_468;
const DAYS_IN_CYCLE: i64 = 146_097;

/// A time in the proleptic Gregorian calendar, in which the year 0 is 1 BC.
#[derive(Debug, Clone, Copy)]
pub(super) struct Civil {
    /// Days since 1970.
    pub(super) days: i64,
    pub(super) year: i64,
    pub(super) month: i64,
    pub(super) day: i64,
    pub(super) hour: i64,
    pub(super) minute: i64,
    pub(super) second: i64,
    pub(super) nanosecond: i64,
}

impl Civil {
    pub(super) fn of(time: Nanos) -> Self {
        let days = time.div_euclid(DAY);
        Self::on(days as i64, (time - days * DAY) as i64)
    }

    /// The time `nanos` into a day. Its fields have the sign of `nanos`, and the hours may exceed 24, as in an
    /// interval.
    pub(super) fn on(days: i64, nanos: i64) -> Self {
        // Years are counted from March, so that the leap day comes last.
        let shifted = days + CYCLE_TO_EPOCH;
        let in_cycle = shifted.rem_euclid(DAYS_IN_CYCLE);
        let years = (in_cycle - in_cycle / 1460 + in_cycle / 36_524 - in_cycle / 146_096) / 365;
        let in_year = in_cycle - (365 * years + years / 4 - years / 100);
        let months = (5 * in_year + 2) / 153;
        let seconds = nanos / SECOND as i64;
        Self {
            days,
            year: shifted.div_euclid(DAYS_IN_CYCLE) * 400 + years + i64::from(months >= 10),
            month: (months + 2) % 12 + 1,
            day: in_year - (153 * months + 2) / 5 + 1,
            hour: seconds / 3600,
            minute: seconds / 60 % 60,
            second: seconds % 60,
            nanosecond: nanos % SECOND as i64,
        }
    }

    pub(super) fn day_of_year(&self) -> i64 {
        self.days - days_of(self.year, 1, 1) + 1
    }

    pub(super) fn second_of_day(&self) -> i64 {
        self.hour * 3600 + self.minute * 60 + self.second
    }
}

/// Days since 1970. A month or day beyond its range runs on into the next year or month.
pub(super) fn days_of(year: i64, month: i64, day: i64) -> i64 {
    let (year, months) = (year + (month - 3).div_euclid(12), (month - 3).rem_euclid(12));
    let years = year.rem_euclid(400);
    let in_cycle = years * 365 + years / 4 - years / 100 + (153 * months + 2) / 5 + day - 1;
    year.div_euclid(400) * DAYS_IN_CYCLE + in_cycle - CYCLE_TO_EPOCH
}

pub(super) fn days_in_month(year: i64, month: i64) -> i64 {
    days_of(year, month + 1, 1) - days_of(year, month, 1)
}

pub(super) fn time_of(days: i64, hour: i64, minute: i64, second: i64) -> Nanos {
    Nanos::from(days) * DAY + Nanos::from(hour * 3600 + minute * 60 + second) * SECOND
}

/// The day of the week, from 0 for Sunday.
pub(super) fn weekday(days: i64) -> i64 {
    (days + 4).rem_euclid(7)
}

/// The day of the week, from 1 for Monday.
pub(super) fn iso_weekday(days: i64) -> i64 {
    weekday(days - 1) + 1
}

/// The year as it is written beside AD or BC.
pub(super) fn year_of_era(year: i64) -> i64 {
    if year > 0 { year } else { 1 - year }
}

/// How the weeks of a year are numbered.
#[derive(Debug, Clone, Copy)]
pub(super) enum Weeks {
    /// Weeks start on Monday, and the first has January 4.
    Iso,
    /// Weeks start on Sunday, and the first has January 1.
    American,
}

impl Weeks {
    /// The first day of the first week.
    pub(super) fn start(self, year: i64) -> i64 {
        let first = days_of(year, 1, 1);
        match self {
            Self::Iso => first + 4 - iso_weekday(first + 3),
            Self::American => first - weekday(first),
        }
    }

    /// The year that the day's week belongs to.
    pub(super) fn year(self, time: &Civil) -> i64 {
        time.year + i64::from(time.days >= self.start(time.year + 1)) - i64::from(time.days < self.start(time.year))
    }

    /// How many days of the week-numbering year have passed.
    pub(super) fn elapsed(self, time: &Civil) -> i64 {
        time.days - self.start(self.year(time))
    }
}

/// Appends a number with at least `digits` digits after its sign.
pub(super) fn push_number(out: &mut String, value: i64, digits: usize) {
    if digits == 2 && (0..100).contains(&value) {
        return out.extend([value / 10, value % 10].map(|digit| char::from(b'0' + digit as u8)));
    }
    if value < 0 {
        out.push('-');
    }
    let length = value.unsigned_abs().checked_ilog10().unwrap_or(0) as usize + 1;
    out.extend(std::iter::repeat_n('0', digits.saturating_sub(length)));
    // Writing to a String cannot fail.
    let _ = write!(out, "{}", value.unsigned_abs());
}

pub(super) fn leading_digits(text: &str) -> usize {
    text.bytes().take_while(u8::is_ascii_digit).count()
}

/// Takes `prefix` off the text, if it is there.
pub(super) fn take(text: &mut &str, prefix: &str) -> bool {
    text.strip_prefix(prefix).map(|rest| *text = rest).is_some()
}

/// Takes the longest of `names` that the text starts with in any case, and gives its index.
pub(super) fn take_name(text: &mut &str, names: &[&str]) -> Option<i64> {
    let starts = |name: &str| text.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
    let (index, name) = names.iter().enumerate().filter(|(_, name)| starts(name)).max_by_key(|(_, name)| name.len())?;
    *text = &text[name.len()..];
    Some(index as i64)
}
