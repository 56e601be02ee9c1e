//! Gives the planner the plan behind each name: a table, a view, a projection or a system table.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Field;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast};
use hopgate_manager::{CatalogObject, FunctionRecord, ObjectBody, Role, Widths};
use hopgate_pg_catalog::is_catalog;
use hopgate_projections::{TableTraits, UnboundTable};
use hopgate_sql::{
    Planner, Privilege, Query, RETURNED_ROWS, Relations, Settings, TableHint, UserFunction, WRITE_TARGET,
    behind_barrier,
};
use hopgate_tables::NumberedScan;
use hopgate_types::time::{Nanos, Zone};
use hopgate_types::{Name, PartialName, Result, SqlError, SqlState, in_zone};
use uuid::Uuid;

use super::pg_catalog::CatalogView;
use super::time_travel::HISTORY;
use crate::Engine;
use crate::auth::{PrivilegeClaim, RoleAccess};
use crate::catalog::{
    OpenCatalog, OpenObject, OpenTable, dialect_of, function_of, hinted_id, kind_of, name_of, table_record,
};
use crate::observe::system_tables;
use crate::session::SessionInfo;
use crate::write::WriteTarget;

/// The most views and volatile functions that one statement may expand.
const MOST_VIEWS: usize = 256;

/// Resolves one statement's names, checks privileges on them, and records which objects were read.
#[derive(Clone)]
pub(crate) struct RelationScope<'a> {
    engine: &'a Engine,
    objects: &'a OpenCatalog,
    /// The privileges in force. Inside a view, they are those of the view's owner.
    access: RoleAccess<'a>,
    /// Skips privilege checks, when only the columns are wanted or a stored object is being opened.
    is_unchecked: bool,
    /// Set while the advisor plans a logged query, so that a query of `sys.projection_advice` does not recurse.
    is_advising: bool,
    /// The session whose statement this is, if it can be cancelled.
    session_info: Option<&'a SessionInfo>,
    /// The stored object whose query is being planned. Names resolve to the objects that it read when it was created.
    within: Option<&'a CatalogObject>,
    /// Tables are read as streams.
    pub(crate) is_stream: bool,
    /// The tables' column counts when the view, projection or job was defined.
    pub(crate) widths: Option<&'a Widths>,
    /// The table that the statement writes.
    target: Option<&'a WriteTarget>,
    views: Rc<Cell<usize>>,
    read: Rc<RefCell<BTreeSet<Uuid>>>,
    claims: Rc<RefCell<Vec<PrivilegeClaim>>>,
}

impl<'a> RelationScope<'a> {
    pub(crate) fn new(engine: &'a Engine, objects: &'a OpenCatalog, role: &'a str) -> Self {
        let (access, views, read) = (RoleAccess::new(objects, role), Rc::default(), Rc::default());
        Self {
            engine,
            objects,
            access,
            is_unchecked: false,
            is_advising: false,
            session_info: None,
            is_stream: false,
            widths: None,
            within: None,
            target: None,
            views,
            read,
            claims: Rc::default(),
        }
    }

    pub(crate) fn unchecked(engine: &'a Engine, objects: &'a OpenCatalog) -> Self {
        Self { is_unchecked: true, ..Self::new(engine, objects, Role::ADMIN) }
    }

    pub(crate) fn advising(engine: &'a Engine, objects: &'a OpenCatalog, role: &'a str) -> Self {
        Self { is_advising: true, ..Self::new(engine, objects, role) }
    }

    pub(crate) fn watched(self, session_info: &'a SessionInfo) -> Self {
        Self { session_info: Some(session_info), ..self }
    }

    pub(crate) fn writing(self, target: &'a WriteTarget) -> Self {
        Self { target: Some(target), ..self }
    }

    pub(crate) fn within(&self, object: &'a CatalogObject) -> Self {
        let access = if self.is_unchecked { self.access.clone() } else { RoleAccess::new(self.objects, &object.owner) };
        let widths = match &object.body {
            ObjectBody::View(view) => Some(&view.widths),
            ObjectBody::Projection(projection) => Some(&projection.widths),
            _ => None,
        };
        Self {
            access,
            within: Some(object),
            widths: widths.filter(|it| !it.is_empty()).or(self.widths),
            ..self.clone()
        }
    }

    pub(crate) fn plan(&self, query: &Query, settings: &Settings) -> Result<LogicalPlan> {
        Planner { relations: self, settings }.plan(query, &[])
    }

    /// Compiles a stored function for a caller with these settings.
    pub(crate) fn compile(
        &self,
        object: &'a CatalogObject,
        record: &FunctionRecord,
        caller: &Settings,
    ) -> Result<UserFunction> {
        let mut settings =
            caller.of_definition(&record.default_schema, &record.other_schemas, dialect_of(&record.dialect));
        (settings.zone, settings.has_released_types) = (Zone::parse(&record.time_zone)?, false);
        UserFunction::new(
            &object.name,
            &function_of(record),
            &Planner { relations: &self.within(object), settings: &settings },
        )
    }

