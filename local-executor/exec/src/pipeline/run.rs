//! One run of a pipeline: batches are pushed in, and the rows come out at its end.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::{
    SortColumn, SortOptions, concat_batches, filter_record_batch, lexsort_to_indices, take_record_batch,
};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use hopgate_types::Result;
use hopgate_types::time::TimeRanges;

use super::grouping::PipelineGroups;
use super::parameterized::ParameterizedExpr;
use super::{Pipeline, PipelineStep, unfit};
use crate::pipeline::ExecutionBudget;
use crate::{BATCH_ROWS, CompiledExpr, Window, WindowCopies, WindowSpec, bytes_of, compile, evaluate};

pub struct PipelineRun {
    /// The steps in reverse order, so that the next one to finish can be popped.
    stages: Vec<RunningStep>,
    rows: BufferedBatches,
    budget: ExecutionBudget,
    is_full: bool,
}

enum RunningStep {
    Filter(CompiledExpr),
    Project(Vec<CompiledExpr>, SchemaRef),
    Window { time: CompiledExpr, spec: WindowSpec, ends: Arc<TimeRanges>, schema: SchemaRef },
    Aggregate(Box<PipelineGroups>),
    Sort { keys: Vec<(CompiledExpr, SortOptions)>, fetch: Option<usize>, rows: BufferedBatches },
    Limit { skip: usize, fetch: usize },
}

#[derive(Default)]
struct BufferedBatches {
    batches: Vec<RecordBatch>,
    bytes: usize,
}

impl BufferedBatches {
    fn add(&mut self, batch: RecordBatch) {
        self.bytes += bytes_of(&batch);
        self.batches.push(batch);
    }
}

impl Pipeline {
    /// Begins a run over those of the input's rows that pass `condition`, which has no parameter.
    pub fn start(
        &self,
        condition: Option<&Expr>,
        values: &[ScalarValue],
        budget: ExecutionBudget,
    ) -> Result<PipelineRun> {
        let compiled = |parameterized: &ParameterizedExpr| parameterized.compiled(values);
        let mut stages = Vec::with_capacity(self.steps.len() + 2);
        stages.extend(condition.map(|it| compile(it, &self.input)).transpose()?.map(RunningStep::Filter));
        for step in &self.steps {
            match step {
                PipelineStep::Filter(condition) => stages.push(RunningStep::Filter(compiled(condition)?)),
                PipelineStep::Project(columns, schema) => stages
                    .push(RunningStep::Project(columns.iter().map(compiled).collect::<Result<_>>()?, schema.clone())),
                PipelineStep::Window { time, spec, conditions, schema } => {
                    let bound = conditions.iter().map(|it| Ok(it.bound(values)?.into_owned()));
                    let bound = bound.collect::<Result<Vec<_>>>()?;
                    let ends = Arc::new(Window::ends_passing(*spec, &bound));
                    stages.push(RunningStep::Window {
                        time: compiled(time)?,
                        spec: *spec,
                        ends,
                        schema: schema.clone(),
                    });
                    for (condition, _) in
                        conditions.iter().zip(&bound).filter(|(_, it)| !Window::is_settled_by_ends(it))
                    {
                        stages.push(RunningStep::Filter(compiled(condition)?));
                    }
                }
                PipelineStep::Aggregate(grouping) => {
                    stages.push(RunningStep::Aggregate(Box::new(grouping.start(values)?)))
                }
                PipelineStep::Sort { keys, fetch } => {
                    let keys = keys.iter().map(|(key, order)| Ok((compiled(key)?, *order))).collect::<Result<_>>()?;
                    stages.push(RunningStep::Sort { keys, fetch: *fetch, rows: BufferedBatches::default() });
                }
                PipelineStep::Limit { skip, fetch } => {
                    stages.push(RunningStep::Limit { skip: *skip, fetch: fetch.unwrap_or(usize::MAX) })
                }
            }
        }
        stages.reverse();
        Ok(PipelineRun { stages, rows: BufferedBatches::default(), budget, is_full: false })
    }
}

