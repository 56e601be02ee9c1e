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
/// How long a table's compaction is left alone after it has failed.
const REST: Duration = Duration::from_secs(60);
/// If a table's lock takes longer than this to get, the rewrite waits for it in a separate task.
const BRIEF_WAIT: Duration = Duration::from_millis(50);
const TIDY_EVERY: Duration = Duration::from_secs(20);
/// How often to look for the files of dropped objects, and for files left by crashed processes.
const SEARCH_EVERY: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum HousekeepingTask {
    NoteClock,
    Sample,
    Tidy,
    Sweep,
    Adopt,
    Expire(Duration),
    /// A back-off after a failed compaction, so that it is not retried at every tick.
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

/// Resumes the trusted clock from the last saved time, so that a jump while the server was stopped is distrusted too.
pub(crate) fn resume_clock(data_dir: &Path) {
    let noted = std::fs::read_to_string(data_dir.join(CLOCK)).ok().and_then(|it| it.trim().parse().ok());
    resume_trusted(noted.unwrap_or_else(now));
    note_clock(data_dir);
}

/// Saves the trusted time. The file is overwritten in place, so a crash leaves the old time or the new. If the file is
/// missing, the next start trusts the system clock.
fn note_clock(data_dir: &Path) {
    let file = std::fs::File::options().write(true).create(true).truncate(false).open(data_dir.join(CLOCK));
    let _ = file.and_then(|mut it| it.write_all(format!("{:24}", trusted_now()).as_bytes()));
}

pub(crate) async fn run(engine: Arc<Engine>) {
    let (mut schedule, mut waiting) = (HousekeepingSchedule::default(), QueuedRewrites::default());
    // Delay the first sweep: a conversion in progress must first renew its lock with a restarted manager.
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
        && let Err(error) = sweep_under_lock(engine).await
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
        if holds(projection.id)
            && let Err(error) = engine.retire_if_replaced(&objects, projection.id).await
        {
            tracing::warn!(projection = %projection.name(), %error, "could not drop a replaced projection");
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
    // Shutdown waits for this task, so that no checkpoint is left without its checksum.
    let own = table.clone();
    let tidied = engine.tasks.spawn(async move { own.tidy(trusted_now(), grace).await }).await;
    succeeded(table, tidied.map_err(SqlError::internal).flatten());
}

/// Pins the versions that jobs and first backfills in other processes need.
/// A reader whose position is unknown pins all versions.
fn pins_elsewhere(engine: &Engine, objects: &OpenCatalog, id: Uuid, table: &Arc<Table>) -> Vec<Pin> {
    let Some(member) = engine.member() else { return Vec::new() };
    let needs = objects.catalog.objects().filter(|it| it.reads.contains(&id)).filter_map(|object| match &object.body {
        ObjectBody::Projection(_) => {
            objects.projection(object.id).is_none_or(|it| !it.has_position()).then(Version::default)
        }
        ObjectBody::Job(job) if !job.writes(id) => member.pins_of(object.id).map_or(Some(Version::default()), |pins| {
            pins.into_iter().filter(|it| it.0 == id.to_string()).map(|it| it.1).min()
        }),
        _ => None,
    });
    needs.map(|version| table.pin(version)).collect()
}

/// Sweeps under the conversion lock, because a half-built zipper table looks like a dropped one.
async fn sweep_under_lock(engine: &Engine) -> Result<()> {
    let Ok(lock) = tokio::time::timeout(TICK, engine.lock_conversions()).await else { return Ok(()) };
    let _no_conversions = lock?;
    let (warehouse, catalog, before) = (
        engine.warehouse.clone(),
        engine.objects().catalog.clone(),
        trusted_now() - engine.config.vacuum_grace.as_nanos() as Nanos,
    );
    spawn_blocking(move || sweep(&warehouse, &catalog, before)).await
}

/// Removes the directories of objects that were dropped before `before`. Blocks.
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

/// The housekeeping tasks that need a table's lock: compaction and expiry.
struct TableRewrite {
    engine: Arc<Engine>,
    id: Uuid,
    table: Arc<Table>,
    compacts: bool,
    cutoff: Option<Nanos>,
}

impl TableRewrite {
    /// Returns false if compaction failed.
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
            // Check the retention again: it may have been lifted or lengthened since, and rows written under the new
            // one.
            let still_holds = async {
                engine.catch_up().await?;
                Ok(engine.objects().table(id).and_then(|it| it.cutoff()).is_some_and(|it| it >= cutoff))
            };
            succeeded(&table, table.expire(&lock, cutoff, still_holds).await);
        }
        has_compacted
    }
}

/// Rewrites that are waiting behind writers for a table's lock, at most one for each table.
#[derive(Default)]
struct QueuedRewrites(HashMap<Uuid, AbortOnDropHandle<bool>>);

impl QueuedRewrites {
    /// Runs a rewrite, or queues it if the lock is busy. Returns false if it ran at once and compaction failed.
    async fn run(&mut self, rewrite: TableRewrite) -> bool {
        let table = rewrite.table.clone();
        let mut lock = Box::pin(async move { table.lock().await });
        if let Ok(lock) = tokio::time::timeout(BRIEF_WAIT, &mut lock).await {
            return rewrite.run(lock).await;
        }
        self.0.insert(rewrite.id, AbortOnDropHandle::new(tokio::spawn(async move { rewrite.run(lock.await).await })));
        true
    }

    /// Removes the finished rewrites, and returns the tables whose compaction failed.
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
