//! Distributed table scans. A scan reads its work from an in-memory table of scan tasks, each naming a split to read.
//!
//!     TableScan t    =>    TaskScanExec
//!                            DataSourceExec: one scan task in each partition
//!
//! Ballista can give each of its tasks just its own partitions of an in-memory table, but not of a custom leaf
//! operator.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{AsArray, RecordBatch, StringArray};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::{Expr, LogicalPlan, TableProviderFilterPushDown, TableScan, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
};
use datafusion_proto::bytes::Serializeable;
use futures::TryStreamExt;
use hopgate_connectors::{ExternalScan, ExternalScanSplit};
use hopgate_exec::paced;
use hopgate_sql::PlanCodec;
use hopgate_tables::{FileCache, FileScan, ScanSplit};
use hopgate_types::{SqlError, SqlState};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

#[derive(Serialize, Deserialize)]
struct ScanTask {
    share: TaskSplit,
    /// Encoded filters. They are only an optimization: the plan drops the same rows anyway.
    conditions: Vec<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
enum TaskSplit {
    Managed(ScanSplit),
    External(ExternalScanSplit),
}

/// About how many rows a plan reads, or why workers cannot read them.
pub(crate) fn rows(plan: &LogicalPlan) -> Result<u64, String> {
    let (mut rows, mut refusal) = (None::<u64>, None);
    // The closure never fails.
    let _ = plan.apply_with_subqueries(|node| {
        if let LogicalPlan::Subquery(_) = node {
            refusal = Some("it has a subquery that is no join");
        } else if let LogicalPlan::TableScan(scan) = node
            && let Ok(table) = source_as_provider(&scan.source)
        {
            let external =
                table.downcast_ref::<ExternalScan>().filter(|it| it.scan_splits(&[], 0).is_ok_and(|it| it.is_some()));
            match table.downcast_ref::<FileScan>().map(|it| it.rows(&scan.filters)).or(external.map(ExternalScan::rows))
            {
                Some(more) => rows = Some(rows.unwrap_or(0).saturating_add(more)),
                None => refusal = Some("it reads a table that workers cannot"),
            }
        }
        Ok(TreeNodeRecursion::Continue)
    });
    refusal.map_or(rows.ok_or("it reads no table"), Err).map_err(String::from)
}

/// Replaces each table in a plan by a provider that scans it through scan tasks.
pub(crate) fn issue(plan: LogicalPlan) -> Result<LogicalPlan> {
    let issued = plan.transform_up_with_subqueries(|node| match node {
        LogicalPlan::TableScan(scan) => {
            let source = provider_as_source(Arc::new(DistributedTable(source_as_provider(&scan.source)?)));
            Ok(Transformed::yes(LogicalPlan::TableScan(TableScan { source, ..scan })))
        }
        other => Ok(Transformed::no(other)),
    })?;
    Ok(issued.data)
}

#[derive(Debug)]
struct DistributedTable(Arc<dyn TableProvider>);

#[async_trait]
impl TableProvider for DistributedTable {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        self.0.supports_filters_pushdown(filters)
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        conditions: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let schema = projection.map_or(Ok(self.schema()), |columns| self.schema().project(columns).map(Arc::new))?;
        let count = session.config().target_partitions();
        let shares: Vec<_> = match (self.0.downcast_ref::<FileScan>(), self.0.downcast_ref::<ExternalScan>()) {
            (Some(files), _) => files.scan_splits(conditions, count).into_iter().map(TaskSplit::Managed).collect(),
            (_, Some(files)) if let Some(shares) = files.scan_splits(conditions, count)? => {
                shares.into_iter().map(TaskSplit::External).collect()
            }
            _ => return Err(SqlError::unsupported("sending this table").into()),
        };
        // Send no filter that calls a function: it would be encoded by name alone, which may clash with DataFusion's.
        let is_plain = |it: &Expr| matches!(it.exists(|part| Ok(matches!(part, Expr::ScalarFunction(_)))), Ok(false));
        let plain = unnormalize_cols(conditions.iter().cloned()).into_iter().filter(is_plain);
        let conditions: Vec<_> = plain.filter_map(|it| Some(it.to_bytes().ok()?.to_vec())).collect();
        let column = Arc::new(Schema::new(vec![Field::new("scan_task", DataType::Utf8, false)]));
        let partitions = shares.into_iter().map(|share| {
            let task = serde_json::to_string(&ScanTask { share, conditions: conditions.clone() })
                .map_err(SqlError::internal)?;
            Ok(vec![RecordBatch::try_new(column.clone(), vec![Arc::new(StringArray::from(vec![task]))])?])
        });
        let tasks = MemorySourceConfig::try_new_exec(&partitions.collect::<Result<Vec<_>>>()?, column.clone(), None)?;
        Ok(TaskScanExec::over(tasks, schema, None))
    }
}

/// The file cache and the threads that a worker's scans use.
#[derive(Debug, Clone)]
pub(crate) struct WorkerReaders {
    pub(crate) cache: FileCache,
    pub(crate) threads: Handle,
}

#[derive(Debug)]
pub(crate) struct TaskScanExec {
    tasks: Arc<dyn ExecutionPlan>,
    readers: Option<WorkerReaders>,
    properties: Arc<PlanProperties>,
}

impl TaskScanExec {
    pub(crate) fn over(
        tasks: Arc<dyn ExecutionPlan>,
        schema: SchemaRef,
        readers: Option<WorkerReaders>,
    ) -> Arc<dyn ExecutionPlan> {
        let partitions = Partitioning::UnknownPartitioning(tasks.output_partitioning().partition_count());
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            partitions,
            tasks.pipeline_behavior(),
            tasks.boundedness(),
        );
        Arc::new(Self { tasks, readers, properties: Arc::new(properties) })
    }
}

impl DisplayAs for TaskScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns: Vec<_> = self.schema().fields().iter().map(|field| field.name().clone()).collect();
        write!(f, "TaskScanExec: projection=[{}]", columns.join(", "))
    }
}

impl ExecutionPlan for TaskScanExec {
    fn name(&self) -> &str {
        "TaskScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.tasks]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::over(children.swap_remove(0), self.schema(), self.readers.clone()))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let WorkerReaders { cache, threads } =
            self.readers.clone().ok_or_else(|| SqlError::internal("only a worker reads scan tasks"))?;
        let (schema, tasks) = (self.schema(), self.tasks.execute(partition, context)?);
        let mut stream = RecordBatchReceiverStreamBuilder::new(schema.clone(), 2);
        let sender = stream.tx();
        let mut emit = move |batch| {
            sender.blocking_send(Ok(batch)).map_err(|_| SqlState::QueryCanceled.error("the scan was abandoned"))
        };
        let read = move || {
            let batches: Vec<_> = Handle::current().block_on(tasks.try_collect())?;
            for text in batches.iter().flat_map(|batch| batch.column(0).as_string::<i32>()).flatten() {
                let ScanTask { share, conditions } = serde_json::from_str(text).map_err(SqlError::internal)?;
                let conditions = conditions
                    .iter()
                    .map(|it| Expr::from_bytes_with_ctx(it, PlanCodec::context()))
                    .collect::<Result<Vec<_>>>()?;
                match share {
                    TaskSplit::Managed(share) => share.read(schema.clone(), &conditions, cache.clone(), &mut emit)?,
                    TaskSplit::External(share) => share.read(schema.clone(), &conditions, &mut emit)?,
                }
            }
            Ok(())
        };
        stream.spawn_blocking_on(read, &threads);
        Ok(paced(stream.build()))
    }
}
