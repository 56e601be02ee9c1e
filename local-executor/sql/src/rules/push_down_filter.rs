//! DataFusion's rule of this name, held back at an aggregate that gives a row even for no input.
//!
//!     Filter 1 = 0                      Aggregate COUNT(*)
//!       Aggregate COUNT(*)      =/=>      Filter 1 = 0
//!
//! It moves every condition that reads only keys, and so also one that reads no column at all.

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule, push_down_filter};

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
        } else {
            push_down_filter::PushDownFilter::new().rewrite(plan, config)
        }
    }
}
