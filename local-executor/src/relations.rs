//! Gives the planner the plan behind each name: a table, a view, a projection or a system table.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast};
use hopgate_manager::Body;
use hopgate_projections::Source;
use hopgate_sql::{Name, Planner, Query, Relations, Result, Settings, SqlState, WRITE_TARGET, in_zone};
use hopgate_tables::NumberedScan;
use uuid::Uuid;

use crate::objects::{Objects, Opened};
use crate::{Engine, system_tables};

/// So many views may be expanded for one statement.
const MOST_VIEWS: usize = 256;

/// The names that one statement can use.
pub(crate) struct Scope<'a> {
    engine: &'a Engine,
    objects: &'a Objects,
    /// The table of a DELETE or UPDATE.
    target: Option<&'a Name>,
    views: Cell<usize>,
    read: RefCell<BTreeSet<Uuid>>,
}

impl<'a> Scope<'a> {
    pub(crate) fn new(engine: &'a Engine, objects: &'a Objects) -> Self {
        Self { engine, objects, target: None, views: Cell::new(0), read: RefCell::default() }
    }

    pub(crate) fn writing(self, target: &'a Name) -> Self {
        Self { target: Some(target), ..self }
    }

    pub(crate) fn plan(&self, query: &Query, settings: &Settings) -> Result<LogicalPlan> {
        Planner { relations: self, settings }.plan(query, &[])
    }

    /// The objects that have been planned over, directly or through views.
    pub(crate) fn into_read(self) -> BTreeSet<Uuid> {
        self.read.into_inner()
    }

    pub(crate) fn relation(&self, name: &Name, settings: &Settings) -> Result<LogicalPlan> {
        if name.schema == system_tables::SCHEMA {
            return system_tables::plan(self.engine, self.objects, &name.name, settings);
        }
        if matches!(name.schema.as_str(), "pg_catalog" | "information_schema") {
            let error = SqlState::UndefinedTable
                .error(format!("table \"{name}\" does not exist: Hopgate has no {}", name.schema));
            return Err(error.with_hint("Use SHOW TABLES, SHOW PROJECTIONS and DESCRIBE, or read sys.tables."));
        }
        let target = self.target.filter(|_| name.name == WRITE_TARGET);
        let object = self.objects.require(target.unwrap_or(name), None)?;
        self.read.borrow_mut().insert(object.id);
        match (self.objects.opened(object)?, &object.body) {
            (Opened::Table(table), _) => {
                let schema = in_zone(&table.schema, &settings.zone);
                let schema = if target.is_some() { NumberedScan::schema_of(&schema) } else { schema };
                table.definition.plan(Source { table: object.id, schema, via: None }.scan(&object.name)?, settings)
            }
            (Opened::View(query), Body::View(view)) => {
                self.views.set(self.views.get() + 1);
                if self.views.get() > MOST_VIEWS {
                    return Err(SqlState::ProgramLimitExceeded
                        .error(format!("the statement reads more than {MOST_VIEWS} views")));
                }
                self.plan(query, &Settings::of_definition(&view.default_schema, settings.zone.clone()))
            }
            (Opened::Projection(projection), _) => shown_in_zone(projection.definition.plan_via(object.id)?, settings),
            (Opened::View(_), _) => Err(hopgate_sql::SqlError::internal("something else was opened as a view")),
        }
    }
}

impl Relations for Scope<'_> {
    fn plan(&self, name: &Name, settings: &Settings) -> Result<LogicalPlan> {
        self.relation(name, settings)
    }
}

/// A projection computes in its own zone, but its instants are shown in the reader's.
fn shown_in_zone(plan: LogicalPlan, settings: &Settings) -> Result<LogicalPlan> {
    let shown = in_zone(plan.schema().inner(), &settings.zone);
    let columns = plan.schema().columns().into_iter().zip(shown.fields()).zip(plan.schema().fields());
    let columns = columns.map(|((column, shown), own)| match shown.data_type() == own.data_type() {
        true => Expr::Column(column),
        false => cast(Expr::Column(column), shown.data_type().clone()).alias(own.name()),
    });
    let columns: Vec<_> = columns.collect();
    Ok(LogicalPlanBuilder::new(plan).project(columns)?.build()?)
}
