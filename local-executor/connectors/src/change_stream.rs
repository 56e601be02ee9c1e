//! Change data capture: a source that yields a snapshot of a table and then its changes, from a database's log.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::runtime::SpawnedTask;
use datafusion::logical_expr::Expr;
use hopgate_formats::RowKind;
use hopgate_types::time::{Nanos, SECOND};
use hopgate_types::{Result, SqlError, SqlState};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::sync::watch;

use crate::connector::Connector;
use crate::splits::{SplitReader, lazily};
use crate::{Chunk, ConnectorMemo, Morsels, Split};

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

    /// Fails for a position within a snapshot, whose other rows can no longer be had.
    pub(crate) fn check_resumable(&self) -> Result<()> {
        let cause = "the job's state filled its memory, and the job was then stopped, in the middle of its snapshot";
        if self.is_in_snapshot { Err(stop(cause, ANEW)) } else { Ok(()) }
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

/// What a reader asks of a change stream.
pub struct FollowRequest {
    pub schema: SchemaRef,
    /// Where to go on. With `None` the table's options say where to begin.
    pub from: Option<ChangePosition>,
    /// Whether the changes after the snapshot are wanted.
    pub is_endless: bool,
    /// Where a job keeps what its sources must remember. `None` for a reader that never resumes.
    pub job: Option<ConnectorMemo>,
    /// The last position that the reader will never go back from. The source may forget the changes before it.
    pub checkpointed: watch::Receiver<Option<ChangePosition>>,
}

/// A quarter of an hour, in seconds. In every time zone, a day begins at a multiple of it.
const QUARTER: i64 = 900;

/// The quarter of an hour that a time in seconds lies in, as [`ChangePosition`] has it.
pub(crate) fn quarter_of(seconds: i64) -> Option<i64> {
    Some(seconds - seconds % QUARTER)
}

pub(crate) const ANEW: &str = "Drop the job, empty its table, and start it anew.";

/// The error for a change stream that cannot go on.
pub(crate) fn stop(cause: impl Into<String>, cure: impl Into<String>) -> SqlError {
    SqlState::ObjectNotInPrerequisiteState.error(cause).with_hint(cure)
}

/// Reads a change stream's snapshot for a batch query, as one split.
pub(crate) struct SnapshotReader(Arc<dyn Connector>);

impl SnapshotReader {
    pub(crate) fn probe(source: Arc<dyn Connector>, table: &str) -> (Vec<Split>, Arc<dyn SplitReader>) {
        let (name, stamp) = (format!("table {table}"), uuid::Uuid::new_v4().to_string());
        (vec![Split::whole(name.into(), stamp.into(), 100_000)], Arc::new(Self(source)))
    }
}

impl SplitReader for SnapshotReader {
    fn read(self: Arc<Self>, splits: Vec<Split>, schema: SchemaRef, _: &[Expr]) -> Result<Morsels> {
        Ok(Box::new(splits.into_iter().map(move |Split { key, .. }| {
            let (source, schema) = (self.0.clone(), schema.clone());
            lazily(move || {
                let mut stream = source.follow(FollowRequest {
                    schema,
                    from: None,
                    is_endless: false,
                    job: None,
                    checkpointed: watch::channel(None).1,
                })?;
                let batches = std::iter::from_fn(move || stream.next(true).transpose());
                Ok(batches.map(move |changes| Ok(Chunk::of(changes?.batch, key.clone(), 0..1))))
            })
        })))
    }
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
