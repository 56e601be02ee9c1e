//! CREATE VIEW.

use hopgate_manager::{CatalogObject, ObjectBody, ViewRecord};
use hopgate_sql::{ObjectKind, analyze, parse_query};
use hopgate_types::{Dialect, Name, Notice, Result, SqlState, without_marks};
use uuid::Uuid;

use super::CatalogChange;
use crate::catalog::OpenObject;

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
        let object = match replaced {
            Some(old) => CatalogObject { reads, body, ..CatalogObject::clone(&old) },
            None => self.new_object(Uuid::new_v4(), name, reads, body),
        };
        self.put(object, OpenObject::View(query)).await
    }
}
