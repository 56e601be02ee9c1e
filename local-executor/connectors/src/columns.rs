//! Where each column of an external table comes from: the record, the partition directory or connector metadata.

use std::collections::HashMap;

use datafusion::arrow::array::new_null_array;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use hopgate_formats::{conform, holds, invalid};
use hopgate_types::{ResolvedTable, Result, SqlError, StoredColumn};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum ColumnOrigin {
    Record,
    /// The name of a directory, as in `dt=2022-08-01`.
    Partition,
    /// The connector's metadata about a record, under this key.
    Metadata(String),
}

#[derive(Debug, Clone)]
pub(crate) struct ExternalColumns {
    all: Vec<(FieldRef, ColumnOrigin)>,
    partitioned_by: Vec<String>,
    spellings: HashMap<String, Vec<String>>,
}

/// Renames a field and its nested fields, depth first, to the next `spellings`. An empty spelling keeps the name.
fn normalized<'a>(field: &FieldRef, spellings: &mut impl Iterator<Item = &'a String>) -> FieldRef {
    fn within<'a>(field: &FieldRef, spellings: &mut impl Iterator<Item = &'a String>) -> Field {
        field.as_ref().clone().with_data_type(match field.data_type() {
            DataType::Struct(fields) => DataType::Struct(fields.iter().map(|it| normalized(it, spellings)).collect()),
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

impl ExternalColumns {
    pub(crate) fn new(table: &ResolvedTable) -> Self {
        let origin = |column: &StoredColumn| match &column.metadata {
            Some(key) => ColumnOrigin::Metadata(key.clone()),
            None if table.partitioned_by.contains(&column.name) => ColumnOrigin::Partition,
            None => ColumnOrigin::Record,
        };
        Self {
            all: table.columns.iter().map(|column| (column.field(), origin(column))).collect(),
            partitioned_by: table.partitioned_by.clone(),
            spellings: table.columns.iter().map(|column| (column.name.clone(), column.spellings.clone())).collect(),
        }
    }

    /// These columns, with their names in the case that they were declared in. Flink reads no other.
    pub(crate) fn as_declared(&self, fields: &Fields) -> Fields {
        fields.iter().map(|it| normalized(it, &mut self.spellings.get(it.name()).into_iter().flatten())).collect()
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
                ColumnOrigin::Partition if !has_partitions => {
                    return Err(SqlError::unsupported("PARTITIONED BY with this connector"));
                }
                ColumnOrigin::Metadata(key) => {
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

    pub(crate) fn with(&self, origin: &ColumnOrigin) -> Fields {
        self.all.iter().filter(|(_, own)| own == origin).map(|(field, _)| field.clone()).collect()
    }

    /// Each METADATA column's key and name.
    pub(crate) fn metadata(&self) -> Vec<(String, String)> {
        let keyed = self.all.iter().filter_map(|(field, origin)| {
            if let ColumnOrigin::Metadata(key) = origin { Some((key.clone(), field.name().clone())) } else { None }
        });
        keyed.collect()
    }

    /// The partition columns, in the order of their directory levels.
    pub(crate) fn partitions(&self) -> Fields {
        let all = self.with(&ColumnOrigin::Partition);
        self.partitioned_by.iter().filter_map(|name| Some(all.find(name)?.1.clone())).collect()
    }

    /// Divides a schema's columns into those that records hold, and the others with their origins.
    pub(crate) fn divide(&self, schema: &Schema) -> (Fields, Vec<(FieldRef, ColumnOrigin)>) {
        let origin = |field: &FieldRef| {
            self.all.iter().find(|(own, _)| own.name() == field.name()).map_or(ColumnOrigin::Record, |it| it.1.clone())
        };
        let (own, others): (Vec<_>, _) =
            schema.fields().iter().map(|it| (it.clone(), origin(it))).partition(|it| it.1 == ColumnOrigin::Record);
        (own.into_iter().map(|(field, _)| field).collect(), others)
    }
}
