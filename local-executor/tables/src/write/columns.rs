//! Changes a table's columns within a write transaction, which holds the table's lock.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::FieldRef;
use hopgate_types::{Result, SqlState};

use super::transaction::StagedWrites;
use crate::layout::named;
use crate::{DataFile, Effect, TableLayout, WriteTransaction};

impl WriteTransaction {
    /// Changes the columns, for this transaction now and for the table at its commit.
    pub async fn set_layout(&mut self, layout: Arc<TableLayout>) -> Result<()> {
        self.settle_keys().await?;
        self.blocking(|work| {
            work.close_file().map(|()| (work.layout, work.sets_columns, work.base) = (layout, true, None))
        })
        .await
    }

    /// Keeps other transactions from appending until this one ends.
    pub async fn stop_appends(&mut self) -> Result<()> {
        if let Some(lock) = self.held_lock() {
            self.table().stop_appends(lock).await;
        }
        self.blocking(|work| {
            work.checked_at = work.checked_at.or(Some(work.table.snapshot().version));
            work.base = None;
            Ok(())
        })
        .await
    }

    /// Gives every row a value in a new column. `values` makes so many of them.
    pub async fn fill(
        &mut self,
        column: String,
        values: impl Fn(usize) -> Result<ArrayRef> + Send + 'static,
    ) -> Result<()> {
        self.blocking(move |work| {
            let place = work.layout.schema().index_of(&column)?;
            work.rewrite_files(
                |_, _| Ok(true),
                |batch| {
                    let mut columns = batch.columns().to_vec();
                    columns[place] = crate::layout::converted(&values(batch.num_rows())?, columns[place].data_type())?;
                    Ok(RecordBatch::try_new(batch.schema(), columns)?)
                },
            )
        })
        .await
    }

    /// Fails with `NotNullViolation` if a row has NULL in the column.
    pub async fn check_filled(&mut self, column: String) -> Result<()> {
        self.settle_keys().await?;
        self.blocking(move |work| {
            work.close_file()?;
            let schema = named(work.layout.schema(), &[column])?;
            for file in work.snapshot().files {
                for batch in work.table.read(&file, schema.clone())? {
                    if batch?.column(0).logical_null_count() > 0 {
                        return Err(SqlState::NotNullViolation.error("a row has NULL in it"));
                    }
                }
            }
            Ok(())
        })
        .await
    }
}

impl StagedWrites {
    /// Rewrites the files in which a column has another type than the layout stores, so that any reader takes them.
    pub(super) fn widen(&mut self) -> Result<()> {
        let is_narrow = |work: &Self, file: &DataFile| {
            let is_narrower = |own: &FieldRef| {
                work.layout
                    .stored
                    .field_with_name(own.name())
                    .is_ok_and(|it| !it.data_type().is_nested() && it.data_type() != own.data_type())
            };
            Ok(work.table.footer(file)?.parquet.schema().fields().iter().any(is_narrower))
        };
        self.rewrite_files(is_narrow, Ok)
    }

    /// Writes the rows of some files again, each with its key and its time as they were.
    fn rewrite_files(
        &mut self,
        is_due: impl Fn(&Self, &DataFile) -> Result<bool>,
        change: impl Fn(RecordBatch) -> Result<RecordBatch>,
    ) -> Result<()> {
        self.close_file()?;
        self.base = None;
        for file in self.snapshot().files {
            if is_due(self, &file)? {
                for batch in self.table.read(&file, self.layout.schema().clone())? {
                    self.write(&[change(batch?)?])?;
                }
                self.remove_file(&file);
                self.has_rewritten = true;
            }
        }
        self.close_file().map(|()| self.events.clear())
    }

    /// Whether another process has appended rows since the transaction stopped appends.
    pub(super) fn has_missed_appends(&self) -> Result<bool> {
        for version in self.checked_at.into_iter().flat_map(|it| it.up_to(self.table.snapshot().version)) {
            if self.table.commit_at(version)?.is_none_or(|it| it.effect != Effect::Rearrange) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
