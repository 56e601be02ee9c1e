//! Numbers that count time from 1970, and the times at which they pass a bound.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use hopgate_types::call_of;
use hopgate_types::time::{MILLISECOND, Nanos, SECOND};

use super::date_part::DatePart;

/// A number that a time is computed from, as `ep` is in `to_timestamp(ep)`.
#[derive(Debug, Clone, Copy)]
pub struct EpochSource<'a> {
    pub number: &'a Expr,
    /// The length of time that 1 stands for.
    pub tick: Nanos,
    /// The time is the number cut off to a multiple of this length.
    pub grain: Nanos,
    /// Whether the time is NULL outside the years of four digits.
    pub has_gaps: bool,
}

/// Up to here a double tells all microseconds apart.
const PRECISE_UNTIL: Nanos = (1 << 32) * SECOND;

impl<'a> EpochSource<'a> {
    pub fn of(time: &'a Expr) -> Option<Self> {
        let Expr::ScalarFunction(call) = time else { return None };
        let is_thousand = |it: &Expr| it.as_literal().and_then(fraction).is_some_and(|(a, b)| a == 1000 * b);
        let (number, tick, grain) = match (call.name(), &call.args[..]) {
            ("to_timestamp_ltz", [number]) => (number, MILLISECOND, MILLISECOND),
            ("to_timestamp_ltz", [number, digits]) => match integer(digits.as_literal()?)? {
                0 => (number, SECOND, SECOND),
                3 => (number, MILLISECOND, MILLISECOND),
                _ => return None,
            },
            ("seconds_to_timestamp", [Expr::Cast(seconds)]) => match &*seconds.expr {
                Expr::BinaryExpr(it) if it.op == Operator::Divide && is_thousand(&it.right) => {
                    integer(it.right.as_literal()?).map(|_| (&*it.left, MILLISECOND, SECOND))?
                }
                Expr::ScalarFunction(it) if it.name() == "pg_divide" && is_thousand(&it.args[1]) => {
                    (&it.args[0], MILLISECOND, MILLISECOND)
                }
                number => (number, SECOND, SECOND),
            },
            _ => return None,
        };
        Some(Self { number, tick, grain, has_gaps: call.name() == "to_timestamp_ltz" })
    }

    /// The first time whose number is at least `bound`, if the time alone tells that.
    fn first_time(self, bound: i128) -> Option<Nanos> {
        Some(bound * self.tick).filter(|time| (1..PRECISE_UNTIL).contains(time) && time % self.grain == 0)
    }
}

/// The value of an integer literal.
pub fn integer(value: &ScalarValue) -> Option<i128> {
    match value {
        ScalarValue::Int8(value) => value.map(i128::from),
        ScalarValue::Int16(value) => value.map(i128::from),
        ScalarValue::Int32(value) => value.map(i128::from),
        ScalarValue::Int64(value) => value.map(i128::from),
        _ => None,
    }
}

/// An exact number, or a double that is an integer, as a numerator and a positive denominator.
pub fn fraction(value: &ScalarValue) -> Option<(i128, i128)> {
    match value {
        ScalarValue::Decimal128(Some(value), _, scale @ 0..=12) if value.abs() < 1 << 80 => {
            Some((*value, 10_i128.pow(*scale as u32)))
        }
        ScalarValue::Float64(Some(value)) if value.fract() == 0.0 && value.abs() < 1e12 => Some((*value as i128, 1)),
        other => integer(other).map(|value| (value, 1)),
    }
}

/// The timestamp that the number `value` grows with, and the first time at which it reaches `bound` or, if `is_strict`,
/// exceeds it. If `time` is itself an integer, it counts as nanoseconds.
pub(super) fn first_time_at<'a>(
    value: &'a Expr,
    bound: &ScalarValue,
    is_strict: bool,
    time: &'a Expr,
) -> Option<(&'a Expr, Nanos)> {
    let least = || integer(bound).map(|bound| bound + i128::from(is_strict));
    if value == time {
        return Some((time, least()?));
    } else if let Some(source) = EpochSource::of(time).filter(|source| source.number == value) {
        return Some((time, source.first_time(least()?)?));
    }
    let (seconds, factor) = match value {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Multiply, right }) => {
            (&**left, fraction(right.as_literal()?).filter(|(a, b)| (1..=SECOND * b).contains(a) && a % b == 0)?)
        }
        // The binder casts an epoch to a double in this way only where it has at most milliseconds.
        Expr::Cast(cast) if *cast.field.data_type() == DataType::Float64 => (&*cast.expr, (1, 1)),
        other => (other, (1, 1)),
    };
    match call_of::<DatePart>(seconds)? {
        (DatePart::Epoch, clock) => {
            let (numerator, denominator) = fraction(bound)?;
            let (nanos, divisor) = (numerator * SECOND, denominator * (factor.0 / factor.1));
            Some((clock, (nanos - i128::from(!is_strict)).div_euclid(divisor) + 1))
        }
        // It is cut off toward 1970.
        (DatePart::WholeEpoch, clock) if seconds == value => {
            least().map(|least| (clock, if least > 0 { least * SECOND } else { (least - 1) * SECOND + 1 }))
        }
        _ => None,
    }
}
