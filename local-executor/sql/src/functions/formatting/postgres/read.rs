//! Reads the fields of a time by one of Postgres's templates, as loosely as Postgres does.

use hopgate_types::{Result, SqlError, SqlState};

use super::resolve::{DayNumbering, ResolvedTime, TemplateFields};
use super::template::{Keyword, ROMAN_MONTHS, TemplateField, TemplatePiece, TimeTemplate, is_separator, is_space};
use crate::functions::formatting::civil::{
    MONTHS, SHORT_MONTHS, SHORT_WEEKDAYS, WEEKDAYS, leading_digits, take, take_name,
};

impl TimeTemplate {
    /// The text may end before the template does, and what follows the template's end is ignored.
    pub(crate) fn read(&self, text: &str) -> Result<ResolvedTime> {
        let (mut scanner, mut fields) = (TimeScanner { text, rest: text, spare: 0 }, TemplateFields::default());
        let mut is_exact = false;
        for (index, piece) in self.pieces.iter().enumerate() {
            if scanner.rest.is_empty() {
                break;
            }
            match piece {
                TemplatePiece::Keyword(Keyword { field: TemplateField::Exact, .. }) => is_exact = true,
                TemplatePiece::Keyword(keyword) => {
                    if !is_exact {
                        scanner.skip_spaces();
                    }
                    scanner.field(keyword, self.pieces.get(index + 1), &mut fields)?;
                    if !is_exact {
                        scanner.spare = 0;
                        scanner.skip_spaces();
                    }
                }
                _ if is_exact => scanner.skip_character(),
                _ => {
                    if index == 0 {
                        scanner.skip_spaces();
                    }
                    scanner.filler(piece);
                }
            }
        }
        fields.resolve()
    }
}

struct TimeScanner<'a> {
    text: &'a str,
    rest: &'a str,
    /// How many more characters were skipped since the last field than the template has there.
    spare: i64,
}

impl TimeScanner<'_> {
    fn skip_spaces(&mut self) {
        let rest = self.rest.trim_start_matches(is_space);
        self.spare += (self.rest.len() - rest.len()) as i64;
        self.rest = rest;
    }

    fn skip_character(&mut self) {
        self.rest = self.rest.strip_prefix(|_| true).unwrap_or_default();
    }

    fn filler(&mut self, piece: &TemplatePiece) {
        let skips =
            if let TemplatePiece::Separator(_) = piece { self.rest.starts_with(is_separator) } else { self.spare <= 0 };
        if skips {
            self.skip_character();
        } else {
            self.spare -= 1;
        }
    }

    fn field(&mut self, keyword: &Keyword, next: Option<&TemplatePiece>, fields: &mut TemplateFields) -> Result<()> {
        if let Some(numbering) = numbering(keyword.field)
            && fields.numbering.replace(numbering).is_some_and(|earlier| earlier != numbering)
        {
            return Err(
                SqlState::InvalidDatetimeFormat.error("the template mixes ISO week fields with calendar fields")
            );
        }
        if keyword.field == TemplateField::OffsetHours {
            // A minus sign may have been skipped as a separator.
            let was_skipped = self.spare > 0 && self.text[..self.text.len() - self.rest.len()].ends_with('-');
            let is_positive = take(&mut self.rest, "+") || take(&mut self.rest, " ");
            fields.offset_sign = Some(if !is_positive && (take(&mut self.rest, "-") || was_skipped) { -1 } else { 1 });
        }
        let (value, length) = match names(keyword.field) {
            Some(names) => (take_name(&mut self.rest, names).ok_or_else(|| self.invalid(keyword))? + 1, 0),
            None => {
                let before = self.rest.len();
                let value = self.number(keyword, next)?;
                let length = before - self.rest.len();
                if keyword.ordinal.is_some() {
                    (0..2).for_each(|_| self.skip_character());
                }
                (value, length)
            }
        };
        fields.set(keyword, value, length)
    }

    fn number(&mut self, keyword: &Keyword, next: Option<&TemplatePiece>) -> Result<i64> {
        let width = match keyword.field {
            TemplateField::ZoneName | TemplateField::Offset => {
                return Err(SqlError::unsupported(format!("reading {}", keyword.name)));
            }
            TemplateField::YearWithComma => {
                let thousands = self.integer(keyword, usize::MAX)?;
                if !take(&mut self.rest, ",") {
                    return Err(self.invalid(keyword));
                }
                return Ok(thousands * 1000 + self.integer(keyword, 3)?);
            }
            TemplateField::Hour12
            | TemplateField::Hour24
            | TemplateField::OffsetHours
            | TemplateField::OffsetMinutes => 2,
            TemplateField::Millisecond | TemplateField::IsoDayOfYear => 3,
            TemplateField::Microsecond => 6,
            TemplateField::Fraction(digits) => digits as usize,
            TemplateField::IsoWeekday => 1,
            _ => keyword.name.len(),
        };
        // Only a field that is followed by more digits has a fixed width.
        if keyword.is_compact || keyword.ordinal.is_some() || !next.is_some_and(starts_with_digit) {
            return self.integer(keyword, usize::MAX);
        }
        self.rest = self.rest.trim_start_matches(is_space);
        let (before, short) = (self.rest.len(), Self { ..*self });
        let value = self.integer(keyword, width)?;
        if before - self.rest.len() < width {
            return Err(short
                .invalid(keyword)
                .with_detail(format!("It takes {width} digits, unless FM stands before it.")));
        }
        Ok(value)
    }

    /// Takes a number of at most `width` characters, its sign among them.
    fn integer(&mut self, keyword: &Keyword, width: usize) -> Result<i64> {
        let text = self.rest.trim_start_matches(is_space);
        let sign = usize::from(text.starts_with(['+', '-']));
        let (number, rest) = text.split_at((sign + leading_digits(&text[sign..])).min(width));
        if number.len() == sign {
            return Err(self.invalid(keyword));
        }
        self.rest = rest;
        let too_large =
            |_| SqlState::DatetimeFieldOverflow.error(format!("the value for {} is too large", keyword.name));
        number.parse::<i32>().map(i64::from).map_err(too_large)
    }

    fn invalid(&self, keyword: &Keyword) -> SqlError {
        let found: String = self.rest.chars().take(12).collect();
        SqlState::InvalidDatetimeFormat.error(format!("\"{found}\" is not a value for {}", keyword.name))
    }
}

