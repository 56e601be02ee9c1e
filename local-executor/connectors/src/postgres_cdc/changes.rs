//! The task that reads Postgres for a job or a query: first the snapshot, and then the slot.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hopgate_formats::RowKind;
use hopgate_types::{Result, SqlError, SqlState};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::PostgresCdc;
use super::client::{PostgresClient, TO_ANSWER, identifier, values_of};
use super::pgoutput::{self, ReplicationMessage, Tuple, TupleValue, parse_position};
use super::rows::TextRows;
use super::table::{PostgresColumn, PostgresTable, altered, lacks_old_rows};
use crate::change_stream::{ANEW, ChangeSender, quarter_of, stop};
use crate::{ChangeBatch, ChangePosition, FollowRequest};

const STATUS_INTERVAL: Duration = Duration::from_millis(500);
/// How often the catalog is read for what the log does not show, such as a table that has been dropped.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// A commit reads the clock a moment before it reaches the log. These seconds are far more than that moment.
const COMMIT_SECONDS: i64 = 5;

/// A position in the log, which jobs store as a [`ChangePosition`]. This is a stored format: a new field needs a
/// default.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct WalPosition {
    /// The server's system identifier.
    server: String,
    /// Every transaction that commits before this has been delivered.
    lsn: u64,
    /// How many rows of the next transaction have been delivered.
    given: u64,
    is_in_snapshot: bool,
    had_snapshot: bool,
    quarter: Option<i64>,
    table: PostgresTable,
}

struct SlotReader {
    source: Arc<PostgresCdc>,
    request: FollowRequest,
    sender: ChangeSender,
    /// An ordinary connection, for the catalog.
    catalog: PostgresClient,
    rows: TextRows,
    position: WalPosition,
    /// The source's column for each one that is read, and its place in the log's rows.
    columns: Vec<PostgresColumn>,
    places: Vec<usize>,
    /// How many rows the open transaction has had, if one is open.
    seen: Option<u64>,
    /// A position, and a time in seconds before which nothing commits after it.
    quiet_until: (u64, i64),
}

pub(super) async fn run(source: Arc<PostgresCdc>, request: FollowRequest, sender: ChangeSender) -> Result<()> {
    let resumed = request.from.as_ref().map(ChangePosition::for_connector::<WalPosition>).transpose()?;
    if resumed.is_some() && !request.is_endless {
        return Ok(());
    }
    let (catalog, rows) = (source.server.connect(false).await?, TextRows::new(request.schema.clone()));
    let (position, columns, places, seen, quiet_until) = Default::default();
    let mut reader =
        SlotReader { source, request, sender, catalog, rows, position, columns, places, seen, quiet_until };
    if !reader.request.is_endless {
        let mut client = reader.source.server.connect(false).await?;
        reader.describe().await?;
        return reader.snapshot(&mut client).await;
    }
    reader.check_server().await?;
    let mut client = reader.source.server.connect(true).await?;
    let [server] = client.one("IDENTIFY_SYSTEM").await?;
    let slot = match resumed {
        Some(position) => reader.resume(position, &server).await?,
        None => reader.begin(&mut client, server).await?,
    };
    reader.source.slot.start(&mut client, &slot, reader.position.lsn).await?;
    reader.send().await?;
    reader.follow(&mut client).await
}

impl SlotReader {
    async fn check_server(&mut self) -> Result<()> {
        let [level] = self.catalog.one("SHOW wal_level").await?;
        if level == "logical" {
            Ok(())
        } else {
            Err(stop(
                format!("the source's wal_level is {level}"),
                "Run ALTER SYSTEM SET wal_level = logical there, and restart it.",
            ))
        }
    }

    async fn describe(&mut self) -> Result<()> {
        self.position.table =
            PostgresTable::describe(&mut self.catalog, &self.source.table, self.request.is_endless).await?;
        self.position.quarter = quarter_of(self.clock().await?);
        self.find_columns()
    }

    fn find_columns(&mut self) -> Result<()> {
        self.columns = self
            .position
            .table
            .columns_for(self.request.schema.fields())
            .map_err(|error| error.within(&self.source.table))?;
        Ok(())
    }

    async fn clock(&mut self) -> Result<i64> {
        let [seconds] = self.catalog.one("SELECT floor(extract(epoch FROM clock_timestamp()))::bigint").await?;
        seconds.parse().map_err(SqlError::internal)
    }

