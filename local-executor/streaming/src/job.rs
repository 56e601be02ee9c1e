//! A job: a run that survives server restarts. It takes checkpoints, and after a failure resumes from the last one.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture, Shared};
use hopgate_connectors::{ConnectorMemo, Storage};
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
use crate::sink::{SinkCommitter, outbox_name};
use crate::source::PAUSE;
use crate::state::{Fjall, MeasuredStore, OperationStats, Slate, Store};
use crate::{Resources, StreamPlan, now_millis};

const RETRY: std::ops::Range<Duration> = Duration::from_millis(500)..Duration::from_secs(10);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobState {
    /// The job's sources have yet to find their start positions.
    Starting,
    Running,
    /// The job cannot reach a source, a sink or its disk, and keeps retrying.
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

/// A job's state, counters and last error, for monitoring.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct JobHealth {
    pub state: JobState,
    pub rows_in: u64,
    pub rows_out: u64,
    pub late_rows: u64,
    /// The number of malformed records that the job has skipped.
    pub skipped: u64,
    /// The watermark of the slowest source, in milliseconds.
    pub watermark: Option<i64>,
    pub checkpoints: u64,
    /// When the latest run began that has delivered the results of all that its sources had at its start.
    #[serde(default)]
    pub caught_up: Option<i64>,
    pub error: Option<SqlError>,
}

/// Where a job keeps its state.
#[derive(Debug, Clone)]
pub struct StateLocation {
    /// The job's local directory. With remote state it is scratch space, and nothing in it is needed for recovery.
    pub directory: PathBuf,
    pub remote: Option<Location>,
    /// What its sources must remember of it, such as a replication slot.
    pub memo: ConnectorMemo,
}

/// The status that only the process running a job knows. Other processes show it through [`Job::mirror`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct JobReport {
    pub health: JobHealth,
    /// Each line of EXPLAIN: its depth, its text, and the rows that the operator has emitted since the job last
    /// started.
    pub operators: Vec<(usize, String, Option<u64>)>,
    /// The name, count and total duration of each kind of operation on the state store.
    pub operations: Vec<(String, u64, Duration)>,
    /// The id of each managed table that the job reads, with the version from which the job needs the table's history.
    pub pins: Vec<(String, Version)>,
}

/// The handle of one job, by which it is started, stopped and monitored.
pub struct Job {
    id: Uuid,
    home: StateLocation,
    /// The report of another process that runs the job. While it is set, it replaces this process's own report.
    mirrored: Mutex<Option<JobReport>>,
    resources: Arc<Resources>,
    health: watch::Sender<JobHealth>,
    operations: Arc<[OperationStats; 6]>,
    /// The pins keep the history of managed source tables since the last checkpoint.
    pins: Mutex<Vec<Pin>>,
    lines: Mutex<Vec<crate::plan::ExplainLine>>,
    /// The token that stops the most recently requested run, and a future that completes when that run has ended.
    running: Mutex<Option<(CancellationToken, Shared<BoxFuture<'static, ()>>)>>,
    /// Held from the writing of a checkpoint until its rows are delivered, and while a run recovers.
    pub(crate) checkpointing: Mutex<()>,
    /// A store can be open only once, so a run and a backup share it.
    open_store: Mutex<Weak<MeasuredStore>>,
}

impl StateLocation {
    /// A marker file that shows that the remote state exists, since S3 has no empty directories.
    const MARK: &str = "_job";

