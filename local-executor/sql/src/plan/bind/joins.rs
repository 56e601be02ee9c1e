//! Binds joins: ON, USING and NATURAL, and the tables that read those before them.

use std::sync::Arc;

use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, Operator};
use datafusion::sql::sqlparser::ast::{self, JoinConstraint, JoinOperator};
use hopgate_types::{Result, SqlError, SqlState};

use super::from::time_of_each_row;
use super::scope::{Scope, ScopeColumn};
use super::select::check_plain;
use super::table_functions::TableCall;
use super::{Binder, Relation, syntax_error};
use crate::folded;
use crate::plan::apply::{self, filter, has_subquery, join_on_subqueries, lateral, reads_columns_of};
use crate::plan::as_of::MARKER;

fn kind_of(operator: &JoinOperator) -> Result<(JoinType, &JoinConstraint)> {
    use JoinOperator as Sql;
    Ok(match operator {
        Sql::CrossJoin(JoinConstraint::None) | Sql::CrossApply => (JoinType::Inner, &JoinConstraint::None),
        Sql::Join(on) | Sql::Inner(on) => (JoinType::Inner, on),
        Sql::Left(on) | Sql::LeftOuter(on) => (JoinType::Left, on),
        Sql::Right(on) | Sql::RightOuter(on) => (JoinType::Right, on),
        Sql::FullOuter(on) => (JoinType::Full, on),
        Sql::Semi(on) | Sql::LeftSemi(on) => (JoinType::LeftSemi, on),
        Sql::Anti(on) | Sql::LeftAnti(on) => (JoinType::LeftAnti, on),
        Sql::RightSemi(on) => (JoinType::RightSemi, on),
        Sql::RightAnti(on) => (JoinType::RightAnti, on),
        _ => return Err(SqlError::unsupported("this kind of join")),
    })
}

fn both(left: Scope, right: Scope) -> Result<Scope> {
    let mut tables: Vec<_> = right.columns.iter().filter_map(|column| column.table.clone()).collect();
    tables.dedup();
    let is_taken = |table: &&Arc<(Option<String>, String)>| {
        left.columns.iter().any(|it| it.table.as_ref() == Some(table)) && table.1 != "window"
    };
    if let Some(table) = tables.iter().find(is_taken) {
        return Err(SqlState::DuplicateTable
            .error(format!("table name \"{}\" is given more than once", table.1))
            .with_hint("Give one an alias."));
    }
    Ok(Scope { columns: [left.columns, right.columns].into_iter().flatten().collect(), ..Scope::default() })
}

