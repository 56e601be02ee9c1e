//! Prunes row groups and pages of a Parquet file by their statistics.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::datasource::physical_plan::ParquetFileMetrics;
use datafusion::datasource::physical_plan::parquet::{
    PagePruningAccessPlanFilter, ParquetAccessPlan, RowGroupAccessPlanFilter,
};
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, ident};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder};
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use hopgate_exec::compile;

use super::WantedTimes;
use super::footer::Footer;

/// A predicate on the stored columns, made of the wanted times and of the conditions whose columns are stored in the
/// types that they are read in.
pub(crate) fn on_stored(
    schema: &Schema,
    stored: &SchemaRef,
    conditions: &[Expr],
    wanted: &WantedTimes,
) -> Option<Arc<dyn PhysicalExpr>> {
    let is_stored_as_is = |name: &str| {
        let fields = stored.fields().find(name).zip(schema.fields().find(name));
        fields.is_some_and(|((_, stored), (_, read))| stored.data_type() == read.data_type())
    };
    let plain = conditions.iter().filter(|it| it.column_refs().iter().all(|column| is_stored_as_is(&column.name)));
    let ranges = wanted.iter().filter_map(|(time_column, times)| {
        Some(
            times
                .clone()
                .coarsened(8)
                .condition(&ident(time_column), stored.field_with_name(time_column).ok()?.data_type()),
        )
    });
    let condition = conjunction(unnormalize_cols(plain.cloned()).into_iter().chain(ranges))?;
    compile(&condition, &DFSchema::try_from(stored.clone()).ok()?).ok()
}

#[derive(Debug)]
pub(crate) struct Pruning {
    /// The file schema that the filters were built for. DataFusion binds columns by index, so they fit no other.
    stored: SchemaRef,
    filters: Option<(Arc<PruningPredicate>, PagePruningAccessPlanFilter)>,
}

impl Pruning {
    pub(crate) fn new(schema: &Schema, footer: &Footer, conditions: &[Expr], wanted: &WantedTimes) -> Self {
        let stored = footer.parquet.schema().clone();
        let filters = on_stored(schema, &stored, conditions, wanted).and_then(|condition| {
            let row_groups =
                PruningPredicateBuilder::new().with_file_schema(stored.clone()).build(condition.clone())?;
            Some((row_groups, PagePruningAccessPlanFilter::new(&condition, stored.clone())))
        });
        Self { stored, filters }
    }

    pub(crate) fn fits(&self, footer: &Footer) -> bool {
        self.stored == *footer.parquet.schema()
    }

    /// Which rows of these row groups have to be read.
    pub(crate) fn access(&self, footer: &Footer, row_groups: impl Iterator<Item = usize>) -> ParquetAccessPlan {
        let mut access = ParquetAccessPlan::new_none(footer.times.len());
        row_groups.for_each(|row_group| access.scan(row_group));
        let Some((row_groups, pages)) = &self.filters else { return access };
        let (file, unread) = (&footer.parquet, ParquetFileMetrics::new(0, "", &ExecutionPlanMetricsSet::new()));
        let mut filter = RowGroupAccessPlanFilter::new(access);
        filter.prune_by_statistics(
            file.schema(),
            file.parquet_schema(),
            file.metadata().row_groups(),
            row_groups,
            &unread,
        );
        pages.prune_plan_with_page_index(filter.build(), file.schema(), file.parquet_schema(), file.metadata(), &unread)
    }
}
