//! The last steps of the aggregates that read a list of values with their counts.

use datafusion::arrow::array::{Array, Int64Array, ListArray, StructArray};
use datafusion::arrow::array::{ArrayRef, AsArray, UInt32Array, make_comparator};
use datafusion::arrow::compute::{SortOptions, take};
use datafusion::arrow::datatypes::Field;
use datafusion::arrow::datatypes::{DataType, Int64Type};
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::Result;
use std::ops::Range;
use std::sync::Arc;

/// The second argument says whether the greatest of several commonest values is wanted.
pub(crate) static MODE: ScalarDefinition = ScalarDefinition::new(
    "commonest",
    &[Arg::Any, Arg::Boolean],
    |it| counted_type(&it.types[0]),
    FunctionBody::Kernel(commonest),
)
.infallible();

fn commonest(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let (lists @ Counted { values, counts, .. }, descends) = (Counted::new(&call.args[0]), call.args[1].as_boolean());
    let compare = make_comparator(values, values, SortOptions::default())?;
    let places: UInt32Array = call.each(|row| {
        let places = lists.of(row);
        let tie = |a: usize, b: usize| if descends.value(row) { compare(a, b) } else { compare(b, a) };
        Ok(places.max_by(|a, b| counts.value(*a).cmp(&counts.value(*b)).then_with(|| tie(*a, *b))).map(|it| it as u32))
    })?;
    Ok(take(values, &places, None)?)
}

/// A column of lists of (value, count).
#[derive(Clone, Copy)]
pub(super) struct Counted<'a> {
    lists: &'a ListArray,
    pub(super) values: &'a ArrayRef,
    pub(super) counts: &'a Int64Array,
}

impl<'a> Counted<'a> {
    pub(super) fn new(column: &'a ArrayRef) -> Self {
        let lists = column.as_list::<i32>();
        let pairs = lists.values().as_struct();
        Self { lists, values: pairs.column(0), counts: pairs.column(1).as_primitive::<Int64Type>() }
    }

    /// The places of a row's values. A NULL has none.
    pub(super) fn of(&self, row: usize) -> Range<usize> {
        let offsets = self.lists.value_offsets();
        if self.lists.is_valid(row) { offsets[row] as usize..offsets[row + 1] as usize } else { 0..0 }
    }
}

pub(super) fn counted_type(lists: &DataType) -> DataType {
    match lists {
        DataType::List(item) if let DataType::Struct(pair) = item.data_type() => pair[0].data_type().clone(),
        _ => DataType::Null,
    }
}

fn pair(value: DataType) -> Vec<Field> {
    vec![Field::new("value", value, true), Field::new("count", DataType::Int64, true)]
}

/// Turns the counts of (value, weight) into the counts of the values, each as often as its weight says.
pub(crate) static WEIGHTED: ScalarDefinition = ScalarDefinition::new(
    "weighted_counts",
    &[Arg::Any],
    |it| {
        let value = counted_type(&DataType::new_list(counted_type(&it.types[0]), true));
        DataType::new_list(DataType::Struct(pair(value).into()), true)
    },
    FunctionBody::Kernel(|call| {
        let Counted { lists, values, counts } = Counted::new(&call.args[0]);
        let (values, weights) = (values.as_struct().column(0), values.as_struct().column(1));
        let counts = datafusion::arrow::compute::kernels::numeric::mul(counts, weights)?;
        // A percentile sums the counts of a group.
        datafusion::arrow::compute::sum_checked(counts.as_primitive::<Int64Type>())?;
        let pairs = StructArray::try_new(pair(values.data_type().clone()).into(), vec![values.clone(), counts], None)?;
        let item = Arc::new(Field::new_list_field(pairs.data_type().clone(), true));
        Ok(Arc::new(ListArray::try_new(item, lists.offsets().clone(), Arc::new(pairs), lists.nulls().cloned())?))
    }),
);
