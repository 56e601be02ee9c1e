//! Writes a column's values in Postgres's text and binary forms.

use std::fmt::Write;
use std::ops::Range;

use bytes::{BufMut, BytesMut};
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{
    DataType, Date32Type, Fields, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type, IntervalMonthDayNanoType,
    Time64MicrosecondType, TimestampMicrosecondType,
};
use hopgate_executor::ResultColumn;
use hopgate_pg_catalog::{PgType, Scalar};
use hopgate_types::print::{write_postgres_float, write_postgres_timestamp, write_time};
use hopgate_types::time::{DAY, Nanos, Zone, write_interval};
use hopgate_types::{Result, SqlState, convert_array, quote_item};

use super::{DAYS_TO_2000, MICROS_TO_2000};

/// One column of one batch, in the Arrow type that stands for its Postgres type. A decimal is held as text.
pub(crate) struct WireEncoder {
    pub(super) kind: PgType,
    pub(super) parts: Option<Box<NestedEncoders>>,
    array: ArrayRef,
    nulls: Option<NullBuffer>,
    zone: Zone,
}

/// The encoders of a nested value's children: a list's items, a row's fields, or a map's keys and values.
pub(super) enum NestedEncoders {
    Items(OffsetBuffer<i32>, WireEncoder),
    Fields(Fields, Vec<WireEncoder>),
    Entries(OffsetBuffer<i32>, WireEncoder, WireEncoder),
}

/// The indexes of one row's items or entries in the child array.
pub(super) fn places(offsets: &OffsetBuffer<i32>, row: usize) -> Range<usize> {
    offsets[row] as usize..offsets[row + 1] as usize
}

// Writing to a growing buffer cannot fail, so the results of `write!` are dropped in this file.
impl WireEncoder {
    pub(crate) fn all(batch: &RecordBatch, columns: &[ResultColumn], zone: &Zone) -> Result<Vec<Self>> {
        batch.columns().iter().zip(columns).map(|(array, column)| Self::new(array, column.pg_type, zone)).collect()
    }

