//! The choice among the projections that fit an aggregate, for general plans and compiled queries alike.
//!
//! The cheapest one answers. What it would read from the base table, such as the ragged ends of a range, it takes from
//! finer projections as far as those have it.
//!
//!     asked         ├───────────────────────────────┤
//!     daily                 ├───────────────┤
//!     hourly          ├─────┤               ├─────┤
//!     base table    ├─┤                           ├─┤

use std::sync::Arc;

use datafusion::common::ScalarValue;
use hopgate_exec::Runtime;
use hopgate_exec::pipeline::bind;
use hopgate_sql::Consistency;
use hopgate_types::Result;
use hopgate_types::time::{Nanos, TimeRanges, describe_duration};

use super::coverage::{AccessMode, Candidate, Coverage};
use super::decision::{Decision, Reason, Refusal};
use super::fit::ProjectionFit;
use super::requested_times::RequestedTimes;
use crate::Projection;
use crate::base::RowSet;
use crate::dictionary::Dictionary;
use crate::join::JoinSide;

/// A projection that fits, in the state that one statement has pinned.
pub(crate) struct Offer<'a> {
    pub(crate) candidate: Candidate<'a>,
    pub(crate) access: AccessMode<'a>,
    pub(crate) fit: &'a ProjectionFit,
    pub(crate) asked: RequestedTimes,
}

/// Where some of an answer's slices come from.
pub(crate) enum SliceSource {
    Stored,
    /// The stored slices of the projection at this index of [`ProjectionFit::finer`].
    Finer(usize, Arc<Projection>),
    Tail,
    Base,
}

pub(crate) struct SlicePart {
    pub(crate) source: SliceSource,
    pub(crate) rows: RowSet,
    pub(crate) times: TimeRanges,
}

pub(crate) struct Choice {
    /// The index of the offer.
    pub(crate) offer: usize,
    /// Its projection, and then the finer ones that help.
    pub(crate) used: Vec<Arc<Projection>>,
    pub(crate) coverage: Coverage,
    /// What the finer projections and their tails give.
    finer: Vec<SlicePart>,
}

/// Makes the choice for one aggregate of one statement.
pub(crate) struct Chooser<'a> {
    pub(crate) offers: &'a [Offer<'a>],
    pub(crate) values: &'a [ScalarValue],
    pub(crate) now: Nanos,
}

impl Chooser<'_> {
    /// The choice, if any offer can serve, and a decision for each offer that is not used.
    pub(crate) async fn choose(&self, runtime: &Runtime) -> Result<(Option<Choice>, Vec<Decision>)> {
        let (mut usable, mut decisions) = (Vec::new(), Vec::new());
        for (index, offer) in self.offers.iter().enumerate() {
            match self.cover(index) {
                Ok(choice) => usable.push(choice),
                Err(refusal) => decisions.push(offer.candidate.declined(refusal, offer.access)?),
            }
        }
        usable.sort_by_key(|it| (it.coverage.cost(), it.used[0].definition.slices.keys.len()));
        let mut usable = usable.into_iter();
        while let Some(choice) = usable.next() {
            let offer = &self.offers[choice.offer];
            let best = match self.corrected(runtime, choice).await {
                Ok(best) => best,
                Err(refusal) => {
                    decisions.push(offer.candidate.declined(refusal, offer.access)?);
                    continue;
                }
            };
            let costlier = usable.map(|other| {
                let [own, least] = [&other, &best].map(|it| it.coverage.rows.iter().sum::<u64>());
                let detail = format!("It would read about {own} rows, and the one that is used reads {least}.");
                Decision { projection: Some(other.used[0].name()), ..Decision::new(Reason::Costlier, detail) }
            });
            let helps = |decision: &Decision| best.used.iter().any(|it| Some(it.name()) == decision.projection);
            let decisions = costlier.chain(decisions).filter(|it| !helps(it)).collect();
            return Ok((Some(best), decisions));
        }
        Ok((None, decisions))
    }

    fn cover(&self, index: usize) -> Result<Choice, Refusal> {
        let Offer { candidate, access, fit, asked } = &self.offers[index];
        let mut choice = self.refined(index, candidate.cover(asked, fit.dimensions, *access, self.now)?)?;
        if let AccessMode::Rewrite(materialization) = access {
            let (schema, cut) = (fit.shape.input.schema(), fit.matched.slices.cut.as_ref());
            candidate.check_cost(&mut choice.coverage, (asked, cut), materialization, schema, || {
                fit.shape.row_filter.iter().map(|it| bind(it, schema, self.values)).collect()
            })?;
        }
        Ok(choice)
    }

    async fn corrected(&self, runtime: &Runtime, choice: Choice) -> Result<Choice, Refusal> {
        if !choice.coverage.needs_correction() {
            return Ok(choice);
        }
        let Offer { candidate, access, asked, .. } = &self.offers[choice.offer];
        self.refined(choice.offer, candidate.correct(runtime, choice.coverage, asked, *access, self.now).await?)
    }

    /// Moves what it can of the base table's part to finer projections.
    fn refined(&self, index: usize, mut coverage: Coverage) -> Result<Choice, Refusal> {
        let Offer { candidate, access, fit, .. } = &self.offers[index];
        let (projection, mut finer) = (candidate.projection, Vec::new());
        let (mut used, has_sets) = (vec![projection.clone()], !fit.set_names().is_empty());
        for (place, (id, roll_up)) in fit.finer.iter().enumerate() {
            if coverage.rows[2] == 0 || candidate.consistency(*access) == Consistency::Archive {
                break;
            }
            let Some(fine) = self.offers.iter().find(|it| it.fit.projection == *id) else { continue };
            let (cut, schema) = (roll_up.stored.cut.as_ref(), fit.shape.input.schema());
            let Some(mut asked) = roll_up.open.bind(roll_up.asked.clone(), cut, schema, self.values)? else { continue };
            asked.times = asked.times.intersect(&coverage.from_base);
            // The numbers of one dictionary mean nothing to another.
            let is_numbered = has_sets && fine.candidate.progress.covered.iter().any(|it| it.has_dictionary());
            let own = match fine.candidate.cover(&asked, fine.fit.dimensions, *access, self.now) {
                Ok(own) if !own.needs_correction() && !is_numbered && own.rows[0] <= coverage.rows[2] => own,
                Ok(_) | Err(Refusal::Declined(_)) => continue,
                Err(broken) => return Err(broken),
            };
            if own.from_slices.is_empty() {
                continue;
            }
            coverage.from_base = coverage.from_base.without(&own.from_slices);
            let base =
                coverage.base.as_mut().map_or(0, |it| it.narrow(&projection.definition.slices, &coverage.from_base));
            coverage.rows = [coverage.rows[0] + own.rows[0], coverage.rows[1] + own.rows[1], base];
            coverage.file_count += (own.stored.len() + own.tail.iter().map(RowSet::files).sum::<usize>()) as u64;
            let helper = fine.candidate.projection;
            let stored = (SliceSource::Finer(place, helper.clone()), RowSet::Files(helper.store.clone(), own.stored));
            let tail = own.tail.map(|it| it.facts().joined(&projection.join, &JoinSide::of(candidate.dimensions)));
            let parts = [stored].into_iter().chain(tail.map(|rows| (SliceSource::Tail, rows)));
            finer.extend(parts.map(|(source, rows)| SlicePart { source, rows, times: own.from_slices.clone() }));
            used.push(helper.clone());
        }
        Ok(Choice { offer: index, used, coverage, finer })
    }
}

