//! The registry of sessions, and cancellation, timeouts and termination.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use hopgate_exec::ResourceScope;
use hopgate_pg_catalog::Activity;
use hopgate_sql::Settings;
use hopgate_types::time::{Nanos, now};
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Session;
use super::transaction::TransactionState;
use crate::auth::{RoleAccess, denied, random};
use crate::{Engine, QueryHandle};

/// Superusers may open this many connections beyond the server's limit, to inspect a full server.
const KEPT_FOR_ADMINS: usize = 5;

/// The part of a session that other sessions can see and cancel.
pub(crate) struct SessionInfo {
    pub(crate) id: i32,
    /// The key with which a client cancels its own statement, over a second connection that does not log in.
    secret: i32,
    role: Arc<str>,
    database: Arc<str>,
    started_at: Nanos,
    terminated: CancellationToken,
    stopping: CancellationToken,
    doing: Mutex<SessionActivity>,
}

#[derive(Default)]
struct SessionActivity {
    /// The client's address, and whether it uses TLS. `None` for the session of an HTTP request.
    client: Option<(SocketAddr, bool)>,
    application: String,
    state: &'static str,
    since: Nanos,
    transaction_since: Option<Nanos>,
    statement: Option<QueryHandle>,
    cancelled: CancellationToken,
    deadline: Option<Instant>,
}

impl SessionInfo {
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

