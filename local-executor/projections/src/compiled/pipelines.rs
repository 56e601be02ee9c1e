//! The pipelines of an access path: two produce slices, and one merges the slices and runs the rest of the query.
//!
//!     stored slices ───────────────┐
//!     tail, base ──► slice ────────┴──► window ► merge ► the rest of the query

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use hopgate_exec::pipeline::{ExecutionBudget, Pipeline};
use hopgate_exec::{Runtime, Window, bytes_of};
use hopgate_types::{Result, SqlError, SqlState};

use super::CompiledRun;
use super::chain::with_lowest_aggregate;
use super::open_plan::{OpenInput, OpenPlan};
use super::scan::{BoundScan, MorselQueue, ScanPlan, SlicedBatches, input};
use crate::definition::{SLICES, START, SliceColumns, column};
use crate::rewrite::{Match, StoredView, assemble};

/// The most bytes to process on the thread that serves the connection: about a millisecond's work.
const BRIEF_BYTES: usize = 16 << 20;
const BRIEF_TIME: Duration = Duration::from_millis(10);

/// The inputs from which a [`PipelineSet`] is compiled.
#[derive(Clone, Copy)]
pub(crate) struct PipelineSpec<'a> {
    pub(crate) chain: &'a LogicalPlan,
    pub(crate) matched: &'a Match,
    pub(crate) table: &'a Schema,
    /// The columns of the projection and how it is read, if there is one, and then those of each finer one.
    pub(crate) stores: &'a [(SchemaRef, &'a StoredView)],
}

#[derive(Debug)]
pub(crate) struct PipelineSet {
    /// One for each of [`PipelineSpec::stores`].
    pub(crate) stored: Vec<ScanPlan>,
    pub(crate) rows: ScanPlan,
    pub(crate) merge: Arc<Pipeline>,
    /// Does the merge if a pipeline cannot, in which case `merge` only gathers the slices.
    plan: Option<OpenPlan>,
    /// Runs with this estimated effort or more are refused. It is set somewhat below that of a run that ran out of
    /// memory.
    outgrown_at: AtomicU64,
    /// Whether the slices have sets, which take less memory and time here than in the general plan, at any size.
    has_sets: bool,
}

impl PipelineSet {
    /// With `start`, all rows count as one slice, whose start is the parameter with that number.
    pub(crate) fn new(spec: PipelineSpec<'_>, start: Option<usize>) -> Result<Self> {
        let PipelineSpec { chain, matched, table, stores } = spec;
        let (slices, drops_start) = (&matched.slices, matched.columns.start && start.is_some());
        let columns = SliceColumns { start: matched.columns.start && !drops_start, ..matched.columns.clone() };
        let rows = ScanPlan::of_rows(slices, table, &matched.row_filter, &columns)?;
        let drops_keys = columns.keys.len() < slices.keys.len()
            || !columns.start && slices.cut.as_ref().is_some_and(|cut| cut.key.is_none());
        let stored = stores.iter().enumerate().map(|(index, (store, view))| {
            let view =
                StoredView { values: view.values[usize::from(drops_start)..].to_vec(), ..StoredView::clone(view) };
            ScanPlan::of_stored((slices, &columns), (store, &view), drops_keys || index > 0)
        });
        let stored = stored.collect::<Result<Vec<_>>>()?;
        let types = |schema: &Schema| schema.fields().iter().map(|it| it.data_type().clone()).collect::<Vec<_>>();
        if stored.iter().any(|stored| types(stored.schema()) != types(rows.schema())) {
            return Err(SqlError::unsupported("merging slices of different types in a pipeline"));
        }

        let given: Vec<_> = slices.names(&columns).into_iter().map(column).collect();
        let leaf = input(Some(SLICES), rows.schema(), &given)?;
        // One slice in one window gains nothing from a merge in two rounds. Marking the start as needed rules that out.
        let matched = Match { start_is_for_window: matched.start_is_for_window && start.is_none(), ..matched.clone() };
        let merged = |mut leaf: LogicalPlan| {
            if let Some(number) = start {
                let field = Arc::new(Field::new(START, Window::BOUND_TYPE, false));
                let start = Expr::Placeholder(Placeholder::new_with_field(format!("${number}"), Some(field)));
                let all = [start.alias_qualified(Some(SLICES), START)].into_iter().chain(given.iter().cloned());
                leaf = LogicalPlanBuilder::new(leaf).project(all)?.build()?;
            }
            with_lowest_aggregate(chain, &mut |lowest| assemble(lowest, &matched, vec![leaf.clone()]))
        };
        let (merge, plan) = match Pipeline::compile(&merged(leaf.clone())?) {
            Ok(merge) => (merge, None),
            Err(_) => {
                (Pipeline::compile(&leaf)?, Some(OpenPlan::new(merged(OpenInput::Slices.stand_in(leaf.schema())?)?)?))
            }
        };
        let has_sets = !slices.set_names(&columns).is_empty();
        Ok(Self { stored, rows, merge: Arc::new(merge), plan, outgrown_at: AtomicU64::new(u64::MAX), has_sets })
    }

    pub(crate) fn is_pipeline(&self) -> bool {
        self.plan.is_none()
    }

    /// Runs the query over `bound_scans`. `copies` estimates how many windows each slice is copied into. Returns `None`
    /// if a run of about this size has run out of memory before.
    pub(super) async fn run(
        &self,
        run: &CompiledRun<'_>,
        bound_scans: Vec<BoundScan>,
        copies: u64,
        values: &Arc<[ScalarValue]>,
    ) -> Result<Option<SlicedBatches>> {
        match (self.run_pipelines(run.runtime, bound_scans, copies, values).await?, &self.plan) {
            (Some((slices, _held)), Some(plan)) => plan.run(run, &slices, values).await,
            (answer, _) => Ok(answer),
        }
    }

    async fn run_pipelines(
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
            let limit = self.has_sets.then(|| runtime.share());
            let widened = move |budget: ExecutionBudget| match limit {
                Some(limit) => budget.at_least(limit),
                None => budget,
            };
            let parts = runtime.run_parallel(effort, move |budget| morsels.work(&widened(budget))).await?;
            let parts: Vec<_> = parts.into_iter().flatten().collect();
            let bytes = parts.iter().flat_map(|(batches, _)| batches).map(bytes_of).sum::<usize>();
            match (bytes <= brief / 16).then(|| briefly(runtime, |budget| merge(&parts, budget))).flatten() {
                Some(answer) => answer,
                None => {
                    runtime
                        .run_on_worker(copies.saturating_mul(bytes as u64 / 16), move |budget| {
                            merge(&parts, widened(budget))
                        })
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
