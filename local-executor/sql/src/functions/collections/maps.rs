//! Making maps. A key that is given twice takes its last value, as in Flink. Entries stay in the order given.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, MapArray, StructArray};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Fields};
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ResultTyping, ScalarDefinition};
use hopgate_types::{Result, SqlState};

use super::library::make_array;
use super::lists::{ListLayout, Lists, Pick, gather, item_type, picks, sort_keys};
use crate::functions::entry::Overload::Composed;
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["make_map"],
        Meaning::Extension(&[Composed(make_map)]),
        "`(key, value, …)` the same as `MAP[key, value, …]`",
    ),
    FunctionEntry::new(
        &["map_from_arrays"],
        Meaning::Flink(&[Composed(bind_from_arrays)]),
        "`(keys, values)` a map from two arrays of one length",
    ),
    FunctionEntry::new(
        &["map_union"],
        Meaning::Flink(&[Composed(bind_union)]),
        "`(map, …)` the entries of all; a key has its value in the last map that has it",
    ),
];

/// Takes two arrays. They are not `Arg::Array`, which would give the keys and the values one type.
pub(super) static FROM_ARRAYS: ScalarDefinition = ScalarDefinition::new(
    "map_from_arrays",
    &[Arg::Any, Arg::Any],
    |call| map_type(item_type(&call.types[0]), item_type(&call.types[1])),
    FunctionBody::Kernel(from_arrays),
);

/// Takes maps of one type.
pub(super) static UNION: ScalarDefinition =
    ScalarDefinition::new("map_union", &[Arg::Map], union_type, FunctionBody::Kernel(union)).variadic();

fn entry_fields(key: DataType, value: DataType) -> Fields {
    vec![Field::new("key", key, false), Field::new("value", value, true)].into()
}

/// The entries' field, named as in the type of a column, so that storing the map needs no cast.
fn entries_field(fields: Fields) -> FieldRef {
    Arc::new(Field::new_struct("key_value", fields, false))
}

pub(super) fn map_type(key: DataType, value: DataType) -> DataType {
    DataType::Map(entries_field(entry_fields(key, value)), false)
}

fn union_type(call: &ResultTyping<'_>) -> DataType {
    if let DataType::Map(entries, _) = &call.types[0]
        && let DataType::Struct(fields) = entries.data_type()
        && let [key, value] = &fields[..]
    {
        return map_type(key.data_type().clone(), value.data_type().clone());
    }
    DataType::Null
}

fn make_map(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    if !args.len().is_multiple_of(2) {
        return Err(SqlState::SyntaxError.error("a MAP needs a value after each key"));
    }
    let every_other = |first| make_array(typer, &args.iter().skip(first).step_by(2).cloned().collect::<Vec<_>>());
    let (Some(keys), Some(values)) = (every_other(0)?, every_other(1)?) else { return Ok(None) };
    typer.try_call(&FROM_ARRAYS, &[keys, values])
}

fn bind_from_arrays(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let mut arrays = Vec::new();
    for arg in args {
        arrays.push(match arg.data_type {
            DataType::List(_) => arg.clone(),
            _ if arg.is_untyped() => typer.cast(arg.clone(), &DataType::new_list(DataType::Utf8, true))?,
            _ => return Ok(None),
        });
    }
    typer.try_call(&FROM_ARRAYS, &arrays)
}

fn bind_union(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let is_map = |arg: &Typed| matches!(arg.data_type, DataType::Map(..));
    if !args.iter().any(is_map) || !args.iter().all(|arg| is_map(arg) || arg.is_untyped()) {
        return Ok(None);
    }
    typer.try_call(&UNION, &typer.unify(args.to_vec())?)
}

fn from_arrays(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let (keys, values) = (Lists::new(&call.args[0])?, Lists::new(&call.args[1])?);
    build(call, &[&keys.items], &[&values.items], |row, entries| {
        let Some((keys, values)) = keys.get(row).zip(values.get(row)) else { return Ok(None) };
        if keys.len() != values.len() {
            let message = format!("a MAP cannot be made of {} keys and {} values", keys.len(), values.len());
            return Err(SqlState::InvalidParameterValue.error(message));
        }
        entries.extend(picks(0, keys).zip(picks(0, values)));
        Ok(Some(()))
    })
}

fn union(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let maps = call.args.iter().map(Lists::new).collect::<Result<Vec<_>>>()?;
    let part = |index| maps.iter().map(|map| map.items.as_struct().column(index)).collect::<Vec<_>>();
    build(call, &part(0), &part(1), |row, entries| {
        Ok(maps.iter().enumerate().try_for_each(|(source, map)| {
            entries.extend(picks(source, map.get(row)?).map(|pick| (pick, pick)));
            Some(())
        }))
    })
}

/// `fill` picks a key and a value for each of a row's entries, and gives `None` for a row that is NULL.
fn build(
    call: &CallBatch<'_>,
    keys: &[&ArrayRef],
    values: &[&ArrayRef],
    mut fill: impl FnMut(usize, &mut Vec<(Pick, Pick)>) -> Result<Option<()>>,
) -> Result<ArrayRef> {
    let comparable = keys.iter().map(|keys| sort_keys([keys]).map(|[keys]| keys)).collect::<Result<Vec<_>>>()?;
    let (mut given, mut places) = (Vec::new(), HashMap::new());
    let layout = ListLayout::new(call, |row, entries: &mut Vec<(Pick, Pick)>| {
        let is_valid = fill(row, &mut given)?;
        places.clear();
        for (key, value) in given.drain(..) {
            let place = *places.entry(comparable[key.0].row(key.1).data()).or_insert(entries.len());
            match entries.get_mut(place) {
                Some(entry) => entry.1 = value,
                None => entries.push((key, value)),
            }
        }
        Ok(is_valid)
    })?;
    let (key_picks, value_picks): (Vec<_>, Vec<_>) = layout.items.into_iter().unzip();
    let (keys, values) = (gather(keys, &key_picks)?, gather(values, &value_picks)?);
    if keys.logical_null_count() > 0 {
        return Err(SqlState::InvalidParameterValue.error("the key of a MAP cannot be NULL"));
    }
    maps(keys, values, layout.offsets, layout.nulls)
}

pub(super) fn maps(
    keys: ArrayRef,
    values: ArrayRef,
    offsets: OffsetBuffer<i32>,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    let fields = entry_fields(keys.data_type().clone(), values.data_type().clone());
    let entries = StructArray::try_new(fields.clone(), vec![keys, values], None)?;
    Ok(Arc::new(MapArray::try_new(entries_field(fields), offsets, entries, nulls, false)?))
}
