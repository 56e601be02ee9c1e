//! DataFusion's elimination of common subexpressions, but not in a plan in which two OVER calls have become the same.
//! It would move such a call into a projection, where it cannot be computed.

use std::collections::HashSet;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub(super) struct CommonSubexpressions;

impl OptimizerRule for CommonSubexpressions {
    fn name(&self) -> &str {
        "common_sub_expression_eliminate"
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let mut calls = HashSet::new();
        let repeats = plan.exists(|node| {
            let LogicalPlan::Window(window) = node else { return Ok(false) };
            Ok(window.window_expr.iter().any(|call| !calls.insert(call.clone().unalias_nested().data)))
        })?;
        if repeats { Ok(Transformed::no(plan)) } else { CommonSubexprEliminate::new().rewrite(plan, config) }
    }
}