    /// Fails if the statement is cancelled or timed out.
    /// Blocking work polls this, as a [`StatementWatch`] cannot end it.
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
        SqlState::AdminShutdown.error(if self.stopping.is_cancelled() {
            "terminating connection because the server is stopping"
        } else {
            "terminating connection due to administrator command"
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
pub(crate) struct Connections(Mutex<(i32, BTreeMap<i32, Arc<SessionInfo>>)>);

impl Connections {
    pub(crate) fn enter(&self, settings: &Settings, stopping: &CancellationToken) -> Result<Arc<SessionInfo>> {
        let (secret, (last, all)) = (i32::from_ne_bytes(random()?), &mut *self.0.lock());
        *last = (*last..i32::MAX).chain(0..).map(|id| id + 1).find(|id| !all.contains_key(id)).unwrap_or_default();
        let session_info = Arc::new(SessionInfo {
            id: *last,
            secret,
            role: settings.role.clone(),
            database: settings.database.clone(),
            started_at: now(),
            terminated: stopping.child_token(),
            stopping: stopping.clone(),
            doing: Mutex::new(SessionActivity { state: "idle", since: now(), ..SessionActivity::default() }),
        });
        all.insert(session_info.id, session_info.clone());
        Ok(session_info)
    }

    pub(crate) fn leave(&self, id: i32) {
        self.0.lock().1.remove(&id);
    }

    fn all(&self) -> Vec<Arc<SessionInfo>> {
        self.0.lock().1.values().cloned().collect()
    }

    pub(crate) fn find(&self, id: i32) -> Option<Arc<SessionInfo>> {
        self.0.lock().1.get(&id).cloned()
    }

    pub(crate) fn seen_by(&self, access: &RoleAccess<'_>) -> Vec<Activity> {
        self.all().iter().filter(|it| access.oversees(&it.role, it.started_at)).filter_map(|it| it.activity()).collect()
    }

    /// Cancels a connection's statement, or terminates the connection. Returns false if there is no such connection.
    pub(crate) fn signal(&self, access: &RoleAccess<'_>, id: i32, terminates: bool) -> Result<bool> {
        let Some(session_info) = self.find(id).filter(|it| it.is_connection()) else { return Ok(false) };
        if !access.oversees(&session_info.role, session_info.started_at) {
            return Err(denied("to end the work of another role"));
        }
        if terminates {
            session_info.terminated.cancel()
        } else {
            session_info.cancel()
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
    /// Counts the session against the connection limits. Returns its id, and its secret for [`Engine::cancel`].
    pub fn connect(&self, client: SocketAddr, is_encrypted: bool) -> Result<(i32, i32)> {
        let (objects, role) = (self.engine.objects(), &self.settings.role);
        let kept = if RoleAccess::new(&objects, role).is_admin { KEPT_FOR_ADMINS } else { 0 };
        let limit = objects.catalog.role(role).and_then(|role| role.connection_limit);
        let (_, all) = &*self.engine.connections.0.lock();
        let roles: Vec<_> = all.values().filter(|it| it.is_connection()).map(|it| &it.role).collect();
        if roles.len() >= self.engine.config.max_connections + kept {
            return Err(SqlState::TooManyConnections.error("sorry, too many clients already"));
        }
        if limit.is_some_and(|limit| roles.iter().filter(|it| **it == role).count() >= limit as usize) {
            return Err(SqlState::TooManyConnections.error(format!("too many connections for role \"{role}\"")));
        }
        self.session_info.doing.lock().client = Some((client, is_encrypted));
        Ok((self.session_info.id, self.session_info.secret))
    }

    /// Begins a statement, and returns its watch. An earlier cancellation does not affect it.
    pub fn watch(&self) -> StatementWatch {
        let (mut doing, cancelled) = (self.session_info.doing.lock(), CancellationToken::new());
        (doing.state, doing.since, doing.cancelled) = ("active", now(), cancelled.clone());
        doing.transaction_since = doing.transaction_since.or(Some(doing.since));
        doing.deadline = self.settings.statement_timeout.and_then(|it| Instant::now().checked_add(it));
        StatementWatch::new(self.session_info.clone(), cancelled, doing.deadline)
    }

    /// The watch of the running statement, or of the last one.
    pub(crate) fn current_watch(&self) -> StatementWatch {
        let doing = self.session_info.doing.lock();
        StatementWatch::new(self.session_info.clone(), doing.cancelled.clone(), doing.deadline)
    }

    /// Marks the session as idle, once the client has had all its answers.
    pub fn rest(&self) {
        let mut doing = self.session_info.doing.lock();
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
    pub fn wait<T>(&self, waiting: ClientWait, client: impl Future<Output = T>) -> impl Future<Output = Result<T>> {
        let is_free = waiting == ClientWait::Idle
            && self.transaction.state == TransactionState::Implicit
            && !self.transaction.has_written();
        let limit = if is_free { self.settings.idle_timeout } else { self.settings.stall_timeout };
        let session_info = &self.session_info;
        async move {
            tokio::select! {
                biased;
                error = session_info.ended() => Err(error),
                outcome = tokio::time::timeout(limit.unwrap_or(Duration::MAX), client) => outcome.map_err(|_| match waiting {
                    _ if is_free => SqlState::IdleSessionTimeout.error("terminating connection due to idle-session timeout"),
                    ClientWait::Idle => SqlState::IdleInTransactionSessionTimeout
                        .error("terminating connection due to idle-in-transaction timeout"),
                    ClientWait::Midway => SqlState::IdleInTransactionSessionTimeout
                        .error("terminating connection because the client has stalled in the middle of a statement"),
                }),
            }
        }
    }
}

/// What a session is waiting for from its client, which decides the timeout.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClientWait {
    /// The next statement.
    Idle,
    /// The rest of a statement's input, or the client's reading of its rows.
    Midway,
}

/// Ends one statement on cancellation, timeout or termination of its session.
pub struct StatementWatch {
    session_info: Arc<SessionInfo>,
    cancelled: CancellationToken,
    deadline: Option<Instant>,
    pub(crate) resource_scope: ResourceScope,
}

pub(crate) fn cancelled() -> SqlError {
    SqlState::QueryCanceled.error("canceling statement due to user request")
}

fn check_wanted(session_info: &SessionInfo, own: &CancellationToken, deadline: Option<Instant>) -> Result<()> {
    if session_info.terminated.is_cancelled() {
        return Err(session_info.farewell());
    } else if own.is_cancelled() {
        return Err(cancelled());
    }
    deadline.filter(|it| *it <= Instant::now()).map_or(Ok(()), |_| Err(timed_out()))
}

fn timed_out() -> SqlError {
    SqlState::QueryCanceled.error("canceling statement due to statement timeout")
}

impl StatementWatch {
    fn new(session_info: Arc<SessionInfo>, cancelled: CancellationToken, deadline: Option<Instant>) -> Self {
        let (within, own) = (Arc::downgrade(&session_info), cancelled.clone());
        let is_wanted = move || within.upgrade().map_or(Ok(()), |it| check_wanted(&it, &own, deadline));
        let resource_scope = ResourceScope::new(is_wanted);
        Self { session_info, cancelled, deadline, resource_scope }
    }

    /// Runs synchronous work in the statement's resource scope, such as planning that is not part of an execution.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        self.resource_scope.during(work)
    }

    /// Like [`Self::over`], but a future that is ready at once succeeds even if the statement's time is up.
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

    /// Runs `work` until it finishes, the statement is ended, or the client goes. A panic becomes an error.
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
            error = self.session_info.ended() => Err(error),
            () = self.cancelled.cancelled() => Err(cancelled()),
            () = deadline => Err(timed_out()),
            () = client_gone => Err(SqlState::QueryCanceled.error("the client has gone")),
            // Polled last, because busy work would use up Tokio's polling budget for the branches after it.
            outcome = AssertUnwindSafe(self.resource_scope.clone().over(work)).catch_unwind() => outcome.unwrap_or_else(|_| {
                Err(SqlError::internal("the statement failed in an unforeseen way; the server's log has more"))
            }),
        }
    }
}
