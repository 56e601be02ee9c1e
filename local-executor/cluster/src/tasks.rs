//! How a worker runs a task: counted, checked, and on threads of its own.
//!
//! Ballista's writers leave their work running when a task is cancelled. Here that work ends with the task's threads.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use ballista_core::JobId;
use ballista_core::serde::protobuf::{RuntimeStatsReport, ShuffleWritePartition, TaskColumnStats, WindowStateReport};
use ballista_executor::execution_engine::{DefaultExecutionEngine, ExecutionEngine, QueryStageExecutor};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion::prelude::SessionConfig;
use hopgate_exec::BackgroundThreads;
use hopgate_types::SqlError;

use crate::safety;

/// A worker's execution engine. It holds the count of the tasks that it has begun.
pub(crate) struct WorkerTasks(pub(crate) Arc<AtomicU64>);

impl ExecutionEngine for WorkerTasks {
    fn create_query_stage_exec(
        &self,
        job: JobId,
        stage: usize,
        task: usize,
        partitions: Vec<usize>,
        plan: Arc<dyn ExecutionPlan>,
        directory: &str,
        config: &SessionConfig,
    ) -> Result<Arc<dyn QueryStageExecutor>> {
        self.0.fetch_add(1, Ordering::Relaxed);
        safety::check(plan.as_ref(), safety::of_task)?;
        let threads = plan.children().iter().map(|input| input.output_partitioning().partition_count()).sum();
        let work = DefaultExecutionEngine::new()
            .create_query_stage_exec(job, stage, task, partitions, plan, directory, config)?;
        Ok(Arc::new(WorkerTask { work, threads }))
    }
}

#[derive(Debug)]
struct WorkerTask {
    work: Arc<dyn QueryStageExecutor>,
    threads: usize,
}

impl fmt::Display for WorkerTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.work, f)
    }
}

#[async_trait]
impl QueryStageExecutor for WorkerTask {
    async fn execute_query_stage(&self, task: usize, context: Arc<TaskContext>) -> Result<Vec<ShuffleWritePartition>> {
        let (threads, work) = (BackgroundThreads::start(self.threads)?, self.work.clone());
        let running = threads.handle.spawn(async move { work.execute_query_stage(task, context).await });
        running.await.map_err(SqlError::internal)?
    }

    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        self.work.collect_plan_metrics()
    }

    fn collect_runtime_stats_reports(&self) -> Vec<RuntimeStatsReport> {
        self.work.collect_runtime_stats_reports()
    }

    fn collect_window_state_reports(&self) -> Result<Vec<WindowStateReport>> {
        self.work.collect_window_state_reports()
    }

    fn collect_column_stats(&self) -> Vec<TaskColumnStats> {
        self.work.collect_column_stats()
    }
}
