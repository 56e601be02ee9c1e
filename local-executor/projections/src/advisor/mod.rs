//! What the advice on projections is made from: what queries ask of a table, and what projections cost and save.

mod demand;
mod usage;

pub use demand::AggregateDemand;
pub use usage::{Usage, UsageCounts};
