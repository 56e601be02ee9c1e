//! Corrections: what turns the slices at a position into those of the same facts joined with newer dimensions.
//!
//!     K  the keys whose dimension rows differ in what the projection reads
//!     A  the position's facts that look up a key in K, each taken once
//!
//!     corrected = stored − slices(A ⋈ old dimensions) + slices(A ⋈ new dimensions)
//!
//! The tail is then joined with the new dimensions, as if they had always been so. Where no time tells which slices a
//! changed fact is in, the correction also takes away the facts that went and adds those that came.
//!
//! A correction deletes the stored rows of the groups that it touches, and has their replacements. So its readers meet
//! no negative number. Queries share it, and upkeep commits it.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use hopgate_connectors::SplitSet;
use hopgate_exec::pipeline::ExecutionBudget;
use hopgate_exec::{Runtime, spawn_blocking};
use hopgate_tables::{DataFile, Effect, TableView, Version};
use hopgate_types::time::TimeRanges;
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::position::{Position, before};
use crate::base::RowSet;
use crate::definition::DimensionSet;
use crate::join::{DimensionVersion, KeyRanges};
use crate::projection::CoveredSlices;
use crate::{BaseSnapshot, Projection};

/// Reading fewer rows than this is quick, whatever share of the facts they are.
const FEW_ROWS: u64 = 100_000;
/// What it costs to pick out a fact and move it, in rows that a plain query reads and joins.
pub(crate) const MOVED_FACT_COST: u64 = 64;

/// The versions that a correction leads to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct CorrectionTarget {
    /// The version of a managed fact table. The commits after it are left to the backlog.
    pub(crate) version: Version,
    dimensions: Vec<Version>,
    /// Whether it has a transaction's own writes, so that no other statement may use it.
    is_private: bool,
}

/// What has changed between a position and a target. This is cheap to find, and tells what the correction costs.
#[derive(Debug)]
pub(super) struct JoinChanges {
    /// The position's facts, and those of the target.
    pub(super) facts: [RowSet; 2],
    /// The facts that went and those that came in between.
    pub(super) replaced: [RowSet; 2],
    /// The old dimensions and the new.
    pub(super) dimensions: [Vec<Arc<DimensionVersion>>; 2],
    /// For each dimension, the changed keys that some fact may have.
    pub(super) keys: Vec<Vec<i128>>,
    pub(super) dangling: Vec<KeyRanges>,
    /// The slices of which some facts are gone, so that they cannot be corrected.
    pub(super) incomplete: TimeRanges,
}

#[derive(Debug, Default)]
pub(crate) struct Correction {
    /// Files of the stored slices, without the rows that are replaced.
    pub(crate) thinned: Vec<Arc<DataFile>>,
    pub(crate) replacement: Vec<RecordBatch>,
    /// The slices that may need a correction and have not got it.
    pub(crate) dirty: TimeRanges,
    pub(crate) dangling: Vec<KeyRanges>,
    /// Holds the memory reservation for `replacement`.
    pub(super) _budgets: Vec<ExecutionBudget>,
}

#[derive(Debug, Default)]
struct SharedCorrection {
    /// `None` if a table's log no longer reaches back to the position.
    changes: OnceCell<Option<Arc<JoinChanges>>>,
    correction: OnceCell<Arc<Correction>>,
}

/// The latest corrections of one position.
#[derive(Debug, Default)]
pub(crate) struct CorrectionCache(Mutex<VecDeque<(CorrectionTarget, Arc<SharedCorrection>)>>);

impl CorrectionCache {
    /// Upkeep may be working toward one target while queries have gone on to the next.
    const KEPT: usize = 2;

    fn of(&self, target: &CorrectionTarget) -> Arc<SharedCorrection> {
        let mut known = self.0.lock();
        if let Some((_, shared)) = known.iter().find(|(other, _)| other == target) {
            return shared.clone();
        }
        let shared = Arc::<SharedCorrection>::default();
        if !target.is_private {
            known.truncate(Self::KEPT - 1);
            known.push_front((target.clone(), shared.clone()));
        }
        shared
    }
}

