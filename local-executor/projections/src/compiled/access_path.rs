//! An access path: how to answer a chain for any parameter values, from one projection or from the base table.
//!
//! What depends on the values is worked out anew for each statement, by the code that the general rewrite uses.

use std::sync::Arc;

use datafusion::arrow::datatypes::{SchemaRef, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::LogicalPlan;
use hopgate_exec::Window;
use hopgate_exec::pipeline::bind;
use hopgate_types::Result;
use hopgate_types::time::ticks;

use super::pipelines::{PipelineSet, PipelineSpec};
use crate::definition::QueryShape;
use crate::rewrite::{Match, RequestedTimes, StoredView};

#[derive(Debug)]
pub(crate) struct AccessPath {
    /// The pipelines for the general case, which keep slices apart by their start.
    pub(crate) by_slice: PipelineSet,
    /// The pipelines for a statement that asks for a single window, whose slices can all be merged into one.
    as_one: Option<PipelineSet>,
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
    /// A statement has `parameters` values. With no `stores`, the slices are computed from the table at query time.
    pub(crate) fn new(
        chain: &LogicalPlan,
        (shape, matched): (&QueryShape, &Match),
        stores: &[(SchemaRef, &StoredView)],
        parameters: usize,
    ) -> Result<Self> {
        let spec = PipelineSpec { chain, matched, table: shape.input.schema().as_arrow(), stores };
        // Through a time zone, the times that are read may be more than the window's.
        let window_and_cut = shape.window.as_ref().zip(matched.slices.cut.as_ref());
        let may_be_one = window_and_cut.is_some_and(|((_, time_column), cut)| *time_column == cut.time)
            && matched.start_is_for_window
            && matched.columns.start
            && !shape.late_filter.is_empty();
        Ok(Self {
            by_slice: PipelineSet::new(spec, None)?,
            as_one: may_be_one.then(|| PipelineSet::new(spec, Some(parameters + 1)).ok()).flatten(),
        })
    }

    /// Binds the parameter values. Returns `None` if these values need the general plan, or the notices it gives.
    pub(crate) fn bound_path(
        &self,
        (shape, matched): (&QueryShape, &Match),
        values: &Arc<[ScalarValue]>,
    ) -> Result<Option<BoundAccessPath<'_>>> {
        let (schema, cut) = (shape.input.schema(), matched.slices.cut.as_ref());
        let Some(asked) = matched.open.bind(matched.asked.clone(), cut, schema, values)? else { return Ok(None) };
        let mut bound_path = BoundAccessPath { asked, pipelines: &self.by_slice, values: values.clone(), copies: 1 };
        let times = &mut bound_path.asked.times;
        if let Some((spec, time_column)) = &shape.window {
            let conditions = shape.late_filter.iter().map(|it| bind(it, schema, values)).collect::<Result<Vec<_>>>()?;
            let needed = Window::times_passing(*spec, &conditions);
            if needed.is_empty() {
                return Ok(None);
            }
            if let Some(cut) = cut {
                *times = times.intersect(&cut.under(needed, time_column, schema)?);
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
