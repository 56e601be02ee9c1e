//! A projection at run time: its desired state, its progress and its health.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use hopgate_connectors::Storage;
use hopgate_exec::RemoteRunner;
use hopgate_tables::{DataFile, Fence, Pin, Snapshot, Table};
use hopgate_types::time::{MILLISECOND, Nanos};
use hopgate_types::{Name, Result, SqlError, SqlState};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::dictionary::slice_files;
use crate::join::StarJoin;
use crate::maintenance::{CorrectionCache, Lag, Position, SourceObservation, UpkeepFailure};
use crate::{ProjectionDefinition, ProjectionOptions, Usage};

const SAMPLES_KEPT: usize = 360;

/// What the catalog asks of a projection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DesiredState {
    pub options: ProjectionOptions,
    pub suspended: bool,
    /// The slices are rebuilt when this is above the generation in their position.
    pub generation: u64,
}

/// Slices together with the position that they cover.
#[derive(Debug)]
pub(crate) struct CoveredSlices {
    pub(crate) position: Position,
    pub(crate) slices: Arc<Snapshot>,
    /// The snapshot's files without those of the dictionary.
    pub(crate) files: Vec<Arc<DataFile>>,
    pub(crate) corrections: CorrectionCache,
    /// Pins the tables' versions, so that what came after stays readable for as long as a statement holds this
    /// position.
    _pins: Vec<Pin>,
}

impl CoveredSlices {
    pub(crate) fn has_dictionary(&self) -> bool {
        self.files.len() < self.slices.files.len()
    }
}

/// A projection's state at one moment.
#[derive(Debug, Clone, Default)]
pub struct ProjectionProgress {
    pub(crate) covered: Option<Arc<CoveredSlices>>,
    pub(crate) failure: Option<SqlError>,
    /// Why the position is lost, if that is the failure. Only a rebuild recovers from it.
    pub(crate) lost: Option<String>,
    /// The latest observation of an external source.
    pub(crate) observation: Option<SourceObservation>,
    /// How many requests to refresh have been served.
    pub(crate) refreshed: u64,
    /// Set for a statement if the projection's owner is not its role, the table's owner or a superuser. The
    /// projection's own `max-lag` then cannot make that statement's answer stale.
    pub is_foreign: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProjectionState {
    Backfilling,
    Running,
    Suspended,
    Failed,
}

impl std::fmt::Display for ProjectionState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Backfilling => "backfilling",
            Self::Running => "running",
            Self::Suspended => "suspended",
            Self::Failed => "failed",
        })
    }
}

/// A projection's status at one moment, for monitoring.
#[derive(Debug, Clone)]
pub struct ProjectionHealth {
    pub at: Nanos,
    pub state: ProjectionState,
    pub watermark: Option<Nanos>,
    pub lag: Option<Duration>,
    /// The slices lack rows before this time, because of the projection's retention or the source's.
    pub complete_from: Option<Nanos>,
    /// How many queries the projection has answered since the server started.
    pub hits: u64,
    pub bytes: u64,
    pub error: Option<String>,
    /// How many malformed source records were skipped.
    pub skipped: u64,
}

/// An open projection, shared by its upkeep task and the queries that read it.
#[derive(Debug)]
pub struct Projection {
    pub id: Uuid,
    name: Mutex<Name>,
    pub definition: ProjectionDefinition,
    pub(crate) source: Storage,
    /// The dimensions' tables, in the order of the definition.
    pub(crate) dimensions: Vec<Arc<Table>>,
    pub(crate) join: Arc<StarJoin>,
    /// The managed table that holds the slices.
    pub(crate) store: Arc<Table>,
    /// The desired state, and how many refreshes have been requested.
    pub(crate) requests: watch::Sender<(DesiredState, u64)>,
    pub(crate) progress: watch::Sender<ProjectionProgress>,
    pub(crate) stopped: CancellationToken,
    pub usage: Usage,
    /// Each statement that has pinned it holds a copy.
    pub(crate) readers: Arc<()>,
    /// In a deployment of several processes, the lease if this process holds it.
    pub(crate) lease: watch::Sender<Option<Arc<Fence>>>,
    /// The failure that the lease holder has reported, if another process holds the lease.
    pub(crate) holder_failure: watch::Sender<Option<UpkeepFailure>>,
    /// Where a large backfill runs.
    pub(crate) cluster: Option<Arc<dyn RemoteRunner>>,
    /// The projections that the first backfill may read in place of the table.
    pub(crate) others: Mutex<Vec<Weak<Self>>>,
    samples: Mutex<VecDeque<ProjectionHealth>>,
}