/// Whether a table's rows may differ from those at `version`.
pub(crate) fn has_changed(view: &TableView, version: Version) -> Result<bool> {
    for commit in view.commits_after(version) {
        if commit?.is_none_or(|it| it.effect != Effect::Rearrange) {
            return Ok(true);
        }
    }
    Ok(version > view.snapshot.version)
}

impl JoinChanges {
    pub(super) fn is_empty(&self) -> bool {
        self.keys.iter().all(Vec::is_empty) && self.replaced.iter().all(RowSet::is_empty)
    }

    /// About how many facts are joined twice, if each key has as many as any other.
    fn affected(&self) -> u64 {
        let shares = self
            .keys
            .iter()
            .zip(&self.dimensions[0])
            .map(|(keys, old)| keys.len() as f64 / old.row_count().max(1) as f64);
        (shares.sum::<f64>().min(1.0) * self.facts[0].rows() as f64) as u64
            + self.replaced.iter().map(RowSet::rows).sum::<u64>() / 2
    }

    /// Estimated cost, in rows that a plain query reads and joins.
    fn cost(&self) -> u64 {
        let searched = if self.keys.iter().all(Vec::is_empty) { 0 } else { self.facts[0].rows() };
        searched / 3 + MOVED_FACT_COST * self.affected()
    }

    /// Whether a correction takes less than to compute all slices again.
    fn is_small(&self) -> bool {
        self.affected() <= FEW_ROWS.max(self.facts[1].rows() / 3)
    }
}

impl Correction {
    /// The correction that leaves all slices to be computed again.
    fn giving_up(dangling: Vec<KeyRanges>) -> Self {
        Self { dirty: TimeRanges::all(), dangling, ..Self::default() }
    }

    /// The files of the slices, with the correction's deletions.
    pub(crate) fn files_of(&self, covered: &CoveredSlices) -> Vec<Arc<DataFile>> {
        let files =
            covered.files.iter().map(|file| self.thinned.iter().find(|it| it.name == file.name).unwrap_or(file));
        files.filter(|file| file.rows > 0).cloned().collect()
    }
}

impl Projection {
    /// The target, if the slices need a correction for a reader that depends on the dimensions `wanted`.
    pub(crate) fn correction_target(
        &self,
        position: &Position,
        base: &BaseSnapshot,
        views: &[TableView],
        wanted: DimensionSet,
    ) -> Result<Option<CorrectionTarget>> {
        if views.is_empty() {
            return Ok(None);
        }
        let mut version = position.version;
        if let BaseSnapshot::Managed(view) = base
            && self.definition.slices.time_column(&view.table).is_none()
        {
            let versions = version.up_to(view.snapshot.version);
            for (later, commit) in versions.zip(view.commits_after(position.version)) {
                if commit?.is_some_and(|it| !matches!(it.effect, Effect::Append | Effect::Rearrange)) {
                    version = later;
                }
            }
        }
        let mut is_due = version != position.version;
        for (index, (view, then)) in views.iter().zip(&position.dimensions).enumerate() {
            is_due = is_due || wanted.has(index) && has_changed(view, then.version)?;
        }
        Ok(is_due.then(|| CorrectionTarget {
            version,
            dimensions: views.iter().map(|view| view.snapshot.version).collect(),
            is_private: views.iter().any(|view| view.commits_after(view.snapshot.version).next().is_some()),
        }))
    }

