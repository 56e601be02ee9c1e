//! CREATE VIEW.

use std::sync::Arc;

use hopgate_manager::{CatalogObject, ObjectBody, ViewRecord};
use hopgate_sql::{ObjectKind, analyze, parse_query};
use hopgate_types::{Dialect, Name, Notice, Result, SqlError, SqlState, without_marks};

use super::CatalogChange;
use super::dependents::{QueryOutline, needed_by, references_of};
use crate::catalog::{OpenCatalog, OpenObject, name_of};

impl CatalogChange {
    pub(super) async fn create_view(
        &mut self,
        name: Name,
        sql: String,
        if_not_exists: bool,
        or_replace: bool,
    ) -> Result<()> {
        let replaced = self.replaceable(&name, ObjectKind::View, or_replace)?;
        if replaced.is_none() && !self.is_free(&name, if_not_exists)? {
            return Ok(());
        }
        let query = parse_query(&sql)?;
        let (plan, reads) = {
            let scope = self.scope();
            (scope.plan(&query, &self.settings)?, scope.into_read())
        };
        let invalid =
            |problem: String| Err(SqlState::InvalidObjectDefinition.error(format!("view \"{name}\" {problem}")));
        if !plan.get_parameter_names()?.is_empty() {
            return invalid("cannot have a parameter".into());
        }
        let columns: Vec<_> = plan.schema().fields().iter().map(|field| without_marks(field.name())).collect();
        if let Some((_, twice)) = columns.iter().enumerate().find(|(index, column)| columns[..*index].contains(column))
        {
            return invalid(format!("has two columns named \"{twice}\""));
        }
        analyze(plan, &self.settings, 0)?;
        if replaced.as_ref().is_some_and(|old| reads.contains(&old.id)) {
            return invalid("cannot read itself".into());
        }
        if !query.hints.is_empty() {
            let hint = Some("Put it in the query that reads the view, or use SET.".into());
            self.notices.push(Notice { hint, ..Notice::new("a hint in a view has no effect") });
        }
        let body = ObjectBody::View(ViewRecord {
            sql,
            default_schema: self.settings.schema().into(),
            other_schemas: self.settings.path()[1..].into(),
            dialect: self.settings.dialect_of(&query).name().into(),
            time_zone: (self.settings.dialect_of(&query) == Dialect::Postgres)
                .then(|| self.settings.zone.name().to_string()),
            widths: self.objects.widths(&reads),
        });
        let Some(old) = replaced else {
            return self.put(self.new_object(self.memo.id_for(&name), name, reads, body), OpenObject::View(query));
        };
        let (before, is_same) = (self.objects.clone(), old.body == body && old.reads == reads);
        self.put(CatalogObject { reads, body, ..CatalogObject::clone(&old) }, OpenObject::View(query))?;
        if is_same { Ok(()) } else { self.follow_view(&before, &old).await }
    }

    /// Lets those that read a view read its new query, which may only add columns at the end.
    async fn follow_view(&mut self, before: &OpenCatalog, view: &CatalogObject) -> Result<()> {
        let (dependents, change) =
            (before.catalog.dependents([view.id]), format!("replace view \"{}\"", name_of(view)));
        let Some(first) = dependents.first() else { return Ok(()) };
        if let Some(other) =
            dependents.iter().find(|it| matches!(it.body, ObjectBody::Job(_) | ObjectBody::Function(_)))
        {
            return Err(needed_by(&change, other));
        }
        let engine = self.engine.clone();
        let outline = |objects: &OpenCatalog, id| QueryOutline::of(&engine, objects, id, view.id);
        let (old, new) = (outline(before, view.id)?.outputs, outline(&self.objects, view.id)?.outputs);
        if let Some((_, (column, _))) = old.iter().enumerate().find(|(place, column)| new.get(*place) != Some(column)) {
            let error = needed_by(&change, first)
                .with_detail(format!("Column \"{column}\" must keep its name, its type and its place."));
            return Err(SqlError { state: SqlState::InvalidTableDefinition, ..error });
        }
        for dependent in &dependents {
            let mut dependent = CatalogObject::clone(dependent);
            references_of(&mut dependent.body)?
                .into_iter()
                .for_each(|(_, widths, _)| _ = widths.entry(view.id).or_insert(old.len()));
            self.restate(dependent)?;
        }
        for mut dependent in self.objects.catalog.dependents([view.id]).into_iter().map(Arc::unwrap_or_clone) {
            let QueryOutline { reads, definition, .. } = outline(&self.objects, dependent.id)
                .map_err(|error| needed_by(&change, &dependent).with_detail(error.message))?;
            dependent.reads = reads;
            let (ObjectBody::Projection(record), Some(definition)) = (dependent.body.clone(), definition) else {
                self.restate(dependent)?;
                continue;
            };
            self.check_loses_no_slices(&dependent)?;
            before.opened(&dependent).into_iter().for_each(|old| self.discard(old.clone()));
            self.start_projection(dependent, record, definition).await?;
        }
        Ok(())
    }
}
