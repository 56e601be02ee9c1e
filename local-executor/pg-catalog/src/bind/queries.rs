//! Binds whole queries: WITH, VALUES, set operations and LIMIT.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use datafusion::sql::sqlparser::ast::{self, LimitClause, OrderByKind, SetExpr, SetOperator, SetQuantifier};
use hopgate_sql::folded;
use hopgate_types::{Result, SqlState};

use super::casts::{common_type, convert};
use super::{BoundRelation, CatalogBinder, CatalogExpr, CatalogScope, UsedRegisters, uses_of};
use crate::run::{CatalogRow, IndexedRows};
use crate::value::unsupported;
use crate::{PgType, Scalar};

impl<'a> CatalogBinder<'a> {
    pub(super) fn query(&self, query: &ast::Query, scope: &CatalogScope<'_, 'a>) -> Result<BoundRelation<'a>> {
        if !query.locks.is_empty() || query.fetch.is_some() {
            return Err(unsupported("FOR or FETCH"));
        }
        let mut with = Vec::new();
        for (table, is_recursive) in
            query.with.iter().flat_map(|it| it.cte_tables.iter().map(|table| (table, it.recursive)))
        {
            let scope = CatalogScope { with: &with, ..scope.inner() };
            let recursive = if is_recursive { self.recursive(table, &scope)? } else { None };
            let relation = recursive.map_or_else(|| self.query(&table.query, &scope), Ok)?;
            with.push((folded(&table.alias.name), relation.renamed(Some(&table.alias))));
        }
        let scope = CatalogScope { with: &with, ..scope.inner() };
        let order = match query.order_by.as_ref().map(|order| &order.kind) {
            Some(OrderByKind::Expressions(order)) => order.as_slice(),
            Some(OrderByKind::All(_)) => return Err(unsupported("ORDER BY ALL")),
            None => &[],
        };
        let relation = match query.body.as_ref() {
            SetExpr::Select(select) => self.select(select, order, &scope)?,
            body if order.is_empty() => self.body(body, &scope)?,
            body => self.sorted(self.body(body, &scope)?, order)?,
        };
        let bounds = match &query.limit_clause {
            None => return Ok(relation),
            Some(LimitClause::LimitOffset { limit, offset, .. }) => {
                [offset.as_ref().map(|it| &it.value), limit.as_ref()]
            }
            Some(LimitClause::OffsetCommaLimit { offset, limit }) => [Some(offset), Some(limit)],
        };
        let bound = |sql: Option<&ast::Expr>| match sql {
            Some(sql) => self.coerce(self.expr(sql, &scope)?, Scalar::Int8),
            None => Ok(CatalogExpr::constant(Scalar::Int8, None::<i64>.into())),
        };
        let (offset, limit) = (bound(bounds[0])?, bound(bounds[1])?);
        let count = |bound: &CatalogExpr<'_>, otherwise: usize| match bound.get()? {
            none if none.is_null() => Ok(otherwise),
            count => usize::try_from(count.int())
                .map_err(|_| SqlState::DataException.error("LIMIT and OFFSET cannot be negative")),
        };
        Ok(BoundRelation::new(relation.columns, &relation.uses | &uses_of([&offset, &limit]), move || {
            let table = (relation.rows)()?;
            Ok(IndexedRows::new(
                table.rows.iter().skip(count(&offset, 0)?).take(count(&limit, usize::MAX)?).cloned().collect(),
            ))
        }))
    }

    fn body(&self, body: &SetExpr, scope: &CatalogScope<'_, 'a>) -> Result<BoundRelation<'a>> {
        match body {
            SetExpr::Select(select) => self.select(select, &[], scope),
            SetExpr::Query(query) => self.query(query, scope),
            SetExpr::Values(values) => self.values(values, scope),
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                let (op, keeps_all) = (*op, *set_quantifier == SetQuantifier::All);
                if keeps_all && op != SetOperator::Union {
                    return Err(unsupported(format!("{op} ALL")));
                }
                let [left, right] = self.alike(self.body(left, scope)?, self.body(right, scope)?)?;
                Ok(BoundRelation::new(left.columns, &left.uses | &right.uses, move || {
                    let (left, right) = ((left.rows)()?, (right.rows)()?);
                    let (others, mut seen): (HashSet<_>, _) = (right.rows.iter().collect(), HashSet::new());
                    let rows = left.rows.iter().chain(right.rows.iter().filter(|_| op == SetOperator::Union));
                    let rows = rows.filter(|row| {
                        op == SetOperator::Union || others.contains(row) == (op == SetOperator::Intersect)
                    });
                    Ok(IndexedRows::new(rows.filter(|row| keeps_all || seen.insert(*row)).cloned().collect()))
                }))
            }
            _ => Err(unsupported("a statement other than SELECT")),
        }
    }

    fn values(&self, values: &ast::Values, scope: &CatalogScope<'_, 'a>) -> Result<BoundRelation<'a>> {
        let (run, width) = (self.run, values.rows.first().map_or(0, |row| row.len()));
        if values.rows.iter().any(|row| row.len() != width) {
            return Err(SqlState::SyntaxError.error("the rows of VALUES must have the same length"));
        }
        let column = |index: usize| self.unify(self.exprs(values.rows.iter().map(|row| &row[index]), scope)?);
        let (kinds, cells): (Vec<_>, Vec<_>) = (0..width).map(column).collect::<Result<_>>()?;
        let (columns, height) =
            (kinds.into_iter().zip(1..).map(|(kind, n)| (format!("column{n}"), kind)), values.rows.len());
        Ok(BoundRelation::new(columns.collect(), uses_of(cells.iter().flatten()), move || {
            let rows = (0..height).map(|row| run.row(cells.iter().map(|column| column[row].get())));
            rows.collect::<Result<_>>().map(IndexedRows::new)
        }))
    }

    /// Casts two relations to common column types, with the first one's column names.
    fn alike(&self, left: BoundRelation<'a>, right: BoundRelation<'a>) -> Result<[BoundRelation<'a>; 2]> {
        if left.columns.len() != right.columns.len() {
            return Err(SqlState::SyntaxError.error("the two sides of a UNION must have the same number of columns"));
        }
        let pairs = left.columns.iter().zip(&right.columns);
        let columns = pairs.map(|((name, a), (_, b))| Ok((name.clone(), common_type([*a, *b])?)));
        let (run, columns): (_, Vec<(String, PgType)>) = (self.run, columns.collect::<Result<_>>()?);
        Ok([left, right].map(|side| {
            let casts: Vec<_> = side.columns.iter().zip(&columns).map(|((_, from), (_, to))| (*from, *to)).collect();
            BoundRelation::new(columns.clone(), side.uses, move || {
                let cast = |row: &CatalogRow| {
                    run.row(row.iter().zip(&casts).map(|(value, (from, to))| convert(run, value, *from, *to)))
                };
                (side.rows)()?.rows.iter().map(cast).collect::<Result<_>>().map(IndexedRows::new)
            })
        }))
    }

    /// Binds a recursive `first UNION next`, where `next` reads the rows last added. `None` if it is not of that form.
    fn recursive(&self, table: &ast::Cte, scope: &CatalogScope<'_, 'a>) -> Result<Option<BoundRelation<'a>>> {
        let ast::Query { with: None, body, order_by: None, limit_clause: None, .. } = table.query.as_ref() else {
            return Ok(None);
        };
        let SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier, right } = body.as_ref() else {
            return Ok(None);
        };
        let first = self.body(left, scope)?.renamed(Some(&table.alias));
        let (latest, id) = (Rc::new(RefCell::new(Rc::<IndexedRows>::default())), self.register().id);
        let read = latest.clone();
        let own = BoundRelation::new(first.columns.clone(), [id].into(), move || Ok(read.borrow().clone()));
        let next = self.body(right, &CatalogScope { with: &[(folded(&table.alias.name), own)], ..scope.inner() })?;
        if !next.uses.contains(&id) {
            return Ok(None);
        }
        let ([first, next], keeps_all) = (self.alike(first, next)?, *set_quantifier == SetQuantifier::All);
        let uses: UsedRegisters = first.uses.union(&next.uses).copied().filter(|it| *it != id).collect();
        Ok(Some(BoundRelation::new(first.columns, uses, move || {
            let (mut all, mut seen, mut found) = (Vec::new(), HashSet::new(), (first.rows)()?);
            loop {
                let new: Vec<_> =
                    found.rows.iter().filter(|row| keeps_all || seen.insert(CatalogRow::clone(row))).cloned().collect();
                if new.is_empty() {
                    return Ok(IndexedRows::new(all));
                }
                all.extend_from_slice(&new);
                latest.replace(IndexedRows::new(new));
                found = (next.rows)()?;
            }
        })))
    }
}
