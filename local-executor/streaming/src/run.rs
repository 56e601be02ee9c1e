//! A run: a plan in execution, with its sources, state and threads. Its methods block.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use hopgate_connectors::{ChangePosition, ConnectorMemo, Storage};
use hopgate_exec::{ResourceScope, STACK_BYTES};
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::watch;
use uuid::Uuid;

use crate::changes::Changes;
use crate::graph::{NodeOutput, OperatorTasks, StepContext};
use crate::source::{SourceContext, SourceHandle, SourcePosition, StreamSource};
use crate::state::{MeasuredStore, Writes, damaged};
use crate::{END, START, StreamPlan, Watermark, now_millis};

/// The most jobs that may run in one process. Streaming queries have a separate limit of the same size.
pub const MOST_RUNNING: usize = 100;
/// The store key of the checkpoint, which sorts before the keys of the first operator.
const CHECKPOINT: &[u8] = &[0, 0];

/// The memory and threads that all jobs and streaming queries share.
pub struct Resources {
    pub(crate) memory: usize,
    pub(crate) threads: Handle,
    /// The number of active runs of each [`RunKind`].
    runs: [AtomicUsize; 2],
    slot_groups: Mutex<BTreeMap<String, Weak<ThreadPool>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RunKind {
    Job,
    Query,
}

/// A run's claim on the resources.
pub(crate) struct ResourceClaim(pub(crate) Arc<Resources>, RunKind);

impl Drop for ResourceClaim {
    fn drop(&mut self) {
        self.0.runs[self.1 as usize].fetch_sub(1, Ordering::Relaxed);
    }
}

impl Resources {
    /// The caches of state take a fifth of `memory`. The runs' threads take their priority from `threads`.
    pub fn new(memory: usize, threads: Handle) -> Arc<Self> {
        Arc::new(Self { memory, threads, runs: Default::default(), slot_groups: Mutex::default() })
    }

    pub(crate) fn claim(self: &Arc<Self>, kind: RunKind) -> Result<ResourceClaim> {
        let (others, share) =
            (self.runs[kind as usize].fetch_add(1, Ordering::Relaxed), ResourceClaim(self.clone(), kind));
        let name = if kind == RunKind::Job { "jobs" } else { "streaming queries" };
        if others < MOST_RUNNING {
            Ok(share)
        } else {
            Err(SqlState::ConfigurationLimitExceeded.error(format!("{MOST_RUNNING} {name} are running already")))
        }
    }

    /// The bytes that one run's state cache may use. The run's store is sized from this too, and takes its memory on
    /// top.
    pub(crate) fn allowance(&self) -> usize {
        self.memory / 5 / self.runs.iter().map(|it| it.load(Ordering::Relaxed)).sum::<usize>().max(1)
    }

    /// The bytes that an operator's task may emit in one step.
    pub(crate) fn room(&self) -> usize {
        (self.memory / 4).max(64 << 20)
    }

    /// The most rows that a source emits in one step. The limit is low because the query may make the rows far wider.
    fn step_rows(&self) -> usize {
        (self.memory / 16384).max(1024)
    }

    fn pool(&self, name: String, most: usize) -> Result<Arc<ThreadPool>> {
        let (threads, cores) = (self.threads.clone(), std::thread::available_parallelism().map_or(1, usize::from));
        let resource_scope = ResourceScope::default();
        let pool = ThreadPoolBuilder::new().num_threads(most.min(cores)).spawn_handler(move |thread| {
            let (threads, resource_scope) = (threads.clone(), resource_scope.clone());
            let work = move || {
                let _within = threads.enter();
                resource_scope.during(|| thread.run());
            };
            std::thread::Builder::new().name(name.clone()).stack_size(STACK_BYTES).spawn(work).map(drop)
        });
        pool.build()
            .map(Arc::new)
            .map_err(|error| SqlState::IoError.error(format!("could not start a job's threads: {error}")))
    }

