//! Functions that print and read times and numbers by a pattern.
//!
//! The function decides what a pattern means, never the pattern's looks:
//!
//! | notation | functions |
//! |---|---|
//! | Postgres's templates | `to_char`, `to_number`, Postgres's `to_timestamp` and `to_date` |
//! | Java's `DateTimeFormatter` | DATE_FORMAT of a timestamp, Flink's TO_TIMESTAMP, TO_TIMESTAMP_LTZ |
//! | Java's `SimpleDateFormat` | DATE_FORMAT of text, FROM_UNIXTIME, UNIX_TIMESTAMP, Flink's TO_DATE |

mod civil;
mod date_format;
mod epoch;
mod from_text;
mod java;
mod postgres;
mod printer;
mod released;
mod to_char;

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::logical_expr::Expr;
use hopgate_exec::function::{CallBatch, Lowering, ScalarDefinition};
use hopgate_types::time::{Grid, Nanos, raw_values, tick};
use hopgate_types::{Convert, Result, Shift, SqlError};

pub(crate) use released::normalize_released_pattern;

use super::entry::Overload::{Composed, Own};
use super::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(crate) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["to_char"],
        Meaning::Postgres(&[Composed(to_char::bind)]),
        "`(value, template)` a time, interval or number as text, by a template such as `YYYY-MM-DD HH24:MI`",
    ),
    FunctionEntry::new(
        &["to_number"],
        Meaning::Postgres(&[Own(&to_char::TO_NUMBER)]),
        "`(text, template)` the number in the text, by a template such as `9,999.99`",
    ),
    FunctionEntry::new(
        &["date_format"],
        Meaning::Flink(&[Composed(|typer, args| {
            typer.try_call(if is_text(args) { &date_format::OF_TEXT } else { &date_format::OF_TIMESTAMP }, args)
        })]),
        "`(timestamp or text, pattern)` the time as text, by a Java pattern such as `yyyy-MM-dd HH:mm`",
    ),
    FunctionEntry::new(
        &["from_unixtime"],
        Meaning::Flink(&[Own(&date_format::FROM_UNIXTIME)]),
        "`(seconds[, pattern])` seconds since 1970 as text in the connection's zone, by a Java pattern",
    ),
    FunctionEntry::new(
        &["unix_timestamp"],
        Meaning::Flink(&[Own(&epoch::UNIX_TIMESTAMP_NOW), Composed(bind_unix_timestamp)]),
        "`([text[, pattern]])` or `(timestamp)` the seconds since 1970 of that time, or of now",
    ),
    FunctionEntry::new(
        &["to_timestamp"],
        Meaning::ByDialect {
            postgres: &[Own(&from_text::PG_TO_TIMESTAMP), Composed(bind_seconds)],
            flink: &[
                Composed(bind_postgres_template),
                Own(&from_text::FLINK_TO_TIMESTAMP),
                Composed(
                    |typer, args| {
                        if is_number(args) { Ok(None) } else { typer.try_call(&from_text::TO_TIMESTAMP, args) }
                    },
                ),
            ],
        },
        "`(text[, pattern])` the time in the text, by the dialect's patterns; `(seconds)` an instant since 1970",
    ),
    FunctionEntry::new(
        &["to_date"],
        Meaning::ByDialect {
            postgres: &[Own(&from_text::PG_TO_DATE)],
            flink: &[Own(&from_text::FLINK_TO_DATE), Own(&from_text::TO_DATE)],
        },
        "`(text[, pattern])` the date in the text, by the dialect's kind of pattern",
    ),
    FunctionEntry::new(
        &["to_timestamp_ltz"],
        Meaning::Flink(&[Composed(|typer, args| {
            typer.try_call(if is_text(args) { &from_text::TO_TIMESTAMP_LTZ } else { &epoch::TO_TIMESTAMP_LTZ }, args)
        })]),
        "`(number[, precision])` an instant since 1970, by default in ms; `(text[, pattern[, zone]])` that in the text",
    ),
];

