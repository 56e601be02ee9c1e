//! Postgres's templates for times, such as `YYYY-MM-DD HH24:MI`. Any text is one: what is no keyword stands for itself.

use hopgate_types::time::{DAY, HOUR, MINUTE, Nanos, SECOND};

use crate::functions::formatting::civil::take;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Field {
    Era {
        has_dots: bool,
    },
    Century,
    /// So many of the year's last digits; 4 is all of them.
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
    /// So many digits of a second.
    Fraction(u32),
    ZoneName,
    Offset,
    OffsetHours,
    OffsetMinutes,
    /// From here on, spaces in the text that is read are not skipped.
    Exact,
}

/// A keyword comes before those that it starts with. Each may also be written in lower case.
const KEYWORDS: &[(&str, Field)] = &[
    ("A.D.", Field::Era { has_dots: true }),
    ("A.M.", Field::Meridiem { has_dots: true }),
    ("AD", Field::Era { has_dots: false }),
    ("AM", Field::Meridiem { has_dots: false }),
    ("B.C.", Field::Era { has_dots: true }),
    ("BC", Field::Era { has_dots: false }),
    ("CC", Field::Century),
    ("DAY", Field::WeekdayName),
    ("Day", Field::WeekdayName),
    ("DDD", Field::DayOfYear),
    ("DD", Field::Day),
    ("DY", Field::ShortWeekdayName),
    ("Dy", Field::ShortWeekdayName),
    ("D", Field::Weekday),
    ("FF1", Field::Fraction(1)),
    ("FF2", Field::Fraction(2)),
    ("FF3", Field::Fraction(3)),
    ("FF4", Field::Fraction(4)),
    ("FF5", Field::Fraction(5)),
    ("FF6", Field::Fraction(6)),
    ("FX", Field::Exact),
    ("HH24", Field::Hour24),
    ("HH12", Field::Hour12),
    ("HH", Field::Hour12),
    ("IDDD", Field::IsoDayOfYear),
    ("ID", Field::IsoWeekday),
    ("IW", Field::IsoWeek),
    ("IYYY", Field::IsoYear(4)),
    ("IYY", Field::IsoYear(3)),
    ("IY", Field::IsoYear(2)),
    ("I", Field::IsoYear(1)),
    ("J", Field::JulianDay),
    ("MI", Field::Minute),
    ("MM", Field::Month),
    ("MONTH", Field::MonthName),
    ("Month", Field::MonthName),
    ("MON", Field::ShortMonthName),
    ("Mon", Field::ShortMonthName),
    ("MS", Field::Millisecond),
    ("OF", Field::Offset),
    ("P.M.", Field::Meridiem { has_dots: true }),
    ("PM", Field::Meridiem { has_dots: false }),
    ("Q", Field::Quarter),
    ("RM", Field::RomanMonth),
    ("SSSSS", Field::SecondOfDay),
    ("SSSS", Field::SecondOfDay),
    ("SS", Field::Second),
    ("TZH", Field::OffsetHours),
    ("TZM", Field::OffsetMinutes),
    ("TZ", Field::ZoneName),
    ("US", Field::Microsecond),
    ("WW", Field::WeekOfYear),
    ("W", Field::WeekOfMonth),
    ("Y,YYY", Field::YearWithComma),
    ("YYYY", Field::Year(4)),
    ("YYY", Field::Year(3)),
    ("YY", Field::Year(2)),
    ("Y", Field::Year(1)),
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
    pub(super) field: Field,
    pub(super) case: Case,
    /// `FM`: nothing is padded.
    pub(super) is_compact: bool,
    /// `TM`: names are in the server's language, which is English, and are not padded.
    pub(super) is_translated: bool,
    /// `TH` or `th`.
    pub(super) ordinal: Option<Case>,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Piece {
    Keyword(Keyword),
    /// A space or punctuation outside quotes. When text is read, any such character fits it.
    Separator(char),
    Literal(char),
}

#[derive(Debug)]
pub(crate) struct Template {
    pub(super) pieces: Vec<Piece>,
}

impl Template {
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
                pieces.push(Piece::Keyword(Keyword { name, field, case, is_compact, is_translated, ordinal }));
            } else {
                take_literal(&mut rest, |character, is_quoted| {
                    let separates = !is_quoted && is_separator(character);
                    pieces.push(if separates { Piece::Separator(character) } else { Piece::Literal(character) });
                });
            }
        }
        Self { pieces }
    }

    fn fields(&self) -> impl Iterator<Item = Field> {
        self.pieces.iter().filter_map(|piece| if let Piece::Keyword(it) = piece { Some(it.field) } else { None })
    }

    pub(crate) fn shows_zone(&self) -> bool {
        self.fields()
            .any(|it| matches!(it, Field::ZoneName | Field::Offset | Field::OffsetHours | Field::OffsetMinutes))
    }

    /// The width of the grid within whose cells all wall times print alike.
    pub(crate) fn resolution(&self) -> Nanos {
        let width = |field| match field {
            Field::Fraction(digits) => SECOND / 10_i128.pow(digits),
            Field::Microsecond => SECOND / 1_000_000,
            Field::Millisecond => SECOND / 1000,
            Field::Second | Field::SecondOfDay => SECOND,
            Field::Minute => MINUTE,
            Field::Hour12 | Field::Hour24 | Field::Meridiem { .. } => HOUR,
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
