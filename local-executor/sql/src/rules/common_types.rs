//! Chooses the type in which values are compared or merged, where DataFusion would choose badly.
//!
//!     DOUBLE and DECIMAL     =>  DOUBLE, not a DECIMAL that the double may not fit
//!     TIMESTAMP and text     =>  a TIMESTAMP that holds the text, not nanoseconds, which end in 2262
//!     TIMESTAMP and DATE     =>  that TIMESTAMP
//!     a number and '5'       =>  a number
//!     FLOOR of an integer    =>  that integer, not a DOUBLE that may not hold it
//!     FLOOR of a DECIMAL     =>  a DECIMAL with no fraction

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, Union, cast};

use crate::Result;
use crate::time::{parse_timestamp, tick};

pub(super) fn apply(plan: LogicalPlan) -> Result<LogicalPlan> {
    super::rewrite_expressions(plan, unify_union, |mut expr, schema| {
        if let Expr::ScalarFunction(call) = &mut expr
            && let ("floor" | "ceil" | "round" | "trunc", [value]) = (call.func.name(), call.args.as_mut_slice())
        {
            match value.get_type(schema) {
                Ok(integer) if integer.is_integer() => return Ok(Transformed::yes(std::mem::take(value))),
                Ok(DataType::Decimal128(precision, scale @ 1..)) => {
                    return Ok(Transformed::yes(cast(expr, DataType::Decimal128(precision - scale as u8 + 1, 0))));
                }
                _ => {}
            }
        }
        let changed = match &mut expr {
            Expr::BinaryExpr(it) if compares(it.op) => unify(vec![&mut it.left, &mut it.right], schema),
            Expr::Between(it) => unify(vec![&mut it.expr, &mut it.low, &mut it.high], schema),
            Expr::InList(it) => unify([it.expr.as_mut()].into_iter().chain(&mut it.list).collect(), schema),
            Expr::ScalarFunction(it) if matches!(it.name(), "coalesce" | "nullif" | "greatest" | "least") => {
                unify(it.args.iter_mut().collect(), schema)
            }
            Expr::Case(it) => {
                let (whens, thens): (Vec<_>, Vec<_>) =
                    it.when_then_expr.iter_mut().map(|(when, then)| (when.as_mut(), then.as_mut())).unzip();
                unify(whens.into_iter().chain(it.expr.as_deref_mut()).collect(), schema)
                    | unify(thens.into_iter().chain(it.else_expr.as_deref_mut()).collect(), schema)
            }
            _ => false,
        };
        Ok(Transformed::new_transformed(expr, changed))
    })
}

/// Whether a plan that was analyzed with a parameter in the place of this value holds for it. Text that
/// is read as a time is given microseconds, unless it is a literal with more digits.
pub fn can_stay_open(value: &ScalarValue) -> bool {
    value.try_as_str().flatten().and_then(parse_timestamp).is_none_or(|(time, _)| time % 1000 == 0)
}

fn compares(op: Operator) -> bool {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
}

/// The type that `value` is to be cast to, in the company of `all`.
fn target(value: &Expr, own: &DataType, all: &[DataType]) -> Option<DataType> {
    let text = value.as_literal().and_then(|it| it.try_as_str()?);
    let is_text = text.is_some() || matches!(value, Expr::Placeholder(_)) && own.is_string();
    let timestamp = all.iter().find_map(|it| match it {
        DataType::Timestamp(unit, zone) => Some((*unit, zone)),
        _ => None,
    });
    match (own, timestamp) {
        (DataType::Decimal128(..), _) if all.iter().any(DataType::is_floating) => Some(DataType::Float64),
        (DataType::Date32, Some((unit, zone))) => Some(DataType::Timestamp(unit, zone.clone())),
        (_, Some((unit, zone))) if own.is_string() => {
            let time = text.and_then(parse_timestamp).map_or(1000, |(time, _)| time);
            let units = [TimeUnit::Second, TimeUnit::Millisecond, TimeUnit::Microsecond, TimeUnit::Nanosecond];
            let holds = units.into_iter().find(|it| tick(*it) <= tick(unit) && time % tick(*it) == 0)?;
            Some(DataType::Timestamp(holds, zone.clone()))
        }
        _ if is_text && all.iter().any(DataType::is_floating) => Some(DataType::Float64),
        _ if is_text && all.iter().any(DataType::is_integer) => Some(DataType::Int64),
        _ => None,
    }
}

fn unify(values: Vec<&mut Expr>, schema: &DFSchema) -> bool {
    // What has no type yet is reported by type coercion, which follows.
    let types: Vec<_> = values.iter().map(|value| value.get_type(schema).unwrap_or(DataType::Null)).collect();
    let mut distinct = types.clone();
    distinct.dedup();
    let mut changed = false;
    for (value, own) in values.into_iter().zip(&types) {
        if let Some(target) = target(value, own, &distinct) {
            *value = cast(std::mem::take(value), target);
            changed = true;
        }
    }
    changed
}

fn unify_union(plan: LogicalPlan) -> datafusion::error::Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Union(union) = &plan else {
        return Ok(Transformed::no(plan));
    };
    let mut changed = false;
    let mut unified = Vec::new();
    for input in &union.inputs {
        let columns = input.schema().columns().into_iter().enumerate().map(|(index, column)| {
            let all: Vec<_> = union.inputs.iter().map(|it| it.schema().field(index).data_type().clone()).collect();
            let value = Expr::Column(column.clone());
            match target(&value, input.schema().field(index).data_type(), &all) {
                Some(target) => {
                    changed = true;
                    cast(value, target).alias_qualified(column.relation, column.name)
                }
                None => value,
            }
        });
        unified.push(Arc::new(LogicalPlanBuilder::from(input.clone()).project(columns.collect::<Vec<_>>())?.build()?));
    }
    Ok(if changed {
        Transformed::yes(LogicalPlan::Union(Union::try_new_with_loose_types(unified)?))
    } else {
        Transformed::no(plan)
    })
}
