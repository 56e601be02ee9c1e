//! The format `debezium-avro-confluent`: Debezium's envelope, as a record of `avro-confluent`.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::compute::interleave;
use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema};
use hopgate_types::{Result, SqlState};

use super::AvroFormat;
use crate::envelopes::{additions, debezium_envelopes, debezium_rows};
use crate::{Decoded, Decoder, Format, FormatRequest, RowKind, conform_batch};

struct DebeziumAvro {
    envelopes: AvroFormat,
    /// The table's columns, of which those of the primary key are NOT NULL.
    columns: Fields,
}

fn envelope_of(columns: &Fields) -> Fields {
    let row = DataType::Struct(columns.iter().map(|it| it.as_ref().clone().with_nullable(true)).collect());
    vec![
        Field::new("before", row.clone(), true),
        Field::new("after", row, true),
        Field::new("op", DataType::Utf8, true),
    ]
    .into()
}

pub(crate) fn open_debezium(request: FormatRequest<'_>) -> Result<Arc<dyn Format>> {
    let columns = request.keyed_columns();
    let envelopes =
        AvroFormat::confluent(&FormatRequest { columns: envelope_of(&columns), primary_key: &[], ..request })?;
    Ok(Arc::new(DebeziumAvro { envelopes, columns }))
}

impl Format for DebeziumAvro {
    fn fingerprint(&self) -> String {
        self.envelopes.fingerprint()
    }

    fn decoder(&self, wanted: &Fields) -> Arc<dyn Decoder> {
        let is_required = |name: &str| self.columns.find(name).is_some_and(|(_, it)| !it.is_nullable());
        let wanted = wanted.iter().map(|it| it.as_ref().clone().with_nullable(!is_required(it.name())));
        // A ROW has at least one field.
        let spare = self.columns.iter().take(usize::from(wanted.len() == 0)).map(|it| it.as_ref().clone());
        let wanted: Fields = wanted.chain(spare).collect();
        let (envelopes, ignores_errors) =
            (self.envelopes.decoder(&envelope_of(&wanted)), self.envelopes.ignores_errors);
        Arc::new(DebeziumAvroDecoder { envelopes, wanted, ignores_errors })
    }

    fn encode(&self, envelopes: &RecordBatch, emit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.envelopes.encode(envelopes, emit)
    }

    fn envelop(&self, rows: RecordBatch, changes: Option<&[RowKind]>) -> Result<RecordBatch> {
        let adds = additions(changes, rows.num_rows());
        debezium_envelopes(rows, &adds)
    }

    fn is_changelog(&self) -> bool {
        true
    }
}

struct DebeziumAvroDecoder {
    envelopes: Arc<dyn Decoder>,
    wanted: Fields,
    ignores_errors: bool,
}

impl Decoder for DebeziumAvroDecoder {
    fn decode(&self, records: &[&[u8]], place: &dyn Fn(usize) -> String) -> Result<Decoded> {
        let Decoded { batch, records: indexes, mut skipped, .. } = self.envelopes.decode(records, place)?;
        let (before, after, ops) = (batch.column(0), batch.column(1), batch.column(2).as_string::<i32>());
        let (mut places, mut changes, mut records) = (Vec::new(), Vec::new(), Vec::new());
        for ((row, op), index) in ops.iter().enumerate().zip(indexes) {
            match debezium_rows(op, before.is_valid(row), after.is_valid(row)) {
                Ok(own) => {
                    places.extend(own.iter().map(|change| (usize::from(change.adds()), row)));
                    records.extend(own.iter().map(|_| index));
                    changes.extend(own);
                }
                Err(error) if self.ignores_errors && error.state == SqlState::InvalidTextRepresentation => skipped += 1,
                Err(error) => return Err(error.within(place(index))),
            }
        }
        let rows = RecordBatch::from(interleave(&[before, after], &places)?.as_struct());
        let lacks_value = |row: &usize| {
            let mut required = self.wanted.iter().filter(|it| !it.is_nullable());
            required.any(|it| rows.column_by_name(it.name()).is_some_and(|column| column.is_null(*row)))
        };
        let batch = conform_batch(&rows, &Arc::new(Schema::new(self.wanted.clone()))).map_err(|error| {
            (0..records.len()).find(lacks_value).into_iter().fold(error, |error, row| error.within(place(records[row])))
        })?;
        Ok(Decoded { batch, records, changes: Some(changes), skipped })
    }
}
