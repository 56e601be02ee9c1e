//! A transaction's uncommitted writes, the locks that they wait for, and the tables as it sees them.

use std::sync::Arc;
use std::time::Duration;

use hopgate_tables::{Table, TableView, WriteTransaction};
use hopgate_types::{Result, SqlError, SqlState};
use uuid::Uuid;

use super::admission::AdmissionSlot;
use super::{Session, TransactionState};
use crate::catalog::OpenTable;

/// No process sees a deadlock that spans several. So one that holds a table's lock waits only this long for another.
const LONGEST_SECOND_WAIT: Duration = Duration::from_secs(60);

/// The writes to one table.
pub(super) struct PendingWrite {
    pub(super) id: Uuid,
    /// The table as it was defined when the rows were planned.
    pub(super) planned: Arc<OpenTable>,
    pub(super) write_txn: WriteTransaction,
    pub(super) has_rows: bool,
    /// Whether the transaction has changed the table's columns, after which nobody else can.
    pub(super) has_altered: bool,
}

impl PendingWrite {
    /// Fails if the table has got a default, a NOT NULL or a type that the rows were not planned for.
    pub(super) fn check_fits(&self, latest: &OpenTable) -> Result<()> {
        if self.has_rows && !self.has_altered && latest.demands_more_than(&self.planned) {
            return Err(SqlState::SerializationFailure
                .error("the table's columns were changed meanwhile")
                .with_hint("Try again."));
        }
        Ok(())
    }
}

impl Session {
    pub(super) fn pending(&mut self, table: &Arc<Table>) -> Option<&mut PendingWrite> {
        self.transaction.writes.iter_mut().find(|it| Arc::ptr_eq(it.write_txn.table(), table))
    }

    /// Makes the transaction a writer of a managed table.
    pub(super) fn enlist(&mut self, id: Uuid, planned: &Arc<OpenTable>) -> Result<&mut PendingWrite> {
        let table = planned.managed().ok_or_else(|| SqlError::internal("a table without files was to be written"))?;
        if self.pending(table).is_none() {
            let mut write_txn = table.write_txn();
            self.transaction.snapshot.iter_mut().for_each(|it| write_txn.see(it.view(table).snapshot));
            self.transaction.writes.push(PendingWrite {
                id,
                planned: planned.clone(),
                write_txn,
                has_rows: false,
                has_altered: false,
            });
        }
        self.pending(table).ok_or_else(|| SqlError::internal("a write was lost"))
    }

    /// Like [`Self::enlist`], for changing rows. A gateway's transaction may do so in one table that it has not
    /// created.
    pub(crate) async fn enlist_writer(&mut self, id: Uuid, planned: &Arc<OpenTable>) -> Result<()> {
        let shared = self.engine.member().map(|_| self.engine.objects());
        let is_shared = |id| shared.as_ref().is_some_and(|it| it.table(id).is_some());
        if is_shared(id) && self.transaction.writes.iter().any(|it| it.id != id && it.has_rows && is_shared(it.id)) {
            if self.transaction.state != TransactionState::Implicit || !self.transaction.steps.is_empty() {
                return Err(SqlError::unsupported("writing to a second table in one transaction of a gateway")
                    .with_hint("Commit the first write, then make the second."));
            }
            self.commit_changes(std::future::pending()).await?;
        }
        check_usable(self.enlist(id, planned)?)
    }

    /// The write transaction in which to change a table's rows.
    pub(crate) async fn write_txn(&mut self, id: Uuid, planned: &Arc<OpenTable>) -> Result<&mut WriteTransaction> {
        self.enlist_writer(id, planned).await?;
        let write = self.enlist(id, planned)?;
        if !write.has_rows {
            (write.planned, write.has_rows) = (planned.clone(), true);
        }
        Ok(&mut write.write_txn)
    }

    /// Takes the locks without which the transaction cannot read what it has written to these tables.
    pub(crate) async fn lock_to_read(&mut self, tables: &[Arc<Table>]) -> Result<()> {
        for table in tables {
            if self.pending(table).is_some_and(|it| it.write_txn.needs_lock()) {
                self.lock_table(table).await?;
            }
        }
        Ok(())
    }

    /// The table as this transaction sees it.
    pub(crate) async fn view(&mut self, table: &Arc<Table>) -> Result<TableView> {
        self.lock_to_read(std::slice::from_ref(table)).await?;
        table.refresh().await?;
        if let Some(write) = self.pending(table) {
            return check_usable(write).map(|()| write.write_txn.view())?.await;
        }
        Ok(self.transaction.snapshot.as_mut().map_or_else(|| table.view(), |it| it.view(table)))
    }

    /// Waits for the lock of a table that the transaction writes. The admission slot is released meanwhile, as the
    /// lock's holder may need it.
    pub(crate) async fn lock_table(&mut self, table: &Arc<Table>) -> Result<()> {
        let held: Vec<_> = self
            .transaction
            .writes
            .iter()
            .filter(|it| it.write_txn.has_lock())
            .map(|it| it.write_txn.table().clone())
            .collect();
        if held.iter().any(|it| Arc::ptr_eq(it, table)) {
            return Ok(());
        }
        let (engine, patience) = (
            self.engine.clone(),
            if table.is_shared() && !held.is_empty() { LONGEST_SECOND_WAIT } else { Duration::MAX },
        );
        let waiting = engine.lock_waits.enter(self.session_info.id, held, table)?;
        self.slot.iter_mut().for_each(AdmissionSlot::release);
        let write =
            self.pending(table).ok_or_else(|| SqlError::internal("a table that is not written was to be locked"))?;
        let too_long = |_| {
            SqlState::DeadlockDetected
                .error("a second table's lock was not free within a minute")
                .with_hint("Try again.")
        };
        tokio::time::timeout(patience, write.write_txn.lock()).await.map_err(too_long)??;
        drop(waiting);
        self.renew_snapshot(table)?;
        if let Some(slot) = &mut self.slot {
            slot.reacquire().await;
        }
        Ok(())
    }
}

/// A zipper table reads and loads its rows by the columns that have been committed.
fn check_usable(write: &PendingWrite) -> Result<()> {
    if write.planned.is_zipper() && write.write_txn.sets_columns() {
        return Err(SqlError::unsupported("using a zipper table in the transaction that has changed its columns")
            .with_hint("Commit first."));
    }
    Ok(())
}
