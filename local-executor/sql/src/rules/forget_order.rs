//! Hides what is known about the order of some rows, wherever DataFusion would draw a wrong conclusion from it.
//!
//!     Aggregate ROLLUP (kind)         Aggregate ROLLUP (kind)
//!       Filter kind = 1         =>      ForgetOrder
//!                                         Filter kind = 1
//!
//! DataFusion 55 believes that a key which is constant or sorted below such an aggregate is so
//! above it too, though the other sets put NULL there. It then emits a group twice, or skips a sort.
//! For OVER it leaves a constant key out of the sort, moves that below a join, and then rejects its own plan.
//! It does the same when it moves a sort into a union. It also takes a running MAX for sorted, though NULLs come first
//! there, and still takes a column for constant after an outer join has padded it with NULLs.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{DFSchemaRef, Statistics};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{
    Expr, Extension, JoinType, LogicalPlan, UserDefinedLogicalNode, UserDefinedLogicalNodeCore,
    WindowFunctionDefinition,
};
use datafusion::physical_expr::{Distribution, LexOrdering, OrderingRequirements, PhysicalExpr};
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use hopgate_exec::unordered;

pub(super) fn apply(plan: LogicalPlan) -> Result<LogicalPlan> {
    let plan = plan.transform_up_with_subqueries(|node| match node {
        LogicalPlan::Aggregate(mut aggregate) if matches!(aggregate.group_expr.first(), Some(Expr::GroupingSet(_))) => {
            aggregate.input = Arc::new(hidden(Arc::unwrap_or_clone(aggregate.input)));
            Ok(Transformed::yes(LogicalPlan::Aggregate(aggregate)))
        }
        LogicalPlan::Window(mut window) => {
            window.input = Arc::new(hidden(Arc::unwrap_or_clone(window.input)));
            let aggregates = window.window_expr.iter().any(is_aggregate);
            Ok(Transformed::yes(if aggregates {
                hidden(LogicalPlan::Window(window))
            } else {
                LogicalPlan::Window(window)
            }))
        }
        LogicalPlan::Join(join) if matches!(join.join_type, JoinType::Left | JoinType::Right | JoinType::Full) => {
            Ok(Transformed::yes(hidden(LogicalPlan::Join(join))))
        }
        LogicalPlan::Sort(mut sort) if is_union(&sort.input) => {
            sort.input = Arc::new(hidden(Arc::unwrap_or_clone(sort.input)));
            Ok(Transformed::yes(LogicalPlan::Sort(sort)))
        }
        other => Ok(Transformed::no(other)),
    })?;
    Ok(plan.data)
}

fn is_aggregate(call: &Expr) -> bool {
    match call {
        Expr::Alias(it) => is_aggregate(&it.expr),
        other => {
            matches!(other, Expr::WindowFunction(it) if matches!(it.fun, WindowFunctionDefinition::AggregateUDF(_)))
        }
    }
}

fn is_union(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Filter(_) => {
            is_union(plan.inputs()[0])
        }
        other => matches!(other, LogicalPlan::Union(_)),
    }
}

/// Wraps `plan` in a `ForgetOrder` node, which no rule sees through.
pub(super) fn hidden(plan: LogicalPlan) -> LogicalPlan {
    LogicalPlan::Extension(Extension { node: Arc::new(ForgetOrder(Arc::new(plan), false)) })
}

/// Wraps a sort in a `ForgetOrder` node that requires its input's order, so that the sort is kept.
pub(super) fn kept_in_order(sort: LogicalPlan) -> LogicalPlan {
    LogicalPlan::Extension(Extension { node: Arc::new(ForgetOrder(Arc::new(sort), true)) })
}

/// The node's input, and whether that input must keep its order.
#[derive(Debug, PartialEq, Eq, PartialOrd, Hash)]
struct ForgetOrder(Arc<LogicalPlan>, bool);

impl UserDefinedLogicalNodeCore for ForgetOrder {
    fn name(&self) -> &str {
        "ForgetOrder"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.0]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.0.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ForgetOrder")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self(Arc::new(inputs.swap_remove(0)), self.1))
    }
}

pub(crate) struct ForgetOrderPlanner;

#[async_trait]
impl ExtensionPlanner for ForgetOrderPlanner {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let order = |it: &ForgetOrder| inputs[0].output_ordering().filter(|_| it.1).cloned();
        Ok(node.as_any().downcast_ref().map(|it| ForgetOrderExec::requiring(inputs[0].clone(), order(it))))
    }
}

#[derive(Debug)]
pub struct ForgetOrderExec {
    input: Arc<dyn ExecutionPlan>,
    order: Option<LexOrdering>,
    properties: Arc<PlanProperties>,
}

impl ForgetOrderExec {
    pub fn over(input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Self::requiring(input, None)
    }

    fn requiring(input: Arc<dyn ExecutionPlan>, order: Option<LexOrdering>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self { properties: unordered(input.schema(), &input), input, order })
    }
}

impl DisplayAs for ForgetOrderExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ForgetOrderExec")
    }
}

impl ExecutionPlan for ForgetOrderExec {
    fn name(&self) -> &str {
        "ForgetOrderExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        vec![self.order.clone().map(Into::into)]
    }

    fn required_input_distribution(&self) -> Vec<Distribution> {
        vec![if self.order.is_some() { Distribution::SinglePartition } else { Distribution::UnspecifiedDistribution }]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::requiring(children.swap_remove(0), self.order.clone()))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(&self, inputs: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        Ok(inputs[0].clone())
    }
}
