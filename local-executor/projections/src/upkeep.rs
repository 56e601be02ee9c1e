//! Keeps a projection current. Each round commits new slices together with the position that they
//! cover, so after a crash no row is lost or counted twice.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::TimeUnit;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use futures::TryStreamExt;
use hopgate_connectors::Storage;
use hopgate_exec::{Runtime, Window, unblocked};
use hopgate_tables::{DataFile, Draft, Table, View};
use hopgate_types::time::{TimeRanges, ticks};
use hopgate_types::{Result, SqlError, SqlState};

use crate::backfill::add_slices;
use crate::backlog::Backlog;
use crate::base::Portion;
use crate::position::{Position, before};
use crate::slices::{SLICES, START, column, filtered};
use crate::source::scan;
use crate::{Orders, Projection, estimate_rows};

/// Commits that arrive within this time are taken up together. Queries read them from the tail meanwhile.
const PAUSE: Duration = Duration::from_millis(200);
/// How soon a failed round is tried again, and how often retention is applied.
pub(crate) const IDLE: Duration = Duration::from_secs(10);

pub(crate) const HISTORY_LOST: &str = "the source no longer has all of the commits after the projection's position";

pub(crate) enum Fault {
    /// With the cause.
    PositionLost(String),
    Other(SqlError),
}

impl<E: Into<SqlError>> From<E> for Fault {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

fn within(files: &[Arc<DataFile>], clock: &str, times: &TimeRanges) -> Vec<Arc<DataFile>> {
    files.iter().filter(|file| file.rows_within(clock, times) > 0).cloned().collect()
}

impl Projection {
    /// Runs until [`Self::stop`].
    pub async fn keep_current(self: Arc<Self>, runtime: Arc<Runtime>) {
        self.stopped.run_until_cancelled(self.upkeep(&runtime)).await;
    }

    pub(crate) async fn upkeep(&self, runtime: &Runtime) {
        match &self.source {
            Storage::Managed(table) => self.follow_commits(runtime, table).await,
            Storage::External(table) => self.follow_heads(runtime, table).await,
        }
    }

    async fn follow_commits(&self, runtime: &Runtime, table: &Arc<Table>) {
        let (mut requests, mut commits) = (self.requests.subscribe(), table.watch());
        loop {
            // The view is taken before the orders are read, so that it holds nothing from after a suspension.
            let refreshes = requests.borrow_and_update().1;
            let sight = table.refresh().await;
            commits.mark_unchanged();
            let (view, orders) = (table.view(), self.orders());
            let progress = self.progress();
            let rebuilds = progress.covered.as_ref().is_some_and(|it| self.needs_rebuild(&it.position, &orders));
            if !orders.suspended || refreshes > progress.refreshed || rebuilds {
                let began = std::time::Instant::now();
                let outcome = async {
                    sight?;
                    self.round(runtime, view, &orders).await
                }
                .await;
                self.usage.work(began);
                self.report(outcome, refreshes);
            }
            let waits_for_rows = !orders.suspended && self.progress.borrow().failure.is_none();
            let rows = async {
                tokio::time::sleep(PAUSE).await;
                commits.changed().await
            };
            tokio::select! {
                _ = requests.changed() => {}
                _ = rows, if waits_for_rows => {}
                () = tokio::time::sleep(IDLE) => {}
            }
        }
    }

    pub(crate) fn report(&self, outcome: Result<(), Fault>, refreshes: u64) {
        let lost = if let Err(Fault::PositionLost(cause)) = &outcome { Some(cause.clone()) } else { None };
        let failure = outcome.err().map(|fault| match fault {
            Fault::Other(error) => error,
            Fault::PositionLost(cause) => SqlState::ObjectNotInPrerequisiteState
                .error(format!("position_lost: {cause}"))
                .with_hint(format!("Run ALTER PROJECTION {} REBUILD.", self.name.to_sql())),
        });
        self.progress.send_modify(|progress| {
            if let Some(error) = failure.as_ref().filter(|_| failure != progress.failure) {
                tracing::warn!(projection = %self.name, %error, "upkeep failed");
            }
            (progress.failure, progress.lost, progress.refreshed) = (failure, lost, refreshes);
        });
    }

