//! The tables of the schema `sys`. Each is filled when a statement that reads it is planned.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType::{self, Float64, Int64, Utf8};
use datafusion::arrow::datatypes::TimeUnit::Millisecond;
use datafusion::common::ScalarValue;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use hopgate_connectors::CONNECTOR;
use hopgate_sql::time::{Nanos, parse_timestamp, ticks};
use hopgate_sql::{Result, Settings, SqlState};

use crate::Engine;
use crate::objects::Objects;
use crate::query_log::Planning;
use crate::rows::{tabulate, text};

pub(crate) const SCHEMA: &str = "sys";

pub(crate) fn plan(engine: &Engine, objects: &Objects, name: &str, settings: &Settings) -> Result<LogicalPlan> {
    let batch = match name {
        "projections" => projections(engine, objects)?,
        "tables" => tables(objects)?,
        "queries" => queries(engine, settings)?,
        _ => {
            let error = SqlState::UndefinedTable.error(format!("table \"sys.{name}\" does not exist"));
            return Err(error.with_hint("The system tables are sys.projections, sys.tables and sys.queries."));
        }
    };
    let table = MemTable::try_new(batch.schema(), vec![vec![batch]])?;
    Ok(LogicalPlanBuilder::scan(name, provider_as_source(Arc::new(table)), None)?.build()?)
}

fn millis(time: Nanos) -> Option<i64> {
    ticks(time, Millisecond).ok()
}

pub(crate) fn projections(engine: &Engine, objects: &Objects) -> Result<RecordBatch> {
    let all: Vec<_> = objects.catalog.objects().filter_map(|object| engine.status_of(objects, object)).collect();
    let time = |text: &Option<String>| {
        ScalarValue::TimestampMillisecond(text.as_deref().and_then(|it| millis(parse_timestamp(it)?.0)), None)
    };
    tabulate(
        &all,
        &[
            ("name", Utf8, &|it| text(Some(&it.name))),
            ("source", Utf8, &|it| text(it.source.as_ref())),
            ("state", Utf8, &|it| text(Some(&it.state))),
            ("watermark", DataType::Timestamp(Millisecond, None), &|it| time(&it.watermark)),
            ("lag_seconds", Float64, &|it| it.lag_seconds.into()),
            ("complete_from", DataType::Timestamp(Millisecond, None), &|it| time(&it.complete_from)),
            ("time_zone", Utf8, &|it| text(Some(&it.time_zone))),
            ("hits", Int64, &|it| it.hits.into()),
            ("bytes", Int64, &|it| it.bytes.into()),
            ("error", Utf8, &|it| text(it.error.as_ref())),
            ("schema_name", Utf8, &|it| text(Some(&it.schema_name))),
            ("slice", Utf8, &|it| text(it.slice.as_ref())),
            ("options", Utf8, &|it| {
                text(Some(
                    it.options.iter().map(|(key, value)| format!("'{key}' = '{value}'")).collect::<Vec<_>>().join(", "),
                ))
            }),
            ("location", Utf8, &|it| text(Some(&it.location))),
            ("sql", Utf8, &|it| text(Some(&it.sql))),
        ],
    )
}

fn tables(objects: &Objects) -> Result<RecordBatch> {
    let all = objects.catalog.objects().filter_map(|object| match &object.body {
        hopgate_manager::Body::Table(record) => {
            let storage = objects.table(object.id).and_then(|table| table.storage.as_ref());
            Some((
                object,
                record,
                storage.map(|it| it.directory().display().to_string()),
                storage.map(|it| it.snapshot()),
            ))
        }
        _ => None,
    });
    let count = |value: Option<u64>| ScalarValue::Int64(value.map(|value| value as i64));
    tabulate(
        &all.collect::<Vec<_>>(),
        &[
            ("schema_name", Utf8, &|(object, ..)| text(Some(&object.schema))),
            ("name", Utf8, &|(object, ..)| text(Some(&object.name))),
            ("connector", Utf8, &|(_, record, ..)| {
                text(Some(record.options.get(CONNECTOR).map_or("managed", String::as_str)))
            }),
            ("location", Utf8, &|(_, record, directory, _)| text(directory.as_ref().or(record.options.get("path")))),
            ("bytes", Int64, &|(.., snapshot)| count(snapshot.as_ref().map(|it| it.bytes()))),
            ("rows", Int64, &|(.., snapshot)| {
                count(snapshot.as_ref().map(|it| it.files.iter().map(|file| file.rows).sum()))
            }),
            ("files", Int64, &|(.., snapshot)| count(snapshot.as_ref().map(|it| it.files.len() as u64))),
            ("version", Int64, &|(.., snapshot)| count(snapshot.as_ref().map(|it| it.version.into()))),
        ],
    )
}

fn queries(engine: &Engine, settings: &Settings) -> Result<RecordBatch> {
    let zone = Some(settings.zone.name().clone());
    tabulate(
        &engine.queries.entries(),
        &[
            ("id", Int64, &|it| (it.id as i64).into()),
            ("role", Utf8, &|it| text(Some(&it.role))),
            ("sql", Utf8, &|it| text(Some(&it.sql))),
            ("state", Utf8, &|it| text(Some(it.state))),
            ("started_at", DataType::Timestamp(Millisecond, zone.clone()), &|it| {
                ScalarValue::TimestampMillisecond(millis(it.started_at), zone.clone())
            }),
            ("duration_ms", Float64, &|it| (it.duration().as_micros() as f64 / 1000.0).into()),
            ("rows", Int64, &|it| (it.rows as i64).into()),
            ("projection", Utf8, &|it| text(it.projection.as_ref())),
            ("reason", Utf8, &|it| text(it.reason)),
            ("plan", Utf8, &|it| text(it.plan.map(Planning::name))),
            ("error", Utf8, &|it| text(it.error.as_ref())),
        ],
    )
}
