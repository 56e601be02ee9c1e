//! Creating a job, and STOP, RESUME, ALTER and DROP JOB.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use futures::FutureExt;
use hopgate_exec::block_in_place;
use hopgate_manager::{CatalogObject, JobRecord, ObjectBody};
use hopgate_sql::{JobChange, OptionChanges, Settings, Statement, Write, parse};
use hopgate_streaming::{Job, JobState, MOST_RUNNING, StreamPlan};
use hopgate_types::{Dialect, Name, Notice, OptionMap, Result, SqlError, SqlState};
use uuid::Uuid;

use super::CatalogChange;
use crate::Engine;
use crate::auth::RoleAccess;
use crate::catalog::{OpenObject, Temporaries, table_record};
use crate::jobs::{PlannedJob, record_for};

/// At this many jobs, a finished job with no name is dropped to make room for a new one.
const MOST_JOBS: usize = 1000;

impl Engine {
    pub(crate) async fn create_job(
        self: &Arc<Self>,
        id: Uuid,
        writes: Vec<Write>,
        session: (&Settings, &Temporaries),
    ) -> Result<()> {
        self.change(session, None, move |change| {
            let outcome = change.create_job(id, &writes);
            Box::pin(std::future::ready(outcome))
        })
        .await
        .map(drop)
    }

    /// Creates the state directory, on this machine, of a job that a gateway has recorded.
    pub(crate) async fn create_job_directory(self: &Arc<Self>, id: Uuid) -> Result<()> {
        self.change((&Settings::default(), &Temporaries::default()), None, move |change| {
            Box::pin(async move {
                let objects = change.objects.clone();
                if let Some((object, record, _)) =
                    objects.jobs().find(|(it, record, _)| it.id == id && record.is_homeless)
                {
                    let record =
                        JobRecord { is_homeless: false, directory: change.state_directory(id)?, ..record.clone() };
                    let job = change.engine.new_job(id, &record);
                    job.home().create()?;
                    change.put(
                        CatalogObject { body: ObjectBody::Job(record), ..CatalogObject::clone(object) },
                        OpenObject::Job(job),
                    )?;
                }
                Ok(())
            })
        })
        .await
        .map(drop)
    }
}

impl CatalogChange {
    /// Chooses a job's own directory, inside the state directory that has the fewest unfinished jobs.
    fn state_directory(&self, id: Uuid) -> Result<String> {
        let whole = self.engine.config.state_dirs.iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>();
        let load = |directory: &PathBuf| {
            let there = self.objects.jobs().filter(|(.., job)| job.home().directory.parent() == Some(directory));
            there.filter(|(.., job)| job.health().state != JobState::Finished).count()
        };
        Ok(whole
            .map_err(|error| SqlError::io("find a state directory", &error))?
            .into_iter()
            .min_by_key(load)
            .unwrap_or("jobs".into())
            .join(id.simple().to_string())
            .to_string_lossy()
            .into())
    }

    /// Limits running jobs: one role may use half of a process's capacity, and the last tenth is kept for superusers.
    fn check_room_for_job(&self, owner: &str) -> Result<()> {
        let owners: Vec<_> = self.objects.jobs().filter(|it| is_running(it.1, it.2)).map(|it| &it.0.owner).collect();
        let is_limited = |role: &str| !RoleAccess::new(&self.objects, role).is_admin;
        let problem = match () {
            _ if !is_limited(owner) => return Ok(()),
            _ if owners.iter().filter(|it| **it == owner).count() >= MOST_RUNNING / 2 => {
                format!("role \"{owner}\" has {} running jobs already", MOST_RUNNING / 2)
            }
            _ if self.engine.member().is_none() && owners.len() >= MOST_RUNNING / 10 * 9 => {
                "the remaining places for jobs are kept for superusers".into()
            }
            _ => return Ok(()),
        };
        Err(SqlState::ConfigurationLimitExceeded.error(problem).with_hint("Stop or drop a job."))
    }

