//! Arithmetic where DataFusion's differs from Flink's: integers that overflow, and decimals that divide.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Datum, Decimal128Array, Scalar};
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::compute::{cast, try_binary};
use datafusion::arrow::datatypes::{DataType, Decimal128Type, IntervalUnit, TimeUnit, i256};
use datafusion::arrow::error::ArrowError;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, binary_expr,
    cast as cast_expr, lit,
};
use datafusion::sql::sqlparser::ast::BinaryOperator;

use crate::time::Zone;

/// `+`, `-` or `*` on integers of one type, failing instead of wrapping around.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) enum Checked {
    Add,
    Subtract,
    Multiply,
}

impl Checked {
    pub(crate) fn of(op: Operator) -> Option<Self> {
        match op {
            Operator::Plus => Some(Self::Add),
            Operator::Minus => Some(Self::Subtract),
            Operator::Multiply => Some(Self::Multiply),
            _ => None,
        }
    }
}

impl ScalarUDFImpl for Checked {
    super::any_arguments!();

    fn name(&self) -> &str {
        match self {
            Self::Add => "add",
            Self::Subtract => "subtract",
            Self::Multiply => "multiply",
        }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let kernel = match self {
            Self::Add => numeric::add,
            Self::Subtract => numeric::sub,
            Self::Multiply => numeric::mul,
        };
        let datum = |value: &ColumnarValue| -> Result<Box<dyn Datum>> {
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

/// Division with a decimal: Flink's result type, rounded half up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Divide;

fn digits(data_type: &DataType) -> (i32, i32) {
    match data_type {
        DataType::Decimal128(precision, scale) => ((*precision).into(), (*scale).into()),
        DataType::Int8 => (3, 0),
        DataType::Int16 => (5, 0),
        DataType::Int32 => (10, 0),
        _ => (19, 0),
    }
}

/// `numerator * 10^shift / denominator`, rounded half away from zero, if it has at most 38 digits.
pub(crate) fn scaled_quotient(numerator: i128, shift: u32, denominator: i128) -> Result<i128, ArrowError> {
    if denominator == 0 {
        return Err(ArrowError::DivideByZero);
    }
    let wide = i256::from_i128;
    let twice = wide(10).checked_pow(shift).and_then(|it| it.checked_mul(wide(numerator.abs()))?.checked_mul(wide(2)));
    let rounded = twice.and_then(|twice| ((twice / wide(denominator.abs()) + wide(1)) / wide(2)).to_i128());
    match rounded.filter(|value| *value < 10_i128.pow(38)) {
        Some(value) => Ok(value * numerator.signum() * denominator.signum()),
        None => Err(ArrowError::ArithmeticOverflow("A quotient has more than 38 digits.".into())),
    }
}

impl ScalarUDFImpl for Divide {
    super::any_arguments!();

    fn name(&self) -> &str {
        "divide"
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        let ((p1, s1), (p2, s2)) = (digits(&types[0]), digits(&types[1]));
        let (whole, scale) = (p1 - s1 + s2, (s1 + p2 + 1).max(6));
        let scale = scale.min((38 - whole).max(6));
        Ok(DataType::Decimal128((whole + scale).min(38) as u8, scale as i8))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let result = call.return_field.data_type();
        super::on_arrays(&call.args, |args| {
            let scale = |array: &ArrayRef| digits(array.data_type()).1;
            let unscaled = |array: &ArrayRef| cast(array, &DataType::Decimal128(38, scale(array) as i8));
            let shift = (digits(result).1 - scale(&args[0]) + scale(&args[1])).max(0) as u32;
            let (left, right) = (unscaled(&args[0])?, unscaled(&args[1])?);
            let (left, right) = (left.as_primitive::<Decimal128Type>(), right.as_primitive::<Decimal128Type>());
            let quotients: Decimal128Array = try_binary(left, right, |a, b| scaled_quotient(a, shift, b))?;
            Ok(Arc::new(quotients.with_data_type(result.clone())))
        })
    }
}

/// Plans the operators whose result type differs from DataFusion's.
#[derive(Debug)]
pub(crate) struct Arithmetic;

impl ExprPlanner for Arithmetic {
    fn plan_binary_op(&self, raw: RawBinaryExpr, schema: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        use BinaryOperator::{Divide as Over, Minus, Multiply, Plus};
        use DataType::{Date32, Decimal128, Interval, Timestamp};
        let op = match raw.op {
            Plus => Operator::Plus,
            Minus => Operator::Minus,
            Multiply => Operator::Multiply,
            Over => Operator::Divide,
            BinaryOperator::Modulo => Operator::Modulo,
            _ => return Ok(PlannerResult::Original(raw)),
        };
        let (Ok(left_type), Ok(right_type)) = (raw.left.get_type(schema), raw.right.get_type(schema)) else {
            return Ok(PlannerResult::Original(raw));
        };
        let (left, right) = (|| raw.left.clone(), || raw.right.clone());
        let exact = |it: &DataType| it.is_integer() || matches!(it, Decimal128(..));
        let times = |interval, factor| {
            super::find("interval_times", &Zone::default()).map(|it| it.call(vec![interval, factor]))
        };
        let double = |value| cast_expr(value, DataType::Float64);
        let planned = match (&left_type, op, &right_type) {
            (Decimal128(..), _, float) | (float, _, Decimal128(..)) if float.is_floating() => {
                Some(binary_expr(double(left()), op, double(right())))
            }
            (Decimal128(..), Operator::Divide, other) | (other, Operator::Divide, Decimal128(..)) if exact(other) => {
                Some(
                    ScalarUDF::from(Divide)
                        .call(vec![as_int(&raw.left).unwrap_or_else(left), as_int(&raw.right).unwrap_or_else(right)]),
                )
            }
            (Interval(_), Operator::Multiply, _) => times(left(), right()),
            (_, Operator::Multiply, Interval(_)) => times(right(), left()),
            (Interval(_), Operator::Divide, _) => times(left(), lit(1.0) / double(right())),
            (Date32, Operator::Plus | Operator::Minus, Interval(_)) if !is_whole_days(&raw.right) => {
                Some(binary_expr(cast_expr(left(), Timestamp(TimeUnit::Millisecond, None)), op, right()))
            }
            (Timestamp(..), Operator::Plus, DataType::Utf8) => {
                Some(left() + cast_expr(right(), Interval(IntervalUnit::MonthDayNano)))
            }
            _ => {
                let operand = |value: &Expr, own: &DataType| {
                    let is_narrow = matches!(own, DataType::Int8 | DataType::Int16 | DataType::Int32);
                    as_int(value).or_else(|| is_narrow.then(|| value.clone()))
                };
                let has_literal = raw.left.as_literal().is_some() || raw.right.as_literal().is_some();
                let operands =
                    has_literal.then(|| operand(&raw.left, &left_type).zip(operand(&raw.right, &right_type)));
                operands.flatten().map(|(left, right)| binary_expr(left, op, right))
            }
        };
        Ok(planned.map_or(PlannerResult::Original(raw), PlannerResult::Planned))
    }
}

/// A whole number that fits is an INT, though DataFusion has read it as a BIGINT.
fn as_int(value: &Expr) -> Option<Expr> {
    match value.as_literal()? {
        ScalarValue::Int64(number) => i32::try_from((*number)?).ok().map(lit),
        _ => None,
    }
}

/// A date plus such an interval is a date. Plus any other, it is a timestamp.
fn is_whole_days(interval: &Expr) -> bool {
    match interval {
        Expr::Literal(ScalarValue::IntervalMonthDayNano(Some(it)), _) => it.nanoseconds == 0,
        Expr::ScalarFunction(call) if call.name() == "interval_times" => call.args.first().is_some_and(is_whole_days),
        _ => false,
    }
}
