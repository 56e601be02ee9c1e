//! Arrays made from others by adding, removing, replacing or reordering items.
//!
//! Postgres adds to a NULL array as to an empty one. In Flink the result is NULL.

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::{Dialect, Result, SqlState};

use super::lists::{ListLayout, Lists, build, gather, integer, item_type, picks, same_array, sort_keys};
use crate::functions::entry::Overload::{Composed, Library, Own};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["array_append"],
        Meaning::ByDialect { postgres: &[Own(&PG_APPEND)], flink: &[Own(&FLINK_APPEND)] },
        "`(array, item)` the array with the item at its end",
    ),
    FunctionEntry::new(
        &["array_prepend"],
        Meaning::ByDialect { postgres: &[Own(&PG_PREPEND)], flink: &[Own(&FLINK_PREPEND)] },
        "`(item, array)`, or in Flink `(array, item)`, the array with the item at its start",
    ),
    FunctionEntry::new(
        &["array_cat"],
        Meaning::Postgres(&[Own(&PG_CONCAT), Library("array_concat")]),
        "`(array, array)` one after the other, passing over a NULL array",
    ),
    FunctionEntry::new(
        &["array_concat"],
        Meaning::Flink(&[Own(&FLINK_CONCAT), Library("array_concat")]),
        "`(array, …)` one after another, or NULL if any array is",
    ),
    FunctionEntry::new(
        &["array_remove"],
        Meaning::Shared(&[Own(&REMOVE)]),
        "`(array, item)` without all items equal to this one",
    ),
    FunctionEntry::new(
        &["array_replace"],
        Meaning::Postgres(&[Own(&REPLACE)]),
        "`(array, old, new)` with new for all items equal to old",
    ),
    FunctionEntry::new(
        &["array_slice"],
        Meaning::Flink(&[Own(&SLICE), Library("array_slice")]),
        "`(array, first[, last])` the items between these positions; a negative one counts from the end",
    ),
    FunctionEntry::new(
        &["trim_array"],
        Meaning::Postgres(&[Own(&TRIM)]),
        "`(array, count)` without so many items at its end",
    ),
    FunctionEntry::new(
        &["array_sort"],
        Meaning::Flink(&[Composed(bind_sort), Library("array_sort")]),
        "`(array[, ascending[, nulls_first]])` the items in order",
    ),
];

const WITH_ITEM: &[Arg] = &[Arg::Array, Arg::Item];

static PG_APPEND: ScalarDefinition = ScalarDefinition::new(
    "pg_array_append",
    WITH_ITEM,
    same_array,
    FunctionBody::Kernel(|call| concat(call, Some(1), [0, 1], Dialect::Postgres)),
);
static PG_PREPEND: ScalarDefinition = ScalarDefinition::new(
    "pg_array_prepend",
    &[Arg::Item, Arg::Array],
    |call| DataType::new_list(item_type(&call.types[1]), true),
    FunctionBody::Kernel(|call| concat(call, Some(0), [0, 1], Dialect::Postgres)),
);
static PG_CONCAT: ScalarDefinition = ScalarDefinition::new(
    "pg_array_cat",
    &[Arg::Array, Arg::Array],
    same_array,
    FunctionBody::Kernel(|call| concat(call, None, [0, 1], Dialect::Postgres)),
);
static FLINK_APPEND: ScalarDefinition = ScalarDefinition::new(
    "flink_array_append",
    WITH_ITEM,
    same_array,
    FunctionBody::Kernel(|call| concat(call, Some(1), [0, 1], Dialect::Flink)),
);
static FLINK_PREPEND: ScalarDefinition = ScalarDefinition::new(
    "flink_array_prepend",
    WITH_ITEM,
    same_array,
    FunctionBody::Kernel(|call| concat(call, Some(1), [1, 0], Dialect::Flink)),
);
static FLINK_CONCAT: ScalarDefinition = ScalarDefinition::new(
    "flink_array_concat",
    &[Arg::Array],
    same_array,
    FunctionBody::Kernel(|call| concat(call, None, 0..call.args.len(), Dialect::Flink)),
)
.variadic();

static REMOVE: ScalarDefinition =
    ScalarDefinition::new("array_without", WITH_ITEM, same_array, FunctionBody::Kernel(remove)).infallible();
static REPLACE: ScalarDefinition = ScalarDefinition::new(
    "pg_array_replace",
    &[Arg::Array, Arg::Item, Arg::Item],
    same_array,
    FunctionBody::Kernel(replace),
);
static SLICE: ScalarDefinition = ScalarDefinition::new(
    "flink_array_slice",
    &[Arg::Array, Arg::Integer, Arg::Integer],
    same_array,
    FunctionBody::Kernel(slice),
)
.optional(1)
.infallible();
static TRIM: ScalarDefinition =
    ScalarDefinition::new("trim_array", &[Arg::Array, Arg::Integer], same_array, FunctionBody::Kernel(trim));
