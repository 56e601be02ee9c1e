//! DROP. An object that others depend on is dropped only with CASCADE, which drops the dependents too.

use std::sync::Arc;

use hopgate_connectors::ExternalTable;
use hopgate_exec::block_in_place;
use hopgate_manager::{CatalogObject, Edit, JobRecord, Role};
use hopgate_sql::ObjectKind;
use hopgate_streaming::JobState;
use hopgate_tables::Table;
use hopgate_types::{Name, Notice, PartialName, Result, SqlState};

use super::CatalogChange;
use super::steps::ChangeMode;
use crate::catalog::{OpenCatalog, OpenObject, kind_of, name_of};

fn listed(objects: &[Arc<CatalogObject>]) -> String {
    objects.iter().map(|object| format!("{} \"{}\"", kind_of(object), name_of(object))).collect::<Vec<_>>().join(", ")
}

impl CatalogChange {
    pub(super) fn drop_objects(
        &mut self,
        kind: ObjectKind,
        names: &[PartialName],
        if_exists: bool,
        cascade: bool,
    ) -> Result<()> {
        let mut named = Vec::new();
        for name in names {
            named.extend(self.subject(name, Some(kind), if_exists)?);
        }
        let dependents = self.objects.catalog.dependents(named.iter().map(|object| object.id));
        let own: Vec<_> = named.iter().filter_map(|it| Some(self.objects.job_filling(it)?.0.id)).collect();
        let others: Vec<_> = dependents.iter().filter(|it| !own.contains(&it.id)).cloned().collect();
        self.check_cascade(&listed(&named), &others, cascade)?;
        self.remove([named, dependents].concat(), None)
    }

    pub(super) fn drop_schema(&mut self, name: String, if_exists: bool, cascade: bool) -> Result<()> {
        self.access().check_admin("drop a schema")?;
        if !self.objects.catalog.has_schema(&name) {
            return self.skip_or(if_exists, self.access().missing_schema(&name));
        }
        if [Name::DEFAULT_SCHEMA, Name::TEMPORARY_SCHEMA].contains(&name.as_str()) {
            return Err(SqlState::DependentObjectsStillExist.error(format!("the schema \"{name}\" cannot be dropped")));
        }
        let mut held: Vec<_> = self.objects.catalog.objects().filter(|object| object.schema == name).cloned().collect();
        held.extend(self.objects.catalog.dependents(held.iter().map(|object| object.id)));
        self.check_cascade(&format!("schema \"{name}\""), &held, cascade)?;
        self.remove(held, Some(name))
    }

