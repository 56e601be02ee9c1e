//! Aggregates for the streaming engine, which can retract a row, merge, and be stored.

mod accumulators;
mod exact_sum;
mod state;

pub use accumulators::{AccumulatorValue, ArgumentColumns, DistinctCounts, RetractableCalls};
pub use state::{Extremum, GroupState, StateKind};
