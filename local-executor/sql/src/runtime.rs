//! Runs logical plans on DataFusion.
//!
//! DataFusion's own `SessionState` copies every function into each query's context, which takes
//! longer than a point query may. Our plans carry their functions, so this session has none.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{CatalogProviderList, MemoryCatalogProviderList, Session};
use datafusion::common::DFSchema;
use datafusion::common::config::{ConfigOptions, TableOptions};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::registry::{ExtensionTypeRegistryRef, MemoryExtensionTypeRegistry};
use datafusion::logical_expr::{AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, ScalarUDF, WindowUDF};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr, create_physical_expr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties, execute_stream};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::SessionConfig;

use crate::Result;
use crate::rules::ForgetOrderPlanner;
use crate::window::WindowPlanner;

pub(crate) static OPTIONS: LazyLock<Arc<ConfigOptions>> = LazyLock::new(|| {
    let mut options = ConfigOptions::new();
    options.sql_parser.parse_float_as_decimal = true;
    options.sql_parser.map_string_types_to_utf8view = false;
    options.sql_parser.default_null_ordering = "nulls_min".into();
    options.execution.enable_recursive_ctes = false;
    // A TIMESTAMP_LTZ's label and a column's nullability may be more precise in one plan than the other.
    options.execution.skip_physical_aggregate_schema_check = true;
    Arc::new(options)
});

static PROPERTIES: LazyLock<ExecutionProps> = LazyLock::new(|| {
    let mut properties = ExecutionProps::new();
    properties.config_options = Some(OPTIONS.clone());
    properties
});

/// Makes an analyzed expression ready to evaluate on batches of `schema`.
pub fn compile(expr: &Expr, schema: &DFSchema) -> datafusion::error::Result<Arc<dyn PhysicalExpr>> {
    create_physical_expr(expr, schema, &PROPERTIES, &PhysicalPlanningContext::default())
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
    serial: LeanSession,
    parallel: LeanSession,
}

/// A plan that is ready to run.
pub struct Executable {
    pub plan: Arc<dyn ExecutionPlan>,
    context: Arc<TaskContext>,
}

impl Executable {
    pub fn run(&self) -> Result<SendableRecordBatchStream> {
        Ok(execute_stream(self.plan.clone(), self.context.clone())?)
    }
}

impl Runtime {
    /// Below this many input rows, handing batches between threads costs more than it saves.
    const PARALLEL_FROM: u64 = 100_000;

    /// Queries share `memory` bytes, and spill what exceeds it under `spill`.
    pub fn new(memory: usize, spill: &std::path::Path) -> Result<Self> {
        let disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Directories(vec![spill.into()]));
        let environment = RuntimeEnvBuilder::new()
            .with_memory_limit(memory, 1.0)
            .with_metadata_cache_limit((memory / 16).min(256 << 20))
            .with_disk_manager_builder(disk)
            .build_arc()?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self { serial: LeanSession::new(1, environment.clone()), parallel: LeanSession::new(cores, environment) })
    }

    /// Optimizes an analyzed plan. `rows` estimates how many rows the optimized plan will read.
    pub async fn prepare(&self, plan: LogicalPlan, rows: impl FnOnce(&LogicalPlan) -> u64) -> Result<Executable> {
        let plan = crate::rules::optimize(plan)?;
        let session = if rows(&plan) < Self::PARALLEL_FROM { &self.serial } else { &self.parallel };
        Ok(Executable { plan: yielding(session.create_physical_plan(&plan).await?)?, context: session.task_ctx() })
    }
}

/// DataFusion gives way to other tasks only when it reads, and a join can make rows for hours from
/// one batch. Meanwhile no message would be read, not even a cancellation.
fn yielding(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let plan = plan.transform_up(|node| {
        let multiplies = node.name().ends_with("JoinExec") || node.name() == "UnnestExec";
        Ok(if multiplies { Transformed::yes(Arc::new(CooperativeExec::new(node)) as _) } else { Transformed::no(node) })
    })?;
    Ok(plan.data)
}

struct LeanSession {
    context: Arc<TaskContext>,
    environment: Arc<RuntimeEnv>,
    optimizers: Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>>,
    extension_types: ExtensionTypeRegistryRef,
    table_options: TableOptions,
}

impl LeanSession {
    fn new(partitions: usize, environment: Arc<RuntimeEnv>) -> Self {
        let config = SessionConfig::from(ConfigOptions::clone(&OPTIONS)).with_target_partitions(partitions);
        let context = TaskContext::default().with_session_config(config).with_runtime(environment.clone());
        Self {
            context: Arc::new(context),
            environment,
            // That rule answers COUNT(DISTINCT) from statistics that a filter has only guessed.
            optimizers: PhysicalOptimizer::new()
                .rules
                .into_iter()
                .filter(|rule| rule.name() != "aggregate_statistics")
                .collect(),
            extension_types: Arc::new(MemoryExtensionTypeRegistry::default()),
            table_options: TableOptions::default(),
        }
    }
}

#[async_trait]
impl Session for LeanSession {
    fn session_id(&self) -> &str {
        "hopgate"
    }

    fn config(&self) -> &SessionConfig {
        self.context.session_config()
    }

    fn catalog_list(&self) -> Arc<dyn CatalogProviderList> {
        Arc::new(MemoryCatalogProviderList::new())
    }

    async fn create_physical_plan(&self, plan: &LogicalPlan) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(WindowPlanner), Arc::new(ForgetOrderPlanner)])
            .create_physical_plan(plan, self)
            .await
    }

    fn create_physical_expr(&self, expr: Expr, schema: &DFSchema) -> datafusion::error::Result<Arc<dyn PhysicalExpr>> {
        compile(&expr, schema)
    }

    fn physical_optimizers(&self) -> &[Arc<dyn PhysicalOptimizerRule + Send + Sync>] {
        &self.optimizers
    }

    fn scalar_functions(&self) -> &HashMap<String, Arc<ScalarUDF>> {
        self.context.scalar_functions()
    }

    fn higher_order_functions(&self) -> &HashMap<String, Arc<HigherOrderUDF>> {
        self.context.higher_order_functions()
    }

    fn aggregate_functions(&self) -> &HashMap<String, Arc<AggregateUDF>> {
        self.context.aggregate_functions()
    }

    fn window_functions(&self) -> &HashMap<String, Arc<WindowUDF>> {
        self.context.window_functions()
    }

    fn extension_type_registry(&self) -> &ExtensionTypeRegistryRef {
        &self.extension_types
    }

    fn runtime_env(&self) -> &Arc<RuntimeEnv> {
        &self.environment
    }

    fn execution_props(&self) -> &ExecutionProps {
        &PROPERTIES
    }

    fn as_any(&self) -> &dyn Any {
        self
    }

    fn table_options(&self) -> &TableOptions {
        &self.table_options
    }

    fn table_options_mut(&mut self) -> &mut TableOptions {
        &mut self.table_options
    }

    fn task_ctx(&self) -> Arc<TaskContext> {
        self.context.clone()
    }
}
