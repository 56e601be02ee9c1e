//! The times that a query asks for, and how they follow from the values of its parameters.

use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::Expr;
use hopgate_exec::pipeline::bind;
use hopgate_types::Result;
use hopgate_types::time::{Nanos, TimeRanges};

use crate::definition::{SliceCells, TimeSlicing};

#[derive(Debug, Clone)]
pub(crate) struct RequestedTimes {
    /// The times of the rows that can count.
    pub(crate) times: TimeRanges,
    /// The slices line up with the query's time buckets only from this time on, as a zone's older offsets may not.
    pub(crate) valid_from: Nanos,
    pub(crate) cells: Option<SliceCells>,
    /// The times at which one of the query's tests changes.
    pub(crate) edges: Vec<Nanos>,
}

impl RequestedTimes {
    /// The asked times from which on the slices line up.
    pub(crate) fn fitting(&self) -> TimeRanges {
        self.times.intersect(&TimeRanges::of(self.valid_from..TimeRanges::END).with_null(true))
    }

    /// The slices that can stand for their rows.
    pub(crate) fn whole_slices(&self) -> TimeRanges {
        self.cells.map_or_else(|| self.fitting(), |cells| cells.whole(&self.fitting(), &self.edges))
    }
}

/// The conditions on time that have a parameter.
#[derive(Debug, Clone)]
pub(crate) struct OpenTimes {
    /// Together they select a range of time, and nothing else.
    pub(super) ranges: Vec<Expr>,
    /// These are tested on rows and slices, and may rule out some times beforehand.
    pub(super) narrowing: Vec<Expr>,
    pub(super) tests: Vec<Expr>,
}

impl OpenTimes {
    /// What `asked` is for these values. Returns `None` if a condition does not mean for them what it did when it was
    /// matched.
    pub(crate) fn bind(
        &self,
        mut asked: RequestedTimes,
        cut: Option<&TimeSlicing>,
        schema: &DFSchema,
        values: &[ScalarValue],
    ) -> Result<Option<RequestedTimes>> {
        let Some(cut) = cut else { return Ok(Some(asked)) };
        let bound = |all: &[Expr]| all.iter().map(|it| bind(it, schema, values)).collect::<Result<Vec<_>>>();
        let (range, at_most) = (cut.select(&bound(&self.ranges)?), cut.select(&bound(&self.narrowing)?));
        let edges = bound(&self.tests)?.iter().map(|test| cut.edges_of(test)).collect::<Option<Vec<_>>>();
        Ok(edges.filter(|_| range.exact).map(|edges| {
            asked.times = asked.times.intersect(&range.times).intersect(&at_most.times.grown_to(cut.grid));
            asked.edges.extend(edges.concat());
            asked
        }))
    }
}