    /// Creates the location for a new job. This call blocks.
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
    /// Creates a stopped job, which knows nothing of its checkpoint before [`Self::take_up`].
    pub fn new(id: Uuid, home: StateLocation, resources: Arc<Resources>) -> Arc<Self> {
        let (health, operations, pins, lines, running, mirrored, checkpointing, open_store) = Default::default();
        Arc::new(Self {
            id,
            home,
            mirrored,
            resources,
            health,
            operations,
            pins,
            lines,
            running,
            checkpointing,
            open_store,
        })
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

    /// Shows the report of another process as this job's status, until [`Self::take_up`].
    pub fn mirror(&self, report: JobReport) {
        self.pins.lock().clear();
        self.health.send_replace(report.health.clone());
        *self.mirrored.lock() = Some(report);
    }

    /// The outboxes of its last checkpoint, whose rows may not have reached their sinks. Each has its local name.
    pub(crate) fn undelivered(&self, saved: &Checkpoint) -> Result<Vec<(String, Location)>> {
        let local = outbox_name(saved.number);
        let (place, own) = match (&self.home.remote, &saved.outbox) {
            (Some(remote), Some(name)) => (remote.clone(), name),
            (Some(_), None) => return Ok(Vec::new()),
            (None, _) => (Location::Local(self.home.directory.clone()), &local),
        };
        let found = place
            .entries()?
            .into_iter()
            .filter_map(|(name, _)| Some((format!("{local}{}", name.strip_prefix(own)?), place.join(&name))));
        Ok(found.collect())
    }

    pub(crate) fn store(&self, fence: Option<&Arc<Fence>>) -> Result<Arc<MeasuredStore>> {
        let mut open = self.open_store.lock();
        if let Some(store) = open.upgrade().filter(|_| fence.is_none()) {
            return Ok(store);
        }
        let (StateLocation { directory, remote, .. }, bytes) = (&self.home, self.resources.allowance() / 2);
        fence.iter().try_for_each(|fence| fence.check())?;
        let place = remote.clone().unwrap_or_else(|| Location::Local(directory.clone()));
        if !remote.as_ref().map_or(place.clone(), |it| it.join(StateLocation::MARK)).exists()? {
            return Err(SqlState::DataCorrupted.error(format!("the job's state in {place} is gone")));
        } else if remote.is_some() {
            // An outbox from an earlier lease may belong to no checkpoint. If the removal fails, so does `create_dir`.
            let _ = std::fs::remove_dir_all(directory);
            std::fs::create_dir(directory)
                .map_err(|error| SqlError::io(format_args!("create {}", directory.display()), &error))?;
        }
        let store: Box<dyn Store> = match remote {
            Some(remote) => Box::new(Slate::open(remote, bytes, self.resources.threads.clone(), fence.cloned())?),
            None => Box::new(Fjall::new(directory.join("state"), bytes, false)?),
        };
        let store = Arc::new(MeasuredStore { store, operations: self.operations.clone() });
        *open = Arc::downgrade(&store);
        Ok(store)
    }

    /// Reads a stopped job's last checkpoint, and pins the table history that the job has yet to read. This call
    /// blocks.
    pub fn take_up(&self, plan: &StreamPlan, fence: Option<&Arc<Fence>>) -> Result<()> {
        let checkpoint = Checkpoint::read(&*self.store(fence)?)?;
        (*self.lines.lock(), *self.mirrored.lock()) = (plan.lines(), None);
        self.note(plan, &checkpoint);
        let is_finished = checkpoint.is_finished && self.undelivered(&checkpoint)?.is_empty();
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

    /// Stops the job if it is running, and resumes it from its last checkpoint with `plan`. Starts and stops take
    /// effect in the order of the calls, whether or not anyone awaits them.
    pub fn start(self: &Arc<Self>, plan: StreamPlan, fence: Option<Arc<Fence>>) -> impl Future<Output = ()> + use<> {
        let (job, stop, plan) = (self.clone(), CancellationToken::new(), Arc::new(plan));
        let (mut running, (is_starting, started)) = (self.running.lock(), tokio::sync::oneshot::channel::<()>());
        let (before, own) = (ending(running.as_ref()), stop.clone());
        let work = self.resources.threads.spawn(async move {
            before.await;
            (*job.lines.lock(), *job.mirrored.lock()) = (plan.lines(), None);
            job.set(JobState::Starting, None);
            drop(is_starting);
            // `keep_running` catches its own panics.
            tokio::task::spawn_blocking(move || job.keep_running(&plan, fence.as_ref(), &own)).await
        });
        *running = Some((stop, work.map(drop).boxed().shared()));
        started.map(drop)
    }

    /// Stops the job. It takes a last checkpoint, and delivers the rows unless a transaction keeps the sink locked.
    pub fn stop(&self) -> impl Future<Output = ()> + use<> {
        ending(self.running.lock().as_ref())
    }

    /// Waits until the job is in none of `states`, and fails if it then has an error.
    pub async fn outlast(&self, states: &[JobState]) -> Result<JobState> {
        let mut health = self.health.subscribe();
        let health = health.wait_for(|it| !states.contains(&it.state)).await.map_err(SqlError::internal)?;
        health.error.clone().map_or(Ok(health.state), Err)
    }

    /// Waits until a run has caught up, other than the one that began at `before`. Fails if the job has an error first.
    pub async fn catch_up(&self, before: Option<i64>) -> Result<()> {
        let mut health = self.health.subscribe();
        let is_settled =
            |it: &JobHealth| it.caught_up != before || it.error.is_some() || it.state == JobState::Finished;
        health.wait_for(is_settled).await.map_err(SqlError::internal)?.error.clone().map_or(Ok(()), Err)
    }

    fn keep_running(&self, plan: &Arc<StreamPlan>, fence: Option<&Arc<Fence>>, stop: &CancellationToken) {
        let mut retry = RETRY.start;
        loop {
            let (began, outcome) = (Instant::now(), catch_unwind(AssertUnwindSafe(|| self.run(plan, fence, stop))));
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

    fn run(&self, plan: &Arc<StreamPlan>, fence: Option<&Arc<Fence>>, stop: &CancellationToken) -> Result<JobState> {
        let committers = plan
            .outputs
            .iter()
            .enumerate()
            .map(|output| SinkCommitter::new(self.id, &self.home, fence.cloned(), output, stop.clone()));
        let (began, mut committers) = (now_millis(), committers.collect::<Result<Vec<_>>>()?);
        let recovering = self.checkpointing.lock();
        let (_share, store) = (self.resources.claim(RunKind::Job)?, self.store(fence)?);
        let mut saved = Checkpoint::read(&store)?;
        self.note(plan, &saved);
        committers.iter().try_for_each(|it| it.recover(&saved))?;
        drop(recovering);
        if saved.is_finished {
            return Ok(JobState::Finished);
        }
        let (mut run, mut since, mut has_begun) = (
            StreamRun::start(plan.clone(), &self.resources, store, saved.clone(), Some(self.home.memo.clone()))?,
            Instant::now(),
            false,
        );
        // The rows that the job had emitted when it first found nothing more to read.
        let mut due_rows = None;
        loop {
            fence.iter().try_for_each(|fence| fence.check())?;
            let is_stopping = stop.is_cancelled();
            if !is_stopping {
                for (committer, batches) in committers.iter_mut().zip(run.step()?) {
                    batches.iter().try_for_each(|changes| committer.push(changes, &run.progress))?;
                }
            }
            let begins = !has_begun && run.has_begun();
            let is_due = since.elapsed() >= plan.options.checkpoint_interval
                || is_stopping
                || run.has_begun() && saved.number == 0;
            let is_due = is_due && run.is_between_transactions();
            if run.progress.is_finished || run.is_full() || is_due && (run.progress != saved || run.is_dirty()) {
                let _checkpointing = self.checkpointing.lock();
                run.progress.outbox = None;
                committers.iter_mut().try_for_each(|it| it.finish_outbox(&mut run.progress))?;
                run.save()?;
                run.acknowledge();
                saved = run.progress.clone();
                self.note(plan, &saved);
                committers.iter().try_for_each(|it| it.deliver(&saved))?;
                since = Instant::now();
            }
            // A database's log gives no sign of its end, so its backlog is given a second to arrive.
            let is_drained =
                run.is_idle() && (now_millis() - began > 1000 || !plan.sources.iter().any(|it| it.is_change_stream()));
            due_rows = due_rows.or((is_drained && !is_stopping).then_some(run.progress.rows_out));
            if due_rows.is_some_and(|rows| rows <= saved.rows_out) {
                self.health.send_modify(|health| health.caught_up = Some(began));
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
