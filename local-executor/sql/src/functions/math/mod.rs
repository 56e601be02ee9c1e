//! Scalar functions of numbers. The operators and the casts are not among them.

mod digits;
mod doubles;
mod exact;
mod powers;
mod random;
mod rounding;
mod signs;
mod trigonometry;
mod width_bucket;

use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::ScalarDefinition;
use hopgate_types::{SqlError, SqlState};

use super::entry::FunctionEntry;
use crate::plan::Typed;

pub(crate) static CATALOGS: &[&[FunctionEntry]] = &[
    doubles::CATALOG,
    exact::CATALOG,
    powers::CATALOG,
    random::CATALOG,
    rounding::CATALOG,
    signs::CATALOG,
    trigonometry::CATALOG,
    width_bucket::CATALOG,
];

pub(crate) static INTERNAL: &[&ScalarDefinition] = &[
    &exact::DIV,
    &exact::GCD,
    &exact::LCM,
    &random::SCALE_RANDOM,
    &random::SEEDED,
    &rounding::CEIL,
    &rounding::FLOOR,
    &rounding::ROUND,
    &rounding::ROUND_BY_ROW,
    &rounding::ROUND_HALF_EVEN,
    &rounding::TRUNCATE,
    &rounding::TRUNCATE_BY_ROW,
    &rounding::TRUNCATE_DOUBLE,
    &signs::PG_SIGN,
    &width_bucket::OF_DECIMALS,
    &width_bucket::OF_DOUBLES,
];

fn is_number(value: &Typed) -> bool {
    value.data_type.is_numeric() || value.is_untyped()
}

fn is_decimal(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Decimal128(..) | DataType::Decimal256(..))
}

fn out_of_range(message: &str) -> SqlError {
    SqlState::NumericValueOutOfRange.error(message)
}

fn division_by_zero() -> SqlError {
    SqlState::DivisionByZero.error("division by zero")
}

/// How many digits an integer or decimal type has after the point.
fn scale(data_type: &DataType) -> i32 {
    match data_type {
        DataType::Decimal128(_, scale) | DataType::Decimal256(_, scale) => (*scale).into(),
        _ => 0,
    }
}
