//! What upkeep needs of a projection's source: what it holds now, and what has changed since a position.

use std::sync::Arc;
use std::time::Duration;

use hopgate_exec::Runtime;
use hopgate_types::time::TimeRanges;
use hopgate_types::{Result, SqlError};
use parking_lot::Mutex;

use super::position::Position;
use super::source_progress::SourceProgress;
use crate::base::RowSet;
use crate::{BaseSnapshot, DesiredState, Projection};

pub(crate) enum UpkeepError {
    /// The source cannot be followed from the position, for this reason. Only a rebuild recovers.
    PositionLost(String),
    Other(SqlError),
}

impl<E: Into<SqlError>> From<E> for UpkeepError {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

/// A managed or external table, as the upkeep loop sees it.
pub(crate) trait ChangeSource {
    /// What the source holds at one moment.
    type Snapshot;

    /// Whether a suspended projection still looks at the source, and reports what fails.
    const IS_WATCHED_WHILE_SUSPENDED: bool;

    /// Takes a snapshot. `is_doubtful` is set after a start or a failure, when the source has gone unobserved and may
    /// have been replaced.
    async fn snapshot(
        &mut self,
        projection: &Projection,
        runtime: &Runtime,
        is_doubtful: bool,
    ) -> Result<Self::Snapshot>;

    fn base(snapshot: &Self::Snapshot) -> BaseSnapshot;

    /// Makes sure that the projection's position is one from which the snapshot can be reached.
    async fn check_position(
        &self,
        projection: &Projection,
        snapshot: &Self::Snapshot,
        desired: &DesiredState,
        is_doubtful: bool,
    ) -> Result<(), UpkeepError>;

    /// The increment that brings slices at `position` up to the snapshot, or a step nearer. `None` if they are current.
    /// The slices in `dirty` count as changed, whatever the source has done.
    fn changes_since(
        &self,
        projection: &Projection,
        position: Option<&Position>,
        dirty: &TimeRanges,
        snapshot: &Self::Snapshot,
        desired: &DesiredState,
    ) -> Result<Option<Increment>, UpkeepError>;

    /// Whether some of what the snapshot lists is gone by now, as a file is that has been removed.
    async fn has_lost_part(&self, _: &Self::Snapshot) -> bool {
        false
    }

    /// Called after each [`Self::changes_since`], once its increment, if any, is committed.
    fn note_progress(&self, _: &Projection, _: &Self::Snapshot) {}

    /// Waits until the next round is due.
    async fn wait(&mut self, is_suspended: bool, has_failed: bool);
}

/// The work of one commit of slices.
pub(crate) struct Increment {
    /// The times whose stored slices are deleted.
    pub(crate) removed: TimeRanges,
    pub(crate) added: Vec<RowsToSlice>,
    /// Gives the new position, once the rows have been read.
    pub(crate) position: Box<dyn FnOnce() -> Result<Position> + Send>,
    pub(crate) ends_backfill: bool,
    /// The snapshot holds more than the new position covers.
    pub(crate) has_more: bool,
}

impl Increment {
    /// The increment that reads nothing of the source.
    pub(crate) fn none(position: Position) -> Self {
        Self {
            removed: TimeRanges::none(),
            added: Vec::new(),
            position: Box::new(|| Ok(position)),
            ends_backfill: false,
            has_more: false,
        }
    }
}

/// Source rows to aggregate into new slices.
pub(crate) struct RowsToSlice {
    pub(crate) rows: RowSet,
    /// Only the rows of these times count.
    pub(crate) times: TimeRanges,
    /// Where to record what is read.
    pub(crate) progress: Option<Arc<Mutex<SourceProgress>>>,
}

/// How soon a failed round is tried again, and how often retention is applied.
pub(crate) const IDLE: Duration = Duration::from_secs(10);
/// Commits that arrive within this time are applied together. Queries allow for them meanwhile.
pub(crate) const PAUSE: Duration = Duration::from_millis(200);
