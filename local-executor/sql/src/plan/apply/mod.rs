//! Subqueries, under any correlation.
//!
//! The binder leaves a [`SubqueryCall`] in an expression. [`lift`] takes it out into an [`Apply`] node, which
//! numbers the different values of the outer columns that the subquery reads: its *domain*. The subquery is
//! rewritten to give its rows for the whole domain at once, each with its number, and runs a single time.
//!
//!     SELECT (SELECT COUNT(*) FROM b WHERE b.x < a.x) FROM a
//!
//!     Apply [a.x]
//!       Scan a
//!       Aggregate COUNT(*) by number
//!         Join b.x < domain.x
//!           Domain (number, x)
//!           Scan b
//!
//! The method is that of Neumann and Kemper, "Unnesting Arbitrary Queries". A plain EXISTS or IN in WHERE becomes a
//! semi-join instead.

mod answers;
mod call;
mod decorrelate;
mod domain;
mod exec;
mod lift;
mod node;
mod streams;
mod top_rows;

use std::sync::Arc;

use datafusion::common::NullEquality;
use datafusion::logical_expr::{Expr, Join, JoinConstraint, JoinType, LogicalPlan, Projection, lit};
use hopgate_types::Result;

pub(crate) use call::{SubqueryCall, has_subquery, reads_columns_of};
pub(crate) use decorrelate::{is_correlated, with_sort_keys};
pub(crate) use exec::ApplyPlanner;
pub(crate) use lift::{Lifting, filter, join_on_subqueries, lateral, lift, lift_deferred};
pub(crate) use node::{Apply, SubqueryKind};

pub(crate) fn join(left: LogicalPlan, right: LogicalPlan, kind: JoinType, on: Option<Expr>) -> Result<LogicalPlan> {
    let (left, right, on) =
        (Arc::new(left), Arc::new(right), on.or_else(|| (kind != JoinType::Inner).then(|| lit(true))));
    Ok(LogicalPlan::Join(Join::try_new(
        left,
        right,
        Vec::new(),
        on,
        kind,
        JoinConstraint::On,
        NullEquality::NullEqualsNothing,
        false,
    )?))
}

pub(crate) fn columns(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

pub(crate) fn project(input: LogicalPlan, values: impl IntoIterator<Item = Expr>) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Projection(Projection::try_new(values.into_iter().collect(), Arc::new(input))?))
}

fn keep(input: LogicalPlan, condition: Option<Expr>) -> Result<LogicalPlan> {
    let Some(condition) = condition else { return Ok(input) };
    Ok(LogicalPlan::Filter(datafusion::logical_expr::Filter::try_new(condition, Arc::new(input))?))
}
