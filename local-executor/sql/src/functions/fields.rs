//! EXTRACT, `date_part`, and the functions that give one field of a time.
//!
//! A field that both engines read alike from a timestamp is a [`DatePart`], which projections understand.

use chrono::Datelike;
use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, IntervalMonthDayNanoType, Time64MicrosecondType, TimeUnit, i256};
use datafusion::logical_expr::{ScalarUDF, cast};
use hopgate_exec::DatePart;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, LastCompiled, ResultTyping, ScalarDefinition};
use hopgate_types::numeric::{Decimal, NUMERIC, digits_of, from_unscaled};
use hopgate_types::time::{DAY, HOUR, MILLISECOND, MINUTE, Nanos, SECOND, calendar, raw_values, tick};
use hopgate_types::{Dialect, Result, SqlError, SqlState, type_name};

use super::casts::CORRECTED;
use super::entry::{FunctionEntry, Meaning, Overload};
use crate::plan::{Typed, Typer};

static PG_FIELD: ScalarDefinition = ScalarDefinition::new(
    "pg_field",
    &[Arg::Text, Arg::Any],
    field_type,
    FunctionBody::Kernel(|call| read(call, Dialect::Postgres)),
);
static FLINK_FIELD: ScalarDefinition = ScalarDefinition::new(
    "flink_field",
    &[Arg::Text, Arg::Any],
    |_| DataType::Int64,
    FunctionBody::Kernel(|call| read(call, Dialect::Flink)),
);
/// Like [`PG_FIELD`], for an instant, whose fields depend on the time zone.
static PG_ZONED_FIELD: ScalarDefinition = ScalarDefinition {
    name: "pg_zoned_field",
    body: FunctionBody::ZonedKernel(|call| read(call, Dialect::Postgres)),
    ..PG_FIELD
};

pub(super) static INTERNAL: &[&ScalarDefinition] = &[&PG_FIELD, &FLINK_FIELD, &PG_ZONED_FIELD];

macro_rules! field {
    ($names:expr, $meaning:ident, $field:literal, $summary:literal) => {
        FunctionEntry::new(
            $names,
            Meaning::$meaning(&[Overload::Composed(|typer, args| named(typer, $field, args))]),
            $summary,
        )
    };
}

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["extract"],
        Meaning::ByDialect { postgres: &[Overload::Composed(extract)], flink: &[Overload::Composed(extract)] },
        "`(field FROM time)` a field of a timestamp, date, time or interval",
    ),
    FunctionEntry::new(
        &["date_part"],
        Meaning::Postgres(&[Overload::Composed(date_part)]),
        "`(field, time)` the same, as a DOUBLE",
    ),
    FunctionEntry::new(
        &["datepart"],
        Meaning::Extension(&[Overload::Composed(date_part)]),
        "`(field, time)` as `date_part`",
    ),
    field!(&["year"], Flink, "year", "`(time)` its year"),
    field!(&["quarter"], Flink, "quarter", "`(time)` its quarter, from 1"),
    field!(&["month"], Flink, "month", "`(time)` its month, from 1"),
    field!(&["week"], Flink, "week", "`(time)` its ISO week"),
    field!(&["dayofyear"], Flink, "doy", "`(time)` its day of the year, from 1"),
    field!(&["dayofmonth"], Flink, "day", "`(time)` its day of the month"),
    field!(&["day"], Extension, "day", "`(time)` its day of the month"),
    field!(&["dayofweek"], Flink, "dow", "`(time)` its day of the week, with 1 for Sunday"),
    field!(&["hour"], Flink, "hour", "`(time)` its hour"),
    field!(&["minute"], Flink, "minute", "`(time)` its minute"),
    field!(&["second"], Flink, "second", "`(time)` its whole second"),
];

fn named(typer: &Typer, field: &str, args: &[Typed]) -> Result<Option<Typed>> {
    let [time] = args else { return Ok(None) };
    field_of(&typer.under(Dialect::Flink), &Typed::literal(field), time)
}

fn extract(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [field, time] = args else { return Ok(None) };
    let value = field_of(typer, field, time)?;
    value.map(|value| if typer.is_postgres() { typer.to_numeric(value) } else { Ok(value) }).transpose()
}

fn date_part(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let ([field, time], typer) = (args, typer.under(Dialect::Postgres)) else { return Ok(None) };
    let Some(value) = field_of(&typer, field, time)? else { return Ok(None) };
    // Arrow's cast is exact for milliseconds since 1970, and projections see through it.
    let double = match value.data_type {
        DataType::Decimal128(_, 0 | 3) => Typed::new(cast(value.expr, DataType::Float64), DataType::Float64),
        _ => typer.cast(value, &DataType::Float64)?,
    };
    typer.call(&CORRECTED, &[double]).map(Some)
}

