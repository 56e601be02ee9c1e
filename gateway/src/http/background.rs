//! Runs statements that nobody waits for, and keeps their results for a while.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hopgate_executor::{Outcome, QueryHandle, ResultColumn, Session, StatementWatch};
use hopgate_sql::{DdlStatement, Parsed, Statement};
use hopgate_types::{Name, Notice, Result, SqlError, SqlState};
use parking_lot::Mutex;

use super::spool::Spool;
use crate::listener::ServerContext;

/// The most unfinished background queries of all roles together. Each may hold a thread.
pub(crate) const MOST_UNDER_WAY: usize = 1000;
const KEPT_FOR: Duration = Duration::from_secs(3600);
/// How many results are kept, and how many bytes of them. The oldest go first.
const KEPT_FOR_A_ROLE: (usize, u64) = (1000, 1 << 30);
const KEPT_IN_ALL: (usize, u64) = (10_000, 8 << 30);

pub(super) struct BackgroundTask {
    pub(super) query: QueryHandle,
    role: Arc<str>,
    /// What the client knows it by, before it has been told its id.
    key: Option<String>,
    pub(super) end: OnceLock<TaskEnd>,
}

pub(super) struct TaskEnd {
    at: Instant,
    pub(super) notices: Vec<Notice>,
    pub(super) outcome: Result<TaskResult>,
}

pub(super) enum TaskResult {
    /// Postgres's command tag.
    Done(String),
    Rows(Vec<ResultColumn>, Spool),
}

/// Whether a statement creates a temporary object, which would end with its session.
pub(super) fn is_temporary(statement: &Statement) -> bool {
    let name = match statement {
        Statement::Define(DdlStatement::CreateTable(table)) => &table.name,
        Statement::Define(DdlStatement::CreateView { name, .. } | DdlStatement::CreateFunction { name, .. }) => name,
        Statement::CreateTableAs(new) => &new.table.name,
        _ => return false,
    };
    name.schema.as_deref() == Some(Name::TEMPORARY_SCHEMA)
}

/// Fails for a statement that needs a connection.
pub(super) fn check_runs_alone(statement: &Statement) -> Result<()> {
    use Statement::{Catalog, CreateTableAs, Define, Explain, ExplainInsert, Inspect, Needless, Query, Show, Write};
    match statement {
        Query(_)
        | Catalog(_)
        | Explain(..)
        | ExplainInsert(_)
        | Inspect(..)
        | Show(_)
        | Write(_)
        | Define(_)
        | CreateTableAs(_)
        | Needless { .. } => Ok(()),
        _ => Err(SqlError::unsupported("a statement that needs a connection, in the background,")
            .with_hint("Give settings as \"settings\", and run COPY and transactions over the Postgres protocol.")),
    }
}

#[derive(Default)]
pub(super) struct BackgroundTasks(Mutex<BTreeMap<u64, Arc<BackgroundTask>>>);

impl BackgroundTasks {
    pub(super) fn submit(
        self: &Arc<Self>,
        mut session: Session,
        parsed: Parsed,
        (key, most_rows): (Option<String>, Option<u64>),
        shared: &ServerContext,
    ) -> Result<Arc<BackgroundTask>> {
        // A write must run to its end, whatever it returns.
        let most_rows = most_rows.filter(|_| matches!(parsed.statement, Statement::Query(_))).unwrap_or(u64::MAX);
        let (mut tasks, role) = (self.0.lock(), session.settings().role.clone());
        if let Some(known) = tasks.values().find(|task| key.is_some() && task.key == key && task.role == role) {
            return Ok(known.clone());
        }
        let under_way = || tasks.values().filter(|task| task.end.get().is_none());
        session.check_room(under_way().filter(|task| task.role == role).count())?;
        if under_way().count() >= MOST_UNDER_WAY {
            let message = format!("the server has {MOST_UNDER_WAY} background queries under way");
            return Err(SqlState::ConfigurationLimitExceeded.error(message));
        }
        let watch = session.watch();
        let task = Arc::new(BackgroundTask { query: session.announce(&parsed), role, key, end: OnceLock::new() });
        tasks.insert(task.query.id(), task.clone());
        let (background, running, directory) = (self.clone(), task.clone(), shared.engine.scratch_directory());
        shared.tasks.spawn(async move {
            let outcome = run(&mut session, &parsed, &watch, &directory, most_rows).await;
            running.end.get_or_init(|| TaskEnd { at: Instant::now(), notices: session.take_notices(), outcome });
            background.trim(&running.role);
        });
        Ok(task)
    }

    pub(super) fn get(&self, id: u64) -> Option<Arc<BackgroundTask>> {
        self.0.lock().get(&id).cloned()
    }

    pub(super) fn id_of(&self, role: &str, key: &str) -> Option<u64> {
        self.0
            .lock()
            .values()
            .find(|task| task.key.as_deref() == Some(key) && *task.role == *role)
            .map(|task| task.query.id())
    }

    /// Drops a query's result, if the query has ended.
    pub(super) fn forget(&self, id: u64) {
        self.0.lock().retain(|known, task| *known != id || task.end.get().is_none());
    }

    /// Evicts results beyond the limits, starting with the same role's oldest.
    fn trim(&self, role: &str) {
        let mut tasks = self.0.lock();
        for (of_role, (most, most_bytes)) in [(Some(role), KEPT_FOR_A_ROLE), (None, KEPT_IN_ALL)] {
            let counted = tasks.iter().filter(|(_, task)| of_role.is_none_or(|role| *task.role == *role));
            let mut ended: Vec<_> = counted.filter_map(|(id, task)| Some((*id, task.end.get()?))).collect();
            ended.sort_by_key(|(_, end)| std::cmp::Reverse(end.at));
            let mut bytes = 0;
            let surplus = ended.into_iter().enumerate().filter(|(newer, (_, end))| {
                bytes += if let Ok(TaskResult::Rows(_, spool)) = &end.outcome { spool.bytes } else { 0 };
                *newer >= most || bytes > most_bytes
            });
            for id in surplus.map(|(_, (id, _))| id).collect::<Vec<_>>() {
                tasks.remove(&id);
            }
        }
    }

    pub(super) async fn expire(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(60)).await;
            self.0.lock().retain(|_, task| task.end.get().is_none_or(|end| end.at.elapsed() < KEPT_FOR));
        }
    }
}

async fn run(
    session: &mut Session,
    parsed: &Parsed,
    watch: &StatementWatch,
    directory: &std::path::Path,
    most_rows: u64,
) -> Result<TaskResult> {
    let result = match session.execute(parsed, &[], watch, std::future::pending()).await? {
        Outcome::Rows(mut rows) => {
            let spool = Spool::write(&mut rows, &session.settings().zone, directory, most_rows);
            let spool = watch.over(spool, std::future::pending()).await.inspect_err(|error| rows.abandon(error))?;
            TaskResult::Rows(rows.columns().into(), spool)
        }
        Outcome::Done(tag) => TaskResult::Done(tag),
        Outcome::CopyIn(..) | Outcome::CopyOut(..) => return Err(SqlError::internal("COPY was run in the background")),
    };
    session.settle(std::future::pending()).await.map(|()| result)
}
