//! Changes to the catalog. Each is validated, then stored, and only then made visible.
//!
//! `CatalogChange::define` dispatches a statement to the file for its kind of object. Read `lock` before adding a
//! change that has to wait for anything.

mod conversion;
mod drops;
mod functions;
mod grants;
mod jobs;
mod lock;
mod projections;
mod roles;
mod tables;
mod views;

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::TryFutureExt;
use hopgate_manager::{Catalog, CatalogObject, Edit, ObjectBody};
use hopgate_pg_catalog::SCHEMAS;
use hopgate_sql::{AccessChange, DdlStatement, ObjectKind, OptionChanges, Privilege, ProjectionChange, Settings};
use hopgate_types::{Name, Notice, OptionMap, PartialName, Result, SqlError, SqlState};
use tokio::task::JoinHandle;
use uuid::Uuid;

pub(crate) use roles::built_in_objects;

use crate::auth::RoleAccess;
use crate::catalog::{OpenCatalog, OpenObject, kind_of, name_of};
use crate::deployment::RequestKind;
use crate::observe::system_tables;
use crate::query::RelationScope;
use crate::{Engine, StatementWatch};
use lock::{Acquisition, Prerequisites};

/// One change to the catalog, made under the DDL lock.
pub(crate) struct CatalogChange {
    engine: Arc<Engine>,
    objects: Arc<OpenCatalog>,
    /// The catalog, including the edits that this change has committed so far.
    base: Arc<Catalog>,
    settings: Settings,
    notices: Vec<Notice>,
    held: Prerequisites,
    /// What to wait for before the change is run again. The mutex is only there to make the struct `Sync`.
    acquisition: parking_lot::Mutex<Option<Acquisition>>,
    afterwards: Vec<JoinHandle<Option<Notice>>>,
}

impl Engine {
    /// Runs CREATE, ALTER or DROP under a connection's settings.
    /// `watch` can cancel a wait, but never the change itself.
    pub(crate) async fn define(
        self: &Arc<Self>,
        definition: DdlStatement,
        settings: &Settings,
        watch: &StatementWatch,
    ) -> Result<Vec<Notice>> {
        if let DdlStatement::AlterProjection { name, change: ProjectionChange::Refresh } = &definition {
            return self.refresh(name, settings).await.map(|()| Vec::new());
        }
        self.change(settings, Some(watch), move |change| Box::pin(change.define(definition.clone()))).await
    }

    /// ALTER PROJECTION … REFRESH. An error may quote a row of the table, so SELECT is checked again after a failure.
    async fn refresh(&self, name: &PartialName, settings: &Settings) -> Result<()> {
        let allowed = || {
            let objects = self.objects();
            let access = RoleAccess::new(&objects, &settings.role);
            let (object, projection) =
                objects.named_projection(&owned(&access, name, settings, ObjectKind::Projection)?)?;
            access.check(Privilege::Select, object).map(|()| projection.clone())
        };
        let projection = allowed()?;
        let outcome = match self.member() {
            Some(member) => member.ask(projection.id, RequestKind::Refresh).and_then(|()| projection.follow()).await,
            None => projection.refresh().await,
        };
        outcome
            .map_err(|error| allowed().err().filter(|it| it.state == SqlState::InsufficientPrivilege).unwrap_or(error))
    }

    /// Creates a projection from a subquery that a hint has marked, unless an existing projection covers it.
    pub(crate) async fn register(self: &Arc<Self>, sql: String, settings: &Settings) -> Result<Vec<Notice>> {
        self.change(settings, None, move |change| Box::pin(change.register(sql.clone()))).await
    }
}

impl CatalogChange {
    fn new(engine: &Arc<Engine>, settings: &Settings, held: Prerequisites) -> Self {
        let (objects, (notices, acquisition, afterwards)) = (engine.objects(), Default::default());
        let (engine, settings, base) = (engine.clone(), settings.clone(), objects.catalog.clone());
        Self { engine, objects, base, settings, notices, held, acquisition, afterwards }
    }

