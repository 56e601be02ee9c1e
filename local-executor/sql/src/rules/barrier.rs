//! A security barrier: the edge of a view whose reader may not see the rows that it leaves out.
//!
//! A condition that can fail stays above the barrier, or its error could reveal such a row. The barrier is an alias
//! with a name that no user can write, so that projection matching sees through it.

use datafusion::common::TableReference;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use hopgate_types::Result;

const NAME: &str = "view\u{1f}0";

pub fn behind_barrier(view: LogicalPlan) -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::new(view).alias(TableReference::bare(NAME))?.build()?)
}

pub fn is_barrier(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::SubqueryAlias(it) if it.alias.table() == NAME)
}
