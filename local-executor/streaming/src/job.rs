//! A run that outlasts the server: it takes checkpoints, and after a failure goes on from the last.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hopgate_connectors::Storage;
use hopgate_sql::time::{MILLISECOND, Nanos};
use hopgate_sql::{Result, SqlError, SqlState, apart};
use hopgate_tables::Pin;
use hopgate_tables::storage::Location;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::run::{Checkpoint, Run};
use crate::sink::{Outlet, outbox};
use crate::source::PAUSE;
use crate::state::{Fjall, Measured, Operation};
use crate::{Destination, Plan, Resources};

const RETRY: std::ops::Range<Duration> = Duration::from_millis(500)..Duration::from_secs(10);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum JobState {
    /// Its sources have yet to find where they start.
    Starting,
    Running,
    /// It cannot reach a source, a sink or its disk, and keeps trying.
    Restarting,
    #[default]
    Stopped,
    Finished,
    Failed,
}

impl std::fmt::Display for JobState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What an operator wants to know.
#[derive(Debug, Clone, Default)]
pub struct Health {
    pub state: JobState,
    pub rows_in: u64,
    pub rows_out: u64,
    pub late_rows: u64,
    /// The malformed records that it has passed over.
    pub skipped: u64,
    pub watermark: Option<Nanos>,
    pub checkpoints: u64,
    pub error: Option<SqlError>,
}

pub struct Job {
    id: Uuid,
    directory: PathBuf,
    resources: Arc<Resources>,
    health: watch::Sender<Health>,
    operations: Arc<[Operation; 6]>,
    /// They keep what managed tables have had since the last checkpoint.
    pins: Mutex<Vec<Pin>>,
    running: tokio::sync::Mutex<Option<(CancellationToken, tokio::task::JoinHandle<()>)>>,
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Job({})", self.id)
    }
}

