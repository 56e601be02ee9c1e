//! One connection's loop, and the simple query protocol.

use std::time::Duration;

use datafusion::common::ScalarValue;
use hopgate_executor::sql::{Definition, Parsed, ProjectionChange, SqlState, Statement, apart, parse};
use hopgate_executor::{Outcome, Rows, Session, TransactionState};
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::copy::CopyInResponse;
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse, ReadyForQuery, TransactionStatus};
use pgwire::messages::startup::{Authentication, BackendKeyData, ParameterStatus, SecretKey};
use tokio::net::TcpStream;

use super::cancel::{Enrolment, Watch, shutting_down};
use super::channel::{Channel, Failure, violation};
use super::extended::Prepared;
use super::results::{Cursor, Formats, row_description};
use super::{Shared, startup};

/// The settings that a client is told of, at the start and whenever they change.
const REPORTED: [&str; 9] = [
    "application_name",
    "client_encoding",
    "DateStyle",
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
    pub(super) prepared: Prepared,
    shared: &'a Shared,
    enrolment: Enrolment<'a>,
    reported: [Option<String>; REPORTED.len()],
}

/// How far a statement has come once it needs nothing more from the client.
pub(super) enum Started {
    Done(String),
    Rows(Rows),
}

pub(super) async fn run(socket: TcpStream, shared: &Shared) {
    let mut channel = Channel::new(socket);
    if let Err(Failure::Statement(error) | Failure::Fatal(error)) = converse(&mut channel, shared).await
        && channel.send_error("FATAL", &error).is_ok()
    {
        // The connection ends whether or not the client hears why.
        let _ = tokio::time::timeout(Duration::from_secs(5), channel.flush()).await;
    }
}

async fn converse(channel: &mut Channel, shared: &Shared) -> Result<(), Failure> {
    let greeting = tokio::time::timeout(Duration::from_secs(60), startup::negotiate(channel, shared));
    let (user, settings) =
        shared.stopping.run_until_cancelled(greeting).await.and_then(Result::ok).ok_or(Failure::Closed)??;
    let _seat = shared
        .sessions
        .try_acquire()
        .map_err(|_| SqlState::TooManyConnections.error("sorry, too many clients already"))?;
    let enrolment = shared.cancels.enrol();
    channel.send(Authentication::Ok)?;
    channel.send(BackendKeyData::new(enrolment.key.0, SecretKey::I32(enrolment.key.1)))?;
    let session = Session::new(shared.engine.clone(), &user, settings);
    Connection { channel, session, prepared: Prepared::default(), shared, enrolment, reported: Default::default() }
        .serve()
        .await
}

pub(super) fn read(sql: &str) -> Result<Vec<Parsed>, Failure> {
    /// To parse more takes over a millisecond.
    const BRIEF_BYTES: usize = 4096;
    Ok(if sql.len() > BRIEF_BYTES { apart(async { parse(sql) }) } else { parse(sql) }?)
}

