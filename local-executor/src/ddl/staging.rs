//! Holds a change's edits and effects back until it is stored, so that one that fails or is rolled back leaves nothing.

use std::sync::Arc;

use hopgate_exec::block_in_place;
use hopgate_manager::{CatalogObject, Edit};
use hopgate_tables::{PreparedCommit, Table, TableView};
use hopgate_types::{Name, Notice, Result, SqlError, SqlState};

use super::CatalogChange;
use super::steps::{NewFiles, overtaken};
use crate::catalog::{OpenCatalog, OpenObject, Temporaries, is_temporary, kind_of, name_of};

type DeferredEffect = Box<dyn FnOnce(&mut CatalogChange) + Send>;

#[derive(Default)]
pub(super) struct StagedChange {
    /// The edits of the shared catalog, which leaves temporary objects out.
    edits: Vec<Edit>,
    effects: Vec<DeferredEffect>,
    pub(super) new_files: Vec<Arc<NewFiles>>,
    /// The writes that the edits commit.
    pub(super) prepared: Vec<PreparedCommit>,
    /// The dropped tables that must still have the rows of these views.
    pub(super) replaced: Vec<(Name, TableView)>,
}

impl CatalogChange {
    pub(super) fn put(&mut self, object: CatalogObject, opened: OpenObject) -> Result<()> {
        let id = object.id;
        self.stage(vec![Edit::Put(Arc::new(object))])?;
        Arc::make_mut(&mut self.objects).opened.insert(id, Ok(opened));
        Ok(())
    }

    /// Makes edits that only this change sees.
    pub(super) fn stage(&mut self, edits: Vec<Edit>) -> Result<()> {
        let revokes = edits.iter().all(|edit| matches!(edit, Edit::PutRole(_) | Edit::RemoveRole(_)));
        for edit in &edits {
            if let Edit::Put(object) = edit {
                self.check_lifetime(object)?;
            }
            let objects = Arc::make_mut(&mut self.objects);
            if let Edit::Remove(object) = edit
                && !edits.iter().any(|it| matches!(it, Edit::Put(renamed) if renamed.id == object.id))
            {
                objects.opened.remove(&object.id);
            }
            Arc::make_mut(&mut objects.catalog).apply(edit.clone());
        }
        let is_shared = |edit: &Edit| !matches!(edit, Edit::Put(object) | Edit::Remove(object) if is_temporary(object));
        self.staged.get_mut().edits.extend(edits.into_iter().filter(is_shared));
        if revokes {
            // Executors that run jobs must learn of changed privileges before they see any row that is written later.
            let objects = self.objects.clone();
            objects
                .jobs()
                .filter(|(_, job, _)| !job.stopped && !job.is_homeless)
                .for_each(|it| self.tell_holder(it.0.id));
        }
        Ok(())
    }

    /// Fails if an object would outlast one that it reads.
    fn check_lifetime(&self, object: &CatalogObject) -> Result<()> {
        let mut own = self.objects.catalog.objects().filter(|it| is_temporary(it) && it.id != object.id);
        if !self.objects.catalog.has_schema(Name::TEMPORARY_SCHEMA) {
            Ok(())
        } else if is_temporary(object) && own.by_ref().count() >= Temporaries::MOST {
            Err(SqlState::ProgramLimitExceeded
                .error(format!("a connection may have {} temporary objects", Temporaries::MOST)))
        } else if let Some(read) = own.find(|it| object.reads.contains(&it.id)) {
            Err(SqlError::unsupported(format!(
                "a {} that uses the temporary {} \"{}\"",
                kind_of(object),
                kind_of(read),
                read.name
            ))
            .with_detail(format!("\"{}\" would outlast the connection.", name_of(object))))
        } else {
            Ok(())
        }
    }

    /// Runs `effect` once the change is stored and visible, still under the DDL lock.
    pub(super) fn once_stored(&mut self, effect: impl FnOnce(&mut Self) + Send + 'static) {
        self.staged.get_mut().effects.push(Box::new(effect));
    }

    /// Starts work once the change is stored. The statement awaits it without the DDL lock, and it survives a
    /// cancellation.
    pub(super) fn afterwards<F: Future<Output = Option<Notice>> + Send + 'static>(
        &mut self,
        start: impl FnOnce() -> F + Send + 'static,
    ) {
        self.once_stored(|change| change.afterwards.push(change.engine.tasks.spawn(start())));
    }

    /// Stores the edits, publishes them together with the prepared writes, and runs the effects.
    pub(super) async fn store(&mut self) -> Result<()> {
        let StagedChange { edits, effects, new_files, prepared, replaced } = std::mem::take(self.staged.get_mut());
        let (engine, mut outcome) = (self.engine.clone(), Ok(()));
        let no_fetches = futures::future::OptionFuture::from(engine.member().map(|it| it.fetched.lock())).await;
        let tables =
            prepared.iter().map(|it| it.table().clone()).chain(replaced.iter().map(|(_, it)| it.table.clone()));
        let closed = Table::close_gates(&tables.collect::<Vec<_>>()).await;
        for (name, view) in &replaced {
            view.table.refresh().await?;
            if !block_in_place(async { view.is_current() })? {
                return Err(overtaken(name));
            }
        }
        // If storing fails, the catalog may have the edits even so.
        new_files.iter().for_each(|it| it.keep());
        prepared.iter().for_each(PreparedCommit::keep);
        if !edits.is_empty() {
            let catalog = engine
                .store(&self.objects.catalog, edits)
                .await
                .inspect_err(|error| prepared.iter().for_each(|it| it.doubt(error)))?;
            for commit in &prepared {
                outcome = outcome.and(commit.commit().await);
            }
            let mut opened = self.objects.opened.clone();
            Temporaries::of(&self.objects).ids().iter().for_each(|id| drop(opened.remove(id)));
            engine.publish(OpenCatalog { catalog, opened });
        }
        replaced.iter().for_each(|(_, it)| it.table.close());
        drop((closed, no_fetches));
        new_files.iter().for_each(|it| it.confirm());
        effects.into_iter().for_each(|effect| effect(self));
        outcome
    }
}
