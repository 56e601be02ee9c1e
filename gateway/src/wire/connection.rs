//! One connection's loop, and the simple query protocol.

use std::net::SocketAddr;
use std::time::Duration;

use datafusion::common::ScalarValue;
use hopgate_exec::block_in_place;
use hopgate_executor::{ClientWait, Outcome, Session, StatementWatch, TransactionState};
use hopgate_sql::{Parsed, Statement, parse};
use hopgate_types::SqlError;
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse, ReadyForQuery, TransactionStatus};
use pgwire::messages::startup::{Authentication, BackendKeyData, ParameterStatus, SecretKey};
use tokio::net::TcpStream;

use super::channel::{Channel, Failure};
use super::cursors::Cursors;
use super::extended::PreparedStatements;
use super::results::{Cursor, PortalProgress, row_description};
use super::startup;
use crate::listener::{GREETING, ServerContext};

/// The settings that a client is told of, at the start and whenever they change.
const REPORTED: [&str; 11] = [
    "application_name",
    "client_encoding",
    "DateStyle",
    "default_transaction_read_only",
    "in_hot_standby",
    "integer_datetimes",
    "IntervalStyle",
    "server_encoding",
    "server_version",
    "standard_conforming_strings",
    "TimeZone",
];

pub(super) struct Connection<'a> {
    pub(super) channel: &'a mut Channel,
    pub(super) session: Session,
    pub(super) prepared: PreparedStatements,
    pub(super) cursors: Cursors,
    reported: [Option<String>; REPORTED.len()],
}

pub(crate) async fn run(socket: TcpStream, client: SocketAddr, shared: ServerContext) {
    let mut channel = Channel::new(socket);
    // The connection ends whether or not the client hears why.
    if let Err(Failure::Statement(error) | Failure::Fatal(error)) = converse(&mut channel, client, &shared).await {
        let _ = channel.send_error("FATAL", &error);
    }
    let _ = tokio::time::timeout(Duration::from_secs(5), channel.close()).await;
}

async fn converse(channel: &mut Channel, client: SocketAddr, shared: &ServerContext) -> Result<(), Failure> {
    let greeting = tokio::time::timeout(GREETING, startup::negotiate(channel, shared));
    let login = shared.stopping.run_until_cancelled(greeting).await.and_then(Result::ok).ok_or(Failure::Closed)??;
    let session = Session::new(shared.engine.clone(), login)?;
    let (id, secret) = session.connect(client, channel.is_encrypted)?;
    channel.send(Authentication::Ok)?;
    channel.send(BackendKeyData::new(id, SecretKey::I32(secret)))?;
    channel.send(ParameterStatus::new("session_authorization".into(), session.settings().role.to_string()))?;
    channel
        .send(ParameterStatus::new("is_superuser".into(), if session.is_superuser() { "on" } else { "off" }.into()))?;
    Connection {
        channel,
        session,
        prepared: PreparedStatements::default(),
        cursors: Cursors::default(),
        reported: Default::default(),
    }
    .serve()
    .await
}

pub(crate) fn read(sql: &str) -> Result<Vec<Parsed>, SqlError> {
    /// Parsing longer SQL takes over a millisecond, which is too long to block the async runtime.
    const BRIEF_BYTES: usize = 4096;
    if sql.len() > BRIEF_BYTES { block_in_place(async { parse(sql) }) } else { parse(sql) }
}

