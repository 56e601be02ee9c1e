//! The operator behind [`Window`]: copies rows into their windows, a bounded batch at a time.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{Array, Int64Array, RecordBatch, TimestampMillisecondArray, UInt32Array};
use datafusion::arrow::compute::take_arrays;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef, TimeUnit};
use datafusion::catalog::Session;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{LogicalPlan, UserDefinedLogicalNode};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use futures::{StreamExt, TryStreamExt, stream};

use super::{Window, WindowSpec};
use crate::time::{Nanos, TimeRanges, raw_values, tick, ticks};

pub(crate) struct WindowPlanner;

#[async_trait]
impl ExtensionPlanner for WindowPlanner {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let Some(window) = node.as_any().downcast_ref::<Window>() else {
            return Ok(None);
        };
        let time = crate::runtime::compile(window.time(), window.input().schema())?;
        let ends = window.ends().cloned().unwrap_or_else(TimeRanges::not_null);
        Ok(Some(Arc::new(WindowExec::new(inputs[0].clone(), time, window.spec(), Arc::new(ends)))))
    }
}

#[derive(Debug, Clone)]
struct WindowExec {
    input: Arc<dyn ExecutionPlan>,
    time: Arc<dyn PhysicalExpr>,
    spec: WindowSpec,
    ends: Arc<TimeRanges>,
    properties: Arc<PlanProperties>,
}

impl WindowExec {
    fn new(
        input: Arc<dyn ExecutionPlan>,
        time: Arc<dyn PhysicalExpr>,
        spec: WindowSpec,
        ends: Arc<TimeRanges>,
    ) -> Self {
        let bounds = Window::BOUNDS.map(|name| Arc::new(Field::new(name, Window::BOUND_TYPE, false)));
        let fields: Vec<_> = input.schema().fields().iter().cloned().chain(bounds).collect();
        let properties = crate::runtime::unordered(Arc::new(Schema::new(fields)), &input);
        Self { input, time, spec, ends, properties }
    }
}

impl DisplayAs for WindowExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WindowExec: {} over {}", self.spec, self.time)
    }
}

impl ExecutionPlan for WindowExec {
    fn name(&self) -> &str {
        "WindowExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        visit(&self.time)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::new(children.swap_remove(0), self.time.clone(), self.spec, self.ends.clone())))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (this, limit) = (self.clone(), context.session_config().batch_size());
        let batches = self.input.execute(partition, context)?.map(move |batch| -> Result<_> {
            let batch = batch?;
            let (times, unit) = raw_values(&this.time.evaluate(&batch)?.into_array(batch.num_rows())?)?;
            Ok(stream::iter(Copies {
                schema: this.schema(),
                spec: this.spec,
                ends: this.ends.clone(),
                limit,
                batch,
                times,
                unit,
                row: 0,
                resume_at: None,
            }))
        });
        let batches = RecordBatchStreamAdapter::new(self.schema(), batches.try_flatten());
        Ok(datafusion::physical_plan::coop::make_cooperative(Box::pin(batches)))
    }
}

/// The copies of one input batch.
struct Copies {
    schema: SchemaRef,
    spec: WindowSpec,
    ends: Arc<TimeRanges>,
    limit: usize,
    batch: RecordBatch,
    times: Int64Array,
    unit: TimeUnit,
    row: usize,
    /// The next end of `row`'s windows, if the last batch filled up among them.
    resume_at: Option<Nanos>,
}

impl Copies {
    fn fill(&mut self) -> Result<RecordBatch> {
        let (mut rows, mut starts, mut ends) = (Vec::new(), Vec::new(), Vec::new());
        // Neighbouring rows are mostly in one slice, and so in the same windows.
        let mut previous: Option<(std::ops::Range<Nanos>, std::ops::Range<usize>)> = None;
        let grid = self.spec.grid();
        'rows: while self.row < self.times.len() && rows.len() < self.limit {
            let time = Nanos::from(self.times.value(self.row)) * tick(self.unit);
            let first = rows.len();
            match &previous {
                _ if self.times.is_null(self.row) => {}
                Some((slice, made)) if slice.contains(&time) => {
                    starts.extend_from_within(made.clone());
                    ends.extend_from_within(made.clone());
                    rows.resize(starts.len(), self.row as u32);
                }
                _ => {
                    let holding = self.spec.ends_holding(time);
                    let resumed = self.resume_at.take();
                    for wanted in self.ends.ranges() {
                        let mut end = resumed.unwrap_or(holding.start).max(wanted.start);
                        while end < holding.end.min(wanted.end) {
                            if rows.len() - first >= self.limit {
                                self.resume_at = Some(end);
                                break 'rows;
                            }
                            rows.push(self.row as u32);
                            starts.push(ticks(self.spec.start_of(end), TimeUnit::Millisecond)?);
                            ends.push(ticks(end, TimeUnit::Millisecond)?);
                            end += self.spec.step();
                        }
                    }
                    previous = resumed
                        .is_none()
                        .then(|| (grid.floor(time)..grid.floor(time) + grid.width(), first..rows.len()));
                }
            }
            self.row += 1;
        }
        let mut columns = take_arrays(self.batch.columns(), &UInt32Array::from(rows), None)?;
        columns.extend([starts, ends].map(|bounds| Arc::new(TimestampMillisecondArray::from(bounds)) as _));
        Ok(RecordBatch::try_new(self.schema.clone(), columns)?)
    }
}

impl Iterator for Copies {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        (self.row < self.times.len()).then(|| self.fill().inspect_err(|_| self.row = usize::MAX))
    }
}
