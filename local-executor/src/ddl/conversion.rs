//! Turns a table of daily partitions into a zipper table. That is built beside it, and the catalog switches last.

use std::sync::Arc;

use hopgate_manager::{Body, Object};
use hopgate_sql::{Result, SqlError, SqlState, unblocked};
use hopgate_tables::{Layout, Table};
use uuid::Uuid;

use super::{Change, location};
use crate::objects::{Opened, kind_of, name_of, record_of};
use crate::open_table::OpenTable;

impl Change {
    pub(super) async fn convert(
        &mut self,
        object: &Object,
        old: &OpenTable,
        mut table: OpenTable,
        layout: Arc<Layout>,
    ) -> Result<()> {
        let Some(plain) = old.managed().filter(|_| !old.is_zipper()) else {
            return Err(SqlError::unsupported("changing the layout, the key or the date format of a zipper table")
                .with_hint("Create another table, and INSERT the rows into that."));
        };
        let dependents = self.objects.catalog.dependents([object.id]);
        if let Some(other) = dependents.iter().find(|it| matches!(it.body, Body::Projection(_) | Body::Job(_))) {
            return Err(SqlState::DependentObjectsStillExist
                .error(format!(
                    "{} \"{}\" follows the table's files, which are to be replaced",
                    kind_of(other),
                    name_of(other)
                ))
                .with_hint("Drop it, and create it again afterwards."));
        }
        let mut no_removals = plain.draft();
        no_removals.lock().await?;
        let (view, location) = (plain.view(), location(&name_of(object), Uuid::new_v4()));
        let (directory, cache) = (self.engine.warehouse.join(&location), self.engine.cache.clone());
        let zipped = Table::create(directory, object.id.to_string(), layout, cache, table.residence()).await?;
        let (room, version) = (self.engine.room_for_loads(), view.snapshot.version);
        let built = async {
            let (new, old) = (zipped.clone(), plain.clone());
            table.attach(zipped.clone())?;
            unblocked(move || new.set_provisional(true)).await?;
            let stopping = || SqlState::AdminShutdown.error("the server is stopping");
            self.engine.stopping.run_until_cancelled(view.copy_into(&zipped, room)).await.ok_or_else(stopping)??;
            let new = zipped.clone();
            unblocked(move || new.set_provisional(false).and_then(|()| old.seal(version))).await
        };
        built.await.inspect_err(|_| zipped.destroy())?;
        self.engine.shared(zipped, true).await?;
        let object = Object { body: Body::Table(record_of(&table.definition, Some(location))), ..object.clone() };
        // After a failure the catalog on disk may name either, so both stay, and the old one takes no more rows.
        self.put(object, Opened::Table(Arc::new(table))).await.map(|()| plain.destroy())
    }
}
