//! Runs statements that nobody waits for, and keeps their results for a while.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hopgate_executor::{Outcome, QueryHandle, ResultColumn, Session, StatementWatch};
use hopgate_sql::{Parsed, Statement};
use hopgate_types::{Notice, Result, SqlError, SqlState};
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
    pub(super) end: OnceLock<TaskEnd>,
}

pub(super) struct TaskEnd {
    at: Instant,
    pub(super) notices: Vec<Notice>,
    /// The result's columns and spooled rows. The spool is `None` if the statement returns no rows.
    pub(super) outcome: Result<(Vec<ResultColumn>, Option<Spool>)>,
}

#[derive(Default)]
pub(super) struct BackgroundTasks(Mutex<BTreeMap<u64, Arc<BackgroundTask>>>);

impl BackgroundTasks {
    pub(super) fn submit(
        self: &Arc<Self>,
        mut session: Session,
        parsed: Parsed,
        shared: &ServerContext,
    ) -> Result<Arc<BackgroundTask>> {
        use Statement::{
            Catalog, CreateTableAs, Define, Explain, ExplainInsert, Inspect, Needless, Query, Show, Write,
        };
        if !matches!(
            parsed.statement,
            Query(_)
                | Catalog(_)
                | Explain(..)
                | ExplainInsert(_)
                | Inspect(..)
                | Show(_)
                | Write(_)
                | Define(_)
                | CreateTableAs(_)
                | Needless { .. }
        ) {
            return Err(SqlError::unsupported("a statement that needs a connection, in the background,").with_hint(
                "Give settings as \"settings\", and run COPY and transactions over the Postgres protocol.",
            ));
        }
        let (mut tasks, role) = (self.0.lock(), session.settings().role.clone());
        let under_way = || tasks.values().filter(|task| task.end.get().is_none());
        session.check_room(under_way().filter(|task| task.role == role).count())?;
        if under_way().count() >= MOST_UNDER_WAY {
            let message = format!("the server has {MOST_UNDER_WAY} background queries under way");
            return Err(SqlState::ConfigurationLimitExceeded.error(message));
        }
        let watch = session.watch();
        let task = Arc::new(BackgroundTask { query: session.announce(&parsed), role, end: OnceLock::new() });
        tasks.insert(task.query.id(), task.clone());
        let (background, running, directory) = (self.clone(), task.clone(), shared.engine.scratch_directory());
        shared.tasks.spawn(async move {
            let outcome = run(&mut session, &parsed, &watch, &directory).await;
            running.end.get_or_init(|| TaskEnd { at: Instant::now(), notices: session.take_notices(), outcome });
            background.trim(&running.role);
        });
        Ok(task)
    }

    pub(super) fn get(&self, id: u64) -> Option<Arc<BackgroundTask>> {
        self.0.lock().get(&id).cloned()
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
                bytes += end.outcome.iter().flat_map(|(_, spool)| spool).map(|spool| spool.bytes).sum::<u64>();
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
) -> Result<(Vec<ResultColumn>, Option<Spool>)> {
    let Outcome::Rows(mut rows) = session.execute(parsed, &[], watch, std::future::pending()).await? else {
        return session.settle(std::future::pending()).await.map(|()| (Vec::new(), None));
    };
    let spool = watch.over(Spool::write(&mut rows, &session.settings().zone, directory), std::future::pending()).await;
    let spool = spool.inspect_err(|error| rows.abandon(error))?;
    session.settle(std::future::pending()).await.map(|()| (rows.columns().into(), Some(spool)))
}
