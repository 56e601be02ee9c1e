//! What the runtime needs from the crate that owns the optimizer and the plan nodes, and from a cluster.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_planner::ExtensionPlanner;
use hopgate_types::Result;

use super::Runtime;

/// The rewrites that a plan goes through between its analysis and its operators.
pub trait PlanRules: Send + Sync {
    fn optimize(&self, analyzed: LogicalPlan) -> Result<LogicalPlan>;

    /// An equivalent of an optimized plan that needs the least memory, for a second try.
    fn spilling(&self, optimized: LogicalPlan) -> Result<LogicalPlan>;

    /// The last pass before the operators are planned.
    fn finish(&self, optimized: LogicalPlan) -> datafusion::error::Result<LogicalPlan>;

    /// The planners of the logical nodes that DataFusion does not know.
    fn extension_planners(&self) -> Vec<Arc<dyn ExtensionPlanner + Send + Sync>>;
}

/// Other machines that can run a large plan.
#[async_trait]
pub trait RemoteRunner: std::fmt::Debug + Send + Sync {
    /// A plan that reads fewer rows is not worth sending.
    fn min_rows(&self) -> u64;

    /// Runs an analyzed plan, or says why it could not. The caller can then run the plan itself.
    async fn run_plan(&self, runtime: &Runtime, analyzed: LogicalPlan) -> Result<SendableRecordBatchStream, String>;
}
