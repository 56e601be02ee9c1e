//! Chooses the projections for one table that save the most time within a budget.
//!
//! Each aggregate gets its smallest candidate. Candidates are merged where that hardly slows any of their queries,
//! since each projection has its upkeep. If they exceed the budget, those that save the least time for their size are
//! left out. Merging further wherever that saves room is tried too, and taken if it saves more time.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use hopgate_exec::block_in_place;
use hopgate_projections::AggregateDemand;
use hopgate_types::Result;

use super::Advising;
use super::candidate::{CandidatePlanner, CandidateProjection, QueryTexts};
use super::families::QueryFamily;
use super::sample::{SampledKeys, SizeEstimate};
use super::workload::{RunTotals, hash_of};

/// A table with fewer rows is read as quickly as any projection.
const FEWEST_ROWS: u64 = 100;
/// A projection with more than this share of its table's rows saves too little.
const LARGEST: f64 = 0.3;
/// Any answer takes about as long as reading this many slice rows, and merging may make one this much slower.
const OVERHEAD_ROWS: f64 = 20_000.0;
const SLOWDOWN: f64 = 1.5;
pub(super) const MOST_PROJECTIONS: usize = 32;

/// One aggregate of one family of queries, with the candidates that answer it.
pub(super) struct Need<'a> {
    pub(super) family: &'a QueryFamily,
    question: &'a AggregateDemand,
    ways: Vec<(Rc<CandidatePlanner<'a>>, CandidateProjection)>,
}

impl Need<'_> {
    /// It is the same in every process, and for queries that need the same.
    pub(super) fn identity(&self) -> u64 {
        hash_of(self.ways.last().map(|(planner, candidate)| planner.sql(candidate)))
    }
}

#[derive(Clone)]
pub(super) struct Proposal<'a> {
    pub(super) planner: Rc<CandidatePlanner<'a>>,
    pub(super) candidate: CandidateProjection,
    keys: Rc<SampledKeys>,
    pub(super) size: SizeEstimate,
    /// The fewest rows that one of its needs would read from a projection of its own.
    fewest_rows: f64,
    pub(super) needs: Vec<&'a Need<'a>>,
}

impl Proposal<'_> {
    /// The runs without a projection that it would answer.
    pub(super) fn plain(&self) -> RunTotals {
        let families: BTreeMap<_, _> = self.needs.iter().map(|it| (it.family.kind, it.family.plain)).collect();
        RunTotals::of(families.into_values())
    }

    /// The seconds that it would have saved those, if time goes by the rows that are read.
    pub(super) fn saving(&self) -> f64 {
        self.plain().seconds * (1.0 - self.size.rows / self.keys.sample.rows as f64)
    }

    pub(super) fn table_rows(&self) -> u64 {
        self.keys.sample.rows
    }

    /// The merged candidate and its size, whether or not that answers the needs of both.
    fn with(&self, other: &Self) -> Option<(CandidateProjection, SizeEstimate)> {
        let merged = self.candidate.merged(&other.candidate).filter(|_| Rc::ptr_eq(&self.keys, &other.keys))?;
        let size = self.keys.size(&merged).filter(|it| it.rows <= LARGEST * self.table_rows() as f64)?;
        Some((merged, size))
    }
}

/// Merges each proposal into that earlier one which grows least, of those for which `allows` holds of the merged size.
fn merged<'a>(
    all: &[Proposal<'a>],
    allows: impl Fn(&Proposal<'_>, &Proposal<'_>, SizeEstimate) -> bool,
) -> Vec<Proposal<'a>> {
    let mut kept: Vec<Proposal<'a>> = Vec::new();
    for new in all {
        let merges = kept
            .iter()
            .enumerate()
            .filter_map(|(place, old)| Some((place, old.with(new).filter(|it| allows(old, new, it.1))?)));
        let mut merges: Vec<_> = merges.collect();
        merges.sort_by(|(a, (_, one)), (b, (_, other))| {
            (one.bytes - kept[*a].size.bytes).total_cmp(&(other.bytes - kept[*b].size.bytes))
        });
        let answers_all = |(place, (candidate, _)): &(usize, (CandidateProjection, _))| {
            let mut needs = kept[*place].needs.iter().chain(&new.needs);
            new.planner
                .definition(candidate)
                .is_some_and(|it| needs.all(|need| it.answers(need.question, &new.planner.settings.zone).is_some()))
        };
        match merges.into_iter().find(answers_all) {
            Some((place, (candidate, size))) => {
                let old = &mut kept[place];
                (old.candidate, old.size, old.fewest_rows) = (candidate, size, old.fewest_rows.min(new.fewest_rows));
                old.needs.extend(&new.needs);
            }
            None => kept.push(new.clone()),
        }
    }
    kept
}

