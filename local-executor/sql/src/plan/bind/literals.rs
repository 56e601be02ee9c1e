//! Literals, parameters and casts.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, IntervalUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::sql::sqlparser::ast::{self, CastKind, CharacterLength, Value};
use hopgate_exec::constant;
use hopgate_types::numeric::{Decimal, NUMERIC};
use hopgate_types::time::parse_interval;
use hopgate_types::{Dialect, Result, SqlError, parameter_index};

use super::{Binder, syntax_error};
use crate::functions::{CORRECTED, field_name};
use crate::plan::declared_types::arrow_type;
use crate::plan::typing::{Typed, Typer, exact_literal};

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

    pub(super) fn cast(&mut self, kind: &CastKind, value: &ast::Expr, to: &ast::DataType) -> Result<Typed> {
        let typer = match kind {
            CastKind::DoubleColon => self.typer.under(Dialect::Postgres),
            CastKind::TryCast | CastKind::SafeCast => self.typer.under(Dialect::Flink),
            CastKind::Cast => self.typer.clone(),
        };
        cast(&typer, self.expression(value)?, to, matches!(kind, CastKind::TryCast | CastKind::SafeCast))
    }
}

fn cast(typer: &Typer, value: Typed, to: &ast::DataType, is_lenient: bool) -> Result<Typed> {
    use ast::DataType as Sql;
    let target = match to {
        Sql::JSON | Sql::JSONB | Sql::Uuid if typer.has_released_types => DataType::Utf8,
        _ => arrow_type(to, &typer.zone, typer.dialect)?,
    };
    let value = match (target == NUMERIC, to) {
        (true, _) if typer.has_released_types => typer.cast(value, &DataType::Decimal128(38, 10))?,
        (true, _) => return typer.to_numeric(value),
        _ if is_lenient => typer.try_cast(value, &target)?,
        (_, Sql::Bytea) => typer.under(Dialect::Postgres).cast(value, &target)?,
        _ => typer.cast(value, &target)?,
    };
    let length = |length: &Option<CharacterLength>| match length {
        Some(CharacterLength::IntegerLength { length, .. }) => Some(Typed::literal(*length as i64)),
        _ => None,
    };
    match to {
        Sql::Time(Some(digits @ ..6), _) if typer.is_postgres() => {
            let seconds = typer.function("extract", &[Typed::literal("epoch"), value])?;
            let seconds = typer.function("round", &[seconds, Typed::literal(*digits as i32)])?;
            let second = Typed::literal(ScalarValue::new_interval_mdn(0, 0, 1_000_000_000));
            typer.cast(typer.binary(second, datafusion::logical_expr::Operator::Multiply, seconds)?, &target)
        }
        Sql::Binary(Some(_)) | Sql::Varbinary(Some(_)) => {
            Err(SqlError::unsupported("a cast to bytes of a given length"))
        }
        Sql::Varchar(size) | Sql::CharacterVarying(size) | Sql::CharVarying(size) if let Some(size) = length(size) => {
            typer.under(Dialect::Postgres).function("left", &[value, size])
        }
        Sql::Char(size) | Sql::Character(size) => {
            let args = [value, length(size).unwrap_or(Typed::literal(1_i64))];
            // In Postgres the padding of a CHAR is insignificant, so the value is kept without it.
            if typer.is_postgres() {
                typer.function("rtrim", &[typer.function("left", &args)?])
            } else {
                typer.under(Dialect::Postgres).function("rpad", &args)
            }
        }
        _ => Ok(value),
    }
}
