//! Rewrites each aggregate of a statement that a projection can answer, and reports a decision for every candidate.
//!
//! Start with [`rewrite`]. For each candidate, `matching` checks that the slices can answer the query's shape, and
//! `coverage` decides which rows come from slices, the tail and the base table. `assemble` builds the plan for the
//! cheapest candidate. `window_slicing` uses the same steps to speed up overlapping windows with no projection.

mod assemble;
mod coverage;
mod decision;
mod implication;
mod matching;
mod unbound_table;
mod window_slicing;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Aggregate, LogicalPlan};
use hopgate_sql::{Consistency, Settings};
use hopgate_types::time::{Nanos, describe_duration};
use hopgate_types::{Notice, Result};
use uuid::Uuid;

pub(crate) use assemble::assemble;
pub(crate) use coverage::{AccessMode, Candidate};
pub use decision::{Decision, Reason};
pub(crate) use decision::{Refusal, decline, shown};
pub(crate) use matching::{Match, RequestedTimes};
pub(crate) use unbound_table::scan;
pub use unbound_table::{UnboundTable, estimate_rows};
pub use window_slicing::slice_windows;

use crate::definition::{QueryShape, ShapeDepth};
use crate::{BaseSnapshot, Projection, ProjectionProgress};
use coverage::Coverage;

/// A table as one statement sees it.
#[derive(Debug)]
pub struct PinnedTable {
    /// The table's projections. Their progress was read before `base` was taken, so none is ahead of it.
    pub projections: Vec<(Arc<Projection>, ProjectionProgress)>,
    pub base: BaseSnapshot,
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
    plan: LogicalPlan,
    tables: &HashMap<Uuid, PinnedTable>,
    settings: &Settings,
    consider: bool,
    now: Nanos,
) -> Result<RewrittenPlan> {
    let sources = UnboundTable::all_in(&plan)?;
    let mut rewriter = Rewriter {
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
            candidates.map(|(it, _)| Decision { projection: Some(it.name.clone()), ..mismatch.clone() }).collect();
        decisions.dedup();
        if decisions.is_empty() {
            let none = Decision::new(Reason::NoProjection, "No table that the query reads has a projection.");
            decisions.push(
                none.with_hint("Run CREATE PROJECTION name AS SELECT …, or mark the subquery with the sub-query hint."),
            );
        }
        fallbacks.extend(decisions.first().cloned());
    }
    let warning = is_outdated.then(|| Notice {
        detail: Some("A slice is not computed again once any of its rows has expired.".into()),
        ..Notice::warning("the answer may lack changes that were made to the rows of expired slices")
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
    shape: QueryShape,
    matched: Match,
    coverage: Coverage,
}

impl<'a> Rewriter<'a> {
    fn aggregate(&mut self, aggregate: &Aggregate) -> Result<Option<LogicalPlan>> {
        let (mut offers, mut decisions) = (Vec::new(), Vec::new());
        let candidates = self.candidates(aggregate)?;
        let fits: Vec<_> =
            candidates.iter().map(|(candidate, access)| self.fit(aggregate, *candidate, *access)).collect();
        // Projections differ in how many expired rows they keep, and the answer must not depend on which is cheapest.
        let archived = |(candidate, _): &(Candidate<'_>, _), fit: &Result<(QueryShape, Match), _>| {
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
            match (fit.and_then(|fit| self.offer(fit, candidate, access)), access) {
                (Ok(offer), _) => offers.push((offer, access)),
                (Err(Refusal::Broken(error)), _) => return Err(error),
                (Err(Refusal::Declined(decision)), AccessMode::ByName) => {
                    return Err(Decision { projection: name, ..decision }.error());
                }
                (Err(Refusal::Declined(decision)), _) => decisions.push(Decision { projection: name, ..decision }),
            }
        }
        offers
            .sort_by_key(|(offer, _)| (offer.coverage.cost(), offer.candidate.projection.definition.slices.keys.len()));
        let mut offers = offers.into_iter();
        let Some((best, access)) = offers.next() else {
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
        let parts = best.candidate.parts(&best.shape, &best.matched, best.coverage, zone)?;
        assemble(aggregate, &projection.definition.slices, &best.matched, parts).map(Some)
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
            let eligible = table.projections.iter().filter(move |(it, _)| via.map_or(consider, |via| via == it.id));
            eligible.map(move |(projection, progress)| (Candidate { projection, progress, base: &table.base }, access))
        });
        Ok(candidates.collect())
    }

    fn fit(
        &self,
        aggregate: &Aggregate,
        candidate: Candidate<'a>,
        access: AccessMode<'_>,
    ) -> Result<(QueryShape, Match), Refusal> {
        let definition = &candidate.projection.definition;
        let shape = QueryShape::of(aggregate, ShapeDepth::Table(definition.table()))?;
        let is_rewrite = matches!(access, AccessMode::Rewrite(_));
        if is_rewrite && definition.follows_zone && definition.zone != self.settings.zone {
            let (own, theirs) = (definition.zone.name(), self.settings.zone.name());
            return decline(
                Reason::ShapeMismatch,
                format!("It was computed in the time zone {own}, and the connection is in {theirs}."),
            );
        }
        Match::new(&shape, &definition.slices).map(|matched| (shape, matched))
    }

    fn offer(
        &self,
        (shape, matched): (QueryShape, Match),
        candidate: Candidate<'a>,
        access: AccessMode<'_>,
    ) -> Result<UsableCandidate<'a>, Refusal> {
        let coverage = candidate.cover(&matched.asked, access, self.now)?;
        if let AccessMode::Rewrite(materialization) = access {
            candidate.check_cost(&coverage, &matched.asked, materialization, shape.input.schema(), || {
                Ok(shape.row_filter.clone())
            })?;
        }
        Ok(UsableCandidate { candidate, shape, matched, coverage })
    }
}
