//! The streaming engine.
//!
//! `plan` turns a query into a [`Plan`]: sources, and a graph of `operators` between which batches of
//! `changes` pass. A run goes in *steps*. In each, the sources give what they have, and that passes through the
//! whole graph, on all cores. Between two steps nothing is under way, so the operators' `state` and the
//! sources' positions make a checkpoint with no more ado. A [`Job`] takes those, and gives its `sink` the
//! rows of each once it is on disk. A streaming SELECT is a [`Changelog`], which takes none.

mod calendar;
mod changelog;
mod changes;
mod graph;
mod job;
mod operators;
mod options;
mod plan;
mod run;
mod sink;
mod source;
mod state;

use hopgate_types::time::MILLISECOND;

pub use calendar::ZipperCalendar;
pub use changelog::Changelog;
pub use job::{Job, JobHealth, JobReport, JobState, StateLocation};
pub use plan::StreamPlan;
pub use run::{MOST_RUNNING, Resources};
pub use sink::{Permission, SinkTable};
pub use source::StreamTable;

/// An event time in milliseconds. No row that is on time has one that is this or earlier.
type Watermark = i64;
/// Before the first row, and after the last.
const START: Watermark = i64::MIN;
const END: Watermark = i64::MAX;

type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

fn now_millis() -> i64 {
    (hopgate_types::time::now() / MILLISECOND) as i64
}
