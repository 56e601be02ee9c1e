//! The background loop that compacts, expires and vacuums tables, and samples projections' lag.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hopgate_connectors::ConnectorMemo;
use hopgate_exec::spawn_blocking;
use hopgate_manager::{Catalog, LEASE_TIME, ObjectBody};
use hopgate_tables::io::Location;
use hopgate_tables::{Pin, Table, TableLock, Version};
use hopgate_types::time::{Nanos, now, resume_trusted, trusted_now};
use hopgate_types::{Result, SqlError};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::objects::OpenCatalog;
use crate::{Engine, ProcessRole};

const CLOCK: &str = "hopgate.clock";
const TICK: Duration = Duration::from_secs(1);
const SAMPLE_EVERY: Duration = Duration::from_secs(10);
/// After a compaction that has failed.
const REST: Duration = Duration::from_secs(60);
/// A table whose lock takes longer to get is left to a task of its own.
const BRIEF_WAIT: Duration = Duration::from_millis(50);
const TIDY_EVERY: Duration = Duration::from_secs(20);
/// For what has been dropped, and what crashed processes have left.
const SEARCH_EVERY: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum HousekeepingTask {
    NoteClock,
    Sample,
    Tidy,
    Sweep,
    Adopt,
    Expire(Duration),
    /// Stands for a compaction that has failed, so that it is not tried at every tick.
    Rest,
}

#[derive(Default)]
struct HousekeepingSchedule(HashMap<(Uuid, HousekeepingTask), Instant>);

impl HousekeepingSchedule {
    fn is_due(&mut self, id: Uuid, task: HousekeepingTask, every: Duration) -> bool {
        let mut is_due = false;
        self.0.entry((id, task)).or_insert_with(|| {
            is_due = true;
            Instant::now() + every
        });
        is_due
    }
}

/// So that a clock which has jumped while the server was stopped is doubted too.
pub(crate) fn resume_clock(data_dir: &Path) {
    let noted = std::fs::read_to_string(data_dir.join(CLOCK)).ok().and_then(|it| it.trim().parse().ok());
    resume_trusted(noted.unwrap_or_else(now));
    note_clock(data_dir);
}

/// It is written over in place, so a crash leaves the old time or the new. Without it, the next start trusts the clock.
fn note_clock(data_dir: &Path) {
    let file = std::fs::File::options().write(true).create(true).truncate(false).open(data_dir.join(CLOCK));
    let _ = file.and_then(|mut it| it.write_all(format!("{:24}", trusted_now()).as_bytes()));
}

pub(crate) async fn run(engine: Arc<Engine>) {
    let (mut schedule, mut waiting) = (HousekeepingSchedule::default(), QueuedRewrites::default());
    // Not at once: a conversion that is under way must first have told the new manager of its turn.
    schedule.is_due(Uuid::nil(), HousekeepingTask::Sweep, SEARCH_EVERY.min(engine.config.vacuum_grace).max(LEASE_TIME));
    let rounds = async {
        loop {
            tokio::time::sleep(TICK).await;
            schedule.0.retain(|_, next| *next > Instant::now());
            for failed in waiting.collect().await {
                schedule.is_due(failed, HousekeepingTask::Rest, REST);
            }
            round(&engine, &mut schedule, &mut waiting).await;
        }
    };
    engine.stopping.run_until_cancelled(rounds).await;
}

async fn round(engine: &Arc<Engine>, schedule: &mut HousekeepingSchedule, waiting: &mut QueuedRewrites) {
    let (objects, grace) = (engine.objects(), engine.config.vacuum_grace);
    if schedule.is_due(Uuid::nil(), HousekeepingTask::NoteClock, SAMPLE_EVERY) {
        note_clock(&engine.config.data_dir);
    }
    let tidy_every = TIDY_EVERY.min(grace);
    let holds = |id| engine.member().is_none_or(|member| member.holds(id));
    if matches!(engine.config.part, ProcessRole::Whole | ProcessRole::Manager { .. })
        && schedule.is_due(Uuid::nil(), HousekeepingTask::Sweep, SEARCH_EVERY.min(grace))
        && let Err(error) = sweep_in_turn(engine).await
    {
        tracing::warn!(%error, "could not remove what has been dropped");
    }
    for object in objects.catalog.objects().filter(|it| holds(it.id)).collect::<Vec<_>>() {
        let Some((table, storage)) = objects.table(object.id).and_then(|table| Some((table, table.managed()?))) else {
            continue;
        };
        let is_waiting = waiting.0.contains_key(&object.id);
        let cutoff = table.retention.as_ref().zip(table.cutoff()).filter(|(retention, cutoff)| {
            let every = (retention.length / 20).min(Duration::from_secs(3600));
            !is_waiting
                && schedule.is_due(object.id, HousekeepingTask::Expire(retention.length), every)
                && storage.has_rows_before(*cutoff)
        });
        let cutoff = cutoff.map(|(_, cutoff)| cutoff);
        let is_resting = is_waiting || schedule.0.contains_key(&(object.id, HousekeepingTask::Rest));
        let compacts = !is_resting && !storage.snapshot().crowded_files().is_empty();
        if compacts || cutoff.is_some() {
            let rewrite =
                TableRewrite { engine: engine.clone(), id: object.id, table: storage.clone(), compacts, cutoff };
            if !waiting.run(rewrite).await {
                schedule.is_due(object.id, HousekeepingTask::Rest, REST);
            }
        }
        if schedule.is_due(object.id, HousekeepingTask::Tidy, tidy_every) {
            let _pins = pins_elsewhere(engine, &objects, object.id, storage);
            tidy(engine, schedule, object.id, storage, grace.max(table.history)).await;
        }
    }
    for projection in objects.projections().collect::<Vec<_>>() {
        if schedule.is_due(projection.id, HousekeepingTask::Sample, SAMPLE_EVERY) {
            projection.sample(now());
        }
        if holds(projection.id) && schedule.is_due(projection.id, HousekeepingTask::Tidy, tidy_every) {
            tidy(engine, schedule, projection.id, projection.store(), grace).await;
        }
    }
}

