//! DataFusion's rule of this name, held back at an aggregate that gives a row even for no input.
//!
//!     Filter 1 = 0                      Aggregate COUNT(*)
//!       Aggregate COUNT(*)      =/=>      Filter 1 = 0
//!
//! It moves every condition that reads only keys, and so also one that reads no column at all.
//! It also knows nothing of [`Apply`], below which a condition on the outer row belongs. And it copies a
//! condition on a join's key to the other side, where it could fail on a row that has no partner.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::utils::{conjunction, merge_schema, split_conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, Filter, Join, LogicalPlan};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule, push_down_filter};

use super::can_fail;
use crate::apply::Apply;

#[derive(Debug)]
pub(super) struct PushDownFilter;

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
        } else if let LogicalPlan::Filter(filter) = &plan
            && let Some(apply) = Apply::of(&filter.input)
        {
            let schema = apply.input.schema();
            let can_move = |it: &Expr| {
                !it.is_volatile() && !can_fail(it, schema) && it.column_refs().iter().all(|it| schema.has_column(it))
            };
            let (below, above): (Vec<_>, Vec<_>) =
                split_conjunction_owned(filter.predicate.clone()).into_iter().partition(can_move);
            let Some(below) = conjunction(below) else { return Ok(Transformed::no(plan)) };
            let moved = apply.over(LogicalPlan::Filter(Filter::try_new(below, apply.input.clone().into())?))?;
            Ok(Transformed::yes(match conjunction(above) {
                Some(above) => LogicalPlan::Filter(Filter::try_new(above, moved.into())?),
                None => moved,
            }))
        } else {
            let before = join_within(&plan).cloned().map(|join| (fallible_conditions(&plan, &join), join));
            let moved = push_down_filter::PushDownFilter::new().rewrite(plan, config)?;
            match before.filter(|(written, _)| !written.is_empty()) {
                Some((written, join)) => moved.map_data(|plan| without_copies(plan, &join, &written)),
                None => Ok(moved),
            }
        }
    }
}

fn join_within(plan: &LogicalPlan) -> Option<&Join> {
    match plan {
        LogicalPlan::Filter(filter) => join_within(&filter.input),
        LogicalPlan::Join(join) => Some(join),
        _ => None,
    }
}

/// Those of a join, and of the filters above it.
fn fallible_conditions(mut plan: &LogicalPlan, join: &Join) -> Vec<Expr> {
    let mut all = Vec::from_iter(&join.filter);
    while let LogicalPlan::Filter(filter) = plan {
        all.push(&filter.predicate);
        plan = &filter.input;
    }
    let schema = merge_schema(&[&join.left, &join.right]);
    all.into_iter().flat_map(split_conjunction).filter(|it| can_fail(it, &schema)).cloned().collect()
}

/// Takes out of the new filters below a join what can fail, and is not among the conditions that were `written`.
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
