//! A run that outlasts the server: it takes checkpoints, and after a failure goes on from the last.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture, Shared};
use hopgate_connectors::Storage;
use hopgate_exec::block_in_place;
use hopgate_tables::io::{Location, make_private};
use hopgate_tables::{Fence, Pin, Version};
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::run::{Checkpoint, RunKind, StreamRun};
use crate::sink::{SinkCommitter, outbox};
use crate::source::PAUSE;
use crate::state::{Fjall, MeasuredStore, OperationStats, Slate, Store};
use crate::{Resources, SinkTable, StreamPlan};

const RETRY: std::ops::Range<Duration> = Duration::from_millis(500)..Duration::from_secs(10);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct JobHealth {
    pub state: JobState,
    pub rows_in: u64,
    pub rows_out: u64,
    pub late_rows: u64,
    /// The malformed records that it has passed over.
    pub skipped: u64,
    /// In milliseconds.
    pub watermark: Option<i64>,
    pub checkpoints: u64,
    pub error: Option<SqlError>,
}

/// Where a job keeps its state.
#[derive(Debug, Clone)]
pub struct StateLocation {
    /// On this machine. With remote state, nothing in it is needed again.
    pub directory: PathBuf,
    pub remote: Option<Location>,
}

/// What only the process that runs a job knows of it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct JobReport {
    pub health: JobHealth,
    /// As EXPLAIN has them: the depth, the text, and the rows that it has given since the job was last started.
    pub operators: Vec<(usize, String, Option<u64>)>,
    /// For each thing that is asked of its store: the name, how often, and how long it took in all.
    pub operations: Vec<(String, u64, Duration)>,
    /// The managed tables that it reads, by their identities, each with the version from which it needs its history.
    pub pins: Vec<(String, Version)>,
}

pub struct Job {
    id: Uuid,
    home: StateLocation,
    /// Another process's, which stands in for its own.
    mirrored: Mutex<Option<JobReport>>,
    resources: Arc<Resources>,
    health: watch::Sender<JobHealth>,
    operations: Arc<[OperationStats; 6]>,
    /// They keep what managed tables have had since the last checkpoint.
    pins: Mutex<Vec<Pin>>,
    lines: Mutex<Vec<crate::plan::ExplainLine>>,
    /// What ends the last run that was asked for, and its end.
    running: Mutex<Option<(CancellationToken, Shared<BoxFuture<'static, ()>>)>>,
}

impl StateLocation {
    /// S3 has no empty directories.
    const MARK: &str = "_job";

    /// For a new job. It blocks.
    pub fn create(&self) -> Result<()> {
        match &self.remote {
            Some(remote) => remote.write_durably(Self::MARK, b""),
            None => {
                Location::Local(self.directory.clone()).create_directory().and_then(|()| make_private(&self.directory))
            }
        }
    }
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Job({})", self.id)
    }
}

impl Job {
    /// It is stopped, and knows nothing of its checkpoint before [`Self::take_up`].
    pub fn new(id: Uuid, home: StateLocation, resources: Arc<Resources>) -> Arc<Self> {
        let (health, operations, pins, lines, running, mirrored) = Default::default();
        Arc::new(Self { id, home, mirrored, resources, health, operations, pins, lines, running })
    }

    pub fn home(&self) -> &StateLocation {
        &self.home
    }

    pub fn health(&self) -> JobHealth {
        self.health.borrow().clone()
    }

    pub fn report(&self) -> JobReport {
        self.mirrored.lock().clone().unwrap_or_else(|| {
            let line = |(depth, text, rows): &crate::plan::ExplainLine| {
                (*depth, text.clone(), rows.as_ref().map(|it| it.load(Ordering::Relaxed)))
            };
            let operations = OperationStats::NAMES.into_iter().zip(self.operations.iter().map(OperationStats::totals));
            JobReport {
                health: self.health(),
                operators: self.lines.lock().iter().map(line).collect(),
                operations: operations.map(|(name, (count, took))| (name.into(), count, took)).collect(),
                pins: self.pins.lock().iter().map(Pin::place).collect(),
            }
        })
    }

