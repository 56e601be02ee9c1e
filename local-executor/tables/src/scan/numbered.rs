//! Reads a table with a row ID beside each row, by which DELETE and UPDATE then remove it.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions, UInt64Array};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use hopgate_exec::{BATCH_ROWS, blocking_scan, rows_per_batch, spawn_blocking, wide_rows};
use hopgate_types::ROW_NUMBER;

use super::FileScan;
use crate::TableView;

/// A view's rows with row IDs. An ID has the file's index in its upper 32 bits, and the row's index among that file's
/// live rows in its lower 32.
#[derive(Debug)]
pub struct NumberedScan {
    pub view: TableView,
    /// The columns, as [`Self::schema_of`] gives them.
    pub schema: SchemaRef,
}

impl NumberedScan {
    /// A table's columns, followed by the row ID.
    pub fn schema_of(columns: &Schema) -> SchemaRef {
        let number = Arc::new(Field::new(ROW_NUMBER, DataType::UInt64, false));
        Arc::new(Schema::new(columns.fields().iter().cloned().chain([number]).collect::<Vec<_>>()))
    }
}

#[async_trait]
impl TableProvider for NumberedScan {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> datafusion::error::Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        conditions: &[Expr],
        _: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let (view, schema) = (self.view.clone(), self.schema.clone());
        let all: Vec<_> = (0..schema.fields().len()).collect();
        let (columns, wanted) = (projection.cloned().unwrap_or(all), view.table.wanted(conditions));
        let (read, number) = (Arc::new(schema.project(&columns)?), schema.fields().len() - 1);
        let stored = Arc::new(schema.project(&Vec::from_iter(columns.iter().copied().filter(|it| *it != number)))?);
        let reading =
            FileScan { table: view.table.clone(), files: view.snapshot.files.clone(), schema: stored.clone() };
        let reading = reading.reading(conditions.to_vec());
        let widest = spawn_blocking(move || {
            reading.files.iter().try_fold(0, |widest, it| Ok(reading.row_bytes(it)?.max(widest)))
        })
        .await?;
        let passes = view.table.layout().passing(&view.snapshot.files, conditions);
        let scan = blocking_scan(read.clone(), 1, move |_, emit| {
            for (index, file) in view
                .snapshot
                .files
                .iter()
                .enumerate()
                .filter(|(index, file)| passes[*index] && file.rows_wanted(&wanted) > 0)
            {
                let mut numbers = (index as u64) << 32..;
                for batch in view.table.read(file, stored.clone())? {
                    let (_, mut arrays, rows) = batch?.into_parts();
                    let own = Arc::new(UInt64Array::from(numbers.by_ref().take(rows).collect::<Vec<_>>()));
                    columns
                        .iter()
                        .position(|it| *it == number)
                        .into_iter()
                        .for_each(|place| arrays.insert(place, own.clone()));
                    emit(RecordBatch::try_new_with_options(
                        read.clone(),
                        arrays,
                        &RecordBatchOptions::new().with_row_count(Some(rows)),
                    )?)?;
                }
            }
            Ok(())
        })?;
        Ok(if rows_per_batch(widest) < BATCH_ROWS { wide_rows(scan, widest) } else { scan })
    }
}
