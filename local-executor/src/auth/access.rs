//! Privilege checks: what one role may see and do, according to one version of the catalog.

use std::sync::Arc;

use hopgate_manager::{Catalog, CatalogObject, ObjectBody, Role};
use hopgate_projections::Projection;
use hopgate_sql::{ObjectKind, Privilege, Settings};
use hopgate_streaming::Permission;
use hopgate_types::time::Nanos;
use hopgate_types::{Name, PartialName, Result, SqlError, SqlState};
use parking_lot::Mutex;
use uuid::Uuid;

use crate::Engine;
use crate::catalog::{OpenCatalog, kind_of, name_of};
use crate::observe::system_tables;

pub(crate) fn requires_password(catalog: &Catalog) -> bool {
    catalog.role(Role::ADMIN).is_some_and(|admin| admin.verifier.is_some())
}

/// The named role, followed by all roles that it is a member of, directly or not.
pub(crate) fn groups<'a>(catalog: &'a Catalog, name: &str) -> Vec<&'a Role> {
    let (mut found, mut next): (Vec<&Role>, _) = (catalog.role(name).map(Arc::as_ref).into_iter().collect(), 0);
    while let Some(role) = found.get(next).copied() {
        for group in role.member_of.iter().filter_map(|name| catalog.role(name)) {
            if found.iter().all(|known| known.name != group.name) {
                found.push(group);
            }
        }
        next += 1;
    }
    found
}

pub(crate) fn denied(what: impl std::fmt::Display) -> SqlError {
    SqlState::InsufficientPrivilege.error(format!("permission denied {what}"))
}

/// A privilege that a plan depends on: the role, the privilege and the object's id.
pub(crate) type PrivilegeClaim = (String, Privilege, Uuid);

impl OpenCatalog {
    /// Whether a projection's owner is neither `role`, nor an owner of all its tables, nor a superuser.
    pub(crate) fn is_foreign(&self, projection: &Projection, role: &str) -> bool {
        let Some(own) = self.catalog.object(projection.id) else { return true };
        let mut tables = projection
            .definition
            .dimension_tables()
            .chain([projection.definition.table()])
            .map(|id| self.catalog.object(id));
        own.owner != role
            && tables.any(|table| {
                table.is_none_or(|it| own.owner != it.owner && !RoleAccess::new(self, &own.owner).owns(it))
            })
    }
}

impl Engine {
    /// Returns a callback that checks the claims against the latest catalog, for work that outlasts its statement.
    pub(crate) fn permission(&self, claims: Vec<PrivilegeClaim>) -> Permission {
        let (latest, checked) = (self.objects.clone(), Mutex::new(None));
        Arc::new(move || {
            let objects = latest.read().clone();
            if *checked.lock() != Some(objects.catalog.stamp) {
                for (role, privilege, id) in &claims {
                    let access = RoleAccess::new(&objects, role);
                    objects.catalog.object(*id).into_iter().try_for_each(|object| access.check(*privilege, object))?;
                }
                *checked.lock() = Some(objects.catalog.stamp);
            }
            Ok(())
        })
    }
}

/// One role's privileges in one version of the catalog.
#[derive(Clone)]
pub(crate) struct RoleAccess<'a> {
    objects: &'a OpenCatalog,
    pub(crate) name: &'a str,
    pub(crate) is_admin: bool,
    /// The roles whose privileges apply, starting with the role itself. Empty if the role is not in the catalog.
    roles: Vec<&'a Role>,
}

impl<'a> RoleAccess<'a> {
    /// While the server requires no password, a name that is not in the catalog counts as a superuser.
    pub(crate) fn new(objects: &'a OpenCatalog, name: &'a str) -> Self {
        let mut roles = groups(&objects.catalog, name);
        let is_admin = roles.first().map_or_else(|| !requires_password(&objects.catalog), |role| role.is_superuser);
        roles.extend(objects.catalog.role(Role::PUBLIC).filter(|_| !roles.is_empty()).map(Arc::as_ref));
        Self { objects, name, is_admin, roles }
    }

