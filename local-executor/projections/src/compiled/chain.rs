//! Chains: an aggregate with the operators of one input that stand right above it.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Aggregate, LogicalPlan};
use hopgate_types::Result;

fn is_link(node: &LogicalPlan) -> bool {
    use LogicalPlan::{Aggregate, Filter, Limit, Projection, Sort, SubqueryAlias};
    matches!(node, Aggregate(_) | Filter(_) | Limit(_) | Projection(_) | Sort(_) | SubqueryAlias(_))
        && node.apply_subqueries(|_| Ok(TreeNodeRecursion::Stop)).is_ok_and(|it| it == TreeNodeRecursion::Continue)
}

/// The lowest aggregate of the chain that `plan` begins with.
pub(super) fn lowest_aggregate(plan: &LogicalPlan) -> Option<&Aggregate> {
    let own = if let LogicalPlan::Aggregate(aggregate) = plan { Some(aggregate) } else { None };
    is_link(plan).then(|| lowest_aggregate(plan.inputs()[0]).or(own)).flatten()
}

/// The chain with another plan, of the same columns, in the place of its lowest aggregate.
pub(super) fn with_lowest_aggregate(
    chain: &LogicalPlan,
    replace: &mut impl FnMut(&Aggregate) -> Result<LogicalPlan>,
) -> Result<LogicalPlan> {
    match chain {
        LogicalPlan::Aggregate(lowest) if lowest_aggregate(&lowest.input).is_none() => replace(lowest),
        _ => Ok(chain.clone().map_children(|it| Ok(Transformed::yes(with_lowest_aggregate(&it, replace)?)))?.data),
    }
}
