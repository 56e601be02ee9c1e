//! Functions that make times, count between them, and move them among zones.

use std::sync::Arc;

use chrono::{Datelike, NaiveDate};
use datafusion::arrow::array::{ArrayRef, Date32Array, Int64Array, StringArray, Time64MicrosecondArray};
use datafusion::arrow::datatypes::{DataType, IntervalMonthDayNano, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator};
use hopgate_exec::constant;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, LastCompiled, Lowering, ResultTyping, ScalarDefinition};
use hopgate_types::time::{
    DAY, HOUR, MILLISECOND, MINUTE, Nanos, SECOND, Zone, calendar, nanos_of, out_of_range, parse_interval,
    parse_timestamp, raw_values, scalar_interval, tick, ticks, typed_values, write_timestamp,
};
use hopgate_types::{Convert, Dialect, Result, SqlState};

use super::entry::{FunctionEntry, Meaning, Overload};
use super::fields::field_name;
use super::intervals::micros;
use crate::plan::{Typed, Typer};

static TIMESTAMPDIFF: ScalarDefinition = ScalarDefinition::new(
    "timestampdiff",
    &[Arg::Text, Arg::Time, Arg::Time],
    |_| DataType::Int64,
    FunctionBody::Kernel(timestampdiff),
)
.revision(1);
static CONVERT_TZ: ScalarDefinition =
    ScalarDefinition::new("convert_tz", &[Arg::Text; 3], |_| DataType::Utf8, FunctionBody::Kernel(convert_tz))
        .revision(1);
static MAKE_DATE: ScalarDefinition = ScalarDefinition::new(
    "make_date",
    &[Arg::Integer; 3],
    |_| DataType::Date32,
    FunctionBody::Kernel(|call| {
        Ok(Arc::new(call.each::<_, Date32Array>(|row| Ok(Some((date(call, row)? / DAY) as i32)))?))
    }),
)
.revision(1);
static MAKE_TIME: ScalarDefinition = ScalarDefinition::new(
    "make_time",
    &[Arg::Integer, Arg::Integer, Arg::Double],
    |_| DataType::Time64(TimeUnit::Microsecond),
    FunctionBody::Kernel(|call| {
        Ok(Arc::new(call.each::<_, Time64MicrosecondArray>(|row| Ok(Some((time(call, 0, row)? / 1000) as i64)))?))
    }),
);
static MAKE_TIMESTAMP: ScalarDefinition = ScalarDefinition::new(
    "make_timestamp",
    &[Arg::Integer, Arg::Integer, Arg::Integer, Arg::Integer, Arg::Integer, Arg::Double],
    |_| DataType::Timestamp(TimeUnit::Microsecond, None),
    FunctionBody::Kernel(|call| {
        let one = |row| ticks(date(call, row)? + time(call, 3, row)?, TimeUnit::Microsecond).map(Some);
        typed_values(call.each(one)?, call.returns)
    }),
);

const fn in_zone(name: &'static str, body: FunctionBody) -> ScalarDefinition {
    ScalarDefinition::new(name, &[Arg::Text, Arg::Time], on_other_clock, body)
}

static PG_TIMEZONE: ScalarDefinition =
    in_zone("pg_timezone", FunctionBody::Lowered(|call| at_zone(call, Dialect::Postgres)));
static FLINK_TIMEZONE: ScalarDefinition =
    in_zone("flink_timezone", FunctionBody::Lowered(|call| at_zone(call, Dialect::Flink))).revision(1);
/// AT TIME ZONE with a zone that differs from row to row.
static AT_ZONES: ScalarDefinition = in_zone("at_zones", FunctionBody::Kernel(at_zones));

