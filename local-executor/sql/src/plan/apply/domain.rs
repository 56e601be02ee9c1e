//! The leaf by which a subquery reads its domain. Its rows come from the nearest [`super::Apply`] above it.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::DFSchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, UserDefinedLogicalNodeCore};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use hopgate_types::SqlError;

/// A scan of the domain. Its columns are the row's number, and then either all arguments or none.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Domain(pub(super) DFSchemaRef);

impl PartialOrd for Domain {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl UserDefinedLogicalNodeCore for Domain {
    fn name(&self) -> &str {
        "Domain"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        Vec::new()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.0
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Domain")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, _: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self(self.0.clone()))
    }
}

/// The domain's batches, as columns. They reach the leaf as an extension of the task's configuration.
pub(super) struct DomainRows(pub(super) Vec<Vec<ArrayRef>>);

#[derive(Debug)]
pub(super) struct DomainExec(Arc<PlanProperties>);

impl DomainExec {
    pub(super) fn new(schema: SchemaRef) -> Self {
        let partitions = Partitioning::UnknownPartitioning(1);
        let (emission, bounds) = (EmissionType::Incremental, Boundedness::Bounded);
        Self(Arc::new(PlanProperties::new(EquivalenceProperties::new(schema), partitions, emission, bounds)))
    }
}

impl DisplayAs for DomainExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DomainExec")
    }
}

impl ExecutionPlan for DomainExec {
    fn name(&self) -> &str {
        "DomainExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.0
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (schema, rows) = (self.schema(), context.session_config().get_extension::<DomainRows>());
        let rows = rows.ok_or_else(|| SqlError::internal("a subquery ran without its domain"))?;
        let batch = |columns: &Vec<ArrayRef>| {
            let typed = columns
                .iter()
                .zip(schema.fields())
                .map(|(it, field)| datafusion::arrow::compute::cast(it, field.data_type()));
            Ok(RecordBatch::try_new(schema.clone(), typed.collect::<Result<_, _>>()?)?)
        };
        let batches: Vec<_> = rows.0.iter().map(batch).collect();
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, futures::stream::iter(batches))))
    }
}
