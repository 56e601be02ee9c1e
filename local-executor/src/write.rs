//! INSERT, COPY, DELETE, UPDATE and TRUNCATE: rows into the transaction's draft.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::{max, min};
use datafusion::arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef, UInt64Type};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast};
use futures::TryStreamExt;
use hopgate_connectors::{FileSink, RowDecoder};
use hopgate_projections::{Base, Pinned, Storage};
use hopgate_sql::time::{FOUR_DIGIT_YEARS, Nanos, Zone, raw_values, tick};
use hopgate_sql::{
    ColumnKind, CopyFormat, Name, ObjectKind, PartialName, Planner, Privilege, ROW_NUMBER, Result, SqlError, SqlState,
    Write, WriteKind, assign_nested, in_zone, loses_fraction, type_name, unblocked,
};
use hopgate_tables::{Table, conform};
use uuid::Uuid;

use crate::access::Access;
use crate::objects::{Objects, name_of};
use crate::query::{Context, Pins};
use crate::query_log::Record;
use crate::relations::Scope;
use crate::rows::columns_of;
use crate::{Column, Session, TransactionState, parameters};

/// A table, and those of its columns that a statement gives values for.
struct Target {
    id: Uuid,
    name: Name,
    storage: Storage,
    all: SchemaRef,
    given: SchemaRef,
}

/// A COPY that is waiting for its data.
pub(crate) struct Copying {
    target: Target,
    decoder: RowDecoder,
    rows: u64,
    record: Record,
}

impl Session {
    fn target(&self, objects: &Objects, name: &PartialName, columns: &[String], kind: WriteKind) -> Result<Target> {
        let access = Access::new(objects, &self.settings.role);
        let object = access.find(name, &self.settings, Some(ObjectKind::Table))?;
        let needed: &[_] = match kind {
            WriteKind::Insert => &[Privilege::Insert],
            WriteKind::Overwrite => &[Privilege::Insert, Privilege::Delete],
            WriteKind::Delete => &[Privilege::Delete, Privilege::Select],
            WriteKind::Update => &[Privilege::Update, Privilege::Select],
            WriteKind::Truncate => &[Privilege::Truncate],
        };
        needed.iter().try_for_each(|privilege| access.check(*privilege, object))?;
        let name = name_of(object);
        let (object, open) = objects.named_table(&name)?;
        let is_written =
            |field: &&FieldRef| {
                !open.definition.columns.iter().any(|it| {
                    it.name == *field.name() && matches!(it.kind, ColumnKind::Stored { metadata: Some(_), .. })
                })
            };
        let all = Schema::new(open.schema.fields().iter().filter(is_written).cloned().collect::<Vec<_>>());
        let all = in_zone(&Arc::new(all), &self.settings.zone);
        let given = columns.iter().enumerate().map(|(position, column)| match all.index_of(column) {
            _ if columns[..position].contains(column) => {
                Err(SqlState::DuplicateColumn.error(format!("column \"{column}\" is given twice")))
            }
            Ok(index) => Ok(all.fields()[index].clone()),
            Err(_) if open.definition.columns.iter().any(|it| it.name == *column) => {
                Err(SqlState::WrongObjectType.error(format!("column \"{column}\" is computed, and cannot be written")))
            }
            Err(_) => Err(SqlState::UndefinedColumn
                .error(format!("column \"{column}\" of table \"{name}\" does not exist"))
                .suggesting(column, all.fields().iter().map(|field| field.name().as_str()))),
        });
        let given =
            if columns.is_empty() { all.clone() } else { Arc::new(Schema::new(given.collect::<Result<Vec<_>>>()?)) };
        Ok(Target { id: object.id, name, storage: objects.storage(object.id)?.clone(), all, given })
    }

