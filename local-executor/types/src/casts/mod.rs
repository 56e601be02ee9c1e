//! CAST on arrays of any type, with Postgres's or Flink's semantics. Start with [`Caster::cast`].
//!
//! The binder leaves to Arrow only the casts that Arrow gets right.

mod nested;
mod numbers;
mod parse;
mod timestamps;

use crate::{JSON, JSONB};
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, IntervalMonthDayNanoArray, Time64MicrosecondArray, new_null_array,
};
use datafusion::arrow::datatypes::{
    DataType, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, Time64MicrosecondType, TimeUnit,
};

pub use nested::loses_fraction;
pub use timestamps::{Convert, Shift, convert_array};

use crate::print::to_text;
use crate::time::{DAY, Nanos, SECOND, Zone, raw_values, tick, ticks, typed_values};
use crate::{Dialect, Result, SqlError, SqlState, type_name};

/// Casts arrays by the rules of one dialect, in one time zone.
#[derive(Debug, Clone, Copy)]
pub struct Caster<'a> {
    pub dialect: Dialect,
    pub zone: &'a Zone,
    /// A value that cannot be cast gives NULL, as with TRY_CAST.
    pub is_lenient: bool,
}

pub fn cannot_cast(from: &DataType, to: &DataType) -> SqlError {
    let error = SqlState::DatatypeMismatch.error(format!("cannot cast {} to {}", type_name(from), type_name(to)));
    if from.is_temporal() && to.is_numeric() || from.is_numeric() && to.is_temporal() {
        error.with_hint("Between numbers and times, use TO_TIMESTAMP_LTZ(n, 3) or EXTRACT(EPOCH FROM ts).")
    } else {
        error
    }
}

/// Whether there is a cast between the two types.
pub fn can_cast(from: &DataType, to: &DataType) -> bool {
    use DataType::{Boolean, Date32, Interval, List, Map, Struct, Time64, Timestamp};
    match (from, to) {
        (_, &JSON | &JSONB) => from.is_null() || from.is_string(),
        _ if from == to || from.is_null() || from.is_string() || to.is_string() => true,
        (List(from), List(to)) | (Map(from, _), Map(to, _)) => can_cast(from.data_type(), to.data_type()),
        (Struct(from), Struct(to)) => from.len() == to.len(),
        (Timestamp(..) | Date32, Timestamp(..)) | (Timestamp(..), Date32 | Time64(_)) => true,
        (Time64(_), Interval(_)) | (Interval(_), Time64(_)) => true,
        _ => (from.is_numeric() || *from == Boolean) && (to.is_numeric() || *to == Boolean),
    }
}

impl Caster<'_> {
    pub fn cast(self, array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
        let from = array.data_type();
        match (from, to) {
            _ if from == to => Ok(array.clone()),
            (DataType::Null, _) => Ok(new_null_array(to, array.len())),
            _ if !can_cast(from, to) => Err(cannot_cast(from, to)),
            (&JSON | &JSONB, _) => self.cast(&datafusion::arrow::compute::cast(array, &DataType::Utf8)?, to),
            (_, DataType::Utf8) => Ok(Arc::new(to_text(array, self.dialect, self.zone)?)),
            (_, DataType::Timestamp(unit, label)) if self.dialect == Dialect::Postgres && rounds(from, *unit) => {
                let exact = self.convert(array, &DataType::Timestamp(unit_of(from), label.clone()))?;
                let (values, fine) = raw_values(&exact)?;
                let rounded = |value| ticks(nearest(Nanos::from(value) * tick(fine), tick(*unit)), *unit);
                typed_values(values.try_unary::<_, Int64Type, _>(rounded)?, to)
            }
            (DataType::Timestamp(..), _) | (_, DataType::Timestamp(..)) => self.convert(array, to),
            _ if to.is_nested() => nested::cast(array, to, self),
            _ if from.is_string() => self.parse(convert_array(array, &DataType::Utf8, self.zone)?.as_string(), to),
            (DataType::Time64(_), _) | (_, DataType::Time64(_)) => between_time_and_interval(array),
            _ => self.cast_number(array, to),
        }
    }

    fn convert(self, array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
        Convert::new(array.data_type(), to, &self.zone.in_dialect(self.dialect), self.is_lenient)?
            .in_dialect(self.dialect)
            .run(array)
    }

    /// Passes on a value's cast error, or turns it into NULL if the cast is lenient.
    fn settle<T>(self, value: Result<T>) -> Result<Option<T>> {
        if self.is_lenient { Ok(value.ok()) } else { value.map(Some) }
    }
}

fn unit_of(data_type: &DataType) -> TimeUnit {
    if let DataType::Timestamp(unit, _) = data_type { *unit } else { TimeUnit::Second }
}

/// Whether a timestamp cast to `unit` may drop fraction digits, which Postgres rounds.
pub fn rounds(from: &DataType, unit: TimeUnit) -> bool {
    tick(unit) > tick(unit_of(from))
}

/// Rounds `time` to a multiple of `step`. As in Postgres, a half rounds away from its epoch, the year 2000.
pub(crate) fn nearest(time: Nanos, step: Nanos) -> Nanos {
    let since = time - 946_684_800 * SECOND;
    time - since + (since + since.signum() * (step / 2)) / step * step
}

/// The cast of a TIME to an interval, or back.
pub(crate) fn between_time_and_interval(array: &ArrayRef) -> Result<ArrayRef> {
    if let Some(times) = array.as_primitive_opt::<Time64MicrosecondType>() {
        let lengths = times.unary(|time| IntervalMonthDayNano::new(0, 0, time.wrapping_mul(1000)));
        return Ok(Arc::new(lengths as IntervalMonthDayNanoArray));
    }
    let intervals = array.as_primitive::<IntervalMonthDayNanoType>();
    Ok(Arc::new(intervals.unary(|it| it.nanoseconds.rem_euclid(DAY as i64) / 1000) as Time64MicrosecondArray))
}
