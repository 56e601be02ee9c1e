//! One connection's side of the engine: its settings, its transaction, and the statements that it runs.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use hopgate_exec::{Budget, apart};
use hopgate_manager::Role;
use hopgate_pg_catalog::PgType;
use hopgate_sql::{
    Definition, ExplainMode, Parsed, ProjectionChange, Query, Settings, Spelling, Statement, WriteKind, settle_types,
};
use hopgate_streaming::Changelog;
use hopgate_types::{CopyFormat, Dialect, Notice, Result, SqlError, SqlState, quote};
use tracing::Instrument;

use crate::access::{Access, requires_password};
use crate::admission::{Gate, Slot};
use crate::connections::Presence;
use crate::query_log::Record;
use crate::rows::columns_of;
use crate::transaction::Transaction;
use crate::write::Copying;
use crate::{Column, Engine, QueryHandle, Rows, TransactionState, Watch, explain, jobs, parameters, streams};

/// Who a session is for. Whoever asks for it has checked the password.
#[derive(Debug, Clone, Default)]
pub struct Login {
    pub role: String,
    /// Any name reaches the same tables.
    pub database: Option<String>,
    /// They win over the role's.
    pub settings: Vec<(String, String)>,
}

pub struct Session {
    pub(crate) engine: Arc<Engine>,
    pub(crate) presence: Arc<Presence>,
    pub(crate) settings: Settings,
    /// What RESET goes back to.
    pub(crate) defaults: Settings,
    pub(crate) transaction: Transaction,
    pub(crate) notices: Vec<Notice>,
    /// Those that a notice has said `auto` to choose.
    pub(crate) noted_dialects: BTreeSet<Dialect>,
    pub(crate) copying: Option<Copying>,
    pub(crate) gate: Option<Arc<Gate>>,
    pub(crate) slot: Option<Slot>,
    announced: Option<Record>,
    open_results: Vec<Weak<Budget>>,
}

/// What a statement takes and gives.
#[derive(Debug, Clone, Default)]
pub struct Description {
    pub parameters: Vec<Column>,
    /// `None` if it gives no rows.
    pub columns: Option<Vec<Column>>,
}

pub enum Outcome {
    /// With Postgres's tag for the command, such as `INSERT 0 3`.
    Done(String),
    Rows(Rows),
    CopyOut(Rows, CopyFormat),
    /// The session waits for rows of these columns: see [`Session::copy_data`].
    CopyIn(Vec<Column>, CopyFormat),
}

