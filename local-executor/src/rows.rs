//! A statement's result, as a stream of batches.

use std::any::Any;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, new_empty_array};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use hopgate_sql::{Result, without_marks};

use crate::query_log::Record;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub data_type: DataType,
}

pub(crate) fn columns_of(schema: &Schema) -> Vec<Column> {
    let column =
        |field: &Arc<Field>| Column { name: without_marks(field.name()), data_type: field.data_type().clone() };
    schema.fields().iter().map(column).collect()
}

/// Batches are computed as they are asked for. Dropping the stream cancels the query.
pub struct Rows {
    columns: Arc<[Column]>,
    batches: BoxStream<'static, datafusion::error::Result<RecordBatch>>,
    record: Option<Record>,
    /// Keeps the files that are being read from being vacuumed, or accounts for the rows in memory.
    _pins: Box<dyn Any + Send>,
}

impl Rows {
    pub(crate) fn new(
        columns: Arc<[Column]>,
        batches: BoxStream<'static, datafusion::error::Result<RecordBatch>>,
        pins: impl Any + Send,
    ) -> Self {
        Self { columns, batches, record: None, _pins: Box::new(pins) }
    }

    pub(crate) fn of_batch(batch: RecordBatch) -> Self {
        Self::new(columns_of(&batch.schema()).into(), futures::stream::iter([Ok(batch)]).boxed(), ())
    }

    pub(crate) fn recorded_in(self, record: Record) -> Self {
        Self { record: Some(record), ..self }
    }

    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        let next = self.batches.try_next().await.map_err(Into::into);
        match (&self.record, &next) {
            (Some(record), Ok(Some(batch))) => record.count(batch.num_rows() as u64),
            (Some(record), end) => record.end(end.as_ref().err()),
            (None, _) => {}
        }
        next
    }
}

/// A column of a small table: its name, its type, and how to read it from an item.
pub(crate) type Cell<'a, T> = (&'a str, DataType, &'a dyn Fn(&T) -> ScalarValue);

/// A batch with one row for each item.
pub(crate) fn tabulate<T>(items: &[T], cells: &[Cell<'_, T>]) -> Result<RecordBatch> {
    let fields: Vec<_> = cells.iter().map(|(name, data_type, _)| Field::new(*name, data_type.clone(), true)).collect();
    let columns = cells.iter().map(|(_, data_type, read)| match items {
        [] => Ok(new_empty_array(data_type)),
        _ => ScalarValue::iter_to_array(items.iter().map(read)),
    });
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns.collect::<Result<_, _>>()?)?)
}

pub(crate) fn text(value: Option<impl ToString>) -> ScalarValue {
    ScalarValue::Utf8(value.map(|value| value.to_string()))
}
