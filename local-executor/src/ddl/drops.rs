//! DROP. An object that others depend on is dropped only with CASCADE, which drops the dependents too.

use std::sync::Arc;

use hopgate_manager::{CatalogObject, Edit};
use hopgate_sql::ObjectKind;
use hopgate_streaming::JobState;
use hopgate_tables::Table;
use hopgate_types::{Name, Notice, PartialName, Result, SqlState};

use super::CatalogChange;
use super::steps::ChangeMode;
use crate::catalog::{OpenObject, kind_of, name_of};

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
        self.check_cascade(&listed(&named), &dependents, cascade)?;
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
        // A finished job does not block the drop.
        let is_done = |it: &CatalogObject| matches!(self.objects.opened(it), Ok(OpenObject::Job(job)) if job.health().state == JobState::Finished);
        let dependents = &dependents.iter().filter(|it| !is_done(it)).cloned().collect::<Vec<_>>()[..];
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

    pub(super) fn remove(&mut self, objects: Vec<Arc<CatalogObject>>, schema: Option<String>) -> Result<()> {
        let before = self.objects.clone();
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
        for (.., job) in jobs {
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
                    None
                }
            });
        }
        // The files of an object that could not be opened are left for its owner to inspect.
        objects.iter().filter_map(|object| before.opened(object).ok()).for_each(|opened| self.discard(opened.clone()));
        Ok(())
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
