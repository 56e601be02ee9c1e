//! Exact numbers as an integer and a scale: reading, printing, rounding and dividing them.

use std::sync::{Arc, LazyLock};

use bigdecimal::num_bigint::BigInt;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Decimal256Array, Int64Array};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Decimal256Type, Int64Type, i256};

use crate::{Result, SqlError, SqlState, type_name};

/// Postgres's NUMERIC with no size: 38 digits on each side of the point, printed without trailing zeros.
/// Every other decimal is a `Decimal128`.
pub const NUMERIC: DataType = DataType::Decimal256(76, NUMERIC_SCALE as i8);
pub const NUMERIC_SCALE: i32 = 38;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    HalfAwayFromZero,
    TowardZero,
    Floor,
    Ceiling,
}

pub fn is_exact(data_type: &DataType) -> bool {
    data_type.is_integer() || data_type.is_decimal()
}

/// The precision and the scale of an exact type.
pub fn digits_of(data_type: &DataType) -> (i32, i32) {
    match data_type {
        DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale) => {
            ((*precision).into(), (*scale).into())
        }
        DataType::Int8 => (3, 0),
        DataType::Int16 => (5, 0),
        DataType::Int32 => (10, 0),
        _ => (19, 0),
    }
}

fn power_of_ten(exponent: i32) -> Option<i256> {
    static POWERS: LazyLock<Vec<i256>> =
        LazyLock::new(|| std::iter::successors(Some(i256::ONE), |it| it.checked_mul(i256::from_i128(10))).collect());
    POWERS.get(usize::try_from(exponent).ok()?).copied()
}

pub fn overflow() -> SqlError {
    SqlState::NumericValueOutOfRange.error("numeric value out of range")
}

pub fn division_by_zero() -> SqlError {
    SqlState::DivisionByZero.error("division by zero")
}

/// The unscaled values of an array of integers or decimals, and their scale. The value of a NULL is arbitrary.
pub fn unscaled(array: &ArrayRef) -> Result<(Vec<i256>, i8)> {
    Ok(match array.data_type() {
        DataType::Decimal256(_, scale) => (array.as_primitive::<Decimal256Type>().values().to_vec(), *scale),
        DataType::Decimal128(_, scale) => {
            (array.as_primitive::<Decimal128Type>().values().iter().map(|it| i256::from_i128(*it)).collect(), *scale)
        }
        _ => {
            let integers = strictly(array, &DataType::Int64)?;
            (integers.as_primitive::<Int64Type>().values().iter().map(|it| i256::from(*it)).collect(), 0)
        }
    })
}

fn strictly(array: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    Ok(cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() })?)
}

/// Whether an unscaled value is in the range of the exact type `to`.
pub fn fits(value: i256, to: &DataType) -> bool {
    match to {
        DataType::Decimal128(precision, _) | DataType::Decimal256(precision, _) => {
            power_of_ten((*precision).into()).is_some_and(|end| value < end && value > end.wrapping_neg())
        }
        integer => {
            let end = i256::from_i128(1 << (8 * integer.primitive_width().unwrap_or(8) - 1));
            value < end && value >= end.wrapping_neg()
        }
    }
}

pub fn out_of_range_for(to: &DataType) -> SqlError {
    SqlState::NumericValueOutOfRange.error(format!("a value is out of range for the type {}", type_name(to)))
}

/// An array of the exact type `to`, from values that are unscaled at its scale.
pub fn from_unscaled(values: Vec<Option<i256>>, to: &DataType) -> Result<ArrayRef> {
    if values.iter().flatten().any(|value| !fits(*value, to)) {
        return Err(out_of_range_for(to));
    }
    let narrow = values.iter().map(|value| value.map(i256::as_i128));
    match to {
        DataType::Decimal256(..) => Ok(Arc::new(Decimal256Array::from(values).with_data_type(to.clone()))),
        DataType::Decimal128(..) => Ok(Arc::new(narrow.collect::<Decimal128Array>().with_data_type(to.clone()))),
        _ => strictly(&narrow.map(|value| value.map(|it| it as i64)).collect::<Int64Array>(), to),
    }
}

