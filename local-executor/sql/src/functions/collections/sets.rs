//! Arrays as sets. A result has each item once, where it first appears, and NULL is an item like any other.

use std::collections::HashSet;

use datafusion::arrow::array::ArrayRef;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::Result;

use super::lists::{Lists, build, picks, same_array, sort_keys};
use crate::functions::entry::Overload::Own;
use crate::functions::entry::{FunctionEntry, Meaning};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(&["array_distinct"], Meaning::Flink(&[Own(&DISTINCT)]), "`(array)` each item once"),
    FunctionEntry::new(
        &["array_union"],
        Meaning::Flink(&[Own(&UNION)]),
        "`(a, b)` each item that is in a or in b, once",
    ),
    FunctionEntry::new(
        &["array_intersect"],
        Meaning::Flink(&[Own(&INTERSECT)]),
        "`(a, b)` each item of a that is in b, once",
    ),
    FunctionEntry::new(
        &["array_except"],
        Meaning::Flink(&[Own(&EXCEPT)]),
        "`(a, b)` each item of a that is not in b, once",
    ),
];

const TWO_ARRAYS: &[Arg] = &[Arg::Array, Arg::Array];

static DISTINCT: ScalarDefinition =
    ScalarDefinition::new("flink_array_distinct", &[Arg::Array], same_array, FunctionBody::Kernel(distinct))
        .infallible();
static UNION: ScalarDefinition =
    ScalarDefinition::new("flink_array_union", TWO_ARRAYS, same_array, FunctionBody::Kernel(union));
static INTERSECT: ScalarDefinition = ScalarDefinition::new(
    "flink_array_intersect",
    TWO_ARRAYS,
    same_array,
    FunctionBody::Kernel(|call| filter(call, true)),
)
.infallible();
static EXCEPT: ScalarDefinition = ScalarDefinition::new(
    "flink_array_except",
    TWO_ARRAYS,
    same_array,
    FunctionBody::Kernel(|call| filter(call, false)),
)
.infallible();

fn distinct(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let lists = Lists::new(&call.args[0])?;
    let [items] = sort_keys([&lists.items])?;
    let mut seen = HashSet::new();
    build(call, &[&lists.items], |row, result| {
        seen.clear();
        result.extend(picks(0, lists.get(row)?.filter(|place| seen.insert(items.row(*place)))));
        Some(())
    })
}

fn union(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let (left, right) = (Lists::new(&call.args[0])?, Lists::new(&call.args[1])?);
    let items = sort_keys([&left.items, &right.items])?;
    let mut seen = HashSet::new();
    build(call, &[&left.items, &right.items], |row, result| {
        seen.clear();
        let both = picks(0, left.get(row)?).chain(picks(1, right.get(row)?));
        result.extend(both.filter(|&(source, place)| seen.insert(items[source].row(place))));
        Some(())
    })
}

/// The items of the first array that are in the second, or those that are not.
fn filter(call: &CallBatch<'_>, keeps_shared: bool) -> Result<ArrayRef> {
    let (left, right) = (Lists::new(&call.args[0])?, Lists::new(&call.args[1])?);
    let [left_items, right_items] = sort_keys([&left.items, &right.items])?;
    let mut others = HashSet::new();
    build(call, &[&left.items], |row, result| {
        others.clear();
        others.extend(right.get(row)?.map(|place| right_items.row(place)));
        // Keeping an item moves it into or out of the set, so that its repeats are not kept.
        let kept = left.get(row)?.filter(|place| {
            let item = left_items.row(*place);
            if keeps_shared { others.remove(&item) } else { others.insert(item) }
        });
        result.extend(picks(0, kept));
        Some(())
    })
}
