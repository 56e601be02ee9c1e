//! `ignore-parse-errors` as in Flink: a value that does not fit its type is NULL, and its record stays.

use std::fmt;

use datafusion::arrow::datatypes::{DataType, FieldRef, Fields};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::values::Builder;
use super::{Format, json};
use crate::columns::find;

/// Whether a column takes what `push` gives it.
pub(super) fn fits(field: &FieldRef, push: impl FnOnce(&mut Builder) -> hopgate_types::Result<()>) -> bool {
    let mut column = Builder::new(field, 1);
    push(&mut column).and_then(|()| column.finish()).is_ok()
}

/// The members of an object, in their order.
pub(super) fn members(text: &str) -> Option<Vec<(String, &RawValue)>> {
    struct Members;
    impl<'de> Visitor<'de> for Members {
        type Value = Vec<(String, &'de RawValue)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| object.next_entry().transpose()).collect()
        }
    }
    let mut reader = serde_json::Deserializer::from_str(text);
    reader.deserialize_map(Members).ok().filter(|_| reader.end().is_ok())
}

pub(super) fn object<'a>(members: impl Iterator<Item = (&'a str, String)>) -> String {
    let members = members.map(|(name, value)| format!("{}:{value}", serde_json::Value::from(name)));
    format!("{{{}}}", members.collect::<Vec<_>>().join(","))
}

/// The same JSON, with null for what does not fit. Of two members of one name, the last counts.
pub(super) fn record(text: &str, fields: &Fields, format: &Format) -> String {
    row(text, fields, format).unwrap_or(text.into())
}

fn row(text: &str, fields: &Fields, format: &Format) -> Option<String> {
    let mut members = members(text)?;
    members.reverse();
    Some(object(fields.iter().filter_map(|field| {
        let place = find(members.iter().map(|(name, _)| name), field.name())?;
        Some((field.name().as_str(), value(members[place].1.get(), field, format)))
    })))
}

fn value(text: &str, field: &FieldRef, format: &Format) -> String {
    let mended = match field.data_type() {
        _ if fits(field, |column| json::read_value(text, column, format)) => return text.into(),
        DataType::Struct(fields) => row(text, fields, format),
        DataType::List(item) => serde_json::from_str::<Vec<&RawValue>>(text).ok().map(|items| {
            format!("[{}]", items.iter().map(|it| value(it.get(), item, format)).collect::<Vec<_>>().join(","))
        }),
        DataType::Map(entry, _) if let DataType::Struct(parts) = entry.data_type() => members(text).map(|members| {
            let last: std::collections::BTreeMap<_, _> =
                members.iter().map(|(name, it)| (name.as_str(), it.get())).collect();
            object(last.into_iter().map(|(name, text)| (name, value(text, &parts[1], format))))
        }),
        _ => None,
    };
    mended.filter(|text| fits(field, |column| json::read_value(text, column, format))).unwrap_or("null".into())
}
