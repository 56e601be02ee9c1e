//! Postgres's functions that make JSON of SQL's values, spaced as Postgres spaces it.

use std::borrow::Cow;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, StringArray};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::cast;
use hopgate_exec::function::Arg::{Any, Array as List, Text};
use hopgate_exec::function::{CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::time::Zone;
use hopgate_types::{
    Dialect, JSON, JSONB, JsonColumn, JsonShape, Result, SqlError, SqlState, is_json, json_string, print,
    without_marks, write_json,
};

use super::reading::steps;
use crate::functions::Overload::Composed;
use crate::functions::text::{texts, to_text};
use crate::functions::{FunctionEntry, Meaning, has_instant};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["to_json", "row_to_json", "array_to_json"],
        Meaning::Postgres(&[Composed(|typer, args| converted(typer, args, &JSON))]),
        "`(value)` any value as JSON. A table's name stands for its row",
    ),
    FunctionEntry::new(
        &["to_jsonb"],
        Meaning::Postgres(&[Composed(|typer, args| converted(typer, args, &JSONB))]),
        "`(value)` any value as JSONB",
    ),
    FunctionEntry::new(
        &["json_build_array"],
        Meaning::Postgres(&[Composed(|typer, args| array(typer, args, &JSON))]),
        "`(value…)` an array of values of any types",
    ),
    FunctionEntry::new(
        &["jsonb_build_array"],
        Meaning::Postgres(&[Composed(|typer, args| array(typer, args, &JSONB))]),
        "`(value…)` the same as JSONB",
    ),
    FunctionEntry::new(
        &["json_build_object"],
        Meaning::Postgres(&[Composed(|typer, args| object(typer, args, &JSON))]),
        "`(key, value…)` an object",
    ),
    FunctionEntry::new(
        &["jsonb_build_object"],
        Meaning::Postgres(&[Composed(|typer, args| object(typer, args, &JSONB))]),
        "`(key, value…)` the same as JSONB",
    ),
];

pub(super) static INTERNAL: &[&ScalarDefinition] = &[&SPELT, &SPELT_IN_ZONE, &ENCLOSED, &PAIR];

static SPELT: ScalarDefinition = to_text("json_of", &[Any], spell);
static SPELT_IN_ZONE: ScalarDefinition =
    ScalarDefinition::new("zoned_json_of", &[Any], |_| DataType::Utf8, FunctionBody::ZonedKernel(spell));
/// An array's texts, after an opening, with a separator between them, and before a closing. A NULL is null.
static ENCLOSED: ScalarDefinition = to_text("json_enclosed", &[List, Text, Text, Text], |call| {
    texts(call, |row, output| {
        output.push(call.text_or(1, row, ""))?;
        for (place, item) in steps(call, 0, row)?.iter().enumerate() {
            output.push(if place > 0 { call.text_or(2, row, "") } else { "" })?;
            output.push(item.as_deref().unwrap_or("null"))?;
        }
        output.push(call.text_or(3, row, "")).map(|()| true)
    })
});
/// A member of an object, from its key and its value's JSON.
static PAIR: ScalarDefinition = to_text("json_pair", &[Text, Text], |call| {
    let (keys, values) = (call.args[0].as_string::<i32>(), call.args[1].as_string::<i32>());
    let pairs = keys.iter().zip(values).map(|(key, value)| {
        let key = key.ok_or_else(|| SqlState::NullValueNotAllowed.error("the key of a JSON object cannot be NULL"))?;
        Ok(Some(format!("{} : {}", json_string(key), value.unwrap_or("null"))))
    });
    hopgate_exec::reserve(call.args.iter().map(|it| hopgate_exec::bytes_in(it)).sum())?;
    Ok(std::sync::Arc::new(pairs.collect::<Result<StringArray>>()?))
});

/// A column of any type, with its scalars as Postgres prints them.
struct PrintedColumn {
    array: ArrayRef,
    nulls: Option<NullBuffer>,
    texts: Option<StringArray>,
    parts: Vec<Self>,
}

impl PrintedColumn {
    fn new(array: &ArrayRef, zone: &Zone) -> Result<Self> {
        let parts = match array.data_type() {
            DataType::List(_) => vec![array.as_list::<i32>().values()],
            DataType::Struct(_) => array.as_struct().columns().iter().collect(),
            DataType::Map(..) => vec![array.as_map().keys(), array.as_map().values()],
            _ => Vec::new(),
        };
        Ok(Self {
            texts: (!array.data_type().is_nested())
                .then(|| print::to_text(array, Dialect::Postgres, zone))
                .transpose()?,
            parts: parts.into_iter().map(|part| Self::new(part, zone)).collect::<Result<_>>()?,
            nulls: array.logical_nulls(),
            array: array.clone(),
        })
    }

