//! What differs between Postgres and MySQL: connecting, quoting, and fetching rows.

use std::time::Duration;

use datafusion::arrow::datatypes::{DataType, Schema};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use hopgate_formats::{OptionReader, invalid};
use hopgate_types::time::Zone;
use hopgate_types::{Result, SqlError, SqlState};
use mysql_async::prelude::Queryable;

use tokio::time::timeout;
use tokio_postgres::config::SslMode;
use tokio_postgres::{NoTls, SimpleQueryMessage};

use crate::tls::DatabaseTls;

/// How long a server may take to let a client in, and to give its next row.
const TO_CONNECT: Duration = Duration::from_secs(5);
pub(super) const TO_ANSWER: Duration = Duration::from_secs(60);

pub(super) struct JdbcServer {
    pub(super) is_postgres: bool,
    host: String,
    port: u16,
    database: String,
    user: String,
    password: Option<String>,
    tls: DatabaseTls,
    /// The time zone of MySQL's wall-clock times. `None` means the server's own.
    pub(super) zone: Option<Zone>,
}

pub(super) enum JdbcConnection {
    Postgres(tokio_postgres::Client),
    Mysql(mysql_async::Conn, Result<Zone>),
}

type JdbcRow = Vec<Option<String>>;
type JdbcRows<'a> = BoxStream<'a, Result<JdbcRow>>;

impl JdbcServer {
    pub(super) fn new(given: &OptionReader<'_>) -> Result<Self> {
        let wrong = || {
            invalid("invalid \"url\"")
                .with_hint("Write it as jdbc:postgresql://host:5432/database or jdbc:mysql://host:3306/database.")
        };
        let url =
            given.required("url")?.strip_prefix("jdbc:").and_then(|it| url::Url::parse(it).ok()).ok_or_else(wrong)?;
        let is_postgres = match url.scheme() {
            "postgresql" => true,
            "mysql" | "mariadb" => false,
            other => return Err(SqlError::unsupported(format!("the database \"{other}\" with the jdbc connector"))),
        };
        if !url.username().is_empty() || url.query_pairs().any(|(key, _)| key == "user" || key == "password") {
            return Err(SqlError::unsupported("a jdbc url with a user")
                .with_hint("Give 'username' and 'password' as options of their own."));
        }
        let is_zone = |key: &str| !is_postgres && ["serverTimezone", "connectionTimeZone"].contains(&key);
        let (zones, others): (Vec<_>, Vec<_>) = url.query_pairs().partition(|(key, _)| is_zone(key));
        let zone =
            (!is_postgres).then(|| given.get("server-time-zone")).flatten().or(zones.last().map(|(_, it)| &**it));
        // The option is accepted and ignored, since the URL's scheme selects the driver.
        given.get("driver");
        Ok(Self {
            is_postgres,
            host: url.host_str().ok_or_else(wrong)?.trim_matches(['[', ']']).into(),
            port: url.port().unwrap_or(if is_postgres { 5432 } else { 3306 }),
            database: percent_encoding::percent_decode_str(url.path().trim_start_matches('/'))
                .decode_utf8_lossy()
                .into(),
            user: given.required("username")?.into(),
            password: given.get("password").map(String::from),
            tls: DatabaseTls::new(given, others.iter().map(|(key, value)| (&**key, &**value)))?,
            zone: zone.map(Zone::parse).transpose()?,
        })
    }

    pub(super) fn name(&self, name: &str) -> String {
        let quote = if self.is_postgres { "\"" } else { "`" };
        format!("{quote}{}{quote}", name.replace(quote, &quote.repeat(2)))
    }

    /// A SQL literal that means the same whether or not the server treats a backslash as an escape.
    pub(super) fn literal(&self, text: &str, data_type: &DataType) -> String {
        match data_type {
            _ if data_type.is_integer() || data_type.is_decimal() || *data_type == DataType::Boolean => text.into(),
            _ if self.is_postgres => format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''")),
            _ => {
                let text = if data_type.is_temporal() { text.trim_end_matches('Z') } else { text };
                format!("_utf8mb4 X'{}'", text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
            }
        }
    }

    /// Builds the error for a server failure. A fault that may be transient becomes an I/O error, which a job retries.
    fn failure(&self, code: Option<&str>, what: impl std::fmt::Display) -> SqlError {
        let is_lasting = code.is_some_and(|code| ["22", "28", "3D", "42"].iter().any(|class| code.starts_with(class)));
        let state = if is_lasting { SqlState::ObjectNotInPrerequisiteState } else { SqlState::IoError };
        state.error(format!("the database at {}:{} failed: {what}", self.host, self.port))
    }

    fn postgres(&self, error: &tokio_postgres::Error) -> SqlError {
        let cause = std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string);
        self.failure(error.code().map(|code| code.code()), cause)
    }

