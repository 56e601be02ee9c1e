//! Functions on times that need no pattern: fields, differences, zones and the clock.

use std::sync::Arc;

use chrono::Datelike;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array, IntervalMonthDayNanoArray, StringArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{
    DataType, Decimal128Type, Float64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit, TimeUnit,
};
use datafusion::logical_expr::{Expr, ScalarUDF, cast as cast_expr, lit};

use super::definition::{Arg, Body, Call, Definition, Typing};
use super::{Convert, Lowering, Part, convert_array};
use crate::time::{
    DAY, HOUR, MILLISECOND, MINUTE, Nanos, SECOND, Zone, calendar, nanos_of, out_of_range, parse_timestamp, raw_values,
    tick, ticks, typed_values, write_timestamp,
};
use crate::{Result, SqlState};

const MILLIS: TimeUnit = TimeUnit::Millisecond;

pub(super) const ALL: &[Definition] = &[
    Definition {
        names: &["date_part", "datepart"],
        takes: &[Arg::Text, Arg::Any],
        required: 2,
        returns: part_type,
        body: Body::Lowered(date_part),
    },
    Definition {
        names: &["timestampdiff"],
        takes: &[Arg::Text, Arg::Time, Arg::Time],
        required: 3,
        returns: |_| DataType::Int64,
        body: Body::Kernel(timestampdiff),
    },
    Definition {
        names: &["interval_times"],
        takes: &[Arg::Interval, Arg::Any],
        required: 2,
        returns: |_| DataType::Interval(IntervalUnit::MonthDayNano),
        body: Body::Kernel(interval_times),
    },
    Definition {
        names: &["add_to_instant"],
        takes: &[Arg::Time, Arg::Interval],
        required: 2,
        returns: |it| it.types[0].clone(),
        body: Body::ZonedKernel(add_to_instant),
    },
    Definition {
        names: &["timezone"],
        takes: &[Arg::Text, Arg::Time],
        required: 2,
        returns: |it| match &it.types[1] {
            DataType::Timestamp(unit, None) => it.instant(*unit),
            DataType::Timestamp(unit, Some(_)) => DataType::Timestamp(*unit, None),
            other => other.clone(),
        },
        body: Body::Lowered(|call| {
            Convert::expr(call.args[1].clone(), &call.types[1], call.returns, &Zone::parse(&call.text(0)?)?)
        }),
    },
    Definition {
        names: &["convert_tz"],
        takes: &[Arg::Text, Arg::Text, Arg::Text],
        required: 3,
        returns: |_| DataType::Utf8,
        body: Body::Kernel(convert_tz),
    },
    Definition {
        names: &["to_timestamp_ltz"],
        takes: &[Arg::Any, Arg::Integer],
        required: 1,
        returns: |it| it.instant(MILLIS),
        body: Body::ZonedKernel(to_timestamp_ltz),
    },
    Definition {
        names: &["now", "current_timestamp", "current_row_timestamp", "proctime"],
        takes: &[],
        required: 0,
        returns: |it| it.instant(MILLIS),
        body: Body::Ambient(clock),
    },
    Definition {
        names: &["localtimestamp"],
        takes: &[],
        required: 0,
        returns: |_| DataType::Timestamp(MILLIS, None),
        body: Body::Ambient(clock),
    },
    Definition {
        names: &["current_date", "today"],
        takes: &[],
        required: 0,
        returns: |_| DataType::Date32,
        body: Body::Ambient(clock),
    },
    Definition {
        names: &["current_time", "localtime"],
        takes: &[],
        required: 0,
        returns: |_| DataType::Time64(TimeUnit::Microsecond),
        body: Body::Ambient(clock),
    },
    Definition {
        names: &["unix_timestamp_now"],
        takes: &[],
        required: 0,
        returns: |_| DataType::Int64,
        body: Body::Ambient(|call| {
            let seconds = super::find("unix_timestamp", &call.settings.zone).map(|it| it.call(vec![call.now.clone()]));
            seconds.ok_or_else(|| crate::SqlError::internal("unix_timestamp is missing"))
        }),
    },
];

