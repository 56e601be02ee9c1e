//! CREATE, ALTER and DROP ROLE, and the membership of one role in another.

use std::sync::Arc;

use hopgate_exec::block_in_place;
use hopgate_manager::{Catalog, Edit, Role};
use hopgate_sql::{Privilege, RoleOption, Settings};
use hopgate_types::time::now;
use hopgate_types::{Name, Notice, Result, SqlError, SqlState, quote};

use super::CatalogChange;
use crate::Verifier;
use crate::auth::{groups, requires_password};
use crate::catalog::{kind_of, name_of};

/// The edits that add any missing built-in schema or role, and set the password of `admin` if one is given.
pub(crate) fn built_in_objects(catalog: &Catalog, admin_password: Option<&str>) -> Result<Vec<Edit>> {
    let mut edits = Vec::new();
    if !catalog.has_schema(Name::DEFAULT_SCHEMA) {
        edits.push(Edit::AddSchema(Name::DEFAULT_SCHEMA.into()));
    }
    if catalog.role(Role::PUBLIC).is_none() {
        let on_schemas = [(Name::DEFAULT_SCHEMA.into(), [Privilege::Usage.word().into()].into())].into();
        edits.push(Edit::PutRole(Arc::new(Role { name: Role::PUBLIC.into(), on_schemas, ..Role::default() })));
    }
    let stored = catalog.role(Role::ADMIN).map(Arc::as_ref);
    let new = || Role { name: Role::ADMIN.into(), can_login: true, is_superuser: true, ..Role::default() };
    let mut admin = stored.cloned().unwrap_or_else(new);
    let verifier = admin.verifier.as_deref().and_then(Verifier::parse);
    if let Some(password) = admin_password.filter(|password| verifier.is_none_or(|it| !it.accepts(password))) {
        let named = |error: SqlError| SqlError { message: format!("HOPGATE_ADMIN_PASSWORD: {error}"), ..error };
        admin.verifier = Some(Verifier::new(password).map_err(named)?.text());
    }
    edits.extend((stored != Some(&admin)).then(|| Edit::PutRole(Arc::new(admin))));
    Ok(edits)
}

impl CatalogChange {
    /// Looks up a role that can be granted privileges, which includes PUBLIC.
    pub(super) fn grantee(&self, name: &str) -> Result<Role> {
        let known = self.objects.catalog.roles().map(|role| role.name.as_str());
        let missing =
            || SqlState::UndefinedObject.error(format!("role \"{name}\" does not exist")).suggesting(name, known);
        self.objects.catalog.role(name).map(|role| Role::clone(role)).ok_or_else(missing)
    }

    pub(super) fn role(&self, name: &str) -> Result<Role> {
        match name {
            Role::PUBLIC => {
                Err(SqlState::WrongObjectType.error("PUBLIC stands for everyone, and can only be granted privileges"))
            }
            name => self.grantee(name),
        }
    }

    /// Applies `change` to every role, and returns edits for the roles that it altered.
    pub(super) fn change_every_role(&self, change: impl Fn(&mut Role)) -> Vec<Edit> {
        let changed = self.objects.catalog.roles().filter_map(|old| {
            let mut role = Role::clone(old);
            change(&mut role);
            (role != **old).then(|| Edit::PutRole(Arc::new(role)))
        });
        changed.collect()
    }

    pub(super) fn create_role(&mut self, name: String, options: Vec<RoleOption>, if_not_exists: bool) -> Result<()> {
        self.access().check_admin("create a role")?;
        if self.objects.catalog.role(&name).is_some() {
            return self
                .skip_or(if_not_exists, SqlState::DuplicateObject.error(format!("role \"{name}\" already exists")));
        }
        self.put_role(Role { name, created_at: (now() / 1000) as i64, ..Role::default() }, options)
    }

    pub(super) fn alter_role(&mut self, name: Option<String>, options: Vec<RoleOption>) -> Result<()> {
        let name = name.unwrap_or_else(|| self.settings.role.to_string());
        let is_personal =
            |it: &RoleOption| matches!(it, RoleOption::Password(_) | RoleOption::Settings(_) | RoleOption::ResetAll);
        if name != *self.settings.role || !options.iter().all(is_personal) {
            self.access().check_admin("change more of a role than one's own password and settings")?;
        }
        self.put_role(self.role(&name)?, options)
    }