    fn text(&self, row: usize) -> &str {
        self.texts.as_ref().map_or("", |texts| texts.value(row))
    }
}

impl JsonColumn for PrintedColumn {
    fn shape(&self, row: usize) -> Result<JsonShape<'_, Self>> {
        let (text, range) = (self.text(row), |offsets: &[i32]| offsets[row] as usize..offsets[row + 1] as usize);
        Ok(match self.array.data_type() {
            _ if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => JsonShape::Null,
            DataType::List(_) => JsonShape::Array(&self.parts[0], range(self.array.as_list::<i32>().value_offsets())),
            DataType::Struct(fields) => JsonShape::Row(fields, &self.parts),
            DataType::Map(..) => {
                JsonShape::Map(&self.parts[0], &self.parts[1], range(self.array.as_map().value_offsets()))
            }
            DataType::Boolean => JsonShape::Bare(self.array.as_boolean().value(row).to_string().into()),
            DataType::Timestamp(_, zone) => {
                let has_only_hours = zone.is_some() && text.rsplit(['+', '-']).next().is_some_and(|it| it.len() == 2);
                JsonShape::String((text.replacen(' ', "T", 1) + if has_only_hours { ":00" } else { "" }).into())
            }
            // JSON has no number for NaN or an infinity.
            other if is_json(other) || other.is_numeric() && text.ends_with(|it: char| it.is_ascii_digit()) => {
                JsonShape::Bare(text.into())
            }
            _ => JsonShape::String(text.into()),
        })
    }

    fn key(&self, row: usize) -> Result<Cow<'_, str>> {
        Ok(self.text(row).into())
    }

    fn shown_name(name: &str) -> Cow<'_, str> {
        without_marks(name).into()
    }
}

fn spell(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let (column, mut bytes) = (PrintedColumn::new(&call.args[0], call.zone)?, Vec::new());
    texts(call, |row, output| {
        bytes.clear();
        write_json(&column, row, &mut bytes)?;
        output.push(str::from_utf8(&bytes).map_err(SqlError::internal)?).map(|()| true)
    })
}

/// A value's JSON as text, which is NULL for NULL.
pub(crate) fn spelt(typer: &Typer, value: &Typed) -> Result<Typed> {
    typer.call(if has_instant(&value.data_type) { &SPELT_IN_ZONE } else { &SPELT }, std::slice::from_ref(value))
}

pub(crate) fn pair(typer: &Typer, key: &Typed, value: &Typed) -> Result<Typed> {
    typer.call(&PAIR, &[typer.cast(key.clone(), &DataType::Utf8)?, spelt(typer, value)?])
}

/// Text that is known to be JSON, as a value of the type `to`.
pub(super) fn finished(typer: &Typer, text: Typed, to: &DataType) -> Result<Typed> {
    if *to == JSON { Ok(Typed::new(cast(text.expr, JSON), JSON)) } else { typer.cast(text, to) }
}

/// The texts of `parts`, which is an array, with an opening, a separator and a closing.
pub(crate) fn enclosed(typer: &Typer, parts: Typed, marks: [&str; 3], to: &DataType) -> Result<Typed> {
    let args: Vec<_> = [parts].into_iter().chain(marks.map(Typed::literal)).collect();
    finished(typer, typer.call(&ENCLOSED, &args)?, to)
}

fn converted(typer: &Typer, args: &[Typed], to: &DataType) -> Result<Option<Typed>> {
    let [value] = args else { return Ok(None) };
    finished(typer, spelt(typer, value)?, to).map(Some)
}

fn listed(typer: &Typer, parts: Vec<Typed>, [open, close]: [&str; 2], to: &DataType) -> Result<Option<Typed>> {
    if parts.is_empty() {
        return typer.cast(Typed::literal([open, close].concat()), to).map(Some);
    }
    enclosed(typer, typer.function("make_array", &parts)?, [open, ", ", close], to).map(Some)
}

fn array(typer: &Typer, args: &[Typed], to: &DataType) -> Result<Option<Typed>> {
    listed(typer, args.iter().map(|it| spelt(typer, it)).collect::<Result<_>>()?, ["[", "]"], to)
}

fn object(typer: &Typer, args: &[Typed], to: &DataType) -> Result<Option<Typed>> {
    let (pairs, []) = args.as_chunks() else {
        return Err(SqlState::InvalidParameterValue.error("a JSON object needs a value for each key"));
    };
    listed(typer, pairs.iter().map(|[key, value]| pair(typer, key, value)).collect::<Result<_>>()?, ["{", "}"], to)
}
