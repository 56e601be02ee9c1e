//! Functions that read a time from text. Postgres's fail on text that does not fit, and most of Flink's do not.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Date32Array, Int64Array};
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, LastCompiled, ResultTyping, ScalarDefinition};
use hopgate_types::time::{DAY, Nanos, SECOND, Zone, calendar, out_of_range, parse_timestamp, ticks, typed_values};
use hopgate_types::{Result, SqlError, SqlState};

use super::java::{JavaClass, NamedZone, Pattern, read_date, read_jdbc_literal, read_timestamp};
use super::postgres::{ResolvedTime, TimeTemplate};
use super::printer::DEFAULT_PATTERN;
use super::{unit_of_digits, unit_of_result};

const TEXT_AND_PATTERN: &[Arg] = &[Arg::Text, Arg::Text];

pub(super) static PG_TO_TIMESTAMP: ScalarDefinition = ScalarDefinition::new(
    "pg_to_timestamp",
    TEXT_AND_PATTERN,
    |call| call.instant(TimeUnit::Microsecond),
    FunctionBody::ZonedKernel(pg_to_timestamp),
);

pub(super) static PG_TO_DATE: ScalarDefinition = ScalarDefinition::new(
    "pg_to_date",
    TEXT_AND_PATTERN,
    |_| DataType::Date32,
    FunctionBody::Kernel(|call| Ok(Arc::new(read_by_template::<_, Date32Array>(call, |reading| date(reading.days))?))),
);

pub(super) static TO_TIMESTAMP: ScalarDefinition = ScalarDefinition::new(
    "to_timestamp",
    &[Arg::Text],
    |_| DataType::Timestamp(TimeUnit::Millisecond, None),
    FunctionBody::Kernel(|call| {
        let millis = |text| ticks(read_timestamp(text)?.0, TimeUnit::Millisecond).ok();
        typed_values(texts(call)?.map(|text| millis(text?)).collect(), call.returns)
    }),
)
.infallible();

pub(super) static TO_DATE: ScalarDefinition = ScalarDefinition::new(
    "to_date",
    &[Arg::Text],
    |_| DataType::Date32,
    FunctionBody::Kernel(|call| {
        Ok(Arc::new(texts(call)?.map(|text| read_date(text?)?.try_into().ok()).collect::<Date32Array>()))
    }),
)
.infallible();

pub(super) static FLINK_TO_TIMESTAMP: ScalarDefinition = ScalarDefinition::new(
    "flink_to_timestamp",
    TEXT_AND_PATTERN,
    |_| DataType::Timestamp(TimeUnit::Millisecond, None),
    FunctionBody::Kernel(|call| read_by_formatter(call, |_, wall, _| Ok(wall))),
);

pub(super) static FLINK_TO_DATE: ScalarDefinition =
    ScalarDefinition::new("flink_to_date", TEXT_AND_PATTERN, |_| DataType::Date32, FunctionBody::Kernel(flink_to_date));

pub(super) static TO_TIMESTAMP_LTZ: ScalarDefinition = ScalarDefinition::new(
    "text_to_timestamp_ltz",
    &[Arg::Text; 3],
    instant_type,
    FunctionBody::ZonedKernel(to_timestamp_ltz),
)
.optional(2);

pub(super) static UNIX_TIMESTAMP: ScalarDefinition = ScalarDefinition::new(
    "text_to_unix_timestamp",
    TEXT_AND_PATTERN,
    |_| DataType::Int64,
    FunctionBody::ZonedKernel(unix_timestamp),
)
.optional(1);

fn texts<'a>(call: &'a CallBatch<'_>) -> Result<impl Iterator<Item = Option<&'a str>>> {
    Ok(call.text(0).ok_or_else(|| SqlError::internal("only text can be read as a time"))?.iter())
}

/// The time, if it is one that can be shown.
fn in_calendar(time: Nanos) -> Result<Nanos> {
    calendar(time).map(|_| time)
}

fn date(days: i64) -> Result<i32> {
    in_calendar(Nanos::from(days) * DAY)?;
    i32::try_from(days).map_err(|_| out_of_range())
}

fn read_by_template<T, A: FromIterator<Option<T>>>(
    call: &CallBatch<'_>,
    finish: impl Fn(ResolvedTime) -> Result<T>,
) -> Result<A> {
    let mut last = LastCompiled::default();
    call.each(|row| {
        let (text, template) = (call.text_or(0, row, ""), call.text_or(1, row, ""));
        let reading = last.get(template, |template| Ok(TimeTemplate::parse(template)))?.read(text);
        reading.and_then(&finish).map(Some).map_err(|error| {
            error.within(format_args!("\"{text}\" does not fit the pattern '{template}'")).with_hint(
                "The pattern was read as Postgres's, such as YYYY-MM-DD HH24:MI:SS. \
                 Java's patterns, such as yyyy-MM-dd HH:mm:ss, need SET 'table.sql-dialect' = 'flink'.",
            )
        })
    })
}

