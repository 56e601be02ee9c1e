//! Lets a commit that spans tables, or a table and the catalog, show all at once.
//!
//! Such a commit closes the gates of its tables. A statement passes them to take its snapshots or to commit an append.
//! Gates are taken in one order, and nobody waits for a table's lock behind one.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use crate::{Table, TableLock};

#[derive(Debug, Default)]
pub(crate) struct CommitGate {
    latch: Arc<RwLock<()>>,
    /// While this lock lives, appends must take the table's lock too.
    stopping_appends: Mutex<Weak<TableLock>>,
}

fn in_order(tables: &[Arc<Table>]) -> Vec<Arc<RwLock<()>>> {
    let mut latches: Vec<_> = tables.iter().map(|it| it.gate.latch.clone()).collect();
    latches.sort_by_key(Arc::as_ptr);
    latches.dedup_by_key(|it| Arc::as_ptr(it));
    latches
}

impl Table {
    /// Waits for the commits that have closed these tables' gates, and keeps others from beginning.
    pub async fn pass_gates(tables: &[Arc<Self>]) -> Vec<OwnedRwLockReadGuard<()>> {
        let mut guards = Vec::new();
        for latch in in_order(tables) {
            guards.push(latch.read_owned().await);
        }
        guards
    }

    pub async fn close_gates(tables: &[Arc<Self>]) -> Vec<OwnedRwLockWriteGuard<()>> {
        let mut guards = Vec::new();
        for latch in in_order(tables) {
            guards.push(latch.write_owned().await);
        }
        guards
    }

    /// Whether a transaction is changing the columns in such a way that appends must wait for its lock.
    pub fn stops_appends(&self) -> bool {
        self.gate.stopping_appends.lock().strong_count() > 0
    }

    /// Returns once the appends that are being committed have ended.
    pub(crate) async fn stop_appends(self: &Arc<Self>, lock: &Arc<TableLock>) {
        *self.gate.stopping_appends.lock() = Arc::downgrade(lock);
        drop(self.gate.latch.write().await);
    }
}