    async fn define(&mut self, definition: DdlStatement) -> Result<()> {
        let schema = self.settings.schema().to_owned();
        match definition {
            DdlStatement::CreateSchema { name, if_not_exists } => self.create_schema(name, if_not_exists).await,
            DdlStatement::DropSchema { name, if_exists, cascade } => self.drop_schema(name, if_exists, cascade).await,
            DdlStatement::CreateTable { name, table, if_not_exists } => {
                self.create_table(name.resolve(&schema), table, if_not_exists).await
            }
            DdlStatement::CreateView { name, sql, if_not_exists, or_replace } => {
                self.create_view(name.resolve(&schema), sql, if_not_exists, or_replace).await
            }
            DdlStatement::CreateProjection { name, sql, options, if_not_exists } => {
                self.create_projection(name.resolve(&schema), sql, options, if_not_exists).await
            }
            DdlStatement::CreateFunction { name, function, if_not_exists, or_replace } => {
                self.create_function(name.resolve(&schema), function, if_not_exists, or_replace).await
            }
            DdlStatement::Job { name, change } => self.change_job(&name, change).await,
            DdlStatement::AlterTable { name, change } => {
                self.alter_table(&self.owned(&name, ObjectKind::Table)?, change).await
            }
            DdlStatement::AlterProjection { name, change } => {
                self.alter_projection(&self.owned(&name, ObjectKind::Projection)?, change).await
            }
            DdlStatement::Drop { kind, names, if_exists, cascade } => {
                self.drop_objects(kind, &names, if_exists, cascade).await
            }
            DdlStatement::Access(change) => match change {
                AccessChange::CreateRole { name, options, if_not_exists } => {
                    self.create_role(name, options, if_not_exists).await
                }
                AccessChange::AlterRole { name, options } => self.alter_role(name, options).await,
                AccessChange::DropRoles { names, if_exists } => self.drop_roles(names, if_exists).await,
                AccessChange::Membership { is_granted, groups, roles } => self.enrol(is_granted, &groups, &roles).await,
                AccessChange::Privileges { is_granted, privileges, on, roles } => {
                    self.grant(is_granted, &privileges, &on, &roles).await
                }
                AccessChange::Owner { kind, name, owner } => self.hand_over(kind, &name, owner).await,
            },
        }
    }

