//! Decides which rows of a matched query come from where, or why the projection cannot serve now.
//!
//!     times asked for      ├─────────────────────────────────────────────┤
//!     from the base table  ├──┤                ├─────┤                ├──┤    ragged ends, dirty slices
//!     from slices + tail      ├────────────────┤     ├────────────────┤

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder};
use hopgate_sql::time::{Grid, Nanos, SECOND, TimeRanges, Zone, describe_duration};
use hopgate_sql::{Consistency, Materialization, Window, in_zone};
use hopgate_tables::{DataFile, FileScan, View};

use crate::backlog::{Backlog, Lag};
use crate::decision::{Decision, Reason, Refusal, decline};
use crate::matching::{Asked, Match};
use crate::position::before;
use crate::projection::Covered;
use crate::shape::Shape;
use crate::slices::{SLICES, START, column, filtered};
use crate::source::scan_files;
use crate::{Progress, Projection};

/// A query that reads fewer rows than this is quick either way.
const SMALL: u64 = 100_000;

/// A projection in the state that a statement has pinned, with a view of its source taken after.
#[derive(Clone, Copy)]
pub(crate) struct Candidate<'a> {
    pub(crate) projection: &'a Arc<Projection>,
    pub(crate) progress: &'a Progress,
    pub(crate) view: &'a View,
}

/// How a query reads a projection.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Access<'a> {
    Rewrite(&'a Materialization),
    /// `SELECT * FROM projection`: all of its slices and the tail, however far behind it is.
    ByName,
}

/// Where each row comes from.
#[derive(Debug, Default)]
pub(crate) struct Coverage {
    pub(crate) from_slices: TimeRanges,
    pub(crate) from_base: TimeRanges,
    pub(crate) stored: Vec<Arc<DataFile>>,
    pub(crate) tail: Vec<Arc<DataFile>>,
    pub(crate) base: Vec<Arc<DataFile>>,
    /// About how many rows are read from the three.
    pub(crate) rows: [u64; 3],
    pub(crate) lag: Lag,
}

impl Coverage {
    pub(crate) fn cost(&self) -> u64 {
        self.rows.iter().sum()
    }
}

