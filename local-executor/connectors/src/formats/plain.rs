//! A quick way through lines as programs mostly write them: CSV with no quotes, and flat JSON with no escapes.
//!
//! It reads numbers and times straight off the bytes, in one pass. At anything else, a fault included, it gives
//! up, and the general way reads the same lines again.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::BATCH_ROWS;
use hopgate_types::time::{SECOND, parse_timestamp, tick};

use super::csv::Csv;
use super::values::{Builder, Values};
use super::{Decoder, Format};

struct Column {
    builder: Builder,
    kind: Kind,
    /// Its name as JSON has it, with the quotes.
    name: Vec<u8>,
}

enum Kind {
    Whole,
    /// With the last date that it has read, and that in seconds.
    Time {
        ticks_per_second: i64,
        date: [u8; 10],
        midnight: Option<i64>,
    },
    Other,
}

/// The number that the digits at the start make, and how many they are. It stops before they could overflow.
#[inline(always)]
fn digits(bytes: &[u8]) -> (i64, usize) {
    let (mut value, mut length) = (0, 0);
    while length < 18
        && let Some(digit @ 0..=9) = bytes.get(length).map(|byte| byte.wrapping_sub(b'0'))
    {
        (value, length) = (value * 10 + i64::from(digit), length + 1);
    }
    (value, length)
}

#[inline(always)]
fn whole(bytes: &[u8]) -> Option<(i64, usize)> {
    let sign = usize::from(bytes.first() == Some(&b'-'));
    let (value, length) = digits(&bytes[sign..]);
    // JSON allows no zero in front.
    (length == 1 || length > 1 && bytes[sign] != b'0')
        .then_some((if sign == 1 { -value } else { value }, sign + length))
}

impl Column {
    /// The value that the bytes begin with, and its length.
    #[inline(always)]
    fn leading(&mut self, bytes: &[u8]) -> Option<(i64, usize)> {
        let (ticks_per_second, date, midnight) = match &mut self.kind {
            Kind::Whole => return whole(bytes),
            Kind::Time { ticks_per_second, date, midnight } => (*ticks_per_second, date, midnight),
            Kind::Other => return None,
        };
        let (day, &[b' ' | b'T', h0, h1, b':', m0, m1, b':', s0, s1, ref rest @ ..]) =
            bytes.split_first_chunk::<10>()?
        else {
            return None;
        };
        if day != date {
            let is_date = day[4] == b'-' && day[7] == b'-' && day[9].is_ascii_digit();
            let time = str::from_utf8(day).ok().filter(|_| is_date).and_then(parse_timestamp);
            (*date, *midnight) = (*day, time.map(|(time, _)| (time / SECOND) as i64));
        }
        let pair = |high: u8, low: u8, limit: i64| {
            let (high, low) = (i64::from(high.wrapping_sub(b'0')), i64::from(low.wrapping_sub(b'0')));
            (low < 10 && high * 10 + low < limit).then_some(high * 10 + low)
        };
        let seconds = (*midnight)? + pair(h0, h1, 24)? * 3600 + pair(m0, m1, 60)? * 60 + pair(s0, s1, 60)?;
        let (fraction, length) = match rest.strip_prefix(b".").map(digits) {
            None => (0, 19),
            Some((millis, 3)) if ticks_per_second == 1000 => (millis, 23),
            Some((value, places @ 1..=9)) => (value * ticks_per_second / 10_i64.pow(places as u32), 20 + places),
            Some(_) => return None,
        };
        Some((seconds.checked_mul(ticks_per_second)?.checked_add(fraction)?, length))
    }

    #[inline(always)]
    fn push_whole(&mut self, value: i64) {
        if let Values::Whole(values) = &mut self.builder.values {
            values.push(value);
            self.builder.nulls.append_non_null();
        }
    }
}

impl Decoder {
    /// Whether some whole lines are worth a try, and if so their text.
    pub(crate) fn plain_text(&self, bytes: Vec<u8>) -> Result<String, Vec<u8>> {
        let fits = |csv: &Csv| {
            b",;|\t".contains(&csv.delimiter)
                && !csv.is_spaced
                && self.targets.len() > 1
                && memchr::memchr(csv.quote, &bytes).is_none()
        };
        match self.format.csv.as_ref().is_none_or(fits) && memchr::memchr(0, &bytes).is_none() {
            true => String::from_utf8(bytes).map_err(std::string::FromUtf8Error::into_bytes),
            false => Err(bytes),
        }
    }

    fn starts_blank(&self, text: &str) -> bool {
        !text.starts_with(|it: char| it.is_ascii_alphanumeric())
            && self.is_blank(text.lines().next().unwrap_or_default().as_bytes())
    }

    /// The first lines of such a text, and their length.
    pub(crate) fn plain(&self, text: &str) -> Option<(RecordBatch, usize)> {
        let columns = self.fields.iter().map(|field| {
            let kind = match field.data_type() {
                DataType::Timestamp(unit, _) => {
                    Kind::Time { ticks_per_second: (SECOND / tick(*unit)) as i64, date: [0; 10], midnight: None }
                }
                other => {
                    if other.is_integer() {
                        Kind::Whole
                    } else {
                        Kind::Other
                    }
                }
            };
            let is_plain = self.format.csv.is_some() || field.name().is_ascii();
            Some(Column {
                builder: Builder::new(field, BATCH_ROWS),
                kind,
                name: serde_json::to_vec(field.name()).ok().filter(|_| is_plain)?,
            })
        });
        let (mut columns, mut at, mut rows) = (columns.collect::<Option<Vec<_>>>()?, 0, 0);
        while at < text.len() && rows < BATCH_ROWS {
            at = match &self.format.csv {
                Some(_) if self.skips_empty_rows && self.starts_blank(&text[at..]) => None,
                Some(csv) => fields(text, at, csv, &self.targets, &mut columns, &self.format),
                None => members(text, at, rows, &mut columns, &self.format),
            }?;
            at += match text.as_bytes()[at..] {
                [b'\n', ..] => 1,
                [b'\r', b'\n', ..] => 2,
                [] => 0,
                _ => return None,
            };
            rows += 1;
        }
        Some((self.finish(columns.into_iter().map(|column| column.builder), rows).ok()?, at))
    }
}

