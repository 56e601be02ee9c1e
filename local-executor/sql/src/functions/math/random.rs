//! Random numbers. All come from DataFusion's `random`, which the optimizer knows to be volatile.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int32Array};
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::{Result, SqlState};

use crate::functions::entry::Overload::{Composed, Library};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(&["random"], Meaning::Postgres(&[Library("random")]), "`()` a random DOUBLE from 0 to below 1"),
    FunctionEntry::new(&["rand"], Meaning::Flink(&[Library("random")]), "`()` a random DOUBLE from 0 to below 1"),
    FunctionEntry::new(
        &["rand_integer"],
        Meaning::Flink(&[Composed(rand_integer)]),
        "`(bound)` a random INT from 0 to below the bound",
    ),
];

pub(super) static SCALE_RANDOM: ScalarDefinition = ScalarDefinition::new(
    "scale_random",
    &[Arg::Double, Arg::Integer],
    |_| DataType::Int32,
    FunctionBody::Kernel(scale_random),
);

fn rand_integer(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let ([bound], Some(fraction)) = (args, typer.try_library("random", &[])?) else { return Ok(None) };
    typer.try_call(&SCALE_RANDOM, &[fraction, bound.clone()])
}

fn scale_random(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let integers: Int32Array = call.each(|row| match i32::try_from(call.integer_or(1, row, 0)) {
        Ok(bound @ 1..) => Ok(Some((call.double_or(0, row, 0.0) * f64::from(bound)) as i32)),
        _ => Err(SqlState::InvalidParameterValue.error("the bound of RAND_INTEGER must be an INT above zero")),
    })?;
    Ok(Arc::new(integers))
}
