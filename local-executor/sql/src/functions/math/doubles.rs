//! What the functions of DOUBLE share, and those that test for its special values.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Float64Array};
use datafusion::arrow::datatypes::{DataType, Float64Type};
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::Result;

use super::{is_number, out_of_range};
use crate::functions::entry::Overload::Library;
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(&["isnan"], Meaning::Extension(&[Library("isnan")]), "`(x)` whether x is NaN"),
    FunctionEntry::new(&["iszero"], Meaning::Extension(&[Library("iszero")]), "`(x)` whether x is 0 or -0"),
    FunctionEntry::new(&["nanvl"], Meaning::Extension(&[Library("nanvl")]), "`(x, y)` x, or y if x is NaN"),
];

type DoubleKernel = fn(&CallBatch<'_>) -> Result<ArrayRef>;

pub(super) const fn unary(name: &'static str, kernel: DoubleKernel) -> ScalarDefinition {
    ScalarDefinition::new(name, &[Arg::Double], |_| DataType::Float64, FunctionBody::Kernel(kernel))
}

pub(super) const fn binary(name: &'static str, kernel: DoubleKernel) -> ScalarDefinition {
    ScalarDefinition::new(name, &[Arg::Double, Arg::Double], |_| DataType::Float64, FunctionBody::Kernel(kernel))
}

/// The processor's NaN has its sign bit set, and Arrow would sort it before every number.
fn with_positive_nan(value: f64) -> f64 {
    // The optimizer takes any NaN for any other, and would drop the test after a square root.
    if value.is_nan() { std::hint::black_box(f64::NAN) } else { value }
}

pub(super) fn map(call: &CallBatch<'_>, function: impl Fn(f64) -> f64) -> Result<ArrayRef> {
    let values = call.args[0].as_primitive::<Float64Type>();
    Ok(Arc::new(values.unary::<_, Float64Type>(|x| with_positive_nan(function(x)))))
}

pub(super) fn try_map(call: &CallBatch<'_>, function: impl Fn(f64) -> Result<f64>) -> Result<ArrayRef> {
    let values = call.args[0].as_primitive::<Float64Type>();
    Ok(Arc::new(values.try_unary::<_, Float64Type, _>(|x| function(x).map(with_positive_nan))?))
}

pub(super) fn try_map_pairs(call: &CallBatch<'_>, function: impl Fn(f64, f64) -> Result<f64>) -> Result<ArrayRef> {
    let (left, right) = (call.args[0].as_primitive::<Float64Type>(), call.args[1].as_primitive::<Float64Type>());
    let results: Float64Array =
        call.each(|row| Ok(Some(with_positive_nan(function(left.value(row), right.value(row))?))))?;
    Ok(Arc::new(results))
}

/// Fails if a result whose true value is neither zero nor infinite has overflowed or underflowed.
pub(super) fn representable(result: f64) -> Result<f64> {
    if result.is_infinite() {
        Err(out_of_range("the result is too large for a DOUBLE"))
    } else if result == 0.0 {
        Err(out_of_range("the result is too near zero for a DOUBLE"))
    } else {
        Ok(result)
    }
}

/// DataFusion's function of this name, computed as DOUBLE. Left alone, it would keep a FLOAT a FLOAT.
pub(super) fn library(typer: &Typer, name: &str, args: &[Typed]) -> Result<Option<Typed>> {
    if !args.iter().all(is_number) {
        return Ok(None);
    }
    let doubles = args.iter().map(|arg| typer.cast(arg.clone(), &DataType::Float64));
    typer.try_library(name, &doubles.collect::<Result<Vec<_>>>()?)
}
