//! The running and the most recent statements, for `sys.queries`.

use std::collections::VecDeque;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use datafusion::common::ScalarValue;
use hopgate_manager::QueryStatus;
use hopgate_projections::{BaseSnapshot, Projection, Reason};
use hopgate_sql::{Query, Settings};
use hopgate_types::time::{Nanos, now};
use hopgate_types::{SqlError, SqlState};
use parking_lot::Mutex;
use uuid::Uuid;

use super::metrics::Metrics;
use super::status::instant;
use crate::Session;
use crate::advice::{ReplayableQuery, Workload};
use crate::auth::RoleAccess;
use crate::session::SessionInfo;

const ENTRIES_KEPT: usize = 1000;
const LONGEST_SQL: usize = 8192;

/// How a query was planned.
#[derive(Debug, Clone, Copy)]
pub(crate) enum PlanningPath {
    /// By DataFusion, for this statement alone.
    General,
    /// As a compiled query, which this statement added to the plan cache.
    Compiled,
    Cached,
    /// As a distributed plan for Ballista.
    Cluster,
}

impl PlanningPath {
    fn name(self) -> &'static str {
        match self {
            Self::General => "general",
            Self::Compiled => "compiled",
            Self::Cached => "cached",
            Self::Cluster => "cluster",
        }
    }
}

struct LoggedQuery {
    id: u64,
    role: Arc<str>,
    sql: Arc<str>,
    session: i32,
    is_on_connection: bool,
    started_at: Nanos,
    started: Instant,
    progress: Mutex<QueryProgress>,
    metrics: Arc<Metrics>,
    workload: Arc<Workload>,
}

#[derive(Default)]
struct QueryProgress {
    is_queued: bool,
    /// How long the statement waited in the admission queue, counted from its start.
    waited: Duration,
    is_cancelled: bool,
    took: Option<Duration>,
    rows: u64,
    /// For each external table that the statement reads, the count of malformed records skipped so far.
    skipped: Vec<Arc<AtomicU64>>,
    projections: Vec<(Uuid, String)>,
    /// The first of `projections`, which is credited with the time saved.
    answering: Weak<Projection>,
    asked: Option<ReplayableQuery>,
    reason: Option<Reason>,
    plan: Option<PlanningPath>,
    error: Option<(SqlState, String)>,
}

impl QueryProgress {
    fn state(&self) -> &'static str {
        match (self.took, &self.error) {
            (None, _) if self.is_queued => "queued",
            (None, _) => "running",
            (_, None) => "finished",
            (_, Some((SqlState::QueryCanceled | SqlState::AdminShutdown, _))) => "cancelled",
            (_, Some(_)) => "failed",
        }
    }
}

/// A shared handle to a logged statement. It stays valid after the entry has left the log.
#[derive(Clone)]
pub struct QueryHandle(Arc<LoggedQuery>);

impl QueryHandle {
    pub fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn text_and_start(&self) -> (String, Nanos) {
        (self.0.sql.to_string(), self.0.started_at)
    }

    /// Returns `None` if the role may not see the statement.
    pub(crate) fn status(&self, access: &RoleAccess<'_>) -> Option<QueryStatus> {
        let entry = Some(&self.0).filter(|entry| access.oversees(&entry.role, entry.started_at))?;
        let progress = entry.progress.lock();
        let projections = progress.projections.iter().filter(|(id, _)| access.reads(*id));
        let projections: Vec<_> = projections.map(|(_, name)| name.as_str()).collect();
        Some(QueryStatus {
            id: entry.id as i64,
            role: entry.role.to_string(),
            sql: entry.sql.to_string(),
            state: progress.state().into(),
            started_at: instant(entry.started_at),
            duration_ms: progress.took.unwrap_or_else(|| entry.started.elapsed()).as_micros() as f64 / 1000.0,
            rows: progress.rows as i64,
            skipped: progress.skipped.iter().map(|count| count.load(Ordering::Relaxed) as i64).sum(),
            projection: (!projections.is_empty()).then(|| projections.join(", ")),
            reason: progress.reason.map(|reason| reason.to_string()),
            plan: progress.plan.map(|plan| plan.name().into()),
            error: progress.error.as_ref().map(|(_, message)| message.clone()),
            sqlstate: progress.error.as_ref().map(|(state, _)| state.code().into()),
            connection_id: entry.is_on_connection.then_some(entry.session),
        })
    }
}

pub(crate) struct QueryLog(Mutex<(u64, VecDeque<QueryHandle>)>, pub(crate) Arc<Metrics>, Arc<Workload>);

impl QueryLog {
    pub(crate) fn new(workload: Arc<Workload>) -> Self {
        Self(Mutex::default(), Arc::default(), workload)
    }

