//! What has happened to a managed table since a projection's position: the tail, the dirty slices, the lag.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::TimeUnit;
use hopgate_tables::{DataFile, Effect, Table, TableView, Version};
use hopgate_types::time::{MILLISECOND, Nanos, TimeRanges, ticks};
use hopgate_types::{Result, TimeColumn, without_marks};

use super::position::{Position, before};
use crate::definition::SliceLayout;

/// The combined effect of the commits after the position, up to and including the snapshot.
#[derive(Debug, Default)]
pub(crate) struct Backlog {
    /// The files that were appended, even if compaction has replaced them since.
    pub(crate) tail: Vec<Arc<DataFile>>,
    /// The slices in which rows were removed or changed. Neither stored nor tail rows count there.
    pub(crate) dirty: TimeRanges,
    /// The source's retention has dropped the rows before this time, in milliseconds. Their slices remain.
    pub(crate) expired_before: Option<i64>,
}

impl SliceLayout {
    /// The source's time column that the slices are cut by, if its files keep statistics for that expression.
    pub(crate) fn time_column(&self, table: &Table) -> Option<TimeColumn> {
        let cut = self.cut.as_ref()?;
        table.layout().time_columns().iter().find(|time_column| time_column.expr == cut.time).cloned()
    }

    /// The time column that lag is measured on: the one with the watermark, or else the one the slices are cut by.
    pub(crate) fn lag_time_column(&self, view: &TableView) -> Option<TimeColumn> {
        view.table
            .layout()
            .time_columns()
            .first()
            .filter(|time_column| time_column.watermark_delay.is_some())
            .cloned()
            .or_else(|| self.time_column(&view.table))
    }

    /// The latest event time in the view, in milliseconds.
    pub(crate) fn newest(&self, view: &TableView) -> Option<i64> {
        let time_column = self.lag_time_column(view)?;
        ticks(
            view.snapshot.files.iter().filter_map(|file| file.times.newest(&time_column.name)).max()?,
            TimeUnit::Millisecond,
        )
        .ok()
    }

    /// Whether a commit expired rows by the time column that the slices are cut by. The slices outlast such rows.
    fn outlast(&self, effect: &Effect, view: &TableView) -> bool {
        let is_own =
            |aged| self.time_column(&view.table).is_some_and(|own| without_marks(&own.name) == without_marks(aged));
        matches!(effect, Effect::Expire { time_column, .. } if is_own(time_column))
    }

    /// The time before which the source has dropped rows whose slices may be stored.
    pub(crate) fn expired_before(&self, view: &TableView) -> Option<i64> {
        view.snapshot.retention_cutoff_ms().filter(|_| {
            self.time_column(&view.table).is_some_and(|own| view.table.layout().time_columns().first() == Some(&own))
        })
    }

    /// The slices that have some time in `times`.
    pub(crate) fn touching(&self, times: &TimeRanges) -> TimeRanges {
        match &self.cut {
            Some(cut) => times.grown_to(cut.grid),
            None if times.is_empty() => TimeRanges::none(),
            None => TimeRanges::all(),
        }
    }
}

impl Backlog {
    /// The commits after `version`, which is the position's or that of its correction. Gives `None` if the source no
    /// longer has all of them.
    pub(crate) fn since(
        position: &Position,
        version: Version,
        view: &TableView,
        slices: &SliceLayout,
    ) -> Result<Option<Self>> {
        if version > view.snapshot.version {
            return Ok(None);
        }
        let mut backlog = Self { expired_before: position.expired_before, ..Self::default() };
        for commit in view.commits_after(version) {
            let Some(commit) = commit? else {
                return Ok(None);
            };
            let time_column = || slices.time_column(&view.table).map(|time_column| time_column.name);
            let touched = match &commit.effect {
                Effect::Rearrange => continue,
                Effect::Append => {
                    backlog.tail.extend(commit.added.iter().cloned());
                    continue;
                }
                Effect::Expire { before, .. } if slices.outlast(&commit.effect, view) => {
                    backlog.expired_before = backlog.expired_before.max(Some(*before));
                    continue;
                }
                Effect::Expire { .. } => TimeRanges::all(),
                Effect::Change { touched } => {
                    time_column().map_or_else(TimeRanges::all, |time_column| touched.on(&time_column))
                }
            };
            backlog.dirty = backlog.dirty.union(&slices.touching(&touched)).coarsened(32);
        }
        Ok(Some(backlog))
    }

    /// The slices that have lost rows to the source's retention.
    pub(crate) fn expired(&self, slices: &SliceLayout) -> TimeRanges {
        slices.touching(&before(self.expired_before))
    }
}

/// How far a projection is behind. Both fields are zero when it covers all that the source holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Lag {
    /// The source's watermark minus the projection's.
    pub(crate) event_time: Duration,
    /// The time since the oldest uncovered commit.
    pub(crate) waiting: Duration,
}

fn length(nanos: Nanos) -> Duration {
    Duration::from_millis(u64::try_from(nanos / MILLISECOND).unwrap_or_default())
}

impl Lag {
    /// The lag by arrival time alone. `arrived` is when the oldest uncovered rows arrived, if there are any.
    pub(crate) fn since(arrived: Option<Nanos>, now: Nanos) -> Self {
        Self { waiting: arrived.map(|at| length((now - at).max(MILLISECOND))).unwrap_or_default(), ..Self::default() }
    }

    pub(crate) fn of(position: &Position, view: &TableView, slices: &SliceLayout, now: Nanos) -> Result<Self> {
        for commit in view.commits_after(position.version) {
            match commit? {
                Some(commit) if commit.effect != Effect::Rearrange && !slices.outlast(&commit.effect, view) => {
                    let behind =
                        slices.newest(view).zip(position.newest).map_or(0, |(source, own)| Nanos::from(source - own));
                    return Ok(Self { event_time: length(behind * MILLISECOND), ..Self::since(Some(commit.at), now) });
                }
                Some(_) => {}
                None => break,
            }
        }
        Ok(Self::default())
    }

    /// This lag, or that of the oldest commit to a dimension that the position lacks, if it is greater.
    pub(crate) fn with_dimensions(mut self, position: &Position, views: &[TableView], now: Nanos) -> Result<Self> {
        for (view, then) in views.iter().zip(&position.dimensions) {
            let mut commits = view.commits_after(then.version).map_while(Result::transpose);
            let oldest =
                commits.find(|commit| !commit.as_ref().is_ok_and(|it| it.effect == Effect::Rearrange)).transpose()?;
            self.waiting = self.waiting.max(Self::since(oldest.map(|it| it.at), now).waiting);
        }
        Ok(self)
    }

    pub(crate) fn total(self) -> Duration {
        self.event_time.max(self.waiting)
    }
}
