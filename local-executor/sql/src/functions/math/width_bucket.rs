//! The bucket of a number in a histogram whose buckets are equally wide.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int32Array};
use datafusion::arrow::datatypes::{DataType, i256};
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::numeric::unscaled;
use hopgate_types::{Result, SqlState};

use super::{is_decimal, is_number, out_of_range};
use crate::functions::entry::Overload::Composed;
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[FunctionEntry::new(
    &["width_bucket"],
    Meaning::Postgres(&[Composed(bind)]),
    "`(x, from, to, count)` which of count equal buckets holds x: 0 before the first, count + 1 after the last",
)];

pub(super) static OF_DOUBLES: ScalarDefinition = ScalarDefinition::new(
    "width_bucket",
    &[Arg::Double, Arg::Double, Arg::Double, Arg::Integer],
    |_| DataType::Int32,
    FunctionBody::Kernel(of_doubles),
);

/// The three decimals have one type.
pub(super) static OF_DECIMALS: ScalarDefinition = ScalarDefinition::new(
    "decimal_width_bucket",
    &[Arg::Number, Arg::Number, Arg::Number, Arg::Integer],
    |_| DataType::Int32,
    FunctionBody::Kernel(of_decimals),
);

fn bind(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [numbers @ .., count] = args else { return Ok(None) };
    let are_exact = numbers.iter().all(|arg| is_number(arg) && !arg.data_type.is_floating());
    if are_exact && numbers.iter().any(|arg| is_decimal(&arg.data_type)) {
        let mut args = typer.unify(numbers.to_vec())?;
        args.push(count.clone());
        typer.try_call(&OF_DECIMALS, &args)
    } else {
        typer.try_call(&OF_DOUBLES, args)
    }
}

/// Finds the bucket. `buckets_before` is called only for an `x` between the bounds, which may be in either order.
fn bucket<T: PartialOrd>(
    [x, from, to]: [T; 3],
    count: i64,
    buckets_before: impl Fn(i32) -> Result<i32>,
) -> Result<i32> {
    let Ok(count @ 1..) = i32::try_from(count) else {
        return Err(
            SqlState::InvalidArgumentForWidthBucketFunction.error("the count of buckets must be an INT above zero")
        );
    };
    if from == to {
        return Err(SqlState::InvalidArgumentForWidthBucketFunction.error("the bounds of WIDTH_BUCKET must differ"));
    }
    let (is_before, is_after) = if from < to { (x < from, x >= to) } else { (x > from, x <= to) };
    if is_before {
        Ok(0)
    } else if is_after {
        count.checked_add(1).ok_or_else(|| out_of_range("the number of the bucket does not fit in an INT"))
    } else {
        Ok(buckets_before(count)?.min(count - 1) + 1)
    }
}

fn of_doubles(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let buckets: Int32Array = call.each(|row| {
        let [x, from, to] = [0, 1, 2].map(|index| call.double_or(index, row, 0.0));
        if x.is_nan() || !from.is_finite() || !to.is_finite() {
            return Err(SqlState::InvalidArgumentForWidthBucketFunction
                .error("WIDTH_BUCKET takes no NaN, and no bound that is infinite"));
        }
        let buckets_before = |count| {
            let (reach, width) = (f64::from(count) * (x - from), to - from);
            // Halves cannot overflow, but dividing first would move some values on an edge to another bucket.
            let share = || (x / 2.0 - from / 2.0) / (to / 2.0 - from / 2.0);
            let before =
                if reach.is_finite() && width.is_finite() { reach / width } else { f64::from(count) * share() };
            Ok((before + 1.0) as i32 - 1)
        };
        bucket([x, from, to], call.integer_or(3, row, 0), buckets_before).map(Some)
    })?;
    Ok(Arc::new(buckets))
}

fn of_decimals(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let columns = [unscaled(&call.args[0])?.0, unscaled(&call.args[1])?.0, unscaled(&call.args[2])?.0];
    let buckets: Int32Array = call.each(|row| {
        let [x, from, to] = columns.each_ref().map(|column| column[row]);
        let buckets_before = |count| {
            let reach = x.wrapping_sub(from).checked_mul(i256::from(count));
            let before = reach.and_then(|reach| reach.checked_div(to.wrapping_sub(from)));
            Ok(before.ok_or_else(|| out_of_range("the bounds of WIDTH_BUCKET are too far apart"))?.as_i128() as i32)
        };
        bucket([x, from, to], call.integer_or(3, row, 0), buckets_before).map(Some)
    })?;
    Ok(Arc::new(buckets))
}
