//! A table's columns as users declare them and as Delta stores them.

use hopgate_types::{JSON, JSONB, UUID};
use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, new_null_array};
use datafusion::arrow::compute::{CastOptions, cast_with_options, concat, max, min};
use datafusion::arrow::datatypes::{
    DataType, Field, Schema, SchemaRef, TimeUnit, TimestampMicrosecondType, TimestampMillisecondType,
};
use datafusion::common::DFSchema;
use datafusion::physical_expr::PhysicalExpr;
use hopgate_exec::compile;
use hopgate_types::time::{Nanos, Zone, raw_values, tick, ticks};
use hopgate_types::{Result, SqlError, TimeColumn, convert_array, from_text, map_leaves, type_name};
use serde_json::{Value, json};

use crate::TimeSpans;
use crate::file::TimeSpan;
use crate::zipper::Zipper;

/// A table's columns, key and partitioning, and the time columns whose ranges are recorded for each file.
#[derive(Debug, Clone)]
pub struct TableLayout {
    schema: SchemaRef,
    pub(crate) stored: SchemaRef,
    pub(crate) delta_schema: String,
    /// If some column has been renamed, so that the log maps names to those in the files: how many it numbers.
    pub(crate) mapped_columns: Option<usize>,
    /// The columns of its PRIMARY KEY.
    pub(crate) key: SchemaRef,
    pub(crate) partitions: SchemaRef,
    /// Set for a zipper table, whose stored rows are versions.
    pub(crate) zipper: Option<Arc<Zipper>>,
    /// Set for slices of which single rows are replaced.
    has_deletion_vectors: bool,
    time_columns: Vec<TimeColumn>,
    readers: Vec<Arc<dyn PhysicalExpr>>,
}

impl TableLayout {
    /// Fails if Delta cannot store one of the columns.
    pub fn new(schema: SchemaRef, time_columns: Vec<TimeColumn>) -> Result<Arc<Self>> {
        Self::of_table(schema, time_columns, &[], &[])
    }

    /// The layout of a table with the column names of its PRIMARY KEY and its PARTITIONED BY.
    pub fn of_table(
        schema: SchemaRef,
        time_columns: Vec<TimeColumn>,
        key: &[String],
        partitions: &[String],
    ) -> Result<Arc<Self>> {
        // Otherwise a write to one partition could replace rows of another.
        if !key.is_empty()
            && let Some(name) = partitions.iter().find(|name| !key.contains(name))
        {
            return Err(SqlError::unsupported(format!("a PRIMARY KEY without the partition column \"{name}\"")));
        }
        let (key, partitions) = (named(&schema, key)?, named(&schema, partitions)?);
        let is_plain =
            |it: &DataType| it.is_integer() || matches!(it, DataType::Utf8 | DataType::Date32 | DataType::Boolean);
        if let Some(column) = partitions.fields().iter().find(|it| !is_plain(it.data_type())) {
            return Err(SqlError::unsupported(format!("partitioning by a {}", type_name(column.data_type())))
                .with_hint("A partition column is a DATE, a STRING, a whole number or a BOOLEAN."));
        }
        Self::build(schema, time_columns, key, partitions).map(Arc::new)
    }

    /// The layout of a projection's store. With `has_deletion_vectors`, [`crate::WriteTransaction::delete_rows`] may
    /// delete its rows.
    pub fn of_slices(
        schema: SchemaRef,
        time_columns: Vec<TimeColumn>,
        partition: Option<&String>,
        has_deletion_vectors: bool,
    ) -> Result<Arc<Self>> {
        let (key, partitions) = (Arc::new(Schema::empty()), named(&schema, partition.cloned().as_slice())?);
        Ok(Arc::new(Self { has_deletion_vectors, ..Self::build(schema, time_columns, key, partitions)? }))
    }

    pub fn of_zipper(zipper: Zipper) -> Result<Arc<Self>> {
        let none = Arc::new(Schema::empty());
        let plain = Self::build(zipper.history(), Zipper::time_columns(), none.clone(), none)?;
        Ok(Arc::new(Self { zipper: Some(Arc::new(zipper)), ..plain }))
    }

    fn build(schema: SchemaRef, time_columns: Vec<TimeColumn>, key: SchemaRef, partitions: SchemaRef) -> Result<Self> {
        let delta_schema = delta_struct(schema.fields())?.to_string();
        let columns = DFSchema::try_from(schema.clone())?;
        let readers =
            time_columns.iter().map(|time_column| compile(&time_column.expr, &columns)).collect::<Result<_, _>>()?;
        Ok(Self {
            stored: stored_schema(&schema),
            schema,
            delta_schema,
            mapped_columns: None,
            key,
            partitions,
            zipper: None,
            has_deletion_vectors: false,
            time_columns,
            readers,
        })
    }

