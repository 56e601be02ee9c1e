//! Reads a time as `SimpleDateFormat` does: a field beyond its range runs on into the next larger one, of two that
//! disagree the later counts, and what follows the pattern's end is ignored.

use hopgate_types::time::{MILLISECOND, Nanos};

use super::field::{Field, Style};
use super::pattern::{Pattern, Piece};
use super::zones::NamedZone;
use crate::functions::formatting::civil::{Weeks, days_of, leading_digits, take_name, time_of, weekday};

/// A year of two digits lies in the hundred years from this one on. Java starts 80 years before the day on which it
/// runs, but a stored result must not depend on when it was computed.
const FIRST_SHORT_YEAR: i64 = 1950;

/// Each field's value, after the index of the piece that gave it.
#[derive(Default)]
struct Fields([Option<(usize, i64)>; Field::COUNT]);

impl Pattern {
    /// The wall time, and the zone if the text names one. What is not given is that of 1970-01-01 00:00:00.
    pub(crate) fn read_leniently(&self, mut rest: &str) -> Option<(Nanos, Option<NamedZone>)> {
        let (mut fields, mut zone) = (Fields::default(), None);
        for (index, piece) in self.pieces.iter().enumerate() {
            let trimmed = rest.trim_start_matches([' ', '\t']);
            let (field, letters) = match *piece {
                Piece::Literal(character) => {
                    rest = rest.strip_prefix(character)?;
                    continue;
                }
                Piece::Zone(format) => {
                    rest = trimmed;
                    zone = Some(format.read_leniently(&mut rest)?);
                    continue;
                }
                Piece::Name(field, _) => {
                    let ((full, first), (short, _)) = (field.names(Style::Full), field.names(Style::Short));
                    let place = take_name(&mut rest, full).or_else(|| take_name(&mut rest, short))?;
                    fields.set(index, field, first + place);
                    continue;
                }
                Piece::Number { field, fewest, .. } => (field, fewest),
                Piece::TwoDigitYear(field) => (field, 2),
                Piece::Fraction(_) | Piece::Pad(_) | Piece::Open | Piece::Close => return None,
            };
            let sign = usize::from(trimmed.starts_with('-'));
            let mut length = sign + leading_digits(&trimmed[sign..]);
            // The count of letters matters only where the next number follows at once.
            if matches!(self.pieces.get(index + 1), Some(Piece::Number { .. } | Piece::TwoDigitYear(_))) {
                length = length.min(letters.saturating_sub(rest.len() - trimmed.len()));
            }
            let mut value = i64::from(trimmed[..length].parse::<i32>().ok()?);
            if matches!(field, Field::YearOfEra | Field::WeekYear) && letters <= 2 && (sign, length) == (0, 2) {
                value = FIRST_SHORT_YEAR + (value - FIRST_SHORT_YEAR).rem_euclid(100);
            }
            fields.set(index, field, value);
            rest = &trimmed[length..];
        }
        Some((fields.resolve(), zone))
    }
}

impl Fields {
    fn set(&mut self, index: usize, field: Field, value: i64) {
        let (field, value) = match (field, value) {
            (Field::Hour1To24, _) => (Field::Hour0To23, if value == 24 { 0 } else { value }),
            (Field::Hour1To12, _) => (Field::Hour0To11, if value == 12 { 0 } else { value }),
            (Field::IsoWeekday, _) => (Field::Weekday, value.rem_euclid(7) + 1),
            other => other,
        };
        self.0[field as usize] = Some((index + 1, value));
    }

    fn get(&self, field: Field, default: i64) -> i64 {
        self.0[field as usize].map_or(default, |(_, value)| value)
    }

    /// When the last of these fields was read, from 1, or 0 if one of them was not.
    fn turn(&self, fields: &[Field]) -> usize {
        fields.iter().try_fold(0, |turn, field| Some(self.0[*field as usize]?.0.max(turn))).unwrap_or(0)
    }

    fn resolve(&self) -> Nanos {
        let of_day = self.turn(&[Field::Hour0To23]);
        let hour = if of_day > self.turn(&[Field::Hour0To11, Field::Meridiem]) {
            self.get(Field::Hour0To23, 0)
        } else {
            self.get(Field::Hour0To11, 0) + self.get(Field::Meridiem, 0) * 12
        };
        let time = time_of(self.days(), hour, self.get(Field::Minute, 0), self.get(Field::Second, 0));
        time + Nanos::from(self.get(Field::Millisecond, 0)) * MILLISECOND
    }

    fn days(&self) -> i64 {
        let into_week = self.get(Field::Weekday, 1) - 1;
        let in_week = |start: i64, week| start - weekday(start) + (self.get(week, 1) - 1) * 7 + into_week;
        if self.turn(&[Field::WeekYear]) > self.turn(&[Field::YearOfEra]) {
            return in_week(Weeks::American.start(self.get(Field::WeekYear, 1970)), Field::WeekOfYear);
        }
        let year = self.get(Field::YearOfEra, 1970);
        let year = if self.get(Field::Era, 1) == 0 { 1 - year } else { year };
        let (new_year, first) = (days_of(year, 1, 1), days_of(year, self.get(Field::Month, 1), 1));
        let by_day = first + self.get(Field::Day, 1) - 1;
        let (by_week, by_month_week) = (in_week(new_year, Field::WeekOfYear), in_week(first, Field::WeekOfMonth));
        let by_weekday =
            first + (into_week - weekday(first)).rem_euclid(7) + (self.get(Field::WeekdayInMonth, 1) - 1) * 7;
        let latest = |ways: &[(&[Field], i64)]| {
            ways.iter().map(|(fields, days)| (self.turn(fields), *days)).filter(|way| way.0 > 0).max_by_key(|way| way.0)
        };
        let complete = latest(&[
            (&[Field::Day], by_day),
            (&[Field::DayOfYear], new_year + self.get(Field::DayOfYear, 1) - 1),
            (&[Field::WeekdayInMonth, Field::Weekday], by_weekday),
            (&[Field::WeekOfMonth, Field::Weekday], by_month_week),
            (&[Field::WeekOfYear, Field::Weekday], by_week),
        ]);
        let partial = || {
            latest(&[
                (&[Field::Weekday], by_weekday),
                (&[Field::WeekdayInMonth], by_weekday),
                (&[Field::WeekOfMonth], by_month_week),
                (&[Field::WeekOfYear], by_week),
            ])
        };
        complete.or_else(partial).map_or(by_day, |(_, days)| days)
    }
}
