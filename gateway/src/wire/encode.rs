//! Writes a column's values in Postgres's text and binary forms.

use std::fmt::Write;
use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use datafusion::arrow::array::{Array, ArrayRef, AsArray, StringArray};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::datatypes::{
    DataType, Date32Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type, IntervalMonthDayNano,
    IntervalMonthDayNanoType, Time64MicrosecondType, TimeUnit, TimestampMicrosecondType,
};
use datafusion::arrow::util::display::array_value_to_string;
use hopgate_executor::sql::time::{DAY, Nanos, SECOND, Zone, write_timestamp};
use hopgate_executor::sql::{Result, convert_array};

use super::pg_type::{DAYS_TO_2000, MICROS_TO_2000, PgType};

/// One column of one batch, in the Arrow type that stands for its Postgres type. A decimal is held as text.
pub(super) struct Encoder {
    kind: PgType,
    array: ArrayRef,
    nulls: Option<NullBuffer>,
    zone: Zone,
}

// Writing to a growing buffer cannot fail, so the results of `write!` are dropped in this file.
impl Encoder {
    pub(super) fn new(array: &ArrayRef, zone: &Zone) -> Result<Self> {
        let kind = PgType::of(array.data_type());
        let array = match kind {
            PgType::Text if array.data_type().is_nested() => nested(array, zone)?,
            PgType::Numeric => convert_array(array, &DataType::Utf8, zone)?,
            _ => convert_array(array, &kind.data_type(zone), zone)?,
        };
        Ok(Self { kind, nulls: array.logical_nulls(), array, zone: zone.clone() })
    }

    pub(super) fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    fn value<T: datafusion::arrow::datatypes::ArrowPrimitiveType>(&self, row: usize) -> T::Native {
        self.array.as_primitive::<T>().value(row)
    }

    pub(super) fn text(&self, row: usize, out: &mut BytesMut) -> Result<()> {
        let mut digits = itoa::Buffer::new();
        match self.kind {
            PgType::Bool => out.put_u8(if self.array.as_boolean().value(row) { b't' } else { b'f' }),
            PgType::Int2 => out.put_slice(digits.format(self.value::<Int16Type>(row)).as_bytes()),
            PgType::Int4 => out.put_slice(digits.format(self.value::<Int32Type>(row)).as_bytes()),
            PgType::Int8 => out.put_slice(digits.format(self.value::<Int64Type>(row)).as_bytes()),
            PgType::Float4 => float(self.value::<Float32Type>(row), 1e6, out),
            PgType::Float8 => float(self.value::<Float64Type>(row), 1e15, out),
            PgType::Text | PgType::Numeric => out.put_slice(self.array.as_string::<i32>().value(row).as_bytes()),
            PgType::Bytea => {
                out.put_slice(b"\\x");
                self.array.as_binary::<i32>().value(row).iter().for_each(|byte| _ = write!(out, "{byte:02x}"));
            }
            PgType::Date => {
                let text = timestamp(Nanos::from(self.value::<Date32Type>(row)) * DAY)?;
                out.put_slice(text.split(' ').next().unwrap_or_default().as_bytes());
            }
            PgType::Time => clock(self.value::<Time64MicrosecondType>(row), out),
            PgType::Timestamp => {
                out.put_slice(timestamp(Nanos::from(self.value::<TimestampMicrosecondType>(row)) * 1000)?.as_bytes())
            }
            PgType::Timestamptz => {
                let instant = Nanos::from(self.value::<TimestampMicrosecondType>(row)) * 1000;
                let offset = self.zone.offset_at(instant)?;
                let seconds = offset.abs() / SECOND;
                let parts = format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
                _ = write!(
                    out,
                    "{}{}{}",
                    timestamp(instant + offset)?,
                    if offset < 0 { '-' } else { '+' },
                    parts.trim_end_matches(":00")
                );
            }
            PgType::Interval => interval(self.value::<IntervalMonthDayNanoType>(row), out),
        }
        Ok(())
    }

    pub(super) fn binary(&self, row: usize, out: &mut BytesMut) -> Result<()> {
        match self.kind {
            PgType::Bool => out.put_u8(self.array.as_boolean().value(row).into()),
            PgType::Int2 => out.put_i16(self.value::<Int16Type>(row)),
            PgType::Int4 => out.put_i32(self.value::<Int32Type>(row)),
            PgType::Int8 => out.put_i64(self.value::<Int64Type>(row)),
            PgType::Float4 => out.put_f32(self.value::<Float32Type>(row)),
            PgType::Float8 => out.put_f64(self.value::<Float64Type>(row)),
            PgType::Text => return self.text(row, out),
            PgType::Numeric => numeric(self.array.as_string::<i32>().value(row), out),
            PgType::Bytea => out.put_slice(self.array.as_binary::<i32>().value(row)),
            PgType::Date => out.put_i32(self.value::<Date32Type>(row).saturating_sub(DAYS_TO_2000)),
            PgType::Time => out.put_i64(self.value::<Time64MicrosecondType>(row)),
            PgType::Timestamp | PgType::Timestamptz => {
                out.put_i64(self.value::<TimestampMicrosecondType>(row).saturating_sub(MICROS_TO_2000))
            }
            PgType::Interval => {
                let value = self.value::<IntervalMonthDayNanoType>(row);
                out.put_i64(value.nanoseconds / 1000);
                out.put_i32(value.days);
                out.put_i32(value.months);
            }
        }
        Ok(())
    }
}

