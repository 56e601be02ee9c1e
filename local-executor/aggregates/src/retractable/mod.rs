//! Aggregates for the streaming engine, which can retract a row, merge, and be stored.

mod accumulators;
mod exact_sum;
mod state;

pub use accumulators::{Arguments, Calls, DistinctCounts, Value};
pub use state::{End, StateKind, Totals};
