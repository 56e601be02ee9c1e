//! Literals and parameters.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, IntervalUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::sql::sqlparser::ast::{self, UnaryOperator, Value};
use hopgate_exec::constant;
use hopgate_types::numeric::Decimal;
use hopgate_types::time::parse_interval;
use hopgate_types::{Dialect, Result, SqlError, parameter_index};

use super::casts::cast;
use super::{Binder, syntax_error};
use crate::functions::{CORRECTED, field_name};
use crate::plan::typing::{Typed, exact_literal};

impl Binder<'_> {
    pub(super) fn value(&self, value: &Value) -> Result<Typed> {
        Ok(match value {
            Value::Number(digits, false) => self.number(digits)?,
            Value::SingleQuotedString(text)
            | Value::EscapedStringLiteral(text)
            | Value::UnicodeStringLiteral(text)
            | Value::NationalStringLiteral(text)
            | Value::DollarQuotedString(ast::DollarQuotedString { value: text, .. }) => Typed::literal(text.as_str()),
            Value::HexStringLiteral(digits) => {
                self.typer.under(Dialect::Postgres).cast(Typed::literal(format!("\\x{digits}")), &DataType::Binary)?
            }
            Value::Boolean(truth) => Typed::literal(*truth),
            Value::Null => Typed::literal(ScalarValue::Null),
            Value::Placeholder(name) => {
                let known = parameter_index(name).and_then(|index| self.parameters.get(index)?.clone());
                let field = known.clone().map(|data_type| Arc::new(Field::new("", data_type, true)));
                Typed::new(
                    Expr::Placeholder(Placeholder::new_with_field(name.clone(), field)),
                    known.unwrap_or(DataType::Null),
                )
            }
            other => return Err(SqlError::unsupported(format!("the literal {other}"))),
        })
    }

    /// Binds a number. An integer is an INT if it fits. An exponent makes a DOUBLE in Flink, and in Postgres if no
    /// decimal type holds the number.
    pub(super) fn number(&self, digits: &str) -> Result<Typed> {
        if let Ok(integer) = digits.parse::<i64>() {
            return Ok(i32::try_from(integer).map_or(Typed::literal(integer), Typed::literal));
        }
        let has_exponent = digits.contains(['e', 'E']);
        let exact = Decimal::parse(digits).filter(|it| !has_exponent || self.typer.is_postgres() && it.scale <= 38);
        match exact.map(exact_literal) {
            Some(Ok(exact)) => Ok(exact),
            _ => self.typer.cast(Typed::literal(digits), &DataType::Float64),
        }
    }

    pub(super) fn interval(&mut self, interval: &ast::Interval) -> Result<Typed> {
        if let ast::Expr::UnaryOp { op: op @ (UnaryOperator::Minus | UnaryOperator::Plus), expr } = &*interval.value
            && matches!(&**expr, ast::Expr::Value(it) if matches!(it.value, Value::SingleQuotedString(_)))
        {
            let length = self.interval(&ast::Interval { value: expr.clone(), ..interval.clone() })?;
            return if *op == UnaryOperator::Minus { self.typer.negate(length) } else { Ok(length) };
        }
        let unit =
            |field: &Option<ast::DateTimeField>| field.as_ref().map(|it| field_name(&it.to_string())).transpose();
        let (leading, last) = (unit(&interval.leading_field)?, unit(&interval.last_field)?);
        let of = |text: &str| {
            parse_interval(text, leading, last).map(|it| Typed::literal(ScalarValue::IntervalMonthDayNano(Some(it))))
        };
        let value = self.expression(&interval.value)?;
        match (value.text(), leading) {
            // Flink's seconds may have a fraction, and here so may any other unit. Postgres drops that.
            (Some(text), Some(unit))
                if !self.typer.is_postgres() && last.is_none() && Decimal::parse(text.trim()).is_some() =>
            {
                parse_interval(&format!("{text} {unit}"), None, None)
                    .map(|it| Typed::literal(ScalarValue::IntervalMonthDayNano(Some(it))))
                    .or_else(|_| of(text))
            }
            // In Flink a sign before the first field applies to all fields.
            (Some(text), _) if !self.typer.is_postgres() && last.is_some() && text.starts_with('-') => {
                self.typer.negate(of(&text[1..])?)
            }
            (Some(text), _) => of(text),
            (None, None) => self.typer.cast(value, &DataType::Interval(IntervalUnit::MonthDayNano)),
            (None, Some(_)) if last.is_none() => {
                let count =
                    if value.data_type.is_numeric() { value } else { self.typer.cast(value, &DataType::Float64)? };
                let product = self.typer.binary(of("1")?, Operator::Multiply, count)?;
                Ok(constant(&product.expr)?.map_or(product, Typed::literal))
            }
            _ => Err(syntax_error("an interval of two fields is written as text")),
        }
    }

    pub(super) fn typed_string(&self, typed: &ast::TypedString) -> Result<Typed> {
        let text = self.value(&typed.value.value)?;
        match typed.data_type {
            ast::DataType::Decimal(ast::ExactNumberInfo::None) | ast::DataType::Numeric(ast::ExactNumberInfo::None) => {
                self.typer.call(&CORRECTED, &[self.typer.to_numeric(text)?])
            }
            _ => cast(&self.typer, text, &typed.data_type, false),
        }
    }
}
