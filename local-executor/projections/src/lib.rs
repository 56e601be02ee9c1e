//! Projections: incrementally maintained aggregate views. A projection stores partial aggregates for each key and slice
//! (a bucket of time), and queries are rewritten to merge those instead of scanning the base table.
//!
//! Its position says how much of the source the stored slices cover. Rows that arrived after the position are the tail,
//! which a query aggregates on the fly. A slice whose source rows were changed or deleted since is dirty.
//!
//! Start with [`Projection`], the run-time object, and [`rewrite()`], which returns the rewritten plan and a
//! [`Decision`] for each candidate. `definition` derives what the slices hold from the projection's query. `compiled`
//! does the matching once, as a [`CompiledQuery`], for all statements that differ only in their parameter values.
//! `join` looks facts up in the dimensions of a projection over a join. `maintenance` moves the position forward.
//! The `dictionary` numbers the values of distinct counts. `advisor` collects the input for advice on projections.

mod advisor;
mod base;
mod compiled;
mod definition;
mod dictionary;
mod join;
mod maintenance;
mod projection;
mod reader;
mod rewrite;

pub use advisor::{AggregateDemand, JoinClauses, Usage, UsageCounts};
pub use base::BaseSnapshot;
pub use compiled::{CompiledQuery, CompiledResult, CompiledRun};
pub use definition::{ProjectionDefinition, ProjectionOptions, Retention};
pub use maintenance::UpkeepReport;
pub use projection::{DesiredState, Projection, ProjectionHealth, ProjectionProgress, ProjectionState};
pub use rewrite::{
    Decision, PinnedProjection, PinnedTable, Reason, RewrittenPlan, TableTraits, UnboundTable, estimate_rows, rewrite,
    slice_windows,
};
