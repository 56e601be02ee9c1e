//! Queues for what only one process should do at a time: to change the catalog, or to remove a table's rows.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use uuid::Uuid;

use crate::LEASE_TIME;

/// How long one call waits. Its ticket keeps its place for the next.
const WAIT: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(crate) struct LockQueues {
    /// The tickets for each key in their order, and when each was last shown.
    queues: Mutex<HashMap<String, Vec<(Uuid, Instant)>>>,
    released: Notify,
}

impl LockQueues {
    /// Whether it is this ticket's turn. That lasts while it keeps asking.
    pub(crate) async fn ask(&self, key: &str, ticket: Uuid) -> bool {
        let wait = async {
            loop {
                let released = self.released.notified();
                if self.show(key, ticket) {
                    return;
                }
                released.await;
            }
        };
        tokio::time::timeout(WAIT, wait).await.is_ok()
    }

    fn show(&self, key: &str, ticket: Uuid) -> bool {
        let mut queues = self.queues.lock();
        queues.retain(|_, queue| {
            queue.retain(|(_, shown)| shown.elapsed() < LEASE_TIME);
            !queue.is_empty()
        });
        let queue = queues.entry(key.into()).or_default();
        match queue.iter_mut().find(|it| it.0 == ticket) {
            Some((_, shown)) => *shown = Instant::now(),
            None => queue.push((ticket, Instant::now())),
        }
        queue[0].0 == ticket
    }

    pub(crate) fn release(&self, ticket: Uuid) {
        self.queues.lock().values_mut().for_each(|queue| queue.retain(|it| it.0 != ticket));
        self.released.notify_waiters();
    }
}
