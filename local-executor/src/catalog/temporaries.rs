//! A connection's temporary objects. They lie over the shared catalog, in a schema that is never stored.

use std::sync::Arc;

use hopgate_manager::{CatalogObject, Edit, ObjectBody, TableRecord};
use hopgate_types::{Name, Result, SqlState};
use uuid::Uuid;

use super::objects::{OpenCatalog, OpenObject, name_of};
use super::table_records::definition_of;
use crate::Engine;

pub(crate) fn is_temporary(object: &CatalogObject) -> bool {
    object.schema == Name::TEMPORARY_SCHEMA
}

#[derive(Debug, Clone)]
struct TemporaryObject {
    object: Arc<CatalogObject>,
    opened: Result<OpenObject>,
    /// The shared objects that it reads, as they were when it was last changed.
    basis: Vec<Arc<CatalogObject>>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Temporaries(Vec<TemporaryObject>);

/// Whether SQL that was written for `old` means the same with `new`.
fn is_compatible(old: &CatalogObject, new: &CatalogObject) -> bool {
    let columns = |it: &TableRecord| {
        definition_of(it).columns.iter().map(|it| (it.name.clone(), it.shown_name().clone())).collect::<Vec<_>>()
    };
    name_of(old) == name_of(new)
        && match (&old.body, &new.body) {
            (ObjectBody::Table(old), ObjectBody::Table(new)) => columns(new).starts_with(&columns(old)),
            (ObjectBody::View(old), ObjectBody::View(new)) => old.sql == new.sql,
            _ => true,
        }
}

impl OpenCatalog {
    /// The catalog as a job sees it: with its own copies of temporary objects, and with no others.
    pub(crate) fn with_only_temporaries(&self, engine: &Engine, copies: &[CatalogObject]) -> Self {
        let mut objects = self.clone();
        let others = self.catalog.objects().filter(|it| is_temporary(it)).map(|it| Edit::Remove(it.clone()));
        others
            .chain(copies.iter().map(|it| Edit::Put(Arc::new(it.clone()))))
            .for_each(|edit| Arc::make_mut(&mut objects.catalog).apply(edit));
        // A function is opened after those that it calls, whose reads are among its own.
        let mut copies: Vec<_> = copies.iter().collect();
        copies.sort_by_key(|it| it.reads.len());
        for copy in copies {
            let opened = objects.open_without_files(engine, copy);
            objects.opened.insert(copy.id, opened);
        }
        objects
    }
}

impl Temporaries {
    pub(crate) const MOST: usize = 1000;

    /// Those that a connection's view of the catalog has.
    pub(crate) fn of(objects: &OpenCatalog) -> Self {
        let own = objects.catalog.objects().filter(|it| is_temporary(it)).filter_map(|object| {
            let basis = object.reads.iter().filter_map(|id| objects.catalog.object(*id)).filter(|it| !is_temporary(it));
            Some(TemporaryObject {
                object: object.clone(),
                opened: objects.opened.get(&object.id)?.clone(),
                basis: basis.cloned().collect(),
            })
        });
        Self(own.collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn ids(&self) -> Vec<Uuid> {
        self.0.iter().map(|it| it.object.id).collect()
    }

    /// The shared catalog as the connection sees it.
    pub(crate) fn over(&self, mut objects: Arc<OpenCatalog>) -> Arc<OpenCatalog> {
        for TemporaryObject { object, opened, basis } in &self.0 {
            // Other connections do not know of it, so it does not follow their changes.
            let is_changed = |old: &&Arc<CatalogObject>| {
                objects.catalog.object(old.id).is_none_or(|new| !Arc::ptr_eq(old, new) && !is_compatible(old, new))
            };
            let opened = basis.iter().find(is_changed).map_or(opened.clone(), |it| {
                Err(SqlState::ObjectNotInPrerequisiteState
                    .error(format!("another connection has changed \"{}\"", name_of(it))))
            });
            let own = Arc::make_mut(&mut objects);
            Arc::make_mut(&mut own.catalog).apply(Edit::Put(object.clone()));
            own.opened.insert(object.id, opened);
        }
        objects
    }

    /// Drops these objects, and those that read them.
    pub(crate) fn remove(&mut self, ids: &[Uuid]) {
        for TemporaryObject { opened, .. } in
            self.0.extract_if(.., |it| ids.iter().any(|id| it.object.id == *id || it.object.reads.contains(id)))
        {
            if let Ok(OpenObject::Table(table)) = opened {
                table.managed().into_iter().for_each(|files| files.close());
            }
        }
    }
}
