//! REPEATABLE READ: all statements of a transaction see the tables as its first did.

use std::collections::HashMap;
use std::sync::Arc;

use hopgate_connectors::ExternalTable;
use hopgate_exec::block_in_place;
use hopgate_projections::{BaseSnapshot, Projection, ProjectionProgress};
use hopgate_tables::{Table, TableView};
use hopgate_types::{Result, SqlError, SqlState};
use uuid::Uuid;

use super::{Session, TransactionState};
use crate::catalog::{OpenCatalog, OpenTable};

pub(crate) struct TransactionSnapshot {
    objects: Arc<OpenCatalog>,
    /// The views by the addresses of their tables, which they keep alive.
    views: HashMap<usize, TableView>,
    /// No position is ahead of a view.
    progress: HashMap<Uuid, ProjectionProgress>,
    /// A table with a connector is seen as of the transaction's first read of it.
    external: HashMap<Uuid, BaseSnapshot>,
}

fn address(table: &Arc<Table>) -> usize {
    Arc::as_ptr(table).addr()
}

fn concurrent_update() -> SqlError {
    SqlState::SerializationFailure.error("could not serialize access due to concurrent update").with_hint("Try again.")
}

impl TransactionSnapshot {
    /// A table that has been created since is seen as of its first use.
    pub(crate) fn view(&mut self, table: &Arc<Table>) -> TableView {
        self.views.entry(address(table)).or_insert_with(|| table.view()).clone()
    }

    /// The progress as of the snapshot. A projection that has been created since has none.
    pub(crate) fn progress(&self, projection: &Projection) -> ProjectionProgress {
        let is_same = self.objects.projection(projection.id).is_some_and(|it| std::ptr::eq(it.as_ref(), projection));
        self.progress.get(&projection.id).filter(|_| is_same).cloned().unwrap_or_default()
    }

    pub(crate) async fn external(&mut self, id: Uuid, table: &Arc<ExternalTable>) -> Result<BaseSnapshot> {
        if let Some(known) = self.external.get(&id) {
            return Ok(known.clone());
        }
        let snapshot = BaseSnapshot::External(table.snapshot_for_batch().await?);
        Ok(self.external.entry(id).or_insert(snapshot).clone())
    }

    /// Fails if another transaction has filled or widened a column since, which the rows of the snapshot do not show.
    pub(crate) fn check_fits(&self, id: Uuid, latest: Option<&Arc<OpenTable>>) -> Result<()> {
        match self.objects.table(id).zip(latest) {
            Some((old, new)) if new.demands_more_than(old) => Err(SqlState::SerializationFailure
                .error("a table's columns have changed since the transaction's snapshot")
                .with_hint("Try again.")),
            _ => Ok(()),
        }
    }
}

impl Session {
    /// Comes before each statement that reads or writes. The first takes the snapshot, if the transaction has one.
    pub(super) async fn begin_reading(&mut self) {
        if self.transaction.state != TransactionState::Open
            || std::mem::replace(&mut self.transaction.has_read, true)
            || !self.settings.is_repeatable_read()
        {
            return;
        }
        let objects = self.engine.objects();
        objects.follow(|_| true).await;
        let is_managed =
            |it: &&Arc<Projection>| objects.table(it.definition.table()).is_some_and(|it| it.external().is_none());
        let progress = objects.projections().filter(is_managed).map(|it| (it.id, it.progress())).collect();
        let tables: Vec<_> = objects.opened.keys().filter_map(|id| objects.table(*id)?.managed().cloned()).collect();
        let _steady = Table::pass_gates(&tables).await;
        let views = TableView::of_all(&tables).into_iter().map(|it| (address(&it.table), it)).collect();
        self.transaction.snapshot = Some(TransactionSnapshot { objects, views, progress, external: HashMap::new() });
    }

    /// For a statement that acts on all rows of a table, including any that the snapshot lacks.
    pub(crate) fn check_snapshot_is_current(&mut self, table: &Arc<Table>) -> Result<()> {
        match self.transaction.snapshot.as_mut().map(|it| it.view(table)) {
            Some(view) if !block_in_place(async { view.is_current() })? => Err(concurrent_update()),
            _ => Ok(()),
        }
    }

    /// Comes once a table's lock is taken. Compaction is no conflict, so the snapshot moves past it. A key must be
    /// checked against all rows, so any other commit to a table with one is a conflict.
    pub(super) fn renew_snapshot(&mut self, table: &Arc<Table>) -> Result<()> {
        let Some(old) = self.transaction.snapshot.as_mut().map(|it| it.view(table)) else { return Ok(()) };
        let (latest, is_current) = (table.snapshot(), block_in_place(async { old.is_current() })?);
        let Some(write) = self.pending(table) else { return Ok(()) };
        if is_current {
            write.write_txn.see(latest);
        } else if write.planned.is_zipper() || !write.planned.definition.primary_key.is_empty() {
            return Err(concurrent_update());
        }
        Ok(())
    }
}
