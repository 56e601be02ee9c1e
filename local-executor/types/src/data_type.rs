//! The SQL names of Arrow's data types, and ways to walk a nested type.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};

use crate::time::{SECOND, Zone, tick};

/// Rewrites a type name from the catalog so that it means the same type in both dialects: FLOAT becomes REAL.
pub fn portable_name(stored: &str) -> String {
    let mut is_quoted = false;
    let words = stored.split_inclusive(|it: char| !it.is_ascii_alphanumeric()).map(|word| {
        let spelt = word.strip_prefix("FLOAT").filter(|_| !is_quoted).map_or(word.into(), |end| format!("REAL{end}"));
        is_quoted ^= word.ends_with('"');
        spelt
    });
    words.collect()
}

/// A type's name in SQL. The name of any declarable column type reads back as the same type in Flink's dialect.
pub fn type_name(data_type: &DataType) -> String {
    match data_type {
        DataType::Null => "NULL".into(),
        DataType::Boolean => "BOOLEAN".into(),
        DataType::Int8 => "TINYINT".into(),
        DataType::Int16 | DataType::UInt8 => "SMALLINT".into(),
        DataType::Int32 | DataType::UInt16 => "INT".into(),
        DataType::Int64 | DataType::UInt32 | DataType::UInt64 => "BIGINT".into(),
        DataType::Float32 => "FLOAT".into(),
        DataType::Float64 => "DOUBLE".into(),
        DataType::Decimal128(precision, scale) => format!("DECIMAL({precision}, {scale})"),
        DataType::Decimal256(..) => "BIGNUMERIC".into(),
        DataType::Utf8 => "STRING".into(),
        &crate::JSON => "JSON".into(),
        &crate::JSONB => "JSONB".into(),
        &crate::UUID => "UUID".into(),
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView => "BYTES".into(),
        DataType::Date32 => "DATE".into(),
        DataType::Time32(_) | DataType::Time64(_) => "TIME".into(),
        DataType::Timestamp(unit, zone) => {
            let suffix = if zone.is_some() { "_LTZ" } else { "" };
            format!("TIMESTAMP{suffix}({})", (SECOND / tick(*unit)).ilog10())
        }
        DataType::Interval(_) | DataType::Duration(_) => "INTERVAL".into(),
        DataType::List(item) => format!("{}[]", type_name(item.data_type())),
        DataType::Struct(fields) => {
            let named = fields.iter().map(|it| format!("{} {}", crate::quote(it.name()), type_name(it.data_type())));
            format!("ROW<{}>", named.collect::<Vec<_>>().join(", "))
        }
        DataType::Map(entry, _) if let DataType::Struct(parts) = entry.data_type() => {
            format!("MAP<{}>", parts.iter().map(|it| type_name(it.data_type())).collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}

/// The same type with `leaf` applied to everything in it that is not an ARRAY, ROW or MAP.
pub fn map_leaves(data_type: &DataType, leaf: &dyn Fn(&DataType) -> DataType) -> DataType {
    let field = |field: &FieldRef| Arc::new(field.as_ref().clone().with_data_type(map_leaves(field.data_type(), leaf)));
    match data_type {
        DataType::List(item) => DataType::List(field(item)),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(field).collect()),
        DataType::Map(entry, sorted) => DataType::Map(field(entry), *sorted),
        other => leaf(other),
    }
}

/// The same columns as a connection in `zone` sees them.
pub fn in_zone(schema: &SchemaRef, zone: &Zone) -> SchemaRef {
    let label = |data_type: &DataType| match data_type {
        DataType::Timestamp(unit, Some(_)) => DataType::Timestamp(*unit, Some(zone.name().clone())),
        other => other.clone(),
    };
    let fields = schema.fields().iter();
    let fields = fields.map(|field| field.as_ref().clone().with_data_type(map_leaves(field.data_type(), &label)));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// Finds a field whose name differs only by case from another in its ROW. Delta treats the two as one.
pub fn ambiguous_field(data_type: &DataType) -> Option<&str> {
    match data_type {
        DataType::List(inner) | DataType::Map(inner, _) => ambiguous_field(inner.data_type()),
        DataType::Struct(fields) => {
            let mut names = std::collections::HashSet::new();
            let twice = fields.iter().find(|field| !names.insert(field.name().to_lowercase()));
            twice.map(|it| it.name().as_str()).or_else(|| fields.iter().find_map(|it| ambiguous_field(it.data_type())))
        }
        _ => None,
    }
}
