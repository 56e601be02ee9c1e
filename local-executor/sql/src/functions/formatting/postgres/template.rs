//! Postgres's templates for times, such as `YYYY-MM-DD HH24:MI`. Any text is a valid template, since whatever is not a
//! keyword stands for itself.

use hopgate_types::time::{DAY, HOUR, MINUTE, Nanos, SECOND};

use crate::functions::formatting::civil::take;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum TemplateField {
    Era {
        has_dots: bool,
    },
    Century,
    /// This many of the year's last digits, where 4 means all of them.
    Year(u32),
    YearWithComma,
    Quarter,
    Month,
    MonthName,
    ShortMonthName,
    RomanMonth,
    WeekOfYear,
    WeekOfMonth,
    DayOfYear,
    Day,
    Weekday,
    WeekdayName,
    ShortWeekdayName,
    JulianDay,
    IsoYear(u32),
    IsoWeek,
    IsoDayOfYear,
    IsoWeekday,
    Meridiem {
        has_dots: bool,
    },
    Hour12,
    Hour24,
    Minute,
    Second,
    SecondOfDay,
    Millisecond,
    Microsecond,
    /// A fraction of a second with this many digits.
    Fraction(u32),
    ZoneName,
    Offset,
    OffsetHours,
    OffsetMinutes,
    /// From here on, spaces in the text that is read are not skipped.
    Exact,
}

/// A keyword comes before those that it starts with. Each may also be written in lower case.
const KEYWORDS: &[(&str, TemplateField)] = &[
    ("A.D.", TemplateField::Era { has_dots: true }),
    ("A.M.", TemplateField::Meridiem { has_dots: true }),
    ("AD", TemplateField::Era { has_dots: false }),
    ("AM", TemplateField::Meridiem { has_dots: false }),
    ("B.C.", TemplateField::Era { has_dots: true }),
    ("BC", TemplateField::Era { has_dots: false }),
    ("CC", TemplateField::Century),
    ("DAY", TemplateField::WeekdayName),
    ("Day", TemplateField::WeekdayName),
    ("DDD", TemplateField::DayOfYear),
    ("DD", TemplateField::Day),
    ("DY", TemplateField::ShortWeekdayName),
    ("Dy", TemplateField::ShortWeekdayName),
    ("D", TemplateField::Weekday),
    ("FF1", TemplateField::Fraction(1)),
    ("FF2", TemplateField::Fraction(2)),
    ("FF3", TemplateField::Fraction(3)),
    ("FF4", TemplateField::Fraction(4)),
    ("FF5", TemplateField::Fraction(5)),
    ("FF6", TemplateField::Fraction(6)),
    ("FX", TemplateField::Exact),
    ("HH24", TemplateField::Hour24),
    ("HH12", TemplateField::Hour12),
    ("HH", TemplateField::Hour12),
    ("IDDD", TemplateField::IsoDayOfYear),
    ("ID", TemplateField::IsoWeekday),
    ("IW", TemplateField::IsoWeek),
    ("IYYY", TemplateField::IsoYear(4)),
    ("IYY", TemplateField::IsoYear(3)),
    ("IY", TemplateField::IsoYear(2)),
    ("I", TemplateField::IsoYear(1)),
    ("J", TemplateField::JulianDay),
    ("MI", TemplateField::Minute),
    ("MM", TemplateField::Month),
    ("MONTH", TemplateField::MonthName),
    ("Month", TemplateField::MonthName),
    ("MON", TemplateField::ShortMonthName),
    ("Mon", TemplateField::ShortMonthName),
    ("MS", TemplateField::Millisecond),
    ("OF", TemplateField::Offset),
    ("P.M.", TemplateField::Meridiem { has_dots: true }),
    ("PM", TemplateField::Meridiem { has_dots: false }),
    ("Q", TemplateField::Quarter),
    ("RM", TemplateField::RomanMonth),
    ("SSSSS", TemplateField::SecondOfDay),
    ("SSSS", TemplateField::SecondOfDay),
    ("SS", TemplateField::Second),
    ("TZH", TemplateField::OffsetHours),
    ("TZM", TemplateField::OffsetMinutes),
    ("TZ", TemplateField::ZoneName),
    ("US", TemplateField::Microsecond),
    ("WW", TemplateField::WeekOfYear),
    ("W", TemplateField::WeekOfMonth),
    ("Y,YYY", TemplateField::YearWithComma),
    ("YYYY", TemplateField::Year(4)),
    ("YYY", TemplateField::Year(3)),
    ("YY", TemplateField::Year(2)),
    ("Y", TemplateField::Year(1)),
];

