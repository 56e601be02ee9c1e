//! Computing with intervals, which have months, days and a length, as in Postgres.

use std::sync::Arc;

use chrono::{Datelike, Timelike};
use datafusion::arrow::array::{ArrayRef, AsArray, Date32Array, Int32Array, IntervalMonthDayNanoArray};
use datafusion::arrow::datatypes::{
    DataType, Date32Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit, i256,
};
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::numeric::{decimals, division_by_zero, from_unscaled};
use hopgate_types::time::{
    DAY, HOUR, MINUTE, Nanos, SECOND, Zone, calendar, nanos_of, out_of_range, raw_values, tick, ticks, typed_values,
};
use hopgate_types::{Dialect, Result, SqlError, SqlState};

use super::entry::{FunctionEntry, Meaning, Overload};
use crate::plan::{Typed, Typer};

const fn giving_interval(
    name: &'static str,
    takes: &'static [Arg],
    kernel: fn(&CallBatch<'_>) -> Result<ArrayRef>,
) -> ScalarDefinition {
    ScalarDefinition::new(name, takes, |_| DataType::Interval(IntervalUnit::MonthDayNano), FunctionBody::Kernel(kernel))
}

pub(crate) static TIMES_INTEGER: ScalarDefinition =
    giving_interval("interval_times", &[Arg::Interval, Arg::Integer], |call| {
        each_interval(call, |row| {
            let ([months, days, length], by) = (parts(call, 0, row), Nanos::from(call.integer_or(1, row, 0)));
            interval(months * by, days * by, length * by)
        })
    })
    .revision(1);
pub(crate) static TIMES: ScalarDefinition =
    giving_interval("interval_times_double", &[Arg::Interval, Arg::Double], |call| {
        each_interval(call, |row| scaled(parts(call, 0, row), |part| part * call.double_or(1, row, 0.0)))
    });
pub(crate) static OVER: ScalarDefinition = giving_interval("interval_over", &[Arg::Interval, Arg::Double], |call| {
    each_interval(call, |row| match call.double_or(1, row, 0.0) {
        0.0 => Err(division_by_zero()),
        divisor => scaled(parts(call, 0, row), |part| part / divisor),
    })
});
/// The interval between two timestamps. Each whole 24 hours is counted as a day.
pub(crate) static DIFFERENCE: ScalarDefinition = giving_interval("difference", &[Arg::Time; 2], |call| {
    let ((later, unit), (earlier, _)) = (raw_values(&call.args[0])?, raw_values(&call.args[1])?);
    each_interval(call, |row| {
        let length = (Nanos::from(later.value(row)) - Nanos::from(earlier.value(row))) * tick(unit);
        interval(0, length / DAY, length % DAY)
    })
});
pub(crate) static ADD_DAYS: ScalarDefinition =
    ScalarDefinition::new("add_days", &[Arg::Any, Arg::Integer], |_| DataType::Date32, FunctionBody::Kernel(add_days));
pub(crate) static DAYS_BETWEEN: ScalarDefinition =
    ScalarDefinition::new("days_between", &[Arg::Any; 2], |_| DataType::Int32, FunctionBody::Kernel(days_between))
        .infallible();

const fn moving(name: &'static str, kernel: fn(&CallBatch<'_>) -> Result<ArrayRef>) -> ScalarDefinition {
    ScalarDefinition::new(
        name,
        &[Arg::Time, Arg::Interval],
        |it| it.types[0].clone(),
        FunctionBody::ZonedKernel(kernel),
    )
}

pub(crate) static PG_MOVE_INSTANT: ScalarDefinition =
    moving("pg_add_to_instant", |call| move_instant(call, Dialect::Postgres));
pub(crate) static FLINK_MOVE_INSTANT: ScalarDefinition =
    moving("add_to_instant", |call| move_instant(call, Dialect::Flink));

/// An interval's months, days or nanoseconds, selected by 0, 1 or 2. SUM adds up intervals part by part.
pub(crate) static PART: ScalarDefinition = ScalarDefinition::new(
    "interval_part",
    &[Arg::Interval, Arg::Integer],
    |_| DataType::Decimal128(19, 0),
    FunctionBody::Kernel(|call| {
        let part = |row| Ok(parts(call, 0, row).get(call.integer_or(1, row, 0) as usize).copied().map(i256::from_i128));
        from_unscaled(call.each(part)?, call.returns)
    }),
)
.infallible();
pub(crate) static FROM_PARTS: ScalarDefinition = giving_interval("interval_of", &[Arg::Number; 3], |call| {
    let parts = [decimals(&call.args[0])?, decimals(&call.args[1])?, decimals(&call.args[2])?];
    each_interval(call, |row| {
        let [months, days, length] = parts.each_ref().map(|part| part(row).digits.as_i128());
        interval(months, days, length)
    })
});

