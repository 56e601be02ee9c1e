//! Rewrites each aggregate of a statement that a projection can answer, and reports a decision for every candidate.
//!
//! Start with [`rewrite`]. For each candidate, `join_matching` finds its dimensions among the query's joins, `matching`
//! checks that the slices can answer the shape that is left, and
//! `coverage` decides which rows come from slices, the tail and the base table. `assemble` builds the plan for the
//! cheapest candidate. `window_slicing` uses the same steps to speed up overlapping windows with no projection.

mod assemble;
mod coverage;
mod decision;
mod implication;
mod join_matching;
mod matching;
mod unbound_table;
mod window_slicing;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Aggregate, LogicalPlan};
use hopgate_exec::{Runtime, block_while_wanted};
use hopgate_sql::{Consistency, Settings};
use hopgate_tables::TableView;
use hopgate_types::time::{Nanos, describe_duration};
use hopgate_types::{Name, Notice, Result};
use uuid::Uuid;

pub(crate) use assemble::assemble;
pub(crate) use coverage::{AccessMode, Candidate};
pub use decision::{Decision, Reason};
pub(crate) use decision::{Refusal, decline, shown};
pub(crate) use implication::implied;
pub(crate) use join_matching::AlignedQuery;
pub(crate) use matching::{Match, RequestedTimes};
pub(crate) use unbound_table::scan;
pub use unbound_table::{TableTraits, UnboundTable, estimate_rows};
pub use window_slicing::slice_windows;

use crate::definition::{JoinGraph, ShapeDepth};
use crate::{BaseSnapshot, Projection, ProjectionProgress};
use coverage::Coverage;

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
        decisions = candidates
            .map(|it| Decision { projection: Some(it.projection.name.clone()), ..mismatch.clone() })
            .collect();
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

/// A candidate that could answer.
struct UsableCandidate<'a> {
    candidate: Candidate<'a>,
    query: AlignedQuery<'a>,
    matched: Match,
    coverage: Coverage,
}

/// The decision to report for a projection that is not used. One that is selected from by name has to answer.
fn declined(refusal: Refusal, projection: Option<Name>, access: AccessMode<'_>) -> Result<Decision> {
    match (refusal, access) {
        (Refusal::Broken(error), _) => Err(error),
        (Refusal::Declined(decision), AccessMode::ByName) => Err(Decision { projection, ..decision }.error()),
        (Refusal::Declined(decision), _) => Ok(Decision { projection, ..decision }),
    }
}

impl<'a> Rewriter<'a> {
    fn aggregate(&mut self, aggregate: &Aggregate) -> Result<Option<LogicalPlan>> {
        let (mut offers, mut decisions) = (Vec::new(), Vec::new());
        let candidates = self.candidates(aggregate)?;
        let fits: Vec<_> =
            candidates.iter().map(|(candidate, access)| self.fit(aggregate, *candidate, *access)).collect();
        // Projections differ in how many expired rows they keep, and the answer must not depend on which is cheapest.
        let archived = |(candidate, _): &(Candidate<'_>, _), fit: &Result<(AlignedQuery<'_>, Match), _>| {
            let is_archive = self.settings.materialization.consistency == Consistency::Archive;
            fit.as_ref().ok().filter(|_| is_archive).map(|(_, matched)| candidate.archived_from(&matched.asked))
        };
        let archives: Vec<_> = candidates.iter().zip(&fits).map(|(candidate, fit)| archived(candidate, fit)).collect();
        let fullest = archives.iter().flatten().min().copied();
        for (((candidate, access), fit), archive) in candidates.into_iter().zip(fits).zip(archives) {
            let name = Some(candidate.projection.name.clone());
            if archive > fullest && matches!(access, AccessMode::Rewrite(_)) {
                let lesser = Decision::new(
                    Reason::OutOfRetention,
                    "Another projection keeps more of the rows that have expired.",
                );
                self.decisions.push(Decision { projection: name, ..lesser });
                continue;
            }
            match fit.and_then(|fit| self.offer(fit, candidate, access)) {
                Ok(offer) => offers.push((offer, access)),
                Err(refusal) => decisions.push(declined(refusal, name, access)?),
            }
        }
        offers
            .sort_by_key(|(offer, _)| (offer.coverage.cost(), offer.candidate.projection.definition.slices.keys.len()));
        let mut offers = offers.into_iter();
        let mut chosen = None;
        for (offer, access) in offers.by_ref() {
            let name = Some(offer.candidate.projection.name.clone());
            match self.corrected(offer, access) {
                Ok(offer) => {
                    chosen = Some((offer, access));
                    break;
                }
                Err(refusal) => decisions.push(declined(refusal, name, access)?),
            }
        }
        let Some((best, access)) = chosen else {
            self.fallbacks.extend(decisions.iter().rev().max_by_key(|decision| decision.reason).cloned());
            self.decisions.extend(decisions);
            return Ok(None);
        };
        let projection = best.candidate.projection;
        let [stored, tail, base] = best.coverage.rows;
        let lag = describe_duration(best.coverage.lag.total());
        let detail = format!(
            "It reads about {stored} slice rows, {tail} rows of the tail and {base} of the base table; its lag is {lag}."
        );
        self.decisions
            .push(Decision { projection: Some(projection.name.clone()), ..Decision::new(Reason::Used, detail) });
        self.decisions.extend(offers.map(|(offer, _)| {
            let [own, least] = [&offer.coverage, &best.coverage].map(|it| it.rows.iter().sum::<u64>());
            let detail = format!("It would read about {own} rows, and the one that is used reads {least}.");
            Decision {
                projection: Some(offer.candidate.projection.name.clone()),
                ..Decision::new(Reason::Costlier, detail)
            }
        }));
        self.decisions.extend(decisions);
        self.used.push(projection.clone());
        self.is_outdated |= best.coverage.is_outdated;

        let zone = if matches!(access, AccessMode::ByName) { &projection.definition.zone } else { &self.settings.zone };
        let parts = best.candidate.parts(&best.query.shape, &best.query.slices, &best.matched, best.coverage, zone)?;
        assemble(aggregate, &best.query.slices, &best.matched, parts).map(Some)
    }

