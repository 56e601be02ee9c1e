//! Who is connected and what they are doing, and the ways in which that can be ended.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use hopgate_exec::Budget;
use hopgate_pg_catalog::Activity;
use hopgate_sql::Settings;
use hopgate_types::time::{Nanos, now};
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::access::{Access, denied};
use crate::password::random;
use crate::{Engine, QueryHandle, Session, TransactionState};

/// Superusers may have so many connections beyond the server's limit, to see what the others are doing.
const KEPT_FOR_ADMINS: usize = 5;

/// A session, as others see it.
pub(crate) struct Presence {
    pub(crate) id: i32,
    /// With this a client cancels its own statement, over a second connection that does not log in.
    secret: i32,
    role: Arc<str>,
    database: Arc<str>,
    started_at: Nanos,
    terminated: CancellationToken,
    stopping: CancellationToken,
    doing: Mutex<Doing>,
}

#[derive(Default)]
struct Doing {
    /// Its address, and whether it has TLS. A session for one request over HTTP has none.
    client: Option<(SocketAddr, bool)>,
    application: String,
    state: &'static str,
    since: Nanos,
    transaction_since: Option<Nanos>,
    statement: Option<QueryHandle>,
    cancelled: CancellationToken,
    deadline: Option<Instant>,
}

impl Presence {
    fn cancel(&self) {
        self.doing.lock().cancelled.cancel();
    }

    /// Cancels this statement, if it is still the one that runs.
    pub(crate) fn cancel_if(&self, id: u64) {
        let doing = self.doing.lock();
        if doing.statement.as_ref().is_some_and(|statement| statement.id() == id) {
            doing.cancelled.cancel();
        }
    }

    /// For work that blocks, which a [`Watch`] cannot end.
    pub(crate) fn check_wanted(&self) -> Result<()> {
        let doing = self.doing.lock();
        check_wanted(self, &doing.cancelled, doing.deadline)
    }

    pub(crate) fn runs(&self, statement: QueryHandle) {
        self.doing.lock().statement = Some(statement);
    }

    pub(crate) fn is_connection(&self) -> bool {
        self.doing.lock().client.is_some()
    }

    async fn ended(&self) -> SqlError {
        self.terminated.cancelled().await;
        self.farewell()
    }

    fn farewell(&self) -> SqlError {
        SqlState::AdminShutdown.error(match self.stopping.is_cancelled() {
            true => "terminating connection because the server is stopping",
            false => "terminating connection due to administrator command",
        })
    }

    fn activity(&self) -> Option<Activity> {
        let doing = self.doing.lock();
        let (client, is_encrypted) = doing.client?;
        Some(Activity {
            id: self.id,
            role: self.role.to_string(),
            database: self.database.to_string(),
            application: doing.application.clone(),
            client,
            is_encrypted,
            started_at: self.started_at,
            state: doing.state,
            state_since: doing.since,
            transaction_since: doing.transaction_since,
            statement: doing.statement.as_ref().map(QueryHandle::text_and_start),
        })
    }
}

#[derive(Default)]
pub(crate) struct Connections(Mutex<(i32, BTreeMap<i32, Arc<Presence>>)>);

impl Connections {
    pub(crate) fn enter(&self, settings: &Settings, stopping: &CancellationToken) -> Result<Arc<Presence>> {
        let (secret, (last, all)) = (i32::from_ne_bytes(random()?), &mut *self.0.lock());
        *last = (*last..i32::MAX).chain(0..).map(|id| id + 1).find(|id| !all.contains_key(id)).unwrap_or_default();
        let presence = Arc::new(Presence {
            id: *last,
            secret,
            role: settings.role.clone(),
            database: settings.database.clone(),
            started_at: now(),
            terminated: stopping.child_token(),
            stopping: stopping.clone(),
            doing: Mutex::new(Doing { state: "idle", since: now(), ..Doing::default() }),
        });
        all.insert(presence.id, presence.clone());
        Ok(presence)
    }

