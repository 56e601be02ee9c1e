//! The catalog at one moment, with each of its objects opened.

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;

use hopgate_manager::{self as manager, Body, Catalog, Object};
use hopgate_projections::{Definition, Orders, Projection, ProjectionOptions, Storage};
use hopgate_sql::time::Zone;
use hopgate_sql::{
    ColumnDefinition, ColumnKind, FunctionDefinition, Name, ObjectKind, Planner, Query, Result, Settings, SqlError,
    SqlState, TableDefinition, UserFunction, Watermark, parse_query,
};
use hopgate_streaming::Job;
use hopgate_tables::{Residence, Table};
use uuid::Uuid;

use crate::Engine;
use crate::open_table::OpenTable;
use crate::relations::Scope;

#[derive(Debug, Clone, Default)]
pub(crate) struct Objects {
    pub(crate) catalog: Arc<Catalog>,
    /// One that could not be opened fails the statements that use it, and can still be dropped.
    pub(crate) opened: HashMap<Uuid, Result<Opened>>,
}

#[derive(Debug, Clone)]
pub(crate) enum Opened {
    Table(Arc<OpenTable>),
    View(Query),
    Projection(Arc<Projection>),
    Function(UserFunction),
    Job(Arc<Job>),
}

pub(crate) fn name_of(object: &Object) -> Name {
    Name::new(&object.schema, &object.name)
}

pub(crate) fn kind_of(object: &Object) -> ObjectKind {
    match object.body {
        Body::Table(_) => ObjectKind::Table,
        Body::View(_) => ObjectKind::View,
        Body::Projection(_) => ObjectKind::Projection,
        Body::Function(_) => ObjectKind::Function,
        Body::Job(_) => ObjectKind::Job,
    }
}

impl Objects {
    pub(crate) async fn open(engine: &Engine) -> Self {
        let catalog = engine.manager.catalog();
        let mut objects = Self { catalog: catalog.clone(), opened: HashMap::new() };
        // Each comes after those that it reads.
        while objects.opened.len() < catalog.objects().count() {
            let is_open = |id: &Uuid| objects.opened.contains_key(id);
            let is_ready = |it: &Object| it.reads.iter().all(|id| is_open(id) || catalog.object(*id).is_none());
            let wanted = catalog.objects().filter(|object| !is_open(&object.id) && is_ready(object));
            let opening: Vec<_> =
                wanted.map(|object| async { (object.clone(), objects.reopen(engine, object).await) }).collect();
            if opening.is_empty() {
                break;
            }
            for (object, opened) in futures::stream::iter(opening).buffer_unordered(8).collect::<Vec<_>>().await {
                if let Err(error) = &opened {
                    tracing::error!(name = %name_of(&object), %error, "could not open a {}", kind_of(&object));
                }
                objects.opened.insert(object.id, opened);
            }
        }
        objects
    }

    async fn reopen(&self, engine: &Engine, object: &Object) -> Result<Opened> {
        let open = |location: &str, layout, residence| {
            Table::open(engine.warehouse.join(location), object.id.to_string(), layout, engine.cache.clone(), residence)
        };
        match &object.body {
            Body::View(view) => parse_query(&view.sql).map(Opened::View),
            Body::Job(record) => Ok(Opened::Job(Job::new(
                object.id,
                engine.config.data_dir.join(&record.directory),
                engine.streaming.clone(),
            ))),
            Body::Function(record) => {
                let mut settings = Settings::default().of_definition(&record.default_schema, &record.other_schemas);
                settings.zone = Zone::parse(&record.time_zone)?;
                let planner =
                    Planner { relations: &Scope::unchecked(engine, self).within(object), settings: &settings };
                UserFunction::new(&object.name, &function_of(record), &planner).map(Opened::Function)
            }
            Body::Table(record) => {
                let (mut table, layout) = OpenTable::check(definition_of(record))?;
                if let Some((location, layout)) = record.location.as_ref().zip(layout) {
                    table.attach(open(location, layout, table.residence()).await?)?;
                }
                Ok(Opened::Table(Arc::new(table)))
            }
            Body::Projection(record) => {
                let mut settings = Settings::default().of_definition(&record.default_schema, &record.other_schemas);
                settings.zone = Zone::parse(&record.time_zone)?;
                let plan = Scope::unchecked(engine, self).within(object).plan(&parse_query(&record.sql)?, &settings)?;
                let definition = Definition::new(plan, &settings)?;
                let (source, store) = (
                    self.storage(definition.table())?.clone(),
                    open(&record.location, definition.layout()?, Residence::Hot).await?,
                );
                Ok(Opened::Projection(Projection::open(
                    object.id,
                    name_of(object),
                    definition,
                    orders_of(record)?,
                    source,
                    store,
                )?))
            }
        }
    }

    pub(crate) fn find(&self, name: &Name) -> Option<&Arc<Object>> {
        self.catalog.find(&name.schema, &name.name)
    }

