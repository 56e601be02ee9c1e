//! Chooses what computes a cast. A cast on which the engines agree is one expression in both dialects.

use datafusion::arrow::datatypes::{DataType, Field, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, cast, lit, try_cast};
use hopgate_exec::constant;
use hopgate_exec::function::ScalarDefinition;
use hopgate_types::numeric::{Decimal, NUMERIC, NUMERIC_SCALE, digits_of, fits, is_exact, out_of_range_for};
use hopgate_types::{Convert, Dialect, Result, SqlState, can_cast, cannot_cast, loses_fraction, rounds, type_name};
use hopgate_types::{JSON, JSONB, UUID, is_json};

use super::{Typed, Typer};
use crate::functions::{casts, has_instant};

/// A number in the narrowest decimal type that holds it.
pub(crate) fn exact_literal(value: Decimal) -> Result<Typed> {
    let scale = value.scale.max(0);
    let precision = (value.precision() + scale - value.scale).max(scale).max(1);
    Ok(Typed::literal(if precision <= 38 {
        ScalarValue::Decimal128(Some(value.at_scale(scale)?.as_i128()), precision as u8, scale as i8)
    } else {
        let digits = value.at_scale(NUMERIC_SCALE).ok().filter(|it| fits(*it, &NUMERIC));
        ScalarValue::Decimal256(Some(digits.ok_or_else(|| out_of_range_for(&NUMERIC))?), 76, NUMERIC_SCALE as i8)
    }))
}

/// Whether Arrow's own cast gives what both engines do.
fn is_arrows(from: &DataType, to: &DataType) -> bool {
    let is_narrow = |it: &DataType| it.is_integer() || matches!(it, DataType::Decimal128(..));
    match to {
        DataType::Utf8 => is_narrow(from) || from.is_string() || *from == DataType::Date32,
        DataType::Decimal128(..) => is_narrow(from),
        // Arrow divides a decimal's digits by a power of ten, which is exact only for a few digits.
        DataType::Float64 => from.is_integer() || from.is_floating() || is_narrow(from) && digits_of(from).0 <= 15,
        DataType::Float32 | DataType::Boolean => from.is_integer(),
        _ => to.is_integer() && (*from == DataType::Boolean || is_narrow(from) && digits_of(from).1 == 0),
    }
}

impl Typer {
    pub(crate) fn cast(&self, value: Typed, to: &DataType) -> Result<Typed> {
        self.converted(value, to, false)
    }

    /// TRY_CAST, which only Flink has.
    pub(crate) fn try_cast(&self, value: Typed, to: &DataType) -> Result<Typed> {
        self.under(Dialect::Flink).converted(value, to, true)
    }

    fn converted(&self, value: Typed, to: &DataType, is_lenient: bool) -> Result<Typed> {
        if let Some(declared) = value.declared(to) {
            return Ok(declared);
        }
        let value = if value.data_type == *to { value } else { self.as_interval(value)? };
        let from = value.data_type.clone();
        if from == *to {
            return Ok(value);
        } else if value.expr.as_literal().is_some_and(ScalarValue::is_null) {
            return Typed::null(to);
        } else if !can_cast(&from, to) && (!from.is_binary() || from == UUID || is_json(to)) {
            return Err(cannot_cast(&from, to));
        } else if from == JSONB && to.is_integer() {
            // A JSON number may have a fraction, which is rounded as a NUMERIC's is.
            return self.converted(self.converted(value, &NUMERIC, is_lenient)?, to, is_lenient);
        }
        // A literal that is no value of the type is reported now, and not by whoever first evaluates it. Casts that
        // may round stay, so that a projection can tell which revision of them it has stored.
        let keeps_digits = is_exact(&from) && (to.is_floating() || digits_of(to).1 >= digits_of(&from).1);
        let folds = value.expr.as_literal().is_some() && (from.is_string() || keeps_digits && to.is_numeric());
        let has_timestamp = [&from, to].iter().any(|it| matches!(it, DataType::Timestamp(..)));
        let is_own = match to {
            DataType::Timestamp(unit, _) => self.is_postgres() && rounds(&from, *unit),
            _ => self.is_postgres() && to.is_string(),
        };
        let cuts_off = !self.is_postgres() && to.is_integer() && from.is_numeric() && from != NUMERIC;
        let expr = if has_timestamp && !is_own {
            let zone = self.zone_of_literals.as_ref().filter(|_| folds).unwrap_or(&self.zone);
            Convert::new(&from, to, &zone.in_dialect(self.dialect), is_lenient)?
                .in_dialect(self.dialect)
                .call(value.expr)
        } else if is_arrows(&from, to) || cuts_off || from.is_null() || from.is_binary() && to.is_binary() {
            if is_lenient { try_cast(value.expr, to.clone()) } else { cast(value.expr, to.clone()) }
        } else {
            self.kernel(&from, to, is_lenient).call(&self.zone, vec![value.expr, Typed::null(to)?.expr])
        };
        let expr = match (folds.then(|| constant(&expr)), expr) {
            // A CASE may guard the failing cast, but DataFusion would report its own cast's error at once.
            (Some(Err(_)), Expr::Cast(cast)) if from.is_numeric() => {
                self.kernel(&from, to, false).call(&self.zone, vec![*cast.expr, Typed::null(to)?.expr])
            }
            (folded, expr) => folded.transpose()?.flatten().map_or(expr, lit),
        };
        Ok(Typed::new(expr, to.clone()))
    }

