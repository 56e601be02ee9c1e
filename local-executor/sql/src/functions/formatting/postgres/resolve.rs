//! Combines the fields that were read by a template into one time.

use hopgate_types::time::{Nanos, SECOND};
use hopgate_types::{Result, SqlError, SqlState};

use super::print::JULIAN_EPOCH;
use super::template::{Keyword, TemplateField};
use crate::functions::formatting::civil::{Civil, Weeks, days_in_month, days_of, time_of};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum DayNumbering {
    Calendar,
    IsoWeeks,
}

/// As in Postgres, a field that is 0 counts as not given.
#[derive(Debug, Default)]
pub(super) struct TemplateFields {
    pub(super) numbering: Option<DayNumbering>,
    pub(super) offset_sign: Option<i64>,
    bc: i64,
    century: i64,
    year: i64,
    year_digits: u32,
    month: i64,
    week: i64,
    week_of_month: i64,
    day_of_year: i64,
    day: i64,
    /// From 1 for Sunday.
    weekday: i64,
    julian_day: i64,
    has_12_hours: bool,
    pm: i64,
    hour: i64,
    minute: i64,
    second: i64,
    second_of_day: i64,
    millisecond: i64,
    microsecond: i64,
    fraction_digits: Option<u32>,
    offset_hours: i64,
    offset_minutes: i64,
}

pub(crate) struct ResolvedTime {
    pub(crate) wall: Nanos,
    /// The zone's offset, if the text has one.
    pub(crate) offset: Option<Nanos>,
    /// The date, before a fraction of a second is rounded up.
    pub(crate) days: i64,
}

fn overflow(what: &str) -> SqlError {
    SqlState::DatetimeFieldOverflow.error(format!("the {what} is out of range"))
}

impl TemplateFields {
    /// Records a field: a number that took `length` characters, or a name by its position from 1.
    pub(super) fn set(&mut self, keyword: &Keyword, value: i64, length: usize) -> Result<()> {
        let scaled = |digits: usize| value * 10_i64.pow(digits.saturating_sub(length) as u32);
        match keyword.field {
            TemplateField::Meridiem { .. } | TemplateField::Hour12 => self.has_12_hours = true,
            TemplateField::Year(digits) | TemplateField::IsoYear(digits) => self.year_digits = digits,
            TemplateField::YearWithComma => self.year_digits = 4,
            TemplateField::Fraction(digits) => self.fraction_digits = Some(digits),
            TemplateField::OffsetMinutes => self.offset_sign = self.offset_sign.or(Some(1)),
            _ => {}
        }
        let (slot, value) = match keyword.field {
            TemplateField::Era { .. } => (&mut self.bc, value - 1),
            TemplateField::Century => (&mut self.century, value),
            TemplateField::Year(..4) | TemplateField::IsoYear(..4) if length < 4 => {
                (&mut self.year, year_near_2020(value))
            }
            TemplateField::Year(_) | TemplateField::IsoYear(_) | TemplateField::YearWithComma => {
                (&mut self.year, value)
            }
            TemplateField::Month
            | TemplateField::MonthName
            | TemplateField::ShortMonthName
            | TemplateField::RomanMonth => (&mut self.month, value),
            TemplateField::WeekOfYear | TemplateField::IsoWeek => (&mut self.week, value),
            TemplateField::WeekOfMonth => (&mut self.week_of_month, value),
            TemplateField::DayOfYear | TemplateField::IsoDayOfYear => (&mut self.day_of_year, value),
            TemplateField::Day => (&mut self.day, value),
            TemplateField::Weekday | TemplateField::WeekdayName | TemplateField::ShortWeekdayName => {
                (&mut self.weekday, value)
            }
            TemplateField::IsoWeekday => (&mut self.weekday, if value >= 7 { 1 } else { value + 1 }),
            TemplateField::JulianDay => (&mut self.julian_day, value),
            TemplateField::Meridiem { .. } => (&mut self.pm, value - 1),
            TemplateField::Hour12 | TemplateField::Hour24 => (&mut self.hour, value),
            TemplateField::Minute => (&mut self.minute, value),
            TemplateField::Second => (&mut self.second, value),
            TemplateField::SecondOfDay => (&mut self.second_of_day, value),
            TemplateField::Millisecond => (&mut self.millisecond, scaled(3)),
            TemplateField::Microsecond | TemplateField::Fraction(_) => (&mut self.microsecond, scaled(6)),
            TemplateField::OffsetHours => (&mut self.offset_hours, value),
            TemplateField::OffsetMinutes => (&mut self.offset_minutes, value),
            TemplateField::Quarter | TemplateField::ZoneName | TemplateField::Offset | TemplateField::Exact => {
                return Ok(());
            }
        };
        if *slot != 0 && *slot != value {
            let message = format!("the template has the field {} twice, with different values", keyword.name);
            return Err(SqlState::InvalidDatetimeFormat.error(message));
        }
        *slot = value;
        Ok(())
    }