fn field_of(typer: &Typer, field: &Typed, time: &Typed) -> Result<Option<Typed>> {
    let time = match &time.data_type {
        DataType::Timestamp(..) | DataType::Time64(_) | DataType::Interval(_) => time.clone(),
        DataType::Date32 => typer.cast(time.clone(), &DataType::Timestamp(TimeUnit::Second, None))?,
        DataType::Null | DataType::Utf8 => {
            typer.cast(time.clone(), &DataType::Timestamp(TimeUnit::Microsecond, None))?
        }
        _ => return Ok(None),
    };
    let name = field.text().map(field_name).transpose()?;
    let part = name.and_then(|name| DatePart::named(name, typer.dialect));
    let on_wall = |unit| typer.cast(time.clone(), &DataType::Timestamp(unit, None));
    let (part, time) = match (part, &time.data_type) {
        (Some(part), DataType::Timestamp(..)) if part.is_epoch() => (part, time),
        (Some(part), DataType::Timestamp(unit, _)) => (part, on_wall(*unit)?),
        (_, DataType::Timestamp(_, Some(_)))
            if typer.is_postgres() || name.is_some_and(|it| it.starts_with("timezone")) =>
        {
            return typer.try_call(&PG_ZONED_FIELD, &[field.clone(), time]);
        }
        (_, DataType::Timestamp(unit, Some(_))) => {
            return typer.try_call(&FLINK_FIELD, &[field.clone(), on_wall(*unit)?]);
        }
        _ => return typer.try_call(if typer.is_postgres() { &PG_FIELD } else { &FLINK_FIELD }, &[field.clone(), time]),
    };
    let data_type = part.result_type(&time.data_type);
    Ok(Some(Typed::new(ScalarUDF::from(part).call(vec![time.expr]), data_type)))
}

/// Each field's name, and its other spellings besides the plural.
const FIELDS: [(&str, &[&str]); 24] = [
    ("epoch", &[]),
    ("millennium", &["millennia", "mil"]),
    ("century", &["centuries", "c", "cent"]),
    ("decade", &["dec"]),
    ("year", &["y", "yr"]),
    ("isoyear", &[]),
    ("quarter", &["qtr"]),
    ("month", &["mon"]),
    ("week", &["w"]),
    ("day", &["d"]),
    ("doy", &["dayofyear"]),
    ("dow", &[]),
    ("dayofweek", &[]),
    ("isodow", &[]),
    ("julian", &["j"]),
    ("hour", &["h", "hr"]),
    ("minute", &["m", "min"]),
    ("second", &["s", "sec"]),
    ("millisecond", &["ms", "msec"]),
    ("microsecond", &["us", "usec"]),
    ("nanosecond", &[]),
    ("timezone", &[]),
    ("timezone_hour", &[]),
    ("timezone_minute", &[]),
];

/// The canonical name of a field, or of a unit of time, from any of its spellings.
pub(crate) fn field_name(text: &str) -> Result<&'static str> {
    let lower = text.to_lowercase();
    let find = |text: &str| FIELDS.iter().find(|(name, others)| *name == text || others.contains(&text));
    find(&lower).or_else(|| find(lower.strip_suffix('s')?)).map(|(name, _)| *name).ok_or_else(|| {
        SqlState::InvalidParameterValue
            .error(format!("\"{text}\" is not a field of a time"))
            .suggesting(text, FIELDS.map(|(name, _)| name))
    })
}

fn field_type(call: &ResultTyping<'_>) -> DataType {
    match call.text(0).map(field_name) {
        Some(Ok("epoch" | "second")) => DataType::Decimal128(26, 6),
        Some(Ok("millisecond")) => DataType::Decimal128(19, 3),
        Some(Ok("julian")) | None => NUMERIC,
        Some(_) => DataType::Decimal128(19, 0),
    }
}

