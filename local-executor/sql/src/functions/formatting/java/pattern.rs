//! Java's date patterns, such as `yyyy-MM-dd HH:mm`, as each of its two classes understands them.

use hopgate_types::time::{DAY, Nanos, SECOND};
use hopgate_types::{Result, SqlError, SqlState};

use super::field::{JavaField, Style};
use super::zones::ZoneFormat;
use crate::functions::formatting::civil::take;

/// The most digits that a number of no fixed width has.
const MOST_DIGITS: usize = 19;

/// The classes give some letters different meanings, and only `SimpleDateFormat` reads leniently.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum JavaClass {
    DateTimeFormatter,
    SimpleDateFormat,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Signs {
    Never,
    IfNegative,
    /// Also a plus, if the number has more digits than the pattern has letters.
    IfWider,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum PatternPiece {
    Literal(char),
    Number {
        field: JavaField,
        fewest: usize,
        most: usize,
        signs: Signs,
    },
    TwoDigitYear(JavaField),
    /// A fraction of a second with this many digits.
    Fraction(usize),
    Name(JavaField, Style),
    Zone(ZoneFormat),
    /// Spaces before the next piece fill it up to this width.
    Pad(usize),
    /// The start of an optional section.
    Open,
    Close,
}

#[derive(Debug)]
pub(crate) struct Pattern {
    pub(super) pieces: Vec<PatternPiece>,
}

impl Pattern {
    pub(crate) fn parse(pattern: &str, class: JavaClass) -> Result<Self> {
        let (mut pieces, mut rest, mut depth) = (Vec::new(), pattern, 0_usize);
        while let Some(first) = rest.chars().next() {
            let at = rest;
            rest = &rest[first.len_utf8()..];
            let piece = match (first, class) {
                ('\'', _) if take(&mut rest, "'") => Some(PatternPiece::Literal('\'')),
                ('\'', _) => {
                    take_quoted(&mut rest, &mut pieces).ok_or_else(|| invalid(pattern, at))?;
                    continue;
                }
                ('a'..='z' | 'A'..='Z', _) => {
                    rest = rest.trim_start_matches(first);
                    let count = at.len() - rest.len();
                    let precedes_field = rest.starts_with(|next: char| next.is_ascii_alphabetic());
                    match class {
                        JavaClass::DateTimeFormatter if first == 'p' => {
                            precedes_field.then_some(PatternPiece::Pad(count))
                        }
                        JavaClass::DateTimeFormatter => formatter_piece(first, count),
                        JavaClass::SimpleDateFormat => simple_piece(first, count),
                    }
                }
                ('[', JavaClass::DateTimeFormatter) => {
                    depth += 1;
                    Some(PatternPiece::Open)
                }
                (']', JavaClass::DateTimeFormatter) if depth > 0 => {
                    depth -= 1;
                    Some(PatternPiece::Close)
                }
                (']' | '{' | '}' | '#', JavaClass::DateTimeFormatter) => None,
                _ => Some(PatternPiece::Literal(first)),
            };
            pieces.push(piece.ok_or_else(|| invalid(pattern, at))?);
        }
        pieces.extend(std::iter::repeat_n(PatternPiece::Close, depth));
        Ok(Self { pieces })
    }

    pub(crate) fn shows_zone(&self) -> bool {
        self.pieces.iter().any(|piece| matches!(piece, PatternPiece::Zone(_)))
    }

    /// The width of the grid within whose cells all wall times print alike.
    pub(crate) fn resolution(&self) -> Nanos {
        let width = |piece: &PatternPiece| match *piece {
            PatternPiece::Number { field, .. } | PatternPiece::TwoDigitYear(field) | PatternPiece::Name(field, _) => {
                field.resolution()
            }
            PatternPiece::Fraction(digits) => SECOND / 10_i128.pow(digits as u32),
            PatternPiece::Literal(_)
            | PatternPiece::Zone(_)
            | PatternPiece::Pad(_)
            | PatternPiece::Open
            | PatternPiece::Close => DAY,
        };
        self.pieces.iter().map(width).min().unwrap_or(DAY)
    }
}

/// Moves past the end of the optional section that `pieces` are in.
pub(super) fn leave_section(pieces: &mut std::slice::Iter<'_, PatternPiece>) {
    let mut depth = 1;
    pieces.find(|piece| {
        depth += i64::from(matches!(piece, PatternPiece::Open)) - i64::from(matches!(piece, PatternPiece::Close));
        depth == 0
    });
}

fn invalid(pattern: &str, at: &str) -> SqlError {
    SqlState::InvalidDatetimeFormat
        .error(format!("the date pattern '{pattern}' is not understood at \"{at}\""))
        .with_hint(
            "This function takes Java's patterns, such as yyyy-MM-dd HH:mm:ss.SSS. Postgres's are for to_char, \
         and for to_timestamp and to_date after SET 'table.sql-dialect' = 'postgres'.",
        )
}

/// Takes the text up to the closing quote. Two quotes in it stand for one.
fn take_quoted(rest: &mut &str, pieces: &mut Vec<PatternPiece>) -> Option<()> {
    loop {
        let (text, after) = rest.split_once('\'')?;
        pieces.extend(text.chars().map(PatternPiece::Literal));
        *rest = after;
        if !take(rest, "'") {
            return Some(());
        }
        pieces.push(PatternPiece::Literal('\''));
    }
}

/// The field of a letter, where the classes agree on it.
fn shared_field(letter: char) -> Option<JavaField> {
    Some(match letter {
        'G' => JavaField::Era,
        'y' => JavaField::YearOfEra,
        'Y' => JavaField::WeekYear,
        'M' | 'L' => JavaField::Month,
        'w' => JavaField::WeekOfYear,
        'W' => JavaField::WeekOfMonth,
        'D' => JavaField::DayOfYear,
        'd' => JavaField::Day,
        'E' => JavaField::Weekday,
        'a' => JavaField::Meridiem,
        'H' => JavaField::Hour0To23,
        'k' => JavaField::Hour1To24,
        'K' => JavaField::Hour0To11,
        'h' => JavaField::Hour1To12,
        'm' => JavaField::Minute,
        's' => JavaField::Second,
        _ => return None,
    })
}

fn formatter_piece(letter: char, count: usize) -> Option<PatternPiece> {
    let field = match letter {
        'S' => return (count <= 9).then_some(PatternPiece::Fraction(count)),
        'V' | 'v' | 'z' | 'O' | 'X' | 'x' | 'Z' => {
            return ZoneFormat::of_formatter(letter, count).map(PatternPiece::Zone);
        }
        'u' => JavaField::Year,
        'Q' | 'q' => JavaField::Quarter,
        'e' | 'c' => JavaField::Weekday,
        'F' => JavaField::AlignedWeekday,
        'g' => JavaField::ModifiedJulianDay,
        'B' => JavaField::DayPeriod,
        'A' => JavaField::MillisecondOfDay,
        'n' => JavaField::Nanosecond,
        'N' => JavaField::NanosecondOfDay,
        _ => shared_field(letter)?,
    };
    let number = |most, signs| PatternPiece::Number { field, fewest: count, most, signs };
    Some(match (letter, count) {
        ('G' | 'E', 1..=3) | ('a' | 'B', 1) | ('M' | 'L' | 'Q' | 'q' | 'e' | 'c', 3) => {
            PatternPiece::Name(field, Style::Short)
        }
        ('G' | 'E' | 'B' | 'M' | 'L' | 'Q' | 'q' | 'e' | 'c', 4) => PatternPiece::Name(field, Style::Full),
        ('G' | 'E' | 'B' | 'M' | 'L' | 'Q' | 'q' | 'e' | 'c', 5) => PatternPiece::Name(field, Style::Narrow),
        ('y' | 'u' | 'Y', 2) => PatternPiece::TwoDigitYear(field),
        ('y' | 'u' | 'Y', 4..=MOST_DIGITS) => number(MOST_DIGITS, Signs::IfWider),
        ('y' | 'u' | 'Y' | 'g', ..=MOST_DIGITS) => number(MOST_DIGITS, Signs::IfNegative),
        ('A' | 'n' | 'N', ..=MOST_DIGITS) => number(MOST_DIGITS, Signs::Never),
        ('D', 2 | 3) => number(3, Signs::Never),
        ('W' | 'e' | 'c', 1) => number(1, Signs::Never),
        ('w', 1) => number(2, Signs::Never),
        (_, 1) => number(MOST_DIGITS, Signs::IfNegative),
        ('a' | 'B' | 'c' | 'F' | 'W', _) => return None,
        (_, 2) => number(2, Signs::Never),
        _ => return None,
    })
}

fn simple_piece(letter: char, count: usize) -> Option<PatternPiece> {
    let field = match letter {
        'z' | 'Z' | 'X' => return ZoneFormat::of_simple(letter, count).map(PatternPiece::Zone),
        'u' => JavaField::IsoWeekday,
        'F' => JavaField::WeekdayInMonth,
        'S' => JavaField::Millisecond,
        _ => shared_field(letter)?,
    };
    Some(match (letter, count) {
        ('G' | 'a', _) | ('E', ..=3) | ('M' | 'L', 3) => PatternPiece::Name(field, Style::Short),
        ('E' | 'M' | 'L', 4..) => PatternPiece::Name(field, Style::Full),
        ('y' | 'Y', 2) => PatternPiece::TwoDigitYear(field),
        _ => PatternPiece::Number { field, fewest: count, most: usize::MAX, signs: Signs::IfNegative },
    })
}
