//! Flink's functions that print times: DATE_FORMAT and FROM_UNIXTIME.

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::{Arg, Body, Call, Definition};
use hopgate_types::Result;
use hopgate_types::time::{Nanos, SECOND, Zone, parse_timestamp};

use super::java::{Class, Pattern};
use super::printer::{DEFAULT_PATTERN, Format, print_times};
use super::{times, wall_time};

pub(super) static OF_TIMESTAMP: Definition = Definition::new(
    "date_format",
    &[Arg::Time, Arg::Text],
    |_| DataType::Utf8,
    Body::Lowered(|call| Ok(OF_WALL_TIME.call(&Zone::default(), vec![wall_time(call)?, call.args[1].clone()]))),
);

pub(super) static OF_WALL_TIME: Definition = Definition::new(
    "format_wall_time",
    &[Arg::Time, Arg::Text],
    |_| DataType::Utf8,
    Body::Kernel(|call| print_times(call, compile, None, times(call)?)),
);

pub(super) static OF_TEXT: Definition =
    Definition::new("format_time_text", &[Arg::Text, Arg::Text], |_| DataType::Utf8, Body::Kernel(reformat));

pub(super) static FROM_UNIXTIME: Definition = Definition::new(
    "from_unixtime",
    &[Arg::Integer, Arg::Text],
    |_| DataType::Utf8,
    Body::ZonedKernel(|call| {
        print_times(call, compile_simple, Some(call.zone), |row| Some(Nanos::from(call.integer_or(0, row, 0)) * SECOND))
    }),
)
.optional(1);

pub(super) fn compile(pattern: &str) -> Result<Format> {
    Pattern::parse(pattern, Class::DateTimeFormatter).map(Format::Java)
}

fn compile_simple(pattern: &str) -> Result<Format> {
    Pattern::parse(pattern, Class::SimpleDateFormat).map(Format::Java)
}

/// Flink reads the text up to its seconds, in UTC whatever the connection's zone.
fn reformat(call: &Call<'_>) -> Result<ArrayRef> {
    let default = Pattern::parse(DEFAULT_PATTERN, Class::SimpleDateFormat)?;
    print_times(call, compile_simple, Some(&Zone::default()), |row| {
        let text = call.text_or(0, row, "");
        default.read_leniently(text).map(|(wall, _)| wall).or_else(|| parse_timestamp(text).map(|(wall, _)| wall))
    })
}
