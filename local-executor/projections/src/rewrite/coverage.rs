//! Decides which rows of a matched query come from where, or why the projection cannot serve now.
//!
//!     times asked for      ├─────────────────────────────────────────────┤
//!     from the base table  ├──┤                ├─────┤                ├──┤    ragged ends, dirty slices
//!     from slices + tail      ├────────────────┤     ├────────────────┤

use std::sync::Arc;

use datafusion::arrow::datatypes::TimeUnit;
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use hopgate_connectors::SplitSet;
use hopgate_exec::Runtime;
use hopgate_sql::{Consistency, Materialization};
use hopgate_tables::{DataFile, FileScan, TableView, Version};
use hopgate_types::SqlState;
use hopgate_types::time::{Nanos, TimeRanges, describe_duration, ticks};

use super::decision::{Decision, Reason, Refusal, decline};
use super::requested_times::RequestedTimes;
use crate::base::{RowSet, narrow_files};
use crate::definition::{DimensionSet, START, TimeSlicing};
use crate::join::JoinSide;
use crate::maintenance::{Backlog, Correction, CorrectionTarget, HISTORY_LOST, Lag, MOVED_FACT_COST, before};
use crate::projection::CoveredSlices;
use crate::{BaseSnapshot, PinnedProjection, Projection, ProjectionProgress};

/// A query that reads fewer rows than this is quick either way.
const SMALL: u64 = 100_000;
/// The cost of opening a file or looking up a commit, in rows read.
const FILE_ROWS: u64 = 1000;

/// A projection in the state that a statement has pinned, with a snapshot of its source taken afterwards.
#[derive(Clone, Copy)]
pub(crate) struct Candidate<'a> {
    pub(crate) projection: &'a Arc<Projection>,
    pub(crate) progress: &'a ProjectionProgress,
    pub(crate) base: &'a BaseSnapshot,
    pub(super) dimensions: &'a [TableView],
}

impl PinnedProjection {
    pub fn new(projection: Arc<Projection>, progress: ProjectionProgress, dimensions: Vec<TableView>) -> Self {
        Self { _reading: projection.readers.clone(), projection, progress, dimensions }
    }

    pub(crate) fn candidate<'a>(&'a self, base: &'a BaseSnapshot) -> Candidate<'a> {
        Candidate { projection: &self.projection, progress: &self.progress, base, dimensions: &self.dimensions }
    }
}

/// How a query reads a projection.
#[derive(Debug, Clone, Copy)]
pub(crate) enum AccessMode<'a> {
    Rewrite(&'a Materialization),
    /// `SELECT * FROM projection`: all of its slices and the tail, however far behind it is.
    ByName,
}

/// Where each row comes from.
#[derive(Debug, Default)]
pub(crate) struct Coverage {
    pub(crate) from_slices: TimeRanges,
    pub(crate) from_base: TimeRanges,
    pub(super) stored: Vec<Arc<DataFile>>,
    /// Set while the slices need a correction, which [`Candidate::correct`] then applies.
    target: Option<CorrectionTarget>,
    correction: Option<Arc<Correction>>,
    /// The rows that the plain query reads, if the projection is to be used only where it is cheaper.
    plain_rows: Option<u64>,
    pub(crate) tail: Option<RowSet>,
    pub(crate) base: Option<RowSet>,
    /// Estimated rows read from the stored slices, the tail and the base table, in that order.
    pub(crate) rows: [u64; 3],
    /// How many files or splits are read.
    pub(super) file_count: u64,
    pub(crate) lag: Lag,
    /// Some slices in use lack a change to their rows. They cannot be computed again, as other rows of theirs expired.
    pub(crate) is_outdated: bool,
}

/// What has happened to the source, managed or external, since the position.
struct SourceChanges {
    tail: Option<RowSet>,
    dirty: TimeRanges,
    expired: TimeRanges,
}

impl Coverage {
    /// Estimated cost, in rows read.
    pub(crate) fn cost(&self) -> u64 {
        self.rows.iter().sum::<u64>() + self.file_count * FILE_ROWS
    }

    pub(crate) fn needs_correction(&self) -> bool {
        self.target.is_some() && self.correction.is_none()
    }

