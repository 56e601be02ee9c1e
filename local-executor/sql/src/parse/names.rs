//! Names the columns of a select list as Postgres does.
//!
//! DataFusion wants the names in a list to differ, and SQL does not. So a made-up or repeated name
//! carries a mark and a number, which are taken off again before anyone sees it.

use std::collections::HashSet;

use datafusion::sql::sqlparser::ast::{AccessExpr, Expr, Ident, Select, SelectItem, TableFactor};

use super::folded;

const MARK: char = '\u{1f}';

/// `text` without the marks and numbers that keep column names apart.
pub fn without_marks(text: &str) -> String {
    let mut parts = text.split(MARK);
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| text + part.trim_start_matches(|c: char| c.is_ascii_digit()))
}

pub(super) fn column_name(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Identifier(name) => Some(folded(name)),
        Expr::CompoundIdentifier(parts) => parts.last().map(folded),
        Expr::Nested(inner) => column_name(inner),
        _ => None,
    }
}

fn made_up_name(expr: &Expr) -> String {
    match expr {
        Expr::Function(call) => call.name.0.last().and_then(|part| part.as_ident()).map(folded).unwrap_or_default(),
        Expr::Cast { expr, .. } | Expr::Nested(expr) => made_up_name(expr),
        Expr::Case { .. } => "case".into(),
        Expr::Extract { .. } => "extract".into(),
        Expr::Floor { .. } => "floor".into(),
        Expr::Ceil { .. } => "ceil".into(),
        other => column_name(other).unwrap_or_else(|| "?column?".into()),
    }
}

/// Names `a.b` after its field, where `a` is a ROW and not one of the tables.
pub(super) fn name_fields(select: &mut Select) {
    let tables = select.from.iter().flat_map(|it| it.joins.iter().map(|join| &join.relation).chain([&it.relation]));
    let tables = tables.map(|table| match table {
        TableFactor::Table { alias: Some(alias), .. }
        | TableFactor::Derived { alias: Some(alias), .. }
        | TableFactor::TableFunction { alias: Some(alias), .. }
        | TableFactor::UNNEST { alias: Some(alias), .. } => Some(folded(&alias.name)),
        TableFactor::Table { name, .. } => name.0.last()?.as_ident().map(folded),
        TableFactor::Derived { .. } | TableFactor::TableFunction { .. } => Some(String::new()),
        _ => None,
    });
    let Some(tables) = tables.collect::<Option<Vec<_>>>() else { return };
    for item in &mut select.projection {
        let SelectItem::UnnamedExpr(expr) = item else { continue };
        let field = match &*expr {
            Expr::CompoundIdentifier(parts)
                if let [.., owner, field] = &parts[..]
                    && !tables.contains(&folded(owner)) =>
            {
                field
            }
            Expr::CompoundFieldAccess { access_chain, .. }
                if let Some(AccessExpr::Dot(Expr::Identifier(field))) = access_chain.last() =>
            {
                field
            }
            _ => continue,
        };
        *item = SelectItem::ExprWithAlias { alias: field.clone(), expr: expr.clone() };
    }
}

pub(super) fn name_items(items: &mut [SelectItem], counter: &mut usize) {
    let has_wildcard = items.iter().any(|item| matches!(item, SelectItem::Wildcard(_)));
    let mut taken = HashSet::new();
    let mut marked = |name: String| {
        *counter += 1;
        Ident::with_quote('"', format!("{name}{MARK}{counter}"))
    };
    for item in items {
        match item {
            SelectItem::ExprWithAlias { alias, .. } if !taken.insert(folded(alias)) => *alias = marked(folded(alias)),
            SelectItem::UnnamedExpr(expr)
                if has_wildcard || column_name(expr).is_none_or(|name| !taken.insert(name)) =>
            {
                let alias = marked(made_up_name(expr));
                let expr = std::mem::replace(expr, Expr::Tuple(Vec::new()));
                *item = SelectItem::ExprWithAlias { expr, alias };
            }
            _ => {}
        }
    }
}
