//! The extended query protocol: prepared statements, and portals that bind them to values.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::ScalarValue;
use hopgate_executor::Column;
use hopgate_executor::sql::{Parsed, SqlError, SqlState};
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{Bind, BindComplete, CloseComplete, Parse, ParseComplete, PortalSuspended};
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse};

use super::channel::{Failure, violation};
use super::connection::{Connection, Started, read};
use super::decode::decode;
use super::pg_type::PgType;
use super::results::{Cursor, Formats, row_description};

const MOST_STATEMENTS: usize = 10_000;
const MOST_PORTALS: usize = 100;

/// A connection's prepared statements and portals. The unnamed one of each has the empty name.
#[derive(Default)]
pub(super) struct Prepared {
    statements: HashMap<String, Arc<Statement>>,
    portals: HashMap<String, Portal>,
}

/// It is planned anew for each execution, so it always sees the present catalog and settings.
struct Statement {
    /// `None` for the empty query.
    parsed: Option<Parsed>,
    /// With the number by which the client knows each type.
    parameters: Vec<(u32, PgType)>,
    columns: Option<Vec<Column>>,
}

struct Portal {
    statement: Arc<Statement>,
    values: Vec<ScalarValue>,
    formats: Formats,
    progress: Progress,
}

enum Progress {
    NotStarted,
    Suspended(Box<Cursor>),
    Done(String),
}

impl Prepared {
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

    fn statement(&self, name: &str) -> Result<Arc<Statement>, SqlError> {
        self.statements.get(name).cloned().ok_or_else(|| no_statement(name))
    }
}

fn no_statement(name: &str) -> SqlError {
    SqlState::InvalidSqlStatementName.error(format!("prepared statement \"{name}\" does not exist"))
}

fn no_portal(name: &str) -> SqlError {
    SqlState::InvalidCursorName.error(format!("portal \"{name}\" does not exist"))
}

fn too_many(most: usize, what: &str) -> Failure {
    SqlState::ProgramLimitExceeded
        .error(format!("a connection may have {most} {what}"))
        .with_hint("Close those that are no longer used.")
        .into()
}

impl Connection<'_> {
    pub(super) async fn extended(&mut self, request: Request) -> Result<(), Failure> {
        match request {
            Request::Parse(message) => self.parse(message),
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
            return Err(too_many(MOST_STATEMENTS, "prepared statements"));
        }
        let mut statements = read(&message.query)?;
        let parsed = statements.pop();
        if !statements.is_empty() {
            return Err(SqlState::SyntaxError
                .error("cannot insert multiple commands into a prepared statement")
                .into());
        }
        let declared = message.type_oids.iter().map(|oid| PgType::of_parameter(*oid)).collect::<Result<Vec<_>, _>>()?;
        let zone = &self.session.settings().zone;
        let types: Vec<_> = declared.iter().map(|it| it.map(|it| it.data_type(zone))).collect();
        let description =
            parsed.as_ref().map(|it| self.session.describe(&it.statement, &types)).transpose()?.unwrap_or_default();
        let parameters = description.parameters.iter().enumerate().map(|(index, inferred)| match declared.get(index) {
            Some(Some(declared)) => (message.type_oids[index], *declared),
            _ => (PgType::of(inferred).oid(), PgType::of(inferred)),
        });
        let statement = Statement { parsed, parameters: parameters.collect(), columns: description.columns };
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
            // A portal that has run to its end holds nothing that anyone could miss.
            self.prepared.portals.retain(|_, portal| !matches!(portal.progress, Progress::Done(_)));
            if self.prepared.portals.len() >= MOST_PORTALS {
                return Err(too_many(MOST_PORTALS, "open portals"));
            }
        }
        let encodings = Formats::new(message.parameter_format_codes, given)?;
        let values =
            message.parameters.iter().zip(&statement.parameters).enumerate().map(|(index, (bytes, (_, kind)))| {
                decode(bytes.as_deref(), *kind, encodings.is_binary(index), &self.session.settings().zone)
                    .map_err(|error| SqlError { message: format!("parameter ${}: {error}", index + 1), ..error })
            });
        let values = values.collect::<Result<_, _>>()?;
        let formats = match &statement.columns {
            Some(columns) => Formats::new(message.result_column_format_codes, columns.len())?,
            None => Formats::default(),
        };
        self.prepared.portals.insert(name, Portal { statement, values, formats, progress: Progress::NotStarted });
        self.channel.send(BindComplete::new())
    }

    fn describe(&mut self, target: u8, name: &str) -> Result<(), Failure> {
        let (statement, formats) = if target == b'S' {
            let statement = self.prepared.statement(name)?;
            self.channel.send(ParameterDescription::new(statement.parameters.iter().map(|(oid, _)| *oid).collect()))?;
            (statement, Formats::default())
        } else {
            let portal = self.prepared.portals.get(name).ok_or_else(|| no_portal(name))?;
            (portal.statement.clone(), portal.formats.clone())
        };
        match &statement.columns {
            Some(columns) => self.channel.send(row_description(columns, &formats)?),
            None => self.channel.send(NoData::new()),
        }
    }

    async fn execute(&mut self, name: String, limit: Option<u64>) -> Result<(), Failure> {
        let mut portal = self.prepared.portals.remove(&name).ok_or_else(|| no_portal(&name))?;
        let Some(parsed) = &portal.statement.parsed else {
            return self.channel.send(EmptyQueryResponse::new());
        };
        let watch = self.watch();
        let progress = match portal.progress {
            Progress::NotStarted => match self.start(parsed, &portal.values, &watch).await? {
                Started::Done(tag) => Progress::Done(tag),
                Started::Rows(rows) => {
                    let types = |columns: &[Column]| {
                        columns.iter().map(|it| (it.name.clone(), PgType::of(&it.data_type))).collect::<Vec<_>>()
                    };
                    if portal.statement.columns.as_deref().map(types) != Some(types(rows.columns())) {
                        let error = SqlState::FeatureNotSupported.error("cached plan must not change result type");
                        return Err(error
                            .with_hint("The columns have changed since the statement was prepared. Prepare it again.")
                            .into());
                    }
                    Progress::Suspended(Box::new(Cursor::new(rows)))
                }
            },
            started => started,
        };
        portal.progress = match progress {
            Progress::Suspended(mut cursor) => match self.send_rows(&mut cursor, &portal.formats, limit, &watch).await?
            {
                sent if sent.is_all => self
                    .channel
                    .send(CommandComplete::new(format!("SELECT {}", sent.rows)))
                    .map(|()| Progress::Done("SELECT 0".into()))?,
                _ => self.channel.send(PortalSuspended::new()).map(|()| Progress::Suspended(cursor))?,
            },
            Progress::Done(tag) => {
                self.channel.send(CommandComplete::new(tag.clone())).map(|()| Progress::Done(tag))?
            }
            Progress::NotStarted => Progress::NotStarted,
        };
        self.prepared.portals.insert(name, portal);
        Ok(())
    }
}
