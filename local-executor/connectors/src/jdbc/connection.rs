//! What differs between Postgres and MySQL: connecting, quoting, and taking rows.

use std::time::Duration;

use datafusion::arrow::datatypes::DataType;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use hopgate_sql::{Result, SqlError, SqlState};
use mysql_async::prelude::Queryable;
use tokio::time::timeout;
use tokio_postgres::{NoTls, SimpleQueryMessage};

use crate::options::{Given, invalid};

/// How long a server may take to let a client in, and to give its next row.
const TO_CONNECT: Duration = Duration::from_secs(5);
const TO_ANSWER: Duration = Duration::from_secs(60);

pub(super) struct Server {
    is_postgres: bool,
    host: String,
    port: u16,
    database: String,
    user: String,
    password: Option<String>,
}

pub(super) enum Connection {
    Postgres(tokio_postgres::Client),
    Mysql(mysql_async::Conn),
}

type Row = Vec<Option<String>>;
type Rows<'a> = BoxStream<'a, Result<Row>>;

impl Server {
    pub(super) fn new(given: &Given<'_>) -> Result<Self> {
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
        let is_harmless =
            |key: &str, value: &str| matches!((key, value), ("useSSL" | "ssl", "false") | ("sslmode", "disable"));
        if !url.username().is_empty() || url.query_pairs().any(|(key, value)| !is_harmless(&key, &value)) {
            return Err(SqlError::unsupported("a jdbc url with a user, with TLS or with other parameters")
                .with_hint("Give 'username' and 'password' as options of their own."));
        }
        // The scheme tells which driver it is.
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
        })
    }

    pub(super) fn name(&self, name: &str) -> String {
        let quote = if self.is_postgres { "\"" } else { "`" };
        format!("{quote}{}{quote}", name.replace(quote, &quote.repeat(2)))
    }

    /// It means the same whatever the server makes of a backslash.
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

    /// A job tries again after a fault that may pass.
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

    async fn within<T>(&self, patience: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        timeout(patience, work).await.map_err(|_| self.failure(None, "it does not answer"))?
    }

    pub(super) async fn connect(&self) -> Result<Connection> {
        let Self { host, port, database, user, password, .. } = self;
        let connect = async {
            if !self.is_postgres {
                let options =
                    mysql_async::OptsBuilder::default().ip_or_hostname(host).tcp_port(*port).prefer_socket(false);
                let options = options.db_name(Some(database)).user(Some(user)).pass(password.as_ref());
                let connection =
                    mysql_async::Conn::new(options.init(vec!["SET time_zone = '+00:00', NAMES utf8mb4"])).await;
                return connection.map(Connection::Mysql).map_err(|error| self.mysql(&error));
            }
            let mut config = tokio_postgres::Config::new();
            config.host(host).port(*port).dbname(database).user(user).password(password.as_deref().unwrap_or_default());
            config.application_name("hopgate").options("-c TimeZone=UTC -c DateStyle=ISO");
            let (client, socket) = config.connect(NoTls).await.map_err(|error| self.postgres(&error))?;
            tokio::spawn(socket);
            Ok(Connection::Postgres(client))
        };
        self.within(TO_CONNECT, connect).await
    }

    pub(super) async fn next(&self, rows: &mut Rows<'_>) -> Result<Option<Row>> {
        self.within(TO_ANSWER, rows.try_next()).await
    }
}

impl Connection {
    pub(super) async fn is_alive(&mut self) -> bool {
        match self {
            Self::Postgres(client) => !client.is_closed(),
            Self::Mysql(connection) => matches!(timeout(TO_CONNECT, connection.ping()).await, Ok(Ok(()))),
        }
    }

    pub(super) async fn query<'a>(&'a mut self, sql: &'a str, server: &'a Server) -> Result<Rows<'a>> {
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
                Self::Mysql(connection) => {
                    let rows = connection
                        .query_stream::<mysql_async::Row, _>(sql)
                        .await
                        .map_err(|error| server.mysql(&error))?;
                    let text = |value| {
                        mysql_async::from_value_opt(value)
                            .map_err(|_| server.failure(Some("22"), "a value is not UTF-8"))
                    };
                    let row = move |row: mysql_async::Row| row.unwrap().into_iter().map(text).collect();
                    rows.map(move |found| found.map_err(|error| server.mysql(&error)).and_then(row)).fuse().boxed()
                }
            })
        };
        server.within(TO_ANSWER, start).await
    }
}
