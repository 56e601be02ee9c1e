//! The task that reads for a job, and the pieces in which it hands over rows and positions.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::runtime::SpawnedTask;
use hopgate_exec::BATCH_ROWS;
use hopgate_types::time::{Nanos, SECOND, Zone};
use hopgate_types::{Result, SqlError, SqlState};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::mpsc::{Receiver, Sender, channel};

use super::server::{ANEW, stop};
use super::values::{Builder, Column};
use super::{Cdc, Start};
use crate::Change;
use crate::columns::{batch, conform_batch, missing};

/// In every zone, a day begins at a multiple of so many seconds.
const QUARTER: i64 = 900;

/// This is a stored format: a new field needs a default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogPosition {
    pub(super) server: String,
    pub(super) file: String,
    /// When that file was begun, which tells it from a later one of its name.
    pub(super) created: Option<u32>,
    /// Where the next transaction begins.
    pub(super) offset: u64,
    /// So many rows of that have been given.
    pub(super) given: u64,
    pub(super) is_in_snapshot: bool,
    pub(super) had_snapshot: bool,
    /// The quarter of an hour that the source's clock has reached, in seconds.
    pub(super) quarter: Option<i64>,
    /// All that the table has here.
    pub(super) columns: Arc<Vec<Column>>,
    /// The server's, when the job began. A row must be taken back with the times that it was given with.
    #[serde(default)]
    zone: Option<Arc<str>>,
}

impl LogPosition {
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
pub struct Changed {
    pub batch: RecordBatch,
    pub changes: Vec<Change>,
    pub position: LogPosition,
}

pub struct LogFeed {
    pieces: Receiver<Result<Option<Changed>>>,
    has_ended: bool,
    _task: SpawnedTask<()>,
}

impl LogFeed {
    pub(super) fn start(table: Arc<Cdc>, schema: SchemaRef, from: Option<LogPosition>, is_endless: bool) -> Self {
        let (sender, pieces) = channel(8);
        let work = async move {
            let (builders, changes, position) = Default::default();
            let mut out =
                Output { table, schema, zone: Ok(Zone::default()), builders, changes, bytes: 0, position, sender };
            let outcome = out.run(from, is_endless).await;
            // A reader that has gone needs no answer.
            let _ = out.sender.send(outcome.map(|()| None)).await;
        };
        Self { pieces, has_ended: false, _task: SpawnedTask::spawn(work) }
    }

