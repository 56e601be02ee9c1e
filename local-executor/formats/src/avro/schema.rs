//! Avro schemas, as JSON in which every named type is written out where it is used.

use std::collections::HashMap;

use datafusion::arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use hopgate_types::{Result, SqlError, SqlState, type_name};
use serde_json::{Map, Value, json};

use crate::find;

const PRIMITIVES: [&str; 8] = ["null", "boolean", "int", "long", "float", "double", "bytes", "string"];
const DEEPEST: usize = 64;
const MOST_TYPES: usize = 100_000;

/// The logical types that Debezium gives only by its own names.
const DEBEZIUM_TYPES: [(&str, &str); 6] = [
    ("io.debezium.time.Date", "date"),
    ("io.debezium.time.Time", "time-millis"),
    ("io.debezium.time.MicroTime", "time-micros"),
    ("io.debezium.time.Timestamp", "local-timestamp-millis"),
    ("io.debezium.time.MicroTimestamp", "local-timestamp-micros"),
    ("io.debezium.time.NanoTimestamp", "local-timestamp-nanos"),
];

pub(super) fn invalid_schema(what: impl std::fmt::Display) -> SqlError {
    SqlState::DataException.error(format!("invalid Avro schema: {what}"))
}

/// The name of a schema's type, such as `record` or `long`. A union has the empty name.
pub(super) fn kind(schema: &Value) -> &str {
    schema.as_str().or(schema["type"].as_str()).unwrap_or_default()
}

pub(super) fn fields(record: &Value) -> &[Value] {
    record["fields"].as_array().map_or(&[], Vec::as_slice)
}

/// Reads a schema, which may use the named types of `references`.
pub(super) fn parse(text: &str, references: &[String]) -> Result<Value> {
    let json = |text: &str| serde_json::from_str::<Value>(text).map_err(invalid_schema);
    let mut named = NamedTypes::default();
    references.iter().try_for_each(|it| named.expand(&json(it)?, "", 0).map(drop))?;
    named.expand(&json(text)?, "", 0)
}

/// Each named type so far, with the number of types within it. It is `None` while it is being defined.
#[derive(Default)]
struct NamedTypes {
    known: HashMap<String, Option<(Value, usize)>>,
    count: usize,
}

impl NamedTypes {
    fn expand(&mut self, schema: &Value, namespace: &str, depth: usize) -> Result<Value> {
        self.count += 1;
        if depth > DEEPEST || self.count > MOST_TYPES {
            return Err(SqlState::ProgramLimitExceeded.error("an Avro schema is too large, or nested too deeply"));
        }
        match schema {
            Value::Array(branches) => branches.iter().map(|it| self.expand(it, namespace, depth + 1)).collect(),
            Value::String(name) if PRIMITIVES.contains(&name.as_str()) => Ok(schema.clone()),
            Value::String(name) => match self.known.get(&format!("{namespace}.{name}")).or(self.known.get(name)) {
                Some(Some((known, count))) => {
                    // Long names, symbols and comments are copied too.
                    self.count += count + known.to_string().len() / 100;
                    Ok(known.clone())
                }
                Some(None) => {
                    Err(SqlError::unsupported(format!("an Avro type that holds itself, as \"{name}\" does,")))
                }
                None => Err(invalid_schema(format!("there is no type \"{name}\""))),
            },
            Value::Object(members) => match kind(schema) {
                "record" | "enum" | "fixed" => self.define(members.clone(), namespace, depth),
                "array" => Ok(json!({"type": "array", "items": self.expand(&schema["items"], namespace, depth + 1)?})),
                "map" => Ok(json!({"type": "map", "values": self.expand(&schema["values"], namespace, depth + 1)?})),
                primitive if PRIMITIVES.contains(&primitive) => {
                    let mut own = schema.clone();
                    if let Some((_, logical)) = DEBEZIUM_TYPES.iter().find(|(name, _)| schema["connect.name"] == *name)
                    {
                        own["logicalType"] = json!(logical);
                    }
                    Ok(own)
                }
                _ => self.expand(&schema["type"], namespace, depth + 1),
            },
            other => Err(invalid_schema(format!("{other} is no type"))),
        }
    }

