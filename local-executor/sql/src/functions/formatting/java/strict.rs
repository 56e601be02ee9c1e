//! Reads a time as `DateTimeFormatter` does: the whole text must fit, and its fields must agree with each other.

use hopgate_types::time::{DAY, MILLISECOND, Nanos};

use super::field::{JavaField, MODIFIED_JULIAN_EPOCH};
use super::pattern::{Pattern, PatternPiece, Signs, leave_section};
use super::zones::NamedZone;
use crate::functions::formatting::civil::{
    Civil, Weeks, days_in_month, days_of, leading_digits, take, time_of, weekday,
};

#[derive(Debug, Clone, Default)]
struct StrictFields {
    values: [Option<i64>; JavaField::COUNT],
    zone: Option<NamedZone>,
}

impl Pattern {
    /// Parses the wall time, and the zone if the text names one. Missing fields default to 1970-01-01 00:00:00.
    pub(crate) fn read_strictly(&self, mut rest: &str) -> Option<(Nanos, Option<NamedZone>)> {
        let (mut pieces, mut fields, mut sections) = (self.pieces.iter(), StrictFields::default(), Vec::new());
        while let Some(piece) = pieces.next() {
            match piece {
                PatternPiece::Open => sections.push((rest, fields.clone())),
                PatternPiece::Close => _ = sections.pop(),
                _ if fields.read(piece, pieces.as_slice(), &mut rest).is_some() => {}
                _ => {
                    (rest, fields) = sections.pop()?;
                    leave_section(&mut pieces);
                }
            }
        }
        Some((fields.resolve(&self.pieces).filter(|_| rest.is_empty())?, fields.zone))
    }
}

fn fixed_width(piece: &PatternPiece) -> Option<usize> {
    match *piece {
        PatternPiece::Number { fewest, most, signs: Signs::Never, .. } if fewest == most => Some(most),
        PatternPiece::TwoDigitYear(_) => Some(2),
        PatternPiece::Fraction(digits) => Some(digits),
        _ => None,
    }
}

fn take_digits(rest: &mut &str, count: usize) -> Option<i64> {
    let (digits, after) = rest.split_at_checked(count).filter(|(digits, _)| leading_digits(digits) == count)?;
    *rest = after;
    digits.parse().ok()
}

impl StrictFields {
    fn get(&self, field: JavaField) -> Option<i64> {
        self.values[field as usize]
    }

    fn read(&mut self, piece: &PatternPiece, following: &[PatternPiece], rest: &mut &str) -> Option<()> {
        let (field, value) = match *piece {
            PatternPiece::Literal(character) => return rest.strip_prefix(character).map(|after| *rest = after),
            PatternPiece::Zone(format) => return format.read(rest).map(|zone| self.zone = Some(zone)),
            PatternPiece::Pad(width) => {
                let spaces = rest.get(..width)?.bytes().take_while(|byte| *byte == b' ').count();
                *rest = &rest[spaces..];
                return Some(());
            }
            PatternPiece::Open | PatternPiece::Close => return Some(()),
            PatternPiece::TwoDigitYear(field) => (field, 2000 + take_digits(rest, 2)?),
            PatternPiece::Fraction(digits) => {
                (JavaField::Nanosecond, take_digits(rest, digits)? * 10_i64.pow(9 - digits as u32))
            }
            PatternPiece::Name(field, style) => {
                let (names, first) = field.names(style);
                (field, first + names.iter().rposition(|name| take(rest, name))? as i64)
            }
            PatternPiece::Number { field, fewest, most, signs } => {
                let is_negative = signs != Signs::Never && take(rest, "-");
                let has_plus = !is_negative && signs == Signs::IfWider && take(rest, "+");
                // In `yyyyMMdd` the year leaves the last four digits to the month and the day.
                let reserved: usize = if fewest < most { following.iter().map_while(fixed_width).sum() } else { 0 };
                let count = leading_digits(rest).saturating_sub(reserved).clamp(fewest, most);
                if signs == Signs::IfWider && !is_negative && has_plus != (count > fewest) {
                    return None;
                }
                (field, take_digits(rest, count)? * if is_negative { -1 } else { 1 })
            }
        };
        (*self.values[field as usize].get_or_insert(value) == value).then_some(())
    }

    /// `Some(None)` is a field that is not given, and `None` one that is out of range.
    fn within(&self, field: JavaField, first: i64, last: i64) -> Option<Option<i64>> {
        Some(self.get(field)).filter(|value| value.is_none_or(|value| (first..=last).contains(&value)))
    }

