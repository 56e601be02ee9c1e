//! DataFusion's rule of this name, held back at an aggregate that gives a row even for no input.
//!
//!     Filter 1 = 0                      Aggregate COUNT(*)
//!       Aggregate COUNT(*)      =/=>      Filter 1 = 0
//!
//! It moves every condition that reads only keys, and so also one that reads no column at all.
//! It also knows nothing of [`Apply`] and of barriers, which only conditions that cannot fail may pass. And it copies a
//! condition on a join's key to the other side, where it could fail on a row that has no partner.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::utils::{conjunction, merge_schema, split_conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, Filter, Join, LogicalPlan};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule, push_down_filter};
use hopgate_exec::can_fail;
use hopgate_exec::function::refusing_untyped_arguments;

use super::barrier::is_barrier;
use crate::plan::Apply;

#[derive(Debug)]
pub(super) struct PushDownFilter;

fn moved(plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
    refusing_untyped_arguments(|| push_down_filter::PushDownFilter::new().rewrite(plan, config))
}

fn is_global_aggregate(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Filter(filter) => is_global_aggregate(&filter.input),
        LogicalPlan::Aggregate(aggregate) => matches!(aggregate.group_expr.first(), None | Some(Expr::GroupingSet(_))),
        _ => false,
    }
}

impl OptimizerRule for PushDownFilter {
    fn name(&self) -> &str {
        "push_down_filter"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        if is_global_aggregate(&plan) {
            Ok(Transformed::no(plan))
        } else if let Some((conditions, node)) = filters_above(&plan)
            && (Apply::of(node).is_some()
                || is_barrier(node) && conditions.iter().any(|it| can_fail(it, node.schema())))
        {
            let apply = Apply::of(node);
            let schema = apply.map_or(node.schema(), |apply| apply.input.schema());
            let can_move = |it: &Expr| {
                !it.is_volatile() && !can_fail(it, schema) && it.column_refs().iter().all(|it| schema.has_column(it))
            };
            let (below, above): (Vec<_>, Vec<_>) = conditions.into_iter().partition(can_move);
            let Some(below) = conjunction(below) else { return Ok(Transformed::no(plan)) };
            let filtered = |condition, input: &LogicalPlan| {
                Filter::try_new(condition, input.clone().into()).map(LogicalPlan::Filter)
            };
            let moved = match apply {
                Some(apply) => apply.over(filtered(below, &apply.input)?)?,
                None => self.rewrite(filtered(below, node)?, config)?.data,
            };
            Ok(Transformed::yes(conjunction(above).map_or(Ok(moved.clone()), |above| filtered(above, &moved))?))
        } else {
            let before = join_within(&plan).cloned().map(|join| (fallible_conditions(&plan, &join), join));
            let moved = moved(plan, config)?;
            match before.filter(|(written, _)| !written.is_empty()) {
                Some((written, join)) => moved.map_data(|plan| without_copies(plan, &join, &written)),
                None => Ok(moved),
            }
        }
    }
}

/// The conditions of some filters, the lowest first, and the node below them.
fn filters_above(plan: &LogicalPlan) -> Option<(Vec<Expr>, &LogicalPlan)> {
    let LogicalPlan::Filter(filter) = plan else { return None };
    let (mut conditions, node) = filters_above(&filter.input).unwrap_or((Vec::new(), &filter.input));
    conditions.extend(split_conjunction_owned(filter.predicate.clone()));
    Some((conditions, node))
}

fn join_within(plan: &LogicalPlan) -> Option<&Join> {
    match plan {
        LogicalPlan::Filter(filter) => join_within(&filter.input),
        LogicalPlan::Join(join) => Some(join),
        _ => None,
    }
}

/// The conditions that can fail, of a join and of the filters above it.
fn fallible_conditions(mut plan: &LogicalPlan, join: &Join) -> Vec<Expr> {
    let mut all = Vec::from_iter(&join.filter);
    while let LogicalPlan::Filter(filter) = plan {
        all.push(&filter.predicate);
        plan = &filter.input;
    }
    let schema = merge_schema(&[&join.left, &join.right]);
    all.into_iter().flat_map(split_conjunction).filter(|it| can_fail(it, &schema)).cloned().collect()
}

/// Removes from the new filters below a join each condition that can fail and is not among those `written`.
fn without_copies(plan: LogicalPlan, before: &Join, written: &[Expr]) -> Result<LogicalPlan> {
    let LogicalPlan::Join(mut join) = plan else {
        return Ok(plan.map_children(|join| without_copies(join, before, written).map(Transformed::yes))?.data);
    };
    for (side, was) in [(&mut join.left, &before.left), (&mut join.right, &before.right)] {
        if let LogicalPlan::Filter(new) = side.as_ref()
            && Arc::ptr_eq(&new.input, was)
        {
            let is_kept = |it: &&Expr| written.contains(it) || !can_fail(it, was.schema());
            *side = match conjunction(split_conjunction(&new.predicate).into_iter().filter(is_kept).cloned()) {
                Some(kept) => Arc::new(LogicalPlan::Filter(Filter::try_new(kept, was.clone())?)),
                None => was.clone(),
            };
        }
    }
    Ok(LogicalPlan::Join(join))
}