    /// The same layout, of which other engines see each column in `renamed` under the name that is given for it.
    pub fn renaming(&self, renamed: &BTreeMap<String, String>) -> Result<Arc<Self>> {
        let (mut schema, mut count) = (delta_struct(self.schema.fields())?, 0);
        map_columns(&mut schema, &mut count);
        for field in schema["fields"].as_array_mut().into_iter().flatten() {
            if let Some(name) = field["name"].as_str().and_then(|it| renamed.get(it)) {
                field["name"] = name.as_str().into();
            }
        }
        Ok(Arc::new(Self { delta_schema: schema.to_string(), mapped_columns: Some(count), ..self.clone() }))
    }

    pub fn zipper(&self) -> Option<&Arc<Zipper>> {
        self.zipper.as_ref()
    }

    /// Whether rows are deleted by deletion vectors, instead of by rewriting their files.
    pub(crate) fn marks_deletions(&self) -> bool {
        self.has_key() || self.zipper.is_some() || self.has_deletion_vectors
    }

    pub(crate) fn has_key(&self) -> bool {
        !self.key.fields().is_empty()
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The time columns. The first is the table's event time.
    pub fn time_columns(&self) -> &[TimeColumn] {
        &self.time_columns
    }

    fn read_time_column(&self, index: usize, batch: &RecordBatch) -> Result<ArrayRef> {
        Ok(self.readers[index].evaluate(batch)?.into_array(batch.num_rows())?)
    }

    /// Evaluates a time column on rows that are already stored. A computed column that was added later may fail on such
    /// a row with a data exception, and that row's time is then NULL.
    pub(crate) fn read_stored_time_column(&self, index: usize, batch: &RecordBatch) -> Result<ArrayRef> {
        match (self.read_time_column(index, batch), batch.num_rows()) {
            (Err(error), _) if !error.state.code().starts_with("22") => Err(error),
            (Err(_), rows @ ..=1) => Ok(new_null_array(&self.readers[index].data_type(batch.schema_ref())?, rows)),
            (Err(_), rows) => {
                let halves = [batch.slice(0, rows / 2), batch.slice(rows / 2, rows - rows / 2)];
                let [first, second] = halves.map(|half| self.read_stored_time_column(index, &half));
                Ok(concat(&[&first?, &second?])?)
            }
            (times, _) => times,
        }
    }

    /// The time spans of new rows. Fails if a time column cannot be computed for one of them.
    pub(crate) fn spans(&self, batch: &RecordBatch) -> Result<TimeSpans> {
        self.spans_by(|index| self.read_time_column(index, batch))
    }

    pub(crate) fn stored_spans(&self, batch: &RecordBatch) -> Result<TimeSpans> {
        self.spans_by(|index| self.read_stored_time_column(index, batch))
    }

    fn spans_by(&self, read: impl Fn(usize) -> Result<ArrayRef>) -> Result<TimeSpans> {
        let spans = self.time_columns.iter().enumerate().map(|(index, time_column)| {
            let (values, unit) = raw_values(&read(index)?)?;
            let millis = |value: i64| ticks(Nanos::from(value) * tick(unit), TimeUnit::Millisecond);
            let millis = match min(&values).zip(max(&values)) {
                Some((first, last)) => Some((millis(first)?, millis(last)?)),
                None => None,
            };
            Ok((time_column.name.clone(), TimeSpan { millis, nulls: values.null_count() > 0 }))
        });
        spans.collect::<Result<_>>().map(TimeSpans)
    }
}

pub(crate) fn named(schema: &Schema, names: &[String]) -> Result<SchemaRef> {
    Ok(Arc::new(schema.project(&names.iter().map(|name| schema.index_of(name)).collect::<Result<Vec<_>, _>>()?)?))
}

/// Delta has timestamps in microseconds only, no type for a time of day, JSON or a UUID, and no decimals of more than
/// 38 digits.
pub(crate) fn stored_schema(schema: &Schema) -> SchemaRef {
    let stored = |data_type: &DataType| match data_type {
        DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Microsecond, zone.as_ref().map(|_| "UTC".into())),
        DataType::Time64(_) => DataType::Int64,
        &JSON | &JSONB | &UUID | DataType::Decimal256(..) => DataType::Utf8,
        other => other.clone(),
    };
    let field =
        |field: &Arc<Field>| Field::new(field.name(), map_leaves(field.data_type(), &stored), field.is_nullable());
    Arc::new(Schema::new(schema.fields().iter().map(field).collect::<Vec<_>>()))
}

