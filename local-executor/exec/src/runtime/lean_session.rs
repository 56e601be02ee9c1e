//! The session that DataFusion's physical planner asks for.
//!
//! DataFusion's own `SessionState` copies every function into each query's context, which takes
//! longer than a short query may. Our plans carry their functions, so this session has none.

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{CatalogProviderList, MemoryCatalogProviderList, Session};
use datafusion::common::DFSchema;
use datafusion::common::config::{ConfigOptions, TableOptions};
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::TaskContext;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::registry::{ExtensionTypeRegistryRef, MemoryExtensionTypeRegistry};
use datafusion::logical_expr::{AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, ScalarUDF, WindowUDF};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::CaseExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::SessionConfig;
use hopgate_types::Result;

use super::rules::PlanRules;
use crate::expr::PROPERTIES;
use crate::memory::QueryMemoryPool;
use crate::{OPTIONS, checkpoint, compile};

pub(crate) struct LeanSession {
    context: Arc<TaskContext>,
    environment: Arc<RuntimeEnv>,
    pub(crate) rules: &'static dyn PlanRules,
    optimizers: Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>>,
    extension_types: ExtensionTypeRegistryRef,
    table_options: TableOptions,
    /// Whether the session saves memory: its plans run on one thread, join by sorting, and spill early.
    is_frugal: bool,
}

/// Wraps a physical optimizer rule to check for cancellation first, and to skip it on plans that it would get wrong.
#[derive(Debug)]
struct CancellablePhysicalRule(Arc<dyn PhysicalOptimizerRule + Send + Sync>);

impl PhysicalOptimizerRule for CancellablePhysicalRule {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        options: &ConfigOptions,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        checkpoint()?;
        if self.name() == "FilterPushdown(Post)" && plan.exists(|node| Ok(misleads_filters(node.as_ref())))?
            || self.name() == "ProjectionPushdown" && plan.exists(|node| joins_by_cases(node.as_ref()))?
        {
            return Ok(plan);
        } else if options.optimizer.prefer_hash_join {
            return self.0.optimize(plan, options);
        }
        // DataFusion joins by sorting only if it may use several threads, which has been decided by now.
        let mut serial = options.clone();
        serial.execution.target_partitions = 1;
        self.0.optimize(plan, &serial)
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn schema_check(&self) -> bool {
        self.0.schema_check()
    }
}

/// Whether filter pushdown would go wrong at this node. DataFusion moves filters by column name, which fails on
/// duplicate names, and bounds a join's keys with -0 below 0.
fn misleads_filters(node: &dyn ExecutionPlan) -> bool {
    let (schema, mut names) = (node.schema(), HashSet::new());
    let has_float_key = |join: &HashJoinExec| {
        join.on()
            .iter()
            .any(|(key, _)| key.data_type(&join.left().schema()).is_ok_and(|it| it.is_floating() || it.is_nested()))
    };
    !schema.fields().iter().all(|field| names.insert(field.name())) || node.downcast_ref().is_some_and(has_float_key)
}

/// Whether this is a nested-loop join with a CASE in its condition. DataFusion computes parts of such a condition
/// beforehand, for all rows, and ignores the CASE that guards them.
fn joins_by_cases(node: &dyn ExecutionPlan) -> datafusion::error::Result<bool> {
    let condition = node.downcast_ref().and_then(NestedLoopJoinExec::filter);
    condition.map_or(Ok(false), |it| it.expression().exists(|part| Ok(part.is::<CaseExpr>())))
}

impl LeanSession {
    pub(crate) fn new(partitions: usize, environment: Arc<RuntimeEnv>, rules: &'static dyn PlanRules) -> Self {
        let mut options = ConfigOptions::clone(&OPTIONS);
        // Threads share one hash table up to this size, which spares them from repartitioning the larger side.
        options.optimizer.hash_join_single_partition_threshold = 64 << 20;
        options.optimizer.hash_join_single_partition_threshold_rows = 1 << 20;
        Self::with(SessionConfig::from(options).with_target_partitions(partitions), environment, rules)
    }

    pub(crate) fn with(config: SessionConfig, environment: Arc<RuntimeEnv>, rules: &'static dyn PlanRules) -> Self {
        let context = TaskContext::default().with_session_config(config).with_runtime(environment.clone());
        Self {
            context: Arc::new(context),
            environment,
            rules,
            // `aggregate_statistics` answers COUNT(DISTINCT) from statistics that a filter has only guessed.
            // `FilterPushdown` repeats the work of the logical rules, and confuses columns of the same name.
            optimizers: PhysicalOptimizer::new()
                .rules
                .into_iter()
                .filter(|rule| !["aggregate_statistics", "FilterPushdown"].contains(&rule.name()))
                .map(|rule| Arc::new(CancellablePhysicalRule(rule)) as _)
                .collect(),
            is_frugal: false,
            extension_types: Arc::new(MemoryExtensionTypeRegistry::default()),
            table_options: TableOptions::default(),
        }
    }

    pub(crate) fn batch_rows(&self) -> usize {
        self.config().batch_size()
    }

    pub(crate) fn with_batch_rows(&self, rows: usize) -> Self {
        let config = self.config().clone().with_batch_size(rows);
        Self { is_frugal: self.is_frugal, ..Self::with(config, self.environment.clone(), self.rules) }
    }

    pub(crate) fn frugal(&self, batch_rows: usize) -> Self {
        let mut config = self.config().clone().with_batch_size(batch_rows).with_target_partitions(2);
        config.options_mut().optimizer.prefer_hash_join = false;
        // Each sort sets this much aside to merge with. By default it is more than a share of a small limit.
        config.options_mut().execution.sort_spill_reservation_bytes = 2 << 20;
        Self { is_frugal: true, ..Self::with(config, self.environment.clone(), self.rules) }
    }

    pub(crate) async fn plan(&self, plan: &LogicalPlan) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self.create_physical_plan(plan).await?)
    }

    /// A task context for one query, with its own view of the memory pool.
    pub(crate) fn query_context(&self) -> Arc<TaskContext> {
        let memory_pool = QueryMemoryPool::of(&self.environment.memory_pool, self.is_frugal);
        let environment = Arc::new(RuntimeEnv { memory_pool, ..RuntimeEnv::clone(&self.environment) });
        let (id, config) = (self.session_id().into(), self.config().clone());
        Arc::new(TaskContext::new(None, id, config, [].into(), [].into(), [].into(), [].into(), environment))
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
        DefaultPhysicalPlanner::with_extension_planners(self.rules.extension_planners())
            .create_physical_plan(&self.rules.finish(plan.clone())?, self)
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
