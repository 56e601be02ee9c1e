//! The names that Postgres makes up for columns that have no alias.

use datafusion::sql::sqlparser::ast::{AccessExpr, BinaryOperator, Expr, SelectItem, SetExpr, TrimWhereField};

use super::folded;

pub(super) fn column_name(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Identifier(name) => Some(folded(name)),
        Expr::CompoundIdentifier(parts) => parts.last().map(folded),
        Expr::Nested(inner) => column_name(inner),
        _ => None,
    }
}

/// The name of a select item that has no alias.
pub(crate) fn item_name(expr: &Expr) -> String {
    let word = match expr {
        Expr::Function(call) => {
            return call.name.0.last().and_then(|part| part.as_ident()).map(folded).unwrap_or_default();
        }
        Expr::Cast { expr, .. } | Expr::Nested(expr) | Expr::Collate { expr, .. } => return item_name(expr),
        Expr::CompoundFieldAccess { root, access_chain } => {
            let field = |step: &AccessExpr| if let AccessExpr::Dot(field) = step { column_name(field) } else { None };
            return access_chain.iter().rev().find_map(field).unwrap_or_else(|| item_name(root));
        }
        Expr::Subquery(query) if let SetExpr::Select(select) = query.body.as_ref() => match select.projection.first() {
            Some(SelectItem::UnnamedExpr(expr)) => return item_name(expr),
            Some(SelectItem::ExprWithAlias { alias, .. }) => return folded(alias),
            _ => "?column?",
        },
        Expr::BinaryOp { op: BinaryOperator::Overlaps, .. } => "overlaps",
        Expr::Case { .. } => "case",
        Expr::Extract { .. } => "extract",
        Expr::Floor { .. } => "floor",
        Expr::Ceil { .. } => "ceil",
        Expr::Exists { negated: false, .. } => "exists",
        Expr::Array(_) => "array",
        Expr::Tuple(_) => "row",
        Expr::AtTimeZone { .. } => "timezone",
        Expr::Position { .. } => "position",
        Expr::Overlay { .. } => "overlay",
        Expr::Substring { shorthand: true, .. } => "substr",
        Expr::Substring { .. } => "substring",
        Expr::Trim { trim_where: Some(TrimWhereField::Leading), .. } => "ltrim",
        Expr::Trim { trim_where: Some(TrimWhereField::Trailing), .. } => "rtrim",
        Expr::Trim { .. } => "btrim",
        other => return column_name(other).unwrap_or_else(|| "?column?".into()),
    };
    word.into()
}
