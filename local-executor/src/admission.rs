//! Lets only so many of a role's queries compute at once. The others wait their turn, in a bounded queue.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use hopgate_manager::Catalog;
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Session;
use crate::query_log::Record;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Limits {
    running: u32,
    waiting: u32,
}

impl Limits {
    fn of(catalog: &Catalog, role: &str) -> Self {
        let role = catalog.role(role);
        Self {
            running: role.and_then(|role| role.query_limit).unwrap_or(16),
            waiting: role.and_then(|role| role.queue_limit).unwrap_or(500),
        }
    }

    fn exceeded(self, role: &str) -> SqlError {
        SqlState::ConfigurationLimitExceeded
            .error(format!("too many queries for role \"{role}\""))
            .with_detail(format!("It may have {} running and {} waiting.", self.running, self.waiting))
            .with_hint("Try again later, or raise its QUERY LIMIT or QUEUE LIMIT.")
    }
}

pub(crate) struct Gate {
    limits: Limits,
    running: Arc<Semaphore>,
    waiting: Semaphore,
    /// A streaming query computes even while its client asks for nothing.
    streaming: Arc<Semaphore>,
}

/// The gates that sessions hold.
#[derive(Default)]
pub(crate) struct Gates(Mutex<HashMap<Arc<str>, Weak<Gate>>>);

impl Gates {
    /// When a role's limits have changed, its next queries go through a new gate.
    fn of(&self, role: &Arc<str>, limits: Limits) -> Arc<Gate> {
        let mut gates = self.0.lock();
        gates.retain(|_, gate| gate.strong_count() > 0);
        gates.get(role).and_then(Weak::upgrade).filter(|gate| gate.limits == limits).unwrap_or_else(|| {
            let [running, waiting] = [limits.running, limits.waiting].map(|count| Semaphore::new(count as usize));
            let streaming = Arc::new(Semaphore::new(limits.running as usize));
            let gate = Arc::new(Gate { limits, running: Arc::new(running), waiting, streaming });
            gates.insert(role.clone(), Arc::downgrade(&gate));
            gate
        })
    }
}

/// A query's right to compute.
pub(crate) struct Slot {
    gate: Arc<Gate>,
    permit: Option<OwnedSemaphorePermit>,
}

impl Slot {
    pub(crate) fn give_up(&mut self) {
        self.permit = None;
    }

    /// A query that has once been let in is not refused again.
    pub(crate) async fn take_back(&mut self) {
        if self.permit.is_none() {
            self.permit = self.gate.running.clone().acquire_owned().await.ok();
        }
    }
}

impl Session {
    /// Waits until the statement may compute. It keeps that right until it ends.
    pub(crate) async fn admit(&mut self, catalog: &Catalog, record: &Record) -> Result<()> {
        if self.slot.is_some() {
            return Ok(());
        }
        let (role, limits) = (&self.settings.role, Limits::of(catalog, &self.settings.role));
        let gate =
            self.gate.take().filter(|gate| gate.limits == limits).unwrap_or_else(|| self.engine.gates.of(role, limits));
        let gate = self.gate.insert(gate);
        let mut slot = Slot { gate: gate.clone(), permit: gate.running.clone().try_acquire_owned().ok() };
        if slot.permit.is_none() {
            let _place = gate.waiting.try_acquire().map_err(|_| limits.exceeded(role))?;
            record.set_queued(true);
            slot.take_back().await;
            record.set_queued(false);
        }
        self.slot = Some(slot);
        Ok(())
    }

    /// A place for a streaming query, of which a role may have as many as its QUERY LIMIT.
    pub(crate) async fn admit_stream(&mut self, catalog: &Catalog, record: &Record) -> Result<OwnedSemaphorePermit> {
        self.admit(catalog, record).await?;
        let gate = &self.slot.as_ref().ok_or_else(|| SqlError::internal("a query was admitted with no slot"))?.gate;
        gate.streaming.clone().try_acquire_owned().map_err(|_| {
            SqlState::ConfigurationLimitExceeded
                .error(format!("role \"{}\" has {} streaming queries already", self.settings.role, gate.limits.running))
                .with_hint("Close one, or raise its QUERY LIMIT.")
        })
    }

    /// Fails if the role, which has so many statements under way, would have no room for another.
    pub fn check_room(&self, under_way: usize) -> Result<()> {
        let limits = Limits::of(&self.engine.objects().catalog, &self.settings.role);
        match under_way < (limits.running + limits.waiting) as usize {
            true => Ok(()),
            false => Err(limits.exceeded(&self.settings.role)),
        }
    }
}