pub(super) static SORT: ScalarDefinition = ScalarDefinition::new(
    "flink_array_sort",
    &[Arg::Array, Arg::Boolean, Arg::Boolean],
    same_array,
    FunctionBody::Kernel(sort),
)
.optional(2)
.infallible();

/// Concatenates the arguments in the given `order`. All are arrays except the one at `item`.
fn concat(
    call: &CallBatch<'_>,
    item: Option<usize>,
    order: impl IntoIterator<Item = usize> + Clone,
    dialect: Dialect,
) -> Result<ArrayRef> {
    let arrays = call.args.iter().enumerate().map(|(index, arg)| (item != Some(index)).then(|| Lists::new(arg)));
    let arrays = arrays.map(Option::transpose).collect::<Result<Vec<_>>>()?;
    let sources = arrays.iter().zip(call.args).map(|(lists, arg)| lists.as_ref().map_or(arg, |lists| &lists.items));
    build(call, &sources.collect::<Vec<_>>(), |row, result| {
        let mut has_value = false;
        for index in order.clone() {
            match arrays[index].as_ref().map_or(Some(row..row + 1), |lists| lists.get(row)) {
                Some(places) => {
                    has_value = true;
                    result.extend(picks(index, places));
                }
                None if dialect == Dialect::Flink => return None,
                None => {}
            }
        }
        has_value.then_some(())
    })
}

fn remove(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let lists = Lists::new(&call.args[0])?;
    let [items, unwanted] = sort_keys([&lists.items, &call.args[1]])?;
    build(call, &[&lists.items], |row, result| {
        result.extend(picks(0, lists.get(row)?.filter(|place| items.row(*place) != unwanted.row(row))));
        Some(())
    })
}

fn replace(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let lists = Lists::new(&call.args[0])?;
    let [items, old] = sort_keys([&lists.items, &call.args[1]])?;
    build(call, &[&lists.items, &call.args[2]], |row, result| {
        result
            .extend(lists.get(row)?.map(|place| if items.row(place) == old.row(row) { (1, row) } else { (0, place) }));
        Some(())
    })
}

fn slice(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let lists = Lists::new(&call.args[0])?;
    build(call, &[&lists.items], |row, result| {
        let places = lists.get(row)?;
        let length = places.len() as i64;
        // Flink reads position 0 as 1, even if the 0 results from counting from the end.
        let position = |index, default| {
            let given = integer(call, index, row, default)?;
            let position = if given < 0 { given + length + 1 } else { given };
            Some(if position == 0 { 1 } else { position })
        };
        let (first, last) = (position(1, 1)?.max(1), position(2, length)?.clamp(0, length));
        result.extend(picks(0, places.take(last as usize).skip(first as usize - 1)));
        Some(())
    })
}

fn trim(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let lists = Lists::new(&call.args[0])?;
    let layout = ListLayout::new(call, |row, result| {
        let Some((places, count)) = lists.get(row).zip(integer(call, 1, row, 0)) else { return Ok(None) };
        let Some(kept) = usize::try_from(count).ok().and_then(|count| places.len().checked_sub(count)) else {
            let message = format!("TRIM_ARRAY cannot take {count} items from an array of {}", places.len());
            return Err(SqlState::ArraySubscriptError.error(message));
        };
        result.extend(picks(0, places.take(kept)));
        Ok(Some(()))
    })?;
    layout.into_lists(|picks| gather(&[&lists.items], &picks))
}

/// Leaves an order that is given as text, such as `'DESC'`, to DataFusion's function.
fn bind_sort(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    if args.iter().skip(1).any(|arg| arg.data_type.is_string()) { Ok(None) } else { typer.try_call(&SORT, args) }
}

fn sort(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let lists = Lists::new(&call.args[0])?;
    let ([items], nulls) = (sort_keys([&lists.items])?, lists.items.logical_nulls());
    let is_null = |place| nulls.as_ref().is_some_and(|nulls| nulls.is_null(place));
    build(call, &[&lists.items], |row, result| {
        let flag = |index: usize, default| match call.args.get(index) {
            Some(flags) => flags.is_valid(row).then(|| flags.as_boolean().value(row)),
            None => Some(default),
        };
        let is_ascending = flag(1, true)?;
        let nulls_first = flag(2, is_ascending)?;
        result.extend(picks(0, lists.get(row)?));
        result.sort_by(|&(_, left), &(_, right)| {
            let by_null = (is_null(left) != nulls_first).cmp(&(is_null(right) != nulls_first));
            let by_value = items.row(left).cmp(&items.row(right));
            by_null.then(if is_ascending { by_value } else { by_value.reverse() })
        });
        Some(())
    })
}