    /// Creates the slot, and sends the snapshot at its position. Returns the slot's name.
    async fn begin(&mut self, client: &mut PostgresClient, server: String) -> Result<String> {
        let source = self.source.clone();
        self.describe().await?;
        if let Some(job) = &self.request.job {
            source.slot.claim(&mut self.catalog, job, &source.table).await?;
        }
        let created = async {
            source.slot.publish(&mut self.catalog, &source.table).await?;
            self.check_table().await?;
            client.execute("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ").await?;
            source.slot.create(client, self.request.job.is_some()).await
        }
        .await;
        // After a lost connection the slot may exist. After a refusal another job may come to have it.
        if let (Err(error), Some(job)) = (&created, &self.request.job)
            && error.state != SqlState::IoError
        {
            source.slot.disclaim(job).await?;
        }
        let (slot, lsn) = created?;
        (self.position.server, self.position.lsn, self.position.quarter) =
            (server, lsn, quarter_of(self.clock().await?));
        if source.has_snapshot {
            // This takes a lock. A table that was rewritten before would look empty to the snapshot.
            client.execute(&format!("SELECT FROM {} LIMIT 0", source.table)).await?;
            let sql = format!(
                "SELECT relfilenode = pg_catalog.pg_relation_filenode(oid) FROM pg_catalog.pg_class WHERE oid = {}",
                self.position.table.id
            );
            if client.one(&sql).await? != ["t"] {
                return Err(
                    SqlState::SerializationFailure.error("the source table was rewritten while its snapshot began")
                );
            }
            self.snapshot(client).await?;
        }
        client.execute("COMMIT").await.map(|()| slot)
    }

    async fn resume(&mut self, position: WalPosition, server: &str) -> Result<String> {
        if position.server != server {
            return Err(stop(
                format!("position_lost: the job has read the server {}, and this is {server}", position.server),
                ANEW,
            ));
        }
        self.position = position;
        // A job's new query may read a column that has been added since its last checkpoint.
        self.check_table().await?;
        self.find_columns()?;
        self.check_table().await?;
        self.source.slot.check_holds(&mut self.catalog, self.position.lsn).await
    }

    async fn check_table(&mut self) -> Result<()> {
        let table = PostgresTable::describe(&mut self.catalog, &self.source.table, true).await?;
        table.check_continues(&mut self.position.table, &self.columns)?;
        self.source.slot.check_published(&mut self.catalog, table.id, &self.columns).await
    }

    async fn snapshot(&mut self, client: &mut PostgresClient) -> Result<()> {
        let names: Vec<_> = self.columns.iter().map(|it| identifier(&it.name)).collect();
        client.start_query(&format!("SELECT {} FROM {}", names.join(", "), self.source.table)).await?;
        (self.position.is_in_snapshot, self.position.had_snapshot) = (true, true);
        let mut row = client.next_row().await?;
        self.send().await?;
        while let Some(values) = row {
            self.rows.push(RowKind::Insert, values_of(&values)?)?;
            if self.rows.is_full() {
                self.send().await?;
            }
            row = client.next_row().await?;
        }
        self.position.is_in_snapshot = false;
        self.send().await
    }

    async fn send(&mut self) -> Result<()> {
        let (batch, changes) = self.rows.take().map_err(|error| error.within(&self.source.table))?;
        self.sender
            .send(ChangeBatch { batch, changes, position: ChangePosition::from_connector(&self.position)? })
            .await
    }

