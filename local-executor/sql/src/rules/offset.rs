//! Keeps the sort below an OFFSET that has no LIMIT, unless that is the whole query's. DataFusion would drop it, or
//! move a later sort below the OFFSET.
//!
//!     Limit skip=1              Projection
//!       Projection       =>       ForgetOrder
//!         Sort                      Limit skip=1
//!                                     ForgetOrder, which needs its input sorted
//!                                       Sort

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{Limit, LogicalPlan};

use super::forget_order::{hidden, kept_in_order};

pub(super) fn apply(plan: LogicalPlan) -> Result<LogicalPlan> {
    let within = |plan: LogicalPlan| {
        plan.transform_up(|node| match node {
            LogicalPlan::Limit(limit) if limit.fetch.is_none() => on_sort(limit).map(Transformed::yes),
            other => Ok(Transformed::no(other)),
        })
    };
    let inputs = match plan {
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) => {
            plan.map_children(|it| apply(it).map(Transformed::yes))
        }
        _ => plan.map_children(within),
    };
    Ok(inputs?.data)
}

fn on_sort(limit: Limit) -> Result<LogicalPlan> {
    let over = |input: LogicalPlan| Limit { input: Arc::new(input), ..limit.clone() };
    Ok(match limit.input.as_ref().clone() {
        sort @ LogicalPlan::Sort(_) => hidden(LogicalPlan::Limit(over(kept_in_order(sort)))),
        plain @ (LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_)) => {
            plain.map_children(|input| on_sort(over(input)).map(Transformed::yes))?.data
        }
        _ => LogicalPlan::Limit(limit),
    })
}
