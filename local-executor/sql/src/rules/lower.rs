//! Replaces the calls that stand for others, once the parameters that are constant have their values.
//!
//!     date_trunc('hour', ts)    =>  floor<1 h>(ts)
//!     now()                     =>  the statement's time
//!     MIN of floats             =>  our own MIN
//!     CASE WHEN that guards     =>  CASE true WHEN, which DataFusion does not take apart into AND and OR

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Case, Cast, Expr, ExprSchemable, LogicalPlan, TryCast, WindowFunctionDefinition, lit};
use hopgate_aggregates::FloatExtreme;
use hopgate_exec::function::{Lowering, ScalarFunctionImpl};
use hopgate_exec::{Opaque, can_fail, constant};
use hopgate_types::{Convert, Result};

use crate::Settings;

pub(super) fn apply(plan: LogicalPlan, settings: &Settings, now: &Expr) -> Result<LogicalPlan> {
    super::rewrite_expressions(plan, |expr, schema| {
        Ok(lower(&expr, schema, settings, now)?.map_or(Transformed::no(expr), Transformed::yes))
    })
}

fn lower(expr: &Expr, schema: &DFSchema, settings: &Settings, now: &Expr) -> Result<Option<Expr>> {
    Ok(match expr {
        Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field }) => {
            match (&value.get_type(schema)?, field.data_type()) {
                (from, to) if from == to && !field.data_type().is_nested() => Some((**value).clone()),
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
        Expr::Case(case) if is_guard(case, schema)? => {
            Some(Expr::Case(Case { expr: Some(Box::new(lit(true))), ..case.clone() }))
        }
        Expr::AggregateFunction(call) if let [argument] = call.params.args.as_slice() => {
            float_aggregate(call, &argument.get_type(schema)?)
        }
        Expr::WindowFunction(call) if let [argument] = call.params.args.as_slice() => {
            FloatExtreme::replacing(call.fun.name(), &argument.get_type(schema)?).map(|extreme| {
                let mut call = call.clone();
                call.fun = WindowFunctionDefinition::AggregateUDF(extreme.function());
                Expr::WindowFunction(call)
            })
        }
        Expr::ScalarFunction(call) => {
            match call.func.inner().downcast_ref::<ScalarFunctionImpl>().and_then(ScalarFunctionImpl::lowering) {
                Some(lower) => Some(lower(&Lowering {
                    name: call.name(),
                    args: &call.args,
                    types: &call.args.iter().map(|arg| arg.get_type(schema)).collect::<Result<Vec<_>, _>>()?,
                    returns: &expr.get_type(schema)?,
                    zone: &settings.zone,
                    connection: settings,
                    now,
                })?),
                None => None,
            }
        }
        _ => None,
    })
}

/// Whether a CASE shields a later condition, or a boolean result, from the rows on which it could fail.
fn is_guard(case: &Case, schema: &DFSchema) -> Result<bool> {
    let results = || case.when_then_expr.iter().map(|(_, result)| result).chain(&case.else_expr);
    let is_truth = results().next().map(|it| it.get_type(schema)).transpose()? == Some(DataType::Boolean);
    let later_tests = case.when_then_expr.iter().skip(1).map(|(test, _)| test);
    Ok(case.expr.is_none() && later_tests.chain(results().filter(|_| is_truth)).any(|it| can_fail(it, schema)))
}

/// Whether a cast gives one result for several numbers. DataFusion would unwrap such a cast in a comparison.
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
        None if call.params.distinct && call.params.order_by.is_empty() => {
            call.params.args[0] = call.params.args[0].clone() + lit(ScalarValue::new_zero(argument).ok()?)
        }
        None => return None,
    }
    Some(Expr::AggregateFunction(call))
}