    /// The role that owns the objects which this one creates.
    pub(crate) fn as_owner(&self) -> &str {
        self.roles.first().map_or(Role::ADMIN, |role| &role.name)
    }

    pub(crate) fn check_admin(&self, to: &str) -> Result<()> {
        if self.is_admin { Ok(()) } else { Err(denied(format!("to {to}")).with_detail("Only a superuser may.")) }
    }

    /// Whether this role may see and cancel work that `role` began at `began`. Work of a dropped namesake is excluded.
    pub(crate) fn oversees(&self, role: &str, began: Nanos) -> bool {
        self.is_admin
            || self.roles.first().is_some_and(|own| own.name == role && Nanos::from(own.created_at) * 1000 <= began)
    }

    /// Any privilege on all tables of a schema implies USAGE on that schema.
    pub(crate) fn holds_on_schema(&self, privilege: Privilege, schema: &str) -> bool {
        let mut granted = self.roles.iter().filter_map(|role| role.on_schemas.get(schema)).flatten();
        let gives = |word: &String| {
            word == privilege.word() || privilege == Privilege::Usage && word != Privilege::Create.word()
        };
        self.is_admin
            || schema == system_tables::SCHEMA && matches!(privilege, Privilege::Usage | Privilege::Select)
            || schema == Name::TEMPORARY_SCHEMA && Privilege::ON_SCHEMAS.contains(&privilege)
            || granted.any(gives)
    }

    pub(crate) fn check_schema(&self, privilege: Privilege, schema: &str) -> Result<()> {
        if self.holds_on_schema(privilege, schema) {
            Ok(())
        } else {
            Err(denied(format!("for schema \"{schema}\"")).with_detail(self.lacks(privilege)))
        }
    }

    fn lacks(&self, privilege: Privilege) -> String {
        format!("The role \"{}\" lacks {} on it.", self.name, privilege.word())
    }

    pub(crate) fn owns(&self, object: &CatalogObject) -> bool {
        self.is_admin || self.roles.iter().any(|role| role.name == object.owner)
    }

    /// The tables that a view or projection reads.
    fn tables_of(&self, object: &'a CatalogObject) -> impl Iterator<Item = &'a Arc<CatalogObject>> {
        let (catalog, is_table) =
            (&self.objects.catalog, |it: &&Arc<CatalogObject>| matches!(it.body, ObjectBody::Table(_)));
        object.reads.iter().filter_map(|id| catalog.object(*id)).filter(is_table)
    }

    /// A projection has no privileges of its own: whoever may select from all its tables may select from it.
    pub(crate) fn holds(&self, privilege: Privilege, object: &'a CatalogObject) -> bool {
        if self.is_admin || !self.holds_on_schema(Privilege::Usage, &object.schema) {
            return self.is_admin;
        }
        if let ObjectBody::Projection(_) = object.body {
            return privilege == Privilege::Select && self.tables_of(object).all(|table| self.holds(privilege, table));
        }
        let mut granted = self.roles.iter().filter_map(|role| role.on_objects.get(&object.id));
        self.owns(object)
            || self.holds_on_schema(privilege, &object.schema)
            || granted.any(|it| it.contains(privilege.word()))
    }

    pub(crate) fn reads(&self, id: Uuid) -> bool {
        self.is_admin || self.objects.catalog.object(id).is_some_and(|object| self.holds(Privilege::Select, object))
    }

    pub(crate) fn sees(&self, object: &'a CatalogObject) -> bool {
        Privilege::ON_TABLES.into_iter().any(|privilege| self.holds(privilege, object))
    }

    /// The tables, views and projections on which the role has any privilege.
    pub(crate) fn visible(&self) -> impl Iterator<Item = &'a Arc<CatalogObject>> {
        let has_rows = |object: &CatalogObject| !matches!(object.body, ObjectBody::Function(_) | ObjectBody::Job(_));
        self.objects.catalog.objects().filter(move |object| has_rows(object) && self.sees(object))
    }