    /// The stored slices, and those that a correction puts in the place of some.
    pub(crate) fn slices(&self, projection: &Projection) -> Vec<RowSet> {
        let correction = self.correction.iter().filter(|_| !self.from_slices.is_empty());
        let replacement = correction.map(|it| RowSet::Batches(it.replacement.clone()));
        let stored = RowSet::Files(projection.store.clone(), self.stored.clone());
        [stored].into_iter().chain(replacement).filter(|it| !it.is_empty()).collect()
    }
}

impl Candidate<'_> {
    /// Divides the requested times between the slices and the base table, or declines. The answer depends on the rows
    /// of `dimensions`. [`Self::correct`] must follow before the coverage is read.
    pub(crate) fn cover(
        self,
        asked: &RequestedTimes,
        dimensions: DimensionSet,
        access: AccessMode<'_>,
        now: Nanos,
    ) -> Result<Coverage, Refusal> {
        let target = match self.serving() {
            Ok(covered) if self.consistency(access) != Consistency::Bounded && !self.dimensions.is_empty() => {
                // Finding the target may read each commit since the position.
                if let (BaseSnapshot::Managed(view), AccessMode::Rewrite(settings)) = (self.base, access) {
                    self.check_lag(
                        Lag::of(&covered.position, view, &self.projection.definition.slices, now)?,
                        settings,
                    )?;
                    self.check_commits(covered, view, settings)?;
                }
                self.projection.correction_target(&covered.position, self.base, self.dimensions, dimensions)?
            }
            _ => None,
        };
        self.cover_from(Coverage { target, ..Coverage::default() }, asked, access, now)
    }

    /// Makes or waits for the correction that `coverage` needs, if any. Declines if the plain query is quicker than
    /// that.
    pub(crate) async fn correct(
        self,
        runtime: &Runtime,
        coverage: Coverage,
        asked: &RequestedTimes,
        access: AccessMode<'_>,
        now: Nanos,
    ) -> Result<Coverage, Refusal> {
        let (Some(target), Some(covered)) = (&coverage.target, &self.progress.covered) else { return Ok(coverage) };
        let most = coverage.plain_rows.map_or(u64::MAX, |plain| plain.max(MOVED_FACT_COST * SMALL));
        let costlier = || {
            decline(
                Reason::Costlier,
                "So much has changed in its tables that the plain query is quicker until upkeep has caught up.",
            )
        };
        let correction =
            match self.projection.correction(runtime, covered, target, (self.base, self.dimensions), most).await {
                Ok(Some(correction)) => correction,
                Ok(None) => return costlier(),
                Err(error) if error.state == SqlState::QueryCanceled => return Err(error.into()),
                Err(error) => return decline(Reason::Failed, format!("It could not be brought up to date: {error}.")),
            };
        let corrected = Coverage { target: coverage.target, correction: Some(correction), ..Coverage::default() };
        match self.cover_from(corrected, asked, access, now)? {
            corrected if corrected.from_slices.is_empty() && corrected.rows[2] > SMALL && most < u64::MAX => costlier(),
            corrected => Ok(corrected),
        }
    }

    fn cover_from(
        self,
        mut coverage: Coverage,
        asked: &RequestedTimes,
        access: AccessMode<'_>,
        now: Nanos,
    ) -> Result<Coverage, Refusal> {
        let (slices, mut unread) = (&self.projection.definition.slices, None);
        match (self.serving(), access) {
            (Err(Refusal::Declined(Decision { reason: Reason::Backfilling, .. })), AccessMode::ByName) => {
                coverage.from_base = asked.times.clone()
            }
            (Err(refusal), _) => return Err(refusal),
            (Ok(covered), _) => {
                let version = coverage.target.as_ref().map_or(covered.position.version, |it| it.version);
                let mut source_changes = self.source_changes(covered, version, access, &mut coverage.lag, now)?;
                if let Some(correction) = &coverage.correction {
                    source_changes.dirty = source_changes.dirty.union(&correction.dirty);
                }
                if let Some(RowSet::Splits(tail)) = &source_changes.tail {
                    unread = Some((&covered.position.source_progress, tail.clone()));
                }
                self.divide(covered, source_changes, asked, access, &mut coverage)?;
            }
        }
        coverage.base = (!coverage.from_base.is_empty()).then(|| match unread {
            Some((source_progress, SplitSet { source_snapshot, splits })) => RowSet::Splits(SplitSet::new(
                &source_snapshot,
                [source_progress.within(&source_snapshot, &coverage.from_base), splits].concat(),
            )),
            None => self.base.whole(),
        });
        coverage.rows = [
            narrow_files(&mut coverage.stored, START, &coverage.from_slices)
                + coverage.correction.iter().flat_map(|it| &it.replacement).map(|it| it.num_rows() as u64).sum::<u64>(),
            coverage.tail.as_mut().map_or(0, |tail| tail.narrow(slices, &coverage.from_slices)),
            coverage.base.as_mut().map_or(0, |base| base.narrow(slices, &coverage.from_base)),
        ];
        let files = [&coverage.tail, &coverage.base].into_iter().flatten().map(RowSet::files).sum::<usize>();
        coverage.file_count = (coverage.stored.len() + files) as u64;
        if !self.dimensions.is_empty() && files > 0 {
            let (join, side) = (&self.projection.join, JoinSide::of(self.dimensions));
            [coverage.tail, coverage.base] =
                [coverage.tail, coverage.base].map(|rows| rows.map(|it| it.joined(join, &side)));
        }
        Ok(coverage)
    }

    /// Declines if merely looking up the commits since the position would cost clearly more than reading the table.
    fn check_commits(
        self,
        covered: &CoveredSlices,
        view: &TableView,
        materialization: &Materialization,
    ) -> Result<(), Refusal> {
        let commits = u64::from(view.snapshot.version).saturating_sub(covered.position.version.into());
        let plain = || view.snapshot.files.iter().map(|file| file.rows + FILE_ROWS).sum::<u64>();
        if commits * FILE_ROWS <= SMALL
            || materialization.required
            || materialization.consistency == Consistency::Archive
            || commits * FILE_ROWS <= 2 * plain()
            || matches!(view.commits_after(covered.position.version).next(), Some(Ok(None)))
        {
            return Ok(());
        }
        decline(
            Reason::Costlier,
            format!("It is {commits} commits behind, and the table has {} files.", view.snapshot.files.len()),
        )
    }

    /// Declines if the query without a projection would read clearly less. `conditions` gives its row filter, over the
    /// columns of `schema`.
    pub(crate) fn check_cost(
        self,
        coverage: &mut Coverage,
        (asked, cut): (&RequestedTimes, Option<&TimeSlicing>),
        materialization: &Materialization,
        schema: &DFSchema,
        conditions: impl FnOnce() -> hopgate_types::Result<Vec<Expr>>,
    ) -> Result<(), Refusal> {
        let cost = coverage.cost();
        if cost <= SMALL && coverage.target.is_none()
            || materialization.required
            || materialization.consistency == Consistency::Archive
        {
            return Ok(());
        }
        let BaseSnapshot::Managed(view) = self.base else {
            // The plain query reads all of an external table.
            coverage.plain_rows = Some(self.base.whole().rows());
            return Ok(());
        };
        let mut conditions = conditions()?;
        if let Some(cut) = cut {
            conditions.extend(cut.on_rows(&asked.times, schema)?);
        }
        let (table, files) = (view.table.clone(), view.snapshot.files.clone());
        match *coverage.plain_rows.insert((FileScan { table, files, schema: schema.inner().clone() }).rows(&conditions))
        {
            plain if cost > SMALL && cost > 2 * (plain + view.snapshot.files.len() as u64 * FILE_ROWS) => {
                let (rows, files) = (coverage.rows.iter().sum::<u64>(), coverage.file_count);
                decline(
                    Reason::Costlier,
                    format!("It would read about {rows} rows in {files} files, and the plain query {plain}."),
                )
            }
            _ => Ok(()),
        }
    }

    /// The time from which an `archive` answer has every row that the source ever held, as far as the query asks.
    pub(crate) fn archived_from(self, asked: &RequestedTimes) -> Nanos {
        let (expired, keeps_expired) = match self.base {
            BaseSnapshot::Managed(TableView { snapshot, table, .. }) => (
                snapshot.retention_cutoff_ms(),
                self.projection.definition.slices.time_column(table).as_ref() == table.layout().time_columns().first(),
            ),
            BaseSnapshot::External(source_snapshot) => {
                let expired = self.progress.covered.as_ref().map(|it| it.position.source_progress.expired());
                let end = expired.and_then(|it| ticks(it.ranges().last()?.end, TimeUnit::Millisecond).ok());
                (end.or((source_snapshot.is_log() && self.progress.covered.is_none()).then_some(i64::MAX)), true)
            }
        };
        let position = self.progress.covered.as_ref().map(|covered| &covered.position).filter(|_| keeps_expired);
        let lacking = before(position.map_or(expired, |it| it.missed_before.max(it.dropped_before.min(expired))));
        let lacking = if keeps_expired { lacking.intersect(&asked.times) } else { lacking };
        lacking.ranges().last().map_or(-TimeRanges::END, |range| range.end)
    }

    fn command(self, action: &str) -> String {
        format!("ALTER PROJECTION {} {action}", self.projection.name().to_sql())
    }

    fn lost(self, cause: &str) -> Refusal {
        let detail = format!("{}{}.", cause[..1].to_uppercase(), &cause[1..]);
        Decision::new(Reason::PositionLost, detail).with_hint(format!("Run {}.", self.command("REBUILD"))).into()
    }

    /// The slices and their position, unless the projection is damaged, failed or backfilling.
    fn serving(&self) -> Result<&CoveredSlices, Refusal> {
        if let Some(error) = self.projection.store.damage() {
            let hint = format!("Run {}.", self.command("REBUILD"));
            return Err(Decision::new(Reason::Failed, format!("Its slices are damaged: {error}."))
                .with_hint(hint)
                .into());
        }
        match (&self.progress.failure, &self.progress.covered) {
            (Some(_), _) if let Some(cause) = &self.progress.lost => Err(self.lost(cause)),
            (Some(error), _) => {
                let hint = format!("Remove the cause, then run {}.", self.command("REFRESH"));
                Err(Decision::new(Reason::Failed, format!("Its upkeep has failed: {error}.")).with_hint(hint).into())
            }
            (None, Some(covered))
                if !covered.position.source_progress.is_partial
                    && self.projection.definition.has_made(&covered.position) =>
            {
                Ok(covered)
            }
            (None, _) => {
                let rows = match self.base {
                    BaseSnapshot::Managed(view) => {
                        format!("the {} rows of ", view.snapshot.files.iter().map(|file| file.rows).sum::<u64>())
                    }
                    BaseSnapshot::External(_) => String::new(),
                };
                let detail = format!("It has not yet finished reading {rows}its source.");
                Err(Decision::new(Reason::Backfilling, detail)
                    .with_hint(format!("{} waits for it.", self.command("REFRESH")))
                    .into())
            }
        }
    }

    fn check_lag(self, lag: Lag, settings: &Materialization) -> Result<(), Refusal> {
        let desired = self.projection.desired();
        let limit = settings.max_lag.unwrap_or(desired.options.max_lag);
        if lag.total() <= limit {
            return Ok(());
        }
        let behind = if lag.event_time > lag.waiting {
            format!("Its watermark is {} behind the source's", describe_duration(lag.event_time))
        } else {
            format!("Rows that it does not cover arrived {} ago", describe_duration(lag.waiting))
        };
        let (state, hint) = if desired.suspended {
            (" It is suspended.", format!("Run {}.", self.command("RESUME")))
        } else {
            ("", format!("It is catching up; {} waits for that.", self.command("REFRESH")))
        };
        let detail = format!("{behind}; max-lag is {}.{state}", describe_duration(limit));
        Err(Decision::new(Reason::LagExceeded, detail).with_hint(hint).into())
    }

    /// Finds the source's changes since the position, or since `version` of a managed table, and sets `lag`. Declines
    /// if the position is lost, the lag is too great, or too many commits would have to be looked up.
    fn source_changes(
        self,
        covered: &CoveredSlices,
        version: Version,
        access: AccessMode<'_>,
        lag: &mut Lag,
        now: Nanos,
    ) -> Result<SourceChanges, Refusal> {
        let (slices, position) = (&self.projection.definition.slices, &covered.position);
        let mut check = |found: Lag| {
            let found = found.with_dimensions(position, self.dimensions, now)?;
            *lag = found;
            if let AccessMode::Rewrite(settings) = access { self.check_lag(found, settings) } else { Ok(()) }
        };
        match self.base {
            BaseSnapshot::Managed(view) => {
                check(Lag::of(position, view, slices, now)?)?;
                if let AccessMode::Rewrite(materialization) = access {
                    self.check_commits(covered, view, materialization)?;
                }
                let backlog =
                    Backlog::since(position, version, view, slices)?.ok_or_else(|| self.lost(HISTORY_LOST))?;
                let expired = backlog.expired(slices);
                let tail = (!backlog.tail.is_empty()).then(|| RowSet::Files(view.table.clone(), backlog.tail));
                Ok(SourceChanges { tail, dirty: backlog.dirty, expired })
            }
            BaseSnapshot::External(source_snapshot) => {
                let difference =
                    position.source_progress.compare(source_snapshot).map_err(|cause| self.lost(&cause))?;
                check(Lag::since(self.progress.behind_since(&difference), now))?;
                Ok(SourceChanges {
                    tail: Some(RowSet::Splits(difference.tail)),
                    dirty: difference.dirty,
                    expired: difference.expired,
                })
            }
        }
    }

    pub(super) fn consistency(self, access: AccessMode<'_>) -> Consistency {
        match access {
            AccessMode::Rewrite(Materialization { consistency: Consistency::Bounded, max_lag: None, .. })
                if self.progress.is_foreign =>
            {
                Consistency::Exact
            }
            AccessMode::Rewrite(settings) => settings.consistency,
            AccessMode::ByName => Consistency::Archive,
        }
    }

    /// Sets which times `coverage` reads from slices and which from the base table, by the consistency level.
    fn divide(
        self,
        covered: &CoveredSlices,
        SourceChanges { mut tail, mut dirty, expired }: SourceChanges,
        asked: &RequestedTimes,
        access: AccessMode<'_>,
        coverage: &mut Coverage,
    ) -> Result<(), Refusal> {
        let consistency = self.consistency(access);
        if consistency == Consistency::Bounded {
            (tail, dirty) = Default::default();
        }
        let dropped = before(covered.position.dropped_before);
        let whole = asked.whole_slices();
        let unusable = match consistency {
            Consistency::Archive => dirty.without(&expired),
            Consistency::Exact | Consistency::Bounded => dirty.union(&expired),
        };
        coverage.from_slices = whole.without(&unusable).without(&dropped);
        coverage.from_base = asked.times.without(&coverage.from_slices);
        coverage.is_outdated = !dirty.union(&covered.position.outdated).intersect(&coverage.from_slices).is_empty();
        coverage.stored = coverage.correction.as_ref().map_or_else(|| covered.files.clone(), |it| it.files_of(covered));
        coverage.tail = tail;

        let ragged = asked.fitting().without(&whole);
        match (access, &asked.cells) {
            (AccessMode::ByName, _) => coverage.from_base = coverage.from_base.without(&dropped),
            (_, Some(cut)) if whole.is_empty() && !asked.times.is_empty() => {
                return decline(
                    Reason::WindowMisaligned,
                    format!("The query's range of time holds none of its slices of {} whole.", cut.grid),
                );
            }
            (_, Some(cut)) if consistency == Consistency::Archive && !ragged.intersect(&expired).is_empty() => {
                let detail = format!(
                    "The query's range of time ends inside a slice of {} whose source rows have expired.",
                    cut.grid
                );
                return decline(Reason::WindowMisaligned, detail);
            }
            _ if !whole.is_empty() && whole.without(&dropped).is_empty() => {
                return decline(
                    Reason::OutOfRetention,
                    "The query asks only for times that are older than the projection's retention.",
                );
            }
            _ => {}
        }
        Ok(())
    }
}
