//! Postgres's type `uuid`, as text and as its 16 bytes.

use datafusion::arrow::datatypes::DataType;

use crate::{Result, SqlState};

pub const UUID: DataType = DataType::FixedSizeBinary(16);

/// Reads 32 hexadecimal digits, perhaps in braces, with a hyphen allowed after any four of them.
pub fn parse_uuid(text: &str) -> Result<[u8; 16]> {
    let digits = text.strip_prefix('{').and_then(|it| it.strip_suffix('}')).unwrap_or(text);
    let is_group = |group: &str| {
        !group.is_empty() && group.len().is_multiple_of(4) && group.bytes().all(|it| it.is_ascii_hexdigit())
    };
    let digits = digits.split('-').all(is_group).then(|| digits.replace('-', "")).filter(|it| it.len() == 32);
    let value = digits.and_then(|it| u128::from_str_radix(&it, 16).ok()).map(u128::to_be_bytes);
    value.ok_or_else(|| {
        SqlState::InvalidTextRepresentation.error(format!("invalid input for the type UUID: \"{text}\""))
    })
}

pub(crate) fn uuid_text(bytes: &[u8]) -> String {
    let all = format!("{:032x}", bytes.first_chunk().map_or(0, |it| u128::from_be_bytes(*it)));
    [&all[..8], &all[8..12], &all[12..16], &all[16..20], &all[20..]].join("-")
}
