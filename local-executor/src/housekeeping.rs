//! The background loop that compacts, expires and vacuums tables, and samples projections' lag.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hopgate_manager::{Body, Catalog};
use hopgate_sql::time::{Nanos, now};
use hopgate_sql::{Result, unblocked};
use hopgate_tables::storage::Location;
use hopgate_tables::{Pin, Table, Version};
use uuid::Uuid;

use crate::objects::Objects;
use crate::{Engine, Part};

const TICK: Duration = Duration::from_secs(1);
const SAMPLE_EVERY: Duration = Duration::from_secs(10);
const TIDY_EVERY: Duration = Duration::from_secs(20);
/// For what has been dropped, and what crashed processes have left.
const SEARCH_EVERY: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Chore {
    Sample,
    Tidy,
    Sweep,
    Adopt,
    Expire(Duration),
    /// Stands for a compaction that has failed, so that it is not tried at every tick.
    Rest,
}

#[derive(Default)]
struct Schedule(HashMap<(Uuid, Chore), Instant>);

impl Schedule {
    fn is_due(&mut self, id: Uuid, chore: Chore, every: Duration) -> bool {
        let mut is_due = false;
        self.0.entry((id, chore)).or_insert_with(|| {
            is_due = true;
            Instant::now() + every
        });
        is_due
    }
}

pub(crate) async fn run(engine: Arc<Engine>) {
    let mut schedule = Schedule::default();
    // Not at once: a conversion that is under way must first have told the new manager of its turn.
    schedule.is_due(
        Uuid::nil(),
        Chore::Sweep,
        SEARCH_EVERY.min(engine.config.vacuum_grace).max(hopgate_manager::LEASE_TIME),
    );
    let rounds = async {
        loop {
            tokio::time::sleep(TICK).await;
            schedule.0.retain(|_, next| *next > Instant::now());
            round(&engine, &mut schedule).await;
        }
    };
    engine.stopping.run_until_cancelled(rounds).await;
}

async fn round(engine: &Engine, schedule: &mut Schedule) {
    let (objects, grace) = (engine.objects(), engine.config.vacuum_grace);
    let tidy_every = TIDY_EVERY.min(grace);
    let holds = |id| engine.member().is_none_or(|member| member.holds(id));
    if matches!(engine.config.part, Part::Whole | Part::Manager { .. })
        && schedule.is_due(Uuid::nil(), Chore::Sweep, SEARCH_EVERY.min(grace))
        && let Err(error) = sweep_in_turn(engine).await
    {
        tracing::warn!(%error, "could not remove what has been dropped");
    }
    for object in objects.catalog.objects().filter(|it| holds(it.id)).collect::<Vec<_>>() {
        let Some((table, storage)) = objects.table(object.id).and_then(|table| Some((table, table.managed()?))) else {
            continue;
        };
        if !schedule.0.contains_key(&(object.id, Chore::Rest)) && !succeeded(storage, compact(storage).await) {
            schedule.is_due(object.id, Chore::Rest, Duration::from_secs(60));
        }
        if let Some(retention) = table.retention
            && schedule.is_due(object.id, Chore::Expire(retention), (retention / 20).min(Duration::from_secs(3600)))
        {
            // Rows may have come since the retention was lifted or lengthened.
            let still_holds = async {
                engine.catch_up().await?;
                Ok(engine.objects().table(object.id).and_then(|it| it.retention).is_some_and(|it| it <= retention))
            };
            succeeded(storage, storage.expire(now() - retention.as_nanos() as Nanos, still_holds).await);
        }
        if schedule.is_due(object.id, Chore::Tidy, tidy_every) {
            let _pins = pins_elsewhere(engine, &objects, object.id, storage);
            tidy(engine, schedule, object.id, storage, grace.max(table.history)).await;
        }
    }
    for projection in objects.projections().collect::<Vec<_>>() {
        if schedule.is_due(projection.id, Chore::Sample, SAMPLE_EVERY) {
            projection.sample(now());
        }
        if holds(projection.id) && schedule.is_due(projection.id, Chore::Tidy, tidy_every) {
            tidy(engine, schedule, projection.id, projection.store(), grace).await;
        }
    }
}

async fn tidy(engine: &Engine, schedule: &mut Schedule, id: Uuid, table: &Arc<Table>, grace: Duration) {
    if table.is_shared() && (schedule.is_due(id, Chore::Adopt, SEARCH_EVERY) || !table.is_adopted()) {
        let own = table.clone();
        succeeded(table, unblocked(move || own.adopt()).await);
    }
    // A stop waits for it, so that it leaves no checkpoint without its checksum.
    let own = table.clone();
    let tidied = engine.tasks.spawn(async move { own.tidy(now(), grace).await }).await;
    succeeded(table, tidied.map_err(hopgate_sql::SqlError::internal).flatten());
}

/// For the jobs and first backfills of other processes. One whose place is not known keeps all.
fn pins_elsewhere(engine: &Engine, objects: &Objects, id: Uuid, table: &Arc<Table>) -> Vec<Pin> {
    let Some(member) = engine.member() else { return Vec::new() };
    let needs = objects.catalog.objects().filter(|it| it.reads.contains(&id)).filter_map(|object| match &object.body {
        Body::Projection(_) => objects.projection(object.id).is_none_or(|it| !it.has_position()).then(Version::default),
        Body::Job(job) if job.table != id => member.pins_of(object.id).map_or(Some(Version::default()), |pins| {
            pins.into_iter().filter(|it| it.0 == id.to_string()).map(|it| it.1).min()
        }),
        _ => None,
    });
    needs.map(|version| table.pin(version)).collect()
}

/// While the catalog is not changed, since a conversion's new table counts as dropped until it ends.
async fn sweep_in_turn(engine: &Engine) -> Result<()> {
    let Ok(_here) = engine.ddl.try_lock() else { return Ok(()) };
    let _elsewhere = match engine.member() {
        Some(member) => member.turn_to_define(engine).await?,
        None => None,
    };
    let (warehouse, catalog, before) = (
        engine.warehouse.clone(),
        engine.objects().catalog.clone(),
        now() - engine.config.vacuum_grace.as_nanos() as Nanos,
    );
    unblocked(move || sweep(&warehouse, &catalog, before)).await
}

/// Removes the directories of what was dropped before a time. It blocks.
pub(crate) fn sweep(warehouse: &Location, catalog: &Catalog, before: Nanos) -> Result<()> {
    let named = catalog.objects().filter_map(|object| match &object.body {
        Body::Table(table) => table.location.as_deref(),
        Body::Projection(projection) => Some(projection.location.as_str()),
        Body::Job(job) => Some(job.directory.as_str()),
        Body::View(_) | Body::Function(_) => None,
    });
    let named: HashSet<_> = named.collect();
    Table::sweep(warehouse, |name| named.contains(name), before)
}

/// A few merges at a time, so that one busy table does not keep the others waiting.
async fn compact(table: &Arc<Table>) -> Result<()> {
    for _ in 0..4 {
        if !table.compact().await? {
            break;
        }
    }
    Ok(())
}

fn succeeded(table: &Table, outcome: Result<()>) -> bool {
    outcome.inspect_err(|error| tracing::warn!(table = %table.directory(), %error, "housekeeping failed")).is_ok()
}
