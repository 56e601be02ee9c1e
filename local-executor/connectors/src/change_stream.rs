//! Change data capture: a source that yields a snapshot of a table and then its changes, from a database's log.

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
    /// How many rows of the current transaction have been delivered.
    given: u64,
    is_in_snapshot: bool,
    had_snapshot: bool,
    /// The source's time in seconds since 1970, rounded down to a quarter of an hour.
    quarter: Option<i64>,
    /// Whatever else the connector needs to resume from here. Only the connector reads it.
    #[serde(flatten)]
    connector: serde_json::Map<String, serde_json::Value>,
}

impl ChangePosition {
    /// Converts a connector's own position type, which must serialize this struct's named fields too.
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

    /// The source's time, to a quarter of an hour: that of the last commit, or a later time with no commit in between.
    pub fn time(&self) -> Option<Nanos> {
        self.quarter.map(|seconds| Nanos::from(seconds) * SECOND)
    }
}

/// Changed rows and the position after them. All their commits fall at that position's [`ChangePosition::time`].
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

/// The job's end of a change stream. Dropping it stops the task that reads the source.
pub struct ChangeStream {
    batches: Receiver<Result<Option<ChangeBatch>>>,
    has_ended: bool,
    _task: SpawnedTask<()>,
}

impl ChangeStream {
    /// Runs `read` as a task. The stream ends when `read` does, with its error if it fails.
    pub(crate) fn spawn<F: Future<Output = Result<()>> + Send + 'static>(read: impl FnOnce(ChangeSender) -> F) -> Self {
        let (sender, batches) = channel(8);
        let reading = read(ChangeSender(sender.clone()));
        let task = SpawnedTask::spawn(async move {
            // A reader that has gone needs no answer.
            let _ = sender.send(reading.await.map(|()| None)).await;
        });
        Self { batches, has_ended: false, _task: task }
    }

    /// The next batch, or `None` if none is ready or the stream has ended. With `waits` it blocks.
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
