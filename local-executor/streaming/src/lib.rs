//! The streaming engine.
//!
//! `plan` turns a query into a [`StreamPlan`]: sources, and a `graph` of `operators` between which batches of `changes`
//! pass. A `run` executes the plan in *steps*. In each step the sources emit the rows they have, and these pass through
//! the whole graph, on all cores. Between two steps no row is in flight, so the operators' `state` and the sources'
//! positions form a consistent checkpoint. A [`Job`] takes checkpoints, and delivers the rows of each to its `sink`
//! once the checkpoint is durable. A streaming SELECT is a [`Changelog`], which has no recovery.
//!
//! Start with `StreamRun::step` in `run.rs`, and then `Job::run` in `job.rs`.

mod backup;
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

pub use backup::{PausedJob, RestoredState, StateCopy};
pub use calendar::ZipperCalendar;
pub use changelog::Changelog;
pub use job::{Job, JobHealth, JobReport, JobState, StateLocation};
pub use plan::{StreamPlan, StreamQuery};
pub use run::{MOST_RUNNING, Resources};
pub use sink::{Permission, SinkTable};
pub use source::StreamTable;

/// An event time in milliseconds. A row whose time is at or before the watermark is late.
type Watermark = i64;
/// The watermark before the first row. [`END`] is the watermark after the last.
const START: Watermark = i64::MIN;
const END: Watermark = i64::MAX;

type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

fn now_millis() -> i64 {
    (hopgate_types::time::now() / MILLISECOND) as i64
}
