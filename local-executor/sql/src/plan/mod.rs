//! From a parsed query to a logical plan over the catalog's tables. Start with [`Planner`].
//!
//! `bind` resolves names and clauses, `typing` resolves types and functions, `apply` plans subqueries, and `table`
//! gives a table's definition its meaning.

mod apply;
mod as_of;
mod bind;
mod declared_types;
mod defaults;
mod materialize;
mod renamed_columns;
mod table;
mod typing;

use datafusion::arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlan};
use hopgate_types::time::Nanos;
use hopgate_types::{Dialect, PartialName, Result, SqlError};

pub(crate) use apply::{Apply, ApplyPlanner, has_subquery, lift_deferred};
pub use as_of::AsOfJoin;
pub(crate) use declared_types::{DEEPEST_TYPE, arrow_type, spelling, stored_type, too_deep};
pub use defaults::counting;
pub(crate) use materialize::{MaterializePlanner, materialized};
pub use table::{depends_on_zone, is_repeatable};
pub(crate) use typing::{Typed, Typer, no_such_function};

use crate::{Query, Settings, TableHint, UserFunction};
use bind::Binder;

/// Where a query's tables, views, projections and functions come from.
pub trait Relations {
    /// The plan that gives the rows of `name`, for a connection with these settings.
    fn plan(&self, name: &PartialName, settings: &Settings) -> Result<LogicalPlan>;

    /// Like [`Self::plan`], for the rows as they were at a past time.
    fn plan_at(&self, name: &PartialName, _time: Nanos, settings: &Settings) -> Result<LogicalPlan> {
        self.plan(name, settings).and(Err(SqlError::unsupported("FOR SYSTEM_TIME AS OF in this place")))
    }

    /// Like [`Self::plan`], with some of the table's options changed.
    fn plan_hinted(&self, _: &TableHint, _: &Settings) -> Result<LogicalPlan> {
        Err(SqlError::unsupported("a table's options in this place"))
    }

    /// The function of this name from CREATE FUNCTION, as this connection calls it.
    fn function(&self, _: &PartialName, _: &Settings) -> Result<Option<UserFunction>> {
        Ok(None)
    }

    /// The default of a column of the table that is written, in the column's type.
    fn default_of(&self, _column: &Field, _: &Settings) -> Result<Option<Expr>> {
        Ok(None)
    }

    /// Whether the tables are read as streams.
    fn is_stream(&self) -> bool {
        false
    }
}

/// Plans queries for one connection at one moment.
pub struct Planner<'a> {
    pub relations: &'a dyn Relations,
    pub settings: &'a Settings,
}

impl Planner<'_> {
    /// Plans a query whose parameters have these types, as far as they are known.
    pub fn plan(&self, query: &Query, parameters: &[Option<DataType>]) -> Result<LogicalPlan> {
        self.plan_for(query, parameters, None)
    }

    /// Like [`Self::plan`], for rows written to `columns`: each value in VALUES is read as its column's type.
    pub fn plan_for(
        &self,
        query: &Query,
        parameters: &[Option<DataType>],
        columns: Option<&SchemaRef>,
    ) -> Result<LogicalPlan> {
        Binder::of_query(self, query, parameters).statement(&query.ast, columns)
    }

    /// Plans the changes of a MERGE to a table with these `columns`. For an INSERT that has become one, `proposed` has
    /// its rows.
    pub fn plan_merge(
        &self,
        (query, merge): (&Query, &crate::Merge),
        proposed: Option<LogicalPlan>,
        parameters: &[Option<DataType>],
        columns: &SchemaRef,
    ) -> Result<LogicalPlan> {
        Binder::of_query(self, query, parameters).merge((&query.ast, merge), proposed, columns)
    }

    pub(crate) fn expression(&self, sql: &str, dialect: Dialect, schema: &DFSchema) -> Result<Typed> {
        Binder::new(self, dialect, &[]).standalone(&crate::parse::parse_expression(sql)?, schema)
    }
}

/// The cast of a value that is written to a column.
pub fn assign(value: Expr, from: &DataType, column: &Field, dialect: Dialect, settings: &Settings) -> Result<Expr> {
    let typer = Typer::new(dialect, settings);
    Ok(typer.assign(Typed::new(value, from.clone()), column)?.expr)
}
