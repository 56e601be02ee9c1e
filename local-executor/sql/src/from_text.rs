//! Reads values of any column type from their text, as COPY, CSV and parameters give it.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BinaryArray, StringArray};
use datafusion::arrow::datatypes::DataType;

use crate::time::Zone;
use crate::{Result, SqlState, convert_array};

pub fn from_text(texts: StringArray, data_type: &DataType, zone: &Zone) -> Result<ArrayRef> {
    match data_type {
        DataType::Utf8 => Ok(Arc::new(texts)),
        DataType::Binary => {
            Ok(Arc::new(texts.iter().map(|text| text.map(bytes).transpose()).collect::<Result<BinaryArray>>()?))
        }
        nested if nested.is_nested() => crate::nested::read(&texts, nested, zone),
        _ => {
            let padded = texts.iter().flatten().any(|text| text.trim_ascii().len() < text.len());
            let texts = if padded { texts.iter().map(|text| text.map(str::trim_ascii)).collect() } else { texts };
            // Arrow reads an empty text, or a lone sign or point, as the decimal 0.
            if data_type.is_decimal() && texts.iter().flatten().any(|text| !text.contains(|c: char| c.is_ascii_digit()))
            {
                return Err(SqlState::InvalidTextRepresentation.error("a decimal needs a digit"));
            }
            let has_exponents = data_type.is_decimal() && texts.iter().flatten().any(|text| text.contains(['e', 'E']));
            let texts = if has_exponents {
                texts.iter().map(|text| text.map(|it| without_exponent(it).unwrap_or_else(|| it.into()))).collect()
            } else {
                texts
            };
            convert_array(&(Arc::new(texts) as ArrayRef), data_type, zone)
        }
    }
}

/// Postgres's `\x48656c`, or else the text's own bytes.
fn bytes(text: &str) -> Result<Vec<u8>> {
    let Some(digits) = text.strip_prefix("\\x") else {
        return Ok(text.into());
    };
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let pairs = digits.as_bytes().chunks(2).map(|pair| Some((digit(pair.first()?)? * 16 + digit(pair.get(1)?)?) as u8));
    pairs.collect::<Option<_>>().ok_or_else(|| SqlState::InvalidTextRepresentation.error("invalid hexadecimal digits"))
}

/// `1.25E+3` as `1250.`, which Arrow can read as a decimal.
fn without_exponent(text: &str) -> Option<String> {
    let (number, exponent) = text.split_once(['e', 'E'])?;
    let digits = number.trim_start_matches(['+', '-']);
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let point = whole.len() as isize + isize::from(exponent.parse::<i8>().ok().filter(|_| !digits.is_empty())?);
    let padded = format!(
        "{}{:0<2$}",
        "0".repeat(point.min(0).unsigned_abs()),
        [whole, fraction].concat(),
        point.max(0) as usize
    );
    let (whole, fraction) = padded.split_at_checked(point.max(0) as usize)?;
    Some(format!("{}0{whole}.{fraction}", &number[..number.len() - digits.len()]))
}