fn names(field: TemplateField) -> Option<&'static [&'static str]> {
    Some(match field {
        TemplateField::Era { has_dots: true } => &["A.D.", "B.C."],
        TemplateField::Era { has_dots: false } => &["AD", "BC"],
        TemplateField::Meridiem { has_dots: true } => &["A.M.", "P.M."],
        TemplateField::Meridiem { has_dots: false } => &["AM", "PM"],
        TemplateField::MonthName => &MONTHS,
        TemplateField::ShortMonthName => &SHORT_MONTHS,
        TemplateField::RomanMonth => &ROMAN_MONTHS,
        TemplateField::WeekdayName => &WEEKDAYS,
        TemplateField::ShortWeekdayName => &SHORT_WEEKDAYS,
        _ => return None,
    })
}

fn starts_with_digit(piece: &TemplatePiece) -> bool {
    match piece {
        TemplatePiece::Keyword(Keyword { field, .. }) => {
            let is_zone = matches!(field, TemplateField::ZoneName | TemplateField::Offset | TemplateField::OffsetHours);
            names(*field).is_none() && !is_zone && *field != TemplateField::Exact
        }
        TemplatePiece::Separator(character) | TemplatePiece::Literal(character) => character.is_ascii_digit(),
    }
}

fn numbering(field: TemplateField) -> Option<DayNumbering> {
    match field {
        TemplateField::IsoYear(_)
        | TemplateField::IsoWeek
        | TemplateField::IsoDayOfYear
        | TemplateField::IsoWeekday => Some(DayNumbering::IsoWeeks),
        TemplateField::Year(_)
        | TemplateField::YearWithComma
        | TemplateField::WeekOfYear
        | TemplateField::WeekOfMonth => Some(DayNumbering::Calendar),
        TemplateField::Month | TemplateField::MonthName | TemplateField::ShortMonthName | TemplateField::RomanMonth => {
            Some(DayNumbering::Calendar)
        }
        TemplateField::DayOfYear | TemplateField::Day | TemplateField::Weekday => Some(DayNumbering::Calendar),
        _ => None,
    }
}
