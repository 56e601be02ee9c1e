//! Upkeep: keeping a projection's slices current as its source changes.

mod backfill;
mod backlog;
mod change_source;
mod external;
mod lease;
mod managed;
mod position;
mod progress_tracker;
mod slice_store;
mod source_progress;
mod upkeep;

pub(crate) use backlog::{Backlog, Lag};
pub(crate) use external::SourceObservation;
pub(crate) use lease::UpkeepFailure;
pub use lease::UpkeepReport;
pub(crate) use managed::HISTORY_LOST;
pub(crate) use position::{Position, before};
pub(crate) use progress_tracker::ProgressTracker;
