//! The session that DataFusion's physical planner asks for.
//!
//! DataFusion's own `SessionState` copies every function into each query's context, which takes
//! longer than a short query may. Our plans carry their functions, so this session has none.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{CatalogProviderList, MemoryCatalogProviderList, Session};
use datafusion::common::DFSchema;
use datafusion::common::config::{ConfigOptions, TableOptions};
use datafusion::execution::TaskContext;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::registry::{ExtensionTypeRegistryRef, MemoryExtensionTypeRegistry};
use datafusion::logical_expr::{AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, ScalarUDF, WindowUDF};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::SessionConfig;

use crate::apply::ApplyPlanner;
use crate::compile;
use crate::materialize::MaterializePlanner;
use crate::memory::Share;
use crate::rules::{ForgetOrderPlanner, finish};
use crate::runtime::{OPTIONS, PROPERTIES};
use crate::window::WindowPlanner;

pub(crate) struct LeanSession {
    context: Arc<TaskContext>,
    environment: Arc<RuntimeEnv>,
    optimizers: Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>>,
    extension_types: ExtensionTypeRegistryRef,
    table_options: TableOptions,
}

impl LeanSession {
    pub(crate) fn new(partitions: usize, environment: Arc<RuntimeEnv>) -> Self {
        Self::with(SessionConfig::from(ConfigOptions::clone(&OPTIONS)).with_target_partitions(partitions), environment)
    }

    pub(crate) fn with(config: SessionConfig, environment: Arc<RuntimeEnv>) -> Self {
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

    /// What one query runs with.
    pub(crate) fn query_context(&self) -> Arc<TaskContext> {
        let memory_pool = Share::of(&self.environment.memory_pool);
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
        DefaultPhysicalPlanner::with_extension_planners(vec![
            Arc::new(WindowPlanner),
            Arc::new(ForgetOrderPlanner),
            Arc::new(ApplyPlanner),
            Arc::new(MaterializePlanner),
        ])
        .create_physical_plan(&finish(plan.clone())?, self)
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
