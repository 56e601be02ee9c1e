//! Rewrites each aggregate of a statement that a projection can answer, and reports a decision for every candidate.
//!
//! Start with [`rewrite`]. For each candidate, `join_matching` finds its dimensions among the query's joins, and
//! `matching` checks that the slices can answer the shape that is left, with the `derivation` of each partial
//! aggregate. That gives a `fit`. `coverage` decides which rows come from slices, the tail and the base table, and the
//! `choice` goes to the cheapest candidate. `assemble` builds the plan over its `parts`. `window_slicing` uses the same
//! steps to speed up overlapping windows with no projection.

mod assemble;
mod choice;
mod coverage;
mod decision;
mod derivation;
mod fit;
mod implication;
mod join_matching;
mod matching;
mod parts;
mod requested_times;
mod stored_view;
mod unbound_table;
mod window_slicing;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::{Aggregate, LogicalPlan};
use hopgate_exec::{Runtime, block_while_wanted};
use hopgate_sql::{Consistency, Settings};
use hopgate_tables::TableView;
use hopgate_types::time::{Nanos, Zone};
use hopgate_types::{Notice, Result};
use uuid::Uuid;

pub(crate) use assemble::assemble;
pub(crate) use choice::{Chooser, Offer, SlicePart, SliceSource};
pub(crate) use coverage::{AccessMode, Candidate};
pub use decision::{Decision, Reason};
pub(crate) use decision::{Refusal, decline, shown};
pub(crate) use fit::{ProjectionFit, aggregated_tables};
pub(crate) use implication::implied;
pub(crate) use matching::Match;
pub(crate) use requested_times::RequestedTimes;
pub(crate) use stored_view::{RollUp, StoredView};
pub(crate) use unbound_table::scan;
pub use unbound_table::{TableTraits, UnboundTable, estimate_rows};
pub use window_slicing::slice_windows;

use crate::{BaseSnapshot, Projection, ProjectionProgress};

/// A table as one statement sees it.
#[derive(Debug)]
pub struct PinnedTable {
    /// The projections whose only table or fact table it is.
    pub projections: Vec<PinnedProjection>,
    pub base: BaseSnapshot,
}

/// A projection as one statement sees it. Its progress was read before any of its tables, so it is ahead of none.
#[derive(Debug)]
pub struct PinnedProjection {
    pub projection: Arc<Projection>,
    pub progress: ProjectionProgress,
    /// A view of each of [`Projection::dimensions`].
    pub dimensions: Vec<TableView>,
    pub(crate) _reading: Arc<()>,
}

#[derive(Debug)]
pub struct RewrittenPlan {
    pub plan: LogicalPlan,
    /// One decision for each aggregate and candidate projection.
    pub decisions: Vec<Decision>,
    /// For each aggregate that no projection answers, the candidate that came nearest.
    pub fallbacks: Vec<Decision>,
    pub used: Vec<Arc<Projection>>,
    pub warning: Option<Notice>,
    /// The original plan, if projections are used and it gives the same answer without them.
    pub plain: Option<LogicalPlan>,
}

/// Rewrites an analyzed plan to use projections. Those that it selects from by name are used even without `consider`.
pub fn rewrite(
    runtime: &Runtime,
    plan: LogicalPlan,
    tables: &HashMap<Uuid, PinnedTable>,
    settings: &Settings,
    consider: bool,
    now: Nanos,
) -> Result<RewrittenPlan> {
    let sources = UnboundTable::all_in(&plan)?;
    let mut rewriter = Rewriter {
        runtime,
        tables,
        settings,
        consider,
        now,
        decisions: Vec::new(),
        fallbacks: Vec::new(),
        used: Vec::new(),
        is_outdated: false,
    };
    let materialization = &settings.materialization;
    let is_optional = consider && !materialization.required && materialization.consistency != Consistency::Archive;
    let plain = (is_optional && sources.iter().all(|source| source.via.is_none())).then(|| plan.clone());
    let plan = if consider || sources.iter().any(|source| source.via.is_some()) {
        plan.transform_up_with_subqueries(|node| match &node {
            LogicalPlan::Aggregate(aggregate) => {
                Ok(rewriter.aggregate(aggregate)?.map_or(Transformed::no(node), Transformed::yes))
            }
            _ => Ok(Transformed::no(node)),
        })?
    } else {
        Transformed::no(plan)
    };
    let Rewriter { mut decisions, mut fallbacks, used, is_outdated, .. } = rewriter;
    if consider && decisions.is_empty() && !sources.is_empty() {
        let candidates =
            sources.iter().filter_map(|source| tables.get(&source.table)).flat_map(|table| &table.projections);
        let mismatch =
            Decision::new(Reason::ShapeMismatch, "The query has no aggregate directly over the projection's table.");
        decisions =
            candidates.map(|it| Decision { projection: Some(it.projection.name()), ..mismatch.clone() }).collect();
        decisions.dedup();
        if decisions.is_empty() {
            let none = Decision::new(Reason::NoProjection, "No table that the query reads has a projection.");
            decisions.push(
                none.with_hint("Run CREATE PROJECTION name AS SELECT …, or mark the subquery with the sub-query hint."),
            );
        }
        fallbacks.extend(decisions.first().cloned());
    }
    let warning = is_outdated.then(|| {
        let (what, detail) = if used.iter().any(|it| !it.dimensions.is_empty()) {
            (" or to their dimensions", " It keeps the dimensions as they were then.")
        } else {
            ("", "")
        };
        Notice {
            detail: Some(format!("A slice is not computed again once any of its rows has expired.{detail}")),
            ..Notice::warning(format!("the answer may lack changes that were made to the rows of expired slices{what}"))
        }
    });
    Ok(RewrittenPlan {
        plan: plan.data,
        decisions,
        fallbacks,
        plain: plain.filter(|_| !used.is_empty()),
        used,
        warning,
    })
}