fn divide_with_remainder(value: i256, by: i256) -> (i256, i256) {
    match (value.to_i128(), by.to_i128()) {
        (Some(value), Some(by @ 1..)) => (i256::from_i128(value / by), i256::from_i128(value % by)),
        _ => {
            let quotient = value.wrapping_div(by);
            (quotient, value.wrapping_sub(quotient.wrapping_mul(by)))
        }
    }
}

/// Divides with the given rounding. `by` must be positive.
fn divide(value: i256, by: i256, rounding: Rounding) -> i256 {
    let (quotient, rest) = divide_with_remainder(value, by);
    let steps_out = match rounding {
        Rounding::HalfAwayFromZero => rest.wrapping_abs() >= by - rest.wrapping_abs(),
        Rounding::TowardZero => false,
        Rounding::Floor => rest.is_negative(),
        Rounding::Ceiling => rest.is_positive(),
    };
    if steps_out { quotient + rest.signum() } else { quotient }
}

/// Converts an unscaled value from the scale `from` to the scale `to`, which may be negative.
pub fn rescale(value: i256, from: i32, to: i32, rounding: Rounding) -> Result<i256> {
    if from == to || value == i256::ZERO {
        Ok(value)
    } else if to > from {
        power_of_ten(to.saturating_sub(from)).and_then(|it| value.checked_mul(it)).ok_or_else(overflow)
    } else {
        // A power of ten that overflows exceeds every value, so `i256::MAX` can stand in for it.
        Ok(divide(value, power_of_ten(from.saturating_sub(to)).unwrap_or(i256::MAX), rounding))
    }
}

/// An exact number: `digits / 10^scale`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Decimal {
    pub digits: i256,
    pub scale: i32,
}

impl Decimal {
    pub fn new(digits: impl Into<i256>, scale: impl Into<i32>) -> Self {
        Self { digits: digits.into(), scale: scale.into() }
    }

    /// Reads `-12.50` or `1.25e3`. Digits past the 76th are rounded off.
    pub fn parse(text: &str) -> Option<Self> {
        let (number, exponent) = text
            .split_once(['e', 'E'])
            .map_or((text, Some(0)), |(number, exponent)| (number, exponent.parse::<i16>().ok()));
        let unsigned = number.strip_prefix(['+', '-']).unwrap_or(number);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let all = || whole.bytes().chain(fraction.bytes());
        if all().next().is_none() || !all().all(|it| it.is_ascii_digit()) {
            return None;
        }
        let (mut digits, mut scale) = (i256::ZERO, i32::try_from(fraction.len()).ok()? - i32::from(exponent?));
        for (place, digit) in all().skip_while(|it| *it == b'0').map(|it| i256::from(i64::from(it - b'0'))).enumerate()
        {
            if place < 76 {
                digits = digits.wrapping_mul(i256::from_i128(10)).wrapping_add(digit);
            } else {
                digits += if place == 76 && digit >= i256::from_i128(5) { i256::ONE } else { i256::ZERO };
                scale -= 1;
            }
        }
        Some(Self { digits: if number.starts_with('-') { digits.wrapping_neg() } else { digits }, scale })
    }

    /// The unscaled value at another scale, rounded half away from zero.
    pub fn at_scale(self, scale: i32) -> Result<i256> {
        rescale(self.digits, self.scale, scale, Rounding::HalfAwayFromZero)
    }

    /// The same number without the zeros at the end of its fraction.
    pub(crate) fn trimmed(mut self) -> Self {
        for step in [32, 16, 8, 4, 2, 1] {
            if let Some(power) = power_of_ten(step).filter(|_| self.scale >= step)
                && self.digits.trailing_zeros() >= step as u32
                && let (digits, i256::ZERO) = divide_with_remainder(self.digits, power)
            {
                self = Self { digits, scale: self.scale - step };
            }
        }
        self
    }

    /// The number of digits in the unscaled value. Zero has none.
    pub fn precision(self) -> i32 {
        match self.digits.to_i128() {
            Some(digits) => digits.unsigned_abs().checked_ilog10().map_or(0, |it| it as i32 + 1),
            None => (39..77).find(|it| power_of_ten(*it) > Some(self.digits.wrapping_abs())).unwrap_or(77),
        }
    }

