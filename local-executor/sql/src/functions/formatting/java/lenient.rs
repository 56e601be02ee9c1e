//! Reads a time as `SimpleDateFormat` does. A field beyond its range carries into the next larger one, the later of two
//! conflicting fields wins, and text after the pattern's end is ignored.

use hopgate_types::time::{MILLISECOND, Nanos};

use super::field::{JavaField, Style};
use super::pattern::{Pattern, PatternPiece};
use super::zones::NamedZone;
use crate::functions::formatting::civil::{Weeks, days_of, leading_digits, take_name, time_of, weekday};

/// A year of two digits lies in the hundred years from this one on. Java starts 80 years before the day on which it
/// runs, but a stored result must not depend on when it was computed.
const FIRST_SHORT_YEAR: i64 = 1950;

/// For each field, the index of the pattern piece that set it, and its value.
#[derive(Default)]
struct LenientFields([Option<(usize, i64)>; JavaField::COUNT]);

impl Pattern {
    /// Parses the wall time, and the zone if the text names one. Missing fields default to 1970-01-01 00:00:00.
    pub(crate) fn read_leniently(&self, mut rest: &str) -> Option<(Nanos, Option<NamedZone>)> {
        let (mut fields, mut zone) = (LenientFields::default(), None);
        for (index, piece) in self.pieces.iter().enumerate() {
            let trimmed = rest.trim_start_matches([' ', '\t']);
            let (field, letters) = match *piece {
                PatternPiece::Literal(character) => {
                    rest = rest.strip_prefix(character)?;
                    continue;
                }
                PatternPiece::Zone(format) => {
                    rest = trimmed;
                    zone = Some(format.read_leniently(&mut rest)?);
                    continue;
                }
                PatternPiece::Name(field, _) => {
                    let ((full, first), (short, _)) = (field.names(Style::Full), field.names(Style::Short));
                    let place = take_name(&mut rest, full).or_else(|| take_name(&mut rest, short))?;
                    fields.set(index, field, first + place);
                    continue;
                }
                PatternPiece::Number { field, fewest, .. } => (field, fewest),
                PatternPiece::TwoDigitYear(field) => (field, 2),
                PatternPiece::Fraction(_) | PatternPiece::Pad(_) | PatternPiece::Open | PatternPiece::Close => {
                    return None;
                }
            };
            let sign = usize::from(trimmed.starts_with('-'));
            let mut length = sign + leading_digits(&trimmed[sign..]);
            // The count of letters matters only where the next number follows at once.
            if matches!(self.pieces.get(index + 1), Some(PatternPiece::Number { .. } | PatternPiece::TwoDigitYear(_))) {
                length = length.min(letters.saturating_sub(rest.len() - trimmed.len()));
            }
            let mut value = i64::from(trimmed[..length].parse::<i32>().ok()?);
            if matches!(field, JavaField::YearOfEra | JavaField::WeekYear) && letters <= 2 && (sign, length) == (0, 2) {
                value = FIRST_SHORT_YEAR + (value - FIRST_SHORT_YEAR).rem_euclid(100);
            }
            fields.set(index, field, value);
            rest = &trimmed[length..];
        }
        Some((fields.resolve(), zone))
    }
}

impl LenientFields {
    fn set(&mut self, index: usize, field: JavaField, value: i64) {
        let (field, value) = match (field, value) {
            (JavaField::Hour1To24, _) => (JavaField::Hour0To23, if value == 24 { 0 } else { value }),
            (JavaField::Hour1To12, _) => (JavaField::Hour0To11, if value == 12 { 0 } else { value }),
            (JavaField::IsoWeekday, _) => (JavaField::Weekday, value.rem_euclid(7) + 1),
            other => other,
        };
        self.0[field as usize] = Some((index + 1, value));
    }

    fn get(&self, field: JavaField, default: i64) -> i64 {
        self.0[field as usize].map_or(default, |(_, value)| value)
    }

    /// The position, from 1, of the piece that set the last of these fields, or 0 if one of them is not set.
    fn turn(&self, fields: &[JavaField]) -> usize {
        fields.iter().try_fold(0, |turn, field| Some(self.0[*field as usize]?.0.max(turn))).unwrap_or(0)
    }

    fn resolve(&self) -> Nanos {
        let of_day = self.turn(&[JavaField::Hour0To23]);
        let hour = if of_day > self.turn(&[JavaField::Hour0To11, JavaField::Meridiem]) {
            self.get(JavaField::Hour0To23, 0)
        } else {
            self.get(JavaField::Hour0To11, 0) + self.get(JavaField::Meridiem, 0) * 12
        };
        let time = time_of(self.days(), hour, self.get(JavaField::Minute, 0), self.get(JavaField::Second, 0));
        time + Nanos::from(self.get(JavaField::Millisecond, 0)) * MILLISECOND
    }

    fn days(&self) -> i64 {
        let into_week = self.get(JavaField::Weekday, 1) - 1;
        let in_week = |start: i64, week| start - weekday(start) + (self.get(week, 1) - 1) * 7 + into_week;
        if self.turn(&[JavaField::WeekYear]) > self.turn(&[JavaField::YearOfEra]) {
            return in_week(Weeks::American.start(self.get(JavaField::WeekYear, 1970)), JavaField::WeekOfYear);
        }
        let year = self.get(JavaField::YearOfEra, 1970);
        let year = if self.get(JavaField::Era, 1) == 0 { 1 - year } else { year };
        let (new_year, first) = (days_of(year, 1, 1), days_of(year, self.get(JavaField::Month, 1), 1));
        let by_day = first + self.get(JavaField::Day, 1) - 1;
        let (by_week, by_month_week) =
            (in_week(new_year, JavaField::WeekOfYear), in_week(first, JavaField::WeekOfMonth));
        let by_weekday =
            first + (into_week - weekday(first)).rem_euclid(7) + (self.get(JavaField::WeekdayInMonth, 1) - 1) * 7;
        let latest = |ways: &[(&[JavaField], i64)]| {
            ways.iter().map(|(fields, days)| (self.turn(fields), *days)).filter(|way| way.0 > 0).max_by_key(|way| way.0)
        };
        let complete = latest(&[
            (&[JavaField::Day], by_day),
            (&[JavaField::DayOfYear], new_year + self.get(JavaField::DayOfYear, 1) - 1),
            (&[JavaField::WeekdayInMonth, JavaField::Weekday], by_weekday),
            (&[JavaField::WeekOfMonth, JavaField::Weekday], by_month_week),
            (&[JavaField::WeekOfYear, JavaField::Weekday], by_week),
        ]);
        let partial = || {
            latest(&[
                (&[JavaField::Weekday], by_weekday),
                (&[JavaField::WeekdayInMonth], by_weekday),
                (&[JavaField::WeekOfMonth], by_month_week),
                (&[JavaField::WeekOfYear], by_week),
            ])
        };
        complete.or_else(partial).map_or(by_day, |(_, days)| days)
    }
}