    fn resolve(&self, pieces: &[PatternPiece]) -> Option<Nanos> {
        const LAST_YEAR: i64 = 999_999_999;
        let of_era = self.within(JavaField::YearOfEra, 1, LAST_YEAR)?;
        let year = of_era.map(|year| if self.get(JavaField::Era) == Some(0) { 1 - year } else { year });
        let year = self.within(JavaField::Year, -LAST_YEAR, LAST_YEAR)?.or(year);
        let (month, day) = (self.within(JavaField::Month, 1, 12)?, self.within(JavaField::Day, 1, 31)?);
        let into_week = self.within(JavaField::Weekday, 1, 7)?.map(|weekday| weekday - 1);
        let in_week = |start: i64, week: Option<i64>| Some(start - weekday(start) + (week? - 1) * 7 + into_week?);
        let (week, week_of_month) =
            (self.within(JavaField::WeekOfYear, 1, 53)?, self.within(JavaField::WeekOfMonth, 0, 6)?);
        let (week_year, day_of_year) =
            (self.within(JavaField::WeekYear, -LAST_YEAR, LAST_YEAR)?, self.within(JavaField::DayOfYear, 1, 366)?);
        let julian = self.within(JavaField::ModifiedJulianDay, -LAST_YEAR, LAST_YEAR)?;
        let date = julian
            .map(|julian| julian - MODIFIED_JULIAN_EPOCH)
            .or_else(|| in_week(Weeks::American.start(week_year?), week))
            .or_else(|| in_week(days_of(year?, month?, 1), week_of_month))
            // A day up to 31 that the month lacks is read as the month's last day.
            .or_else(|| Some(days_of(year?, month?, day?.min(days_in_month(year?, month?)))))
            .or_else(|| Some(days_of(year?, 1, day_of_year?)));
        let clock = self.clock()?;
        let Some(date) = date else {
            let (year, month, day) = (year.unwrap_or(1970), month.unwrap_or(1), day.unwrap_or(1));
            return (day <= days_in_month(year, month))
                .then(|| Nanos::from(days_of(year, month, day)) * DAY + clock % DAY);
        };
        let found = Civil::on(date, 0);
        let agrees = |piece: &PatternPiece| match *piece {
            PatternPiece::Number { field, .. } | PatternPiece::TwoDigitYear(field) | PatternPiece::Name(field, _)
                if field.resolution() == DAY =>
            {
                let expected = |value| {
                    if field == JavaField::Day { days_in_month(found.year, found.month).min(value) } else { value }
                };
                self.get(field).is_none_or(|value| expected(value) == field.of(&found))
            }
            _ => true,
        };
        pieces.iter().all(agrees).then_some(Nanos::from(date) * DAY + clock)
    }

    /// The time since midnight, up to 24:00. An hour of a 12-hour clock counts only if the half of the day is known.
    fn clock(&self) -> Option<Nanos> {
        let last = DAY as i64 - 1;
        let millis =
            self.within(JavaField::MillisecondOfDay, 0, last / 1_000_000)?.map(|it| Nanos::from(it) * MILLISECOND);
        if let Some(clock) = self.within(JavaField::NanosecondOfDay, 0, last)?.map(Nanos::from).or(millis) {
            return Some(clock);
        }
        let of_half = self.within(JavaField::Hour1To12, 0, 12)?.map(|hour| hour % 12).or(self.within(
            JavaField::Hour0To11,
            0,
            11,
        )?);
        let of_day = self
            .within(JavaField::Hour0To23, 0, 24)?
            .or(self.within(JavaField::Hour1To24, 0, 24)?.map(|hour| hour % 24));
        let by_period = |period| i64::from(matches!(period, 1 | 3 | 4) || period == 5 && of_half >= Some(9));
        let half = self
            .get(JavaField::Meridiem)
            .or(self.get(JavaField::DayPeriod).map(by_period).filter(|_| of_half.is_some()));
        let hour = of_day.or(half.zip(of_half).map(|(half, hour)| half * 12 + hour));
        if hour.is_some_and(|hour| {
            half.is_some_and(|it| it != hour % 24 / 12) || of_half.is_some_and(|it| it != hour % 12)
        }) {
            return None;
        }
        let (minute, second) = (self.within(JavaField::Minute, 0, 59)?, self.within(JavaField::Second, 0, 59)?);
        let fraction = self.within(JavaField::Nanosecond, 0, 999_999_999)?;
        if let (Some(half), [None, None, None, None, None]) = (half, [of_day, of_half, minute, second, fraction]) {
            // AM or PM alone is the middle of that half of the day.
            return Some(time_of(0, half * 12 + 6, 0, 0));
        }
        let fraction = fraction.unwrap_or(0);
        let clock = time_of(0, hour.unwrap_or(0), minute.unwrap_or(0), second.unwrap_or(0)) + Nanos::from(fraction);
        (clock <= DAY).then_some(clock)
    }
}
