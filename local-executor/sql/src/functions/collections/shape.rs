//! The sizes of arrays and maps.
//!
//! Postgres sees an array of arrays as one array of several dimensions, and an empty array as having none. Our inner
//! arrays may differ in length, so the first of them determines the length of its dimension.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int32Array, StringArray};
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::Result;

use super::lists::{Lists, item_type, visit_leaves};
use crate::functions::entry::Overload::{Composed, Library, Own};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["cardinality"],
        Meaning::ByDialect { postgres: &[Composed(pg_cardinality)], flink: &[Own(&COUNT_ITEMS), Own(&COUNT_ENTRIES)] },
        "`(array)` or `(map)` how many items it has; Postgres counts those of inner arrays instead",
    ),
    FunctionEntry::new(
        &["array_length"],
        Meaning::Postgres(&[Own(&LENGTH), Library("array_length")]),
        "`(array, dimension)` the length of that dimension, or NULL if the array is empty",
    ),
    FunctionEntry::new(
        &["array_upper"],
        Meaning::Postgres(&[Own(&LENGTH)]),
        "`(array, dimension)` the last position in that dimension",
    ),
    FunctionEntry::new(
        &["array_lower"],
        Meaning::Postgres(&[Own(&LOWER)]),
        "`(array, dimension)` the first position in that dimension",
    ),
    FunctionEntry::new(&["array_ndims"], Meaning::Postgres(&[Own(&NDIMS)]), "`(array)` how many dimensions it has"),
    FunctionEntry::new(
        &["array_dims"],
        Meaning::Postgres(&[Own(&DIMS)]),
        "`(array)` the bounds of its dimensions, as text",
    ),
];

const fn measure(
    name: &'static str,
    takes: &'static [Arg],
    kernel: fn(&CallBatch<'_>) -> Result<ArrayRef>,
) -> ScalarDefinition {
    ScalarDefinition::new(name, takes, |_| DataType::Int32, FunctionBody::Kernel(kernel)).infallible()
}

const WITH_DIMENSION: &[Arg] = &[Arg::Array, Arg::Integer];

static COUNT_ITEMS: ScalarDefinition = measure("array_cardinality", &[Arg::Array], count_items);
static COUNT_ENTRIES: ScalarDefinition = measure("map_cardinality", &[Arg::Map], count_items);
pub(super) static COUNT_LEAVES: ScalarDefinition = measure("pg_cardinality", &[Arg::Array], count_leaves);
static LENGTH: ScalarDefinition =
    measure("pg_array_length", WITH_DIMENSION, |call| integers(call, |row| length(call, row)));
static LOWER: ScalarDefinition =
    measure("pg_array_lower", WITH_DIMENSION, |call| integers(call, |row| length(call, row).and(Some(1))));
static NDIMS: ScalarDefinition = measure("pg_array_ndims", &[Arg::Array], |call| {
    integers(call, |row| Some(dimensions(&call.args[0], row).count()).filter(|count| *count > 0))
});
static DIMS: ScalarDefinition =
    ScalarDefinition::new("pg_array_dims", &[Arg::Array], |_| DataType::Utf8, FunctionBody::Kernel(dims)).infallible();

/// An array with no inner arrays gets the same expression as in Flink.
fn pg_cardinality(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let is_nested = matches!(args, [array] if matches!(item_type(&array.data_type), DataType::List(_)));
    typer.try_call(if is_nested { &COUNT_LEAVES } else { &COUNT_ITEMS }, args)
}

fn integers(call: &CallBatch<'_>, count: impl Fn(usize) -> Option<usize>) -> Result<ArrayRef> {
    let counts: Int32Array = call.each(|row| Ok(count(row).map(|count| count as i32)))?;
    Ok(Arc::new(counts))
}

fn count_items(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let lists = Lists::new(&call.args[0])?;
    integers(call, |row| Some(lists.get(row)?.len()))
}

fn count_leaves(call: &CallBatch<'_>) -> Result<ArrayRef> {
    integers(call, |row| {
        let mut count = 0;
        let visited = visit_leaves(&call.args[0], row..row + 1, &mut |run| {
            count += run.len();
            Ok(())
        });
        visited.ok().map(|()| count)
    })
}

/// The length of each dimension of a row's array, from the outermost.
fn dimensions(mut column: &ArrayRef, mut row: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lists = column.as_list_opt::<i32>().filter(|lists| lists.is_valid(row) && lists.value_length(row) > 0)?;
        let length = lists.value_length(row) as usize;
        (column, row) = (lists.values(), lists.value_offsets()[row] as usize);
        Some(length)
    })
}

fn length(call: &CallBatch<'_>, row: usize) -> Option<usize> {
    let dimension = usize::try_from(call.integer_or(1, row, 1)).ok()?;
    dimensions(&call.args[0], row).nth(dimension.checked_sub(1)?)
}

fn dims(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let texts: StringArray = call.each(|row| {
        let bounds: String = dimensions(&call.args[0], row).map(|length| format!("[1:{length}]")).collect();
        Ok(Some(bounds).filter(|bounds| !bounds.is_empty()))
    })?;
    Ok(Arc::new(texts))
}
