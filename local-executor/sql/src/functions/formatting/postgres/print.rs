//! Writes a time or an interval by one of Postgres's templates.

use hopgate_types::time::{Nanos, SECOND, Zone};
use hopgate_types::{Result, SqlState};

use super::template::{Case, Keyword, ROMAN_MONTHS, TemplateField, TemplatePiece, TimeTemplate, ordinal_suffix};
use crate::functions::formatting::civil::{
    Civil, MONTHS, SHORT_MONTHS, SHORT_WEEKDAYS, WEEKDAYS, Weeks, days_of, iso_weekday, push_number, weekday,
    year_of_era,
};

/// The Julian day of 1970-01-01.
pub(super) const JULIAN_EPOCH: i64 = 2_440_588;

struct Subject<'a> {
    time: Civil,
    is_interval: bool,
    instant: Option<(Nanos, &'a Zone)>,
}

impl TimeTemplate {
    /// Without an `instant`, the zone has no name and its offset is 0.
    pub(crate) fn print(&self, out: &mut String, wall: Nanos, instant: Option<(Nanos, &Zone)>) -> Result<()> {
        self.write(out, &Subject { time: Civil::of(wall), is_interval: false, instant })
    }

    pub(crate) fn print_interval(&self, out: &mut String, months: i32, days: i32, nanos: i64) -> Result<()> {
        let (year, month, day) = (i64::from(months / 12), i64::from(months % 12), i64::from(days));
        let time = Civil { year, month, day, ..Civil::on(days_of(year, month, day), nanos) };
        self.write(out, &Subject { time, is_interval: true, instant: None })
    }

    fn write(&self, out: &mut String, subject: &Subject<'_>) -> Result<()> {
        for piece in &self.pieces {
            match piece {
                TemplatePiece::Keyword(keyword) => subject.write(out, keyword)?,
                TemplatePiece::Separator(character) | TemplatePiece::Literal(character) => out.push(*character),
            }
        }
        Ok(())
    }
}

