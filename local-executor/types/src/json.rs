//! Postgres's types `json` and `jsonb`. A value of either is its text, which for `jsonb` is canonical.

use std::borrow::Cow;
use std::fmt::Write;
use std::str::FromStr;

use bigdecimal::{BigDecimal, Zero};
use datafusion::arrow::datatypes::DataType;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::{Result, SqlError, SqlState};

/// Text is always `Utf8`, so Arrow's other two types of text are free to stand for these.
pub const JSON: DataType = DataType::LargeUtf8;
pub const JSONB: DataType = DataType::Utf8View;

const DEEPEST: usize = 128;
/// A number with a larger exponent would be spelt out in too many digits.
const LARGEST_SCALE: u64 = 16_383;

pub fn is_json(data_type: &DataType) -> bool {
    matches!(*data_type, JSON | JSONB)
}

/// The top level of a JSON text. Its items and members are still text.
#[derive(Debug)]
pub enum JsonValue<'a> {
    Null,
    Boolean(bool),
    Number(&'a str),
    String(String),
    Array(Vec<&'a str>),
    /// The members as they are written, so a key may repeat.
    Object(Vec<(String, &'a str)>),
}

fn invalid(cause: impl std::fmt::Display) -> SqlError {
    SqlState::InvalidTextRepresentation.error("invalid input for the type JSON").with_detail(format!("{cause}."))
}

struct MemberList;

impl<'a> Visitor<'a> for MemberList {
    type Value = Vec<(String, &'a str)>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let each = std::iter::from_fn(|| members.next_entry::<String, &RawValue>().transpose());
        each.map(|member| member.map(|(key, value)| (key, value.get()))).collect()
    }
}

impl<'a> JsonValue<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let read = || match text.trim_ascii_start().bytes().next() {
            Some(b'{') => {
                let mut reader = serde_json::Deserializer::from_str(text);
                let members = reader.deserialize_map(MemberList)?;
                reader.end().map(|()| Self::Object(members))
            }
            Some(b'[') => serde_json::from_str::<Vec<&RawValue>>(text)
                .map(|it| Self::Array(it.iter().map(|it| it.get()).collect())),
            Some(b'"') => serde_json::from_str(text).map(Self::String),
            _ => Ok(match serde_json::from_str::<&RawValue>(text)?.get() {
                "null" => Self::Null,
                word @ ("true" | "false") => Self::Boolean(word == "true"),
                number => Self::Number(number),
            }),
        };
        match read().map_err(invalid)? {
            Self::String(text) if text.contains('\0') => Err(invalid("Text cannot hold \\u0000")),
            value => Ok(value),
        }
    }

    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean(_) => "boolean",
            Self::Number(_) => "number",
            Self::String(_) => "string",
            Self::Array(_) => "array",
            Self::Object(_) => "object",
        }
    }

    /// The value under a key. Of several, the last counts.
    pub fn member(&self, key: &str) -> Option<&'a str> {
        let Self::Object(members) = self else { return None };
        members.iter().rfind(|(own, _)| own == key).map(|(_, value)| *value)
    }

    /// The place of an array's item. A negative index counts from the end.
    pub fn place_of(&self, index: i64) -> Option<usize> {
        let Self::Array(items) = self else { return None };
        usize::try_from(if index < 0 { index + items.len() as i64 } else { index }).ok().filter(|it| *it < items.len())
    }

    pub fn item(&self, index: i64) -> Option<&'a str> {
        if let Self::Array(items) = self { self.place_of(index).map(|place| items[place]) } else { None }
    }
}

/// A value as SQL's text, as `->>` gives it: a string without its quotes, and no text for null.
pub fn json_as_text(text: &str) -> Result<Option<Cow<'_, str>>> {
    Ok(match text.trim_ascii() {
        "null" => None,
        string
            if string.starts_with('"')
                && let JsonValue::String(text) = JsonValue::parse(string)? =>
        {
            Some(text.into())
        }
        other => Some(other.into()),
    })
}

pub fn json_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

pub(crate) fn check_json(text: &str) -> Result<()> {
    serde_json::from_str::<&RawValue>(text).map(drop).map_err(invalid)
}