impl Job {
    /// It is stopped, and knows nothing of its checkpoint before [`Self::take_up`].
    pub fn new(id: Uuid, directory: PathBuf, resources: Arc<Resources>) -> Arc<Self> {
        let (health, operations, pins, running) = Default::default();
        Arc::new(Self { id, directory, resources, health, operations, pins, running })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn health(&self) -> Health {
        self.health.borrow().clone()
    }

    /// For each thing that is asked of its store: the name, how often, and how long it took in all.
    pub fn operations(&self) -> impl Iterator<Item = (&'static str, u64, Duration)> {
        Operation::NAMES
            .into_iter()
            .zip(self.operations.iter().map(Operation::totals))
            .map(|(name, (count, took))| (name, count, took))
    }

    /// Whether rows of its last checkpoint may not have reached the sink.
    fn has_undelivered(&self) -> bool {
        outbox(&self.directory, self.health.borrow().checkpoints).exists()
    }

    fn store(&self) -> Result<Arc<Measured>> {
        Location::Local(self.directory.clone()).create_directory()?;
        let store = Box::new(Fjall::new(self.directory.join("state"), self.resources.allowance() / 2, false)?);
        Ok(Arc::new(Measured { store, operations: self.operations.clone() }))
    }

    /// Reads its last checkpoint while it is stopped, and keeps what it has yet to read. This blocks.
    pub fn take_up(&self, plan: &Plan) -> Result<()> {
        if !self.directory.exists() {
            return Err(
                SqlState::DataCorrupted.error(format!("the job's state in {} is gone", self.directory.display()))
            );
        }
        let checkpoint = Checkpoint::read(&*self.store()?)?;
        self.note(plan, &checkpoint);
        if checkpoint.is_finished && !self.has_undelivered() {
            self.set(JobState::Finished, None);
        }
        Ok(())
    }

    fn note(&self, plan: &Plan, checkpoint: &Checkpoint) {
        let pins =
            plan.sources.iter().filter(|_| !checkpoint.is_finished).filter_map(|source| match &source.input.storage {
                Storage::Managed(table) => {
                    Some(table.pin(checkpoint.positions.get(&source.input.id)?.files.versions?.0))
                }
                Storage::External(_) => None,
            });
        *self.pins.lock() = pins.collect();
        self.count(checkpoint);
    }

    fn count(&self, &Checkpoint { number, rows_in, rows_out, late_rows, skipped, .. }: &Checkpoint) {
        self.health.send_modify(|it| {
            *it = Health { checkpoints: number, rows_in, rows_out, late_rows, skipped, ..std::mem::take(it) }
        });
    }

    fn set(&self, state: JobState, error: Option<SqlError>) {
        self.health.send_modify(|health| (health.state, health.error) = (state, error));
    }

    pub fn fail(&self, error: SqlError) {
        tracing::warn!(job = %self.id, %error, "a job has failed");
        self.set(JobState::Failed, Some(error));
    }

    /// Stops it if it runs, and has it go on from its last checkpoint by this plan.
    pub async fn start(self: &Arc<Self>, plan: Plan, destination: Destination) {
        self.stop().await;
        let (job, stop, plan) = (self.clone(), CancellationToken::new(), Arc::new(plan));
        self.set(JobState::Starting, None);
        let work = {
            let stop = stop.clone();
            move || job.keep_running(&plan, &destination, &stop)
        };
        *self.running.lock().await = Some((stop, self.resources.threads.spawn_blocking(work)));
    }

    /// Takes a last checkpoint, and delivers its rows.
    pub async fn stop(&self) {
        if let Some((stop, work)) = self.running.lock().await.take() {
            stop.cancel();
            // The work catches its own panics.
            let _ = work.await;
        }
    }

    /// Waits until its state is none of these, and fails if it then has an error.
    pub async fn outlast(&self, states: &[JobState]) -> Result<JobState> {
        let mut health = self.health.subscribe();
        let health = health.wait_for(|it| !states.contains(&it.state)).await.map_err(SqlError::internal)?;
        health.error.clone().map_or(Ok(health.state), Err)
    }

    fn keep_running(&self, plan: &Arc<Plan>, destination: &Destination, stop: &CancellationToken) {
        let mut retry = RETRY.start;
        loop {
            let (began, outcome) =
                (Instant::now(), catch_unwind(AssertUnwindSafe(|| self.run(plan, destination, stop))));
            match outcome.unwrap_or_else(|_| Err(SqlError::internal("the job has crashed"))) {
                Ok(state) => return self.set(state, None),
                Err(error)
                    if matches!(
                        error.state,
                        SqlState::IoError | SqlState::DiskFull | SqlState::SerializationFailure
                    ) =>
                {
                    tracing::warn!(job = %self.id, %error, "a job restarts");
                    self.set(JobState::Restarting, Some(error));
                }
                Err(error) => return self.fail(error),
            }
            retry = if began.elapsed() > 3 * RETRY.end { RETRY.start } else { RETRY.end.min(retry * 2) };
            if apart(async { tokio::time::timeout(retry, stop.cancelled()).await }).is_ok() {
                return self.set(JobState::Stopped, None);
            }
        }
    }

    fn run(&self, plan: &Arc<Plan>, destination: &Destination, stop: &CancellationToken) -> Result<JobState> {
        let (_share, store) = (self.resources.claim()?, self.store()?);
        let mut saved = Checkpoint::read(&store)?;
        self.note(plan, &saved);
        let mut outlet = Outlet::new(self.id, self.directory.clone(), destination.clone(), plan.schema())?;
        outlet.recover(&saved)?;
        if saved.is_finished {
            return Ok(JobState::Finished);
        }
        let (mut run, mut since, mut has_begun) =
            (Run::start(plan.clone(), &self.resources, store, saved.clone())?, Instant::now(), false);
        loop {
            let is_stopping = stop.is_cancelled();
            if !is_stopping {
                run.step()?.iter().try_for_each(|changes| outlet.push(changes, &run.progress))?;
            }
            let begins = !has_begun && run.has_begun();
            let is_due = since.elapsed() >= plan.options.checkpoint_interval
                || is_stopping
                || run.has_begun() && saved.number == 0;
            let is_due = is_due && run.is_between_transactions();
            if run.progress.is_finished || run.is_full() || is_due && (run.progress != saved || run.is_dirty()) {
                outlet.seal()?;
                run.save()?;
                saved = run.progress.clone();
                self.note(plan, &saved);
                outlet.deliver(&saved)?;
                since = Instant::now();
            }
            self.count(&run.progress);
            self.health.send_modify(|health| {
                health.watermark = run.watermark().map(|it| Nanos::from(it) * MILLISECOND).or(health.watermark)
            });
            if run.progress.is_finished || is_stopping {
                let state = if run.progress.is_finished { JobState::Finished } else { JobState::Stopped };
                return Ok(state);
            } else if begins {
                has_begun = true;
                self.set(JobState::Running, None);
            }
            if run.is_idle() {
                std::thread::sleep(PAUSE);
            }
        }
    }
}
