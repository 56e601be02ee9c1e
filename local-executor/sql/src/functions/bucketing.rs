//! The spellings of a time bucket: `date_trunc`, `FLOOR … TO`, `CEIL … TO`, `date_bin`, `time_bucket`.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::logical_expr::Expr;

use super::definition::{Arg, Body, Definition};
use super::{Bucket, Convert, Lowering, Step, convert_array};
use crate::time::{DAY, Grid, HOUR, MILLISECOND, MINUTE, Nanos, SECOND, Zone, scalar_interval, scalar_nanos};
use crate::{Result, SqlError, SqlState};

/// The first Monday of 1970, and of 2000.
pub(super) const MONDAY: Nanos = 4 * DAY;
const MONDAY_IN_2000: Nanos = 10_959 * DAY;

pub(super) const ALL: &[Definition] = &[
    Definition {
        names: &["date_trunc", "datetrunc"],
        takes: &[Arg::Text, Arg::Time, Arg::Text],
        required: 2,
        returns: |it| it.types[1].clone(),
        body: Body::Lowered(|call| bucket(call, 1, step_of(&call.text(0)?, MONDAY)?, false, zone_at(call, 2)?)),
    },
    Definition {
        names: &["floor_time"],
        takes: &[Arg::Any, Arg::Text],
        required: 2,
        returns: |it| it.types[0].clone(),
        body: Body::Lowered(|call| round_to_unit(call, false)),
    },
    Definition {
        names: &["ceil_time"],
        takes: &[Arg::Any, Arg::Text],
        required: 2,
        returns: |it| it.types[0].clone(),
        body: Body::Lowered(|call| round_to_unit(call, true)),
    },
    Definition {
        names: &["date_bin"],
        takes: &[Arg::Interval, Arg::Time, Arg::Any],
        required: 2,
        returns: |it| it.types[1].clone(),
        body: Body::Lowered(date_bin),
    },
    Definition {
        names: &["time_bucket"],
        takes: &[Arg::Interval, Arg::Time, Arg::Any],
        required: 2,
        returns: |it| it.types[1].clone(),
        body: Body::Lowered(time_bucket),
    },
];

fn step_of(unit: &str, week_start: Nanos) -> Result<Step> {
    let fixed = |width| Step::Fixed(Grid::new(width, 0));
    Ok(match unit.to_lowercase().trim_end_matches('s') {
        "microsecond" => fixed(1000),
        "millisecond" => fixed(MILLISECOND),
        "second" => fixed(SECOND),
        "minute" => fixed(MINUTE),
        "hour" => fixed(HOUR),
        "day" => fixed(DAY),
        "week" => Step::Fixed(Grid::new(7 * DAY, week_start)),
        "month" => Step::Months(1),
        "quarter" => Step::Months(3),
        "year" => Step::Months(12),
        _ => {
            return Err(SqlState::InvalidParameterValue.error(format!("cannot round a time to \"{unit}\"")).with_hint(
                "The units are microsecond, millisecond, second, minute, hour, day, week, month, quarter and year.",
            ));
        }
    })
}

fn zone_at(call: &Lowering<'_>, index: usize) -> Result<Zone> {
    match call.args.get(index) {
        Some(_) => Zone::parse(&call.text(index)?),
        None => Ok(call.settings.zone.clone()),
    }
}

fn bucket(call: &Lowering<'_>, index: usize, step: Step, up: bool, zone: Zone) -> Result<Expr> {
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
                format!("only a timestamp or a date can be rounded to a unit of time, not {}", crate::type_name(other));
            Err(SqlState::DatatypeMismatch.error(message))
        }
    }
}

/// Flink's weeks begin on Sunday; those of `date_trunc` on Monday.
fn round_to_unit(call: &Lowering<'_>, up: bool) -> Result<Expr> {
    bucket(call, 0, step_of(&call.text(1)?, MONDAY - DAY)?, up, call.settings.zone.clone())
}

fn stride(call: &Lowering<'_>, origin: Option<Nanos>, default_origin: Nanos) -> Result<Step> {
    match scalar_interval(&call.constant(0)?) {
        Some((0, width)) if width > 0 => Ok(Step::Fixed(Grid::new(width, origin.unwrap_or(default_origin)))),
        Some((months, 0)) if months > 0 && origin.is_none() => Ok(Step::Months(months)),
        Some((months, 0)) if months > 0 => {
            Err(SqlError::unsupported(format!("{} of months with an origin", call.name)))
        }
        _ => Err(SqlState::InvalidParameterValue
            .error(format!("the interval of {} must be positive, and either months or a fixed length", call.name))),
    }
}

fn origin(call: &Lowering<'_>, data_type: &DataType) -> Result<Option<Nanos>> {
    let origin = convert_array(&call.constant(2)?.to_array()?, data_type, &call.settings.zone)?;
    Ok(scalar_nanos(&datafusion::common::ScalarValue::try_from_array(&origin, 0)?))
}

/// As in Postgres, the buckets of an instant have one length whatever the wall clock does.
fn date_bin(call: &Lowering<'_>) -> Result<Expr> {
    let origin = if call.args.len() > 2 { origin(call, &call.types[1])? } else { None };
    bucket(call, 1, stride(call, origin, 0)?, false, Zone::default())
}

/// As in TimescaleDB, the third argument is a zone, an offset or an origin.
fn time_bucket(call: &Lowering<'_>) -> Result<Expr> {
    let mut zone = call.settings.zone.clone();
    let origin = match call.types.get(2) {
        None => None,
        Some(DataType::Utf8) if crate::time::parse_timestamp(&call.text(2)?).is_none() => {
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
