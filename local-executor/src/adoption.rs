//! Opens the objects of a catalog: all of them at the start, and later those that another process has changed.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::StreamExt;
use hopgate_manager::{Body, Catalog, Object};
use hopgate_projections::{Definition, Projection};
use hopgate_sql::{Settings, parse_query};
use hopgate_streaming::{Home, Job};
use hopgate_tables::{Residence, Table};
use hopgate_types::Result;
use hopgate_types::time::Zone;
use uuid::Uuid;

use crate::Engine;
use crate::objects::{Objects, Opened, definition_of, dialect_of, kind_of, name_of, orders_of};
use crate::open_table::OpenTable;
use crate::relations::Scope;

impl Engine {
    /// Shows a catalog that this process has not made itself. What is open already stays so, and takes up its changes.
    pub(crate) async fn adopt(&self, catalog: Arc<Catalog>) {
        let (old, mut objects) = (self.objects(), Objects { catalog: catalog.clone(), opened: HashMap::new() });
        let (known, ids): (HashMap<_, _>, HashSet<_>) =
            (old.catalog.objects().map(|it| (it.id, it)).collect(), catalog.objects().map(|it| it.id).collect());
        let before = |id: Uuid| Some((known.get(&id)?.as_ref(), old.opened.get(&id)?.as_ref().ok()?));
        // Each comes after those that it reads.
        while objects.opened.len() < ids.len() {
            let is_open = |id: &Uuid| objects.opened.contains_key(id);
            let is_ready = |it: &Object| it.reads.iter().all(|id| is_open(id) || !ids.contains(id));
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
                Ok(Opened::Table(table)) => table.managed().into_iter().for_each(|files| files.close()),
                Ok(Opened::Projection(projection)) => projection.stop(),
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

    pub(crate) fn new_job(&self, id: Uuid, record: &hopgate_manager::Job) -> Arc<Job> {
        let home = match record.is_remote {
            true => Home {
                directory: self.scratch_directory().join(&record.directory),
                remote: Some(self.warehouse.join(&record.directory)),
            },
            false => Home { directory: self.config.data_dir.join(&record.directory), remote: None },
        };
        Job::new(id, home, self.streaming.clone())
    }
}

impl Objects {
    async fn update(&self, engine: &Engine, object: &Object, before: Option<(&Object, &Opened)>) -> Result<Opened> {
        let Some((old, opened)) = before else { return self.reopen(engine, object).await };
        match (&old.body, &object.body, opened) {
            (was, is, _) if was == is => {}
            (Body::Job(was), Body::Job(is), _) if was.directory == is.directory => {}
            (Body::Projection(was), Body::Projection(record), Opened::Projection(projection))
                if was.location == record.location =>
            {
                projection.order(orders_of(record)?)
            }
            (Body::Table(was), Body::Table(is), Opened::Table(old)) if was.location == is.location => {
                let (mut table, layout) = OpenTable::check(definition_of(is))?;
                table.keep_memo(&engine.warehouse, object.id);
                if let Some((files, layout)) = old.managed().zip(layout) {
                    files.show_layout(layout);
                    table.attach(files.clone())?;
                }
                old.external().zip(table.external()).into_iter().for_each(|(old, new)| old.become_like(new));
                engine.objects().projections_on(object.id).for_each(|projection| projection.wake());
                return Ok(Opened::Table(Arc::new(table.stored_like(old))));
            }
            _ => return self.reopen(engine, object).await,
        }
        Ok(opened.clone())
    }

    async fn reopen(&self, engine: &Engine, object: &Object) -> Result<Opened> {
        let open = |location: &str, layout, residence| {
            let opening = Table::open(
                engine.warehouse.join(location),
                object.id.to_string(),
                layout,
                engine.cache.clone(),
                residence,
            );
            async move { engine.shared(opening.await?, matches!(object.body, Body::Table(_))).await }
        };
        match &object.body {
            Body::View(view) => parse_query(&view.sql).map(Opened::View),
            Body::Job(record) => Ok(Opened::Job(engine.new_job(object.id, record))),
            Body::Function(record) => {
                Scope::unchecked(engine, self).compile(object, record, &Settings::default()).map(Opened::Function)
            }
            Body::Table(record) => {
                let (mut table, layout) = OpenTable::check(definition_of(record))?;
                table.keep_memo(&engine.warehouse, object.id);
                if let Some((location, layout)) = record.location.as_ref().zip(layout) {
                    table.attach(open(location, layout, table.residence()).await?)?;
                }
                Ok(Opened::Table(Arc::new(table)))
            }
            Body::Projection(record) => {
                let definition = self.definition(engine, object, record)?;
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
                    engine.remote_runner(),
                )?))
            }
        }
    }

    pub(crate) fn definition(
        &self,
        engine: &Engine,
        object: &Object,
        record: &hopgate_manager::Projection,
    ) -> Result<Definition> {
        let mut settings = Settings::default().of_definition(
            &record.default_schema,
            &record.other_schemas,
            dialect_of(&record.dialect),
        );
        settings.zone = Zone::parse(&record.time_zone)?;
        Definition::new(
            Scope::unchecked(engine, self).within(object).plan(&parse_query(&record.sql)?, &settings)?,
            &settings,
        )
    }
}
