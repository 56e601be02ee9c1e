//! The last step of the aggregate `mode`, which reads a list of values with their counts.

use datafusion::arrow::array::{ArrayRef, AsArray, UInt32Array, make_comparator};
use datafusion::arrow::compute::{SortOptions, take};
use datafusion::arrow::datatypes::{DataType, Int64Type};
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::Result;

/// The second argument says whether the greatest of several commonest values is wanted.
pub(crate) static MODE: ScalarDefinition = ScalarDefinition::new(
    "commonest",
    &[Arg::Any, Arg::Boolean],
    |it| match &it.types[0] {
        DataType::List(item) if let DataType::Struct(pair) = item.data_type() => pair[0].data_type().clone(),
        _ => DataType::Null,
    },
    FunctionBody::Kernel(commonest),
)
.infallible();

fn commonest(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let (lists, descends) = (call.args[0].as_list::<i32>(), call.args[1].as_boolean());
    let pairs = lists.values().as_struct();
    let (values, counts) = (pairs.column(0), pairs.column(1).as_primitive::<Int64Type>());
    let compare = make_comparator(values, values, SortOptions::default())?;
    let places: UInt32Array = call.each(|row| {
        let places = lists.value_offsets()[row] as usize..lists.value_offsets()[row + 1] as usize;
        let tie = |a: usize, b: usize| if descends.value(row) { compare(a, b) } else { compare(b, a) };
        Ok(places.max_by(|a, b| counts.value(*a).cmp(&counts.value(*b)).then_with(|| tie(*a, *b))).map(|it| it as u32))
    })?;
    Ok(take(values, &places, None)?)
}