    /// The objects that the planned queries read, directly or through views.
    pub(crate) fn into_read(self) -> BTreeSet<Uuid> {
        self.read.take()
    }

    /// The privileges that have been checked.
    pub(crate) fn claims(&self) -> Vec<PrivilegeClaim> {
        self.claims.borrow().clone()
    }

    fn count_expansion(&self) -> Result<()> {
        self.views.set(self.views.get() + 1);
        if self.views.get() > MOST_VIEWS {
            let message = format!("the statement reads more than {MOST_VIEWS} views and volatile functions");
            return Err(SqlState::ProgramLimitExceeded.error(message));
        }
        Ok(())
    }

    fn was_read(&self, object: &CatalogObject) -> bool {
        self.within.is_none_or(|within| within.reads.contains(&object.id))
    }

    fn width(&self, table: &CatalogObject) -> Option<usize> {
        self.widths?.get(&table.id).copied()
    }

    /// Leaves out the columns that were added to a table after the stored query was defined, and gives the others the
    /// names that statements know.
    fn as_known(&self, table: &CatalogObject, rows: LogicalPlan) -> Result<LogicalPlan> {
        let Some(definition) = self.objects.table(table.id).map(|it| &it.definition) else { return Ok(rows) };
        let Some(added) = self.width(table).and_then(|it| definition.columns.get(it..)).filter(|it| !it.is_empty())
        else {
            return definition.shown_rows(rows);
        };
        let known = rows.schema().columns().into_iter().filter(|column| added.iter().all(|it| it.name != column.name));
        definition.shown_rows(LogicalPlanBuilder::new(rows).project(known.map(Expr::Column))?.build()?)
    }

    fn selectable(&self, name: &Name) -> Result<&'a Arc<CatalogObject>> {
        let object =
            self.access.require(name, None).and_then(|it| self.access.check(Privilege::Select, it).map(|()| it));
        self.claims.borrow_mut().extend(object.iter().map(|it| (self.access.name.into(), Privilege::Select, it.id)));
        let object = object.map_err(|error| match self.within {
            // Name only the view, because its reader may not be allowed to know the tables behind it.
            Some(view) if error.state == SqlState::InsufficientPrivilege => {
                crate::auth::denied(format!("for view \"{}\"", name_of(view)))
                    .with_detail("Its owner may no longer select what it reads.")
            }
            _ => error,
        })?;
        self.read.borrow_mut().insert(object.id);
        Ok(object)
    }

    /// The rows of a table, as it is opened under `id`. With `is_target`, each comes with what a write finds it by.
    fn table(
        &self,
        object: &CatalogObject,
        (id, table): (Uuid, &OpenTable),
        is_target: bool,
        settings: &Settings,
    ) -> Result<LogicalPlan> {
        if self.is_stream {
            return crate::jobs::scan(object, (id, table), self.width(object), settings);
        }
        let schema = in_zone(&table.schema, &settings.zone);
        let is_managed = table.managed().is_some() && !table.is_zipper();
        let traits = Arc::new(TableTraits {
            name: table_record(object).and_then(|it| it.name_in_slices.clone()).unwrap_or_else(|| object.name.clone()),
            is_managed,
            primary_key: if is_managed && !table.definition.is_materialized {
                table.definition.primary_key.clone()
            } else {
                Vec::new()
            },
            has_watermark: table.definition.watermark.is_some(),
        });
        let scan = |schema| UnboundTable { table: id, schema, via: None, traits }.scan(&object.name);
        let rows = match table.managed().and_then(|it| it.layout().zipper().cloned()) {
            _ if !is_target => scan(schema)?,
            None => scan(NumberedScan::schema_of(&schema))?,
            Some(zipper) => crate::write::identified(scan(schema)?, &zipper)?,
        };
        self.as_known(object, table.definition.plan(rows, settings)?)
    }

    pub(crate) fn relation(&self, given: &PartialName, settings: &Settings) -> Result<LogicalPlan> {
        if let Some(target) = self.target.filter(|_| given.name == RETURNED_ROWS) {
            return target.returned_rows(settings);
        }
        let target = self.target.filter(|_| given.name == WRITE_TARGET).map(|it| &it.name);
        let was_read = |object: &CatalogObject| self.was_read(object);
        let name = target.cloned().unwrap_or_else(|| self.access.locate(given, settings, was_read));
        if name.schema == system_tables::SCHEMA {
            let asker = RoleAccess::new(self.objects, &settings.role);
            return in_memory(
                &name,
                system_tables::rows(
                    self.engine,
                    self.objects,
                    &asker,
                    &name.name,
                    settings,
                    self.session_info,
                    !self.is_unchecked && !self.is_advising,
                )?,
            );
        }
        if is_catalog(given) {
            return in_memory(
                &name,
                hopgate_pg_catalog::table(
                    given,
                    &CatalogView::new(self.engine, self.objects, settings),
                    !self.is_unchecked,
                )?,
            );
        }
        if let Some(table) =
            given.name.strip_suffix(HISTORY).filter(|_| self.objects.find(&name).is_none_or(|it| !was_read(it)))
        {
            let table = self.access.locate(&PartialName { name: table.into(), ..given.clone() }, settings, was_read);
            let table = self.selectable(&table)?;
            return self.as_known(table, self.objects.history_of(table, settings)?);
        }
        let object = self.selectable(&name)?;
        match (self.objects.opened(object)?, &object.body) {
            (OpenObject::Table(table), _) => self.table(object, (object.id, table), target.is_some(), settings),
            (OpenObject::View(query), ObjectBody::View(view)) => {
                self.count_expansion()?;
                let mut settings =
                    settings.of_definition(&view.default_schema, &view.other_schemas, dialect_of(&view.dialect));
                settings.zone_of_literals = view.time_zone.as_deref().map(Zone::parse).transpose()?;
                let mut rows = self.within(object).plan(query, &settings)?;
                if let Some(width) = self.width(object).filter(|it| *it < rows.schema().fields().len()) {
                    let known = rows.schema().columns().into_iter().take(width).map(Expr::Column);
                    rows = LogicalPlanBuilder::new(rows).project(known)?.build()?;
                }
                // A job's state must not depend on privileges, which change, so a stream does not consult them here.
                let hides_rows = if self.is_stream {
                    !settings.has_released_types
                } else {
                    !self.is_unchecked && !object.reads.iter().all(|id| self.access.reads(*id))
                };
                if hides_rows { behind_barrier(rows) } else { Ok(rows) }
            }
            (OpenObject::Projection(projection), _) => {
                shown_in_zone(projection.definition.plan_via(object.id)?, settings)
            }
            _ => Err(SqlState::WrongObjectType.error(format!("\"{name}\" is a {}, and has no rows", kind_of(object)))),
        }
    }
}

