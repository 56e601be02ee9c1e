//! Avro: the formats `avro`, `avro-confluent` and `debezium-avro-confluent`, and container files.
//!
//! Every record is read by the schema that it was written with. `resolution` cuts that schema down to the wanted
//! columns, `decoding` and `encoding` drive the library, and `registry` finds schemas by their ids.

mod container;
mod debezium;
mod decoding;
mod encoding;
mod registry;
mod resolution;
mod schema;

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::interleave_record_batch;
use datafusion::arrow::datatypes::{Fields, Schema};
use hopgate_types::{Result, SqlError, SqlState, type_name};
use serde_json::Value;

pub use container::{AvroBlocks, AvroFiles, AvroWriter};
pub(crate) use debezium::open_debezium;

use crate::{Decoded, Decoder, Format, FormatRequest};
use decoding::DatumReader;
use encoding::DatumWriter;
use registry::SchemaRegistry;
use schema::SchemaOfColumns;

fn malformed(what: impl std::fmt::Display) -> SqlError {
    SqlState::InvalidBinaryRepresentation.error(format!("malformed Avro: {what}"))
}

/// The options that all of Avro's formats have.
#[derive(Clone)]
struct AvroOptions {
    prefix: String,
    declared: Fields,
    /// The option `schema`. Rows are written by it, and it gives defaults and aliases for records of other schemas.
    given: Option<Arc<Value>>,
    derivation: SchemaOfColumns,
}

impl AvroOptions {
    fn new(request: &FormatRequest<'_>) -> Result<Self> {
        let FormatRequest { prefix, options, .. } = request;
        let (key, legacy) = (format!("{prefix}schema"), format!("{prefix}timestamp_mapping.legacy"));
        let given = options.get(&key).map(|text| schema::parse(text, &[]).map_err(|error| error.within(&key)));
        options.choice(&format!("{prefix}encoding"), &[("binary", ())])?;
        let derivation = SchemaOfColumns {
            key: request.primary_key.into(),
            has_local_times: options.get(&legacy).is_some() && !options.flag(&legacy)?,
        };
        let (declared, given) = (request.keyed_columns(), given.transpose()?.map(Arc::new));
        Ok(Self { prefix: prefix.clone(), declared, given, derivation })
    }

    /// The schema that rows with these columns are written by.
    fn schema_for(&self, columns: &Fields) -> Result<Arc<Value>> {
        self.given.clone().map_or_else(|| self.derivation.derive(columns).map(Arc::new), Ok)
    }

    fn fingerprint(&self) -> String {
        format!("avro {}", self.given.as_ref().map(ToString::to_string).unwrap_or_default())
    }
}

/// Where the schema of a record is found.
#[derive(Clone)]
enum WriterSchema {
    Fixed(Arc<Value>),
    /// A record begins with a zero byte, and then its schema's id in four bytes.
    Registered(Arc<SchemaRegistry>),
}

#[derive(Clone)]
struct AvroFormat {
    options: AvroOptions,
    writer: WriterSchema,
    ignores_errors: bool,
}

pub(crate) fn open(request: FormatRequest<'_>) -> Result<Arc<dyn Format>> {
    let options = AvroOptions::new(&request)?;
    let writer = WriterSchema::Fixed(options.schema_for(&options.declared)?);
    Ok(Arc::new(AvroFormat::new(&request, options, writer)?))
}

pub(crate) fn open_confluent(request: FormatRequest<'_>) -> Result<Arc<dyn Format>> {
    Ok(Arc::new(AvroFormat::confluent(&request)?))
}

impl AvroFormat {
    fn new(request: &FormatRequest<'_>, options: AvroOptions, writer: WriterSchema) -> Result<Self> {
        Ok(Self {
            ignores_errors: request.options.flag(&format!("{}ignore-parse-errors", request.prefix))?,
            options,
            writer,
        })
    }

    fn confluent(request: &FormatRequest<'_>) -> Result<Self> {
        Self::new(
            request,
            AvroOptions::new(request)?,
            WriterSchema::Registered(Arc::new(SchemaRegistry::new(request)?)),
        )
    }
}

impl Format for AvroFormat {
    fn fingerprint(&self) -> String {
        let writer = match &self.writer {
            WriterSchema::Fixed(schema) => schema.to_string(),
            WriterSchema::Registered(registry) => registry.shown_urls(),
        };
        let types = self.options.declared.iter().filter(|_| self.ignores_errors);
        let types: String =
            types.map(|it| format!("; {} {} {}", it.name(), type_name(it.data_type()), it.is_nullable())).collect();
        format!("{}; {writer}{types}", self.options.fingerprint())
    }