    pub(crate) fn schemas(&self) -> impl Iterator<Item = &'a str> {
        let is_open = |schema| Privilege::ON_SCHEMAS.into_iter().any(|it| self.holds_on_schema(it, schema));
        self.objects.catalog.schemas().filter(move |schema| is_open(schema))
    }

    pub(crate) fn check(&self, privilege: Privilege, object: &'a CatalogObject) -> Result<()> {
        let detail = match object.body {
            _ if self.holds(privilege, object) => return Ok(()),
            ObjectBody::Projection(_) => "It takes SELECT on the projection's tables.".into(),
            _ => self.lacks(privilege),
        };
        Err(denied(format!("for {} \"{}\"", kind_of(object), name_of(object))).with_detail(detail))
    }

    /// The owner of a table may manage every projection whose facts it holds.
    pub(crate) fn check_owns(&self, object: &'a CatalogObject) -> Result<()> {
        let is_projection = matches!(object.body, ObjectBody::Projection(_));
        // Of a projection that could not be opened, it is not known which table has the facts.
        let facts = self.objects.projection(object.id).map(|it| it.definition.table());
        let mut deciding = self.tables_of(object).filter(|table| facts.is_none_or(|facts| facts == table.id));
        if self.owns(object) || is_projection && deciding.all(|table| self.owns(table)) {
            Ok(())
        } else {
            Err(denied(format!("for {} \"{}\"", kind_of(object), name_of(object)))
                .with_detail("Only its owner may change it."))
        }
    }

    /// Resolves a name to the first schema that has such an object for which `fits` holds: the temporary one, and then
    /// those of the search path.
    pub(crate) fn locate(
        &self,
        name: &PartialName,
        settings: &Settings,
        fits: impl Fn(&CatalogObject) -> bool,
    ) -> Name {
        let own = Some(Name::TEMPORARY_SCHEMA).filter(|it| self.objects.catalog.has_schema(it));
        let mut candidates =
            own.into_iter().chain(settings.path().iter().map(String::as_str)).map(|schema| name.resolve(schema));
        let found = candidates.find(|name| match self.objects.find(name) {
            Some(object) => self.holds_on_schema(Privilege::Usage, &name.schema) && fits(object),
            None => name.schema == system_tables::SCHEMA && system_tables::NAMES.contains(&name.name.as_str()),
        });
        found.unwrap_or_else(|| name.resolve(settings.schema()))
    }

    /// The object of this name, which must be of this kind if one is given.
    pub(crate) fn find(
        &self,
        name: &PartialName,
        settings: &Settings,
        kind: Option<ObjectKind>,
    ) -> Result<&'a Arc<CatalogObject>> {
        self.require(&self.locate(name, settings, |_| true), kind)
    }

    pub(crate) fn require(&self, name: &Name, kind: Option<ObjectKind>) -> Result<&'a Arc<CatalogObject>> {
        if self.objects.catalog.has_schema(&name.schema) {
            self.check_schema(Privilege::Usage, &name.schema)?;
        }
        self.objects.require(name, kind).map_err(|error| {
            let known: Vec<_> = self.visible().map(|object| name_of(object).to_string()).collect();
            match self.visible().find(|object| object.name == name.name) {
                _ if error.state != SqlState::UndefinedTable => error,
                Some(elsewhere) => {
                    error.with_hint(format!("Did you mean \"{}.{}\"?", elsewhere.schema, elsewhere.name))
                }
                None => error.suggesting(&name.to_string(), known.iter().map(String::as_str)),
            }
        })
    }

    pub(crate) fn missing_schema(&self, schema: &str) -> SqlError {
        match schema {
            system_tables::SCHEMA => {
                SqlState::InvalidSchemaName.error("the schema \"sys\" holds only the system tables")
            }
            _ => SqlState::InvalidSchemaName
                .error(format!("schema \"{schema}\" does not exist"))
                .suggesting(schema, self.schemas()),
        }
    }
}
