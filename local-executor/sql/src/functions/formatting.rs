//! Functions that print and read times by a pattern.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Date32Array, Int64Array, StringArray};
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::logical_expr::Expr;

use super::definition::{Arg, Body, Call, Definition, Typing};
use super::pattern::Pattern;
use super::text::Last;
use super::{Convert, Lowering, Shift, convert_array};
use crate::time::{DAY, Grid, MILLISECOND, Nanos, SECOND, Zone, parse_timestamp, ticks, typed_values};
use crate::{Result, SqlState};

pub(super) const ALL: &[Definition] = &[
    Definition {
        names: &["to_timestamp"],
        takes: &[Arg::Any, Arg::Text],
        required: 1,
        returns: timestamp_type,
        body: Body::Kernel(to_timestamp),
    },
    Definition {
        names: &["to_date"],
        takes: &[Arg::Any, Arg::Text],
        required: 1,
        returns: |_| DataType::Date32,
        body: Body::Kernel(to_date),
    },
    Definition {
        names: &["date_format", "to_char"],
        takes: &[Arg::Time, Arg::Text],
        required: 2,
        returns: |_| DataType::Utf8,
        body: Body::Lowered(date_format),
    },
    Definition {
        names: &[FORMAT_WALL_TIME],
        takes: &[Arg::Time, Arg::Text],
        required: 2,
        returns: |_| DataType::Utf8,
        body: Body::Kernel(|call| print(call, call.wall_times(0)?)),
    },
    Definition {
        names: &["from_unixtime"],
        takes: &[Arg::Integer, Arg::Text],
        required: 1,
        returns: |_| DataType::Utf8,
        body: Body::ZonedKernel(|call| {
            print(call, |row| call.zone.to_local(Nanos::from(call.integer_or(0, row, 0)) * SECOND))
        }),
    },
    Definition {
        names: &["unix_timestamp"],
        takes: &[Arg::Any, Arg::Text],
        required: 1,
        returns: |_| DataType::Int64,
        body: Body::ZonedKernel(unix_timestamp),
    },
];

const FORMAT_WALL_TIME: &str = "format_wall_time";

/// If `expr` prints a time by a constant pattern: that time, and the grid that the text shows.
pub(crate) fn formatted_grid(expr: &Expr) -> Option<(&Expr, Grid, Shift<'_>)> {
    match expr {
        Expr::ScalarFunction(call) if call.name() == FORMAT_WALL_TIME => {
            let pattern = Pattern::parse(call.args.get(1)?.as_literal()?.try_as_str()??).ok()?;
            Some((call.args.first()?, pattern.grid(), Shift::None))
        }
        _ => None,
    }
}

fn date_format(call: &Lowering<'_>) -> Result<Expr> {
    let (DataType::Timestamp(unit, _), Some(print)) = (&call.types[0], super::find(FORMAT_WALL_TIME, &Zone::default()))
    else {
        return Err(crate::SqlError::internal("date_format lacks its timestamp"));
    };
    let wall =
        Convert::expr(call.args[0].clone(), &call.types[0], &DataType::Timestamp(*unit, None), &call.settings.zone)?;
    Ok(print.call(vec![wall, call.args[1].clone()]))
}

/// A pattern with its last text, and the times that print so. Neighbouring rows mostly have such times.
struct Printer {
    pattern: Pattern,
    width: Nanos,
    alike: Range<Nanos>,
    text: Rc<str>,
}

impl Printer {
    fn new(pattern: &str) -> Result<Self> {
        let pattern = Pattern::parse(pattern)?;
        Ok(Self { width: pattern.grid().width(), pattern, alike: 0..0, text: "".into() })
    }

    fn print(&mut self, time: Nanos) -> Result<Rc<str>> {
        if !self.alike.contains(&time) {
            let start = time - time.rem_euclid(self.width);
            (self.text, self.alike) = (self.pattern.print(time)?.into(), start..start + self.width);
        }
        Ok(self.text.clone())
    }
}

fn print(call: &Call<'_>, time: impl Fn(usize) -> Result<Nanos>) -> Result<ArrayRef> {
    let mut printer = Last::default();
    let texts: StringArray = call.each(|row| {
        printer.get(call.text_or(1, row, "yyyy-MM-dd HH:mm:ss"), Printer::new)?.print(time(row)?).map(Some)
    })?;
    Ok(Arc::new(texts))
}

/// Text that does not fit is NULL, as in Flink, but an error under a pattern of Postgres's.
fn read<T, A: FromIterator<Option<T>>>(call: &Call<'_>, finish: impl Fn(Nanos) -> Result<T>) -> Result<A> {
    let texts = call.text(0).ok_or_else(|| SqlState::DatatypeMismatch.error("only text can be read as a time"))?;
    let mut last = Last::default();
    call.each(|row| {
        let text = texts.value(row);
        let Some(patterns) = call.text(1) else {
            return parse_timestamp(text).map(|(time, _)| finish(time)).transpose();
        };
        let pattern = last.get(patterns.value(row), Pattern::parse)?;
        match pattern.read(text) {
            None if pattern.is_postgres => Err(SqlState::InvalidDatetimeFormat
                .error(format!("\"{text}\" does not fit the pattern '{}'", patterns.value(row)))),
            time => time.map(&finish).transpose(),
        }
    })
}

fn timestamp_type(call: &Typing<'_>) -> DataType {
    let pattern = call.text(1).and_then(|pattern| Pattern::parse(pattern).ok());
    match pattern {
        _ if call.types[0].is_numeric() => call.instant(TimeUnit::Microsecond),
        Some(pattern) if pattern.grid().width() < MILLISECOND => DataType::Timestamp(TimeUnit::Microsecond, None),
        _ => DataType::Timestamp(TimeUnit::Millisecond, None),
    }
}

/// Of text, Flink's function; of a number of seconds, Postgres's.
fn to_timestamp(call: &Call<'_>) -> Result<ArrayRef> {
    match call.returns {
        DataType::Timestamp(unit, None) => typed_values(read(call, |time| ticks(time, *unit))?, call.returns),
        _ => super::datetime::since_epoch(call, |_| Ok(SECOND)),
    }
}

fn to_date(call: &Call<'_>) -> Result<ArrayRef> {
    Ok(Arc::new(read::<_, Date32Array>(call, |time| Ok(time.div_euclid(DAY) as i32))?))
}

fn unix_timestamp(call: &Call<'_>) -> Result<ArrayRef> {
    if call.text(0).is_some() {
        return Ok(Arc::new(read::<_, Int64Array>(call, |time| ticks(call.zone.to_instant(time)?, TimeUnit::Second))?));
    }
    let seconds = DataType::Timestamp(TimeUnit::Second, Some(call.zone.name().clone()));
    Ok(Arc::new(crate::time::raw_values(&convert_array(&call.args[0], &seconds, call.zone)?)?.0))
}
