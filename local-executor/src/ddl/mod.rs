//! Changes to the catalog. Each is validated and staged, then stored, and only then made visible.
//!
//! `CatalogChange::define` dispatches a statement to the file for its kind of object. `staging` holds its edits and
//! effects back until they are stored, and `steps` does that for all statements of a transaction. Read `lock` before
//! adding a change that has to wait for anything.

mod automatic;
mod columns;
mod comments;
mod conversion;
mod dependents;
mod drops;
mod functions;
mod grants;
mod jobs;
mod like;
mod lock;
mod materialized;
mod projections;
mod renames;
mod roles;
mod staging;
mod steps;
mod succession;
mod tables;
mod views;

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::TryFutureExt;
use hopgate_manager::{CatalogObject, Edit, ObjectBody};
use hopgate_pg_catalog::SCHEMAS;
use hopgate_sql::{AccessChange, DdlStatement, ObjectKind, OptionChanges, Privilege, Settings};
use hopgate_types::{Name, Notice, OptionMap, PartialName, Result, SqlError, SqlState};
use tokio::task::JoinHandle;
use uuid::Uuid;

pub(crate) use materialized::check_materialized;
pub(crate) use roles::built_in_objects;
pub(crate) use steps::DdlStep;

use crate::auth::RoleAccess;
use crate::catalog::{OpenCatalog, Temporaries, kind_of, name_of};
use crate::deployment::RequestKind;
use crate::observe::system_tables;
use crate::query::RelationScope;
use crate::{Engine, StatementWatch};
use lock::{Acquisition, Prerequisites};
use staging::StagedChange;
use steps::{ChangeMode, StepMemo};

/// One change to the catalog, of one statement or of a whole transaction.
pub(crate) struct CatalogChange {
    engine: Arc<Engine>,
    /// The catalog as the connection sees it, with the edits that have been staged so far.
    objects: Arc<OpenCatalog>,
    mode: ChangeMode,
    /// The settings and the memo of the present statement.
    settings: Settings,
    memo: Arc<StepMemo>,
    notices: Vec<Notice>,
    held: Prerequisites,
    /// The mutexes are only there to make the struct `Sync`.
    staged: parking_lot::Mutex<StagedChange>,
    /// What to wait for before the change is run again.
    acquisition: parking_lot::Mutex<Option<Acquisition>>,
    afterwards: Vec<JoinHandle<Option<Notice>>>,
}

/// What a stored change leaves to its connection.
pub(crate) struct ChangeOutcome {
    pub(crate) notices: Vec<Notice>,
    pub(crate) temporaries: Temporaries,
}

impl Engine {
    /// Runs CREATE, ALTER or DROP as a transaction of its own. `watch` can cancel a wait, but never the change itself.
    pub(crate) async fn define(
        self: &Arc<Self>,
        definition: DdlStatement,
        (settings, temporaries): (&Settings, &Temporaries),
        watch: Option<&StatementWatch>,
    ) -> Result<ChangeOutcome> {
        self.change((settings, temporaries), watch, move |change| Box::pin(change.define(definition.clone()))).await
    }

    /// ALTER PROJECTION … REFRESH. An error may quote a row of the table, so SELECT is checked again after a failure.
    pub(crate) async fn refresh(&self, name: &PartialName, settings: &Settings) -> Result<()> {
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
    pub(crate) async fn register(
        self: &Arc<Self>,
        sql: String,
        session: (&Settings, &Temporaries),
    ) -> Result<Vec<Notice>> {
        Ok(self.change(session, None, move |change| Box::pin(change.register(sql.clone()))).await?.notices)
    }
}

impl CatalogChange {
    fn new(engine: &Arc<Engine>, objects: Arc<OpenCatalog>, settings: &Settings, mode: ChangeMode) -> Self {
        let (memo, notices, held, staged, acquisition, afterwards) = Default::default();
        Self {
            engine: engine.clone(),
            objects,
            mode,
            settings: settings.clone(),
            memo,
            notices,
            held,
            staged,
            acquisition,
            afterwards,
        }
    }

