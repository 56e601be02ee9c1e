//! Runs plans within the memory limit, on the threads that suit their size.
//!
//! Start with [`Runtime::prepare`], which optimizes a plan by the [`PlanRules`] and returns an [`Executable`].
//! `lean_session` sets up DataFusion's physical planner, and `pacing` keeps a running plan cancellable.

mod blocking_scan;
mod executable;
mod lean_session;
mod pacing;
mod rules;

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::config::ConfigOptions;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties};
use datafusion::prelude::SessionConfig;
use hopgate_types::{Result, SqlError};
use tokio::runtime::Handle;

pub use blocking_scan::{EmitBatch, blocking_scan};
pub use executable::Executable;
pub use pacing::{paced, wide_rows};
pub use rules::{PlanRules, RemoteRunner};

use crate::pipeline::ExecutionBudget;
use crate::{BackgroundThreads, OPTIONS, ResourceScope};
use lean_session::LeanSession;

/// The properties of an operator that keeps its input's partitions and promises nothing about their rows.
pub fn unordered(schema: SchemaRef, input: &Arc<dyn ExecutionPlan>) -> Arc<PlanProperties> {
    let partitions = Partitioning::UnknownPartitioning(input.output_partitioning().partition_count());
    Arc::new(PlanProperties::new(
        EquivalenceProperties::new(schema),
        partitions,
        input.pipeline_behavior(),
        input.boundedness(),
    ))
}

/// The process's query engine, with its memory budget.
pub struct Runtime {
    serial: Arc<LeanSession>,
    parallel: Arc<LeanSession>,
    background: BackgroundThreads,
    cores: usize,
    memory: usize,
    pool: Arc<dyn datafusion::execution::memory_pool::MemoryPool>,
    budget: ExecutionBudget,
}

impl Runtime {
    /// Below this many input rows, handing batches between threads costs more than it saves.
    const PARALLEL_FROM: u64 = 100_000;
    /// From this many rows on, a pipeline runs on the background threads, so that it gives way to shorter ones.
    const LONG_FROM: u64 = 2_000_000;
    /// A pipeline that holds more is better left to DataFusion, which merges in parallel and spills.
    const PIPELINE_BYTES: usize = 64 << 20;

    /// Queries share `memory` bytes, and spill what exceeds it under `spill`.
    pub fn new(memory: usize, spill: &std::path::Path, rules: &'static dyn PlanRules) -> Result<Self> {
        let disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Directories(vec![spill.into()]));
        let metadata = (memory / 16).min(256 << 20);
        let environment = RuntimeEnvBuilder::new()
            .with_memory_limit(memory - metadata, 1.0)
            .with_metadata_cache_limit(metadata)
            .with_disk_manager_builder(disk)
            .build_arc()?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let reservation = MemoryConsumer::new("pipelines").register(&environment.memory_pool);
        Ok(Self {
            pool: environment.memory_pool.clone(),
            serial: Arc::new(LeanSession::new(1, environment.clone(), rules)),
            parallel: Arc::new(LeanSession::new(cores, environment, rules)),
            background: BackgroundThreads::start(cores)?,
            cores,
            memory,
            budget: ExecutionBudget::new(reservation, Self::PIPELINE_BYTES.min(memory / 4)),
        })
    }

    /// Where to spawn work that nobody waits for.
    pub fn background(&self) -> &Handle {
        &self.background.handle
    }

    /// The most memory that each thread of one piece of work should take.
    pub fn share(&self) -> usize {
        self.memory / 4 / self.cores
    }

    /// The bytes that running queries hold.
    pub fn reserved(&self) -> usize {
        self.pool.reserved()
    }

    pub fn budget(&self) -> ExecutionBudget {
        self.budget.another()
    }

    /// Optimizes an analyzed plan. `rows` estimates how many rows the optimized plan will read.
    pub async fn prepare(&self, plan: LogicalPlan, rows: impl FnOnce(&LogicalPlan) -> u64) -> Result<Executable> {
        self.prepare_optimized(self.serial.rules.optimize(plan)?, rows).await
    }

    /// The physical plan of an optimized plan that other machines are to run, and its settings after `adjust`.
    pub async fn plan_for_others(
        &self,
        plan: &LogicalPlan,
        adjust: impl FnOnce(SessionConfig) -> SessionConfig,
    ) -> Result<(Arc<dyn ExecutionPlan>, SessionConfig)> {
        let config = adjust(ConfigOptions::clone(&OPTIONS).into());
        let session = LeanSession::with(config.clone(), self.serial.runtime_env().clone(), self.serial.rules);
        Ok((session.create_physical_plan(plan).await?, config))
    }

    pub async fn prepare_optimized(
        &self,
        plan: LogicalPlan,
        rows: impl FnOnce(&LogicalPlan) -> u64,
    ) -> Result<Executable> {
        let is_large = rows(&plan) >= Self::PARALLEL_FROM;
        let session = if is_large { &self.parallel } else { &self.serial };
        Executable::new(plan, session.clone(), self.background().clone(), is_large).await
    }

    /// Runs blocking work over about `rows` rows, on as many threads at once as that is worth. Each thread gets an
    /// execution budget, which is cancelled when this future is dropped.
    pub async fn run_parallel<T: Send + 'static>(
        &self,
        rows: u64,
        work: impl Fn(ExecutionBudget) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let work = Arc::new(work);
        let threads = (rows / Self::PARALLEL_FROM + 1).min(self.cores as u64);
        let each = (0..threads).map(|_| {
            let work = work.clone();
            self.run_on_worker(rows, move |budget| work(budget))
        });
        futures::future::try_join_all(each).await
    }

    /// Like [`Self::run_parallel`], on one thread.
    pub async fn run_on_worker<T: Send + 'static>(
        &self,
        rows: u64,
        work: impl FnOnce(ExecutionBudget) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (budget, _cancel_guard) = self.budget.with_cancel_guard();
        let threads = if rows >= Self::LONG_FROM { self.background().clone() } else { Handle::current() };
        let resource_scope = ResourceScope::current();
        threads.spawn_blocking(move || resource_scope.during(|| work(budget))).await.map_err(SqlError::internal)?
    }
}
