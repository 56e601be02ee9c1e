//! Builds syntax nodes, so that a query can be normalized without going back to text.

use datafusion::sql::sqlparser::ast::{
    self, CastKind, DataType, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Value,
};
use hopgate_types::Result;

use super::read_whole;

fn argument_list(args: Vec<Expr>) -> FunctionArguments {
    FunctionArguments::List(ast::FunctionArgumentList {
        duplicate_treatment: None,
        args: args.into_iter().map(|arg| FunctionArg::Unnamed(FunctionArgExpr::Expr(arg))).collect(),
        clauses: Vec::new(),
    })
}

pub(super) fn call(name: &str, args: Vec<Expr>) -> Expr {
    Expr::Function(ast::Function {
        name: ast::Ident::new(name).into(),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: argument_list(args),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

/// `SELECT items FROM from WHERE condition`, where no items mean `*`.
pub(crate) fn select(
    items: Vec<ast::SelectItem>,
    from: Vec<ast::TableWithJoins>,
    condition: Option<Expr>,
) -> Result<Box<ast::Query>> {
    let mut query = read_whole("SELECT *", |reader| reader.with(|parser| parser.parse_query()))?;
    if let ast::SetExpr::Select(select) = query.body.as_mut() {
        if !items.is_empty() {
            select.projection = items;
        }
        select.from = from;
        select.selection = condition;
    }
    Ok(query)
}

pub(super) fn text(value: impl Into<String>) -> Expr {
    Expr::value(Value::SingleQuotedString(value.into()))
}

pub(super) fn number(value: impl ToString) -> Expr {
    Expr::value(Value::Number(value.to_string(), false))
}

pub(super) fn cast(expr: Expr, data_type: DataType) -> Expr {
    Expr::Cast { kind: CastKind::Cast, expr: Box::new(expr), data_type, array: false, format: None }
}
