//! Reads a projection's stored slices as those of some layout: the one that was matched, or a coarser one.

use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use hopgate_types::Result;
use hopgate_types::time::TimeRanges;

use super::decision::Reason;
use super::matching::ViewMatcher;
use super::requested_times::{OpenTimes, RequestedTimes};
use crate::definition::{QueryShape, SLICES, SliceColumns, SliceLayout, TimeSlicing};

/// Expressions over the stored columns.
#[derive(Debug, Clone)]
pub(crate) struct StoredView {
    pub(crate) filter: Vec<Expr>,
    /// The value of each wanted column. Several rows may have the same start and keys.
    pub(crate) values: Vec<Expr>,
    /// How the stored slices are cut.
    pub(crate) cut: Option<TimeSlicing>,
}

impl StoredView {
    /// The condition for the slices that make up `times`, unless those are all.
    pub(crate) fn within(&self, times: &TimeRanges, store: &DFSchema) -> Result<Option<Expr>> {
        self.cut.as_ref().map_or(Ok(None), |cut| cut.on_slices(times, store))
    }

    /// Gives the rows of `stored` the columns `names`.
    pub(crate) fn project(&self, stored: LogicalPlan, names: Vec<String>) -> Result<LogicalPlan> {
        let named = self.values.iter().zip(names).map(|(value, name)| match value.try_as_col() {
            Some(column) if column.name == name => value.clone(),
            _ => value.clone().alias_qualified(Some(SLICES), name),
        });
        Ok(LogicalPlanBuilder::new(stored).project(named)?.build()?)
    }
}

/// How the slices of a finer projection give some columns of a coarser layout.
#[derive(Debug, Clone)]
pub(crate) struct RollUp {
    pub(crate) stored: StoredView,
    /// The times as the finer slices see them.
    pub(crate) asked: RequestedTimes,
    pub(crate) open: OpenTimes,
}

impl RollUp {
    /// `rows` has the input and the row filter. Returns `None` if the finer slices lack something.
    pub(crate) fn new(
        rows: &QueryShape,
        (coarse, columns): (&SliceLayout, &SliceColumns),
        fine: &SliceLayout,
        sample: &[ScalarValue],
    ) -> Option<Self> {
        let rows = QueryShape::of_rows(rows.input.clone(), rows.row_filter.clone());
        let mut matcher = ViewMatcher::new(&rows, fine, sample).ok()?;
        let filter = matcher.row_filter().ok()?;
        let start = coarse.cut.iter().filter(|_| columns.start).map(|cut| cut.start(rows.input.schema()).ok());
        let mut values = Vec::new();
        for key in start.chain(columns.keys.iter().map(|index| Some(coarse.keys[*index].clone()))) {
            values.push(matcher.restate(&key?, Reason::MissingKey, None).ok()?);
        }
        for index in &columns.partials {
            values.push(matcher.derive(&coarse.partials[*index])?);
        }
        let (asked, open) = matcher.requested(filter.times, filter.ranges, &filter.row_filter);
        Some(Self { stored: matcher.stored_view(filter.on_slices, values).ok()?, asked, open })
    }
}