impl<'a> Advising<'a> {
    /// The aggregates of a table that no projection answers, and that one could.
    pub(super) fn needs(
        &'a self,
        families: impl Iterator<Item = &'a QueryFamily>,
        table: uuid::Uuid,
    ) -> Result<Vec<Need<'a>>> {
        let mut needs = Vec::new();
        for family in families.filter(|it| it.plain.runs > 0.0) {
            for (place, question) in family.questions.iter().enumerate().filter(|(_, it)| it.table == table) {
                self.check_wanted()?;
                if self
                    .objects
                    .projections_on(table)
                    .any(|it| it.definition.answers(question, &family.settings.zone).is_some())
                {
                    continue;
                }
                let is_private = self.is_automatic && !family.is_of_owners(self.objects, table);
                let texts = QueryTexts { latest: &family.sql, earlier: family.earlier_sql.as_deref(), is_private };
                // The joins go below the slices, or stay above them.
                let planners = question
                    .joined
                    .as_deref()
                    .into_iter()
                    .chain([question])
                    .filter_map(|way| CandidatePlanner::new(self, way, &family.settings));
                let mut ways = Vec::new();
                for planner in planners.map(Rc::new) {
                    let key = (family.kind, place, planner.has_joins(), is_private, texts.earlier.is_some());
                    let candidates =
                        self.cached(&self.engine.adviser.candidates, key, || Arc::from(planner.candidates(texts)))?;
                    ways.extend(candidates.iter().map(|it| (planner.clone(), it.clone())));
                }
                needs.push(Need { family, question, ways });
            }
        }
        needs.retain(|it| !it.ways.is_empty());
        Ok(needs)
    }

    /// A proposal for each need whose table can be read, and that has a candidate which is small enough.
    fn singles(&self, needs: &'a [Need<'a>]) -> Result<Vec<Proposal<'a>>> {
        // A key that can fail is computed apart, so that it cannot spoil the estimates of the others.
        let groups: Vec<Vec<_>> = needs
            .iter()
            .map(|need| need.ways.iter().map(|(planner, it)| hash_of((planner.identity(), &it.fallible))).collect())
            .collect();
        let mut wanted = BTreeMap::<_, (&CandidatePlanner<'_>, BTreeSet<_>)>::new();
        for ((planner, candidate), group) in needs.iter().flat_map(|it| &it.ways).zip(groups.iter().flatten()) {
            wanted.entry(group).or_insert((planner, BTreeSet::new())).1.extend(candidate.pieces());
        }
        let mut sampled = BTreeMap::new();
        for (group, (planner, pieces)) in wanted {
            let keys = block_in_place(self.sampled_keys(planner, pieces));
            self.check_wanted()?;
            let keys = keys.inspect_err(|error| tracing::debug!(%error, "a candidate's size is not known"));
            sampled.extend(keys.ok().filter(|it| it.sample.rows >= FEWEST_ROWS).map(|keys| (group, Rc::new(keys))));
        }
        let singles = needs.iter().zip(&groups).filter_map(|(need, groups)| {
            let ways = need.ways.iter().zip(groups).filter_map(|((planner, candidate), group)| {
                let keys = sampled.get(group)?.clone();
                let size = keys.size(candidate).filter(|it| it.rows <= LARGEST * keys.sample.rows as f64)?;
                Some(Proposal {
                    planner: planner.clone(),
                    candidate: candidate.clone(),
                    keys,
                    size,
                    fewest_rows: size.rows,
                    needs: vec![need],
                })
            });
            // An earlier way serves more queries, or joins less when it answers.
            ways.reduce(|best, other| {
                if best.size.rows + OVERHEAD_ROWS > SLOWDOWN * (other.size.rows + OVERHEAD_ROWS) { other } else { best }
            })
        });
        Ok(singles.collect())
    }

    /// `room` gives the bytes that the chosen proposals may take, from those of the table.
    pub(super) fn select(&self, needs: &'a [Need<'a>], room: impl Fn(u64) -> f64) -> Result<Selection<'a>> {
        let is_as_quick = |a: &Proposal<'_>, b: &Proposal<'_>, size: SizeEstimate| {
            let is_as_small = size.bytes <= 2.0 * (a.size.bytes + b.size.bytes)
                || size.rows <= OVERHEAD_ROWS / 4.0 && size.bytes <= 200_000.0;
            is_as_small && size.rows + OVERHEAD_ROWS <= SLOWDOWN * (a.fewest_rows.min(b.fewest_rows) + OVERHEAD_ROWS)
        };
        let singles = self.singles(needs)?;
        let all = merged(&singles, is_as_quick);
        let Some(first) = all.first() else { return Ok(Selection::default()) };
        let stored = self
            .objects
            .table(first.planner.question.table)
            .and_then(|it| it.managed())
            .map(|it| it.snapshot().bytes());
        let room = room(stored.unwrap_or(first.keys.sample.bytes));
        let mut best = Selection::within(all, room);
        if !best.left_out.is_empty() {
            let mut sparing =
                merged(&singles, |a, b, size| size.bytes <= a.size.bytes + b.size.bytes && is_as_quick(a, b, size));
            sparing.sort_by(|a, b| b.size.bytes.total_cmp(&a.size.bytes));
            let smallest = merged(&sparing, |a, b, size| size.bytes < a.size.bytes + b.size.bytes);
            for other in [sparing, smallest].map(|all| Selection::within(all, room)) {
                best = if other.saving() > best.saving() { other } else { best };
            }
        }
        self.check_wanted().map(|()| best)
    }
}

#[derive(Default)]
pub(super) struct Selection<'a> {
    /// Those that save most come first.
    pub(super) chosen: Vec<Proposal<'a>>,
    pub(super) left_out: Vec<Proposal<'a>>,
}

impl<'a> Selection<'a> {
    /// Chooses the proposals that save most for their size, as long as there is room.
    fn within(mut all: Vec<Proposal<'a>>, mut room: f64) -> Self {
        all.sort_by(|a, b| (b.saving() / b.size.bytes).total_cmp(&(a.saving() / a.size.bytes)));
        let mut selection = Self::default();
        for proposal in all {
            if proposal.size.bytes <= room && selection.chosen.len() < MOST_PROJECTIONS {
                room -= proposal.size.bytes;
                selection.chosen.push(proposal);
            } else {
                selection.left_out.push(proposal);
            }
        }
        selection.chosen.sort_by(|a, b| b.saving().total_cmp(&a.saving()));
        selection
    }

    fn saving(&self) -> f64 {
        self.chosen.iter().map(Proposal::saving).sum()
    }
}
