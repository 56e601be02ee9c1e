//! Rewrites the older group-window syntax as a window function in FROM.
//!
//!     SELECT TUMBLE_END(ts, d) FROM t        SELECT window_end FROM TUMBLE(TABLE t, DESCRIPTOR(ts), d)
//!     GROUP BY TUMBLE(ts, d)            =>   GROUP BY window_start, window_end, window_time

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, Expr, GroupByExpr, Ident, visit_expressions_mut};
use hopgate_types::{Result, SqlError, SqlState};

use super::build::{call, select};
use super::plain_arguments;

/// What precedes the name of a window function that stands for a group window. Its input may have columns with the
/// names of a window's bounds, which are then not hidden by those bounds.
pub(crate) const GROUP_WINDOW: &str = "group_window_";

fn column(name: &str) -> Expr {
    Expr::CompoundIdentifier(vec![Ident::with_quote('"', "window"), Ident::new(name)])
}

fn named_call(expr: &Expr) -> Option<(String, Vec<Expr>)> {
    match expr {
        Expr::Function(call) => Some((call.name.to_string().to_lowercase(), plain_arguments(call)?)),
        _ => None,
    }
}

pub(super) fn normalize(query: &mut ast::Select, order: Option<&mut ast::OrderBy>) -> Result<()> {
    let GroupByExpr::Expressions(keys, _) = &mut query.group_by else {
        return Ok(());
    };
    let window = |key| {
        named_call(key).filter(|(name, args)| matches!(name.as_str(), "tumble" | "hop" | "session") && !args.is_empty())
    };
    let Some((index, (kind, args))) = keys.iter().enumerate().find_map(|(index, key)| Some((index, window(key)?)))
    else {
        return Ok(());
    };
    keys.remove(index);
    let partitions = keys.clone();

    let mut bounds = vec![column("window_start"), column("window_end")];
    let spelt =
        |args: &[Expr]| args.iter().map(|arg| arg.to_string().to_lowercase().replace('"', "")).collect::<Vec<_>>();
    let mut replace = |expr: &mut Expr| -> ControlFlow<SqlError> {
        let Some((name, given)) = named_call(expr) else {
            return ControlFlow::Continue(());
        };
        let bound = match name.strip_prefix(&kind) {
            Some("_start") => column("window_start"),
            Some("_end") => column("window_end"),
            Some("_rowtime") => column("window_time"),
            _ => return ControlFlow::Continue(()),
        };
        if spelt(&given) != spelt(&args) {
            let message =
                format!("{} must have the arguments of the {} in GROUP BY", name.to_uppercase(), kind.to_uppercase());
            return ControlFlow::Break(SqlState::GroupingError.error(message));
        }
        if !bounds.contains(&bound) {
            bounds.push(bound.clone());
        }
        *expr = bound;
        ControlFlow::Continue(())
    };
    let outcomes = [
        visit_expressions_mut(&mut query.projection, &mut replace),
        visit_expressions_mut(&mut query.having, &mut replace),
        order.map_or(ControlFlow::Continue(()), |order| visit_expressions_mut(order, &mut replace)),
    ];
    if let Some(error) = outcomes.into_iter().find_map(ControlFlow::break_value) {
        return Err(error);
    }
    keys.extend(bounds);

    let mut input = select(Vec::new(), std::mem::take(&mut query.from), None)?;
    // Rows that fail the condition keep no session open.
    if let ("session", ast::SetExpr::Select(input)) = (kind.as_str(), input.body.as_mut()) {
        (input.selection, input.distribute_by) = (query.selection.take(), partitions);
    }
    let input = Expr::Subquery(input);
    let leading = [input, call("descriptor", args[..1].to_vec())];
    let expr = call(&format!("{GROUP_WINDOW}{kind}"), leading.into_iter().chain(args.into_iter().skip(1)).collect());
    query.from = vec![ast::TableWithJoins {
        relation: ast::TableFactor::TableFunction { expr, alias: None },
        joins: Vec::new(),
    }];
    Ok(())
}