    async fn round(&self, runtime: &Runtime, view: View, orders: &Orders) -> Result<(), Fault> {
        let slices = &self.definition.slices;
        let _pin = view.table.pin(view.snapshot.version);
        self.settle().await?;
        let covered = self.progress().covered;
        let old = covered.as_ref().map(|covered| &covered.position);
        let is_rebuild = old.is_none_or(|old| self.needs_rebuild(old, orders));
        // With no word on what has happened since, the slices of all that has expired by now stay as they are.
        let (has_slices, mut is_blind) = (self.store.snapshot().mark.is_some(), false);
        let mut backlog = match old.map(|old| Backlog::since(old, &view, slices)).transpose()?.flatten() {
            Some(backlog) => backlog,
            None if is_rebuild => {
                is_blind = has_slices;
                let expired_before =
                    old.and_then(|old| old.expired_before).max(slices.expired_before(&view).filter(|_| has_slices));
                Backlog { expired_before, ..Backlog::default() }
            }
            None => return Err(Fault::PositionLost(HISTORY_LOST.into())),
        };
        let expired = backlog.expired(slices);
        let still_dropped = old.and_then(|old| old.dropped_before);
        // A rebuild brings back what a shorter retention once dropped, as far as the source has it.
        let still_dropped = if is_rebuild {
            still_dropped.min(backlog.expired_before.map(|it| self.edge_after(it)))
        } else {
            still_dropped
        };
        let position = Position {
            source: self.definition.table(),
            version: view.snapshot.version,
            columns: self.definition.columns(),
            revisions: self.definition.revisions.clone(),
            generation: orders.generation,
            newest: slices.newest(&view),
            expired_before: backlog.expired_before,
            outdated: match old {
                Some(old) if !is_blind && self.definition.has_made(old) => {
                    old.outdated.union(&backlog.dirty.intersect(&expired)).coarsened(32)
                }
                _ => expired.clone(),
            },
            missed_before: match old {
                Some(old) if backlog.expired_before.max(old.missed_before) >= view.snapshot.mark => old.missed_before,
                _ => view.snapshot.mark,
            },
            dropped_before: still_dropped.max(self.retention_edge(orders, still_dropped)?),
            ..Position::default()
        };
        if old == Some(&position) {
            return Ok(());
        }
        if is_rebuild {
            backlog.dirty = TimeRanges::all();
            self.usage.expect(view.snapshot.files.iter().map(|file| file.rows).sum(), true);
        }
        let dropped = before(position.dropped_before);
        let recomputed = backlog.dirty.without(&expired).without(&dropped);

        let mut draft = self.draft_without(runtime, &recomputed.union(&dropped)).await?;
        for (files, times) in
            [(view.snapshot.files.clone(), recomputed.clone()), (backlog.tail, recomputed.union(&dropped).complement())]
        {
            add_slices(runtime, self, &mut draft, Portion::Files(view.table.clone(), files), &times, None).await?;
        }
        Ok(self.commit(runtime, draft, position, is_rebuild).await?)
    }

    /// A commit that seemed to fail may have landed, and the next round must then begin where that one ended.
    pub(crate) async fn settle(&self) -> Result<()> {
        self.store.settle().await?;
        self.store.refresh().await?;
        self.take_up()?;
        // Slices that are added to an older position's would count some rows twice.
        let mark = self.store.snapshot().mark;
        self.progress.send_if_modified(|it| it.covered.take_if(|covered| covered.slices.mark < mark).is_some());
        Ok(())
    }

    /// A draft in which the slices of these times are gone.
    pub(crate) async fn draft_without(&self, runtime: &Runtime, times: &TimeRanges) -> Result<Draft> {
        let (covered, columns) = (self.progress().covered, self.definition.columns());
        let stored = covered.as_ref().map(|it| &it.position.columns);
        let changes_columns = stored != Some(&columns) && self.store.snapshot().mark.is_some();
        if changes_columns {
            self.check_convertible(stored.map_or(&[], Vec::as_slice), &times.complement())?;
            self.store.set_layout(self.definition.layout()?, &*self.store.lock().await?).await?;
        }
        let mut draft = self.store.draft().behind(self.lease.borrow().clone());
        draft.lock().await?;
        let files = self.store.snapshot().files.clone();
        let files = if changes_columns { files } else { within(&files, START, times) };
        self.remove_slices(runtime, &mut draft, &files, times).await.map(|()| draft)
    }

    /// Slices that are kept take the new types of their columns. Under other names they would be lost.
    fn check_convertible(&self, stored: &[String], kept: &TimeRanges) -> Result<()> {
        let names = |columns: &[String]| {
            columns.iter().filter_map(|it| it.split(' ').next().map(String::from)).collect::<Vec<_>>()
        };
        if stored.is_empty()
            || names(stored) == names(&self.definition.columns())
            || within(&self.store.snapshot().files, START, kept).is_empty()
        {
            return Ok(());
        }
        Err(SqlState::ObjectNotInPrerequisiteState
            .error("its query now gives other columns than its slices have, and some of those cannot be computed again")
            .with_hint(
                "The slices are kept in its directory. To start again without them, drop the projection and create it.",
            ))
    }

