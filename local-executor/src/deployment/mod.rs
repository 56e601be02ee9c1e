//! One process's membership in a deployment of several processes. Start at `DeploymentMember`.
//!
//! Before each statement the process asks the manager whether the catalog has changed, and a query reads the logs of
//! its tables. So a statement on one gateway sees what was done before it on another. `heartbeat` keeps in touch with
//! the manager between statements, and `leases` runs the work that an executor holds leases for. `directories` and
//! `ownership` keep unrelated processes out of the data directory and the warehouse.

mod directories;
mod heartbeat;
mod leases;
mod ownership;

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::StreamExt;
use hopgate_manager::{Catalog, ClientError, Edit, HeartbeatReply, HolderRequest, Link, LockGuard, Warehouse};
use hopgate_tables::RemoteLocks;
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use uuid::Uuid;

pub use directories::DirectoryLocks;
pub(crate) use directories::{hold_bucket, identity_of, location_of};
pub(crate) use heartbeat::RequestKind;

use crate::Engine;
use crate::catalog::OpenCatalog;
use leases::HeldLease;

/// The result of a request to this lease holder, `None` while it is in progress. Dropping the guard cancels the work.
type RequestOutcome = (Option<Result<()>>, tokio_util::sync::DropGuard);

/// This process's link to the manager, with its leases and its requests to other processes.
pub(crate) struct DeploymentMember {
    link: Link,
    id: Uuid,
    name: String,
    /// Locked while the catalog is fetched or changed. Holds the start time and the result of the last fetch.
    pub(crate) fetched: tokio::sync::Mutex<(Instant, Result<()>)>,
    /// When the catalog was last known to be the latest.
    confirmed: Mutex<Instant>,
    /// Set when a call to the manager has timed out. Statements then skip the manager, and only heartbeats wait for it.
    is_silent: AtomicBool,
    reply: watch::Sender<Arc<HeartbeatReply>>,
    /// Locked through a heartbeat. Holds the highest epoch that has superseded one of this process's leases.
    beating: tokio::sync::Mutex<i64>,
    hurry: Notify,
    /// Signals the end of each heartbeat, answered or not.
    heartbeats: watch::Sender<()>,
    questions: Mutex<BTreeMap<Uuid, HolderRequest>>,
    /// The results of requests that were sent to this process as a lease holder, by request id.
    answers: Mutex<BTreeMap<Uuid, RequestOutcome>>,
    held_leases: Mutex<HashMap<Uuid, HeldLease>>,
    /// Signals each change to the catalog or to the held leases.
    news: watch::Sender<()>,
}

impl std::fmt::Debug for DeploymentMember {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Member({})", self.name)
    }
}

pub fn manager_error(error: ClientError) -> SqlError {
    match error {
        ClientError::Address(_) => SqlState::InvalidParameterValue.error(error.to_string()),
        ClientError::Refused(problem) if problem.status == 409 => {
            SqlState::SerializationFailure.error(problem.detail).with_hint("Try again.")
        }
        ClientError::Refused(problem) if problem.status == 404 => SqlState::InvalidParameterValue
            .error("what answers at the address of --manager is no manager")
            .with_hint("Give the address of hopgate manager's --http."),
        ClientError::Refused(problem) => {
            SqlState::ObjectNotInPrerequisiteState.error(format!("the manager has refused: {problem}"))
        }
        ClientError::Transport(error) => {
            let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source()).last();
            SqlState::IoError.error(format!("the manager could not be reached: {}", cause.unwrap_or(&error)))
        }
    }
}

