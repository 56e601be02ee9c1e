//! INSERT, UPDATE, DELETE and the other writes. Rows go into the session's write transaction, or to a connector's sink.
//!
//! Start at `Session::write`. `planning` gives the plan of the changes, `target` fits rows to the table, and `changes`
//! applies them. `copy` handles COPY FROM.

mod changes;
mod copy;
mod create_as;
mod defaults;
mod partitions;
mod planning;
mod returning;
mod target;
mod zipper;

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use futures::TryStreamExt;
use hopgate_connectors::{Sink, Storage};
use hopgate_exec::spawn_blocking;
use hopgate_sql::{Consistency, Write, WriteKind};
use hopgate_tables::conform;
use hopgate_types::{Result, SqlState};
use uuid::Uuid;

pub(crate) use copy::CopyInProgress;
pub(crate) use create_as::{columns_for, with_columns};
pub(crate) use defaults::DefaultValues;
pub(crate) use partitions::{PartitionSelection, label, partitions_of};
pub(crate) use target::{WriteTarget, without};
pub(crate) use zipper::identified;

use crate::observe::QueryRecord;
use crate::query::{PinnedTables, StatementContext, parameters};
use crate::{Outcome, Session, TransactionState};

/// Written rows are permanent, so a stale answer would lose the rows that it lacks.
fn exactly(mut context: StatementContext) -> StatementContext {
    if context.settings.materialization.consistency == Consistency::Bounded {
        context.settings.materialization.consistency = Consistency::Exact;
    }
    context
}

fn tag_of(kind: WriteKind, rows: u64) -> String {
    match kind {
        WriteKind::DropPartitions { .. } => "ALTER TABLE".into(),
        WriteKind::Insert | WriteKind::Overwrite | WriteKind::Apply => format!("INSERT 0 {rows}"),
        WriteKind::Delete => format!("DELETE {rows}"),
        WriteKind::Update => format!("UPDATE {rows}"),
        WriteKind::Merge => format!("MERGE {rows}"),
        WriteKind::Truncate => "TRUNCATE TABLE".into(),
    }
}

impl Session {
    pub(crate) async fn write(
        &mut self,
        write: &Write,
        values: &[ScalarValue],
        record: &QueryRecord,
    ) -> Result<Outcome> {
        self.check_writable()?;
        // Lock before planning, so that the plan has the columns that the table has once the wait is over.
        let first = self.target(&self.objects(), write)?;
        let removes =
            |it: &WriteTarget| write.kind != WriteKind::Insert || write.on_conflict.is_some() || it.zipper.is_some();
        self.begin_write(&first, removes(&first)).await?;
        // Admit only after locking. Otherwise statements that wait for the lock could take the slots that its holder
        // needs.
        self.admit(&self.engine.objects().catalog, record).await?;
        let context = exactly(self.context_as(&write.rows, false)?);
        self.note_dialect(write.rows.spelling, context.settings.dialect_of(&write.rows));
        let target = self.target(&context.objects, write)?;
        if first.open.managed().map(Arc::as_ptr) != target.open.managed().map(Arc::as_ptr) {
            return Err(SqlState::SerializationFailure
                .error(format!("table \"{}\" was converted or made anew while the statement waited", target.name))
                .with_hint("Try again."));
        }
        target.load_sequences().await?;
        let Some(returning) = &write.returning else {
            let rows = self.write_rows(&context, write, &target, values, record).await?;
            return Ok(Outcome::Done(tag_of(write.kind, rows)));
        };
        let returning = self.prepare_returning(&context, returning, &target, values).await?;
        let (batches, pins) = self.rows_for(&context, write, &target, values, record).await?;
        let rows = self.apply(write, &target, batches, &pins).await?;
        Ok(Outcome::Rows(self.run_returning(&context, returning, record).await?.tagged(tag_of(write.kind, rows))))
    }

