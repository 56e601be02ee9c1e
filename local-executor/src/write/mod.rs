//! INSERT, UPDATE, DELETE and the other writes. Rows go into the session's write transaction, or to a connector's sink.
//!
//! Start at `Session::write`. `target` fits rows to the table, and `copy` handles COPY FROM.

mod copy;
mod partitions;
mod target;
mod zipper;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Schema, UInt64Type};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use futures::TryStreamExt;
use hopgate_connectors::{Sink, Storage};
use hopgate_exec::spawn_blocking;
use hopgate_projections::{BaseSnapshot, PinnedTable};
use hopgate_sql::{Consistency, Planner, Write, WriteKind};
use hopgate_tables::conform;
use hopgate_types::{ROW_NUMBER, Result, SqlState};
use uuid::Uuid;

pub(crate) use copy::CopyInProgress;
pub(crate) use partitions::{PartitionSelection, label, partitions_of};
pub(crate) use target::{WriteTarget, without};
pub(crate) use zipper::identified;

use crate::catalog::OpenCatalog;
use crate::observe::QueryRecord;
use crate::query::{PinnedTables, RelationScope, StatementContext, parameters};
use crate::{Session, TransactionState};

impl Session {
    fn target(&self, objects: &OpenCatalog, write: &Write) -> Result<WriteTarget> {
        WriteTarget::new(objects, &self.settings, &write.table, &write.columns, write.kind)?
            .in_partition(write.partitions.first(), !write.columns.is_empty())
    }

    fn plan_rows(
        &self,
        context: &StatementContext,
        write: &Write,
        target: &WriteTarget,
        types: &[Option<DataType>],
    ) -> Result<LogicalPlan> {
        let scope = RelationScope::new(&self.engine, &context.objects, &self.settings.role).writing(&target.name);
        // Plan with nullable columns: a NULL in VALUES is refused later, by an error that names its column.
        let fields: Vec<_> =
            target.given.fields().iter().map(|field| field.as_ref().clone().with_nullable(true)).collect();
        Planner { relations: &scope, settings: &context.settings }.plan_for(
            &write.rows,
            types,
            Some(&Arc::new(Schema::new(fields))),
        )
    }

    pub(crate) fn write_parameters(&self, write: &Write, declared: &[Option<DataType>]) -> Result<Vec<DataType>> {
        let context = self.context_as(&write.rows, false)?;
        let target = self.target(&context.objects, write)?;
        let numbers = matches!(write.kind, WriteKind::Update | WriteKind::Delete).then_some(None);
        let bound_for: Vec<_> = numbers.into_iter().chain(target.given.fields().iter().map(Some)).collect();
        parameters::infer(&self.plan_rows(&context, write, &target, declared)?, declared, &bound_for)
    }

