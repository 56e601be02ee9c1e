//! Decodes values in Avro's binary encoding, which Avro calls data, into rows of the wanted columns.

use std::sync::Arc;

use arrow_avro::reader::{Decoder, ReaderBuilder};
use arrow_avro::schema::{AvroSchema, Fingerprint, FingerprintAlgorithm, SchemaStore};
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StructArray, new_null_array};
use datafusion::arrow::datatypes::{DataType, Fields, Schema, SchemaRef};
use hopgate_types::{Result, SqlError, SqlState};
use serde_json::{Value, json};

use super::malformed;
use super::resolution::reader_schema;
use super::schema::{compact, invalid_schema, kind};
use crate::{batch, conform_batch, find};

/// The library reads only data that follow a schema's id. This is the id 0.
const PREFIX: [u8; 5] = [0; 5];

/// The library's decoder of up to `rows` data. It reads all fields unless it is given a `reader` schema.
pub(super) fn library_decoder(writer: &Value, reader: Option<&Value>, rows: usize) -> Result<Decoder> {
    let mut store = SchemaStore::new_with_type(FingerprintAlgorithm::Id);
    store.set(Fingerprint::Id(0), AvroSchema::new(compact(writer).to_string())).map_err(invalid_schema)?;
    let builder = ReaderBuilder::new().with_writer_schema_store(store).with_batch_size(rows + 1);
    let builder =
        reader.into_iter().fold(builder, |builder, it| builder.with_reader_schema(AvroSchema::new(it.to_string())));
    builder.build_decoder().map_err(invalid_schema)
}

/// A record of one field. The library reads nothing but records.
fn wrapped(schema: Value) -> Value {
    json!({"type": "record", "name": "hopgate.Wrapper", "fields": [{"name": "value", "type": schema}]})
}

pub(super) struct DatumReader {
    writer: Value,
    reader: Value,
    wanted: SchemaRef,
}

impl DatumReader {
    /// Fails if the writer's types do not fit the wanted ones.
    pub(super) fn new(writer: &Value, options: &super::AvroOptions, wanted: &Fields) -> Result<Self> {
        let own = options.given.as_deref();
        let is_record = |it: &Value| kind(it) == "record";
        // A key is often a bare value, which is then the only column.
        let writer = match &options.declared[..] {
            _ if is_record(writer) || writer.as_array().is_some_and(|it| it.iter().any(is_record)) => writer.clone(),
            [] | [_] => {
                let name = wanted.first().map_or("value", |it| it.name());
                json!({"type": "record", "name": "hopgate.Value", "fields": [{"name": name, "type": writer}]})
            }
            _ => {
                return Err(SqlState::DatatypeMismatch.error("the Avro schema is no record, so it has only one column"));
            }
        };
        let reader = reader_schema(&writer, own.unwrap_or(&Value::Null), &DataType::Struct(wanted.clone()));
        let own = Self { writer, reader, wanted: Arc::new(Schema::new(wanted.clone())) };
        let schema = library_decoder(&wrapped(own.writer.clone()), Some(&wrapped(own.reader.clone())), 0)?.schema();
        own.conformed(&new_null_array(schema.field(0).data_type(), 0)).map(|_| own)
    }

    pub(super) fn read<'a>(&self, data: impl ExactSizeIterator<Item = &'a [u8]>) -> Result<RecordBatch> {
        let (writer, reader) = (wrapped(self.writer.clone()), wrapped(self.reader.clone()));
        self.conformed(&decode(library_decoder(&writer, Some(&reader), data.len())?, data)?)
    }

    /// Reads the blocks of a container file, each in the encoding of an array of data.
    pub(super) fn read_blocks(&self, blocks: &[Vec<u8>]) -> Result<RecordBatch> {
        let [writer, reader] = [&self.writer, &self.reader].map(|it| wrapped(json!({"type": "array", "items": it})));
        let arrays = decode(library_decoder(&writer, Some(&reader), blocks.len())?, blocks.iter().map(Vec::as_slice))?;
        self.conformed(arrays.as_list::<i32>().values())
    }

    fn conformed(&self, records: &ArrayRef) -> Result<RecordBatch> {
        let several = || SqlError::unsupported("an Avro schema that is a union of several types");
        let (fields, columns) = records.as_struct_opt().map(StructArray::flatten).ok_or_else(several)?;
        let columns = self.wanted.fields().iter().map(|field| {
            let found = find(fields.iter().map(|it| it.name()), field.name()).map(|place| columns[place].clone());
            (field.name().clone(), found.unwrap_or_else(|| new_null_array(field.data_type(), records.len())))
        });
        conform_batch(&batch(columns, records.len())?, &self.wanted)
    }
}

fn decode<'a>(mut decoder: Decoder, data: impl Iterator<Item = &'a [u8]>) -> Result<ArrayRef> {
    for datum in data {
        let room = decoder.capacity();
        // The library takes a datum that is cut short as one that has yet to arrive, and more bytes as the next datum.
        match decoder.decode(&PREFIX).and_then(|_| decoder.decode(datum)) {
            Ok(_) if decoder.capacity() == room => return Err(malformed("the record is cut short")),
            Ok(length) if length == datum.len() && decoder.capacity() + 1 == room && is_between(&mut decoder) => {}
            Err(error) if decoder.capacity() == room => {
                return Err(malformed(format_args!("the record is cut short, or does not fit its schema ({error})")));
            }
            _ => return Err(malformed("the record is longer than its schema")),
        }
    }
    let rows =
        decoder.flush().map_err(malformed)?.ok_or_else(|| SqlError::internal("Avro was decoded with no data"))?;
    Ok(rows.column(0).clone())
}

/// Whether the decoder awaits a prefix. It would otherwise have taken five spare zero bytes for one.
fn is_between(decoder: &mut Decoder) -> bool {
    matches!(decoder.decode(&[0]), Ok(0))
}