    pub(crate) fn leave(&self, id: i32) {
        self.0.lock().1.remove(&id);
    }

    fn all(&self) -> Vec<Arc<Presence>> {
        self.0.lock().1.values().cloned().collect()
    }

    pub(crate) fn find(&self, id: i32) -> Option<Arc<Presence>> {
        self.0.lock().1.get(&id).cloned()
    }

    pub(crate) fn seen_by(&self, access: &Access<'_>) -> Vec<Activity> {
        self.all().iter().filter(|it| access.oversees(&it.role, it.started_at)).filter_map(|it| it.activity()).collect()
    }

    /// False if there is no such connection.
    pub(crate) fn signal(&self, access: &Access<'_>, id: i32, terminates: bool) -> Result<bool> {
        let Some(presence) = self.find(id).filter(|it| it.is_connection()) else { return Ok(false) };
        if !access.oversees(&presence.role, presence.started_at) {
            return Err(denied("to end the work of another role"));
        }
        if terminates {
            presence.terminated.cancel()
        } else {
            presence.cancel()
        }
        Ok(true)
    }

    pub(crate) fn terminate_role(&self, role: &str) {
        self.all().iter().filter(|it| *it.role == *role).for_each(|it| it.terminated.cancel());
    }
}

impl Engine {
    /// Cancels a connection's statement, for a client that knows its secret.
    pub fn cancel(&self, id: i32, secret: i32) {
        self.connections.find(id).filter(|it| it.secret == secret).inspect(|it| it.cancel());
    }
}

impl Session {
    /// Counts the session as a client's connection. Gives its number, and its secret for [`Engine::cancel`].
    pub fn connect(&self, client: SocketAddr, is_encrypted: bool) -> Result<(i32, i32)> {
        let (objects, role) = (self.engine.objects(), &self.settings.role);
        let kept = if Access::new(&objects, role).is_admin { KEPT_FOR_ADMINS } else { 0 };
        let limit = objects.catalog.role(role).and_then(|role| role.connection_limit);
        let (_, all) = &*self.engine.connections.0.lock();
        let roles: Vec<_> = all.values().filter(|it| it.is_connection()).map(|it| &it.role).collect();
        if roles.len() >= self.engine.config.max_connections + kept {
            return Err(SqlState::TooManyConnections.error("sorry, too many clients already"));
        }
        if limit.is_some_and(|limit| roles.iter().filter(|it| **it == role).count() >= limit as usize) {
            return Err(SqlState::TooManyConnections.error(format!("too many connections for role \"{role}\"")));
        }
        self.presence.doing.lock().client = Some((client, is_encrypted));
        Ok((self.presence.id, self.presence.secret))
    }

    /// Begins a statement. A cancellation that came before this does not touch it.
    pub fn watch(&self) -> Watch {
        let (mut doing, cancelled) = (self.presence.doing.lock(), CancellationToken::new());
        (doing.state, doing.since, doing.cancelled) = ("active", now(), cancelled.clone());
        doing.transaction_since = doing.transaction_since.or(Some(doing.since));
        doing.deadline = self.settings.statement_timeout.and_then(|it| Instant::now().checked_add(it));
        Watch::new(self.presence.clone(), cancelled, doing.deadline)
    }

    /// That of the statement which runs, or ran last.
    pub(crate) fn current_watch(&self) -> Watch {
        let doing = self.presence.doing.lock();
        Watch::new(self.presence.clone(), doing.cancelled.clone(), doing.deadline)
    }

    /// Notes that the client has had all its answers.
    pub fn rest(&self) {
        let mut doing = self.presence.doing.lock();
        doing.since = now();
        doing.state = match self.transaction.state {
            TransactionState::Implicit => "idle",
            TransactionState::Open => "idle in transaction",
            TransactionState::Failed => "idle in transaction (aborted)",
        };
        doing.transaction_since.take_if(|_| self.transaction.state == TransactionState::Implicit);
        self.settings.get("application_name").map_or("", |(_, name)| name).clone_into(&mut doing.application);
    }

