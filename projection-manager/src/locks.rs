//! Fair locks for what only one process should do at a time, such as changing the catalog or removing a table's rows.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use uuid::Uuid;

use crate::LEASE_TIME;

/// How long one call waits. A request keeps its place in the queue from one call to the next.
const WAIT: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(crate) struct LockQueues {
    /// For each key, the ids of the requests in arrival order, and when each last asked.
    queues: Mutex<HashMap<String, Vec<(Uuid, Instant)>>>,
    released: Notify,
}

impl LockQueues {
    /// Waits briefly, and returns whether the request `request_id` holds the lock. It keeps the lock while it keeps
    /// asking.
    pub(crate) async fn ask(&self, key: &str, request_id: Uuid) -> bool {
        let wait = async {
            loop {
                let released = self.released.notified();
                if self.show(key, request_id) {
                    return;
                }
                released.await;
            }
        };
        tokio::time::timeout(WAIT, wait).await.is_ok()
    }

    fn show(&self, key: &str, request_id: Uuid) -> bool {
        let mut queues = self.queues.lock();
        queues.retain(|_, queue| {
            queue.retain(|(_, shown)| shown.elapsed() < LEASE_TIME);
            !queue.is_empty()
        });
        let queue = queues.entry(key.into()).or_default();
        match queue.iter_mut().find(|it| it.0 == request_id) {
            Some((_, shown)) => *shown = Instant::now(),
            None => queue.push((request_id, Instant::now())),
        }
        queue[0].0 == request_id
    }

    pub(crate) fn release(&self, request_id: Uuid) {
        self.queues.lock().values_mut().for_each(|queue| queue.retain(|it| it.0 != request_id));
        self.released.notify_waiters();
    }
}