impl Candidate<'_> {
    pub(crate) fn cover(self, asked: &Asked, access: Access<'_>, now: Nanos) -> Result<Coverage, Refusal> {
        let slices = &self.projection.definition.slices;
        let mut coverage = Coverage::default();
        match (self.serving(), access) {
            (Err(Refusal::Declined(Decision { reason: Reason::Backfilling, .. })), Access::ByName) => {
                coverage.from_base = asked.times.clone()
            }
            (Err(refusal), _) => return Err(refusal),
            (Ok(covered), _) => {
                coverage.lag = Lag::of(&covered.position, self.view, slices, now)?;
                if let Access::Rewrite(settings) = access {
                    self.check_lag(coverage.lag, settings)?;
                }
                self.divide(covered, asked, access, &mut coverage)?;
            }
        }
        let clock = slices.clock(self.view).map(|clock| clock.name).unwrap_or_default();
        coverage.base = if coverage.from_base.is_empty() { Vec::new() } else { self.view.snapshot.files.clone() };
        let within = |files: &mut Vec<Arc<DataFile>>, clock: &str, times: &TimeRanges| {
            let mut rows = 0;
            files.retain(|file| {
                let wanted = file.rows_within(clock, times);
                rows += wanted;
                wanted > 0
            });
            rows
        };
        coverage.rows = [
            within(&mut coverage.stored, START, &coverage.from_slices),
            within(&mut coverage.tail, &clock, &coverage.from_slices),
            within(&mut coverage.base, &clock, &coverage.from_base),
        ];
        Ok(coverage)
    }

    /// Declines if the plain query, whose rows of `schema` pass `conditions`, would read clearly less.
    pub(crate) fn check_cost(
        self,
        coverage: &Coverage,
        asked: &Asked,
        wishes: &Materialization,
        schema: &DFSchema,
        conditions: impl FnOnce() -> hopgate_sql::Result<Vec<Expr>>,
    ) -> Result<(), Refusal> {
        let cost = coverage.cost();
        if cost <= SMALL || wishes.required || wishes.consistency == Consistency::Archive {
            return Ok(());
        }
        let mut conditions = conditions()?;
        if let Some(cut) = self.projection.definition.slices.cut.as_ref().filter(|_| !asked.times.is_all()) {
            conditions.push(asked.times.condition(&cut.time, &cut.time.get_type(schema)?));
        }
        let (table, files) = (self.view.table.clone(), self.view.snapshot.files.clone());
        match (FileScan { table, files, schema: schema.inner().clone() }).rows(&conditions) {
            plain if cost > 2 * plain => {
                decline(Reason::Costlier, format!("It would read about {cost} rows, and the plain query {plain}."))
            }
            _ => Ok(()),
        }
    }

    /// The time from which an `archive` answer has every row that the source ever held, as far as the query asks.
    pub(crate) fn archived_from(self, asked: &Asked) -> Nanos {
        let (slices, expired) = (&self.projection.definition.slices, self.view.snapshot.mark);
        let keeps_expired = slices.clock(self.view).as_ref() == self.view.table.layout().clocks().first();
        let position = self.progress.covered.as_ref().map(|covered| &covered.position).filter(|_| keeps_expired);
        let lacking = before(position.map_or(expired, |it| it.missed_before.max(it.dropped_before.min(expired))));
        let lacking = if keeps_expired { lacking.intersect(&asked.times) } else { lacking };
        lacking.ranges().last().map_or(-TimeRanges::END, |range| range.end)
    }

    fn command(self, action: &str) -> String {
        format!("ALTER PROJECTION {} {action}", self.projection.name.to_sql())
    }

    fn lost(self) -> Refusal {
        let detail = "The source no longer has all of the commits after the projection's position.";
        Decision::new(Reason::PositionLost, detail).with_hint(format!("Run {}.", self.command("REBUILD"))).into()
    }

    fn serving(&self) -> Result<&Covered, Refusal> {
        match (&self.progress.failure, &self.progress.covered) {
            (Some(_), _) if self.progress.is_lost => Err(self.lost()),
            (Some(error), _) => {
                let hint = format!("Remove the cause, then run {}.", self.command("REFRESH"));
                Err(Decision::new(Reason::Failed, format!("Its upkeep has failed: {error}.")).with_hint(hint).into())
            }
            (None, Some(covered)) => Ok(covered),
            (None, None) => {
                let rows: u64 = self.view.snapshot.files.iter().map(|file| file.rows).sum();
                let detail = format!("It has not yet finished reading the {rows} rows of its source.");
                Err(Decision::new(Reason::Backfilling, detail)
                    .with_hint(format!("{} waits for it.", self.command("REFRESH")))
                    .into())
            }
        }
    }

    fn check_lag(self, lag: Lag, settings: &Materialization) -> Result<(), Refusal> {
        let orders = self.projection.orders();
        let limit = settings.max_lag.unwrap_or(orders.options.max_lag);
        if lag.total() <= limit {
            return Ok(());
        }
        let behind = match lag.event_time > lag.waiting {
            true => format!("Its watermark is {} behind the source's", describe_duration(lag.event_time)),
            false => format!("Rows that it does not cover arrived {} ago", describe_duration(lag.waiting)),
        };
        let (state, hint) = match orders.suspended {
            true => (" It is suspended.", format!("Run {}.", self.command("RESUME"))),
            false => ("", format!("It is catching up; {} waits for that.", self.command("REFRESH"))),
        };
        let detail = format!("{behind}; max-lag is {}.{state}", describe_duration(limit));
        Err(Decision::new(Reason::LagExceeded, detail).with_hint(hint).into())
    }

    fn divide(
        self,
        covered: &Covered,
        asked: &Asked,
        access: Access<'_>,
        coverage: &mut Coverage,
    ) -> Result<(), Refusal> {
        let slices = &self.projection.definition.slices;
        let mut backlog = Backlog::since(&covered.position, self.view, slices)?.ok_or_else(|| self.lost())?;
        let consistency = match access {
            Access::Rewrite(settings) => settings.consistency,
            Access::ByName => Consistency::Archive,
        };
        if consistency == Consistency::Bounded {
            (backlog.tail, backlog.dirty) = Default::default();
        }
        let (expired, dropped) = (backlog.expired(slices), before(covered.position.dropped_before));
        let fitting = TimeRanges::of(asked.valid_from..TimeRanges::END).with_null(true);
        let whole = asked.times.intersect(&fitting);
        let whole = slices.cut.as_ref().map_or(whole.clone(), |cut| whole.shrunk_to(cut.grid));
        let unusable = match consistency {
            Consistency::Archive => backlog.dirty.without(&expired),
            Consistency::Exact | Consistency::Bounded => backlog.dirty.union(&expired),
        };
        coverage.from_slices = whole.without(&unusable).without(&dropped);
        coverage.from_base = asked.times.without(&coverage.from_slices);
        (coverage.stored, coverage.tail) = (covered.slices.files.clone(), backlog.tail);

        let ragged = asked.times.intersect(&fitting).without(&whole);
        match (access, &slices.cut) {
            (Access::ByName, _) => coverage.from_base = coverage.from_base.without(&dropped),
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

    /// The plans that give the slices, with the match's columns.
    pub(crate) fn parts(
        self,
        shape: &Shape,
        matched: &Match,
        coverage: Coverage,
        zone: &Zone,
    ) -> hopgate_sql::Result<Vec<LogicalPlan>> {
        let definition = &self.projection.definition;
        let mut parts = Vec::new();
        for (name, files, times) in
            [("tail", coverage.tail, &coverage.from_slices), ("base", coverage.base, &coverage.from_base)]
        {
            if !files.is_empty() {
                let mut slices = definition.slices.clone();
                let are_irregular = slices.are_irregular(self.view, &files, times, matched.asked.valid_from);
                if let Some(cut) = slices.cut.as_mut().filter(|_| are_irregular) {
                    // Before a zone became regular, all that is sure is that its offset was whole seconds.
                    cut.grid = cut.grid.meet(Grid::new(SECOND, 0));
                }
                let rows = scan_files(
                    name,
                    FileScan { table: self.view.table.clone(), files, schema: shape.input.schema().inner().clone() },
                )?;
                parts.push(slices.of_rows(rows, &shape.row_filter, times, &matched.columns)?);
            }
        }
        if !coverage.stored.is_empty() || parts.is_empty() {
            let files = FileScan {
                table: self.projection.store.clone(),
                files: coverage.stored,
                schema: in_zone(&definition.schema, zone),
            };
            let is_cut = definition.slices.cut.is_some() && !coverage.from_slices.is_all();
            let range = is_cut.then(|| coverage.from_slices.condition(&column(START), &Window::BOUND_TYPE));
            let stored = filtered(scan_files(SLICES, files)?, matched.slice_filter.iter().cloned().chain(range))?;
            let columns = definition.slices.names(&matched.columns).into_iter().map(column);
            // Slices that differ only in keys which the query drops are merged before windows copy them.
            let is_copied = matched.window.as_ref().is_some_and(|(spec, _)| spec.overlaps());
            let stored = match parts.is_empty() {
                _ if is_copied && matched.columns.keys.len() < definition.slices.keys.len() => {
                    definition.slices.folded(stored, &matched.columns)?
                }
                true => stored,
                false => LogicalPlanBuilder::new(stored).project(columns)?.build()?,
            };
            parts.insert(0, stored);
        }
        Ok(parts)
    }
}
