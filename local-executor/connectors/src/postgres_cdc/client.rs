//! A connection to Postgres that can also replicate, which the usual Rust client cannot. It runs only simple queries.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use fallible_iterator::FallibleIterator;
use hopgate_formats::OptionReader;
use hopgate_types::{Result, SqlError, SqlState};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::{DataRowBody, Message};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

pub(super) use postgres_protocol::escape::{escape_identifier as identifier, escape_literal as literal};

use crate::postgres::{PostgresSocket, open_socket};
use crate::tls::DatabaseTls;

const TO_CONNECT: Duration = Duration::from_secs(10);
pub(super) const TO_ANSWER: Duration = Duration::from_secs(60);
const LONGEST_MESSAGE: usize = 1 << 30;

/// Snapshots and changes give values as text, in the forms that these settings fix. A policy that would hide rows from
/// a snapshot becomes an error, since the log has all rows.
const SETTINGS: [(&str, &str); 10] = [
    ("application_name", "hopgate"),
    ("client_encoding", "UTF8"),
    ("TimeZone", "UTC"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("row_security", "off"),
    ("statement_timeout", "0"),
    ("lock_timeout", "20s"),
];

#[derive(Clone)]
pub(super) struct PostgresServer {
    host: String,
    port: u16,
    database: String,
    user: String,
    password: String,
    tls: DatabaseTls,
}

impl PostgresServer {
    pub(super) fn new(options: &OptionReader<'_>) -> Result<Self> {
        let parameters = ["sslmode", "sslrootcert"]
            .into_iter()
            .filter_map(|it| Some((it, options.get(&format!("debezium.database.{it}"))?)));
        Ok(Self {
            host: options.required("hostname")?.into(),
            port: options.number("port")?.unwrap_or(5432),
            database: options.required("database-name")?.into(),
            user: options.required("username")?.into(),
            password: options.get("password").unwrap_or_default().into(),
            tls: DatabaseTls::new(options, parameters)?,
        })
    }

    /// An error with the SQLSTATE `code`. A fault that may pass becomes an I/O error, which a job retries.
    pub(super) fn failure(&self, code: Option<&str>, what: impl std::fmt::Display) -> SqlError {
        let (classes, busy) = (["0A", "22", "28", "3D", "3F", "42", "55", "58"], ["55006", "55P03"]);
        let is_lasting =
            code.is_some_and(|code| classes.iter().any(|class| code.starts_with(class)) && !busy.contains(&code));
        let state = if is_lasting { SqlState::ObjectNotInPrerequisiteState } else { SqlState::IoError };
        state.error(format!("the database at {}:{} failed: {what}", self.host, self.port))
    }

    async fn within<T>(&self, patience: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        timeout(patience, work).await.map_err(|_| self.failure(None, "it does not answer"))?
    }

    /// A connection that `replicates` takes the commands of logical replication, besides SQL.
    pub(super) async fn connect(&self, replicates: bool) -> Result<PostgresClient> {
        self.within(TO_CONNECT, async {
            let socket = open_socket((&self.host, self.port), &self.tls, |code, what| self.failure(code, what)).await?;
            let mut client = PostgresClient { server: self.clone(), socket, input: BytesMut::new() };
            let own = [("user", self.user.as_str()), ("database", &self.database)].into_iter().chain(SETTINGS);
            client
                .send(|out| {
                    frontend::startup_message(own.chain(replicates.then_some(("replication", "database"))), out)
                })
                .await?;
            client.log_in().await.map(|()| client)
        })
        .await
    }
}

pub(super) struct PostgresClient {
    server: PostgresServer,
    socket: Box<dyn PostgresSocket>,
    input: BytesMut,
}

impl PostgresClient {
    fn broken(&self, error: impl std::fmt::Display) -> SqlError {
        self.server.failure(None, error)
    }

    async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<()> {
        let mut bytes = BytesMut::new();
        write(&mut bytes).map_err(|error| self.server.failure(Some("22"), error))?;
        let (server, socket) = (&self.server, &mut self.socket);
        let sent = async {
            socket.write_all(&bytes).await.and(socket.flush().await).map_err(|error| server.failure(None, error))
        };
        server.within(TO_ANSWER, sent).await
    }

    /// The length of the next message, once its header has arrived.
    fn next_length(&self) -> Option<usize> {
        Some(1 + self.input.get(1..5)?.get_u32() as usize)
    }

    /// Whether a whole message has arrived.
    pub(super) fn is_ready(&self) -> bool {
        self.next_length().is_some_and(|length| length <= self.input.len())
    }

    /// The next message. Dropping the call loses nothing.
    async fn receive(&mut self) -> Result<Message> {
        loop {
            while !self.is_ready() {
                if self.next_length() > Some(LONGEST_MESSAGE) {
                    return Err(self.server.failure(Some("0A"), "it does not speak Postgres's protocol"));
                }
                self.input.reserve(64 << 10);
                if self.socket.read_buf(&mut self.input).await.map_err(|error| self.server.failure(None, error))? == 0 {
                    return Err(self.broken("it has closed the connection"));
                }
            }
            // The library does not know CopyBothResponse, which has the fields of CopyOutResponse.
            if self.input[0] == b'W' {
                self.input[0] = b'H';
            }
            match Message::parse(&mut self.input).map_err(|error| self.broken(error))? {
                Some(Message::ErrorResponse(body)) => {
                    let field = |tag: u8| {
                        let found = body.fields().find(|it| Ok(it.type_() == tag)).ok().flatten();
                        found.map(|it| String::from_utf8_lossy(it.value_bytes()).into_owned())
                    };
                    let error = self.server.failure(field(b'C').as_deref(), field(b'M').unwrap_or_default());
                    return Err(SqlError { detail: field(b'D'), hint: field(b'H'), ..error });
                }
                Some(Message::NoticeResponse(_) | Message::ParameterStatus(_)) | None => {}
                Some(message) => return Ok(message),
            }
        }
    }

    async fn log_in(&mut self) -> Result<()> {
        let (user, password) = (self.server.user.clone(), self.server.password.clone());
        let (mut scram, mut is_proven) = (ScramSha256::new(password.as_bytes(), ChannelBinding::unsupported()), true);
        loop {
            match self.receive().await? {
                Message::AuthenticationCleartextPassword => {
                    self.send(|out| frontend::password_message(password.as_bytes(), out)).await?
                }
                Message::AuthenticationMd5Password(body) => {
                    let hash = md5_hash(user.as_bytes(), password.as_bytes(), body.salt());
                    self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?
                }
                Message::AuthenticationSasl(_) => {
                    is_proven = false;
                    self.send(|out| frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)).await?
                }
                Message::AuthenticationSaslContinue(body) => {
                    self.send(|out| {
                        scram.update(body.data()).and_then(|()| frontend::sasl_response(scram.message(), out))
                    })
                    .await?
                }
                Message::AuthenticationSaslFinal(body) => is_proven = scram.finish(body.data()).is_ok(),
                Message::AuthenticationOk | Message::BackendKeyData(_) if is_proven => {}
                Message::ReadyForQuery(_) if is_proven => return Ok(()),
                _ => {
                    return Err(self.server.failure(
                        Some("28"),
                        "it asks for a login other than by password, or does not know the password",
                    ));
                }
            }
        }
    }

    async fn answer(&mut self) -> Result<Message> {
        timeout(TO_ANSWER, self.receive()).await.map_err(|_| self.broken("it does not answer"))?
    }

    pub(super) async fn start_query(&mut self, sql: &str) -> Result<()> {
        self.send(|out| frontend::query(sql, out)).await
    }

    /// The next row of the query that has been started.
    pub(super) async fn next_row(&mut self) -> Result<Option<DataRowBody>> {
        loop {
            match self.answer().await? {
                Message::DataRow(row) => return Ok(Some(row)),
                Message::ReadyForQuery(_) => return Ok(None),
                _ => {}
            }
        }
    }

    /// Runs a statement of few rows. A NULL is empty text. After an error the connection is of no more use.
    pub(super) async fn ask<const N: usize>(&mut self, sql: &str) -> Result<Vec<[String; N]>> {
        self.start_query(sql).await?;
        let mut rows = Vec::new();
        while let Some(row) = self.next_row().await? {
            let mut values =
                values_of(&row)?.into_iter().map(|it| String::from_utf8_lossy(it.unwrap_or_default()).into_owned());
            rows.push(std::array::from_fn(|_| values.next().unwrap_or_default()));
        }
        Ok(rows)
    }

    pub(super) async fn execute(&mut self, sql: &str) -> Result<()> {
        self.ask::<0>(sql).await.map(drop)
    }

    /// Runs a statement of one row.
    pub(super) async fn one<const N: usize>(&mut self, sql: &str) -> Result<[String; N]> {
        self.ask(sql).await?.pop().ok_or_else(|| self.broken("it gives no row where one is due"))
    }

    pub(super) async fn start_replication(&mut self, command: &str) -> Result<()> {
        self.start_query(command).await?;
        match self.answer().await? {
            Message::CopyOutResponse(_) => Ok(()),
            _ => Err(self.broken("it does not start replication")),
        }
    }

    /// The next message of the replication stream. Dropping the call loses nothing.
    pub(super) async fn next_copy_data(&mut self) -> Result<Bytes> {
        match self.receive().await? {
            Message::CopyData(body) => Ok(body.into_bytes()),
            _ => Err(self.broken("it has ended replication")),
        }
    }

    /// Tells the server that the log before `flushed` may go, and asks for a keepalive in return.
    pub(super) async fn send_status(&mut self, received: u64, flushed: u64) -> Result<()> {
        let mut status = vec![b'r'];
        [received, flushed, flushed, 0].into_iter().for_each(|it| status.put_u64(it));
        status.put_u8(1);
        self.send(|out| frontend::CopyData::new(&status[..]).map(|message| message.write(out))).await
    }
}

pub(super) fn values_of(row: &DataRowBody) -> Result<Vec<Option<&[u8]>>> {
    let values = row.ranges().map(|range| Ok(range.map(|it| &row.buffer()[it])));
    values.collect().map_err(|error| SqlError::io("read a row from Postgres", &error))
}
