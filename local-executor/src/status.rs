//! How each projection is doing, for `sys.projections` and the REST API alike.

use std::sync::Arc;

use datafusion::arrow::datatypes::TimeUnit;
use hopgate_manager::{Body, Explanation, Object, ProjectionStatus, Sample};
use hopgate_projections::State;
use hopgate_sql::time::{Nanos, calendar, now, write_timestamp};
use hopgate_sql::{Name, ObjectKind, Query, Result, Settings};

use crate::objects::{Objects, name_of};
use crate::{Engine, Session};

fn printed(time: Nanos) -> Option<String> {
    let mut text = String::new();
    write_timestamp(&mut text, time, TimeUnit::Millisecond).ok().map(|()| text)
}

impl Engine {
    pub(crate) fn status_of(&self, objects: &Objects, object: &Object) -> Option<ProjectionStatus> {
        let Body::Projection(record) = &object.body else {
            return None;
        };
        let recorded = ProjectionStatus {
            name: object.name.clone(),
            schema_name: object.schema.clone(),
            time_zone: record.time_zone.clone(),
            options: record.options.clone(),
            location: self.config.warehouse.join(&record.location).display().to_string(),
            sql: record.sql.clone(),
            ..ProjectionStatus::default()
        };
        let projection = match objects.named_projection(&name_of(object)) {
            Ok((_, projection)) => projection,
            Err(error) => {
                return Some(ProjectionStatus {
                    state: State::Failed.to_string(),
                    error: Some(error.message),
                    ..recorded
                });
            }
        };
        let health = projection.health(now());
        let source = objects.catalog.objects().find(|it| it.id == projection.definition.table());
        Some(ProjectionStatus {
            source: source.map(|source| name_of(source).to_string()),
            state: health.state.to_string(),
            watermark: health.watermark.and_then(printed),
            lag_seconds: health.lag.map(|lag| lag.as_secs_f64()),
            complete_from: health.complete_from.and_then(printed),
            hits: health.hits as i64,
            bytes: health.bytes as i64,
            error: health.error,
            slice: projection.definition.slice_width(),
            ..recorded
        })
    }

    pub fn projections(&self) -> Vec<ProjectionStatus> {
        let objects = self.objects();
        objects.catalog.objects().filter_map(|object| self.status_of(&objects, object)).collect()
    }

    pub fn projection(&self, name: &Name) -> Result<ProjectionStatus> {
        let objects = self.objects();
        Ok(self.status_of(&objects, objects.require(name, Some(ObjectKind::Projection))?).unwrap_or_default())
    }

    pub fn history(&self, name: &Name) -> Result<Vec<Sample>> {
        let samples = self.objects().named_projection(name)?.1.history(now()).into_iter().map(|health| {
            let at = calendar(health.at)?.and_utc().to_rfc3339_opts(chrono::SecondsFormat::Millis, true);
            Ok(Sample { at, lag_seconds: health.lag.map(|lag| lag.as_secs_f64()), hits: health.hits as i64 })
        });
        samples.collect()
    }

    /// The rows of EXPLAIN REWRITE on a new connection.
    pub async fn explain(self: &Arc<Self>, query: &Query) -> Result<Vec<Explanation>> {
        Session::new(self.clone(), "", Settings::default()).explain_rewrite(query, &[]).await
    }
}
