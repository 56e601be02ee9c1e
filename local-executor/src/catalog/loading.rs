//! Opens the objects of a catalog: all of them at the start, and later those that another process has changed.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use futures::StreamExt;
use hopgate_connectors::ConnectorMemo;
use hopgate_manager::{Catalog, CatalogObject, JobRecord, ObjectBody, ProjectionRecord};
use hopgate_projections::{Projection, ProjectionDefinition};
use hopgate_sql::{Settings, parse_query};
use hopgate_streaming::{Job, StateLocation};
use hopgate_tables::{CachePolicy, Table};
use hopgate_types::time::Zone;
use hopgate_types::{Result, SqlError};
use uuid::Uuid;

use super::objects::{OpenCatalog, OpenObject, desired_state_of, dialect_of, kind_of, name_of};
use super::open_table::OpenTable;
use super::table_records::definition_of;
use crate::Engine;
use crate::query::RelationScope;

impl Engine {
    /// Publishes a catalog that was loaded or fetched, not changed here. Open objects are kept and updated.
    pub(crate) async fn adopt(&self, catalog: Arc<Catalog>) {
        let (old, mut objects) = (self.objects(), OpenCatalog { catalog: catalog.clone(), opened: HashMap::new() });
        let (known, ids): (HashMap<_, _>, HashSet<_>) =
            (old.catalog.objects().map(|it| (it.id, it)).collect(), catalog.objects().map(|it| it.id).collect());
        let before = |id: Uuid| Some((known.get(&id)?.as_ref(), old.opened.get(&id)?.as_ref().ok()?));
        // Open each object after the objects that it reads.
        while objects.opened.len() < ids.len() {
            let is_open = |id: &Uuid| objects.opened.contains_key(id);
            let is_ready = |it: &CatalogObject| it.reads.iter().all(|id| is_open(id) || !ids.contains(id));
            let wanted = catalog.objects().filter(|object| !is_open(&object.id) && is_ready(object));
            let opening: Vec<_> = wanted
                .map(|object| async { (object.clone(), objects.update(self, object, before(object.id)).await) })
                .collect();
            if opening.is_empty() {
                break;
            }
            for (object, opened) in futures::stream::iter(opening).buffer_unordered(8).collect::<Vec<_>>().await {
                if let Err(error) = &opened
                    && !matches!(old.opened.get(&object.id), Some(Err(same)) if same == error)
                {
                    tracing::error!(name = %name_of(&object), %error, "could not open a {}", kind_of(&object));
                }
                objects.opened.insert(object.id, opened);
            }
        }
        for (_, opened) in old.opened.iter().filter(|(id, _)| !ids.contains(id)) {
            match opened {
                Ok(OpenObject::Table(table)) => table.managed().into_iter().for_each(|files| files.close()),
                Ok(OpenObject::Projection(projection)) => projection.stop(),
                _ => {}
            }
        }
        objects.projections().filter(|it| old.projection(it.id).is_none_or(|old| !Arc::ptr_eq(old, it))).for_each(
            |projection| {
                old.projection(projection.id).into_iter().for_each(|old| old.stop());
                self.start(projection)
            },
        );
        self.publish(objects);
    }

    pub(crate) fn new_job(&self, id: Uuid, record: &JobRecord) -> Arc<Job> {
        let memo = ConnectorMemo::new(&self.warehouse, id);
        let home = if record.is_remote {
            StateLocation {
                directory: self.scratch_directory().join(&record.directory),
                remote: Some(self.warehouse.join(&record.directory)),
                memo,
            }
        } else {
            StateLocation { directory: self.config.data_dir.join(&record.directory), remote: None, memo }
        };
        Job::new(id, home, self.streaming.clone())
    }
}

