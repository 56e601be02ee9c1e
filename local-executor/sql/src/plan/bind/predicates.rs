//! Binds the conditions that are no plain comparisons: IS, BETWEEN, LIKE, IN, ANY and ALL, and subqueries.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{Between, Expr, LogicalPlan, Operator};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator};
use hopgate_types::{Result, SqlError, SqlState, marked, type_name};

use super::expressions::not;
use super::queries::QueryDestination;
use super::{Binder, columns_of, syntax_error};
use crate::functions::{ANY_ITEM, like, similar_to};
use crate::parse::plain_arguments;
use crate::plan::apply::{SubqueryCall, SubqueryKind, project};
use crate::plan::typing::Typed;

pub(super) fn comparison(op: &BinaryOperator) -> Option<Operator> {
    Some(match op {
        BinaryOperator::Eq => Operator::Eq,
        BinaryOperator::NotEq => Operator::NotEq,
        BinaryOperator::Lt => Operator::Lt,
        BinaryOperator::LtEq => Operator::LtEq,
        BinaryOperator::Gt => Operator::Gt,
        BinaryOperator::GtEq => Operator::GtEq,
        BinaryOperator::Spaceship => Operator::IsNotDistinctFrom,
        _ => return None,
    })
}

/// The fields of `(a, b)` or `ROW(a, b)`.
pub(super) fn row_fields(expr: &ast::Expr) -> Option<Vec<ast::Expr>> {
    match expr {
        ast::Expr::Tuple(fields) => Some(fields.clone()),
        ast::Expr::Nested(inner) => row_fields(inner),
        ast::Expr::Function(call) if call.name.to_string().eq_ignore_ascii_case("row") => plain_arguments(call),
        _ => None,
    }
    .filter(|fields| !fields.is_empty())
}

fn negated_if(is_negated: bool, condition: Typed) -> Typed {
    if is_negated { not(condition) } else { condition }
}

/// Joins conditions in a balanced tree, so that a long list makes no deep one.
fn any_of(mut conditions: Vec<Expr>) -> Expr {
    match conditions.len() {
        0 | 1 => conditions.pop().unwrap_or_default(),
        length => {
            let later = conditions.split_off(length / 2);
            any_of(conditions).or(any_of(later))
        }
    }
}

