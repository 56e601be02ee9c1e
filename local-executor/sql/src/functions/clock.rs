//! The functions that read the clock. All of a statement's calls see one time.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::logical_expr::Expr;
use hopgate_exec::function::{FunctionBody, Lowering, ResultTyping, ScalarDefinition};
use hopgate_types::{Convert, Result};

use super::entry::{FunctionEntry, Meaning, Overload};

const MILLIS: TimeUnit = TimeUnit::Millisecond;

const fn reading(name: &'static str, returns: fn(&ResultTyping<'_>) -> DataType) -> ScalarDefinition {
    ScalarDefinition::new(name, &[], returns, FunctionBody::Ambient(read)).revision(1)
}

pub(crate) static NOW: ScalarDefinition = reading("now", |it| it.instant(MILLIS));
static WALL_TIME: ScalarDefinition = reading("localtimestamp", |_| DataType::Timestamp(MILLIS, None));
static DATE: ScalarDefinition = reading("current_date", |_| DataType::Date32);
static TIME: ScalarDefinition = reading("localtime", |_| DataType::Time64(TimeUnit::Microsecond));

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["now", "current_timestamp"],
        Meaning::Shared(&[Overload::Own(&NOW)]),
        "`()` the statement's time, an instant",
    ),
    FunctionEntry::new(
        &["proctime", "current_row_timestamp"],
        Meaning::Flink(&[Overload::Own(&NOW)]),
        "`()` the same; in a stream, the time at which the row is processed",
    ),
    FunctionEntry::new(
        &["localtimestamp"],
        Meaning::Shared(&[Overload::Own(&WALL_TIME)]),
        "`()` the statement's wall time",
    ),
    FunctionEntry::new(&["current_date"], Meaning::Shared(&[Overload::Own(&DATE)]), "`()` its date"),
    FunctionEntry::new(&["today"], Meaning::Extension(&[Overload::Own(&DATE)]), "`()` as `current_date`"),
    FunctionEntry::new(&["localtime"], Meaning::Shared(&[Overload::Own(&TIME)]), "`()` its time of day"),
    FunctionEntry::new(&["current_time"], Meaning::Flink(&[Overload::Own(&TIME)]), "`()` the same, with no offset"),
];

fn read(call: &Lowering<'_>) -> Result<Expr> {
    let zone = call.zone;
    Convert::expr(call.now.clone(), &DataType::Timestamp(MILLIS, Some(zone.name().clone())), call.returns, zone)
}