impl Binder<'_> {
    /// Binds something that may read the tables before it in FROM.
    pub(super) fn beside<T>(&mut self, before: &mut Scope, bind: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        before.is_sibling = true;
        let bound = self.within(before, bind);
        before.is_sibling = false;
        bound
    }

    pub(super) fn after_comma(&mut self, mut before: Relation, item: &ast::TableWithJoins) -> Result<Relation> {
        if let Some(call) = TableCall::read(&item.relation)?.filter(TableCall::gives_items) {
            let (plan, scope) = self.beside(&mut before.scope, |binder| binder.items_beside(before.plan, &call))?;
            let first = Relation { plan, scope: both(before.scope, scope)? };
            return item.joins.iter().try_fold(first, |left, join| self.join(left, join));
        }
        let right = self.beside(&mut before.scope, |binder| binder.joined(item))?;
        Ok(Relation {
            plan: self.combine(before.plan, right.plan, JoinType::Inner, None)?,
            scope: both(before.scope, right.scope)?,
        })
    }

    pub(super) fn join(&mut self, mut left: Relation, join: &ast::Join) -> Result<Relation> {
        let ((kind, constraint), time) = (kind_of(&join.join_operator)?, time_of_each_row(&join.relation));
        let is_always = match constraint {
            JoinConstraint::On(ast::Expr::Value(it)) => it.value == ast::Value::Boolean(true),
            other => *other == JoinConstraint::None,
        };
        if is_always
            && matches!(kind, JoinType::Inner | JoinType::Left)
            && let Some(mut call) = TableCall::read(&join.relation)?.filter(TableCall::gives_items)
        {
            call.keeps_rows = kind == JoinType::Left;
            let (plan, scope) = self.beside(&mut left.scope, |binder| binder.items_beside(left.plan, &call))?;
            return Ok(Relation { plan, scope: both(left.scope, scope)? });
        }
        if time.is_some() && !matches!((kind, constraint), (JoinType::Inner | JoinType::Left, JoinConstraint::On(_))) {
            return Err(SqlError::unsupported("FOR SYSTEM_TIME AS OF in other than an inner or LEFT JOIN with ON"));
        }
        let right = self.beside(&mut left.scope, |binder| binder.table(&join.relation, time.is_some()))?;
        let widths = (left.scope.columns.len(), right.scope.columns.len());
        let (mut scope, condition) = match constraint {
            JoinConstraint::None => (both(left.scope, right.scope)?, None),
            JoinConstraint::On(condition) => {
                let mut scope = both(left.scope, right.scope)?;
                let condition =
                    self.without_siblings(|binder| binder.within(&mut scope, |binder| binder.on(condition, time)))?;
                (scope, Some(condition))
            }
            JoinConstraint::Using(names) => {
                let name = |name: &ast::ObjectName| match &name.0[..] {
                    [ast::ObjectNamePart::Identifier(name)] => Ok(folded(name)),
                    _ => Err(syntax_error(format!("USING takes the names of columns, not {name}"))),
                };
                self.using(left.scope, right.scope, kind, &names.iter().map(name).collect::<Result<Vec<_>>>()?)?
            }
            JoinConstraint::Natural => {
                let shown = |scope: &Scope| {
                    scope.columns.iter().filter(|it| !it.is_merged).map(|it| it.name.clone()).collect::<Vec<_>>()
                };
                let (own, theirs) = (shown(&left.scope), shown(&right.scope));
                let shared: Vec<_> = own.into_iter().filter(|name| theirs.contains(name)).collect();
                self.using(left.scope, right.scope, kind, &shared)?
            }
        };
        let merged = scope.columns.len() - widths.0 - widths.1;
        match kind {
            JoinType::LeftSemi | JoinType::LeftAnti => scope.columns.truncate(merged + widths.0),
            JoinType::RightSemi | JoinType::RightAnti => drop(scope.columns.drain(merged..merged + widths.0)),
            _ => {}
        }
        Ok(Relation { plan: self.combine(left.plan, right.plan, kind, condition)?, scope })
    }

    fn on(&mut self, condition: &ast::Expr, time: Option<&ast::Expr>) -> Result<Expr> {
        let condition = self.expression(condition)?;
        let condition = self.typer.condition(condition, "ON")?;
        check_plain(&condition, "ON")?;
        let Some(time) = time else { return Ok(condition) };
        let time = self.expression(time)?;
        Ok(condition.and(self.typer.call(&MARKER, &[time])?.expr))
    }

    /// Binds USING. Each pair of columns becomes one, which comes first and has the value of the preserved side.
    fn using(
        &self,
        mut left: Scope,
        mut right: Scope,
        kind: JoinType,
        names: &[String],
    ) -> Result<(Scope, Option<Expr>)> {
        let (mut merged, mut conditions) = (Vec::new(), Vec::new());
        for (place, name) in names.iter().enumerate() {
            if names[..place].contains(name) {
                return Err(
                    SqlState::DuplicateColumn.error(format!("column \"{name}\" appears more than once in USING"))
                );
            }
            let mut pair = Vec::new();
            for (scope, side) in [(&mut left, "left"), (&mut right, "right")] {
                let lacking = || {
                    SqlState::UndefinedColumn.error(format!("column \"{name}\" of USING is not in the {side} table"))
                };
                pair.push(scope.find(&[], name)?.ok_or_else(lacking)?.value.clone());
                scope.columns.iter_mut().filter(|it| it.name == *name).for_each(|it| it.is_merged = true);
            }
            conditions.push(self.typer.binary(pair[0].clone(), Operator::Eq, pair[1].clone())?.expr);
            let value = match kind {
                JoinType::Full => self.typer.function("coalesce", &pair)?,
                JoinType::Right | JoinType::RightSemi | JoinType::RightAnti => self.typer.unify(pair)?.remove(1),
                _ => self.typer.unify(pair)?.remove(0),
            };
            merged.push(ScopeColumn { table: None, name: name.clone(), value, is_merged: false });
        }
        let mut scope = both(left, right)?;
        scope.columns.splice(..0, merged);
        Ok((scope, conditions.into_iter().reduce(Expr::and)))
    }

    fn combine(&self, left: LogicalPlan, right: LogicalPlan, kind: JoinType, on: Option<Expr>) -> Result<LogicalPlan> {
        let asks = on.as_ref().map(has_subquery).transpose()?.unwrap_or(false);
        if reads_columns_of(&right, left.schema())? {
            return match (kind, on) {
                (JoinType::Inner, Some(on)) => {
                    filter(lateral(left, right, None, false, self.lifting())?, on, self.lifting())
                }
                (JoinType::Inner | JoinType::Left, on) => {
                    lateral(left, right, on, kind == JoinType::Left, self.lifting())
                }
                _ => Err(syntax_error("a table that reads those before it needs an inner or a LEFT JOIN")),
            };
        }
        match (kind, on) {
            (JoinType::Inner, Some(on)) if asks => filter(apply::join(left, right, kind, None)?, on, self.lifting()),
            (_, Some(on)) if asks => join_on_subqueries(left, right, kind, on, self.lifting()),
            (_, on) => apply::join(left, right, kind, on),
        }
    }
}
