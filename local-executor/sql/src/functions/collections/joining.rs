//! Functions that join the items of an array into one text.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, StringBuilder};
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::check_size;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::{Dialect, Result};

use super::lists::{leaves, visit_leaves};
use crate::functions::entry::Overload::Composed;
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["array_to_string"],
        Meaning::Postgres(&[Composed(|typer, args| bind(typer, args, Dialect::Postgres))]),
        "`(array, separator[, null_text])` the items as one text; NULLs are left out unless they have a text",
    ),
    FunctionEntry::new(
        &["array_join"],
        Meaning::Flink(&[Composed(|typer, args| bind(typer, args, Dialect::Flink))]),
        "`(array, separator[, null_text])` the items as one text, or NULL if any argument is",
    ),
];

// The innermost items are text, or for Postgres booleans.
const TAKES: &[Arg] = &[Arg::Array, Arg::Text, Arg::Text];

pub(super) static PG_JOIN: ScalarDefinition = ScalarDefinition::new(
    "pg_array_to_string",
    TAKES,
    |_| DataType::Utf8,
    FunctionBody::Kernel(|call| join(call, &call.args[..2])),
)
.optional(1);
pub(super) static FLINK_JOIN: ScalarDefinition = ScalarDefinition::new(
    "flink_array_join",
    TAKES,
    |_| DataType::Utf8,
    FunctionBody::Kernel(|call| join(call, call.args)),
)
.optional(1);

fn bind(typer: &Typer, args: &[Typed], dialect: Dialect) -> Result<Option<Typed>> {
    let mut args = args.to_vec();
    let Some(array) = args.first_mut() else { return Ok(None) };
    let texts = match &array.data_type {
        DataType::List(_) => printable(&array.data_type, dialect),
        _ if array.is_untyped() => DataType::new_list(DataType::Utf8, true),
        _ => return Ok(None),
    };
    *array = typer.cast(array.clone(), &texts)?;
    typer.try_call(if dialect == Dialect::Postgres { &PG_JOIN } else { &FLINK_JOIN }, &args)
}

fn printable(data_type: &DataType, dialect: Dialect) -> DataType {
    match data_type {
        DataType::List(item) => DataType::new_list(printable(item.data_type(), dialect), true),
        // Postgres prints booleans as t and f here, though its cast spells them out.
        DataType::Boolean if dialect == Dialect::Postgres => DataType::Boolean,
        _ => DataType::Utf8,
    }
}

/// Joins each row's items. The result is NULL where any of `strict` is NULL.
fn join(call: &CallBatch<'_>, strict: &[ArrayRef]) -> Result<ArrayRef> {
    let items = leaves(&call.args[0]);
    let (texts, truths) = (items.as_string_opt::<i32>(), items.as_boolean_opt());
    let item = |place| {
        let truth = || truths.map(|truths| if truths.value(place) { "t" } else { "f" });
        texts.map(|texts| texts.value(place)).or_else(truth).filter(|_| items.is_valid(place))
    };
    let (mut results, mut joined) = (StringBuilder::new(), String::new());
    for row in call.rows() {
        if strict.iter().any(|arg| arg.is_null(row)) {
            results.append_null();
            continue;
        }
        let null_text = call.text(2).filter(|texts| texts.is_valid(row)).map(|texts| texts.value(row));
        let mut separator = "";
        joined.clear();
        visit_leaves(&call.args[0], row..row + 1, &mut |run| {
            for text in run.filter_map(|place| item(place).or(null_text)) {
                check_size(results.values_slice().len() + joined.len() + separator.len() + text.len())?;
                joined.extend([separator, text]);
                separator = call.text_or(1, row, "");
            }
            Ok(())
        })?;
        results.append_value(&joined);
    }
    Ok(Arc::new(results.finish()))
}
