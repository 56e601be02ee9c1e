//! FLOOR, CEIL, ROUND and TRUNCATE: their types in each dialect.
//!
//! Flink keeps an integer or a FLOAT in its type, where Postgres makes it a DOUBLE. Both round a decimal alike,
//! and get the same expression for it, unless Postgres is asked for more digits than the decimal has.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use hopgate_exec::constant;
use hopgate_exec::function::{Arg, FunctionBody, ResultTyping, ScalarDefinition};
use hopgate_types::Result;
use hopgate_types::numeric::{NUMERIC, Rounding};

use super::digits::{round, to_whole};
use super::doubles::{map, unary};
use super::{is_decimal, is_number, scale};
use crate::functions::entry::Overload::Composed;
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["floor"],
        Meaning::ByDialect {
            postgres: &[Composed(|typer, args| pg_whole(typer, &FLOOR, args))],
            flink: &[Composed(|typer, args| flink_whole(typer, &FLOOR, args))],
        },
        "`(x)` the greatest whole number that is not above x",
    ),
    FunctionEntry::new(
        &["ceil", "ceiling"],
        Meaning::ByDialect {
            postgres: &[Composed(|typer, args| pg_whole(typer, &CEIL, args))],
            flink: &[Composed(|typer, args| flink_whole(typer, &CEIL, args))],
        },
        "`(x)` the least whole number that is not below x",
    ),
    FunctionEntry::new(
        &["round"],
        Meaning::ByDialect {
            postgres: &[Composed(|typer, args| NEAREST.pg(typer, args))],
            flink: &[Composed(|typer, args| NEAREST.flink(typer, args))],
        },
        "`(x[, digits])` x rounded to so many digits after the point, or to none",
    ),
    FunctionEntry::new(
        &["trunc"],
        Meaning::Postgres(&[Composed(|typer, args| TOWARD_ZERO.pg(typer, args))]),
        "`(x[, digits])` x cut off so many digits after the point, or at the point",
    ),
    FunctionEntry::new(
        &["truncate"],
        Meaning::Flink(&[Composed(|typer, args| TOWARD_ZERO.flink(typer, args))]),
        "`(x[, digits])` x cut off so many digits after the point, or at the point",
    ),
];

// Projections know a bucket of time by the name "floor", so one definition serves every type.
// Only a NUMERIC within 1 of its limit could make these two fail.
pub(super) static FLOOR: ScalarDefinition = ScalarDefinition::new(
    "floor",
    &[Arg::Number],
    whole_type,
    FunctionBody::Kernel(|call| to_whole(call, Rounding::Floor, f64::floor)),
)
.infallible();
pub(super) static CEIL: ScalarDefinition = ScalarDefinition::new(
    "ceil",
    &[Arg::Number],
    whole_type,
    FunctionBody::Kernel(|call| to_whole(call, Rounding::Ceiling, f64::ceil)),
)
.infallible();

const WITH_DIGITS: &[Arg] = &[Arg::Number, Arg::Integer];
const HALF_UP: FunctionBody = FunctionBody::Kernel(|call| round(call, Rounding::HalfAwayFromZero));
const CUT_OFF: FunctionBody = FunctionBody::Kernel(|call| round(call, Rounding::TowardZero));

pub(super) static ROUND: ScalarDefinition = ScalarDefinition::new("round", WITH_DIGITS, type_for_literal, HALF_UP);
pub(super) static ROUND_BY_ROW: ScalarDefinition =
    ScalarDefinition::new("round_by_row", WITH_DIGITS, type_for_any, HALF_UP);
pub(super) static ROUND_HALF_EVEN: ScalarDefinition =
    unary("round_half_even", |call| map(call, f64::round_ties_even)).infallible();

pub(super) static TRUNCATE: ScalarDefinition =
    ScalarDefinition::new("truncate", WITH_DIGITS, type_for_literal, CUT_OFF).infallible();
pub(super) static TRUNCATE_BY_ROW: ScalarDefinition =
    ScalarDefinition::new("truncate_by_row", WITH_DIGITS, type_for_any, CUT_OFF).infallible();
pub(super) static TRUNCATE_DOUBLE: ScalarDefinition =
    unary("truncate_double", |call| map(call, f64::trunc)).infallible();

/// The definitions that round in one direction.
struct Direction {
    /// For a literal number of digits, which becomes a decimal's scale.
    by_literal: &'static ScalarDefinition,
    /// For a number of digits that is no literal. The type stays the same if the optimizer later finds it constant.
    by_row: &'static ScalarDefinition,
    /// Postgres's form for a DOUBLE, which goes by the binary value and keeps the sign of a zero.
    pg_double: &'static ScalarDefinition,
}

