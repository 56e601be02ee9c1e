//! Rewrites the operators that keep all their input in memory as sorts and plain aggregates, which can spill.
//!
//!     COUNT(DISTINCT x)               =>  COUNT(x) over GROUP BY x
//!     a percentile of x               =>  the same of the few values near its rank, found by a sort
//!     SUM(x) OVER (PARTITION BY k)    =>  a join with GROUP BY k
//!
//! That is slower, so it is only for a plan that has run out of memory.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchemaRef, NullEquality, ScalarValue};
use datafusion::error::Result;
use datafusion::functions::core::expr_fn::named_struct;
use datafusion::functions_aggregate::expr_fn::{count, first_value, sum};
use datafusion::functions_nested::expr_fn::make_array;
use datafusion::functions_window::expr_fn::lag;
use datafusion::logical_expr::expr::{AggregateFunction, WindowFunction};
use datafusion::logical_expr::{
    Aggregate, AggregateUDF, Expr, ExprFunctionExt, ExprSchemable, Join, JoinConstraint, JoinType, LogicalPlan,
    LogicalPlanBuilder, Union, Window, WindowFrame, WindowFunctionDefinition, cast, ident, lit, when,
};
use hopgate_aggregates::{Percentile, ValueSet};
use hopgate_types::marked;

use super::forget_order::hidden;
use crate::plan::materialized;

/// The most operators that are rewritten, since each rewrite repeats the operator's input in the plan.
const MOST_RESTATED: usize = 4;

pub(crate) fn spilling(plan: LogicalPlan) -> Result<LogicalPlan> {
    let (fractions, mut left) = (fractions_of(&plan)?, MOST_RESTATED);
    let restated = plan.transform_up(|node| {
        let other = match &node {
            _ if left == 0 => None,
            LogicalPlan::Aggregate(it) => in_branches(it, fractions.as_deref())?,
            LogicalPlan::Window(it) => as_join(it, fractions.as_deref())?,
            _ => None,
        };
        left -= usize::from(other.is_some());
        Ok(other.map_or(Transformed::no(node), Transformed::yes))
    })?;
    Ok(restated.data)
}

fn is_value_set(function: &AggregateUDF, bag: ValueSet) -> bool {
    function.inner().downcast_ref() == Some(&bag)
}

