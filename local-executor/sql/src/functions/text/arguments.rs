//! What is known of a call's arguments when it is bound.
//!
//! The engines mostly differ only on odd arguments, such as a negative count. A literal that is not odd lets
//! both dialects use the same expression, so that one projection serves both.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;

use crate::plan::Typed;

pub(super) fn text_literal(arg: &Typed) -> Option<&str> {
    arg.expr.as_literal()?.try_as_str()?
}

pub(super) fn integer_literal(arg: &Typed) -> Option<i64> {
    let literal = arg.expr.as_literal().filter(|literal| literal.data_type().is_integer())?;
    if let Ok(ScalarValue::Int64(value)) = literal.cast_to(&DataType::Int64) { value } else { None }
}

/// Whether `arg` is a literal from `least` up to the largest INT.
pub(super) fn is_literal_from(least: i64, arg: &Typed) -> bool {
    integer_literal(arg).is_some_and(|value| (least..=i32::MAX.into()).contains(&value))
}

pub(super) fn is_nonempty_literal(arg: &Typed) -> bool {
    text_literal(arg).is_some_and(|text| !text.is_empty())
}

/// Whether `arg` is text, rather than a NULL or a parameter that could as well be a number.
pub(super) fn is_written_as_text(arg: &Typed) -> bool {
    text_literal(arg).is_some() || (arg.data_type.is_string() && !arg.is_untyped())
}

pub(super) fn is_bytes(arg: &Typed) -> bool {
    matches!(
        arg.data_type,
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView | DataType::FixedSizeBinary(_)
    )
}