    fn define(&mut self, mut members: Map<String, Value>, namespace: &str, depth: usize) -> Result<Value> {
        let text = |key: &str| members.get(key).and_then(Value::as_str);
        let name = text("name").ok_or_else(|| invalid_schema("a type has no name"))?;
        let name = match text("namespace").unwrap_or(namespace) {
            own if own.is_empty() || name.contains('.') => name.to_owned(),
            own => format!("{own}.{name}"),
        };
        let (namespace, before) = (name.rsplit_once('.').map_or("", |it| it.0), self.count);
        self.known.insert(name.clone(), None);
        for field in members.get_mut("fields").and_then(Value::as_array_mut).into_iter().flatten() {
            let expanded = self.expand(&field["type"], namespace, depth + 1)?;
            field["type"] = expanded;
        }
        members.remove("namespace");
        members.insert("name".into(), json!(name));
        self.known.insert(name, Some((members.clone().into(), self.count - before)));
        Ok(members.into())
    }
}

/// The schema with each named type written out only once, as other programs expect.
pub(super) fn compact(schema: &Value) -> Value {
    fn within(schema: &mut Value, seen: &mut Vec<Value>) {
        if matches!(kind(schema), "record" | "enum" | "fixed") {
            if seen.contains(&schema["name"]) {
                return *schema = schema["name"].take();
            }
            seen.push(schema["name"].clone());
        }
        match schema {
            Value::Array(branches) => branches.iter_mut().for_each(|it| within(it, seen)),
            Value::Object(members) => {
                let parts =
                    members.iter_mut().filter(|it| ["fields", "items", "values", "type"].contains(&it.0.as_str()));
                parts.for_each(|(_, part)| {
                    if !part.is_string() {
                        within(part, seen)
                    }
                })
            }
            _ => {}
        }
    }
    let mut own = schema.clone();
    within(&mut own, &mut Vec::new());
    own
}

/// Derives a schema from columns, as Flink does.
#[derive(Clone)]
pub(super) struct SchemaOfColumns {
    /// The columns of the primary key, which are not in a union with null.
    pub(super) key: Vec<String>,
    /// Whether a TIMESTAMP is a `local-timestamp`, rather than a `timestamp`.
    pub(super) has_local_times: bool,
}

impl SchemaOfColumns {
    pub(super) fn derive(&self, columns: &Fields) -> Result<Value> {
        let keyed =
            |it: &Field| it.clone().with_nullable(it.is_nullable() && find(self.key.iter(), it.name()).is_none());
        self.record("org.apache.flink.avro.generated.record", &columns.iter().map(|it| keyed(it)).collect())
    }

    fn record(&self, name: &str, columns: &Fields) -> Result<Value> {
        let fields = columns.iter().map(|column| {
            let mut field =
                json!({"name": column.name(), "type": self.of_field(&format!("{name}_{}", column.name()), column)?});
            if column.is_nullable() {
                field["default"] = Value::Null;
            }
            Ok(field)
        });
        Ok(json!({"type": "record", "name": name, "fields": fields.collect::<Result<Vec<_>>>()?}))
    }

    fn of_field(&self, name: &str, field: &Field) -> Result<Value> {
        let logical = |base: &str, name: &str| json!({"type": base, "logicalType": name});
        let own = match field.data_type() {
            DataType::Boolean => json!("boolean"),
            DataType::Int8 | DataType::Int16 | DataType::Int32 => json!("int"),
            DataType::Int64 => json!("long"),
            DataType::Float32 => json!("float"),
            DataType::Float64 => json!("double"),
            DataType::Utf8 => json!("string"),
            DataType::Binary => json!("bytes"),
            DataType::Decimal128(precision, scale) => {
                json!({"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale})
            }
            DataType::Date32 => logical("int", "date"),
            DataType::Time64(_) => logical("int", "time-millis"),
            DataType::Timestamp(unit, zone) => {
                let local = if self.has_local_times && zone.is_none() { "local-" } else { "" };
                logical("long", &format!("{local}timestamp-{}", unit_name(*unit)))
            }
            DataType::Struct(fields) => self.record(name, fields)?,
            DataType::List(item) => json!({"type": "array", "items": self.of_field(name, item)?}),
            DataType::Map(entry, _)
                if let DataType::Struct(parts) = entry.data_type()
                    && *parts[0].data_type() == DataType::Utf8 =>
            {
                json!({"type": "map", "values": self.of_field(name, &parts[1])?})
            }
            other => return Err(SqlError::unsupported(format!("a {} in Avro", type_name(other)))),
        };
        Ok(if field.is_nullable() { json!(["null", own]) } else { own })
    }
}

pub(super) fn unit_name(unit: TimeUnit) -> &'static str {
    match unit {
        TimeUnit::Second | TimeUnit::Millisecond => "millis",
        TimeUnit::Microsecond => "micros",
        TimeUnit::Nanosecond => "nanos",
    }
}
