//! The dimensions of a projection over a join, as one round of upkeep sees them.

use std::sync::Arc;
use std::time::Duration;

use hopgate_exec::Runtime;
use hopgate_tables::{Pin, Snapshot, Table, TableView};
use hopgate_types::time::TimeRanges;
use hopgate_types::{Result, SqlError};
use tokio::sync::watch;

use super::change_source::PAUSE;
use super::correction::{Correction, has_changed};
use super::position::{DimensionPosition, Position};
use crate::definition::DimensionSet;
use crate::join::{DanglingKeys, JoinSide};
use crate::projection::CoveredSlices;
use crate::{BaseSnapshot, DesiredState, Projection};

/// From this many facts on, a correction takes long enough to slow down the queries beside it.
const MANY_FACTS: u64 = 2_000_000;
const LONGEST_YIELD: Duration = Duration::from_secs(5);

pub(super) struct DimensionWatch<'a> {
    tables: &'a [Arc<Table>],
    commits: Vec<watch::Receiver<Arc<Snapshot>>>,
}

/// What the dimensions hold at one moment.
pub(super) struct DimensionSnapshot {
    views: Vec<TableView>,
    _pins: Vec<Pin>,
}

/// How one commit of slices brings the dimensions up to date.
pub(super) struct DimensionStep {
    pub(super) correction: Arc<Correction>,
    /// The position that the slices have once they are corrected, if they have any.
    pub(super) position: Option<Position>,
    /// What new facts are joined with.
    pub(super) side: JoinSide,
    dangling: Arc<DanglingKeys>,
    positions: Vec<DimensionPosition>,
}

impl<'a> DimensionWatch<'a> {
    pub(super) fn new(tables: &'a [Arc<Table>]) -> Self {
        Self { tables, commits: tables.iter().map(|table| table.watch()).collect() }
    }

    pub(super) async fn snapshot(&mut self) -> Result<DimensionSnapshot> {
        let refreshed = futures::future::try_join_all(self.tables.iter().map(Table::refresh)).await;
        self.commits.iter_mut().for_each(watch::Receiver::mark_unchanged);
        let views: Vec<_> = refreshed.map(|_| self.tables.iter().map(Table::view).collect())?;
        Ok(DimensionSnapshot { _pins: views.iter().map(|view| view.table.pin(view.snapshot.version)).collect(), views })
    }

    /// Waits for a commit to some dimension.
    pub(super) async fn changed(&mut self) {
        if self.commits.is_empty() {
            return std::future::pending().await;
        }
        tokio::time::sleep(PAUSE).await;
        let _ = futures::future::select_all(self.commits.iter_mut().map(|it| Box::pin(it.changed()))).await;
    }
}

impl DimensionStep {
    /// The dimensions' part of the new position, once the step's facts have been joined.
    pub(super) fn positions(&self) -> Vec<DimensionPosition> {
        let positions = self.positions.iter().enumerate();
        positions.map(|(index, it)| DimensionPosition { dangling: self.dangling.of(index), ..*it }).collect()
    }
}

impl Projection {
    /// Waits until no statement has the projection pinned, for at most `longest`. A statement that follows a change
    /// then has the cores to itself, however many projections that change has touched.
    async fn yield_to_readers(&self, longest: Duration) {
        let idle = async {
            // A short gap between two statements does not count.
            let mut quiet = 0;
            while quiet < 3 {
                tokio::time::sleep(Duration::from_millis(10)).await;
                quiet = if Arc::strong_count(&self.readers) == 1 { quiet + 1 } else { 0 };
            }
        };
        let _ = tokio::time::timeout(longest, idle).await;
    }

    pub(super) async fn dimension_step(
        self: &Arc<Self>,
        runtime: &Runtime,
        covered: Option<&Arc<CoveredSlices>>,
        base: &BaseSnapshot,
        DimensionSnapshot { views, .. }: &DimensionSnapshot,
        desired: &DesiredState,
        is_refresh: bool,
    ) -> Result<DimensionStep> {
        let mut position = covered.map(|it| it.position.clone());
        let known = |index: usize| position.as_ref()?.dimensions.get(index);
        let dangling = (0..views.len()).map(|index| known(index).map(|it| it.dangling.clone()).unwrap_or_default());
        let mut unchanged = Correction { dangling: dangling.collect(), ..Correction::default() };
        let correction = match covered {
            Some(covered) if self.needs_rebuild(&covered.position, desired) => {
                // The slices whose rows have expired are kept, and miss any change to a dimension.
                for (view, then) in views.iter().zip(&covered.position.dimensions) {
                    unchanged.dirty =
                        if has_changed(view, then.version)? { TimeRanges::all() } else { unchanged.dirty };
                }

                Arc::new(unchanged)
            }
            Some(covered)
                if let Some(target) = self.correction_target(&covered.position, base, views, DimensionSet::ALL)? =>
            {
                position.iter_mut().for_each(|it| it.version = target.version);
                if !is_refresh && base.whole().rows() >= MANY_FACTS {
                    self.yield_to_readers(LONGEST_YIELD.min(desired.options.max_lag / 2)).await;
                }
                let correction = self.correction(runtime, covered, &target, (base, views), u64::MAX).await?;
                correction.ok_or_else(|| SqlError::internal("a correction was left unmade"))?
            }
            _ => Arc::new(unchanged),
        };
        let dangling = Arc::new(DanglingKeys::new(correction.dangling.iter().cloned()));
        let positions = self.definition.dimension_tables().zip(views);
        let positions = positions.map(|(table, view)| DimensionPosition {
            table,
            version: view.snapshot.version,
            dangling: Default::default(),
        });
        let side = JoinSide { dangling: Some(dangling.clone()), ..JoinSide::of(views) };
        Ok(DimensionStep { correction, position, side, dangling, positions: positions.collect() })
    }
}
