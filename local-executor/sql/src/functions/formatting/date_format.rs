//! Flink's functions that print times: DATE_FORMAT and FROM_UNIXTIME.

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::Result;
use hopgate_types::time::{Nanos, SECOND, Zone, parse_timestamp};

use super::java::{JavaClass, Pattern};
use super::printer::{DEFAULT_PATTERN, TimePattern, print_times};
use super::{times, wall_time};

pub(super) static OF_TIMESTAMP: ScalarDefinition = ScalarDefinition::new(
    "date_format",
    &[Arg::Time, Arg::Text],
    |_| DataType::Utf8,
    FunctionBody::Lowered(|call| Ok(OF_WALL_TIME.call(&Zone::default(), vec![wall_time(call)?, call.args[1].clone()]))),
);

pub(super) static OF_WALL_TIME: ScalarDefinition = ScalarDefinition::new(
    "format_wall_time",
    &[Arg::Time, Arg::Text],
    |_| DataType::Utf8,
    FunctionBody::Kernel(|call| print_times(call, compile, None, times(call)?)),
);

pub(super) static OF_TEXT: ScalarDefinition = ScalarDefinition::new(
    "format_time_text",
    &[Arg::Text, Arg::Text],
    |_| DataType::Utf8,
    FunctionBody::Kernel(reformat),
);

pub(super) static FROM_UNIXTIME: ScalarDefinition = ScalarDefinition::new(
    "from_unixtime",
    &[Arg::Integer, Arg::Text],
    |_| DataType::Utf8,
    FunctionBody::ZonedKernel(|call| {
        print_times(call, compile_simple, Some(call.zone), |row| Some(Nanos::from(call.integer_or(0, row, 0)) * SECOND))
    }),
)
.optional(1);

pub(super) fn compile(pattern: &str) -> Result<TimePattern> {
    Pattern::parse(pattern, JavaClass::DateTimeFormatter).map(TimePattern::Java)
}

fn compile_simple(pattern: &str) -> Result<TimePattern> {
    Pattern::parse(pattern, JavaClass::SimpleDateFormat).map(TimePattern::Java)
}

/// Flink reads the text up to its seconds, in UTC whatever the connection's zone.
fn reformat(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let default = Pattern::parse(DEFAULT_PATTERN, JavaClass::SimpleDateFormat)?;
    print_times(call, compile_simple, Some(&Zone::default()), |row| {
        let text = call.text_or(0, row, "");
        default.read_leniently(text).map(|(wall, _)| wall).or_else(|| parse_timestamp(text).map(|(wall, _)| wall))
    })
}
