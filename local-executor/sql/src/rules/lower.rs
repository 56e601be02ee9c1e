//! Replaces expressions by ones with Flink's meaning, once every type is known.
//!
//!     CAST(ts AS VARCHAR)       =>  cast<STRING>(ts)
//!     date_trunc('hour', ts)    =>  floor<1 h>(ts)
//!     now()                     =>  the statement's time
//!     a + b, on integers        =>  add(a, b), which fails on overflow

use datafusion::arrow::datatypes::{DataType, IntervalMonthDayNano};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{
    BinaryExpr, Cast, Expr, ExprSchemable, LogicalPlan, Operator, ScalarUDF, TryCast, binary_expr, lit,
};

use crate::functions::{Checked, Convert, Function, Lowering, constant};
use crate::time::{Nanos, scalar_interval};
use crate::{Result, Settings};

pub(super) fn apply(plan: LogicalPlan, settings: &Settings, now: Nanos) -> Result<LogicalPlan> {
    super::rewrite_expressions(plan, Ok, |expr, schema| {
        Ok(lower(&expr, schema, settings, now)?.map_or(Transformed::no(expr), Transformed::yes))
    })
}

fn lower(expr: &Expr, schema: &DFSchema, settings: &Settings, now: Nanos) -> Result<Option<Expr>> {
    Ok(match expr {
        Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field }) => {
            match (&value.get_type(schema)?, field.data_type()) {
                (from, to) if from == to && !field.data_type().is_nested() => Some((**value).clone()),
                (from @ DataType::Timestamp(..), to) | (from, to @ DataType::Timestamp(..)) => {
                    let lenient = matches!(expr, Expr::TryCast(_));
                    Some(Convert::new(from, to, &settings.zone, lenient)?.call((**value).clone()))
                }
                _ => None,
            }
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match Checked::of(*op) {
            Some(checked) => match (left.get_type(schema)?, right.get_type(schema)?) {
                (a, b) if a.is_integer() && a == b => {
                    Some(ScalarUDF::from(checked).call(vec![(**left).clone(), (**right).clone()]))
                }
                (DataType::Timestamp(_, None), DataType::Interval(_)) => with_fixed_days(left, *op, right)?,
                _ => None,
            },
            None => None,
        },
        Expr::Negative(value) if value.get_type(schema)?.is_integer() => {
            let zero = lit(ScalarValue::new_zero(&value.get_type(schema)?)?);
            Some(ScalarUDF::from(Checked::Subtract).call(vec![zero, (**value).clone()]))
        }
        Expr::ScalarFunction(call) => match call.func.inner().downcast_ref::<Function>().and_then(Function::lowering) {
            Some(lower) => Some(lower(&Lowering {
                name: call.name(),
                args: &call.args,
                types: &call.args.iter().map(|arg| arg.get_type(schema)).collect::<Result<Vec<_>, _>>()?,
                returns: &expr.get_type(schema)?,
                settings,
                now,
            })?),
            None => None,
        },
        _ => None,
    })
}

/// On a wall time every day has 24 hours. Saying so lets the planner see a plain shift.
fn with_fixed_days(time: &Expr, op: Operator, interval: &Expr) -> Result<Option<Expr>> {
    let Some((0, length)) = constant(interval)?.as_ref().and_then(scalar_interval) else {
        return Ok(None);
    };
    let interval = |nanos| ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano::new(0, 0, nanos)));
    Ok(i64::try_from(length).ok().map(|nanos| binary_expr(time.clone(), op, lit(interval(nanos)))))
}
