//! Aggregate functions, each in a file with its descriptor and its batch accumulator.
//!
//! An [`AggregateDescriptor`] classes an aggregate by its [`Algebra`], which says whether and how it decomposes into
//! partial aggregates. Projections store those, and streaming jobs keep them as `retractable` state.
//!
//! Start with `descriptor` and `partial`; `count` is a short example. A new aggregate is listed in `registry`.

mod approx_percentile;
mod boolean;
mod count;
mod covariance;
mod descriptor;
mod distinct;
mod finish;
mod first_row;
mod histogram;
mod hyperloglog;
mod indivisible;
mod min_max;
mod one_group;
mod partial;
mod percentile;
mod registry;
mod retractable;
mod sliding;
mod sum;
mod value_counts;
mod value_set;
mod variance;

pub use approx_percentile::ApproxPercentile;
pub use covariance::Covariance;
pub use descriptor::{AggregateDescriptor, Algebra, BatchFunction, Decompose, Engines, ManualEntry};
pub use distinct::{DistinctSet, EncodedSet, FIRST_ASSIGNED_NUMBER, SetBuilder, ValueTable, sets_of_lists};
pub use finish::FinalStep;
pub use first_row::{FirstRow, OrderedRow, RowOrder};
pub use hyperloglog::HyperLogLog;
pub use min_max::FloatExtreme;
pub use partial::{
    AggregateCall, Decomposition, Finisher, PartialAggregate, PartialKind, PartialRole, Removal, decompose_aggregate,
};
pub use percentile::Percentile;
pub use registry::{algebra_of, all_aggregates, find_aggregate};
pub use retractable::{
    AccumulatorValue, ArgumentColumns, DistinctCounts, Extremum, GroupState, RetractableCalls, StateKind,
};
pub use sliding::Sliding;
pub use sum::Sum;
pub use value_set::ValueSet;
pub use variance::Moments;
