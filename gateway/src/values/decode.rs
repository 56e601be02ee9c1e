//! Reads values from Postgres's text or binary form: a parameter, or a column of a binary COPY.

use std::borrow::Cow;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, ListArray, StringArray, new_empty_array};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{DataType, Field, IntervalMonthDayNano};
use datafusion::common::ScalarValue;
use hopgate_executor::ResultColumn;
use hopgate_pg_catalog::{PgType, Scalar};
use hopgate_types::numeric::NUMERIC;
use hopgate_types::time::Zone;
use hopgate_types::{Result, SqlError, SqlState, array_items, convert_array, from_postgres_text, from_text};

use super::{DAYS_TO_2000, MICROS_TO_2000};

type WireValues<'a> = [Option<Cow<'a, [u8]>>];

/// Decodes a parameter to its wire type.
/// JSON and UUIDs are converted to the expected type, which for JSON may be ROW or MAP.
pub(crate) fn decode(
    bytes: Option<&[u8]>,
    parameter: &ResultColumn,
    is_binary: bool,
    zone: &Zone,
) -> Result<ScalarValue> {
    let is_converted = matches!(parameter.pg_type.scalar, Scalar::Json | Scalar::Jsonb | Scalar::Uuid);
    let target = is_converted.then_some(&parameter.data_type);
    let array = WireDecoder { is_binary, zone }.column(&[bytes.map(Cow::from)], parameter.pg_type, target)?;
    Ok(ScalarValue::try_from_array(&array, 0)?)
}

pub(crate) fn decode_binary(values: &WireValues<'_>, column: &ResultColumn, zone: &Zone) -> Result<ArrayRef> {
    WireDecoder { is_binary: true, zone }.column(values, column.pg_type, Some(&column.data_type))
}

struct WireDecoder<'a> {
    is_binary: bool,
    zone: &'a Zone,
}

impl WireDecoder<'_> {
    fn column(&self, values: &WireValues<'_>, kind: PgType, target: Option<&DataType>) -> Result<ArrayRef> {
        let (zone, natural) = (self.zone, kind.data_type(self.zone));
        if kind.is_array {
            return self.arrays(values, kind.scalar, target);
        }
        if self.is_binary && natural != DataType::Utf8 && kind.scalar != Scalar::Numeric {
            let scalars = values.iter().map(|bytes| match bytes {
                Some(bytes) => binary(bytes, kind.scalar, zone),
                None => Ok(ScalarValue::try_from(&natural)?),
            });
            let array = match scalars.collect::<Result<Vec<_>>>()? {
                none if none.is_empty() => new_empty_array(&natural),
                scalars => ScalarValue::iter_to_array(scalars)?,
            };
            return convert_array(&array, target.unwrap_or(&natural), zone);
        }
        let texts = values.iter().map(|bytes| bytes.as_deref().map(|bytes| self.text(bytes, kind.scalar)).transpose());
        let texts = texts.collect::<Result<StringArray>>()?;
        match (kind.scalar, target) {
            (Scalar::Numeric, None) => decimal_type(&texts).and_then(|narrowest| from_text(texts, &narrowest, zone)),
            (Scalar::Date | Scalar::Time, _) => from_postgres_text(texts, &natural, zone),
            _ => from_postgres_text(texts, target.unwrap_or(&natural), zone),
        }
    }

    fn text<'v>(&self, bytes: &'v [u8], kind: Scalar) -> Result<Cow<'v, str>> {
        let bytes = match kind {
            _ if !self.is_binary => bytes,
            Scalar::Numeric => return numeric(bytes).map(Cow::from).ok_or_else(malformed),
            Scalar::Uuid => return Ok(uuid::Uuid::from_bytes(fixed(bytes)?).to_string().into()),
            Scalar::Jsonb => bytes.strip_prefix(&[1]).ok_or_else(malformed)?,
            _ => bytes,
        };
        let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).map(Cow::from);
        text.ok_or_else(|| SqlState::CharacterNotInRepertoire.error("the text is not UTF-8, or holds a zero byte"))
    }

    fn arrays(&self, values: &WireValues<'_>, item: Scalar, target: Option<&DataType>) -> Result<ArrayRef> {
        let lists = values.iter().map(|bytes| match bytes {
            None => Ok(Vec::new()),
            Some(bytes) if self.is_binary => binary_items(bytes, item),
            Some(bytes) => match self.text(bytes, item)? {
                text if text.chars().filter(|it| !it.is_whitespace()).take(2).eq(['{', '{']) => Err(many_dimensions()),
                text => Ok(array_items(&text)?.into_iter().map(|item| item.map(|it| it.into_bytes().into())).collect()),
            },
        });
        let lists = lists.collect::<Result<Vec<_>>>()?;
        let target = if let Some(DataType::List(item)) = target { Some(item.data_type()) } else { None };
        let items = self.column(&lists.concat(), item.into(), target)?;
        let (field, offsets) = (
            Field::new_list_field(items.data_type().clone(), true),
            OffsetBuffer::from_lengths(lists.iter().map(Vec::len)),
        );
        Ok(Arc::new(ListArray::try_new(
            field.into(),
            offsets,
            items,
            Some(values.iter().map(Option::is_some).collect()),
        )?))
    }
}

fn many_dimensions() -> SqlError {
    SqlError::unsupported("an array of more than one dimension").with_hint("Send it as JSON.")
}

/// Takes a length-prefixed value, where the length -1 means NULL. Returns `None` if the bytes end too early.
pub(crate) fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match i32::from_be_bytes(*bytes.split_off(..4)?.first_chunk()?) {
        -1 => Some(None),
        length => bytes.split_off(..length as u32 as usize).map(Some),
    }
}

