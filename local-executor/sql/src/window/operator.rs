//! The operator behind [`Window`], for DataFusion.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::catalog::Session;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{LogicalPlan, UserDefinedLogicalNode};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use futures::{StreamExt, TryStreamExt, stream};
use hopgate_exec::{Window, WindowCopies, WindowSpec, compile, paced, unordered};
use hopgate_types::time::TimeRanges;

pub(crate) struct WindowPlanner;

#[async_trait]
impl ExtensionPlanner for WindowPlanner {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let Some(window) = node.as_any().downcast_ref::<Window>() else {
            return Ok(None);
        };
        let time = compile(window.time(), window.input().schema())?;
        let ends = window.ends().cloned().unwrap_or_else(TimeRanges::not_null);
        Ok(Some(Arc::new(WindowExec::new(inputs[0].clone(), time, window.spec(), Arc::new(ends)))))
    }
}

#[derive(Debug, Clone)]
pub(crate) struct WindowExec {
    input: Arc<dyn ExecutionPlan>,
    pub(crate) time: Arc<dyn PhysicalExpr>,
    pub(crate) spec: WindowSpec,
    pub(crate) ends: Arc<TimeRanges>,
    properties: Arc<PlanProperties>,
}

impl WindowExec {
    pub(crate) fn new(
        input: Arc<dyn ExecutionPlan>,
        time: Arc<dyn PhysicalExpr>,
        spec: WindowSpec,
        ends: Arc<TimeRanges>,
    ) -> Self {
        let bounds = Window::BOUNDS.map(|name| Arc::new(Field::new(name, Window::BOUND_TYPE, false)));
        let fields: Vec<_> = input.schema().fields().iter().cloned().chain(bounds).collect();
        let properties = unordered(Arc::new(Schema::new(fields)), &input);
        Self { input, time, spec, ends, properties }
    }
}

impl DisplayAs for WindowExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WindowExec: {} over {}", self.spec, self.time)
    }
}

impl ExecutionPlan for WindowExec {
    fn name(&self) -> &str {
        "WindowExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        visit(&self.time)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::new(children.swap_remove(0), self.time.clone(), self.spec, self.ends.clone())))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let this = self.clone();
        let batches = self.input.execute(partition, context)?.map(move |batch| -> Result<_> {
            Ok(stream::iter(WindowCopies::new(
                batch?,
                this.time.as_ref(),
                this.spec,
                this.ends.clone(),
                this.schema(),
            )?))
        });
        let batches = RecordBatchStreamAdapter::new(self.schema(), batches.try_flatten());
        Ok(paced(Box::pin(batches)))
    }
}
