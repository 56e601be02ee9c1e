//! Date patterns: Java's (`yyyy-MM-dd HH:mm`), or plainly Postgres's (`YYYY-MM-DD HH24:MI`).

use std::fmt::Write;

use chrono::format::{Fixed, Item, Numeric, Pad, Parsed};
use chrono::{NaiveDate, Timelike};

use crate::time::{DAY, Grid, HOUR, MINUTE, Nanos, SECOND, calendar, nanos_of, out_of_range};
use crate::{Result, SqlError, SqlState};

#[derive(Debug)]
enum Piece {
    Chrono(Item<'static>),
    /// So many digits of a second.
    Fraction(u32),
}

#[derive(Debug)]
pub(super) struct Pattern {
    pieces: Vec<Piece>,
    pub(super) is_postgres: bool,
}

fn number(field: Numeric, padded: bool) -> Piece {
    Piece::Chrono(Item::Numeric(field, if padded { Pad::Zero } else { Pad::None }))
}

fn word(field: Fixed) -> Piece {
    Piece::Chrono(Item::Fixed(field))
}

fn literal(text: &str) -> Piece {
    Piece::Chrono(Item::OwnedLiteral(text.into()))
}

fn invalid(pattern: &str, at: &str) -> SqlError {
    SqlState::InvalidDatetimeFormat
        .error(format!("the date pattern '{pattern}' is not understood at \"{at}\""))
        .with_hint("Write it as Java does, yyyy-MM-dd HH:mm:ss.SSS, or as Postgres does, YYYY-MM-DD HH24:MI:SS.US.")
}

impl Pattern {
    pub(super) fn parse(pattern: &str) -> Result<Self> {
        let is_postgres =
            ["YYYY", "HH24", "HH12", "MI", "US", "DD-", "-DD", "/DD", "Mon"].iter().any(|it| pattern.contains(it));
        let mut pieces = Vec::new();
        let mut rest = pattern;
        while let Some(first) = rest.chars().next() {
            let quote = if is_postgres { '"' } else { '\'' };
            let (piece, length) = if first == quote {
                let (text, _) = rest[1..].split_once(quote).ok_or_else(|| invalid(pattern, rest))?;
                (literal(if text.is_empty() { &rest[..1] } else { text }), text.len() + 2)
            } else if !first.is_ascii_alphabetic() {
                (literal(&rest[..first.len_utf8()]), first.len_utf8())
            } else {
                let field = if is_postgres { postgres_field(rest) } else { java_field(rest, first) };
                field.ok_or_else(|| invalid(pattern, rest))?
            };
            pieces.push(piece);
            rest = &rest[length..];
        }
        Ok(Self { pieces, is_postgres })
    }

    /// The grid within whose cells all times print alike.
    pub(super) fn grid(&self) -> Grid {
        let width = |piece: &Piece| match piece {
            Piece::Fraction(digits) => SECOND / 10_i128.pow(*digits),
            Piece::Chrono(Item::Numeric(Numeric::Second, _)) => SECOND,
            Piece::Chrono(Item::Numeric(Numeric::Minute, _)) => MINUTE,
            Piece::Chrono(Item::Numeric(Numeric::Hour | Numeric::Hour12, _) | Item::Fixed(Fixed::UpperAmPm)) => HOUR,
            Piece::Chrono(_) => DAY,
        };
        Grid::new(self.pieces.iter().map(width).min().unwrap_or(DAY), 0)
    }

    pub(super) fn print(&self, time: Nanos) -> Result<String> {
        let time = calendar(time)?;
        let mut out = String::new();
        for piece in &self.pieces {
            match piece {
                Piece::Chrono(item) => write!(out, "{}", time.format_with_items([item].into_iter())),
                Piece::Fraction(digits) => {
                    write!(out, "{:01$}", time.nanosecond() / 10_u32.pow(9 - digits), *digits as usize)
                }
            }
            .map_err(|_| out_of_range())?;
        }
        Ok(out)
    }

