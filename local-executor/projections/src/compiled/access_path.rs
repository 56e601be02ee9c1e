//! An access path: how to answer a query for any parameter values, from one projection or from the base table.
//!
//! What depends on the values is worked out anew for each statement, by the code that the general
//! rewrite uses.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Schema, TimeUnit};
use datafusion::common::{DFSchemaRef, ScalarValue};
use datafusion::logical_expr::{Expr, LogicalPlan};
use hopgate_exec::pipeline::{bind, has_parameter};
use hopgate_exec::{Window, WindowSpec, select_times};
use hopgate_types::Result;
use hopgate_types::time::ticks;

use super::pipelines::{PipelineSet, PipelineSpec};
use crate::definition::{QueryShape, SliceLayout};
use crate::rewrite::{Match, Refusal, RequestedTimes};

#[derive(Debug)]
pub(crate) struct AccessPath {
    pub(crate) slices: SliceLayout,
    pub(crate) schema: DFSchemaRef,
    /// The pipelines for the general case, which keep slices apart by their start.
    pub(crate) by_slice: PipelineSet,
    /// The pipelines for a statement that asks for a single window, whose slices can all be merged into one.
    as_one: Option<PipelineSet>,
    /// The requested times, before the conditions with parameters narrow them.
    asked: RequestedTimes,
    /// The conditions with a parameter that only select a time range. `open` has the other conditions with one.
    ranges: Vec<Expr>,
    open: Vec<Expr>,
    /// The windows, their time expression and the conditions on their bounds.
    window: Option<(WindowSpec, Expr, Vec<Expr>)>,
}

/// An access path bound to one statement's parameter values.
pub(crate) struct BoundAccessPath<'a> {
    pub(crate) asked: RequestedTimes,
    pub(crate) pipelines: &'a PipelineSet,
    pub(crate) values: Arc<[ScalarValue]>,
    /// About how many windows a slice is in.
    pub(crate) copies: u64,
}

impl AccessPath {
    /// `sample` holds one statement's parameter values. `store` is the schema of a projection's stored slices; without
    /// it, `slices` are computed from the table at query time.
    pub(crate) fn new(
        plan: &LogicalPlan,
        mut shape: QueryShape,
        mut slices: SliceLayout,
        store: Option<&Schema>,
        sample: &[ScalarValue],
    ) -> Result<Self, Refusal> {
        let schema = shape.input.schema().clone();
        let is_range = |condition: &mut Expr| {
            let bound = has_parameter(condition).then(|| bind(condition, &schema, sample).ok()).flatten();
            bound.zip(slices.cut.as_ref()).is_some_and(|(bound, cut)| select_times([&bound], &cut.time, cut.unit).exact)
        };
        let ranges: Vec<_> = shape.row_filter.extract_if(.., is_range).collect();
        if store.is_none() {
            slices.filter = shape.row_filter.clone();
        }
        let matched = Match::new(&shape, &slices)?;
        let spec = PipelineSpec {
            plan,
            slices: &slices,
            matched: &matched,
            table: schema.as_arrow(),
            row_filter: &shape.row_filter,
            store,
        };
        // Through a time zone, the times that are read may be more than the window's.
        let is_over_cut = shape
            .window
            .as_ref()
            .zip(slices.cut.as_ref())
            .is_some_and(|((_, time_column), cut)| *time_column == cut.time);
        let may_be_one =
            is_over_cut && matched.start_is_for_window && matched.columns.start && !shape.late_filter.is_empty();
        Ok(Self {
            by_slice: PipelineSet::new(spec, None)?,
            as_one: may_be_one.then(|| PipelineSet::new(spec, Some(sample.len() + 1)).ok()).flatten(),
            open: shape.row_filter.into_iter().filter(has_parameter).collect(),
            window: shape.window.map(|(spec, time_column)| (spec, time_column, shape.late_filter)),
            asked: matched.asked,
            slices,
            schema,
            ranges,
        })
    }

    /// Binds the parameter values. Returns `None` if these values need the general plan, or the notices it gives.
    pub(crate) fn bound_path(&self, values: &Arc<[ScalarValue]>) -> Result<Option<BoundAccessPath<'_>>> {
        let bound = |conditions: &[Expr]| {
            conditions.iter().map(|it| bind(it, &self.schema, values)).collect::<Result<Vec<_>>>()
        };
        let mut bound_path =
            BoundAccessPath { asked: self.asked.clone(), pipelines: &self.by_slice, values: values.clone(), copies: 1 };
        let times = &mut bound_path.asked.times;
        if let Some(cut) = &self.slices.cut {
            let range = select_times(&bound(&self.ranges)?, &cut.time, cut.unit);
            if !range.exact {
                return Ok(None);
            }
            let at_most = select_times(&bound(&self.open)?, &cut.time, cut.unit).times.grown_to(cut.grid);
            *times = times.intersect(&range.times).intersect(&at_most);
        }
        if let Some((spec, time_column, conditions)) = &self.window {
            let conditions = bound(conditions)?;
            let needed = Window::times_passing(*spec, &conditions);
            if needed.is_empty() {
                return Ok(None);
            }
            if let Some(cut) = &self.slices.cut {
                *times = times.intersect(&cut.under(needed, time_column, &self.schema)?);
            }
            match &self.as_one {
                Some(pipelines) if Window::is_single(*spec, &conditions) => {
                    let start = times.ranges().first().map_or(0, |first| first.start);
                    let start = ScalarValue::TimestampMillisecond(Some(ticks(start, TimeUnit::Millisecond)?), None);
                    (bound_path.pipelines, bound_path.values) =
                        (pipelines, values.iter().cloned().chain([start]).collect());
                }
                _ => {
                    let ends = times.ranges().first().zip(times.ranges().last());
                    bound_path.copies = spec.copies(ends.map_or(0, |(first, last)| last.end - first.start));
                }
            }
        }
        Ok(Some(bound_path))
    }
}
