//! Time as the planner sees it: zones ([`Zone`]), sets of times ([`TimeRanges`]) and grids ([`Grid`]), and the text
//! forms of timestamps, intervals and durations.
//!
//! Planning counts in `i128` nanoseconds since 1970, which holds a timestamp of any precision.

mod duration;
mod grid;
mod interval_text;
mod ranges;
mod spellings;
mod text;
mod trusted;
mod zone;
mod zone_names;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array, make_array};
use datafusion::arrow::datatypes::{DataType, Int64Type, TimeUnit};
use datafusion::common::ScalarValue;

pub use duration::{describe_duration, parse_duration};
pub use grid::Grid;
pub use interval_text::{parse_interval, write_interval};
pub use ranges::TimeRanges;
pub use spellings::{DayOrder, parse_any_timestamp};
pub(crate) use text::in_microseconds;
pub use text::{WrittenTimestamp, parse_timestamp, read_timestamp, write_timestamp};
pub use trusted::{resume_trusted, trusted_now};
pub use zone::Zone;

use crate::{Result, SqlError, SqlState};

/// Nanoseconds since 1970, or a length of time in nanoseconds.
pub type Nanos = i128;

pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1000 * MILLISECOND;
pub const MINUTE: Nanos = 60 * SECOND;
pub const HOUR: Nanos = 60 * MINUTE;
pub const DAY: Nanos = 24 * HOUR;
/// From 0000-01-01 to the end of 9999.
pub const FOUR_DIGIT_YEARS: std::ops::Range<Nanos> = -719_528 * DAY..2_932_897 * DAY;

/// The distance between neighbouring values of a timestamp of this unit.
pub fn tick(unit: TimeUnit) -> Nanos {
    match unit {
        TimeUnit::Second => SECOND,
        TimeUnit::Millisecond => MILLISECOND,
        TimeUnit::Microsecond => 1000,
        TimeUnit::Nanosecond => 1,
    }
}

/// The system clock's time, for callers that are not given a time to use.
pub fn now() -> Nanos {
    nanos_of(chrono::Utc::now().naive_utc())
}

pub fn nanos_of(time: chrono::NaiveDateTime) -> Nanos {
    let time = time.and_utc();
    Nanos::from(time.timestamp()) * SECOND + Nanos::from(time.timestamp_subsec_nanos())
}

pub fn calendar(nanos: Nanos) -> Result<chrono::NaiveDateTime> {
    let seconds = i64::try_from(nanos.div_euclid(SECOND)).map_err(|_| out_of_range())?;
    chrono::DateTime::from_timestamp(seconds, nanos.rem_euclid(SECOND) as u32)
        .map(|time| time.naive_utc())
        .ok_or_else(out_of_range)
}

pub fn out_of_range() -> SqlError {
    SqlState::DatetimeFieldOverflow.error("timestamp out of range")
}

/// The value of a timestamp of this unit at or just before `nanos`.
pub fn ticks(nanos: Nanos, unit: TimeUnit) -> Result<i64> {
    i64::try_from(nanos.div_euclid(tick(unit))).map_err(|_| out_of_range())
}

/// A timestamp array's values as plain integers, with their unit. Nothing is copied.
pub fn raw_values(array: &dyn Array) -> Result<(Int64Array, TimeUnit)> {
    let DataType::Timestamp(unit, _) = array.data_type() else {
        return Err(SqlError::internal(format!("{} is no timestamp", array.data_type())));
    };
    let data = array.to_data().into_builder().data_type(DataType::Int64).build()?;
    Ok((make_array(data).as_primitive::<Int64Type>().clone(), *unit))
}

/// The reverse of [`raw_values`].
pub fn typed_values(values: Int64Array, data_type: &DataType) -> Result<ArrayRef> {
    Ok(make_array(values.into_data().into_builder().data_type(data_type.clone()).build()?))
}

/// Timestamps with `digits` digits of their fractions. Flink cuts the rest off. Postgres rounds it, away from the year
/// 2000.
pub fn with_digits(times: &ArrayRef, digits: u8, rounds: bool) -> Result<ArrayRef> {
    let (values, unit) = raw_values(times)?;
    let step = SECOND / 10_i128.pow(digits.min(9).into());
    let kept = values.try_unary::<_, Int64Type, _>(|value| {
        let time = Nanos::from(value) * tick(unit);
        let half = if rounds { (step - Nanos::from(time < 10_957 * DAY)) / 2 } else { 0 };
        ticks((time + half).div_euclid(step) * step, unit)
    })?;
    typed_values(kept, times.data_type())
}

/// The value of a timestamp or date.
pub fn scalar_nanos(value: &ScalarValue) -> Option<Nanos> {
    let (value, tick) = match value {
        ScalarValue::TimestampSecond(value, _) => (*value, SECOND),
        ScalarValue::TimestampMillisecond(value, _) => (*value, MILLISECOND),
        ScalarValue::TimestampMicrosecond(value, _) => (*value, 1000),
        ScalarValue::TimestampNanosecond(value, _) => (*value, 1),
        ScalarValue::Date32(value) => (value.map(i64::from), DAY),
        _ => return None,
    };
    Some(Nanos::from(value?) * tick)
}

/// An interval as months and a fixed length.
pub fn scalar_interval(value: &ScalarValue) -> Option<(i32, Nanos)> {
    match value {
        ScalarValue::IntervalMonthDayNano(Some(it)) => {
            Some((it.months, Nanos::from(it.days) * DAY + Nanos::from(it.nanoseconds)))
        }
        _ => None,
    }
}

/// A timestamp of this unit and zone label.
pub(crate) fn timestamp_scalar(value: i64, unit: TimeUnit, zone: Option<std::sync::Arc<str>>) -> ScalarValue {
    match unit {
        TimeUnit::Second => ScalarValue::TimestampSecond(Some(value), zone),
        TimeUnit::Millisecond => ScalarValue::TimestampMillisecond(Some(value), zone),
        TimeUnit::Microsecond => ScalarValue::TimestampMicrosecond(Some(value), zone),
        TimeUnit::Nanosecond => ScalarValue::TimestampNanosecond(Some(value), zone),
    }
}

/// The first Monday of 1970, which serves as an origin for weeks.
pub const MONDAY: Nanos = 4 * DAY;
