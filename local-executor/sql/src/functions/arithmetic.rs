//! Arithmetic that Arrow's own operators would get wrong: integers that overflow, decimals that need rounding, and
//! floats that are divided by zero.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Datum, Float64Array, Scalar};
use datafusion::arrow::compute::cast;
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::datatypes::{DataType, Float64Type, i256};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ColumnarValue, Expr, Operator, ScalarFunctionArgs, ScalarUDFImpl};
use hopgate_exec::checkpoint;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ResultTyping, ScalarDefinition};
use hopgate_types::numeric::{Decimal, NUMERIC, decimals, digits_of, division_by_zero, from_unscaled, overflow};
use hopgate_types::{Result, any_arguments};

/// `+`, `-` or `*` on integers of one type, failing instead of wrapping around.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) enum CheckedArithmetic {
    Add,
    Subtract,
    Multiply,
}

impl CheckedArithmetic {
    pub(crate) fn of(op: Operator) -> Option<Self> {
        match op {
            Operator::Plus => Some(Self::Add),
            Operator::Minus => Some(Self::Subtract),
            Operator::Multiply => Some(Self::Multiply),
            _ => None,
        }
    }
}

impl ScalarUDFImpl for CheckedArithmetic {
    any_arguments!();

    fn name(&self) -> &str {
        match self {
            Self::Add => "add",
            Self::Subtract => "subtract",
            Self::Multiply => "multiply",
        }
    }

    fn schema_name(&self, args: &[Expr]) -> datafusion::error::Result<String> {
        hopgate_exec::function::bounded_call_name(self.name(), args)
    }