impl Connection<'_> {
    async fn serve(&mut self) -> Result<(), Failure> {
        self.ready().await?;
        // After an error in the extended protocol, everything up to Sync is passed over.
        let mut skipping = false;
        loop {
            let (outcome, ends_exchange) = match self.receive().await? {
                Ok(Request::Terminate(_)) => return Ok(()),
                Ok(Request::Sync(_)) => (self.session.settle().await.map_err(Failure::from), true),
                _ if skipping => continue,
                Ok(Request::Query(query)) => (self.simple(&query.query).await, true),
                Ok(Request::Flush(_)) => (self.channel.flush().await, false),
                // The rest of a COPY that has failed.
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
                    self.channel.flush().await?;
                    skipping = true;
                }
                Err(end) => return Err(end),
            }
            if ends_exchange {
                skipping = false;
                self.ready().await?;
            } else if self.channel.is_full() {
                self.channel.flush().await?;
            }
        }
    }

    async fn receive(&mut self) -> Result<Result<Request, (u8, hopgate_executor::sql::SqlError)>, Failure> {
        self.shared.stopping.run_until_cancelled(self.channel.receive()).await.ok_or_else(shutting_down)?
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
        if status != TransactionStatus::Transaction {
            self.prepared.close_portals();
        }
        self.channel.send(ReadyForQuery::new(status))?;
        self.channel.flush().await
    }

    pub(super) fn send_notices(&mut self) -> Result<(), Failure> {
        self.session.take_notices().iter().try_for_each(|notice| self.channel.send_notice(notice))
    }

    pub(super) fn watch(&self) -> Watch {
        self.enrolment.watch(&self.shared.stopping, self.session.settings().statement_timeout)
    }

    async fn simple(&mut self, sql: &str) -> Result<(), Failure> {
        let statements = read(sql)?;
        if statements.is_empty() {
            self.channel.send(EmptyQueryResponse::new())?;
        }
        for (index, statement) in statements.iter().enumerate() {
            let watch = self.watch();
            let tag = match self.start(statement, &[], &watch).await? {
                Started::Done(tag) => tag,
                Started::Rows(rows) => {
                    self.channel.send(row_description(rows.columns(), &Formats::default())?)?;
                    let sent = self.send_rows(&mut Cursor::new(rows), &Formats::default(), None, &watch).await?;
                    format!("SELECT {}", sent.rows)
                }
            };
            if index + 1 == statements.len() {
                self.session.settle().await?;
            }
            self.channel.send(CommandComplete::new(tag))?;
        }
        Ok(())
    }

    /// Runs a statement up to its first row, or through its COPY.
    pub(super) async fn start(
        &mut self,
        parsed: &Parsed,
        values: &[ScalarValue],
        watch: &Watch,
    ) -> Result<Started, Failure> {
        let outcome = match &parsed.statement {
            Statement::Define(Definition::AlterProjection { change: ProjectionChange::Refresh, .. })
            | Statement::Query(_)
            | Statement::CopyOut { .. } => {
                watch.over(self.session.execute(parsed, values), self.channel.hung_up()).await?
            }
            Statement::Explain(..) | Statement::Write(_) => {
                apart(watch.over(self.session.execute(parsed, values), self.channel.hung_up()))?
            }
            // These take effect even if nobody waits, so to report them as cancelled would be untrue.
            _ => self.session.execute(parsed, values).await?,
        };
        match &parsed.statement {
            Statement::Deallocate(name) => self.prepared.deallocate(name.as_deref())?,
            Statement::DiscardAll => self.prepared.deallocate(None)?,
            _ => {}
        }
        self.send_notices()?;
        Ok(match outcome {
            Outcome::Done(tag) => Started::Done(tag),
            Outcome::Rows(rows) => Started::Rows(rows),
            Outcome::CopyIn(fields) => Started::Done(format!("COPY {}", apart(self.copy_in(fields, watch))?)),
            Outcome::CopyOut(rows, format) => {
                Started::Done(format!("COPY {}", self.copy_out(rows, &format, watch).await?))
            }
        })
    }

    async fn copy_in(&mut self, fields: usize, watch: &Watch) -> Result<u64, Failure> {
        self.channel.send(CopyInResponse::new(0, fields as i16, vec![0; fields]))?;
        self.channel.flush().await?;
        loop {
            match self.receive().await?.map_err(|(_, error)| error)? {
                Request::CopyData(chunk) => {
                    watch.over(self.session.copy_data(&chunk.data), std::future::pending()).await?
                }
                Request::CopyDone(_) => return Ok(self.session.copy_done().await?),
                Request::CopyFail(fail) => {
                    return Err(SqlState::QueryCanceled
                        .error(format!("COPY from stdin failed: {}", fail.message))
                        .into());
                }
                Request::Flush(_) | Request::Sync(_) => {}
                _ => return Err(Failure::Fatal(violation("a message other than data came during COPY"))),
            }
        }
    }
}
