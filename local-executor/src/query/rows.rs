//! A statement's result, as a stream of batches.

use std::any::Any;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, new_empty_array};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use futures::stream::{BoxStream, Fuse};
use futures::{StreamExt, TryStreamExt};
use hopgate_exec::ResourceScope;
use hopgate_pg_catalog::PgType;
use hopgate_types::{Result, SqlError, without_marks};

use crate::observe::QueryRecord;
use crate::session::AdmissionSlot;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResultColumn {
    pub name: String,
    pub data_type: DataType,
    /// The Postgres type that the column has on the wire.
    pub pg_type: PgType,
}

impl ResultColumn {
    pub(crate) fn new(name: String, data_type: DataType) -> Self {
        Self { name, pg_type: PgType::of(&data_type), data_type }
    }
}

pub(crate) fn columns_of(schema: &Schema) -> Vec<ResultColumn> {
    let column = |field: &Arc<Field>| ResultColumn::new(without_marks(field.name()), field.data_type().clone());
    schema.fields().iter().map(column).collect()
}

/// Batches are computed as they are asked for. Dropping the stream cancels the query.
pub struct ResultStream {
    columns: Arc<[ResultColumn]>,
    batches: Fuse<BoxStream<'static, datafusion::error::Result<RecordBatch>>>,
    record: Option<QueryRecord>,
    slot: Option<AdmissionSlot>,
    is_live: bool,
    /// The command tag, if it is not that of a SELECT.
    tag: Option<String>,
    resource_scope: Arc<ResourceScope>,
    /// The last batch returned, kept so that it is freed within the resource scope that allocated it.
    given: Option<RecordBatch>,
    /// Keeps the files that are being read from being vacuumed, or accounts for the rows in memory.
    _pins: Box<dyn Any + Send>,
}

impl ResultStream {
    pub(crate) fn new(
        columns: Arc<[ResultColumn]>,
        batches: BoxStream<'static, datafusion::error::Result<RecordBatch>>,
        pins: impl Any + Send,
    ) -> Self {
        let (record, slot, is_live, tag, resource_scope, given) = Default::default();
        Self {
            columns,
            batches: batches.fuse(),
            record,
            slot,
            is_live,
            tag,
            resource_scope,
            given,
            _pins: Box::new(pins),
        }
    }

    pub(crate) fn of_batch(batch: RecordBatch) -> Self {
        Self::new(columns_of(&batch.schema()).into(), futures::stream::iter([Ok(batch)]).boxed(), ())
    }

    pub(crate) fn tagged(self, tag: String) -> Self {
        Self { tag: Some(tag), ..self }
    }

    /// The command tag of the write whose RETURNING gave the rows.
    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    pub(crate) fn live(self) -> Self {
        Self { is_live: true, ..self }
    }

    /// Whether the next batch may be long in coming, so that earlier rows should be flushed to the client at once.
    pub fn is_live(&self) -> bool {
        self.is_live
    }

    pub(crate) fn under(
        self,
        record: QueryRecord,
        slot: Option<AdmissionSlot>,
        resource_scope: Arc<ResourceScope>,
    ) -> Self {
        Self { record: Some(record), slot, resource_scope, ..self }
    }

    /// Releases the admission slot until the next batch is asked for.
    pub fn pause(&mut self) {
        self.slot.iter_mut().for_each(AdmissionSlot::release);
    }

    /// Records that the statement has finished, since the client wants no further rows.
    pub fn cut_short(&self) {
        self.record.iter().for_each(|record| record.end(None));
    }

    /// Records why the rest of the rows will not be asked for.
    pub fn abandon(&self, error: &SqlError) {
        self.record.iter().for_each(|record| record.end(Some(error)));
    }

    pub fn columns(&self) -> &[ResultColumn] {
        &self.columns
    }

    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        if let Some(slot) = &mut self.slot {
            slot.reacquire().await;
        }
        let next = if self.record.as_ref().is_some_and(QueryRecord::is_cancelled) {
            Err(crate::session::cancelled())
        } else {
            self.resource_scope.during(|| self.given = None);
            ResourceScope::clone(&self.resource_scope).over(self.batches.try_next()).await.map_err(Into::into)
        };
        self.given = next.as_ref().ok().cloned().flatten();
        self.slot.take_if(|_| !matches!(next, Ok(Some(_))));
        match (&self.record, &next) {
            (Some(record), Ok(Some(batch))) => record.count(batch.num_rows() as u64),
            (Some(record), end) => record.end(end.as_ref().err()),
            (None, _) => {}
        }
        next
    }
}

/// A column of a small table: its name, its type, and how to read it from an item.
pub(crate) type SystemColumn<'a, T> = (&'a str, DataType, &'a dyn Fn(&T) -> ScalarValue);

/// A batch with one row for each item.
pub(crate) fn tabulate<T>(items: &[T], cells: &[SystemColumn<'_, T>]) -> Result<RecordBatch> {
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
