//! Where each column of an external table comes from, and fitting what is found to what is declared.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, ListArray, MapArray, RecordBatch, RecordBatchOptions, StructArray, new_null_array,
};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use hopgate_types::time::Zone;
use hopgate_types::{
    ResolvedTable, Result, SqlError, SqlState, StoredColumn, convert_array, loses_fraction, type_name,
};

use crate::options::invalid;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Origin {
    Record,
    /// The name of a directory, as in `dt=2022-08-01`.
    Partition,
    /// What the connector knows of a record, under this key.
    Metadata(String),
}

#[derive(Debug, Clone)]
pub(crate) struct Columns {
    all: Vec<(FieldRef, Origin)>,
    partitioned_by: Vec<String>,
    spellings: HashMap<String, Vec<String>>,
}

/// The same field, with the next spellings for its name and for those within it.
fn respelt<'a>(field: &FieldRef, spellings: &mut impl Iterator<Item = &'a String>) -> FieldRef {
    fn within<'a>(field: &FieldRef, spellings: &mut impl Iterator<Item = &'a String>) -> Field {
        field.as_ref().clone().with_data_type(match field.data_type() {
            DataType::Struct(fields) => DataType::Struct(fields.iter().map(|it| respelt(it, spellings)).collect()),
            DataType::List(item) => DataType::List(within(item, spellings).into()),
            DataType::Map(entry, is_sorted) if let DataType::Struct(parts) = entry.data_type() => {
                let parts = DataType::Struct(parts.iter().map(|it| within(it, spellings)).collect());
                DataType::Map(entry.as_ref().clone().with_data_type(parts).into(), *is_sorted)
            }
            other => other.clone(),
        })
    }
    let name = spellings.next().filter(|it| !it.is_empty()).unwrap_or(field.name());
    within(field, spellings).with_name(name).into()
}

/// Whether a type is, or holds, one that is `wanted`.
pub(crate) fn holds(data_type: &DataType, wanted: fn(&DataType) -> bool) -> bool {
    match data_type {
        DataType::Struct(fields) => fields.iter().any(|it| holds(it.data_type(), wanted)),
        DataType::List(item) | DataType::Map(item, _) => holds(item.data_type(), wanted),
        leaf => wanted(leaf),
    }
}

impl Columns {
    pub(crate) fn new(table: &ResolvedTable) -> Self {
        let origin = |column: &StoredColumn| match &column.metadata {
            Some(key) => Origin::Metadata(key.clone()),
            None if table.partitioned_by.contains(&column.name) => Origin::Partition,
            None => Origin::Record,
        };
        Self {
            all: table.columns.iter().map(|column| (column.field(), origin(column))).collect(),
            partitioned_by: table.partitioned_by.clone(),
            spellings: table.columns.iter().map(|column| (column.name.clone(), column.spellings.clone())).collect(),
        }
    }

    /// These columns, with their names in the case that they were declared in. Flink reads no other.
    pub(crate) fn as_declared(&self, fields: &Fields) -> Fields {
        fields.iter().map(|it| respelt(it, &mut self.spellings.get(it.name()).into_iter().flatten())).collect()
    }

    pub(crate) fn has_times(&self) -> bool {
        self.all
            .iter()
            .any(|(field, _)| holds(field.data_type(), |it| matches!(it, DataType::Timestamp(..) | DataType::Date32)))
    }

    /// Fails unless the connector has what the columns ask for: partitions, and metadata of these keys and types.
    pub(crate) fn check(&self, has_partitions: bool, metadata: &[(&str, DataType)]) -> Result<()> {
        for (field, origin) in &self.all {
            match origin {
                Origin::Partition if !has_partitions => {
                    return Err(SqlError::unsupported("PARTITIONED BY with this connector"));
                }
                Origin::Metadata(key) => {
                    let keys: Vec<_> = metadata.iter().map(|(key, _)| *key).collect();
                    let (_, data_type) = metadata.iter().find(|(known, _)| known == key).ok_or_else(|| {
                        invalid(format!("the connector has no metadata \"{key}\""))
                            .with_detail(format!("It has: {}.", keys.join(", ")))
                    })?;
                    conform(&new_null_array(data_type, 1), field.data_type())
                        .map_err(|error| error.within(field.name()))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn with(&self, origin: &Origin) -> Fields {
        self.all.iter().filter(|(_, own)| own == origin).map(|(field, _)| field.clone()).collect()
    }

    /// In the order of their directories.
    pub(crate) fn partitions(&self) -> Fields {
        let all = self.with(&Origin::Partition);
        self.partitioned_by.iter().filter_map(|name| Some(all.find(name)?.1.clone())).collect()
    }

    /// Those of a schema's columns that the records hold, and the others with their origins.
    pub(crate) fn divide(&self, schema: &Schema) -> (Fields, Vec<(FieldRef, Origin)>) {
        let origin = |field: &FieldRef| {
            self.all.iter().find(|(own, _)| own.name() == field.name()).map_or(Origin::Record, |it| it.1.clone())
        };
        let (own, others): (Vec<_>, _) =
            schema.fields().iter().map(|it| (it.clone(), origin(it))).partition(|it| it.1 == Origin::Record);
        (own.into_iter().map(|(field, _)| field).collect(), others)
    }
}

pub(crate) fn batch(columns: impl IntoIterator<Item = (String, ArrayRef)>, rows: usize) -> Result<RecordBatch> {
    let fields = columns.into_iter().map(|(name, array)| (Field::new(name, array.data_type().clone(), true), array));
    let (fields, arrays): (Vec<_>, _) = fields.unzip();
    Ok(RecordBatch::try_new_with_options(
        Arc::new(Schema::new(fields)),
        arrays,
        &RecordBatchOptions::new().with_row_count(Some(rows)),
    )?)
}

/// A batch with more columns.
pub(crate) fn extended(own: &RecordBatch, more: Vec<(String, ArrayRef)>) -> Result<RecordBatch> {
    let names = own.schema_ref().fields().iter().map(|field| field.name().clone());
    batch(more.into_iter().chain(names.zip(own.columns().iter().cloned())), own.num_rows())
}

/// The place of a name: as it is spelt, or else in any case.
pub(crate) fn find<'a>(names: impl Iterator<Item = &'a String> + Clone, name: &str) -> Option<usize> {
    names
        .clone()
        .position(|it| it == name)
        .or_else(|| names.into_iter().position(|it| it.to_lowercase() == name.to_lowercase()))
}

pub(crate) fn missing<'a>(name: &str, names: impl Iterator<Item = &'a String>) -> SqlError {
    SqlState::UndefinedColumn.error(format!("it has no column \"{name}\"")).suggesting(name, names.map(String::as_str))
}

pub(crate) fn conform_batch(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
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

pub(crate) fn null_violation() -> SqlError {
    SqlState::NotNullViolation.error("the column is NOT NULL, but the value is NULL")
}

/// Fields are found by name, and are NULL if they are missing. No connection's time zone has a say: it is UTC.
fn conform(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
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
        (DataType::Dictionary(_, values), _) => conform(&cast(array, values)?, to)?,
        _ => convert_array(array, to, &Zone::default())?,
    })
}