    /// Runs a write, and returns the number of rows that were inserted, deleted or updated.
    pub(crate) async fn write(&mut self, write: &Write, values: &[ScalarValue], record: &QueryRecord) -> Result<u64> {
        self.check_writable()?;
        let to_lock = |target: &WriteTarget| {
            let removes = write.kind != WriteKind::Insert || target.zipper.is_some();
            removes.then(|| target.table().cloned()).transpose()
        };
        // Lock before planning, so that the plan has the columns that the table has once the wait is over.
        let locked = to_lock(&self.target(&self.engine.objects(), write)?)?;
        if let Some(table) = &locked {
            self.write_txn(table).await?;
            self.lock_table().await?;
            // Another process may have had the lock for ALTER TABLE.
            self.engine.catch_up().await?;
        }
        // Admit only after locking.
        // Otherwise statements that wait for the lock could take the slots that its holder needs.
        self.admit(&self.engine.objects().catalog, record).await?;
        let mut context = self.context_as(&write.rows, false)?;
        self.note_dialect(write.rows.spelling, context.settings.dialect_of(&write.rows));
        // Written rows are permanent, so a stale answer would lose the rows that it lacks.
        if context.settings.materialization.consistency == Consistency::Bounded {
            context.settings.materialization.consistency = Consistency::Exact;
        }
        let target = self.target(&context.objects, write)?;
        if to_lock(&target)?.is_some_and(|table| locked.is_none_or(|locked| !Arc::ptr_eq(&locked, &table))) {
            return Err(SqlState::SerializationFailure
                .error(format!("table \"{}\" was converted or made anew while the statement waited", target.name))
                .with_hint("Try again."));
        }
        if let Storage::External(table) = &target.storage {
            let sink = table.sink(&Uuid::new_v4().to_string()).map_err(|error| error.within(&target.name))?;
            return self.export(&context, write, &target, sink, values, record).await;
        }
        match write.kind {
            WriteKind::DropPartitions { if_exists } => {
                self.drop_partitions(&target, &write.partitions, if_exists).await.map(|()| 0)
            }
            WriteKind::Truncate => {
                let before = self.view(target.table()?).await?;
                let write_txn = self.write_txn(target.table()?).await?;
                write_txn.remove_files(&before.snapshot.files)?;
                write_txn.forget_days().await.map(|()| 0)
            }
            _ => self.apply(&context, write, &target, values, record).await,
        }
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
        self.commit_writes(std::future::pending()).await?;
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
        let plan = parameters::bind(self.plan_rows(context, write, target, &parameters::types_of(values))?, values)?;
        let aggregates = plan.exists(|node| Ok(matches!(node, LogicalPlan::Aggregate(_))))?;
        let (rewritten, pins) =
            self.decide(context, &write.rows, target.shaped(plan, write, &context.settings)?, false).await?;
        if aggregates {
            self.report(context, &write.rows, &rewritten, record).await?;
        }
        pins.values().for_each(|pinned| record.reads(&pinned.base));
        match self.distribute(context, &rewritten, &pins, record).await? {
            Some(batches) => Ok((batches, pins)),
            None => Ok((self.start(context, rewritten, &pins, record).await?, pins)),
        }
    }

    async fn apply(
        &mut self,
        context: &StatementContext,
        write: &Write,
        target: &WriteTarget,
        values: &[ScalarValue],
        record: &QueryRecord,
    ) -> Result<u64> {
        self.write_txn(target.table()?).await?;
        let is_overwrite = write.kind == WriteKind::Overwrite;
        let (mut batches, pins) = self.rows_for(context, write, target, values, record).await?;
        if let Some(zipper) = &target.zipper {
            return self.load(target, zipper, write.kind, batches).await;
        }
        // Remove rows only from the snapshot that the query read, so that concurrent inserts survive.
        let before = match pins.get(&target.id) {
            Some(PinnedTable { base: BaseSnapshot::Managed(view), .. }) => Some(view.clone()),
            _ if is_overwrite => Some(self.view(target.table()?).await?),
            _ => None,
        };
        let (write_txn, layout) = (self.write_txn(target.table()?).await?, target.table()?.layout());
        let (mut rows, mut numbers, mut partitions) = (0, Vec::new(), BTreeSet::from_iter(target.partition()?));
        while let Some(batch) = batches.try_next().await? {
            rows += batch.num_rows() as u64;
            if is_overwrite {
                partitions.extend(layout.partitions_in(&target.checked(batch.clone())?)?);
            }
            if let Some(replaced) = batch.column_by_name(ROW_NUMBER) {
                numbers.extend_from_slice(replaced.as_primitive::<UInt64Type>().values());
            }
            if write.kind != WriteKind::Delete {
                write_txn.append(target.checked(batch)?).await?;
            }
        }
        // Another process has added a column, whose values the new rows would lack.
        if write.kind == WriteKind::Update
            && write_txn.table().is_shared()
            && write_txn.table().layout().schema().fields().len() > target.all.fields().len()
        {
            return Err(SqlState::SerializationFailure.error("a column was added meanwhile").with_hint("Try again."));
        }
        if let Some(view) = before.as_ref().filter(|_| !numbers.is_empty()) {
            write_txn.remove_rows(view, numbers).await?;
        }
        let files = before.iter().flat_map(|view| &view.snapshot.files);
        let replaced = files.filter(|file| is_overwrite && partitions.contains(&file.partition));
        write_txn.remove_files(&replaced.cloned().collect::<Vec<_>>()).map(|()| rows)
    }
}
