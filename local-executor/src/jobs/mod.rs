//! Jobs: continuous INSERTs that `hopgate_streaming` runs. This file decides which INSERT is a job, plans it, and
//! starts the jobs of the catalog. `streams` plans streaming reads, and `ddl::jobs` changes the jobs' records.

pub(crate) mod streams;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::block_in_place;
use hopgate_manager::{CatalogObject, JobRecord};
use hopgate_projections::UnboundTable;
use hopgate_sql::{ExplainMode, Parsed, Privilege, RuntimeMode, Settings, Statement, Write, WriteKind, parse};
use hopgate_streaming::{Job, JobState, SinkTable, StreamPlan, ZipperCalendar};
use hopgate_tables::Fence;
use hopgate_types::{Dialect, Notice, PartialName, Result, SqlError, SqlState};
use uuid::Uuid;

pub(crate) use streams::scan;

use crate::catalog::{OpenCatalog, name_of};
use crate::deployment::RequestKind;
use crate::observe::QueryRecord;
use crate::query::{RelationScope, StatementContext, explained, tabulate, text};
use crate::write::{WriteTarget, without};
use crate::{Engine, Session, TransactionState};

pub(crate) struct PlannedJob {
    pub(crate) plan: StreamPlan,
    pub(crate) destination: SinkTable,
    /// The objects that the job reads, and the table that it writes.
    pub(crate) uses: BTreeSet<Uuid>,
}

/// The result of an INSERT that starts a job.
pub(crate) fn job_ids(ids: &[Uuid]) -> Result<RecordBatch> {
    tabulate(ids, &[("job_id", DataType::Utf8, &|id| text(Some(id)))])
}

fn target_of(
    objects: &OpenCatalog,
    settings: &Settings,
    write: &Write,
    table: &PartialName,
    columns: &[String],
) -> Result<WriteTarget> {
    let target = WriteTarget::new(objects, settings, table, columns, write.kind)?
        .in_partition(write.partitions.first(), !columns.is_empty())?;
    Ok(match target.zipper.as_ref().map(|it| it.day_column()).filter(|_| write.kind == WriteKind::Apply) {
        // The job computes each row's day, so the query does not supply that column.
        Some(day) => {
            let mut target = target.clone();
            (target.all, target.given) = (without(&target.all, day), without(&target.given, day));
            target
        }
        None => target,
    })
}

/// The catalog record of a new job, with no state directory yet.
pub(crate) fn record_for(objects: &OpenCatalog, write: &Write, settings: &Settings) -> Result<JobRecord> {
    let target = target_of(objects, settings, write, &write.table, &write.columns)?;
    Ok(JobRecord {
        sql: write.text.as_deref().unwrap_or_default().into(),
        table: target.id,
        columns: target.given.fields().iter().map(|field| field.name().clone()).collect(),
        widths: Default::default(),
        settings: settings
            .of_job()
            .into_iter()
            .chain([(Dialect::SETTING.into(), settings.dialect_for(true).name().into())])
            .collect(),
        directory: String::new(),
        is_remote: false,
        is_homeless: false,
        stopped: false,
        generation: 0,
    })
}