    /// With `ignore-parse-errors` all columns are decoded, since whether a record is skipped must not depend on the
    /// query.
    fn decoder(&self, wanted: &Fields) -> Arc<dyn Decoder> {
        let wanted = if self.ignores_errors { &self.options.declared } else { wanted };
        Arc::new(AvroDecoder { format: self.clone(), wanted: wanted.clone() })
    }

    fn encode(&self, rows: &RecordBatch, emit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let (schema, mut record) = (self.options.schema_for(rows.schema_ref().fields())?, Vec::new());
        let records = DatumWriter::new(&schema)?.encode(rows)?;
        if let WriterSchema::Registered(registry) = &self.writer {
            record.push(0);
            record.extend(registry.register(&schema)?.to_be_bytes());
        }
        let header = record.len();
        records.iter().try_for_each(|datum| {
            record.truncate(header);
            record.extend_from_slice(&datum);
            emit(&record)
        })
    }
}

struct AvroDecoder {
    format: AvroFormat,
    wanted: Fields,
}

/// The records of one schema, each with its index among all records.
type SchemaGroup<'a> = Vec<(usize, &'a [u8])>;

impl AvroDecoder {
    /// Deals with a malformed record: an error, unless it is to be skipped.
    fn skip(&self, error: SqlError, place: String) -> Result<()> {
        if self.format.ignores_errors {
            return Ok(());
        }
        let hint = format!("Set '{}ignore-parse-errors' = 'true' to skip such records.", self.format.options.prefix);
        Err(SqlError { hint: error.hint.clone().or(Some(hint)), ..error }.within(place))
    }

    fn by_schema<'a>(
        &self,
        records: &[&'a [u8]],
        place: &dyn Fn(usize) -> String,
    ) -> Result<BTreeMap<u32, SchemaGroup<'a>>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (index, record) in records.iter().enumerate() {
            match (&self.format.writer, *record) {
                (WriterSchema::Fixed(_), datum) => groups.entry(0).or_default().push((index, datum)),
                (_, [0, a, b, c, d, datum @ ..]) => {
                    groups.entry(u32::from_be_bytes([*a, *b, *c, *d])).or_default().push((index, datum))
                }
                (_, [0, ..] | []) => self.skip(malformed("the record is cut short"), place(index))?,
                _ => {
                    self.skip(malformed("the record does not begin with a zero byte and a schema id"), place(index))?
                }
            }
        }
        Ok(groups)
    }

    /// Decodes all records in one pass. After a failure, the malformed ones are found by bisection.
    fn read(
        &self,
        reader: &DatumReader,
        records: &[(usize, &[u8])],
        place: &dyn Fn(usize) -> String,
        parts: &mut Vec<(Vec<usize>, RecordBatch)>,
    ) -> Result<()> {
        match (reader.read(records.iter().map(|it| it.1)), records) {
            (Ok(rows), _) => parts.push((records.iter().map(|it| it.0).collect(), rows)),
            (Err(error), [(index, _)]) => self.skip(error, place(*index))?,
            (Err(_), _) => {
                let (first, second) = records.split_at(records.len() / 2);
                self.read(reader, first, place, parts).and_then(|()| self.read(reader, second, place, parts))?
            }
        }
        Ok(())
    }
}

impl Decoder for AvroDecoder {
    fn decode(&self, records: &[&[u8]], place: &dyn Fn(usize) -> String) -> Result<Decoded> {
        let mut parts = Vec::new();
        for (id, group) in self.by_schema(records, place)? {
            let writer = match &self.format.writer {
                WriterSchema::Fixed(schema) => Ok(schema.clone()),
                WriterSchema::Registered(registry) => registry.schema(id),
            };
            let reader = writer.and_then(|it| DatumReader::new(&it, &self.format.options, &self.wanted));
            self.read(&reader.map_err(|error| error.within(place(group[0].0)))?, &group, place, &mut parts)?;
        }
        let rows = parts
            .iter()
            .enumerate()
            .flat_map(|(part, (own, _))| own.iter().enumerate().map(move |(row, index)| (*index, (part, row))));
        let mut rows: Vec<_> = rows.collect();
        rows.sort_unstable();
        let (indexes, places): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        let batch = match &parts[..] {
            [] => RecordBatch::new_empty(Arc::new(Schema::new(self.wanted.clone()))),
            [(_, only)] => only.clone(),
            _ if self.wanted.is_empty() => crate::batch([], places.len())?,
            _ => interleave_record_batch(&parts.iter().map(|it| &it.1).collect::<Vec<_>>(), &places)?,
        };
        Ok(Decoded { batch, skipped: records.len() - indexes.len(), records: indexes, changes: None })
    }
}
