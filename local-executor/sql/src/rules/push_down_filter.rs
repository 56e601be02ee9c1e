//! DataFusion's rule of this name, held back at an aggregate that gives a row even for no input.
//!
//!     Filter 1 = 0                      Aggregate COUNT(*)
//!       Aggregate COUNT(*)      =/=>      Filter 1 = 0
//!
//! It moves every condition that reads only keys, and so also one that reads no column at all.
//! It also knows nothing of [`Apply`], below which a condition on the outer row belongs.

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, Filter, LogicalPlan};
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
            push_down_filter::PushDownFilter::new().rewrite(plan, config)
        }
    }
}
