//! CREATE FUNCTION.

use hopgate_manager::{CatalogObject, FunctionRecord, ObjectBody};
use hopgate_sql::{FunctionDefinition, ObjectKind, Planner, UserFunction};
use hopgate_types::{Name, Result, SqlState};

use super::CatalogChange;
use crate::catalog::OpenObject;

impl CatalogChange {
    pub(super) fn create_function(
        &mut self,
        name: Name,
        mut definition: FunctionDefinition,
        if_not_exists: bool,
        or_replace: bool,
    ) -> Result<()> {
        let replaced = self.replaceable(&name, ObjectKind::Function, or_replace)?;
        if replaced.is_none() && !self.is_free(&name, if_not_exists)? {
            return Ok(());
        }
        if replaced.is_none() && UserFunction::is_built_in(&name.name) {
            return Err(SqlState::InvalidObjectDefinition.error(format!("function \"{}\" is built in", name.name)));
        }
        definition.resolve(self.settings.dialect_for(false))?;
        let (function, reads) = {
            let (scope, settings) = (self.scope(), &self.settings);
            (UserFunction::new(&name.name, &definition, &Planner { relations: &scope, settings })?, scope.into_read())
        };
        if replaced.as_ref().is_some_and(|old| reads.contains(&old.id)) {
            return Err(SqlState::InvalidObjectDefinition.error(format!("function \"{name}\" cannot call itself")));
        }
        let FunctionDefinition { parameters, returns, body, is_volatile, dialect } = definition;
        let (default_schema, other_schemas) = (self.settings.schema().into(), self.settings.path()[1..].into());
        let time_zone = self.settings.zone.name().to_string();
        let body = ObjectBody::Function(FunctionRecord {
            parameters,
            returns,
            body,
            is_volatile,
            default_schema,
            other_schemas,
            time_zone,
            dialect: dialect.name().into(),
        });
        let object = match replaced {
            Some(old) => CatalogObject { reads, body, ..CatalogObject::clone(&old) },
            None => self.new_object(self.memo.id_for(&name), name, reads, body),
        };
        self.put(object, OpenObject::Function(function))
    }
}