    async fn follow(&mut self, client: &mut PostgresClient) -> Result<()> {
        let [mut heard, mut told, mut checked] = [Instant::now(); 3];
        let mut sent = (self.position.lsn, self.position.quarter);
        loop {
            if let Ok(message) = timeout(STATUS_INTERVAL, client.next_copy_data()).await {
                self.apply(pgoutput::parse(&message?)?).await?;
                heard = Instant::now();
            } else if heard.elapsed() > TO_ANSWER {
                return Err(self.source.server.failure(None, "it does not answer"));
            }
            let is_due = told.elapsed() >= STATUS_INTERVAL;
            let has_moved = is_due && sent != (self.position.lsn, self.position.quarter);
            if self.rows.is_full() || self.seen.is_none() && (has_moved || !self.rows.is_empty() && !client.is_ready())
            {
                self.send().await?;
                sent = (self.position.lsn, self.position.quarter);
            }
            if is_due {
                let checkpointed = self.request.checkpointed.borrow().clone();
                let flushed =
                    checkpointed.map(|it| it.for_connector::<WalPosition>()).transpose()?.map_or(0, |it| it.lsn);
                client.send_status(self.position.lsn, flushed).await?;
                told = Instant::now();
            }
            if checked.elapsed() >= CHECK_INTERVAL {
                self.check_table().await?;
                if self.quiet_until.0 <= self.position.lsn {
                    let (seconds, [end]) =
                        (self.clock().await?, self.catalog.one("SELECT pg_catalog.pg_current_wal_flush_lsn()").await?);
                    self.quiet_until = (parse_position(&end)?, seconds - COMMIT_SECONDS);
                }
                checked = Instant::now();
            }
        }
    }

    /// Advances the position's time, which applies to all rows of a batch. It never goes back.
    async fn reach(&mut self, seconds: i64) -> Result<()> {
        if self.position.quarter < quarter_of(seconds) {
            self.send().await?;
            self.position.quarter = quarter_of(seconds);
        }
        Ok(())
    }

    async fn apply(&mut self, message: ReplicationMessage<'_>) -> Result<()> {
        let own = self.position.table.id;
        match message {
            ReplicationMessage::Keepalive(lsn) if self.seen.is_none() && self.position.given == 0 => {
                self.position.lsn = self.position.lsn.max(lsn);
                if self.quiet_until.0 <= self.position.lsn {
                    self.reach(self.quiet_until.1).await?;
                }
            }
            ReplicationMessage::Begin(seconds) => {
                self.seen = Some(0);
                if self.position.given == 0 {
                    self.reach(seconds).await?;
                }
            }
            // Before Postgres 15, the transactions of other tables come too, with no changes.
            ReplicationMessage::Commit(lsn) if self.seen.take() >= Some(self.position.given) => {
                let was_torn = self.position.given as usize > self.rows.len();
                (self.position.lsn, self.position.given) = (lsn, 0);
                if was_torn {
                    self.send().await?;
                }
            }
            ReplicationMessage::Relation { table, columns } if table == own => {
                self.check_table().await?;
                let place = |own: &PostgresColumn| {
                    let fits = |(name, type_id, modifier): &(String, u32, i32)| {
                        *name == own.name && own.keeps_text_as(*type_id, *modifier)
                    };
                    columns.iter().position(fits).ok_or_else(|| altered(&own.name))
                };
                self.places = self.columns.iter().map(place).collect::<Result<_>>()?;
            }
            ReplicationMessage::Change { table, removes, old, new } if table == own => {
                if removes && old.is_none() {
                    return Err(lacks_old_rows(&self.source.table)
                        .with_detail(format!("A change has been logged without it. {ANEW}")));
                }
                self.change(old, new)?;
            }
            ReplicationMessage::Truncate(tables) if tables.contains(&own) => {
                return Err(stop("the source table was truncated", ANEW));
            }
            _ => {}
        }
        Ok(())
    }

    fn change(&mut self, old: Option<Tuple<'_>>, new: Option<Tuple<'_>>) -> Result<()> {
        let changes = match (&old, &new) {
            (Some(old), Some(new)) => vec![(RowKind::Before, old), (RowKind::After, new)],
            (Some(old), None) => vec![(RowKind::Delete, old)],
            (None, new) => new.iter().map(|new| (RowKind::Insert, new)).collect(),
        };
        for (change, tuple) in changes {
            let seen = self.seen.insert(self.seen.unwrap_or(0) + 1);
            // A job that resumes within a transaction is sent all of that again.
            if *seen > self.position.given {
                self.position.given = *seen;
                let values = self.places.iter().map(|place| {
                    let value = match tuple.get(*place) {
                        Some(TupleValue::Unchanged) => old.as_ref().and_then(|old| old.get(*place)),
                        value => value,
                    };
                    match value {
                        Some(TupleValue::Null) => Ok(None),
                        Some(TupleValue::Text(text)) => Ok(Some(*text)),
                        Some(TupleValue::Unchanged) | None => Err(lacks_old_rows(&self.source.table)),
                    }
                });
                self.rows.push(change, values.collect::<Result<_>>()?)?;
            }
        }
        Ok(())
    }
}
