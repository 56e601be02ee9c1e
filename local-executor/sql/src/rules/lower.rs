//! Replaces expressions by ones with Flink's meaning, once every type is known.
//!
//!     CAST(ts AS VARCHAR)       =>  cast<STRING>(ts)
//!     date_trunc('hour', ts)    =>  floor<1 h>(ts)
//!     now()                     =>  the statement's time
//!     a + b, on integers        =>  add(a, b), which fails on overflow

use datafusion::arrow::datatypes::{DataType, IntervalMonthDayNano};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{
    BinaryExpr, Cast, Expr, ExprSchemable, LogicalPlan, Operator, ScalarUDF, TryCast, binary_expr, lit,
};

use crate::aggregates::FloatExtreme;
use crate::functions::{Checked, Convert, Function, Lowering, Opaque, constant};
use crate::time::{DAY, Nanos, Zone, scalar_interval};
use crate::{Result, Settings};

pub(super) fn apply(plan: LogicalPlan, settings: &Settings, now: &Expr) -> Result<LogicalPlan> {
    super::rewrite_expressions(
        plan,
        |node| Ok(Transformed::no(node)),
        |expr, schema| Ok(lower(&expr, schema, settings, now)?.map_or(Transformed::no(expr), Transformed::yes)),
    )
}

fn lower(expr: &Expr, schema: &DFSchema, settings: &Settings, now: &Expr) -> Result<Option<Expr>> {
    Ok(match expr {
        Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field }) => {
            match (&value.get_type(schema)?, field.data_type()) {
                (from, to) if from == to && !field.data_type().is_nested() => Some((**value).clone()),
                (DataType::Boolean, DataType::Utf8) => Some(datafusion::functions::expr_fn::upper(expr.clone())),
                (from, to) if loses_numbers(expr, value, from, to) => Some(Opaque::Always.around(expr.clone())),
                (from @ DataType::Timestamp(..), to) | (from, to @ DataType::Timestamp(..)) => {
                    let lenient = matches!(expr, Expr::TryCast(_));
                    let converted = Convert::new(from, to, &settings.zone, lenient)?.call((**value).clone());
                    // A literal that is no time is reported now, and not by whoever first evaluates it.
                    Some(if value.as_literal().is_some() {
                        constant(&converted)?.map_or(converted, lit)
                    } else {
                        converted
                    })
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
                (instant @ DataType::Timestamp(..), DataType::Interval(_)) => {
                    moved_instant(left, &instant, *op, right, &settings.zone)?
                }
                (DataType::Interval(_), instant @ DataType::Timestamp(_, Some(_))) => {
                    moved_instant(right, &instant, *op, left, &settings.zone)?
                }
                _ => None,
            },
            None => None,
        },
        Expr::AggregateFunction(call) if let [argument] = call.params.args.as_slice() => {
            float_aggregate(call, &argument.get_type(schema)?)
        }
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

/// Whether a cast gives one result for several numbers. DataFusion would compare the number itself
/// in the place of such a cast.
fn loses_numbers(cast: &Expr, value: &Expr, from: &DataType, to: &DataType) -> bool {
    let scale = |it: &DataType| if let DataType::Decimal128(_, scale) = it { *scale } else { 0 };
    let is_whole = matches!(value, Expr::ScalarFunction(call) if matches!(call.name(), "floor" | "ceil"));
    let is_exact = |it: &DataType| it.is_integer() || it.is_decimal();
    is_exact(from) && is_exact(to) && (matches!(cast, Expr::TryCast(_)) || scale(to) < scale(from) && !is_whole)
}

fn float_aggregate(call: &AggregateFunction, argument: &DataType) -> Option<Expr> {
    let mut call = argument.is_floating().then(|| call.clone())?;
    match FloatExtreme::replacing(call.func.name(), argument) {
        Some(extreme) => (call.func, call.params.distinct) = (extreme.function(), false),
        // Adding zero turns -0 into 0, so that the two count as one value, as they do in GROUP BY.
        None if call.params.distinct => {
            call.params.args[0] = call.params.args[0].clone() + lit(ScalarValue::new_zero(argument).ok()?)
        }
        None => return None,
    }
    Some(Expr::AggregateFunction(call))
}

fn interval_of(months: i32, nanos: Nanos) -> Option<Expr> {
    Some(lit(ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano::new(months, 0, nanos.try_into().ok()?)))))
}

/// Months and days move an instant on the wall clock. Arrow fails when they land in a change of the clock.
fn moved_instant(time: &Expr, instant: &DataType, op: Operator, interval: &Expr, zone: &Zone) -> Result<Option<Expr>> {
    let (DataType::Timestamp(unit, _), Some(ScalarValue::IntervalMonthDayNano(Some(by)))) =
        (instant, constant(interval)?)
    else {
        return Ok(in_general(time, op, interval, zone));
    };
    if by.months == 0 && (by.days == 0 || zone.fixed_offset().is_some()) {
        return with_fixed_days(time, op, interval);
    }
    let (Some(calendar), Some(rest)) =
        (interval_of(by.months, Nanos::from(by.days) * DAY), interval_of(0, by.nanoseconds.into()))
    else {
        return Ok(in_general(time, op, interval, zone));
    };
    let wall = DataType::Timestamp(*unit, None);
    let moved = Convert::expr(
        binary_expr(Convert::expr(time.clone(), instant, &wall, zone)?, op, calendar),
        &wall,
        instant,
        zone,
    )?;
    Ok(Some(if by.nanoseconds == 0 { moved } else { binary_expr(moved, op, rest) }))
}

fn in_general(time: &Expr, op: Operator, interval: &Expr, zone: &Zone) -> Option<Expr> {
    let interval = if op == Operator::Minus { Expr::Negative(Box::new(interval.clone())) } else { interval.clone() };
    Some(crate::functions::find("add_to_instant", zone)?.call(vec![time.clone(), interval]))
}

/// On a wall time every day has 24 hours. Saying so lets the planner see a plain shift.
fn with_fixed_days(time: &Expr, op: Operator, interval: &Expr) -> Result<Option<Expr>> {
    let Some((0, length)) = constant(interval)?.as_ref().and_then(scalar_interval) else {
        return Ok(None);
    };
    Ok(interval_of(0, length).map(|interval| binary_expr(time.clone(), op, interval)))
}