    /// The nearest double.
    pub(crate) fn to_f64(self) -> f64 {
        match self.digits.to_i128() {
            // Both operands are exact, so the division rounds only once.
            Some(digits) if digits.unsigned_abs() < 1 << 53 && (0..=22).contains(&self.scale) => {
                digits as f64 / 10_i128.pow(self.scale as u32) as f64
            }
            _ => format!("{}e{}", self.digits, -self.scale).parse().unwrap_or(f64::NAN),
        }
    }

    /// The unscaled product at `scale`.
    pub fn times(self, other: Self, scale: i32) -> Result<i256> {
        scaled_ratio([self.digits, other.digits], scale - self.scale - other.scale, i256::ONE)
    }

    /// The unscaled quotient at `scale`.
    pub fn over(self, other: Self, scale: i32) -> Result<i256> {
        if other.digits == i256::ZERO {
            return Err(division_by_zero());
        }
        scaled_ratio(
            [self.digits, other.digits.signum()],
            scale - self.scale + other.scale,
            other.digits.wrapping_abs(),
        )
    }

    /// The quotient as a [`NUMERIC`], rounded where Postgres rounds it. That keeps at least 16 significant digits,
    /// by an estimate from the leading digits of the operands in base 10,000.
    pub fn over_as_postgres(self, other: Self) -> Result<i256> {
        let ((own_weight, own_first), (other_weight, other_first)) = (self.leading()?, other.leading()?);
        let weight = own_weight - other_weight - i32::from(own_first <= other_first);
        let scale = (16 - 4 * weight).max(self.scale).max(other.scale).clamp(0, NUMERIC_SCALE);
        Self::new(self.over(other, scale)?, scale).at_scale(NUMERIC_SCALE)
    }

    /// The weight and the value of the leading digit in base 10,000.
    fn leading(self) -> Result<(i32, i256)> {
        if self.digits == i256::ZERO {
            return Ok((0, i256::ZERO));
        }
        let weight = (self.precision() - self.scale - 1).div_euclid(4);
        Ok((weight, rescale(self.digits.wrapping_abs(), self.scale, -4 * weight, Rounding::TowardZero)?))
    }
}

impl std::fmt::Display for Decimal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (sign, scale) = (if self.digits.is_negative() { "-" } else { "" }, self.scale.max(0) as usize);
        let digits = format!("{:0>1$}", self.digits.wrapping_abs().to_string(), scale + 1);
        let (whole, fraction) = digits.split_at(digits.len() - scale);
        write!(f, "{sign}{whole}{}{fraction}", if scale > 0 { "." } else { "" })
    }
}

/// `a * b * 10^shift / divisor`, rounded half away from zero. The divisor is positive.
fn scaled_ratio([a, b]: [i256; 2], shift: i32, divisor: i256) -> Result<i256> {
    let (up, down) = (shift.max(0), (-shift).max(0));
    let numerator = power_of_ten(up).and_then(|it| a.checked_mul(b)?.checked_mul(it));
    if let Some((numerator, divisor)) = numerator.zip(power_of_ten(down).and_then(|it| divisor.checked_mul(it))) {
        return Ok(divide(numerator, divisor, Rounding::HalfAwayFromZero));
    }
    let big = |value: i256| BigInt::from_signed_bytes_le(&value.to_le_bytes());
    let numerator = big(a.wrapping_abs()) * big(b.wrapping_abs()) * BigInt::from(10).pow(up as u32);
    let rounded: BigInt = (numerator * 2 / (big(divisor) * BigInt::from(10).pow(down as u32)) + 1) / 2;
    Ok(i256::from_string(&rounded.to_string()).ok_or_else(overflow)? * a.signum() * b.signum())
}

/// Reads the rows of an exact array with the scale that Postgres would show them with.
pub fn decimals(array: &ArrayRef) -> Result<impl Fn(usize) -> Decimal> {
    let ((values, scale), is_trimmed) = (unscaled(array)?, matches!(array.data_type(), DataType::Decimal256(..)));
    Ok(move |row| {
        let value = Decimal::new(values[row], scale);
        if is_trimmed { value.trimmed() } else { value }
    })
}
