//! Admission control: limits how many of a role's queries run at once. The others wait in a bounded queue.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use hopgate_manager::Catalog;
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Session;
use crate::observe::QueryRecord;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct AdmissionLimits {
    running: u32,
    waiting: u32,
}

impl AdmissionLimits {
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

pub(crate) struct AdmissionQueue {
    limits: AdmissionLimits,
    running: Arc<Semaphore>,
    waiting: Semaphore,
    /// Streaming queries have their own limit, because they compute even while their client fetches nothing.
    streaming: Arc<Semaphore>,
}

/// Each role's admission queue, for as long as a session holds it.
#[derive(Default)]
pub(crate) struct AdmissionQueues(Mutex<HashMap<Arc<str>, Weak<AdmissionQueue>>>);

impl AdmissionQueues {
    /// The role's queue. When its limits have changed, its later queries go through a new queue.
    fn of(&self, role: &Arc<str>, limits: AdmissionLimits) -> Arc<AdmissionQueue> {
        let mut admission_queues = self.0.lock();
        admission_queues.retain(|_, admission_queue| admission_queue.strong_count() > 0);
        admission_queues
            .get(role)
            .and_then(Weak::upgrade)
            .filter(|admission_queue| admission_queue.limits == limits)
            .unwrap_or_else(|| {
                let [running, waiting] = [limits.running, limits.waiting].map(|count| Semaphore::new(count as usize));
                let streaming = Arc::new(Semaphore::new(limits.running as usize));
                let admission_queue =
                    Arc::new(AdmissionQueue { limits, running: Arc::new(running), waiting, streaming });
                admission_queues.insert(role.clone(), Arc::downgrade(&admission_queue));
                admission_queue
            })
    }
}

/// An admitted query's right to run. It is given up while the query waits for its client or for a lock.
pub(crate) struct AdmissionSlot {
    admission_queue: Arc<AdmissionQueue>,
    permit: Option<OwnedSemaphorePermit>,
}

impl AdmissionSlot {
    pub(crate) fn release(&mut self) {
        self.permit = None;
    }

    /// Waits for a permit again. The queue's length limit does not apply to a query that was already admitted.
    pub(crate) async fn reacquire(&mut self) {
        if self.permit.is_none() {
            self.permit = self.admission_queue.running.clone().acquire_owned().await.ok();
        }
    }
}

impl Session {
    /// Waits for an admission slot, which the statement keeps until it ends.
    pub(crate) async fn admit(&mut self, catalog: &Catalog, record: &QueryRecord) -> Result<()> {
        if self.slot.is_some() {
            return Ok(());
        }
        let (role, limits) = (&self.settings.role, AdmissionLimits::of(catalog, &self.settings.role));
        let admission_queue = self
            .admission_queue
            .take()
            .filter(|admission_queue| admission_queue.limits == limits)
            .unwrap_or_else(|| self.engine.admission_queues.of(role, limits));
        let admission_queue = self.admission_queue.insert(admission_queue);
        let mut slot = AdmissionSlot {
            admission_queue: admission_queue.clone(),
            permit: admission_queue.running.clone().try_acquire_owned().ok(),
        };
        if slot.permit.is_none() {
            let _place = admission_queue.waiting.try_acquire().map_err(|_| limits.exceeded(role))?;
            record.set_queued(true);
            slot.reacquire().await;
            record.set_queued(false);
        }
        self.slot = Some(slot);
        Ok(())
    }

    /// A permit for an admitted streaming query. A role may have as many of these as its QUERY LIMIT.
    pub(crate) fn stream_permit(&self) -> Result<OwnedSemaphorePermit> {
        let admission_queue =
            &self.slot.as_ref().ok_or_else(|| SqlError::internal("a query was admitted with no slot"))?.admission_queue;
        admission_queue.streaming.clone().try_acquire_owned().map_err(|_| {
            SqlState::ConfigurationLimitExceeded
                .error(format!(
                    "role \"{}\" has {} streaming queries already",
                    self.settings.role, admission_queue.limits.running
                ))
                .with_hint("Close one, or raise its QUERY LIMIT.")
        })
    }

    /// Fails if a role with `under_way` unfinished statements has no room to run or queue another.
    pub fn check_room(&self, under_way: usize) -> Result<()> {
        let limits = AdmissionLimits::of(&self.engine.objects().catalog, &self.settings.role);
        if under_way < (limits.running + limits.waiting) as usize {
            Ok(())
        } else {
            Err(limits.exceeded(&self.settings.role))
        }
    }
}