static NEAREST: Direction = Direction { by_literal: &ROUND, by_row: &ROUND_BY_ROW, pg_double: &ROUND_HALF_EVEN };
static TOWARD_ZERO: Direction =
    Direction { by_literal: &TRUNCATE, by_row: &TRUNCATE_BY_ROW, pg_double: &TRUNCATE_DOUBLE };

impl Direction {
    fn flink(&self, typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
        let (value, digits) = match args {
            [value] if value.data_type.is_integer() => return Ok(Some(value.clone())),
            [value] => (value.clone(), Typed::literal(0_i64)),
            [value, digits] => (value.clone(), digits.clone()),
            _ => return Ok(None),
        };
        match constant_digits(&digits) {
            Some(digits) => typer.try_call(self.by_literal, &[value, Typed::literal(digits)]),
            None => typer.try_call(self.by_row, &[value, digits]),
        }
    }

    fn pg(&self, typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
        match args {
            [value] if !is_decimal(&value.data_type) => typer.try_call(self.pg_double, args),
            [value, digits] if is_number(value) && !value.data_type.is_floating() => {
                let value = typer.cast(value.clone(), &pg_decimal(&value.data_type, constant_digits(digits)))?;
                self.flink(typer, &[value, digits.clone()])
            }
            _ => self.flink(typer, args),
        }
    }
}

fn constant_digits(digits: &Typed) -> Option<i64> {
    if !digits.data_type.is_integer() {
        return None;
    }
    // What cannot be computed now is left to the rows, which report any error.
    match constant(&digits.expr).ok()??.cast_to(&DataType::Int64).ok()? {
        ScalarValue::Int64(digits) => digits,
        _ => None,
    }
}

/// A decimal type that has at least `digits` digits after the point, since Postgres pads a result with zeros.
fn pg_decimal(from: &DataType, digits: Option<i64>) -> DataType {
    let whole = match from {
        DataType::Decimal128(precision, scale) => i64::from(*precision) - i64::from(*scale),
        DataType::Int8 | DataType::Int16 | DataType::Int32 => 10,
        DataType::Int64 => 19,
        _ => return NUMERIC,
    };
    match digits.map(|digits| digits.max(scale(from).into())) {
        Some(digits) if digits <= MOST_FIXED_DIGITS || digits <= 38 - whole => decimal(whole, digits),
        _ => NUMERIC,
    }
}

/// A result with more digits after the point stays a NUMERIC, as a DECIMAL would have too few left before it.
const MOST_FIXED_DIGITS: i64 = 20;

fn decimal(whole: i64, scale: i64) -> DataType {
    DataType::Decimal128((whole + scale).clamp(1, 38) as u8, scale as i8)
}

fn type_for_literal(call: &ResultTyping<'_>) -> DataType {
    match (&call.types[0], call.integer(1)) {
        (&DataType::Decimal128(precision, scale), Some(digits)) if digits < scale.into() => {
            decimal(i64::from(precision) - i64::from(scale) + 1, digits.max(0))
        }
        (DataType::Decimal256(..), Some(digits)) if digits <= MOST_FIXED_DIGITS => decimal(38, digits.max(0)),
        (other, _) => other.clone(),
    }
}

/// Rounding up may need one more digit.
fn type_for_any(call: &ResultTyping<'_>) -> DataType {
    match call.types[0] {
        DataType::Decimal128(precision, scale) => DataType::Decimal128((precision + 1).min(38), scale),
        ref other => other.clone(),
    }
}

fn whole_type(call: &ResultTyping<'_>) -> DataType {
    match call.types[0] {
        DataType::Decimal128(precision, _) | DataType::Decimal256(precision, _) => decimal(precision.into(), 0),
        ref other => other.clone(),
    }
}

fn pg_whole(typer: &Typer, definition: &'static ScalarDefinition, args: &[Typed]) -> Result<Option<Typed>> {
    match args {
        [value] if is_number(value) && !is_decimal(&value.data_type) => {
            typer.try_call(definition, &[typer.cast(value.clone(), &DataType::Float64)?])
        }
        _ => typer.try_call(definition, args),
    }
}

fn flink_whole(typer: &Typer, definition: &'static ScalarDefinition, args: &[Typed]) -> Result<Option<Typed>> {
    match args {
        [value] if value.data_type.is_integer() => Ok(Some(value.clone())),
        _ => typer.try_call(definition, args),
    }
}
