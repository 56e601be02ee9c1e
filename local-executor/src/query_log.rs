//! The running and the most recent statements, for `sys.queries`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hopgate_projections::Reason;
use hopgate_sql::time::{Nanos, now};
use hopgate_sql::{SqlError, SqlState};
use parking_lot::Mutex;

const ENTRIES_KEPT: usize = 1000;
const LONGEST_SQL: usize = 8192;

/// How a query was planned.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Planning {
    /// By DataFusion, for this statement alone.
    General,
    /// As a shortcut, which is now in the cache.
    Compiled,
    Cached,
}

impl Planning {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::General => "general",
            Self::Compiled => "compiled",
            Self::Cached => "cached",
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Entry {
    pub(crate) id: u64,
    pub(crate) role: Arc<str>,
    pub(crate) sql: Arc<str>,
    pub(crate) state: &'static str,
    pub(crate) started_at: Nanos,
    started: Instant,
    took: Option<Duration>,
    pub(crate) rows: u64,
    pub(crate) projection: Option<String>,
    pub(crate) reason: Option<Reason>,
    pub(crate) plan: Option<Planning>,
    pub(crate) error: Option<String>,
}

impl Entry {
    pub(crate) fn duration(&self) -> Duration {
        self.took.unwrap_or_else(|| self.started.elapsed())
    }
}

#[derive(Debug, Default)]
pub(crate) struct QueryLog(Mutex<(u64, VecDeque<Arc<Mutex<Entry>>>)>);

impl QueryLog {
    pub(crate) fn begin(&self, role: &Arc<str>, sql: &Arc<str>) -> Record {
        let sql = if sql.len() > LONGEST_SQL {
            format!("{}…", &sql[..sql.floor_char_boundary(LONGEST_SQL)]).into()
        } else {
            sql.clone()
        };
        let (count, entries) = &mut *self.0.lock();
        *count += 1;
        let entry = Arc::new(Mutex::new(Entry {
            id: *count,
            role: role.clone(),
            sql,
            state: "running",
            started_at: now(),
            started: Instant::now(),
            took: None,
            rows: 0,
            projection: None,
            reason: None,
            plan: None,
            error: None,
        }));
        // A statement that still runs outlasts those that have ended.
        if entries.len() >= ENTRIES_KEPT {
            let ended = entries.iter().take(ENTRIES_KEPT / 2).position(|entry| entry.lock().took.is_some());
            entries.remove(ended.unwrap_or(0));
        }
        entries.push_back(entry.clone());
        Record(entry)
    }

    pub(crate) fn entries(&self) -> Vec<Entry> {
        self.0.lock().1.iter().map(|entry| entry.lock().clone()).collect()
    }
}

/// A statement's entry. If it is dropped before the statement has ended, that was cancelled.
#[derive(Debug)]
pub(crate) struct Record(Arc<Mutex<Entry>>);

impl Record {
    pub(crate) fn decide(&self, projection: Option<String>, reason: Reason) {
        let mut entry = self.0.lock();
        (entry.projection, entry.reason) = (projection, Some(reason));
    }

    pub(crate) fn plan(&self, planning: Planning) {
        self.0.lock().plan = Some(planning);
    }

    pub(crate) fn count(&self, rows: u64) {
        self.0.lock().rows += rows;
    }

    pub(crate) fn end(&self, error: Option<&SqlError>) {
        let mut entry = self.0.lock();
        if entry.took.is_none() {
            entry.took = Some(entry.started.elapsed());
            entry.error = error.map(|error| error.message.chars().take(LONGEST_SQL).collect());
            entry.state = match error {
                None => "finished",
                Some(error) if error.state == SqlState::QueryCanceled => "cancelled",
                Some(_) => "failed",
            };
            tracing::debug!(id = entry.id, state = entry.state, took = ?entry.took, projection = entry.projection, sql = &*entry.sql, "statement");
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.end(Some(&SqlState::QueryCanceled.error("the statement was not run to its end")));
    }
}
