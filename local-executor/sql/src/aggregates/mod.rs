//! Aggregates, and how each splits into partial results that slices store and queries merge.

mod finish;
mod float_extreme;
mod interner;
mod measure;
mod moments;
mod one_group;
mod sum;
mod tally;
mod value_bag;

use std::sync::Arc;

use datafusion::logical_expr::{AggregateUDF, ScalarUDF};

pub(crate) use finish::{Last, Percentile};
pub(crate) use float_extreme::FloatExtreme;
pub(crate) use interner::Interner;
pub use measure::{Finish, Measure, Split, split};
pub(crate) use moments::Moments;
pub(crate) use sum::Sum;
pub(crate) use value_bag::Bag;

/// Our own aggregate of this name. Any other name is DataFusion's.
pub(crate) fn find(name: &str) -> Option<Arc<AggregateUDF>> {
    Some(Arc::new(match name {
        "sum" => sum::Sum::Total.into(),
        "avg" | "mean" => sum::Sum::Average.into(),
        "value_counts" => value_bag::Bag::Counts.into(),
        _ => return None,
    }))
}

/// The function that reads a percentile from `value_counts`.
pub(crate) fn find_percentile(name: &str) -> Option<Arc<ScalarUDF>> {
    Some(Arc::new(match name {
        "interpolated_percentile" => finish::Percentile::Continuous.into(),
        "discrete_percentile" => finish::Percentile::Discrete.into(),
        _ => return None,
    }))
}
