//! An external table as a projection's source. Changes are found by comparing its snapshot with the source progress.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::TimeUnit;
use hopgate_connectors::{ExternalTable, SourceSnapshot, Split, SplitSet, Storage};
use hopgate_exec::Runtime;
use hopgate_types::time::{Nanos, TimeRanges, now, ticks};
use hopgate_types::{Result, SqlState};
use parking_lot::Mutex;

use super::change_source::{ChangeSource, IDLE, Increment, RowsToSlice, UpkeepError};
use super::correction::Correction;
use super::position::{Position, before};
use super::source_progress::{SnapshotDifference, SourceProgress, replaced};
use crate::base::RowSet;
use crate::definition::SliceLayout;
use crate::dictionary::slice_files;
use crate::{BaseSnapshot, DesiredState, PinnedProjection, PinnedTable, Projection, ProjectionProgress};

/// A long backlog is committed in steps of about this many rows, so that a crash loses at most one step.
const STEP_ROWS: u64 = 16_000_000;
/// How often the source is asked whether it has begun to drop rows without a trace.
const POLICY_EVERY: Duration = Duration::from_secs(5);
/// Stored as `SourceProgress::decoding_fingerprint` once the source may have dropped rows without a trace. It differs
/// from every snapshot's, which forces a full reread.
const UNFOLLOWABLE: &str = "unfollowable";
const FIRST_RETRY: Duration = Duration::from_millis(500);

/// A source snapshot that was checked to continue the source progress.
#[derive(Debug, Clone)]
pub(crate) struct SourceObservation {
    source_snapshot: Arc<SourceSnapshot>,
    /// When the table was last seen to hold nothing that the slices lack.
    complete_at: Nanos,
    /// If the snapshot has changes that the slices lack, the earliest time at which they may have arrived.
    pub(crate) behind_since: Option<Nanos>,
}

impl SourceObservation {
    pub(crate) fn watermark(
        &self,
        source_progress: &SourceProgress,
        slices: &SliceLayout,
        now: Nanos,
    ) -> Option<Nanos> {
        let declared = self
            .source_snapshot
            .watermark()
            .filter(|time_column| slices.cut.as_ref().is_some_and(|cut| cut.time == time_column.expr));
        Some(
            source_progress.newest(&self.source_snapshot, now)?
                - declared.and_then(|time_column| time_column.watermark_delay).unwrap_or(0),
        )
    }
}

impl ProjectionProgress {
    pub(crate) fn complete_at(&self) -> Nanos {
        let committed = self.covered.as_ref().map(|it| it.position.source_progress.complete_at);
        committed.max(self.observation.as_ref().map(|it| it.complete_at)).unwrap_or_default()
    }

    /// The earliest time at which the changes in `difference` may have arrived, or `None` if there are none.
    pub(crate) fn behind_since(&self, difference: &SnapshotDifference) -> Option<Nanos> {
        let arrivals = difference
            .tail
            .splits
            .iter()
            .map(|split| split.arrived.filter(|at| *at <= difference.tail.source_snapshot.at));
        let earliest = arrivals.chain((!difference.dirty.is_empty()).then_some(None)).min()?;
        Some(earliest.unwrap_or_default().max(self.complete_at()))
    }
}

/// About `STEP_ROWS` rows from the start of a tail: an equal share of each partition, or the first files.
fn first_step(tail: &SplitSet) -> SplitSet {
    let (share, mut rows) = ((STEP_ROWS / tail.splits.len().max(1) as u64).max(1) as i64, 0);
    let splits = tail.splits.iter().filter_map(|split| match tail.source_snapshot.is_log() {
        // A range that stops short of the snapshot's end lies before the offsets already read. It must be read whole,
        // to leave no gap.
        true if !tail
            .source_snapshot
            .splits
            .iter()
            .any(|it| it.key == split.key && it.offsets.end == split.offsets.end) =>
        {
            Some(split.clone())
        }
        true => Some(Split {
            offsets: split.offsets.start..split.offsets.end.min(split.offsets.start + share),
            ..split.clone()
        }),
        false => (rows < STEP_ROWS).then(|| split.clone()).inspect(|_| rows += split.rows()),
    });
    SplitSet::new(&tail.source_snapshot, splits)
}

