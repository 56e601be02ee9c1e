//! Statement sets. Clients cut text at its semicolons, so a connection gathers the INSERTs until END runs them.
//!
//! They are one job if any of them would be a job. Otherwise they are the writes of one transaction.

use std::collections::BTreeSet;

use datafusion::arrow::array::RecordBatch;
use hopgate_projections::UnboundTable;
use hopgate_sql::{Statement, Write, WriteKind};
use hopgate_types::{Result, SqlError, SqlState};

use super::job_ids;
use crate::observe::QueryRecord;
use crate::query::plan_lines;
use crate::{Outcome, ResultStream, Session, TransactionState};

const MOST_INSERTS: usize = 100;

#[derive(Default)]
pub(crate) struct StatementSet {
    writes: Vec<Write>,
    explains: bool,
    is_job: bool,
    /// Whether a statement has failed since the set began. None of it is then run.
    pub(crate) has_failed: bool,
}

impl StatementSet {
    /// The columns of the result that a statement within the set has, if it has one.
    pub(crate) fn result_of(&self, statement: &Statement) -> Result<Option<RecordBatch>> {
        match statement {
            Statement::Commit if self.explains => plan_lines(&[]).map(Some),
            Statement::Commit if self.is_job => job_ids(&[]).map(Some),
            _ => Ok(None),
        }
    }
}

impl Session {
    pub(crate) fn begin_set(&mut self, first: Option<&Write>, explains: bool) -> Result<Outcome> {
        if self.transaction.state != TransactionState::Implicit {
            return Err(SqlState::ActiveSqlTransaction
                .error("a statement set cannot be part of a transaction")
                .with_hint("Run it with autocommit."));
        }
        self.statement_set = Some(StatementSet { explains, ..StatementSet::default() });
        first.into_iter().try_for_each(|write| self.add_to_set(write))?;
        Ok(Outcome::Done("BEGIN STATEMENT SET".into()))
    }

    fn add_to_set(&mut self, write: &Write) -> Result<()> {
        if write.text.is_none() && write.kind != WriteKind::Overwrite {
            return Err(SqlError::unsupported("a write other than a plain INSERT in a statement set"));
        }
        let is_job = self.is_job(write, &[])?;
        let set = self.statement_set.get_or_insert_default();
        if set.writes.len() >= MOST_INSERTS {
            return Err(
                SqlState::ProgramLimitExceeded.error(format!("a statement set may have {MOST_INSERTS} statements"))
            );
        }
        set.is_job |= is_job;
        set.writes.push(write.clone());
        Ok(())
    }

    /// Runs a statement that comes while a set is being gathered.
    pub(crate) async fn run_in_set(&mut self, statement: &Statement, record: &QueryRecord) -> Result<Outcome> {
        let has_failed = self.statement_set.as_ref().is_some_and(|it| it.has_failed);
        let failed =
            || SqlState::InFailedSqlTransaction.error("a statement of the set has failed, so none of it is run");
        match statement {
            Statement::Rollback => self.statement_set = None,
            Statement::Commit => {
                let set = self.statement_set.take().unwrap_or_default();
                return if has_failed { Err(failed()) } else { self.run_set(set, record).await };
            }
            _ if has_failed => return Err(failed().with_hint("End it with END or ROLLBACK.")),
            Statement::Write(write) => {
                return self.add_to_set(write).map(|()| Outcome::Done("ADD TO STATEMENT SET".into()));
            }
            _ => return Err(SqlState::SyntaxError.error("a statement set has only INSERT statements, and then END")),
        }
        Ok(Outcome::Done("ROLLBACK".into()))
    }

    async fn run_set(
        &mut self,
        StatementSet { writes, explains, is_job, .. }: StatementSet,
        record: &QueryRecord,
    ) -> Result<Outcome> {
        if writes.is_empty() {
            return Err(SqlState::SyntaxError.error("a statement set needs an INSERT"));
        } else if (is_job || explains) && writes.iter().any(|it| it.text.is_none()) {
            return Err(SqlError::unsupported("INSERT OVERWRITE in a job"));
        } else if explains && !is_job {
            return Err(SqlError::unsupported("EXPLAIN of a statement set that is no job")
                .with_hint("Explain each of its statements."));
        } else if is_job {
            return Ok(Outcome::Rows(ResultStream::of_batch(if explains {
                self.explain_job(&writes)?
            } else {
                self.start_job(&writes).await?
            })));
        }
        let (mut read, mut written) = (BTreeSet::new(), BTreeSet::new());
        for write in &writes {
            let context = self.context_as(&write.rows, false)?;
            read.extend(UnboundTable::all_in(&self.plan(&context, &write.rows, &[])?)?.iter().map(|it| it.table));
            written.insert(self.target(&context.objects, write)?.id);
            self.describe_write(write, &[])?;
        }
        // In Flink they run at the same time, and here one after another.
        if !read.is_disjoint(&written) {
            return Err(SqlError::unsupported("a statement set that reads a table which it writes"));
        }
        // A write to a connector commits what came before it, so those go first.
        let is_managed = |it: &&Write| self.target(&self.objects(), it).is_ok_and(|it| it.open.managed().is_some());
        let (managed, external): (Vec<_>, Vec<_>) = writes.iter().partition(is_managed);
        for write in external.into_iter().chain(managed) {
            self.write(write, &[], record).await?;
        }
        self.settle(std::future::pending()).await.map(|()| Outcome::Done("EXECUTE STATEMENT SET".into()))
    }
}