fn unnamed(types: Vec<DataType>) -> Vec<Column> {
    types.into_iter().map(|data_type| Column::new(String::new(), data_type)).collect()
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
        // Drivers write these for Postgres, whatever the dialect is.
        let as_postgres = settings.in_dialect(Dialect::Postgres);
        login.settings.iter().try_for_each(|(key, value)| settings.set(key, &as_postgres.as_written(key, value)))?;
        Ok(Self {
            presence: engine.connections.enter(&settings, &engine.stopping)?,
            engine,
            defaults: settings.clone(),
            settings,
            transaction: Transaction::default(),
            notices: Vec::new(),
            noted_dialects: BTreeSet::new(),
            copying: None,
            gate: None,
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
        Access::new(&self.engine.objects(), &self.settings.role).is_admin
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
            TransactionState::Implicit => self.commit_writes(client_gone).await,
            TransactionState::Open | TransactionState::Failed => Ok(()),
        }
    }

    /// Undoes the uncommitted writes. It must follow every error and every cancellation.
    pub fn fail(&mut self) {
        (self.copying, self.slot) = (None, None);
        self.transaction.fail();
    }

    /// Finds the types of a statement's parameters and columns without running it.
    pub fn describe(&self, statement: &Statement, declared: &[Option<PgType>]) -> Result<Description> {
        self.check_accepts(statement)?;
        let types: Vec<_> = declared.iter().map(|it| it.map(|it| it.data_type(&self.settings.zone))).collect();
        let of_batch = |batch: datafusion::arrow::array::RecordBatch| Some(columns_of(&batch.schema()));
        let given = || unnamed(types.iter().map(|it| it.clone().unwrap_or(DataType::Utf8)).collect());
        Ok(match statement {
            Statement::Query(query) => self.describe_query(query, &types)?,
            Statement::Catalog(query) => match self.describe_catalog(query, declared)? {
                Ok(description) => description,
                Err(general) => self.describe_query(general, &types)?,
            },
            Statement::CopyOut { query, .. } | Statement::Declare { query, .. } => {
                Description { columns: None, ..self.describe(query, declared)? }
            }
            Statement::Explain(mode, query) => {
                let empty =
                    if *mode == ExplainMode::Rewrite { explain::explanations(&[])? } else { explain::plan_lines(&[])? };
                Description { columns: of_batch(empty), ..self.describe_query(query, &types)? }
            }
            Statement::Write(write) => {
                let parameters = unnamed(self.write_parameters(write, &types)?);
                Description {
                    parameters,
                    columns: if self.is_job(write, &types)? { of_batch(jobs::job_ids(&[])?) } else { None },
                }
            }
            Statement::ExplainInsert(_) => {
                Description { parameters: given(), columns: of_batch(explain::plan_lines(&[])?) }
            }
            Statement::Inspect(_, what) => {
                Description { parameters: given(), columns: of_batch(crate::inspect::no_rows(what)?) }
            }
            Statement::Show(what) => Description { parameters: given(), columns: of_batch(self.show(what)?) },
            _ => Description { parameters: given(), columns: None },
        })
    }

    pub(crate) fn describe_query(&self, query: &Query, declared: &[Option<DataType>]) -> Result<Description> {
        let context = self.context(query)?;
        let describe = || {
            let mut plan = self.plan(&context, query, declared)?;
            let parameters = parameters::infer(&plan, declared, &[])?;
            let known: Vec<_> = parameters.iter().cloned().map(Some).collect();
            if known != declared {
                plan = self.plan(&context, query, &known)?;
            }
            let has_op = streams::is_stream(&plan, &context.settings)? && !context.settings.shows_table();
            let schema = settle_types(plan)?.schema().inner().clone();
            let schema = if has_op { Changelog::schema_of(&schema) } else { schema };
            Ok(Description { parameters: unnamed(parameters), columns: Some(columns_of(&schema)) })
        };
        match context.settings.plan_cache.then(|| query.template()).flatten() {
            Some(template) => {
                self.engine.plans.description(&context, template, declared, || apart(async { describe() }))
            }
            None => apart(async { describe() }),
        }
    }

    /// Fails in a transaction that has failed, unless the statement ends that.
    pub fn check_accepts(&self, statement: &Statement) -> Result<()> {
        match (self.transaction.state, statement) {
            (TransactionState::Implicit | TransactionState::Open, _)
            | (_, Statement::Commit | Statement::Rollback | Statement::RollbackTo(_)) => Ok(()),
            (TransactionState::Failed, _) => Err(SqlState::InFailedSqlTransaction
                .error("current transaction is aborted, commands ignored until end of transaction block")),
        }
    }

    /// Gives the next statement its place in the log before it runs.
    pub fn announce(&mut self, parsed: &Parsed) -> QueryHandle {
        self.announced.insert(self.engine.queries.begin(&self.presence, &self.settings.role, &parsed.text)).0.clone()
    }

    /// Runs a statement up to its first row, or until `watch` or the client's going ends it.
    pub async fn execute(
        &mut self,
        parsed: &Parsed,
        values: &[ScalarValue],
        watch: &Watch,
        client_gone: impl Future<Output = ()>,
    ) -> Result<Outcome> {
        self.check_accepts(&parsed.statement)?;
        let begin = || self.engine.queries.begin(&self.presence, &self.settings.role, &parsed.text);
        let record = self.announced.take().unwrap_or_else(begin);
        if !matches!(parsed.statement, Statement::Rollback) {
            self.engine.catch_up().await.inspect_err(|error| record.end(Some(error)))?;
        }
        if let Statement::CopyIn { table, columns, format } = &parsed.statement {
            return self
                .begin_copy(table, columns, format, record)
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
            Statement::Define(Definition::AlterProjection { change: ProjectionChange::Refresh, .. })
            | Statement::Query(_)
            | Statement::Catalog(_)
            | Statement::Inspect(..)
            | Statement::Declare { .. }
            | Statement::CopyOut { .. } => watch.over(work, client_gone).await,
            Statement::Explain(..) | Statement::ExplainInsert(_) | Statement::Write(_) => {
                apart(watch.over(work, client_gone))
            }
            // These take effect even if nobody waits, so they let the watch end only their waits.
            _ => watch.budget.clone().over(work).await,
        };
        match (outcome, self.slot.take()) {
            (Ok(Outcome::Rows(rows)), slot) => Ok(Outcome::Rows(self.opened(rows, record, slot, watch))),
            (Ok(Outcome::CopyOut(rows, format)), slot) => {
                Ok(Outcome::CopyOut(self.opened(rows, record, slot, watch), format))
            }
            (Ok(done), _) if matches!(parsed.statement, Statement::Write(_)) => {
                self.end_write(record);
                Ok(done)
            }
            (ended, _) => {
                record.end(ended.as_ref().err());
                ended
            }
        }
    }

    /// Outside BEGIN, a write ends with its commit.
    pub(crate) fn end_write(&mut self, record: Record) {
        match self.transaction.state {
            TransactionState::Implicit => self.transaction.unsettled = Some(record),
            TransactionState::Open | TransactionState::Failed => record.end(None),
        }
    }

    fn opened(&mut self, rows: Rows, record: Record, slot: Option<Slot>, watch: &Watch) -> Rows {
        let budget = Arc::new(watch.budget.clone());
        self.open_results.retain(|it| it.strong_count() > 0);
        self.open_results.push(Arc::downgrade(&budget));
        rows.under(record, slot, budget)
    }

    /// Results that wait for the client hold their read-ahead. One may be large, and the others have a share.
    fn check_open_results(&self) -> Result<()> {
        let sizes = || self.open_results.iter().filter_map(Weak::upgrade).map(|it| it.bytes());
        match sizes().sum::<usize>().saturating_sub(sizes().max().unwrap_or(0)) <= self.engine.config.memory_limit / 4 {
            true => Ok(()),
            false => Err(SqlState::OutOfMemory
                .error("the connection's open cursors hold more than a quarter of --memory-limit")
                .with_hint("Close one, or read it to its end.")),
        }
    }

    async fn rows(&mut self, statement: &Statement, values: &[ScalarValue], record: &Record) -> Result<Rows> {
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
        record: &Record,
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
                Outcome::Rows(Rows::of_batch(self.explain(*mode, query, values, record).await?))
            }
            Statement::ExplainInsert(write) => Outcome::Rows(Rows::of_batch(self.explain_insert(write, record).await?)),
            Statement::Inspect(name, what) => Outcome::Rows(Rows::of_batch(self.inspect(name, what, record).await?)),
            Statement::Show(what) => {
                if matches!(what, hopgate_sql::Show::Objects(_)) {
                    self.engine.survey().await;
                }
                Outcome::Rows(Rows::of_batch(self.show(what)?))
            }
            Statement::Write(write) if self.is_job(write, &parameters::types_of(values))? => {
                Outcome::Rows(Rows::of_batch(self.start_job(write).await?))
            }
            Statement::Write(write) => {
                let rows = self.write(write, values, record).await?;
                record.count(rows);
                Outcome::Done(match write.kind {
                    WriteKind::DropPartitions { .. } => "ALTER TABLE".into(),
                    WriteKind::Insert | WriteKind::Overwrite | WriteKind::Apply => format!("INSERT 0 {rows}"),
                    WriteKind::Delete => format!("DELETE {rows}"),
                    WriteKind::Update => format!("UPDATE {rows}"),
                    WriteKind::Truncate => "TRUNCATE TABLE".into(),
                })
            }
            Statement::Define(definition) => {
                self.define_spelt(definition, *spelling).await.map(|()| Outcome::Done(definition.tag()))?
            }
            Statement::Set { key, value, is_local } => self
                .set(key, value.as_deref(), *is_local)
                .map(|()| done(if value.is_some() { "SET" } else { "RESET" }))?,
            Statement::ResetAll | Statement::DiscardAll => {
                let defaults = self.defaults.clone();
                self.change_settings(|settings| {
                    settings.clone_from(&defaults);
                    Ok(())
                })?;
                done(if matches!(statement, Statement::ResetAll) { "RESET" } else { "DISCARD ALL" })
            }
            Statement::Use(schema) => match self.engine.objects() {
                objects if objects.catalog.has_schema(schema) => {
                    self.set("search_path", Some(&quote(schema)), false).map(|()| done("USE"))?
                }
                objects => return Err(Access::new(&objects, &self.settings.role).missing_schema(schema)),
            },
            Statement::Begin { read_only } => self.begin(*read_only).await.map(|()| done("BEGIN"))?,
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

    /// Carries out CREATE, ALTER, DROP, GRANT or REVOKE.
    pub async fn define(&mut self, definition: &Definition) -> Result<()> {
        self.watch().budget.over(self.define_spelt(definition, Spelling::default())).await
    }

    async fn define_spelt(&mut self, definition: &Definition, spelling: Spelling) -> Result<()> {
        self.check_writable()?;
        self.settle(std::future::pending()).await?;
        if self.transaction.has_written() && matches!(definition, Definition::AlterTable { .. }) {
            return Err(SqlError::unsupported("ALTER TABLE after a write in the same transaction"));
        }
        let dialect = self.settings.dialect_for(spelling.is_flinks || matches!(definition, Definition::Job { .. }));
        let settings = if spelling.is_flinks { self.settings.in_dialect(dialect) } else { self.settings.clone() };
        self.notices.extend(self.engine.define(definition.clone(), &settings, &self.current_watch()).await?);
        self.note_dialect(spelling, dialect);
        self.transaction.definitions += usize::from(self.transaction.state == TransactionState::Open);
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.engine.connections.leave(self.presence.id);
    }
}
