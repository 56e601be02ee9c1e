//! The absolute value and the sign of a number.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, ArrowNativeTypeOp, ArrowPrimitiveType, AsArray};
use datafusion::arrow::datatypes::{
    DataType, Decimal128Type, Decimal256Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type, i256,
};
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ResultTyping, ScalarDefinition};
use hopgate_types::numeric::{Rounding, from_unscaled, rescale, unscaled};
use hopgate_types::{Result, type_name};

use super::doubles::map;
use super::{is_decimal, is_number, out_of_range};
use crate::functions::entry::Overload::{Composed, Library, Own};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(&["abs"], Meaning::Shared(&[Own(&ABS)]), "`(x)` x without its sign"),
    FunctionEntry::new(
        &["sign"],
        Meaning::ByDialect { postgres: &[Composed(bind_pg_sign)], flink: &[Own(&FLINK_SIGN)] },
        "`(x)` -1, 0 or 1",
    ),
    FunctionEntry::new(
        &["signum"],
        Meaning::Extension(&[Library("signum")]),
        "`(x)` -1, 0 or 1, as a floating-point number",
    ),
];

static ABS: ScalarDefinition =
    ScalarDefinition::new("abs", &[Arg::Number], |call| call.types[0].clone(), FunctionBody::Kernel(abs)).revision(1);

/// Takes a DOUBLE or a decimal.
pub(super) static PG_SIGN: ScalarDefinition = ScalarDefinition::new(
    "pg_sign",
    &[Arg::Number],
    |call| if is_decimal(&call.types[0]) { DataType::Decimal128(1, 0) } else { DataType::Float64 },
    FunctionBody::Kernel(pg_sign),
)
.infallible();

static FLINK_SIGN: ScalarDefinition =
    ScalarDefinition::new("flink_sign", &[Arg::Number], flink_sign_type, FunctionBody::Kernel(flink_sign));

fn abs(call: &CallBatch<'_>) -> Result<ArrayRef> {
    fn of<T: ArrowPrimitiveType>(array: &ArrayRef) -> Result<ArrayRef> {
        let overflow = |_| out_of_range(&format!("the result of ABS does not fit in {}", type_name(array.data_type())));
        // `is_lt` is a total order, in which -0 is below 0.
        let sizes = array.as_primitive::<T>().try_unary::<_, T, _>(|x| {
            if x.is_lt(T::Native::ZERO) { x.neg_checked().map_err(overflow) } else { Ok(x) }
        })?;
        Ok(Arc::new(sizes.with_data_type(array.data_type().clone())))
    }
    let array = &call.args[0];
    match array.data_type() {
        DataType::Int8 => of::<Int8Type>(array),
        DataType::Int16 => of::<Int16Type>(array),
        DataType::Int32 => of::<Int32Type>(array),
        DataType::Int64 => of::<Int64Type>(array),
        DataType::Float32 => of::<Float32Type>(array),
        DataType::Float64 => of::<Float64Type>(array),
        DataType::Decimal128(..) => of::<Decimal128Type>(array),
        DataType::Decimal256(..) => of::<Decimal256Type>(array),
        _ => Ok(array.clone()),
    }
}

fn bind_pg_sign(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    match args {
        [value] if is_decimal(&value.data_type) => typer.try_call(&PG_SIGN, args),
        [value] if is_number(value) => typer.try_call(&PG_SIGN, &[typer.cast(value.clone(), &DataType::Float64)?]),
        _ => Ok(None),
    }
}

/// In Postgres the sign of NaN is 0.
fn pg_sign(call: &CallBatch<'_>) -> Result<ArrayRef> {
    match call.returns {
        DataType::Float64 => map(call, |x| f64::from(i8::from(x > 0.0) - i8::from(x < 0.0))),
        _ => exact_sign(call),
    }
}

/// The argument's own type, with a digit before the point if it has none.
fn flink_sign_type(call: &ResultTyping<'_>) -> DataType {
    match call.types[0] {
        DataType::Decimal128(precision, scale) if i16::from(precision) == i16::from(scale) => {
            DataType::Decimal128((precision + 1).min(38), scale.min(37))
        }
        ref other => other.clone(),
    }
}

/// NaN and -0 are their own signs.
fn flink_sign(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let sign = |x: f64| if x == 0.0 { x } else { x.signum() };
    match call.returns {
        DataType::Float64 => map(call, sign),
        DataType::Float32 => {
            let values = call.args[0].as_primitive::<Float32Type>();
            Ok(Arc::new(values.unary::<_, Float32Type>(|x| sign(x.into()) as f32)))
        }
        _ => exact_sign(call),
    }
}

fn exact_sign(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let (values, _) = unscaled(&call.args[0])?;
    let one = rescale(i256::ONE, 0, super::scale(call.returns), Rounding::TowardZero)?;
    from_unscaled(call.each(|row| Ok(Some(values[row].signum().wrapping_mul(one))))?, call.returns)
}
