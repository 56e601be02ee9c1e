//! Flink's functions on text that DataFusion lacks or defines otherwise.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, StringArray};
use datafusion::arrow::datatypes::DataType;
use regex::Regex;
use serde_json::Value;
use serde_json_path::JsonPath;

use super::definition::{Arg, Body, Call, Definition};
use crate::{Result, SqlState};

const fn on_text(
    names: &'static [&'static str],
    takes: &'static [Arg],
    required: usize,
    kernel: fn(&Call<'_>) -> Result<ArrayRef>,
) -> Definition {
    Definition { names, takes, required, returns: |_| DataType::Utf8, body: Body::Kernel(kernel) }
}

pub(super) const ALL: &[Definition] = &[
    on_text(&["split_index"], &[Arg::Text, Arg::Text, Arg::Integer], 3, split_index),
    on_text(&["regexp_extract"], &[Arg::Text, Arg::Text, Arg::Integer], 2, regexp_extract),
    on_text(&["regexp_replace_all"], &[Arg::Text; 3], 3, regexp_replace),
    on_text(&["json_value"], &[Arg::Text; 2], 2, |call| json_text(call, json_value)),
    on_text(&["json_query"], &[Arg::Text; 2], 2, |call| json_text(call, json_query)),
    Definition { returns: |_| DataType::Boolean, ..on_text(&["json_exists"], &[Arg::Text; 2], 2, json_exists) },
];

/// The last thing compiled from text. A pattern is nearly always the same in every row.
pub(super) struct Last<'a, T>(Option<(&'a str, T)>);

impl<T> Default for Last<'_, T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<'a, T> Last<'a, T> {
    pub(super) fn get(&mut self, text: &'a str, compile: impl FnOnce(&str) -> Result<T>) -> Result<&mut T> {
        let entry = match self.0.take() {
            Some(entry) if entry.0 == text => entry,
            _ => (text, compile(text)?),
        };
        Ok(&mut self.0.insert(entry).1)
    }
}

fn split_index(call: &Call<'_>) -> Result<ArrayRef> {
    let parts: StringArray = call.each(|row| {
        let (text, separator) = (call.text_or(0, row, ""), call.text_or(1, row, ""));
        let index = usize::try_from(call.integer_or(2, row, 0)).ok().filter(|_| !text.is_empty());
        Ok(index.and_then(|index| match separator.as_bytes() {
            [] => text.split(char::is_whitespace).nth(index),
            [only] => text.split(char::from(*only)).nth(index),
            _ => text.split(separator).nth(index),
        }))
    })?;
    Ok(Arc::new(parts))
}

fn regex(pattern: &str) -> Result<Regex> {
    Regex::new(pattern).map_err(|error| {
        SqlState::InvalidParameterValue
            .error(format!("invalid regular expression '{pattern}'"))
            .with_detail(error.to_string())
    })
}

fn regexp_extract(call: &Call<'_>) -> Result<ArrayRef> {
    let mut last = Last::default();
    let groups: StringArray = call.each(|row| {
        let compile = |pattern: &str| regex(pattern).map(|regex| (regex.capture_locations(), regex));
        let (places, pattern) = last.get(call.text_or(1, row, ""), compile)?;
        let (text, index) = (call.text_or(0, row, ""), usize::try_from(call.integer_or(2, row, 0)).ok());
        Ok(pattern.captures_read(places, text).and_then(|_| places.get(index?)).map(|(start, end)| &text[start..end]))
    })?;
    Ok(Arc::new(groups))
}

/// Flink replaces every match, and takes the replacement literally.
fn regexp_replace(call: &Call<'_>) -> Result<ArrayRef> {
    let mut last = Last::default();
    let texts: StringArray = call.each(|row| {
        let pattern = last.get(call.text_or(1, row, ""), regex)?;
        Ok(Some(pattern.replace_all(call.text_or(0, row, ""), regex::NoExpand(call.text_or(2, row, "")))))
    })?;
    Ok(Arc::new(texts))
}

/// Both of Flink's modes give NULL for what is missing, so the mode needs no further heed.
fn json_path(text: &str) -> Result<JsonPath> {
    let trimmed = text.trim_start();
    let path = trimmed.strip_prefix("lax ").or(trimmed.strip_prefix("strict ")).unwrap_or(trimmed);
    JsonPath::parse(path.trim()).map_err(|error| {
        SqlState::InvalidParameterValue.error(format!("invalid JSON path '{text}'")).with_detail(error.to_string())
    })
}

fn on_json<T, A: FromIterator<Option<T>>>(call: &Call<'_>, pick: impl Fn(&[&Value]) -> Option<T>) -> Result<A> {
    let mut last = Last::default();
    call.each(|row| {
        let path = last.get(call.text_or(1, row, ""), json_path)?;
        Ok(match serde_json::from_str(call.text_or(0, row, "")) {
            Ok(document) => pick(&path.query(&document).all()),
            Err(_) => pick(&[]),
        })
    })
}

fn json_text(call: &Call<'_>, pick: fn(&[&Value]) -> Option<String>) -> Result<ArrayRef> {
    Ok(Arc::new(on_json::<_, StringArray>(call, pick)?))
}

fn json_value(found: &[&Value]) -> Option<String> {
    match found {
        [Value::String(text)] => Some(text.clone()),
        [value @ (Value::Number(_) | Value::Bool(_))] => Some(value.to_string()),
        _ => None,
    }
}

fn json_query(found: &[&Value]) -> Option<String> {
    match found {
        [value @ (Value::Array(_) | Value::Object(_))] => Some(value.to_string()),
        _ => None,
    }
}

fn json_exists(call: &Call<'_>) -> Result<ArrayRef> {
    Ok(Arc::new(on_json::<_, BooleanArray>(call, |found| Some(found.iter().any(|value| !value.is_null())))?))
}
