//! Binds a query: WITH, its body, ORDER BY and LIMIT, and VALUES.

use crate::parse::is_default;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion::common::{DFSchema, TableReference};
use datafusion::logical_expr::{Expr, Limit, LogicalPlan, LogicalPlanBuilder, Union, Values};
use datafusion::sql::sqlparser::ast::{self, SetExpr};
use hopgate_exec::constant;
use hopgate_types::{Result, SqlError, SqlState, marked, without_marks};

use super::aggregates::CallClauses;
use super::scope::Scope;
use super::select::{SelectColumn, check_plain};
use super::{Binder, columns_of, refuse_any, syntax_error};
use crate::folded;
use crate::functions::library;
use crate::plan::apply::{has_subquery, is_correlated, lift, project};
use crate::plan::materialize::{is_volatile, materialized};
use crate::plan::typing::Typed;

/// Where a query's rows go.
#[derive(Clone, Copy, Default)]
pub(super) struct QueryDestination<'a> {
    /// The columns that the rows are written to, if any.
    pub(super) columns: Option<&'a SchemaRef>,
    pub(super) is_outermost: bool,
}

impl Binder<'_> {
    pub(super) fn query(&mut self, query: &ast::Query, to: QueryDestination<'_>) -> Result<LogicalPlan> {
        refuse_any([
            (!query.locks.is_empty() || query.for_clause.is_some(), "a FOR clause after a query"),
            (query.settings.is_some() || query.format_clause.is_some(), "SETTINGS or FORMAT after a query"),
            (!query.pipe_operators.is_empty(), "a pipe"),
        ])?;
        let before = self.named_queries.len();
        self.name_queries(query)?;
        let rows = self.sorted_body(query, to).and_then(|rows| self.limit(rows, query.limit_clause.as_ref()));
        self.named_queries.truncate(before);
        rows
    }

    /// Binds the subqueries of WITH, and brings their names into scope.
    pub(super) fn name_queries(&mut self, query: &ast::Query) -> Result<()> {
        let before = self.named_queries.len();
        for named in query.with.iter().flat_map(|with| &with.cte_tables) {
            let name = folded(&named.alias.name);
            if self.named_queries[before..].iter().any(|(own, _)| *own == name) {
                return Err(SqlState::DuplicateTable.error(format!("WITH names \"{name}\" more than once")));
            }
            let may_recurse = query.with.as_ref().is_some_and(|with| with.recursive);
            let rows = match may_recurse.then(|| self.recursive(named)).transpose()?.flatten() {
                Some(rows) => rows,
                None => self.query(&named.query, QueryDestination::default())?,
            };
            let is_once = self.typer.is_postgres() && !self.is_stream() && is_volatile(&rows)?;
            refuse_any([(
                is_once && is_correlated(&rows)?,
                "a volatile function in a WITH that reads an outer query",
            )])?;
            self.named_queries.push((name, renamed(if is_once { materialized(rows) } else { rows }, &named.alias)?));
        }
        Ok(())
    }

    fn sorted_body(&mut self, query: &ast::Query, to: QueryDestination<'_>) -> Result<LogicalPlan> {
        let order = match &query.order_by {
            // A stream has no order that a query around it could keep.
            Some(_)
                if self.is_stream()
                    && !to.is_outermost
                    && query.limit_clause.is_none()
                    && !has_distinct_on(&query.body) =>
            {
                &[][..]
            }
            Some(ast::OrderBy { kind: ast::OrderByKind::Expressions(keys), interpolate: None }) => keys,
            Some(_) => return Err(SqlError::unsupported("this form of ORDER BY")),
            None => &[],
        };
        if let SetExpr::Select(select) = query.body.as_ref() {
            return self.select(select, order);
        }
        let rows = self.body(&query.body, to)?;
        if order.is_empty() {
            return Ok(rows);
        }
        let mut scope = Scope::of(rows.schema(), None);
        let items: Vec<_> =
            scope.columns.iter().map(|it| SelectColumn { name: it.name.clone(), value: it.value.clone() }).collect();
        let mut keys: Vec<_> =
            self.within(&mut scope, |binder| order.iter().map(|key| binder.order_key(&key.expr, &items)).collect())?;
        keys.iter().try_for_each(|key| check_plain(&key.expr, "this ORDER BY"))?;
        let rows = lift(rows, &mut keys.iter_mut().map(|key| &mut key.expr).collect::<Vec<_>>(), self.lifting())?;
        self.finish(rows, items, (keys, order), false, Vec::new())
    }

    pub(super) fn body(&mut self, body: &SetExpr, to: QueryDestination<'_>) -> Result<LogicalPlan> {
        match body {
            SetExpr::Select(select) => self.select(select, &[]),
            SetExpr::Query(query) => self.query(query, to),
            SetExpr::Values(values) => self.within(&mut Scope::default(), |binder| binder.values(values, to.columns)),
            SetExpr::SetOperation { .. } => self.set_operation(body),
            _ => Err(SqlError::unsupported("a statement other than SELECT within a query")),
        }
    }

    fn limit(&mut self, rows: LogicalPlan, clause: Option<&ast::LimitClause>) -> Result<LogicalPlan> {
        let (fetch, skip) = match clause {
            None | Some(ast::LimitClause::LimitOffset { limit: None, offset: None, .. }) => return Ok(rows),
            Some(ast::LimitClause::LimitOffset { limit, offset, limit_by }) if limit_by.is_empty() => {
                (limit.as_ref(), offset.as_ref().map(|it| &it.value))
            }
            Some(_) => return Err(SqlError::unsupported("this form of LIMIT")),
        };
        let mut count = |given: Option<&ast::Expr>, name: &str| -> Result<Option<Box<Expr>>> {
            let Some(given) = given else { return Ok(None) };
            let count = self.within(&mut Scope::default(), |binder| binder.expression(given))?;
            let count = self.typer.cast(count, &DataType::Int64)?.expr;
            refuse_any([(has_subquery(&count)? || count.contains_outer(), &format!("{name} that is no constant"))])?;
            match constant(&count)? {
                Some(datafusion::common::ScalarValue::Int64(Some(..0))) => {
                    Err(SqlState::InvalidParameterValue.error(format!("{name} cannot be negative")))
                }
                known => Ok(Some(Box::new(known.map_or(count, datafusion::logical_expr::lit)))),
            }
        };
        Ok(LogicalPlan::Limit(Limit {
            fetch: count(fetch, "LIMIT")?.filter(|it| !it.as_literal().is_some_and(|it| it.is_null())),
            skip: count(skip, "OFFSET")?,
            input: Arc::new(rows),
        }))
    }

    /// Binds a value that is written to a column, where DEFAULT may stand for it.
    pub(super) fn value_for(&mut self, value: &ast::Expr, column: &Field) -> Result<Typed> {
        if is_default(value) { self.default_for(column) } else { self.expression(value) }
    }

    pub(super) fn default_for(&self, column: &Field) -> Result<Typed> {
        match self.planner.relations.default_of(column, self.planner.settings)? {
            Some(default) => Ok(Typed::new(default, column.data_type().clone())),
            None => Typed::null(column.data_type()),
        }
    }

    fn values(&mut self, values: &ast::Values, targets: Option<&SchemaRef>) -> Result<LogicalPlan> {
        let given = values.rows.first().map_or(0, |row| row.len());
        // In Postgres the last columns may be left to their defaults.
        let width =
            targets.map(|it| it.fields().len()).filter(|it| *it < given || !self.typer.is_postgres()).unwrap_or(given);
        let mut columns = vec![Vec::with_capacity(values.rows.len()); width];
        for row in &values.rows {
            if row.len() != width || width == 0 {
                return Err(syntax_error(match targets {
                    Some(_) => format!("INSERT has {} values in a row for {width} columns", row.len()),
                    None => "the rows of VALUES must have the same number of values".into(),
                }));
            }
            for (place, value) in row.iter().enumerate() {
                let value = match targets {
                    Some(targets) => self.value_for(value, targets.field(place))?,
                    None => self.expression(value)?,
                };
                check_plain(&value.expr, "VALUES")?;
                columns[place].push(match targets {
                    Some(targets) => self.typer.assign(value, targets.field(place))?,
                    None => value,
                });
            }
        }
        let (mut fields, mut rows) = (Vec::new(), vec![Vec::with_capacity(width); values.rows.len()]);
        for (place, column) in columns.into_iter().enumerate() {
            let column = if targets.is_some() { column } else { self.typer.unify(column)? };
            let data_type = column.first().map_or(DataType::Null, |value| value.data_type.clone());
            fields
                .push((None::<TableReference>, Arc::new(Field::new(format!("column{}", place + 1), data_type, true))));
            rows.iter_mut().zip(column).for_each(|(row, value)| row.push(value.expr));
        }
        let needs_plan = |value: &Expr| Ok::<_, SqlError>(value.contains_outer() || has_subquery(value)?);
        if !rows.iter().flatten().try_fold(false, |any, value| needs_plan(value).map(|own| any || own))? {
            return Ok(LogicalPlan::Values(Values {
                schema: Arc::new(DFSchema::new_with_metadata(fields, Default::default())?),
                values: rows,
            }));
        }
        let one = |mut row: Vec<Expr>| {
            let input = lift(
                LogicalPlanBuilder::empty(true).build()?,
                &mut row.iter_mut().collect::<Vec<_>>(),
                self.lifting(),
            )?;
            project(input, row.into_iter().zip(&fields).map(|(value, (_, field))| value.alias(field.name())))
                .map(Arc::new)
        };
        let mut each = rows.into_iter().map(one).collect::<Result<Vec<_>>>()?;
        Ok(if each.len() == 1 {
            Arc::unwrap_or_clone(each.remove(0))
        } else {
            LogicalPlan::Union(Union::try_new_with_loose_types(each)?)
        })
    }

    /// One row with the values of a query's only column as an array, in the query's order.
    pub(super) fn collect_rows(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        let Ok([value]) = <[Typed; 1]>::try_from(columns_of(&rows)) else {
            return Err(syntax_error("the subquery of ARRAY must have one column"));
        };
        let (rows, order) = crate::plan::apply::with_sort_keys(rows)?;
        let array =
            CallClauses { order, ..CallClauses::NONE }.call(&self.typer, library::aggregate("array_agg")?, &[value])?;
        let array = array.ok_or_else(|| SqlError::unsupported("an ARRAY of these values"))?.expr.alias(marked("array"));
        Ok(LogicalPlanBuilder::new(rows).aggregate(Vec::<Expr>::new(), [array])?.build()?)
    }
}

fn has_distinct_on(body: &SetExpr) -> bool {
    matches!(body, SetExpr::Select(select) if matches!(select.distinct, Some(ast::Distinct::On(_))))
}

/// The same rows, with the names that an alias gives to their first columns.
pub(super) fn renamed(rows: LogicalPlan, alias: &ast::TableAlias) -> Result<LogicalPlan> {
    let (given, columns) = (&alias.columns, rows.schema().columns());
    if given.is_empty() {
        return Ok(rows);
    } else if given.len() > columns.len() {
        let (name, counts) = (folded(&alias.name), (columns.len(), given.len()));
        return Err(syntax_error(format!("\"{name}\" has {} columns, and {} are named", counts.0, counts.1)));
    }
    let mut taken = std::collections::HashSet::new();
    let named = columns.into_iter().enumerate().map(|(place, column)| {
        let name = given.get(place).map_or_else(|| without_marks(&column.name), |it| folded(&it.name));
        super::select::named_as(Expr::Column(column), &name, &mut taken)
    });
    project(rows, named.collect::<Vec<_>>())
}
