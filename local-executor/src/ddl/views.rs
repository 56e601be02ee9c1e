//! CREATE VIEW.

use hopgate_manager::{Body, Object, View};
use hopgate_sql::{Name, Notice, ObjectKind, Privilege, Result, SqlState, analyze, parse_query, without_marks};
use uuid::Uuid;

use super::Change;
use crate::objects::{Opened, kind_of, name_of};

impl Change {
    pub(super) async fn create_view(
        &mut self,
        name: Name,
        sql: String,
        if_not_exists: bool,
        or_replace: bool,
    ) -> Result<()> {
        let objects = self.objects.clone();
        let replaced = objects.find(&name).filter(|old| or_replace && kind_of(old) == ObjectKind::View);
        if let Some(old) = replaced {
            self.access().check_schema(Privilege::Create, &name.schema)?;
            self.access().check_owns(old)?;
        }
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
        if let Some(old) = replaced {
            if reads.contains(&old.id) {
                return invalid("cannot read itself".into());
            }
            if let Some(dependent) = objects.catalog.dependents([old.id]).first() {
                return Err(SqlState::DependentObjectsStillExist.error(format!(
                    "cannot replace view \"{name}\": {} \"{}\" depends on it",
                    kind_of(dependent),
                    name_of(dependent)
                )));
            }
        }
        if !query.hints.is_empty() {
            let hint = Some("Put it in the query that reads the view, or use SET.".into());
            self.notices.push(Notice { hint, ..Notice::new("a hint in a view has no effect") });
        }
        let body = Body::View(View {
            sql,
            default_schema: self.settings.schema().into(),
            other_schemas: self.settings.path()[1..].into(),
        });
        let object = match replaced {
            Some(old) => Object { reads, body, ..Object::clone(old) },
            None => self.new_object(Uuid::new_v4(), name, reads, body),
        };
        self.put(object, Opened::View(query)).await
    }
}