/// Fails before a walk over nested values could overflow the stack. Gives the depth of the next level.
pub fn json_deeper(depth: usize) -> Result<usize> {
    if depth < DEEPEST {
        Ok(depth + 1)
    } else {
        Err(SqlState::ProgramLimitExceeded.error(format!("a JSONB value may be nested {DEEPEST} deep")))
    }
}

fn number(text: &str) -> Result<BigDecimal> {
    let number =
        BigDecimal::from_str(text).ok().filter(|it| it.fractional_digit_count().unsigned_abs() <= LARGEST_SCALE);
    number.ok_or_else(|| SqlState::NumericValueOutOfRange.error("a number in JSON is out of range"))
}

/// The text as a `jsonb` prints: keys by length and then by their bytes, each once, and numbers with no exponent.
pub(crate) fn canonical_json(text: &str) -> Result<String> {
    fn write(text: &str, depth: usize, out: &mut String) -> Result<()> {
        match JsonValue::parse(text)? {
            JsonValue::Null | JsonValue::Boolean(_) => out.push_str(text.trim_ascii()),
            JsonValue::Number(digits) if digits.bytes().all(|it| it.is_ascii_digit()) => out.push_str(digits),
            JsonValue::Number(digits) => out.push_str(&number(digits)?.to_plain_string()),
            JsonValue::String(text) => out.push_str(&json_string(&text)),
            JsonValue::Array(items) => {
                out.push('[');
                for (place, item) in items.into_iter().enumerate() {
                    out.push_str(if place > 0 { ", " } else { "" });
                    write(item, json_deeper(depth)?, out)?;
                }
                out.push(']');
            }
            JsonValue::Object(mut members) => {
                members.reverse();
                members.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
                members.dedup_by(|a, b| a.0 == b.0);
                out.push('{');
                for (place, (key, value)) in members.into_iter().enumerate() {
                    _ = write!(out, "{}{}: ", if place > 0 { ", " } else { "" }, json_string(&key));
                    write(value, json_deeper(depth)?, out)?;
                }
                out.push('}');
            }
        }
        Ok(())
    }
    let mut out = String::with_capacity(text.len());
    write(text, 0, &mut out).map(|()| out)
}

/// Bytes that are equal and ordered as Postgres has canonical `jsonb` values: by their type, containers by their
/// length and then their parts, and numbers by their value.
pub fn jsonb_key(text: &str) -> Result<Vec<u8>> {
    fn write(text: &str, depth: usize, out: &mut Vec<u8>) -> Result<()> {
        let string = |text: &str, out: &mut Vec<u8>| out.extend(text.bytes().chain([0]));
        match JsonValue::parse(text)? {
            // At the top an empty array comes before all else.
            JsonValue::Array(items) if items.is_empty() && depth == 0 => out.push(0),
            JsonValue::Null => out.push(1),
            JsonValue::String(text) => {
                out.push(2);
                string(&text, out);
            }
            JsonValue::Number(digits) => {
                let value = number(digits)?.normalized();
                let (digits, is_negative) =
                    (value.abs().as_bigint_and_exponent().0.to_string(), value < BigDecimal::zero());
                let exponent = (digits.len() as i64 - value.fractional_digit_count() + (1 << 31)) as u32;
                let magnitude = exponent.to_be_bytes().into_iter().chain(digits.bytes()).chain([0]);
                out.push(if value.is_zero() {
                    4
                } else if is_negative {
                    3
                } else {
                    5
                });
                out.extend(magnitude.map(|byte| if is_negative { !byte } else { byte }));
            }
            JsonValue::Boolean(truth) => out.push(6 + u8::from(truth)),
            JsonValue::Array(items) => {
                out.extend([8].into_iter().chain((items.len() as u32).to_be_bytes()));
                items.into_iter().try_for_each(|item| write(item, json_deeper(depth)?, out))?;
            }
            JsonValue::Object(members) => {
                out.extend([9].into_iter().chain((members.len() as u32).to_be_bytes()));
                for (key, value) in members {
                    string(&key, out);
                    write(value, json_deeper(depth)?, out)?;
                }
            }
        }
        Ok(())
    }
    let mut out = Vec::new();
    write(text, 0, &mut out).map(|()| out)
}
