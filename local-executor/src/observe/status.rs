//! The status of projections, tables, jobs and connections, for both the system tables and the REST API.

use chrono::{DateTime, Utc};
use datafusion::arrow::datatypes::{Date32Type, TimeUnit};
use hopgate_formats::CONNECTOR;
use hopgate_manager::{
    CatalogObject, ConnectionStatus, JobStatus, ObjectBody, OperatorStatus, ProjectionStatus, TableStatus,
};
use hopgate_projections::ProjectionState;
use hopgate_sql::Privilege;
use hopgate_sql::masked;
use hopgate_streaming::JobReport;
use hopgate_types::shown_option;
use hopgate_types::time::{Nanos, now, write_timestamp};

use crate::Engine;
use crate::auth::RoleAccess;
use crate::catalog::{OpenCatalog, name_of};

fn printed(time: Nanos) -> Option<String> {
    let mut text = String::new();
    write_timestamp(&mut text, time, TimeUnit::Millisecond).ok().map(|()| text)
}

pub(crate) fn instant(time: Nanos) -> DateTime<Utc> {
    DateTime::from_timestamp_millis((time / 1_000_000) as i64).unwrap_or_default()
}

pub(crate) fn tables(objects: &OpenCatalog, access: &RoleAccess<'_>) -> Vec<TableStatus> {
    let all = objects.catalog.objects().filter(|object| access.holds(Privilege::Select, object)).filter_map(|object| {
        let ObjectBody::Table(record) = &object.body else { return None };
        let storage = objects.table(object.id).and_then(|table| table.managed());
        let (snapshot, path) = (storage.map(|it| it.snapshot()), record.options.get("path"));
        Some(TableStatus {
            schema_name: object.schema.clone(),
            name: object.name.clone(),
            connector: record.options.get(CONNECTOR).map_or("managed", String::as_str).into(),
            location: storage.map(|it| it.directory().to_string()).or(path.map(|it| shown_option("path", it).into())),
            bytes: snapshot.as_ref().map(|it| it.bytes() as i64),
            rows: snapshot.as_ref().map(|it| it.files.iter().map(|file| file.rows as i64).sum()),
            files: snapshot.as_ref().map(|it| it.files.len() as i64),
            version: snapshot.as_ref().map(|it| u64::from(it.version) as i64),
            daily_rows: snapshot
                .as_ref()
                .filter(|it| !it.days.is_empty())
                .map(|it| it.days.all().map(|(_, day)| day.rows as i64).sum()),
            complete_through: snapshot
                .and_then(|it| Date32Type::to_naive_date_opt(it.days.complete_through()?))
                .map(|it| it.to_string()),
            owner: object.owner.clone(),
        })
    });
    all.collect()
}

impl Engine {
    pub(crate) fn jobs(&self, objects: &OpenCatalog, access: &RoleAccess<'_>) -> Vec<JobStatus> {
        let all = objects.jobs().filter(|(object, ..)| access.owns(object)).map(|(object, record, job)| {
            let JobReport { health, operators, .. } = job.report();
            JobStatus {
                id: object.id.to_string(),
                name: object.name.clone(),
                state: health.state.to_string(),
                rows_in: health.rows_in as i64,
                rows_out: health.rows_out as i64,
                late_rows: health.late_rows as i64,
                watermark: health.watermark.and_then(|millis| printed(Nanos::from(millis) * 1_000_000)),
                error: health.error.map(|error| {
                    [Some(error.message), error.hint].into_iter().flatten().collect::<Vec<_>>().join(". ")
                }),
                skipped: health.skipped as i64,
                checkpoints: health.checkpoints as i64,
                owner: object.owner.clone(),
                location: job
                    .home()
                    .remote
                    .as_ref()
                    .map_or_else(|| job.home().directory.display().to_string(), ToString::to_string),
                executor: self.member().and_then(|it| it.holder(object.id)),
                operators: operators
                    .into_iter()
                    .map(|(depth, text, rows)| OperatorStatus { depth, text, rows: rows.map(|it| it as i64) })
                    .collect(),
                sql: masked(&record.statement()),
            }
        });
        all.collect()
    }

    pub(crate) fn status_of(&self, objects: &OpenCatalog, object: &CatalogObject) -> Option<ProjectionStatus> {
        let ObjectBody::Projection(record) = &object.body else {
            return None;
        };
        let recorded = ProjectionStatus {
            name: object.name.clone(),
            schema_name: object.schema.clone(),
            time_zone: record.time_zone.clone(),
            options: record.options.clone(),
            location: self.warehouse.join(&record.location).to_string(),
            sql: record.sql.clone(),
            automatic: record.is_automatic,
            executor: self.member().and_then(|it| it.holder(object.id)),
            ..ProjectionStatus::default()
        };
        let projection = match objects.named_projection(&name_of(object)) {
            Ok((_, projection)) => projection,
            Err(error) => {
                return Some(ProjectionStatus {
                    state: ProjectionState::Failed.to_string(),
                    error: Some(error.message),
                    ..recorded
                });
            }
        };
        let health = projection.health(now());
        let source = objects.catalog.object(projection.definition.table());
        Some(ProjectionStatus {
            source: source.map(|source| name_of(source).to_string()),
            state: health.state.to_string(),
            watermark: health.watermark.and_then(printed),
            lag_seconds: health.lag.map(|lag| lag.as_secs_f64()),
            complete_from: health.complete_from.and_then(printed),
            hits: health.hits as i64,
            bytes: health.bytes as i64,
            error: health.error,
            skipped: health.skipped as i64,
            slice: projection.definition.slice_width(),
            misses: projection.usage.all().misses as i64,
            seconds_saved: projection.usage.all().seconds_saved,
            upkeep_seconds: projection.usage.upkeep_seconds(),
            max_lag_seconds: Some(projection.desired().options.max_lag.as_secs_f64()),
            backfilled: (health.state == ProjectionState::Backfilling).then(|| projection.usage.backfilled()),
            ..recorded
        })
    }

    pub(crate) fn projections(&self, objects: &OpenCatalog, access: &RoleAccess<'_>) -> Vec<ProjectionStatus> {
        access.visible().filter_map(|object| self.status_of(objects, object)).collect()
    }

    pub(crate) fn connections(&self, access: &RoleAccess<'_>) -> Vec<ConnectionStatus> {
        let all = self.connections.seen_by(access).into_iter().map(|it| ConnectionStatus {
            id: it.id,
            role: it.role,
            client: it.client.to_string(),
            started_at: instant(it.started_at),
            application_name: it.application,
            state: it.state.into(),
            encrypted: it.is_encrypted,
        });
        all.collect()
    }
}
