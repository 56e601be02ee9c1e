//! The input for advice on projections: what queries need from a table (`demand`), and what each projection has cost
//! and saved (`usage`).

mod demand;
mod usage;

pub use demand::{AggregateDemand, JoinClauses};
pub use usage::{Usage, UsageCounts};