impl PipelineRun {
    pub fn push(&mut self, batch: &RecordBatch) -> Result<()> {
        if batch.num_rows() <= BATCH_ROWS {
            return self.flow(self.stages.len(), batch.clone());
        }
        for start in (0..batch.num_rows()).step_by(BATCH_ROWS) {
            self.flow(self.stages.len(), batch.slice(start, BATCH_ROWS.min(batch.num_rows() - start)))?;
        }
        Ok(())
    }

    /// Whether the run holds more memory than its lenient budget allows.
    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// Ends the run. Returns its rows, and the budget that accounts for their memory until it is dropped.
    pub fn finish(mut self) -> Result<(Vec<RecordBatch>, ExecutionBudget)> {
        while let Some(stage) = self.stages.pop() {
            match stage {
                RunningStep::Aggregate(groups) => self.push(&groups.finish()?)?,
                RunningStep::Sort { keys, fetch, rows } if !rows.batches.is_empty() => {
                    self.push(&sorted(&rows.batches, &keys, fetch)?)?
                }
                _ => {}
            }
        }
        Ok((self.rows.batches, self.budget))
    }

    /// Passes a batch through the last `remaining` stages, as far as it gets.
    fn flow(&mut self, mut remaining: usize, mut batch: RecordBatch) -> Result<()> {
        self.budget.check()?;
        while batch.num_rows() > 0 {
            let Some(next) = remaining.checked_sub(1) else {
                self.rows.add(batch);
                return self.account();
            };
            remaining = next;
            batch = match &mut self.stages[next] {
                RunningStep::Filter(condition) => {
                    let passed = evaluate(condition, &batch)?;
                    filter_record_batch(&batch, passed.as_boolean_opt().ok_or_else(|| unfit("this condition"))?)?
                }
                RunningStep::Project(columns, schema) => {
                    let columns = columns.iter().map(|column| evaluate(column, &batch)).collect::<Result<_>>()?;
                    let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
                    RecordBatch::try_new_with_options(schema.clone(), columns, &rows)?
                }
                RunningStep::Window { time, spec, ends, schema } => {
                    let mut copies = WindowCopies::new(batch, time.as_ref(), *spec, ends.clone(), schema.clone())?;
                    return copies.try_for_each(|copies| self.flow(next, copies?));
                }
                RunningStep::Aggregate(groups) => {
                    groups.add(&batch)?;
                    return self.account();
                }
                RunningStep::Sort { rows, .. } => {
                    rows.add(batch);
                    return self.account();
                }
                RunningStep::Limit { skip, fetch } => {
                    let skipped = batch.num_rows().min(*skip);
                    let taken = (batch.num_rows() - skipped).min(*fetch);
                    (*skip, *fetch) = (*skip - skipped, *fetch - taken);
                    batch.slice(skipped, taken)
                }
            };
        }
        Ok(())
    }

    fn account(&mut self) -> Result<()> {
        let stages = self.stages.iter().map(|stage| match stage {
            RunningStep::Aggregate(groups) => groups.size(),
            RunningStep::Sort { rows, .. } => rows.bytes,
            _ => 0,
        });
        self.is_full = !self.budget.hold(self.rows.bytes + stages.sum::<usize>())?;
        Ok(())
    }
}

fn sorted(batches: &[RecordBatch], keys: &[(CompiledExpr, SortOptions)], fetch: Option<usize>) -> Result<RecordBatch> {
    let rows = concat_batches(batches[0].schema_ref(), batches)?;
    let keys = keys.iter().map(|(key, order)| Ok(SortColumn { values: evaluate(key, &rows)?, options: Some(*order) }));
    let order = lexsort_to_indices(&keys.collect::<Result<Vec<_>>>()?, fetch.map(|it| it.min(rows.num_rows())))?;
    Ok(take_record_batch(&rows, &order)?)
}
