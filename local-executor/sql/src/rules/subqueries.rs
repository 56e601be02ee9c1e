//! Keeps IN and EXISTS away from the cases that DataFusion 55 turns into the wrong join.
//!
//!     a NOT IN (q) OR b      =>      a <> ALL (q) OR b
//!
//! Its join for IN heeds NULLs only when the IN is a whole condition of WHERE. ANY and ALL heed them
//! everywhere. A correlated EXISTS or IN over an aggregate with no GROUP BY would lose the row that
//! such an aggregate gives for no input, and is refused.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::expr::{InSubquery, SetComparison, SetQuantifier};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator, Subquery};

use crate::SqlError;

pub(super) fn apply(plan: LogicalPlan) -> Result<LogicalPlan> {
    let plan = plan.transform_up_with_subqueries(|node| match node {
        LogicalPlan::Filter(_) => node.map_expressions(condition),
        other => Ok(Transformed::no(other)),
    })?;
    Ok(plan.data)
}

fn condition(expr: Expr) -> Result<Transformed<Expr>> {
    match &expr {
        Expr::BinaryExpr(BinaryExpr { op: Operator::And, .. }) => expr.map_children(condition),
        Expr::InSubquery(it)
            if !it.negated || it.expr.any_column_refs() && it.subquery.outer_ref_columns.is_empty() =>
        {
            check(&it.subquery).map(|()| Transformed::no(expr))
        }
        _ => expr.transform_up(|part| match part {
            Expr::InSubquery(InSubquery { expr, subquery, negated }) => {
                check(&subquery)?;
                let (op, quantifier) =
                    if negated { (Operator::NotEq, SetQuantifier::All) } else { (Operator::Eq, SetQuantifier::Any) };
                Ok(Transformed::yes(Expr::SetComparison(SetComparison { expr, subquery, op, quantifier })))
            }
            Expr::Exists(ref it) => check(&it.subquery).map(|()| Transformed::no(part)),
            Expr::SetComparison(ref it) => check(&it.subquery).map(|()| Transformed::no(part)),
            other => Ok(Transformed::no(other)),
        }),
    }
}

fn check(subquery: &Subquery) -> Result<()> {
    let loses_row = |node: &LogicalPlan| {
        matches!(node, LogicalPlan::Aggregate(it) if matches!(it.group_expr.first(), None | Some(Expr::GroupingSet(_))))
            && !node.all_out_ref_exprs().is_empty()
    };
    if subquery.subquery.exists(|node| Ok(loses_row(node)))? {
        let error = SqlError::unsupported("a correlated EXISTS or IN over an aggregate with no GROUP BY");
        return Err(error.with_hint("Compare with the subquery itself, as in 0 = (SELECT COUNT(*) …).").into());
    }
    Ok(())
}