    /// Shows what another process says of it, until [`Self::take_up`].
    pub fn mirror(&self, report: JobReport) {
        self.pins.lock().clear();
        self.health.send_replace(report.health.clone());
        *self.mirrored.lock() = Some(report);
    }

    /// Whether rows of its last checkpoint may not have reached the sink.
    fn has_undelivered(&self, saved: &Checkpoint) -> Result<bool> {
        match self.home.remote.as_ref().zip(saved.outbox.as_ref()) {
            Some((remote, name)) => remote.join(name).exists(),
            None => Ok(outbox(&self.home.directory, saved.number).exists()),
        }
    }

    fn store(&self, fence: Option<&Arc<Fence>>) -> Result<Arc<MeasuredStore>> {
        let (StateLocation { directory, remote }, bytes) = (&self.home, self.resources.allowance() / 2);
        fence.iter().try_for_each(|fence| fence.check())?;
        let place = remote.clone().unwrap_or_else(|| Location::Local(directory.clone()));
        if !remote.as_ref().map_or(place.clone(), |it| it.join(StateLocation::MARK)).exists()? {
            return Err(SqlState::DataCorrupted.error(format!("the job's state in {place} is gone")));
        } else if remote.is_some() {
            // An outbox from an earlier lease may be one that no checkpoint names. If it stays, the next step fails.
            let _ = std::fs::remove_dir_all(directory);
            std::fs::create_dir(directory)
                .map_err(|error| SqlError::io(format_args!("create {}", directory.display()), &error))?;
        }
        let store: Box<dyn Store> = match remote {
            Some(remote) => Box::new(Slate::open(remote, bytes, self.resources.threads.clone(), fence.cloned())?),
            None => Box::new(Fjall::new(directory.join("state"), bytes, false)?),
        };
        Ok(Arc::new(MeasuredStore { store, operations: self.operations.clone() }))
    }

    /// Reads its last checkpoint while it is stopped, and keeps what it has yet to read. This blocks.
    pub fn take_up(&self, plan: &StreamPlan, fence: Option<&Arc<Fence>>) -> Result<()> {
        let checkpoint = Checkpoint::read(&*self.store(fence)?)?;
        (*self.lines.lock(), *self.mirrored.lock()) = (plan.lines(), None);
        self.note(plan, &checkpoint);
        let is_finished = checkpoint.is_finished && !self.has_undelivered(&checkpoint)?;
        self.set(if is_finished { JobState::Finished } else { JobState::Stopped }, None);
        Ok(())
    }