    /// Waits for the client, until the session is terminated or has waited too long.
    pub fn wait<T>(&self, waiting: Waiting, client: impl Future<Output = T>) -> impl Future<Output = Result<T>> {
        let is_free = waiting == Waiting::Idle
            && self.transaction.state == TransactionState::Implicit
            && !self.transaction.has_written();
        let limit = if is_free { self.settings.idle_timeout } else { self.settings.stall_timeout };
        let presence = &self.presence;
        async move {
            tokio::select! {
                biased;
                error = presence.ended() => Err(error),
                outcome = tokio::time::timeout(limit.unwrap_or(Duration::MAX), client) => outcome.map_err(|_| match waiting {
                    _ if is_free => SqlState::IdleSessionTimeout.error("terminating connection due to idle-session timeout"),
                    Waiting::Idle => SqlState::IdleInTransactionSessionTimeout
                        .error("terminating connection due to idle-in-transaction timeout"),
                    Waiting::Midway => SqlState::IdleInTransactionSessionTimeout
                        .error("terminating connection because the client has stalled in the middle of a statement"),
                }),
            }
        }
    }
}

/// When a session waits for its client.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Waiting {
    /// For the next statement.
    Idle,
    /// For the rest of one, or until it has taken its rows.
    Midway,
}

/// What can end one statement.
pub struct Watch {
    presence: Arc<Presence>,
    cancelled: CancellationToken,
    deadline: Option<Instant>,
    pub(crate) budget: Budget,
}

pub(crate) fn cancelled() -> SqlError {
    SqlState::QueryCanceled.error("canceling statement due to user request")
}

fn check_wanted(presence: &Presence, own: &CancellationToken, deadline: Option<Instant>) -> Result<()> {
    if presence.terminated.is_cancelled() {
        return Err(presence.farewell());
    } else if own.is_cancelled() {
        return Err(cancelled());
    }
    deadline.filter(|it| *it <= Instant::now()).map_or(Ok(()), |_| Err(timed_out()))
}

fn timed_out() -> SqlError {
    SqlState::QueryCanceled.error("canceling statement due to statement timeout")
}

impl Watch {
    fn new(presence: Arc<Presence>, cancelled: CancellationToken, deadline: Option<Instant>) -> Self {
        let (within, own) = (Arc::downgrade(&presence), cancelled.clone());
        let is_wanted = move || within.upgrade().map_or(Ok(()), |it| check_wanted(&it, &own, deadline));
        let budget = Budget::new(is_wanted);
        Self { presence, cancelled, deadline, budget }
    }

    /// For planning that is no part of a statement's run.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        self.budget.during(work)
    }

    /// As [`Self::over`], but what need not wait is done even if the statement's time is up.
    pub(crate) async fn over_wait<T>(
        &self,
        wait: impl Future<Output = Result<T>>,
        client_gone: impl Future<Output = ()>,
    ) -> Result<T> {
        let mut wait = std::pin::pin!(wait);
        match futures::poll!(&mut wait) {
            std::task::Poll::Ready(outcome) => outcome,
            std::task::Poll::Pending => self.over(wait, client_gone).await,
        }
    }

    pub async fn over<T>(
        &self,
        work: impl Future<Output = Result<T>>,
        client_gone: impl Future<Output = ()>,
    ) -> Result<T> {
        let deadline = async {
            match self.deadline {
                Some(deadline) => tokio::time::sleep_until(deadline).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            error = self.presence.ended() => Err(error),
            () = self.cancelled.cancelled() => Err(cancelled()),
            () = deadline => Err(timed_out()),
            () = client_gone => Err(SqlState::QueryCanceled.error("the client has gone")),
            // Last, because busy work uses up the turn of whatever is polled after it.
            outcome = AssertUnwindSafe(self.budget.clone().over(work)).catch_unwind() => outcome.unwrap_or_else(|_| {
                Err(SqlError::internal("the statement failed in an unforeseen way; the server's log has more"))
            }),
        }
    }
}