async fn tidy(engine: &Engine, schedule: &mut HousekeepingSchedule, id: Uuid, table: &Arc<Table>, grace: Duration) {
    if table.is_shared() && (schedule.is_due(id, HousekeepingTask::Adopt, SEARCH_EVERY) || !table.is_adopted()) {
        let own = table.clone();
        succeeded(table, spawn_blocking(move || own.adopt()).await);
    }
    // A stop waits for it, so that it leaves no checkpoint without its checksum.
    let own = table.clone();
    let tidied = engine.tasks.spawn(async move { own.tidy(trusted_now(), grace).await }).await;
    succeeded(table, tidied.map_err(SqlError::internal).flatten());
}

/// For the jobs and first backfills of other processes. One whose place is not known keeps all.
fn pins_elsewhere(engine: &Engine, objects: &OpenCatalog, id: Uuid, table: &Arc<Table>) -> Vec<Pin> {
    let Some(member) = engine.member() else { return Vec::new() };
    let needs = objects.catalog.objects().filter(|it| it.reads.contains(&id)).filter_map(|object| match &object.body {
        ObjectBody::Projection(_) => {
            objects.projection(object.id).is_none_or(|it| !it.has_position()).then(Version::default)
        }
        ObjectBody::Job(job) if job.table != id => member.pins_of(object.id).map_or(Some(Version::default()), |pins| {
            pins.into_iter().filter(|it| it.0 == id.to_string()).map(|it| it.1).min()
        }),
        _ => None,
    });
    needs.map(|version| table.pin(version)).collect()
}

/// While no table is converted, since the new one counts as dropped until then.
async fn sweep_in_turn(engine: &Engine) -> Result<()> {
    let Ok(lock) = tokio::time::timeout(TICK, engine.lock_conversions()).await else { return Ok(()) };
    let _no_conversions = lock?;
    let (warehouse, catalog, before) = (
        engine.warehouse.clone(),
        engine.objects().catalog.clone(),
        trusted_now() - engine.config.vacuum_grace.as_nanos() as Nanos,
    );
    spawn_blocking(move || sweep(&warehouse, &catalog, before)).await
}

/// Removes the directories of what was dropped before a time. It blocks.
pub(crate) fn sweep(warehouse: &Location, catalog: &Catalog, before: Nanos) -> Result<()> {
    let named = catalog.objects().filter_map(|object| match &object.body {
        ObjectBody::Table(table) => table.location.as_deref(),
        ObjectBody::Projection(projection) => Some(projection.location.as_str()),
        ObjectBody::Job(job) => Some(job.directory.as_str()),
        ObjectBody::View(_) | ObjectBody::Function(_) => None,
    });
    let named: HashSet<_> = named.collect();
    ConnectorMemo::sweep(warehouse, |id| catalog.object(id).is_some())?;
    Table::sweep(warehouse, |name| named.contains(name), before)
}

/// The chores that need a table's lock.
struct TableRewrite {
    engine: Arc<Engine>,
    id: Uuid,
    table: Arc<Table>,
    compacts: bool,
    cutoff: Option<Nanos>,
}

impl TableRewrite {
    /// False if compaction has failed.
    async fn run(self, lock: Result<Arc<TableLock>>) -> bool {
        let Self { engine, id, table, compacts, cutoff } = self;
        let lock = match lock {
            Ok(lock) => lock,
            Err(error) => return succeeded(&table, Err(error)),
        };
        // A few merges at a time, so that one busy table does not keep the others waiting.
        let merges = async {
            for _ in 0..4 {
                if !compacts || !table.compact(&lock).await? {
                    break;
                }
            }
            Ok(())
        };
        let has_compacted = succeeded(&table, merges.await);
        if let Some(cutoff) = cutoff {
            // Rows may have come since the retention was lifted or lengthened.
            let still_holds = async {
                engine.catch_up().await?;
                Ok(engine.objects().table(id).and_then(|it| it.cutoff()).is_some_and(|it| it >= cutoff))
            };
            succeeded(&table, table.expire(&lock, cutoff, still_holds).await);
        }
        has_compacted
    }
}

/// The rewrites that queue for their tables among the writers, at most one for each.
#[derive(Default)]
struct QueuedRewrites(HashMap<Uuid, AbortOnDropHandle<bool>>);

impl QueuedRewrites {
    /// False if it has run at once, and compaction has failed.
    async fn run(&mut self, rewrite: TableRewrite) -> bool {
        let table = rewrite.table.clone();
        let mut lock = Box::pin(async move { table.lock().await });
        if let Ok(lock) = tokio::time::timeout(BRIEF_WAIT, &mut lock).await {
            return rewrite.run(lock).await;
        }
        self.0.insert(rewrite.id, AbortOnDropHandle::new(tokio::spawn(async move { rewrite.run(lock.await).await })));
        true
    }

    /// Forgets those that have ended, and gives the tables whose compaction has failed.
    async fn collect(&mut self) -> Vec<Uuid> {
        let mut failed = Vec::new();
        for (id, task) in self.0.extract_if(|_, task| task.is_finished()).collect::<Vec<_>>() {
            failed.extend((!task.await.unwrap_or(false)).then_some(id));
        }
        failed
    }
}

fn succeeded(table: &Table, outcome: Result<()>) -> bool {
    outcome.inspect_err(|error| tracing::warn!(table = %table.directory(), %error, "housekeeping failed")).is_ok()
}
