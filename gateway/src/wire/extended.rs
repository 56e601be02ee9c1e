//! The extended query protocol: prepared statements, and portals that bind them to values.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::ScalarValue;
use hopgate_exec::make_room;
use hopgate_executor::{Description, ResultColumn, StatementWatch};
use hopgate_pg_catalog::{PgType, Scalar};
use hopgate_sql::{Parsed, Statement, room_to_parse};
use hopgate_types::{SqlError, SqlState};
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{Bind, BindComplete, CloseComplete, Parse, ParseComplete, PortalSuspended};
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse};

use super::channel::{Failure, STALE_STATEMENT, violation};
use super::connection::{Connection, read};
use super::results::{FormatCodes, PortalProgress, row_description};
use crate::values::decode;

const MOST_STATEMENTS: usize = 10_000;
/// The limit on a connection's prepared SQL text, which takes far more memory once it is parsed.
const MOST_STATEMENT_BYTES: usize = 32 << 20;
const MOST_PORTALS: usize = 100;
/// A driver's cache of statements is never refused because another connection's query is large.
const ALWAYS_KEPT_BYTES: usize = 8 << 20;

/// A connection's prepared statements and portals. The unnamed one of each has the empty name.
#[derive(Default)]
pub(super) struct PreparedStatements {
    statements: HashMap<String, Arc<PreparedStatement>>,
    portals: HashMap<String, Portal>,
}

/// A parsed statement. It holds no plan, so each execution sees the current catalog and settings.
struct PreparedStatement {
    /// `None` for the empty query.
    parsed: Option<Parsed>,
    bytes: usize,
    /// An estimate of the memory that its syntax tree takes.
    parsed_bytes: usize,
    parameters: Vec<ResultColumn>,
    columns: Option<Vec<ResultColumn>>,
}

struct Portal {
    statement: Arc<PreparedStatement>,
    values: Vec<ScalarValue>,
    value_bytes: usize,
    formats: FormatCodes,
    /// `None` until the portal's statement has started.
    progress: Option<PortalProgress>,
}

impl PreparedStatements {
    pub(super) fn close_portals(&mut self) {
        self.portals.clear();
    }

    pub(super) fn deallocate(&mut self, name: Option<&str>) -> Result<(), SqlError> {
        match name {
            Some(name) => self.statements.remove(name).map(drop).ok_or_else(|| no_statement(name)),
            None => {
                self.statements.retain(|name, _| name.is_empty());
                Ok(())
            }
        }
    }

    fn statement(&self, name: &str) -> Result<Arc<PreparedStatement>, SqlError> {
        self.statements.get(name).cloned().ok_or_else(|| no_statement(name))
    }
}

fn no_statement(name: &str) -> SqlError {
    SqlState::InvalidSqlStatementName.error(format!("prepared statement \"{name}\" does not exist"))
}

fn no_portal(name: &str) -> SqlError {
    SqlState::InvalidCursorName.error(format!("portal \"{name}\" does not exist"))
}

pub(super) fn too_many(most: usize, what: &str) -> SqlError {
    SqlState::ProgramLimitExceeded
        .error(format!("a connection may have {most} {what}"))
        .with_hint("Close those that are no longer used.")
}

/// The type that a client declares for a parameter, if it declares one.
fn declared_type(oid: u32) -> Result<Option<PgType>, SqlError> {
    match PgType::from_oid(oid) {
        _ if oid == 0 || oid == Scalar::Unknown as u32 => Ok(None),
        Some(kind) if kind.sent() == kind => Ok(Some(kind)),
        _ => Err(SqlError::unsupported(format!("a parameter of the Postgres type {oid}"))),
    }
}

