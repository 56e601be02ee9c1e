//! Upkeep: keeping a projection's slices current as its source changes.
//!
//! Start with the loop in `upkeep`. Each round asks a `ChangeSource` (`managed` or `external`) what has changed,
//! aggregates the rows in `backfill`, and commits the slices with their `position` in `slice_store`. A managed table's
//! changes are its `backlog` of commits; an external table's follow from its `source_progress`. A change to the
//! `dimensions` of a join becomes a `correction`, which `regrouping` makes. With several processes, only the holder of
//! the `lease` runs the loop. Before the first round come the `migration` of older slices, and a `roll_up` of a finer
//! projection.

mod backfill;
mod backlog;
mod change_source;
mod clustering;
mod correction;
mod culprit;
mod dimensions;
mod external;
mod lease;
mod managed;
mod migration;
mod position;
mod progress_tracker;
mod regrouping;
mod roll_up;
mod slice_store;
mod slice_writer;
mod source_progress;
mod upkeep;

pub(crate) use backlog::{Backlog, Lag};
pub(crate) use correction::{Correction, CorrectionCache, CorrectionTarget, MOVED_FACT_COST};
pub(crate) use external::SourceObservation;
pub(crate) use lease::UpkeepFailure;
pub use lease::UpkeepReport;
pub(crate) use managed::HISTORY_LOST;
pub(crate) use position::{Position, before};
pub(crate) use progress_tracker::ProgressTracker;
pub(crate) use source_progress::stored_times;