fn clock(call: &Lowering<'_>) -> Result<Expr> {
    let zone = &call.settings.zone;
    Convert::expr(call.now.clone(), &DataType::Timestamp(MILLIS, Some(zone.name().clone())), call.returns, zone)
}

/// The timestamp type as which a field is read from a value of this type.
fn as_timestamp(data_type: &DataType) -> Option<TimeUnit> {
    match data_type {
        DataType::Timestamp(unit, _) => Some(*unit),
        DataType::Date32 => Some(TimeUnit::Second),
        DataType::Utf8 => Some(TimeUnit::Microsecond),
        _ => None,
    }
}

fn part_type(call: &Typing<'_>) -> DataType {
    match (call.text(0).is_some_and(|field| field.eq_ignore_ascii_case("epoch")), as_timestamp(&call.types[1])) {
        (true, Some(unit)) => Part::epoch_type(unit),
        (true, None) => DataType::Float64,
        (false, _) => DataType::Int64,
    }
}

fn date_part(call: &Lowering<'_>) -> Result<Expr> {
    let field = call.text(0)?;
    let part = Part::parse(&field)?;
    let (value, given) = (call.args[1].clone(), &call.types[1]);
    let Some(unit) = as_timestamp(given) else {
        // A time of day or an interval.
        return Ok(cast_expr(datafusion::functions::expr_fn::date_part(lit(field), value), call.returns.clone()));
    };
    let time = match given {
        DataType::Timestamp(..) if part.is_epoch() => value,
        _ => Convert::expr(value, given, &DataType::Timestamp(unit, None), &call.settings.zone)?,
    };
    Ok(ScalarUDF::from(part).call(vec![time]))
}

fn timestampdiff(call: &Call<'_>) -> Result<ArrayRef> {
    let (from, to) = (call.wall_times(1)?, call.wall_times(2)?);
    let whole_months = |from: Nanos, to: Nanos| -> Result<Nanos> {
        let (earlier, later) = (calendar(from.min(to))?, calendar(from.max(to))?);
        let months = (later.year() - earlier.year()) * 12 + later.month() as i32 - earlier.month() as i32;
        let reached = earlier.checked_add_months(chrono::Months::new(months as u32)).is_some_and(|it| it <= later);
        Ok(Nanos::from(months - i32::from(!reached)) * (to - from).signum())
    };
    let counts: Int64Array = call.each(|row| {
        let (from, to) = (from(row)?, to(row)?);
        let count = match call.text_or(0, row, "") {
            "microsecond" => (to - from) / 1000,
            "millisecond" => (to - from) / MILLISECOND,
            "second" => (to - from) / SECOND,
            "minute" => (to - from) / MINUTE,
            "hour" => (to - from) / HOUR,
            "day" => (to - from) / DAY,
            "week" => (to - from) / (7 * DAY),
            "month" => whole_months(from, to)?,
            "quarter" => whole_months(from, to)? / 3,
            "year" => whole_months(from, to)? / 12,
            other => {
                return Err(
                    SqlState::InvalidParameterValue.error(format!("\"{other}\" is not a unit of TIMESTAMPDIFF"))
                );
            }
        };
        i64::try_from(count).map(Some).map_err(|_| out_of_range())
    })?;
    Ok(Arc::new(counts))
}