    /// Takes the table's lock if the write removes rows, or cannot be planned without it.
    async fn begin_write(&mut self, target: &WriteTarget, removes: bool) -> Result<()> {
        if !removes && target.open.managed().is_none() {
            return Ok(());
        }
        let table = target.table()?;
        if removes || table.stops_appends() || table.is_shared() && !target.identities().is_empty() {
            self.enlist_writer(target.id, &target.open).await?;
            self.lock_table(table).await?;
            // Another connection may have had the lock for ALTER TABLE.
            self.catch_up().await?;
        }
        target.load_sequences().await
    }

    /// Returns the number of rows that were inserted, deleted or updated.
    async fn write_rows(
        &mut self,
        context: &StatementContext,
        write: &Write,
        target: &WriteTarget,
        values: &[ScalarValue],
        record: &QueryRecord,
    ) -> Result<u64> {
        if matches!(write.kind, WriteKind::Truncate | WriteKind::Overwrite | WriteKind::DropPartitions { .. }) {
            self.check_snapshot_is_current(target.table()?)?;
        }
        let rows = match (&target.storage, write.kind) {
            (Storage::External(table), _) => {
                let sink = table.sink(&Uuid::new_v4().to_string()).map_err(|error| error.within(&target.name))?;
                self.export(context, write, target, sink, values, record).await?
            }
            (_, WriteKind::DropPartitions { if_exists }) => {
                self.drop_partitions(target, &write.partitions, if_exists).await.map(|()| 0)?
            }
            (Storage::Managed(table), WriteKind::Truncate) => {
                let before = self.view(table).await?;
                let write_txn = self.write_txn(target.id, &target.open).await?;
                write_txn.remove_files(&before.snapshot.files)?;
                write_txn.forget_days().await.map(|()| 0)?
            }
            _ => {
                self.write_txn(target.id, &target.open).await?;
                let (batches, pins) = self.rows_for(context, write, target, values, record).await?;
                match &target.zipper {
                    Some(zipper) => self.load(target, zipper, write.kind, batches).await?,
                    None => self.apply(write, target, batches, &pins).await?,
                }
            }
        };
        record.count(rows);
        Ok(rows)
    }

    /// Writes to a connector, which has no transactions.
    async fn export(
        &mut self,
        context: &StatementContext,
        write: &Write,
        target: &WriteTarget,
        mut sink: Box<dyn Sink>,
        values: &[ScalarValue],
        record: &QueryRecord,
    ) -> Result<u64> {
        if self.transaction.state != TransactionState::Implicit {
            return Err(SqlState::ActiveSqlTransaction
                .error(format!(
                    "a write to \"{}\" cannot be rolled back, so it cannot be part of a transaction",
                    target.name
                ))
                .with_hint("Run it with autocommit."));
        }
        self.commit_changes(std::future::pending()).await?;
        let ((mut batches, _pins), mut rows) = (self.rows_for(context, write, target, values, record).await?, 0);
        while let Some(batch) = batches.try_next().await? {
            rows += batch.num_rows() as u64;
            let batch = conform(&target.checked(batch)?, &target.all)?;
            sink = spawn_blocking(move || sink.write(&batch, None).map(|()| sink)).await?;
        }
        spawn_blocking(move || sink.commit()).await.map(|()| rows)
    }

    /// Starts the query that produces the rows to write.
    async fn rows_for(
        &mut self,
        context: &StatementContext,
        write: &Write,
        target: &WriteTarget,
        values: &[ScalarValue],
        record: &QueryRecord,
    ) -> Result<(SendableRecordBatchStream, PinnedTables)> {
        let plan = parameters::bind(self.plan_changes(context, write, target, &parameters::types_of(values))?, values)?;
        let aggregates =
            write.on_conflict.is_none() && plan.exists(|node| Ok(matches!(node, LogicalPlan::Aggregate(_))))?;
        let (rewritten, pins) = self.decide(context, &write.rows, plan, false).await?;
        if aggregates {
            self.report(context, &write.rows, &rewritten, record).await?;
        }
        pins.values().for_each(|pinned| record.reads(&pinned.base));
        // Only this process can take values of the table's counters.
        if target.identities().is_empty()
            && let Some(batches) = self.distribute(context, &rewritten, &pins, record).await?
        {
            return Ok((batches, pins));
        }
        Ok((self.start(context, rewritten, &pins, record).await?, pins))
    }
}