static AGE: ScalarDefinition =
    ScalarDefinition { body: FunctionBody::ZonedKernel(age), ..giving_interval("age", &[Arg::Time; 2], age) };
static MAKE_INTERVAL: ScalarDefinition = giving_interval(
    "make_interval",
    &[Arg::Integer, Arg::Integer, Arg::Integer, Arg::Integer, Arg::Integer, Arg::Integer, Arg::Double],
    |call| {
        each_interval(call, |row| {
            let [years, months, weeks, days, hours, minutes] =
                [0, 1, 2, 3, 4, 5].map(|place| Nanos::from(call.integer_or(place, row, 0)));
            let seconds = micros(call.double_or(6, row, 0.0) * 1e6)?;
            interval(years * 12 + months, weeks * 7 + days, hours * HOUR + minutes * MINUTE + seconds)
        })
    },
)
.optional(6);
static JUSTIFY_HOURS: ScalarDefinition = giving_interval("justify_hours", &[Arg::Interval], |call| {
    each_interval(call, |row| {
        let [months, days, length] = parts(call, 0, row);
        interval(months, (days * DAY + length) / DAY, (days * DAY + length) % DAY)
    })
});
static JUSTIFY_DAYS: ScalarDefinition = giving_interval("justify_days", &[Arg::Interval], |call| {
    each_interval(call, |row| {
        let [months, days, length] = parts(call, 0, row);
        interval((months * 30 + days) / 30, (months * 30 + days) % 30, length)
    })
});
static JUSTIFY_INTERVAL: ScalarDefinition = giving_interval("justify_interval", &[Arg::Interval], |call| {
    each_interval(call, |row| {
        let [months, days, length] = parts(call, 0, row);
        let all = (months * 30 + days) * DAY + length;
        interval(all / (30 * DAY), all % (30 * DAY) / DAY, all % DAY)
    })
});

pub(super) static INTERNAL: &[&ScalarDefinition] = &[
    &TIMES_INTEGER,
    &TIMES,
    &OVER,
    &DIFFERENCE,
    &ADD_DAYS,
    &DAYS_BETWEEN,
    &PG_MOVE_INSTANT,
    &FLINK_MOVE_INSTANT,
    &PART,
    &FROM_PARTS,
    &AGE,
];

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["age"],
        Meaning::Postgres(&[Overload::Composed(age_of)]),
        "`([later, ]earlier)` the difference in years, months, days and time; from today's midnight by default",
    ),
    FunctionEntry::new(
        &["make_interval"],
        Meaning::Postgres(&[Overload::Own(&MAKE_INTERVAL)]),
        "`(years[, months, weeks, days, hours, mins, secs])` an interval; the arguments may be named",
    ),
    FunctionEntry::new(
        &["justify_hours"],
        Meaning::Postgres(&[Overload::Own(&JUSTIFY_HOURS)]),
        "`(interval)` with 24 hours as a day",
    ),
    FunctionEntry::new(
        &["justify_days"],
        Meaning::Postgres(&[Overload::Own(&JUSTIFY_DAYS)]),
        "`(interval)` with 30 days as a month",
    ),
    FunctionEntry::new(
        &["justify_interval"],
        Meaning::Postgres(&[Overload::Own(&JUSTIFY_INTERVAL)]),
        "`(interval)` with 24 hours as a day, 30 days as a month, and one sign",
    ),
];

fn parts(call: &CallBatch<'_>, index: usize, row: usize) -> [Nanos; 3] {
    let value = call.args[index].as_primitive::<IntervalMonthDayNanoType>().value(row);
    [value.months.into(), value.days.into(), value.nanoseconds.into()]
}

fn too_long() -> SqlError {
    SqlState::DatetimeFieldOverflow.error("interval out of range")
}

pub(super) fn interval(months: Nanos, days: Nanos, length: Nanos) -> Result<IntervalMonthDayNano> {
    match (months.try_into(), days.try_into(), length.try_into()) {
        (Ok(months), Ok(days), Ok(length)) => Ok(IntervalMonthDayNano::new(months, days, length)),
        _ => Err(too_long()),
    }
}

fn each_interval(call: &CallBatch<'_>, one: impl Fn(usize) -> Result<IntervalMonthDayNano>) -> Result<ArrayRef> {
    Ok(Arc::new(call.each::<_, IntervalMonthDayNanoArray>(|row| one(row).map(Some))?))
}

