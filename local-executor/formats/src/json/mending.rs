//! `ignore-parse-errors` as in Flink: a value that does not fit its type is NULL, and its record stays.

use std::fmt;

use datafusion::arrow::datatypes::{DataType, FieldRef, Fields};
use hopgate_types::read_json_value;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::find;
use crate::text::TextOptions;

/// The members of an object, in their order.
pub(crate) fn members(text: &str) -> Option<Vec<(String, &RawValue)>> {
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

pub(crate) fn object<'a>(members: impl Iterator<Item = (&'a str, String)>) -> String {
    let members = members.map(|(name, value)| format!("{}:{value}", serde_json::Value::from(name)));
    format!("{{{}}}", members.collect::<Vec<_>>().join(","))
}

/// The same JSON record, with null for each value that does not fit. Of two members of one name, the last wins.
pub(super) fn record(text: &str, fields: &Fields, options: &TextOptions) -> String {
    row(text, fields, options).unwrap_or(text.into())
}

fn row(text: &str, fields: &Fields, options: &TextOptions) -> Option<String> {
    let mut members = members(text)?;
    members.reverse();
    Some(object(fields.iter().filter_map(|field| {
        let place = find(members.iter().map(|(name, _)| name), field.name())?;
        Some((field.name().as_str(), value(members[place].1.get(), field, options)))
    })))
}

fn value(text: &str, field: &FieldRef, options: &TextOptions) -> String {
    let mended = match field.data_type() {
        _ if options.fits(field, |column| read_json_value(text, column, options)) => return text.into(),
        DataType::Struct(fields) => row(text, fields, options),
        DataType::List(item) => serde_json::from_str::<Vec<&RawValue>>(text).ok().map(|items| {
            format!("[{}]", items.iter().map(|it| value(it.get(), item, options)).collect::<Vec<_>>().join(","))
        }),
        DataType::Map(entry, _) if let DataType::Struct(parts) = entry.data_type() => members(text).map(|members| {
            let last: std::collections::BTreeMap<_, _> =
                members.iter().map(|(name, it)| (name.as_str(), it.get())).collect();
            object(last.into_iter().map(|(name, text)| (name, value(text, &parts[1], options))))
        }),
        _ => None,
    };
    mended.filter(|text| options.fits(field, |column| read_json_value(text, column, options))).unwrap_or("null".into())
}
