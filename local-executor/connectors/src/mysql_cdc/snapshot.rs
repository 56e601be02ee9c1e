//! Reads the whole table as of one position in the binlog.
//!
//! MariaDB reports that position itself. On MySQL the snapshot is rolled forward to a known position by its
//! [`Overlap`].

use std::collections::BTreeMap;
use std::time::Duration;

use hopgate_formats::RowKind;
use hopgate_types::{Result, SqlState};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};

use super::changes::ChangeBuffer;
use super::overlap::Overlap;
use super::values::MysqlColumnBuilder;

const STATUS: &str = "SHOW STATUS LIKE 'binlog_snapshot_%'";
/// MySQL logs a transaction a moment before its rows become visible. This wait is far longer than that moment.
const COMMIT_TIME: Duration = Duration::from_secs(1);

impl ChangeBuffer {
    async fn begin(&mut self, connection: &mut Conn) -> Result<()> {
        let table = self.table.clone();
        let server = &table.server;
        server.ask::<Row>(connection, "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ").await?;
        server.ask::<Row>(connection, "START TRANSACTION WITH CONSISTENT SNAPSHOT").await?;
        self.reach(server.time(connection).await?);
        // This takes a metadata lock, so that nobody can alter the table from here on.
        server.ask::<Row>(connection, &format!("SELECT 1 FROM {} LIMIT 0", server.quoted())).await?;
        self.set_columns(server.columns(connection).await?.into())
    }

    async fn begin_on_mariadb(&mut self, connection: &mut Conn) -> Result<()> {
        self.begin(connection).await?;
        let status = self.table.server.ask::<(String, String)>(connection, STATUS).await?;
        let mut status: BTreeMap<_, _> = status.into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect();
        let offset = status.get("binlog_snapshot_position").and_then(|it| it.parse().ok());
        let unknown = || SqlState::DataException.error("the source server does not say where its snapshot is");
        (self.position.file, self.position.offset) =
            status.remove("binlog_snapshot_file").zip(offset).ok_or_else(unknown)?;
        Ok(())
    }

    /// Waits until every logged transaction is visible, including any held back by the group commit delay or by
    /// semi-synchronous replication.
    async fn await_commits(&self, connection: &mut Conn) -> Result<()> {
        let server = &self.table.server;
        let mut read = async |kind: &str, names: &[&str]| -> Result<u64> {
            Ok(server.globals(connection, kind, names).await?.iter().filter_map(|it| it.parse::<u64>().ok()).sum())
        };
        let delay = read("VARIABLES", &["binlog_group_commit_sync_delay"]).await?;
        tokio::time::sleep(COMMIT_TIME + 2 * Duration::from_micros(delay)).await;
        let waits = ["Rpl_semi_sync_source_wait_sessions", "Rpl_semi_sync_master_wait_sessions"];
        let ended = ["Rpl_semi_sync_source_tx_waits", "Rpl_semi_sync_master_tx_waits"];
        let before = read("STATUS", &ended).await?;
        for tries in 0..300 {
            if read("STATUS", &waits).await? == 0 || read("STATUS", &ended).await? > before + 2 {
                tokio::time::sleep(COMMIT_TIME * tries.min(1)).await;
                return Ok(());
            }
            tokio::time::sleep(COMMIT_TIME / 10).await;
        }
        Err(SqlState::IoError.error("the source server's commits are waiting for a replica"))
    }

    async fn begin_on_mysql(&mut self, connection: &mut Conn) -> Result<Overlap> {
        let table = self.table.clone();
        let server = &table.server;
        (self.position.file, self.position.offset) = server.end_of_log(connection).await?;
        self.await_commits(connection).await?;
        self.begin(connection).await?;
        let (mut end, key) = (server.end_of_log(connection).await?, server.key(connection).await?);
        let columns = self.position.columns.iter().enumerate().filter(|(_, it)| key.contains(&it.name));
        let key = columns
            .map(|(place, column)| Some((place, MysqlColumnBuilder::of_key(column).ok()?)))
            .collect::<Option<_>>();
        let overlap = self.overlap(Overlap::new(key.unwrap_or_default()), &end).await?;
        if overlap.is_none() {
            // Equal rows cannot be told apart, so a second connection holds off the table's writers for a moment.
            server.ask::<Row>(connection, "ROLLBACK").await?;
            let mut holder = server.connect().await?;
            server.ask::<Row>(&mut holder, &format!("LOCK TABLES {} READ", server.quoted())).await.map_err(|error| {
                error.with_hint("The table keeps changing, and has no key of types that can be read, so its snapshot takes LOCK TABLES. Grant that, and let its writers pause.")
            })?;
            self.begin(connection).await?;
            end = server.end_of_log(&mut holder).await?;
            server.ask::<Row>(&mut holder, "UNLOCK TABLES").await?;
        }
        (self.position.file, self.position.offset) = end;
        Ok(overlap.unwrap_or_default())
    }

    async fn push(&mut self, values: impl Iterator<Item = (mysql_async::Value, Option<u32>)>) -> Result<()> {
        for ((_, builder), (value, bits)) in self.builders.iter_mut().zip(values) {
            self.bytes += builder.push(&value, bits)?;
        }
        self.changes.push(RowKind::Insert);
        if self.is_full() { self.send().await } else { Ok(()) }
    }

    /// Sends all of the table's rows. With `is_followed`, it also sets the position to the snapshot's.
    pub(super) async fn snapshot(&mut self, mut connection: Conn, is_followed: bool) -> Result<()> {
        let (table, connection) = (self.table.clone(), &mut connection);
        let (server, mut overlap) = (&table.server, Overlap::default());
        match is_followed {
            false => self.begin(connection).await?,
            true if server.ask::<Row>(connection, STATUS).await?.is_empty() => {
                overlap = self.begin_on_mysql(connection).await?
            }
            true => self.begin_on_mariadb(connection).await?,
        }
        (self.position.is_in_snapshot, self.position.had_snapshot) = (true, true);
        self.send().await?;

        let (key, width) = (overlap.key.iter().filter(|_| !overlap.rows.is_empty()), self.builders.len());
        let columns: Vec<_> =
            self.builders.iter().chain(key).map(|(_, it)| it.selection()).chain(["1".into()]).collect();
        let sql = format!("SELECT {} FROM {}", columns.join(", "), server.quoted());
        // Only the binary protocol gives all the digits of a FLOAT.
        let mut rows = server.within(60, connection.exec_iter(sql, ())).await?;
        while let Some(row) = server.within(60, rows.next()).await? {
            let values = row.unwrap();
            let key = || overlap.identity(|number, _| Ok((values[width + number].clone(), None)));
            if overlap.rows.is_empty() || !overlap.rows.contains_key(&key()?) {
                self.push(values.into_iter().map(|value| (value, None))).await?;
            }
        }
        for image in overlap.rows.into_values().flatten() {
            self.push(image.into_iter()).await?;
        }
        self.position.is_in_snapshot = false;
        self.send().await
    }
}
