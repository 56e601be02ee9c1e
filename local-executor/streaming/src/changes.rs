//! The data that passes between operators: an Arrow batch, with the change kind of each row.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions, UInt32Array};
use datafusion::arrow::compute::{filter_record_batch, take_arrays};
use datafusion::arrow::datatypes::{Field, Schema, TimeUnit};
use hopgate_formats::RowKind;
use hopgate_types::Result;
use hopgate_types::time::{raw_values, tick};

use crate::{START, Watermark};

#[derive(Debug, Clone)]
pub(crate) struct Changes {
    /// Operators address the columns by position, not by name.
    pub(crate) batch: RecordBatch,
    /// The change kind of each row. `None` means that all rows are inserts.
    pub(crate) kinds: Option<Arc<[RowKind]>>,
    /// The watermark just before each row, so that lateness does not depend on the batch size. `None` means that no row
    /// is behind the watermark.
    pub(crate) row_watermarks: Option<Arc<[Watermark]>>,
}

pub(crate) fn batch_of(columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let fields: Vec<_> = columns.iter().map(|column| Field::new("", column.data_type().clone(), true)).collect();
    Ok(RecordBatch::try_new_with_options(
        Arc::new(Schema::new(fields)),
        columns,
        &RecordBatchOptions::new().with_row_count(Some(rows)),
    )?)
}

/// Timestamps in milliseconds, rounded down.
pub(crate) fn millis(times: &ArrayRef) -> Result<datafusion::arrow::array::Int64Array> {
    Ok(match raw_values(times)? {
        (values, TimeUnit::Millisecond) => values,
        (values, TimeUnit::Second) => values.unary(|it| it.saturating_mul(1000)),
        (values, unit) => values.unary(|it| it.div_euclid((tick(TimeUnit::Millisecond) / tick(unit)) as i64)),
    })
}

impl Changes {
    pub(crate) fn inserts(batch: RecordBatch) -> Self {
        Self { batch, kinds: None, row_watermarks: None }
    }

    pub(crate) fn new(columns: Vec<ArrayRef>, kinds: &[RowKind]) -> Result<Self> {
        let batch = batch_of(columns, kinds.len())?;
        Ok(Self {
            kinds: kinds.iter().any(|kind| *kind != RowKind::Insert).then(|| kinds.into()),
            ..Self::inserts(batch)
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.batch.num_rows()
    }

    pub(crate) fn kind(&self, row: usize) -> RowKind {
        self.kinds.as_ref().map_or(RowKind::Insert, |kinds| kinds[row])
    }

    /// Returns 1 if the row is added, and -1 if it is retracted.
    pub(crate) fn sign(&self, row: usize) -> i64 {
        if self.kind(row).adds() { 1 } else { -1 }
    }

    pub(crate) fn mark(&self, row: usize) -> Watermark {
        self.row_watermarks.as_ref().map_or(START, |row_watermarks| row_watermarks[row])
    }

    /// The same rows with other columns.
    pub(crate) fn with(&self, columns: Vec<ArrayRef>) -> Result<Self> {
        Ok(Self { batch: batch_of(columns, self.len())?, ..self.clone() })
    }

    /// Returns the rows with the column names of `schema`, cast to its types.
    pub(crate) fn named(&self, schema: &Schema) -> Result<RecordBatch> {
        let columns = self
            .batch
            .columns()
            .iter()
            .zip(schema.fields())
            .map(|(column, field)| datafusion::arrow::compute::cast(column, field.data_type()));
        let fields: Vec<_> =
            schema.fields().iter().map(|field| Field::new(field.name(), field.data_type().clone(), true)).collect();
        let rows = RecordBatchOptions::new().with_row_count(Some(self.len()));
        Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), columns.collect::<Result<_, _>>()?, &rows)?)
    }

    fn picked(&self, batch: RecordBatch, rows: impl Iterator<Item = usize> + Clone) -> Self {
        let kinds = self.kinds.as_ref().map(|kinds| rows.clone().map(|row| kinds[row]).collect());
        Self {
            batch,
            kinds,
            row_watermarks: self
                .row_watermarks
                .as_ref()
                .map(|row_watermarks| rows.map(|row| row_watermarks[row]).collect()),
        }
    }

    pub(crate) fn take(&self, rows: &UInt32Array) -> Result<Self> {
        let batch = batch_of(take_arrays(self.batch.columns(), rows, None)?, rows.len())?;
        Ok(self.picked(batch, rows.values().iter().map(|row| *row as usize)))
    }

    /// Keeps the rows for which `passed` is true. `passed` must have no NULL.
    pub(crate) fn filter(&self, passed: &BooleanArray) -> Result<Self> {
        Ok(self.picked(filter_record_batch(&self.batch, passed)?, (0..passed.len()).filter(|row| passed.value(*row))))
    }
}
