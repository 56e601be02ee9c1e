//! The background loop that compacts, expires and vacuums tables, and samples projections' lag.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hopgate_sql::Result;
use hopgate_sql::time::{Nanos, now};
use hopgate_tables::Table;
use uuid::Uuid;

use crate::Engine;

const TICK: Duration = Duration::from_secs(1);
const SAMPLE_EVERY: Duration = Duration::from_secs(10);
const TIDY_EVERY: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Chore {
    Sample,
    Tidy,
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
    for object in objects.catalog.objects().collect::<Vec<_>>() {
        let Some((table, storage)) = objects.table(object.id).and_then(|table| Some((table, table.managed()?))) else {
            continue;
        };
        if !schedule.0.contains_key(&(object.id, Chore::Rest)) && !succeeded(storage, compact(storage).await) {
            schedule.is_due(object.id, Chore::Rest, Duration::from_secs(60));
        }
        if let Some(retention) = table.retention
            && schedule.is_due(object.id, Chore::Expire(retention), (retention / 20).min(Duration::from_secs(3600)))
        {
            succeeded(storage, storage.expire(now() - retention.as_nanos() as Nanos).await);
        }
        if schedule.is_due(object.id, Chore::Tidy, tidy_every) {
            succeeded(storage, storage.tidy(now(), grace.max(table.history)).await);
        }
    }
    for projection in objects.projections().collect::<Vec<_>>() {
        if schedule.is_due(projection.id, Chore::Sample, SAMPLE_EVERY) {
            projection.sample(now());
        }
        if schedule.is_due(projection.id, Chore::Tidy, tidy_every) {
            succeeded(projection.store(), projection.store().tidy(now(), grace).await);
        }
    }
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
