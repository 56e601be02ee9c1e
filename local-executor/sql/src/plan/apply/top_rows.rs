//! Turns the LIMIT of a LATERAL subquery in a stream into a Top-N, by the columns that it equates with outer ones.
//!
//!     Limit 2                             Filter c.state = s.state
//!       Sort people DESC           =>       Filter number <= 2
//!         Filter c.state = s.state            Window ROW_NUMBER() by c.state in the order people DESC
//!           Scan c                              Scan c

use std::sync::Arc;

use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, ExprFunctionExt, FetchType, LogicalPlan, LogicalPlanBuilder, Operator, SkipType,
    ident, lit,
};
use hopgate_exec::constant;
use hopgate_types::{Result, marked};

use super::streams::refused;
use super::{columns, is_correlated, keep, project, with_sort_keys};

/// The name of a column of the subquery, and the outer value that it must equal.
type Correlation = (String, Expr);

/// The same rows, with the correlated conditions above any LIMIT.
pub(super) fn without_limit(rows: &LogicalPlan) -> Result<LogicalPlan> {
    let limit = match rows {
        LogicalPlan::Projection(it) => return project(without_limit(&it.input)?, it.expr.clone()),
        LogicalPlan::Limit(limit) => limit,
        _ => return Ok(rows.clone()),
    };
    let fetch = limit.fetch.as_deref().map(constant).transpose()?.flatten();
    let limit = datafusion::logical_expr::Limit { fetch: fetch.map(|it| Box::new(lit(it))), ..limit.clone() };
    let (SkipType::Literal(0), FetchType::Literal(Some(most))) = (limit.get_skip_type()?, limit.get_fetch_type()?)
    else {
        return Err(refused());
    };
    let (input, order) = with_sort_keys(limit.input.as_ref().clone())?;
    if order.is_empty() || order.iter().any(|it| it.expr.contains_outer()) {
        return Err(refused());
    }
    let ((input, correlations), number) = (uncorrelated(&input)?, marked("row_number"));
    let keys = correlations.iter().map(|(name, _)| ident(name)).collect();
    let numbered = LogicalPlanBuilder::new(input).window([row_number()
        .partition_by(keys)
        .order_by(order)
        .build()?
        .alias(&number)])?;
    let top = numbered.filter(ident(number).lt_eq(lit(most as u64)))?.build()?;
    project(keep(top, conjunction(correlations.into_iter().map(|(name, outer)| ident(name).eq(outer))))?, columns(rows))
}

/// The rows for all outer values, with one more column for each correlation.
fn uncorrelated(rows: &LogicalPlan) -> Result<(LogicalPlan, Vec<Correlation>)> {
    let names = |correlations: &[Correlation]| correlations.iter().map(|(name, _)| ident(name)).collect::<Vec<_>>();
    match rows {
        _ if !is_correlated(rows)? => Ok((rows.clone(), Vec::new())),
        LogicalPlan::Filter(filter) => {
            let ((input, mut correlations), mut plain, mut keys) =
                (uncorrelated(&filter.input)?, Vec::new(), Vec::new());
            for condition in split_conjunction(&filter.predicate) {
                let (own, outer) = match condition {
                    _ if !condition.contains_outer() => {
                        plain.push(condition.clone());
                        continue;
                    }
                    Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => {
                        if left.contains_outer() {
                            (right, left)
                        } else {
                            (left, right)
                        }
                    }
                    _ => return Err(refused()),
                };
                if own.contains_outer() || outer.any_column_refs() {
                    return Err(refused());
                }
                let name = marked("key");
                keys.push(own.as_ref().clone().alias(&name));
                correlations.push((name, outer.as_ref().clone()));
            }
            let values = [columns(&input), keys].concat();
            Ok((project(keep(input, conjunction(plain))?, values)?, correlations))
        }
        _ if rows.contains_outer_reference() => Err(refused()),
        LogicalPlan::Projection(it) => {
            let (input, correlations) = uncorrelated(&it.input)?;
            Ok((project(input, [it.expr.clone(), names(&correlations)].concat())?, correlations))
        }
        LogicalPlan::Aggregate(it) if !matches!(it.group_expr.first(), None | Some(Expr::GroupingSet(_))) => {
            let (input, correlations) = uncorrelated(&it.input)?;
            let keys = [it.group_expr.clone(), names(&correlations)].concat();
            Ok((LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(input), keys, it.aggr_expr.clone())?), correlations))
        }
        _ => Err(refused()),
    }
}
