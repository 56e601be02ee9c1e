//! One connection's side of the engine: its settings, its transaction, and the statements that it runs.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use hopgate_sql::{
    CopyFormat, Definition, ExplainMode, Notice, Parsed, Query, Result, Settings, SqlError, SqlState, Statement,
    WriteKind, apart,
};

use crate::query_log::Record;
use crate::rows::columns_of;
use crate::transaction::Transaction;
use crate::write::Copying;
use crate::{Column, Engine, Rows, TransactionState, parameters, query};

pub struct Session {
    pub(crate) engine: Arc<Engine>,
    role: Arc<str>,
    pub(crate) settings: Settings,
    /// What RESET goes back to.
    defaults: Settings,
    pub(crate) transaction: Transaction,
    pub(crate) notices: Vec<Notice>,
    pub(crate) copying: Option<Copying>,
}

/// What a statement takes and gives.
#[derive(Debug, Clone, Default)]
pub struct Description {
    pub parameters: Vec<DataType>,
    /// `None` if it gives no rows.
    pub columns: Option<Vec<Column>>,
}

pub enum Outcome {
    /// With Postgres's tag for the command, such as `INSERT 0 3`.
    Done(String),
    Rows(Rows),
    CopyOut(Rows, CopyFormat),
    /// The session waits for rows of so many fields: see [`Session::copy_data`].
    CopyIn(usize),
}

