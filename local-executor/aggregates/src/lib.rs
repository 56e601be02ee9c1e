//! Aggregates, and how each splits into partial results that slices store and queries merge.

mod finish;
mod float_extreme;
mod moments;
mod one_group;
mod partial;
mod sliding;
mod sum;
mod value_counts;
mod value_set;

pub use finish::{Last, Percentile};
pub use float_extreme::FloatExtreme;
pub use moments::Moments;
pub use partial::{Finish, Measure, Split, split};
pub use sliding::Sliding;
pub use sum::Sum;
pub use value_set::Bag;