    pub(crate) fn begin(&self, session_info: &SessionInfo, role: &Arc<str>, sql: &Arc<str>) -> QueryRecord {
        let sql = if sql.len() > LONGEST_SQL {
            format!("{}…", &sql[..sql.floor_char_boundary(LONGEST_SQL)]).into()
        } else {
            sql.clone()
        };
        let is_on_connection = session_info.is_connection();
        let mut log = self.0.lock();
        let (count, entries) = &mut *log;
        *count += 1;
        let query = QueryHandle(Arc::new(LoggedQuery {
            id: *count,
            role: role.clone(),
            sql,
            session: session_info.id,
            is_on_connection,
            started_at: now(),
            started: Instant::now(),
            progress: Mutex::default(),
            metrics: self.1.clone(),
            workload: self.2.clone(),
        }));
        // Prefer to evict a statement that has ended over one that still runs.
        if entries.len() >= ENTRIES_KEPT {
            let ended = entries.iter().take(ENTRIES_KEPT / 2).position(|it| it.0.progress.lock().took.is_some());
            entries.remove(ended.unwrap_or(0));
        }
        entries.push_back(query.clone());
        drop(log);
        session_info.runs(query.clone());
        QueryRecord(query)
    }

    pub(crate) fn seen_by(&self, access: &RoleAccess<'_>) -> Vec<QueryStatus> {
        let entries = self.0.lock().1.clone();
        entries.iter().filter_map(|query| query.status(access)).collect()
    }
}

/// The writing side of a log entry. Dropping it before the statement has ended records a cancellation.
pub(crate) struct QueryRecord(pub(crate) QueryHandle);

impl QueryRecord {
    fn progress(&self) -> parking_lot::MutexGuard<'_, QueryProgress> {
        self.0.0.progress.lock()
    }

    pub(crate) fn decide(&self, used: &[Arc<Projection>], reason: Reason) {
        let projections = used.iter().map(|it| (it.id, it.name().to_string())).collect();
        let mut progress = self.progress();
        (progress.projections, progress.reason) = (projections, Some(reason));
        progress.answering = used.first().map(Arc::downgrade).unwrap_or_default();
    }

    pub(crate) fn asks(&self, query: &Query, settings: &Settings, values: &[ScalarValue]) {
        // A text that the log has cut short cannot be planned again.
        self.progress().asked =
            ReplayableQuery::new(query, settings, values).filter(|_| self.0.0.sql.len() <= LONGEST_SQL);
    }

    pub(crate) fn reads(&self, base: &BaseSnapshot) {
        if let BaseSnapshot::External(source_snapshot) = base {
            self.progress().skipped.push(source_snapshot.skipped.clone());
        }
    }

    pub(crate) fn plan(&self, planning: PlanningPath) {
        self.progress().plan = Some(planning);
    }

    pub(crate) fn set_queued(&self, is_queued: bool) {
        let mut progress = self.progress();
        (progress.is_queued, progress.waited) = (is_queued, self.0.0.started.elapsed());
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.progress().is_cancelled
    }

    pub(crate) fn count(&self, rows: u64) {
        self.progress().rows += rows;
    }

    pub(crate) fn end(&self, error: Option<&SqlError>) {
        let (entry, mut progress) = (&self.0.0, self.progress());
        if progress.took.is_none() {
            progress.took = Some(entry.started.elapsed());
            progress.error = error.map(|error| (error.state, error.message.chars().take(LONGEST_SQL).collect()));
            let (took, asked) = (progress.took.unwrap_or_default(), progress.asked.take());
            let (state, projection) = (progress.state(), progress.projections.first().map(|(_, name)| name));
            entry.metrics.count(state, progress.reason, took);
            if let Some((asked, reason)) = asked.zip(progress.reason).filter(|_| error.is_none()) {
                let (hit, took) = (
                    (reason == Reason::Used).then(|| progress.answering.upgrade()),
                    took.saturating_sub(progress.waited),
                );
                entry.metrics.compare(asked.kind, hit, took);
                entry.workload.record(
                    (&entry.role, &entry.sql),
                    asked,
                    reason,
                    progress.projections.iter().map(|it| it.0),
                    took,
                );
            }
            tracing::debug!(id = entry.id, role = &*entry.role, state, took = ?progress.took, projection, sql = &*entry.sql, "statement");
        }
    }
}

impl Drop for QueryRecord {
    fn drop(&mut self) {
        if self.progress().took.is_none() {
            self.end(Some(&SqlState::QueryCanceled.error("the statement was not run to its end")));
        }
    }
}

impl Session {
    /// The statement with this id, if it is still in the log.
    pub fn find_query(&self, id: u64) -> Option<QueryHandle> {
        self.engine.queries.0.lock().1.iter().find(|query| query.id() == id).cloned()
    }

    /// Returns `None` if the session's role may not see the statement.
    pub fn query_status(&self, query: &QueryHandle) -> Option<QueryStatus> {
        query.status(&RoleAccess::new(&self.engine.objects(), &self.settings.role))
    }

    /// Cancels a statement, unless it has ended or is another role's.
    pub fn cancel_query(&self, query: &QueryHandle) {
        if self.query_status(query).is_some() {
            query.0.progress.lock().is_cancelled = true;
            self.engine.connections.find(query.0.session).inspect(|session_info| session_info.cancel_if(query.id()));
        }
    }
}