fn read(call: &CallBatch<'_>, dialect: Dialect) -> Result<ArrayRef> {
    let (mut last, values) = (LastCompiled::default(), &call.args[1]);
    let timestamps = matches!(values.data_type(), DataType::Timestamp(..)).then(|| raw_values(values)).transpose()?;
    let fields = call.each(|row| {
        let field = *last.get(call.text_or(0, row, ""), field_name)?;
        let value = if let Some((times, unit)) = &timestamps {
            let time = Nanos::from(times.value(row)) * tick(*unit);
            let is_instant = matches!(values.data_type(), DataType::Timestamp(_, Some(_)));
            of_timestamp(field, time, is_instant.then(|| call.zone.offset_at(time)).transpose()?, dialect)?
        } else if let Some(times) = values.as_primitive_opt::<Time64MicrosecondType>() {
            of_length(field, Nanos::from(times.value(row)) * 1000, dialect)
        } else {
            let value = values.as_primitive::<IntervalMonthDayNanoType>().value(row);
            of_interval(field, [value.months.into(), value.days.into(), value.nanoseconds.into()], dialect)
        };
        let lacking = || SqlError::unsupported(format!("the field \"{field}\" of a {}", type_name(values.data_type())));
        value.ok_or_else(lacking)?.at_scale(digits_of(call.returns).1).map(Some)
    })?;
    from_unscaled(fields, call.returns)
}

fn whole(value: Nanos) -> Option<Decimal> {
    Some(Decimal::new(i256::from_i128(value), 0))
}

/// Extracts a field below a day. Postgres's sub-second fields include the seconds, and Flink's do not.
fn of_length(field: &str, length: Nanos, dialect: Dialect) -> Option<Decimal> {
    let fraction = |value: Nanos, scale: i32| Some(Decimal::new(i256::from_i128(value), scale));
    match (field, dialect) {
        ("hour", _) => whole(length / HOUR),
        ("minute", _) => whole(length % HOUR / MINUTE),
        ("epoch", Dialect::Postgres) => fraction(length, 9),
        ("second", Dialect::Postgres) => fraction(length % MINUTE, 9),
        ("millisecond", Dialect::Postgres) => fraction(length % MINUTE, 6),
        ("microsecond", Dialect::Postgres) => whole(length % MINUTE / 1000),
        ("epoch", Dialect::Flink) => whole(length / SECOND),
        ("second", Dialect::Flink) => whole(length % MINUTE / SECOND),
        ("millisecond", Dialect::Flink) => whole(length % SECOND / MILLISECOND),
        ("microsecond", Dialect::Flink) => whole(length % SECOND / 1000),
        ("nanosecond", _) => whole(length % SECOND),
        _ => None,
    }
}

fn of_interval(field: &str, [months, days, length]: [Nanos; 3], dialect: Dialect) -> Option<Decimal> {
    // Flink keeps days and time as one length.
    let all = days * DAY + length;
    let (days, length) = if dialect == Dialect::Flink { (all / DAY, all % DAY) } else { (days, length) };
    match field {
        "epoch" => of_length(field, months / 12 * (365 * DAY + 6 * HOUR) + months % 12 * 30 * DAY + all, dialect),
        "millennium" => whole(months / 12_000),
        "century" => whole(months / 1200),
        "decade" => whole(months / 120),
        "year" => whole(months / 12),
        "quarter" if dialect == Dialect::Flink => whole((months % 12 + 2) / 3),
        "quarter" => whole(months % 12 / 3 + 1),
        "month" => whole(months % 12),
        "day" => whole(days),
        _ => of_length(field, length, dialect),
    }
}

fn of_timestamp(field: &str, time: Nanos, offset: Option<Nanos>, dialect: Dialect) -> Result<Option<Decimal>> {
    let wall = time + offset.unwrap_or(0);
    let year = Nanos::from(calendar(wall)?.year());
    Ok(match field {
        "epoch" => of_length(field, time, dialect),
        "millennium" => whole((year + 999).div_euclid(1000)),
        "century" => whole((year + 99).div_euclid(100)),
        "decade" => whole(year.div_euclid(10)),
        "julian" => {
            let micros = |length: Nanos| Decimal::new(i256::from_i128(length / 1000), 0);
            let fraction = micros(wall.rem_euclid(DAY)).over_as_postgres(micros(DAY))?;
            let day = Decimal::new(i256::from_i128(wall.div_euclid(DAY) + 2_440_588), 0).at_scale(38)?;
            Some(Decimal::new(day + fraction, 38))
        }
        "timezone" => offset.and_then(|offset| whole(offset / SECOND)),
        "timezone_hour" => offset.and_then(|offset| whole(offset / HOUR)),
        "timezone_minute" => offset.and_then(|offset| whole(offset % HOUR / MINUTE)),
        _ if let Some(part) = DatePart::named(field, dialect) => whole(part.of(wall)?.into()),
        _ => of_length(field, wall.rem_euclid(DAY), dialect),
    })
}
