//! One connection's side of the engine: its settings, its transaction, and the statements that it runs.
//!
//! Start at [`Session::execute`], which dispatches a statement to `query`, `write`, `ddl` or `jobs`.

mod admission;
mod commit;
mod connections;
mod deadlocks;
mod definitions;
mod describe;
mod pending;
mod snapshot;
mod transaction;

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use datafusion::common::ScalarValue;
use hopgate_exec::{ResourceScope, block_in_place};
use hopgate_manager::Role;
use hopgate_sql::{DdlStatement, Parsed, ProjectionChange, Settings, Statement, is_tuning_setting};
use hopgate_types::{CopyFormat, Dialect, Notice, Result, SqlError, SqlState, before_secrets, quote};
use tracing::Instrument;

pub(crate) use admission::{AdmissionQueues, AdmissionSlot};
pub use connections::{ClientWait, StatementWatch};
pub(crate) use connections::{Connections, SessionInfo, cancelled};
pub(crate) use deadlocks::LockWaits;
pub use describe::Description;
pub use transaction::TransactionState;

use crate::auth::{RoleAccess, requires_password};
use crate::catalog::Temporaries;
use crate::jobs::StatementSet;
use crate::observe::QueryRecord;
use crate::query::parameters;
use crate::write::CopyInProgress;
use crate::{Engine, QueryHandle, ResultColumn, ResultStream};
use admission::AdmissionQueue;
use definitions::DraftCatalog;
use transaction::Transaction;

/// The identity and settings that a session starts with. The caller must have checked the password.
#[derive(Debug, Clone, Default)]
pub struct Login {
    pub role: String,
    /// The database name is only a label: every name reaches the same tables.
    pub database: Option<String>,
    /// The client's start-up settings, which override the role's.
    pub settings: Vec<(String, String)>,
}

/// The state of one connection or HTTP request. It runs one statement at a time.
pub struct Session {
    pub(crate) engine: Arc<Engine>,
    pub(crate) session_info: Arc<SessionInfo>,
    pub(crate) settings: Settings,
    /// What RESET goes back to.
    pub(crate) defaults: Settings,
    pub(crate) transaction: Transaction,
    pub(crate) temporaries: Temporaries,
    /// The statement set that has begun and not yet ended.
    pub(crate) statement_set: Option<StatementSet>,
    /// The catalog as it sees it, if others see another.
    draft: Option<DraftCatalog>,
    pub(crate) notices: Vec<Notice>,
    /// The dialects for which the client has already had a notice that `auto` chose them.
    pub(crate) noted_dialects: BTreeSet<Dialect>,
    pub(crate) copying: Option<CopyInProgress>,
    pub(crate) admission_queue: Option<Arc<AdmissionQueue>>,
    pub(crate) slot: Option<AdmissionSlot>,
    announced: Option<QueryRecord>,
    open_results: Vec<Weak<ResourceScope>>,
}

/// What a statement has produced when [`Session::execute`] returns.
pub enum Outcome {
    /// The statement has finished. Holds Postgres's command tag, such as `INSERT 0 3`.
    Done(String),
    Rows(ResultStream),
    CopyOut(ResultStream, CopyFormat),
    /// The session waits for rows of these columns: see [`Session::copy_data`].
    CopyIn(Vec<ResultColumn>, CopyFormat),
}

impl Session {
    pub fn new(engine: Arc<Engine>, login: Login) -> Result<Self> {
        let (objects, mut settings) = (engine.objects(), Settings::default());
        let role = objects.catalog.role(&login.role);
        if role.map_or_else(|| requires_password(&objects.catalog), |role| !role.can_login) {
            let message = format!("role \"{}\" is not permitted to log in", login.role);
            return Err(SqlState::InvalidAuthorizationSpecification.error(message));
        }
        settings.role = login.role.into();
        settings.database = login.database.map_or(settings.database, Into::into);
        engine.config.dialect.iter().try_for_each(|dialect| settings.set(Dialect::SETTING, dialect.name()))?;
        role.iter().flat_map(|role| &role.settings).try_for_each(|(key, value)| settings.set(key, value))?;
        // Drivers write start-up settings for Postgres, whatever the session's dialect is.
        let as_postgres = settings.in_dialect(Dialect::Postgres);
        login.settings.iter().try_for_each(|(key, value)| settings.set(key, &as_postgres.as_written(key, value)))?;
        Ok(Self {
            session_info: engine.connections.enter(&settings, &engine.stopping)?,
            engine,
            defaults: settings.clone(),
            settings,
            transaction: Transaction::default(),
            temporaries: Temporaries::default(),
            statement_set: None,
            draft: None,
            notices: Vec::new(),
            noted_dialects: BTreeSet::new(),
            copying: None,
            admission_queue: None,
            slot: None,
            announced: None,
            open_results: Vec::new(),
        })
    }