/// The fractions of all percentiles. `None` if one is not a constant, or if the values serve more than percentiles.
fn fractions_of(plan: &LogicalPlan) -> Result<Option<Vec<f64>>> {
    let mut found = Some(Vec::new());
    plan.apply(|node| {
        node.apply_expressions(|expr| {
            expr.apply(|part| {
                match part {
                    Expr::AggregateFunction(call) if is_value_set(&call.func, ValueSet::MergeCounts) => found = None,
                    Expr::ScalarFunction(call) if call.func.inner().is::<Percentile>() => {
                        match call.args[1].as_literal() {
                            Some(ScalarValue::Float64(Some(it))) => {
                                found.iter_mut().for_each(|all| all.extend([*it, 1.0 - it]))
                            }
                            _ => found = None,
                        }
                    }
                    _ => {}
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    Ok(found.filter(|all| !all.is_empty()))
}

fn names(count: usize, word: &str) -> Vec<String> {
    (0..count).map(|_| marked(word)).collect()
}

fn named(values: impl IntoIterator<Item = Expr>, names: &[String]) -> Vec<Expr> {
    values.into_iter().zip(names).map(|(value, name)| value.unalias().alias(name)).collect()
}

fn grouped(input: LogicalPlan, keys: Vec<Expr>, calls: Vec<Expr>) -> Result<LogicalPlan> {
    Aggregate::try_new(Arc::new(input), keys, calls).map(LogicalPlan::Aggregate)
}

/// Projects `values` under the column names of `schema`.
fn shown_as(rows: LogicalPlan, values: impl Iterator<Item = Expr>, schema: &DFSchemaRef) -> Result<LogicalPlan> {
    let columns = values.zip(schema.columns()).map(|(value, name)| value.alias_qualified(name.relation, name.name));
    LogicalPlanBuilder::new(rows).project(columns.collect::<Vec<_>>())?.build()
}

/// Each aggregate that keeps its values is computed apart, and the others together. A last aggregate collects them.
fn in_branches(aggregate: &Aggregate, fractions: Option<&[f64]>) -> Result<Option<LogicalPlan>> {
    let heavy = |call: &Expr| match call.clone().unalias() {
        Expr::AggregateFunction(call) if call.params.distinct => {
            (matches!(call.func.name(), "count" | "sum" | "avg") && call.params.args.len() == 1).then_some(call)
        }
        Expr::AggregateFunction(call) => {
            (fractions.is_some() && is_value_set(&call.func, ValueSet::Counts)).then_some(call)
        }
        _ => None,
    };
    let (calls, has_sets) = (&aggregate.aggr_expr, matches!(aggregate.group_expr.first(), Some(Expr::GroupingSet(_))));
    if has_sets || calls.iter().all(|call| heavy(call).is_none()) {
        return Ok(None);
    }
    let (keys, results) = (names(aggregate.group_expr.len(), "key"), names(calls.len(), "value"));
    let (input, by) = (aggregate.input.as_ref().clone(), named(aggregate.group_expr.clone(), &keys));
    let (input, key_columns) = (if calls.len() > 1 { materialized(input) } else { input }, || keys.iter().map(ident));
    let (mut branches, mut light) = (Vec::new(), Vec::new());
    for (call, result) in calls.iter().zip(&results) {
        let Some(mut call) = heavy(call) else {
            light.push(call.clone().unalias().alias(result));
            continue;
        };
        let (given, value) = (call.params.args.swap_remove(0), marked("value"));
        let given = call.params.filter.take().map_or(Ok(given.clone()), |filter| when(*filter, given).end())?;
        let by = [by.clone(), vec![given.alias(&value)]].concat();
        let (values, call) = if call.params.distinct {
            (call.params.distinct, call.params.args) = (false, vec![ident(&value)]);
            (grouped(input.clone(), by, Vec::new())?, Expr::AggregateFunction(call))
        } else {
            near_ranks(input.clone(), by, &value, &keys, fractions.unwrap_or_default())?
        };
        branches.push(grouped(values, key_columns().collect(), vec![call.alias(result)])?);
    }
    if !light.is_empty() {
        branches.push(grouped(input, by, light)?);
    }
    let rows = if branches.len() == 1 { branches.remove(0) } else { collected(branches, &keys, &results)? };
    shown_as(rows, key_columns().chain(results.iter().map(ident)), &aggregate.schema).map(Some)
}

/// One row for each key, with each result from the branch that has it.
fn collected(branches: Vec<LogicalPlan>, keys: &[String], results: &[String]) -> Result<LogicalPlan> {
    let (source, has) =
        (marked("branch"), |plan: &LogicalPlan, name: &str| plan.schema().has_column_with_unqualified_name(name));
    let places: Vec<_> = results.iter().filter_map(|name| branches.iter().position(|it| has(it, name))).collect();
    let padded = branches.iter().enumerate().map(|(own, branch)| {
        let values = results.iter().zip(&places).map(|(name, place)| {
            if own == *place {
                Ok(ident(name))
            } else {
                Ok(lit(ScalarValue::try_new_null(&ident(name).get_type(branches[*place].schema())?)?).alias(name))
            }
        });
        let columns = keys.iter().map(|key| Ok(ident(key))).chain(values).chain([Ok(lit(own as u64).alias(&source))]);
        LogicalPlanBuilder::new(branch.clone()).project(columns.collect::<Result<Vec<_>>>()?)?.build().map(Arc::new)
    });
    let all = hidden(LogicalPlan::Union(Union::try_new_with_loose_types(padded.collect::<Result<_>>()?)?));
    let picks = results.iter().zip(&places).map(|(name, place)| {
        Ok(first_value(ident(name), Vec::new()).filter(ident(&source).eq(lit(*place as u64))).build()?.alias(name))
    });
    grouped(all, keys.iter().map(ident).collect(), picks.collect::<Result<_>>()?)
}

/// The values whose ranks are near one of the fractions, and the aggregate that lists them. Each value also counts for
/// the omitted values before it, so every such rank finds the same value as it would among all.
fn near_ranks(
    input: LogicalPlan,
    by: Vec<Expr>,
    value: &str,
    keys: &[String],
    fractions: &[f64],
) -> Result<(LogicalPlan, Expr)> {
    let [own, total, so_far, before] = ["count", "total", "rank", "rank"].map(marked);
    let keys: Vec<_> = keys.iter().map(ident).collect();
    let counted = grouped(input, by.clone(), vec![count(by[by.len() - 1].clone().unalias()).alias(&own)])?;
    let counted = joined_with_totals(counted, &keys, vec![sum(ident(&own)).alias(&total)], None)?;
    let in_order = |call: Expr| {
        let frame = WindowFrame::new(Some(true));
        call.partition_by(keys.clone()).order_by(vec![ident(value).sort(true, true)]).window_frame(frame).build()
    };
    let running = WindowFunction::new(datafusion::functions_aggregate::sum::sum_udaf(), vec![ident(&own)]);
    let real = |name: &str| cast(ident(name), DataType::Float64);
    // The last value is kept for the sake of the total.
    let is_near = fractions.iter().chain([&1.0]).map(|fraction| {
        let rank = real(&total) * lit(*fraction);
        (real(&so_far) + lit(2.0)).gt_eq(rank.clone()).and((real(&so_far) - real(&own) - lit(2.0)).lt_eq(rank))
    });
    let near = LogicalPlanBuilder::new(hidden(counted))
        .window([in_order(running.into())?.alias(&so_far)])?
        .filter(is_near.reduce(Expr::or).unwrap_or(lit(true)))?
        .window([in_order(lag(ident(&so_far), Some(1), None))?.alias(&before)])?;
    let weight = ident(&so_far) - when(ident(&before).is_not_null(), ident(&before)).otherwise(lit(0_i64))?;
    let pair = make_array(vec![named_struct(vec![lit("value"), ident(value), lit("count"), weight])]);
    let is_value = Some(Box::new(ident(value).is_not_null()));
    let list =
        AggregateFunction::new_udf(Arc::new(ValueSet::MergeCounts.into()), vec![pair], false, is_value, vec![], None);
    Ok((near.build()?, Expr::AggregateFunction(list)))
}

/// Joins each row with the aggregates of all rows that have its keys.
fn joined_with_totals(
    rows: LogicalPlan,
    keys: &[Expr],
    calls: Vec<Expr>,
    fractions: Option<&[f64]>,
) -> Result<LogicalPlan> {
    let (rows, own) = (materialized(rows), names(keys.len(), "key"));
    let totals = Aggregate::try_new(Arc::new(rows.clone()), named(keys.iter().cloned(), &own), calls)?;
    let totals = in_branches(&totals, fractions)?.unwrap_or(LogicalPlan::Aggregate(totals));
    let (on, null) = (keys.iter().cloned().zip(own.iter().map(ident)).collect(), NullEquality::NullEqualsNull);
    // A cross join holds its left side in memory, and a sort-merge join holds each key's rows on the right.
    let (left, right) = if keys.is_empty() { (totals, rows) } else { (rows, totals) };
    Join::try_new(left.into(), right.into(), on, None, JoinType::Inner, JoinConstraint::On, null, false)
        .map(LogicalPlan::Join)
}

fn as_join(window: &Window, fractions: Option<&[f64]>) -> Result<Option<LogicalPlan>> {
    // The product of two tables can fill a disk for hours.
    let multiplies =
        |join: &Join| join.on.is_empty() && [&join.left, &join.right].iter().all(|it| it.max_rows() != Some(1));
    if window.input.exists(|node| Ok(matches!(node, LogicalPlan::Join(join) if multiplies(join))))? {
        return Ok(None);
    }
    let (mut calls, mut keys) = (Vec::new(), None);
    for call in &window.window_expr {
        let Expr::WindowFunction(call) = call.clone().unalias() else { return Ok(None) };
        let WindowFunction { fun: WindowFunctionDefinition::AggregateUDF(function), params } = *call else {
            return Ok(None);
        };
        let is_whole = params.window_frame.start_bound.is_unbounded() && params.window_frame.end_bound.is_unbounded();
        let are_columns = params.partition_by.iter().all(|key| key.try_as_col().is_some());
        if !is_whole
            || !are_columns
            || !params.order_by.is_empty()
            || *keys.get_or_insert(params.partition_by.clone()) != params.partition_by
        {
            return Ok(None);
        }
        let call = AggregateFunction::new_udf(
            function,
            params.args,
            params.distinct,
            params.filter,
            vec![],
            params.null_treatment,
        );
        calls.push(Expr::AggregateFunction(call));
    }
    let (input, results) = (window.input.as_ref().clone(), names(calls.len(), "value"));
    let own = input.schema().columns().into_iter().map(Expr::Column);
    let joined = joined_with_totals(input, &keys.unwrap_or_default(), named(calls, &results), fractions)?;
    shown_as(joined, own.chain(results.iter().map(ident)), &window.schema).map(Some)
}
