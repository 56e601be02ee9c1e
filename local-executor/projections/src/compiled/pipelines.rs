//! The pipelines of an access path: two produce slices, and one merges the slices and runs the rest of the query.
//!
//!     stored slices ───────────────┐
//!     tail, base ──► slice ────────┴──► window ► merge ► the rest of the query

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use hopgate_exec::pipeline::{ExecutionBudget, Pipeline};
use hopgate_exec::{Runtime, Window, bytes_of};
use hopgate_types::{Result, SqlError, SqlState};

use super::scan::{BoundScan, MorselQueue, ScanPlan, SlicedBatches, input};
use crate::definition::{SLICES, START, SliceColumns, SliceLayout, column};
use crate::rewrite::{Match, assemble};

/// The most bytes to process on the thread that serves the connection: about a millisecond's work.
const BRIEF_BYTES: usize = 16 << 20;
const BRIEF_TIME: Duration = Duration::from_millis(10);

/// The inputs from which a [`PipelineSet`] is compiled.
#[derive(Clone, Copy)]
pub(crate) struct PipelineSpec<'a> {
    pub(crate) plan: &'a LogicalPlan,
    pub(crate) slices: &'a SliceLayout,
    pub(crate) matched: &'a Match,
    pub(crate) table: &'a Schema,
    pub(crate) row_filter: &'a [Expr],
    /// The columns of the projection, if there is one.
    pub(crate) store: Option<&'a Schema>,
}

#[derive(Debug)]
pub(crate) struct PipelineSet {
    pub(crate) stored: Option<ScanPlan>,
    pub(crate) rows: ScanPlan,
    pub(crate) merge: Arc<Pipeline>,
    /// Runs with this estimated effort or more are refused. It is set somewhat below that of a run that ran out of
    /// memory.
    outgrown_at: AtomicU64,
}

impl PipelineSet {
    /// With `start`, all rows count as one slice, whose start is the parameter with that number.
    pub(crate) fn new(spec: PipelineSpec<'_>, start: Option<usize>) -> Result<Self> {
        let PipelineSpec { plan, slices, matched, table, row_filter, store } = spec;
        let columns = SliceColumns { start: matched.columns.start && start.is_none(), ..matched.columns.clone() };
        let rows = ScanPlan::of_rows(slices, table, row_filter, &columns)?;
        let stored =
            store.map(|store| ScanPlan::of_stored(slices, store, &matched.slice_filter, &columns)).transpose()?;
        let types = |schema: &Schema| schema.fields().iter().map(|it| it.data_type().clone()).collect::<Vec<_>>();
        if stored.as_ref().is_some_and(|stored| types(stored.schema()) != types(rows.schema())) {
            return Err(SqlError::unsupported("merging slices of different types in a pipeline"));
        }

        let given: Vec<_> = slices.names(&columns).into_iter().map(column).collect();
        let mut leaf = input(Some(SLICES), rows.schema(), &given)?;
        if let Some(number) = start {
            let field = Arc::new(Field::new(START, Window::BOUND_TYPE, false));
            let start = Expr::Placeholder(Placeholder::new_with_field(format!("${number}"), Some(field)));
            let all = [start.alias_qualified(Some(SLICES), START)].into_iter().chain(given);
            leaf = LogicalPlanBuilder::new(leaf).project(all)?.build()?;
        }
        // One slice in one window gains nothing from a merge in two rounds. Marking the start as needed rules that out.
        let matched = Match { start_is_for_window: matched.start_is_for_window && start.is_none(), ..matched.clone() };
        let mut leaf = Some(leaf);
        let merged = plan.clone().transform_up(|node| match &node {
            LogicalPlan::Aggregate(lowest) if let Some(leaf) = leaf.take() => {
                Ok(Transformed::yes(assemble(lowest, slices, &matched, vec![leaf])?))
            }
            _ => Ok(Transformed::no(node)),
        })?;
        Ok(Self {
            stored,
            rows,
            merge: Arc::new(Pipeline::compile(&merged.data)?),
            outgrown_at: AtomicU64::new(u64::MAX),
        })
    }

    /// Runs the query over `bound_scans`. `copies` estimates how many windows each slice is copied into. Returns `None`
    /// if a run of about this size has run out of memory before.
    pub(crate) async fn run(
        &self,
        runtime: &Runtime,
        bound_scans: Vec<BoundScan>,
        copies: u64,
        values: &Arc<[ScalarValue]>,
    ) -> Result<Option<SlicedBatches>> {
        let brief = BRIEF_BYTES / copies as usize;
        let mut room = brief;
        let in_memory = bound_scans.iter().map(|it| it.in_memory(&mut room).transpose());
        let in_memory = in_memory.collect::<Option<Result<Vec<_>>>>().transpose()?;
        let (pipeline, values) = (self.merge.clone(), values.clone());
        let merge = move |parts: &[SlicedBatches], budget: ExecutionBudget| {
            let mut run = pipeline.start(None, &values, budget)?;
            parts.iter().flat_map(|(batches, _)| batches).try_for_each(|batch| run.push(batch))?;
            run.finish()
        };
        if let Some(in_memory) = in_memory
            && let Some(answer) = briefly(runtime, |budget| {
                let parts = bound_scans
                    .iter()
                    .zip(in_memory)
                    .map(|(bound_scan, rows)| bound_scan.slice(&rows, budget.another()));
                merge(&parts.collect::<Result<Vec<_>>>()?, budget)
            })
        {
            return answer.map(Some);
        }

        let morsels = MorselQueue::new(bound_scans);
        let effort = morsels.effort();
        if effort >= self.outgrown_at.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let answer = async {
            let parts = runtime.run_parallel(effort, move |budget| morsels.work(&budget)).await?;
            let parts: Vec<_> = parts.into_iter().flatten().collect();
            let bytes = parts.iter().flat_map(|(batches, _)| batches).map(bytes_of).sum::<usize>();
            match (bytes <= brief / 16).then(|| briefly(runtime, |budget| merge(&parts, budget))).flatten() {
                Some(answer) => answer,
                None => {
                    runtime
                        .run_on_worker(copies.saturating_mul(bytes as u64 / 16), move |budget| merge(&parts, budget))
                        .await
                }
            }
        };
        answer.await.map(Some).inspect_err(|error: &SqlError| {
            if error.state == SqlState::OutOfMemory {
                self.outgrown_at.fetch_min(effort / 4 * 3, Ordering::Relaxed);
            }
        })
    }
}

/// Does the work on this thread. Returns `None` if it takes longer than `BRIEF_TIME`, as costly expressions can.
fn briefly(
    runtime: &Runtime,
    work: impl FnOnce(ExecutionBudget) -> Result<SlicedBatches>,
) -> Option<Result<SlicedBatches>> {
    let outcome = work(runtime.budget().until(Instant::now() + BRIEF_TIME));
    Some(outcome).filter(|it| !it.as_ref().is_err_and(|error| error.state == SqlState::QueryCanceled))
}