/// As in Postgres, a fraction of a month spills into days, and one of a day into hours.
fn interval_times(call: &Call<'_>) -> Result<ArrayRef> {
    let intervals = call.args[0].as_primitive::<IntervalMonthDayNanoType>();
    let factors = convert_array(&call.args[1], &DataType::Float64, call.zone)?;
    let factors = factors.as_primitive::<Float64Type>();
    let products: IntervalMonthDayNanoArray = call.each(|row| {
        let (interval, factor) = (intervals.value(row), factors.value(row));
        let months = f64::from(interval.months) * factor;
        let days = f64::from(interval.days) * factor + months.fract() * 30.0;
        let whole = i128::from(interval.nanoseconds).checked_mul(factor as i128);
        let rest = (interval.nanoseconds as f64 * factor.fract() + days.fract() * DAY as f64) / 1000.0;
        let nanos = whole.and_then(|whole| i64::try_from(whole + rest.round() as i128 * 1000).ok());
        match (nanos, i32::try_from(months as i64), i32::try_from(days as i64)) {
            (Some(nanos), Ok(months), Ok(days)) if factor.is_finite() => {
                Ok(Some(IntervalMonthDayNano::new(months, days, nanos)))
            }
            _ => Err(SqlState::DatetimeFieldOverflow.error("interval out of range")),
        }
    })?;
    Ok(Arc::new(products))
}

fn add_to_instant(call: &Call<'_>) -> Result<ArrayRef> {
    let ((times, unit), intervals) =
        (raw_values(&call.args[0])?, call.args[1].as_primitive::<IntervalMonthDayNanoType>());
    let sums = call.each(|row| {
        let (mut time, by) = (Nanos::from(times.value(row)) * tick(unit), intervals.value(row));
        if by.months != 0 || by.days != 0 {
            let (wall, months) = (calendar(call.zone.to_local(time)?)?, chrono::Months::new(by.months.unsigned_abs()));
            let wall = if by.months < 0 { wall.checked_sub_months(months) } else { wall.checked_add_months(months) };
            time = call.zone.to_instant(nanos_of(wall.ok_or_else(out_of_range)?) + Nanos::from(by.days) * DAY)?;
        }
        ticks(time + Nanos::from(by.nanoseconds), unit).map(Some)
    })?;
    typed_values(sums, call.returns)
}

fn convert_tz(call: &Call<'_>) -> Result<ArrayRef> {
    let (mut from, mut to) = (super::text::Last::default(), super::text::Last::default());
    let texts: StringArray = call.each(|row| {
        let from = from.get(call.text_or(1, row, ""), Zone::parse)?;
        let to = to.get(call.text_or(2, row, ""), Zone::parse)?;
        let Some((time, _)) = parse_timestamp(call.text_or(0, row, "")) else {
            return Ok(None);
        };
        let mut out = String::new();
        write_timestamp(&mut out, to.to_local(from.to_instant(time)?)?, TimeUnit::Second)?;
        Ok(Some(out))
    })?;
    Ok(Arc::new(texts))
}

fn to_timestamp_ltz(call: &Call<'_>) -> Result<ArrayRef> {
    if call.text(0).is_some() {
        return convert_array(&call.args[0], call.returns, call.zone);
    }
    since_epoch(call, |row| match call.integer_or(1, row, 3) {
        0 => Ok(SECOND),
        3 => Ok(MILLISECOND),
        other => Err(SqlState::InvalidParameterValue
            .error(format!("the precision of TO_TIMESTAMP_LTZ is 0 for seconds or 3 for milliseconds, not {other}"))),
    })
}

/// Reads the first argument as a number of `step`s since 1970. As in Flink, it is NULL outside
/// the years 0 to 9999.
pub(super) fn since_epoch(call: &Call<'_>, step: impl Fn(usize) -> Result<Nanos>) -> Result<ArrayRef> {
    let (DataType::Timestamp(unit, _), true) = (call.returns, call.args[0].data_type().is_numeric()) else {
        return Err(SqlState::DatatypeMismatch.error("a time since 1970 must be a number"));
    };
    let millionths = cast(&call.args[0], &DataType::Decimal128(28, 6))?;
    let millionths = millionths.as_primitive::<Decimal128Type>();
    let values = call.each(|row| {
        let time = millionths.is_valid(row).then_some(millionths.value(row) * (step(row)? / 1_000_000));
        time.filter(|time| crate::time::FOUR_DIGIT_YEARS.contains(time)).map(|time| ticks(time, *unit)).transpose()
    })?;
    typed_values(values, call.returns)
}
