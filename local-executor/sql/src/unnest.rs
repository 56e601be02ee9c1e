//! Plans `CROSS JOIN UNNEST(array)`, which the parser has respelt as a table function.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, TableReference, UnnestOptions};
use datafusion::functions::core::expr_fn::get_field;
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, ident};
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, TableFactor};

use crate::{Result, SqlError, SqlState, type_name};

/// It takes the rows before it, the array, and the names of its table and of its columns.
pub(crate) const LATERAL: &str = "\u{1}lateral";
const ITEM: &str = "item\u{1f}";

pub(crate) fn plan(args: Vec<FunctionArg>, context: &mut dyn RelationPlannerContext) -> Result<LogicalPlan> {
    let mut args = args.into_iter().filter_map(|arg| match arg {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Some(value),
        _ => None,
    });
    let (Some(ast::Expr::Subquery(subquery)), Some(array)) = (args.next(), args.next()) else {
        return Err(SqlError::unsupported("this form of UNNEST"));
    };
    let mut names = args.filter_map(|name| if let ast::Expr::Value(it) = name { it.into_string() } else { None });
    let (table, mut names): (_, Vec<_>) = (names.next().unwrap_or_default(), names.collect());
    let input = context.plan(TableFactor::Derived { lateral: false, subquery, alias: None, sample: None })?;
    let array = context.sql_to_expr(array, input.schema())?;
    let (own, values): (Vec<_>, Vec<_>) = match &array.get_type(input.schema())? {
        DataType::List(item) if let DataType::Struct(fields) = item.data_type() => {
            fields.iter().map(|field| (field.name().clone(), get_field(ident(ITEM), field.name().as_str()))).unzip()
        }
        DataType::List(_) => (vec![table.clone()], vec![ident(ITEM)]),
        other => return Err(SqlError::unsupported(format!("UNNEST of a {}", type_name(other)))),
    };
    if names.is_empty() {
        names = own;
    } else if names.len() != values.len() {
        return Err(SqlState::SyntaxError.error(format!("UNNEST gives {} columns, not {}", values.len(), names.len())));
    }
    let columns: Vec<_> = input.schema().columns().into_iter().map(Expr::Column).collect();
    let table = TableReference::bare(table);
    let added = values.into_iter().zip(names).map(|(value, name)| value.alias_qualified(Some(table.clone()), name));
    Ok(LogicalPlanBuilder::new(input)
        .project(columns.iter().cloned().chain([array.alias(ITEM)]))?
        .unnest_column_with_options(Column::from_name(ITEM), UnnestOptions::new().with_preserve_nulls(false))?
        .project(columns.into_iter().chain(added))?
        .build()?)
}