    fn slot_group(&self, name: &str) -> Result<Arc<ThreadPool>> {
        let mut groups = self.slot_groups.lock();
        groups.retain(|_, pool| pool.strong_count() > 0);
        let pool = groups
            .get(name)
            .and_then(Weak::upgrade)
            .map_or_else(|| self.pool(format!("slot-{name}"), usize::MAX), Ok)?;
        groups.insert(name.into(), Arc::downgrade(&pool));
        Ok(pool)
    }
}

/// All that a run needs to resume, besides its operators' state. This is a stored format: a new field needs a default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub(crate) number: u64,
    /// The state layout of each stateful stage, which must match the plan that resumes from this checkpoint.
    pub(crate) layout: Vec<String>,
    pub(crate) positions: BTreeMap<Uuid, SourcePosition>,
    watermarks: Vec<(Watermark, Watermark)>,
    pub(crate) rows_in: u64,
    pub(crate) rows_out: u64,
    pub(crate) late_rows: u64,
    pub(crate) skipped: u64,
    pub(crate) is_finished: bool,
    /// With remote state, the name of this checkpoint's outbox in the remote location. See [`crate::sink::suffix`].
    #[serde(default)]
    pub(crate) outbox: Option<String>,
}

impl Checkpoint {
    /// The change-stream position of the first source that has one.
    pub(crate) fn change_position(&self) -> Option<&ChangePosition> {
        self.positions.values().find_map(|it| it.change_position.as_ref())
    }

    pub(crate) fn read(store: &MeasuredStore) -> Result<Self> {
        store.get(CHECKPOINT)?.map_or(Ok(Self::default()), |text| serde_json::from_slice(&text).map_err(damaged))
    }
}

struct OpenSource {
    reader: SourceHandle,
    /// Whether it has more rows ready.
    is_busy: bool,
    /// When it was last busy.
    heard: Instant,
    checkpointed: watch::Sender<Option<ChangePosition>>,
}

/// One execution of a [`StreamPlan`], which a job or a streaming SELECT drives step by step.
pub(crate) struct StreamRun {
    plan: Arc<StreamPlan>,
    resources: Arc<Resources>,
    store: Arc<MeasuredStore>,
    pool: Arc<ThreadPool>,
    sources: Vec<OpenSource>,
    tasks: Vec<Option<Box<dyn OperatorTasks>>>,
    skipped: Arc<AtomicU64>,
    /// Whether some timers are still due.
    has_more: bool,
    /// The checkpoint that the run would write now.
    pub(crate) progress: Checkpoint,
}

/// The parts of a layout that determine the state's encoding. A decimal's precision does not, so it is left out.
fn encoded(layout: &impl AsRef<str>) -> Vec<&str> {
    layout.as_ref().split("DECIMAL(").map(|rest| rest.trim_start_matches(|it: char| it.is_ascii_digit())).collect()
}