impl Subject<'_> {
    fn write(&self, out: &mut String, keyword: &Keyword) -> Result<()> {
        let start = out.len();
        if let Some((value, digits)) = self.number(keyword.field) {
            if keyword.field == TemplateField::YearWithComma {
                push_number(out, value / 1000, 0);
                out.push(',');
                push_number(out, value % 1000, if value < 0 { 2 } else { 3 });
            } else {
                let is_fraction = matches!(
                    keyword.field,
                    TemplateField::Fraction(_) | TemplateField::Millisecond | TemplateField::Microsecond
                );
                push_number(out, value, if keyword.is_compact && !is_fraction { 0 } else { digits });
            }
            if let Some(case) = keyword.ordinal {
                out.push_str(ordinal_suffix(&out[start..], case));
            }
            return Ok(());
        }
        let width = self.write_word(out, keyword)?;
        match keyword.case {
            Case::Upper if keyword.field != TemplateField::ZoneName => out[start..].make_ascii_uppercase(),
            Case::Lower => out[start..].make_ascii_lowercase(),
            _ => {}
        }
        if !keyword.is_compact {
            out.extend(std::iter::repeat_n(' ', (start + width).saturating_sub(out.len())));
        }
        Ok(())
    }

    /// The value of a field that is a number, and the digits that it is padded to.
    fn number(&self, field: TemplateField) -> Option<(i64, usize)> {
        let (time, is_interval) = (&self.time, self.is_interval);
        // In some fields a minus sign takes the place of a digit.
        let signed = |value: i64, width: usize| (value, width - usize::from(value < 0));
        let fraction = |digits: u32| signed(time.nanosecond / 10_i64.pow(9 - digits), digits as usize);
        let year = |year: i64, digits: u32| {
            let year = if is_interval { year } else { year_of_era(year) };
            let shown = if digits < 4 { year % 10_i64.pow(digits) } else { year };
            (shown, digits as usize + usize::from(year < 0 && shown == 0 && digits > 1))
        };
        let day_of_year =
            || if is_interval { (time.year * 12 + time.month) * 30 + time.day } else { time.day_of_year() };
        Some(match field {
            TemplateField::Century if is_interval => (time.year / 100, 2),
            TemplateField::Century if time.year > 0 => ((time.year - 1) / 100 + 1, 2),
            TemplateField::Century => (time.year / 100 - 1, 2),
            TemplateField::Year(digits) => year(time.year, digits),
            TemplateField::YearWithComma => year(time.year, 4),
            TemplateField::Quarter if time.month != 0 => ((time.month - 1) / 3 + 1, 0),
            TemplateField::Month => (time.month, 2),
            TemplateField::WeekOfYear => signed((day_of_year() - 1) / 7 + 1, 2),
            TemplateField::WeekOfMonth => ((time.day - 1) / 7 + 1, 0),
            TemplateField::DayOfYear => signed(day_of_year(), 3),
            TemplateField::Day => signed(time.day, 2),
            TemplateField::Weekday if !is_interval => (weekday(time.days) + 1, 0),
            TemplateField::JulianDay => (time.days + JULIAN_EPOCH, 0),
            TemplateField::IsoYear(digits) => year(Weeks::Iso.year(time), digits),
            TemplateField::IsoWeek => (Weeks::Iso.elapsed(time) / 7 + 1, 2),
            TemplateField::IsoDayOfYear => (Weeks::Iso.elapsed(time) + 1, 3),
            TemplateField::IsoWeekday if !is_interval => (iso_weekday(time.days), 0),
            TemplateField::Hour12 if time.hour % 12 == 0 => (12, 2 + usize::from(time.hour < 0)),
            TemplateField::Hour12 => (time.hour % 12, 2),
            TemplateField::Hour24 => (time.hour, 2),
            TemplateField::Minute => (time.minute, 2),
            TemplateField::Second => (time.second, 2),
            TemplateField::SecondOfDay => (time.second_of_day(), 0),
            TemplateField::Millisecond => fraction(3),
            TemplateField::Microsecond => fraction(6),
            TemplateField::Fraction(digits) => fraction(digits),
            _ => return None,
        })
    }

    /// Writes any other field, and gives the width that spaces fill it up to.
    fn write_word(&self, out: &mut String, keyword: &Keyword) -> Result<usize> {
        let time = &self.time;
        let name_width = if keyword.is_translated { 0 } else { 9 };
        let (month, weekday) = ((time.month - 1).rem_euclid(12) as usize, weekday(time.days) as usize);
        let dotted = |has_dots, with, without| (if has_dots { with } else { without }, 0);
        let (word, width) = match keyword.field {
            TemplateField::Exact | TemplateField::Quarter => ("", 0),
            TemplateField::Meridiem { has_dots } if time.hour % 24 >= 12 => dotted(has_dots, "P.M.", "PM"),
            TemplateField::Meridiem { has_dots } => dotted(has_dots, "A.M.", "AM"),
            TemplateField::RomanMonth if time.month == 0 && time.year == 0 => ("", 0),
            // A negative interval counts back from December.
            TemplateField::RomanMonth if time.month < 0 || time.month == 0 && time.year < 0 => {
                (ROMAN_MONTHS[(month + 1) % 12], 4)
            }
            TemplateField::RomanMonth => (ROMAN_MONTHS[month], 4),
            _ if self.is_interval => {
                return Err(SqlState::InvalidDatetimeFormat
                    .error(format!("an interval or a time of day has no {}", keyword.name))
                    .with_hint("Add it to a date first."));
            }
            TemplateField::Era { has_dots } if time.year > 0 => dotted(has_dots, "A.D.", "AD"),
            TemplateField::Era { has_dots } => dotted(has_dots, "B.C.", "BC"),
            TemplateField::MonthName => (MONTHS[month], name_width),
            TemplateField::ShortMonthName => (SHORT_MONTHS[month], 0),
            TemplateField::WeekdayName => (WEEKDAYS[weekday], name_width),
            TemplateField::ShortWeekdayName => (SHORT_WEEKDAYS[weekday], 0),
            _ => return self.write_zone(out, keyword).map(|()| 0),
        };
        out.push_str(word);
        Ok(width)
    }

    fn write_zone(&self, out: &mut String, keyword: &Keyword) -> Result<()> {
        let offset = self.instant.map_or(Ok(0), |(instant, zone)| zone.offset_at(instant))?;
        let seconds = (offset / SECOND).abs() as i64;
        match (keyword.field, self.instant) {
            (TemplateField::ZoneName, Some((instant, zone))) => out.push_str(&zone.abbreviation_at(instant)?),
            (TemplateField::ZoneName, None) => {}
            (TemplateField::OffsetMinutes, _) => push_number(out, seconds / 60 % 60, 2),
            (field, _) => {
                out.push(if offset < 0 { '-' } else { '+' });
                push_number(
                    out,
                    seconds / 3600,
                    if field == TemplateField::Offset && keyword.is_compact { 0 } else { 2 },
                );
                if field == TemplateField::Offset && seconds % 3600 != 0 {
                    out.push(':');
                    push_number(out, seconds / 60 % 60, 2);
                }
            }
        }
        Ok(())
    }
}
