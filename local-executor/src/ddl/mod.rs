//! Changes to the catalog. Each is checked, then stored, and only then shown.

mod conversion;
mod drops;
mod functions;
mod grants;
mod jobs;
mod projections;
mod roles;
mod tables;
mod views;

use std::collections::BTreeSet;
use std::sync::Arc;

use hopgate_manager::{Body, Catalog, Edit, Object};
use hopgate_sql::{
    AccessChange, Definition, Name, Notice, ObjectKind, OptionChanges, Options, PartialName, Privilege,
    ProjectionChange, Result, Settings, SqlError, SqlState,
};
use uuid::Uuid;

pub(crate) use roles::foundations;

use crate::access::Access;
use crate::deployment::Wish;
use crate::objects::{Objects, Opened, kind_of, name_of};
use crate::relations::Scope;
use crate::{Engine, system_tables};

/// One change, made while no other is.
pub(crate) struct Change {
    engine: Arc<Engine>,
    objects: Arc<Objects>,
    /// The catalog with its edits so far.
    base: Arc<Catalog>,
    settings: Settings,
    notices: Vec<Notice>,
}

impl Engine {
    /// Carries out CREATE, ALTER or DROP under a connection's settings.
    pub(crate) async fn define(self: &Arc<Self>, definition: Definition, settings: &Settings) -> Result<Vec<Notice>> {
        if let Definition::AlterProjection { name, change: ProjectionChange::Refresh } = &definition {
            let objects = self.objects();
            let name = owned(&Access::new(&objects, &settings.role), name, settings, ObjectKind::Projection)?;
            let projection = objects.named_projection(&name)?.1.clone();
            drop(objects);
            match self.member() {
                Some(member) => {
                    member.ask(projection.id, Wish::Refresh).await?;
                    projection.follow().await?
                }
                None => projection.refresh().await?,
            }
            return Ok(Vec::new());
        }
        self.change(settings, |mut change| async move { change.define(definition).await.map(|()| change.notices) })
            .await
    }

    /// Makes a projection of a subquery that a hint has marked, unless one covers it.
    pub(crate) async fn register(self: &Arc<Self>, sql: String, settings: &Settings) -> Result<Vec<Notice>> {
        self.change(settings, |mut change| async move { change.register(sql).await.map(|()| change.notices) }).await
    }

    /// Runs in a task of its own, so that a client that goes away cannot leave a change half made.
    async fn change<F>(
        self: &Arc<Self>,
        settings: &Settings,
        make: impl FnOnce(Change) -> F + Send + 'static,
    ) -> Result<Vec<Notice>>
    where
        F: Future<Output = Result<Vec<Notice>>> + Send,
    {
        let (engine, settings) = (self.clone(), settings.clone());
        let task = tokio::spawn(async move {
            let _turn = engine.ddl.lock().await;
            if engine.stopping.is_cancelled() {
                return Err(SqlState::AdminShutdown.error("the server is stopping"));
            }
            let _elsewhere = match engine.member() {
                Some(member) => member.turn_to_define(&engine).await?,
                None => None,
            };
            let objects = engine.objects();
            make(Change {
                base: objects.catalog.clone(),
                objects,
                engine: engine.clone(),
                settings,
                notices: Vec::new(),
            })
            .await
        });
        task.await.map_err(SqlError::internal)?
    }
}