impl StreamRun {
    pub(crate) fn start(
        plan: Arc<StreamPlan>,
        resources: &Arc<Resources>,
        store: Arc<MeasuredStore>,
        mut progress: Checkpoint,
        job: Option<ConnectorMemo>,
    ) -> Result<Self> {
        let layout: Vec<_> = plan.stages.iter().map(|stage| stage.layout.clone()).collect();
        let has_state = progress.layout.iter().chain(&layout).any(|it| !it.is_empty());
        // Older state may end with a stage that materializes the sink's rows, which this plan does not need.
        let stored = match progress.layout.split_last() {
            Some((last, rest))
                if plan.outputs[0].has_key_of_sink && rest.len() == layout.len() && last.starts_with("top 1 true") =>
            {
                rest
            }
            _ => &progress.layout,
        };
        if progress.number > 0 && has_state && !stored.iter().map(encoded).eq(layout.iter().map(encoded)) {
            return Err(SqlState::ObjectNotInPrerequisiteState
                .error("the job's state does not fit its plan, whose tables or functions have changed")
                .with_detail(
                    format!("It has {:?}, and the plan needs {layout:?}.", progress.layout).replace("\\u{1f}", ""),
                )
                .with_hint("Drop the job, and start it anew."));
        }
        progress.watermarks.resize(layout.len(), (START, START));
        let (router, skipped) = (plan.router(), Arc::new(AtomicU64::new(progress.skipped)));
        let tasks = (1..).zip(&plan.stages).map(|(number, stage)| {
            stage.operator.clone().map(|it| it.start(&store, number, router, stage.ttl)).transpose()
        });
        let sources = plan.sources.iter().map(|source| {
            let group = if let Storage::External(table) = &source.input.storage { table.slot_group() } else { None };
            let position = progress.positions.get(&source.input.id).cloned().unwrap_or_default();
            let source = Arc::new(StreamSource {
                step_rows: source.step_rows.min(resources.step_rows()),
                ..StreamSource::clone(source)
            });
            let checkpointed = watch::Sender::new(position.change_position.clone());
            let context = SourceContext {
                skipped: skipped.clone(),
                slot_group: group.map(|name| resources.slot_group(&name)).transpose()?,
                job: job.clone(),
                checkpointed: checkpointed.subscribe(),
            };
            Ok(OpenSource {
                reader: source.open(position, context)?,
                is_busy: true,
                heard: Instant::now(),
                checkpointed,
            })
        });
        Ok(Self {
            sources: sources.collect::<Result<_>>()?,
            tasks: tasks.collect::<Result<_>>()?,
            pool: resources.pool("streaming".into(), router.tasks)?,
            progress: Checkpoint { layout, ..progress },
            resources: resources.clone(),
            has_more: false,
            plan,
            store,
            skipped,
        })
    }

    fn watermark_of(&self, source: usize) -> Watermark {
        self.progress.positions.get(&self.plan.sources[source].input.id).map_or(START, |it| it.watermark)
    }

    /// The watermark of the slowest source that has an event time.
    pub(crate) fn watermark(&self) -> Option<Watermark> {
        let timed = (0..self.sources.len()).filter(|source| self.plan.sources[*source].time.is_some());
        timed.map(|source| self.watermark_of(source)).min().filter(|it| ![START, END].contains(it))
    }

    /// Whether every source has found where it starts.
    pub(crate) fn has_begun(&self) -> bool {
        self.plan.sources.iter().all(|source| self.progress.positions.contains_key(&source.input.id))
    }

    /// Whether no source is within a snapshot or a transaction of a database.
    pub(crate) fn is_between_transactions(&self) -> bool {
        let mut positions = self
            .plan
            .sources
            .iter()
            .filter(|it| it.is_change_stream())
            .map(|it| self.progress.positions.get(&it.input.id)?.change_position.as_ref());
        positions.all(|it| it.is_some_and(|it| it.is_between_transactions()))
    }

    pub(crate) fn is_idle(&self) -> bool {
        !self.has_more && self.sources.iter().all(|it| !it.is_busy)
    }

    /// Reads one step's rows from a source. A source whose watermark is ahead of a busy source waits for that source,
    /// since its rows would only pile up in the state.
    fn pull(&mut self, source: usize) -> Result<NodeOutput> {
        let (before, own) = (self.watermark_of(source), &self.plan.sources[source]);
        let is_timed = |source: usize| self.plan.sources[source].time.is_some();
        let is_ahead = is_timed(source)
            && (0..self.sources.len())
                .any(|other| is_timed(other) && self.sources[other].is_busy && self.watermark_of(other) < before);
        let OpenSource { reader, is_busy, heard, .. } = &mut self.sources[source];
        let pull = if self.has_more || is_ahead && before < END { None } else { reader.pull(*is_busy)? };
        *is_busy = pull.as_ref().map_or(*is_busy, |it| it.is_busy);
        if *is_busy {
            *heard = Instant::now();
        }
        let is_idle = own.idle_timeout.is_some_and(|timeout| heard.elapsed() > timeout);
        let Some(pull) = pull else { return Ok(NodeOutput { batches: Vec::new(), before, after: before, is_idle }) };
        self.progress.rows_in += pull.batches.iter().map(|it| it.len() as u64).sum::<u64>();
        let after = pull.position.watermark;
        self.progress.positions.insert(own.input.id, pull.position);
        Ok(NodeOutput { batches: pull.batches, before, after, is_idle })
    }

