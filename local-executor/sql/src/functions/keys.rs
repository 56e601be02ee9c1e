//! Keys that are equal, and ordered, exactly when SQL says that their values are.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int32Array, ListArray, make_comparator, new_empty_array};
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{
    DataType, Decimal128Type, Field, Float32Type, Float64Type, IntervalMonthDayNanoType,
};

use super::definition::{Arg, Body, Call, Definition};
use crate::Result;
use crate::time::{DAY, Nanos};

const LENGTH: DataType = DataType::Decimal128(30, 0);

pub(crate) static INTERVAL_KEY: Definition =
    Definition::new("length_of", &[Arg::Interval], |_| LENGTH, Body::Kernel(|call| Ok(key_of(&call.args[0]))))
        .infallible();
pub(crate) static FLOAT_KEY: Definition = Definition::new(
    "canonical",
    &[Arg::Number],
    |it| it.types[0].clone(),
    Body::Kernel(|call| Ok(key_of(&call.args[0]))),
)
.infallible()
.revision(1);

pub(crate) static ARRAY_KEY: Definition = Definition::new(
    "keys_of_items",
    &[Arg::Any],
    |it| key_of(&new_empty_array(&it.types[0])).data_type().clone(),
    Body::Kernel(|call| Ok(key_of(&call.args[0]))),
)
.infallible();

pub(crate) static ARRAY_ORDER: Definition =
    Definition::new("order_of_arrays", &[Arg::Any, Arg::Any], |_| DataType::Int32, Body::Kernel(array_order))
        .infallible();

pub(super) static INTERNAL: &[&Definition] = &[&INTERVAL_KEY, &FLOAT_KEY, &ARRAY_KEY, &ARRAY_ORDER];

/// -1, 0 or 1. As in Postgres, a NULL item is greater than any other.
fn array_order(call: &Call<'_>) -> Result<ArrayRef> {
    let (left, right) = (&call.args[0], &call.args[1]);
    let compare = make_comparator(left, right, SortOptions { descending: false, nulls_first: false })?;
    let orders = call.rows().map(|row| (left.is_valid(row) && right.is_valid(row)).then(|| compare(row, row) as i32));
    Ok(Arc::new(orders.collect::<Int32Array>()))
}

/// Whether values of this type can be equal though their bits are not.
pub(crate) fn has_other_key(data_type: &DataType) -> bool {
    data_type.is_floating() || matches!(data_type, DataType::Interval(_))
}

/// Floats with one zero and one NaN, and intervals as their length, in which a month has 30 days.
pub fn key_of(values: &ArrayRef) -> ArrayRef {
    if let Some(reals) = values.as_primitive_opt::<Float32Type>() {
        Arc::new(reals.unary::<_, Float32Type>(|it| if it.is_nan() { f32::NAN } else { it + 0.0 }))
    } else if let Some(doubles) = values.as_primitive_opt::<Float64Type>() {
        Arc::new(doubles.unary::<_, Float64Type>(|it| if it.is_nan() { f64::NAN } else { it + 0.0 }))
    } else if let Some(intervals) = values.as_primitive_opt::<IntervalMonthDayNanoType>() {
        let lengths = intervals.unary::<_, Decimal128Type>(|it| {
            (Nanos::from(it.months) * 30 + Nanos::from(it.days)) * DAY + Nanos::from(it.nanoseconds)
        });
        Arc::new(lengths.with_data_type(LENGTH))
    } else if let Some(lists) = values.as_list_opt::<i32>().filter(|it| has_other_key(it.values().data_type())) {
        let items = key_of(lists.values());
        let field = Field::new_list_field(items.data_type().clone(), true);
        Arc::new(ListArray::new(field.into(), lists.offsets().clone(), items, lists.nulls().cloned()))
    } else {
        values.clone()
    }
}