fn pg_to_timestamp(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let values = read_by_template(call, |ResolvedTime { wall, offset, .. }| {
        let instant = offset.map_or_else(|| call.zone.to_instant_later(wall), |offset| Ok(wall - offset))?;
        ticks(in_calendar(instant)?, TimeUnit::Microsecond)
    })?;
    typed_values(values, call.returns)
}

/// Parses each row by a `DateTimeFormatter` pattern. `finish` turns the wall time and any named zone into the result.
fn read_by_formatter(
    call: &CallBatch<'_>,
    mut finish: impl FnMut(usize, Nanos, Option<NamedZone>) -> Result<Nanos>,
) -> Result<ArrayRef> {
    let (unit, mut last) = (unit_of_result(call)?, LastCompiled::default());
    let values = call.each(|row| {
        let text = call.text_or(0, row, "");
        let pattern =
            last.get(call.text_or(1, row, ""), |pattern| Pattern::parse(pattern, JavaClass::DateTimeFormatter))?;
        match pattern.read_strictly(text).or_else(|| Some((read_jdbc_literal(text)?, None))) {
            Some((wall, zone)) if in_calendar(wall).is_ok() => Ok(ticks(finish(row, wall, zone)?, unit).ok()),
            _ => Ok(None),
        }
    })?;
    typed_values(values, call.returns)
}

/// Flink takes the precision from the letters `S` that the pattern ends with.
fn instant_type(call: &ResultTyping<'_>) -> DataType {
    let digits = call.text(1).map_or(0, |pattern| pattern.len() - pattern.trim_end_matches('S').len());
    call.instant(unit_of_digits(digits as i64))
}

/// Text is in UTC, not in the connection's zone, unless it or the third argument names another.
fn to_timestamp_ltz(call: &CallBatch<'_>) -> Result<ArrayRef> {
    if call.args.len() > 1 {
        let mut last = LastCompiled::default();
        return read_by_formatter(call, |row, wall, named| match named {
            Some(NamedZone::Offset(offset)) => Ok(wall - offset),
            Some(NamedZone::Region(zone)) => zone.to_instant(wall),
            None => last.get(call.text_or(2, row, "UTC"), Zone::parse)?.to_instant(wall),
        });
    }
    let values = call.each(|row| {
        let text = call.text_or(0, row, "");
        let (wall, offset) = read_timestamp(text).ok_or_else(|| {
            SqlState::InvalidDatetimeFormat
                .error(format!("invalid input for a timestamp: \"{text}\""))
                .with_hint("Write it as 2022-08-01 12:00:00.000, or give a pattern.")
        })?;
        ticks(wall - offset.unwrap_or(0), TimeUnit::Millisecond).map(Some)
    })?;
    typed_values(values, call.returns)
}

fn simple_pattern(pattern: &str) -> Result<Pattern> {
    Pattern::parse(pattern, JavaClass::SimpleDateFormat)
}

/// The instant of a text that is on the clock of `zone` unless it names another.
fn read_instant(pattern: &Pattern, text: &str, zone: &Zone) -> Option<Nanos> {
    match pattern.read_leniently(text)? {
        (wall, Some(NamedZone::Offset(offset))) => Ok(wall - offset),
        (wall, Some(NamedZone::Region(zone))) => zone.to_instant_later(wall),
        (wall, None) => zone.to_instant_later(wall),
    }
    .ok()
}

fn flink_to_date(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let (mut last, utc) = (LastCompiled::default(), Zone::default());
    let dates: Date32Array = call.each(|row| {
        let instant = read_instant(last.get(call.text_or(1, row, ""), simple_pattern)?, call.text_or(0, row, ""), &utc);
        Ok(instant.and_then(|instant| date(instant.div_euclid(DAY) as i64).ok()))
    })?;
    Ok(Arc::new(dates))
}

/// As Flink's manual says, text that does not fit gives the smallest BIGINT.
fn unix_timestamp(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    let seconds: Int64Array = call.each(|row| {
        let text = call.text_or(0, row, "");
        let pattern = last.get(call.text_or(1, row, DEFAULT_PATTERN), simple_pattern)?;
        let instant = read_instant(pattern, text, call.zone).or_else(|| {
            let (wall, offset) = parse_timestamp(text).filter(|_| call.args.len() == 1)?;
            offset.map_or_else(|| call.zone.to_instant_later(wall).ok(), |offset| Some(wall - offset))
        });
        Ok(Some(instant.and_then(|instant| (instant / SECOND).try_into().ok()).unwrap_or(i64::MIN)))
    })?;
    Ok(Arc::new(seconds))
}
