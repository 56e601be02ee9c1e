//! The source server: connecting, querying its settings and the table's schema, and checking that its binlog is
//! complete.

use std::collections::BTreeMap;
use std::time::Duration;

use hopgate_formats::OptionReader;
use hopgate_types::{Result, SqlError, SqlState};
use mysql_async::binlog::events::TableMapEvent;
use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{Conn, OptsBuilder, Params, Row};
use tokio::time::timeout;

use super::statements::cascading_key;
use super::values::MysqlColumn;
use crate::change_stream::{ANEW, stop};
use crate::tls::DatabaseTls;

/// The hint for an error that a job cannot resume from.
pub(super) struct MysqlServer {
    host: String,
    port: u16,
    user: String,
    password: Option<String>,
    tls: DatabaseTls,
    pub(super) database: String,
    pub(super) table: String,
}

fn wrong_setting(name: &str, is: &str, needed: &str) -> SqlError {
    stop(format!("the source server has {name} = {is}"), format!("Set {name} = {needed} there, for all sessions."))
}

pub(super) fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

impl MysqlServer {
    pub(super) fn new(given: &OptionReader<'_>) -> Result<Self> {
        let text = |key| given.required(key).map(String::from);
        Ok(Self {
            host: text("hostname")?,
            port: given.number("port")?.unwrap_or(3306),
            user: text("username")?,
            password: given.get("password").map(String::from),
            tls: DatabaseTls::new(given, given.under("jdbc.properties."))?,
            database: text("database-name")?,
            table: text("table-name")?,
        })
    }

    pub(super) fn quoted(&self) -> String {
        format!("{}.{}", quote(&self.database), quote(&self.table))
    }

    /// Whether an event of the binlog is about the table.
    pub(super) fn is_mapped(&self, map: &TableMapEvent<'_>) -> bool {
        map.database_name() == *self.database && map.table_name() == *self.table
    }

    /// Converts a client error. A fault that may be transient becomes an I/O error, which a job retries.
    pub(super) fn failure(&self, error: &mysql_async::Error) -> SqlError {
        const CANNOT_READ_LOG: u16 = 1236;
        let message = format!("the database at {}:{} failed: {error}", self.host, self.port);
        match error {
            mysql_async::Error::Server(it) if it.code == CANNOT_READ_LOG && !it.message.contains("same server_") => {
                stop(
                    format!("position_lost: the source server no longer has that part of its binlog: {}", it.message),
                    format!("{ANEW} Raise binlog_expire_logs_seconds there, so that the log outlasts a pause."),
                )
            }
            mysql_async::Error::Server(it) if ["28", "42"].iter().any(|class| it.state.starts_with(class)) => {
                stop(message, "The user needs SELECT on the table, REPLICATION SLAVE and REPLICATION CLIENT.")
            }
            _ => SqlState::IoError.error(message),
        }
    }

    pub(super) async fn within<T>(
        &self,
        seconds: u64,
        work: impl Future<Output = mysql_async::Result<T>>,
    ) -> Result<T> {
        timeout(Duration::from_secs(seconds), work)
            .await
            .map_err(|_| self.silence())?
            .map_err(|error| self.failure(&error))
    }

    fn silence(&self) -> SqlError {
        SqlState::IoError.error(format!("the database at {}:{} does not answer", self.host, self.port))
    }

    pub(super) async fn connect(&self) -> Result<Conn> {
        let options = OptsBuilder::default().ip_or_hostname(&self.host).tcp_port(self.port);
        // The server has to wait while the job commits.
        let settings =
            "SET time_zone = '+00:00', sql_mode = '', net_write_timeout = 3600, lock_wait_timeout = 10, NAMES utf8mb4";
        let options = options.user(Some(&self.user)).pass(self.password.as_ref()).max_allowed_packet(Some(1 << 30));
        let connection = crate::mysql::connect(options.init(vec![settings]), &self.tls, |error| self.failure(error));
        timeout(Duration::from_secs(5), connection).await.map_err(|_| self.silence())?
    }

