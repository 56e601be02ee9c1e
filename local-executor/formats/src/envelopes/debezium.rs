//! The format `debezium-json`.

use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, RecordBatch, StringArray, StructArray};
use datafusion::arrow::compute::{not, nullif};
use hopgate_types::Result;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Envelope, EnvelopeFormat, Unwrapped, emptied, malformed, row, unfollowable};
use crate::batch;
use crate::{Format, FormatRequest, RowKind};

pub(crate) fn open_debezium(request: FormatRequest<'_>) -> Result<Arc<dyn Format>> {
    // The option is accepted and ignored, since each record shows whether it has a schema.
    request.options.flag(&format!("{}schema-include", request.prefix))?;
    let mut format = EnvelopeFormat::new(Debezium, request)?;
    format.rows.options.has_debezium_times = true;
    Ok(Arc::new(format))
}

struct Debezium;

#[derive(Deserialize)]
struct DebeziumEvent<'a> {
    op: Option<String>,
    #[serde(borrow)]
    before: Option<&'a RawValue>,
    after: Option<&'a RawValue>,
    /// In a record that includes its schema, the fields above are nested here.
    payload: Option<Box<DebeziumEvent<'a>>>,
    schema: Option<&'a RawValue>,
}

impl Envelope for Debezium {
    fn unwrap_record<'a>(&self, record: &'a [u8]) -> Result<Unwrapped<'a>> {
        let mut event: DebeziumEvent<'a> = serde_json::from_slice(record).map_err(malformed)?;
        let schema = event.schema.map_or("", RawValue::get);
        let DebeziumEvent { op, before, after, .. } = event.payload.take().map_or(event, |inner| *inner);
        let rows = match (op.as_deref(), before, after) {
            (None, None, None) if is_tombstone(record) => Vec::new(),
            (op, ..) => {
                let changes = debezium_rows(op, before.is_some(), after.is_some())?.iter();
                changes.filter_map(|change| Some(row(*change, if change.adds() { after } else { before }?))).collect()
            }
        };
        Ok(Unwrapped { rows, schema })
    }

    fn wrap(&self, rows: RecordBatch, adds: &BooleanArray) -> Result<RecordBatch> {
        debezium_envelopes(rows, adds)
    }
}

/// The changes that an event stands for. One that adds a row has it in `after`, and any other in `before`.
pub(crate) fn debezium_rows(op: Option<&str>, has_before: bool, has_after: bool) -> Result<&'static [RowKind]> {
    match (op, has_before, has_after) {
        (Some("c" | "r"), _, true) => Ok(&[RowKind::Insert]),
        (Some("u"), true, true) => Ok(&[RowKind::Before, RowKind::After]),
        (Some("d"), true, _) => Ok(&[RowKind::Delete]),
        (Some("u" | "d"), false, _) => {
            Err(unfollowable("a change lacks the row as it was", "In Postgres, give the table REPLICA IDENTITY FULL."))
        }
        (Some("t"), ..) => Err(emptied()),
        _ => Err(malformed("it needs an \"op\" of c, r, u or d, and the rows of that")),
    }
}

/// As in Flink, an update is written as a deletion and an insertion.
pub(crate) fn debezium_envelopes(rows: RecordBatch, adds: &BooleanArray) -> Result<RecordBatch> {
    let (rows, ops) = (StructArray::from(rows), adds.values().iter().map(|adds| if adds { "c" } else { "d" }));
    let columns = [
        ("before".into(), nullif(&rows, adds)?),
        ("after".into(), nullif(&rows, &not(adds)?)?),
        ("op".into(), Arc::new(StringArray::from_iter_values(ops)) as _),
    ];
    batch(columns, adds.len())
}

/// Whether a record is a tombstone that includes a schema, which has a null `payload`.
fn is_tombstone(record: &[u8]) -> bool {
    serde_json::from_slice::<serde_json::Value>(record).is_ok_and(|it| it.get("payload").is_some_and(|it| it.is_null()))
}
