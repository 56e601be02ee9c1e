//! The set-returning functions. Each is bound as a list, which the plan then unnests.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array, ListArray};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{DataType, Field, IntervalMonthDayNanoType, TimeUnit, i256};
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::numeric::{from_unscaled, is_exact, unscaled};
use hopgate_types::time::{DAY, Nanos, Zone, raw_values, ticks, typed_values};
use hopgate_types::{Dialect, Result, SqlError, SqlState};

use super::entry::{FunctionEntry, Meaning, Overload};
use super::intervals::moved;
use crate::plan::{Typed, Typer};

/// The most values that one batch of calls may produce.
const MOST_VALUES: usize = 64 << 20;

/// A marker for "each item of this list". The binder wraps a list in it, and later replaces it by an unnest.
pub(crate) static EACH_OF: ScalarDefinition = ScalarDefinition::new(
    "unnest",
    &[Arg::Array],
    |it| if let DataType::List(item) = &it.types[0] { item.data_type().clone() } else { DataType::Null },
    FunctionBody::Lowered(|_| Err(SqlError::unsupported("a function that gives several rows, in this place,"))),
);

const fn series(name: &'static str, takes: &'static [Arg], body: FunctionBody) -> ScalarDefinition {
    ScalarDefinition::new(name, takes, |it| DataType::new_list(it.types[0].clone(), true), body)
}

static NUMBERS: ScalarDefinition = series("series_of_numbers", &[Arg::Item; 3], FunctionBody::Kernel(numbers));
static TIMES: ScalarDefinition =
    series("series_of_times", &[Arg::Time, Arg::Time, Arg::Interval], FunctionBody::ZonedKernel(times));

pub(super) static INTERNAL: &[&ScalarDefinition] = &[&NUMBERS, &TIMES];

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(&["unnest"], Meaning::Shared(&[Overload::Own(&EACH_OF)]), "`(array)` a row for each item"),
    FunctionEntry::new(
        &["generate_series"],
        Meaning::Postgres(&[Overload::Composed(generate_series)]),
        "`(first, last[, step])` a row for each number or time",
    ),
];

fn generate_series(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let list = match args {
        [first, last, step] if [first, last, step].iter().any(|it| it.data_type.is_temporal()) => {
            let is_wall = |it: &Typed| matches!(it.data_type, DataType::Timestamp(_, None));
            let is_instant = |it: &Typed| matches!(it.data_type, DataType::Timestamp(_, Some(_)));
            let on_wall = [first, last].into_iter().any(is_wall) && ![first, last].into_iter().any(is_instant);
            let to = DataType::Timestamp(TimeUnit::Microsecond, (!on_wall).then(|| typer.zone.name().clone()));
            typer.try_call(&TIMES, &[typer.cast(first.clone(), &to)?, typer.cast(last.clone(), &to)?, step.clone()])?
        }
        [_] | [_, _] | [_, _, _] if args.iter().all(|it| it.is_untyped() || is_exact(&it.data_type)) => {
            let mut all: Vec<_> =
                (args.len() == 1).then(|| Typed::literal(0)).into_iter().chain(args.to_vec()).collect();
            all.resize(3, Typed::literal(1));
            let common = typer.merged_type(&[&all[..], &[Typed::literal(1)]].concat())?;
            typer.try_call(&NUMBERS, &all.into_iter().map(|it| typer.cast(it, &common)).collect::<Result<Vec<_>>>()?)?
        }
        _ => None,
    };
    list.map(|list| typer.call(&EACH_OF, &[list])).transpose()
}

fn zero_step() -> SqlError {
    SqlState::InvalidParameterValue.error("the step of generate_series cannot be zero")
}

fn check_length(values: usize) -> Result<()> {
    if values > MOST_VALUES {
        return Err(SqlState::ProgramLimitExceeded.error("generate_series would make more than 512 MB at once"));
    }
    Ok(())
}

fn lists(call: &CallBatch<'_>, lengths: Vec<Option<usize>>, values: ArrayRef) -> Result<ArrayRef> {
    let nulls = lengths.iter().map(Option::is_some).collect::<NullBuffer>();
    let offsets = OffsetBuffer::from_lengths(lengths.into_iter().map(Option::unwrap_or_default));
    let item = Arc::new(Field::new_list_field(call.args[0].data_type().clone(), true));
    Ok(Arc::new(ListArray::try_new(item, offsets, values, Some(nulls))?))
}

fn numbers(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let ((firsts, _), (lasts, _), (steps, _)) =
        (unscaled(&call.args[0])?, unscaled(&call.args[1])?, unscaled(&call.args[2])?);
    let (data_type, mut total) = (call.args[0].data_type(), 0_usize);
    let lengths: Vec<_> = call.each(|row| {
        let span = lasts[row] - firsts[row];
        let count = span.checked_div(steps[row]).ok_or_else(zero_step)?;
        let is_backwards = (span.signum() * steps[row].signum()).is_negative();
        let length =
            if is_backwards { 0 } else { count.to_i128().map_or(MOST_VALUES, |it| it.min(1 << 40) as usize) + 1 };
        total += length * if data_type.is_integer() { 1 } else { 8 };
        check_length(total).map(|()| Some(length))
    })?;
    let places =
        lengths.iter().enumerate().flat_map(|(row, length)| (0..length.unwrap_or(0) as i64).map(move |it| (row, it)));
    let values = if data_type.is_integer() {
        let integers =
            places.map(|(row, place)| (firsts[row].as_i128() + steps[row].as_i128() * i128::from(place)) as i64);
        datafusion::arrow::compute::cast(&Int64Array::from_iter_values(integers), data_type)?
    } else {
        from_unscaled(
            places.map(|(row, place)| Some(firsts[row] + steps[row] * i256::from(place))).collect(),
            data_type,
        )?
    };
    lists(call, lengths, values)
}

/// A series of times. Each is the one before plus the step, so a day that was clamped to a month's end stays clamped.
fn times(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let ((firsts, _), (lasts, _)) = (raw_values(&call.args[0])?, raw_values(&call.args[1])?);
    let (steps, data_type) = (call.args[2].as_primitive::<IntervalMonthDayNanoType>(), call.args[0].data_type());
    let is_instant = matches!(data_type, DataType::Timestamp(_, Some(_)));
    let (zone, mut values) =
        (if is_instant { call.zone.in_dialect(Dialect::Postgres) } else { Zone::default() }, Vec::new());
    let lengths: Vec<_> = call.each(|row| {
        let (step, before) = (steps.value(row), values.len());
        let parts = [step.months.into(), step.days.into(), step.nanoseconds.into()];
        let length: Nanos = (parts[0] * 30 + parts[1]) * DAY + parts[2];
        let (mut time, last) = (Nanos::from(firsts.value(row)) * 1000, Nanos::from(lasts.value(row)) * 1000);
        check_length(((last - time).checked_div(length).ok_or_else(zero_step)?.clamp(0, 1 << 40)) as usize + before)?;
        while (last - time) * length.signum() >= 0 {
            check_length(values.len())?;
            values.push(ticks(time, TimeUnit::Microsecond)?);
            time = moved(time, parts, &zone)?;
        }
        Ok(Some(values.len() - before))
    })?;
    lists(call, lengths, typed_values(values.into(), data_type)?)
}