impl Projection {
    /// The projection's progress. After a start, this waits until an external source is verified to be the one that was
    /// read.
    pub async fn checked_progress(&self) -> ProjectionProgress {
        if matches!(self.source, Storage::Managed(_)) {
            self.migrated().await;
            return self.progress();
        }
        let is_checked =
            |it: &ProjectionProgress| it.covered.is_none() || it.observation.is_some() || it.failure.is_some();
        self.stopped.run_until_cancelled(async { self.progress.subscribe().wait_for(is_checked).await.is_ok() }).await;
        self.progress()
    }

    /// This projection with the source snapshot that upkeep last saw, if that is no older than `max_lag`, which
    /// defaults to the projection's option. One over a join has its dimensions to pin, and gives `None`.
    pub fn as_last_seen(self: &Arc<Self>, max_lag: Option<Duration>, now: Nanos) -> Option<PinnedTable> {
        let progress = self.progress();
        let SourceObservation { source_snapshot, .. } =
            progress.observation.clone().filter(|_| self.dimensions.is_empty())?;
        let is_recent =
            now - source_snapshot.at <= max_lag.unwrap_or(self.desired().options.max_lag).as_nanos() as Nanos;
        is_recent.then(|| PinnedTable {
            projections: vec![PinnedProjection::new(self.clone(), progress, Vec::new())],
            base: BaseSnapshot::External(source_snapshot),
        })
    }

    /// Fails if a rebuild would lose slices whose source records have expired. A projection whose position is lost
    /// passes: a rebuild is its only way on, and keeps those slices as they are.
    pub fn check_rebuild(&self) -> Result<()> {
        let progress = self.progress();
        let (Storage::External(_), Some(covered), None) = (&self.source, &progress.covered, &progress.lost) else {
            return Ok(());
        };
        if !covered.position.has_expired_records() {
            return Ok(());
        }
        Err(SqlState::ObjectNotInPrerequisiteState
            .error(format!(
                "a REBUILD would lose slices of projection \"{}\", whose records have expired in the source",
                self.name()
            ))
            .with_hint("To start again from what the source still has, drop the projection and create it."))
    }

    /// Fails if the source may drop rows without a trace. Such a loss cannot be detected later, so the position is
    /// marked, and everything is read again if the source becomes followable again.
    async fn check_no_hidden_deletes(&self, runtime: &Runtime, table: &ExternalTable) -> Result<()> {
        let Err(error) = table.check_no_hidden_deletes().await else { return Ok(()) };
        let position = self.progress().covered.map(|it| it.position.clone());
        if let Some(mut position) = position.filter(|it| it.source_progress.decoding_fingerprint != UNFOLLOWABLE)
            && error.state == SqlState::ObjectNotInPrerequisiteState
        {
            position.source_progress.decoding_fingerprint = UNFOLLOWABLE.into();
            self.commit(
                runtime,
                self.transaction_without(runtime, &Correction::default(), &TimeRanges::none()).await?,
                position,
                false,
            )
            .await?;
        }
        Err(error)
    }

    /// Fails if the snapshot does not continue `source_progress`. With `is_doubtful`, it also verifies the record
    /// fingerprints against the source.
    pub(crate) async fn check_continues(
        &self,
        source_progress: &SourceProgress,
        source_snapshot: &Arc<SourceSnapshot>,
        is_doubtful: bool,
    ) -> Result<(), UpkeepError> {
        for split in source_snapshot.splits.iter().filter(|_| is_doubtful) {
            if let Some(record_fingerprint) = source_progress.record_fingerprint(split)
                && !source_snapshot.has(split, record_fingerprint).await?
            {
                return Err(UpkeepError::PositionLost(replaced(&split.key)));
            }
        }
        source_progress.check(source_snapshot).map_err(UpkeepError::PositionLost)
    }