impl Change {
    async fn define(&mut self, definition: Definition) -> Result<()> {
        let schema = self.settings.schema().to_owned();
        match definition {
            Definition::CreateSchema { name, if_not_exists } => self.create_schema(name, if_not_exists).await,
            Definition::DropSchema { name, if_exists, cascade } => self.drop_schema(name, if_exists, cascade).await,
            Definition::CreateTable { name, table, if_not_exists } => {
                self.create_table(name.resolve(&schema), table, if_not_exists).await
            }
            Definition::CreateView { name, sql, if_not_exists, or_replace } => {
                self.create_view(name.resolve(&schema), sql, if_not_exists, or_replace).await
            }
            Definition::CreateProjection { name, sql, options, if_not_exists } => {
                self.create_projection(name.resolve(&schema), sql, options, if_not_exists).await
            }
            Definition::CreateFunction { name, function, if_not_exists, or_replace } => {
                self.create_function(name.resolve(&schema), function, if_not_exists, or_replace).await
            }
            Definition::Job { name, change } => self.change_job(&name, change).await,
            Definition::AlterTable { name, change } => {
                self.alter_table(&self.owned(&name, ObjectKind::Table)?, change).await
            }
            Definition::AlterProjection { name, change } => {
                self.alter_projection(&self.owned(&name, ObjectKind::Projection)?, change).await
            }
            Definition::Drop { kind, names, if_exists, cascade } => {
                self.drop_objects(kind, &names, if_exists, cascade).await
            }
            Definition::Access(change) => match change {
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

    fn access(&self) -> Access<'_> {
        Access::new(&self.objects, &self.settings.role)
    }

    fn owned(&self, name: &PartialName, kind: ObjectKind) -> Result<Name> {
        owned(&self.access(), name, &self.settings, kind)
    }

    fn scope(&self) -> Scope<'_> {
        Scope::new(&self.engine, &self.objects, &self.settings.role)
    }

    fn new_object(&self, id: Uuid, name: Name, reads: BTreeSet<Uuid>, body: Body) -> Object {
        Object { id, schema: name.schema, name: name.name, owner: self.access().as_owner().into(), reads, body }
    }

    async fn create_schema(&mut self, name: String, if_not_exists: bool) -> Result<()> {
        self.access().check_admin("create a schema")?;
        let is_reserved = name == system_tables::SCHEMA || hopgate_pg_catalog::SCHEMAS.contains(&name.as_str());
        if is_reserved || self.objects.catalog.has_schema(&name) {
            return self
                .skip_or(if_not_exists, SqlState::DuplicateSchema.error(format!("schema \"{name}\" already exists")));
        }
        self.commit(vec![Edit::AddSchema(name)], None).await
    }

    /// What IF EXISTS and IF NOT EXISTS make of an error.
    fn skip_or(&mut self, tolerated: bool, error: SqlError) -> Result<()> {
        if tolerated {
            self.notices.push(Notice::new(format!("{error}, skipping")));
        }
        if tolerated { Ok(()) } else { Err(error) }
    }

    /// Whether an object of this name is to be created.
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

    /// What OR REPLACE is to replace.
    fn replaceable(&self, name: &Name, kind: ObjectKind, or_replace: bool) -> Result<Option<Arc<Object>>> {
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

    async fn put(&mut self, object: Object, opened: Opened) -> Result<()> {
        let id = object.id;
        self.commit(vec![Edit::Put(Arc::new(object))], Some((id, opened))).await
    }

    async fn commit(&mut self, edits: Vec<Edit>, opened: Option<(Uuid, Opened)>) -> Result<()> {
        let _no_fetches = match self.engine.member() {
            Some(member) => Some(member.fetched.lock().await),
            None => None,
        };
        let mut objects = Objects::clone(&self.engine.objects());
        for edit in &edits {
            if let Edit::Remove(object) = edit {
                objects.opened.remove(&object.id);
            }
        }
        objects.opened.extend(opened.map(|(id, opened)| (id, Ok(opened))));
        objects.catalog = self.engine.store(&self.base, edits).await?;
        self.base = objects.catalog.clone();
        self.engine.publish(objects);
        Ok(())
    }

    /// Waits until the executor that holds an object goes by the catalog as it is now.
    async fn tell_holder(&mut self, object: Uuid) {
        if let Some(member) = self.engine.member()
            && let Err(error) = member.ask(object, Wish::Heed).await
        {
            self.notices
                .push(Notice::warning(format!("the change is made, but its executor may not know yet: {error}")));
        }
    }
}

/// The full name of an object that the role may change.
fn owned(access: &Access<'_>, name: &PartialName, settings: &Settings, kind: ObjectKind) -> Result<Name> {
    let object = access.find(name, settings, Some(kind))?;
    access.check_owns(object).map(|()| name_of(object))
}

/// A directory name that tells whose it is. Only plain characters of the user's name get into it.
fn location(name: &Name, id: Uuid) -> String {
    let plain =
        |part: &str| part.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '_').take(40).collect::<String>();
    format!("t-{}-{}-{}", plain(&name.schema), plain(&name.name), id.simple())
}

fn change_options(options: &mut Options, changes: OptionChanges, check: impl Fn(&Options) -> Result<()>) -> Result<()> {
    for (key, value) in changes {
        match value {
            Some(value) => drop(options.insert(key, value)),
            None if options.remove(&key).is_some() => {}
            // An option that is not set may still be misspelt, which the check says first of all.
            None => {
                let probe = options.clone().into_iter().chain([(key, String::new())]).collect();
                check(&probe)
                    .or_else(|error| if error.message.starts_with("unknown option") { Err(error) } else { Ok(()) })?;
            }
        }
    }
    Ok(())
}
