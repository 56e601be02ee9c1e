//! The task that reads MySQL for a job, and the batches in which it hands over rows and positions.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use hopgate_exec::BATCH_ROWS;
use hopgate_formats::{RowKind, batch, conform_batch, missing};
use hopgate_types::Result;
use hopgate_types::time::Zone;
use serde::{Deserialize, Serialize};

use super::values::{MysqlColumn, MysqlColumnBuilder};
use super::{BinlogStart, MysqlCdc};
use crate::change_stream::{ANEW, ChangeSender, quarter_of, stop};
use crate::{ChangeBatch, ChangePosition, ChangeStream};

/// A position in the binlog, which jobs store as a [`ChangePosition`]. This is a stored format: a new field needs a
/// default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct BinlogPosition {
    pub(super) server: String,
    pub(super) file: String,
    /// When `file` was created, which distinguishes it from a later file of the same name.
    pub(super) created: Option<u32>,
    /// Where the next transaction begins.
    pub(super) offset: u64,
    /// How many rows of that transaction have been delivered.
    pub(super) given: u64,
    pub(super) is_in_snapshot: bool,
    pub(super) had_snapshot: bool,
    /// The source's time in seconds since 1970, rounded down to a quarter of an hour.
    pub(super) quarter: Option<i64>,
    /// All of the table's columns at this position.
    pub(super) columns: Arc<Vec<MysqlColumn>>,
    /// The server's time zone when the job began. A row must be retracted with the same times that it was added with.
    #[serde(default)]
    zone: Option<Arc<str>>,
}

pub(super) fn start(
    table: Arc<MysqlCdc>,
    schema: SchemaRef,
    from: Option<BinlogPosition>,
    is_endless: bool,
) -> ChangeStream {
    ChangeStream::spawn(|sender| async move {
        let (builders, changes, position) = Default::default();
        let mut out =
            ChangeBuffer { table, schema, zone: Ok(Zone::default()), builders, changes, bytes: 0, position, sender };
        out.run(from, is_endless).await
    })
}

/// The next batch of changes, while it is being filled.
pub(super) struct ChangeBuffer {
    pub(super) table: Arc<MysqlCdc>,
    schema: SchemaRef,
    zone: Result<Zone>,
    /// A builder for each column that is read, with that column's index in the table.
    pub(super) builders: Vec<(usize, MysqlColumnBuilder)>,
    pub(super) changes: Vec<RowKind>,
    pub(super) bytes: usize,
    pub(super) position: BinlogPosition,
    sender: ChangeSender,
}

impl ChangeBuffer {
    async fn run(&mut self, from: Option<BinlogPosition>, is_endless: bool) -> Result<()> {
        let table = self.table.clone();
        let server = &table.server;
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
            // If the table is gone, the log will tell what became of it.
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
                BinlogStart::At(file, offset) => (file, offset),
                BinlogStart::Earliest => {
                    let files = server.ask::<mysql_async::Row>(&mut connection, "SHOW BINARY LOGS").await?;
                    (files.first().and_then(|it| it.get_opt(0)?.ok()).unwrap_or(end.0), 4)
                }
                BinlogStart::Latest | BinlogStart::Snapshot => end,
            };
            match table.start {
                BinlogStart::Snapshot => {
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

    /// Switches to a new list of the table's columns. No rows may be buffered.
    pub(super) fn set_columns(&mut self, columns: Arc<Vec<MysqlColumn>>) -> Result<()> {
        let builders = self.schema.fields().iter().map(|field| {
            let place = columns.iter().position(|column| column.name == field.name().to_lowercase());
            let place = place.ok_or_else(|| missing(field.name(), columns.iter().map(|it| &it.name)))?;
            Ok((place, MysqlColumnBuilder::new(field, &columns[place], &self.zone)?))
        });
        self.builders = builders.collect::<Result<_>>().map_err(|error| error.within(self.table.server.quoted()))?;
        self.position.columns = columns;
        Ok(())
    }

    pub(super) fn is_full(&self) -> bool {
        self.changes.len() >= BATCH_ROWS || self.bytes >= 4 << 20
    }

    /// Whether the position's quarter of an hour is before that of `seconds`.
    pub(super) fn is_before(&self, seconds: i64) -> bool {
        self.position.quarter < quarter_of(seconds)
    }

    /// Advances the position's time, which applies to the rows from here on. It never goes back.
    pub(super) fn reach(&mut self, seconds: i64) {
        self.position.quarter = self.position.quarter.max(quarter_of(seconds));
    }

    pub(super) async fn send(&mut self) -> Result<()> {
        let (columns, changes) = (
            self.builders.iter_mut().map(|(_, it)| (it.field.name().clone(), it.finish())),
            std::mem::take(&mut self.changes),
        );
        let batch = conform_batch(&batch(columns, changes.len())?, &self.schema)
            .map_err(|error| error.within(self.table.server.quoted()))?;
        self.bytes = 0;
        self.sender
            .send(ChangeBatch { batch, changes, position: ChangePosition::from_connector(&self.position)? })
            .await
    }
}
