//! The format `debezium-json`.

use std::sync::Arc;

use hopgate_types::Result;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Envelope, EnvelopeFormat, Unwrapped, emptied, malformed, row, unfollowable};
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
            (Some("c" | "r"), _, Some(after)) => Ok(vec![row(RowKind::Insert, after)]),
            (Some("u"), Some(before), Some(after)) => {
                Ok(vec![row(RowKind::Before, before), row(RowKind::After, after)])
            }
            (Some("d"), Some(before), _) => Ok(vec![row(RowKind::Delete, before)]),
            (Some("u" | "d"), None, _) => Err(unfollowable(
                "a change lacks the row as it was",
                "In Postgres, give the table REPLICA IDENTITY FULL.",
            )),
            (Some("t"), ..) => Err(emptied()),
            (None, None, None) if is_tombstone(record) => Ok(Vec::new()),
            _ => Err(malformed("it needs an \"op\" of c, r, u or d, and the rows of that")),
        };
        Ok(Unwrapped { rows: rows?, schema })
    }
}

/// Whether a record is a tombstone that includes a schema, which has a null `payload`.
fn is_tombstone(record: &[u8]) -> bool {
    serde_json::from_slice::<serde_json::Value>(record).is_ok_and(|it| it.get("payload").is_some_and(|it| it.is_null()))
}
