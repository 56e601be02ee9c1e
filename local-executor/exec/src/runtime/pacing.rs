//! An operator that is inserted between others, to keep a plan within its time and memory limits.
//!
//! It yields to the scheduler by elapsed time, since a task notices cancellation only when it yields. DataFusion yields
//! after it has read 128 batches, which can take minutes to compute, and a join can make rows for hours from one batch.
//! The operator also cuts batches to the plan's batch size, and accounts for the memory of operators that do not do so
//! themselves.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, replace_children_if_necessary,
};
use futures::{StreamExt, TryStreamExt};

use crate::memory::batch_bytes;
use crate::{BATCH_ROWS, bytes_in, bytes_of, check_memory, make_room};

const TURN: Duration = Duration::from_millis(10);
/// The bytes that OVER takes for each row and call, while it computes a whole partition.
const WINDOW_BYTES: usize = 3 * size_of::<datafusion::common::ScalarValue>();

/// Wraps a stream so that it checks memory, and yields to the scheduler once its reader has run for `TURN`.
pub fn paced(mut batches: SendableRecordBatchStream) -> SendableRecordBatchStream {
    let (schema, mut since) = (batches.schema(), None::<Instant>);
    let pausing = futures::stream::poll_fn(move |task| {
        let next = match since.get_or_insert_with(Instant::now).elapsed() < TURN {
            true if let Err(error) = check_memory(0) => Poll::Ready(Some(Err(error.into()))),
            true => batches.poll_next_unpin(task),
            false => {
                task.waker().wake_by_ref();
                Poll::Pending
            }
        };
        since.take_if(|_| next.is_pending());
        next
    });
    Box::pin(RecordBatchStreamAdapter::new(schema, pausing))
}

/// The bytes of the widest rows that a plan is known to have.
pub(crate) type RowBytes = Arc<AtomicUsize>;

/// Marks a scan whose rows are so wide that the plan needs smaller batches.
pub fn wide_rows(scan: Arc<dyn ExecutionPlan>, bytes: usize) -> Arc<dyn ExecutionPlan> {
    Arc::new(PacedExec(scan, Pacing::Wide(bytes)))
}

pub(crate) fn widest_scan(plan: &Arc<dyn ExecutionPlan>) -> usize {
    let own = plan.downcast_ref().map_or(0, |it: &PacedExec| if let Pacing::Wide(bytes) = it.1 { bytes } else { 0 });
    plan.children().into_iter().map(widest_scan).fold(own, usize::max)
}

/// Inserts pacing around joins, UNNEST and OVER, and with `paces_scans` above the leaves too.
pub(crate) fn with_pauses(
    plan: Arc<dyn ExecutionPlan>,
    paces_scans: bool,
    widest: &RowBytes,
) -> Result<Arc<dyn ExecutionPlan>> {
    let plan = plan.transform_up(|node| {
        let multiplies = node.name().ends_with("JoinExec") || node.name() == "UnnestExec";
        let pacing = match node.downcast_ref::<WindowAggExec>() {
            Some(window) => Pacing::Buffered(window.window_expr().len()),
            None if multiplies => {
                let lists = node.downcast_ref().map(UnnestExec::list_column_indices).unwrap_or_default();
                Pacing::Repeated(widest.clone(), lists.iter().map(|it| it.index_in_input_schema).collect())
            }
            None if paces_scans && node.children().is_empty() => {
                return Ok(Transformed::yes(Arc::new(PacedExec(node, Pacing::None)) as _));
            }
            None => return Ok(Transformed::no(node)),
        };
        let inputs =
            node.children().into_iter().map(|it| Arc::new(PacedExec(it.clone(), pacing.clone())) as _).collect();
        Ok(Transformed::yes(Arc::new(PacedExec(replace_children_if_necessary(node, inputs)?, Pacing::None)) as _))
    })?;
    Ok(plan.data)
}

/// What a `PacedExec` has to know about the rows that pass through it.
#[derive(Debug, Clone)]
enum Pacing {
    None,
    /// The rows come from a scan, and are about this many bytes wide.
    Wide(usize),
    /// A join or UNNEST may repeat one row to fill a whole batch, except for the listed columns, which are unnested.
    Repeated(RowBytes, Vec<usize>),
    /// OVER buffers all the rows, and computes this many calls.
    Buffered(usize),
}

#[derive(Debug)]
struct PacedExec(Arc<dyn ExecutionPlan>, Pacing);

impl DisplayAs for PacedExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

fn in_pieces(batch: RecordBatch, most: usize) -> impl Iterator<Item = Result<RecordBatch>> {
    (0..batch.num_rows()).step_by(most).map(move |first| Ok(batch.slice(first, most.min(batch.num_rows() - first))))
}

impl ExecutionPlan for PacedExec {
    fn name(&self) -> &str {
        "PacedExec"
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (batches, most) = (self.0.execute(partition, context.clone())?, context.session_config().batch_size());
        let batches = match self.1.clone() {
            Pacing::None | Pacing::Wide(_) if most >= BATCH_ROWS => return Ok(paced(batches)),
            Pacing::None | Pacing::Wide(_) => {
                batches.map_ok(move |batch| futures::stream::iter(in_pieces(batch, most))).try_flatten().boxed()
            }
            Pacing::Repeated(widest, lists) => batches
                .map(move |batch| {
                    let repeated = |batch: &RecordBatch| {
                        let columns = batch.columns().iter().enumerate().filter(|(place, _)| !lists.contains(place));
                        columns.map(|(_, column)| bytes_in(column)).sum::<usize>() / batch.num_rows().max(1)
                    };
                    let bytes = batch.as_ref().map_or(0, repeated);
                    if bytes * most > batch_bytes() {
                        widest.fetch_max(bytes, Ordering::Relaxed);
                        make_room(2 * bytes * most)?;
                    }
                    batch
                })
                .boxed(),
            Pacing::Buffered(calls) => {
                let memory = Arc::new(MemoryConsumer::new("OVER").register(context.memory_pool()));
                let hold = move |batch: RecordBatch| {
                    let bytes = 2 * bytes_of(&batch) + batch.num_rows() * calls * WINDOW_BYTES;
                    memory.try_grow(bytes)?;
                    // OVER allocates most of this memory only after the last row.
                    Ok(check_memory(memory.size() / 4 * 3).map(|()| batch)?)
                };
                batches.map(move |batch| hold(batch?)).boxed()
            }
        };
        Ok(paced(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches))))
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.0]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self(children.swap_remove(0), self.1.clone())))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}
