//! Builds the plan that takes an aggregate's place.
//!
//!                                 Projection  finish each aggregate, under its old name
//!     Aggregate                     Aggregate  merge the partial aggregates
//!       Filter                        Filter, Join
//!         Window            =>          Window  over the slices' starts
//!           Filter                        Union
//!             Scan                          stored slices
//!                                           slices of the tail, made on the spot
//!                                           slices of the base table, made on the spot
//!
//! A HOP of many steps is merged in two rounds: slices into shorter windows, and those into the HOP's windows.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, TableReference};
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, LogicalPlanBuilder, Projection, Union, lit};
use hopgate_exec::{Window, WindowSpec};
use hopgate_types::Result;

use super::matching::Match;
use crate::definition::{Padding, SLICES, START, SliceLayout, column, filtered};

/// Builds the replacement for `original`. Each of `parts` produces slices with the columns that `matched` needs. There
/// is at least one.
pub(crate) fn assemble(original: &Aggregate, matched: &Match, mut parts: Vec<LogicalPlan>) -> Result<LogicalPlan> {
    let slices = &matched.slices;
    let mut plan = match parts.len() {
        1 => parts.swap_remove(0),
        _ => {
            let union = Union::try_new_with_loose_types(parts.into_iter().map(Arc::new).collect())?;
            LogicalPlanBuilder::new(LogicalPlan::Union(union)).alias(TableReference::bare(SLICES))?.build()?
        }
    };
    if let Some((spec, time)) = &matched.window {
        let (mut spec, mut time) = (*spec, time.clone());
        if let Some((shorter, tiling)) = spec.in_two_rounds().filter(|_| gains_by_two_rounds(slices, matched, spec)) {
            let [start, _] = Window::bounds();
            plan = slices.merged_by(Window::new(plan, time, shorter)?.into_plan(), start, &matched.columns)?;
            (spec, time) = (tiling, column(START));
        }
        plan = Window::new(plan, time, spec)?.narrowed(&matched.late_filter).into_plan();
    }
    if let Some(Padding { marker }) = &matched.padding {
        let own = plan.schema().columns().into_iter().map(Expr::Column);
        let marker = lit(true).alias_qualified(marker.relation.clone(), &marker.name);
        plan = LogicalPlanBuilder::new(plan).project(own.chain([marker]))?.build()?;
    }
    for join in &matched.joins {
        plan = LogicalPlanBuilder::new(plan)
            .join_on(join.plan.clone(), join.kind, [join.on.clone().unwrap_or(lit(true))])?
            .build()?;
    }
    let plan = filtered(plan, matched.late_filter.clone())?;

    let (mut keys, mut merges) = (NamedExprs::new("group"), NamedExprs::new("merged"));
    let groups = matched.groups.iter().zip(&original.group_expr).map(|(group, original)| match (group, original) {
        // Two keys that differ must stay apart even if they are rewritten to the same expression.
        (Expr::GroupingSet(_), Expr::GroupingSet(_)) => {
            let mut originals = Vec::new();
            original.apply_children(|key| {
                originals.push(key);
                Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
            })?;
            let mut originals = originals.into_iter();
            let named = group
                .clone()
                .map_children(|key| Ok(Transformed::yes(key.alias(keys.name(originals.next().unwrap_or(original))))));
            named.map(|it| it.data)
        }
        _ => Ok(group.clone().alias(keys.name(original))),
    });
    let groups = groups.collect::<Result<Vec<_>, _>>()?;
    let finished = matched.aggregates.iter().map(|(parts, finish)| {
        let mut merged: Vec<_> =
            parts.iter().map(|merge| Expr::Column(Column::new_unqualified(merges.name(merge)))).collect();
        match finish {
            Some(finish) => finish.apply(merged),
            None => merged.swap_remove(0),
        }
    });
    let finished: Vec<_> = finished.collect();
    let merged = Aggregate::try_new(Arc::new(plan), groups, merges.into_aliases())?;

    let key_columns = merged.schema.columns().into_iter().take(merged.schema.fields().len() - merged.aggr_expr.len());
    let outputs = key_columns.map(Expr::Column).chain(finished).zip(original.schema.iter());
    let outputs = outputs.map(|(value, (qualifier, field))| value.alias_qualified(qualifier.cloned(), field.name()));
    Ok(LogicalPlan::Projection(Projection::try_new(outputs.collect(), Arc::new(LogicalPlan::Aggregate(merged)))?))
}

fn gains_by_two_rounds(slices: &SliceLayout, matched: &Match, spec: WindowSpec) -> bool {
    let shrinks = matched.columns.partials.iter().all(|index| !slices.partials[*index].keeps_values());
    shrinks && matched.columns.start && matched.start_is_for_window && !Window::is_single(spec, &matched.late_filter)
}

/// Gives each distinct expression a name of its own.
struct NamedExprs<'a> {
    prefix: &'static str,
    seen: Vec<&'a Expr>,
}

impl<'a> NamedExprs<'a> {
    fn new(prefix: &'static str) -> Self {
        Self { prefix, seen: Vec::new() }
    }

    fn name(&mut self, expr: &'a Expr) -> String {
        let index = self.seen.iter().position(|seen| *seen == expr).unwrap_or_else(|| {
            self.seen.push(expr);
            self.seen.len() - 1
        });
        format!("{}_{}", self.prefix, index + 1)
    }

    fn into_aliases(mut self) -> Vec<Expr> {
        self.seen.clone().into_iter().map(|expr| expr.clone().alias(self.name(expr))).collect()
    }
}
