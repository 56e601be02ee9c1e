//! A MULTISET, which is a MAP from each item to how often it occurs.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int32Array};
use datafusion::arrow::datatypes::{DataType, Int32Type};
use hopgate_exec::check_size;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::{Result, SqlState};

use super::lists::{ListLayout, Lists, Pick, gather, picks, sort_keys};
use super::maps::{map_type, maps};
use crate::functions::counted::{Counted, counted_type};

/// Makes a multiset of a list of (value, count). The second argument says whether each value counts only once.
pub(crate) static MULTISET: ScalarDefinition = ScalarDefinition::new(
    "multiset",
    &[Arg::Any, Arg::Boolean],
    |it| map_type(counted_type(&it.types[0]), DataType::Int32),
    FunctionBody::Kernel(multiset),
);

/// An array with each item of a multiset, as often as it occurs.
pub(crate) static REPEATED: ScalarDefinition = ScalarDefinition::new(
    "repeated_items",
    &[Arg::Map],
    |it| match &it.types[0] {
        DataType::Map(entry, _) => DataType::new_list(counted_type(&DataType::List(entry.clone())), true),
        _ => DataType::Null,
    },
    FunctionBody::Kernel(repeated),
);

fn multiset(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let (lists, once) = (Counted::new(&call.args[0]), call.args[1].as_boolean().true_count() > 0);
    let [order] = sort_keys([lists.values])?;
    let layout = ListLayout::new(call, |row, items: &mut Vec<Pick>| {
        items.extend(picks(0, lists.of(row)));
        // The counts come in an order that depends on how the rows were split.
        items.sort_by_key(|(_, place)| order.row(*place));
        Ok(Some(()))
    })?;
    let count = |(_, place): &Pick| {
        i32::try_from(if once { 1 } else { lists.counts.value(*place) })
            .map_err(|_| SqlState::NumericValueOutOfRange.error("an item occurs too often for a MULTISET"))
    };
    let counts = Int32Array::from(layout.items.iter().map(count).collect::<Result<Vec<_>>>()?);
    maps(gather(&[lists.values], &layout.items)?, Arc::new(counts), layout.offsets, layout.nulls)
}

fn repeated(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let sets = Lists::new(&call.args[0])?;
    let (values, counts) =
        (sets.items.as_struct().column(0), sets.items.as_struct().column(1).as_primitive::<Int32Type>());
    let layout = ListLayout::new(call, |row, items: &mut Vec<Pick>| {
        let Some(places) = sets.get(row) else { return Ok(None) };
        for place in places.filter(|place| counts.is_valid(*place)) {
            let length = items.len() + usize::try_from(counts.value(place)).unwrap_or(0);
            check_size(length * size_of::<Pick>())?;
            items.resize(length, (0, place));
        }
        Ok(Some(()))
    })?;
    layout.into_lists(|items| gather(&[values], &items))
}
