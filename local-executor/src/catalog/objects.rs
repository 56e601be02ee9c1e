//! The catalog at one moment, with each of its objects opened.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use hopgate_connectors::Storage;
use hopgate_manager::{Catalog, CatalogObject, FunctionRecord, JobRecord, ObjectBody, ProjectionRecord, Widths};
use hopgate_projections::{DesiredState, Projection, ProjectionOptions};
use hopgate_sql::{FunctionDefinition, ObjectKind, Query, UserFunction};
use hopgate_streaming::Job;
use hopgate_tables::Table;
use hopgate_types::{Dialect, Name, Result, SqlError, SqlState};
use uuid::Uuid;

use super::open_table::OpenTable;
use super::temporaries::is_temporary;

/// An immutable version of the catalog, with the runtime object behind each record. A statement keeps one throughout.
#[derive(Debug, Clone, Default)]
pub(crate) struct OpenCatalog {
    pub(crate) catalog: Arc<Catalog>,
    /// An object that could not be opened holds its error. It fails the statements that use it, but can be dropped.
    pub(crate) opened: HashMap<Uuid, Result<OpenObject>>,
}

#[derive(Debug, Clone)]
pub(crate) enum OpenObject {
    Table(Arc<OpenTable>),
    View(Query),
    Projection(Arc<Projection>),
    Function(UserFunction),
    Job(Arc<Job>),
}

pub(crate) fn name_of(object: &CatalogObject) -> Name {
    Name::new(&object.schema, &object.name)
}

pub(crate) fn kind_of(object: &CatalogObject) -> ObjectKind {
    match object.body {
        ObjectBody::Table(_) => ObjectKind::Table,
        ObjectBody::View(_) => ObjectKind::View,
        ObjectBody::Projection(_) => ObjectKind::Projection,
        ObjectBody::Function(_) => ObjectKind::Function,
        ObjectBody::Job(_) => ObjectKind::Job,
    }
}

impl OpenCatalog {
    pub(crate) fn find(&self, name: &Name) -> Option<&Arc<CatalogObject>> {
        self.catalog.find(&name.schema, &name.name)
    }

    /// The object of this name, which must be of this kind if one is given.
    pub(crate) fn require(&self, name: &Name, kind: Option<ObjectKind>) -> Result<&Arc<CatalogObject>> {
        match (self.find(name), kind) {
            (Some(object), Some(kind)) if kind_of(object) != kind => {
                Err(SqlState::WrongObjectType.error(format!("\"{name}\" is a {}, not a {kind}", kind_of(object))))
            }
            (Some(object), _) => Ok(object),
            (None, _) => Err(SqlState::UndefinedTable
                .error(format!("{} \"{name}\" does not exist", kind.unwrap_or(ObjectKind::Table)))),
        }
    }

    pub(crate) fn opened(&self, object: &CatalogObject) -> Result<&OpenObject> {
        match self.opened.get(&object.id) {
            Some(Ok(opened)) => Ok(opened),
            Some(Err(error)) => Err(error
                .state
                .error(format!("{} \"{}\" could not be opened: {error}", kind_of(object), name_of(object)))
                .with_hint(match object.body {
                    ObjectBody::Projection(_) => {
                        "Run ALTER PROJECTION … REBUILD, or remove the cause and restart the server."
                    }
                    _ if is_temporary(object) => "Drop it, and create it again.",
                    _ => "Remove the cause and restart the server, or drop it.",
                })),
            None => Err(SqlError::internal(format!("\"{}\" is in the catalog but not open", name_of(object)))),
        }
    }

    pub(crate) fn table(&self, id: Uuid) -> Option<&Arc<OpenTable>> {
        match self.opened.get(&id)? {
            Ok(OpenObject::Table(table)) => Some(table),
            _ => None,
        }
    }

    /// The table that has these files.
    pub(crate) fn id_of(&self, files: &Arc<Table>) -> Option<Uuid> {
        self.opened
            .keys()
            .copied()
            .find(|id| self.table(*id).and_then(|it| it.managed()).is_some_and(|it| Arc::ptr_eq(it, files)))
    }

    pub(crate) fn widths(&self, of: &BTreeSet<Uuid>) -> Widths {
        of.iter().filter_map(|id| Some((*id, self.table(*id)?.definition.columns.len()))).collect()
    }

    pub(crate) fn named_table(&self, name: &Name) -> Result<(&Arc<CatalogObject>, &Arc<OpenTable>)> {
        let object = self.require(name, Some(ObjectKind::Table))?;
        match self.opened(object)? {
            OpenObject::Table(table) => Ok((object, table)),
            _ => Err(SqlError::internal("a table was opened as something else")),
        }
    }

    pub(crate) fn named_projection(&self, name: &Name) -> Result<(&Arc<CatalogObject>, &Arc<Projection>)> {
        let object = self.require(name, Some(ObjectKind::Projection))?;
        match self.opened(object)? {
            OpenObject::Projection(projection) => Ok((object, projection)),
            _ => Err(SqlError::internal("a projection was opened as something else")),
        }
    }

    /// Every open projection, ordered by schema and name.
    pub(crate) fn projections(&self) -> impl Iterator<Item = &Arc<Projection>> {
        self.catalog.objects().filter_map(|object| self.projection(object.id))
    }

    pub(crate) fn projection(&self, id: Uuid) -> Option<&Arc<Projection>> {
        match self.opened.get(&id)? {
            Ok(OpenObject::Projection(projection)) => Some(projection),
            _ => None,
        }
    }

    pub(crate) fn projections_on(&self, table: Uuid) -> impl Iterator<Item = &Arc<Projection>> {
        self.projections().filter(move |projection| projection.definition.table() == table)
    }

    pub(crate) fn jobs(&self) -> impl Iterator<Item = (&Arc<CatalogObject>, &JobRecord, &Arc<Job>)> {
        self.catalog.objects().filter_map(|object| match (&object.body, self.opened.get(&object.id)?) {
            (ObjectBody::Job(record), Ok(OpenObject::Job(job))) => Some((object, record, job)),
            _ => None,
        })
    }

    /// The job of a materialized table that is no projection.
    pub(crate) fn job_filling(&self, table: &CatalogObject) -> Option<(&Arc<CatalogObject>, &JobRecord, &Arc<Job>)> {
        table.body.declaration().and_then(|_| self.jobs().find(|(_, job, _)| job.writes(table.id)))
    }

    pub(crate) fn storage(&self, table: Uuid) -> Result<&Storage> {
        self.table(table)
            .and_then(|table| table.storage.as_ref())
            .ok_or_else(|| SqlError::internal("a table is not open"))
    }
}

pub(crate) fn desired_state_of(record: &ProjectionRecord) -> Result<DesiredState> {
    Ok(DesiredState {
        options: ProjectionOptions::parse(&record.options)?,
        suspended: record.suspended,
        generation: record.generation,
    })
}

/// The dialect that a record of the catalog names.
pub(crate) fn dialect_of(stored: &str) -> Dialect {
    if stored == Dialect::Postgres.name() { Dialect::Postgres } else { Dialect::Flink }
}

pub(crate) fn function_of(record: &FunctionRecord) -> FunctionDefinition {
    let FunctionRecord { parameters, returns, body, is_volatile, .. } = record.clone();
    FunctionDefinition { parameters, returns, body, is_volatile, dialect: dialect_of(&record.dialect) }
}
