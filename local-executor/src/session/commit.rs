//! Commits a transaction's changes, all or none.
//!
//! A write to one table is one entry of that table's log. Anything more is decided by one change to the catalog, which
//! records each table's prepared commit. A table that the transaction has created needs none: nobody sees it before.

use std::sync::Arc;

use hopgate_tables::{Table, WriteTransaction};
use hopgate_types::Result;
use hopgate_types::time::now;

use super::Session;
use super::pending::PendingWrite;

impl Session {
    /// The waits for locks can be cancelled, but the commit itself cannot.
    pub(crate) async fn commit_changes(&mut self, client_gone: impl Future<Output = ()>) -> Result<()> {
        let outcome =
            if self.transaction.has_written() { Box::pin(self.commit_all(client_gone)).await } else { Ok(()) };
        self.transaction.unsettled.take().into_iter().for_each(|record| record.end(outcome.as_ref().err()));
        if self.transaction.has_written() || !self.transaction.doomed.is_empty() || self.transaction.snapshot.is_some()
        {
            self.temporaries.remove(&self.transaction.doomed);
            self.transaction = Default::default();
        }
        self.forget_draft();
        outcome
    }

    async fn commit_all(&mut self, client_gone: impl Future<Output = ()>) -> Result<()> {
        let (watch, has_steps) = (self.current_watch(), self.has_steps());
        // The rows of a table that the transaction itself drops go with it.
        let own_drops = if has_steps { self.dropped_by_steps() } else { Vec::new() };
        self.transaction.writes.retain(|it| !own_drops.contains(&it.id));
        let (created, temporaries) = (self.created_by_steps(), self.temporaries.ids());
        let is_shared = |it: &PendingWrite| !created.contains(&it.id) && !temporaries.contains(&it.id);
        let is_prepared = has_steps || self.transaction.writes.iter().filter(|it| is_shared(it)).count() > 1;
        let gates = watch.over_wait(self.lock_for_commit(is_prepared), client_gone).await?;
        let (shared, own): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.transaction.writes).into_iter().partition(is_shared);
        let latest = self.engine.objects();
        shared.iter().try_for_each(|it| latest.table(it.id).map_or(Ok(()), |table| it.check_fits(table)))?;
        let mut temporary = Vec::new();
        for write in own {
            if created.contains(&write.id) {
                drop(write.write_txn.commit().await?)
            } else {
                temporary.push(write.write_txn)
            }
        }
        let mut prepared = Vec::new();
        for write in shared {
            if is_prepared {
                prepared.push(write.write_txn.prepare().await?)
            } else {
                drop(write.write_txn.commit().await?)
            }
        }
        drop(gates);
        if is_prepared {
            let steps: Arc<[_]> = std::mem::take(&mut self.transaction.steps).into();
            let outcome =
                self.engine.commit_steps((steps, prepared), (&self.settings, &self.temporaries), &watch).await?;
            self.temporaries = outcome.temporaries;
            self.notices.extend(outcome.notices);
        }
        for write_txn in temporary {
            commit_temporary(write_txn).await?;
        }
        Ok(())
    }

    /// Takes the locks that the commit needs. A plain commit also passes its table's gate, so that no change of columns
    /// comes between its check and its entry.
    async fn lock_for_commit(&mut self, is_prepared: bool) -> Result<impl Send + use<>> {
        let mut writes: Vec<_> =
            self.transaction.writes.iter().map(|it| (it.id, it.write_txn.table().clone())).collect();
        writes.sort_by_key(|(id, _)| *id);
        let tables: Vec<_> = writes.into_iter().map(|(_, table)| table).collect();
        loop {
            let gates = Table::pass_gates(if is_prepared { &[] } else { &tables }).await;
            let lacks_lock = |it: &WriteTransaction| {
                !it.has_lock() && (is_prepared || it.needs_lock() || it.table().stops_appends())
            };
            let Some(table) = tables.iter().find(|it| self.pending(it).is_some_and(|it| lacks_lock(&it.write_txn)))
            else {
                return Ok(gates);
            };
            drop(gates);
            self.lock_table(table).await?;
        }
    }
}

/// Commits to a temporary table, and does its housekeeping, since the background loop does not see it.
async fn commit_temporary(write_txn: WriteTransaction) -> Result<()> {
    let table = write_txn.table().clone();
    write_txn.commit().await?;
    if table.compact(&table.lock().await?).await? {
        table.tidy(now(), std::time::Duration::ZERO).await?;
    }
    Ok(())
}
