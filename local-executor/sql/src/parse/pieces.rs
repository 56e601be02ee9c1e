//! Extracts a query's expressions as its author wrote them, for the advisor to build a candidate projection from.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, Expr, GroupByExpr, SelectItem, TableFactor, Visit, Visitor};

use super::{folded, read_whole};

/// The texts of a query's select items, keys, calls and conditional values. Each comes without table qualifiers, and
/// also with each table's own name in the place of its alias.
pub fn expression_texts(sql: &str) -> BTreeSet<String> {
    let mut finder = ExpressionFinder::default();
    if let Ok(query) = read_whole(sql, |reader| reader.with(|parser| parser.parse_query())) {
        let _ = query.visit(&mut finder);
    }
    let text = |mut piece: Expr, is_qualified: bool| {
        let _ = ast::visit_expressions_mut(&mut piece, |part| {
            if let Expr::CompoundIdentifier(names) = part
                && let Some(place) =
                    names[..names.len() - 1].iter().rposition(|it| finder.tables.contains_key(&folded(it)))
            {
                let table = finder.tables[&folded(&names[place])].clone().filter(|_| is_qualified);
                names.splice(..=place, table);
            }
            ControlFlow::<()>::Continue(())
        });
        piece.to_string()
    };
    finder.found.iter().flat_map(|piece| [false, true].map(|is_qualified| text(piece.clone(), is_qualified))).collect()
}

#[derive(Default)]
struct ExpressionFinder {
    /// What the query calls its relations, each with the name of the table if it is one.
    tables: BTreeMap<String, Option<ast::Ident>>,
    found: Vec<Expr>,
}

impl Visitor for ExpressionFinder {
    type Break = ();

    fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<()> {
        let own =
            if let TableFactor::Table { name, .. } = table { name.0.last().and_then(|it| it.as_ident()) } else { None };
        self.tables.extend(own.map(|name| (folded(name), Some(name.clone()))));
        if let TableFactor::Table { alias, .. }
        | TableFactor::Derived { alias, .. }
        | TableFactor::TableFunction { alias, .. } = table
        {
            self.tables.extend(alias.as_ref().map(|alias| (folded(&alias.name), own.cloned())));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &ast::Select) -> ControlFlow<()> {
        self.found.extend(select.projection.iter().filter_map(|item| match item {
            SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Some(expr.clone()),
            _ => None,
        }));
        if let GroupByExpr::Expressions(keys, _) = &select.group_by {
            self.found.extend(keys.iter().cloned());
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        match expr {
            Expr::Function(call) => {
                self.found.push(expr.clone());
                let unfiltered = call.filter.as_ref().map(|_| ast::Function { filter: None, ..call.clone() });
                self.found.extend(unfiltered.iter().filter_map(super::plain_arguments).flatten());
            }
            Expr::Case { conditions, else_result, .. } => {
                self.found.extend(conditions.iter().map(|it| &it.result).chain(else_result.as_deref()).cloned())
            }
            _ => {}
        }
        if self.found.len() > 200 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}
