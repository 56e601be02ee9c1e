//! Binds a cast that a statement spells out. It also applies the length or the precision that the type declares.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::ast::{self, BinaryLength, CastKind, CharacterLength, Value};
use hopgate_types::numeric::NUMERIC;
use hopgate_types::time::{SECOND, tick};
use hopgate_types::{Dialect, Result};

use super::Binder;
use crate::functions::casts::{TO_BYTE_LENGTH, TO_DIGITS};
use crate::plan::declared_types::{arrow_type, odd_precision};
use crate::plan::typing::{Typed, Typer};

impl Binder<'_> {
    pub(super) fn cast(&mut self, kind: &CastKind, value: &ast::Expr, to: &ast::DataType) -> Result<Typed> {
        let typer = match kind {
            CastKind::DoubleColon => self.typer.under(Dialect::Postgres),
            CastKind::TryCast | CastKind::SafeCast => self.typer.under(Dialect::Flink),
            CastKind::Cast => self.typer.clone(),
        };
        let mut bound = self.expression(value)?;
        // Flink's text of a timestamp has as many digits as its precision.
        if let DataType::Timestamp(unit, _) = bound.data_type
            && let Some(digits) = written_precision(value).filter(|_| !typer.is_postgres())
            && arrow_type(to, &typer.zone, typer.dialect).is_ok_and(|it| it == DataType::Utf8)
        {
            let spare = i64::from(digits) - i64::from((SECOND / tick(unit)).ilog10());
            bound = typer.sql("left(a, b)", &[typer.cast(bound, &DataType::Utf8)?, Typed::literal(spare)])?;
        }
        cast(&typer, bound, to, matches!(kind, CastKind::TryCast | CastKind::SafeCast))
    }
}

/// The precision that a cast or a literal gives a timestamp, if it is no multiple of three.
pub(super) fn written_precision(value: &ast::Expr) -> Option<u8> {
    match value {
 ast::Expr::Nested(inner) => written_precision(inner),
 ast::Expr::Cast { data_type, .. } => odd_precision(data_type),
 ast::Expr::TypedString(ast::TypedString { data_type: data_type @ ast::DataType::Timestamp(..), value, .. }) => odd_precision(data_type).or_else(|| {
 let Value::SingleQuotedString(text) = &value.value else { return None };
 let digits = text.split_once('.')?.1.bytes().take_while(u8::is_ascii_digit).count();
 let is_declared = matches!(data_type, ast::DataType::Timestamp(Some(declared), _) if *declared != digits.next_multiple_of(3) as u64);
 (!is_declared && !digits.is_multiple_of(3)).then_some(digits as u8)
 }),
 _ => None,
 }
}

/// A TIME as a timestamp of the first day of 1970.
pub(super) fn on_first_day(typer: &Typer, time: Typed) -> Result<Typed> {
    typer.sql("DATE '1970-01-01' + a", &[time])
}

pub(super) fn cast(typer: &Typer, value: Typed, to: &ast::DataType, is_lenient: bool) -> Result<Typed> {
    use ast::DataType as Sql;
    let target = match to {
        Sql::JSON | Sql::JSONB | Sql::Uuid if typer.has_released_types => DataType::Utf8,
        _ => arrow_type(to, &typer.zone, typer.dialect)?,
    };
    let value = match (target == NUMERIC, to) {
        (true, _) if typer.has_released_types => typer.cast(value, &DataType::Decimal128(38, 10))?,
        (true, _) => return typer.to_numeric(value),
        (_, Sql::Timestamp(..)) if matches!(value.data_type, DataType::Time64(_)) && !typer.is_postgres() => {
            typer.cast(on_first_day(typer, value)?, &target)?
        }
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
        _ if let Some(digits) = odd_precision(to) => {
            typer.call(&TO_DIGITS, &[value, Typed::literal(i64::from(digits)), Typed::literal(typer.is_postgres())])
        }
        Sql::Binary(Some(length)) | Sql::Varbinary(Some(BinaryLength::IntegerLength { length })) => {
            let length = Typed::literal(i64::try_from(*length).unwrap_or(i64::MAX));
            typer.call(&TO_BYTE_LENGTH, &[value, length, Typed::literal(matches!(to, Sql::Binary(_)))])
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