fn binary_items(mut bytes: &[u8], kind: Scalar) -> Result<Vec<Option<Cow<'_, [u8]>>>> {
    let mut word = || fixed(bytes.split_off(..4).unwrap_or_default()).map(u32::from_be_bytes);
    let (dimensions, _has_null, oid) = (word()?, word()?, word()?);
    let is_text = |kind| matches!(kind, Scalar::Text | Scalar::Varchar | Scalar::Bpchar | Scalar::Name);
    if !PgType::from_oid(oid)
        .is_some_and(|it| !it.is_array && (it.scalar == kind || is_text(it.scalar) && is_text(kind)))
    {
        return Err(
            SqlState::DatatypeMismatch.error(format!("the array's items are not of the type {}", PgType::from(kind)))
        );
    }
    let (length, _first_index) = match dimensions {
        0 => (0, 1),
        1 => (word()?, word()?),
        _ => return Err(many_dimensions()),
    };
    let items: Option<Vec<_>> = (0..length).map(|_| Some(take_field(&mut bytes)?.map(Cow::from))).collect();
    items.filter(|_| bytes.is_empty()).ok_or_else(malformed)
}

/// The narrowest decimal that holds the numbers.
fn decimal_type(values: &StringArray) -> Result<DataType> {
    let (mut before, mut scale) = (0, 0);
    for value in values.iter().flatten() {
        let (digits, exponent) = value.trim().split_once(['e', 'E']).unwrap_or((value.trim(), "0"));
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        let exponent = i64::from(exponent.parse::<i16>().unwrap_or(i16::MAX));
        scale = scale.max(fraction.len() as i64 - exponent);
        before = before.max(whole.trim_start_matches(['+', '-', '0']).len() as i64 + exponent);
    }
    match before + scale {
        precision @ 0..=38 => Ok(DataType::Decimal128(precision.max(1) as u8, scale as i8)),
        _ => Ok(NUMERIC),
    }
}

fn malformed() -> SqlError {
    SqlState::InvalidBinaryRepresentation.error("the binary value is malformed or out of range")
}

fn fixed<const N: usize>(bytes: &[u8]) -> Result<[u8; N]> {
    bytes.try_into().map_err(|_| malformed())
}

fn binary(bytes: &[u8], kind: Scalar, zone: &Zone) -> Result<ScalarValue> {
    let micros = || i64::from_be_bytes(fixed(bytes)?).checked_add(MICROS_TO_2000).ok_or_else(malformed);
    Ok(match kind {
        Scalar::Bool => (fixed(bytes)? != [0]).into(),
        Scalar::Int2 => i16::from_be_bytes(fixed(bytes)?).into(),
        Scalar::Int4 => i32::from_be_bytes(fixed(bytes)?).into(),
        Scalar::Int8 => i64::from_be_bytes(fixed(bytes)?).into(),
        Scalar::Float4 => f32::from_be_bytes(fixed(bytes)?).into(),
        Scalar::Float8 => f64::from_be_bytes(fixed(bytes)?).into(),
        Scalar::Oid => i64::from(u32::from_be_bytes(fixed(bytes)?)).into(),
        Scalar::Date => ScalarValue::Date32(Some(
            i32::from_be_bytes(fixed(bytes)?).checked_add(DAYS_TO_2000).ok_or_else(malformed)?,
        )),
        Scalar::Time => {
            let micros = Some(i64::from_be_bytes(fixed(bytes)?)).filter(|it| (0..86_400_000_000).contains(it));
            ScalarValue::Time64Microsecond(Some(micros.ok_or_else(malformed)?))
        }
        Scalar::Timestamp => ScalarValue::TimestampMicrosecond(Some(micros()?), None),
        Scalar::Timestamptz => ScalarValue::TimestampMicrosecond(Some(micros()?), Some(zone.name().clone())),
        Scalar::Interval => {
            let bytes = fixed::<16>(bytes)?;
            let nanos = i64::from_be_bytes(fixed(&bytes[..8])?).checked_mul(1000).ok_or_else(malformed)?;
            let (days, months) = (i32::from_be_bytes(fixed(&bytes[8..12])?), i32::from_be_bytes(fixed(&bytes[12..])?));
            ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano::new(months, days, nanos)))
        }
        _ => ScalarValue::Binary(Some(bytes.into())),
    })
}

/// Converts a binary NUMERIC to text. Its digits are in base 10,000, and its weight is the first digit's exponent.
fn numeric(bytes: &[u8]) -> Option<String> {
    let (words, []) = bytes.as_chunks() else { return None };
    let words: Vec<i16> = words.iter().map(|word| i16::from_be_bytes(*word)).collect();
    let [count, weight @ -100..=100, sign @ (0 | 0x4000), scale @ 0..=400, digits @ ..] = words.as_slice() else {
        return None;
    };
    if digits.len() != *count as usize || digits.iter().any(|digit| !(0..10_000).contains(digit)) {
        return None;
    }
    let digit = |power: i16| {
        format!("{:04}", usize::try_from(weight - power).ok().and_then(|index| digits.get(index)).unwrap_or(&0))
    };
    let whole: String = (0..=*weight.max(&0)).rev().map(digit).collect();
    let fraction: String = (1..=(scale + 3) / 4).map(|place| digit(-place)).collect();
    Some(format!("{}{whole}.{}", if *sign == 0 { "" } else { "-" }, &fraction[..*scale as usize]))
}