impl Binder<'_> {
    pub(super) fn predicate(&mut self, expr: &ast::Expr) -> Result<Typed> {
        use ast::Expr as Sql;
        match expr {
            Sql::IsNull(value) => self.is_null(value, Expr::is_null),
            Sql::IsNotNull(value) => self.is_null(value, Expr::is_not_null),
            Sql::IsTrue(value) => self.is(value, Expr::is_true),
            Sql::IsNotTrue(value) => self.is(value, Expr::is_not_true),
            Sql::IsFalse(value) => self.is(value, Expr::is_false),
            Sql::IsNotFalse(value) => self.is(value, Expr::is_not_false),
            Sql::IsUnknown(value) => self.is(value, Expr::is_null),
            Sql::IsNotUnknown(value) => self.is(value, Expr::is_not_null),
            Sql::IsDistinctFrom(left, right) => self.compared(left, Operator::IsDistinctFrom, right),
            Sql::IsNotDistinctFrom(left, right) => self.compared(left, Operator::IsNotDistinctFrom, right),
            Sql::Between { expr, negated, low, high } => self.between([expr, low, high], *negated),
            Sql::InList { expr, list, negated } if row_fields(expr).is_some() => {
                let each = list.iter().map(|row| Ok(self.compared(expr, Operator::Eq, row)?.expr));
                Ok(negated_if(*negated, Typed::truth(any_of(each.collect::<Result<_>>()?))))
            }
            Sql::InList { expr, list, negated } => {
                let (value, list) = (self.expression(expr)?, self.expressions(list)?);
                self.typer.in_list(value, list, *negated)
            }
            Sql::InSubquery { expr, subquery, negated } => {
                Ok(negated_if(*negated, self.any_row(expr, Operator::Eq, subquery)?))
            }
            Sql::AnyOp { left, compare_op, right, .. } if let Some(op) = comparison(compare_op) => {
                self.any(left, op, right)
            }
            Sql::AllOp { left, compare_op, right }
                if let Some(op) = comparison(compare_op).and_then(|it| it.negate()) =>
            {
                self.any(left, op, right).map(not)
            }
            Sql::Like { negated, any: true, expr: value, pattern, escape_char: None }
            | Sql::ILike { negated, any: true, expr: value, pattern, escape_char: None }
                if let Sql::Nested(array) = pattern.as_ref()
                    && let Sql::Array(array) = array.as_ref()
                    && !array.elem.is_empty() =>
            {
                let (value, ignores_case) = (self.expression(value)?, matches!(expr, Sql::ILike { .. }));
                let each = self.expressions(&array.elem)?.into_iter().map(|pattern| {
                    Ok(negated_if(*negated, like(&self.typer, value.clone(), pattern, None, ignores_case)?).expr)
                });
                Ok(Typed::truth(any_of(each.collect::<Result<_>>()?)))
            }
            Sql::Like { negated, any: false, expr: value, pattern, escape_char }
            | Sql::ILike { negated, any: false, expr: value, pattern, escape_char }
            | Sql::SimilarTo { negated, expr: value, pattern, escape_char } => {
                let (value, pattern) = (self.expression(value)?, self.expression(pattern)?);
                let escape = escape_char.as_ref().map(|it| self.value(&it.value)).transpose()?;
                let escape = escape.as_ref().map(|it| it.text().filter(|it| it.chars().count() <= 1));
                let escape =
                    escape.map(|it| it.ok_or_else(|| syntax_error("ESCAPE takes one character"))).transpose()?;
                let matches = match expr {
                    Sql::SimilarTo { .. } => {
                        similar_to(&self.typer, value, pattern, escape.map(|it| it.chars().next().unwrap_or('\0')))
                    }
                    _ => like(&self.typer, value, pattern, escape, matches!(expr, Sql::ILike { .. })),
                };
                Ok(negated_if(*negated, matches?))
            }
            other => {
                let text: String = other.to_string().chars().take(80).collect();
                Err(SqlError::unsupported(format!("the expression {text}")))
            }
        }
    }

    /// Binds IS NULL or IS NOT NULL. In Postgres a row constructor passes the test if all of its fields do.
    fn is_null(&mut self, value: &ast::Expr, test: fn(Expr) -> Expr) -> Result<Typed> {
        let Some(fields) = row_fields(value).filter(|_| self.typer.is_postgres()) else {
            return Ok(Typed::truth(test(self.expression(value)?.expr)));
        };
        let each = self.expressions(&fields)?.into_iter().map(|field| test(field.expr));
        Ok(Typed::truth(each.reduce(Expr::and).unwrap_or_default()))
    }

    fn is(&mut self, value: &ast::Expr, test: fn(Expr) -> Expr) -> Result<Typed> {
        let value = self.expression(value)?;
        Ok(Typed::truth(test(self.typer.condition(value, "IS")?)))
    }

    pub(super) fn compared(&mut self, left: &ast::Expr, op: Operator, right: &ast::Expr) -> Result<Typed> {
        let is_wide = |side: &ast::Expr| row_fields(side).is_some_and(|fields| fields.len() > 1);
        let is_row = |side: &ast::Expr, other: &ast::Expr| {
            row_fields(side).is_some() || matches!(side, ast::Expr::Subquery(_)) && is_wide(other)
        };
        if is_row(left, right) && is_row(right, left) {
            let (left, right) = (self.fields(left)?, self.fields(right)?);
            return self.typer.compare_rows(left, op, right);
        }
        let (left, right) = (self.expression(left)?, self.expression(right)?);
        self.typer.binary(left, op, right)
    }

    /// The fields of a row constructor, or of a subquery's only row.
    fn fields(&mut self, row: &ast::Expr) -> Result<Vec<Typed>> {
        let ast::Expr::Subquery(query) = row else { return self.expressions(&row_fields(row).unwrap_or_default()) };
        let rows = self.query(query, QueryDestination::default())?;
        let column = |column: Typed| self.only_value(project(rows.clone(), [column.expr])?);
        columns_of(&rows).into_iter().map(column).collect()
    }

    fn between(&mut self, [value, low, high]: [&ast::Expr; 3], negated: bool) -> Result<Typed> {
        if row_fields(value).is_some() {
            let above = self.compared(value, Operator::GtEq, low)?.expr;
            return Ok(negated_if(negated, Typed::truth(above.and(self.compared(value, Operator::LtEq, high)?.expr))));
        }
        let all = self.expressions([value, low, high])?;
        let mut all = self.typer.comparable(all, Operator::GtEq)?.into_iter();
        let mut next = || Box::new(all.next().map(|it| it.expr).unwrap_or_default());
        Ok(Typed::truth(Expr::Between(Between::new(next(), negated, next(), next()))))
    }

    fn any(&mut self, value: &ast::Expr, op: Operator, among: &ast::Expr) -> Result<Typed> {
        if let ast::Expr::Subquery(query) = among {
            return self.any_row(value, op, query);
        }
        let (value, array) = (self.expression(value)?, self.expression(among)?);
        let array = if array.is_untyped() {
            self.typer.cast(array, &DataType::new_list(self.typer.settled(value.clone())?.data_type, true))?
        } else {
            array
        };
        let DataType::List(item) = &array.data_type else {
            let message = format!("ANY and ALL take an array or a subquery, not {}", type_name(&array.data_type));
            return Err(SqlState::DatatypeMismatch.error(message));
        };
        let item = Typed::new(datafusion::logical_expr::ident("item"), item.data_type().clone());
        let common = self.typer.compared_type(&[value.clone(), item], op)?;
        let args = [self.typer.cast(value, &common)?, self.typer.cast(array, &DataType::new_list(common, true))?];
        self.typer.call(&ANY_ITEM, &[&args[..], &[Typed::literal(op.to_string())]].concat())
    }

    /// Whether the comparison holds for any row of a subquery.
    fn any_row(&mut self, value: &ast::Expr, op: Operator, query: &ast::Query) -> Result<Typed> {
        let values = self.expressions(&row_fields(value).unwrap_or_else(|| vec![value.clone()]))?;
        let rows = self.query(query, QueryDestination::default())?;
        if values.len() != rows.schema().fields().len() {
            return Err(syntax_error(format!(
                "the subquery has {} columns, and not {}",
                rows.schema().fields().len(),
                values.len()
            )));
        } else if values.len() > 1 && op != Operator::Eq {
            return Err(SqlError::unsupported("this comparison of a row with ANY or ALL"));
        }
        let (mut probes, mut columns) = (Vec::new(), Vec::new());
        for (value, column) in values.into_iter().zip(columns_of(&rows)) {
            let mut both = self.typer.comparable(vec![value, column], op)?.into_iter().map(|it| it.expr);
            probes.extend(both.next());
            columns.extend(both.next().map(|column| column.alias(marked("compared"))));
        }
        self.ask(project(rows, columns)?, SubqueryKind::Any(op), probes)
    }

    /// A scalar subquery, or EXISTS.
    pub(super) fn subquery(&mut self, expr: &ast::Expr) -> Result<Typed> {
        if let Some((_, known)) = self.scopes.last().and_then(|it| it.subqueries.iter().find(|(own, _)| own == expr)) {
            return Ok(known.clone());
        }
        let value = match expr {
            ast::Expr::Exists { subquery, negated } => {
                let rows = self.query(subquery, QueryDestination::default())?;
                negated_if(*negated, self.ask(rows, SubqueryKind::Exists, Vec::new())?)
            }
            ast::Expr::Subquery(query) => {
                let rows = self.query(query, QueryDestination::default())?;
                self.only_value(rows)?
            }
            _ => return Err(SqlError::internal("an expression was taken for a subquery")),
        };
        self.scopes.last_mut().into_iter().for_each(|scope| scope.subqueries.push((expr.clone(), value.clone())));
        Ok(value)
    }

    pub(super) fn only_value(&self, rows: LogicalPlan) -> Result<Typed> {
        let Ok([column]) = <[Typed; 1]>::try_from(columns_of(&rows)) else {
            return Err(syntax_error("a subquery that stands for a value must have one column"));
        };
        let value = if self.is_stream() { column } else { self.typer.settled(column)? };
        self.ask(project(rows, [value.expr.alias(marked("subquery"))])?, SubqueryKind::Value, Vec::new())
    }

    fn ask(&self, rows: LogicalPlan, question: SubqueryKind, probes: Vec<Expr>) -> Result<Typed> {
        let here = self.scopes.last().into_iter().flat_map(|scope| &scope.columns);
        let local: Vec<_> = here.flat_map(|column| column.value.expr.column_refs()).collect();
        let call = SubqueryCall::expr(rows, question, probes, |column| local.contains(&column))?;
        Ok(Typed::new(call.0, call.1))
    }
}
