//! Fits the columns that a file has to those that a table declares.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, ListArray, MapArray, RecordBatch, RecordBatchOptions, StructArray, new_null_array,
};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use hopgate_types::time::Zone;
use hopgate_types::{Result, SqlError, SqlState, convert_array, loses_fraction, null_violation, type_name};

/// Whether a type is, or holds, one that is `wanted`.
pub fn holds(data_type: &DataType, wanted: fn(&DataType) -> bool) -> bool {
    match data_type {
        DataType::Struct(fields) => fields.iter().any(|it| holds(it.data_type(), wanted)),
        DataType::List(item) | DataType::Map(item, _) => holds(item.data_type(), wanted),
        leaf => wanted(leaf),
    }
}

pub fn batch(columns: impl IntoIterator<Item = (String, ArrayRef)>, rows: usize) -> Result<RecordBatch> {
    let fields = columns.into_iter().map(|(name, array)| (Field::new(name, array.data_type().clone(), true), array));
    let (fields, arrays): (Vec<_>, _) = fields.unzip();
    Ok(RecordBatch::try_new_with_options(
        Arc::new(Schema::new(fields)),
        arrays,
        &RecordBatchOptions::new().with_row_count(Some(rows)),
    )?)
}

/// A batch with more columns.
pub fn extended(own: &RecordBatch, more: Vec<(String, ArrayRef)>) -> Result<RecordBatch> {
    let names = own.schema_ref().fields().iter().map(|field| field.name().clone());
    batch(more.into_iter().chain(names.zip(own.columns().iter().cloned())), own.num_rows())
}

/// The index of `name` among `names`: an exact match, or else a case-insensitive one.
pub fn find<'a>(names: impl Iterator<Item = &'a String> + Clone, name: &str) -> Option<usize> {
    names
        .clone()
        .position(|it| it == name)
        .or_else(|| names.into_iter().position(|it| it.to_lowercase() == name.to_lowercase()))
}

pub fn missing<'a>(name: &str, names: impl Iterator<Item = &'a String>) -> SqlError {
    SqlState::UndefinedColumn.error(format!("it has no column \"{name}\"")).suggesting(name, names.map(String::as_str))
}

pub fn conform_batch(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let names = batch.schema_ref().fields().iter().map(|field| field.name());
    let columns = schema.fields().iter().map(|field| {
        let found =
            batch.column(find(names.clone(), field.name()).ok_or_else(|| missing(field.name(), names.clone()))?);
        match field.is_nullable() || found.logical_null_count() == 0 {
            true => conform(found, field.data_type()),
            false => Err(null_violation()),
        }
        .map_err(|error| error.within(format_args!("column \"{}\"", field.name())))
    });
    let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_>>()?, &rows)?)
}

/// Converts an array to a declared type. A ROW's fields are found by name, and are NULL if missing. Times are converted
/// in UTC, whatever the session's time zone.
pub fn conform(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    Ok(match (array.data_type(), to) {
        (from, to) if from == to => array.clone(),
        (DataType::Null, _) => new_null_array(to, array.len()),
        (DataType::Struct(from), DataType::Struct(fields)) => {
            let parts = fields.iter().map(|field| match find(from.iter().map(|it| it.name()), field.name()) {
                Some(place) => conform(array.as_struct().column(place), field.data_type()),
                None => Ok(new_null_array(field.data_type(), array.len())),
            });
            Arc::new(StructArray::try_new(fields.clone(), parts.collect::<Result<_>>()?, array.nulls().cloned())?)
        }
        (DataType::List(own) | DataType::LargeList(own) | DataType::FixedSizeList(own, _), DataType::List(item)) => {
            let (_, offsets, items, nulls) =
                cast(array, &DataType::List(own.clone()))?.as_list::<i32>().clone().into_parts();
            Arc::new(ListArray::try_new(item.clone(), offsets, conform(&items, item.data_type())?, nulls)?)
        }
        (DataType::Map(..), DataType::Map(entry, _)) if let DataType::Struct(fields) = entry.data_type() => {
            let (_, offsets, entries, nulls, _) = array.as_map().clone().into_parts();
            let parts = entries.columns().iter().zip(fields).map(|(part, field)| conform(part, field.data_type()));
            let entries = StructArray::try_new(fields.clone(), parts.collect::<Result<_>>()?, None)?;
            Arc::new(MapArray::try_new(entry.clone(), offsets, entries, nulls, false)?)
        }
        (from, to) if from.is_nested() || to.is_nested() || loses_fraction(from, to) => {
            return Err(SqlState::DatatypeMismatch.error(format!(
                "it is {}, and is declared as {}",
                type_name(from),
                type_name(to)
            )));
        }
        (DataType::FixedSizeBinary(_), DataType::Binary) => cast(array, to)?,
        (DataType::Dictionary(_, values), _) => conform(&cast(array, values)?, to)?,
        _ => convert_array(array, to, &Zone::default())?,
    })
}
