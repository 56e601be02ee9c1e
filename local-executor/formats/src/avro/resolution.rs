//! Builds the schema by which a record is read: its writer's, with only the wanted fields.
//!
//! A field is found by its name in any case, or by an alias in the table's own schema. One that the writer lacks has
//! the default of that schema, and is otherwise NULL.

use datafusion::arrow::datatypes::{DataType, Fields};
use serde_json::{Value, json};

use super::schema::{fields, kind, unit_name};

/// The schema itself, or the only branch of a union that is not null.
fn without_null(schema: &Value) -> &Value {
    let mut branches = schema.as_array().into_iter().flatten().filter(|it| kind(it) != "null");
    branches.next().filter(|_| branches.next().is_none()).unwrap_or(schema)
}

fn named<'a>(record: &'a Value, name: &str) -> Option<&'a Value> {
    let names: Vec<_> = fields(record).iter().map(|it| it["name"].as_str().unwrap_or_default().to_owned()).collect();
    crate::find(names.iter(), name).map(|place| &fields(record)[place])
}

/// `own` is the table's own schema for the same value, or null.
pub(super) fn reader_schema(writer: &Value, own: &Value, wanted: &DataType) -> Value {
    let (own, logical) = (without_null(own), writer["logicalType"].as_str());
    // Avro resolves a plain number against a logical type by the type under it.
    let as_logical = |name: String| json!({"type": kind(writer), "logicalType": own["logicalType"].as_str().filter(|_| kind(own) == kind(writer)).unwrap_or(&name)});
    match (kind(writer), wanted) {
        ("", _) => writer.as_array().into_iter().flatten().map(|it| reader_schema(it, own, wanted)).collect(),
        ("record", DataType::Struct(wanted)) => record(writer, own, wanted),
        ("array", DataType::List(item)) => {
            json!({"type": "array", "items": reader_schema(&writer["items"], &own["items"], item.data_type())})
        }
        ("map", DataType::Map(entry, _)) if let DataType::Struct(parts) = entry.data_type() => {
            json!({"type": "map", "values": reader_schema(&writer["values"], &own["values"], parts[1].data_type())})
        }
        ("string", DataType::Binary) => json!("bytes"),
        ("string", _) => json!("string"),
        _ if logical.is_some() => writer.clone(),
        ("bytes", DataType::Utf8) => json!("string"),
        ("int", DataType::Date32) => as_logical("date".into()),
        ("int", DataType::Time64(_)) => as_logical("time-millis".into()),
        ("long", DataType::Timestamp(unit, _)) => as_logical(format!("timestamp-{}", unit_name(*unit))),
        _ => writer.clone(),
    }
}

fn record(writer: &Value, own: &Value, wanted: &Fields) -> Value {
    let found = wanted.iter().filter_map(|field| {
        let declared = named(own, field.name()).unwrap_or(&Value::Null);
        let mut aliases = declared["aliases"].as_array().into_iter().flatten();
        let written = named(writer, field.name()).or_else(|| aliases.find_map(|it| named(writer, it.as_str()?)));
        let Some(written) = written else {
            return declared.get("default").filter(|it| !it.is_null()).map(|_| declared.clone());
        };
        let schema = reader_schema(&written["type"], &declared["type"], field.data_type());
        Some(match written["name"].as_str() {
            Some(name) if name.to_lowercase() == field.name().to_lowercase() => json!({"name": name, "type": schema}),
            name => json!({"name": field.name(), "aliases": [name], "type": schema}),
        })
    });
    // The library cannot count the rows of a record with no fields.
    let filler = json!({"name": "hopgate_filler_", "type": "null", "default": null});
    let mut found: Vec<_> = found.collect();
    found.extend(found.is_empty().then_some(filler));
    json!({"type": "record", "name": writer["name"], "fields": found})
}