    /// Refuses an unnamed job that duplicates a running one, since it was probably submitted twice by mistake.
    fn check_no_twin(&self, record: &JobRecord, plan: &StreamPlan, uses: &BTreeSet<Uuid>) -> Result<()> {
        // A script that runs again makes its temporary objects again, with other ids.
        let bodies = |job: &JobRecord| {
            let tables = job.temporaries.iter().filter_map(|it| Some((it.name.clone(), table_record(it)?.clone())));
            tables.collect::<BTreeMap<_, _>>()
        };
        let sinks = |job: &JobRecord| {
            let shared = |table| uses.contains(&table).then_some(table);
            job.inserts().map(|it| (shared(it.table), it.columns.clone())).collect::<Vec<_>>()
        };
        let hints = |job: &JobRecord| {
            let statements = job.inserts().filter_map(|it| parse(&it.sql).ok()?.pop());
            let tables = statements.flat_map(|it| {
                if let Statement::Write(write) = it.statement { write.rows.hints.tables } else { Vec::new() }
            });
            tables.map(|it| it.options).collect::<Vec<_>>()
        };
        let is_twin = |(object, other, job): &(&Arc<CatalogObject>, &JobRecord, &Arc<Job>)| {
            let planned =
                || block_in_place(async { self.engine.plan_job(&self.objects, other, &object.owner, Some(object)) });
            is_running(other, job)
                && object.reads == *uses
                && sinks(other) == sinks(record)
                && bodies(other) == bodies(record)
                && hints(other) == hints(record)
                && (other.statement() == record.statement() && record.temporaries.is_empty()
                    || planned().is_ok_and(|it| it.plan.is_equivalent_to(plan)))
        };
        let Some((twin, ..)) = self.objects.jobs().find(is_twin) else { return Ok(()) };
        let name = if self.access().owns(twin) { format!(" as \"{}\"", twin.name) } else { String::new() };
        Err(SqlState::DuplicateObject
            .error(format!("the same job is running already{name}, and a second would write every row again"))
            .with_hint("To run both, SET 'pipeline.name' to a name for this one."))
    }

    pub(super) fn create_job(&mut self, id: Uuid, writes: &[Write]) -> Result<()> {
        let name = Some(self.settings.get("pipeline.name")?.1)
            .filter(|it| !it.is_empty())
            .map_or(id.to_string(), String::from);
        let mut record = record_for(&self.objects, writes, &self.settings)?;
        if self.objects.jobs().any(|(other, ..)| other.name == name || other.id.to_string() == name) {
            return Err(SqlState::DuplicateObject
                .error(format!("job \"{name}\" already exists"))
                .with_hint("Drop it, or SET 'pipeline.name' to another name."));
        }
        let PlannedJob { plan, uses, temporaries } =
            block_in_place(async { self.engine.plan_job(&self.objects, &record, &self.settings.role, None) })?;
        record.temporaries = temporaries;
        self.check_room_for_job(self.access().as_owner())?;
        if name == id.to_string() {
            self.check_no_twin(&record, &plan, &uses)?;
        }
        if self.objects.jobs().count() >= MOST_JOBS {
            let spare = self
                .objects
                .jobs()
                .find(|(it, _, job)| it.name == it.id.to_string() && job.health().state == JobState::Finished);
            let full = || {
                SqlState::ConfigurationLimitExceeded
                    .error(format!("there are {MOST_JOBS} jobs already"))
                    .with_hint("Drop one.")
            };
            self.remove(vec![spare.ok_or_else(full)?.0.clone()], None)?;
        }
        record.widths = self.objects.widths(&uses);
        let is_shared = self.engine.member().is_some();
        record.is_remote = self.settings.get("state.backend")?.1 == "remote" || is_shared && plan.is_stateless();
        record.is_homeless = is_shared && !record.is_remote;
        record.directory = if record.is_remote { format!("j-{}", id.simple()) } else { self.state_directory(id)? };
        let job = self.engine.new_job(id, &record);
        let is_homeless = record.is_homeless;
        self.put(
            self.new_object(id, Name::new("", &name), uses, ObjectBody::Job(record)),
            OpenObject::Job(job.clone()),
        )?;
        if !is_homeless {
            job.home().create()?;
        }
        if !is_shared {
            self.afterwards(move || job.start(plan, None).map(|()| None));
        }
        Ok(())
    }

