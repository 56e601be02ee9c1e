//! The kernels that drop a number's last digits. The result's type is chosen in `rounding`.

use std::fmt::Write;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Float32Array, Float64Array};
use datafusion::arrow::datatypes::{DataType, Float32Type, i256};
use hopgate_exec::function::CallBatch;
use hopgate_types::Result;
use hopgate_types::numeric::{Rounding, from_unscaled, rescale, unscaled};

use super::doubles::map;
use super::scale;

/// Rounds to an integer. `of_double` is the same rounding for floating-point numbers.
pub(super) fn to_whole(call: &CallBatch<'_>, rounding: Rounding, of_double: impl Fn(f64) -> f64) -> Result<ArrayRef> {
    match call.returns {
        DataType::Float64 => map(call, of_double),
        DataType::Float32 => {
            let values = call.args[0].as_primitive::<Float32Type>();
            Ok(Arc::new(values.unary::<_, Float32Type>(|x| of_double(x.into()) as f32)))
        }
        _ => round_exact(call, rounding),
    }
}

/// Rounds half away from zero, or toward zero, to as many digits as the second argument says.
pub(super) fn round(call: &CallBatch<'_>, rounding: Rounding) -> Result<ArrayRef> {
    let mut text = String::new();
    let mut rounded = |x, row| round_as_printed(x, call.integer_or(1, row, 0), rounding, &mut text).unwrap_or(x);
    match call.returns {
        DataType::Float64 => {
            let results: Float64Array = call.each(|row| Ok(Some(rounded(call.double_or(0, row, 0.0), row))))?;
            Ok(Arc::new(results))
        }
        DataType::Float32 => {
            let values = call.args[0].as_primitive::<Float32Type>();
            let results: Float32Array = call.each(|row| Ok(Some(rounded(values.value(row).into(), row) as f32)))?;
            Ok(Arc::new(results))
        }
        _ => round_exact(call, rounding),
    }
}

fn round_exact(call: &CallBatch<'_>, rounding: Rounding) -> Result<ArrayRef> {
    let (values, from) = unscaled(&call.args[0])?;
    let results = call.each(|row| {
        Ok(Some(match call.integer_or(1, row, 0).min(from.into()) {
            // No number has more than 38 digits before the point.
            ..-38 => i256::ZERO,
            digits => {
                let rounded = rescale(values[row], from.into(), digits as i32, rounding)?;
                rescale(rounded, digits as i32, scale(call.returns), rounding)?
            }
        }))
    })?;
    from_unscaled(results, call.returns)
}

/// Rounds the shortest decimal that reads back as `x`, as Flink does: 1.005 becomes 1.01, though its binary value is
/// a little less. Gives `None` if there is nothing to drop, as from NaN. `text` is scratch space.
fn round_as_printed(x: f64, digits: i64, rounding: Rounding, text: &mut String) -> Option<f64> {
    let rounds_up = rounding == Rounding::HalfAwayFromZero;
    // Adding 0 turns -0 into 0, since a decimal has only one zero.
    if digits == 0 || x == 0.0 {
        return Some(if rounds_up { x.round() } else { x.trunc() } + 0.0);
    }
    text.clear();
    write!(text, "{:e}", x.abs()).ok()?;
    let (mantissa, exponent) = text.split_once('e')?;
    let figures = mantissa.bytes().filter(u8::is_ascii_digit);
    let (count, whole) =
        figures.fold((0, 0), |(count, whole), figure| (count + 1, whole * 10 + u64::from(figure - b'0')));
    let dropped = (count - 1 - exponent.parse::<i64>().ok()?).saturating_sub(digits);
    if dropped <= 0 {
        return None;
    }
    if dropped > count {
        return Some(0.0);
    }
    let unit = 10_u64.pow(dropped as u32);
    let kept = (whole + if rounds_up { unit / 2 } else { 0 }) / unit;
    text.clear();
    write!(text, "{kept}e{}", -digits).ok()?;
    Some(text.parse::<f64>().ok()?.copysign(x) + 0.0)
}
