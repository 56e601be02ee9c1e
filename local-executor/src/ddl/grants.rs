//! GRANT and REVOKE of privileges, and the change of an object's owner.

use std::collections::BTreeMap;
use std::sync::Arc;

use hopgate_manager::{CatalogObject, Edit, ObjectBody, Privileges, Role};
use hopgate_sql::{Grantable, ObjectKind, Privilege};
use hopgate_types::{Notice, PartialName, Result, SqlError, SqlState, quote};

use super::CatalogChange;
use crate::auth::RoleAccess;
use crate::catalog::{is_temporary, name_of};

fn change<K: Ord>(held: &mut BTreeMap<K, Privileges>, on: K, is_granted: bool, privileges: &[Privilege]) {
    let words = held.entry(on).or_default();
    for privilege in privileges {
        _ = if is_granted { words.insert(privilege.word().into()) } else { words.remove(privilege.word()) };
    }
    held.retain(|_, words| !words.is_empty());
}

impl CatalogChange {
    pub(super) fn grant(
        &mut self,
        is_granted: bool,
        given: &[Privilege],
        on: &Grantable,
        roles: &[String],
    ) -> Result<()> {
        let mut roles = roles.iter().map(|name| self.grantee(name)).collect::<Result<Vec<Role>>>()?;
        let (objects, schemas) =
            (self.objects_of(on)?, if let Grantable::Schemas(schemas) = on { &schemas[..] } else { &[] });
        if let Some(misplaced) = given.iter().find(|it| schemas.is_empty() && Privilege::ON_SCHEMAS.contains(it)) {
            return Err(
                SqlState::InvalidGrantOperation.error(format!("{} is a privilege on schemas", misplaced.word()))
            );
        }
        // As in Postgres, GRANT ALL on a schema grants nothing on its tables.
        let privileges = match (given, schemas) {
            ([], []) => Privilege::ON_TABLES.into(),
            ([], _) if is_granted => Privilege::ON_SCHEMAS.into(),
            ([], _) => Privilege::all().collect(),
            _ => given.to_vec(),
        };
        for role in &mut roles {
            objects.iter().for_each(|object| change(&mut role.on_objects, object.id, is_granted, &privileges));
            schemas.iter().for_each(|schema| change(&mut role.on_schemas, schema.clone(), is_granted, &privileges));
        }
        self.stage(roles.iter().cloned().map(|role| Edit::PutRole(Arc::new(role))).collect())?;

        let after = self.objects.clone();
        for role in &roles {
            let access = RoleAccess::new(&after, &role.name);
            let notice = if is_granted {
                objects.iter().find(|it| !access.holds_on_schema(Privilege::Usage, &it.schema)).map(|object| {
                    Notice::new(format!("role \"{}\" cannot use the schema \"{}\" yet", role.name, object.schema))
                        .with_hint(format!(
                            "Run GRANT USAGE ON SCHEMA {} TO {}.",
                            quote(&object.schema),
                            quote(&role.name)
                        ))
                })
            } else {
                let mut pairs = objects.iter().flat_map(|object| privileges.iter().map(move |it| (object, *it)));
                pairs.find(|(object, privilege)| access.holds(*privilege, object)).map(|(object, privilege)| {
                    Notice::warning(format!(
                        "role \"{}\" still has {} on \"{}\"",
                        role.name,
                        privilege.word(),
                        name_of(object)
                    ))
                    .with_hint(
                        "It has it as owner or superuser, or by a grant on the schema, to PUBLIC or to another role.",
                    )
                })
            };
            self.notices.extend(notice);
        }
        Ok(())
    }

    /// The tables and views that a GRANT or REVOKE names. Fails unless the role may grant on them.
    fn objects_of(&self, on: &Grantable) -> Result<Vec<Arc<CatalogObject>>> {
        let (access, catalog) = (self.access(), &self.objects.catalog);
        let is_projection = |object: &CatalogObject| matches!(object.body, ObjectBody::Projection(_));
        let objects: Vec<_> = match on {
            Grantable::Tables(names) => {
                names.iter().map(|it| access.find(it, &self.settings, None)).collect::<Result<_>>()?
            }
            Grantable::Schemas(schemas) | Grantable::TablesIn(schemas) => {
                access.check_admin("grant or revoke on a schema")?;
                if let Some(missing) = schemas.iter().find(|schema| !catalog.has_schema(schema)) {
                    return Err(access.missing_schema(missing));
                }
                let held = access.visible().filter(|object| schemas.contains(&object.schema) && !is_projection(object));
                held.filter(|_| matches!(on, Grantable::TablesIn(_))).collect()
            }
        };
        if objects.iter().any(|it| is_temporary(it)) {
            return Err(SqlError::unsupported("a privilege on a temporary object"));
        }
        if let Some(projection) = objects.iter().find(|object| is_projection(object)) {
            return Err(SqlState::WrongObjectType
                .error(format!("projection \"{}\" has no privileges of its own", name_of(projection)))
                .with_hint("Whoever may select from its table may select from it. To share only it, grant SELECT on a view of it."));
        }
        objects.into_iter().map(|object| access.check_owns(object).map(|()| object.clone())).collect()
    }

    pub(super) fn hand_over(&mut self, kind: ObjectKind, name: &PartialName, owner: String) -> Result<()> {
        self.access().check_admin("change an owner")?;
        let object = CatalogObject {
            owner: self.role(&owner)?.name,
            ..CatalogObject::clone(self.access().find(name, &self.settings, Some(kind))?)
        };
        self.stage(vec![Edit::Put(Arc::new(object))])
    }
}
