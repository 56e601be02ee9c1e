//! Keeps a projection current. Each round commits new slices together with the position that they cover, so after a
//! crash no row is lost or counted twice.

use std::sync::Arc;
use std::time::Instant;

use hopgate_connectors::Storage;
use hopgate_exec::Runtime;
use hopgate_types::{SqlError, SqlState};

use super::backfill::add_slices;
use super::change_source::{ChangeSource, Increment, UpkeepError};
use super::dimensions::{DimensionSnapshot, DimensionStep, DimensionWatch};
use super::external::ExternalSource;
use super::managed::ManagedSource;
use super::position::Position;
use crate::{DesiredState, Projection};

/// How often a round begins if files are removed from under it.
const MOST_TRIES: u32 = 3;

impl Projection {
    /// Runs upkeep, with no lease, until [`Self::stop`].
    pub async fn keep_current(self: Arc<Self>, runtime: Arc<Runtime>) {
        self.stopped.run_until_cancelled(self.upkeep(&runtime)).await;
    }

    /// Publishes a round's outcome, and that the first `refreshes` refresh requests have been served.
    pub(crate) fn report(&self, outcome: Result<(), UpkeepError>, refreshes: u64) {
        let lost = if let Err(UpkeepError::PositionLost(cause)) = &outcome { Some(cause.clone()) } else { None };
        let failure = outcome.err().map(|fault| match fault {
            UpkeepError::Other(error) => error,
            UpkeepError::PositionLost(cause) => SqlState::ObjectNotInPrerequisiteState
                .error(format!("position_lost: {cause}"))
                .with_hint(format!("Run ALTER PROJECTION {} REBUILD.", self.name().to_sql())),
        });
        self.progress.send_modify(|progress| {
            if let Some(error) = failure.as_ref().filter(|_| failure != progress.failure) {
                tracing::warn!(projection = %self.name(), %error, "upkeep failed");
            }
            (progress.failure, progress.lost, progress.refreshed) = (failure, lost, refreshes);
        });
    }

    pub(crate) async fn upkeep(self: &Arc<Self>, runtime: &Runtime) {
        match &self.source {
            Storage::Managed(table) => self.run_rounds(runtime, ManagedSource::new(table)).await,
            Storage::External(table) => self.run_rounds(runtime, ExternalSource::new(table)).await,
        }
    }

    async fn run_rounds(self: &Arc<Self>, runtime: &Runtime, mut source: impl ChangeSource) {
        let (mut requests, mut is_doubtful) = (self.requests.subscribe(), true);
        let mut dimensions = DimensionWatch::new(&self.dimensions);
        let others = std::mem::take(&mut *self.others.lock());
        if let Err(error) = self.backfill_from(runtime, &others).await {
            tracing::debug!(projection = %self.name(), %error, "the backfill reads the table");
        }
        loop {
            let refreshes = requests.borrow_and_update().1;
            let is_suspended = self.round(runtime, &mut source, &mut dimensions, refreshes, is_doubtful).await;
            is_doubtful = self.progress.borrow().failure.is_some();
            tokio::select! {
                _ = requests.changed() => {}
                () = source.wait(is_suspended, is_doubtful) => {}
                () = dimensions.changed(), if !is_suspended && !is_doubtful => {}
            }
        }
    }

    /// Runs one round, which serves the first `refreshes` refresh requests. Returns whether the projection was
    /// suspended.
    async fn round<S: ChangeSource>(
        self: &Arc<Self>,
        runtime: &Runtime,
        source: &mut S,
        dimensions: &mut DimensionWatch<'_>,
        refreshes: u64,
        is_doubtful: bool,
    ) -> bool {
        let (began, mut tries) = (Instant::now(), 0);
        if let Err(error) = self.migrate(runtime).await {
            self.report(Err(error.into()), refreshes);
            return self.desired().suspended;
        }
        loop {
            // The snapshot is taken first, so that it holds nothing from after a suspension.
            let snapshot = async {
                Ok::<_, SqlError>((source.snapshot(self, runtime, is_doubtful).await?, dimensions.snapshot().await?))
            }
            .await;
            let (desired, progress) = (self.desired(), self.progress());
            let is_refresh = refreshes > progress.refreshed;
            let is_rebuild = progress.covered.is_some_and(|covered| self.needs_rebuild(&covered.position, &desired));
            let is_due = !desired.suspended || is_refresh || is_rebuild;
            if is_due || S::IS_WATCHED_WHILE_SUSPENDED {
                let outcome = async {
                    let snapshot = snapshot.as_ref().map_err(SqlError::clone)?;
                    source.check_position(self, &snapshot.0, &desired, is_doubtful).await?;
                    if is_due { self.catch_up(runtime, source, snapshot, &desired, is_refresh).await } else { Ok(()) }
                };
                let outcome = outcome.await;
                tries += 1;
                if let (Err(UpkeepError::Other(_)), Ok((snapshot, _)), ..MOST_TRIES) = (&outcome, &snapshot, tries)
                    && source.has_lost_part(snapshot).await
                {
                    continue;
                }
                self.usage.work(began);
                self.report(outcome, refreshes);
            }
            return desired.suspended;
        }
    }

    /// Commits increments until the slices cover the snapshot. A change of the desired state ends that early, unless a
    /// REFRESH is waiting.
    async fn catch_up<S: ChangeSource>(
        self: &Arc<Self>,
        runtime: &Runtime,
        source: &S,
        (snapshot, dimensions): &(S::Snapshot, DimensionSnapshot),
        desired: &DesiredState,
        is_refresh: bool,
    ) -> Result<(), UpkeepError> {
        loop {
            let covered = self.progress().covered;
            let step = self
                .dimension_step(runtime, covered.as_ref(), &S::base(snapshot), dimensions, desired, is_refresh)
                .await?;
            let increment =
                source.changes_since(self, step.position.as_ref(), &step.correction.dirty, snapshot, desired)?;
            let corrected = step.position.clone().map(|it| Position { dimensions: step.positions(), ..it });
            let increment = increment
                .or(corrected.filter(|it| Some(it) != covered.as_ref().map(|it| &it.position)).map(Increment::none));
            let has_more = increment.as_ref().is_some_and(|it| it.has_more);
            if let Some(increment) = increment {
                self.apply(runtime, increment, &step).await?;
            }
            source.note_progress(self, snapshot);
            if !has_more || !is_refresh && self.desired() != *desired {
                return Ok(());
            }
        }
    }

    async fn apply(
        self: &Arc<Self>,
        runtime: &Runtime,
        increment: Increment,
        step: &DimensionStep,
    ) -> Result<(), UpkeepError> {
        let mut writer = self.transaction_without(runtime, &step.correction, &increment.removed).await?;
        for rows in increment.added {
            let joined = rows.rows.clone().joined(&self.join, &step.side);
            if let Err(error) = add_slices(runtime, self, &mut writer, rows, &step.side).await {
                return Err(super::culprit::with_row(runtime, &self.definition, joined, error).await.into());
            }
        }
        let position = Position { dimensions: step.positions(), ..(increment.position)()? };
        Ok(self.commit(runtime, writer, position, increment.ends_backfill).await?)
    }
}
