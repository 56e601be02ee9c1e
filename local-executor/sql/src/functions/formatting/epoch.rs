//! Conversions between instants and numbers that count from 1970.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, TimeUnit};
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::time::{FOUR_DIGIT_YEARS, Nanos, SECOND, calendar, out_of_range, raw_values, ticks, typed_values};
use hopgate_types::{Result, SqlState, convert_array};

use super::{unit_of_digits, unit_of_result};

pub(super) static TO_TIMESTAMP: ScalarDefinition = ScalarDefinition::new(
    "seconds_to_timestamp",
    &[Arg::Double],
    |call| call.instant(TimeUnit::Microsecond),
    FunctionBody::Kernel(to_timestamp),
);

pub(super) static TO_TIMESTAMP_LTZ: ScalarDefinition = ScalarDefinition::new(
    "to_timestamp_ltz",
    &[Arg::Number, Arg::Integer],
    |call| call.instant(unit_of_digits(call.integer(1).unwrap_or(3))),
    FunctionBody::ZonedKernel(to_timestamp_ltz),
)
.optional(1)
.revision(1);

pub(super) static UNIX_TIMESTAMP: ScalarDefinition = ScalarDefinition::new(
    "unix_timestamp",
    &[Arg::Time],
    |_| DataType::Int64,
    FunctionBody::ZonedKernel(|call| {
        let seconds = DataType::Timestamp(TimeUnit::Second, Some(call.zone.name().clone()));
        Ok(Arc::new(raw_values(&convert_array(&call.args[0], &seconds, call.zone)?)?.0))
    }),
)
.revision(1);

pub(super) static UNIX_TIMESTAMP_NOW: ScalarDefinition = ScalarDefinition::new(
    "unix_timestamp_now",
    &[],
    |_| DataType::Int64,
    FunctionBody::Ambient(|call| Ok(UNIX_TIMESTAMP.call(call.zone, vec![call.now.clone()]))),
)
.infallible()
.revision(1);

fn to_timestamp(call: &CallBatch<'_>) -> Result<ArrayRef> {
    // Postgres rounds to microseconds after it has moved the origin to 2000.
    const ORIGIN: i64 = 946_684_800;
    let values = call.each(|row| {
        let micros = ((call.double_or(0, row, 0.0) - ORIGIN as f64) * 1e6).round_ties_even();
        let time = Nanos::from(micros as i64) * 1000 + Nanos::from(ORIGIN) * SECOND;
        if micros.is_nan() || calendar(time).is_err() {
            return Err(out_of_range());
        }
        ticks(time, TimeUnit::Microsecond).map(Some)
    })?;
    typed_values(values, call.returns)
}

/// As in Flink, the result is NULL outside the years 0 to 9999.
fn to_timestamp_ltz(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let unit = unit_of_result(call)?;
    let millionths = cast(&call.args[0], &DataType::Decimal128(28, 6))?;
    let millionths = millionths.as_primitive::<Decimal128Type>();
    let values = call.each(|row| {
        let time = match call.integer_or(1, row, 3) {
            digits @ 0..=3 => millionths.value(row).saturating_mul(10_i128.pow(3 - digits as u32)),
            digits @ 4..=9 => millionths.value(row).div_euclid(10_i128.pow(digits as u32 - 3)),
            other => {
                return Err(SqlState::InvalidParameterValue
                    .error(format!("the precision of TO_TIMESTAMP_LTZ must be from 0 to 9, not {other}"))
                    .with_hint("It is 0 for seconds, and 3 for milliseconds."));
            }
        };
        (millionths.is_valid(row) && FOUR_DIGIT_YEARS.contains(&time)).then(|| ticks(time, unit)).transpose()
    })?;
    typed_values(values, call.returns)
}