    fn kernel(&self, from: &DataType, to: &DataType, is_lenient: bool) -> &'static ScalarDefinition {
        let is_shared = match to {
            DataType::Decimal128(..) | DataType::Decimal256(..) => is_exact(from) || from.is_string(),
            DataType::Date32 | DataType::Time64(TimeUnit::Microsecond) | DataType::Interval(_) => true,
            &JSON | &JSONB | &UUID => true,
            _ => (*from == NUMERIC || *from == UUID) && to.is_string(),
        };
        match self.dialect {
            Dialect::Postgres if has_instant(from) || has_instant(to) => &casts::ZONED_POSTGRES,
            Dialect::Flink if has_instant(from) || has_instant(to) => &casts::ZONED_FLINK,
            _ if is_exact(from) && (*to == NUMERIC || to.is_floating()) => &casts::WIDEN,
            _ if is_lenient => &casts::TRY,
            _ if is_shared => &casts::SHARED,
            Dialect::Postgres => &casts::POSTGRES,
            Dialect::Flink => &casts::FLINK,
        }
    }

    /// A cast to NUMERIC with no size. A value that is exact already keeps its scale.
    pub(crate) fn to_numeric(&self, value: Typed) -> Result<Typed> {
        match (&value.data_type, value.text().and_then(|text| Decimal::parse(text.trim_ascii()))) {
            (_, Some(number)) => exact_literal(number),
            (from, _) if from.is_decimal() => Ok(value),
            (from, _) if from.is_integer() => {
                self.cast(value.clone(), &DataType::Decimal128(digits_of(from).0 as u8, 0))
            }
            _ => self.cast(value, &NUMERIC),
        }
    }

    /// The cast of a value that is written to a column. Postgres rounds a fraction away there, and Flink refuses it.
    pub(crate) fn assign(&self, value: Typed, column: &Field) -> Result<Typed> {
        let (from, to) = (&value.data_type, column.data_type());
        let whole = value.expr.as_literal().and_then(|it| it.cast_to(&DataType::Float64).ok());
        let is_whole = matches!(whole, Some(ScalarValue::Float64(Some(it))) if it.fract() == 0.0);
        let keeps_all = self.is_postgres() || is_whole || !loses_fraction(from, to);
        let is_alike = from.is_numeric() == to.is_numeric() && can_cast(from, to) && keeps_all;
        if !(is_alike || from.is_string() || to.is_string() || from.is_null()) {
            let message =
                format!("column \"{}\" is {}, but the value is {}", column.name(), type_name(to), type_name(from));
            return Err(SqlState::DatatypeMismatch.error(message).with_hint("Add a CAST."));
        }
        // Flink's CAST would cut the fraction off a text.
        let is_strict = from.is_string() && (to.is_integer() || to.is_nested() && !has_instant(to));
        self.under(if is_strict { Dialect::Postgres } else { self.dialect }).cast(value, to)
    }

    /// Gives a value that is still untyped its default type.
    pub(crate) fn settled(&self, value: Typed) -> Result<Typed> {
        match &value.data_type {
            DataType::Null => self.cast(value, &DataType::Utf8),
            DataType::LargeBinary | DataType::BinaryView => self.cast(value, &DataType::Binary),
            unsigned if unsigned.is_unsigned_integer() => self.cast(value, &DataType::Int64),
            _ => Ok(value),
        }
    }
}
