//! Respells Flink's forms as ones that DataFusion plans, and refuses those that it would ignore.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, CastKind, CeilFloorKind, CharacterLength, DataType, DateTimeField, ExactNumberInfo, Expr,
    FunctionArguments, SetExpr, TableFactor, Value, VisitMut, VisitorMut,
};

use super::{argument_list, arguments, call, group_window, names, plain_arguments};
use crate::{Result, SqlError, SqlState};

pub(super) fn normalize(node: &mut impl VisitMut) -> Result<()> {
    node.visit(&mut Normalizer::default()).break_value().map_or(Ok(()), Err)
}

#[derive(Default)]
struct Normalizer {
    named_items: usize,
}

fn flow(result: Result<()>) -> ControlFlow<SqlError> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

impl VisitorMut for Normalizer {
    type Break = SqlError;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<SqlError> {
        flow(respell_query(query))
    }

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<SqlError> {
        if select.into.is_some() {
            return ControlFlow::Break(SqlError::unsupported("SELECT … INTO"));
        }
        select.optimizer_hints.clear();
        names::name_items(&mut select.projection, &mut self.named_items);
        flow(group_window::respell(select, None))
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<SqlError> {
        let clause = match table {
            TableFactor::Table { version: Some(_), .. } => "FOR SYSTEM_TIME AS OF",
            TableFactor::Table { sample: Some(_), .. } | TableFactor::Derived { sample: Some(_), .. } => "TABLESAMPLE",
            TableFactor::Table { partitions, .. } if !partitions.is_empty() => "PARTITION after a table",
            TableFactor::Table { with_hints, .. } if !with_hints.is_empty() => "WITH after a table",
            TableFactor::Table { with_ordinality: true, .. } => "WITH ORDINALITY after a table",
            _ => return ControlFlow::Continue(()),
        };
        ControlFlow::Break(SqlError::unsupported(clause))
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<SqlError> {
        flow(respell(expr).map(|respelt| respelt.into_iter().for_each(|respelt| *expr = respelt)))
    }
}

fn respell_query(query: &mut ast::Query) -> Result<()> {
    if !query.locks.is_empty() || query.for_clause.is_some() {
        return Err(SqlError::unsupported("a FOR clause after a query"));
    }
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
        SetExpr::Select(select) => group_window::respell(select, query.order_by.as_mut()),
        SetExpr::Query(_) | SetExpr::SetOperation { .. } | SetExpr::Values(_) => Ok(()),
        _ => Err(SqlError::unsupported("a statement other than SELECT within a query")),
    }
}

fn text(value: impl Into<String>) -> Expr {
    Expr::value(Value::SingleQuotedString(value.into()))
}

fn number(value: impl ToString) -> Expr {
    Expr::value(Value::Number(value.to_string(), false))
}

fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) }
}

fn cast(expr: Expr, data_type: DataType) -> Expr {
    Expr::Cast { kind: CastKind::Cast, expr: Box::new(expr), data_type, array: false, format: None }
}

fn case(condition: Expr, result: Expr, otherwise: Expr) -> Expr {
    Expr::Case {
        case_token: ast::helpers::attached_token::AttachedToken::empty(),
        end_token: ast::helpers::attached_token::AttachedToken::empty(),
        operand: None,
        conditions: vec![ast::CaseWhen { condition, result }],
        else_result: Some(Box::new(otherwise)),
    }
}

/// A unit of time, written as a word or as text.
fn unit(unit: &impl ToString) -> String {
    unit.to_string().trim_matches(['\'', '"']).to_lowercase()
}

fn respell(expr: &mut Expr) -> Result<Option<Expr>> {
    let rounded = |name, time: &Expr, field| call(name, vec![time.clone(), text(unit(field))]);
    Ok(match expr {
        Expr::Floor { expr, field: CeilFloorKind::DateTimeField(field) } if *field != DateTimeField::NoDateTime => {
            Some(rounded("floor_time", expr, field))
        }
        Expr::Ceil { expr, field: CeilFloorKind::DateTimeField(field) } if *field != DateTimeField::NoDateTime => {
            Some(rounded("ceil_time", expr, field))
        }
        Expr::Extract { field, expr, .. } => {
            let field = if unit(field) == "dow" { "dayofweek".into() } else { unit(field) };
            Some(call("date_part", vec![text(field), (**expr).clone()]))
        }
        Expr::AtTimeZone { timestamp, time_zone } => {
            Some(call("timezone", vec![(**time_zone).clone(), (**timestamp).clone()]))
        }
        Expr::Interval(interval) => {
            (interval.leading_precision, interval.fractional_seconds_precision) = (None, None);
            None
        }
        Expr::TypedString(typed) => {
            // A literal has the precision that it is written with.
            if let (DataType::Timestamp(precision @ None, _), Value::SingleQuotedString(value)) =
                (&mut typed.data_type, &typed.value.value)
            {
                let digits =
                    value.split_once('.').map_or(0, |(_, rest)| rest.bytes().take_while(u8::is_ascii_digit).count());
                *precision = Some(digits.next_multiple_of(3).min(9) as u64);
            }
            None
        }
        Expr::Value(value) => match &value.value {
            // Only an exponent makes a literal a DOUBLE; one with more digits than a DECIMAL holds is one too.
            Value::Number(digits, _) if digits.contains(['e', 'E']) || digits.len() > 39 => {
                Some(cast(text(digits), DataType::DoublePrecision))
            }
            Value::Number(digits, _) if !digits.contains('.') && digits.parse::<u64>().is_ok_and(|it| it > 1 << 63) => {
                Some(cast(text(digits), DataType::Decimal(ExactNumberInfo::Precision(20))))
            }
            Value::Placeholder(name)
                if !name.strip_prefix('$').is_some_and(|it| matches!(it.parse(), Ok(1..=u16::MAX))) =>
            {
                return Err(SqlState::SyntaxError
                    .error(format!("{name} is no parameter"))
                    .with_hint("Parameters are $1 to $65535."));
            }
            _ => None,
        },
        Expr::Cast { kind, data_type, .. } => match (&*kind, &*data_type) {
            // With Postgres's syntax, a type has Postgres's meaning.
            (CastKind::DoubleColon, DataType::Float(ExactNumberInfo::None)) => {
                *data_type = DataType::DoublePrecision;
                None
            }
            (
                CastKind::DoubleColon,
                DataType::Numeric(ExactNumberInfo::None) | DataType::Decimal(ExactNumberInfo::None),
            ) => {
                *data_type = DataType::Decimal(ExactNumberInfo::PrecisionAndScale(38, 10));
                None
            }
            (_, &DataType::Varchar(Some(CharacterLength::IntegerLength { length, .. }))) => {
                Some(call("left", vec![expr.clone(), number(length)]))
            }
            (_, &DataType::Char(Some(CharacterLength::IntegerLength { length, .. }))) => {
                Some(call("rpad", vec![expr.clone(), number(length)]))
            }
            _ => None,
        },
        Expr::Function(function) => respell_call(function)?,
        _ => None,
    })
}

fn respell_call(function: &mut ast::Function) -> Result<Option<Expr>> {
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
            return Some(
                args()?.into_iter().fold(text(""), |left, right| {
                    binary(left, BinaryOperator::StringConcat, cast(right, DataType::Text))
                }),
            );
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
