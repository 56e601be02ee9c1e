//! Postgres's `to_char` of times, intervals and numbers, and `to_number`.

use std::fmt::Write;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{
    DataType, Float64Type, IntervalMonthDayNanoType, Time64NanosecondType, TimeUnit, i256,
};
use datafusion::logical_expr::Expr;
use hopgate_exec::constant;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, LastCompiled, Lowering, ScalarDefinition};
use hopgate_types::numeric::{NUMERIC, Rounding, from_unscaled, rescale, unscaled};
use hopgate_types::time::Zone;
use hopgate_types::{Result, SqlError, SqlState};

use super::postgres::{Number, NumberTemplate, TimeTemplate};
use super::printer::{TimePattern, print_rows, print_times};
use super::{literal_text, times, wall_time};
use crate::plan::{Typed, Typer};

pub(super) static OF_TIMESTAMP: ScalarDefinition =
    ScalarDefinition::new("to_char", &[Arg::Time, Arg::Text], |_| DataType::Utf8, FunctionBody::Lowered(lower));

pub(super) static OF_WALL_TIME: ScalarDefinition = ScalarDefinition::new(
    "wall_time_to_char",
    &[Arg::Time, Arg::Text],
    |_| DataType::Utf8,
    FunctionBody::Kernel(|call| print_times(call, compile, None, times(call)?)),
)
.infallible();

pub(super) static OF_INSTANT: ScalarDefinition = ScalarDefinition::new(
    "instant_to_char",
    &[Arg::Time, Arg::Text],
    |_| DataType::Utf8,
    FunctionBody::ZonedKernel(|call| print_times(call, compile, Some(call.zone), times(call)?)),
);

/// `to_char` of an interval, or of a time of day, which Postgres takes as the interval since midnight.
pub(super) static OF_INTERVAL: ScalarDefinition = ScalarDefinition::new(
    "interval_to_char",
    &[Arg::Any, Arg::Text],
    |_| DataType::Utf8,
    FunctionBody::Kernel(print_intervals),
);

pub(super) static OF_NUMBER: ScalarDefinition = ScalarDefinition::new(
    "number_to_char",
    &[Arg::Number, Arg::Text],
    |_| DataType::Utf8,
    FunctionBody::Kernel(print_numbers),
);

pub(super) static TO_NUMBER: ScalarDefinition =
    ScalarDefinition::new("to_number", &[Arg::Text, Arg::Text], |_| NUMERIC, FunctionBody::Kernel(to_number));

pub(super) fn compile(template: &str) -> Result<TimePattern> {
    Ok(TimePattern::Postgres(TimeTemplate::parse(template)))
}

fn is_without_zone(template: Option<&str>) -> bool {
    template.is_some_and(|template| !TimeTemplate::parse(template).shows_zone())
}

pub(super) fn bind(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [value, template] = args else {
        return Ok(None);
    };
    match &value.data_type {
        DataType::Interval(_) | DataType::Time32(_) | DataType::Time64(_) => typer.try_call(&OF_INTERVAL, args),
        number if number.is_numeric() => typer.try_call(&OF_NUMBER, args),
        // Postgres prints a date as the instant of its midnight, which shows only in the zone's fields.
        DataType::Date32 => {
            let zone = (!is_without_zone(literal_text(&template.expr))).then(|| typer.zone.name().clone());
            let midnight = typer.cast(value.clone(), &DataType::Timestamp(TimeUnit::Second, zone))?;
            typer.try_call(&OF_TIMESTAMP, &[midnight, template.clone()])
        }
        _ => typer.try_call(&OF_TIMESTAMP, args),
    }
}

/// Lowers `to_char`. Where possible the zone is applied by a cast, which matching and pruning understand.
fn lower(call: &Lowering<'_>) -> Result<Expr> {
    let template = constant(&call.args[1])?;
    let is_instant = matches!(call.types[0], DataType::Timestamp(_, Some(_)));
    if is_instant && !is_without_zone(template.as_ref().and_then(|template| template.try_as_str()?)) {
        return Ok(OF_INSTANT.call(call.zone, call.args.to_vec()));
    }
    Ok(OF_WALL_TIME.call(&Zone::default(), vec![wall_time(call)?, call.args[1].clone()]))
}

fn print_intervals(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let intervals = call.args[0].as_primitive_opt::<IntervalMonthDayNanoType>();
    let time_columns =
        intervals.is_none().then(|| cast(&call.args[0], &DataType::Time64(TimeUnit::Nanosecond))).transpose()?;
    let time_columns = time_columns.as_ref().map(|time_columns| time_columns.as_primitive::<Time64NanosecondType>());
    let mut last = LastCompiled::default();
    print_rows(call, |row, text| {
        let (template, interval) = (call.text_or(1, row, ""), intervals.map(|it| it.value(row)).unwrap_or_default());
        let nanos = time_columns.map_or(interval.nanoseconds, |time_columns| time_columns.value(row));
        text.clear();
        last.get(template, |it| Ok(TimeTemplate::parse(it)))?.print_interval(
            text,
            interval.months,
            interval.days,
            nanos,
        )?;
        Ok(!template.is_empty())
    })
}

fn print_numbers(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    let mut print = |row, text: &mut String, number: Number<'_>| {
        text.clear();
        last.get(call.text_or(1, row, ""), NumberTemplate::parse)?.print(text, number).map(|()| true)
    };
    let data_type = call.args[0].data_type();
    if data_type.is_floating() {
        let precision = (if *data_type == DataType::Float64 { f64::DIGITS } else { f32::DIGITS }) as usize;
        let values = cast(&call.args[0], &DataType::Float64)?;
        let values = values.as_primitive::<Float64Type>();
        return print_rows(call, |row, text| print(row, text, Number::Float { value: values.value(row), precision }));
    }
    let ((values, scale), mut digits) = (unscaled(&call.args[0])?, String::new());
    print_rows(call, |row, text| {
        digits.clear();
        // Writing to a String cannot fail.
        let _ = write!(digits, "{}", values[row]);
        print(row, text, Number::Exact { unscaled: &digits, scale: scale.into() })
    })
}

fn to_number(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let DataType::Decimal256(_, scale) = call.returns else {
        return Err(SqlError::internal("to_number must give a NUMERIC"));
    };
    let too_long = || SqlState::NumericValueOutOfRange.error("the number has too many digits");
    let (mut last, mut digits) = (LastCompiled::default(), String::new());
    let values = call.each(|row| {
        let template = call.text_or(1, row, "");
        if template.is_empty() {
            return Ok(None);
        }
        let places = last.get(template, NumberTemplate::parse)?.read(call.text_or(0, row, ""), &mut digits)?;
        let (value, places) = i256::from_string(&digits).zip(i16::try_from(places).ok()).ok_or_else(too_long)?;
        rescale(value, places.into(), (*scale).into(), Rounding::HalfAwayFromZero).map(Some)
    })?;
    from_unscaled(values, call.returns)
}
