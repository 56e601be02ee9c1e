//! Buckets of an integer, as dashboards write them for a column of epoch seconds.
//!
//!     ep / 60        FLOOR(ep / 60) * 60        ep - ep % 60
//!
//! All of these round toward zero.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{BinaryExpr, Case, Expr, ExprSchemable, Operator, cast, lit};
use hopgate_exec::{fraction, integer};

/// An expression that is `factor` times the quotient of `number` and `width`.
pub(crate) struct NumberBucket<'a> {
    pub(crate) number: &'a Expr,
    pub(crate) width: i64,
    factor: i64,
    is_float: bool,
}

fn positive(literal: &Expr) -> Option<i64> {
    let (numerator, denominator) = fraction(literal.as_literal()?)?;
    i64::try_from(numerator).ok().filter(|it| *it > 0 && denominator == 1)
}

impl<'a> NumberBucket<'a> {
    /// Reads `number / width` or `number - number % width`.
    pub(crate) fn of(expr: &'a Expr) -> Option<Self> {
        let width = |it: &Expr| integer(it.as_literal()?).and(positive(it));
        match expr {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Divide, right }) => {
                Some(Self { number: left, width: width(right)?, factor: 1, is_float: false })
            }
            Expr::ScalarFunction(call) if call.name() == "subtract" => match &call.args[..] {
                [number, Expr::BinaryExpr(BinaryExpr { left, op: Operator::Modulo, right })] if **left == *number => {
                    width(right).map(|width| Self { number, width, factor: width, is_float: false })
                }
                _ => None,
            },
            _ => None,
        }
    }

    /// Also sees through what leaves the buckets apart: a factor, a cast to a double, and FLOOR.
    pub(super) fn of_key(key: &'a Expr, schema: &DFSchema) -> Option<Self> {
        let scaled = |value: &'a Expr, by: &Expr| {
            let bucket = Self::of_key(value, schema)?;
            Some(Self { factor: bucket.factor.checked_mul(positive(by)?)?, ..bucket })
        };
        match key {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Multiply, right }) => scaled(left, right),
            Expr::ScalarFunction(call) if call.name() == "multiply" => scaled(&call.args[0], &call.args[1]),
            Expr::ScalarFunction(call) if call.name() == "floor" && call.args.len() == 1 => {
                Self::of_key(&call.args[0], schema)
            }
            Expr::Cast(it) if *it.field.data_type() == DataType::Float64 => {
                Self::of_key(&it.expr, schema).map(|bucket| Self { is_float: true, ..bucket })
            }
            _ => Self::of(key).filter(|it| it.number.get_type(schema).is_ok_and(|it| it.is_signed_integer())),
        }
    }

    /// The multiple of the width that `key`, a value of the expression, stands for.
    pub(super) fn start(&self, key: Expr) -> Expr {
        if !self.is_float {
            return cast(key, DataType::Int64) / lit(self.factor) * lit(self.width);
        }
        // A double does not tell larger quotients apart. The cast then fails, and the plain query answers.
        let quotient = key / lit(self.factor as f64);
        let branch = |test: Expr, rounded: Expr| (Box::new(test), Box::new(rounded));
        let branches = vec![
            branch(quotient.clone().gt(lit(1e15)).or(quotient.clone().lt(lit(-1e15))), quotient.clone() * lit(1e15)),
            branch(quotient.clone().lt(lit(0.0)), quotient.clone() - lit(0.5)),
        ];
        cast(Expr::Case(Case::new(None, branches, Some(Box::new(quotient + lit(0.5))))), DataType::Int64)
            * lit(self.width)
    }
}
