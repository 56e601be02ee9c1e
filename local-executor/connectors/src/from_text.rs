//! Reads values of any column type from their text, as COPY, CSV and parameters give it.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BinaryArray, StringArray};
use datafusion::arrow::datatypes::DataType;
use hopgate_sql::time::Zone;
use hopgate_sql::{Result, SqlError, SqlState, convert_array, type_name};

pub fn from_text(texts: StringArray, data_type: &DataType, zone: &Zone) -> Result<ArrayRef> {
    match data_type {
        DataType::Utf8 => Ok(Arc::new(texts)),
        DataType::Binary => {
            Ok(Arc::new(texts.iter().map(|text| text.map(bytes).transpose()).collect::<Result<BinaryArray>>()?))
        }
        nested if nested.is_nested() => {
            Err(SqlError::unsupported(format!("reading a {} from text", type_name(nested))))
        }
        _ => {
            let padded = texts.iter().flatten().any(|text| text.trim_ascii().len() < text.len());
            let texts = if padded { texts.iter().map(|text| text.map(str::trim_ascii)).collect() } else { texts };
            // Arrow reads an empty text, or a lone sign or point, as the decimal 0.
            if data_type.is_decimal() && texts.iter().flatten().any(|text| !text.contains(|c: char| c.is_ascii_digit()))
            {
                return Err(SqlState::InvalidTextRepresentation.error("a decimal needs a digit"));
            }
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
