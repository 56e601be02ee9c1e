//! A JSON object as a row. Fields are matched in any case, and those that no column wants are passed over.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;

use hopgate_types::{Result, SqlError, SqlState, array_items};
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::Format;
use super::values::{Builder, Values};

/// serde's errors hold only text, so ours waits here while that one unwinds.
struct Context<'a> {
    format: &'a Format,
    fault: Cell<Option<SqlError>>,
}

impl Context<'_> {
    fn fail<E: Error>(&self, error: SqlError) -> E {
        self.fault.set(Some(error));
        E::custom("")
    }

    fn run<'t>(
        format: &Format,
        text: &'t str,
        read: impl FnOnce(
            &mut serde_json::Deserializer<serde_json::de::StrRead<'t>>,
            &Context<'_>,
        ) -> serde_json::Result<()>,
    ) -> Result<()> {
        let (mut reader, context) =
            (serde_json::Deserializer::from_str(text), Context { format, fault: Cell::default() });
        read(&mut reader, &context)
            .and_then(|()| reader.end())
            .map_err(|error| context.fault.take().unwrap_or_else(|| malformed(&error)))
    }
}

fn malformed(error: &impl fmt::Display) -> SqlError {
    SqlState::InvalidTextRepresentation
        .error(format!("malformed JSON: {}", error.to_string().replace("at line 1 column", "at byte")))
}

/// Reads a record into the columns, which have `row` values so far.
pub(super) fn read(text: &str, row: usize, columns: &mut [Builder], format: &Format) -> Result<()> {
    let outcome =
        Context::run(format, text, |reader, context| reader.deserialize_map(Members { columns, row, context }));
    outcome.map_err(|error| match text.trim_ascii() {
        text if text == "{" || text.starts_with('[') => {
            error.with_hint("Each line or message must be one whole object, as in JSON Lines.")
        }
        _ => error,
    })
}

pub(super) fn read_value(text: &str, column: &mut Builder, format: &Format) -> Result<()> {
    Context::run(format, text, |reader, context| value(reader, column, context))
}

/// Reads an ARRAY, ROW or MAP that stands as text in a field.
pub(super) fn read_nested(text: &str, column: &mut Builder, format: &Format) -> Result<()> {
    let (Values::List(lengths, items), true) = (&mut column.values, text.starts_with('{')) else {
        return Context::run(format, text, |reader, context| Nested { column, context }.deserialize(reader));
    };
    let texts = array_items(text)?;
    for text in &texts {
        match text {
            Some(text) => items.push(text, format)?,
            None => items.push_null(),
        }
    }
    lengths.push(texts.len());
    column.nulls.append_non_null();
    Ok(())
}

/// A name, which is copied only if it has an escape.
#[derive(serde::Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

fn value<'de, D: Deserializer<'de>>(reader: D, column: &mut Builder, context: &Context<'_>) -> Result<(), D::Error> {
    if !matches!(column.values, Values::Whole(_) | Values::Double(_) | Values::Text(_)) {
        return Nested { column, context }.deserialize(reader);
    }
    // A number keeps its digits, and a STRING takes any value as its text.
    let text = match <&RawValue as serde::Deserialize>::deserialize(reader)?.get() {
        "null" => {
            column.push_null();
            return Ok(());
        }
        quoted if quoted.starts_with('"') && !quoted.contains('\\') => Cow::from(&quoted[1..quoted.len() - 1]),
        quoted if quoted.starts_with('"') => match serde_json::from_str::<String>(quoted) {
            Ok(text) if !text.contains('\0') => text.into(),
            _ => return Err(context.fail(column.invalid(quoted))),
        },
        bare => bare.into(),
    };
    column.push(&text, context.format).map_err(|error| context.fail(error))
}

struct Value<'a, 'c>(&'a mut Builder, &'a Context<'c>);

impl<'de> DeserializeSeed<'de> for Value<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        value(reader, self.0, self.1)
    }
}

/// The members of an object, for columns or a ROW's fields.
struct Members<'a, 'c> {
    columns: &'a mut [Builder],
    row: usize,
    context: &'a Context<'c>,
}

impl<'de> Visitor<'de> for Members<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let (Self { columns, row, context }, mut next) = (self, 0);
        while let Some(Text(name)) = object.next_key()? {
            let is_named = |index: &usize| {
                let own = columns[*index].field.name();
                own.eq_ignore_ascii_case(&name) || !own.is_ascii() && own.to_lowercase() == name.to_lowercase()
            };
            // Members mostly come in the order of the columns.
            let Some(index) = (next..columns.len()).chain(0..next).find(is_named) else {
                object.next_value::<IgnoredAny>()?;
                continue;
            };
            let column = &mut columns[index];
            if column.len() > row {
                return Err(context.fail(column.named(SqlState::InvalidTextRepresentation.error("it is given twice"))));
            }
            if let Err(error) = object.next_value_seed(Value(column, context)) {
                return Err(context.fail(column.named(context.fault.take().unwrap_or_else(|| malformed(&error)))));
            }
            next = index + 1;
        }
        for column in columns.iter_mut().filter(|column| column.len() == row) {
            if context.format.needs_every_field {
                return Err(context.fail(column.named(SqlState::InvalidTextRepresentation.error("it is missing"))));
            }
            column.push_null();
        }
        Ok(())
    }
}

/// An ARRAY, ROW or MAP, or NULL.
struct Nested<'a, 'c> {
    column: &'a mut Builder,
    context: &'a Context<'c>,
}

impl<'de> DeserializeSeed<'de> for Nested<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        reader.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Nested<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if matches!(self.column.values, Values::List(..)) { "an array" } else { "an object" })
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.column.push_null();
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        let Values::List(lengths, items) = &mut self.column.values else {
            return Err(Error::invalid_type(serde::de::Unexpected::Seq, &self));
        };
        let before = items.len();
        while array.next_element_seed(Value(items, self.context))?.is_some() {}
        lengths.push(items.len() - before);
        self.column.nulls.append_non_null();
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let (row, context) = (self.column.len(), self.context);
        match &mut self.column.values {
            Values::Row(columns) => Members { columns, row, context }.visit_map(object)?,
            Values::Map(lengths, parts) => {
                let ([keys, values], mut names) = (&mut **parts, std::collections::HashSet::new());
                while let Some(Text(name)) = object.next_key()? {
                    keys.push(&name, context.format).map_err(|error| context.fail(error))?;
                    if let Some(twice) = names.replace(name) {
                        return Err(Error::custom(format!("\"{twice}\" is given twice")));
                    }
                    object.next_value_seed(Value(values, context))?;
                }
                lengths.push(names.len());
            }
            _ => return Err(Error::invalid_type(serde::de::Unexpected::Map, &self)),
        }
        self.column.nulls.append_non_null();
        Ok(())
    }
}