    fn new(array: &ArrayRef, kind: PgType, zone: &Zone) -> Result<Self> {
        let part = |array: &ArrayRef| Self::new(array, PgType::of(array.data_type()), zone);
        let parts = match array.data_type() {
            DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
                let lists = cast(array, &DataType::List(item.clone()))?;
                let (offsets, items) = (lists.as_list().offsets().clone(), lists.as_list::<i32>().values());
                NestedEncoders::Items(
                    offsets,
                    if kind.is_array { Self::new(items, kind.scalar.into(), zone) } else { part(items) }?,
                )
            }
            DataType::Struct(fields) => NestedEncoders::Fields(
                fields.clone(),
                array.as_struct().columns().iter().map(part).collect::<Result<_>>()?,
            ),
            DataType::Map(..) => {
                let maps = array.as_map();
                NestedEncoders::Entries(maps.offsets().clone(), part(maps.keys())?, part(maps.values())?)
            }
            _ => {
                let held = if kind.scalar == Scalar::Numeric { DataType::Utf8 } else { kind.data_type(zone) };
                let array = convert_array(array, &held, zone)?;
                return Ok(Self { kind, parts: None, nulls: array.logical_nulls(), array, zone: zone.clone() });
            }
        };
        Ok(Self {
            kind,
            parts: Some(Box::new(parts)),
            nulls: array.logical_nulls(),
            array: array.clone(),
            zone: zone.clone(),
        })
    }

    /// Writes a length-prefixed value, or the length -1 for NULL, as rows and arrays hold it.
    pub(crate) fn field(&self, row: usize, is_binary: bool, out: &mut BytesMut) -> Result<()> {
        let at = out.len();
        out.put_i32(-1);
        if !self.is_null(row) {
            if is_binary { self.binary(row, out) } else { self.text(row, out) }?;
            let length = i32::try_from(out.len() - at - 4);
            let length = length.map_err(|_| SqlState::ProgramLimitExceeded.error("a value is longer than 2 GB"))?;
            out[at..at + 4].copy_from_slice(&length.to_be_bytes());
        }
        Ok(())
    }

    fn nested(&self, parts: &NestedEncoders, row: usize, is_binary: bool, out: &mut BytesMut) -> Result<()> {
        let (NestedEncoders::Items(offsets, items), true) = (parts, self.kind.is_array) else {
            return self.json(row, out);
        };
        let mut places = places(offsets, row);
        if is_binary {
            // The dimensions, whether there is a NULL, the items' type, and each dimension's length and first index.
            let has_null = places.clone().any(|place| items.is_null(place));
            let header = [(!places.is_empty()).into(), has_null.into(), items.kind.oid(), places.len() as u32, 1];
            header[..if places.is_empty() { 3 } else { 5 }].iter().for_each(|word| out.put_u32(*word));
            return places.try_for_each(|place| items.field(place, true, out));
        }
        out.put_u8(b'{');
        for place in places.clone() {
            out.extend((place > places.start).then_some(b','));
            if items.is_null(place) {
                out.put_slice(b"NULL")
            } else {
                out.put_slice(quote_item(&items.string(place)?).as_bytes())
            }
        }
        out.put_u8(b'}');
        Ok(())
    }

    pub(super) fn string(&self, row: usize) -> Result<String> {
        let mut text = BytesMut::new();
        self.text(row, &mut text).map(|()| String::from_utf8_lossy(&text).into_owned())
    }

    pub(crate) fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    fn value<T: datafusion::arrow::datatypes::ArrowPrimitiveType>(&self, row: usize) -> T::Native {
        self.array.as_primitive::<T>().value(row)
    }

    pub(crate) fn text(&self, row: usize, out: &mut BytesMut) -> Result<()> {
        if let Some(parts) = &self.parts {
            return self.nested(parts, row, false, out);
        }
        let mut digits = itoa::Buffer::new();
        match self.kind.scalar {
            Scalar::Bool => out.put_u8(if self.array.as_boolean().value(row) { b't' } else { b'f' }),
            Scalar::Int2 => out.put_slice(digits.format(self.value::<Int16Type>(row)).as_bytes()),
            Scalar::Int4 => out.put_slice(digits.format(self.value::<Int32Type>(row)).as_bytes()),
            Scalar::Int8 | Scalar::Oid => out.put_slice(digits.format(self.value::<Int64Type>(row)).as_bytes()),
            Scalar::Float4 => put(out, |text| write_postgres_float(text, self.value::<Float32Type>(row))),
            Scalar::Float8 => put(out, |text| write_postgres_float(text, self.value::<Float64Type>(row))),
            Scalar::Bytea => {
                out.put_slice(b"\\x");
                self.array.as_binary::<i32>().value(row).iter().for_each(|byte| _ = write!(out, "{byte:02x}"));
            }
            Scalar::Date => {
                let text = timestamp(Nanos::from(self.value::<Date32Type>(row)) * DAY, None)?;
                out.put_slice(text.split(' ').next().unwrap_or_default().as_bytes());
            }
            Scalar::Time => put(out, |text| write_time(text, self.value::<Time64MicrosecondType>(row))),
            Scalar::Timestamp | Scalar::Timestamptz => {
                let zone = (self.kind.scalar == Scalar::Timestamptz).then_some(&self.zone);
                out.put_slice(
                    timestamp(Nanos::from(self.value::<TimestampMicrosecondType>(row)) * 1000, zone)?.as_bytes(),
                )
            }
            Scalar::Interval => put(out, |text| write_interval(text, self.value::<IntervalMonthDayNanoType>(row))),
            _ => out.put_slice(self.array.as_string::<i32>().value(row).as_bytes()),
        }
        Ok(())
    }

    fn binary(&self, row: usize, out: &mut BytesMut) -> Result<()> {
        if let Some(parts) = &self.parts {
            return self.nested(parts, row, true, out);
        }
        match self.kind.scalar {
            Scalar::Bool => out.put_u8(self.array.as_boolean().value(row).into()),
            Scalar::Int2 => out.put_i16(self.value::<Int16Type>(row)),
            Scalar::Int4 => out.put_i32(self.value::<Int32Type>(row)),
            Scalar::Int8 => out.put_i64(self.value::<Int64Type>(row)),
            Scalar::Float4 => out.put_f32(self.value::<Float32Type>(row)),
            Scalar::Float8 => out.put_f64(self.value::<Float64Type>(row)),
            Scalar::Uuid => out.put_slice(&hopgate_types::parse_uuid(self.array.as_string::<i32>().value(row))?),
            Scalar::Jsonb => {
                // The version of the binary format.
                out.put_u8(1);
                self.text(row, out)?;
            }
            Scalar::Oid => out.put_u32(self.value::<Int64Type>(row) as u32),
            Scalar::Char => out.put_u8(self.array.as_string::<i32>().value(row).bytes().next().unwrap_or(0)),
            Scalar::Numeric => numeric(self.array.as_string::<i32>().value(row), out),
            Scalar::Bytea => out.put_slice(self.array.as_binary::<i32>().value(row)),
            Scalar::Date => out.put_i32(self.value::<Date32Type>(row).saturating_sub(DAYS_TO_2000)),
            Scalar::Time => out.put_i64(self.value::<Time64MicrosecondType>(row)),
            Scalar::Timestamp | Scalar::Timestamptz => {
                out.put_i64(self.value::<TimestampMicrosecondType>(row).saturating_sub(MICROS_TO_2000))
            }
            Scalar::Interval => {
                let value = self.value::<IntervalMonthDayNanoType>(row);
                out.put_i64(value.nanoseconds / 1000);
                out.put_i32(value.days);
                out.put_i32(value.months);
            }
            _ => return self.text(row, out),
        }
        Ok(())
    }
}

/// Appends what a function writes as text.
fn put(out: &mut BytesMut, write: impl FnOnce(&mut String)) {
    let mut text = String::with_capacity(32);
    write(&mut text);
    out.put_slice(text.as_bytes());
}

fn timestamp(time: Nanos, zone: Option<&Zone>) -> Result<String> {
    let mut text = String::with_capacity(32);
    write_postgres_timestamp(&mut text, time, zone).map(|()| text)
}

/// Writes a decimal's text as a binary NUMERIC: the digit count, weight, sign and scale, then digits in base 10,000.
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
