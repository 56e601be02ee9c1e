//! Rewrites equivalent syntax to one form, so that the binder and the plan cache see only that form. On the way it
//! notes the syntax that decides the dialect, and the syntax whose meaning the dialect decides.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, CastKind, CeilFloorKind, DataType, DateTimeField, Expr, SetExpr, TableFactor, Value,
    VisitMut, VisitorMut,
};
use hopgate_types::{Result, SqlError, SqlState, array_items};

use super::build::{number, text};
use super::{folded, group_window};
use crate::functions::{Meaning, catalog};

/// What a statement's syntax says about its dialect.
#[derive(Debug, Clone, Copy, Default)]
pub struct Spelling {
    /// Whether the statement has syntax that Postgres's grammar lacks.
    pub is_flinks: bool,
    /// Whether the statement has a function, a cast or a type whose meaning the dialect decides.
    pub is_ambiguous: bool,
    /// Whether the statement reads a table that could be read as a stream.
    pub reads_table: bool,
}

impl std::ops::BitOr for Spelling {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self {
            is_flinks: self.is_flinks || other.is_flinks,
            is_ambiguous: self.is_ambiguous || other.is_ambiguous,
            reads_table: self.reads_table || other.reads_table,
        }
    }
}

pub(super) fn normalize(node: &mut impl VisitMut) -> Result<Spelling> {
    let mut spelling = Spelling::default();
    node.visit(&mut spelling).break_value().map_or(Ok(spelling), Err)
}

fn flow(result: Result<()>) -> ControlFlow<SqlError> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

impl VisitorMut for Spelling {
    type Break = SqlError;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<SqlError> {
        flow(normalize_query(query))
    }

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<SqlError> {
        select.optimizer_hints.clear();
        flow(group_window::normalize(select, None))
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<SqlError> {
        let first =
            |name: &ast::ObjectName| name.0.first().and_then(|part| part.as_ident()).map(folded).unwrap_or_default();
        match table {
            TableFactor::Table { name, args: Some(_), .. } | TableFactor::Function { name, .. } => {
                self.is_flinks |= matches!(first(name).as_str(), "tumble" | "hop" | "cumulate" | "session")
            }
            TableFactor::TableFunction { .. } => self.is_flinks = true,
            TableFactor::Table { name, version, .. } => {
                self.is_flinks |= version.is_some();
                self.reads_table |=
                    !matches!(first(name).as_str(), "sys" | "information_schema") && !first(name).starts_with("pg_");
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<SqlError> {
        match &*expr {
            Expr::Floor { field: CeilFloorKind::DateTimeField(field), .. }
            | Expr::Ceil { field: CeilFloorKind::DateTimeField(field), .. } => {
                self.is_flinks |= *field != DateTimeField::NoDateTime
            }
            Expr::Cast { kind: CastKind::Cast, .. }
            | Expr::Extract { .. }
            | Expr::Substring { .. }
            | Expr::AtTimeZone { .. } => self.is_ambiguous = true,
            Expr::Function(call) if let Some(name) = call.name.0.last().and_then(|part| part.as_ident()) => {
                self.is_ambiguous |=
                    catalog::find(&folded(name)).is_some_and(|it| matches!(it.meaning, Meaning::ByDialect { .. }))
            }
            _ => {}
        }
        flow(normalize_expression(expr))
    }
}

fn normalize_query(query: &mut ast::Query) -> Result<()> {
    if let Some(fetch) = query.fetch.take() {
        let offset = match query.limit_clause.take() {
            Some(ast::LimitClause::LimitOffset { limit: None, offset, .. }) => offset,
            None => None,
            Some(_) => return Err(SqlState::SyntaxError.error("a query has LIMIT or FETCH, not both")),
        };
        if fetch.percent || fetch.with_ties {
            return Err(SqlError::unsupported("FETCH with PERCENT or WITH TIES"));
        }
        let limit = Some(fetch.quantity.unwrap_or_else(|| number(1)));
        query.limit_clause = Some(ast::LimitClause::LimitOffset { limit, offset, limit_by: Vec::new() });
    }
    match query.body.as_mut() {
        SetExpr::Select(select) => group_window::normalize(select, query.order_by.as_mut()),
        _ => Ok(()),
    }
}

fn normalize_expression(expr: &mut Expr) -> Result<()> {
    match expr {
        // A literal has the precision that it is written with.
        Expr::TypedString(ast::TypedString { data_type: DataType::Timestamp(precision @ None, _), value, .. })
            if let Value::SingleQuotedString(value) = &value.value =>
        {
            let digits =
                value.split_once('.').map_or(0, |(_, rest)| rest.bytes().take_while(u8::is_ascii_digit).count());
            *precision = Some(digits.next_multiple_of(3).min(9) as u64);
        }
        Expr::Value(ast::ValueWithSpan { value: Value::Placeholder(name), .. })
            if !name.strip_prefix('$').is_some_and(|it| matches!(it.parse(), Ok(1..=u16::MAX))) =>
        {
            return Err(SqlState::SyntaxError
                .error(format!("{name} is no parameter"))
                .with_hint("Parameters are $1 to $65535."));
        }
        Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. } if let Some(list) = items(right)? => {
            *expr = Expr::InList { expr: left.clone(), list, negated: false }
        }
        Expr::AllOp { left, compare_op: BinaryOperator::NotEq, right } if let Some(list) = items(right)? => {
            *expr = Expr::InList { expr: left.clone(), list, negated: true }
        }
        _ => {}
    }
    Ok(())
}

/// The items of an array that is written out, if it has any.
fn items(array: &Expr) -> Result<Option<Vec<Expr>>> {
    let items = match array {
        Expr::Array(array) => array.elem.clone(),
        Expr::Value(ast::ValueWithSpan { value: Value::SingleQuotedString(items), .. }) => {
            array_items(items)?.into_iter().map(|item| item.map_or(Expr::value(Value::Null), text)).collect()
        }
        _ => Vec::new(),
    };
    Ok(Some(items).filter(|items| !items.is_empty()))
}
