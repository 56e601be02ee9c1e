//! The functions that round a time to a bucket: `date_trunc`, `FLOOR … TO`, `CEIL … TO`, `date_bin`, `time_bucket`.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, IntervalMonthDayNanoArray};
use datafusion::arrow::datatypes::{DataType, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit, TimeUnit};
use datafusion::logical_expr::Expr;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, LastCompiled, Lowering, ScalarDefinition};
use hopgate_exec::{Bucket, BucketStep, constant};
use hopgate_types::time::{
    DAY, Grid, HOUR, MILLISECOND, MINUTE, MONDAY, Nanos, SECOND, Zone, parse_timestamp, scalar_interval, scalar_nanos,
    tick,
};
use hopgate_types::{Convert, Dialect, Result, SqlError, SqlState, convert_array, type_name};

use super::casts::CORRECTED;
use super::entry::{FunctionEntry, Meaning, Overload};
use super::fields::field_name;
use crate::plan::{Typed, Typer};

const MONDAY_IN_2000: Nanos = 10_959 * DAY;

const fn rounding(
    name: &'static str,
    takes: &'static [Arg],
    lower: fn(&Lowering<'_>) -> Result<Expr>,
) -> ScalarDefinition {
    ScalarDefinition::new(name, takes, |it| it.types[1].clone(), FunctionBody::Lowered(lower)).revision(1)
}

static DATE_TRUNC: ScalarDefinition = rounding("date_trunc", &[Arg::Text, Arg::Time, Arg::Text], |call| {
    bucket(call, 1, step_of(&call.text(0)?, MONDAY)?, false, zone_at(call, 2)?)
})
.optional(1);
pub(crate) static FLOOR_TIME: ScalarDefinition =
    rounding("floor_time", &[Arg::Text, Arg::Any], |call| round_to_unit(call, false));
pub(crate) static CEIL_TIME: ScalarDefinition =
    rounding("ceil_time", &[Arg::Text, Arg::Any], |call| round_to_unit(call, true));
static DATE_BIN: ScalarDefinition = rounding("date_bin", &[Arg::Interval, Arg::Time, Arg::Any], date_bin).optional(1);
static TIME_BUCKET: ScalarDefinition =
    rounding("time_bucket", &[Arg::Interval, Arg::Time, Arg::Any], time_bucket).optional(1);
static TRUNCATE_INTERVAL: ScalarDefinition = ScalarDefinition::new(
    "truncate_interval",
    &[Arg::Text, Arg::Interval],
    |it| it.types[1].clone(),
    FunctionBody::Kernel(truncate_interval),
);

pub(super) static INTERNAL: &[&ScalarDefinition] = &[&TRUNCATE_INTERVAL];

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["date_trunc"],
        Meaning::Postgres(&[Overload::Composed(date_trunc)]),
        "`(unit, time[, zone])` the start of its unit; a week begins on Monday, and a date gives an instant",
    ),
    FunctionEntry::new(
        &["datetrunc"],
        Meaning::Extension(&[Overload::Composed(date_trunc)]),
        "`(unit, time)` as `date_trunc`",
    ),
    FunctionEntry::new(
        &["date_bin"],
        Meaning::Postgres(&[Overload::Composed(date_bin_of)]),
        "`(interval, time[, origin])` the start of its bucket, whatever the wall clock does",
    ),
    FunctionEntry::new(
        &["time_bucket"],
        Meaning::Extension(&[Overload::Own(&TIME_BUCKET)]),
        "`(interval, time[, zone, offset or origin])` the start of its bucket, as in TimescaleDB",
    ),
];

/// Casts a time to an instant, as Postgres does with a date argument.
fn as_instant(typer: &Typer, time: &Typed) -> Result<Typed> {
    let unit = if let DataType::Timestamp(unit, _) = time.data_type { unit } else { TimeUnit::Second };
    let typer = typer.under(Dialect::Postgres);
    typer.call(&CORRECTED, &[typer.cast(time.clone(), &DataType::Timestamp(unit, Some(typer.zone.name().clone())))?])
}

