//! Respells Flink's forms as ones that DataFusion plans, and refuses those that it would ignore.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, AccessExpr, BinaryOperator, CastKind, CeilFloorKind, CharacterLength, DataType, DateTimeField,
    ExactNumberInfo, Expr, SetExpr, TableFactor, Value, VisitMut, VisitorMut,
};

use super::build::{binary, call, cast, number, take, text, unit};
use super::calls::respell_call;
use super::{group_window, laterals, names};
use crate::time::Zone;
use crate::types::{arrow_type, type_name};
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
        let is_grouped = !matches!(&select.group_by, ast::GroupByExpr::Expressions(keys, _) if keys.is_empty());
        if is_grouped && matches!(select.distinct, Some(ast::Distinct::On(_))) {
            return ControlFlow::Break(
                SqlError::unsupported("DISTINCT ON with GROUP BY").with_hint("Group in a subquery."),
            );
        }
        select.optimizer_hints.clear();
        names::name_fields(select);
        names::name_items(&mut select.projection, &mut self.named_items);
        for item in &mut select.projection {
            // DataFusion takes every whole number for a BIGINT.
            if let ast::SelectItem::ExprWithAlias { expr, .. } = item
                && matches!(expr, Expr::Value(_) | Expr::UnaryOp { .. })
                && expr.to_string().parse::<i32>().is_ok()
            {
                *expr = cast(take(expr), DataType::Int(None));
            }
        }
        flow(group_window::respell(select, None).and_then(|()| laterals::respell(select)))
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<SqlError> {
        let clause = match table {
            TableFactor::Table { version: Some(version), args, .. }
                if args.is_some() || !matches!(version, ast::TableVersion::ForSystemTimeAsOf(_)) =>
            {
                "this way of naming a table's version"
            }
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
        body => check_body(body),
    }
}

fn check_body(body: &SetExpr) -> Result<()> {
    match body {
        // DataFusion plans these two as if no row came twice.
        SetExpr::SetOperation { op, set_quantifier: ast::SetQuantifier::All, .. } if *op != ast::SetOperator::Union => {
            Err(SqlError::unsupported(format!("{op} ALL")))
        }
        SetExpr::SetOperation { left, right, .. } => check_body(left).and(check_body(right)),
        SetExpr::Select(_) | SetExpr::Query(_) | SetExpr::Values(_) => Ok(()),
        _ => Err(SqlError::unsupported("a statement other than SELECT within a query")),
    }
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
        Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. } => among(left, right)?,
        Expr::AllOp { left, compare_op: BinaryOperator::NotEq, right } => among(left, right)?.map(not),
        Expr::CompoundFieldAccess { root, access_chain } => {
            // After the dotted name that it begins with, DataFusion takes a field only by its text.
            let is_name = matches!(**root, Expr::Identifier(_) | Expr::CompoundIdentifier(_));
            for step in access_chain.iter_mut().skip_while(|step| is_name && matches!(step, AccessExpr::Dot(_))) {
                if let AccessExpr::Dot(Expr::Identifier(field)) = step {
                    *step = AccessExpr::Dot(text(super::folded(field)));
                }
            }
            None
        }
        Expr::Cast { .. } => respell_cast(expr)?,
        Expr::Function(function) => respell_call(function)?,
        _ => None,
    })
}

fn not(condition: Expr) -> Expr {
    Expr::UnaryOp { op: ast::UnaryOperator::Not, expr: Box::new(condition) }
}

/// `value = ANY (array)`. DataFusion's own is false, and not unknown, if a NULL in the array is all that could match.
fn among(value: &Expr, array: &Expr) -> Result<Option<Expr>> {
    let null = || Expr::value(Value::Null);
    let list = match array {
        Expr::Subquery(_) => return Ok(None),
        Expr::Array(array) => array.elem.clone(),
        Expr::Value(ast::ValueWithSpan { value: Value::SingleQuotedString(items), .. }) => {
            crate::array_items(items)?.into_iter().map(|item| item.map_or_else(null, text)).collect()
        }
        _ => {
            let has = call("array_has", vec![array.clone(), value.clone()]);
            let has = binary(has, BinaryOperator::Or, call("unknown_if_has_null", vec![array.clone()]));
            return Ok(Some(binary(has, BinaryOperator::And, not(call("array_empty", vec![array.clone()])))));
        }
    };
    Ok(Some(match list.is_empty() {
        true => Expr::value(Value::Boolean(false)),
        false => Expr::InList { expr: Box::new(value.clone()), list, negated: false },
    }))
}

fn respell_cast(cast: &mut Expr) -> Result<Option<Expr>> {
    let Expr::Cast { kind, data_type, expr: value, .. } = cast else {
        return Ok(None);
    };
    // With Postgres's syntax, a type has Postgres's meaning.
    match (&*kind, &*data_type) {
        (CastKind::DoubleColon, DataType::Float(ExactNumberInfo::None)) => *data_type = DataType::DoublePrecision,
        (
            CastKind::DoubleColon,
            DataType::Numeric(ExactNumberInfo::None) | DataType::Decimal(ExactNumberInfo::None),
        ) => {
            *data_type = DataType::Decimal(ExactNumberInfo::PrecisionAndScale(38, 10));
        }
        // Drivers put these after the literals that they write.
        (_, DataType::JSON | DataType::JSONB | DataType::Uuid) => *data_type = DataType::Text,
        _ => {}
    }
    let target = arrow_type(data_type, &Zone::default())?;
    // A BYTEA is read from text as in Postgres, which these casts do too.
    if (target.is_nested() || *data_type == DataType::Bytea) && *kind != CastKind::TryCast {
        return Ok(Some(call("cast_nested", vec![take(value), text(type_name(&target))])));
    }
    let fitted = match *data_type {
        DataType::Varchar(Some(CharacterLength::IntegerLength { length, .. })) => Some(("left", length)),
        DataType::Char(Some(CharacterLength::IntegerLength { length, .. })) => Some(("rpad", length)),
        _ => None,
    };
    // DataFusion names a cast after its operand alone, and then cannot tell MIN(ts) from MIN(CAST(ts AS DATE)).
    let reads_column = ast::visit_expressions(&**value, |part| match part {
        Expr::Identifier(_) | Expr::CompoundIdentifier(_) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    let lenient = if *kind == CastKind::TryCast { " or NULL" } else { "" };
    let label = format!("{}{lenient}", type_name(&target));
    let named = reads_column.is_break().then(|| call("as_type", vec![take(cast), text(label)]));
    Ok(match fitted {
        Some((fit, length)) => Some(call(fit, vec![named.unwrap_or_else(|| take(cast)), number(length)])),
        None => named,
    })
}
