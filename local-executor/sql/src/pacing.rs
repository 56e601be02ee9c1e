//! Has a plan give way by the clock, since only then does a task find that it has been cancelled.
//!
//! DataFusion gives way after it has read 128 batches, which can take minutes to compute. A join can make rows for
//! hours from one.

use std::fmt;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::StreamExt;

const TURN: Duration = Duration::from_millis(10);

/// The same batches, with a pause before the next once its reader has had its turn.
pub fn paced(mut batches: SendableRecordBatchStream) -> SendableRecordBatchStream {
    let (schema, mut since) = (batches.schema(), None::<Instant>);
    let pausing = futures::stream::poll_fn(move |task| {
        let next = match since.get_or_insert_with(Instant::now).elapsed() < TURN {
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

/// Paces what multiplies rows, and in a large plan DataFusion's own scans too.
pub(crate) fn with_pauses(plan: Arc<dyn ExecutionPlan>, is_large: bool) -> Result<Arc<dyn ExecutionPlan>> {
    let plan = plan.transform_up(|node| {
        let multiplies = node.name().ends_with("JoinExec") || node.name() == "UnnestExec";
        Ok(match multiplies || is_large && node.name() == "DataSourceExec" {
            true => Transformed::yes(Arc::new(PacedExec(node)) as _),
            false => Transformed::no(node),
        })
    })?;
    Ok(plan.data)
}

#[derive(Debug)]
struct PacedExec(Arc<dyn ExecutionPlan>);

impl DisplayAs for PacedExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for PacedExec {
    fn name(&self) -> &str {
        "PacedExec"
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.0.execute(partition, context).map(paced)
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.0]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self(children.swap_remove(0))))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}
