//! Runs plans within the memory limit, on the threads that suit their size.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::DFSchema;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_expr::aggregate::{AggregateFunctionExpr, LoweredAggregateBuilder};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr, create_physical_expr};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::replace_children_if_necessary;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties};
use datafusion::prelude::SessionConfig;
use tokio::runtime::Handle;

use crate::background::Background;
use crate::lean_session::LeanSession;
use crate::pipeline::Meter;
use crate::rules::{ForgetOrderExec, guarded, measured};
use crate::{Budget, Executable, Result, SqlError};

pub(crate) static OPTIONS: LazyLock<Arc<ConfigOptions>> = LazyLock::new(|| {
    let mut options = ConfigOptions::new();
    // A TIMESTAMP_LTZ's label and a column's nullability may be more precise in one plan than the other.
    options.execution.skip_physical_aggregate_schema_check = true;
    // It makes a table of the size of the LIMIT, however large that is.
    options.optimizer.enable_topk_aggregation = false;
    // It asks for a MIN or MAX after each batch, which empties ours, and it may skip files that another aggregate needs.
    options.optimizer.enable_aggregate_dynamic_filter_pushdown = false;
    // It moves a ROW's fields toward scans that make no use of that, and can give two columns one name.
    options.optimizer.enable_leaf_expression_pushdown = false;
    // It fails once a later rule has sorted the aggregate's input.
    options.optimizer.enable_distinct_aggregation_soft_limit = false;
    Arc::new(options)
});

pub(crate) static PROPERTIES: LazyLock<ExecutionProps> = LazyLock::new(|| {
    let mut properties = ExecutionProps::new();
    properties.config_options = Some(OPTIONS.clone());
    properties
});

/// Makes an analyzed expression ready to evaluate on batches of `schema`.
pub fn compile(expr: &Expr, schema: &DFSchema) -> datafusion::error::Result<Arc<dyn PhysicalExpr>> {
    create_physical_expr(
        &measured(guarded(expr.clone(), schema, false)?.data)?.data,
        schema,
        &PROPERTIES,
        &PhysicalPlanningContext::default(),
    )
}

/// The same for a condition, of which only matters whether it is true.
pub fn compile_condition(condition: &Expr, schema: &DFSchema) -> datafusion::error::Result<Arc<dyn PhysicalExpr>> {
    let condition = measured(guarded(condition.clone(), schema, true)?.data)?.data;
    create_physical_expr(&condition, schema, &PROPERTIES, &PhysicalPlanningContext::default())
}

pub fn compile_aggregate(call: AggregateFunction, schema: &DFSchema) -> Result<Arc<AggregateFunctionExpr>> {
    let (call, context) =
        (guarded(Expr::AggregateFunction(call), schema, false)?.data, PhysicalPlanningContext::default());
    Ok(LoweredAggregateBuilder::new(&call, schema, schema.as_arrow(), &PROPERTIES, &context).build()?.aggregate)
}

/// The properties of an operator that keeps its input's partitions and promises nothing about their rows.
pub(crate) fn unordered(schema: SchemaRef, input: &Arc<dyn ExecutionPlan>) -> Arc<PlanProperties> {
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
    background: Background,
    cores: usize,
    memory: usize,
    pool: Arc<dyn datafusion::execution::memory_pool::MemoryPool>,
    meter: Meter,
}

impl Runtime {
    /// Below this many input rows, handing batches between threads costs more than it saves.
    const PARALLEL_FROM: u64 = 100_000;
    /// From this many rows on, a pipeline gives way to shorter ones.
    const LONG_FROM: u64 = 2_000_000;
    /// A pipeline that holds more is better left to DataFusion, which merges in parallel and spills.
    const PIPELINE_BYTES: usize = 64 << 20;

    /// Queries share `memory` bytes, and spill what exceeds it under `spill`.
    pub fn new(memory: usize, spill: &std::path::Path) -> Result<Self> {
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
            serial: Arc::new(LeanSession::new(1, environment.clone())),
            parallel: Arc::new(LeanSession::new(cores, environment)),
            background: Background::start(cores)?,
            cores,
            memory,
            meter: Meter::new(reservation, Self::PIPELINE_BYTES.min(memory / 4)),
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

    pub fn meter(&self) -> Meter {
        self.meter.another()
    }

    /// Optimizes an analyzed plan. `rows` estimates how many rows the optimized plan will read.
    pub async fn prepare(&self, plan: LogicalPlan, rows: impl FnOnce(&LogicalPlan) -> u64) -> Result<Executable> {
        self.prepare_optimized(crate::optimize(plan)?, rows).await
    }

    /// The operators of an optimized plan that others are to run, under the settings that they need.
    pub async fn plan_for_others(
        &self,
        plan: &LogicalPlan,
        adjust: impl FnOnce(SessionConfig) -> SessionConfig,
    ) -> Result<(Arc<dyn ExecutionPlan>, SessionConfig)> {
        let config = adjust(ConfigOptions::clone(&OPTIONS).into());
        let plan =
            LeanSession::with(config.clone(), self.serial.runtime_env().clone()).create_physical_plan(plan).await?;
        // They would answer COUNT(DISTINCT) from statistics that a filter has only guessed.
        let plan = plan.transform_up(|node| match node.downcast_ref::<AggregateExec>() {
            Some(it)
                if it.group_expr().is_empty()
                    && it.aggr_expr().iter().any(|call| call.is_distinct())
                    && it.mode().input_mode() == AggregateInputMode::Raw =>
            {
                let input = ForgetOrderExec::over(it.input().clone());
                replace_children_if_necessary(node, vec![input]).map(Transformed::yes)
            }
            _ => Ok(Transformed::no(node)),
        })?;
        Ok((plan.data, config))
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

    /// Runs work that blocks, over about `rows` rows, on as many threads at once as that is worth.
    /// Each gets a meter, which fails once this is dropped.
    pub async fn spread<T: Send + 'static>(
        &self,
        rows: u64,
        work: impl Fn(Meter) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let work = Arc::new(work);
        let threads = (rows / Self::PARALLEL_FROM + 1).min(self.cores as u64);
        let each = (0..threads).map(|_| {
            let work = work.clone();
            self.aside(rows, move |meter| work(meter))
        });
        futures::future::try_join_all(each).await
    }

    /// The same on one thread.
    pub async fn aside<T: Send + 'static>(
        &self,
        rows: u64,
        work: impl FnOnce(Meter) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (meter, _leash) = self.meter.leashed();
        let threads = if rows >= Self::LONG_FROM { self.background().clone() } else { Handle::current() };
        let budget = Budget::current();
        threads.spawn_blocking(move || budget.during(|| work(meter))).await.map_err(SqlError::internal)?
    }
}