impl Projection {
    /// Opens the slices in `store` at their committed position. [`Self::keep_current`] then runs the upkeep.
    pub fn open(
        id: Uuid,
        name: Name,
        definition: ProjectionDefinition,
        desired: DesiredState,
        storage_of: impl Fn(Uuid) -> Result<Storage>,
        store: Arc<Table>,
        cluster: Option<Arc<dyn RemoteRunner>>,
    ) -> Result<Arc<Self>> {
        let dimensions = definition.dimension_tables().map(|table| match storage_of(table)? {
            Storage::Managed(table) => Ok(table),
            Storage::External(_) => Err(SqlError::internal("a dimension is not a managed table")),
        });
        let projection = Self {
            id,
            name: name.into(),
            source: storage_of(definition.table())?,
            dimensions: dimensions.collect::<Result<_>>()?,
            join: StarJoin::of_projection(&definition, id)?,
            definition,
            store,
            requests: watch::Sender::new((desired, 0)),
            progress: watch::Sender::default(),
            stopped: CancellationToken::new(),
            usage: Usage::new(),
            readers: Arc::default(),
            lease: watch::Sender::default(),
            holder_failure: watch::Sender::default(),
            cluster,
            others: Mutex::default(),
            samples: Mutex::default(),
        };
        projection.load_position()?;
        Ok(Arc::new(projection))
    }

    /// Loads and publishes the position of the stored slices, if it is newer than the published one. Returns whether it
    /// did.
    pub(crate) fn load_position(&self) -> Result<bool> {
        let (slices, shown) = (self.store.snapshot(), self.progress().covered.and_then(|it| it.slices.position_id()));
        let Some(position_id) = slices.position_id().filter(|position_id| Some(*position_id) > shown) else {
            return Ok(false);
        };
        match Position::read(&self.store, position_id)? {
            Ok(position) if position.source == self.definition.table() => {
                self.publish(position, slices);
                Ok(true)
            }
            // Slices without a position cannot be used. Upkeep replaces those that it can compute again.
            unusable => {
                tracing::warn!(projection = %self.name(), cause = ?unusable.err(), "the position is unusable; backfilling again");
                Ok(false)
            }
        }
    }

    /// Publishes slices and their position to queries.
    pub(crate) fn publish(&self, position: Position, slices: Arc<Snapshot>) {
        let base = if let Storage::Managed(table) = &self.source { Some(table.pin(position.version)) } else { None };
        let dimensions = self.dimensions.iter().zip(&position.dimensions).map(|(table, then)| table.pin(then.version));
        let _pins = base.into_iter().chain(dimensions).collect();
        // Another thread may have published a later position meanwhile.
        self.progress.send_modify(|progress| {
            if progress.covered.as_ref().is_none_or(|it| it.slices.position_id() < slices.position_id()) {
                let (files, corrections) = (slice_files(&slices.files), CorrectionCache::default());
                progress.covered = Some(Arc::new(CoveredSlices { position, slices, files, corrections, _pins }))
            }
        });
    }

    /// Whether a rebuild is due: one was requested, or the slices have outdated function revisions or column types.
    pub(crate) fn needs_rebuild(&self, position: &Position, desired: &DesiredState) -> bool {
        position.generation < desired.generation || !self.definition.has_made(position)
    }