/// The shortest digits that read back as the same value, with an exponent from `large` on.
fn float<F: Into<f64> + Copy + std::fmt::Display + std::fmt::LowerExp>(value: F, large: f64, out: &mut BytesMut) {
    let wide: f64 = value.into();
    _ = match wide.abs() {
        f64::INFINITY => out.write_str(if wide < 0.0 { "-Infinity" } else { "Infinity" }),
        size if size >= large || size < 1e-4 && size != 0.0 => {
            let text = format!("{value:e}");
            let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
            write!(out, "{digits}e{:+03}", exponent.parse::<i32>().unwrap_or_default())
        }
        _ => write!(out, "{value}"),
    };
}

/// Postgres leaves out the trailing zeros of a fraction.
fn timestamp(time: Nanos) -> Result<String> {
    let mut text = String::with_capacity(26);
    write_timestamp(&mut text, time, if time % SECOND == 0 { TimeUnit::Second } else { TimeUnit::Microsecond })?;
    if time % SECOND != 0 {
        text.truncate(text.trim_end_matches('0').len());
    }
    Ok(text)
}

fn clock(micros: i64, out: &mut BytesMut) {
    let (seconds, fraction) = (micros.unsigned_abs() / 1_000_000, format!(".{:06}", micros.unsigned_abs() % 1_000_000));
    let (sign, fraction) = (if micros < 0 { "-" } else { "" }, fraction.trim_end_matches('0').trim_end_matches('.'));
    _ = write!(out, "{sign}{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

fn interval(value: IntervalMonthDayNano, out: &mut BytesMut) {
    let start = out.len();
    for (count, unit) in [(value.months / 12, "year"), (value.months % 12, "mon"), (value.days, "day")] {
        if count != 0 {
            _ = write!(out, "{count} {unit}{} ", if count == 1 { "" } else { "s" });
        }
    }
    if value.nanoseconds != 0 || out.len() == start {
        clock(value.nanoseconds / 1000, out)
    } else {
        out.truncate(out.len() - 1)
    }
}

/// A decimal's text as digits of base 10,000, after their count, weight, sign and scale.
fn numeric(text: &str, out: &mut BytesMut) {
    let (whole, fraction) = text.trim_start_matches('-').split_once('.').unwrap_or((text.trim_start_matches('-'), ""));
    let (before, after) = (whole.len().next_multiple_of(4), fraction.len().next_multiple_of(4));
    let padded = format!("{whole:0>before$}{fraction:0<after$}");
    let digits: Vec<i16> = padded
        .as_bytes()
        .chunks(4)
        .map(|four| four.iter().fold(0, |sum, digit| sum * 10 + i16::from(digit - b'0')))
        .collect();
    let first = digits.iter().position(|digit| *digit != 0).unwrap_or(0);
    let end = digits.iter().rposition(|digit| *digit != 0).map_or(0, |last| last + 1);
    let sign = if text.starts_with('-') { 0x4000 } else { 0 };
    let header = [(end - first) as i16, (before / 4) as i16 - 1 - first as i16, sign, fraction.len() as i16];
    header.iter().chain(&digits[first..end]).for_each(|word| out.put_i16(*word));
}

/// An array as Postgres prints it. Any other nested value is printed as Arrow does.
fn nested(array: &ArrayRef, zone: &Zone) -> Result<ArrayRef> {
    let list = |items: ArrayRef| -> Result<String> {
        let (encoder, mut text) = (Encoder::new(&items, zone)?, BytesMut::new());
        let printed = (0..items.len()).map(|item| {
            if encoder.is_null(item) {
                return Ok("NULL".into());
            }
            encoder.text(item, &mut text)?;
            let item = String::from_utf8_lossy(&text.split()).into_owned();
            let is_plain = !item.is_empty()
                && !item.eq_ignore_ascii_case("null")
                && !item.contains(|c: char| c.is_whitespace() || "{},\"\\".contains(c));
            let is_list = matches!(items.data_type(), DataType::List(_));
            Ok(if is_plain || is_list {
                item
            } else {
                format!("\"{}\"", item.replace('\\', "\\\\").replace('"', "\\\""))
            })
        });
        Ok(format!("{{{}}}", printed.collect::<Result<Vec<_>>>()?.join(",")))
    };
    let texts = (0..array.len()).map(|row| match array.as_list_opt::<i32>() {
        _ if array.is_null(row) => Ok(None),
        Some(lists) => list(lists.value(row)).map(Some),
        None => Ok(Some(array_value_to_string(array, row)?)),
    });
    Ok(Arc::new(texts.collect::<Result<StringArray>>()?))
}
