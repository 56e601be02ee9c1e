//! FROM: its tables, subqueries and functions, and the names of their columns.

use datafusion::sql::sqlparser::ast::{self, BinaryOperator, JoinConstraint, JoinOperator as Join, TableFactor};
use hopgate_sql::folded;
use hopgate_types::{Result, SqlError, SqlState};

use super::calls::arguments;
use super::joins::NestedLoop;
use super::{BoundRelation, CatalogBinder, CatalogExpr, CatalogScope, NamedColumn, UsedRegisters, last_parts};
use crate::run::IndexedRows;
use crate::value::{CatalogValue, unsupported};
use crate::{Scalar, tables};

type FromItem<'a> = (NestedLoop<'a>, Vec<NamedColumn<'a>>);

impl<'a> CatalogBinder<'a> {
    pub(super) fn from(&self, list: &[ast::TableWithJoins], scope: &CatalogScope<'_, 'a>) -> Result<FromItem<'a>> {
        let one_row = BoundRelation::new(Vec::new(), UsedRegisters::new(), || Ok(IndexedRows::new(vec![[].into()])));
        let (mut all, mut columns) = (NestedLoop::scan(self.register(), one_row), Vec::new());
        for item in list {
            let (next, more) = self.joined(item, &CatalogScope { columns: &columns, ..scope.inner() })?;
            all = NestedLoop::join(all, next, false, Vec::new());
            columns.extend(more);
        }
        Ok((all, columns))
    }

    /// The parts of a condition that AND joins.
    pub(super) fn conjuncts(&self, sql: &ast::Expr, scope: &CatalogScope<'_, 'a>) -> Result<Vec<CatalogExpr<'a>>> {
        match sql {
            ast::Expr::Nested(inner) => self.conjuncts(inner, scope),
            ast::Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                let mut parts = self.conjuncts(left, scope)?;
                parts.extend(self.conjuncts(right, scope)?);
                Ok(parts)
            }
            other => Ok(vec![self.condition(other, scope)?]),
        }
    }

    fn joined(&self, item: &ast::TableWithJoins, scope: &CatalogScope<'_, 'a>) -> Result<FromItem<'a>> {
        let (mut all, mut columns) = self.factor(&item.relation, scope)?;
        for join in &item.joins {
            let (constraint, is_outer, is_right) = match &join.join_operator {
                Join::Join(on) | Join::Inner(on) | Join::CrossJoin(on) => (on, false, false),
                Join::Left(on) | Join::LeftOuter(on) => (on, true, false),
                Join::Right(on) | Join::RightOuter(on) => (on, true, true),
                _ => return Err(unsupported("this kind of join")),
            };
            let before = CatalogScope { columns: if is_right { &[] } else { &columns }, ..scope.inner() };
            let ((next, more), split) = (self.factor(&join.relation, &before)?, columns.len());
            columns.extend(more);
            let conditions = match constraint {
                JoinConstraint::None => Vec::new(),
                JoinConstraint::On(on) => self.conjuncts(on, &CatalogScope { columns: &columns, ..scope.inner() })?,
                JoinConstraint::Using(names) if !is_right => self.using(names, &mut columns, split)?,
                _ => return Err(unsupported("this kind of join")),
            };
            let (first, second) = if is_right { (next, all) } else { (all, next) };
            all = NestedLoop::join(first, second, is_outer, conditions);
        }
        Ok((all, columns))
    }

    /// Equates the columns of these names before and after `split`, and puts them first, once.
    fn using(
        &self,
        names: &[ast::ObjectName],
        columns: &mut Vec<NamedColumn<'a>>,
        split: usize,
    ) -> Result<Vec<CatalogExpr<'a>>> {
        let (mut conditions, mut merged) = (Vec::new(), Vec::new());
        for (_, name) in names.iter().map(last_parts) {
            let (left, right) = columns.split_at_mut(split);
            let [left, right] = [left, right].map(|side| side.iter_mut().find(|it| it.name == name && !it.is_merged));
            let (left, right) = left.zip(right).ok_or_else(|| {
                SqlState::UndefinedColumn.error(format!("column \"{name}\" of USING is not on both sides"))
            })?;
            merged.push(NamedColumn { table: String::new(), ..left.clone() });
            (left.is_merged, right.is_merged) = (true, true);
            conditions.push(self.binary("=", left.expr.clone(), right.expr.clone())?);
        }
        columns.splice(..0, merged);
        Ok(conditions)
    }

    fn factor(&self, factor: &TableFactor, scope: &CatalogScope<'_, 'a>) -> Result<FromItem<'a>> {
        let function = |name: String, args: Vec<&ast::Expr>, is_numbered: bool, alias: &Option<ast::TableAlias>| {
            let column = alias.as_ref().map_or(name.clone(), |alias| folded(&alias.name));
            Ok::<_, SqlError>((self.set(&name, column, self.exprs(args, scope)?, is_numbered)?, name))
        };
        let ((relation, name), alias) = match factor {
            TableFactor::NestedJoin { table_with_joins, alias } => {
                let (all, mut columns) = self.joined(table_with_joins, scope)?;
                if let Some(alias) = alias {
                    columns.retain(|column| !column.is_merged);
                    columns.iter_mut().for_each(|column| column.table = folded(&alias.name));
                }
                return Ok((all, columns));
            }
            TableFactor::Table { name, alias, args: None, version: None, sample: None, .. } => {
                ((self.table(name, scope)?, last_parts(name).1), alias)
            }
            TableFactor::Table {
                name,
                alias,
                args: Some(ast::TableFunctionArgs { args, .. }),
                with_ordinality,
                ..
            }
            | TableFactor::Function { name, alias, args, with_ordinality, .. } => {
                (function(last_parts(name).1, arguments(args)?, *with_ordinality, alias)?, alias)
            }
            TableFactor::UNNEST { alias, array_exprs, with_offset: false, with_ordinality, .. } => {
                (function("unnest".into(), array_exprs.iter().collect(), *with_ordinality, alias)?, alias)
            }
            TableFactor::Derived { subquery, alias, sample: None, .. } => {
                ((self.query(subquery, scope)?, String::new()), alias)
            }
            other => return Err(unsupported(other)),
        };
        let (relation, register) = (relation.renamed(alias.as_ref()), self.register());
        let table = alias.as_ref().map_or(name, |alias| folded(&alias.name));
        let columns = relation.columns.iter().enumerate().map(|(index, (name, kind))| {
            let kind = if kind.scalar == Scalar::Unknown { kind.sent() } else { *kind };
            NamedColumn {
                table: table.clone(),
                name: name.clone(),
                expr: CatalogExpr::column(kind, &register, index),
                is_merged: false,
            }
        });
        let columns = columns.collect();
        Ok((NestedLoop::scan(register, relation), columns))
    }

    fn table(&self, name: &ast::ObjectName, scope: &CatalogScope<'_, 'a>) -> Result<BoundRelation<'a>> {
        let (schema, table) = last_parts(name);
        let mut own = scope.levels().flat_map(|level| level.with.iter().rev());
        if let Some((_, relation)) = own.find(|(name, _)| schema.is_none() && *name == table) {
            return Ok(relation.clone());
        }
        let known = tables::all().iter().map(|catalog| catalog.name);
        let missing =
            || SqlState::UndefinedTable.error(format!("table \"{name}\" does not exist")).suggesting(&table, known);
        self.catalog(tables::find(schema.as_deref(), &table).ok_or_else(missing)?)
    }

    /// Binds a function in FROM, whose values become rows.
    fn set(
        &self,
        function: &str,
        column: String,
        args: Vec<CatalogExpr<'a>>,
        is_numbered: bool,
    ) -> Result<BoundRelation<'a>> {
        let (run, mut columns) = (self.run, Vec::new());
        let values = match self.set_function(function, &args)? {
            Some(values) => values,
            None => {
                let value = self.function(function, args)?;
                columns.push((column.clone(), value.kind));
                CatalogExpr::over(value.kind, vec![value], |it| it.iter().map(CatalogExpr::get).collect())
            }
        };
        let is_record = values.kind.scalar == Scalar::Record;
        match function {
            "pg_get_keywords" => columns.push(("word".into(), Scalar::Text.into())),
            _ if is_record => columns.extend(["x", "n"].map(|name| (name.into(), Scalar::Int4.into()))),
            _ if columns.is_empty() => columns.push((column, values.kind.scalar.into())),
            _ => {}
        }
        columns.extend(is_numbered.then(|| ("ordinality".into(), Scalar::Int8.into())));
        Ok(BoundRelation::new(columns, values.uses.clone(), move || {
            let values = values.get()?;
            let rows = values.items().iter().zip(1_i64..).map(|(value, number)| {
                let fields = if is_record { value.items() } else { std::slice::from_ref(value) };
                run.row(fields.iter().cloned().chain(is_numbered.then(|| CatalogValue::from(number))).map(Ok))
            });
            rows.collect::<Result<_>>().map(IndexedRows::new)
        }))
    }
}

impl BoundRelation<'_> {
    /// Renames the first columns as `alias` says.
    pub(super) fn renamed(mut self, alias: Option<&ast::TableAlias>) -> Self {
        for ((name, _), given) in self.columns.iter_mut().zip(alias.into_iter().flat_map(|alias| &alias.columns)) {
            *name = folded(&given.name);
        }
        self
    }
}
