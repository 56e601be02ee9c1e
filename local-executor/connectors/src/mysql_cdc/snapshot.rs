//! Reads the whole table as it is at one place in the binlog.
//!
//! MariaDB tells that place itself. On MySQL, a second connection holds off the table's writers for the moment that it
//! takes to begin the snapshot and to ask where the log ends.

use std::collections::BTreeMap;

use hopgate_sql::Result;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};

use super::feed::Output;
use crate::Change;

impl Output {
    /// With `is_followed`, the position becomes that of the snapshot.
    pub(super) async fn snapshot(&mut self, mut connection: Conn, is_followed: bool) -> Result<()> {
        const STATUS: &str = "SHOW STATUS LIKE 'binlog_snapshot_%'";
        let (table, connection) = (self.table.clone(), &mut connection);
        let (server, name) = (&table.server, table.server.quoted());
        let mut holder = None;
        if is_followed && server.ask::<Row>(connection, STATUS).await?.is_empty() {
            let locking =
                server.ask::<Row>(holder.insert(server.connect().await?), &format!("LOCK TABLES {name} READ")).await;
            locking.map_err(|error| error.with_hint("On MySQL, a snapshot needs the privilege LOCK TABLES."))?;
        }
        server.ask::<Row>(connection, "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ").await?;
        server.ask::<Row>(connection, "START TRANSACTION WITH CONSISTENT SNAPSHOT").await?;
        self.reach(server.time(connection).await?);
        if let Some(mut holder) = holder {
            (self.position.file, self.position.offset) = server.end_of_log(&mut holder).await?;
            server.ask::<Row>(&mut holder, "UNLOCK TABLES").await?;
        } else if is_followed {
            let status = server.ask::<(String, String)>(connection, STATUS).await?;
            let mut status: BTreeMap<_, _> =
                status.into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect();
            let offset = status.get("binlog_snapshot_position").and_then(|it| it.parse().ok());
            (self.position.file, self.position.offset) =
                status.remove("binlog_snapshot_file").zip(offset).ok_or_else(|| {
                    hopgate_sql::SqlState::DataException.error("the source server does not say where its snapshot is")
                })?;
        }
        // From here on, nobody can alter it.
        server.ask::<Row>(connection, &format!("SELECT 1 FROM {name} LIMIT 0")).await?;
        self.set_columns(server.columns(connection).await?.into())?;
        (self.position.is_in_snapshot, self.position.had_snapshot) = (true, true);
        self.send().await?;

        let columns: Vec<_> = self.builders.iter().map(|(_, it)| it.selection()).chain(["1".into()]).collect();
        let sql = format!("SELECT {} FROM {name}", columns.join(", "));
        // Only the binary protocol gives all the digits of a FLOAT.
        let mut rows = server.within(60, connection.exec_iter(sql, ())).await?;
        while let Some(row) = server.within(60, rows.next()).await? {
            for ((_, builder), value) in self.builders.iter_mut().zip(row.unwrap()) {
                self.bytes += builder.push(&value, None)?;
            }
            self.changes.push(Change::Insert);
            if self.is_full() {
                self.send().await?;
            }
        }
        self.position.is_in_snapshot = false;
        self.send().await
    }
}
