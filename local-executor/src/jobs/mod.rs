//! Jobs: continuous INSERTs that `hopgate_streaming` runs. This file decides which INSERT is a job, and starts jobs.
//! `planning` plans them, `sets` gathers a statement set, `streams` plans streaming reads, and `ddl::jobs` changes the
//! jobs' records.

mod planning;
mod sets;
pub(crate) mod streams;

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::block_in_place;
use hopgate_manager::CatalogObject;
use hopgate_projections::UnboundTable;
use hopgate_sql::{ExplainMode, RuntimeMode, Write};
use hopgate_streaming::{Job, JobState};
use hopgate_tables::Fence;
use hopgate_types::{Notice, Result, SqlState};
use uuid::Uuid;

pub(crate) use planning::{PlannedJob, record_for};
pub(crate) use sets::StatementSet;
pub(crate) use streams::scan;

use crate::catalog::OpenCatalog;
use crate::deployment::RequestKind;
use crate::observe::QueryRecord;
use crate::query::{StatementContext, explained, tabulate, text};
use crate::{Engine, Session, TransactionState};

/// The result of an INSERT that starts a job.
pub(crate) fn job_ids(ids: &[Uuid]) -> Result<RecordBatch> {
    tabulate(ids, &[("job_id", DataType::Utf8, &|id| text(Some(id)))])
}

impl Engine {
    pub(crate) async fn take_up_jobs(self: &Arc<Self>) {
        for (object, ..) in self.objects().jobs().filter(|(_, record, _)| record.is_homeless).collect::<Vec<_>>() {
            // On failure, the job fails below because its directory is missing.
            let _ = self.create_job_directory(object.id).await;
        }
        let objects = self.objects();
        for (object, ..) in objects.jobs().collect::<Vec<_>>() {
            self.take_up_job(&objects, object, None).await;
        }
    }

    /// Resumes a job that is not running from its last checkpoint, unless it is stopped or finished.
    pub(crate) async fn take_up_job(&self, objects: &OpenCatalog, object: &CatalogObject, fence: Option<Arc<Fence>>) {
        let Some((_, record, job)) = objects.jobs().find(|it| it.0.id == object.id) else { return };
        let PlannedJob { plan, .. } =
            match block_in_place(async { self.plan_job(objects, record, &object.owner, Some(object)) }) {
                Ok(planned) => planned,
                Err(error) => return job.fail(error),
            };
        match block_in_place(async { job.take_up(&plan, fence.as_ref()) }) {
            Ok(()) if record.stopped || job.health().state == JobState::Finished => {}
            Err(error) if error.state != SqlState::IoError || record.stopped => job.fail(error),
            _ => job.start(plan, fence).await,
        }
    }
}

impl Session {
    pub(crate) fn is_job(&self, write: &Write, types: &[Option<DataType>]) -> Result<bool> {
        if !write.can_be_job() || self.settings.mode != RuntimeMode::Automatic {
            return Ok(write.can_be_job() && self.settings.mode == RuntimeMode::Streaming);
        }
        let context = self.context(&write.rows)?;
        let is_endless = |it: &UnboundTable| {
            context.objects.table(it.table).and_then(|it| it.external()).is_some_and(|it| it.is_endless())
        };
        // The query may be valid only in the dialect of a job, so try that too.
        let plan = self.plan(&context, &write.rows, types).or_else(|error| {
            let as_job = StatementContext {
                objects: context.objects.clone(),
                settings: context.settings.in_dialect(self.settings.dialect_for(true)),
            };
            self.plan(&as_job, &write.rows, types).map_err(|_| error)
        })?;
        Ok(UnboundTable::all_in(&plan)?.iter().any(is_endless))
    }

    /// Returns once the job has fixed its start position, so that it misses no row that is written afterwards.
    pub(crate) async fn start_job(&mut self, writes: &[Write]) -> Result<RecordBatch> {
        self.check_writable()?;
        if self.transaction.state != TransactionState::Implicit {
            return Err(SqlState::ActiveSqlTransaction
                .error("a job cannot be rolled back, so it cannot be started in a transaction")
                .with_hint("Run it with autocommit."));
        }
        self.settle(std::future::pending()).await?;
        let id = Uuid::new_v4();
        for write in writes {
            self.note_dialect(write.rows.spelling, self.settings.dialect_for(true));
            self.notices.extend(write.rows.hints.notices.iter().cloned());
        }
        self.engine.create_job(id, writes.into(), (&self.settings, &self.temporaries)).await?;
        if let Some(member) = self.engine.member()
            && let Err(error) = member.ask(id, RequestKind::Start).await
        {
            if self.settings.is_on("table.dml-sync") {
                return Err(error.within(format_args!("job {id}")));
            }
            self.notices.push(Notice {
                hint: error.hint,
                ..Notice::warning(format!("the job has not started: {}", error.message))
            });
            return job_ids(&[id]);
        }
        let job: Option<Arc<Job>> = self.engine.objects().jobs().find(|it| it.0.id == id).map(|it| it.2.clone());
        let unsettled = [JobState::Starting, JobState::Running, JobState::Restarting];
        let waits_out = &unsettled[..if self.settings.is_on("table.dml-sync") { 3 } else { 1 }];
        if let Some(job) = job {
            match job.outlast(waits_out).await {
                _ if job.health().state == JobState::Stopped => {
                    return Err(SqlState::QueryCanceled.error(format!("job {id} was stopped before its end")));
                }
                Ok(_) => {}
                Err(error) if job.health().state == JobState::Failed => {
                    return Err(error.within(format_args!("job {id}")));
                }
                Err(error) => self.notices.push(Notice::warning(format!("the job keeps trying: {error}"))),
            }
        }
        job_ids(&[id])
    }

    pub(crate) async fn explain_insert(&mut self, write: &Write, record: &QueryRecord) -> Result<RecordBatch> {
        let (context, writes) = (self.context(&write.rows)?, std::slice::from_ref(write));
        record_for(&context.objects, writes, &self.settings)?;
        if !self.is_job(write, &[])? {
            return self.explain(ExplainMode::Plan, &write.rows, &[], record).await;
        }
        self.plan_to_explain(&context, &write.rows, &[])?;
        self.explain_job(writes)
    }

    fn explain_job(&self, writes: &[Write]) -> Result<RecordBatch> {
        let objects = self.objects();
        let planned = self.engine.plan_job(
            &objects,
            &record_for(&objects, writes, &self.settings)?,
            &self.settings.role,
            None,
        )?;
        explained(planned.plan.explain(), self.settings.dialect_for(true))
    }
}
