//! DROP. An object that others depend on is dropped only with CASCADE, which drops the dependents too.

use std::sync::Arc;

use hopgate_manager::{CatalogObject, Edit};
use hopgate_sql::ObjectKind;
use hopgate_streaming::JobState;
use hopgate_tables::Table;
use hopgate_types::{Name, Notice, PartialName, Result, SqlState};

use super::CatalogChange;
use crate::catalog::{OpenObject, kind_of, name_of};

fn listed(objects: &[Arc<CatalogObject>]) -> String {
    objects.iter().map(|object| format!("{} \"{}\"", kind_of(object), name_of(object))).collect::<Vec<_>>().join(", ")
}

impl CatalogChange {
    pub(super) async fn drop_objects(
        &mut self,
        kind: ObjectKind,
        names: &[PartialName],
        if_exists: bool,
        cascade: bool,
    ) -> Result<()> {
        let mut named = Vec::new();
        for name in names {
            match self.owned(name, kind) {
                Ok(name) => named.extend(self.objects.find(&name).cloned()),
                Err(error) => self.skip_or(if_exists && error.state == SqlState::UndefinedTable, error)?,
            }
        }
        let dependents = self.objects.catalog.dependents(named.iter().map(|object| object.id));
        self.check_cascade(&listed(&named), &dependents, cascade)?;
        self.remove([named, dependents].concat(), None).await
    }

    pub(super) async fn drop_schema(&mut self, name: String, if_exists: bool, cascade: bool) -> Result<()> {
        self.access().check_admin("drop a schema")?;
        if !self.objects.catalog.has_schema(&name) {
            return self.skip_or(if_exists, self.access().missing_schema(&name));
        }
        if name == Name::DEFAULT_SCHEMA {
            return Err(SqlState::DependentObjectsStillExist.error("the schema \"public\" cannot be dropped"));
        }
        let mut held: Vec<_> = self.objects.catalog.objects().filter(|object| object.schema == name).cloned().collect();
        held.extend(self.objects.catalog.dependents(held.iter().map(|object| object.id)));
        self.check_cascade(&format!("schema \"{name}\""), &held, cascade)?;
        self.remove(held, Some(name)).await
    }

    fn check_cascade(&mut self, dropped: &str, dependents: &[Arc<CatalogObject>], cascade: bool) -> Result<()> {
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

    pub(super) async fn remove(&mut self, objects: Vec<Arc<CatalogObject>>, schema: Option<String>) -> Result<()> {
        let before = self.objects.clone();
        let jobs: Vec<_> = before.jobs().filter(|(job, ..)| objects.contains(job)).collect();
        let elsewhere: Vec<_> = jobs
            .iter()
            .filter(|it| self.engine.member().is_some() && !it.1.stopped && it.2.health().state != JobState::Finished)
            .collect();
        if !elsewhere.is_empty() {
            for (job, ..) in elsewhere {
                self.stop_job(job.id).await?;
            }
            self.again_after(|held| async { Ok(held) });
            return Ok(());
        }
        let forgotten = self.change_every_role(|role| {
            role.on_objects.retain(|id, _| objects.iter().all(|object| object.id != *id));
            role.on_schemas.retain(|name, _| Some(name) != schema.as_ref());
        });
        let edits = objects.iter().cloned().map(Edit::Remove).chain(schema.map(Edit::RemoveSchema)).chain(forgotten);
        self.commit(edits.collect(), None).await?;
        for (.., job) in jobs {
            let (stopped, home, is_here) = (job.stop(), job.home().clone(), self.engine.member().is_none());
            self.afterwards(async move {
                stopped.await;
                home.remote.iter().for_each(Table::abandon);
                if is_here
                    && home.directory.exists()
                    && let Err(error) = tokio::fs::remove_dir_all(&home.directory).await
                {
                    tracing::warn!(%error, "could not remove a job's state");
                }
                None
            });
        }
        // The files of an object that could not be opened are left for its owner to inspect.
        for opened in objects.iter().filter_map(|object| self.objects.opened(object).ok()) {
            match opened {
                OpenObject::Table(table) => table.managed().into_iter().for_each(|storage| storage.destroy()),
                OpenObject::Projection(projection) => {
                    projection.stop();
                    projection.store().destroy();
                }
                OpenObject::View(_) | OpenObject::Function(_) | OpenObject::Job(_) => {}
            }
        }
        Ok(())
    }
}