    /// The projections of the tables below `aggregate` that have no other aggregate in between.
    fn candidates(&self, aggregate: &Aggregate) -> Result<Vec<(Candidate<'a>, AccessMode<'a>)>> {
        let mut sources = Vec::new();
        aggregate.input.apply(|node| {
            sources.extend(
                UnboundTable::of(node)
                    .map(|source| (source.table, source.via))
                    .filter(|source| !sources.contains(source)),
            );
            Ok(if matches!(node, LogicalPlan::Aggregate(_)) {
                TreeNodeRecursion::Jump
            } else {
                TreeNodeRecursion::Continue
            })
        })?;
        let (tables, settings, consider) = (self.tables, self.settings, self.consider);
        let pinned = sources.into_iter().filter_map(|(table, via)| Some((tables.get(&table)?, via)));
        let candidates = pinned.flat_map(|(table, via)| {
            let access =
                if via.is_some() { AccessMode::ByName } else { AccessMode::Rewrite(&settings.materialization) };
            let eligible =
                table.projections.iter().filter(move |it| via.map_or(consider, |via| via == it.projection.id));
            eligible.map(move |it| (it.candidate(&table.base), access))
        });
        Ok(candidates.collect())
    }

    fn fit(
        &self,
        aggregate: &Aggregate,
        candidate: Candidate<'a>,
        access: AccessMode<'_>,
    ) -> Result<(AlignedQuery<'a>, Match), Refusal> {
        let definition = &candidate.projection.definition;
        let graph = JoinGraph::of(aggregate, ShapeDepth::Table(definition.table()))?;
        let is_rewrite = matches!(access, AccessMode::Rewrite(_));
        if is_rewrite && definition.follows_zone && definition.zone != self.settings.zone {
            let (own, theirs) = (definition.zone.name(), self.settings.zone.name());
            return decline(
                Reason::ShapeMismatch,
                format!("It was computed in the time zone {own}, and the connection is in {theirs}."),
            );
        }
        definition.fit(&graph, if is_rewrite { &self.settings.zone } else { &definition.zone })
    }

    fn offer(
        &self,
        (query, matched): (AlignedQuery<'a>, Match),
        candidate: Candidate<'a>,
        access: AccessMode<'_>,
    ) -> Result<UsableCandidate<'a>, Refusal> {
        let (mut coverage, shape) =
            (candidate.cover(&matched.asked, query.dimensions, access, self.now)?, &query.shape);
        if let AccessMode::Rewrite(materialization) = access {
            candidate.check_cost(&mut coverage, &matched.asked, materialization, shape.input.schema(), || {
                Ok(shape.row_filter.clone())
            })?;
        }
        Ok(UsableCandidate { candidate, query, matched, coverage })
    }

    fn corrected(&self, offer: UsableCandidate<'a>, access: AccessMode<'_>) -> Result<UsableCandidate<'a>, Refusal> {
        if !offer.coverage.needs_correction() {
            return Ok(offer);
        }
        let correcting = offer.candidate.correct(self.runtime, offer.coverage, &offer.matched.asked, access, self.now);
        let coverage = block_while_wanted(correcting)??;
        Ok(UsableCandidate { coverage, ..offer })
    }
}