    pub(super) fn resolve(&self) -> Result<ResolvedTime> {
        let (hour, days) = (self.hour()?, self.days()?);
        let minute = given(self.minute).unwrap_or(self.second_of_day / 60 % 60);
        let second = given(self.second).unwrap_or(self.second_of_day % 60);
        let micros = self.millisecond * 1000 + self.microsecond;
        let fits = |(value, end): (i64, i64)| (0..end).contains(&value);
        if ![(hour, 24), (minute, 60), (second, 60), (micros, 1_000_000)].into_iter().all(fits) {
            return Err(overflow("time of day"));
        }
        if !fits((self.offset_hours, 16)) || !fits((self.offset_minutes, 60)) {
            return Err(overflow("zone's offset"));
        }
        let offset =
            self.offset_sign.map(|sign| Nanos::from(sign) * time_of(0, self.offset_hours, self.offset_minutes, 0));
        // Postgres counts from 2000, and rounds a half away from there.
        let step = 10_i64.pow(6 - self.fraction_digits.unwrap_or(6));
        let half = if days < days_of(2000, 1, 1) { (step - 1) / 2 } else { step / 2 };
        let fraction = Nanos::from((micros + half) / step * step) * (SECOND / 1_000_000);
        Ok(ResolvedTime { wall: time_of(days, hour, minute, second) + fraction, offset, days })
    }

    fn hour(&self) -> Result<i64> {
        let hour = given(self.hour).unwrap_or(self.second_of_day / 3600);
        match (self.has_12_hours, hour) {
            (false, _) => Ok(hour),
            (true, 1..=12) => Ok(hour % 12 + self.pm * 12),
            (true, _) => Err(SqlState::InvalidDatetimeFormat
                .error(format!("a 12-hour clock has no hour {hour}"))
                .with_detail("HH is the hour from 1 to 12, and HH24 that from 0 to 23.")),
        }
    }

    fn year(&self) -> Option<i64> {
        let signed = |value: i64| if self.bc != 0 { -value } else { value };
        let century = signed(self.century);
        if century != 0 && (self.year == 0 || self.year_digits <= 2) {
            let start = if century > 0 { (century - 1) * 100 + 1 } else { century * 100 + 1 };
            return Some(match (self.year, self.year % 100, century > 0) {
                (0, ..) | (_, 0, false) => start,
                (_, 0, true) => start + 99,
                (_, years, true) => start + years - 1,
                (_, years, false) => start + 100 - years,
            });
        }
        given(signed(self.year)).map(|year| year + i64::from(year < 0))
    }

    /// The date in days since 1970. Missing fields default to January 1 of 1 BC.
    fn days(&self) -> Result<i64> {
        let is_iso = self.numbering == Some(DayNumbering::IsoWeeks);
        let date_of = |days| {
            let date = Civil::on(days, 0);
            (Some(date.year), Some(date.month), Some(date.day))
        };
        let (mut year, mut month, mut day) = match given(self.julian_day) {
            Some(julian) => date_of(julian - JULIAN_EPOCH),
            None => (self.year(), None, None),
        };
        let mut day_of_year = given(self.day_of_year);
        match given(self.week) {
            Some(week) if is_iso => {
                let into_week = given(self.weekday).map_or(0, |weekday| if weekday > 1 { weekday - 2 } else { 6 });
                (year, month, day) = date_of(Weeks::Iso.start(year.unwrap_or(0)) + (week - 1) * 7 + into_week);
            }
            Some(week) => day_of_year = Some((week - 1) * 7 + 1),
            None => {}
        }
        day = given(self.week_of_month).map(|week| (week - 1) * 7 + 1).or(given(self.day)).or(day);
        month = given(self.month).or(month);

        let is_open = |field: Option<i64>| field.is_none_or(|value| value <= 1);
        if let Some(day_of_year) = day_of_year.filter(|_| is_open(month) || is_open(day)) {
            let known = year.unwrap_or(0);
            if known == 0 && self.bc == 0 {
                return Err(SqlState::InvalidDatetimeFormat.error("a day or week of the year needs a year"));
            }
            if is_iso {
                (year, month, day) = date_of(Weeks::Iso.start(known) + day_of_year - 1);
            } else {
                let before = |month| days_of(known, month, 1) - days_of(known, 1, 1);
                let found = (1..=12).find(|month| day_of_year <= before(month + 1)).unwrap_or(13);
                month = if is_open(month) { Some(found) } else { month };
                day = if is_open(day) { Some(day_of_year - before(found)) } else { day };
            }
        }

        let last = year.zip(month).map_or(31, |(year, month)| days_in_month(year, month));
        let (year, month, day) = (year.unwrap_or(0), month.unwrap_or(1), day.unwrap_or(1));
        if !(1..=12).contains(&month) || !(1..=last).contains(&day) {
            return Err(overflow("month or day"));
        }
        Some(days_of(year, month, day)).filter(|days| *days >= -JULIAN_EPOCH).ok_or_else(|| overflow("date"))
    }
}

fn given(field: i64) -> Option<i64> {
    (field != 0).then_some(field)
}

/// Completes a year of fewer than four digits.
fn year_near_2020(year: i64) -> i64 {
    year + match year {
        ..70 | 100..520 => 2000,
        70..100 => 1900,
        520..1000 => 1000,
        _ => 0,
    }
}