    pub(super) fn check_cascade(
        &mut self,
        dropped: &str,
        dependents: &[Arc<CatalogObject>],
        cascade: bool,
    ) -> Result<()> {
        // Neither a finished job nor an automatic projection blocks the drop.
        let is_done = |it: &CatalogObject| matches!(self.objects.opened(it), Ok(OpenObject::Job(job)) if job.health().state == JobState::Finished);
        let dependents =
            &dependents.iter().filter(|it| !is_done(it) && !self.gives_way(it)).cloned().collect::<Vec<_>>()[..];
        match (dependents, cascade) {
            ([], _) => {}
            (_, true) => self.notices.push(Notice::new(format!("the drop cascades to {}", listed(dependents)))),
            (_, false) => {
                return Err(SqlState::DependentObjectsStillExist
                    .error(format!("cannot drop {dropped}: it is needed by {}", listed(dependents)))
                    .with_hint("Add CASCADE to drop those as well."));
            }
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, mut objects: Vec<Arc<CatalogObject>>, schema: Option<String>) -> Result<()> {
        let before = self.objects.clone();
        // A materialized table goes with its job, since it would no longer follow its query.
        while let Some(table) = before
            .catalog
            .objects()
            .find(|it| !objects.contains(it) && before.job_filling(it).is_some_and(|job| objects.contains(job.0)))
        {
            let others: Vec<_> =
                before.catalog.dependents([table.id]).into_iter().filter(|it| !objects.contains(it)).collect();
            objects.extend([table.clone()].into_iter().chain(others));
        }
        objects
            .iter()
            .filter_map(|it| before.table(it.id)?.managed())
            .for_each(|files| self.memo.note_displaced(files));
        let jobs: Vec<_> = before.jobs().filter(|(job, ..)| objects.contains(job)).collect();
        let elsewhere: Vec<_> = jobs
            .iter()
            .filter(|it| self.engine.member().is_some() && !it.1.stopped && it.2.health().state != JobState::Finished)
            .collect();
        if let Some((job, ..)) = elsewhere.first().filter(|_| self.mode != ChangeMode::Immediate) {
            return Err(SqlState::ActiveSqlTransaction
                .error(format!("job \"{}\" runs in another process, so a transaction cannot drop it", job.name))
                .with_hint("Run STOP JOB first."));
        } else if !elsewhere.is_empty() {
            for (job, ..) in elsewhere {
                self.stop_job(job.id)?;
            }
            self.again_after(|held| async { Ok(held) });
            return Ok(());
        }
        let forgotten = self.change_every_role(|role| {
            role.on_objects.retain(|id, _| objects.iter().all(|object| object.id != *id));
            role.on_schemas.retain(|name, _| Some(name) != schema.as_ref());
        });
        let edits = objects.iter().cloned().map(Edit::Remove).chain(schema.map(Edit::RemoveSchema)).chain(forgotten);
        self.stage(edits.collect())?;
        for (object, record, job) in jobs {
            let sources = self.sources_of(&before, object, record);
            let (job, home, is_here) = (job.clone(), job.home().clone(), self.engine.member().is_none());
            self.afterwards(move || {
                let stopped = job.stop();
                async move {
                    stopped.await;
                    home.remote.iter().for_each(Table::abandon);
                    if is_here
                        && home.directory.exists()
                        && let Err(error) = tokio::fs::remove_dir_all(&home.directory).await
                    {
                        tracing::warn!(%error, "could not remove a job's state");
                    }
                    let released =
                        futures::future::join_all(sources.iter().map(|it| it.release(home.memo.clone()))).await;
                    let error = released.into_iter().find_map(Result::err)?;
                    Some(Notice {
                        hint: error.hint,
                        ..Notice::warning(format!(
                            "the job is dropped, but its source still keeps changes for it: {}",
                            error.message
                        ))
                    })
                }
            });
        }
        // The files of an object that could not be opened are left for its owner to inspect.
        objects.iter().filter_map(|object| before.opened(object).ok()).for_each(|opened| self.discard(opened.clone()));
        Ok(())
    }

    /// The tables with a connector that a job reads. If it no longer plans, they lack the options of its hints.
    fn sources_of(&self, objects: &OpenCatalog, job: &CatalogObject, record: &JobRecord) -> Vec<Arc<ExternalTable>> {
        let as_admin = CatalogObject { owner: Role::ADMIN.into(), ..job.clone() };
        match block_in_place(async { self.engine.plan_job(objects, record, Role::ADMIN, Some(&as_admin)) }) {
            Ok(planned) => planned.plan.external_sources(),
            Err(_) => {
                let objects = objects.with_only_temporaries(&self.engine, &record.temporaries);
                let reads = job.reads.iter().chain(record.temporaries.iter().map(|it| &it.id));
                reads.filter_map(|id| objects.table(*id)?.external().cloned()).collect()
            }
        }
    }

    /// Removes an object's files once the catalog no longer names them.
    pub(super) fn discard(&mut self, opened: OpenObject) {
        self.once_stored(|_| match opened {
            OpenObject::Table(table) => table.managed().into_iter().for_each(|storage| storage.destroy()),
            OpenObject::Projection(projection) => {
                projection.stop();
                projection.store().destroy();
            }
            OpenObject::View(_) | OpenObject::Function(_) | OpenObject::Job(_) => {}
        });
    }
}