/// Java's patterns have no letter `I`, so a template with `MI` has only Postgres's meaning. Dashboard tools put such a
/// filter around queries that are Flink's.
fn bind_postgres_template(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let has_minutes = |template: &str| template.split('\'').step_by(2).any(|fields| fields.contains("MI"));
    match args {
        [_, template] if template.text().is_some_and(has_minutes) => typer.try_call(&from_text::PG_TO_TIMESTAMP, args),
        _ => Ok(None),
    }
}

pub(crate) static INTERNAL: &[&ScalarDefinition] = &[
    &date_format::OF_TEXT,
    &date_format::OF_TIMESTAMP,
    &date_format::OF_WALL_TIME,
    &epoch::TO_TIMESTAMP,
    &epoch::TO_TIMESTAMP_LTZ,
    &epoch::UNIX_TIMESTAMP,
    &from_text::TO_TIMESTAMP,
    &from_text::TO_TIMESTAMP_LTZ,
    &from_text::UNIX_TIMESTAMP,
    &to_char::OF_INSTANT,
    &to_char::OF_INTERVAL,
    &to_char::OF_NUMBER,
    &to_char::OF_TIMESTAMP,
    &to_char::OF_WALL_TIME,
];

/// If `expr` prints a wall time by a constant pattern: that time, and the grid that the text shows.
pub(crate) fn formatted_grid(expr: &Expr) -> Option<(&Expr, Grid, Shift<'_>)> {
    let Expr::ScalarFunction(call) = expr else {
        return None;
    };
    let compile = match call.name() {
        name if name == date_format::OF_WALL_TIME.name => date_format::compile,
        name if name == to_char::OF_WALL_TIME.name => to_char::compile,
        _ => return None,
    };
    let format = compile(literal_text(call.args.get(1)?)?).ok()?;
    Some((call.args.first()?, Grid::new(format.resolution(), 0), Shift::None))
}

/// A parameter fits every overload, so the first argument's type chooses among them.
fn is_text(args: &[Typed]) -> bool {
    args.first().is_some_and(|value| value.data_type.is_string())
}

fn is_number(args: &[Typed]) -> bool {
    args.first().is_some_and(|value| value.data_type.is_numeric())
}

/// Postgres's `to_timestamp(seconds)`, which also takes a number in quotes. Other text is left to Flink's function.
fn bind_seconds(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let is_quoted_number =
        |value: &Typed| literal_text(&value.expr).is_some_and(|text| text.trim().parse::<f64>().is_ok());
    if is_text(args) && !args.iter().all(is_quoted_number) {
        return Ok(None);
    }
    typer.try_call(&epoch::TO_TIMESTAMP, args)
}

fn bind_unix_timestamp(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    match args {
        [time] if time.data_type.is_temporal() => typer.try_call(&epoch::UNIX_TIMESTAMP, args),
        _ => typer.try_call(&from_text::UNIX_TIMESTAMP, args),
    }
}

fn literal_text(expr: &Expr) -> Option<&str> {
    expr.as_literal()?.try_as_str()?
}

/// The first argument on the connection's wall clock.
fn wall_time(call: &Lowering<'_>) -> Result<Expr> {
    let DataType::Timestamp(unit, _) = &call.types[0] else {
        return Err(SqlError::internal(format!("{} lacks its timestamp", call.name)));
    };
    Convert::expr(call.args[0].clone(), &call.types[0], &DataType::Timestamp(*unit, None), call.zone)
}

/// Reads the first argument's timestamps as they are.
fn times(call: &CallBatch<'_>) -> Result<impl Fn(usize) -> Option<Nanos>> {
    let (values, unit) = raw_values(&call.args[0])?;
    Ok(move |row| Some(Nanos::from(values.value(row)) * tick(unit)))
}

/// The coarsest unit that holds `digits` digits of a second, and at least milliseconds.
fn unit_of_digits(digits: i64) -> TimeUnit {
    match digits {
        ..=3 => TimeUnit::Millisecond,
        4..=6 => TimeUnit::Microsecond,
        _ => TimeUnit::Nanosecond,
    }
}

fn unit_of_result(call: &CallBatch<'_>) -> Result<TimeUnit> {
    match call.returns {
        DataType::Timestamp(unit, _) => Ok(*unit),
        other => Err(SqlError::internal(format!("{other} is no timestamp"))),
    }
}
