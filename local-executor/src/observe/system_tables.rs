//! The tables of the schema `sys`. Each is filled when a statement that reads it is planned.

use chrono::{DateTime, Utc};
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType::{self, Boolean, Float64, Int32, Int64, Utf8};
use datafusion::arrow::datatypes::TimeUnit::Millisecond;
use datafusion::common::ScalarValue;
use hopgate_exec::block_in_place;
use hopgate_manager::{
    Advice, AutomaticDecision, ConnectionStatus, JobStatus, ProjectionStatus, QueryStatus, TableStatus,
};
use hopgate_sql::{Privilege, Settings};
use hopgate_types::time::{DAY, Nanos, Zone, parse_timestamp, ticks};
use hopgate_types::{Result, SqlState};

use crate::Engine;
use crate::auth::RoleAccess;
use crate::catalog::{OpenCatalog, OpenObject};
use crate::query::{tabulate, text};
use crate::session::SessionInfo;

pub(crate) const SCHEMA: &str = "sys";
pub(crate) const NAMES: [&str; 9] = [
    "connections",
    "functions",
    "job_state",
    "jobs",
    "projection_advice",
    "projection_decisions",
    "projections",
    "queries",
    "tables",
];

/// The rows of a system table that a role may see. If `is_read` is false, only the columns are needed, and costly rows
/// may be left out or stale.
pub(crate) fn rows(
    engine: &Engine,
    objects: &OpenCatalog,
    access: &RoleAccess<'_>,
    name: &str,
    settings: &Settings,
    session_info: Option<&SessionInfo>,
    is_read: bool,
) -> Result<RecordBatch> {
    if is_read
        && let Some(member) = engine.member()
        && ["job_state", "jobs", "projections", "tables"].contains(&name)
    {
        block_in_place(member.refresh_statuses(engine));
    }
    match name {
        "projection_advice" if is_read => {
            advice(&block_in_place(async { engine.advice(objects, &settings.role, session_info) })?)
        }
        "projection_advice" => advice(&[]),
        "projection_decisions" => decisions(&engine.decisions(objects, access)?, &settings.zone),
        "connections" => connections(&engine.connections(access), &settings.zone),
        "functions" => functions(objects, access),
        "job_state" => job_state(objects, access),
        "jobs" => jobs(&engine.jobs(objects, access)),
        "projections" => projections(&engine.projections(objects, access)),
        "queries" => queries(&engine.queries.seen_by(access), &settings.zone),
        "tables" => table_rows(&super::status::tables(objects, access)),
        _ => Err(SqlState::UndefinedTable
            .error(format!("table \"sys.{name}\" does not exist"))
            .with_hint(format!("The system tables are: {}.", NAMES.join(", ")))),
    }
}

fn millis(time: Nanos) -> Option<i64> {
    ticks(time, Millisecond).ok()
}

fn time(text: &Option<String>) -> ScalarValue {
    ScalarValue::TimestampMillisecond(text.as_deref().and_then(|it| millis(parse_timestamp(it)?.0)), None)
}

pub(crate) fn jobs(all: &[JobStatus]) -> Result<RecordBatch> {
    tabulate(
        all,
        &[
            ("id", Utf8, &|it| text(Some(&it.id))),
            ("name", Utf8, &|it| text(Some(&it.name))),
            ("state", Utf8, &|it| text(Some(&it.state))),
            ("rows_in", Int64, &|it| it.rows_in.into()),
            ("rows_out", Int64, &|it| it.rows_out.into()),
            ("late_rows", Int64, &|it| it.late_rows.into()),
            ("watermark", DataType::Timestamp(Millisecond, None), &|it| time(&it.watermark)),
            ("error", Utf8, &|it| text(it.error.as_ref())),
            ("skipped", Int64, &|it| it.skipped.into()),
            ("checkpoints", Int64, &|it| it.checkpoints.into()),
            ("owner", Utf8, &|it| text(Some(&it.owner))),
            ("location", Utf8, &|it| text(Some(&it.location))),
            ("executor", Utf8, &|it| text(it.executor.as_ref())),
            ("sql", Utf8, &|it| text(Some(&it.sql))),
        ],
    )
}

fn advice(all: &[Advice]) -> Result<RecordBatch> {
    tabulate(
        all,
        &[
            ("sql", Utf8, &|it| text(Some(&it.sql))),
            ("queries", Int64, &|it| it.queries.into()),
            ("seconds_spent", Float64, &|it| it.seconds_spent.into()),
            ("kind", Utf8, &|it| text(Some(&it.kind))),
            ("detail", Utf8, &|it| text(Some(&it.detail))),
            ("time_zone", Utf8, &|it| text(it.time_zone.as_ref())),
            ("search_path", Utf8, &|it| text(it.search_path.as_ref())),
            ("bytes", Int64, &|it| it.bytes.into()),
            ("seconds_saved", Float64, &|it| it.seconds_saved.into()),
        ],
    )
}

fn decisions(all: &[AutomaticDecision], zone: &Zone) -> Result<RecordBatch> {
    tabulate(
        all,
        &[
            ("at", DataType::Timestamp(Millisecond, Some(zone.name().clone())), &|it| instant(it.at, zone)),
            ("table_name", Utf8, &|it| text(Some(&it.table_name))),
            ("projection", Utf8, &|it| text(Some(&it.projection))),
            ("action", Utf8, &|it| text(Some(&it.action))),
            ("reason", Utf8, &|it| text(Some(&it.reason))),
            ("sql", Utf8, &|it| text(Some(&it.sql))),
        ],
    )
}

