//! Aggregates, and how each splits into partial results that slices store and queries merge.

mod catalog;
mod finish;
mod float_extreme;
mod interner;
mod measure;
mod moments;
mod one_group;
mod sliding;
mod sum;
mod tally;
mod value_bag;

pub(crate) use catalog::{CATALOG, OVER_CATALOG};
pub(crate) use finish::{Last, Percentile};
pub(crate) use float_extreme::FloatExtreme;
pub(crate) use interner::Interner;
pub use measure::{Finish, Measure, Split, split};
pub(crate) use moments::Moments;
pub(crate) use sliding::Sliding;
pub(crate) use sum::Sum;
pub(crate) use value_bag::Bag;