    fn plan_rows(
        &self,
        context: &Context,
        write: &Write,
        target: &Target,
        types: &[Option<DataType>],
    ) -> Result<LogicalPlan> {
        let scope = Scope::new(&self.engine, &context.objects, &self.settings.role).writing(&target.name);
        // A NULL in VALUES is refused later, with the name of its column.
        let fields: Vec<_> =
            target.given.fields().iter().map(|field| field.as_ref().clone().with_nullable(true)).collect();
        Planner { relations: &scope, settings: &context.settings }.plan_for(
            &write.rows,
            types,
            Some(&Arc::new(Schema::new(fields))),
        )
    }

    pub(crate) fn write_parameters(&self, write: &Write, declared: &[Option<DataType>]) -> Result<Vec<DataType>> {
        let context = self.context(&write.rows)?;
        let target = self.target(&context.objects, &write.table, &write.columns, write.kind)?;
        let numbers = matches!(write.kind, WriteKind::Update | WriteKind::Delete).then_some(None);
        let bound_for: Vec<_> = numbers.into_iter().chain(target.given.fields().iter().map(Some)).collect();
        parameters::infer(&self.plan_rows(&context, write, &target, declared)?, declared, &bound_for)
    }

    /// Gives the number of rows that were inserted, deleted or updated.
    pub(crate) async fn write(&mut self, write: &Write, values: &[ScalarValue], record: &Record) -> Result<u64> {
        self.check_writable()?;
        if write.kind != WriteKind::Insert {
            // First, so that the statement is planned with the columns that the rows have once it may go on.
            let target = self.target(&self.engine.objects(), &write.table, &[], write.kind)?;
            self.transaction.draft(target.table()?).await?.lock().await?;
        }
        // After the lock, or those who wait for it could keep its holder from running.
        self.admit(&self.engine.objects().catalog, record).await?;
        let context = self.context(&write.rows)?;
        let target = self.target(&context.objects, &write.table, &write.columns, write.kind)?;
        if let Storage::External(table) = &target.storage {
            let sink = table
                .sink()
                .ok_or_else(|| SqlError::unsupported(format!("writing to the connector of \"{}\"", target.name)))??;
            return self.export(&context, write, &target, sink, values, record).await;
        }
        if matches!(write.kind, WriteKind::Overwrite | WriteKind::Truncate) {
            let before = self.transaction.view(target.table()?).await?;
            let rows = if write.kind == WriteKind::Overwrite {
                self.apply(&context, write, &target, values, record).await?
            } else {
                0
            };
            self.transaction.draft(target.table()?).await?.remove_files(&before.snapshot.files)?;
            return Ok(rows);
        }
        self.apply(&context, write, &target, values, record).await
    }

    /// Writes to a connector, which has no transactions.
    async fn export(
        &mut self,
        context: &Context,
        write: &Write,
        target: &Target,
        mut sink: FileSink,
        values: &[ScalarValue],
        record: &Record,
    ) -> Result<u64> {
        if self.transaction.state != TransactionState::Implicit {
            return Err(SqlState::ActiveSqlTransaction
                .error(format!(
                    "a write to \"{}\" cannot be rolled back, so it cannot be part of a transaction",
                    target.name
                ))
                .with_hint("Run it with autocommit."));
        }
        self.transaction.commit_writes().await?;
        let ((mut batches, _pins), mut rows) = (self.rows_for(context, write, target, values, record).await?, 0);
        while let Some(batch) = batches.try_next().await? {
            rows += batch.num_rows() as u64;
            let batch = conform(&target.checked(batch)?, &target.all)?;
            sink = unblocked(move || sink.write(&batch).map(|()| sink)).await?;
        }
        unblocked(move || sink.commit()).await.map(|()| rows)
    }

    /// Starts the query that gives a statement's rows.
    async fn rows_for(
        &mut self,
        context: &Context,
        write: &Write,
        target: &Target,
        values: &[ScalarValue],
        record: &Record,
    ) -> Result<(SendableRecordBatchStream, Pins)> {
        let plan = parameters::bind(self.plan_rows(context, write, target, &parameters::types_of(values))?, values)?;
        let aggregates = plan.exists(|node| Ok(matches!(node, LogicalPlan::Aggregate(_))))?;
        let (rewritten, pins) =
            self.decide(context, &write.rows, target.shaped(plan, write.kind, &context.settings.zone)?, false).await?;
        if aggregates {
            self.report(context, &write.rows, &rewritten, record).await?;
        }
        pins.values().for_each(|pinned| record.reads(&pinned.base));
        Ok((context.prepare(&self.engine, rewritten.plan, &pins).await?.run()?, pins))
    }