    pub(crate) fn observe_snapshot(&self, source_snapshot: &Arc<SourceSnapshot>) {
        let progress = self.progress();
        if let Some(Ok(difference)) =
            progress.covered.as_ref().map(|it| it.position.source_progress.compare(source_snapshot))
        {
            let behind_since = progress.behind_since(&difference);
            let observation = SourceObservation {
                source_snapshot: source_snapshot.clone(),
                complete_at: behind_since.unwrap_or(source_snapshot.at),
                behind_since,
            };
            self.progress.send_modify(|progress| progress.observation = Some(observation));
        }
    }
}

pub(crate) struct ExternalSource<'a> {
    table: &'a ExternalTable,
    /// When the source was last asked whether it drops rows without a trace.
    asked: std::time::Instant,
    /// How long to wait after the next failure.
    retry: Duration,
}

impl<'a> ExternalSource<'a> {
    pub(crate) fn new(table: &'a ExternalTable) -> Self {
        Self { table, asked: std::time::Instant::now(), retry: FIRST_RETRY }
    }
}

impl ChangeSource for ExternalSource<'_> {
    type Snapshot = Arc<SourceSnapshot>;

    /// The lag, and whether the position still holds, are known only by polling the source.
    const IS_WATCHED_WHILE_SUSPENDED: bool = true;

    async fn snapshot(
        &mut self,
        projection: &Projection,
        runtime: &Runtime,
        is_doubtful: bool,
    ) -> Result<Arc<SourceSnapshot>> {
        if is_doubtful {
            projection.settle().await?;
        }
        if is_doubtful || self.asked.elapsed() > POLICY_EVERY {
            self.asked = std::time::Instant::now();
            projection.check_no_hidden_deletes(runtime, self.table).await?;
        }
        self.table.source_snapshot().await
    }

    fn base(source_snapshot: &Arc<SourceSnapshot>) -> BaseSnapshot {
        BaseSnapshot::External(source_snapshot.clone())
    }

    async fn check_position(
        &self,
        projection: &Projection,
        source_snapshot: &Arc<SourceSnapshot>,
        desired: &DesiredState,
        is_doubtful: bool,
    ) -> Result<(), UpkeepError> {
        let progress = projection.progress();
        let position = progress.covered.as_ref().map(|covered| &covered.position);
        let is_rebuild = position.is_some_and(|it| projection.needs_rebuild(it, desired));
        if position.is_none()
            && source_snapshot.is_log()
            && slice_files(&projection.store.snapshot().files).iter().any(|file| file.rows > 0)
        {
            return Err(SqlState::DataCorrupted
                .error("its position cannot be read, and its slices may be of records that have expired")
                .with_hint(
                    "They are kept in its directory. To start again without them, drop the projection and create it.",
                )
                .into());
        }
        if let Some(Position { source_progress, .. }) = position {
            match projection.check_continues(source_progress, source_snapshot, is_doubtful).await {
                Ok(()) => projection.observe_snapshot(source_snapshot),
                Err(UpkeepError::PositionLost(cause)) if is_rebuild => {
                    projection.report(Err(UpkeepError::PositionLost(cause)), progress.refreshed)
                }
                Err(fault) => return Err(fault),
            }
        }
        Ok(())
    }

    fn changes_since(
        &self,
        projection: &Projection,
        old: Option<&Position>,
        uncorrected: &TimeRanges,
        source_snapshot: &Arc<SourceSnapshot>,
        desired: &DesiredState,
    ) -> Result<Option<Increment>, UpkeepError> {
        let mut source_progress = old.map(|old| old.source_progress.clone()).unwrap_or_default();
        let is_rebuild = old.is_some_and(|old| projection.needs_rebuild(old, desired));
        let is_misread = old.is_some_and(|old| {
            source_progress.decoding_fingerprint != source_snapshot.decoding_fingerprint()
                || !projection.definition.has_made(old)
        });
        let starts_over = old.is_none() || is_rebuild || is_misread;
        // Expired slices are not computed again, so they get only those rows that they do not hold yet.
        let mut unread = Vec::new();
        if starts_over {
            unread = source_progress.unread(source_snapshot);
            source_progress.rewind(source_snapshot);
        }
        let SnapshotDifference { tail, dirty, expired } =
            source_progress.compare(source_snapshot).map_err(UpkeepError::PositionLost)?;
        let still_dropped = old.and_then(|old| old.dropped_before).filter(|_| !is_rebuild || !expired.is_empty());
        let dropped_before = still_dropped.max(projection.retention_edge(desired, still_dropped)?);
        let dropped = before(dropped_before);
        let recomputed =
            if starts_over { TimeRanges::all() } else { dirty.union(uncorrected) }.without(&expired).without(&dropped);
        let outdated = if is_misread { Some(&expired) } else { old.map(|old| &old.outdated) };
        let outdated =
            outdated.map(|it| it.without(&recomputed)).unwrap_or_default().union(&uncorrected.intersect(&expired));
        let step = if starts_over && old.is_some() { tail.clone() } else { first_step(&tail) };
        let has_more = step.splits != tail.splits;
        projection.usage.expect(tail.rows(), starts_over);

        source_progress.follow(source_snapshot);
        let reread = SplitSet::new(
            source_snapshot,
            if recomputed.is_empty() { Vec::new() } else { source_progress.within(source_snapshot, &recomputed) },
        );
        if source_snapshot.is_log() { &source_snapshot.splits } else { &step.splits }
            .iter()
            .for_each(|split| source_progress.open(split, now()));
        let is_same = |old: &Position| {
            !starts_over && old.source_progress == source_progress && old.dropped_before == dropped_before
        };
        if step.splits.is_empty() && old.is_some_and(is_same) && uncorrected.is_empty() && !source_progress.is_partial {
            return Ok(None);
        }
        let (was_partial, source_progress) =
            (old.is_none() || source_progress.is_partial, Arc::new(Mutex::new(source_progress)));
        let removed = recomputed.union(&dropped);
        let added = [
            (reread, recomputed.clone(), None),
            (step.clone(), if starts_over { recomputed } else { dropped.complement() }, Some(source_progress.clone())),
            (
                SplitSet::new(source_snapshot, unread),
                if starts_over { expired.without(&dropped) } else { TimeRanges::none() },
                None,
            ),
        ];
        let added =
            added.map(|(split_set, times, progress)| RowsToSlice { rows: RowSet::Splits(split_set), times, progress });
        let complete_at =
            if has_more && old.is_some() { projection.progress().complete_at() } else { source_snapshot.at };
        let position = Position {
            source: projection.definition.table(),
            columns: projection.definition.columns(),
            revisions: projection.definition.revisions.clone(),
            generation: desired.generation,
            outdated,
            dropped_before,
            ..Position::default()
        };
        let position = Box::new(move || {
            let mut source_progress = std::mem::take(&mut *source_progress.lock());
            step.splits
                .iter()
                .filter(|_| !step.source_snapshot.is_log())
                .for_each(|split| source_progress.close(split));
            (source_progress.is_partial, source_progress.complete_at) = (was_partial && has_more, complete_at);
            let missed_before =
                source_progress.missed_before().map(|time| ticks(time, TimeUnit::Millisecond)).transpose()?;
            Ok(Position { missed_before, source_progress, ..position })
        });
        Ok(Some(Increment {
            removed,
            added: added.into(),
            position,
            ends_backfill: is_rebuild || was_partial && !has_more,
            has_more,
        }))
    }

    async fn has_lost_part(&self, then: &Arc<SourceSnapshot>) -> bool {
        let Ok(now) = self.table.source_snapshot().await else { return false };
        let kept: HashSet<_> = now.splits.iter().map(|split| &split.key).collect();
        then.splits.iter().any(|split| !kept.contains(&split.key))
    }

    fn note_progress(&self, projection: &Projection, source_snapshot: &Arc<SourceSnapshot>) {
        projection.observe_snapshot(source_snapshot);
    }

    async fn wait(&mut self, _: bool, has_failed: bool) {
        let pause = if has_failed { self.retry } else { self.table.interval() };
        self.retry = if has_failed { IDLE.min(self.retry * 2) } else { FIRST_RETRY };
        tokio::time::sleep(pause).await;
    }
}
