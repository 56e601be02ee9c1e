//! The functions of arrays, maps and rows that DataFusion computes.

use datafusion::arrow::datatypes::DataType;
use hopgate_types::Result;

use crate::functions::entry::FunctionEntry;
use crate::functions::entry::Meaning::{Extension, Flink, Shared};
use crate::functions::entry::Overload::{Composed, Library};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(&["row"], Shared(&[Library("struct")]), "`(value, …)` a row of these values"),
    FunctionEntry::new(&["array_max"], Flink(&[Library("array_max")]), "`(array)` the greatest item that is not NULL"),
    FunctionEntry::new(&["array_min"], Flink(&[Library("array_min")]), "`(array)` the least item that is not NULL"),
    FunctionEntry::new(
        &["array_reverse"],
        Flink(&[Library("array_reverse")]),
        "`(array)` the items from last to first",
    ),
    FunctionEntry::new(&["map_keys"], Flink(&[Library("map_keys")]), "`(map)` an array of its keys"),
    FunctionEntry::new(&["map_values"], Flink(&[Library("map_values")]), "`(map)` an array of its values"),
    FunctionEntry::new(
        &["map_entries"],
        Flink(&[Library("map_entries")]),
        "`(map)` an array of rows, each a key and a value",
    ),
    FunctionEntry::new(
        &["make_array", "make_list"],
        Extension(&[Composed(make_array)]),
        "`(item, …)` the same as `ARRAY[item, …]`",
    ),
    FunctionEntry::new(&["struct"], Extension(&[Library("struct")]), "`(value, …)` a row of these values"),
    FunctionEntry::new(
        &["named_struct"],
        Extension(&[Library("named_struct")]),
        "`(name, value, …)` a row whose fields have these names",
    ),
    FunctionEntry::new(
        &["get_field"],
        Extension(&[Library("get_field")]),
        "`(row, name)` or `(map, key)` the value under it",
    ),
    FunctionEntry::new(
        &["map"],
        Extension(&[Library("map")]),
        "`(keys, values)` a map from two arrays; no key may be repeated",
    ),
    FunctionEntry::new(
        &["map_extract", "element_at"],
        Extension(&[Library("map_extract")]),
        "`(map, key)` the key's value, in an array",
    ),
    FunctionEntry::new(
        &["range"],
        Extension(&[Library("range")]),
        "`([start, ]stop[, step])` an array of numbers, dates or times that ends before stop",
    ),
    FunctionEntry::new(
        &["array_repeat", "list_repeat"],
        Extension(&[Library("array_repeat")]),
        "`(item, count)` an array with the item so many times",
    ),
    FunctionEntry::new(
        &["array_resize", "list_resize"],
        Extension(&[Library("array_resize")]),
        "`(array, length[, item])` cut or padded to this length",
    ),
    FunctionEntry::new(
        &["flatten"],
        Extension(&[Library("flatten")]),
        "`(array)` the items of its inner arrays, in one array",
    ),
    FunctionEntry::new(
        &["arrays_zip", "list_zip"],
        Extension(&[Library("arrays_zip")]),
        "`(array, …)` a row for each position, with the item of each array",
    ),
    FunctionEntry::new(
        &["array_element", "array_extract", "list_element", "list_extract"],
        Extension(&[Library("array_element")]),
        "`(array, position)` one item; a negative position counts from the end",
    ),
    FunctionEntry::new(
        &["array_any_value", "list_any_value"],
        Extension(&[Library("array_any_value")]),
        "`(array)` the first item that is not NULL",
    ),
    FunctionEntry::new(
        &["array_pop_front", "list_pop_front"],
        Extension(&[Library("array_pop_front")]),
        "`(array)` without its first item",
    ),
    FunctionEntry::new(
        &["array_pop_back", "list_pop_back"],
        Extension(&[Library("array_pop_back")]),
        "`(array)` without its last item",
    ),
    FunctionEntry::new(
        &["array_compact", "list_compact"],
        Extension(&[Library("array_compact")]),
        "`(array)` without its NULLs",
    ),
    FunctionEntry::new(
        &["empty", "array_empty", "list_empty"],
        Extension(&[Library("empty")]),
        "`(array)` whether it has no items",
    ),
    FunctionEntry::new(
        &["array_has", "list_has", "list_contains"],
        Extension(&[Library("array_has")]),
        "`(array, item)` whether the array has the item, or NULL if that is NULL",
    ),
    FunctionEntry::new(
        &["array_has_all", "list_has_all"],
        Extension(&[Library("array_has_all")]),
        "`(a, b)` whether a has every item of b",
    ),
    FunctionEntry::new(
        &["array_has_any", "list_has_any", "arrays_overlap"],
        Extension(&[Library("array_has_any")]),
        "`(a, b)` whether a has some item of b",
    ),
    FunctionEntry::new(
        &["array_remove_n", "list_remove_n"],
        Extension(&[Library("array_remove_n")]),
        "`(array, item, count)` without so many items equal to this one",
    ),
    FunctionEntry::new(
        &["array_remove_all", "list_remove_all"],
        Extension(&[Library("array_remove_all")]),
        "`(array, item)` without all items equal to this one",
    ),
    FunctionEntry::new(
        &["array_replace_n", "list_replace_n"],
        Extension(&[Library("array_replace_n")]),
        "`(array, old, new, count)` with new for so many items equal to old",
    ),
    FunctionEntry::new(
        &["array_replace_all", "list_replace_all"],
        Extension(&[Library("array_replace_all")]),
        "`(array, old, new)` with new for all items equal to old",
    ),
    FunctionEntry::new(
        &["array_sum", "list_sum"],
        Extension(&[Library("array_sum")]),
        "`(array)` the sum of its numbers",
    ),
    FunctionEntry::new(
        &["array_avg", "list_avg"],
        Extension(&[Library("array_avg")]),
        "`(array)` the mean of its numbers",
    ),
    FunctionEntry::new(
        &["array_product", "list_product"],
        Extension(&[Library("array_product")]),
        "`(array)` the product of its numbers",
    ),
    FunctionEntry::new(
        &["array_add", "list_add"],
        Extension(&[Library("array_add")]),
        "`(a, b)` the sum of two vectors",
    ),
    FunctionEntry::new(
        &["array_subtract", "list_subtract"],
        Extension(&[Library("array_subtract")]),
        "`(a, b)` the difference of two vectors",
    ),
    FunctionEntry::new(
        &["array_scale", "list_scale"],
        Extension(&[Library("array_scale")]),
        "`(array, factor)` each number times the factor",
    ),
    FunctionEntry::new(
        &["array_normalize", "list_normalize"],
        Extension(&[Library("array_normalize")]),
        "`(array)` the vector scaled to a length of 1",
    ),
    FunctionEntry::new(
        &["array_distance", "list_distance"],
        Extension(&[Library("array_distance")]),
        "`(a, b)` the Euclidean distance of two vectors",
    ),
    FunctionEntry::new(
        &["cosine_distance"],
        Extension(&[Library("cosine_distance")]),
        "`(a, b)` 1 minus the cosine of the angle between two vectors",
    ),
    FunctionEntry::new(
        &["inner_product", "dot_product"],
        Extension(&[Library("inner_product")]),
        "`(a, b)` the inner product of two vectors",
    ),
    // DataFusion's other names for functions that Postgres or Flink has. These keep DataFusion's meaning.
    FunctionEntry::new(
        &["list_append", "array_push_back", "list_push_back"],
        Extension(&[Library("array_append")]),
        "`(array, item)` the array with the item at its end",
    ),
    FunctionEntry::new(
        &["list_prepend", "array_push_front", "list_push_front"],
        Extension(&[Library("array_prepend")]),
        "`(item, array)` the array with the item at its start",
    ),
    FunctionEntry::new(
        &["list_concat", "list_cat"],
        Extension(&[Library("array_concat")]),
        "`(array, …)` one after another, passing over NULL arrays",
    ),
    FunctionEntry::new(
        &["list_remove"],
        Extension(&[Library("array_remove")]),
        "`(array, item)` without the first item equal to this one",
    ),
    FunctionEntry::new(
        &["list_replace"],
        Extension(&[Library("array_replace")]),
        "`(array, old, new)` with new for the first item equal to old",
    ),
    FunctionEntry::new(
        &["list_slice"],
        Extension(&[Library("array_slice")]),
        "`(array, first, last[, step])` the items between these positions",
    ),
    FunctionEntry::new(
        &["list_sort"],
        Extension(&[Library("array_sort")]),
        "`(array[, 'DESC'[, 'NULLS LAST']])` the items in order",
    ),
    FunctionEntry::new(
        &["list_reverse"],
        Extension(&[Library("array_reverse")]),
        "`(array)` the items from last to first",
    ),
    FunctionEntry::new(
        &["list_max"],
        Extension(&[Library("array_max")]),
        "`(array)` the greatest item that is not NULL",
    ),
    FunctionEntry::new(&["list_distinct"], Extension(&[Library("array_distinct")]), "`(array)` each item once"),
    FunctionEntry::new(
        &["list_union"],
        Extension(&[Library("array_union")]),
        "`(a, b)` each item that is in a or in b, once",
    ),
    FunctionEntry::new(
        &["list_intersect"],
        Extension(&[Library("array_intersect")]),
        "`(a, b)` each item that is in both, once",
    ),
    FunctionEntry::new(
        &["list_except"],
        Extension(&[Library("array_except")]),
        "`(a, b)` each item of a that is not in b, once",
    ),
    FunctionEntry::new(
        &["list_position", "array_indexof", "list_indexof"],
        Extension(&[Library("array_position")]),
        "`(array, item[, start])` where the item first is, or NULL",
    ),
    FunctionEntry::new(&["list_length"], Extension(&[Library("array_length")]), "`(array[, dimension])` its length"),
    FunctionEntry::new(&["list_ndims"], Extension(&[Library("array_ndims")]), "`(array)` how many dimensions it has"),
    FunctionEntry::new(
        &["list_to_string", "list_join"],
        Extension(&[Library("array_to_string")]),
        "`(array, separator[, null_text])` the items as one text",
    ),
    FunctionEntry::new(
        &["list_positions"],
        Extension(&[Composed(|typer, args| signed(typer, "array_positions", args))]),
        "`(array, item)` all positions of the item",
    ),
    FunctionEntry::new(
        &["list_dims"],
        Extension(&[Composed(|typer, args| signed(typer, "array_dims", args))]),
        "`(array)` the length of each dimension, as an array",
    ),
];

pub(super) fn make_array(typer: &Typer, items: &[Typed]) -> Result<Option<Typed>> {
    let items = if items.is_empty() { Vec::new() } else { typer.unify(items.to_vec())? };
    typer.try_library("make_array", &items)
}

/// Calls a function that gives an array of unsigned integers, for which SQL has no type.
fn signed(typer: &Typer, name: &str, args: &[Typed]) -> Result<Option<Typed>> {
    let unsigned = typer.try_library(name, args)?;
    unsigned.map(|array| typer.cast(array, &DataType::new_list(DataType::Int64, true))).transpose()
}