impl OpenCatalog {
    async fn update(
        &self,
        engine: &Engine,
        object: &CatalogObject,
        before: Option<(&CatalogObject, &OpenObject)>,
    ) -> Result<OpenObject> {
        let Some((old, opened)) = before else { return self.reopen(engine, object).await };
        if let OpenObject::Projection(projection) = opened {
            projection.rename(name_of(object));
        }
        match (&old.body, &object.body, opened) {
            (was, is, _) if was == is => {}
            (ObjectBody::Job(was), ObjectBody::Job(is), _) if was.directory == is.directory => {}
            (ObjectBody::Projection(was), ObjectBody::Projection(record), OpenObject::Projection(projection))
                if was.location == record.location =>
            {
                projection.set_desired_state(desired_state_of(record)?)
            }
            (ObjectBody::Table(was), ObjectBody::Table(is), OpenObject::Table(old)) if was.location == is.location => {
                let (mut table, layout) = OpenTable::check(definition_of(is))?;
                table.keep_memo(&engine.warehouse, object.id);
                if let Some((files, layout)) = old.managed().zip(layout) {
                    files.show_layout(layout);
                    if let Some(text) =
                        is.prepared_commit.as_ref().filter(|_| is.prepared_commit != was.prepared_commit)
                    {
                        files.complete(text).await?;
                    }
                    table.attach(files.clone())?;
                }
                old.external().zip(table.external()).into_iter().for_each(|(old, new)| old.become_like(new));
                engine.objects().projections_on(object.id).for_each(|projection| projection.wake());
                return Ok(OpenObject::Table(Arc::new(table.stored_like(old))));
            }
            _ => return self.reopen(engine, object).await,
        }
        Ok(opened.clone())
    }

    async fn reopen(&self, engine: &Engine, object: &CatalogObject) -> Result<OpenObject> {
        let open = |location: &str, layout, cache_policy| {
            let opening = Table::open(
                engine.warehouse.join(location),
                object.id.to_string(),
                layout,
                engine.cache.clone(),
                cache_policy,
            );
            async move { engine.shared(opening.await?, matches!(object.body, ObjectBody::Table(_))).await }
        };
        match &object.body {
            ObjectBody::Table(record) if let Some(location) = &record.location => {
                let (mut table, layout) = OpenTable::check(definition_of(record))?;
                let layout = layout.ok_or_else(|| SqlError::internal("a table has both files and a connector"))?;
                let files = open(location, layout, table.cache_policy()).await?;
                if let Some(text) = &record.prepared_commit {
                    files.complete(text).await?;
                }
                table.attach(files).map(|()| OpenObject::Table(Arc::new(table)))
            }
            ObjectBody::Projection(record) => {
                let definition = self.definition(engine, object, record)?;
                let store = open(&record.location, definition.layout()?, CachePolicy::Hot).await?;
                Ok(OpenObject::Projection(Projection::open(
                    object.id,
                    name_of(object),
                    definition,
                    desired_state_of(record)?,
                    |table| self.storage(table).cloned(),
                    store,
                    engine.remote_runner(),
                )?))
            }
            _ => self.open_without_files(engine, object),
        }
    }

    pub(super) fn open_without_files(&self, engine: &Engine, object: &CatalogObject) -> Result<OpenObject> {
        match &object.body {
            ObjectBody::View(view) => parse_query(&view.sql).map(OpenObject::View),
            ObjectBody::Job(record) => Ok(OpenObject::Job(engine.new_job(object.id, record))),
            ObjectBody::Function(record) => RelationScope::unchecked(engine, self)
                .compile(object, record, &Settings::default())
                .map(OpenObject::Function),
            ObjectBody::Table(record) => {
                let (table, _) = OpenTable::check(definition_of(record))?;
                table.keep_memo(&engine.warehouse, object.id);
                Ok(OpenObject::Table(Arc::new(table)))
            }
            ObjectBody::Projection(_) => Err(SqlError::internal("a projection was opened without its files")),
        }
    }

    pub(crate) fn definition(
        &self,
        engine: &Engine,
        object: &CatalogObject,
        record: &ProjectionRecord,
    ) -> Result<ProjectionDefinition> {
        let (plan, settings, _) = self.projection_query(engine, object, record)?;
        ProjectionDefinition::new(plan, &settings)
    }

    /// A projection's query as a plan, with the settings that it is planned under and the objects that it reads.
    pub(crate) fn projection_query(
        &self,
        engine: &Engine,
        object: &CatalogObject,
        record: &ProjectionRecord,
    ) -> Result<(LogicalPlan, Settings, BTreeSet<Uuid>)> {
        let mut settings = Settings::default().of_definition(
            &record.default_schema,
            &record.other_schemas,
            dialect_of(&record.dialect),
        );
        settings.zone = Zone::parse(&record.time_zone)?;
        let scope = RelationScope::unchecked(engine, self).within(object);
        Ok((scope.plan(&parse_query(&record.sql)?, &settings)?, settings, scope.into_read()))
    }
}
