//! A plan that is ready to run, and its second try if it runs out of memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::stream::{
    EmptyRecordBatchStream, RecordBatchReceiverStreamBuilder, RecordBatchStreamAdapter,
};
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::{StreamExt, TryStreamExt};
use hopgate_types::{Result, SqlError, SqlState};
use tokio::runtime::Handle;

use super::lean_session::LeanSession;
use super::pacing::{RowBytes, widest_scan, with_pauses};
use crate::{BATCH_ROWS, rows_per_batch};

#[derive(Clone)]
pub struct Executable {
    pub plan: Arc<dyn ExecutionPlan>,
    /// The logical plan, whose scans keep their files from being vacuumed.
    logical: Arc<LogicalPlan>,
    session: Arc<LeanSession>,
    row_bytes: RowBytes,
    background: Handle,
    /// Whether the plan is known to take too long for the threads that serve connections.
    is_large: bool,
}

/// The most bytes of literals in any one node. Each literal may be copied into every row of a batch.
fn widest_literals(plan: &LogicalPlan) -> Result<usize> {
    let mut widest = 0;
    plan.apply(|node| {
        let mut bytes = 0;
        node.apply_expressions(|expr| {
            expr.apply(|part| {
                bytes += part.as_literal().map_or(0, |it| it.size().saturating_sub(size_of::<ScalarValue>()));
                let is_list = matches!(part, datafusion::logical_expr::Expr::InList(_));
                Ok(if is_list { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
            })
        })?;
        let is_once = || match node {
            LogicalPlan::Projection(it) => matches!(*it.input, LogicalPlan::EmptyRelation(_)),
            other => matches!(other, LogicalPlan::Values(_)),
        };
        widest = widest.max(if is_once() { 0 } else { bytes });
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(widest)
}

impl Executable {
    /// A plan that was estimated to be short moves to the background threads once it has computed for this long.
    const BRIEF: Duration = Duration::from_millis(10);

    pub(crate) async fn new(
        logical: LogicalPlan,
        mut session: Arc<LeanSession>,
        background: Handle,
        is_large: bool,
    ) -> Result<Self> {
        let mut plan = session.plan(&logical).await?;
        let row_bytes = widest_scan(&plan).max(widest_literals(&logical)?);
        if rows_per_batch(row_bytes) < session.batch_rows() {
            session = Arc::new(session.with_batch_rows(rows_per_batch(row_bytes)));
            plan = session.plan(&logical).await?;
        }
        let row_bytes = Arc::new(row_bytes.into());
        let plan = with_pauses(plan, is_large || session.batch_rows() < BATCH_ROWS, &row_bytes)?;
        Ok(Self { plan, logical: Arc::new(logical), session, row_bytes, background, is_large })
    }

    /// Runs the plan. If it runs out of memory before its first row, it restarts in the form that needs least memory.
    pub fn run(&self) -> Result<SendableRecordBatchStream> {
        let (mut batches, this) = (self.start()?, self.clone());
        let settled = async move {
            let (first, rest) = match batches.try_next().await.map_err(SqlError::from) {
                Err(error) if error.state == SqlState::OutOfMemory => {
                    drop(batches);
                    tracing::debug!(%error, detail = error.detail, "a plan starts again, to spill");
                    (
                        None,
                        this.frugal().await.inspect_err(|error| tracing::debug!(%error)).map_err(|_| error)?.start()?,
                    )
                }
                first => (first?, batches),
            };
            let all = futures::stream::iter(first.map(Ok)).chain(rest);
            Ok::<_, datafusion::error::DataFusionError>(all.inspect(move |_| _ = &this))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.plan.schema(), futures::stream::once(settled).try_flatten())))
    }

    async fn frugal(&self) -> Result<Self> {
        let rows = rows_per_batch(self.row_bytes.load(Ordering::Relaxed)).min(BATCH_ROWS / 4);
        let (plan, session) =
            (self.session.rules.spilling(LogicalPlan::clone(&self.logical))?, Arc::new(self.session.frugal(rows)));
        Self::new(plan, session, self.background.clone(), true).await
    }

    /// Runs the plan with no second try.
    pub fn start(&self) -> Result<SendableRecordBatchStream> {
        let (plan, background) = (self.plan.clone(), self.background.clone());
        let (schema, context): (_, Arc<TaskContext>) = (plan.schema(), self.session.query_context());
        if self.is_large {
            return Ok(relayed(schema, move || execute_stream(plan, context), &background));
        }
        let (mut batches, mut patience) = (execute_stream(plan, context)?, Some(Self::BRIEF));
        let moving = futures::stream::poll_fn(move |task| {
            if patience == Some(Duration::ZERO) {
                let (schema, nothing) = (batches.schema(), EmptyRecordBatchStream::new(batches.schema()));
                let rest = std::mem::replace(&mut batches, Box::pin(nothing));
                (batches, patience) = (relayed(schema, || Ok(rest), &background), None);
            }
            let started = Instant::now();
            let next = batches.poll_next_unpin(task);
            patience = patience.map(|left| left.saturating_sub(started.elapsed()));
            next
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, moving)))
    }
}

/// Computes the stream from `start` on `threads`, at most two batches ahead of its reader.
fn relayed(
    schema: SchemaRef,
    start: impl FnOnce() -> datafusion::error::Result<SendableRecordBatchStream> + Send + 'static,
    threads: &Handle,
) -> SendableRecordBatchStream {
    let mut relay = RecordBatchReceiverStreamBuilder::new(schema, 2);
    let sender = relay.tx();
    let work = async move {
        let mut batches = start()?;
        while let Some(batch) = batches.next().await.transpose()?
            && sender.send(Ok(batch)).await.is_ok()
        {}
        Ok(())
    };
    relay.spawn_on(work, threads);
    relay.build()
}