    async fn apply(
        &mut self,
        context: &Context,
        write: &Write,
        target: &Target,
        values: &[ScalarValue],
        record: &Record,
    ) -> Result<u64> {
        self.transaction.draft(target.table()?).await?;
        let (mut batches, pins) = self.rows_for(context, write, target, values, record).await?;
        let draft = self.transaction.draft(target.table()?).await?;
        let (mut rows, mut numbers) = (0, Vec::new());
        while let Some(batch) = batches.try_next().await? {
            rows += batch.num_rows() as u64;
            if let Some(replaced) = batch.column_by_name(ROW_NUMBER) {
                numbers.extend_from_slice(replaced.as_primitive::<UInt64Type>().values());
            }
            if write.kind != WriteKind::Delete {
                draft.append(target.checked(batch)?).await?;
            }
        }
        if let Some(Pinned { base: Base::Managed(view), .. }) = pins.get(&target.id).filter(|_| !numbers.is_empty()) {
            draft.remove_rows(view, numbers).await?;
        }
        Ok(rows)
    }

    /// Gives the columns that a row must have.
    pub(crate) fn begin_copy(
        &mut self,
        table: &PartialName,
        columns: &[String],
        format: &CopyFormat,
        record: Record,
    ) -> Result<Vec<Column>> {
        let target =
            self.check_writable().and_then(|()| self.target(&self.engine.objects(), table, columns, WriteKind::Insert));
        let prepared = target.and_then(|target| {
            let decoder = target
                .table()
                .and_then(|_| RowDecoder::new(format.clone(), target.given.clone(), self.settings.zone.clone()));
            decoder.map(|decoder| (target, decoder))
        });
        let (target, decoder) = prepared.inspect_err(|error| record.end(Some(error)))?;
        let columns = columns_of(&target.given);
        self.copying = Some(Copying { target, decoder, rows: 0, record });
        Ok(columns)
    }

    /// Takes the next bytes of the COPY that [`crate::Outcome::CopyIn`] began.
    pub async fn copy_data(&mut self, bytes: &[u8]) -> Result<()> {
        self.copy(|copying| copying.decoder.push(bytes)).await
    }

    /// Takes the next rows of a COPY that the caller decodes itself, or the fault that it has met.
    pub async fn copy_columns(&mut self, columns: Result<Vec<ArrayRef>>) -> Result<()> {
        self.copy(|copying| {
            let fields = copying.target.given.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
            Ok(vec![RecordBatch::try_new(Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns?)?])
        })
        .await
    }

    async fn copy(&mut self, decode: impl FnOnce(&mut Copying) -> Result<Vec<RecordBatch>>) -> Result<()> {
        let mut copying = self.copying.take().ok_or_else(|| SqlError::internal("no COPY is in progress"))?;
        let batches = decode(&mut copying);
        copying.rows +=
            self.copy_batches(&copying.target, batches).await.inspect_err(|error| copying.record.end(Some(error)))?;
        self.copying = Some(copying);
        Ok(())
    }

    /// Ends that COPY, and gives the number of its rows.
    pub async fn copy_done(&mut self) -> Result<u64> {
        let Copying { target, decoder, rows, record } =
            self.copying.take().ok_or_else(|| SqlError::internal("no COPY is in progress"))?;
        let rows = self.copy_batches(&target, decoder.finish()).await.map(|last| rows + last);
        record.count(*rows.as_ref().unwrap_or(&0));
        record.end(rows.as_ref().err());
        rows
    }

