//! Aggregates for the streaming engine, which can retract a row, merge, and be stored.
//!
//! Start with [`RetractableCalls`], which updates and finishes the [`GroupState`] of each group.

mod accumulators;
mod exact_sum;
mod state;

pub use accumulators::{AccumulatorValue, ArgumentColumns, DistinctCounts, RetractableCalls};
pub use state::{Extremum, GroupState, StateKind};
