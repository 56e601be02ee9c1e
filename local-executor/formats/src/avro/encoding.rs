//! Encodes rows by an Avro schema, whose fields are found among the columns by name.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_avro::schema::SCHEMA_METADATA_KEY;
use arrow_avro::writer::format::AvroBinaryFormat;
use arrow_avro::writer::{EncodedRows, WriterBuilder};
use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, DictionaryArray, Int32Array, ListArray, MapArray, RecordBatch, StringArray, StructArray,
    new_null_array,
};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema};
use hopgate_types::time::Zone;
use hopgate_types::{Result, SqlError, SqlState, convert_array, null_violation};
use serde_json::Value;

use super::decoding::library_decoder;
use super::schema::compact;
use crate::{conform, find};

pub(super) struct DatumWriter {
    /// The columns that the library expects, with the Avro schema as their metadata.
    schema: Schema,
}

fn unwritable(error: impl std::fmt::Display) -> SqlError {
    SqlState::DataException.error(format!("a row does not fit the Avro schema: {error}"))
}

impl DatumWriter {
    pub(super) fn new(schema: &Value) -> Result<Self> {
        let fields = library_decoder(schema, None, 0)?.schema().fields().clone();
        let is_name = |name: &str| {
            !name.starts_with(|it: char| it.is_ascii_digit())
                && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
        };
        if let Some(field) = fields.iter().find(|it| !is_name(it.name())) {
            return Err(unwritable(format_args!("\"{}\" is no name in Avro", field.name())));
        }
        let metadata = HashMap::from([(SCHEMA_METADATA_KEY.into(), compact(schema).to_string())]);
        Ok(Self { schema: Schema::new_with_metadata(fields, metadata) })
    }

    pub(super) fn encode(&self, rows: &RecordBatch) -> Result<EncodedRows> {
        let record = fitted_record(&StructArray::from(rows.clone()), self.schema.fields())?;
        let rows = RecordBatch::try_new(Arc::new(self.schema.clone()), record.columns().into()).map_err(unwritable)?;
        let mut encoder =
            WriterBuilder::new(self.schema.clone()).build_encoder::<AvroBinaryFormat>().map_err(unwritable)?;
        encoder.encode(&rows).map(|()| encoder.flush()).map_err(unwritable)
    }
}

fn fitted_record(given: &StructArray, fields: &Fields) -> Result<StructArray> {
    if let Some(lost) = given.fields().iter().find(|it| find(fields.iter().map(|it| it.name()), it.name()).is_none()) {
        return Err(unwritable(format_args!("it has no field \"{}\"", lost.name())));
    }
    let columns = fields.iter().map(|field| {
        let column = match find(given.fields().iter().map(|it| it.name()), field.name()) {
            Some(place) => fitted(given.column(place), field),
            None => Ok(new_null_array(field.data_type(), given.len())),
        };
        let has_null = |column: &ArrayRef| (0..given.len()).any(|row| column.is_null(row) && given.is_valid(row));
        let column =
            column.and_then(|it| if !field.is_nullable() && has_null(&it) { Err(null_violation()) } else { Ok(it) });
        column.map_err(|error| error.within(format_args!("field \"{}\"", field.name())))
    });
    StructArray::try_new(fields.clone(), columns.collect::<Result<_>>()?, given.nulls().cloned()).map_err(unwritable)
}

fn fitted(array: &ArrayRef, to: &Field) -> Result<ArrayRef> {
    Ok(match (array.data_type(), to.data_type()) {
        (DataType::Struct(_), DataType::Struct(fields)) => Arc::new(fitted_record(array.as_struct(), fields)?),
        (DataType::List(_), DataType::List(item)) => {
            let (_, offsets, items, nulls) = array.as_list::<i32>().clone().into_parts();
            Arc::new(ListArray::try_new(item.clone(), offsets, fitted(&items, item)?, nulls).map_err(unwritable)?)
        }
        (DataType::Map(..), DataType::Map(entry, _)) if let DataType::Struct(fields) = entry.data_type() => {
            let (_, offsets, entries, nulls, _) = array.as_map().clone().into_parts();
            let parts = entries.columns().iter().zip(fields).map(|(part, field)| fitted(part, field));
            let entries =
                StructArray::try_new(fields.clone(), parts.collect::<Result<_>>()?, None).map_err(unwritable)?;
            Arc::new(MapArray::try_new(entry.clone(), offsets, entries, nulls, false)?)
        }
        (DataType::Utf8, DataType::Dictionary(..)) => {
            let symbols = to.metadata().get("avro.enum.symbols").and_then(|it| serde_json::from_str(it).ok());
            let symbols: Vec<String> = symbols.ok_or_else(|| SqlError::internal("an Avro enum has no symbols"))?;
            let place = |text: &str| {
                let found = symbols.iter().position(|it| it == text).map(|place| place as i32);
                found.ok_or_else(|| unwritable(format_args!("its enum has no symbol \"{text}\"")))
            };
            let places = array
                .as_string::<i32>()
                .iter()
                .map(|text| text.map(place).transpose())
                .collect::<Result<Int32Array>>()?;
            Arc::new(DictionaryArray::try_new(places, Arc::new(StringArray::from(symbols)))?)
        }
        (DataType::Timestamp(..), DataType::Timestamp(unit, _)) => {
            let own = convert_array(array, &DataType::Timestamp(*unit, None), &Zone::default())?;
            datafusion::arrow::array::make_array(
                own.to_data().into_builder().data_type(to.data_type().clone()).build()?,
            )
        }
        (DataType::Time64(_), DataType::Time32(_)) | (DataType::Binary, DataType::FixedSizeBinary(_)) => {
            cast_with_options(array, to.data_type(), &CastOptions { safe: false, ..CastOptions::default() })
                .map_err(unwritable)?
        }
        (_, to) => conform(array, to)?,
    })
}
