//! Converts a table's definition to the record that the catalog stores, and back.

use hopgate_manager::{CatalogObject, ColumnRecord, ColumnTraitsRecord, ObjectBody, TableRecord, WatermarkRecord};
use hopgate_sql::{ColumnDefault, ColumnDefinition, ColumnKind, ColumnTraits, TableDefinition, WatermarkDefinition};

use super::objects::dialect_of;

pub(crate) fn table_record(object: &CatalogObject) -> Option<&TableRecord> {
    if let ObjectBody::Table(record) = &object.body { Some(record) } else { None }
}

fn traits_of(
    ColumnTraitsRecord { shown_name, default, identity, is_required, is_persisted, digits }: ColumnTraitsRecord,
) -> ColumnTraits {
    let default = default.map(|(sql, dialect)| ColumnDefault::Expression { sql, dialect: dialect_of(&dialect) });
    let identity = identity.map(|(start, step, is_always)| ColumnDefault::Identity { start, step, is_always });
    ColumnTraits { shown_name, default: default.or(identity), is_required, is_persisted, digits }
}

fn traits_record(
    ColumnTraits { shown_name, default, is_required, is_persisted, digits }: ColumnTraits,
) -> ColumnTraitsRecord {
    let (default, identity) = match default {
        Some(ColumnDefault::Expression { sql, dialect }) => (Some((sql, dialect.name().into())), None),
        Some(ColumnDefault::Identity { start, step, is_always }) => (None, Some((start, step, is_always))),
        None => (None, None),
    };
    ColumnTraitsRecord { shown_name, default, identity, is_required, is_persisted, digits }
}

pub(crate) fn definition_of(record: &TableRecord) -> TableDefinition {
    let columns = record.columns.iter().cloned().map(|column| {
        let (name, spellings, kind) = match column {
            ColumnRecord::Stored { name, data_type, nullable, metadata, spellings } => {
                (name, spellings, ColumnKind::Stored { data_type, nullable, metadata })
            }
            ColumnRecord::Computed { name, expression, dialect } => {
                (name, Vec::new(), ColumnKind::Computed { expression, dialect: dialect_of(&dialect) })
            }
        };
        ColumnDefinition {
            traits: record.traits.get(&name).cloned().map(traits_of).unwrap_or_default(),
            name,
            spellings,
            kind,
        }
    });
    TableDefinition {
        columns: columns.collect(),
        watermark: record
            .watermark
            .clone()
            .map(|it| WatermarkDefinition { column: it.column, expression: it.expression }),
        primary_key: record.primary_key.clone(),
        is_key_enforced: record.is_key_enforced,
        dropped_columns: record.dropped_columns.clone(),
        partitioned_by: record.partitioned_by.clone(),
        options: record.options.clone(),
        is_materialized: record.declaration.is_some(),
    }
}

/// The record of a definition. What is no part of a definition, such as the location, is as in `rest`.
pub(crate) fn record_of(definition: &TableDefinition, rest: TableRecord) -> TableRecord {
    let columns = definition.columns.iter().cloned().map(|ColumnDefinition { name, spellings, kind, .. }| match kind {
        ColumnKind::Stored { data_type, nullable, metadata } => {
            ColumnRecord::Stored { name, data_type, nullable, metadata, spellings }
        }
        ColumnKind::Computed { expression, dialect } => {
            ColumnRecord::Computed { name, expression, dialect: dialect.name().into() }
        }
    });
    let with_traits = definition.columns.iter().filter(|it| it.traits != ColumnTraits::default());
    TableRecord {
        columns: columns.collect(),
        traits: with_traits.map(|it| (it.name.clone(), traits_record(it.traits.clone()))).collect(),
        watermark: definition
            .watermark
            .clone()
            .map(|it| WatermarkRecord { column: it.column, expression: it.expression }),
        primary_key: definition.primary_key.clone(),
        is_key_enforced: definition.is_key_enforced,
        dropped_columns: definition.dropped_columns.clone(),
        partitioned_by: definition.partitioned_by.clone(),
        options: definition.options.clone(),
        ..rest
    }
}
