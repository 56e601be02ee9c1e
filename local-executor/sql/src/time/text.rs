//! Timestamps as ISO text, both ways.

use std::fmt::Write;

use chrono::{Datelike, NaiveDate, Timelike};
use datafusion::arrow::datatypes::TimeUnit;

use super::zone::parse_offset;
use super::{HOUR, MINUTE, Nanos, SECOND, Zone, calendar, nanos_of, tick};
use crate::Result;

/// Reads `2022-08-01[ 12:00[:00[.123]]][Z|+08:00]` as a wall time and the offset that it names.
pub fn parse_timestamp(text: &str) -> Option<(Nanos, Option<Nanos>)> {
    let mut rest = text.trim();
    if rest.eq_ignore_ascii_case("epoch") {
        return Some((0, Some(0)));
    }
    let year = number(&mut rest, 4, 4)?;
    rest = rest.strip_prefix('-')?;
    let month = number(&mut rest, 1, 2)?;
    rest = rest.strip_prefix('-')?;
    let date = NaiveDate::from_ymd_opt(year as i32, month, number(&mut rest, 1, 2)?)?;
    let mut nanos = nanos_of(date.into());

    let time = rest.strip_prefix([' ', 'T', 't']);
    if let Some(time) = time.filter(|time| time.starts_with(|c: char| c.is_ascii_digit())) {
        rest = time;
        let hour = number(&mut rest, 1, 2).filter(|hour| *hour < 24)?;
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
            Some(nanos - Zone::parse(name).and_then(|zone| zone.to_instant_later(nanos)).ok()?)
        }
        offset => Some(parse_offset(offset)?),
    };
    Some((nanos, offset))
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