    /// The correction toward `target`, unless it has yet to be made and would cost more than `most` rows.
    pub(crate) async fn correction(
        self: &Arc<Self>,
        runtime: &Runtime,
        covered: &Arc<CoveredSlices>,
        target: &CorrectionTarget,
        (base, views): (&BaseSnapshot, &[TableView]),
        most: u64,
    ) -> Result<Option<Arc<Correction>>> {
        // The facts of an older position may fail where they meet newer dimensions, though no present row does.
        let is_avoidable =
            |error: &SqlError| error.state == SqlState::OutOfMemory || error.state.code().starts_with("22");
        let (shared, own) = (covered.corrections.of(target), OnceCell::new());
        if let Some(correction) = shared.correction.get() {
            return Ok(Some(correction.clone()));
        }
        // The changes of another attempt may name files of an external table that are gone by now.
        let known = if let BaseSnapshot::External(_) = base { &own } else { &shared.changes };
        let finding = || async {
            let (this, covered, base, views, version) =
                (self.clone(), covered.clone(), base.clone(), views.to_vec(), target.version);
            match spawn_blocking(move || this.changes(&covered.position, &base, &views, version)).await {
                Err(error) if is_avoidable(&error) => Ok(None),
                changes => changes.map(|it| it.map(Arc::new)),
            }
        };
        let Some(changes) = known.get_or_try_init(finding).await? else {
            let dangling = covered.position.dimensions.iter().map(|it| it.dangling.clone());
            return Ok(Some(Arc::new(Correction::giving_up(dangling.collect()))));
        };
        if !changes.is_small() {
            return Ok(Some(Arc::new(Correction::giving_up(changes.dangling.clone()))));
        }
        if changes.cost() > most {
            return Ok(None);
        }
        let making = || async {
            match self.correct(runtime, covered, changes).await {
                Err(error) if is_avoidable(&error) => {
                    tracing::debug!(projection = %self.name(), %error, "all slices are computed again");
                    Ok(Arc::new(Correction::giving_up(changes.dangling.clone())))
                }
                correction => correction.map(Arc::new),
            }
        };
        shared.correction.get_or_try_init(making).await.cloned().map(Some)
    }

    /// This blocks.
    fn changes(
        &self,
        position: &Position,
        base: &BaseSnapshot,
        views: &[TableView],
        version: Version,
    ) -> Result<Option<JoinChanges>> {
        let (mut dimensions, mut keys, mut dangling) = ([Vec::new(), Vec::new()], Vec::new(), Vec::new());
        for (index, (view, then)) in views.iter().zip(&position.dimensions).enumerate() {
            let new = DimensionVersion::new(view.table.clone(), view.snapshot.files.clone());
            let (mut old, mut changed, mut known) = (new.clone(), Vec::new(), then.dangling.clone());
            if has_changed(view, then.version)? {
                let Some(files) = view.table.files_of(then.version)? else { return Ok(None) };
                old = DimensionVersion::new(view.table.clone(), files);
                let (before, after) = (old.rows(&self.join, index)?, new.rows(&self.join, index)?);
                changed = before.changed_keys(&after, self.join.seed)?;
                changed.retain(|key| known.may_have(*key) || before.rows_with(*key).next().is_some());
                known = known.without(changed.iter().copied().filter(|key| after.rows_with(*key).next().is_some()));
            }
            dimensions[0].push(old);
            dimensions[1].push(new);
            keys.push(changed);
            dangling.push(known);
        }
        let Some((facts, replaced, incomplete)) = self.facts_between(position, base, version)? else { return Ok(None) };
        Ok(Some(JoinChanges { facts, replaced, dimensions, keys, dangling, incomplete }))
    }

    /// The fields `facts`, `replaced` and `incomplete` of [`JoinChanges`]. This blocks.
    fn facts_between(&self, position: &Position, base: &BaseSnapshot, version: Version) -> Result<Option<FactChanges>> {
        let table = match base {
            BaseSnapshot::Managed(view) => &view.table,
            BaseSnapshot::External(snapshot) => {
                let Ok(difference) = position.source_progress.compare(snapshot) else { return Ok(None) };
                let read = RowSet::Splits(SplitSet::new(snapshot, position.source_progress.read(snapshot)));
                let none = || RowSet::Batches(Vec::new());
                return Ok(Some(([read.clone(), read], [none(), none()], difference.dirty.union(&difference.expired))));
            }
        };
        let (Some(then), Some(now)) = (table.files_of(position.version)?, table.files_of(version)?) else {
            return Ok(None);
        };
        let mut replaced = [Vec::new(), Vec::new()];
        for later in position.version.up_to(version) {
            if table.commit_at(later)?.is_none_or(|it| it.effect != Effect::Rearrange) {
                let Some(files) = table.changes_at(later)? else { return Ok(None) };
                files.into_iter().for_each(|(came, file)| replaced[usize::from(came)].push(file));
            }
        }
        let (files, expired) = (
            |files| RowSet::Files(table.clone(), files),
            self.definition.slices.touching(&before(position.expired_before)),
        );
        Ok(Some(([then, now].map(files), replaced.map(files), expired)))
    }
}

type FactChanges = ([RowSet; 2], [RowSet; 2], TimeRanges);