pub(super) static INTERNAL: &[&ScalarDefinition] = &[&PG_TIMEZONE, &FLINK_TIMEZONE, &AT_ZONES];

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["timestampadd"],
        Meaning::Flink(&[Overload::Composed(timestampadd)]),
        "`(unit, count, time)` the time so many units later",
    ),
    FunctionEntry::new(
        &["timestampdiff"],
        Meaning::Flink(&[Overload::Own(&TIMESTAMPDIFF)]),
        "`(unit, from, to)` the whole units between two times",
    ),
    FunctionEntry::new(
        &["timezone"],
        Meaning::ByDialect { postgres: &[Overload::Composed(timezone)], flink: &[Overload::Composed(timezone)] },
        "`(zone, time)` as `time AT TIME ZONE zone`: an instant's wall time there, or a wall time's instant",
    ),
    FunctionEntry::new(
        &["convert_tz"],
        Meaning::Flink(&[Overload::Own(&CONVERT_TZ)]),
        "`(text, from, to)` a wall time's text in another zone",
    ),
    FunctionEntry::new(&["date"], Meaning::Postgres(&[Overload::Composed(to_date)]), "`(time)` its date"),
    FunctionEntry::new(&["make_date"], Meaning::Postgres(&[Overload::Own(&MAKE_DATE)]), "`(year, month, day)` a date"),
    FunctionEntry::new(
        &["make_time"],
        Meaning::Postgres(&[Overload::Own(&MAKE_TIME)]),
        "`(hour, minute, seconds)` a time of day",
    ),
    FunctionEntry::new(
        &["make_timestamp"],
        Meaning::Postgres(&[Overload::Own(&MAKE_TIMESTAMP)]),
        "`(year, month, day, hour, minute, seconds)` a wall time",
    ),
    FunctionEntry::new(
        &["to_time"],
        Meaning::Extension(&[Overload::Composed(to_time)]),
        "`(text[, format…])` a time of day, by formats such as `%H:%M`",
    ),
];

fn to_date(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [time] = args else { return Ok(None) };
    typer.cast(time.clone(), &DataType::Date32).map(Some)
}

fn to_time(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let micros = DataType::Time64(TimeUnit::Microsecond);
    let time = typer.try_library("to_time", args)?;
    Ok(time.map(|time| Typed::new(datafusion::logical_expr::cast(time.expr, micros.clone()), micros)))
}

fn date(call: &CallBatch<'_>, row: usize) -> Result<Nanos> {
    let [year, month, day] = [0, 1, 2].map(|place| call.integer_or(place, row, 0));
    let date = || NaiveDate::from_ymd_opt(year.try_into().ok()?, month.try_into().ok()?, day.try_into().ok()?);
    let date = date().filter(|_| year > 0);
    date.map(|date| nanos_of(date.into()))
        .ok_or_else(|| SqlState::DatetimeFieldOverflow.error(format!("{year}-{month:02}-{day:02} is no date")))
}

fn time(call: &CallBatch<'_>, first: usize, row: usize) -> Result<Nanos> {
    let ([hour, minute], seconds) =
        ([0, 1].map(|it| call.integer_or(first + it, row, 0)), call.double_or(first + 2, row, 0.0));
    let time = Nanos::from(hour) * HOUR + Nanos::from(minute) * MINUTE + micros(seconds * 1e6)?;
    if hour < 0 || !(0..60).contains(&minute) || !(0.0..=60.0).contains(&seconds) || time > DAY {
        return Err(SqlState::DatetimeFieldOverflow.error(format!("{hour}:{minute:02}:{seconds} is no time of day")));
    }
    Ok(time)
}

fn timestampadd(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [unit, count, time] = args else { return Ok(None) };
    let one: IntervalMonthDayNano = parse_interval("1", Some(field_name(unit.text().unwrap_or_default())?), None)?;
    let count = if count.is_untyped() { typer.cast(count.clone(), &DataType::Int64)? } else { count.clone() };
    let length =
        typer.binary(Typed::literal(ScalarValue::IntervalMonthDayNano(Some(one))), Operator::Multiply, count)?;
    let micros = DataType::Timestamp(TimeUnit::Microsecond, None);
    let time = if time.is_untyped() { typer.cast(time.clone(), &micros)? } else { time.clone() };
    typer.binary(time, Operator::Plus, length).map(Some)
}

