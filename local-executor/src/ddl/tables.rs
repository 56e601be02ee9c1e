//! CREATE TABLE, and ALTER TABLE of options. `columns` has the changes to columns.

use std::sync::Arc;

use hopgate_formats::CONNECTOR;
use hopgate_manager::{CatalogObject, ObjectBody, TableRecord};
use hopgate_projections::Retention;
use hopgate_sql::{NewTable, OptionChanges, TableChange, TableDefinition};
use hopgate_types::time::Zone;
use hopgate_types::{Name, Notice, Result, SqlError, SqlState};

use super::comments::check_comment;
use super::steps::ChangeMode;
use super::{CatalogChange, change_options};
use crate::catalog::{OpenObject, OpenTable, is_temporary, record_of, table_record};

impl CatalogChange {
    /// Only a superuser may configure a connector, because it can reach any file or host that the server can.
    fn check_connector(&self, definition: &TableDefinition) -> Result<()> {
        if definition.options.contains_key(CONNECTOR) {
            self.access().check_admin("create or alter a table with a connector")
        } else {
            Ok(())
        }
    }

    /// `declaration` is that of a materialized table.
    pub(super) async fn create_table(
        &mut self,
        name: Name,
        mut new: NewTable,
        declaration: Option<String>,
    ) -> Result<()> {
        if !self.is_free(&name, new.if_not_exists)? {
            return Ok(());
        } else if new.drops_on_commit && name.schema != Name::TEMPORARY_SCHEMA {
            return Err(SqlState::InvalidTableDefinition.error("ON COMMIT is only for temporary tables"));
        }
        new.definition.columns.iter_mut().try_for_each(|column| column.resolve(self.settings.dialect_for(false)))?;
        self.copy_likes(&mut new)?;
        let NewTable { mut definition, comments, .. } = new;
        definition.is_materialized = declaration.is_some();
        self.check_connector(&definition)?;
        comments.values().try_for_each(|it| check_comment(it))?;
        let given = definition.options.clone();
        Retention::note_zone(
            &mut definition.options,
            |key| given.contains_key(key),
            &self.settings.zone,
            &Zone::default(),
        )?;
        let ((mut table, layout), id, mut rest) = (
            OpenTable::check(definition)?,
            self.memo.id_for(&name),
            TableRecord { declaration, ..TableRecord::default() },
        );
        table.keep_memo(&self.engine.warehouse, id);
        self.note_tuning(&table, |_| true);
        if let Some(layout) = layout {
            let (files, location) = self.new_files(&name, id, layout, table.cache_policy(), true).await?;
            table.attach(files)?;
            rest.location = Some(location);
        }
        let object =
            self.new_object(id, name, Default::default(), ObjectBody::Table(record_of(&table.definition, rest)));
        self.put_table(CatalogObject { comments, ..object }, table)
    }

    fn note_tuning(&mut self, table: &OpenTable, is_given: impl Fn(&str) -> bool) {
        let keys: Vec<_> = table
            .external()
            .iter()
            .flat_map(|it| it.tuning_options())
            .filter(|it| is_given(it))
            .map(|it| format!("\"{it}\""))
            .collect();
        if !keys.is_empty() {
            self.notices.push(Notice::new(format!(
                "these options only tune Flink's own runtime, and have no effect here: {}",
                keys.join(", ")
            )));
        }
    }

    fn put_table(&mut self, object: CatalogObject, table: OpenTable) -> Result<()> {
        if is_temporary(&object) && table.retention.is_some() {
            return Err(SqlError::unsupported("\"retention\" on a temporary table"));
        }
        self.put(object, OpenObject::Table(Arc::new(table)))
    }

    pub(super) async fn alter_table(&mut self, name: &Name, change: TableChange) -> Result<()> {
        let objects = self.objects.clone();
        let (object, old) = objects.named_table(name)?;
        self.check_connector(&old.definition)?;
        let TableChange::Options(changes) = change else { return self.alter_column(object, old, change) };
        let definition = self.with_options(&old.definition, changes.clone())?;
        let checked = OpenTable::check(definition.clone())?;
        self.note_tuning(&checked.0, |key| changes.contains_key(key));
        match checked {
            (table, Some(layout)) if table.zipper_options() != old.zipper_options() => {
                self.convert(object, old, table, layout).await
            }
            _ => self.redefine(CatalogObject::clone(object), old, definition),
        }
    }

    fn with_options(&self, old: &TableDefinition, changes: OptionChanges) -> Result<TableDefinition> {
        if changes.contains_key(CONNECTOR) {
            return Err(SqlError::unsupported("changing a table's connector"));
        }
        let check =
            |options: &_| OpenTable::check(TableDefinition { options: Clone::clone(options), ..old.clone() }).map(drop);
        let (mut new, is_given) = (old.clone(), |key: &str| changes.get(key).is_some_and(Option::is_some));
        change_options(&mut new.options, changes.clone(), check)?;
        Retention::note_zone(&mut new.options, is_given, &self.settings.zone, &Zone::default()).map(|()| new)
    }

    /// Gives a table another definition. The connection's write transaction has any change to its files.
    pub(super) fn redefine(
        &mut self,
        object: CatalogObject,
        old: &OpenTable,
        definition: TableDefinition,
    ) -> Result<()> {
        let (mut table, _) = OpenTable::check(definition)?;
        table.keep_memo(&self.engine.warehouse, object.id);
        old.managed().into_iter().try_for_each(|files| table.attach(files.clone()))?;
        let projections: Vec<_> = self.objects.projections_on(object.id).cloned().collect();
        if let Some((old, new)) = old.external().cloned().zip(table.external().cloned()) {
            projections.iter().take(1).try_for_each(|_| new.check_projectable())?;
            self.once_stored(move |_| old.become_like(&new));
            for projection in projections {
                let id = projection.id;
                self.once_stored(move |_| projection.wake());
                self.tell_holder(id);
            }
        }
        let body = ObjectBody::Table(record_of(&table.definition, table_record(&object).cloned().unwrap_or_default()));
        // Projections and jobs hold the old storage, which changes only once the catalog has.
        let table = if self.mode == ChangeMode::Rehearsal { table } else { table.stored_like(old) };
        self.put_table(CatalogObject { body, ..object }, table)
    }
}
