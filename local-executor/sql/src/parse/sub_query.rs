//! Finds the subqueries that the `sub-query` hint marks, and makes each stand alone.
//!
//!     SELECT /*+ … */ SUM(f2) FROM t WHERE f1 = $1    =>    SELECT SUM(f2) FROM t GROUP BY f1
//!
//! A condition with a parameter is dropped and its columns become keys, so that one projection
//! serves every value. Conditions on the current time are treated alike.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, Expr, GroupByExpr, SetExpr, Value, Visit, Visitor, visit_expressions,
};
use datafusion::sql::sqlparser::tokenizer::Location;

use super::build::select;
use super::hints::Hints;
use super::tokens::HintText;

pub(super) fn marked(query: &ast::Query, hints: &mut Hints) -> Vec<String> {
    if hints.marks == 0 {
        return Vec::new();
    }
    let mut finder = MarkedSubqueryFinder::default();
    let _ = query.visit(&mut finder);
    if finder.found.len() < hints.marks {
        let detail = "It belongs right after the SELECT of the query that is to become a projection.";
        hints.ignore("a sub-query hint was ignored".into(), Some(detail.into()), None);
    }
    finder.found
}

#[derive(Default)]
struct MarkedSubqueryFinder {
    /// The WITH clauses of the queries that enclose the present place.
    scopes: Vec<Option<ast::With>>,
    found: Vec<String>,
}

impl Visitor for MarkedSubqueryFinder {
    type Break = ();

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        self.scopes.push(query.with.clone());
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &ast::Query) -> ControlFlow<()> {
        self.scopes.pop();
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, marked: &ast::Select) -> ControlFlow<()> {
        let comments: Vec<_> = marked
            .optimizer_hints
            .iter()
            .map(|hint| HintText { text: hint.text.clone(), follows: Location::empty() })
            .collect();
        if Hints::read(&comments, &[]).is_ok_and(|hints| hints.marks > 0)
            && let Ok(mut query) = select(Vec::new(), Vec::new(), None)
        {
            query.with = self.visible_to(marked);
            *query.body = SetExpr::Select(Box::new(generalised(marked.clone())));
            self.found.push(query.to_string());
        }
        ControlFlow::Continue(())
    }
}

impl MarkedSubqueryFinder {
    /// The common table expressions that come before `marked` and that it names, directly or not.
    fn visible_to(&self, marked: &ast::Select) -> Option<ast::With> {
        let text = marked.to_string();
        let mut with = self.scopes.iter().flatten().next()?.clone();
        let before = self
            .scopes
            .iter()
            .flatten()
            .flat_map(|with| with.cte_tables.iter().take_while(|cte| !cte.query.to_string().contains(&text)));
        let mut named = relations(marked);
        with.cte_tables.clear();
        for cte in before.collect::<Vec<_>>().into_iter().rev() {
            if named.contains(&super::folded(&cte.alias.name)) {
                named.extend(relations(cte));
                with.cte_tables.insert(0, cte.clone());
            }
        }
        (!with.cte_tables.is_empty()).then_some(with)
    }
}

fn relations(node: &impl Visit) -> Vec<String> {
    let mut names = Vec::new();
    let _ = ast::visit_relations(node, |name| {
        names.extend(name.0.first().and_then(|part| part.as_ident()).map(super::folded));
        ControlFlow::<()>::Continue(())
    });
    names
}

fn generalised(mut select: ast::Select) -> ast::Select {
    select.optimizer_hints.clear();
    select.having = select.having.filter(|condition| !varies(condition));
    let mut conditions = Vec::new();
    if let Some(condition) = select.selection.take() {
        conjuncts(condition, &mut conditions);
    }
    let (dropped, kept): (Vec<_>, Vec<_>) = conditions.into_iter().partition(varies);
    select.selection = kept.into_iter().reduce(|left, right| Expr::BinaryOp {
        left: Box::new(left),
        op: BinaryOperator::And,
        right: Box::new(right),
    });
    // Slices already answer conditions on the time that the keys or the window are made of.
    let mut known = columns(&select.group_by);
    let factors =
        select.from.iter().flat_map(|it| [&it.relation].into_iter().chain(it.joins.iter().map(|join| &join.relation)));
    known.extend(factors.flat_map(columns));
    let qualifier = |column: &Expr| match column {
        Expr::CompoundIdentifier(names) => names.iter().rev().nth(1).map(super::folded),
        _ => None,
    };
    let is_known = |column: &Expr, known: &[Expr]| {
        let name = super::names::column_name(column);
        let is_same = |it: &Expr| {
            super::names::column_name(it) == name && qualifier(it).zip(qualifier(column)).is_none_or(|(a, b)| a == b)
        };
        name.as_ref().is_some_and(|name| name.starts_with("window_")) || known.iter().any(is_same)
    };
    if let GroupByExpr::Expressions(keys, _) = &mut select.group_by {
        for column in columns(&dropped) {
            if !is_known(&column, &known) {
                known.push(column.clone());
                keys.push(column);
            }
        }
    }
    select
}

fn conjuncts(condition: Expr, out: &mut Vec<Expr>) {
    match condition {
        Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
            conjuncts(*left, out);
            conjuncts(*right, out);
        }
        Expr::Nested(inner) if matches!(*inner, Expr::BinaryOp { op: BinaryOperator::And, .. }) => {
            conjuncts(*inner, out)
        }
        other => out.push(other),
    }
}

fn varies(condition: &Expr) -> bool {
    let found = visit_expressions(condition, |expr| {
        let time_columns = ["now", "current_timestamp", "localtimestamp", "current_date"];
        match expr {
            Expr::Value(value) if matches!(value.value, Value::Placeholder(_)) => ControlFlow::Break(()),
            Expr::Function(call) if time_columns.contains(&call.name.to_string().to_lowercase().as_str()) => {
                ControlFlow::Break(())
            }
            _ => ControlFlow::Continue(()),
        }
    });
    found.is_break()
}

fn columns(node: &impl Visit) -> Vec<Expr> {
    let mut found = Vec::new();
    let _ = visit_expressions(node, |expr| {
        if matches!(expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_)) {
            found.push(expr.clone());
        }
        ControlFlow::<()>::Continue(())
    });
    found
}
