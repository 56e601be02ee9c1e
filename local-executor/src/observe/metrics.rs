//! Prometheus metrics. Statement metrics accumulate here, and the others are read at each scrape.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use hopgate_manager::{JobStatus, ProjectionStatus, TableStatus};
use hopgate_projections::{Projection, Reason, UsageCounts};
use hopgate_types::{Result, SqlError};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::Session;
use crate::auth::RoleAccess;

type MetricLabel = [(&'static str, &'static str); 1];

pub(crate) struct Metrics {
    durations: Family<MetricLabel, Histogram, fn() -> Histogram>,
    statements: Family<MetricLabel, Counter>,
    decisions: Family<MetricLabel, Counter>,
    /// The duration of the last run with no projection, for each kind of query.
    plain: moka::sync::Cache<u64, Duration>,
}

impl Default for Metrics {
    fn default() -> Self {
        let durations =
            Family::new_with_constructor((|| Histogram::new(exponential_buckets(0.000_125, 2.0, 21))) as fn() -> _);
        Self {
            durations,
            statements: Family::default(),
            decisions: Family::default(),
            plain: moka::sync::Cache::new(10_000),
        }
    }
}

impl Metrics {
    pub(crate) fn count(&self, state: &'static str, reason: Option<Reason>, took: Duration) {
        let source = reason.map_or("other", |it| if it == Reason::Used { "projection" } else { "table" });
        self.durations.get_or_create(&[("source", source)]).observe(took.as_secs_f64());
        self.statements.get_or_create(&[("state", state)]).inc();
        reason.into_iter().for_each(|reason| _ = self.decisions.get_or_create(&[("reason", reason.name())]).inc());
    }

    /// Tracks the time that projections save. `hit` is `None` if no projection answered, and `Some(None)` if the one
    /// that answered no longer exists.
    pub(crate) fn compare(&self, kind: u64, hit: Option<Option<Arc<Projection>>>, took: Duration) {
        match hit {
            None => self.plain.insert(kind, took),
            Some(it) => it.zip(self.plain.get(&kind)).into_iter().for_each(|(it, plain)| it.usage.compare(plain, took)),
        }
    }
}

type MetricLabels = Vec<(&'static str, String)>;

struct MetricsPage(Registry);

/// Escapes label values, which the library does not do.
fn labels(pairs: &[(&'static str, &dyn std::fmt::Display)]) -> MetricLabels {
    let escaped = |text: String| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    pairs.iter().map(|(name, value)| (*name, escaped(value.to_string()))).collect()
}

impl MetricsPage {
    fn gauge(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (MetricLabels, f64)>) {
        let family = Family::<MetricLabels, Gauge<f64, AtomicU64>>::default();
        values.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
        self.0.register(name, help, family);
    }

    fn counter(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (MetricLabels, f64)>) {
        let family = Family::<MetricLabels, Counter<f64, AtomicU64>>::default();
        values.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
        self.0.register(name, help, family);
    }
}

fn resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse::<usize>().ok()? << 10)
}

impl Session {
    /// The metrics in the OpenMetrics format, limited to the objects that the session's role may see.
    pub fn metrics(&self) -> Result<String> {
        let (engine, mut page) = (&self.engine, MetricsPage(Registry::with_prefix("hopgate")));
        let (objects, Metrics { durations, statements, decisions, .. }) = (engine.objects(), engine.queries.1.as_ref());
        page.0.register("query_duration_seconds", "How long statements took, by what answered them", durations.clone());
        page.0.register("statements", "Statements that have ended", statements.clone());
        page.0.register("decisions", "Queries of tables, by why a projection did or did not answer", decisions.clone());

        let access = RoleAccess::new(&objects, &self.settings.role);
        let projections = engine.projections(&objects, &access);
        let each = |value: fn(&ProjectionStatus) -> Option<f64>| {
            projections.iter().filter_map(move |it| {
                Some((labels(&[("schema", &it.schema_name), ("projection", &it.name)]), value(it)?))
            })
        };
        page.gauge("projection_lag_seconds", "How far it is behind its source", each(|it| it.lag_seconds));
        page.gauge(
            "projection_max_lag_seconds",
            "The lag beyond which it answers no query",
            each(|it| it.max_lag_seconds),
        );
        page.gauge("projection_failed", "1 if its upkeep has failed", each(|it| Some(it.error.is_some().into())));
        page.gauge("projection_bytes", "The size of its slices", each(|it| Some(it.bytes as f64)));
        let own = |value: fn(UsageCounts) -> u64| {
            let seen =
                objects.projections().filter(|it| objects.catalog.object(it.id).is_some_and(|it| access.sees(it)));
            seen.map(move |it| {
                (
                    labels(&[("schema", &it.name().schema), ("projection", &it.name().name)]),
                    value(it.usage.own()) as f64,
                )
            })
        };
        page.counter("projection_hits", "This process's queries that it has answered", own(|it| it.hits));
        page.counter("projection_misses", "Those that it came nearest to answering", own(|it| it.misses));
        page.counter(
            "projection_upkeep_seconds",
            "The time that its upkeep has taken",
            each(|it| Some(it.upkeep_seconds)),
        );

        let tables = self.tables();
        let each = |value: fn(&TableStatus) -> Option<i64>| {
            tables.iter().filter_map(move |it| {
                Some((labels(&[("schema", &it.schema_name), ("table", &it.name)]), value(it)? as f64))
            })
        };
        page.counter("table_commits", "The commits of a managed table", each(|it| it.version));
        page.gauge("table_bytes", "The size of its present files", each(|it| it.bytes));

        let jobs = self.jobs();
        let each = |value: fn(&JobStatus) -> i64| {
            jobs.iter().map(move |it| (labels(&[("job_name", &it.name)]), value(it) as f64))
        };
        page.gauge("job_failed", "1 if it has failed, or keeps trying", each(|it| it.error.is_some().into()));
        page.counter("job_rows_in", "The rows that it has read", each(|it| it.rows_in));
        page.counter("job_rows_out", "The rows that it has given", each(|it| it.rows_out));
        page.counter("job_late_rows", "The rows that it has dropped as late", each(|it| it.late_rows));
        page.counter("job_checkpoints", "The checkpoints that it has taken", each(|it| it.checkpoints));
        let operations = objects.jobs().filter(|(object, ..)| access.owns(object)).flat_map(|(object, _, job)| {
            job.report()
                .operations
                .into_iter()
                .map(|(name, count, took)| (labels(&[("job_name", &object.name), ("operation", &name)]), count, took))
        });
        let operations: Vec<_> = operations.collect();
        page.counter(
            "state_operations",
            "What a job has asked of its store",
            operations.iter().map(|it| (it.0.clone(), it.1 as f64)),
        );
        page.counter(
            "state_operation_seconds",
            "How long that took",
            operations.into_iter().map(|it| (it.0, it.2.as_secs_f64())),
        );

        let memory = [
            ("resident", resident_bytes()),
            ("queries", Some(engine.runtime.reserved())),
            ("cache", Some(engine.cache.bytes())),
            ("limit", Some(engine.config.memory_limit)),
        ];
        let memory = memory.into_iter().filter_map(|(kind, bytes)| Some((labels(&[("kind", &kind)]), bytes? as f64)));
        page.gauge(
            "memory_bytes",
            "The process's memory, the parts of queries and of cached files, and --memory-limit",
            memory,
        );
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &page.0).map(|()| text).map_err(SqlError::internal)
    }
}