    fn mysql(&self, error: &mysql_async::Error) -> SqlError {
        self.failure(if let mysql_async::Error::Server(it) = error { Some(&it.state) } else { None }, error)
    }

    pub(super) async fn within<T>(&self, patience: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        timeout(patience, work).await.map_err(|_| self.failure(None, "it does not answer"))?
    }

    pub(super) async fn connect(&self) -> Result<JdbcConnection> {
        self.within(TO_CONNECT, async {
            if self.is_postgres { self.connect_postgres().await } else { self.connect_mysql().await }
        })
        .await
    }

    async fn connect_mysql(&self) -> Result<JdbcConnection> {
        let options = mysql_async::OptsBuilder::default().ip_or_hostname(&self.host).tcp_port(self.port);
        let options = options.db_name(Some(&self.database)).user(Some(&self.user)).pass(self.password.as_ref());
        let options = options.init(vec!["SET time_zone = '+00:00', NAMES utf8mb4"]);
        let mut connection = crate::mysql::connect(options, &self.tls, |error| self.mysql(error)).await?;
        let zone = match &self.zone {
            Some(given) => Ok(given.clone()),
            None => crate::mysql::zone(&mut connection).await.map_err(|error| self.mysql(&error))?,
        };
        Ok(JdbcConnection::Mysql(connection, zone))
    }

    async fn connect_postgres(&self) -> Result<JdbcConnection> {
        let socket =
            crate::postgres::open_socket((&self.host, self.port), &self.tls, |code, what| self.failure(code, what))
                .await?;
        let mut config = tokio_postgres::Config::new();
        config.dbname(&self.database).user(&self.user).password(self.password.as_deref().unwrap_or_default());
        config.application_name("hopgate").options("-c TimeZone=UTC -c DateStyle=ISO").ssl_mode(SslMode::Disable);
        let (client, socket) = config.connect_raw(socket, NoTls).await.map_err(|error| self.postgres(&error))?;
        tokio::spawn(socket);
        Ok(JdbcConnection::Postgres(client))
    }

    pub(super) async fn next(&self, rows: &mut JdbcRows<'_>) -> Result<Option<JdbcRow>> {
        self.within(TO_ANSWER, rows.try_next()).await
    }
}

impl JdbcConnection {
    pub(super) async fn is_alive(&mut self) -> bool {
        match self {
            Self::Postgres(client) => !client.is_closed(),
            Self::Mysql(connection, _) => matches!(timeout(TO_CONNECT, connection.ping()).await, Ok(Ok(()))),
        }
    }

    pub(super) async fn query<'a>(
        &'a mut self,
        sql: &'a str,
        wanted: &'a Schema,
        server: &'a JdbcServer,
    ) -> Result<JdbcRows<'a>> {
        let start = async move {
            Ok(match self {
                Self::Postgres(client) => {
                    let messages = client.simple_query_raw(sql).await.map_err(|error| server.postgres(&error))?;
                    let rows = messages.try_filter_map(async |message| {
                        let SimpleQueryMessage::Row(row) = message else { return Ok(None) };
                        (0..row.len())
                            .map(|column| Ok(row.try_get(column)?.map(String::from)))
                            .collect::<Result<_, _>>()
                            .map(Some)
                    });
                    rows.map_err(|error| server.postgres(&error)).fuse().boxed()
                }
                Self::Mysql(connection, zone) => {
                    let rows = connection
                        .exec_stream::<mysql_async::Row, _, _>(sql, ())
                        .await
                        .map_err(|error| server.mysql(&error))?;
                    let row = move |row: mysql_async::Row| {
                        let (columns, values) = (row.columns(), row.unwrap().into_iter().zip(wanted.fields()));
                        values
                            .zip(&*columns)
                            .map(|((value, field), column)| super::values::text(value, column, field.data_type(), zone))
                            .collect()
                    };
                    rows.map(move |found| found.map_err(|error| server.mysql(&error)).and_then(&row)).fuse().boxed()
                }
            })
        };
        server.within(TO_ANSWER, start).await
    }
}