impl Connection<'_> {
    async fn serve(&mut self) -> Result<(), Failure> {
        self.ready().await?;
        // After an error in the extended protocol, all messages up to Sync are skipped.
        let mut skipping = false;
        loop {
            let (outcome, ends_exchange) = match self.receive(ClientWait::Idle).await? {
                Ok(Request::Terminate(_)) => return Ok(()),
                Ok(Request::Sync(_)) => {
                    (self.session.settle(self.channel.hung_up()).await.map_err(Failure::from), true)
                }
                _ if skipping => continue,
                Ok(Request::Query(query)) => (self.simple(&query.query).await, true),
                Ok(Request::Flush(_)) => (self.flush().await, false),
                // Ignore the remaining messages of a COPY that has failed.
                Ok(Request::CopyData(_) | Request::CopyDone(_) | Request::CopyFail(_)) => continue,
                Ok(request) => (self.extended(request).await, false),
                Err((kind, error)) => (Err(error.into()), kind == b'Q'),
            };
            match outcome {
                Ok(()) => {}
                Err(Failure::Statement(error)) => {
                    self.session.fail();
                    self.send_notices()?;
                    self.channel.send_error("ERROR", &error)?;
                    self.flush().await?;
                    skipping = true;
                }
                Err(end) => return Err(end),
            }
            if ends_exchange {
                skipping = false;
                self.ready().await?;
            } else if self.channel.is_full() {
                self.flush().await?;
            }
        }
    }

    pub(super) async fn receive(&mut self, waiting: ClientWait) -> Result<Result<Request, (u8, SqlError)>, Failure> {
        self.session.wait(waiting, self.channel.receive()).await?
    }

    pub(super) async fn flush(&mut self) -> Result<(), Failure> {
        self.session.wait(ClientWait::Midway, self.channel.flush()).await?
    }

    async fn ready(&mut self) -> Result<(), Failure> {
        for (key, reported) in REPORTED.into_iter().zip(&mut self.reported) {
            let (_, value) = self.session.settings().get(key)?;
            if reported.as_deref() != Some(value) {
                self.channel.send(ParameterStatus::new(key.into(), reported.insert(value.into()).clone()))?;
            }
        }
        let status = match self.session.transaction_state() {
            TransactionState::Implicit => TransactionStatus::Idle,
            TransactionState::Open => TransactionStatus::Transaction,
            TransactionState::Failed => TransactionStatus::Error,
        };
        if status == TransactionStatus::Idle {
            self.prepared.close_portals();
        }
        self.session.rest();
        self.channel.send(ReadyForQuery::new(status))?;
        self.flush().await
    }

    pub(super) fn send_notices(&mut self) -> Result<(), Failure> {
        self.session.take_notices().iter().try_for_each(|notice| self.channel.send_notice(notice))
    }

    async fn simple(&mut self, sql: &str) -> Result<(), Failure> {
        let statements = read(sql).inspect_err(|error| self.session.refuse(sql, error))?;
        if statements.is_empty() {
            self.channel.send(EmptyQueryResponse::new())?;
        }
        for (index, statement) in statements.iter().enumerate() {
            let watch = self.session.watch();
            let mut progress = self.start(statement, &[], &watch).await?;
            let formats = self.cursors.formats(&progress);
            if let Some(columns) = self.columns(&progress)? {
                self.channel.send(row_description(columns, &formats)?)?;
            }
            let tag = self.advance(&mut progress, &formats, None, &watch).await?;
            if index + 1 == statements.len() {
                self.session.settle(self.channel.hung_up()).await?;
            }
            self.channel.send(CommandComplete::new(tag.unwrap_or_default()))?;
            if self.channel.is_full() {
                self.flush().await?;
            }
        }
        Ok(())
    }

    /// Runs a statement up to its first row, or through its COPY.
    pub(super) async fn start(
        &mut self,
        parsed: &Parsed,
        values: &[ScalarValue],
        watch: &StatementWatch,
    ) -> Result<PortalProgress, Failure> {
        let had_failed = self.session.transaction_state() == TransactionState::Failed;
        let outcome = self.session.execute(parsed, values, watch, self.channel.hung_up()).await;
        if let Statement::Commit | Statement::Rollback = parsed.statement {
            self.cursors
                .end_transaction(matches!(parsed.statement, Statement::Commit) && !had_failed && outcome.is_ok());
        }
        let outcome = outcome?;
        match &parsed.statement {
            Statement::Deallocate(name) => self.prepared.deallocate(name.as_deref())?,
            Statement::Close(name) => self.cursors.close(name.as_deref())?,
            Statement::DiscardAll => self.prepared.deallocate(None).and(self.cursors.close(None))?,
            _ => {}
        }
        self.send_notices()?;
        Ok(match (outcome, &parsed.statement) {
            (_, Statement::Fetch { name, count }) => PortalProgress::Fetching { name: name.clone(), left: *count },
            (_, Statement::Move { name, count }) => {
                PortalProgress::Done(format!("MOVE {}", self.pass_over(name, *count, watch).await?))
            }
            (Outcome::Rows(rows), Statement::Declare { name, is_binary, is_held, .. }) => {
                let in_transaction = self.session.transaction_state() == TransactionState::Open;
                self.cursors.declare(name, rows, *is_binary, *is_held, in_transaction)?;
                PortalProgress::Done("DECLARE CURSOR".into())
            }
            (Outcome::Done(tag), _) => PortalProgress::Done(tag),
            (Outcome::Rows(rows), _) => PortalProgress::Sending(Box::new(Cursor::new(rows))),
            (Outcome::CopyIn(columns, format), _) => {
                PortalProgress::Done(format!("COPY {}", block_in_place(self.copy_in(columns, format.binary, watch))?))
            }
            (Outcome::CopyOut(rows, format), _) => {
                PortalProgress::Done(format!("COPY {}", self.copy_out(rows, &format, watch).await?))
            }
        })
    }
}