/// Rounds a count of microseconds to an integer, and returns it in nanoseconds.
pub(super) fn micros(count: f64) -> Result<Nanos> {
    if count.abs() < 1e19 { Ok(count.round_ties_even() as Nanos * 1000) } else { Err(too_long()) }
}

/// Scales an interval. A fraction of a month spills into days, and a fraction of a day into hours. Each is rounded to a
/// millionth on the way.
fn scaled([months, days, length]: [Nanos; 3], scale: impl Fn(f64) -> f64) -> Result<IntervalMonthDayNano> {
    let rounded = |value: f64| (value * 1e6).round_ties_even() / 1e6;
    let (months, days) = (scale(months as f64), scale(days as f64));
    let spilt_days = rounded(months.fract() * 30.0);
    let spilt_seconds = rounded((days.fract() + spilt_days - spilt_days.trunc()) * 86_400.0);
    let more_days = (spilt_seconds / 86_400.0).trunc();
    let length = micros(scale((length / 1000) as f64) + (spilt_seconds - more_days * 86_400.0) * 1e6)?;
    interval(months as Nanos, (days.trunc() + spilt_days.trunc() + more_days) as Nanos, length)
}

fn add_days(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let days = call.args[0].as_primitive::<Date32Type>();
    let sums: Date32Array = call.each(|row| {
        let sum = Nanos::from(days.value(row)) + Nanos::from(call.integer_or(1, row, 0));
        calendar(sum * DAY).map(|_| Some(sum as i32))
    })?;
    Ok(Arc::new(sums))
}

fn days_between(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let [later, earlier] = [0, 1].map(|place| call.args[place].as_primitive::<Date32Type>());
    Ok(Arc::new(call.each::<_, Int32Array>(|row| Ok(later.value(row).checked_sub(earlier.value(row))))?))
}

/// Adds an interval to an instant. The months, and then the days, are added on the wall clock.
pub(super) fn moved(mut time: Nanos, [months, days, length]: [Nanos; 3], zone: &Zone) -> Result<Nanos> {
    if months != 0 {
        let (wall, count) = (calendar(zone.to_local(time)?)?, chrono::Months::new(months.unsigned_abs() as u32));
        let wall = if months < 0 { wall.checked_sub_months(count) } else { wall.checked_add_months(count) };
        time = zone.to_instant(nanos_of(wall.ok_or_else(out_of_range)?))?;
    }
    if days != 0 {
        time = zone.to_instant(zone.to_local(time)? + days * DAY)?;
    }
    Ok(time + length)
}

/// Adds intervals to instants. In Flink every day has 24 hours.
fn move_instant(call: &CallBatch<'_>, dialect: Dialect) -> Result<ArrayRef> {
    let ((times, unit), zone) = (raw_values(&call.args[0])?, call.zone.in_dialect(dialect));
    let sums = call.each(|row| {
        let [months, days, length] = parts(call, 1, row);
        let by = if dialect == Dialect::Flink { [months, 0, days * DAY + length] } else { [months, days, length] };
        ticks(moved(Nanos::from(times.value(row)) * tick(unit), by, &zone)?, unit).map(Some)
    })?;
    typed_values(sums, call.returns)
}

fn age_of(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let both = match args {
        [earlier] => vec![typer.function("current_date", &[])?, earlier.clone()],
        [_, _] => args.to_vec(),
        _ => return Ok(None),
    };
    typer.try_call(&AGE, &typer.unify(both)?)
}

/// Subtracts field from field, and borrows a month as the days of the earlier time's month.
fn age(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let (first, second) = (call.wall_times(0)?, call.wall_times(1)?);
    each_interval(call, |row| {
        let (first, second) = (first(row)?, second(row)?);
        let (earlier, later) = (calendar(first.min(second))?, calendar(first.max(second))?);
        let clock = |time: chrono::NaiveDateTime| {
            Nanos::from(time.num_seconds_from_midnight()) * SECOND + Nanos::from(time.nanosecond())
        };
        let mut months =
            Nanos::from((later.year() - earlier.year()) * 12 + later.month() as i32 - earlier.month() as i32);
        let length = clock(later) - clock(earlier);
        let mut days = Nanos::from(later.day()) - Nanos::from(earlier.day()) + length.div_euclid(DAY);
        if days < 0 {
            (days, months) = (days + Nanos::from(earlier.num_days_in_month()), months - 1);
        }
        let sign = if first < second { -1 } else { 1 };
        interval(sign * months, sign * days, sign * length.rem_euclid(DAY))
    })
}
