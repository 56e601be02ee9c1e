//! The changelog formats `debezium-json` and `canal-json`. A record is an envelope that describes changes to rows, each
//! of which is then decoded as JSON.

mod canal;
mod connect_schema;
mod debezium;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::datatypes::Fields;
use hopgate_types::{Result, SqlError, SqlState};
use serde_json::value::RawValue;

pub(crate) use canal::open_canal;
pub(crate) use debezium::{debezium_envelopes, debezium_rows, open_debezium};

use crate::json::{JsonDecoder, JsonFormat};
use crate::text::TextDecoder;
use crate::{Decoded, Decoder, Format, FormatRequest, RowKind};
use connect_schema::LogicalColumns;

trait Envelope: Send + Sync + 'static {
    fn unwrap_record<'a>(&self, record: &'a [u8]) -> Result<Unwrapped<'a>>;

    /// An envelope for each row, which `adds` says is inserted or deleted.
    fn wrap(&self, rows: RecordBatch, adds: &BooleanArray) -> Result<RecordBatch>;
}

#[derive(Default)]
struct Unwrapped<'a> {
    rows: Vec<(RowKind, Cow<'a, str>)>,
    /// The Kafka Connect schema that came with the record, or an empty string.
    schema: &'a str,
}

fn row(change: RowKind, json: &RawValue) -> (RowKind, Cow<'_, str>) {
    (change, json.get().into())
}

/// Whether each of some rows is added.
pub(crate) fn additions(changes: Option<&[RowKind]>, rows: usize) -> BooleanArray {
    (0..rows).map(|row| Some(changes.is_none_or(|it| it[row].adds()))).collect()
}

fn malformed(what: impl std::fmt::Display) -> SqlError {
    SqlState::InvalidTextRepresentation.error(format!("malformed change: {what}"))
}

/// The error for a well-formed change that cannot be applied. `ignore-parse-errors` never skips it.
fn unfollowable(what: &str, cure: &str) -> SqlError {
    SqlState::ObjectNotInPrerequisiteState.error(what).with_hint(cure)
}

fn emptied() -> SqlError {
    unfollowable(
        "the source table was truncated, dropped or renamed",
        "Empty the copy, and start a job after this record.",
    )
}

struct EnvelopeFormat {
    envelope: Arc<dyn Envelope>,
    rows: JsonFormat,
}

impl EnvelopeFormat {
    /// The primary key's columns become NOT NULL, so that a change without its key is malformed.
    fn new(envelope: impl Envelope, request: FormatRequest<'_>) -> Result<Self> {
        let columns = request.keyed_columns();
        Ok(Self { envelope: Arc::new(envelope), rows: JsonFormat::new(&FormatRequest { columns, ..request })? })
    }
}

impl Format for EnvelopeFormat {
    fn fingerprint(&self) -> String {
        self.rows.fingerprint()
    }

    fn decoder(&self, wanted: &Fields) -> Arc<dyn Decoder> {
        Arc::new(EnvelopeDecoder { envelope: self.envelope.clone(), rows: self.rows.decoder_of(wanted) })
    }

    fn encode(&self, envelopes: &RecordBatch, emit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.rows.encode(envelopes, emit)
    }

    fn envelop(&self, rows: RecordBatch, changes: Option<&[RowKind]>) -> Result<RecordBatch> {
        let adds = additions(changes, rows.num_rows());
        self.envelope.wrap(rows, &adds)
    }

    fn is_changelog(&self) -> bool {
        true
    }
}

struct EnvelopeDecoder {
    envelope: Arc<dyn Envelope>,
    rows: JsonDecoder,
}

impl Decoder for EnvelopeDecoder {
    /// A record is skipped whole, or not at all.
    fn decode(&self, records: &[&[u8]], place: &dyn Fn(usize) -> String) -> Result<Decoded> {
        let (options, mut rows, mut skipped) = (self.rows.options(), Vec::new(), 0);
        let (mut last_schema, mut encodings) = ("", LogicalColumns::default());
        for (index, record) in records.iter().enumerate() {
            match self.envelope.unwrap_record(record) {
                Ok(Unwrapped { rows: own, schema }) => {
                    if schema != last_schema {
                        (last_schema, encodings) = (schema, LogicalColumns::new(schema, &options.declared));
                    }
                    rows.extend(own.into_iter().map(|(change, text)| (change, index, encodings.spelt(text))))
                }
                Err(error) if options.ignores_errors && error.state == SqlState::InvalidTextRepresentation => {
                    skipped += 1
                }
                Err(error) => return Err(error.within(place(index))),
            }
        }
        loop {
            let texts: Vec<_> = rows.iter().map(|(.., text)| text.as_bytes()).collect();
            let decoded = self.rows.decode(&texts, &|row| place(rows[row].1))?;
            if decoded.skipped == 0 {
                let (changes, records) = rows.into_iter().map(|(change, index, _)| (change, index)).unzip();
                return Ok(Decoded { batch: decoded.batch, records, changes: Some(changes), skipped });
            }
            let bad_rows = (0..rows.len()).filter(|row| decoded.records.binary_search(row).is_err());
            let bad_records: BTreeSet<_> = bad_rows.map(|row| rows[row].1).collect();
            rows.retain(|(_, index, _)| !bad_records.contains(index));
            skipped += bad_records.len();
        }
    }
}
