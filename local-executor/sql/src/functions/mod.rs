//! Scalar functions. Start with `catalog`, which lists every built-in function by family.
//!
//! Operations on time come down to a few: `date_trunc`, `FLOOR … TO`, `date_bin` and `time_bucket` become `Bucket`;
//! every cast of a timestamp becomes [`Convert`]; `EXTRACT` and its kin become `DatePart`. Matching and pruning then
//! have three functions to understand, however a query was written.

mod aggregates;
pub(crate) mod arithmetic;
pub(crate) mod bitmaps;
mod bucketing;
mod calendar;
mod capped;
pub(crate) mod casts;
pub(crate) mod catalog;
mod clock;
mod collections;
mod conditional;
mod counted;
mod derived;
mod entry;
mod fields;
mod formatting;
pub(crate) mod gaps;
pub(crate) mod intervals;
pub(crate) mod json;
mod keys;
pub(crate) mod library;
mod math;

mod processing_time;
mod revisions;
mod series;
mod subscripts;
mod system;
mod text;
mod type_of;
mod user;
mod watermark;

use datafusion::logical_expr::Expr;
use hopgate_exec::function::ScalarFunctionImpl;
use hopgate_types::{Convert, Shift, call_of};

pub(crate) use aggregates::batch_function;
pub use arithmetic::is_total_arithmetic;
pub(crate) use arithmetic::{CheckedArithmetic, FLINK_DIVIDE, PG_DIVIDE};
pub(crate) use bucketing::{CEIL_TIME, FLOOR_TIME};
pub(crate) use capped::Capped;
pub(crate) use casts::{CORRECTED, has_instant};
pub(crate) use catalog::definition;
pub use catalog::{BuiltIn, built_in_functions};
pub(crate) use clock::NOW;
pub(crate) use collections::{MULTISET, REPEATED};
pub(crate) use counted::{MODE, WEIGHTED};
pub(crate) use entry::{FunctionEntry, Meaning, Overload};
pub(crate) use fields::field_name;
pub(crate) use formatting::{formatted_grid, normalize_released_pattern};
pub(crate) use intervals::{FROM_PARTS, PART};
pub(crate) use keys::{ARRAY_KEY, ARRAY_ORDER, FLOAT_KEY, INTERVAL_KEY};
pub use processing_time::is_processing_time;
pub(crate) use processing_time::processing_time;
pub(crate) use revisions::add_revisions;
pub use revisions::{Revisions, revisions_in};
pub(crate) use series::EACH_OF;
pub(crate) use subscripts::{ANY_ITEM, satisfies};
pub(crate) use text::{like, similar_to};
pub(crate) use type_of::GROUP_ID;
pub use user::UserFunction;
pub use watermark::watermark_of;

/// Whether this node itself, apart from its children, depends on the time zone.
pub(crate) fn follows_zone(expr: &Expr) -> bool {
    call_of::<ScalarFunctionImpl>(expr).is_some_and(|(function, _)| function.follows_zone())
        || call_of::<Convert>(expr).is_some_and(|(convert, _)| convert.shift() != Shift::None)
}
