//! The quick path through lines as programs mostly write them: CSV with no quotes, and flat JSON with no escapes.
//!
//! The quick path parses numbers and times straight from the bytes, in one pass. On anything else, including an error,
//! it gives up, and the general decoder reads the same lines again.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::BATCH_ROWS;
use hopgate_types::time::{SECOND, parse_timestamp, tick};
use hopgate_types::{ColumnBuffer, ColumnBuilder};

use super::decoder::TextDecoder;

pub(crate) struct QuickColumn {
    pub(crate) builder: ColumnBuilder,
    pub(crate) kind: QuickKind,
    /// The column's name as a JSON string, with the quotes.
    pub(crate) name: Vec<u8>,
}

pub(crate) enum QuickKind {
    Integer,
    /// A timestamp. The last date read is cached with its midnight in seconds, so that a repeated date is parsed once.
    Time {
        ticks_per_second: i64,
        date: [u8; 10],
        midnight: Option<i64>,
    },
    Other,
}

/// The value of the leading digits, and how many they are. It stops after 18, before they could overflow.
#[inline(always)]
pub(crate) fn digits(bytes: &[u8]) -> (i64, usize) {
    let (mut value, mut length) = (0, 0);
    while length < 18
        && let Some(digit @ 0..=9) = bytes.get(length).map(|byte| byte.wrapping_sub(b'0'))
    {
        (value, length) = (value * 10 + i64::from(digit), length + 1);
    }
    (value, length)
}

#[inline(always)]
pub(crate) fn integer(bytes: &[u8]) -> Option<(i64, usize)> {
    let sign = usize::from(bytes.first() == Some(&b'-'));
    let (value, length) = digits(&bytes[sign..]);
    // JSON allows no leading zero.
    (length == 1 || length > 1 && bytes[sign] != b'0')
        .then_some((if sign == 1 { -value } else { value }, sign + length))
}

