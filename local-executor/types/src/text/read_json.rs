//! Reads JSON into columns: an object as a record or a ROW, whose fields are matched in any case, or an ARRAY or a MAP.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::builder::{ColumnBuffer, ColumnBuilder, ValueSyntax};
use super::nested::array_items;
use crate::{Result, SqlError, SqlState};

/// The context of one JSON read. serde's errors hold only text, so `fault` keeps the real error while serde unwinds.
struct JsonContext<'a, S> {
    syntax: &'a S,
    fault: Cell<Option<SqlError>>,
}

impl<S> JsonContext<'_, S> {
    fn fail<E: Error>(&self, error: SqlError) -> E {
        self.fault.set(Some(error));
        E::custom("")
    }

    fn run<'t>(
        syntax: &S,
        text: &'t str,
        read: impl FnOnce(
            &mut serde_json::Deserializer<serde_json::de::StrRead<'t>>,
            &JsonContext<'_, S>,
        ) -> serde_json::Result<()>,
    ) -> Result<()> {
        let (mut reader, context) =
            (serde_json::Deserializer::from_str(text), JsonContext { syntax, fault: Cell::default() });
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
pub fn read_json_record(
    text: &str,
    row: usize,
    columns: &mut [ColumnBuilder],
    syntax: &impl ValueSyntax,
) -> Result<()> {
    let outcome = JsonContext::run(syntax, text, |reader, context| {
        reader.deserialize_map(MembersVisitor { columns, row, context })
    });
    outcome.map_err(|error| match text.trim_ascii() {
        text if text == "{" || text.starts_with('[') => {
            error.with_hint("Each line or message must be one whole object, as in JSON Lines.")
        }
        _ => error,
    })
}

pub fn read_json_value(text: &str, column: &mut ColumnBuilder, syntax: &impl ValueSyntax) -> Result<()> {
    JsonContext::run(syntax, text, |reader, context| value(reader, column, context))
}

/// Reads an ARRAY, ROW or MAP from the text of a field.
pub fn read_nested(text: &str, column: &mut ColumnBuilder, syntax: &impl ValueSyntax) -> Result<()> {
    let (ColumnBuffer::List(lengths, items), true) = (&mut column.values, text.starts_with('{')) else {
        return JsonContext::run(syntax, text, |reader, context| NestedVisitor { column, context }.deserialize(reader));
    };
    let texts = array_items(text)?;
    for text in &texts {
        match text {
            Some(text) => syntax.push(items, text)?,
            None => items.push_null(),
        }
    }
    lengths.push(texts.len());
    column.nulls.append_non_null();
    Ok(())
}

/// A member's name, which is copied only if it has an escape.
#[derive(serde::Deserialize)]
struct MemberName<'a>(#[serde(borrow)] Cow<'a, str>);

fn value<'de, D: Deserializer<'de>, S: ValueSyntax>(
    reader: D,
    column: &mut ColumnBuilder,
    context: &JsonContext<'_, S>,
) -> Result<(), D::Error> {
    if !S::NESTS_TEXT
        && !matches!(column.values, ColumnBuffer::Integer(_) | ColumnBuffer::Double(_) | ColumnBuffer::Text(_))
    {
        return NestedVisitor { column, context }.deserialize(reader);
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
    context.syntax.push(column, &text).map_err(|error| context.fail(error))
}

struct ValueSeed<'a, 'c, S>(&'a mut ColumnBuilder, &'a JsonContext<'c, S>);

impl<'de, S: ValueSyntax> DeserializeSeed<'de> for ValueSeed<'_, '_, S> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        value(reader, self.0, self.1)
    }
}

/// Reads the members of an object into columns, or into a ROW's fields.
struct MembersVisitor<'a, 'c, S> {
    columns: &'a mut [ColumnBuilder],
    row: usize,
    context: &'a JsonContext<'c, S>,
}

impl<'de, S: ValueSyntax> Visitor<'de> for MembersVisitor<'_, '_, S> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let (Self { columns, row, context }, mut next) = (self, 0);
        while let Some(MemberName(name)) = object.next_key()? {
            let is_named = |index: &usize| {
                let own = columns[*index].field.name();
                own.eq_ignore_ascii_case(&name) || !own.is_ascii() && own.to_lowercase() == name.to_lowercase()
            };
            // Members mostly come in the order of the columns.
            let Some(index) = (next..columns.len()).chain(0..next).find(is_named) else {
                context.syntax.check_unknown(&name, columns).map_err(|error| context.fail(error))?;
                object.next_value::<IgnoredAny>()?;
                continue;
            };
            // Format 1 allowed fields whose names differ only in case.
            let is_exact = |column: &ColumnBuilder| *column.field.name() == name;
            let index =
                if is_exact(&columns[index]) { index } else { columns.iter().position(is_exact).unwrap_or(index) };
            let column = &mut columns[index];
            if column.rows() > row {
                return Err(context.fail(context.syntax.within(
                    &column.field,
                    SqlState::InvalidTextRepresentation.error(format!("\"{name}\" is given twice")),
                )));
            }
            if let Err(error) = object.next_value_seed(ValueSeed(column, context)) {
                return Err(context.fail(
                    context.syntax.within(&column.field, context.fault.take().unwrap_or_else(|| malformed(&error))),
                ));
            }
            next = index + 1;
        }
        for column in columns.iter_mut().filter(|column| column.rows() == row) {
            if context.syntax.needs_every_field() {
                return Err(context.fail(
                    context.syntax.within(&column.field, SqlState::InvalidTextRepresentation.error("it is missing")),
                ));
            }
            column.push_null();
        }
        Ok(())
    }
}

/// Reads an ARRAY, ROW or MAP, or NULL.
struct NestedVisitor<'a, 'c, S> {
    column: &'a mut ColumnBuilder,
    context: &'a JsonContext<'c, S>,
}

impl<'de, S: ValueSyntax> DeserializeSeed<'de> for NestedVisitor<'_, '_, S> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        reader.deserialize_any(self)
    }
}

impl<'de, S: ValueSyntax> Visitor<'de> for NestedVisitor<'_, '_, S> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if matches!(self.column.values, ColumnBuffer::List(..)) { "an array" } else { "an object" })
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.column.push_null();
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        let ColumnBuffer::List(lengths, items) = &mut self.column.values else {
            return Err(Error::invalid_type(serde::de::Unexpected::Seq, &self));
        };
        let before = items.rows();
        while array.next_element_seed(ValueSeed(items, self.context))?.is_some() {}
        lengths.push(items.rows() - before);
        self.column.nulls.append_non_null();
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let (row, context) = (self.column.rows(), self.context);
        match &mut self.column.values {
            ColumnBuffer::Row(columns) => MembersVisitor { columns, row, context }.visit_map(object)?,
            ColumnBuffer::Map(lengths, parts) => {
                let ([keys, values], mut names) = (&mut **parts, std::collections::HashSet::new());
                while let Some(MemberName(name)) = object.next_key()? {
                    context.syntax.push(keys, &name).map_err(|error| context.fail(error))?;
                    if let Some(twice) = names.replace(name) {
                        return Err(Error::custom(format!("\"{twice}\" is given twice")));
                    }
                    object.next_value_seed(ValueSeed(values, context))?;
                }
                lengths.push(names.len());
            }
            _ => return Err(Error::invalid_type(serde::de::Unexpected::Map, &self)),
        }
        self.column.nulls.append_non_null();
        Ok(())
    }
}
