//! Aggregate functions, each in a file with its descriptor and its batch accumulator.
//!
//! An [`AggregateDescriptor`] classes an aggregate by its [`Algebra`], which says whether and how it decomposes into
//! partial aggregates. Projections store those, and streaming jobs keep them as `retractable` state.
//!
//! Start with `descriptor` and `partial`; `count` is a short example. A new aggregate is listed in `registry`.

mod boolean;
mod count;
mod descriptor;
mod finish;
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

pub use descriptor::{AggregateDescriptor, Algebra, BatchFunction, Decompose, Engines, ManualEntry};
pub use finish::FinalStep;
pub use min_max::FloatExtreme;
pub use partial::{
    AggregateCall, Decomposition, Finisher, PartialAggregate, PartialKind, Removal, decompose_aggregate,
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
