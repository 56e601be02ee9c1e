//! Computes once a deterministic call that stands in both a condition and the columns above it.
//!
//!     Projection f(a)               Projection reused
//!       Filter f(a) > 0      =>       Filter reused > 0
//!                                       Projection a, f(a) AS reused
//!
//! The parts of the condition keep their order, and a call under CASE or OR stays where it is, so no call is
//! made for a row that was guarded against it.

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, Projection, ident};
use hopgate_exec::Opaque;
use hopgate_types::call_of;

use crate::Settings;
use crate::functions::CheckedArithmetic;

/// Applies the rule to an optimized batch plan.
pub fn reuse_functions(plan: LogicalPlan, settings: &Settings) -> hopgate_types::Result<LogicalPlan> {
    apply(plan, settings, super::forget_order::hidden)
}

/// Applies the rule. `barrier` keeps later rules from putting the call back into the condition.
pub(super) fn apply(
    plan: LogicalPlan,
    settings: &Settings,
    barrier: fn(LogicalPlan) -> LogicalPlan,
) -> hopgate_types::Result<LogicalPlan> {
    if !settings.is_on("table.optimizer.reuse-user-defined-function.enabled") {
        return Ok(plan);
    }
    let plan = plan.transform_up(|node| {
        let reused = if let LogicalPlan::Projection(it) = &node { reuse(it, barrier)? } else { None };
        Ok(reused.map_or(Transformed::no(node), Transformed::yes))
    })?;
    Ok(plan.data)
}

fn is_worth_it(expr: &Expr) -> bool {
    let reads_only_system_tables = call_of::<CheckedArithmetic>(expr).is_some() || call_of::<Opaque>(expr).is_some();
    matches!(expr, Expr::ScalarFunction(call) if call.name() != "get_field")
        && !reads_only_system_tables
        && !expr.is_volatile()
}

fn replaced(expr: &Expr, by: impl Fn(&Expr) -> Option<Expr>) -> Result<Expr> {
    let replace =
        |part| Ok(by(&part).map_or(Transformed::no(part), |it| Transformed::new(it, true, TreeNodeRecursion::Jump)));
    expr.clone().transform_down(replace).map(|it| it.data)
}

fn columns(schema: &DFSchema) -> Vec<Expr> {
    schema.columns().into_iter().map(Expr::Column).collect()
}

fn reuse(top: &Projection, barrier: fn(LogicalPlan) -> LogicalPlan) -> Result<Option<LogicalPlan>> {
    if !top.expr.iter().any(|it| it.exists(|part| Ok(is_worth_it(part))).unwrap_or(false)) {
        return Ok(None);
    }
    let (mut shown, mut below) = (top.expr.clone(), top.input.as_ref());
    let filter = loop {
        let (input, values) = match below {
            LogicalPlan::Filter(filter) => break filter,
            LogicalPlan::SubqueryAlias(it) => (&it.input, columns(it.input.schema())),
            LogicalPlan::Projection(it) if !it.expr.iter().any(Expr::is_volatile) => (&it.input, it.expr.clone()),
            _ => return Ok(None),
        };
        let value =
            |part: &Expr| Some(values[below.schema().maybe_index_of_column(part.try_as_col()?)?].clone().unalias());
        (shown, below) = (shown.iter().map(|it| replaced(it, value)).collect::<Result<_>>()?, input);
    };
    let has_subquery = |it: &Expr| {
        it.exists(|part| Ok(matches!(part, Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_))))
    };
    if shown.iter().chain([&filter.predicate]).any(|it| has_subquery(it).unwrap_or(true)) {
        return Ok(None);
    }
    let is_shown =
        |call: &Expr| is_worth_it(call) && shown.iter().any(|it| it.exists(|part| Ok(part == call)).unwrap_or(false));

    // A call that the condition has twice is computed below it already.
    let (mut plan, mut known) = (filter.input.as_ref().clone(), Vec::new());
    if let LogicalPlan::Projection(it) = &plan {
        let stays = |call: &Expr| {
            call.column_refs().into_iter().all(|column| it.expr.iter().any(|it| it.try_as_col() == Some(column)))
        };
        let computed = it.expr.iter().map(|it| it.clone().unalias()).zip(columns(&it.schema));
        known.extend(computed.filter(|(call, _)| is_shown(call) && stays(call)));
        plan = if known.is_empty() { plan } else { barrier(plan) };
    }
    let with = |expr: &Expr, known: &[(Expr, Expr)]| {
        replaced(expr, |part| Some(known.iter().find(|it| it.0 == *part)?.1.clone()))
    };
    for condition in split_conjunction(&filter.predicate) {
        let mut computed = columns(plan.schema());
        condition.apply(|part| {
            if is_shown(part) && known.iter().all(|it| it.0 != *part) {
                let name = format!("reused\u{1f}{}", computed.len());
                computed.push(
                    with(part, &known[..known.len() + plan.schema().fields().len() - computed.len()])?.alias(&name),
                );
                known.push((part.clone(), ident(name)));
            }
            Ok(if is_shown(part) || part.short_circuits() {
                TreeNodeRecursion::Jump
            } else {
                TreeNodeRecursion::Continue
            })
        })?;
        if computed.len() > plan.schema().fields().len() {
            plan = barrier(LogicalPlan::Projection(Projection::try_new(computed, Arc::new(plan))?));
        }
        plan = LogicalPlan::Filter(Filter::try_new(with(condition, &known)?, Arc::new(plan))?);
    }
    let named = shown.iter().zip(top.schema.iter());
    let named =
        named.map(|(it, (table, field))| Ok(with(it, &known)?.unalias().alias_qualified(table.cloned(), field.name())));
    (!known.is_empty())
        .then(|| Projection::try_new(named.collect::<Result<_>>()?, Arc::new(plan)).map(LogicalPlan::Projection))
        .transpose()
}
