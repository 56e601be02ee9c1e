//! A [`SplitSet`] as a table that DataFusion can scan.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::{Expr, LogicalPlan, TableProviderFilterPushDown, TableScan, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use hopgate_exec::paced;
use parking_lot::Mutex;

use crate::{FieldPaths, Morsels, SplitSet};

/// Below this many rows, one thread reads them all and they keep their order.
const SHARED_FROM: u64 = 200_000;

#[derive(Debug, Clone)]
pub struct ExternalScan {
    pub(crate) split_set: SplitSet,
    schema: SchemaRef,
    paths: FieldPaths,
}

impl ExternalScan {
    pub fn new(split_set: SplitSet, schema: SchemaRef) -> Self {
        Self { split_set, schema, paths: FieldPaths::default() }
    }

    pub fn rows(&self) -> u64 {
        self.split_set.rows()
    }

    /// Tells each external scan in a plan which fields of its ROW columns the plan uses.
    pub fn narrow_all(plan: LogicalPlan) -> hopgate_types::Result<LogicalPlan> {
        let (whole, mut paths) = (plan.clone(), None);
        let narrowed = plan.transform_up_with_subqueries(|node| match node {
            LogicalPlan::TableScan(scan)
                if let Ok(provider) = source_as_provider(&scan.source)
                    && let Some(own) = provider.downcast_ref::<Self>() =>
            {
                let paths = paths.get_or_insert_with(|| FieldPaths::of_plan(&whole)).clone();
                let source = provider_as_source(Arc::new(Self { paths, ..own.clone() }));
                Ok(Transformed::yes(LogicalPlan::TableScan(TableScan { source, ..scan })))
            }
            other => Ok(Transformed::no(other)),
        })?;
        Ok(narrowed.data)
    }
}

#[async_trait]
impl TableProvider for ExternalScan {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        conditions: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let schema =
            projection.map_or(Ok(self.schema.clone()), |columns| self.schema.project(columns).map(Arc::new))?;
        let mut split_set = self.split_set.clone();
        self.split_set.source_snapshot.reader.prune(&mut split_set.splits, conditions)?;
        let threads = if split_set.rows() < SHARED_FROM { 1 } else { session.config().target_partitions() };
        let (equivalences, partitions) =
            (EquivalenceProperties::new(schema.clone()), Partitioning::UnknownPartitioning(threads));
        Ok(Arc::new(ExternalScanExec {
            scan: Arc::new(Self { split_set, schema, paths: self.paths.clone() }),
            conditions: unnormalize_cols(conditions.iter().cloned()).into(),
            morsels: Arc::default(),
            properties: Arc::new(PlanProperties::new(
                equivalences,
                partitions,
                EmissionType::Incremental,
                Boundedness::Bounded,
            )),
        }))
    }
}

/// The physical scan, which can be executed only once. Its partitions take morsels from one shared iterator.
struct ExternalScanExec {
    scan: Arc<ExternalScan>,
    conditions: Arc<[Expr]>,
    morsels: Arc<Mutex<Option<Morsels>>>,
    properties: Arc<PlanProperties>,
}

impl fmt::Debug for ExternalScanExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

fn leaves(field: &Field) -> Vec<String> {
    match field.data_type() {
        DataType::Struct(fields) => {
            fields.iter().flat_map(|it| leaves(it)).map(|leaf| format!("{}.{leaf}", field.name())).collect()
        }
        _ => vec![field.name().clone()],
    }
}

impl DisplayAs for ExternalScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ExternalScan { split_set, schema, paths } = self.scan.as_ref();
        let columns: Vec<_> = paths.prune(schema).fields().iter().flat_map(|field| leaves(field)).collect();
        let what = if split_set.source_snapshot.is_log() {
            "partitions"
        } else if split_set.source_snapshot.capabilities.zipper.is_some() {
            "days"
        } else {
            "files"
        };
        write!(f, "{}: {what}={}, projection=[{}]", self.name(), split_set.splits.len(), columns.join(", "))
    }
}

impl ExecutionPlan for ExternalScanExec {
    fn name(&self) -> &str {
        "ExternalScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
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

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let mut stream = RecordBatchReceiverStreamBuilder::new(self.schema(), 2);
        let (sender, scan, conditions, morsels) =
            (stream.tx(), self.scan.clone(), self.conditions.clone(), self.morsels.clone());
        let next = move || match &mut *morsels.lock() {
            Some(morsels) => Ok(morsels.next()),
            none => scan
                .split_set
                .read(scan.schema.clone(), &scan.paths, &conditions)
                .map(|morsels| none.insert(morsels).next()),
        };
        stream.spawn_blocking(move || {
            while let Some(chunks) = next()? {
                for chunk in chunks {
                    if sender.blocking_send(Ok(chunk?.batch)).is_err() {
                        return Ok(());
                    }
                }
            }
            Ok(())
        });
        Ok(paced(stream.build()))
    }
}
