//! The binder: from a parsed query to a logical plan in which every name, type and spelling is resolved.
//! Start with `queries.rs`, and then `select.rs`.
//!
//! DataFusion tells columns apart by their names, and SQL by where they come from. So each table and each computed
//! value gets a name that nothing else in the plan has, and [`Scope`] maps what users write to those.

mod aggregates;
mod casts;
mod collecting;
mod expressions;
mod from;
mod functions;
mod gaps;
mod grouping;
mod joins;
mod literals;
mod merge;
mod over;
mod predicates;
mod queries;
mod recursion;
mod scope;
mod select;
mod set_operations;
mod table_functions;
mod windows;

use std::collections::HashSet;

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::sqlparser::ast;
use hopgate_types::{Dialect, Result, SqlError, SqlState};

use super::Planner;
use super::typing::{Typed, Typer};
use crate::{Query, TableHint};
use scope::Scope;

/// The state for binding one statement. Each submodule adds the methods for one kind of clause.
pub(crate) struct Binder<'a> {
    planner: &'a Planner<'a>,
    typer: Typer,
    parameters: &'a [Option<DataType>],
    table_hints: &'a [TableHint],
    /// The scopes in which a name is looked for, the innermost last.
    scopes: Vec<Scope>,
    /// The WITH queries that are in scope, the innermost last.
    named_queries: Vec<(String, LogicalPlan)>,
    /// The qualifiers that tables have been given.
    qualifiers: HashSet<String>,
    /// The number of plan nodes that references to WITH queries have copied.
    copied_nodes: usize,
}

/// Rows, and the names by which a query may read them.
struct Relation {
    plan: LogicalPlan,
    scope: Scope,
}

impl<'a> Binder<'a> {
    pub(crate) fn new(planner: &'a Planner<'a>, dialect: Dialect, parameters: &'a [Option<DataType>]) -> Self {
        let typer = Typer::new(dialect, planner.settings);
        let (scopes, named_queries, qualifiers, copied_nodes) = Default::default();
        Self { planner, typer, parameters, table_hints: &[], scopes, named_queries, qualifiers, copied_nodes }
    }

    pub(crate) fn of_query(planner: &'a Planner<'a>, query: &'a Query, parameters: &'a [Option<DataType>]) -> Self {
        Self { table_hints: &query.hints.tables, ..Self::new(planner, planner.settings.dialect_of(query), parameters) }
    }

    /// Binds a whole query. If its rows are written to `columns`, each value of VALUES is read as its column's type.
    pub(crate) fn statement(mut self, query: &ast::Query, columns: Option<&SchemaRef>) -> Result<LogicalPlan> {
        self.query(query, queries::QueryDestination { columns, is_outermost: true })
    }

    /// An expression over the columns of one row.
    pub(crate) fn standalone(mut self, expr: &ast::Expr, schema: &DFSchema) -> Result<Typed> {
        self.unsettled(expr, schema).and_then(|value| self.typer.settled(value))
    }

    /// Like [`Self::standalone`], but NULL has no type yet.
    pub(crate) fn unsettled(&mut self, expr: &ast::Expr, schema: &DFSchema) -> Result<Typed> {
        self.within(&mut Scope::of(schema, None), |binder| binder.expression(expr))
    }

    fn is_stream(&self) -> bool {
        self.planner.relations.is_stream()
    }

    /// Binds something with `scope` as the innermost one.
    fn within<T>(&mut self, scope: &mut Scope, bind: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.scopes.push(std::mem::take(scope));
        let bound = bind(self);
        *scope = self.scopes.pop().unwrap_or_default();
        bound
    }

    /// Binds something that may not read the tables before it in FROM.
    fn without_siblings<T>(&mut self, bind: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let first = self.scopes.iter().rposition(|scope| !scope.is_sibling).map_or(0, |last| last + 1);
        let siblings = self.scopes.split_off(first);
        let bound = bind(self);
        self.scopes.extend(siblings);
        bound
    }
}

impl Typer {
    /// Binds an expression of Postgres's SQL, in which `args` are `a`, `b`, `c` and so on.
    pub(crate) fn sql(&self, sql: &str, args: &[Typed]) -> Result<Typed> {
        let planner = Planner { relations: &super::table::NoRelations, settings: &crate::Settings::default() };
        let mut binder =
            Binder { typer: self.under(Dialect::Postgres), ..Binder::new(&planner, Dialect::Postgres, &[]) };
        let columns = args.iter().zip('a'..).map(|(value, name)| scope::ScopeColumn {
            table: None,
            name: name.into(),
            value: value.clone(),
            is_merged: false,
        });
        let (mut scope, expr) =
            (Scope { columns: columns.collect(), ..Scope::default() }, crate::parse::parse_expression(sql)?);
        binder.within(&mut scope, |binder| binder.expression(&expr))
    }
}

fn columns_of(plan: &LogicalPlan) -> Vec<Typed> {
    let columns = plan.schema().iter();
    columns.map(|(table, field)| Typed::new(Expr::from((table, field)), field.data_type().clone())).collect()
}

fn syntax_error(message: impl Into<String>) -> SqlError {
    SqlState::SyntaxError.error(message)
}

/// Fails, naming the clause, on the first of these clauses that is present.
fn refuse_any<const N: usize>(clauses: [(bool, &str); N]) -> Result<()> {
    clauses.into_iter().find(|(is_there, _)| *is_there).map_or(Ok(()), |(_, name)| Err(SqlError::unsupported(name)))
}