    fn return_type(&self, types: &[DataType]) -> datafusion::error::Result<DataType> {
        checkpoint()?;
        Ok(types[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        let kernel = match self {
            Self::Add => numeric::add,
            Self::Subtract => numeric::sub,
            Self::Multiply => numeric::mul,
        };
        let datum = |value: &ColumnarValue| -> datafusion::error::Result<Box<dyn Datum>> {
            Ok(match value {
                ColumnarValue::Array(array) => Box::new(array.clone()),
                ColumnarValue::Scalar(value) => Box::new(Scalar::new(value.to_array()?)),
            })
        };
        let result = kernel(&*datum(&call.args[0])?, &*datum(&call.args[1])?)?;
        Ok(match call.args.as_slice() {
            [ColumnarValue::Scalar(_), ColumnarValue::Scalar(_)] => {
                ColumnarValue::Scalar(ScalarValue::try_from_array(&result, 0)?)
            }
            _ => ColumnarValue::Array(result),
        })
    }
}

/// Defines a decimal operator. It takes two exact numbers, and a NULL that carries the result's type.
const fn on_decimals(name: &'static str, kernel: fn(&CallBatch<'_>) -> Result<ArrayRef>) -> ScalarDefinition {
    ScalarDefinition::new(name, &[Arg::Number; 3], |it| it.types[2].clone(), FunctionBody::Kernel(kernel))
}

pub(crate) static ADD: ScalarDefinition = on_decimals("add_decimals", |call| aligned(call, i256::checked_add));
pub(crate) static SUBTRACT: ScalarDefinition =
    on_decimals("subtract_decimals", |call| aligned(call, i256::checked_sub));
pub(crate) static MULTIPLY: ScalarDefinition = on_decimals("multiply_decimals", |call| exactly(call, Decimal::times));
pub(crate) static REMAINDER: ScalarDefinition = on_decimals("remainder_of_decimals", |call| {
    exactly(call, |a, b, scale| {
        let common = a.scale.max(b.scale);
        let rest = a.at_scale(common)?.checked_rem(b.at_scale(common)?).ok_or_else(division_by_zero)?;
        Decimal::new(rest, common).at_scale(scale)
    })
});
pub(crate) static FLINK_DIVIDE: ScalarDefinition = ScalarDefinition::new(
    "divide",
    &[Arg::Number; 2],
    flink_quotient,
    FunctionBody::Kernel(|call| exactly(call, Decimal::over)),
)
.revision(1);
pub(crate) static PG_DIVIDE: ScalarDefinition = ScalarDefinition::new(
    "pg_divide",
    &[Arg::Number; 2],
    |_| NUMERIC,
    FunctionBody::Kernel(|call| exactly(call, |a, b, _| a.over_as_postgres(b))),
);
pub(crate) static DIVIDE_FLOATS: ScalarDefinition = ScalarDefinition::new(
    "divide_floats",
    &[Arg::Number; 2],
    |it| it.types[0].clone(),
    FunctionBody::Kernel(divide_floats),
);
/// Negates a float but leaves NaN alone. Arrow would give a NaN a sign, and then sort it before all numbers.
pub(crate) static NEGATE_FLOAT: ScalarDefinition = ScalarDefinition::new(
    "negate",
    &[Arg::Number],
    |it| it.types[0].clone(),
    FunctionBody::Kernel(|call| {
        let doubles = cast(&call.args[0], &DataType::Float64)?;
        let negated =
            doubles.as_primitive::<Float64Type>().unary::<_, Float64Type>(|it| if it.is_nan() { it } else { -it });
        Ok(cast(&negated, call.returns)?)
    }),
)
.infallible()
.revision(1);

pub(super) static INTERNAL: &[&ScalarDefinition] =
    &[&ADD, &SUBTRACT, &MULTIPLY, &REMAINDER, &FLINK_DIVIDE, &PG_DIVIDE, &DIVIDE_FLOATS, &NEGATE_FLOAT];

/// Whether `expr` is an operation on numbers that has a result for all operands, unless that result overflows.
pub fn is_total_arithmetic(expr: &Expr) -> bool {
    let Expr::ScalarFunction(call) = expr else { return false };
    let is_one_of = |definitions: &[&ScalarDefinition]| definitions.iter().any(|it| it.name == call.name());
    call.func.inner().is::<CheckedArithmetic>()
        || is_one_of(&[&ADD, &SUBTRACT, &MULTIPLY])
        || is_one_of(&[&REMAINDER, &FLINK_DIVIDE, &PG_DIVIDE, &DIVIDE_FLOATS]) && !call.args[1].any_column_refs()
}

fn flink_quotient(call: &ResultTyping<'_>) -> DataType {
    let ((p1, s1), (p2, s2)) = (digits_of(&call.types[0]), digits_of(&call.types[1]));
    let (whole, scale) = (p1 - s1 + s2, (s1 + p2 + 1).max(6));
    let scale = scale.min((38 - whole).max(6));
    DataType::Decimal128((whole + scale).min(38) as u8, scale as i8)
}

/// Applies `compute` to each row. It is passed the result's scale, and returns the unscaled result.
fn exactly(call: &CallBatch<'_>, compute: impl Fn(Decimal, Decimal, i32) -> Result<i256>) -> Result<ArrayRef> {
    let (left, right, scale) = (decimals(&call.args[0])?, decimals(&call.args[1])?, digits_of(call.returns).1);
    let operands = CallBatch { args: &call.args[..2], ..*call };
    from_unscaled(operands.each(|row| compute(left(row), right(row), scale).map(Some))?, call.returns)
}

fn aligned(call: &CallBatch<'_>, combine: fn(i256, i256) -> Option<i256>) -> Result<ArrayRef> {
    exactly(call, |a, b, scale| {
        let common = a.scale.max(b.scale);
        Decimal::new(combine(a.at_scale(common)?, b.at_scale(common)?).ok_or_else(overflow)?, common).at_scale(scale)
    })
}

fn divide_floats(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let doubles = [cast(&call.args[0], &DataType::Float64)?, cast(&call.args[1], &DataType::Float64)?];
    let call = CallBatch { args: &doubles, ..*call };
    let quotients: Float64Array =
        call.each(|row| match (call.double_or(0, row, 0.0), call.double_or(1, row, 0.0)) {
            (dividend, 0.0) if !dividend.is_nan() => Err(division_by_zero()),
            (dividend, divisor) => Ok(Some(if (dividend / divisor).is_nan() {
                std::hint::black_box(f64::NAN)
            } else {
                dividend / divisor
            })),
        })?;
    Ok(if quotients.data_type() == call.returns { Arc::new(quotients) } else { cast(&quotients, call.returns)? })
}
