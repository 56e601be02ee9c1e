//! Plans an aggregate over HOP or CUMULATE as slices first and windows second, with no projection.
//!
//!     Aggregate by window, site          Aggregate  merge by window, site
//!       Window HOP(5 min, 1 h)     =>      Window HOP(5 min, 1 h)
//!         input                              Aggregate  by 5 min, site
//!                                              input
//!
//! Each row is then aggregated once instead of twelve times. The rule declines when windows do not
//! overlap, or when an aggregate cannot be merged from partial results.

use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::{Aggregate, LogicalPlan};
use hopgate_types::Result;
use hopgate_types::time::TimeRanges;

use super::assemble::assemble;
use super::decision::Refusal;
use super::matching::Match;
use crate::definition::{QueryShape, SLICES, ShapeDepth, SliceLayout};

pub fn slice_windows(plan: LogicalPlan) -> Result<LogicalPlan> {
    let plan = plan.transform_up_with_subqueries(|node| match &node {
        LogicalPlan::Aggregate(aggregate) => match slice(aggregate) {
            Ok(Some(sliced)) => Ok(Transformed::yes(sliced)),
            Ok(None) | Err(Refusal::Declined(_)) => Ok(Transformed::no(node)),
            Err(Refusal::Broken(error)) => Err(error.into()),
        },
        _ => Ok(Transformed::no(node)),
    })?;
    Ok(plan.data)
}

fn slice(aggregate: &Aggregate) -> Result<Option<LogicalPlan>, Refusal> {
    let shape = QueryShape::over_window(aggregate)?;
    let is_sliced = shape.input.schema().iter().any(|(qualifier, _)| qualifier.is_some_and(|it| it.table() == SLICES));
    if is_sliced || !shape.window.as_ref().is_some_and(|(spec, _)| spec.overlaps()) {
        return Ok(None);
    }
    let slices = SliceLayout::for_shape(&shape, ShapeDepth::Window)?;
    let matched = Match::new(&shape, &slices, &[])?;
    if matched.asked.valid_from > -TimeRanges::END || !matched.tests.is_empty() {
        return Ok(None);
    }
    let rows =
        matched.slices.of_rows(shape.input.clone(), &shape.row_filter, &matched.asked.times, &matched.columns)?;
    Ok(Some(assemble(aggregate, &matched, vec![rows])?))
}
