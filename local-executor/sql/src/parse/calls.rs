//! Respells calls of Flink's functions that another function, or an operator, can stand for.

use datafusion::sql::sqlparser::ast::{self, BinaryOperator, DataType, Expr, FunctionArguments, Value};

use super::build::{argument_list, binary, call, case, cast, number, text, unit};
use super::{arguments, plain_arguments};
use crate::{Result, SqlError};

pub(super) fn respell_call(function: &mut ast::Function) -> Result<Option<Expr>> {
    let name = function.name.to_string().to_lowercase();
    let name = name.strip_prefix("pg_catalog.").unwrap_or(&name);
    let count = match &function.args {
        FunctionArguments::List(list) => list.args.len(),
        _ => 0,
    };
    let renamed = match (name, count) {
        ("ifnull" | "nvl", 2) => "coalesce",
        ("log", 1) => "ln",
        ("rand", 0) => "random",
        ("ceiling", _) => "ceil",
        ("sign", _) => "signum",
        ("truncate", _) => "trunc",
        ("regexp", 2) => "regexp_like",
        ("regexp_replace", 3) => "regexp_replace_all",
        ("unix_timestamp", 0) => "unix_timestamp_now",
        ("listagg", 2) => "string_agg",
        ("variance", _) => "var_samp",
        ("approx_count_distinct", _) => "approx_distinct",
        ("every", _) => "bool_and",
        _ => name,
    };
    if renamed != name || function.name.0.len() > 1 {
        function.name = ast::Ident::new(renamed).into();
    }
    match name {
        "median" | "percentile" | "percentile_cont" | "percentile_disc" if function.over.is_none() => {
            percentile(name, function)
        }
        // In Flink they pass over NULL.
        "first_value" | "last_value" if let FunctionArguments::List(list) = &function.args => {
            if !list.clauses.iter().any(|it| matches!(it, ast::FunctionArgumentClause::IgnoreOrRespectNulls(_))) {
                function.null_treatment.get_or_insert(ast::NullTreatment::IgnoreNulls);
            }
            Ok(None)
        }
        "listagg" if count == 1 => {
            function.name = ast::Ident::new("string_agg").into();
            if let FunctionArguments::List(list) = &mut function.args {
                list.args.push(ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(text(","))));
            }
            Ok(None)
        }
        _ => Ok(respell_scalar(name, function)),
    }
}

fn respell_scalar(name: &str, function: &ast::Function) -> Option<Expr> {
    let args = || plain_arguments(function);
    let field = match name {
        "year" | "quarter" | "month" | "week" | "dayofweek" | "hour" | "minute" | "second" => name,
        "dayofyear" => "doy",
        "dayofmonth" | "day" => "day",
        "if" => return args()?.try_into().ok().map(|[condition, yes, no]: [Expr; 3]| case(condition, yes, no)),
        "mod" => {
            return args()?.try_into().ok().map(|[left, right]: [Expr; 2]| binary(left, BinaryOperator::Modulo, right));
        }
        "locate" => return args()?.try_into().ok().map(|[needle, text]: [Expr; 2]| call("strpos", vec![text, needle])),
        // In Flink these three are NULL if any argument is.
        "concat" => {
            return Some(args()?.into_iter().fold(text(""), |left, right| {
                binary(left, BinaryOperator::StringConcat, cast(right, DataType::Text))
            }));
        }
        "greatest" | "least" => {
            let nulls = args()?.into_iter().map(|arg| Expr::IsNull(Box::new(arg)));
            let any_null = nulls.reduce(|left, right| binary(left, BinaryOperator::Or, right))?;
            return Some(case(any_null, Expr::value(Value::Null), Expr::Function(function.clone())));
        }
        "timestampdiff" => {
            return args()?
                .try_into()
                .ok()
                .map(|[field, from, to]: [Expr; 3]| call(name, vec![text(unit(&field)), from, to]));
        }
        "timestampadd" => {
            let [field, count, time] = args()?.try_into().ok()?;
            let one = if unit(&field) == "quarter" { "3 months".into() } else { format!("1 {}", unit(&field)) };
            let one = Expr::Interval(ast::Interval {
                value: Box::new(text(one)),
                leading_field: None,
                leading_precision: None,
                last_field: None,
                fractional_seconds_precision: None,
            });
            return Some(binary(time, BinaryOperator::Plus, call("interval_times", vec![one, count])));
        }
        _ => return None,
    };
    args()?.try_into().ok().map(|[time]: [Expr; 1]| call("date_part", vec![text(field), time]))
}

/// A percentile is read from the values' counts, which merge, so that slices can hold them.
fn percentile(name: &str, function: &ast::Function) -> Result<Option<Expr>> {
    let args = match &function.args {
        FunctionArguments::List(list) if list.duplicate_treatment.is_none() => arguments(list),
        _ => None,
    };
    let (value, fraction) = match (name, args.as_deref(), function.within_group.as_slice()) {
        ("median", Some([value]), []) => (value, number("0.5")),
        ("percentile" | "percentile_cont", Some([value, fraction]), []) => (value, fraction.clone()),
        ("percentile_cont" | "percentile_disc", Some([fraction]), [order]) if order.options.asc != Some(false) => {
            (&order.expr, fraction.clone())
        }
        ("percentile_cont", Some([fraction]), [order]) => {
            (&order.expr, binary(number(1), BinaryOperator::Minus, fraction.clone()))
        }
        _ => {
            return Err(SqlError::unsupported(format!("this form of {name}"))
                .with_hint("Write PERCENTILE(x, 0.95), or percentile_cont(0.95) WITHIN GROUP (ORDER BY x)."));
        }
    };
    let counts = Expr::Function(ast::Function {
        name: ast::Ident::new("value_counts").into(),
        args: argument_list(vec![value.clone()]),
        within_group: Vec::new(),
        ..function.clone()
    });
    let reader = if name == "percentile_disc" { "discrete_percentile" } else { "interpolated_percentile" };
    Ok(Some(call(reader, vec![counts, fraction])))
}
