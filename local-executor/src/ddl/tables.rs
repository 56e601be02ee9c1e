//! CREATE TABLE and ALTER TABLE.

use std::sync::Arc;

use hopgate_formats::CONNECTOR;
use hopgate_manager::{CatalogObject, ObjectBody};
use hopgate_projections::Retention;
use hopgate_sql::{ColumnKind, TableChange, TableDefinition};
use hopgate_tables::Table;
use hopgate_types::time::Zone;
use hopgate_types::{Name, Result, SqlError};
use uuid::Uuid;

use super::{CatalogChange, change_options, location};
use crate::catalog::{OpenObject, OpenTable, record_of};

impl CatalogChange {
    /// Only a superuser may configure a connector, because it can reach any file or host that the server can.
    fn check_connector(&self, definition: &TableDefinition) -> Result<()> {
        if definition.options.contains_key(CONNECTOR) {
            self.access().check_admin("create or alter a table with a connector")
        } else {
            Ok(())
        }
    }

    pub(super) async fn create_table(
        &mut self,
        name: Name,
        mut definition: TableDefinition,
        if_not_exists: bool,
    ) -> Result<()> {
        if !self.is_free(&name, if_not_exists)? {
            return Ok(());
        }
        self.check_connector(&definition)?;
        definition.columns.iter_mut().try_for_each(|column| column.resolve(self.settings.dialect_for(false)))?;
        let given = definition.options.clone();
        Retention::note_zone(
            &mut definition.options,
            |key| given.contains_key(key),
            &self.settings.zone,
            &Zone::default(),
        )?;
        let (mut table, layout) = OpenTable::check(definition)?;
        let id = Uuid::new_v4();
        table.keep_memo(&self.engine.warehouse, id);
        let location = layout.is_some().then(|| location(&name, id));
        if let Some((location, layout)) = location.as_ref().zip(layout) {
            let directory = self.engine.warehouse.join(location);
            let files =
                Table::create(directory, id.to_string(), layout, self.engine.cache.clone(), table.cache_policy())
                    .await?;
            table.attach(self.engine.shared(files, true).await?)?;
        }
        let body = ObjectBody::Table(record_of(&table.definition, location));
        self.put(self.new_object(id, name, Default::default(), body), OpenObject::Table(Arc::new(table))).await
    }

    pub(super) async fn alter_table(&mut self, name: &Name, change: TableChange) -> Result<()> {
        let objects = self.objects.clone();
        let (object, old) = objects.named_table(name)?;
        let mut definition = old.definition.clone();
        self.check_connector(&definition)?;
        match change {
            TableChange::AddColumns(mut columns) => {
                columns.iter_mut().try_for_each(|column| column.resolve(self.settings.dialect_for(false)))?;
                if columns.iter().any(|column| matches!(column.kind, ColumnKind::Stored { nullable: false, .. })) {
                    return Err(
                        SqlError::unsupported("adding a NOT NULL column").with_hint("The rows so far have NULL in it.")
                    );
                }
                definition.columns.extend(columns);
            }
            TableChange::Options(changes) => {
                if changes.contains_key(CONNECTOR) {
                    return Err(SqlError::unsupported("changing a table's connector"));
                }
                let check = |options: &_| {
                    OpenTable::check(TableDefinition { options: Clone::clone(options), ..old.definition.clone() })
                        .map(drop)
                };
                let is_given = |key: &str| changes.get(key).is_some_and(Option::is_some);
                change_options(&mut definition.options, changes.clone(), check)?;
                Retention::note_zone(&mut definition.options, is_given, &self.settings.zone, &Zone::default())?;
            }
        }
        let (mut table, layout) = OpenTable::check(definition)?;
        table.keep_memo(&self.engine.warehouse, object.id);
        if let Some((files, layout)) = old.managed().zip(layout) {
            if table.zipper_options() != old.zipper_options() {
                return self.convert(object, old, table, layout).await;
            } else if table.definition.columns != old.definition.columns {
                let Some(lock) = self.lock_of(files) else { return Ok(()) };
                files.set_layout(layout, &lock).await?;
            }
            table.attach(files.clone())?;
        }
        let location = if let ObjectBody::Table(record) = &object.body { record.location.clone() } else { None };
        let object = CatalogObject {
            body: ObjectBody::Table(record_of(&table.definition, location)),
            ..CatalogObject::clone(object)
        };
        let (id, changed) = (object.id, old.external().zip(table.external().cloned()));
        if let Some((_, new)) = changed.as_ref().filter(|_| objects.projections_on(id).next().is_some()) {
            new.check_projectable()?;
        }
        self.put(object, OpenObject::Table(Arc::new(table.stored_like(old)))).await?;
        if let Some((old, new)) = changed {
            old.become_like(&new);
            for projection in objects.projections_on(id).collect::<Vec<_>>() {
                projection.wake();
                self.tell_holder(projection.id);
            }
        }
        Ok(())
    }
}