struct Rewriter<'a> {
    runtime: &'a Runtime,
    tables: &'a HashMap<Uuid, PinnedTable>,
    settings: &'a Settings,
    consider: bool,
    now: Nanos,
    decisions: Vec<Decision>,
    fallbacks: Vec<Decision>,
    used: Vec<Arc<Projection>>,
    is_outdated: bool,
}

impl<'a> Rewriter<'a> {
    fn aggregate(&mut self, aggregate: &Aggregate) -> Result<Option<LogicalPlan>> {
        let (mut fitting, mut fits, mut misfits) = (Vec::new(), Vec::new(), Vec::new());
        for (candidate, access) in self.candidates(aggregate)? {
            match ProjectionFit::new(aggregate, candidate.projection, self.zone_of(candidate, access), &[]) {
                Ok(fit) => {
                    fitting.push((candidate, access));
                    fits.push((&**candidate.projection, fit));
                }
                Err(refusal) => misfits.push(candidate.declined(refusal, access)?),
            }
        }
        ProjectionFit::link(&mut fits, &[]);
        let offers = fitting.into_iter().zip(&fits);
        let offers = offers.map(|((candidate, access), (_, fit))| Offer {
            candidate,
            access,
            fit,
            asked: fit.matched.asked.clone(),
        });
        let offers = self.fullest(offers.collect());
        let chooser = Chooser { offers: &offers, values: &[], now: self.now };
        let (choice, mut decisions) = block_while_wanted(chooser.choose(self.runtime))??;
        decisions.extend(misfits);
        let Some(choice) = choice else {
            self.fallbacks.extend(decisions.iter().rev().max_by_key(|decision| decision.reason).cloned());
            self.decisions.extend(decisions);
            return Ok(None);
        };
        self.decisions.extend(choice.decisions().chain(decisions));
        self.used.extend(choice.used.iter().cloned());
        self.is_outdated |= choice.coverage.is_outdated;
        let offer = &offers[choice.offer];
        let plans = offer.plans(choice.into_parts(), self.zone_of(offer.candidate, offer.access))?;
        assemble(aggregate, &offer.fit.matched, plans).map(Some)
    }

    fn zone_of<'b>(&'b self, candidate: Candidate<'b>, access: AccessMode<'_>) -> &'b Zone {
        if matches!(access, AccessMode::ByName) { &candidate.projection.definition.zone } else { &self.settings.zone }
    }

    /// Projections differ in how many expired rows they keep, and an `archive` answer must not depend on which is
    /// cheapest. So only those that keep the most stay on offer.
    fn fullest<'b>(&mut self, mut offers: Vec<Offer<'b>>) -> Vec<Offer<'b>> {
        if self.settings.materialization.consistency == Consistency::Archive {
            let archived = |offer: &Offer<'_>| offer.candidate.archived_from(&offer.asked);
            let fullest = offers.iter().map(archived).min();
            let is_lesser =
                |it: &mut Offer<'_>| Some(archived(it)) > fullest && matches!(it.access, AccessMode::Rewrite(_));
            self.decisions.extend(offers.extract_if(.., is_lesser).map(|it| Decision {
                projection: Some(it.candidate.projection.name()),
                ..Decision::new(Reason::OutOfRetention, "Another projection keeps more of the rows that have expired.")
            }));
        }
        offers
    }

    fn candidates(&self, aggregate: &Aggregate) -> Result<Vec<(Candidate<'a>, AccessMode<'a>)>> {
        let (tables, settings, consider) = (self.tables, self.settings, self.consider);
        let pinned =
            aggregated_tables(aggregate)?.into_iter().filter_map(|(table, via)| Some((tables.get(&table)?, via)));
        let candidates = pinned.flat_map(|(table, via)| {
            let access =
                if via.is_some() { AccessMode::ByName } else { AccessMode::Rewrite(&settings.materialization) };
            let eligible =
                table.projections.iter().filter(move |it| via.map_or(consider, |via| via == it.projection.id));
            eligible.map(move |it| (it.candidate(&table.base), access))
        });
        Ok(candidates.collect())
    }
}