fn date_trunc(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let mut args = args.to_vec();
    match args.get(1).map(|time| &time.data_type) {
        Some(DataType::Interval(_)) => return typer.try_call(&TRUNCATE_INTERVAL, &args),
        Some(DataType::Date32) => args[1] = as_instant(typer, &args[1])?,
        Some(DataType::Timestamp(_, None)) if args.len() == 3 => args[1] = as_instant(typer, &args[1])?,
        _ => {}
    }
    typer.try_call(&DATE_TRUNC, &args)
}

/// A bucket's start is as precise as its length and its origin.
fn date_bin_of(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [length, time, origin @ ..] = args else { return Ok(None) };
    let has_instant = origin.iter().any(|it| matches!(it.data_type, DataType::Timestamp(_, Some(_))));
    let has_wall_time = origin.iter().any(|it| matches!(it.data_type, DataType::Timestamp(_, None)));
    let mut time = match time.data_type {
        DataType::Date32 if !has_wall_time && !origin.is_empty() => as_instant(typer, time)?,
        DataType::Timestamp(_, None) if has_instant => as_instant(typer, time)?,
        _ => time.clone(),
    };
    let length = if length.is_untyped() {
        typer.cast(length.clone(), &DataType::Interval(IntervalUnit::MonthDayNano))?
    } else {
        length.clone()
    };
    if let DataType::Timestamp(unit, label) = time.data_type.clone() {
        let width = constant(&length.expr)?.as_ref().and_then(scalar_interval).map(|(_, width)| width);
        let start = origin.first().map(|it| constant(&it.expr)).transpose()?.flatten();
        let start = start.and_then(|it| scalar_nanos(&it).or_else(|| Some(parse_timestamp(it.try_as_str()??)?.0)));
        if unit != TimeUnit::Nanosecond && width.into_iter().chain(start).any(|it| it % tick(unit) != 0) {
            time = typer.call(&CORRECTED, &[typer.cast(time, &DataType::Timestamp(TimeUnit::Microsecond, label))?])?;
        }
    }
    typer.try_call(&DATE_BIN, &[&[length, time], origin].concat())
}

fn truncate_interval(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let (values, mut unit) = (call.args[1].as_primitive::<IntervalMonthDayNanoType>(), LastCompiled::default());
    let truncated: IntervalMonthDayNanoArray = call.each(|row| {
        let value = values.value(row);
        Ok(Some(match *unit.get(call.text_or(0, row, ""), |unit| step_of(unit, 0))? {
            BucketStep::Months(months) | BucketStep::Era(months) => {
                IntervalMonthDayNano::new(value.months / months * months, 0, 0)
            }
            BucketStep::Fixed(grid) if grid.width() > DAY => {
                return Err(SqlError::unsupported("rounding an interval to a week"));
            }
            BucketStep::Fixed(grid) if grid.width() == DAY => IntervalMonthDayNano { nanoseconds: 0, ..value },
            BucketStep::Fixed(grid) => IntervalMonthDayNano {
                nanoseconds: value.nanoseconds - value.nanoseconds % grid.width() as i64,
                ..value
            },
        }))
    })?;
    Ok(Arc::new(truncated))
}

fn step_of(unit: &str, week_start: Nanos) -> Result<BucketStep> {
    let fixed = |width| BucketStep::Fixed(Grid::new(width, 0));
    Ok(match field_name(unit).unwrap_or_default() {
        "microsecond" => fixed(1000),
        "millisecond" => fixed(MILLISECOND),
        "second" => fixed(SECOND),
        "minute" => fixed(MINUTE),
        "hour" => fixed(HOUR),
        "day" => fixed(DAY),
        "week" => BucketStep::Fixed(Grid::new(7 * DAY, week_start)),
        "month" => BucketStep::Months(1),
        "quarter" => BucketStep::Months(3),
        "year" => BucketStep::Months(12),
        "decade" => BucketStep::Months(120),
        "century" => BucketStep::Era(1200),
        "millennium" => BucketStep::Era(12_000),
        _ => {
            return Err(SqlState::InvalidParameterValue.error(format!("cannot round a time to \"{unit}\"")).with_hint(
                "The units are microsecond, millisecond, second, minute, hour, day, week, month, quarter, year, decade, century and millennium.",
            ));
        }
    })
}