impl Engine {
    /// Plans a job with the present privileges of `role`. With `within`, names resolve to the objects which that job
    /// read when it was created.
    pub(crate) fn plan_job(
        &self,
        objects: &OpenCatalog,
        record: &JobRecord,
        role: &str,
        within: Option<&CatalogObject>,
    ) -> Result<PlannedJob> {
        let Some(Parsed { statement: Statement::Write(write), .. }) = parse(&record.sql)?.pop() else {
            return Err(SqlError::internal("a job has no INSERT"));
        };
        let mut settings = Settings::default();
        settings.role = role.into();
        record.settings.iter().try_for_each(|(key, value)| settings.set(key, value))?;
        // A job of format 1 names no dialect.
        (settings.has_released_types, settings.dialect) =
            (settings.dialect.is_none(), Some(settings.dialect_for(true)));
        let settings = write.rows.hints.over(&settings)?;
        let table = objects.catalog.object(record.table).ok_or_else(|| SqlError::internal("a job's table is gone"))?;
        let target = target_of(objects, &settings, &write, &name_of(table).into(), &record.columns)?;
        if target.zipper.is_some() && (write.kind != WriteKind::Apply || write.sequence.is_some()) {
            return Err(SqlError::unsupported("this job into a zipper table")
                .with_hint("Write APPLY CHANGES INTO t SELECT … FROM a mysql-cdc table, with no SEQUENCE BY."));
        }
        let takes_identity = |it: &&String| target.given.index_of(target.open.definition.shown_name(it)).is_err();
        if target.open.definition.is_key_enforced || target.identities().iter().any(takes_identity) {
            return Err(SqlError::unsupported(
                "a job into a table with an enforced PRIMARY KEY, or one that takes values of a serial column,",
            )
            .with_hint("A job's table has a key that is NOT ENFORCED, or none."));
        }
        let (scope, kind) = (RelationScope::new(self, objects, role), write.kind);
        let mut scope = within.map(|job| scope.within(job)).unwrap_or(scope);
        (scope.is_stream, scope.widths) = (true, Some(&record.widths));
        let rows = scope.plan(&write.rows, &settings)?;
        let query = target.as_stored(target.shaped(
            rows,
            &Write { kind: WriteKind::Insert, columns: record.columns.clone(), ..*write },
            &settings,
        )?)?;
        if !query.get_parameter_names()?.is_empty() {
            return Err(SqlError::unsupported("a parameter in a job"));
        }
        let mut claims = scope.claims();
        claims.extend(WriteTarget::privileges(kind).iter().map(|privilege| (role.into(), *privilege, target.id)));
        let mut uses = scope.into_read();
        if !uses.insert(target.id) {
            return Err(SqlError::unsupported("a job that reads the table which it writes"));
        }
        let destination = SinkTable {
            name: target.name.to_string(),
            storage: target.storage.clone(),
            schema: target.stored(&target.all),
            key: target
                .zipper
                .as_ref()
                .map_or(objects.named_table(&target.name)?.1.definition.primary_key.clone(), |it| it.key()),
            calendar: target
                .zipper
                .as_ref()
                .map(|_| ZipperCalendar { zone: settings.zone.clone(), room: self.room_for_loads() }),
            may_delete: self.permission(vec![(role.into(), Privilege::Delete, target.id)]),
            check: Arc::new(move |batch| target.checked(batch)),
        };
        let plan = StreamPlan::new(query, &settings, Some(&destination), &self.streaming, self.permission(claims))?;
        Ok(PlannedJob { plan, destination, uses })
    }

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
        let PlannedJob { plan, destination, .. } =
            match block_in_place(async { self.plan_job(objects, record, &object.owner, Some(object)) }) {
                Ok(planned) => planned,
                Err(error) => return job.fail(error),
            };
        match block_in_place(async { job.take_up(&plan, fence.as_ref()) }) {
            Ok(()) if record.stopped || job.health().state == JobState::Finished => {}
            Err(error) if error.state != SqlState::IoError || record.stopped => job.fail(error),
            _ => job.start(plan, destination, fence).await,
        }
    }
}

impl Session {
    pub(crate) fn is_job(&self, write: &Write, types: &[Option<DataType>]) -> Result<bool> {
        if write.text.is_none() || self.settings.mode != RuntimeMode::Automatic {
            return Ok(write.text.is_some() && self.settings.mode == RuntimeMode::Streaming);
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
    pub(crate) async fn start_job(&mut self, write: &Write) -> Result<RecordBatch> {
        self.check_writable()?;
        if self.transaction.state != TransactionState::Implicit {
            return Err(SqlState::ActiveSqlTransaction
                .error("a job cannot be rolled back, so it cannot be started in a transaction")
                .with_hint("Run it with autocommit."));
        }
        self.settle(std::future::pending()).await?;
        let id = Uuid::new_v4();
        self.note_dialect(write.rows.spelling, self.settings.dialect_for(true));
        self.notices.extend(write.rows.hints.notices.iter().cloned());
        self.engine.create_job(id, write.clone(), (&self.settings, &self.temporaries)).await?;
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
        let context = self.context(&write.rows)?;
        let job = record_for(&context.objects, write, &self.settings)?;
        if !self.is_job(write, &[])? {
            return self.explain(ExplainMode::Plan, &write.rows, &[], record).await;
        }
        self.plan_to_explain(&context, &write.rows, &[])?;
        explained(
            self.engine.plan_job(&context.objects, &job, &self.settings.role, None)?.plan.explain(),
            self.settings.dialect_for(true),
        )
    }
}