fn job_state(objects: &OpenCatalog, access: &RoleAccess<'_>) -> Result<RecordBatch> {
    let own = objects.jobs().filter(|(object, ..)| access.owns(object));
    let all: Vec<_> =
        own.flat_map(|(object, _, job)| job.report().operations.into_iter().map(|it| (&object.name, it))).collect();
    tabulate(
        &all,
        &[
            ("job", Utf8, &|(job, _)| text(Some(job))),
            ("operation", Utf8, &|(_, (name, ..))| text(Some(name))),
            ("count", Int64, &|(_, (_, count, _))| (*count as i64).into()),
            ("mean_micros", Float64, &|(_, (_, count, took))| {
                (*count > 0).then(|| took.as_secs_f64() * 1e6 / *count as f64).into()
            }),
        ],
    )
}

pub(crate) fn functions(objects: &OpenCatalog, access: &RoleAccess<'_>) -> Result<RecordBatch> {
    let usable = objects.catalog.objects().filter(|object| access.holds_on_schema(Privilege::Usage, &object.schema));
    let all = usable.filter_map(|object| {
        if let Ok(OpenObject::Function(it)) = objects.opened(object) { Some((object, it)) } else { None }
    });
    tabulate(
        &all.collect::<Vec<_>>(),
        &[
            ("schema_name", Utf8, &|(object, _)| text(Some(&object.schema))),
            ("name", Utf8, &|(object, _)| text(Some(&object.name))),
            ("volatile", Boolean, &|(_, function)| function.is_volatile().into()),
            ("calls", Int64, &|(object, function)| access.owns(object).then(|| function.calls() as i64).into()),
            ("owner", Utf8, &|(object, _)| text(Some(&object.owner))),
        ],
    )
}

pub(crate) fn projections(all: &[ProjectionStatus]) -> Result<RecordBatch> {
    tabulate(
        all,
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
            ("skipped", Int64, &|it| it.skipped.into()),
            ("options", Utf8, &|it| {
                text(Some(
                    it.options.iter().map(|(key, value)| format!("'{key}' = '{value}'")).collect::<Vec<_>>().join(", "),
                ))
            }),
            ("misses", Int64, &|it| it.misses.into()),
            ("seconds_saved", Float64, &|it| it.seconds_saved.into()),
            ("upkeep_seconds", Float64, &|it| it.upkeep_seconds.into()),
            ("max_lag_seconds", Float64, &|it| it.max_lag_seconds.into()),
            ("backfilled", Float64, &|it| it.backfilled.into()),
            ("location", Utf8, &|it| text(Some(&it.location))),
            ("executor", Utf8, &|it| text(it.executor.as_ref())),
            ("sql", Utf8, &|it| text(Some(&it.sql))),
            ("automatic", Boolean, &|it| it.automatic.into()),
        ],
    )
}

fn instant(time: DateTime<Utc>, zone: &Zone) -> ScalarValue {
    ScalarValue::TimestampMillisecond(Some(time.timestamp_millis()), Some(zone.name().clone()))
}

fn connections(all: &[ConnectionStatus], zone: &Zone) -> Result<RecordBatch> {
    tabulate(
        all,
        &[
            ("id", Int32, &|it| it.id.into()),
            ("role", Utf8, &|it| text(Some(&it.role))),
            ("client", Utf8, &|it| text(Some(&it.client))),
            ("started_at", DataType::Timestamp(Millisecond, Some(zone.name().clone())), &|it| {
                instant(it.started_at, zone)
            }),
            ("application_name", Utf8, &|it| text(Some(&it.application_name))),
            ("state", Utf8, &|it| text(Some(&it.state))),
            ("encrypted", Boolean, &|it| it.encrypted.into()),
        ],
    )
}

fn queries(all: &[QueryStatus], zone: &Zone) -> Result<RecordBatch> {
    tabulate(
        all,
        &[
            ("id", Int64, &|it| it.id.into()),
            ("role", Utf8, &|it| text(Some(&it.role))),
            ("sql", Utf8, &|it| text(Some(&it.sql))),
            ("state", Utf8, &|it| text(Some(&it.state))),
            ("started_at", DataType::Timestamp(Millisecond, Some(zone.name().clone())), &|it| {
                instant(it.started_at, zone)
            }),
            ("duration_ms", Float64, &|it| it.duration_ms.into()),
            ("rows", Int64, &|it| it.rows.into()),
            ("projection", Utf8, &|it| text(it.projection.as_ref())),
            ("reason", Utf8, &|it| text(it.reason.as_ref())),
            ("plan", Utf8, &|it| text(it.plan.as_ref())),
            ("error", Utf8, &|it| text(it.error.as_ref())),
            ("sqlstate", Utf8, &|it| text(it.sqlstate.as_ref())),
            ("connection_id", Int32, &|it| it.connection_id.into()),
            ("skipped", Int64, &|it| it.skipped.into()),
        ],
    )
}

pub(crate) fn table_rows(all: &[TableStatus]) -> Result<RecordBatch> {
    tabulate(
        all,
        &[
            ("schema_name", Utf8, &|it| text(Some(&it.schema_name))),
            ("name", Utf8, &|it| text(Some(&it.name))),
            ("connector", Utf8, &|it| text(Some(&it.connector))),
            ("location", Utf8, &|it| text(it.location.as_ref())),
            ("bytes", Int64, &|it| it.bytes.into()),
            ("rows", Int64, &|it| it.rows.into()),
            ("files", Int64, &|it| it.files.into()),
            ("version", Int64, &|it| it.version.into()),
            ("owner", Utf8, &|it| text(Some(&it.owner))),
            ("daily_rows", Int64, &|it| it.daily_rows.into()),
            ("complete_through", DataType::Date32, &|it| {
                ScalarValue::Date32(
                    it.complete_through.as_deref().and_then(parse_timestamp).map(|it| (it.0 / DAY) as i32),
                )
            }),
        ],
    )
}