    fn put_role(&mut self, mut role: Role, options: Vec<RoleOption>) -> Result<()> {
        let (had_password, is_locked) = (role.verifier.is_some(), requires_password(&self.objects.catalog));
        for option in options {
            match option {
                RoleOption::Login(can_login) => role.can_login = can_login,
                RoleOption::Superuser(is_superuser) => role.is_superuser = is_superuser,
                RoleOption::Password(None) => role.verifier = None,
                RoleOption::Password(Some(password)) => {
                    role.verifier = Some(block_in_place(async { Verifier::new(&password) })?.text())
                }
                RoleOption::ConnectionLimit(limit) => role.connection_limit = limit,
                RoleOption::QueryLimit(limit) => role.query_limit = limit,
                RoleOption::QueueLimit(limit) => role.queue_limit = limit,
                RoleOption::InRoles(groups) => groups.iter().try_for_each(|group| self.join(&mut role, group))?,
                RoleOption::ResetAll => role.settings.clear(),
                RoleOption::Settings(changes) => {
                    for (key, value) in changes {
                        let mut settings = Settings::default();
                        value
                            .iter()
                            .try_for_each(|value| settings.set(&key, &self.settings.as_written(&key, value)))?;
                        let (key, text) = settings.get(&key)?;
                        _ = if value.is_some() {
                            role.settings.insert(key.into(), text.into())
                        } else {
                            role.settings.remove(key)
                        };
                    }
                }
            }
        }
        if role.name == Role::ADMIN {
            if !role.can_login
                || !role.is_superuser
                || role.connection_limit == Some(0)
                || had_password && role.verifier.is_none()
            {
                return Err(SqlState::InvalidParameterValue
                    .error("\"admin\" stays a superuser that can log in, and keeps its password"));
            }
        } else if role.verifier.is_some() && !had_password {
            let hint = format!("Run ALTER ROLE {} LOGIN.", quote(&role.name));
            self.notices.extend(
                (!role.can_login).then(|| Notice::new("the role has a password, but cannot log in").with_hint(hint)),
            );
            let hint = "Give \"admin\" one, or set HOPGATE_ADMIN_PASSWORD.";
            self.notices
                .extend((!is_locked).then(|| Notice::warning("the server does not ask for passwords").with_hint(hint)));
        }
        self.stage(vec![Edit::PutRole(Arc::new(role))])
    }

    fn join(&self, role: &mut Role, group: &str) -> Result<()> {
        if groups(&self.objects.catalog, &self.role(group)?.name).iter().any(|above| above.name == role.name) {
            let message = format!("role \"{}\" would be a member of itself", role.name);
            return Err(SqlState::InvalidGrantOperation.error(message));
        }
        role.member_of.insert(group.into());
        Ok(())
    }

    pub(super) fn enrol(&mut self, is_granted: bool, groups: &[String], members: &[String]) -> Result<()> {
        self.access().check_admin("grant or revoke a role")?;
        let mut edits = Vec::new();
        for member in members {
            let mut role = self.role(member)?;
            for group in groups {
                if is_granted {
                    self.join(&mut role, group)?
                } else {
                    _ = role.member_of.remove(&self.role(group)?.name)
                }
            }
            edits.push(Edit::PutRole(Arc::new(role)));
        }
        self.stage(edits)
    }

    pub(super) fn drop_roles(&mut self, names: Vec<String>, if_exists: bool) -> Result<()> {
        self.access().check_admin("drop a role")?;
        let mut dropped = Vec::new();
        for name in names {
            let needed =
                |why: String| SqlState::DependentObjectsStillExist.error(format!("cannot drop role \"{name}\": {why}"));
            if let Err(error) = self.role(&name) {
                self.skip_or(if_exists && error.state == SqlState::UndefinedObject, error)?;
            } else if name == Role::ADMIN || name == *self.settings.role {
                return Err(needed("it is \"admin\", or this connection's own".into()));
            } else if let Some(object) = self.objects.catalog.objects().find(|object| object.owner == name) {
                let error = needed(format!("it owns {} \"{}\"", kind_of(object), name_of(object)));
                return Err(error.with_hint("Drop that, or hand it over with ALTER … OWNER TO."));
            } else {
                dropped.push(name);
            }
        }
        let mut edits = self.change_every_role(|role| role.member_of.retain(|group| !dropped.contains(group)));
        edits.extend(dropped.iter().cloned().map(Edit::RemoveRole));
        self.stage(edits)?;
        self.once_stored(move |change| dropped.iter().for_each(|role| change.engine.connections.terminate_role(role)));
        Ok(())
    }
}
