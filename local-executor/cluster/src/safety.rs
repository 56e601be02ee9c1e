//! Operators that DataFusion gets right only when one process runs all of their partitions.
//!
//! A task has only some of a stage's partitions, and Ballista plans each stage again. So a gateway runs locally the
//! plans that are known to go wrong, and a worker refuses any such operator that still reaches it.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::JoinType;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, PartitionMode};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, replace_children_if_necessary};
use hopgate_sql::ForgetOrderExec;
use hopgate_types::{Result, SqlState};

/// Whether a join tracks which left rows have matched. Each task would have all of the left side but only some of the
/// right, so tasks would disagree on the unmatched rows.
fn tracks_left(join: &JoinType) -> bool {
    use JoinType::{Inner, Right, RightAnti, RightMark, RightSemi};
    !matches!(join, Inner | Right | RightSemi | RightAnti | RightMark)
}

/// Why a plan with this operator cannot be distributed, worded to follow "because".
pub(crate) fn of_plan(operator: &dyn ExecutionPlan) -> Option<&'static str> {
    match (operator.downcast_ref::<NestedLoopJoinExec>(), operator.downcast_ref::<HashJoinExec>()) {
        (Some(join), _) if tracks_left(join.join_type()) => Some("it has an outer, semi or anti join with no equality"),
        (_, Some(join)) if join.null_aware => Some("it has NOT IN over values that may be NULL"),
        _ => None,
    }
}

/// Why one task cannot run this operator. Ballista should have turned such operators into shuffles.
pub(crate) fn of_task(operator: &dyn ExecutionPlan) -> Option<&'static str> {
    let is_broadcast =
        |it: &HashJoinExec| *it.partition_mode() != PartitionMode::Partitioned && tracks_left(it.join_type());
    let needs_all = operator.is::<RepartitionExec>() || operator.downcast_ref().is_some_and(is_broadcast);
    of_plan(operator).or(needs_all.then_some("a task would need the rows of the others"))
}

pub(crate) fn check(plan: &dyn ExecutionPlan, objection: fn(&dyn ExecutionPlan) -> Option<&'static str>) -> Result<()> {
    match objection(plan) {
        Some(reason) => Err(SqlState::FeatureNotSupported.error(reason)),
        None => plan.children().into_iter().try_for_each(|child| check(child.as_ref(), objection)),
    }
}

/// Hides the statistics below each COUNT(DISTINCT). Ballista would answer the count from them, though after a filter
/// they are only estimates.
pub(crate) fn hide_statistics(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let plan = plan.transform_up(|node| match node.downcast_ref::<AggregateExec>() {
        Some(it)
            if it.group_expr().is_empty()
                && it.aggr_expr().iter().any(|call| call.is_distinct())
                && it.mode().input_mode() == AggregateInputMode::Raw =>
        {
            let input = ForgetOrderExec::over(it.input().clone());
            replace_children_if_necessary(node, vec![input]).map(Transformed::yes)
        }
        _ => Ok(Transformed::no(node)),
    })?;
    Ok(plan.data)
}