impl Connection<'_> {
    pub(super) async fn extended(&mut self, request: Request) -> Result<(), Failure> {
        match request {
            Request::Parse(message) => {
                // Ignore a failure here. Running the statement reports it, unless the statement is ROLLBACK.
                let _ = self.session.catch_up().await;
                self.parse(message)
            }
            Request::Bind(message) => self.bind(message),
            Request::Describe(message) => self.describe(message.target_type, &message.name.unwrap_or_default()),
            Request::Execute(message) => {
                self.execute(
                    message.name.unwrap_or_default(),
                    u64::try_from(message.max_rows).ok().filter(|rows| *rows > 0),
                )
                .await
            }
            Request::Close(message) => {
                let name = message.name.unwrap_or_default();
                match message.target_type {
                    b'S' => drop(self.prepared.statements.remove(&name)),
                    _ => drop(self.prepared.portals.remove(&name)),
                }
                self.channel.send(CloseComplete::new())
            }
            _ => Err(Failure::Fatal(violation("a message came out of turn"))),
        }
    }

    fn parse(&mut self, message: Parse) -> Result<(), Failure> {
        let name = message.name.unwrap_or_default();
        if name.is_empty() {
            self.prepared.statements.remove("");
        } else if self.prepared.statements.contains_key(&name) {
            return Err(SqlState::DuplicatePreparedStatement
                .error(format!("prepared statement \"{name}\" already exists"))
                .into());
        } else if self.prepared.statements.len() >= MOST_STATEMENTS {
            return Err(too_many(MOST_STATEMENTS, "prepared statements").into());
        } else if self.prepared.statements.values().map(|it| it.bytes).sum::<usize>() > MOST_STATEMENT_BYTES {
            return Err(too_many(MOST_STATEMENT_BYTES >> 20, "MB of prepared statements").into());
        } else {
            check_room_beside(
                self.prepared.statements.values().map(|it| it.parsed_bytes).sum(),
                "prepared statements",
            )?;
        }
        let mut statements = read(&message.query).inspect_err(|error| self.session.refuse(&message.query, error))?;
        let parsed = statements.pop();
        if !statements.is_empty() {
            return Err(SqlState::SyntaxError
                .error("cannot insert multiple commands into a prepared statement")
                .into());
        }
        let declared = message.type_oids.iter().map(|oid| declared_type(*oid)).collect::<Result<Vec<_>, _>>()?;
        let mut description = self
            .session
            .watch()
            .during(|| parsed.as_ref().map(|it| self.session.describe(&it.statement, &declared)).transpose())
            .inspect_err(|error| self.session.refuse(&message.query, error))?
            .unwrap_or_default();
        if let Some(Parsed { statement: Statement::Fetch { name, .. }, .. }) = &parsed {
            description.columns = Some(self.cursors.get(name)?.rows.columns().into());
        }
        for (parameter, declared) in description.parameters.iter_mut().zip(declared) {
            parameter.pg_type = declared.unwrap_or(parameter.pg_type);
        }
        let Description { parameters, columns } = description;
        let statement = PreparedStatement {
            parsed,
            bytes: message.query.len(),
            parsed_bytes: room_to_parse(&message.query),
            parameters,
            columns,
        };
        self.prepared.statements.insert(name, Arc::new(statement));
        self.channel.send(ParseComplete::new())
    }

    fn bind(&mut self, message: Bind) -> Result<(), Failure> {
        let statement = self.prepared.statement(&message.statement_name.unwrap_or_default())?;
        let (given, wanted) = (message.parameters.len(), statement.parameters.len());
        if given != wanted {
            return Err(violation(format!("Bind has {given} parameters, and the statement takes {wanted}")).into());
        }
        let name = message.portal_name.unwrap_or_default();
        if !name.is_empty() && self.prepared.portals.len() >= MOST_PORTALS {
            // Finished portals hold no rows, so they can be dropped to make room.
            self.prepared.portals.retain(|_, portal| !matches!(portal.progress, Some(PortalProgress::Done(_))));
            if self.prepared.portals.len() >= MOST_PORTALS {
                return Err(too_many(MOST_PORTALS, "open portals").into());
            }
        }
        let value_bytes = message.parameters.iter().flatten().map(|bytes| bytes.len()).sum();
        if !name.is_empty() {
            check_room_beside(self.prepared.portals.values().map(|it| it.value_bytes).sum(), "portals")?;
        }
        let encodings = FormatCodes::new(message.parameter_format_codes, given)?;
        let values =
            message.parameters.iter().zip(&statement.parameters).enumerate().map(|(index, (bytes, parameter))| {
                decode(bytes.as_deref(), parameter, encodings.is_binary(index), &self.session.settings().zone)
                    .map_err(|error| SqlError { message: format!("parameter ${}: {error}", index + 1), ..error })
            });
        let values = values.collect::<Result<_, _>>()?;
        let formats = match &statement.columns {
            Some(columns) => FormatCodes::new(message.result_column_format_codes, columns.len())?,
            None => FormatCodes::default(),
        };
        self.prepared.portals.insert(name, Portal { statement, values, value_bytes, formats, progress: None });
        self.channel.send(BindComplete::new())
    }

    fn describe(&mut self, target: u8, name: &str) -> Result<(), Failure> {
        let (statement, formats) = if target == b'S' {
            let statement = self.prepared.statement(name)?;
            self.channel
                .send(ParameterDescription::new(statement.parameters.iter().map(|it| it.pg_type.oid()).collect()))?;
            (statement, FormatCodes::default())
        } else if let Ok(cursor) = self.cursors.get(name) {
            return self.channel.send(row_description(cursor.rows.columns(), &FormatCodes::default())?);
        } else {
            let portal = self.prepared.portals.get(name).ok_or_else(|| no_portal(name))?;
            (portal.statement.clone(), portal.formats.clone())
        };
        match &statement.columns {
            Some(columns) => self.channel.send(row_description(columns, &formats)?),
            None => self.channel.send(NoData::new()),
        }
    }

    pub(super) async fn pass_over_in_portal(
        &mut self,
        name: &str,
        count: Option<u64>,
        watch: &StatementWatch,
    ) -> Result<u64, Failure> {
        let portal = self.prepared.portals.remove(name).filter(|portal| portal.statement.columns.is_some());
        let (mut portal, mut passed) = (portal.ok_or_else(|| no_portal(name))?, 0);
        self.open(&mut portal, watch).await?;
        if let Some(PortalProgress::Sending(cursor)) = &mut portal.progress {
            passed = self.skip_rows(cursor, count, watch).await?;
        }
        self.prepared.portals.insert(name.into(), portal);
        Ok(passed)
    }

    /// Starts a portal's statement, unless it is empty or has started.
    async fn open(&mut self, portal: &mut Portal, watch: &StatementWatch) -> Result<(), Failure> {
        let Some(parsed) = &portal.statement.parsed else { return Ok(()) };
        self.session.check_accepts(&parsed.statement)?;
        if portal.progress.is_none() {
            let progress = self.start(parsed, &portal.values, watch).await?;
            let types =
                |columns: &[ResultColumn]| columns.iter().map(|it| (it.name.clone(), it.pg_type)).collect::<Vec<_>>();
            if portal.statement.columns.as_deref().map(types) != self.columns(&progress)?.map(types) {
                return Err(SqlState::FeatureNotSupported
                    .error(STALE_STATEMENT)
                    .with_hint("The columns have changed since the statement was prepared. Prepare it again.")
                    .into());
            }
            portal.progress = Some(progress);
        }
        Ok(())
    }

    async fn execute(&mut self, name: String, limit: Option<u64>) -> Result<(), Failure> {
        let mut portal = self.prepared.portals.remove(&name).ok_or_else(|| no_portal(&name))?;
        let watch = self.session.watch();
        self.open(&mut portal, &watch).await?;
        let Some(progress) = &mut portal.progress else { return self.channel.send(EmptyQueryResponse::new()) };
        match self.advance(progress, &portal.formats, limit, &watch).await? {
            Some(tag) => self.channel.send(CommandComplete::new(tag))?,
            None => self.channel.send(PortalSuspended::new())?,
        }
        self.prepared.portals.insert(name, portal);
        Ok(())
    }
}

/// Lets a connection keep one more object only while the process has as much memory free as `held` takes already.
fn check_room_beside(held: usize, what: &str) -> Result<(), SqlError> {
    make_room(held.saturating_sub(ALWAYS_KEPT_BYTES)).map_err(|_| {
        SqlState::OutOfMemory
            .error(format!(
                "the connection's {what} hold about {} MB, and --memory-limit leaves no room for more",
                held >> 20
            ))
            .with_hint("Close some of them.")
    })
}
