//! Reads values of any column type from their text, as COPY, CSV and parameters give it.

use crate::{JSON, JSONB, UUID};
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BinaryArray, StringArray};
use datafusion::arrow::datatypes::DataType;

use crate::time::Zone;
use crate::{Caster, Dialect, Result, SqlState, convert_array};

pub fn from_text(texts: StringArray, data_type: &DataType, zone: &Zone) -> Result<ArrayRef> {
    match data_type {
        DataType::Utf8 => Ok(Arc::new(texts)),
        DataType::Decimal128(..) | DataType::Decimal256(..) | DataType::Interval(_) | &JSON | &JSONB | &UUID => {
            Caster { dialect: Dialect::Postgres, zone, is_lenient: false }
                .cast(&(Arc::new(texts) as ArrayRef), data_type)
        }
        DataType::Binary => {
            Ok(Arc::new(texts.iter().map(|text| text.map(bytes).transpose()).collect::<Result<BinaryArray>>()?))
        }
        nested if nested.is_nested() => super::nested::read(&texts, nested, zone),
        _ => {
            let padded = texts.iter().flatten().any(|text| text.trim_ascii().len() < text.len());
            let texts = if padded { texts.iter().map(|text| text.map(str::trim_ascii)).collect() } else { texts };
            convert_array(&(Arc::new(texts) as ArrayRef), data_type, zone)
        }
    }
}

/// Like [`from_text`], but with Postgres's rules for a value of COPY or a parameter.
pub fn from_postgres_text(texts: StringArray, data_type: &DataType, zone: &Zone) -> Result<ArrayRef> {
    match data_type {
        DataType::Binary => {
            Ok(Arc::new(texts.iter().map(|text| text.map(bytea).transpose()).collect::<Result<BinaryArray>>()?))
        }
        _ if data_type.is_temporal() || data_type.is_floating() => {
            Caster { dialect: Dialect::Postgres, zone, is_lenient: false }
                .cast(&(Arc::new(texts) as ArrayRef), data_type)
        }
        _ => from_text(texts, data_type, zone),
    }
}

/// Reads a bytea. Besides `\x48656c`, Postgres has `\\` for a backslash, and `\110` for a byte in octal.
fn bytea(text: &str) -> Result<Vec<u8>> {
    let (mut rest, mut read) = (text.as_bytes(), Vec::with_capacity(text.len()));
    while !text.starts_with("\\x") {
        let byte;
        (byte, rest) = match rest {
            [] => return Ok(read),
            [b'\\', b'\\', rest @ ..] => (b'\\', rest),
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            [b'\\', ..] => return Err(SqlState::InvalidTextRepresentation.error("invalid escape in a bytea")),
            [byte, rest @ ..] => (*byte, rest),
        };
        read.push(byte);
    }
    bytes(text)
}

/// Reads Postgres's hex form `\x48656c`. Any other text stands for its own bytes.
fn bytes(text: &str) -> Result<Vec<u8>> {
    let Some(digits) = text.strip_prefix("\\x") else {
        return Ok(text.into());
    };
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let pairs = digits.as_bytes().chunks(2).map(|pair| Some((digit(pair.first()?)? * 16 + digit(pair.get(1)?)?) as u8));
    pairs.collect::<Option<_>>().ok_or_else(|| SqlState::InvalidTextRepresentation.error("invalid hexadecimal digits"))
}