    pub(super) fn change_job(&mut self, name: &str, change: JobChange) -> Result<()> {
        let objects = self.objects.clone();
        let found =
            objects.jobs().find(|(it, ..)| (it.name == name || it.id.to_string() == name) && self.access().owns(it));
        let Some((object, old, job)) = found else {
            let error = SqlState::UndefinedObject
                .error(format!("job \"{name}\" does not exist"))
                .with_hint("SHOW JOBS lists yours.");
            return self.skip_or(matches!(change, JobChange::Drop { if_exists: true }), error);
        };
        let (mut record, mut within) = (old.clone(), Some(object.as_ref()));
        let plan = |record: &_, within| {
            block_in_place(async { self.engine.plan_job(&objects, record, &object.owner, within) })
        };
        match change {
            JobChange::Drop { .. }
                if objects.table(old.first_insert.table).is_some_and(|it| it.definition.is_materialized) =>
            {
                return Err(SqlState::DependentObjectsStillExist
                    .error(format!("job \"{name}\" fills a materialized table"))
                    .with_hint("Use DROP MATERIALIZED TABLE."));
            }
            JobChange::Drop { .. } => return self.remove(vec![object.clone()], None),
            JobChange::Stop => return self.stop_job(object.id),
            JobChange::Resume if is_running(&record, job) => {}
            JobChange::Resume => self.check_room_for_job(&object.owner).map(|()| record.stopped = false)?,
            JobChange::Settings(changes) => {
                record.settings = changed(&record.settings, changes)?;
                let ttl = plan(&record, within)?.plan.ttl_of_joins();
                if plan(old, within).is_ok_and(|it| it.plan.ttl_of_joins() != ttl) {
                    return Err(SqlError::unsupported("changing the time to live of a job with a regular join")
                        .with_hint("Drop it, and start another."));
                }
            }
            JobChange::Query(write) => {
                let new = record_for(&objects, &[*write], &self.settings)?;
                (record.first_insert, within) = (new.first_insert, None);
                record.widths.clear();
                record.settings.insert(Dialect::SETTING.into(), self.settings.dialect_for(true).name().into());
                record.settings.insert("search_path".into(), self.settings.get("search_path")?.1.into());
                // If the old query no longer plans, its state is unknown here. The job is then refused at its start if
                // it has any.
                let has_state = plan(old, Some(object)).is_ok_and(|it| !it.plan.is_stateless());
                if has_state || !plan(&record, None)?.plan.is_stateless() {
                    return Err(SqlError::unsupported("changing the query of a job with state")
                        .with_hint("Drop it, and start another."));
                }
                let new = plan(&record, None)?.plan;
                for source in plan(old, Some(object))
                    .iter()
                    .flat_map(|it| it.plan.source_tables())
                    .filter(|old| new.source_tables().all(|it| it.id != old.id))
                {
                    let connector =
                        objects.table(source.declared).map(|it| it.definition.options.get(hopgate_formats::CONNECTOR));
                    // The job would lose its position in the first case, and leave a replication slot behind in the
                    // second.
                    if new.source_tables().any(|it| it.name == source.name)
                        || connector.is_none_or(|it| it.is_some_and(|it| it == "postgres-cdc"))
                    {
                        return Err(SqlError::unsupported(format!("changing how a job reads \"{}\"", source.name))
                            .with_hint("Change its options with ALTER TABLE, or drop the job and start another."));
                    }
                }
                if record.first_insert.table != old.first_insert.table || !old.other_inserts.is_empty() {
                    return Err(SqlError::unsupported("changing the tables that a job writes")
                        .with_hint("Drop it, and start another."));
                }
            }
        }
        let (PlannedJob { plan, uses, temporaries }, is_stopped) = (plan(&record, within)?, record.stopped);
        record.temporaries = temporaries;
        if !is_stopped && !is_running(old, job) && object.name == object.id.to_string() {
            self.check_no_twin(&record, &plan, &uses)?;
        }
        record.generation += 1;
        if record.widths.is_empty() {
            record.widths = objects.widths(&uses);
        }
        self.put(
            CatalogObject { body: ObjectBody::Job(record), reads: uses, ..CatalogObject::clone(object) },
            OpenObject::Job(job.clone()),
        )?;
        match self.engine.member() {
            Some(_) if !old.is_homeless => self.tell_holder(object.id),
            None if !is_stopped => {
                let job = job.clone();
                self.afterwards(move || job.start(plan, None).map(|()| None))
            }
            _ => {}
        }
        Ok(())
    }

    /// Stops a job. The statement ends once the job has taken its last checkpoint.
    pub(super) fn stop_job(&mut self, id: Uuid) -> Result<()> {
        let objects = self.objects.clone();
        let Some((object, record, job)) = objects.jobs().find(|it| it.0.id == id) else { return Ok(()) };
        let body = ObjectBody::Job(JobRecord { stopped: true, ..record.clone() });
        self.put(CatalogObject { body, ..CatalogObject::clone(object) }, OpenObject::Job(job.clone()))?;
        let job = job.clone();
        self.afterwards(move || {
            job.stop().map(move |()| {
                let error = job.health().error.filter(|it| it.state == SqlState::LockNotAvailable)?;
                Some(Notice { hint: error.hint, ..Notice::warning(error.message) })
            })
        });
        // A job with no state directory has never run, and its lease holder may be waiting for this change to end.
        if !record.is_homeless {
            self.tell_holder(id);
        }
        Ok(())
    }
}

fn is_running(record: &JobRecord, job: &Job) -> bool {
    !record.stopped && !matches!(job.health().state, JobState::Finished | JobState::Failed)
}

fn changed(old: &OptionMap, changes: OptionChanges) -> Result<OptionMap> {
    let mut new = old.clone();
    for (key, value) in changes {
        let mut probe = Settings::default();
        let (key, default) = probe.get(&key).map(|(key, default)| (key, default.to_owned()))?;
        probe.set(key, value.as_deref().unwrap_or(&default))?;
        // These settings decide what the job's stored state means, so they cannot change.
        let is_fixed =
            ["TimeZone", "search_path", Dialect::SETTING, "pipeline.max-parallelism", "state.backend"].contains(&key);
        let kept = probe.of_job().remove(key).filter(|_| !is_fixed);
        new.insert(key.into(), kept.ok_or_else(|| SqlError::unsupported(format!("changing \"{key}\" of a job")))?);
    }
    Ok(new)
}
