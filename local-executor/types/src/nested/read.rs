//! Reads an ARRAY from Postgres's `{1,2}` or from JSON, and a ROW or MAP from a JSON object.
//!
//! Each level is cut into the texts of its parts, which are then read as a column of their own type.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, ListArray, MapArray, StringArray, StructArray};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{DataType, Fields};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::time::Zone;
use crate::{Result, SqlError, SqlState, from_text, type_name};

type Part = Option<String>;

pub(crate) fn read(texts: &StringArray, data_type: &DataType, zone: &Zone) -> Result<ArrayRef> {
    let texts: Vec<_> = texts.iter().map(|text| text.map(str::trim).filter(|text| *text != "null")).collect();
    let nulls = Some(NullBuffer::from_iter(texts.iter().map(Option::is_some)));
    let column = |parts: Vec<Part>, data_type| from_text(parts.into(), data_type, zone);
    let row = |columns: Vec<Vec<Part>>, fields: &Fields, nulls| -> Result<StructArray> {
        let columns =
            columns.into_iter().zip(fields).map(|(parts, field)| from_text(parts.into(), field.data_type(), zone));
        Ok(StructArray::try_new(fields.clone(), columns.collect::<Result<_>>()?, nulls)?)
    };
    Ok(match data_type {
        DataType::List(item) => {
            let lists = each(&texts, array_items)?;
            let offsets = OffsetBuffer::from_lengths(lists.iter().map(Vec::len));
            Arc::new(ListArray::try_new(item.clone(), offsets, column(lists.concat(), item.data_type())?, nulls)?)
        }
        DataType::Struct(fields) => {
            let mut columns = vec![vec![None; texts.len()]; fields.len()];
            for (index, members) in each(&texts, members)?.into_iter().enumerate() {
                for (name, value) in members {
                    columns[place(fields, &name)?][index] = value;
                }
            }
            Arc::new(row(columns, fields, nulls)?)
        }
        DataType::Map(entry, sorted) if let DataType::Struct(fields) = entry.data_type() => {
            let maps = each(&texts, members)?;
            let offsets = OffsetBuffer::from_lengths(maps.iter().map(Vec::len));
            let (keys, values) = maps.into_iter().flatten().map(|(key, value)| (Some(key), value)).unzip();
            Arc::new(MapArray::try_new(entry.clone(), offsets, row(vec![keys, values], fields, None)?, nulls, *sorted)?)
        }
        other => return Err(SqlError::unsupported(format!("reading a {} from text", type_name(other)))),
    })
}

fn each<T>(texts: &[Option<&str>], cut: fn(&str) -> Result<Vec<T>>) -> Result<Vec<Vec<T>>> {
    texts.iter().map(|text| text.map_or(Ok(Vec::new()), cut)).collect()
}

fn place(fields: &Fields, name: &str) -> Result<usize> {
    let in_any_case = || fields.iter().position(|field| field.name().eq_ignore_ascii_case(name));
    fields.find(name).map(|(index, _)| index).or_else(in_any_case).ok_or_else(|| {
        malformed(format!("the ROW has no field \"{name}\""))
            .suggesting(name, fields.iter().map(|field| field.name().as_str()))
    })
}

fn malformed(message: String) -> SqlError {
    SqlState::InvalidTextRepresentation.error(message)
}

/// A number keeps its digits, and an object or array its text.
fn part(value: &RawValue) -> serde_json::Result<Part> {
    match value.get() {
        text if text == "null" || text.starts_with('"') => serde_json::from_str(text),
        text => Ok(Some(text.into())),
    }
}

/// The members of a JSON object, in their order.
fn members(text: &str) -> Result<Vec<(String, Part)>> {
    struct Members;

    impl<'de> Visitor<'de> for Members {
        type Value = Vec<(String, Part)>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
            use serde::de::Error;
            let (mut members, mut names) = (Vec::new(), std::collections::HashSet::new());
            while let Some((name, value)) = object.next_entry::<String, &RawValue>()? {
                if !names.insert(name.clone()) {
                    return Err(Error::custom(format!("\"{name}\" is given twice")));
                }
                members.push((name, part(value).map_err(Error::custom)?));
            }
            Ok(members)
        }
    }

    let mut reader = serde_json::Deserializer::from_str(text);
    let members = reader.deserialize_map(Members).and_then(|members| reader.end().map(|()| members));
    members.map_err(|error| malformed(format!("a ROW or MAP is written as a JSON object: {error}")))
}

/// The texts of the items of `{a,"b c",NULL}`, or of a JSON array.
pub fn array_items(text: &str) -> Result<Vec<Option<String>>> {
    let text = text.trim();
    if text.starts_with('[') {
        let items =
            serde_json::from_str::<Vec<&RawValue>>(text).and_then(|items| items.into_iter().map(part).collect());
        return items.map_err(|error| malformed(format!("malformed JSON array: {error}")));
    }
    text.strip_prefix('{').and_then(|rest| braced_items(rest.strip_suffix('}')?)).ok_or_else(|| {
        malformed(format!("malformed array: \"{}\"", &text[..text.floor_char_boundary(100)]))
            .with_hint("Write it as {1,2,NULL} or [1,2,null].")
    })
}

/// An item as it stands between the braces of an array.
pub fn quote_item(text: &str) -> std::borrow::Cow<'_, str> {
    let is_special = |c: char| c.is_ascii_whitespace() || "{},\"\\\u{b}".contains(c);
    match text.is_empty() || text.eq_ignore_ascii_case("null") || text.contains(is_special) {
        true => format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")).into(),
        false => text.into(),
    }
}

fn braced_items(mut rest: &str) -> Option<Vec<Part>> {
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

/// Up to the first comma outside quotes and braces.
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
