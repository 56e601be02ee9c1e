//! Extracts a query's expressions as its author wrote them, for the advisor to build a candidate projection from.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, Expr, GroupByExpr, SelectItem, TableFactor, Visit, Visitor};

use super::{folded, read_whole};

/// The texts of a query's select items, keys and calls, without table qualifiers.
pub fn expression_texts(sql: &str) -> BTreeSet<String> {
    let mut finder = ExpressionFinder::default();
    if let Ok(query) = read_whole(sql, |reader| reader.with(|parser| parser.parse_query())) {
        let _ = query.visit(&mut finder);
    }
    let unqualified = finder.found.into_iter().map(|mut piece| {
        let _ = ast::visit_expressions_mut(&mut piece, |part| {
            if let Expr::CompoundIdentifier(names) = part
                && let Some(table) = names[..names.len() - 1].iter().rposition(|it| finder.tables.contains(&folded(it)))
            {
                names.drain(..=table);
            }
            ControlFlow::<()>::Continue(())
        });
        piece.to_string()
    });
    unqualified.collect()
}

#[derive(Default)]
struct ExpressionFinder {
    tables: BTreeSet<String>,
    found: Vec<Expr>,
}

impl Visitor for ExpressionFinder {
    type Break = ();

    fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, .. } = table {
            self.tables.extend(name.0.last().and_then(|it| it.as_ident()).map(folded));
        }
        if let TableFactor::Table { alias, .. }
        | TableFactor::Derived { alias, .. }
        | TableFactor::TableFunction { alias, .. } = table
        {
            self.tables.extend(alias.as_ref().map(|alias| folded(&alias.name)));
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
        self.found.extend(matches!(expr, Expr::Function(_)).then(|| expr.clone()));
        if self.found.len() > 200 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}