/// Each of these gives the place after what it has read.
#[inline(always)]
fn fields(
    text: &str,
    mut at: usize,
    csv: &Csv,
    targets: &[Option<usize>],
    columns: &mut [Column],
    format: &Format,
) -> Option<usize> {
    let bytes = text.as_bytes();
    let ends = |byte: &u8| *byte == csv.delimiter || *byte == b'\n' || *byte == b'\r';
    for (place, target) in targets.iter().enumerate() {
        if place > 0 {
            at = (bytes.get(at) == Some(&csv.delimiter)).then_some(at + 1)?;
        }
        let (rest, mut column) = (&bytes[at..], target.map(|index| &mut columns[index]));
        if let Some(column) = &mut column
            && let Some((value, length)) = column.leading(rest)
            && rest.get(length).is_none_or(ends)
            && csv.null.as_ref().is_none_or(|null| *null.as_bytes() != rest[..length])
        {
            column.push_whole(value);
            at += length;
            continue;
        }
        let end = at + memchr::memchr3(csv.delimiter, b'\n', b'\r', rest).unwrap_or(rest.len());
        if let Some(Column { builder, .. }) = column {
            match &text[at..end] {
                field if csv.null.as_deref() == Some(field) || field.is_empty() && !builder.is_string() => {
                    builder.push_null()
                }
                field => builder.push(field, format).ok()?,
            }
        }
        at = end;
    }
    Some(at)
}

#[inline(always)]
fn after_spaces(bytes: &[u8], mut at: usize) -> usize {
    while bytes.get(at) == Some(&b' ') {
        at += 1;
    }
    at
}

#[inline(always)]
fn after(bytes: &[u8], at: usize, wanted: u8) -> Option<usize> {
    let at = after_spaces(bytes, at);
    (*bytes.get(at)? == wanted).then(|| after_spaces(bytes, at + 1))
}

#[inline(always)]
fn string(bytes: &[u8], at: usize) -> Option<usize> {
    let length = bytes[at..].strip_prefix(b"\"")?.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '))?;
    (bytes[at + 1 + length] == b'"').then_some(at + length + 2)
}

#[inline(always)]
fn scalar(bytes: &[u8], at: usize) -> Option<usize> {
    match bytes[at..] {
        [b'"', ..] => string(bytes, at),
        [b'n', b'u', b'l', b'l', ..] | [b't', b'r', b'u', b'e', ..] => Some(at + 4),
        [b'f', b'a', b'l', b's', b'e', ..] => Some(at + 5),
        _ => {
            let end = at + whole(&bytes[at..])?.1;
            let places = bytes[end..].strip_prefix(b".").map_or(0, |rest| digits(rest).1);
            Some(if places > 0 { end + 1 + places } else { end })
        }
    }
}

#[inline(always)]
fn members(text: &str, at: usize, row: usize, columns: &mut [Column], format: &Format) -> Option<usize> {
    let bytes = text.as_bytes();
    let (mut at, mut next, mut filled) = (after(bytes, at, b'{')?, 0, 0);
    loop {
        let end = string(bytes, at)?;
        let is_named = |index: &usize| columns[*index].name.eq_ignore_ascii_case(&bytes[at..end]);
        let found = (next..columns.len()).find(is_named).or_else(|| (0..next).find(is_named));
        at = after(bytes, end, b':')?;
        at = match found {
            Some(index) if columns[index].builder.len() == row => {
                (next, filled) = (index + 1, filled + 1);
                value(text, at, &mut columns[index], format)
            }
            Some(_) => None,
            None => scalar(bytes, at),
        }?;
        match after(bytes, at, b',') {
            Some(further) => at = further,
            None => break,
        }
    }
    if filled < columns.len() {
        let missing = columns.iter_mut().filter(|column| column.builder.len() == row);
        (!format.needs_every_field).then(|| missing.for_each(|column| column.builder.push_null()))?;
    }
    after(bytes, at, b'}')
}

#[inline(always)]
fn value(text: &str, at: usize, column: &mut Column, format: &Format) -> Option<usize> {
    let bytes = text.as_bytes();
    let is_quoted = *bytes.get(at)? == b'"';
    let start = at + usize::from(is_quoted);
    if is_quoted == matches!(column.kind, Kind::Time { .. })
        && let Some((value, length)) = column.leading(&bytes[start..])
        && matches!((is_quoted, bytes.get(start + length)?), (true, b'"') | (false, b',' | b'}'))
    {
        column.push_whole(value);
        return Some(start + length + usize::from(is_quoted));
    }
    let end = scalar(bytes, at)?;
    match &text[start..end - usize::from(is_quoted)] {
        "null" if !is_quoted => column.builder.push_null(),
        _ if column.builder.field.data_type().is_nested() => return None,
        text => column.builder.push(text, format).ok()?,
    }
    Some(end)
}