    /// Lets the first backfill read one of these, if it is finer. This comes before upkeep starts.
    pub fn offer_sources<'a>(&self, others: impl Iterator<Item = &'a Arc<Self>>) {
        *self.others.lock() = others.filter(|it| it.id != self.id).map(Arc::downgrade).collect();
    }

    pub fn name(&self) -> Name {
        self.name.lock().clone()
    }

    pub fn rename(&self, name: Name) {
        *self.name.lock() = name;
    }

    pub fn dimensions(&self) -> &[Arc<Table>] {
        &self.dimensions
    }

    pub fn store(&self) -> &Arc<Table> {
        &self.store
    }

    /// Whether the slices cover some version of the source. A managed source is then pinned from that version on.
    pub fn has_position(&self) -> bool {
        self.progress.borrow().covered.is_some()
    }

    pub fn progress(&self) -> ProjectionProgress {
        self.progress.borrow().clone()
    }

    pub fn desired(&self) -> DesiredState {
        self.requests.borrow().0.clone()
    }

    /// Sets the desired state. After a suspension, upkeep reads no row that is committed later.
    pub fn set_desired_state(&self, desired: DesiredState) {
        self.requests.send_modify(|(own, _)| *own = desired);
    }

    /// Makes upkeep poll the source at once, as is needed when the source's options have changed.
    pub fn wake(&self) {
        self.requests.send_modify(|_| {});
    }

    /// Waits until the slices cover what the source holds at the call, even if the projection is suspended.
    pub async fn refresh(&self) -> Result<()> {
        let mut ticket = 0;
        self.requests.send_modify(|(_, refreshes)| {
            *refreshes += 1;
            ticket = *refreshes;
        });
        let mut progress = self.progress.subscribe();
        let served = async { progress.wait_for(|it| it.refreshed >= ticket).await.ok().map(|it| it.failure.clone()) };
        match self.stopped.run_until_cancelled(served).await.flatten() {
            Some(None) => Ok(()),
            Some(Some(error)) => Err(SqlError {
                message: format!("the upkeep of projection \"{}\" failed: {}", self.name(), error.message),
                ..error
            }),
            None => Err(SqlState::ObjectNotInPrerequisiteState
                .error(format!("projection \"{}\" was dropped or stopped", self.name()))),
        }
    }

    /// Ends its upkeep for good.
    pub fn stop(&self) {
        self.stopped.cancel();
    }

    pub fn health(&self, now: Nanos) -> ProjectionHealth {
        let (progress, desired, slices) = (self.progress(), self.desired(), &self.definition.slices);
        let failure = progress.failure.clone().or(self.store.damage());
        let position = progress.covered.as_ref().map(|covered| &covered.position);
        let nanos = |millis: i64| Nanos::from(millis) * MILLISECOND;
        let (watermark, lag) = match (&self.source, position) {
            (_, None) => (None, None),
            (Storage::Managed(table), Some(position)) => {
                let view = table.view();
                let delay =
                    slices.lag_time_column(&view).and_then(|time_column| time_column.watermark_delay).unwrap_or(0);
                (position.newest.map(|newest| nanos(newest) - delay), Lag::of(position, &view, slices, now).ok())
            }
            (Storage::External(_), Some(position)) => {
                let (observation, has_failed) = (progress.observation.as_ref(), progress.failure.is_some());
                let behind_since =
                    observation.and_then(|it| it.behind_since).or(has_failed.then(|| progress.complete_at()));
                (
                    observation.and_then(|it| it.watermark(&position.source_progress, slices, now)),
                    Some(Lag::since(behind_since, now)),
                )
            }
        };
        let views: Vec<_> = self.dimensions.iter().map(Table::view).collect();
        let lag = lag.zip(position).and_then(|(lag, position)| lag.with_dimensions(position, &views, now).ok());
        let state = match position {
            _ if failure.is_some() => ProjectionState::Failed,
            _ if desired.suspended => ProjectionState::Suspended,
            Some(position) if !self.needs_rebuild(position, &desired) && !position.source_progress.is_partial => {
                ProjectionState::Running
            }
            _ => ProjectionState::Backfilling,
        };
        ProjectionHealth {
            at: now,
            state,
            watermark,
            lag: lag.filter(|_| progress.lost.is_none()).map(Lag::total),
            complete_from: position.and_then(|it| it.dropped_before.max(it.missed_before)).map(nanos),
            hits: self.usage.all().hits,
            bytes: self.store.snapshot().bytes(),
            skipped: position.map_or(0, |it| it.source_progress.skipped()),
            error: failure.map(|error| error.message),
        }
    }

    /// Whether it has slices of rows that have expired in its source.
    pub fn outlasts_rows(&self) -> bool {
        self.progress().covered.is_some_and(|covered| {
            let it = &covered.position;
            it.expired_before > it.missed_before.max(it.dropped_before) || it.has_expired_records()
        })
    }

    /// Adds the current health to the history.
    pub fn sample(&self, now: Nanos) {
        let health = self.health(now);
        let mut samples = self.samples.lock();
        if samples.len() == SAMPLES_KEPT {
            samples.pop_front();
        }
        samples.push_back(health);
    }

    /// The recent samples of health, followed by the current health.
    pub fn history(&self, now: Nanos) -> Vec<ProjectionHealth> {
        let present = self.health(now);
        self.samples.lock().iter().cloned().chain([present]).collect()
    }
}