    /// None if nothing is ready, or after the end. With `waits` it blocks.
    pub fn next(&mut self, waits: bool) -> Result<Option<Changed>> {
        let next =
            if waits { self.pieces.blocking_recv().ok_or(TryRecvError::Disconnected) } else { self.pieces.try_recv() };
        match next {
            Ok(piece) => {
                self.has_ended = !matches!(piece, Ok(Some(_)));
                piece
            }
            Err(TryRecvError::Disconnected) if !self.has_ended => {
                Err(SqlError::internal("a reader of MySQL has crashed"))
            }
            Err(_) => Ok(None),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }
}

/// The next piece, while it is being filled.
pub(super) struct Output {
    pub(super) table: Arc<Cdc>,
    schema: SchemaRef,
    zone: Result<Zone>,
    /// Each with its place among the table's columns.
    pub(super) builders: Vec<(usize, Builder)>,
    pub(super) changes: Vec<Change>,
    pub(super) bytes: usize,
    pub(super) position: LogPosition,
    sender: Sender<Result<Option<Changed>>>,
}

impl Output {
    async fn run(&mut self, from: Option<LogPosition>, is_endless: bool) -> Result<()> {
        let table = self.table.clone();
        let server = &table.server;
        if from.as_ref().is_some_and(|it| it.is_in_snapshot) {
            return Err(stop(
                "the job's state filled its memory, and the job was then stopped, in the middle of its snapshot",
                ANEW,
            ));
        }
        let mut connection = server.connect().await?;
        self.zone = match (&table.zone, from.as_ref().and_then(|it| it.zone.as_deref())) {
            (Some(given), _) => Ok(given.clone()),
            (None, Some(kept)) => Zone::parse(kept),
            (None, None) => match server.within(30, crate::mysql::zone(&mut connection)).await? {
                Ok(zone) if from.is_some() && zone != Zone::default() => Err(stop(
                    format!("the job has taken the server's times for UTC, and its zone is {}", zone.name()),
                    format!("{ANEW} To go on as before, set 'server-time-zone' = 'UTC'."),
                )),
                found => found,
            },
        };
        if !is_endless {
            return if from.is_some() { Ok(()) } else { self.snapshot(connection, false).await };
        }
        let id = server.check_log(&mut connection).await?;
        let end = server.end_of_log(&mut connection).await?;
        if let Some(position) = from {
            if position.server != id {
                let cause =
                    format!("position_lost: the job has read the server with id {}, and this is {id}", position.server);
                return Err(stop(cause, ANEW));
            }
            // What has become of a table that is gone, the log will tell.
            if !server.columns(&mut connection).await?.is_empty() {
                server.check_keys(&mut connection).await?;
            }
            drop(connection);
            self.position = position;
            self.set_columns(self.position.columns.clone())?;
        } else {
            self.position.zone = self.zone.as_ref().ok().map(|it| it.name().clone());
            server.check_table(&mut connection).await?;
            self.position.server = id;
            (self.position.file, self.position.offset) = match table.start.clone() {
                Start::At(file, offset) => (file, offset),
                Start::Earliest => {
                    let files = server.ask::<mysql_async::Row>(&mut connection, "SHOW BINARY LOGS").await?;
                    (files.first().and_then(|it| it.get_opt(0)?.ok()).unwrap_or(end.0), 4)
                }
                Start::Latest | Start::Snapshot => end,
            };
            match table.start {
                Start::Snapshot => {
                    drop(connection);
                    self.snapshot(server.connect().await?, true).await?
                }
                _ => {
                    self.set_columns(server.columns(&mut { connection }).await?.into())?;
                    self.check_unaltered().await?
                }
            }
        }
        self.follow().await
    }

    /// No rows may be waiting.
    pub(super) fn set_columns(&mut self, columns: Arc<Vec<Column>>) -> Result<()> {
        let builders = self.schema.fields().iter().map(|field| {
            let place = columns.iter().position(|column| column.name == field.name().to_lowercase());
            let place = place.ok_or_else(|| missing(field.name(), columns.iter().map(|it| &it.name)))?;
            Ok((place, Builder::new(field, &columns[place], &self.zone)?))
        });
        self.builders = builders.collect::<Result<_>>().map_err(|error| error.within(self.table.server.quoted()))?;
        self.position.columns = columns;
        Ok(())
    }

    pub(super) fn is_full(&self) -> bool {
        self.changes.len() >= BATCH_ROWS || self.bytes >= 4 << 20
    }

    /// Whether this time is in a later quarter.
    pub(super) fn is_before(&self, seconds: i64) -> bool {
        self.position.quarter < Some(seconds - seconds % QUARTER)
    }

    /// The rows from here on are of this time. It never goes back.
    pub(super) fn reach(&mut self, seconds: i64) {
        self.position.quarter = self.position.quarter.max(Some(seconds - seconds % QUARTER));
    }

    pub(super) async fn send(&mut self) -> Result<()> {
        let (columns, changes) = (
            self.builders.iter_mut().map(|(_, it)| (it.field.name().clone(), it.finish())),
            std::mem::take(&mut self.changes),
        );
        let batch = conform_batch(&batch(columns, changes.len())?, &self.schema)
            .map_err(|error| error.within(self.table.server.quoted()))?;
        self.bytes = 0;
        let piece = Changed { batch, changes, position: self.position.clone() };
        self.sender.send(Ok(Some(piece))).await.map_err(|_| SqlState::QueryCanceled.error("the reader has gone"))
    }
}
