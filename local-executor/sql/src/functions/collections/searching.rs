//! Finding an item in an array. Positions count from 1.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, BooleanArray, Int32Array, UInt32Array, new_null_array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::Rows;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::{Result, SqlState};

use super::lists::{ListLayout, Lists, integer, item_type, sort_keys};
use crate::functions::entry::Overload::Own;
use crate::functions::entry::{FunctionEntry, Meaning};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["array_contains"],
        Meaning::Flink(&[Own(&CONTAINS)]),
        "`(array, item)` whether the array has the item, which may be NULL",
    ),
    FunctionEntry::new(
        &["array_position"],
        Meaning::ByDialect { postgres: &[Own(&PG_POSITION)], flink: &[Own(&FLINK_POSITION)] },
        "`(array, item[, start])` where the item first is; if nowhere, NULL in Postgres and 0 in Flink",
    ),
    FunctionEntry::new(
        &["array_positions"],
        Meaning::Postgres(&[Own(&POSITIONS)]),
        "`(array, item)` all positions of the item",
    ),
    FunctionEntry::new(
        &["element"],
        Meaning::Flink(&[Own(&ELEMENT)]),
        "`(array)` its only item, or NULL if it is empty",
    ),
];

const WITH_ITEM: &[Arg] = &[Arg::Array, Arg::Item];

static CONTAINS: ScalarDefinition =
    ScalarDefinition::new("flink_array_contains", WITH_ITEM, |_| DataType::Boolean, FunctionBody::Kernel(contains))
        .infallible();
static FLINK_POSITION: ScalarDefinition =
    ScalarDefinition::new("flink_array_position", WITH_ITEM, |_| DataType::Int32, FunctionBody::Kernel(flink_position))
        .infallible();
static PG_POSITION: ScalarDefinition = ScalarDefinition::new(
    "pg_array_position",
    &[Arg::Array, Arg::Item, Arg::Integer],
    |_| DataType::Int32,
    FunctionBody::Kernel(pg_position),
)
.optional(1);
static POSITIONS: ScalarDefinition = ScalarDefinition::new(
    "pg_array_positions",
    WITH_ITEM,
    |_| DataType::new_list(DataType::Int32, true),
    FunctionBody::Kernel(positions),
)
.infallible();
static ELEMENT: ScalarDefinition =
    ScalarDefinition::new("element", &[Arg::Array], |call| item_type(&call.types[0]), FunctionBody::Kernel(element));

/// A search of each row's array for that row's item. NULL finds NULL.
struct ItemSearch<'a> {
    lists: Lists<'a>,
    items: Rows,
    wanted: Rows,
}

impl<'a> ItemSearch<'a> {
    fn new(call: &CallBatch<'a>) -> Result<Self> {
        let lists = Lists::new(&call.args[0])?;
        let [items, wanted] = sort_keys([&lists.items, &call.args[1]])?;
        Ok(Self { lists, items, wanted })
    }

    /// The positions of a row's item in its array, or `None` if the array is NULL.
    fn positions(&self, row: usize) -> Option<impl Iterator<Item = i32>> {
        let found =
            self.lists.get(row)?.zip(1..).filter(move |(place, _)| self.items.row(*place) == self.wanted.row(row));
        Some(found.map(|(_, position)| position))
    }
}

fn contains(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let search = ItemSearch::new(call)?;
    Ok(Arc::new(call.rows().map(|row| Some(search.positions(row)?.next().is_some())).collect::<BooleanArray>()))
}

fn flink_position(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let search = ItemSearch::new(call)?;
    let firsts: Int32Array = call.each(|row| Ok(search.positions(row).map(|mut found| found.next().unwrap_or(0))))?;
    Ok(Arc::new(firsts))
}

fn pg_position(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let search = ItemSearch::new(call)?;
    let firsts = call.rows().map(|row| match (search.positions(row), integer(call, 2, row, 1)) {
        (None, _) => Ok(None),
        (Some(mut found), Some(start)) => Ok(found.find(|position| i64::from(*position) >= start)),
        (Some(_), None) => Err(SqlState::InvalidParameterValue.error("ARRAY_POSITION cannot start at NULL")),
    });
    Ok(Arc::new(firsts.collect::<Result<Int32Array>>()?))
}

fn positions(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let search = ItemSearch::new(call)?;
    let layout = ListLayout::new(call, |row, result| Ok(search.positions(row).map(|found| result.extend(found))))?;
    layout.into_lists(|positions| Ok(Arc::new(Int32Array::from(positions))))
}

fn element(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let lists = Lists::new(&call.args[0])?;
    let places: UInt32Array = call.each(|row| match lists.get(row) {
        Some(places) if places.len() > 1 => {
            Err(SqlState::CardinalityViolation.error("ELEMENT was given an array of more than one item"))
        }
        places => Ok(places.and_then(|mut places| places.next()).map(|place| place as u32)),
    })?;
    if lists.items.is_empty() {
        return Ok(new_null_array(call.returns, places.len()));
    }
    Ok(take(&lists.items, &places, None)?)
}
