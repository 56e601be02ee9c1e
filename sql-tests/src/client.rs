//! A connection that gives rows as text and keeps the notices.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_postgres::error::DbError;
use tokio_postgres::tls::NoTlsStream;
use tokio_postgres::types::{FromSql, ToSql, Type};
use tokio_postgres::{AsyncMessage, Config, Connection, Error, NoTls, SimpleQueryMessage, Statement};

/// NULL is `None`.
pub type Row = Vec<Option<String>>;

struct Any(String);

impl FromSql<'_> for Any {
    fn from_sql(kind: &Type, bytes: &[u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        Ok(Self(if *kind == Type::TEXT { std::str::from_utf8(bytes)?.into() } else { format!("{bytes:x?}") }))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

pub struct Client {
    pub driver: tokio_postgres::Client,
    notices: Arc<Mutex<Vec<DbError>>>,
}

impl Client {
    /// `options` are the connection's, such as `-c TimeZone=Asia/Tokyo`.
    pub async fn connect(port: u16, options: &str) -> Result<Self, Error> {
        Self::connect_by(Config::new().host("127.0.0.1").port(port).user("test").options(options)).await
    }

    pub async fn connect_by(config: &Config) -> Result<Self, Error> {
        config.connect(NoTls).await.map(|(driver, connection)| Self::over(driver, connection))
    }

    pub(crate) fn over<S>(driver: tokio_postgres::Client, mut connection: Connection<S, NoTlsStream>) -> Self
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let notices = Arc::<Mutex<Vec<_>>>::default();
        let heard = notices.clone();
        tokio::spawn(async move {
            let mut messages = futures::stream::poll_fn(|context| connection.poll_message(context));
            while let Some(Ok(AsyncMessage::Notice(notice))) = messages.next().await {
                heard.lock().unwrap().push(notice);
            }
        });
        Self { driver, notices }
    }

    pub async fn try_rows(&self, sql: &str) -> Result<Vec<Row>, Error> {
        self.notices.lock().unwrap().clear();
        let rows = self.driver.simple_query(sql).await?.into_iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|index| row.get(index).map(String::from)).collect())
            }
            _ => None,
        });
        Ok(rows.collect())
    }

    /// Runs a prepared statement whose parameters are text. A value that is not text is given as its bytes.
    pub async fn try_prepared(&self, statement: &Statement, values: &[String]) -> Result<Vec<Row>, Error> {
        let values: Vec<_> = values.iter().map(|value| value as &(dyn ToSql + Sync)).collect();
        let rows = self.driver.query(statement, &values).await?;
        Ok(rows
            .iter()
            .map(|row| (0..row.len()).map(|index| row.get::<_, Option<Any>>(index).map(|it| it.0)).collect())
            .collect())
    }

    /// How the latest query was planned: `general`, `compiled` or `cached`.
    pub async fn last_plan(&self) -> String {
        self.run("SELECT plan FROM sys.queries WHERE plan IS NOT NULL ORDER BY id DESC LIMIT 1").await
    }

    /// Runs statements that must succeed. Gives a line for each row, with a space between its values.
    pub async fn run(&self, sql: &str) -> String {
        let rows = self.try_rows(sql).await.unwrap_or_else(|error| panic!("{sql}\n{error:?}"));
        let line = |row: &Row| row.iter().map(|value| value.as_deref().unwrap_or("NULL")).collect::<Vec<_>>().join(" ");
        rows.iter().map(line).collect::<Vec<_>>().join("\n")
    }

    /// Runs a statement that must fail.
    pub async fn error(&self, sql: &str) -> DbError {
        match self.try_rows(sql).await {
            Ok(rows) => panic!("{sql}\nsucceeded with {rows:?}"),
            Err(error) => error.as_db_error().unwrap_or_else(|| panic!("{sql}\n{error:?}")).clone(),
        }
    }

    /// The SQLSTATE of a statement that must fail.
    pub async fn state(&self, sql: &str) -> String {
        self.error(sql).await.code().code().into()
    }

    /// The notices since the start of the last statement that was given as text.
    pub fn notices(&self) -> Vec<DbError> {
        self.notices.lock().unwrap().clone()
    }

    /// Runs a COPY FROM STDIN, sending the data in these chunks.
    pub async fn copy(&self, sql: &str, chunks: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<u64, Error> {
        let mut sink = std::pin::pin!(self.driver.copy_in(sql).await?);
        for chunk in chunks {
            sink.send(bytes::Bytes::copy_from_slice(chunk.as_ref())).await?;
        }
        sink.finish().await
    }
}

/// Waits for something that the server does in the background and has no statement to wait with.
pub async fn eventually(what: &str, mut has_happened: impl AsyncFnMut() -> bool) {
    let give_up = Instant::now() + Duration::from_secs(120);
    while !tokio::time::timeout_at(give_up.into(), has_happened()).await.unwrap_or(false) {
        assert!(Instant::now() < give_up, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