    /// Gives the rows of each output.
    pub(crate) fn step(&mut self) -> Result<Vec<Vec<Changes>>> {
        let (plan, pool, late_rows, has_more) =
            (self.plan.clone(), self.pool.clone(), AtomicU64::new(0), AtomicBool::new(false));
        let flows = pool.install(|| {
            let sources =
                plan.sources.iter().enumerate().map(|(index, source)| Ok((&source.columns[..], self.pull(index)?)));
            let sources = &sources.collect::<Result<Vec<_>>>()?;
            let is_replacing = self.progress.positions.values().any(|it| it.files.is_replacing());
            let (tasks, watermarks, room) = (&mut self.tasks, &mut self.progress.watermarks, self.resources.room());
            let mut context = StepContext {
                sources,
                tasks,
                watermarks,
                router: plan.router(),
                is_replacing,
                now: now_millis(),
                room,
                late_rows: &late_rows,
                has_more: &has_more,
            };
            plan.outputs.iter().map(|it| context.run(&it.root)).collect::<Result<Vec<_>>>()
        });
        // Privileges are checked after the step, so that no row or error reveals data written after a REVOKE.
        let flows = (plan.is_allowed)().and(flows)?;
        let progress = &mut self.progress;
        progress.rows_out += flows.iter().flat_map(|it| &it.batches).map(|it| it.len() as u64).sum::<u64>();
        progress.late_rows += late_rows.into_inner();
        (progress.skipped, self.has_more) = (self.skipped.load(Ordering::Relaxed), has_more.into_inner());
        let is_at_limit =
            matches!(&plan.outputs[..], [only] if only.most_rows.is_some_and(|most| progress.rows_out >= most));
        progress.is_finished = flows.iter().all(|it| it.after == END) || is_at_limit;
        Ok(flows.into_iter().map(|it| it.batches).collect())
    }

    /// Tells the sources that what has been read so far will not be asked for again.
    pub(crate) fn acknowledge(&self) {
        for (open, source) in self.sources.iter().zip(&self.plan.sources) {
            open.checkpointed
                .send_replace(self.progress.positions.get(&source.input.id).and_then(|it| it.change_position.clone()));
        }
    }

    pub(crate) fn is_dirty(&self) -> bool {
        self.tasks.iter().flatten().any(|tasks| tasks.is_dirty())
    }

    pub(crate) fn is_full(&self) -> bool {
        self.tasks.iter().flatten().map(|tasks| tasks.bytes()).sum::<usize>() > self.resources.allowance()
    }

    /// Writes the state and the checkpoint atomically. A finished run writes only the checkpoint, as it needs no state.
    pub(crate) fn save(&mut self) -> Result<()> {
        let (mut writes, evicts, is_finished) = (Writes::default(), self.is_full(), self.progress.is_finished);
        for tasks in self.tasks.iter_mut().flatten().filter(|_| !is_finished) {
            self.pool.install(|| tasks.flush(evicts))?.into_iter().for_each(|more| writes.extend(more));
        }
        self.progress.number += 1;
        writes.put(CHECKPOINT, &serde_json::to_vec(&self.progress).map_err(SqlError::internal)?);
        self.store.write(writes)?;
        let mut expired = Writes::default();
        self.tasks.iter_mut().flatten().filter(|_| !is_finished).try_for_each(|tasks| tasks.sweep(&mut expired))?;
        if expired.is_empty() { Ok(()) } else { self.store.write(expired) }
    }
}
