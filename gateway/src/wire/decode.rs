//! Reads a parameter's value from Postgres's text or binary form.

use datafusion::arrow::array::StringArray;
use datafusion::arrow::datatypes::{DataType, IntervalMonthDayNano};
use datafusion::common::ScalarValue;
use hopgate_executor::from_text;
use hopgate_executor::sql::time::Zone;
use hopgate_executor::sql::{Result, SqlError, SqlState, convert_array};

use super::pg_type::{DAYS_TO_2000, MICROS_TO_2000, PgType};

pub(super) fn decode(bytes: Option<&[u8]>, kind: PgType, is_binary: bool, zone: &Zone) -> Result<ScalarValue> {
    match bytes {
        None => Ok(ScalarValue::try_from(kind.data_type(zone))?),
        Some(bytes) if is_binary && kind != PgType::Text => binary(bytes, kind, zone),
        Some(bytes) => match std::str::from_utf8(bytes) {
            Ok(value) if !value.contains('\0') => text(value, kind, zone),
            _ => Err(SqlState::CharacterNotInRepertoire.error("the text is not UTF-8, or holds a zero byte")),
        },
    }
}

fn text(value: &str, kind: PgType, zone: &Zone) -> Result<ScalarValue> {
    let read = |data_type: &DataType| from_text(StringArray::from(vec![value]), data_type, zone);
    let array = match kind {
        PgType::Numeric => read(&decimal_type(value)?)?,
        // JDBC puts an offset after a date.
        PgType::Date => convert_array(&read(&PgType::Timestamp.data_type(zone))?, &DataType::Date32, zone)?,
        _ => read(&kind.data_type(zone))?,
    };
    Ok(ScalarValue::try_from_array(&array, 0)?)
}

/// The narrowest decimal that holds the number.
fn decimal_type(value: &str) -> Result<DataType> {
    let (digits, exponent) = value.trim().split_once(['e', 'E']).unwrap_or((value.trim(), "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let exponent = i64::from(exponent.parse::<i16>().unwrap_or(i16::MAX));
    let scale = (fraction.len() as i64 - exponent).max(0);
    match (whole.trim_start_matches(['+', '-', '0']).len() as i64 + exponent).max(0) + scale {
        precision @ 0..=38 => Ok(DataType::Decimal128(precision.max(1) as u8, scale as i8)),
        _ => Err(SqlState::NumericValueOutOfRange.error("a decimal has at most 38 digits")),
    }
}

fn malformed() -> SqlError {
    SqlState::InvalidBinaryRepresentation.error("the binary value is malformed or out of range")
}

fn fixed<const N: usize>(bytes: &[u8]) -> Result<[u8; N]> {
    bytes.try_into().map_err(|_| malformed())
}

fn binary(bytes: &[u8], kind: PgType, zone: &Zone) -> Result<ScalarValue> {
    let micros = || i64::from_be_bytes(fixed(bytes)?).checked_add(MICROS_TO_2000).ok_or_else(malformed);
    Ok(match kind {
        PgType::Bool => (fixed(bytes)? != [0]).into(),
        PgType::Int2 => i16::from_be_bytes(fixed(bytes)?).into(),
        PgType::Int4 => i32::from_be_bytes(fixed(bytes)?).into(),
        PgType::Int8 => i64::from_be_bytes(fixed(bytes)?).into(),
        PgType::Float4 => f32::from_be_bytes(fixed(bytes)?).into(),
        PgType::Float8 => f64::from_be_bytes(fixed(bytes)?).into(),
        PgType::Bytea | PgType::Text => ScalarValue::Binary(Some(bytes.into())),
        PgType::Date => ScalarValue::Date32(Some(
            i32::from_be_bytes(fixed(bytes)?).checked_add(DAYS_TO_2000).ok_or_else(malformed)?,
        )),
        PgType::Time => ScalarValue::Time64Microsecond(Some(i64::from_be_bytes(fixed(bytes)?))),
        PgType::Timestamp => ScalarValue::TimestampMicrosecond(Some(micros()?), None),
        PgType::Timestamptz => ScalarValue::TimestampMicrosecond(Some(micros()?), Some(zone.name().clone())),
        PgType::Interval => {
            let bytes = fixed::<16>(bytes)?;
            let nanos = i64::from_be_bytes(fixed(&bytes[..8])?).checked_mul(1000).ok_or_else(malformed)?;
            let (days, months) = (i32::from_be_bytes(fixed(&bytes[8..12])?), i32::from_be_bytes(fixed(&bytes[12..])?));
            ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano::new(months, days, nanos)))
        }
        PgType::Numeric => text(&numeric(bytes).ok_or_else(malformed)?, kind, zone)?,
    })
}

/// Spells out a number that comes as digits of base 10,000, of which the first has the given weight.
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
