//! A source that gives a snapshot of a table and then its changes, as a database's log does.

use datafusion::arrow::array::RecordBatch;
use datafusion::common::runtime::SpawnedTask;
use hopgate_formats::RowKind;
use hopgate_types::time::{Nanos, SECOND};
use hopgate_types::{Result, SqlError, SqlState};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::mpsc::{Receiver, Sender, channel};

/// How far a change stream has been read. This is a stored format: a new field needs a default.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangePosition {
    /// So many rows of the present transaction have been given.
    given: u64,
    is_in_snapshot: bool,
    had_snapshot: bool,
    /// The quarter of an hour that the source's clock has reached, in seconds.
    quarter: Option<i64>,
    /// Whatever else the connector needs to go on from here. Only it reads this.
    #[serde(flatten)]
    connector: serde_json::Map<String, serde_json::Value>,
}

impl ChangePosition {
    /// From a connector's own position, which has the named fields among its own.
    pub(crate) fn from_connector(position: &impl Serialize) -> Result<Self> {
        serde_json::to_value(position).and_then(serde_json::from_value).map_err(SqlError::internal)
    }

    pub(crate) fn for_connector<P: serde::de::DeserializeOwned>(&self) -> Result<P> {
        let position = serde_json::to_value(self).and_then(serde_json::from_value);
        position.map_err(|error| SqlState::DataCorrupted.error(format!("a job's position cannot be read: {error}")))
    }

    pub fn is_between_transactions(&self) -> bool {
        !self.is_in_snapshot && self.given == 0
    }

    pub fn is_in_snapshot(&self) -> bool {
        self.is_in_snapshot
    }

    pub fn had_snapshot(&self) -> bool {
        self.had_snapshot
    }

    /// A time on the day of the last commit, or a later one before which there was no other.
    pub fn time(&self) -> Option<Nanos> {
        self.quarter.map(|seconds| Nanos::from(seconds) * SECOND)
    }
}

/// Rows whose commits all have the time of the position after them.
pub struct ChangeBatch {
    pub batch: RecordBatch,
    pub changes: Vec<RowKind>,
    pub position: ChangePosition,
}

/// The connector's end of a [`ChangeStream`].
pub(crate) struct ChangeSender(Sender<Result<Option<ChangeBatch>>>);

impl ChangeSender {
    pub(crate) async fn send(&self, batch: ChangeBatch) -> Result<()> {
        self.0.send(Ok(Some(batch))).await.map_err(|_| SqlState::QueryCanceled.error("the reader has gone"))
    }
}

/// Dropping it stops the task that reads.
pub struct ChangeStream {
    batches: Receiver<Result<Option<ChangeBatch>>>,
    has_ended: bool,
    _task: SpawnedTask<()>,
}

impl ChangeStream {
    /// The stream ends when `read` does, and has its error.
    pub(crate) fn spawn<F: Future<Output = Result<()>> + Send + 'static>(read: impl FnOnce(ChangeSender) -> F) -> Self {
        let (sender, batches) = channel(8);
        let reading = read(ChangeSender(sender.clone()));
        let task = SpawnedTask::spawn(async move {
            // A reader that has gone needs no answer.
            let _ = sender.send(reading.await.map(|()| None)).await;
        });
        Self { batches, has_ended: false, _task: task }
    }

    /// `None` if nothing is ready, or after the end. With `waits` it blocks.
    pub fn next(&mut self, waits: bool) -> Result<Option<ChangeBatch>> {
        let next = if waits {
            self.batches.blocking_recv().ok_or(TryRecvError::Disconnected)
        } else {
            self.batches.try_recv()
        };
        match next {
            Ok(batch) => {
                self.has_ended = !matches!(batch, Ok(Some(_)));
                batch
            }
            Err(TryRecvError::Disconnected) if !self.has_ended => {
                Err(SqlError::internal("the reader of a change stream has crashed"))
            }
            Err(_) => Ok(None),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }
}
