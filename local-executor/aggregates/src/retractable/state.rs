//! The state that a job keeps for the aggregates of one group.

use std::collections::{BTreeMap, HashMap};

use hopgate_exec::RowKey;
use serde::{Deserialize, Serialize};

use super::exact_sum::ExactSum;

/// The kinds of state that a partial aggregate can choose from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StateKind {
    Count,
    /// A sum of integers or decimals, in 128 bits.
    IntegerSum,
    FloatSum,
    /// A sum of floats from which a value can be retracted with no rounding error.
    ExactFloatSum,
    /// Count, mean and M2.
    Moments,
    /// Only the least or greatest value, so no row can be retracted.
    Extreme(Extremum),
    /// Each value with its count, so that the next is known when the extreme is retracted.
    SortedValues(Extremum),
    /// Each value with its count. The result is how many there are.
    DistinctValues,
}

/// Which end of the order of values an aggregate gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Extremum {
    Least,
    Greatest,
}

impl StateKind {
    pub fn extreme(end: Extremum, retracts: bool) -> Self {
        if retracts { Self::SortedValues(end) } else { Self::Extreme(end) }
    }
}

type CountsByValue = HashMap<RowKey, i64, foldhash::fast::RandomState>;

/// The state of one call for one group. This is a stored format: a new variant goes last.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum AccumulatorState {
    Count(i64),
    /// A sum, and how many values it has.
    Integer(i128, i64),
    Float(f64, i64),
    /// Count, mean and M2.
    Moments(i64, f64, f64),
    /// The least or the greatest value, where no row is retracted.
    Extreme(Option<RowKey>),
    /// Each value with how often it is there.
    Ordered(BTreeMap<RowKey, i64>),
    /// Each distinct value with its count. The map is boxed so that the other variants stay small.
    Set(Box<CountsByValue>),
    /// The arguments in their order, each with its sign.
    Log(Vec<(RowKey, i64)>),
    /// A sum of floats that may be retracted, and how many values it has.
    Exact(ExactSum, i64),
}

/// The accumulators of one group, or the changes to those.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct GroupState {
    pub rows: i64,
    pub(crate) accumulators: Vec<AccumulatorState>,
}

impl GroupState {
    /// About how many bytes it holds.
    pub fn heap_bytes(&self) -> usize {
        let many = |count: usize, first: Option<&RowKey>| first.map_or(0, |key| 256 + count * 2 * key.size());
        let held = self.accumulators.iter().map(|accumulator| match accumulator {
            AccumulatorState::Exact(..) => 128,
            AccumulatorState::Extreme(Some(value)) => value.size() - size_of::<RowKey>(),
            AccumulatorState::Ordered(values) => many(values.len(), values.keys().next()),
            AccumulatorState::Set(values) => many(values.len(), values.keys().next()),
            AccumulatorState::Log(values) => many(values.len(), values.first().map(|(key, _)| key)),
            _ => 0,
        });
        held.sum::<usize>() + size_of_val(self.accumulators.as_slice())
    }
}