impl Choice {
    /// A decision for each projection that is used.
    pub(crate) fn decisions(&self) -> impl Iterator<Item = Decision> {
        let ([stored, tail, base], lag) = (self.coverage.rows, describe_duration(self.coverage.lag.total()));
        self.used.iter().enumerate().map(move |(index, projection)| {
            let detail = match index {
                0 => format!(
                    "It reads about {stored} slice rows, {tail} rows of the tail and {base} of the base table; its lag is {lag}."
                ),
                _ => format!("It gives times that the coarser slices of \"{}\" cannot.", self.used[0].name()),
            };
            Decision { projection: Some(projection.name()), ..Decision::new(Reason::Used, detail) }
        })
    }

    /// The parts that have any rows.
    pub(crate) fn into_parts(self) -> Vec<SlicePart> {
        let stored = self.coverage.slices(&self.used[0]).into_iter().map(|rows| (SliceSource::Stored, rows));
        let Coverage { from_slices, from_base, tail, base, .. } = self.coverage;
        let whole = stored.chain(tail.map(|rows| (SliceSource::Tail, rows)));
        let whole = whole.map(|(source, rows)| SlicePart { source, rows, times: from_slices.clone() });
        let base = base.map(|rows| SlicePart { source: SliceSource::Base, rows, times: from_base });
        whole.chain(self.finer).chain(base).filter(|it| !it.rows.is_empty() && !it.times.is_empty()).collect()
    }
}

impl Offer<'_> {
    /// The dictionary, if the sets that are made from rows need one.
    pub(crate) fn dictionary(&self) -> Option<Arc<Dictionary>> {
        let covered = self.candidate.progress.covered.as_ref().filter(|it| it.has_dictionary())?;
        let store = &self.candidate.projection.store;
        (!self.fit.set_names().is_empty()).then(|| Arc::new(Dictionary::new(store, &covered.slices.files)))
    }
}

impl Candidate<'_> {
    /// The decision to report for a projection that is not used. One that is selected from by name has to answer.
    pub(super) fn declined(self, refusal: Refusal, access: AccessMode<'_>) -> Result<Decision> {
        let projection = Some(self.projection.name());
        match (refusal, access) {
            (Refusal::Broken(error), _) => Err(error),
            (Refusal::Declined(decision), AccessMode::ByName) => Err(Decision { projection, ..decision }.error()),
            (Refusal::Declined(decision), _) => Ok(Decision { projection, ..decision }),
        }
    }
}