pub(super) const ROMAN_MONTHS: [&str; 12] = ["I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X", "XI", "XII"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Case {
    Upper,
    Lower,
    Capitalized,
}

/// A keyword with its modifiers.
#[derive(Debug, Clone, Copy)]
pub(super) struct Keyword {
    pub(super) name: &'static str,
    pub(super) field: TemplateField,
    pub(super) case: Case,
    /// `FM`: nothing is padded.
    pub(super) is_compact: bool,
    /// `TM`: names are in the server's language, which is English, and are not padded.
    pub(super) is_translated: bool,
    /// `TH` or `th`.
    pub(super) ordinal: Option<Case>,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum TemplatePiece {
    Keyword(Keyword),
    /// A space or punctuation outside quotes. When text is read, any such character fits it.
    Separator(char),
    Literal(char),
}

#[derive(Debug)]
pub(crate) struct TimeTemplate {
    pub(super) pieces: Vec<TemplatePiece>,
}

impl TimeTemplate {
    pub(crate) fn parse(mut rest: &str) -> Self {
        let mut pieces = Vec::new();
        while !rest.is_empty() {
            let is_compact = take_keyword(&mut rest, "FM").is_some();
            let is_translated = !is_compact && take_keyword(&mut rest, "TM").is_some();
            let found = KEYWORDS.iter().find_map(|(name, field)| Some((*name, *field, take_keyword(&mut rest, name)?)));
            if let Some((name, field, case)) = found {
                let ordinal = take_keyword(&mut rest, "TH");
                if ordinal.is_none() {
                    // Postgres accepts the suffix that asks for a number in words, and ignores it.
                    take(&mut rest, "SP");
                }
                pieces.push(TemplatePiece::Keyword(Keyword { name, field, case, is_compact, is_translated, ordinal }));
            } else {
                take_literal(&mut rest, |character, is_quoted| {
                    let separates = !is_quoted && is_separator(character);
                    pieces.push(if separates {
                        TemplatePiece::Separator(character)
                    } else {
                        TemplatePiece::Literal(character)
                    });
                });
            }
        }
        Self { pieces }
    }

    fn fields(&self) -> impl Iterator<Item = TemplateField> {
        self.pieces
            .iter()
            .filter_map(|piece| if let TemplatePiece::Keyword(it) = piece { Some(it.field) } else { None })
    }

    pub(crate) fn shows_zone(&self) -> bool {
        self.fields().any(|it| {
            matches!(
                it,
                TemplateField::ZoneName
                    | TemplateField::Offset
                    | TemplateField::OffsetHours
                    | TemplateField::OffsetMinutes
            )
        })
    }

    /// The width of the grid within whose cells all wall times print alike.
    pub(crate) fn resolution(&self) -> Nanos {
        let width = |field| match field {
            TemplateField::Fraction(digits) => SECOND / 10_i128.pow(digits),
            TemplateField::Microsecond => SECOND / 1_000_000,
            TemplateField::Millisecond => SECOND / 1000,
            TemplateField::Second | TemplateField::SecondOfDay => SECOND,
            TemplateField::Minute => MINUTE,
            TemplateField::Hour12 | TemplateField::Hour24 | TemplateField::Meridiem { .. } => HOUR,
            _ => DAY,
        };
        self.fields().map(width).min().unwrap_or(DAY)
    }
}

pub(super) fn is_space(character: char) -> bool {
    matches!(character, ' ' | '\t'..='\r')
}

pub(super) fn is_separator(character: char) -> bool {
    is_space(character) || character.is_ascii_punctuation()
}

/// Takes `name` as it is spelled, or in lower case.
pub(super) fn take_keyword(rest: &mut &str, name: &str) -> Option<Case> {
    let (start, after) = rest.split_at_checked(name.len())?;
    let case = if start == name {
        if name.contains(|it: char| it.is_ascii_lowercase()) { Case::Capitalized } else { Case::Upper }
    } else if start.bytes().eq(name.bytes().map(|byte| byte.to_ascii_lowercase())) {
        Case::Lower
    } else {
        return None;
    };
    *rest = after;
    Some(case)
}

/// Takes one character, or all that stands in double quotes. `emit` is told whether a character was quoted.
pub(super) fn take_literal(rest: &mut &str, mut emit: impl FnMut(char, bool)) {
    if take(rest, "\\\"") {
        return emit('"', false);
    }
    let mut characters = rest.chars();
    match characters.next() {
        Some('"') => {
            while let Some(next) = characters.next().filter(|next| *next != '"') {
                emit(if next == '\\' { characters.next().unwrap_or(next) } else { next }, true);
            }
        }
        Some(other) => emit(other, false),
        None => {}
    }
    *rest = characters.as_str();
}

/// The ending that makes these digits an ordinal number.
pub(super) fn ordinal_suffix(digits: &str, case: Case) -> &'static str {
    let (upper, lower) = match digits.as_bytes() {
        [.., b'1', _] => ("TH", "th"),
        [.., b'1'] => ("ST", "st"),
        [.., b'2'] => ("ND", "nd"),
        [.., b'3'] => ("RD", "rd"),
        _ => ("TH", "th"),
    };
    if case == Case::Lower { lower } else { upper }
}
