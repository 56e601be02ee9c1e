//! Function revisions, which record the meaning of each function that a stored result was computed with.
//!
//! When a function is corrected its revision is raised, and whatever stored its results is computed again.

use std::collections::BTreeMap;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use hopgate_exec::DatePart;
use hopgate_exec::function::ScalarFunctionImpl;
use hopgate_types::Result;

use super::user::UserFunction;

/// The current revision of each function that is past its first.
pub type Revisions = BTreeMap<String, u32>;

/// The revisions of the functions in a plan. The plan must come from the binder, since analysis folds calls away.
pub fn revisions_in(plan: &LogicalPlan) -> Result<Revisions> {
    let mut revisions = Revisions::new();
    plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expr| add_revisions(expr, &mut revisions).map(|()| TreeNodeRecursion::Continue))
    })?;
    Ok(revisions)
}

pub(crate) fn add_revisions(expr: &Expr, revisions: &mut Revisions) -> datafusion::error::Result<()> {
    let visited = expr.apply(|part| {
        if let Expr::ScalarFunction(call) = part {
            let function = call.func.inner();
            revisions.extend(function.downcast_ref::<UserFunction>().into_iter().flat_map(|it| it.revisions.clone()));
            let revision = match (function.downcast_ref::<ScalarFunctionImpl>(), function.downcast_ref::<DatePart>()) {
                (Some(own), _) => own.definition.revision,
                (_, Some(DatePart::WholeEpoch)) => 2,
                _ => 1,
            };
            revisions.extend((revision > 1).then(|| (call.name().to_owned(), revision)));
        }
        Ok(TreeNodeRecursion::Continue)
    });
    visited.map(drop)
}