/// The columns of `schema`, found by name in `batch`. One that was added later is NULL.
pub fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = schema.fields().iter().map(|field| match batch.column_by_name(field.name()) {
        Some(column) => converted(column, field.data_type()),
        None => Ok(new_null_array(field.data_type(), batch.num_rows())),
    });
    let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_>>()?, &rows)?)
}

/// Converts a column from its stored type to its declared type, or back.
pub(crate) fn converted(column: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    Ok(match (column.data_type(), to) {
        (from, to) if from == to => column.clone(),
        // Arrow's cast divides by a variable, which is several times slower than dividing by a constant.
        (DataType::Timestamp(TimeUnit::Microsecond, _), DataType::Timestamp(TimeUnit::Millisecond, zone)) => {
            let micros = column.as_primitive::<TimestampMicrosecondType>();
            Arc::new(micros.unary::<_, TimestampMillisecondType>(|time| time / 1000).with_timezone_opt(zone.clone()))
        }
        (DataType::Decimal256(..) | &UUID, DataType::Utf8) | (DataType::Utf8, &UUID) => {
            convert_array(column, to, &Zone::default())?
        }
        (DataType::Utf8, DataType::Decimal256(..)) => from_text(column.as_string().clone(), to, &Zone::default())?,
        _ => cast_with_options(column, to, &CastOptions { safe: false, ..CastOptions::default() })?,
    })
}

fn delta_struct(fields: &[Arc<Field>]) -> Result<Value> {
    let mut names = std::collections::HashSet::new();
    let fields = fields.iter().enumerate().map(|(place, field)| {
        // Delta reads no table in which two names differ only by case.
        let is_own = names.insert(field.name().to_lowercase());
        let name = if is_own { field.name().clone() } else { format!("{}#{place}", field.name()) };
        Ok(json!({"name": name, "type": delta_type(field.data_type())?, "nullable": field.is_nullable(), "metadata": {}}))
    });
    Ok(json!({"type": "struct", "fields": fields.collect::<Result<Vec<_>>>()?}))
}

fn delta_type(data_type: &DataType) -> Result<Value> {
    Ok(match data_type {
        DataType::Boolean => "boolean".into(),
        DataType::Int8 => "byte".into(),
        DataType::Int16 => "short".into(),
        DataType::Int32 => "integer".into(),
        DataType::Int64 | DataType::Time64(TimeUnit::Microsecond) => "long".into(),
        DataType::Float32 => "float".into(),
        DataType::Float64 => "double".into(),
        DataType::Decimal128(precision, scale @ 0..) => format!("decimal({precision},{scale})").into(),
        DataType::Utf8 | &JSON | &JSONB | &UUID | DataType::Decimal256(..) => "string".into(),
        DataType::Binary => "binary".into(),
        DataType::Date32 => "date".into(),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => {
            let error = SqlError::unsupported(format!("storing a {}", type_name(data_type)));
            return Err(
                error.with_hint("A managed table keeps timestamps to the microsecond: use precision 6 or less.")
            );
        }
        DataType::Timestamp(_, None) => "timestamp_ntz".into(),
        DataType::Timestamp(_, Some(_)) => "timestamp".into(),
        DataType::List(item) => {
            json!({"type": "array", "elementType": delta_type(item.data_type())?, "containsNull": true})
        }
        DataType::Struct(fields) => delta_struct(fields)?,
        DataType::Map(entry, _) if let DataType::Struct(parts) = entry.data_type() => {
            let (key, value) = (delta_type(parts[0].data_type())?, delta_type(parts[1].data_type())?);
            json!({"type": "map", "keyType": key, "valueType": value, "valueContainsNull": true})
        }
        other => return Err(SqlError::unsupported(format!("storing a value of type {}", type_name(other)))),
    })
}

/// Gives each field in a Delta type its present name as the physical one, and the next number.
fn map_columns(data_type: &mut Value, count: &mut usize) {
    for field in data_type.get_mut("fields").and_then(Value::as_array_mut).into_iter().flatten() {
        *count += 1;
        field["metadata"] =
            json!({"delta.columnMapping.id": *count, "delta.columnMapping.physicalName": field["name"]});
        map_columns(&mut field["type"], count);
    }
    for part in ["elementType", "keyType", "valueType"] {
        data_type.get_mut(part).into_iter().for_each(|part| map_columns(part, count));
    }
}
