//! An optimized plan whose parameters and inputs are left open. It runs what a pipeline cannot: joins, unions,
//! subqueries, grouping sets and OVER.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, TableProviderFilterPushDown, TableSource, ident,
};
use futures::TryStreamExt;
use hopgate_connectors::ExternalScan;
use hopgate_exec::pipeline::bind_plan;
use hopgate_exec::{block_in_place, bytes_of};
use hopgate_sql::{optimize, reuse_functions};
use hopgate_types::{Result, SqlError};
use uuid::Uuid;

use super::{CompiledRun, SlicedBatches, has_node};
use crate::base::RowSet;
use crate::{UnboundTable, estimate_rows};

/// A larger result is left to the general plan, which streams it.
const MOST_BYTES: usize = 64 << 20;

#[derive(Debug, Clone, Copy)]
pub(super) enum OpenInput {
    Table(Uuid),
    /// The result of the compiled aggregate with this index.
    Aggregate(usize),
    /// The slices that the plan merges.
    Slices,
}

#[derive(Debug)]
struct OpenSource {
    input: OpenInput,
    schema: SchemaRef,
}

impl TableSource for OpenSource {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> datafusion::error::Result<Vec<TableProviderFilterPushDown>> {
        let support = match self.input {
            OpenInput::Table(_) => TableProviderFilterPushDown::Inexact,
            _ => TableProviderFilterPushDown::Unsupported,
        };
        Ok(vec![support; filters.len()])
    }
}

impl OpenInput {
    /// A plan that stands for the input, and has the columns of `schema`.
    pub(super) fn stand_in(self, schema: &DFSchema) -> Result<LogicalPlan> {
        let name = |place: usize| format!("input_{}", place + 1);
        let fields =
            schema.fields().iter().enumerate().map(|(place, it)| Field::new(name(place), it.data_type().clone(), true));
        let source = OpenSource { input: self, schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())) };
        let columns = schema.iter().enumerate();
        let columns =
            columns.map(|(place, (qualifier, it))| ident(name(place)).alias_qualified(qualifier.cloned(), it.name()));
        Ok(LogicalPlanBuilder::scan("input", Arc::new(source), None)?.project(columns)?.build()?)
    }
}

#[derive(Debug)]
pub(super) struct OpenPlan {
    plan: LogicalPlan,
    pub(super) reads_table: bool,
    /// Set once a result has not fitted in memory.
    is_outgrown: AtomicBool,
}

impl OpenPlan {
    pub(super) fn new(analyzed: LogicalPlan) -> Result<Self> {
        let reads_table = !UnboundTable::all_in(&analyzed)?.is_empty();
        let plan = UnboundTable::replace_all(analyzed, |it| {
            Ok(Arc::new(OpenSource { input: OpenInput::Table(it.table), schema: it.schema.clone() }))
        })?;
        let plan = optimize(plan)?;
        // Such a node keeps the rows of one statement.
        let keeps_rows =
            |node: &LogicalPlan| matches!(node, LogicalPlan::Extension(it) if it.node.name() == "Materialize");
        if has_node(&plan, keeps_rows)? {
            return Err(SqlError::unsupported("caching a plan that materializes rows"));
        }
        Ok(Self { plan, reads_table, is_outgrown: AtomicBool::new(false) })
    }

    fn bound(&self, run: &CompiledRun<'_>, slices: &[RecordBatch], values: &[ScalarValue]) -> Result<LogicalPlan> {
        let provider = |OpenSource { input, schema }: &OpenSource| -> Result<_> {
            let batches = match input {
                OpenInput::Table(table) => return Ok(run.table(*table)?.base.provider(schema.clone())),
                OpenInput::Aggregate(index) => &run.results[*index].0[..],
                OpenInput::Slices => slices,
            };
            let renamed = batches.iter().map(|it| {
                let rows = RecordBatchOptions::new().with_row_count(Some(it.num_rows()));
                RecordBatch::try_new_with_options(schema.clone(), it.columns().to_vec(), &rows)
            });
            Ok(RowSet::Batches(renamed.collect::<Result<_, _>>()?).provider(schema.clone()))
        };
        let plan = bind_plan(self.plan.clone(), values)?.transform_up_with_subqueries(|mut node| {
            if let LogicalPlan::TableScan(scan) = &mut node
                && let Some(source) = scan.source.downcast_ref()
            {
                scan.source = provider_as_source(provider(source)?);
            }
            Ok(Transformed::yes(node))
        })?;
        reuse_functions(ExternalScan::narrow_all(plan.data)?, run.settings)
    }

    /// Returns `None` if the result is too large, or has been before.
    pub(super) async fn run(
        &self,
        run: &CompiledRun<'_>,
        slices: &[RecordBatch],
        values: &[ScalarValue],
    ) -> Result<Option<SlicedBatches>> {
        if self.is_outgrown.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let plan = self.bound(run, slices, values)?;
        let preparing = run.runtime.prepare_optimized(plan, estimate_rows);
        // To plan a scan may read the footers of files.
        let executable = if self.reads_table { block_in_place(preparing) } else { preparing.await }?;
        let (mut batches, mut result, mut bytes) = (executable.run()?, Vec::new(), 0);
        while let Some(batch) = batches.try_next().await? {
            bytes += bytes_of(&batch);
            result.push(batch);
            if bytes > MOST_BYTES.min(run.runtime.share()) {
                self.is_outgrown.store(true, Ordering::Relaxed);
                return Ok(None);
            }
        }
        let budget = run.runtime.budget().holding(&result)?;
        Ok(Some((result, budget)))
    }
}
