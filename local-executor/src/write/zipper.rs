//! Writes to a zipper table. Each kind of statement is turned into loads of rows by day.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::compute::{filter_record_batch, not, prep_null_mask_filter};
use datafusion::arrow::datatypes::DataType;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::functions::core::expr_fn::named_struct;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, ident, lit};
use futures::TryStreamExt;
use hopgate_exec::block_in_place;
use hopgate_sql::WriteKind;
use hopgate_tables::zipper::{DELETED, DayRows, Load, SEQUENCE, Zipper};
use hopgate_types::{ROW_NUMBER, Result, SqlState, type_name};

use super::target::WriteTarget;
use crate::Session;

/// Adds the row id for DELETE and UPDATE. In a zipper table, a row is identified by its key and its day.
pub(crate) fn identified(rows: LogicalPlan, zipper: &Zipper) -> Result<LogicalPlan> {
    let names = zipper.key().into_iter().chain([zipper.day_column().clone()]);
    let parts = names.flat_map(|name| [lit(&name), ident(name)]).chain([lit(DELETED), lit(true)]);
    let columns =
        rows.schema().columns().into_iter().map(Expr::Column).chain([named_struct(parts.collect()).alias(ROW_NUMBER)]);
    Ok(LogicalPlanBuilder::new(rows).project(columns)?.build()?)
}

/// The control columns of an APPLY CHANGES query (the delete flag and the sequence), and the indexes of the query's
/// columns that are not the table's.
pub(crate) fn controls(
    plan: &LogicalPlan,
    target: &WriteTarget,
    sequence: Option<&str>,
) -> Result<(Vec<Expr>, Vec<usize>)> {
    let (schema, mut columns, mut spare) = (plan.schema(), Vec::new(), Vec::new());
    let place_of = |name: &str| schema.fields().iter().position(|field| field.name() == name);
    let column = |place: usize| Expr::Column(schema.qualified_field(place).into());
    if let Some(place) = place_of(DELETED) {
        if !matches!(schema.field(place).data_type(), DataType::Boolean | DataType::Null) {
            let message = format!("{DELETED} must be a BOOLEAN, not {}", type_name(schema.field(place).data_type()));
            return Err(SqlState::DatatypeMismatch.error(message));
        }
        columns.push(cast(column(place), DataType::Boolean).alias(DELETED));
        spare.push(place);
    }
    if let Some(name) = sequence {
        let mut own = (0..schema.fields().len()).filter(|place| !spare.contains(place));
        let place = place_of(name).or_else(|| own.nth(target.given.index_of(name).ok()?)).ok_or_else(|| {
            SqlState::UndefinedColumn.error(format!("the query gives no column \"{name}\" to SEQUENCE BY"))
        })?;
        columns.push(column(place).alias(SEQUENCE));
        let is_own = target.given.index_of(name).is_ok();
        spare.extend((!is_own && schema.fields().len() > spare.len() + target.given.fields().len()).then_some(place));
    }
    Ok((columns, spare))
}

/// Checks and buffers rows. Rows that delete a key are not checked, because they need no other values.
fn push_checked(rows: &mut DayRows, batch: &RecordBatch, target: &WriteTarget) -> Result<()> {
    let ends = batch.column_by_name(DELETED).and_then(|it| it.as_boolean_opt());
    let known = |it: &BooleanArray| {
        if datafusion::arrow::array::Array::nulls(it).is_some() { prep_null_mask_filter(it) } else { it.clone() }
    };
    target.checked(ends.map_or(Ok(batch.clone()), |ends| filter_record_batch(batch, &not(&known(ends))?))?)?;
    rows.push(&target.in_precision(batch.clone())?)
}

impl Session {
    pub(crate) fn day_rows(&self, target: &WriteTarget) -> Result<DayRows> {
        DayRows::new(target.table()?, self.engine.room_for_loads())
    }

    /// Loads a statement's rows into a zipper table, and returns their count.
    pub(crate) async fn load(
        &mut self,
        target: &WriteTarget,
        zipper: &Arc<Zipper>,
        kind: WriteKind,
        mut batches: SendableRecordBatchStream,
    ) -> Result<u64> {
        let (mut ended, mut given, mut count) = (self.day_rows(target)?, self.day_rows(target)?, 0);
        if let Some(partition) = target.partition()?.filter(|_| kind != WriteKind::Insert) {
            given.add_day(zipper.day_of(&partition)?);
        }
        while let Some(mut batch) = batches.try_next().await? {
            count += batch.num_rows() as u64;
            block_in_place(async {
                if let Ok(place) = batch.schema().index_of(ROW_NUMBER) {
                    ended.push(&batch.remove_column(place).as_struct().into())?;
                }
                if kind == WriteKind::Delete { Ok(()) } else { push_checked(&mut given, &batch, target) }
            })?;
        }
        let load = match kind {
            WriteKind::Overwrite => Load::Overwrite,
            WriteKind::Apply => Load::Changes,
            _ => Load::Insert,
        };
        let write_txn = self.write_txn(target.id, &target.open).await?;
        write_txn.load(ended, Load::Amend).await?;
        write_txn.load(given, load).await.map(|()| count)
    }
}
