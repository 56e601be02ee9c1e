//! A projection at run time: what it has been told, how far it has come, and how it is doing.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hopgate_sql::time::{MILLISECOND, Nanos};
use hopgate_sql::{Name, Result, SqlError, SqlState};
use hopgate_tables::{Pin, Snapshot, Table};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::backlog::Lag;
use crate::position::Position;
use crate::{Definition, ProjectionOptions};

const SAMPLES_KEPT: usize = 360;

/// What the catalog asks of a projection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Orders {
    pub options: ProjectionOptions,
    pub suspended: bool,
    /// The slices are computed anew when this is above their own.
    pub generation: u64,
}

/// Slices together with the position that they cover.
#[derive(Debug)]
pub(crate) struct Covered {
    pub(crate) position: Position,
    pub(crate) slices: Arc<Snapshot>,
    /// Keeps the tail for as long as a statement holds this position.
    pub(crate) _pin: Pin,
}

/// A projection's state at one moment.
#[derive(Debug, Clone, Default)]
pub struct Progress {
    pub(crate) covered: Option<Arc<Covered>>,
    pub(crate) failure: Option<SqlError>,
    /// The failure is that the position is lost, which only a rebuild mends.
    pub(crate) is_lost: bool,
    /// How many requests to refresh have been served.
    pub(crate) refreshed: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Backfilling,
    Running,
    Suspended,
    Failed,
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Backfilling => "backfilling",
            Self::Running => "running",
            Self::Suspended => "suspended",
            Self::Failed => "failed",
        })
    }
}

/// What an operator wants to know.
#[derive(Debug, Clone)]
pub struct Health {
    pub at: Nanos,
    pub state: State,
    pub watermark: Option<Nanos>,
    pub lag: Option<Duration>,
    /// Its slices lack rows before this, because of its own retention or its source's.
    pub complete_from: Option<Nanos>,
    /// Since the server started.
    pub hits: u64,
    pub bytes: u64,
    pub error: Option<String>,
}

#[derive(Debug)]
pub struct Projection {
    pub id: Uuid,
    pub name: Name,
    pub definition: Definition,
    pub(crate) source: Arc<Table>,
    pub(crate) store: Arc<Table>,
    /// With the number of requests to refresh.
    pub(crate) requests: watch::Sender<(Orders, u64)>,
    pub(crate) progress: watch::Sender<Progress>,
    pub(crate) stopped: CancellationToken,
    hits: AtomicU64,
    samples: Mutex<VecDeque<Health>>,
}

impl Projection {
    /// Takes up the slices in `store` where they were left. [`Self::keep_current`] then runs it.
    pub fn open(
        id: Uuid,
        name: Name,
        definition: Definition,
        orders: Orders,
        source: Arc<Table>,
        store: Arc<Table>,
    ) -> Arc<Self> {
        let slices = store.snapshot();
        let progress = match slices.mark.map(|mark| Position::read(&store, mark)) {
            None => Progress::default(),
            Some(Ok(position)) if position.source == definition.table() && position.columns == definition.columns() => {
                let _pin = source.pin(position.version);
                Progress { covered: Some(Arc::new(Covered { position, slices, _pin })), ..Progress::default() }
            }
            Some(unusable) => {
                // With no position the slices say nothing, and the first round of upkeep replaces them.
                tracing::warn!(projection = %name, cause = ?unusable.err(), "the position is unusable; backfilling again");
                Progress::default()
            }
        };
        Arc::new(Self {
            id,
            name,
            definition,
            source,
            store,
            requests: watch::Sender::new((orders, 0)),
            progress: watch::Sender::new(progress),
            stopped: CancellationToken::new(),
            hits: AtomicU64::new(0),
            samples: Mutex::default(),
        })
    }

    pub fn store(&self) -> &Arc<Table> {
        &self.store
    }

    pub fn progress(&self) -> Progress {
        self.progress.borrow().clone()
    }

    pub(crate) fn orders(&self) -> Orders {
        self.requests.borrow().0
    }

    /// Gives new orders. After a suspension, upkeep takes up no row that is committed later.
    pub fn order(&self, orders: Orders) {
        self.requests.send_modify(|(own, _)| *own = orders);
    }

    /// Waits until it covers what the source holds now, even if it is suspended.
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
                message: format!("the upkeep of projection \"{}\" failed: {}", self.name, error.message),
                ..error
            }),
            None => Err(SqlState::ObjectNotInPrerequisiteState
                .error(format!("projection \"{}\" was dropped or stopped", self.name))),
        }
    }

    /// Ends its upkeep for good.
    pub fn stop(&self) {
        self.stopped.cancel();
    }

    pub fn count_hit(&self) {
        self.hits.fetch_add(1, Ordering::Relaxed);
    }

    pub fn health(&self, now: Nanos) -> Health {
        let (progress, orders, view) = (self.progress(), self.orders(), self.source.view());
        let position = progress.covered.as_ref().map(|covered| &covered.position);
        let slices = &self.definition.slices;
        let nanos = |millis: i64| Nanos::from(millis) * MILLISECOND;
        let delay = slices.lag_clock(&view).and_then(|clock| clock.watermark_delay).unwrap_or(0);
        let state = match position {
            _ if progress.failure.is_some() => State::Failed,
            _ if orders.suspended => State::Suspended,
            Some(position) if position.generation >= orders.generation => State::Running,
            _ => State::Backfilling,
        };
        Health {
            at: now,
            state,
            watermark: position.and_then(|it| it.newest).map(|newest| nanos(newest) - delay),
            lag: position
                .filter(|_| !progress.is_lost)
                .and_then(|it| Lag::of(it, &view, slices, now).ok())
                .map(Lag::total),
            complete_from: position.and_then(|it| it.dropped_before.max(it.missed_before)).map(nanos),
            hits: self.hits.load(Ordering::Relaxed),
            bytes: self.store.snapshot().bytes(),
            error: progress.failure.map(|error| error.message),
        }
    }

    /// Adds the present to its history.
    pub fn sample(&self, now: Nanos) {
        let health = self.health(now);
        let mut samples = self.samples.lock();
        if samples.len() == SAMPLES_KEPT {
            samples.pop_front();
        }
        samples.push_back(health);
    }

    /// The recent samples, and the present.
    pub fn history(&self, now: Nanos) -> Vec<Health> {
        let present = self.health(now);
        self.samples.lock().iter().cloned().chain([present]).collect()
    }
}