    async fn copy_batches(&mut self, target: &Target, batches: Result<Vec<RecordBatch>>) -> Result<u64> {
        let batches = batches.map_err(|error| {
            SqlError { message: format!("COPY {}, {error}", target.name), ..error }
                .with_detail("None of this COPY was kept.")
        })?;
        let mut rows = 0;
        for batch in batches {
            rows += batch.num_rows() as u64;
            self.transaction.draft(target.table()?).await?.append(target.checked(batch)?).await?;
        }
        Ok(rows)
    }
}

impl Target {
    fn table(&self) -> Result<&Arc<Table>> {
        match &self.storage {
            Storage::Managed(table) => Ok(table),
            Storage::External(_) => Err(SqlError::unsupported(format!(
                "this way of writing to \"{}\", a table with a connector,",
                self.name
            ))
            .with_hint("A filesystem table takes INSERT INTO.")),
        }
    }

    /// Names the plan's columns after the table's, and gives them its types.
    fn shaped(&self, plan: LogicalPlan, kind: WriteKind, zone: &Zone) -> Result<LogicalPlan> {
        let mut sources = plan.schema().columns().into_iter().map(Expr::Column).zip(plan.schema().fields());
        let mut columns = Vec::new();
        if matches!(kind, WriteKind::Update | WriteKind::Delete) {
            columns.extend(sources.next().map(|(number, _)| number.alias(ROW_NUMBER)));
        } else if sources.len() != self.given.fields().len() {
            let message =
                format!("INSERT has {} values in a row for {} columns", sources.len(), self.given.fields().len());
            return Err(SqlState::SyntaxError.error(message));
        }
        for (column, (value, source)) in self.given.fields().iter().zip(sources.by_ref()) {
            columns.push(assigned(value, source.data_type(), column, zone)?);
        }
        let is_kept =
            |field: &FieldRef| self.all.index_of(field.name()).is_ok() && self.given.index_of(field.name()).is_err();
        columns.extend(sources.filter(|(_, field)| is_kept(field)).map(|(value, field)| value.alias(field.name())));
        Ok(LogicalPlanBuilder::new(plan).project(columns)?.build()?)
    }

    fn checked(&self, batch: RecordBatch) -> Result<RecordBatch> {
        for field in self.all.fields() {
            let column = batch.column_by_name(field.name());
            if !field.is_nullable() && batch.num_rows() > 0 && column.is_none_or(|it| it.logical_null_count() > 0) {
                let message =
                    format!("column \"{}\" of table \"{}\" is NOT NULL, but a value is NULL", field.name(), self.name);
                return Err(SqlState::NotNullViolation.error(message));
            }
            if let Some(column) = column.filter(|it| matches!(it.data_type(), DataType::Timestamp(..))) {
                let (values, unit) = raw_values(column)?;
                if min(&values)
                    .into_iter()
                    .chain(max(&values))
                    .any(|it| !FOUR_DIGIT_YEARS.contains(&(Nanos::from(it) * tick(unit))))
                {
                    let message =
                        format!("column \"{}\" holds the years 0 to 9999, and a value is outside them", field.name());
                    return Err(SqlState::DatetimeFieldOverflow.error(message));
                }
            }
        }
        Ok(batch)
    }
}

fn assigned(value: Expr, from: &DataType, column: &FieldRef, zone: &Zone) -> Result<Expr> {
    let to = column.data_type();
    let is_alike =
        from.is_numeric() == to.is_numeric() && from.is_nested() == to.is_nested() && !loses_fraction(from, to);
    let is_via_text = from.is_string() || to.is_string();
    if !(is_alike || is_via_text || from.is_null()) {
        return Err(SqlState::DatatypeMismatch
            .error(format!("column \"{}\" is {}, but the value is {}", column.name(), type_name(to), type_name(from)))
            .with_hint("Add a CAST."));
    }
    let value = match from == to {
        true => value,
        false if to.is_nested() => assign_nested(value, to, zone),
        false => cast(value, to.clone()),
    };
    Ok(value.alias(column.name()))
}