    async fn define(&mut self, definition: DdlStatement) -> Result<()> {
        let schema = self.settings.schema().to_owned();
        match definition {
            DdlStatement::CreateSchema { name, if_not_exists } => self.create_schema(name, if_not_exists),
            DdlStatement::DropSchema { name, if_exists, cascade } => self.drop_schema(name, if_exists, cascade),
            DdlStatement::CreateTable(table) => self.create_table(table.name.resolve(&schema), *table, None).await,
            DdlStatement::CreateMaterializedTable(table) => {
                self.create_materialized(table.table.name.resolve(&schema), *table).await
            }
            DdlStatement::MaterializedTable { name, change } => self.change_materialized(&name, change).await,
            DdlStatement::CreateView { name, sql, if_not_exists, or_replace } => {
                self.create_view(name.resolve(&schema), sql, if_not_exists, or_replace).await
            }
            DdlStatement::CreateProjection { name, sql, options, if_not_exists, or_replace } => {
                match self.replaceable(&name.resolve(&schema), ObjectKind::Projection, or_replace)? {
                    Some(old) => self.replace_projection(&old, sql, options).await,
                    None => self.create_projection(name.resolve(&schema), sql, options, if_not_exists).await,
                }
            }
            DdlStatement::CreateFunction { name, function, if_not_exists, or_replace } => {
                self.create_function(name.resolve(&schema), function, if_not_exists, or_replace)
            }
            DdlStatement::Job { name, change } => self.change_job(&name, change),
            DdlStatement::AlterTable { name, changes, if_exists } => {
                let Some(object) = self.subject(&name, Some(ObjectKind::Table), if_exists)? else { return Ok(()) };
                for change in changes {
                    self.alter_table(&name_of(&object), change).await?;
                }
                Ok(())
            }
            DdlStatement::Rename { kind, name, new_name, new_schema, if_exists } => {
                let Some(object) = self.subject(&name, Some(kind).filter(|it| *it != ObjectKind::Table), if_exists)?
                else {
                    return Ok(());
                };
                self.rename(
                    &object,
                    Name::new(new_schema.unwrap_or(object.schema.clone()), new_name.unwrap_or(object.name.clone())),
                )
            }
            DdlStatement::Comment { kind, name, column, text } => {
                self.subject(&name, kind, false)?.map_or(Ok(()), |object| self.comment(&object, column, text))
            }
            DdlStatement::AlterProjection { name, change } => {
                let Some(object) = self.subject(&name, Some(ObjectKind::Projection), false)? else { return Ok(()) };
                self.alter_projection(&name_of(&object), change).await
            }
            DdlStatement::Drop { kind, names, if_exists, cascade } => {
                self.drop_objects(kind, &names, if_exists, cascade)
            }
            DdlStatement::Access(change) => match change {
                AccessChange::CreateRole { name, options, if_not_exists } => {
                    self.create_role(name, options, if_not_exists)
                }
                AccessChange::AlterRole { name, options } => self.alter_role(name, options),
                AccessChange::DropRoles { names, if_exists } => self.drop_roles(names, if_exists),
                AccessChange::Membership { is_granted, groups, roles } => self.enrol(is_granted, &groups, &roles),
                AccessChange::Privileges { is_granted, privileges, on, roles } => {
                    self.grant(is_granted, &privileges, &on, &roles)
                }
                AccessChange::Owner { kind, name, owner } => self.hand_over(kind, &name, owner),
            },
        }
    }

    fn access(&self) -> RoleAccess<'_> {
        RoleAccess::new(&self.objects, &self.settings.role)
    }

    /// The object that the statement changes, if the role may. `None` if IF EXISTS skips the statement.
    fn subject(
        &mut self,
        name: &PartialName,
        kind: Option<ObjectKind>,
        if_exists: bool,
    ) -> Result<Option<Arc<CatalogObject>>> {
        match self.access().find(name, &self.settings, kind).cloned() {
            Ok(object) => {
                self.access().check_owns(&object).and_then(|()| self.memo.note_subject(&object)).map(|()| Some(object))
            }
            Err(error) => self.skip_or(if_exists && error.state == SqlState::UndefinedTable, error).map(|()| None),
        }
    }

    fn scope(&self) -> RelationScope<'_> {
        RelationScope::new(&self.engine, &self.objects, &self.settings.role)
    }

    fn new_object(&self, id: Uuid, name: Name, reads: BTreeSet<Uuid>, body: ObjectBody) -> CatalogObject {
        CatalogObject {
            id,
            schema: name.schema,
            name: name.name,
            owner: self.access().as_owner().into(),
            reads,
            body,
            comments: Default::default(),
        }
    }

    fn create_schema(&mut self, name: String, if_not_exists: bool) -> Result<()> {
        self.access().check_admin("create a schema")?;
        let is_reserved = [system_tables::SCHEMA, Name::TEMPORARY_SCHEMA].contains(&name.as_str())
            || SCHEMAS.contains(&name.as_str());
        if is_reserved || self.objects.catalog.has_schema(&name) {
            return self
                .skip_or(if_not_exists, SqlState::DuplicateSchema.error(format!("schema \"{name}\" already exists")));
        }
        self.stage(vec![Edit::AddSchema(name)])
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
        if name.schema != Name::TEMPORARY_SCHEMA && !self.objects.catalog.has_schema(&name.schema) {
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
        match self.objects.catalog.dependents([old.id]).first().filter(|_| kind != ObjectKind::View) {
            Some(other) => Err(SqlState::DependentObjectsStillExist.error(format!(
                "cannot replace {kind} \"{name}\": {} \"{}\" depends on it",
                kind_of(other),
                name_of(other)
            ))),
            None => Ok(Some(old.clone())),
        }
    }

    /// Makes the statement wait until the executor that holds the object's lease has applied the latest catalog.
    fn tell_holder(&mut self, object: Uuid) {
        let (Some(member), stopping) = (self.engine.member().cloned(), self.engine.stopping.clone()) else { return };
        self.afterwards(move || async move {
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
