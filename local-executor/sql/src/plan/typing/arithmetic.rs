//! Arithmetic on numbers. Integers fail where they would wrap, and decimals have their dialect's scale.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator, ScalarUDF, binary_expr, lit};
use hopgate_exec::constant;
use hopgate_types::numeric::{NUMERIC, digits_of, is_exact};
use hopgate_types::{Result, SqlState, type_name};

use super::common::Purpose;
use super::{Typed, Typer, no_such_operator};
use crate::functions::{CheckedArithmetic, arithmetic};

impl Typer {
    pub(super) fn arithmetic(&self, left: Typed, op: Operator, right: Typed) -> Result<Typed> {
        if left.data_type.is_temporal() || right.data_type.is_temporal() {
            return self.time_arithmetic(left, op, right);
        }
        let (left, right) = (self.as_number(&left, &right)?, self.as_number(&right, &left)?);
        let common = self.wider(&left.data_type, &right.data_type, Purpose::Comparing);
        let Some(common) = common.filter(|it| it.is_numeric()) else {
            return Err(no_such_operator(&left, op, &right));
        };
        if common.is_decimal() {
            return self.decimal_arithmetic(left, op, right);
        }
        let (left, right) = (self.cast(left, &common)?, self.cast(right, &common)?);
        let divisor = right.expr.as_literal().and_then(|it| it.cast_to(&DataType::Float64).ok());
        let is_safe = matches!(divisor, Some(ScalarValue::Float64(Some(it))) if it != 0.0 && it != -1.0);
        match (CheckedArithmetic::of(op), op) {
            (Some(checked), _) if common.is_integer() => {
                let is_constant = left.expr.as_literal().is_some() && right.expr.as_literal().is_some();
                let call = ScalarUDF::from(checked).call(vec![left.expr, right.expr]);
                // A long chain of literals stays shallow. An overflow is left to the row that meets it.
                let value = is_constant.then(|| constant(&call).ok().flatten()).flatten();
                Ok(Typed::new(value.map_or(call, datafusion::logical_expr::lit), common))
            }
            // Division of a float by zero is an error in Postgres, but not in Flink.
            (_, Operator::Divide) if common.is_floating() && self.is_postgres() && !is_safe => {
                self.call(&arithmetic::DIVIDE_FLOATS, &[left, right])
            }
            _ => Ok(Typed::new(binary_expr(left.expr, op, right.expr), common)),
        }
    }

    /// An operand that is text, or has no type, as a number like the other operand.
    fn as_number(&self, value: &Typed, other: &Typed) -> Result<Typed> {
        match &other.data_type {
            _ if !value.data_type.is_string() && !value.data_type.is_null() => self.settled(value.clone()),
            exact if exact.is_decimal() || exact.is_integer() && !value.is_untyped() => self.to_numeric(value.clone()),
            number if number.is_numeric() => self.settled(self.cast(value.clone(), number)?),
            _ if value.is_untyped() && other.is_untyped() => self.to_numeric(value.clone()),
            _ => Ok(value.clone()),
        }
    }

    fn decimal_arithmetic(&self, left: Typed, op: Operator, right: Typed) -> Result<Typed> {
        let has_numeric = left.data_type == NUMERIC || right.data_type == NUMERIC;
        if op == Operator::Divide {
            let by_postgres = self.is_postgres() || has_numeric;
            return self
                .call(if by_postgres { &arithmetic::PG_DIVIDE } else { &arithmetic::FLINK_DIVIDE }, &[left, right]);
        }
        let ((p1, s1), (p2, s2)) = (digits_of(&left.data_type), digits_of(&right.data_type));
        let (precision, scale) = match op {
            Operator::Multiply => (p1 + p2 + 1, s1 + s2),
            Operator::Modulo => ((p1 - s1).min(p2 - s2) + s1.max(s2), s1.max(s2)),
            _ => ((p1 - s1).max(p2 - s2) + s1.max(s2) + 1, s1.max(s2)),
        };
        // Flink keeps all digits of a fraction of up to six, and Postgres always does.
        if !has_numeric && (precision <= 38 || scale <= 6) {
            let (left, right) = (self.to_numeric(left)?, self.to_numeric(right)?);
            let result = DataType::Decimal128(precision.min(38) as u8, scale as i8);
            return Ok(Typed::new(binary_expr(left.expr, op, right.expr), result));
        }
        let result = if self.is_postgres() || has_numeric {
            NUMERIC
        } else {
            DataType::Decimal128(38, (38 - (precision - scale)).max(6) as i8)
        };
        let definition = match op {
            Operator::Plus => &arithmetic::ADD,
            Operator::Minus => &arithmetic::SUBTRACT,
            Operator::Multiply => &arithmetic::MULTIPLY,
            _ => &arithmetic::REMAINDER,
        };
        self.call(definition, &[left, right, Typed::null(&result)?])
    }

    pub(crate) fn negate(&self, value: Typed) -> Result<Typed> {
        let value = if value.is_untyped() { self.to_numeric(value)? } else { self.as_interval(self.settled(value)?)? };
        let (data_type, is_literal) = (value.data_type.clone(), value.expr.as_literal().is_some());
        let negated = if data_type.is_integer() {
            ScalarUDF::from(CheckedArithmetic::Subtract).call(vec![lit(ScalarValue::new_zero(&data_type)?), value.expr])
        } else if data_type.is_floating() {
            self.call(&arithmetic::NEGATE_FLOAT, &[value])?.expr
        } else if is_exact(&data_type) || matches!(data_type, DataType::Interval(_)) {
            Expr::Negative(Box::new(value.expr))
        } else {
            return Err(
                SqlState::UndefinedFunction.error(format!("operator does not exist: - {}", type_name(&data_type)))
            );
        };
        let folded = if is_literal { constant(&negated)? } else { None };
        Ok(Typed::new(folded.map_or(negated, lit), data_type))
    }

    /// `&`, `|`, `#`, `<<` and `>>`. A shift has the type of what is shifted.
    pub(super) fn bitwise(&self, left: Typed, op: Operator, right: Typed) -> Result<Typed> {
        let (left, right) = (self.as_number(&left, &right)?, self.as_number(&right, &left)?);
        let Some(common) = self.wider(&left.data_type, &right.data_type, Purpose::Merging).filter(DataType::is_integer)
        else {
            return Err(no_such_operator(&left, op, &right));
        };
        let is_shift = matches!(op, Operator::BitwiseShiftLeft | Operator::BitwiseShiftRight);
        let to = if is_shift { left.data_type.clone() } else { common };
        Ok(Typed::new(binary_expr(self.cast(left, &to)?.expr, op, self.cast(right, &to)?.expr), to))
    }
}
