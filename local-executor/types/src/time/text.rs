//! Parses and prints timestamps as ISO text.

use std::fmt::Write;

use chrono::{Datelike, NaiveDate, Timelike};
use datafusion::arrow::datatypes::TimeUnit;

use super::zone::parse_offset;
use super::{DAY, HOUR, MINUTE, Nanos, SECOND, calendar, nanos_of, tick};
use crate::Result;
use crate::time::Zone;

/// A timestamp as it is written.
pub struct WrittenTimestamp {
    pub day: Nanos,
    /// The time of day, up to and including `24:00:00`.
    pub(crate) time: Nanos,
    offset: Option<Nanos>,
}

/// Reads `2022-08-01[ 12:00[:00[.123]]][Z|+08:00]` as a wall time and the offset that it names.
pub fn parse_timestamp(text: &str) -> Option<(Nanos, Option<Nanos>)> {
    read_timestamp(text).map(|it| (it.day + it.time, it.offset))
}

pub fn read_timestamp(text: &str) -> Option<WrittenTimestamp> {
    let mut rest = text.trim();
    if rest.eq_ignore_ascii_case("epoch") {
        return Some(WrittenTimestamp { day: 0, time: 0, offset: Some(0) });
    }
    let year = number(&mut rest, 4, 4)?;
    let is_compact = !rest.starts_with('-');
    let mut part = || {
        rest = if is_compact { rest } else { rest.strip_prefix('-')? };
        number(&mut rest, 1 + usize::from(is_compact), 2)
    };
    let (day, mut nanos) = (nanos_of(NaiveDate::from_ymd_opt(year as i32, part()?, part()?)?.into()), 0);

    let time = rest.strip_prefix([' ', 'T', 't']);
    if let Some(time) = time.filter(|time| time.starts_with(|c: char| c.is_ascii_digit())) {
        rest = time;
        let hour = number(&mut rest, 1, 2)?;
        nanos += Nanos::from(hour) * HOUR;
        rest = rest.strip_prefix(':')?;
        nanos += Nanos::from(number(&mut rest, 1, 2).filter(|minute| *minute < 60)?) * MINUTE;
        if let Some(seconds) = rest.strip_prefix(':') {
            rest = seconds;
            nanos += Nanos::from(number(&mut rest, 1, 2).filter(|second| *second < 60)?) * SECOND;
            if let Some(fraction) = rest.strip_prefix('.') {
                rest = fraction;
                let value = number(&mut rest, 1, 9)?;
                nanos += Nanos::from(value) * 10_i128.pow((9 - (fraction.len() - rest.len())) as u32);
                rest = rest.trim_start_matches(|c: char| c.is_ascii_digit());
            }
        }
        if let Some((half, after)) = rest.trim_start().split_at_checked(2)
            && let Some(half) = ["am", "pm"].iter().position(|it| half.eq_ignore_ascii_case(it))
            && hour <= 12
            && !after.starts_with(char::is_alphabetic)
        {
            nanos += (half as Nanos - Nanos::from(hour / 12)) * 12 * HOUR;
            rest = after;
        }
    }
    let offset = match rest.trim_start() {
        "" => None,
        "Z" | "z" | "UTC" | "GMT" => Some(0),
        name if name.contains('/') => {
            Some(day + nanos - Zone::parse(name).and_then(|zone| zone.to_instant_later(day + nanos)).ok()?)
        }
        offset => Some(parse_offset(offset)?),
    };
    (nanos <= DAY).then_some(WrittenTimestamp { day, time: nanos, offset })
}

/// As Postgres reads a fraction of a second: to the nearest microsecond, by way of a double.
pub(crate) fn in_microseconds(time: Nanos) -> Nanos {
    let fraction = time.rem_euclid(SECOND);
    time - fraction + (fraction as f64 / 1e9 * 1e6).round_ties_even() as Nanos * 1000
}

fn number(text: &mut &str, fewest: usize, most: usize) -> Option<u32> {
    let digits = text.bytes().take(most).take_while(u8::is_ascii_digit).count();
    let value = text.bytes().take(digits).fold(0, |sum, digit| sum * 10 + u32::from(digit - b'0'));
    *text = &text[digits..];
    (digits >= fewest).then_some(value)
}

/// Appends a wall time with exactly the fraction digits of `unit`, as Flink prints it.
pub fn write_timestamp(out: &mut String, nanos: Nanos, unit: TimeUnit) -> Result<()> {
    let time = calendar(nanos)?;
    // Writing to a String cannot fail.
    let _ = write!(out, "{:04}", time.year());
    let parts =
        [('-', time.month()), ('-', time.day()), (' ', time.hour()), (':', time.minute()), (':', time.second())];
    for (separator, value) in parts {
        out.extend([separator, char::from(b'0' + (value / 10) as u8), char::from(b'0' + (value % 10) as u8)]);
    }
    let digits = (SECOND / tick(unit)).ilog10() as usize;
    if digits > 0 {
        let _ = write!(out, ".{:0digits$}", time.nanosecond() / tick(unit) as u32);
    }
    Ok(())
}