impl Relations for RelationScope<'_> {
    fn plan(&self, name: &PartialName, settings: &Settings) -> Result<LogicalPlan> {
        self.relation(name, settings)
    }

    fn plan_at(&self, name: &PartialName, time: Nanos, settings: &Settings) -> Result<LogicalPlan> {
        let object = self.selectable(&self.access.locate(name, settings, |it| self.was_read(it)))?;
        self.as_known(object, self.objects.table_at(object, time, settings)?)
    }

    fn plan_hinted(&self, TableHint { name, options, .. }: &TableHint, settings: &Settings) -> Result<LogicalPlan> {
        let object = self.selectable(&self.access.locate(name, settings, |it| self.was_read(it)))?;
        let id = hinted_id(object.id, options);
        let table = self.objects.table(id).ok_or_else(|| SqlError::unsupported("a table's options in this place"))?;
        self.table(object, (id, table), false, settings)
    }

    /// Calling a function needs USAGE on its schema. It shadows a built-in function of the same name, which can only
    /// have been added by a later release.
    fn function(&self, name: &PartialName, settings: &Settings) -> Result<Option<UserFunction>> {
        let fits = |it: &CatalogObject| matches!(it.body, ObjectBody::Function(_)) && self.was_read(it);
        let Some(object) = self.objects.find(&self.access.locate(name, settings, fits)).filter(|it| fits(it)) else {
            return Ok(None);
        };
        let (ObjectBody::Function(record), true) =
            (&object.body, self.access.holds_on_schema(Privilege::Usage, &object.schema))
        else {
            return Ok(None);
        };
        let OpenObject::Function(function) = self.objects.opened(object)? else { return Ok(None) };
        self.read.borrow_mut().insert(object.id);
        if !function.is_volatile() {
            return Ok(Some(function.clone()));
        }
        // A volatile function may depend on its caller, so it is compiled again for each statement.
        self.count_expansion()?;
        let inner = Self { views: self.views.clone(), ..Self::unchecked(self.engine, self.objects) };
        Ok(Some(inner.compile(object, record, settings)?.counting_for(function)))
    }

    fn default_of(&self, column: &Field, settings: &Settings) -> Result<Option<Expr>> {
        self.target.map_or(Ok(None), |it| it.default_of(column, settings))
    }

    fn is_stream(&self) -> bool {
        self.is_stream
    }
}

fn in_memory(name: &Name, rows: RecordBatch) -> Result<LogicalPlan> {
    let table = MemTable::try_new(rows.schema(), vec![vec![rows]])?;
    Ok(LogicalPlanBuilder::scan(&name.name, provider_as_source(Arc::new(table)), None)?.build()?)
}

/// A projection computes in its own zone, but its instants are shown in the reader's.
fn shown_in_zone(plan: LogicalPlan, settings: &Settings) -> Result<LogicalPlan> {
    let shown = in_zone(plan.schema().inner(), &settings.zone);
    let columns = plan.schema().columns().into_iter().zip(shown.fields()).zip(plan.schema().fields());
    let columns = columns.map(|((column, shown), own)| {
        if shown.data_type() == own.data_type() {
            Expr::Column(column)
        } else {
            cast(Expr::Column(column), shown.data_type().clone()).alias(own.name())
        }
    });
    let columns: Vec<_> = columns.collect();
    Ok(LogicalPlanBuilder::new(plan).project(columns)?.build()?)
}