impl Session {
    pub fn new(engine: Arc<Engine>, role: &str, settings: Settings) -> Self {
        let (transaction, defaults) = (Transaction::default(), settings.clone());
        Self { engine, role: role.into(), settings, defaults, transaction, notices: Vec::new(), copying: None }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn transaction_state(&self) -> TransactionState {
        self.transaction.state
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        let notices = std::mem::take(&mut self.notices);
        if self.settings.is_quiet() { Vec::new() } else { notices }
    }

    /// Commits the writes that were made outside BEGIN. They are acknowledged only after this.
    pub async fn settle(&mut self) -> Result<()> {
        match self.transaction.state {
            TransactionState::Implicit => self.transaction.commit_writes().await,
            TransactionState::Open | TransactionState::Failed => Ok(()),
        }
    }

    /// Undoes the uncommitted writes. It must follow every error and every cancellation.
    pub fn fail(&mut self) {
        self.copying = None;
        self.transaction.fail();
    }

    /// Finds the types of a statement's parameters and columns without running it.
    pub fn describe(&self, statement: &Statement, declared: &[Option<DataType>]) -> Result<Description> {
        self.check_accepts(statement)?;
        let of_batch = |batch: datafusion::arrow::array::RecordBatch| Some(columns_of(&batch.schema()));
        let given = || declared.iter().map(|it| it.clone().unwrap_or(DataType::Utf8)).collect();
        Ok(match statement {
            Statement::Query(query) => self.describe_query(query, declared)?,
            Statement::CopyOut { query, .. } => Description { columns: None, ..self.describe_query(query, declared)? },
            Statement::Explain(mode, query) => {
                let empty =
                    if *mode == ExplainMode::Rewrite { query::explanations(&[])? } else { query::plan_lines(&[])? };
                Description { columns: of_batch(empty), ..self.describe_query(query, declared)? }
            }
            Statement::Write(write) => {
                Description { parameters: self.write_parameters(write, declared)?, columns: None }
            }
            Statement::Show(what) => Description { parameters: given(), columns: of_batch(self.show(what)?) },
            _ => Description { parameters: given(), columns: None },
        })
    }

    fn describe_query(&self, query: &Query, declared: &[Option<DataType>]) -> Result<Description> {
        let context = self.context(query)?;
        let describe = || {
            let mut plan = self.plan(&context, query, declared)?;
            let parameters = parameters::infer(&plan, declared, &[])?;
            let known: Vec<_> = parameters.iter().cloned().map(Some).collect();
            if known != declared {
                plan = self.plan(&context, query, &known)?;
            }
            let plan = hopgate_sql::settle_types(plan)?;
            Ok(Description { parameters, columns: Some(columns_of(plan.schema().as_arrow())) })
        };
        match context.settings.plan_cache.then(|| query.template()).flatten() {
            Some(template) => {
                self.engine.plans.description(&context, template, declared, || apart(async { describe() }))
            }
            None => apart(async { describe() }),
        }
    }

    fn check_accepts(&self, statement: &Statement) -> Result<()> {
        match (self.transaction.state, statement) {
            (TransactionState::Implicit | TransactionState::Open, _) | (_, Statement::Commit | Statement::Rollback) => {
                Ok(())
            }
            (TransactionState::Failed, _) => Err(SqlState::InFailedSqlTransaction
                .error("current transaction is aborted, commands ignored until end of transaction block")),
        }
    }

    pub async fn execute(&mut self, parsed: &Parsed, values: &[ScalarValue]) -> Result<Outcome> {
        self.check_accepts(&parsed.statement)?;
        let record = self.engine.queries.begin(&self.role, &parsed.text);
        if let Statement::CopyIn { table, columns, format } = &parsed.statement {
            return self.begin_copy(table, columns, format, record).map(Outcome::CopyIn);
        }
        match self.run(&parsed.statement, values, &record).await {
            Ok(Outcome::Rows(rows)) => Ok(Outcome::Rows(rows.recorded_in(record))),
            Ok(Outcome::CopyOut(rows, format)) => Ok(Outcome::CopyOut(rows.recorded_in(record), format)),
            ended => {
                record.end(ended.as_ref().err());
                ended
            }
        }
    }

    async fn run(&mut self, statement: &Statement, values: &[ScalarValue], record: &Record) -> Result<Outcome> {
        let done = |tag: &str| Outcome::Done(tag.into());
        Ok(match statement {
            Statement::Query(query) => Outcome::Rows(self.query(query, values, record).await?),
            Statement::CopyOut { query, format } => {
                Outcome::CopyOut(self.query(query, values, record).await?, format.clone())
            }
            Statement::CopyIn { .. } => return Err(SqlError::internal("COPY FROM was run as a plain statement")),
            Statement::Explain(mode, query) => Outcome::Rows(Rows::of_batch(self.explain(*mode, query, values).await?)),
            Statement::Show(what) => Outcome::Rows(Rows::of_batch(self.show(what)?)),
            Statement::Write(write) => {
                let rows = self.write(write, values, record).await?;
                record.count(rows);
                Outcome::Done(match write.kind {
                    WriteKind::Insert | WriteKind::Overwrite => format!("INSERT 0 {rows}"),
                    WriteKind::Delete => format!("DELETE {rows}"),
                    WriteKind::Update => format!("UPDATE {rows}"),
                    WriteKind::Truncate => "TRUNCATE TABLE".into(),
                })
            }
            Statement::Define(definition) => Outcome::Done(self.define(definition).await?),
            Statement::Set { key, value: Some(value) } => self.settings.set(key, value).map(|()| done("SET"))?,
            Statement::Set { key, value: None } => {
                self.settings.set(key, self.defaults.get(key)?.1).map(|()| done("RESET"))?
            }
            Statement::ResetAll | Statement::DiscardAll => {
                self.settings = self.defaults.clone();
                done(if matches!(statement, Statement::ResetAll) { "RESET" } else { "DISCARD ALL" })
            }
            Statement::Use(schema) => match self.engine.objects() {
                objects if objects.catalog.has_schema(schema) => {
                    self.settings.use_schema(schema);
                    done("USE")
                }
                objects => return Err(crate::ddl::missing_schema(&objects, schema)),
            },
            Statement::Begin { read_only } => {
                if self.transaction.state == TransactionState::Open {
                    self.notices.push(Notice::new("there is already a transaction in progress"));
                } else {
                    self.settle().await?;
                    (self.transaction.state, self.transaction.read_only) = (TransactionState::Open, *read_only);
                    self.transaction.settings_before = Some(self.settings.clone());
                }
                done("BEGIN")
            }
            Statement::Commit if self.transaction.state != TransactionState::Failed => {
                std::mem::take(&mut self.transaction).commit_writes().await?;
                done("COMMIT")
            }
            Statement::Commit | Statement::Rollback => {
                let undone = std::mem::take(&mut self.transaction);
                if let Some(settings) = undone.settings_before {
                    self.settings = settings;
                }
                if undone.has_defined {
                    self.notices
                        .push(Notice::new("CREATE, ALTER and DROP take effect at once, and were not rolled back"));
                }
                done("ROLLBACK")
            }
            // Prepared statements belong to the gateway.
            Statement::Deallocate(_) => done("DEALLOCATE"),
        })
    }

    async fn define(&mut self, definition: &Definition) -> Result<String> {
        self.transaction.check_writable()?;
        self.settle().await?;
        if self.transaction.has_written() && matches!(definition, Definition::AlterTable { .. }) {
            return Err(SqlError::unsupported("ALTER TABLE after a write in the same transaction"));
        }
        self.notices.extend(self.engine.define(definition.clone(), &self.settings).await?);
        self.transaction.has_defined = self.transaction.state == TransactionState::Open;
        Ok(match definition {
            Definition::CreateSchema { .. } => "CREATE SCHEMA".into(),
            Definition::DropSchema { .. } => "DROP SCHEMA".into(),
            Definition::CreateTable { .. } => "CREATE TABLE".into(),
            Definition::CreateView { .. } => "CREATE VIEW".into(),
            Definition::CreateProjection { .. } => "CREATE PROJECTION".into(),
            Definition::AlterTable { .. } => "ALTER TABLE".into(),
            Definition::AlterProjection { .. } => "ALTER PROJECTION".into(),
            Definition::Drop { kind, .. } => format!("DROP {}", kind.to_string().to_uppercase()),
        })
    }
}
