//! The functions by which a plan groups and sorts floats, intervals and arrays.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, Int32Array, make_comparator, new_empty_array};
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::{LENGTH, Result, key_of};

pub(crate) static INTERVAL_KEY: ScalarDefinition = ScalarDefinition::new(
    "length_of",
    &[Arg::Interval],
    |_| LENGTH,
    FunctionBody::Kernel(|call| Ok(key_of(&call.args[0]))),
)
.infallible();
pub(crate) static FLOAT_KEY: ScalarDefinition = ScalarDefinition::new(
    "canonical",
    &[Arg::Number],
    |it| it.types[0].clone(),
    FunctionBody::Kernel(|call| Ok(key_of(&call.args[0]))),
)
.infallible()
.revision(1);

pub(crate) static ARRAY_KEY: ScalarDefinition = ScalarDefinition::new(
    "keys_of_items",
    &[Arg::Any],
    |it| key_of(&new_empty_array(&it.types[0])).data_type().clone(),
    FunctionBody::Kernel(|call| Ok(key_of(&call.args[0]))),
)
.infallible();

pub(crate) static ARRAY_ORDER: ScalarDefinition = ScalarDefinition::new(
    "order_of_arrays",
    &[Arg::Any, Arg::Any],
    |_| DataType::Int32,
    FunctionBody::Kernel(array_order),
)
.infallible();

pub(super) static INTERNAL: &[&ScalarDefinition] = &[&INTERVAL_KEY, &FLOAT_KEY, &ARRAY_KEY, &ARRAY_ORDER];

/// Compares two arrays, giving -1, 0 or 1. As in Postgres, a NULL item is greater than any other.
fn array_order(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let (left, right) = (&call.args[0], &call.args[1]);
    let compare = make_comparator(left, right, SortOptions { descending: false, nulls_first: false })?;
    let orders = call.rows().map(|row| (left.is_valid(row) && right.is_valid(row)).then(|| compare(row, row) as i32));
    Ok(Arc::new(orders.collect::<Int32Array>()))
}