    pub(crate) async fn commit(
        &self,
        runtime: &Runtime,
        mut draft: Draft,
        position: Position,
        is_backfill: bool,
    ) -> Result<()> {
        self.fold(runtime, &mut draft).await?;
        let (store, before) = (self.store.clone(), self.store.snapshot());
        let mark = match draft.fence() {
            // No holder in another epoch has this version, so none writes a position of this number.
            Some(fence) => store.check_fence(fence).map(|()| u64::from(before.version.next()) as i64)?,
            None if store.is_shared() => {
                return Err(SqlState::ObjectNotInPrerequisiteState.error("this executor has no lease"));
            }
            None => before.mark.unwrap_or(0) + 1,
        };
        let position = unblocked(move || position.write(&store, mark).map(|()| position)).await?;
        let slices = draft.commit_with_mark(mark).await?;
        if slices.mark != Some(mark) {
            return self.take_up().map(drop);
        }
        if is_backfill {
            tracing::info!(projection = %self.name, slice_rows = slices.files.iter().map(|file| file.rows).sum::<u64>(), "backfilled");
        }
        self.show(position, slices);
        Ok(())
    }

    /// The first edge of a slice at or after a millisecond.
    fn edge_after(&self, millis: i64) -> i64 {
        let edge = self.definition.slices.touching(&before(Some(millis))).ranges().last().map(|range| range.end);
        edge.and_then(|edge| ticks(edge, TimeUnit::Millisecond).ok()).unwrap_or(millis)
    }

    /// Where retention now ends. It moves in steps of a twentieth, so that files are seldom rewritten.
    pub(crate) fn retention_edge(&self, orders: &Orders, present: Option<i64>) -> Result<Option<i64>> {
        let Some((retention, cut)) = orders.options.retention.as_ref().zip(self.definition.slices.cut.as_ref()) else {
            return Ok(None);
        };
        let cutoff = retention.cutoff((!cut.is_instant).then_some(&self.definition.zone))?;
        let edge = ticks(cut.grid.floor(cutoff), TimeUnit::Millisecond)?;
        Ok(Some(edge).filter(|edge| {
            present.is_none_or(|present| i128::from(edge - present) >= retention.length.as_millis() as i128 / 20)
        }))
    }

    fn stored(&self, files: Vec<Arc<DataFile>>) -> Result<LogicalPlan> {
        scan(SLICES, Portion::Files(self.store.clone(), files), self.definition.schema.clone())
    }

    async fn remove_slices(
        &self,
        runtime: &Runtime,
        draft: &mut Draft,
        files: &[Arc<DataFile>],
        times: &TimeRanges,
    ) -> Result<()> {
        let kept = times.complement();
        for file in files {
            if file.rows_within(START, &kept) > 0 {
                let rest =
                    filtered(self.stored(vec![file.clone()])?, [kept.condition(&column(START), &Window::BOUND_TYPE)])?;
                self.write(runtime, draft, rest).await?;
            }
            draft.remove_files(std::slice::from_ref(file))?;
        }
        Ok(())
    }

    /// Merges small files, folding the partial rows that late data has left for one slice.
    async fn fold(&self, runtime: &Runtime, draft: &mut Draft) -> Result<()> {
        let crowded = draft.view().await?.snapshot.crowded_files();
        if !crowded.is_empty() {
            let slices = &self.definition.slices;
            self.write(runtime, draft, slices.folded(self.stored(crowded.clone())?, &slices.all_columns())?).await?;
            draft.remove_files(&crowded)?;
        }
        Ok(())
    }

    /// Writes slices to files of their own, in the order of their starts, so that a window is found by bisection.
    async fn write(&self, runtime: &Runtime, draft: &mut Draft, mut slices: LogicalPlan) -> Result<()> {
        if self.definition.slices.cut.is_some() {
            slices = LogicalPlanBuilder::new(slices).sort([column(START).sort(true, true)])?.build()?;
        }
        let mut batches = runtime.prepare(slices, estimate_rows).await?.run()?;
        while let Some(batch) = batches.try_next().await? {
            draft.append(batch).await?;
        }
        draft.end_file().await
    }
}
