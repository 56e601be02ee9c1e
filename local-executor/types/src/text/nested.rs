//! Reads an ARRAY from Postgres's `{1,2}` or from JSON, and a ROW or MAP from a JSON object.
//! This is the syntax of COPY, of parameters and of casts.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, StringArray};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use serde_json::value::RawValue;

use super::builder::{ColumnBuffer, ColumnBuilder, ValueSyntax};
use super::read_json::read_nested;
use super::scalars::from_text;
use crate::time::Zone;
use crate::{Result, SqlError, SqlState, type_name};

type ItemText = Option<String>;

pub(crate) fn read(texts: &StringArray, data_type: &DataType, zone: &Zone) -> Result<ArrayRef> {
    if !matches!(data_type, DataType::List(_) | DataType::Struct(_) | DataType::Map(..)) {
        return Err(SqlError::unsupported(format!("reading a {} from text", type_name(data_type))));
    }
    let mut column = ColumnBuilder::of_texts(&Arc::new(Field::new("", data_type.clone(), true)), texts.len());
    for text in texts {
        match text {
            Some(text) => PostgresSyntax(zone).push(&mut column, text)?,
            None => column.push_null(),
        }
    }
    column.finish(&PostgresSyntax(zone))
}

struct PostgresSyntax<'a>(&'a Zone);

impl ValueSyntax for PostgresSyntax<'_> {
    const NESTS_TEXT: bool = true;

    fn push(&self, column: &mut ColumnBuilder, text: &str) -> Result<()> {
        match (&mut column.values, text.trim()) {
            (ColumnBuffer::Text(texts), _) => {
                texts.append_value(text);
                column.nulls.append_non_null();
                Ok(())
            }
            (ColumnBuffer::List(..), text) if text != "null" && !text.starts_with(['{', '[']) => {
                Err(malformed_array(text))
            }
            (_, text) => read_nested(text, column, self),
        }
    }

    fn parse(&self, field: &FieldRef, texts: StringArray) -> Result<ArrayRef> {
        from_text(texts, field.data_type(), self.0)
    }

    fn within(&self, _: &FieldRef, error: SqlError) -> SqlError {
        error
    }

    fn check_unknown(&self, name: &str, fields: &[ColumnBuilder]) -> Result<()> {
        let names = fields.iter().map(|column| column.field.name().as_str());
        Err(malformed(format!("the ROW has no field \"{name}\"")).suggesting(name, names))
    }

    fn needs_every_field(&self) -> bool {
        false
    }
}

fn malformed_array(text: &str) -> SqlError {
    malformed(format!("malformed array: \"{}\"", &text[..text.floor_char_boundary(100)]))
        .with_hint("Write it as {1,2,NULL} or [1,2,null].")
}

fn malformed(message: String) -> SqlError {
    SqlState::InvalidTextRepresentation.error(message)
}

/// The text of a JSON array's item. A number keeps its digits, and an object or array its JSON text.
fn part(value: &RawValue) -> serde_json::Result<ItemText> {
    match value.get() {
        text if text == "null" || text.starts_with('"') => serde_json::from_str(text),
        text => Ok(Some(text.into())),
    }
}

/// The texts of the items of `{a,"b c",NULL}`, or of a JSON array.
pub fn array_items(text: &str) -> Result<Vec<Option<String>>> {
    let text = text.trim();
    if text.starts_with('[') {
        let items =
            serde_json::from_str::<Vec<&RawValue>>(text).and_then(|items| items.into_iter().map(part).collect());
        return items.map_err(|error| malformed(format!("malformed JSON array: {error}")));
    }
    text.strip_prefix('{').and_then(|rest| braced_items(rest.strip_suffix('}')?)).ok_or_else(|| malformed_array(text))
}

/// Quotes an item, if needed, for use between the braces of a Postgres array.
pub fn quote_item(text: &str) -> std::borrow::Cow<'_, str> {
    let is_special = |c: char| c.is_ascii_whitespace() || "{},\"\\\u{b}".contains(c);
    if text.is_empty() || text.eq_ignore_ascii_case("null") || text.contains(is_special) {
        format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")).into()
    } else {
        text.into()
    }
}

fn braced_items(mut rest: &str) -> Option<Vec<ItemText>> {
    let mut items = Vec::new();
    while !(items.is_empty() && rest.trim_ascii().is_empty()) {
        let length = item_length(rest)?;
        items.push(match rest[..length].trim_ascii() {
            "" => return None,
            null if null.eq_ignore_ascii_case("null") => None,
            inner if inner.starts_with('{') => Some(inner.into()),
            quoted if quoted.starts_with('"') => Some(unescaped(quoted[1..].strip_suffix('"')?)?),
            plain => Some(unescaped(plain)?),
        });
        match rest.get(length + 1..) {
            Some(more) => rest = more,
            None => break,
        }
    }
    Some(items)
}

/// The length of the first item, which ends at the first comma outside quotes and braces.
fn item_length(text: &str) -> Option<usize> {
    let (mut depth, mut is_quoted, mut bytes) = (0_usize, false, text.bytes().enumerate());
    while let Some((index, byte)) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()?),
            b'"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            b'{' => depth += 1,
            b'}' => depth = depth.checked_sub(1)?,
            b',' if depth == 0 => return Some(index),
            _ => {}
        }
    }
    (depth == 0 && !is_quoted).then_some(text.len())
}

fn unescaped(text: &str) -> Option<String> {
    let (mut plain, mut characters) = (String::new(), text.chars());
    while let Some(character) = characters.next() {
        plain.push(match character {
            '\\' => characters.next()?,
            '"' => return None,
            other => other,
        });
    }
    Some(plain)
}
