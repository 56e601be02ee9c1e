//! Finds the cycles among connections that wait for tables' locks.

use std::collections::HashMap;
use std::sync::Arc;

use hopgate_tables::Table;
use hopgate_types::{Result, SqlState};
use parking_lot::Mutex;

struct LockWait {
    held: Vec<Arc<Table>>,
    wanted: Arc<Table>,
}

/// The waiting connections by their ids. One that holds no lock is in no cycle, and is left out.
#[derive(Default)]
pub(crate) struct LockWaits(Mutex<HashMap<i32, LockWait>>);

pub(super) struct LockWaitGuard<'a>(&'a LockWaits, i32);

impl Drop for LockWaitGuard<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

impl LockWaits {
    /// Notes a wait until the guard is dropped. Fails if it would close a cycle.
    pub(super) fn enter(
        &self,
        connection: i32,
        held: Vec<Arc<Table>>,
        wanted: &Arc<Table>,
    ) -> Result<Option<LockWaitGuard<'_>>> {
        if held.is_empty() {
            return Ok(None);
        }
        let (mut waits, has) =
            (self.0.lock(), |tables: &[Arc<Table>], table| tables.iter().any(|it| Arc::ptr_eq(it, table)));
        let next = |table: &Arc<Table>| {
            waits.values().find(|it| it.held.iter().any(|it| Arc::ptr_eq(it, table))).map(|it| it.wanted.clone())
        };
        let chain: Vec<_> = std::iter::successors(next(wanted), next).take(waits.len()).collect();
        if chain.iter().any(|table| has(&held, table)) {
            return Err(SqlState::DeadlockDetected
                .error("deadlock detected")
                .with_detail("Another transaction has the table's lock, and waits for one that this transaction has.")
                .with_hint("Try again."));
        }
        waits.insert(connection, LockWait { held, wanted: wanted.clone() });
        Ok(Some(LockWaitGuard(self, connection)))
    }
}