    /// Reads a wall time. Fields that the pattern lacks are those of 1970-01-01 00:00:00.
    pub(super) fn read(&self, mut text: &str) -> Option<Nanos> {
        let (mut parsed, mut fraction) = (Parsed::new(), 0);
        for piece in &self.pieces {
            match piece {
                Piece::Chrono(item) => {
                    text = chrono::format::parse_and_remainder(&mut parsed, text, [item].into_iter()).ok()?
                }
                Piece::Fraction(most) => {
                    let digits = text.bytes().take(*most as usize).take_while(u8::is_ascii_digit).count();
                    fraction = text[..digits].parse::<Nanos>().ok()? * 10_i128.pow(9 - digits as u32);
                    text = &text[digits..];
                }
            }
        }
        let year = parsed.year().or(parsed.year_mod_100().map(|year| 2000 + year)).unwrap_or(1970);
        let date = match parsed.ordinal() {
            Some(day) => NaiveDate::from_yo_opt(year, day),
            None => NaiveDate::from_ymd_opt(year, parsed.month().unwrap_or(1), parsed.day().unwrap_or(1)),
        };
        let hour = parsed.hour_div_12().unwrap_or(0) * 12 + parsed.hour_mod_12().unwrap_or(0);
        let time = date?.and_hms_opt(hour, parsed.minute().unwrap_or(0), parsed.second().unwrap_or(0))?;
        text.trim().is_empty().then(|| nanos_of(time) + fraction)
    }
}

fn java_field(rest: &str, letter: char) -> Option<(Piece, usize)> {
    let count = rest.chars().take_while(|next| *next == letter).count();
    let piece = match (letter, count) {
        ('y' | 'u', 2) => number(Numeric::YearMod100, true),
        ('y' | 'u', 1..=4) => number(Numeric::Year, true),
        ('M', 1 | 2) => number(Numeric::Month, count == 2),
        ('M', 3) => word(Fixed::ShortMonthName),
        ('M', 4) => word(Fixed::LongMonthName),
        ('d', 1 | 2) => number(Numeric::Day, count == 2),
        ('D', 1 | 3) => number(Numeric::Ordinal, count == 3),
        ('E', 1..=3) => word(Fixed::ShortWeekdayName),
        ('E', 4) => word(Fixed::LongWeekdayName),
        ('H', 1 | 2) => number(Numeric::Hour, count == 2),
        ('h', 1 | 2) => number(Numeric::Hour12, count == 2),
        ('a', 1) => word(Fixed::UpperAmPm),
        ('m', 1 | 2) => number(Numeric::Minute, count == 2),
        ('s', 1 | 2) => number(Numeric::Second, count == 2),
        ('S', 1..=9) => Piece::Fraction(count as u32),
        _ => return None,
    };
    Some((piece, count))
}

fn postgres_field(rest: &str) -> Option<(Piece, usize)> {
    let fields = [
        ("YYYY", number(Numeric::Year, true)),
        ("YY", number(Numeric::YearMod100, true)),
        ("MM", number(Numeric::Month, true)),
        ("Mon", word(Fixed::ShortMonthName)),
        ("DDD", number(Numeric::Ordinal, true)),
        ("DD", number(Numeric::Day, true)),
        ("Dy", word(Fixed::ShortWeekdayName)),
        ("HH24", number(Numeric::Hour, true)),
        ("HH12", number(Numeric::Hour12, true)),
        ("AM", word(Fixed::UpperAmPm)),
        ("PM", word(Fixed::UpperAmPm)),
        ("MI", number(Numeric::Minute, true)),
        ("SS", number(Numeric::Second, true)),
        ("MS", Piece::Fraction(3)),
        ("US", Piece::Fraction(6)),
        ("T", literal("T")),
    ];
    fields.into_iter().find(|(name, _)| rest.starts_with(name)).map(|(name, piece)| (piece, name.len()))
}