    /// The object of this name, which must be of this kind if one is given.
    pub(crate) fn require(&self, name: &Name, kind: Option<ObjectKind>) -> Result<&Arc<Object>> {
        match (self.find(name), kind) {
            (Some(object), Some(kind)) if kind_of(object) != kind => {
                Err(SqlState::WrongObjectType.error(format!("\"{name}\" is a {}, not a {kind}", kind_of(object))))
            }
            (Some(object), _) => Ok(object),
            (None, _) => Err(SqlState::UndefinedTable
                .error(format!("{} \"{name}\" does not exist", kind.unwrap_or(ObjectKind::Table)))),
        }
    }

    pub(crate) fn opened(&self, object: &Object) -> Result<&Opened> {
        match self.opened.get(&object.id) {
            Some(Ok(opened)) => Ok(opened),
            Some(Err(error)) => Err(error
                .state
                .error(format!("{} \"{}\" could not be opened: {error}", kind_of(object), name_of(object)))
                .with_hint("Remove the cause and restart the server, or drop it.")),
            None => Err(SqlError::internal(format!("\"{}\" is in the catalog but not open", name_of(object)))),
        }
    }

    pub(crate) fn table(&self, id: Uuid) -> Option<&Arc<OpenTable>> {
        match self.opened.get(&id)? {
            Ok(Opened::Table(table)) => Some(table),
            _ => None,
        }
    }

    pub(crate) fn named_table(&self, name: &Name) -> Result<(&Arc<Object>, &Arc<OpenTable>)> {
        let object = self.require(name, Some(ObjectKind::Table))?;
        match self.opened(object)? {
            Opened::Table(table) => Ok((object, table)),
            _ => Err(SqlError::internal("a table was opened as something else")),
        }
    }

    pub(crate) fn named_projection(&self, name: &Name) -> Result<(&Arc<Object>, &Arc<Projection>)> {
        let object = self.require(name, Some(ObjectKind::Projection))?;
        match self.opened(object)? {
            Opened::Projection(projection) => Ok((object, projection)),
            _ => Err(SqlError::internal("a projection was opened as something else")),
        }
    }

    /// Every projection that is open, by name.
    pub(crate) fn projections(&self) -> impl Iterator<Item = &Arc<Projection>> {
        self.catalog.objects().filter_map(|object| self.projection(object.id))
    }

    pub(crate) fn projection(&self, id: Uuid) -> Option<&Arc<Projection>> {
        match self.opened.get(&id)? {
            Ok(Opened::Projection(projection)) => Some(projection),
            _ => None,
        }
    }

    pub(crate) fn projections_on(&self, table: Uuid) -> impl Iterator<Item = &Arc<Projection>> {
        self.projections().filter(move |projection| projection.definition.table() == table)
    }

    pub(crate) fn jobs(&self) -> impl Iterator<Item = (&Arc<Object>, &manager::Job, &Arc<Job>)> {
        self.catalog.objects().filter_map(|object| match (&object.body, self.opened.get(&object.id)?) {
            (Body::Job(record), Ok(Opened::Job(job))) => Some((object, record, job)),
            _ => None,
        })
    }

    pub(crate) fn storage(&self, table: Uuid) -> Result<&Storage> {
        self.table(table)
            .and_then(|table| table.storage.as_ref())
            .ok_or_else(|| SqlError::internal("a table is not open"))
    }
}

pub(crate) fn orders_of(record: &manager::Projection) -> Result<Orders> {
    Ok(Orders {
        options: ProjectionOptions::parse(&record.options)?,
        suspended: record.suspended,
        generation: record.generation,
    })
}

pub(crate) fn function_of(record: &manager::Function) -> FunctionDefinition {
    let manager::Function { parameters, returns, body, is_volatile, .. } = record.clone();
    FunctionDefinition { parameters, returns, body, is_volatile }
}

pub(crate) fn definition_of(record: &manager::Table) -> TableDefinition {
    let columns = record.columns.iter().cloned().map(|column| match column {
        manager::Column::Stored { name, data_type, nullable, metadata } => {
            ColumnDefinition { name, kind: ColumnKind::Stored { data_type, nullable, metadata } }
        }
        manager::Column::Computed { name, expression } => {
            ColumnDefinition { name, kind: ColumnKind::Computed { expression } }
        }
    });
    let watermark = record.watermark.clone().map(|it| Watermark { column: it.column, expression: it.expression });
    TableDefinition {
        columns: columns.collect(),
        watermark,
        primary_key: record.primary_key.clone(),
        partitioned_by: record.partitioned_by.clone(),
        options: record.options.clone(),
    }
}

pub(crate) fn record_of(definition: &TableDefinition, location: Option<String>) -> manager::Table {
    let columns = definition.columns.iter().cloned().map(|ColumnDefinition { name, kind }| match kind {
        ColumnKind::Stored { data_type, nullable, metadata } => {
            manager::Column::Stored { name, data_type, nullable, metadata }
        }
        ColumnKind::Computed { expression } => manager::Column::Computed { name, expression },
    });
    let watermark =
        definition.watermark.clone().map(|it| manager::Watermark { column: it.column, expression: it.expression });
    manager::Table {
        columns: columns.collect(),
        watermark,
        primary_key: definition.primary_key.clone(),
        partitioned_by: definition.partitioned_by.clone(),
        options: definition.options.clone(),
        location,
    }
}