    fn note(&self, plan: &StreamPlan, checkpoint: &Checkpoint) {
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
            *it = JobHealth { checkpoints: number, rows_in, rows_out, late_rows, skipped, ..std::mem::take(it) }
        });
    }

    fn set(&self, state: JobState, error: Option<SqlError>) {
        self.health.send_modify(|health| (health.state, health.error) = (state, error));
    }

    pub fn fail(&self, error: SqlError) {
        tracing::warn!(job = %self.id, %error, "a job has failed");
        *self.mirrored.lock() = None;
        self.set(JobState::Failed, Some(error));
    }

    /// Stops it if it runs, and has it go on from its last checkpoint by this plan. Orders take effect in the order in
    /// which they are given, whether or not anyone waits for them.
    pub fn start(
        self: &Arc<Self>,
        plan: StreamPlan,
        destination: SinkTable,
        fence: Option<Arc<Fence>>,
    ) -> impl Future<Output = ()> + use<> {
        let (job, stop, plan) = (self.clone(), CancellationToken::new(), Arc::new(plan));
        let (mut running, (is_starting, started)) = (self.running.lock(), tokio::sync::oneshot::channel::<()>());
        let (before, own) = (ending(running.as_ref()), stop.clone());
        let work = self.resources.threads.spawn(async move {
            before.await;
            (*job.lines.lock(), *job.mirrored.lock()) = (plan.lines(), None);
            job.set(JobState::Starting, None);
            drop(is_starting);
            // The work catches its own panics.
            tokio::task::spawn_blocking(move || job.keep_running(&plan, &destination, fence.as_ref(), &own)).await
        });
        *running = Some((stop, work.map(drop).boxed().shared()));
        started.map(drop)
    }

    /// Has it take a last checkpoint, and deliver its rows unless a transaction keeps the table locked.
    pub fn stop(&self) -> impl Future<Output = ()> + use<> {
        ending(self.running.lock().as_ref())
    }

    /// Waits until its state is none of these, and fails if it then has an error.
    pub async fn outlast(&self, states: &[JobState]) -> Result<JobState> {
        let mut health = self.health.subscribe();
        let health = health.wait_for(|it| !states.contains(&it.state)).await.map_err(SqlError::internal)?;
        health.error.clone().map_or(Ok(health.state), Err)
    }

    fn keep_running(
        &self,
        plan: &Arc<StreamPlan>,
        destination: &SinkTable,
        fence: Option<&Arc<Fence>>,
        stop: &CancellationToken,
    ) {
        let mut retry = RETRY.start;
        loop {
            let (began, outcome) =
                (Instant::now(), catch_unwind(AssertUnwindSafe(|| self.run(plan, destination, fence, stop))));
            match outcome.unwrap_or_else(|_| Err(SqlError::internal("the job has crashed"))) {
                Ok(state) => return self.set(state, None),
                Err(error) if error.state == SqlState::LockNotAvailable => {
                    return self.set(JobState::Stopped, Some(error));
                }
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
            if block_in_place(async { tokio::time::timeout(retry, stop.cancelled()).await }).is_ok() {
                return self.set(JobState::Stopped, None);
            }
        }
    }

    fn run(
        &self,
        plan: &Arc<StreamPlan>,
        destination: &SinkTable,
        fence: Option<&Arc<Fence>>,
        stop: &CancellationToken,
    ) -> Result<JobState> {
        if let (Some(fence), Some(table)) = (fence, destination.files()) {
            block_in_place(table.raise(fence))?;
        }
        let (_share, store) = (self.resources.claim(RunKind::Job)?, self.store(fence)?);
        let mut saved = Checkpoint::read(&store)?;
        self.note(plan, &saved);
        let mut committer =
            SinkCommitter::new(self.id, &self.home, fence.cloned(), destination.clone(), plan.schema(), stop.clone())?;
        committer.recover(&saved)?;
        if saved.is_finished {
            return Ok(JobState::Finished);
        }
        let (mut run, mut since, mut has_begun) =
            (StreamRun::start(plan.clone(), &self.resources, store, saved.clone())?, Instant::now(), false);
        loop {
            fence.iter().try_for_each(|fence| fence.check())?;
            let is_stopping = stop.is_cancelled();
            if !is_stopping {
                run.step()?.iter().try_for_each(|changes| committer.push(changes, &run.progress))?;
            }
            let begins = !has_begun && run.has_begun();
            let is_due = since.elapsed() >= plan.options.checkpoint_interval
                || is_stopping
                || run.has_begun() && saved.number == 0;
            let is_due = is_due && run.is_between_transactions();
            if run.progress.is_finished || run.is_full() || is_due && (run.progress != saved || run.is_dirty()) {
                committer.record_fingerprint(&mut run.progress)?;
                run.save()?;
                saved = run.progress.clone();
                self.note(plan, &saved);
                committer.deliver(&saved)?;
                since = Instant::now();
            }
            self.count(&run.progress);
            self.health.send_modify(|health| health.watermark = run.watermark().or(health.watermark));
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

fn ending(run: Option<&(CancellationToken, Shared<BoxFuture<'static, ()>>)>) -> impl Future<Output = ()> + use<> {
    OptionFuture::from(run.inspect(|(stop, _)| stop.cancel()).map(|(_, end)| end.clone())).map(drop)
}
