//! Subqueries in a streaming query, which DataFusion's rules turn into joins.
//!
//! Those rules pull a correlated condition up through whatever is above it. That is right only for a few kinds of
//! node, so any other is refused.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::{Aggregate, Expr, JoinType, LogicalPlan, LogicalPlanBuilder, Operator, ident, lit};
use hopgate_types::{Result, SqlError, marked};

use super::call::{SubqueryCall, parameters_of};
use super::lift::subquery;
use super::node::SubqueryKind;
use super::{columns, join, project};

pub(super) fn refused() -> SqlError {
    SqlError::unsupported("this subquery in a streaming query").with_hint("Write it as a join.")
}

/// Refuses a subquery that DataFusion would decorrelate wrongly. `may_be_global` allows an aggregate with no keys at
/// the top, whose row for no input a scalar subquery keeps.
fn check(rows: &LogicalPlan, may_be_global: bool) -> Result<()> {
    if parameters_of(rows)?.is_empty() {
        return Ok(());
    }
    let is_sound = match rows {
        LogicalPlan::Filter(_) => true,
        _ if rows.contains_outer_reference() => false,
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Distinct(_) => true,
        LogicalPlan::Aggregate(it) => {
            may_be_global || !matches!(it.group_expr.first(), None | Some(Expr::GroupingSet(_)))
        }
        LogicalPlan::Join(it) => it.join_type == JoinType::Inner,
        _ => false,
    };
    let may_be_global = may_be_global && matches!(rows, LogicalPlan::Projection(_) | LogicalPlan::Filter(_));
    if is_sound { rows.inputs().into_iter().try_for_each(|input| check(input, may_be_global)) } else { Err(refused()) }
}

fn outer_references(rows: &LogicalPlan) -> Result<Vec<Expr>> {
    Ok(parameters_of(rows)?.into_iter().map(|(field, column)| Expr::OuterReferenceColumn(field, column)).collect())
}

/// Joins each uncorrelated scalar subquery in `value` to `input`, and rewrites `value` to read its column.
pub(super) fn join_single_rows(mut input: LogicalPlan, value: &mut Expr) -> Result<LogicalPlan> {
    let mut joined = Vec::new();
    let rewritten = std::mem::take(value).transform_up(|part| {
        let rows = match SubqueryCall::of(&part) {
            Some((call, [], _))
                if call.question == SubqueryKind::Value && call.rows.max_rows().is_some_and(|it| it <= 1) =>
            {
                &call.rows
            }
            _ => return Ok(Transformed::no(part)),
        };
        let name = marked("value");
        joined.push(project(with_row_for_none(rows.clone())?, columns(rows).into_iter().map(|it| it.alias(&name)))?);
        Ok(Transformed::yes(ident(name)))
    })?;
    *value = rewritten.data;
    for rows in joined {
        input = join(input, rows, JoinType::Left, None)?;
    }
    Ok(input)
}

/// Makes an aggregate with no keys give its row before it has any input, as it does in a batch. It is given one more
/// row, which its calls ignore.
fn with_row_for_none(rows: LogicalPlan) -> Result<LogicalPlan> {
    let aggregate = match &rows {
        LogicalPlan::Aggregate(it) if it.group_expr.is_empty() => it,
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) => {
            return Ok(rows.map_children(|input| Ok(Transformed::yes(with_row_for_none(input)?)))?.data);
        }
        _ => return Ok(rows),
    };
    let (is_real, mut own) = (marked("is_real"), Vec::new());
    let calls = aggregate.aggr_expr.iter().map(|call| {
        call.clone().transform_down(|part| match part {
            Expr::AggregateFunction(mut call) => {
                // The arguments are computed first, so that the added row cannot make one fail.
                let sorted = call.params.order_by.iter_mut().map(|it| &mut it.expr);
                for value in call
                    .params
                    .args
                    .iter_mut()
                    .chain(sorted)
                    .chain(call.params.filter.as_deref_mut())
                    .filter(|it| it.any_column_refs())
                {
                    let name = marked("argument");
                    own.push(std::mem::replace(value, ident(&name)).alias(name));
                }
                call.params.filter = Some(Box::new(
                    call.params.filter.take().into_iter().fold(ident(&is_real), |real, it| real.and(*it)),
                ));
                Ok(Transformed::new(Expr::AggregateFunction(call), true, TreeNodeRecursion::Jump))
            }
            other => Ok(Transformed::no(other)),
        })
    });
    let calls = calls.map(|it| Ok(it?.data)).collect::<Result<Vec<_>>>()?;
    let real = project(aggregate.input.as_ref().clone(), own.into_iter().chain([lit(true).alias(is_real)]))?;
    let nulls =
        real.schema().fields().iter().map(|it| Ok(lit(ScalarValue::try_new_null(it.data_type())?).alias(it.name())));
    let none = project(LogicalPlanBuilder::empty(true).build()?, nulls.collect::<Result<Vec<_>>>()?)?;
    let all = LogicalPlanBuilder::new(real).union(none)?.build()?;
    Ok(LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(all), Vec::new(), calls)?))
}

pub(super) fn for_datafusion(expr: Expr) -> Result<Expr> {
    let one = |part: Expr| -> Result<Transformed<Expr>> {
        let Some((call, values, probes)) = SubqueryCall::of(&part) else { return Ok(Transformed::no(part)) };
        check(&call.rows, call.question == SubqueryKind::Value)?;
        if !values.iter().zip(&call.parameters).all(|(value, (_, column))| value.try_as_col() == Some(column)) {
            return Err(refused());
        }
        let rows = subquery(call.rows.clone(), outer_references(&call.rows)?);
        let is_aggregated = || call.rows.exists(|node| Ok(matches!(node, LogicalPlan::Aggregate(_))));
        Ok(Transformed::yes(match (call.question, probes) {
            (SubqueryKind::Value, _) if is_aggregated()? => Expr::ScalarSubquery(rows),
            (SubqueryKind::Exists, _) => Expr::Exists(Exists::new(rows, false)),
            (SubqueryKind::Any(Operator::Eq), [probe]) => {
                Expr::InSubquery(InSubquery::new(Box::new(probe.clone()), rows, false))
            }
            _ => return Err(refused()),
        }))
    };
    Ok(expr.transform_up(|part| Ok(one(part)?))?.data)
}

pub(super) fn lateral(left: LogicalPlan, right: LogicalPlan, on: Option<Expr>, is_outer: bool) -> Result<LogicalPlan> {
    let (LogicalPlan::SubqueryAlias(alias), false) =
        (&right, on.as_ref().map(super::call::has_subquery).transpose()?.unwrap_or(false))
    else {
        return Err(refused());
    };
    let rows = super::top_rows::without_limit(&alias.input)?;
    check(&rows, false)?;
    let rows = LogicalPlan::Subquery(subquery(rows, outer_references(&right)?));
    let right = LogicalPlanBuilder::new(rows).alias(alias.alias.clone())?.build()?;
    join(left, right, if is_outer { JoinType::Left } else { JoinType::Inner }, on)
}
