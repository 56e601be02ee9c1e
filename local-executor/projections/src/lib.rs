//! Projections: partial aggregates per slice of time, kept current and used to answer queries.
//!
//! An aggregate in a plan is reduced to a `Shape`. A projection's [`Definition`] derives from its
//! shape what the slices hold. `matching` asks whether those slices can give a query's shape,
//! `coverage` which rows come from slices, the tail and the base table, and `assemble` builds the
//! plan. [`rewrite`] does all that for a statement and returns a [`Decision`] for each candidate.
//! A [`Shortcut`] does the matching once for all statements that differ only in their values.
//! `upkeep` moves a [`Projection`]'s position forward: along a managed table's commits, or, `following`
//! an external one, by a `source_progress` of the files and offsets that have been read.

mod advisor;
mod base;
mod compiled;
mod definition;
mod maintenance;
mod projection;
mod rewrite;

pub use advisor::{AggregateDemand, Usage, UsageCounts};
pub use base::BaseSnapshot;
pub use compiled::{CompiledQuery, CompiledResult};
pub use definition::{ProjectionDefinition, ProjectionOptions, Retention};
pub use maintenance::UpkeepReport;
pub use projection::{DesiredState, Projection, ProjectionHealth, ProjectionProgress, ProjectionState};
pub use rewrite::{Decision, PinnedTable, Reason, RewrittenPlan, UnboundTable, estimate_rows, rewrite, slice_windows};