    pub(super) async fn ask<T: FromRow + Send + 'static>(&self, connection: &mut Conn, sql: &str) -> Result<Vec<T>> {
        self.typed(self.within(30, connection.query(sql)).await?)
    }

    /// Runs a query of `information_schema` whose parameters are the table's schema and name.
    async fn ask_of_table<T: FromRow + Send + 'static>(&self, connection: &mut Conn, sql: &str) -> Result<Vec<T>> {
        self.typed(self.within(30, connection.exec(sql, Params::from((&self.database, &self.table)))).await?)
    }

    fn typed<T: FromRow>(&self, rows: Vec<Row>) -> Result<Vec<T>> {
        let strange = |error| SqlState::DataException.error(format!("the database gave an unexpected answer: {error}"));
        rows.into_iter().map(|row| T::from_row_opt(row).map_err(strange)).collect()
    }

    pub(super) async fn columns(&self, connection: &mut Conn) -> Result<Vec<MysqlColumn>> {
        let sql =
            "SELECT column_name, column_type, character_set_name, is_nullable = 'NO' FROM information_schema.columns
            WHERE table_schema = ? AND table_name = ? ORDER BY ordinal_position";
        let all = self.ask_of_table::<(String, _, _, _)>(connection, sql).await?.into_iter();
        Ok(all
            .map(|(name, declared, charset, is_required)| MysqlColumn {
                name: name.to_lowercase(),
                declared,
                charset,
                is_required,
            })
            .collect())
    }

    /// How many hidden columns MariaDB appends for UNIQUE keys on long values. Only the binlog shows them.
    pub(super) async fn hidden_columns(&self, connection: &mut Conn) -> Result<u64> {
        let sql = "SELECT COUNT(DISTINCT index_name) FROM information_schema.statistics
            WHERE table_schema = ? AND table_name = ? AND index_type = 'HASH' AND non_unique = 0";
        Ok(self.ask_of_table(connection, sql).await?.pop().unwrap_or(0))
    }

    /// Whether table names are case-insensitive.
    pub(super) async fn folds_case(&self, connection: &mut Conn) -> Result<bool> {
        Ok(self.ask(connection, "SELECT @@lower_case_table_names > 0").await?.pop().unwrap_or(false))
    }

    /// Checks that the binlog records every change in full, and returns the server's ID.
    pub(super) async fn check_log(&self, connection: &mut Conn) -> Result<String> {
        let needed = [
            ("log_bin", "ON"),
            ("binlog_format", "ROW"),
            ("binlog_row_image", "FULL"),
            ("log_bin_compress", "OFF"),
            ("binlog_row_value_options", ""),
        ];
        let names = needed.map(|(name, _)| format!("'{name}'")).join(", ");
        let sql = format!("SHOW GLOBAL VARIABLES WHERE Variable_name IN ('server_id', {names})");
        let mut found: BTreeMap<String, String> = self.ask(connection, &sql).await?.into_iter().collect();
        for (name, value) in needed {
            if let Some(is) = found.get(name).filter(|is| !is.eq_ignore_ascii_case(value)) {
                return Err(wrong_setting(name, is, &format!("'{value}'")));
            }
        }
        self.check_replica(connection).await.map(|()| found.remove("server_id").unwrap_or_default())
    }

    /// The values of the global VARIABLES or STATUS that have one of these names.
    pub(super) async fn globals(&self, connection: &mut Conn, kind: &str, names: &[&str]) -> Result<Vec<String>> {
        let sql = format!("SHOW GLOBAL {kind} WHERE Variable_name IN ('{}')", names.join("', '"));
        Ok(self.ask::<(String, String)>(connection, &sql).await?.into_iter().map(|(_, value)| value).collect())
    }

    pub(super) async fn is_mariadb(&self, connection: &mut Conn) -> Result<bool> {
        Ok(self.ask::<String>(connection, "SELECT VERSION()").await?.concat().contains("MariaDB"))
    }

    /// Fails if the server is a replica that leaves replicated changes out of its own binlog.
    pub(super) async fn check_replica(&self, connection: &mut Conn) -> Result<()> {
        let is_on = |values: Vec<String>| values.iter().any(|it| !["OFF", "0"].contains(&it.as_str()));
        if is_on(self.globals(connection, "VARIABLES", &["log_slave_updates", "log_replica_updates"]).await?) {
            return Ok(());
        }
        let is_replica = if self.is_mariadb(connection).await? {
            // SHOW SLAVE STATUS needs a privilege of its own, while these variables need none.
            is_on(self.globals(connection, "STATUS", &["Slave_running", "Slaves_running"]).await?)
                || is_on(self.globals(connection, "VARIABLES", &["wsrep_on"]).await?)
        } else {
            let word = if connection.server_version() < (8, 0, 22) { "SLAVE" } else { "REPLICA" };
            !self.ask::<Row>(connection, &format!("SHOW {word} STATUS")).await?.is_empty()
        };
        if is_replica {
            Err(stop(
                "the source server is a replica with log_slave_updates = OFF, so its binlog lacks what it replicates",
                format!("Turn that on there, or read its source. {ANEW}"),
            ))
        } else {
            Ok(())
        }
    }

    /// The columns of the table's primary key, if it has one.
    pub(super) async fn key(&self, connection: &mut Conn) -> Result<Vec<String>> {
        let sql = "SELECT column_name FROM information_schema.columns WHERE table_schema = ? AND table_name = ? AND column_key = 'PRI'";
        Ok(self.ask_of_table::<String>(connection, sql).await?.iter().map(|it| it.to_lowercase()).collect())
    }

    /// Fails unless the table is there, and all its changes are logged.
    pub(super) async fn check_table(&self, connection: &mut Conn) -> Result<()> {
        let sql = "SELECT table_schema, table_name, CONCAT(table_type, ' ', COALESCE(engine, '')) FROM information_schema.tables
            WHERE table_schema = ? AND table_name = ?";
        let found = self.ask_of_table::<(String, String, String)>(connection, sql).await?;
        match found.iter().find(|it| it.0 == self.database && it.1 == self.table).map(|it| it.2.trim()) {
            Some("BASE TABLE InnoDB") => {}
            Some(other) => {
                return Err(stop(
                    format!("{} is a {other}", self.quoted()),
                    "Only a plain InnoDB table can be followed.",
                ));
            }
            None => {
                let cure = "Give one database and one table, as the server spells them, that the user may select from.";
                return Err(stop(format!("the source server has no table {}", self.quoted()), cure));
            }
        }
        self.check_keys(connection).await
    }

    /// Fails if a foreign key cascades into the table. It uses SHOW CREATE TABLE, since MariaDB leaves foreign keys out
    /// of `information_schema` for a user with only SELECT.
    pub(super) async fn check_keys(&self, connection: &mut Conn) -> Result<()> {
        let mut created =
            self.ask::<(String, String)>(connection, &format!("SHOW CREATE TABLE {}", self.quoted())).await?;
        match cascading_key(&created.pop().unwrap_or_default().1) {
            Some(key) => Err(stop(
                format!(
                    "the foreign key {key} cascades into {}, and the binlog leaves out such changes",
                    self.quoted()
                ),
                "Make it RESTRICT, and change those rows by statements.",
            )),
            None => Ok(()),
        }
    }

    /// The server's current time, in seconds since 1970.
    pub(super) async fn time(&self, connection: &mut Conn) -> Result<i64> {
        Ok(self.ask(connection, "SELECT UNIX_TIMESTAMP()").await?.pop().unwrap_or_default())
    }

    /// The last file of the log, and its length.
    pub(super) async fn end_of_log(&self, connection: &mut Conn) -> Result<(String, u64)> {
        let is_renamed = connection.server_version() >= (8, 2, 0) && !self.is_mariadb(connection).await?;
        let status: Option<Row> =
            self.ask(connection, if is_renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" }).await?.pop();
        let field =
            |place: usize| status.as_ref().and_then(|it| it.get_opt::<String, _>(place)?.ok()).unwrap_or_default();
        let lists = |place| field(place).split(',').any(|name| name == self.database);
        if !field(2).is_empty() && !lists(2) || lists(3) {
            return Err(stop(
                format!("the binlog leaves out the database {}", quote(&self.database)),
                "Change binlog_do_db or binlog_ignore_db.",
            ));
        }
        Ok((field(0), field(1).parse().map_err(|_| wrong_setting("log_bin", "OFF", "'ON'"))?))
    }
}
