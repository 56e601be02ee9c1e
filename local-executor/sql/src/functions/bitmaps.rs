//! Flink's bitmaps of 32-bit integers. A BITMAP is BYTES in the portable format of Roaring bitmaps.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int32Builder, Int64Array, ListBuilder};
use datafusion::arrow::datatypes::{DataType, Int32Type};
use hopgate_exec::check_size;
use hopgate_exec::function::Arg::{Any, Bytes, Text};
use hopgate_exec::function::{CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::{Result, SqlError, SqlState};
use roaring::RoaringBitmap;

use super::Overload::{Composed, Own};
use super::counted::Counted;
use super::text::{binaries, bytes_of, to_bytes, to_text, written};
use super::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["bitmap_build"],
        Meaning::Flink(&[Composed(bind_build)]),
        "`(integers)` a bitmap of an array's items",
    ),
    FunctionEntry::new(&["bitmap_and"], Meaning::Flink(&[Own(&AND)]), "`(bitmap, bitmap)` the integers of both"),
    FunctionEntry::new(&["bitmap_or"], Meaning::Flink(&[Own(&OR)]), "`(bitmap, bitmap)` those of either"),
    FunctionEntry::new(&["bitmap_xor"], Meaning::Flink(&[Own(&XOR)]), "`(bitmap, bitmap)` those of only one"),
    FunctionEntry::new(
        &["bitmap_andnot"],
        Meaning::Flink(&[Own(&AND_NOT)]),
        "`(bitmap, bitmap)` those of only the first",
    ),
    FunctionEntry::new(
        &["bitmap_cardinality"],
        Meaning::Flink(&[Own(&CARDINALITY)]),
        "`(bitmap)` how many integers it has",
    ),
    FunctionEntry::new(
        &["bitmap_from_bytes", "bitmap_to_bytes"],
        Meaning::Flink(&[Own(&CHECKED)]),
        "`(bytes)` the same bitmap, in Roaring's portable format",
    ),
    FunctionEntry::new(
        &["bitmap_to_array"],
        Meaning::Flink(&[Own(&TO_ARRAY)]),
        "`(bitmap)` its integers, in their order as unsigned numbers",
    ),
    FunctionEntry::new(
        &["bitmap_to_string"],
        Meaning::Flink(&[Own(&TO_STRING)]),
        "`(bitmap)` its integers as unsigned numbers, as in `{1,3}`",
    ),
];

pub(super) static INTERNAL: &[&ScalarDefinition] = &[&BUILD, &OF_COUNTS];

static BUILD: ScalarDefinition = to_bytes("bitmap_build", &[Any], |call| {
    let lists = call.args[0].as_list::<i32>();
    binaries(call, |row| {
        bytes(lists.value(row).as_primitive::<Int32Type>().iter().flatten().map(i32::cast_unsigned).collect())
    })
});
static AND: ScalarDefinition = to_bytes("bitmap_and", &[Bytes; 2], |call| combined(call, |a, b| a & b));
static OR: ScalarDefinition = to_bytes("bitmap_or", &[Bytes; 2], |call| combined(call, |a, b| a | b));
static XOR: ScalarDefinition = to_bytes("bitmap_xor", &[Bytes; 2], |call| combined(call, |a, b| a ^ b));
static AND_NOT: ScalarDefinition = to_bytes("bitmap_andnot", &[Bytes; 2], |call| combined(call, |a, b| a - b));
static CHECKED: ScalarDefinition =
    to_bytes("bitmap_from_bytes", &[Bytes], |call| binaries(call, |row| bytes(read(bytes_of(call, 0, row))?)));
static CARDINALITY: ScalarDefinition = ScalarDefinition::new(
    "bitmap_cardinality",
    &[Bytes],
    |_| DataType::Int64,
    FunctionBody::Kernel(|call| {
        Ok(Arc::new(call.each::<_, Int64Array>(|row| Ok(Some(read(bytes_of(call, 0, row))?.len().cast_signed())))?))
    }),
);
static TO_ARRAY: ScalarDefinition = ScalarDefinition::new(
    "bitmap_to_array",
    &[Bytes],
    |_| DataType::new_list(DataType::Int32, true),
    FunctionBody::Kernel(to_array),
);
static TO_STRING: ScalarDefinition = to_text("bitmap_to_string", &[Bytes], |call| {
    written(call, |row, output| {
        output.push("{")?;
        for (place, integer) in read(bytes_of(call, 0, row))?.iter().enumerate() {
            output.push(&format!("{}{integer}", if place > 0 { "," } else { "" }))?;
        }
        output.push("}")
    })
});

/// The last step of the aggregates. It takes a list of (value, count), and `build`, `and`, `or` or `xor`.
pub(crate) static OF_COUNTS: ScalarDefinition = to_bytes("bitmap_of_counts", &[Any, Text], |call| {
    let lists = Counted::new(&call.args[0]);
    binaries(call, |row| {
        let (places, operation) = (lists.of(row), call.text_or(1, row, ""));
        if places.is_empty() {
            return Ok(None);
        } else if let Some(integers) = lists.values.as_primitive_opt::<Int32Type>() {
            return bytes(places.map(|place| integers.value(place).cast_unsigned()).collect());
        }
        let mut all = RoaringBitmap::new();
        for place in places.clone() {
            let bitmap = read(lists.values.as_binary::<i32>().value(place))?;
            match operation {
                "and" if place > places.start => all &= bitmap,
                "xor" if lists.counts.value(place) % 2 == 0 => {}
                "xor" => all ^= bitmap,
                _ => all |= bitmap,
            }
        }
        bytes(all)
    })
});

fn bind_build(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    match args {
        [list]
            if list.is_untyped()
                || matches!(&list.data_type, DataType::List(item) if item.data_type().is_integer()) =>
        {
            typer.try_call(&BUILD, &[typer.cast(list.clone(), &DataType::new_list(DataType::Int32, true))?])
        }
        _ => Ok(None),
    }
}

fn read(bytes: &[u8]) -> Result<RoaringBitmap> {
    RoaringBitmap::deserialize_from(bytes)
        .map_err(|error| SqlState::InvalidParameterValue.error(format!("the bytes are no Roaring bitmap: {error}")))
}

fn bytes(mut bitmap: RoaringBitmap) -> Result<Option<Vec<u8>>> {
    // The same integers have the same bytes, however they came together.
    bitmap.remove_run_compression();
    bitmap.optimize();
    let mut bytes = Vec::with_capacity(bitmap.serialized_size());
    bitmap.serialize_into(&mut bytes).map_err(SqlError::internal)?;
    Ok(Some(bytes))
}

fn combined(call: &CallBatch<'_>, combine: fn(RoaringBitmap, RoaringBitmap) -> RoaringBitmap) -> Result<ArrayRef> {
    binaries(call, |row| bytes(combine(read(bytes_of(call, 0, row))?, read(bytes_of(call, 1, row))?)))
}

fn to_array(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut lists = ListBuilder::new(Int32Builder::new());
    for row in call.rows() {
        if call.args[0].is_valid(row) {
            let bitmap = read(bytes_of(call, 0, row))?;
            check_size((lists.values().values_slice().len() + bitmap.len() as usize) * size_of::<i32>())?;
            lists.values().extend(bitmap.iter().map(|integer| Some(integer.cast_signed())));
        }
        lists.append(call.args[0].is_valid(row));
    }
    Ok(Arc::new(lists.finish()))
}