    /// A session for the server's own work.
    pub fn as_admin(engine: Arc<Engine>) -> Result<Self> {
        Self::new(engine, Login { role: Role::ADMIN.into(), ..Login::default() })
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    pub fn is_superuser(&self) -> bool {
        RoleAccess::new(&self.engine.objects(), &self.settings.role).is_admin
    }

    pub fn transaction_state(&self) -> TransactionState {
        self.transaction.state
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.notices.drain(..).filter(|notice| self.settings.wants(notice)).collect()
    }

    /// Commits the writes that were made outside BEGIN. They are acknowledged only after this.
    pub async fn settle(&mut self, client_gone: impl Future<Output = ()>) -> Result<()> {
        match self.transaction.state {
            TransactionState::Implicit => self.commit_changes(client_gone).await,
            TransactionState::Open | TransactionState::Failed => Ok(()),
        }
    }

    /// Undoes the uncommitted writes. It must follow every error and every cancellation.
    pub fn fail(&mut self) {
        (self.copying, self.slot) = (None, None);
        self.transaction.fail();
        self.statement_set.iter_mut().for_each(|it| it.has_failed = true);
        self.forget_draft();
    }

    /// Fails in an aborted transaction, unless the statement is COMMIT or a ROLLBACK.
    pub fn check_accepts(&self, statement: &Statement) -> Result<()> {
        match (self.transaction.state, statement) {
            (TransactionState::Implicit | TransactionState::Open, _)
            | (_, Statement::Commit | Statement::Rollback | Statement::RollbackTo(_)) => Ok(()),
            (TransactionState::Failed, _) => Err(SqlState::InFailedSqlTransaction
                .error("current transaction is aborted, commands ignored until end of transaction block")),
        }
    }

    /// Adds the next statement to the query log before it runs, so that its id is known in advance.
    pub fn announce(&mut self, parsed: &Parsed) -> QueryHandle {
        self.announced
            .insert(self.engine.queries.begin(&self.session_info, &self.settings.role, &parsed.text))
            .0
            .clone()
    }

    /// Runs a statement up to its first row, unless `watch` ends it or the client disconnects.
    pub async fn execute(
        &mut self,
        parsed: &Parsed,
        values: &[ScalarValue],
        watch: &StatementWatch,
        client_gone: impl Future<Output = ()>,
    ) -> Result<Outcome> {
        self.check_accepts(&parsed.statement)?;
        let begin = || self.engine.queries.begin(&self.session_info, &self.settings.role, &parsed.text);
        let record = self.announced.take().unwrap_or_else(begin);
        if !matches!(parsed.statement, Statement::Rollback) {
            let caught_up = if matches!(parsed.statement, Statement::RollbackTo(_)) {
                self.engine.catch_up().await
            } else {
                self.catch_up().await
            };
            // A COMMIT that fails ends its transaction all the same.

            if caught_up.is_err() && matches!(parsed.statement, Statement::Commit) {
                self.roll_back().await?;
            }
            caught_up.inspect_err(|error| record.end(Some(error)))?;
        }
        if self.statement_set.is_some() {
            return match block_in_place(watch.over(Box::pin(self.run_in_set(&parsed.statement, &record)), client_gone))
            {
                Ok(Outcome::Rows(rows)) => Ok(Outcome::Rows(self.opened(rows, record, None, watch))),
                ended => {
                    self.slot = None;
                    record.end(ended.as_ref().err());
                    ended
                }
            };
        }
        if parsed.statement.uses_rows() {
            self.begin_reading().await;
        }
        if let Statement::CopyIn { table, columns, format } = &parsed.statement {
            return self
                .begin_copy(table, columns, format, record, watch)
                .await
                .map(|columns| Outcome::CopyIn(columns, format.clone()));
        }
        if !matches!(parsed.statement, Statement::Commit | Statement::Rollback) {
            self.transaction.unsettled.take().into_iter().for_each(|earlier| earlier.end(None));
        }
        if matches!(parsed.statement, Statement::Commit) && self.transaction.state != TransactionState::Failed {
            let outcome = self.commit(client_gone).await.map(|()| Outcome::Done("COMMIT".into()));
            record.end(outcome.as_ref().err());
            return outcome;
        }
        let work = self.run(parsed, values, &record).instrument(tracing::info_span!("query", id = record.0.id()));
        let outcome = match &parsed.statement {
            Statement::Define(DdlStatement::AlterProjection { change: ProjectionChange::Refresh, .. })
            | Statement::Query(_)
            | Statement::Catalog(_)
            | Statement::Inspect(..)
            | Statement::Declare { .. }
            | Statement::CopyOut { .. } => watch.over(work, client_gone).await,
            Statement::Explain(..)
            | Statement::ExplainInsert(_)
            | Statement::BeginSet { .. }
            | Statement::Write(_)
            | Statement::CreateTableAs(_) => block_in_place(watch.over(work, client_gone)),
            // These statements must not be abandoned halfway, so the watch can end only their waits.
            _ => watch.resource_scope.clone().over(work).await,
        };
        match (outcome, self.slot.take()) {
            (Ok(Outcome::Rows(rows)), slot) => Ok(Outcome::Rows(self.opened(rows, record, slot, watch))),
            (Ok(Outcome::CopyOut(rows, format)), slot) => {
                Ok(Outcome::CopyOut(self.opened(rows, record, slot, watch), format))
            }
            (Ok(done), _) if matches!(parsed.statement, Statement::Write(_) | Statement::CreateTableAs(_)) => {
                self.end_write(record);
                Ok(done)
            }
            (ended, _) => {
                record.end(ended.as_ref().err());
                ended
            }
        }
    }

    /// Ends a write's log entry. Outside BEGIN, that is put off until the write is committed.
    pub(crate) fn end_write(&mut self, record: QueryRecord) {
        match self.transaction.state {
            TransactionState::Implicit => self.transaction.unsettled = Some(record),
            TransactionState::Open | TransactionState::Failed => record.end(None),
        }
    }

    fn opened(
        &mut self,
        rows: ResultStream,
        record: QueryRecord,
        slot: Option<AdmissionSlot>,
        watch: &StatementWatch,
    ) -> ResultStream {
        let resource_scope = Arc::new(watch.resource_scope.clone());
        self.open_results.retain(|it| it.strong_count() > 0);
        self.open_results.push(Arc::downgrade(&resource_scope));
        rows.under(record, slot, resource_scope)
    }

    /// Limits the memory that open results hold as read-ahead. The largest is exempt, and the others share a quota.
    fn check_open_results(&self) -> Result<()> {
        let sizes = || self.open_results.iter().filter_map(Weak::upgrade).map(|it| it.bytes());
        if sizes().sum::<usize>().saturating_sub(sizes().max().unwrap_or(0)) <= self.engine.config.memory_limit / 4 {
            Ok(())
        } else {
            Err(SqlState::OutOfMemory
                .error("the connection's open cursors hold more than a quarter of --memory-limit")
                .with_hint("Close one, or read it to its end."))
        }
    }

    async fn rows(
        &mut self,
        statement: &Statement,
        values: &[ScalarValue],
        record: &QueryRecord,
    ) -> Result<ResultStream> {
        self.check_open_results()?;
        let query = match statement {
            Statement::Query(query) => query,
            Statement::Catalog(query) => match self.query_catalog(query, values).await? {
                Ok(rows) => return Ok(rows),
                Err(general) => general,
            },
            _ => return Err(SqlError::internal("a statement that gives no rows was run as a query")),
        };
        self.query(query, values, record).await
    }

    async fn run(
        &mut self,
        Parsed { statement, spelling, .. }: &Parsed,
        values: &[ScalarValue],
        record: &QueryRecord,
    ) -> Result<Outcome> {
        let done = |tag: &str| Outcome::Done(tag.into());
        Ok(match statement {
            Statement::Query(_) | Statement::Catalog(_) => Outcome::Rows(self.rows(statement, values, record).await?),
            Statement::Declare { is_held: false, .. } if self.transaction.state == TransactionState::Implicit => {
                return Err(SqlState::NoActiveSqlTransaction.error("a cursor needs BEGIN, or WITH HOLD"));
            }
            Statement::Declare { query, .. } => Outcome::Rows(self.rows(query, values, record).await?),
            Statement::CopyOut { query, format } => {
                Outcome::CopyOut(self.rows(query, values, record).await?, format.clone())
            }
            Statement::CopyIn { .. } => return Err(SqlError::internal("COPY FROM was run as a plain statement")),
            Statement::Explain(mode, query) => {
                Outcome::Rows(ResultStream::of_batch(self.explain(*mode, query, values, record).await?))
            }
            Statement::ExplainInsert(write) => {
                Outcome::Rows(ResultStream::of_batch(self.explain_insert(write, record).await?))
            }
            Statement::Inspect(name, what) => {
                Outcome::Rows(ResultStream::of_batch(self.inspect(name, what, record).await?))
            }
            Statement::Show(what) => {
                if matches!(what, hopgate_sql::Show::Objects(_)) {
                    self.engine.refresh_statuses().await;
                }
                Outcome::Rows(ResultStream::of_batch(self.show(what)?))
            }
            Statement::Write(write) if self.is_job(write, &parameters::types_of(values))? => {
                Outcome::Rows(ResultStream::of_batch(self.start_job(std::slice::from_ref(write)).await?))
            }
            Statement::Write(write) => self.write(write, values, record).await?,
            Statement::BeginSet { first, explains } => self.begin_set(first.as_deref(), *explains)?,
            Statement::CreateTableAs(table) => Outcome::Done(format!(
                "SELECT {}",
                Box::pin(self.create_table_as(table, *spelling, values, record)).await?
            )),
            Statement::Needless { tag, tables, notice } => {
                let objects = self.objects();
                tables.iter().try_for_each(|it| {
                    RoleAccess::new(&objects, &self.settings.role).find(it, &self.settings, None).map(drop)
                })?;
                self.notices.extend(notice.map(Notice::new));
                done(tag)
            }
            Statement::SetModes(modes) => self.set_modes(modes).map(|()| done("SET"))?,
            Statement::DiscardTemporary => self.discard_temporaries().map(|()| done("DISCARD TEMP"))?,
            Statement::Define(definition) => {
                Box::pin(self.define_spelt(definition, *spelling)).await.map(|()| Outcome::Done(definition.tag()))?
            }
            Statement::Set { key, value, .. } if is_tuning_setting(key, value.as_deref()) => {
                self.notices
                    .push(Notice::new(format!("\"{key}\" only tunes Flink's own runtime, and has no effect here")));
                done(if value.is_some() { "SET" } else { "RESET" })
            }
            Statement::Set { key, value, is_local } => self
                .set(key, value.as_deref(), *is_local)
                .map(|()| done(if value.is_some() { "SET" } else { "RESET" }))?,
            Statement::ResetAll | Statement::DiscardAll => {
                if matches!(statement, Statement::DiscardAll) {
                    self.discard_temporaries()?;
                }
                let defaults = self.defaults.clone();
                self.change_settings(|settings| {
                    settings.clone_from(&defaults);
                    Ok(())
                })?;
                done(if matches!(statement, Statement::ResetAll) { "RESET" } else { "DISCARD ALL" })
            }
            Statement::Use(schema) => match self.objects() {
                objects if objects.catalog.has_schema(schema) => {
                    self.set("search_path", Some(&quote(schema)), false).map(|()| done("USE"))?
                }
                objects => return Err(RoleAccess::new(&objects, &self.settings.role).missing_schema(schema)),
            },
            Statement::Begin(modes) => self.begin(modes).await.map(|()| done("BEGIN"))?,
            Statement::Commit | Statement::Rollback => self.roll_back().await.map(|()| done("ROLLBACK"))?,
            Statement::Savepoint(name) => self.savepoint(name).await.map(|()| done("SAVEPOINT"))?,
            Statement::Release(name) => self.transaction.release(name).map(|()| done("RELEASE"))?,
            Statement::RollbackTo(name) => self.roll_back_to(name).await.map(|()| done("ROLLBACK"))?,
            Statement::Unlisten => done("UNLISTEN"),
            // Prepared statements and cursors belong to the gateway.
            Statement::Deallocate(name) => done(if name.is_some() { "DEALLOCATE" } else { "DEALLOCATE ALL" }),
            Statement::Close(_) => done("CLOSE CURSOR"),
            Statement::Fetch { .. } | Statement::Move { .. } => done(""),
        })
    }

    /// Logs text that was refused before it could run.
    pub fn refuse(&self, sql: &str, error: &SqlError) {
        // Text that does not parse has no known places for its secrets, and the message may quote them.
        let (sql, error) = match before_secrets(sql) {
            Some(start) => (
                format!("{start}…"),
                error.state.error("the statement was refused. It may hold a secret, so the rest is not kept"),
            ),
            None => (sql.into(), error.clone()),
        };
        self.engine.queries.begin(&self.session_info, &self.settings.role, &sql.into()).end(Some(&error));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.temporaries.remove(&self.temporaries.ids());
        self.engine.connections.leave(self.session_info.id);
    }
}