/// Asks the manager for its warehouse, and waits up to 30 seconds for a manager that has not started yet.
pub(crate) async fn reach(link: &Link) -> Result<Warehouse> {
    let (began, mut has_told) = (Instant::now(), false);
    loop {
        match link.warehouse().await.map_err(manager_error) {
            Err(error) if error.state == SqlState::IoError && began.elapsed() < Duration::from_secs(30) => {
                if !std::mem::replace(&mut has_told, true) {
                    tracing::warn!(%error, "waiting for the manager");
                }
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            outcome => return outcome,
        }
    }
}

impl DeploymentMember {
    pub(crate) fn new(link: Link) -> Arc<Self> {
        let name = format!("{}/{}", rustix::system::uname().nodename().to_string_lossy(), std::process::id());
        let (fetched, confirmed) = (tokio::sync::Mutex::new((Instant::now(), Ok(()))), Mutex::new(Instant::now()));
        let (is_silent, reply, beating, hurry, heartbeats, questions, answers, held_leases, news) = Default::default();
        Arc::new(Self {
            link,
            id: Uuid::new_v4(),
            name,
            fetched,
            confirmed,
            is_silent,
            reply,
            beating,
            hurry,
            heartbeats,
            questions,
            answers,
            held_leases,
            news,
        })
    }

    pub(crate) fn announce(&self) {
        self.news.send_replace(());
    }

    /// Publishes a catalog that is at least as new as this call. Concurrent callers share one fetch.
    pub(crate) async fn fetch(&self, engine: &Engine) -> Result<()> {
        let (asked, mut fetched) = (Instant::now(), self.fetched.lock().await);
        if fetched.0 < asked {
            let (began, answer) = (Instant::now(), self.link.catalog(Some(engine.objects().catalog.stamp)).await);
            let outcome = match self.heard(answer) {
                Ok(Some(catalog)) => {
                    Box::pin(engine.adopt(catalog)).await;
                    Ok(())
                }
                other => other.map(drop),
            };
            if outcome.is_ok() {
                *self.confirmed.lock() = began;
            }
            // After a timeout, callers that queued behind this fetch share its error rather than wait again.
            *fetched = (if self.is_silent.load(Ordering::Relaxed) { Instant::now() } else { began }, outcome);
        }
        fetched.1.clone()
    }

    fn heard<T>(&self, answer: Result<T, ClientError>) -> Result<T> {
        self.is_silent
            .store(matches!(&answer, Err(ClientError::Transport(error)) if error.is_timeout()), Ordering::Relaxed);
        answer.map_err(manager_error)
    }

    pub(crate) async fn apply(&self, stamp: Uuid, edits: Vec<Edit>) -> Result<Arc<Catalog>> {
        self.link.apply(stamp, edits).await.map_err(|error| match manager_error(error) {
            error if error.state == SqlState::IoError => error.with_detail("The change may have been made even so."),
            error => error,
        })
    }

    /// Takes the deployment-wide lock named `key`, and then fetches the latest catalog.
    pub(crate) async fn lock_guard(&self, key: &str, engine: &Engine) -> Result<Option<LockGuard>> {
        let lock_guard =
            async { Ok((self.heard(self.link.lock_guard(key, true).await)?, self.fetch(engine).await?).0) };
        lock_guard.await.map_err(|error: SqlError| {
            error.with_detail("The catalog cannot be changed without it. Queries and writes go on for a while.")
        })
    }

    pub(crate) async fn refresh_statuses(&self, engine: &Engine) {
        if !self.is_silent.load(Ordering::Relaxed) {
            let mut heartbeats = {
                let _between = self.beating.lock().await;
                self.heartbeats.subscribe()
            };
            self.hurry.notify_one();
            engine.stopping.run_until_cancelled(heartbeats.changed()).await;
        }
        engine.objects().follow(|_| true).await;
    }

    /// The name of the executor that holds an object's lease.
    pub(crate) fn holder(&self, object: Uuid) -> Option<String> {
        self.reply.borrow().leases.get(&object).map(|lease| lease.name.clone())
    }
}

#[async_trait]
impl RemoteLocks for DeploymentMember {
    /// Without the manager a statement goes ahead unlocked, and its commit detects any conflicting write.
    async fn take(&self, table: &str) -> Box<dyn Any + Send + Sync> {
        if self.is_silent.load(Ordering::Relaxed) {
            Box::new(())
        } else {
            Box::new(self.link.lock_guard(table, true).await.ok())
        }
    }
}

impl Engine {
    /// Fetches other processes' changes to the catalog. Fails once the manager has been unreachable for too long.
    pub async fn catch_up(&self) -> Result<()> {
        let Some(member) = self.member() else { return Ok(()) };
        let outcome = if member.is_silent.load(Ordering::Relaxed) {
            Err(SqlState::IoError.error("the manager does not answer"))
        } else {
            member.fetch(self).await
        };
        let (grace, age) = (self.config.manager_grace, member.confirmed.lock().elapsed());
        outcome.or_else(|error| {
            if age <= grace {
                Ok(())
            } else {
                Err(error.with_detail(format!(
                    "The catalog is {} s old, and --manager-grace is {} s.",
                    age.as_secs(),
                    grace.as_secs()
                )))
            }
        })
    }

    /// Fetches other processes' commits and status reports, so that a status shown next is current.
    pub async fn refresh_statuses(&self) {
        if let Some(member) = self.member() {
            member.refresh_statuses(self).await;
        }
    }
}

impl OpenCatalog {
    /// Reads other processes' commits to the `wanted` projections, and then to the `wanted` tables. Errors are ignored
    /// here, and surface when the object is read.
    pub(crate) async fn follow(&self, wanted: impl Fn(Uuid) -> bool) {
        let ids: Vec<_> = self.opened.keys().copied().filter(|id| wanted(*id)).collect();
        let slices: Vec<_> = ids.iter().filter_map(|id| self.projection(*id)).map(|it| it.follow()).collect();
        futures::stream::iter(slices).buffer_unordered(8).count().await;
        let tables: Vec<_> = ids.iter().filter_map(|id| self.table(*id)?.managed()).map(|it| it.refresh()).collect();
        futures::stream::iter(tables).buffer_unordered(8).count().await;
    }
}