fn timestampdiff(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let (from, to, mut unit) = (call.wall_times(1)?, call.wall_times(2)?, LastCompiled::default());
    let whole_months = |from: Nanos, to: Nanos| -> Result<Nanos> {
        let (earlier, later) = (calendar(from.min(to))?, calendar(from.max(to))?);
        let months = (later.year() - earlier.year()) * 12 + later.month() as i32 - earlier.month() as i32;
        let reached = earlier.checked_add_months(chrono::Months::new(months as u32)).is_some_and(|it| it <= later);
        Ok(Nanos::from(months - i32::from(!reached)) * (to - from).signum())
    };
    let counts: Int64Array = call.each(|row| {
        let (from, to) = (from(row)?, to(row)?);
        let count = match *unit.get(call.text_or(0, row, ""), field_name)? {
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

fn on_other_clock(call: &ResultTyping<'_>) -> DataType {
    match &call.types[1] {
        DataType::Timestamp(unit, None) => call.instant(*unit),
        DataType::Timestamp(unit, Some(_)) => DataType::Timestamp(*unit, None),
        other => other.clone(),
    }
}

fn timezone(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [zone, time] = args else { return Ok(None) };
    // Postgres takes a date, or a literal, for an instant.
    let is_instant = typer.is_postgres() && (time.is_untyped() || time.data_type == DataType::Date32);
    let instant = DataType::Timestamp(TimeUnit::Microsecond, Some(typer.zone.name().clone()));
    let time = if is_instant { typer.cast(time.clone(), &instant)? } else { time.clone() };
    let known = constant(&zone.expr)?;
    if let Some((0, east)) = known.as_ref().and_then(scalar_interval) {
        let name =
            format!("{}{}:{:02}", if east < 0 { '-' } else { '+' }, east.abs() / HOUR, east.abs() % HOUR / MINUTE);
        return typer.try_call(&FLINK_TIMEZONE, &[Typed::literal(name), time]);
    }
    let definition = match typer.dialect {
        _ if known.is_none_or(|it| it.is_null()) && !matches!(zone.expr, Expr::Placeholder(_)) => &AT_ZONES,
        Dialect::Postgres => &PG_TIMEZONE,
        Dialect::Flink => &FLINK_TIMEZONE,
    };
    typer.try_call(definition, &[zone.clone(), time])
}

fn at_zone(call: &Lowering<'_>, dialect: Dialect) -> Result<Expr> {
    let name = call.text(0)?;
    let zone = if dialect == Dialect::Postgres { Zone::parse_in_expression(&name) } else { Zone::parse(&name) }?;
    Convert::expr(call.args[1].clone(), &call.types[1], call.returns, &zone.in_dialect(dialect))
}

fn at_zones(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let ((times, unit), mut last) = (raw_values(&call.args[1])?, LastCompiled::default());
    let moved = call.each(|row| {
        let zone = last.get(call.text_or(0, row, ""), Zone::parse_in_expression)?;
        let time = Nanos::from(times.value(row)) * tick(unit);
        let is_to_wall = matches!(call.returns, DataType::Timestamp(_, None));
        ticks(if is_to_wall { zone.to_local(time) } else { zone.to_instant_later(time) }?, unit).map(Some)
    })?;
    typed_values(moved, call.returns)
}

fn convert_tz(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let (mut from, mut to) = (LastCompiled::default(), LastCompiled::default());
    let texts: StringArray = call.each(|row| {
        let from = from.get(call.text_or(1, row, ""), Zone::parse)?;
        let to = to.get(call.text_or(2, row, ""), Zone::parse)?;
        let Some((time, _)) = parse_timestamp(call.text_or(0, row, "")) else {
            return Ok(None);
        };
        let mut out = String::new();
        write_timestamp(&mut out, to.to_local(from.to_instant_later(time)?)?, TimeUnit::Second)?;
        Ok(Some(out))
    })?;
    Ok(Arc::new(texts))
}