    fn access(&self) -> RoleAccess<'_> {
        RoleAccess::new(&self.objects, &self.settings.role)
    }

    fn owned(&self, name: &PartialName, kind: ObjectKind) -> Result<Name> {
        owned(&self.access(), name, &self.settings, kind)
    }

    fn scope(&self) -> RelationScope<'_> {
        RelationScope::new(&self.engine, &self.objects, &self.settings.role)
    }

    fn new_object(&self, id: Uuid, name: Name, reads: BTreeSet<Uuid>, body: ObjectBody) -> CatalogObject {
        CatalogObject { id, schema: name.schema, name: name.name, owner: self.access().as_owner().into(), reads, body }
    }

    async fn create_schema(&mut self, name: String, if_not_exists: bool) -> Result<()> {
        self.access().check_admin("create a schema")?;
        let is_reserved = name == system_tables::SCHEMA || SCHEMAS.contains(&name.as_str());
        if is_reserved || self.objects.catalog.has_schema(&name) {
            return self
                .skip_or(if_not_exists, SqlState::DuplicateSchema.error(format!("schema \"{name}\" already exists")));
        }
        self.commit(vec![Edit::AddSchema(name)], None).await
    }

    /// Turns the error into a notice if IF EXISTS or IF NOT EXISTS tolerates it.
    fn skip_or(&mut self, tolerated: bool, error: SqlError) -> Result<()> {
        if tolerated {
            self.notices.push(Notice::new(format!("{error}, skipping")));
        }
        if tolerated { Ok(()) } else { Err(error) }
    }

    /// Checks that the role may create an object of this name. Returns false if IF NOT EXISTS skips the statement.
    fn is_free(&mut self, name: &Name, if_not_exists: bool) -> Result<bool> {
        if !self.objects.catalog.has_schema(&name.schema) {
            return Err(self.access().missing_schema(&name.schema));
        }
        self.access().check_schema(Privilege::Create, &name.schema)?;
        match self.objects.find(name).map(|taken| kind_of(taken)) {
            Some(kind) => self
                .skip_or(if_not_exists, SqlState::DuplicateTable.error(format!("{kind} \"{name}\" already exists")))
                .map(|()| false),
            None => Ok(true),
        }
    }

    /// The existing object that OR REPLACE replaces, if there is one.
    fn replaceable(&self, name: &Name, kind: ObjectKind, or_replace: bool) -> Result<Option<Arc<CatalogObject>>> {
        let Some(old) = self.objects.find(name).filter(|old| or_replace && kind_of(old) == kind) else {
            return Ok(None);
        };
        self.access().check_schema(Privilege::Create, &name.schema)?;
        self.access().check_owns(old)?;
        match self.objects.catalog.dependents([old.id]).first() {
            Some(other) => Err(SqlState::DependentObjectsStillExist.error(format!(
                "cannot replace {kind} \"{name}\": {} \"{}\" depends on it",
                kind_of(other),
                name_of(other)
            ))),
            None => Ok(Some(old.clone())),
        }
    }

    async fn put(&mut self, object: CatalogObject, opened: OpenObject) -> Result<()> {
        let id = object.id;
        self.commit(vec![Edit::Put(Arc::new(object))], Some((id, opened))).await
    }

    async fn commit(&mut self, edits: Vec<Edit>, opened: Option<(Uuid, OpenObject)>) -> Result<()> {
        let member = self.engine.member().cloned();
        let _no_fetches = match &member {
            Some(member) => Some(member.fetched.lock().await),
            None => None,
        };
        let mut objects = OpenCatalog::clone(&self.engine.objects());
        let revokes = edits.iter().all(|edit| matches!(edit, Edit::PutRole(_) | Edit::RemoveRole(_)));
        for edit in &edits {
            if let Edit::Remove(object) = edit {
                objects.opened.remove(&object.id);
            }
        }
        objects.opened.extend(opened.map(|(id, opened)| (id, Ok(opened))));
        objects.catalog = self.engine.store(&self.base, edits).await?;
        self.base = objects.catalog.clone();
        self.engine.publish(objects);
        if revokes {
            // Executors that run jobs must learn of changed privileges before they see any row that is written later.
            let before = self.objects.clone();
            before
                .jobs()
                .filter(|(_, job, _)| !job.stopped && !job.is_homeless)
                .for_each(|it| self.tell_holder(it.0.id));
        }
        Ok(())
    }

    /// Makes the statement wait until the executor that holds the object's lease has applied the latest catalog.
    fn tell_holder(&mut self, object: Uuid) {
        let (Some(member), stopping) = (self.engine.member().cloned(), self.engine.stopping.clone()) else { return };
        self.afterwards(async move {
            let error = stopping.run_until_cancelled(member.ask(object, RequestKind::Heed)).await?.err()?;
            Some(Notice::warning(format!("the change is made, but its executor may not know yet: {error}")))
        });
    }
}

/// The full name of an object that the role may change.
fn owned(access: &RoleAccess<'_>, name: &PartialName, settings: &Settings, kind: ObjectKind) -> Result<Name> {
    let object = access.find(name, settings, Some(kind))?;
    access.check_owns(object).map(|()| name_of(object))
}

/// A directory name that shows which object owns it. Only ASCII letters, digits and `_` of the name are kept.
fn location(name: &Name, id: Uuid) -> String {
    let plain =
        |part: &str| part.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '_').take(40).collect::<String>();
    format!("t-{}-{}-{}", plain(&name.schema), plain(&name.name), id.simple())
}

fn change_options(
    options: &mut OptionMap,
    changes: OptionChanges,
    check: impl Fn(&OptionMap) -> Result<()>,
) -> Result<()> {
    for (key, value) in changes {
        match value {
            Some(value) => drop(options.insert(key, value)),
            None if options.remove(&key).is_some() => {}
            // Resetting an unset option does nothing, but a misspelt name is an error. `check` reports those first.
            None => {
                let probe = options.clone().into_iter().chain([(key, String::new())]).collect();
                check(&probe)
                    .or_else(|error| if error.message.starts_with("unknown option") { Err(error) } else { Ok(()) })?;
            }
        }
    }
    Ok(())
}
