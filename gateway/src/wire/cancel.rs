//! Lets a second connection, a timeout or a stop end a running statement.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use hopgate_executor::sql::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// The process number and the secret by which a client names its connection.
pub(super) type Key = (i32, i32);

#[derive(Default)]
pub(super) struct Registry(Mutex<HashMap<Key, CancellationToken>>);

impl Registry {
    pub(super) fn enrol(&self) -> Enrolment<'_> {
        let key = (fastrand::i32(1..), uuid::Uuid::new_v4().as_fields().0 as i32);
        Enrolment { registry: self, key }
    }

    pub(super) fn cancel(&self, key: Key) {
        self.0.lock().get(&key).inspect(|token| token.cancel());
    }
}

pub(super) struct Enrolment<'a> {
    registry: &'a Registry,
    pub(super) key: Key,
}

impl Enrolment<'_> {
    /// Begins a statement. A cancellation that came before this does not touch it.
    pub(super) fn watch(&self, stopping: &CancellationToken, timeout: Option<Duration>) -> Watch {
        let cancelled = CancellationToken::new();
        self.registry.0.lock().insert(self.key, cancelled.clone());
        Watch { cancelled, stopping: stopping.clone(), deadline: timeout.and_then(|it| Instant::now().checked_add(it)) }
    }
}

impl Drop for Enrolment<'_> {
    fn drop(&mut self) {
        self.registry.0.lock().remove(&self.key);
    }
}

pub(super) fn shutting_down() -> SqlError {
    SqlState::AdminShutdown.error("terminating connection because the server is stopping")
}

/// What can end one statement.
pub(super) struct Watch {
    cancelled: CancellationToken,
    stopping: CancellationToken,
    deadline: Option<Instant>,
}

impl Watch {
    pub(super) async fn over<T>(
        &self,
        work: impl Future<Output = Result<T>>,
        client_gone: impl Future<Output = ()>,
    ) -> Result<T> {
        let timed_out = async {
            match self.deadline {
                Some(deadline) => tokio::time::sleep_until(deadline).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            () = self.stopping.cancelled() => Err(shutting_down()),
            () = self.cancelled.cancelled() => Err(SqlState::QueryCanceled.error("canceling statement due to user request")),
            () = timed_out => Err(SqlState::QueryCanceled.error("canceling statement due to statement timeout")),
            () = client_gone => Err(SqlState::QueryCanceled.error("the client has gone")),
            // Last, because busy work uses up the turn of whatever is polled after it.
            outcome = AssertUnwindSafe(work).catch_unwind() => {
                outcome.unwrap_or_else(|_| Err(SqlError::internal("the statement failed in an unforeseen way; the server's log has more")))
            }

        }
    }
}