fn zone_at(call: &Lowering<'_>, index: usize) -> Result<Zone> {
    match call.args.get(index) {
        Some(_) => Zone::parse_posix(&call.text(index)?),
        None => Ok(call.zone.clone()),
    }
}

fn bucket(call: &Lowering<'_>, index: usize, step: BucketStep, up: bool, zone: Zone) -> Result<Expr> {
    let (time, given) = (call.args[index].clone(), &call.types[index]);
    match given {
        DataType::Timestamp(unit, label) => Ok(Bucket::expr(time, *unit, step, up, label.as_ref().map(|_| &zone))),
        DataType::Date32 => {
            let timestamp = DataType::Timestamp(TimeUnit::Second, None);
            let edge = Bucket::expr(Convert::expr(time, given, &timestamp, &zone)?, TimeUnit::Second, step, up, None);
            Convert::expr(edge, &timestamp, given, &zone)
        }
        other => {
            let message =
                format!("only a timestamp or a date can be rounded to a unit of time, not {}", type_name(other));
            Err(SqlState::DatatypeMismatch.error(message))
        }
    }
}

/// Flink's weeks begin on Sunday; those of `date_trunc` on Monday.
fn round_to_unit(call: &Lowering<'_>, up: bool) -> Result<Expr> {
    bucket(call, 1, step_of(&call.text(0)?, MONDAY - DAY)?, up, call.zone.clone())
}

fn stride(call: &Lowering<'_>, origin: Option<Nanos>, default_origin: Nanos) -> Result<BucketStep> {
    match scalar_interval(&call.constant(0)?) {
        Some((0, width)) if width > 0 => Ok(BucketStep::Fixed(Grid::new(width, origin.unwrap_or(default_origin)))),
        Some((months, 0)) if months > 0 && origin.is_none() => Ok(BucketStep::Months(months)),
        Some((months, 0)) if months > 0 => {
            Err(SqlError::unsupported(format!("{} of months with an origin", call.name)))
        }
        _ => Err(SqlState::InvalidParameterValue
            .error(format!("the interval of {} must be positive, and either months or a fixed length", call.name))),
    }
}

fn origin(call: &Lowering<'_>, data_type: &DataType) -> Result<Option<Nanos>> {
    let origin = convert_array(&call.constant(2)?.to_array()?, data_type, call.zone)?;
    Ok(scalar_nanos(&datafusion::common::ScalarValue::try_from_array(&origin, 0)?))
}

/// As in Postgres, the buckets of an instant have one length whatever the wall clock does.
fn date_bin(call: &Lowering<'_>) -> Result<Expr> {
    let origin = if call.args.len() > 2 { origin(call, &call.types[1])? } else { None };
    bucket(call, 1, stride(call, origin, 0)?, false, Zone::default())
}

/// As in TimescaleDB, the third argument is a zone, an offset or an origin.
fn time_bucket(call: &Lowering<'_>) -> Result<Expr> {
    let mut zone = call.zone.clone();
    let origin = match call.types.get(2) {
        None => None,
        Some(DataType::Utf8) if parse_timestamp(&call.text(2)?).is_none() => {
            zone = zone_at(call, 2)?;
            None
        }
        Some(DataType::Interval(_)) => match scalar_interval(&call.constant(2)?) {
            Some((0, offset)) => Some(MONDAY_IN_2000 + offset),
            _ => return Err(SqlError::unsupported("time_bucket with an offset of months")),
        },
        Some(_) => origin(call, &DataType::Timestamp(TimeUnit::Microsecond, None))?,
    };
    bucket(call, 1, stride(call, origin, MONDAY_IN_2000)?, false, zone)
}
