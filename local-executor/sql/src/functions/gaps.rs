//! TimescaleDB's functions for filling gaps. Each call is a marker, which the binder replaces.

use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::{Arg, FunctionBody, ScalarDefinition};
use hopgate_types::time::parse_timestamp;
use hopgate_types::{Result, SqlError};

use super::Overload::{Composed, Own};
use super::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

const fn marker(name: &'static str, takes: &'static [Arg]) -> ScalarDefinition {
    let body = FunctionBody::Lowered(|call| {
        Err(SqlError::unsupported(format!("{} in this place", call.name))
            .with_hint("It stands in the select list of a query that has time_bucket_gapfill as a key of GROUP BY."))
    });
    ScalarDefinition::new(name, takes, |it| it.types[0].clone(), body)
}

/// Its arguments are the bucket, the width, the time, the start and the finish. The last two may be NULL.
pub(crate) static GAPFILL: ScalarDefinition = marker("time_bucket_gapfill", &[Arg::Any; 5]);
pub(crate) static LOCF: ScalarDefinition = marker("locf", &[Arg::Any, Arg::Boolean]).optional(1);
pub(crate) static INTERPOLATE: ScalarDefinition = marker("interpolate", &[Arg::Double]);

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["time_bucket_gapfill"],
        Meaning::Extension(&[Composed(gapfill)]),
        "`(interval, time[, zone][, start, finish])` as a key of GROUP BY, the bucket, and a row for each empty one",
    ),
    FunctionEntry::new(
        &["locf"],
        Meaning::Extension(&[Own(&LOCF)]),
        "`(aggregate[, treat_null_as_missing])` in an empty bucket, the last value before it",
    ),
    FunctionEntry::new(
        &["interpolate"],
        Meaning::Extension(&[Own(&INTERPOLATE)]),
        "`(aggregate)` in an empty bucket, the DOUBLE on the line between the values around it",
    ),
];

fn gapfill(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let has_zone = args.get(2).and_then(Typed::text).is_some_and(|it| parse_timestamp(it).is_none());
    let Some((bucketing @ [width, time, ..], range @ ([] | [_, _]))) = args.split_at_checked(2 + usize::from(has_zone))
    else {
        return Ok(None);
    };
    let time = match time.data_type {
        DataType::Timestamp(..) => time.clone(),
        _ => typer.sql("a::timestamp", std::slice::from_ref(time))?,
    };
    let width = typer.sql("a::interval", std::slice::from_ref(width))?;
    let bucket = typer.function("time_bucket", &[&[width.clone(), time.clone()], &bucketing[2..]].concat())?;
    let end = |place: usize| {
        range.get(place).map_or(Typed::null(&time.data_type), |it| typer.cast(it.clone(), &time.data_type))
    };
    typer.try_call(&GAPFILL, &[bucket, width, time.clone(), end(0)?, end(1)?])
}
