//! Subqueries in a streaming query, which DataFusion's rules turn into joins.
//!
//! Those rules pull a correlated condition up through whatever is above it. That is right only for a few kinds of
//! node, so any other is refused.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, Operator};
use hopgate_types::{Result, SqlError};

use super::call::{SubqueryCall, parameters_of};
use super::join;
use super::lift::subquery;
use super::node::SubqueryKind;

fn refused() -> SqlError {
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
    check(&right, false)?;
    let rows = LogicalPlan::Subquery(subquery(alias.input.as_ref().clone(), outer_references(&right)?));
    let right = datafusion::logical_expr::LogicalPlanBuilder::new(rows).alias(alias.alias.clone())?.build()?;
    join(left, right, if is_outer { JoinType::Left } else { JoinType::Inner }, on)
}
