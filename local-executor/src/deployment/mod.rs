//! One process's part in a deployment of several.
//!
//! Before each statement it asks the manager whether the catalog has changed, and a query reads the logs of its
//! tables, so what one gateway has done the next statement on another sees. `heartbeat` keeps it in touch besides, and
//! `held_leases` has an executor work on what it holds.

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

/// `None` while it is being worked on, which ends when this is dropped.
type RequestOutcome = (Option<Result<()>>, tokio_util::sync::DropGuard);

pub(crate) struct DeploymentMember {
    link: Link,
    id: Uuid,
    name: String,
    /// Held while the catalog is fetched or changed. When the last fetch began, and how it ended.
    pub(crate) fetched: tokio::sync::Mutex<(Instant, Result<()>)>,
    /// When the catalog was last known to be the latest.
    confirmed: Mutex<Instant>,
    /// The manager does not even refuse, so only the pulse waits for it.
    is_silent: AtomicBool,
    reply: watch::Sender<Arc<HeartbeatReply>>,
    /// Held through a pulse, with the highest epoch that has ended one of its own.
    beating: tokio::sync::Mutex<i64>,
    hurry: Notify,
    /// Tells of each pulse, answered or not.
    pulses: watch::Sender<()>,
    questions: Mutex<BTreeMap<Uuid, HolderRequest>>,
    /// To others' questions.
    answers: Mutex<BTreeMap<Uuid, RequestOutcome>>,
    held_leases: Mutex<HashMap<Uuid, HeldLease>>,
    /// Tells of each change to the catalog or the duties.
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

/// Waits for a manager that has not started yet.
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
        let (is_silent, reply, beating, hurry, pulses, questions, answers, held_leases, news) = Default::default();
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
            pulses,
            questions,
            answers,
            held_leases,
            news,
        })
    }

    pub(crate) fn announce(&self) {
        self.news.send_replace(());
    }

    /// Shows the catalog as it was at some time after the call.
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
            // Those who have waited for a silent manager need not wait again.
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

    /// The sole right to do what `key` stands for. The catalog is then the latest.
    pub(crate) async fn turn(&self, key: &str, engine: &Engine) -> Result<Option<LockGuard>> {
        let turn = async { Ok((self.heard(self.link.turn(key, true).await)?, self.fetch(engine).await?).0) };
        turn.await.map_err(|error: SqlError| {
            error.with_detail("The catalog cannot be changed without it. Queries and writes go on for a while.")
        })
    }

    pub(crate) async fn survey(&self, engine: &Engine) {
        if !self.is_silent.load(Ordering::Relaxed) {
            let mut pulses = {
                let _between = self.beating.lock().await;
                self.pulses.subscribe()
            };
            self.hurry.notify_one();
            engine.stopping.run_until_cancelled(pulses.changed()).await;
        }
        engine.objects().follow(|_| true).await;
    }

    /// The name of the executor that holds an object.
    pub(crate) fn holder(&self, object: Uuid) -> Option<String> {
        self.reply.borrow().leases.get(&object).map(|lease| lease.name.clone())
    }
}

#[async_trait]
impl RemoteLocks for DeploymentMember {
    /// With no manager a statement goes ahead, and its commit finds out whether another has come between.
    async fn take(&self, table: &str) -> Box<dyn Any + Send + Sync> {
        if self.is_silent.load(Ordering::Relaxed) {
            Box::new(())
        } else {
            Box::new(self.link.turn(table, true).await.ok())
        }
    }
}

impl Engine {
    /// Takes up what others have done to the catalog. It fails once the manager has been out of reach for too long.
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

    /// Takes up all commits and reports, for those who ask how things are.
    pub async fn survey(&self) {
        if let Some(member) = self.member() {
            member.survey(self).await;
        }
    }
}

impl OpenCatalog {
    /// Takes up others' commits to the `wanted` projections, and then tables. A failure is left to those who read them.
    pub(crate) async fn follow(&self, wanted: impl Fn(Uuid) -> bool) {
        let ids: Vec<_> = self.opened.keys().copied().filter(|id| wanted(*id)).collect();
        let slices: Vec<_> = ids.iter().filter_map(|id| self.projection(*id)).map(|it| it.follow()).collect();
        futures::stream::iter(slices).buffer_unordered(8).count().await;
        let tables: Vec<_> = ids.iter().filter_map(|id| self.table(*id)?.managed()).map(|it| it.refresh()).collect();
        futures::stream::iter(tables).buffer_unordered(8).count().await;
    }
}