impl QuickColumn {
    /// The value that the bytes begin with, and its length.
    #[inline(always)]
    pub(crate) fn leading(&mut self, bytes: &[u8]) -> Option<(i64, usize)> {
        let (ticks_per_second, date, midnight) = match &mut self.kind {
            QuickKind::Integer => return integer(bytes),
            QuickKind::Time { ticks_per_second, date, midnight } => (*ticks_per_second, date, midnight),
            QuickKind::Other => return None,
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
    pub(crate) fn push_integer(&mut self, value: i64) {
        if let ColumnBuffer::Integer(values) = &mut self.builder.values {
            values.push(value);
            self.builder.nulls.append_non_null();
        }
    }
}

/// Decodes the first lines of `text`, and returns their rows and their length in bytes. `read_record` takes a record's
/// start offset and its row number, and returns its end offset.
#[inline(always)]
pub(crate) fn decode_lines(
    decoder: &impl TextDecoder,
    text: &str,
    read_record: impl Fn(usize, usize, &mut [QuickColumn]) -> Option<usize>,
) -> Option<(RecordBatch, usize)> {
    let columns = decoder.fields().iter().map(|field| {
        let kind = match field.data_type() {
            DataType::Timestamp(unit, _) => {
                QuickKind::Time { ticks_per_second: (SECOND / tick(*unit)) as i64, date: [0; 10], midnight: None }
            }
            integer if integer.is_integer() => QuickKind::Integer,
            _ => QuickKind::Other,
        };
        Some(QuickColumn {
            builder: ColumnBuilder::new(field, BATCH_ROWS),
            kind,
            name: serde_json::to_vec(field.name()).ok()?,
        })
    });
    let (mut columns, mut at, mut rows) = (columns.collect::<Option<Vec<_>>>()?, 0, 0);
    while at < text.len() && rows < BATCH_ROWS {
        at = read_record(at, rows, &mut columns)?;
        at += match text.as_bytes()[at..] {
            [b'\n', ..] => 1,
            [b'\r', b'\n', ..] => 2,
            [] => 0,
            _ => return None,
        };
        rows += 1;
    }
    Some((decoder.finish(columns.into_iter().map(|column| column.builder), rows).ok()?, at))
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::datatypes::{Field, Fields, TimeUnit};
    use fastrand::Rng;
    use hopgate_types::OptionMap;

    use super::*;
    use crate::{OptionReader, open_format};

    const INTEGERS: &[&str] = &[
        "0",
        "7",
        "-12",
        "-0",
        "007",
        "+5",
        "7.0",
        "1e3",
        "2147483648",
        "999999999999999999",
        "9223372036854775807",
        "9223372036854775808",
    ];
    const DOUBLES: &[&str] = &["1.5", "-0.25", "3", "1e-3", ".5", "5.", "NaN", "0.1234567890123456789012"];
    const TIMES: &[&str] = &[
        "2024-02-29 23:59:59",
        "2022-08-01T12:00:00.5",
        "1969-12-31 23:59:59.999",
        "2022-08-01 12:00:00.123456789",
        "2022-08-01 12:00:00+08:00",
        "2022-08-01 12:00:00Z",
        "2023-02-29 00:00:00",
        "2022-08-01 24:00:00",
        "2022-08-01 12:00:60",
        "2022-08-01 12:00:00.",
        "2022-08-01",
        "1659355200000",
    ];
    const TEXTS: &[&str] = &["eu", "é ü", "12", "null", "true", "", " padded ", "{}", "back\\slash"];

    fn random_field(rng: &mut Rng, index: usize) -> (Field, &'static [&'static str]) {
        let unit =
            rng.choice([TimeUnit::Second, TimeUnit::Millisecond, TimeUnit::Microsecond, TimeUnit::Nanosecond]).unwrap();
        let types = [
            (DataType::Int32, INTEGERS),
            (DataType::Int64, INTEGERS),
            (DataType::Float64, DOUBLES),
            (DataType::Decimal128(10, 2), DOUBLES),
            (DataType::Timestamp(unit, None), TIMES),
            (DataType::Timestamp(unit, Some("UTC".into())), TIMES),
            (DataType::Utf8, TEXTS),
        ];
        let (data_type, values) = rng.choice(types).unwrap();
        (Field::new(format!("c{index}"), data_type, rng.u8(0..8) > 0), values)
    }

    /// Mostly one of the first and plainest values, and now and then one of another type.
    fn random_value(rng: &mut Rng, own: &'static [&'static str]) -> &'static str {
        let values = match rng.u8(0..20) {
            0 => rng.choice([INTEGERS, DOUBLES, TIMES, TEXTS]).unwrap(),
            1..7 => own,
            _ => &own[..3],
        };
        values[rng.usize(..values.len())]
    }

    /// Wherever the quick path gives rows, the general decoder must give the same.
    fn compare(name: &str, record: impl Fn(&mut Rng, &[&'static [&'static str]]) -> String) {
        let mut compared = 0;
        for seed in 0..4000 {
            let mut rng = Rng::with_seed(seed);
            let (fields, values): (Vec<_>, Vec<_>) =
                (0..rng.usize(2..5)).map(|index| random_field(&mut rng, index)).unzip();
            let wanted: Fields = fields.iter().filter(|_| rng.u8(0..4) > 0).cloned().collect();
            let options = [("csv.null-literal", "7"), ("json.fail-on-missing-field", "true")]
                .into_iter()
                .filter(|_| rng.u8(0..4) == 0);
            let options: OptionMap = options.map(|(key, value)| (key.into(), value.into())).collect();
            let format = open_format(name, "", &OptionReader::new("test", &options), fields.into(), &[]).unwrap();
            let decoder = format.line_decoder(&wanted).unwrap();
            let records: Vec<_> = (0..rng.usize(1..4)).map(|_| record(&mut rng, &values)).collect();
            let text = records.join(rng.choice(["\n", "\r\n"]).unwrap()) + rng.choice(["", "\n"]).unwrap();
            let Some((quick, length)) =
                decoder.suits_quick_path(text.as_bytes()).then(|| decoder.decode_quickly(&text)).flatten()
            else {
                continue;
            };
            let general =
                decoder.decode(&records.iter().map(String::as_bytes).collect::<Vec<_>>(), &|index| index.to_string());
            assert_eq!(general.map(|rows| (rows.batch, text.len())), Ok((quick, length)), "seed {seed}: {text}");
            compared += 1;
        }
        assert!((1000..3900).contains(&compared), "the quick path took {compared} texts");
    }

    #[test]
    fn csv_is_read_as_by_the_general_decoder() {
        compare("csv", |rng, columns| {
            let fields: Vec<_> = columns.iter().map(|values| random_value(rng, values)).collect();
            fields.join(",") + if rng.u8(0..40) == 0 { ",extra" } else { "" }
        });
    }

    #[test]
    fn json_is_read_as_by_the_general_decoder() {
        compare("json", |rng, columns| {
            let mut members = Vec::new();
            for (index, values) in columns.iter().enumerate() {
                let (value, space) = (random_value(rng, values), rng.choice(["", "", " "]).unwrap());
                let quote = if (*values == TIMES || *values == TEXTS) != (rng.u8(0..12) == 0) { "\"" } else { "" };
                let name = rng.choice(["c", "c", "c", "c", "c", "C", "other"]).unwrap();
                let member = format!("\"{name}{index}\"{space}:{space}{quote}{value}{quote}{space}");
                members.extend(std::iter::repeat_n(member, if rng.u8(0..40) == 0 { 2 } else { 1 }));
            }
            rng.shuffle(&mut members);
            format!("{{{}}}", members.join(","))
        });
    }
}
