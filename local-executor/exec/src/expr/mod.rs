//! Expressions: compiling them, and the functions on time that pruning and matching understand.

mod bucket;
mod column_ranges;
mod compile;
mod date_part;
mod epoch;
mod guards;
mod opaque;
mod result_size;
mod select;
mod time_predicate;

pub use bucket::{Bucket, BucketStep, floor_to};
pub use column_ranges::{ColumnRanges, ValueRange};
pub(crate) use compile::PROPERTIES;
pub use compile::{CompiledExpr, OPTIONS, compile, compile_aggregate, compile_condition, constant, evaluate, holds};
pub use date_part::DatePart;
pub use epoch::{EpochSource, fraction, integer};
pub use guards::{can_fail, guarded};
pub use opaque::{Opaque, measured};
pub use result_size::{broadcast_bytes, check_size, on_arrays, reserve};
pub use time_predicate::{TimeSelection, added_length, select_times};
