//! A managed table as a projection's source. Its log says what each commit has done.

use std::sync::Arc;

use datafusion::arrow::datatypes::TimeUnit;
use hopgate_exec::Runtime;
use hopgate_tables::{Pin, Snapshot, Table, TableView};
use hopgate_types::Result;
use hopgate_types::time::{TimeRanges, ticks};
use tokio::sync::watch;

use super::backlog::Backlog;
use super::change_source::{ChangeSource, IDLE, Increment, PAUSE, RowsToSlice, UpkeepError};
use super::position::{Position, before};
use crate::base::RowSet;
use crate::definition::SliceLayout;
use crate::{BaseSnapshot, DesiredState, Projection};

pub(crate) const HISTORY_LOST: &str = "the source no longer has all of the commits after the projection's position";

pub(crate) struct ManagedSource<'a> {
    table: &'a Arc<Table>,
    commits: watch::Receiver<Arc<Snapshot>>,
}

impl<'a> ManagedSource<'a> {
    pub(crate) fn new(table: &'a Arc<Table>) -> Self {
        Self { table, commits: table.watch() }
    }
}

impl ChangeSource for ManagedSource<'_> {
    type Snapshot = (TableView, Pin);

    const IS_WATCHED_WHILE_SUSPENDED: bool = false;

    async fn snapshot(&mut self, _: &Projection, _: &Runtime, _: bool) -> Result<(TableView, Pin)> {
        let refreshed = self.table.refresh().await;
        self.commits.mark_unchanged();
        let view = refreshed.map(|()| self.table.view())?;
        let pin = self.table.pin(view.snapshot.version);
        Ok((view, pin))
    }

    fn base((view, _): &(TableView, Pin)) -> BaseSnapshot {
        BaseSnapshot::Managed(view.clone())
    }

    async fn check_position(
        &self,
        projection: &Projection,
        _: &(TableView, Pin),
        _: &DesiredState,
        _: bool,
    ) -> Result<(), UpkeepError> {
        Ok(projection.settle().await?)
    }

    fn changes_since(
        &self,
        projection: &Projection,
        old: Option<&Position>,
        dirty: &TimeRanges,
        (view, _): &(TableView, Pin),
        desired: &DesiredState,
    ) -> Result<Option<Increment>, UpkeepError> {
        let slices = &projection.definition.slices;
        let is_rebuild = old.is_none_or(|old| projection.needs_rebuild(old, desired));
        // If the commits since the position are unknown, the slices of all rows that have expired stay as they are.
        let (has_slices, mut is_blind) = (projection.store.snapshot().position_id().is_some(), false);
        let mut backlog = match old.map(|old| Backlog::since(old, old.version, view, slices)).transpose()?.flatten() {
            Some(backlog) => backlog,
            None if is_rebuild => {
                is_blind = has_slices;
                let expired_before =
                    old.and_then(|old| old.expired_before).max(slices.expired_before(view).filter(|_| has_slices));
                Backlog { expired_before, ..Backlog::default() }
            }
            None => return Err(UpkeepError::PositionLost(HISTORY_LOST.into())),
        };
        backlog.dirty = backlog.dirty.union(dirty);
        let expired = backlog.expired(slices);
        let still_dropped = old.and_then(|old| old.dropped_before);
        // A rebuild brings back what a shorter retention once dropped, as far as the source has it.
        let still_dropped = if is_rebuild {
            still_dropped.min(backlog.expired_before.map(|it| edge_after(slices, it)))
        } else {
            still_dropped
        };
        let position = Position {
            source: projection.definition.table(),
            version: view.snapshot.version,
            columns: projection.definition.columns(),
            revisions: projection.definition.revisions.clone(),
            generation: desired.generation,
            newest: slices.newest(view),
            expired_before: backlog.expired_before,
            outdated: match old {
                Some(old) if !is_blind && projection.definition.has_made(old) => {
                    old.outdated.union(&backlog.dirty.intersect(&expired)).coarsened(32)
                }
                _ => expired.clone(),
            },
            missed_before: missed_before(old, &backlog, view),
            dropped_before: still_dropped.max(projection.retention_edge(desired, still_dropped)?),
            dimensions: old.map(|old| old.dimensions.clone()).unwrap_or_default(),
            ..Position::default()
        };
        if old == Some(&position) && dirty.is_empty() {
            return Ok(None);
        }
        if is_rebuild {
            backlog.dirty = TimeRanges::all();
            projection.usage.expect(view.snapshot.files.iter().map(|file| file.rows).sum(), true);
        }
        let dropped = before(position.dropped_before);
        let recomputed = backlog.dirty.without(&expired).without(&dropped);

        let removed = recomputed.union(&dropped);
        let added =
            [(view.snapshot.files.clone(), recomputed), (backlog.tail, removed.complement())].map(|(files, times)| {
                RowsToSlice { rows: RowSet::Files(view.table.clone(), files), times, progress: None }
            });
        Ok(Some(Increment {
            removed,
            added: added.into(),
            position: Box::new(|| Ok(position)),
            ends_backfill: is_rebuild,
            has_more: false,
        }))
    }

    async fn wait(&mut self, is_suspended: bool, has_failed: bool) {
        let rows = async {
            tokio::time::sleep(PAUSE).await;
            self.commits.changed().await
        };
        tokio::select! {
            _ = rows, if !is_suspended && !has_failed => {}
            () = tokio::time::sleep(IDLE) => {}
        }
    }
}

/// The time before which the table has dropped rows that no slice holds.
fn missed_before(old: Option<&Position>, backlog: &Backlog, view: &TableView) -> Option<i64> {
    let Some(old) = old else { return view.snapshot.retention_cutoff_ms() };
    let Some(cutoff) = view.snapshot.retention_cutoff_ms() else { return old.missed_before };
    let is_accounted_for = [backlog.expired_before, old.missed_before].into_iter().flatten().any(|time| time >= cutoff);
    if is_accounted_for { old.missed_before } else { Some(cutoff) }
}

/// The first slice boundary at or after `millis`.
fn edge_after(slices: &SliceLayout, millis: i64) -> i64 {
    let edge = slices.touching(&before(Some(millis))).ranges().last().map(|range| range.end);
    edge.and_then(|edge| ticks(edge, TimeUnit::Millisecond).ok()).unwrap_or(millis)
}
