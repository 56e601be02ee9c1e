//! A table in a logical plan, before a snapshot of it has been chosen.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::TableReference;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, TableScan, TableSource};
use hopgate_connectors::ExternalScan;
use hopgate_tables::FileScan;
use hopgate_types::Result;
use uuid::Uuid;

use crate::base::RowSet;
use crate::reader::RowSetScan;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UnboundTable {
    pub table: Uuid,
    pub schema: SchemaRef,
    /// Set when the query selects from this projection by name.
    pub via: Option<Uuid>,
    pub traits: Arc<TableTraits>,
}

/// What a table's definition says of the part that it can take in a join.
#[derive(Debug, PartialEq, Eq)]
pub struct TableTraits {
    pub name: String,
    /// Whether its log tells which rows each commit has changed. That of a zipper table does not.
    pub is_managed: bool,
    /// The columns in which no two rows agree. Only a managed table has any.
    pub primary_key: Vec<String>,
    pub has_watermark: bool,
}

impl TableSource for UnboundTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}

impl UnboundTable {
    pub(crate) fn of(plan: &LogicalPlan) -> Option<&Self> {
        match plan {
            LogicalPlan::TableScan(scan) => scan.source.downcast_ref(),
            _ => None,
        }
    }

    pub fn scan(self, name: &str) -> Result<LogicalPlan> {
        Ok(LogicalPlanBuilder::scan(TableReference::bare(name), Arc::new(self), None)?.build()?)
    }

    /// The table of every unbound scan in `plan` and its subqueries.
    pub fn all_in(plan: &LogicalPlan) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        plan.apply_with_subqueries(|node| {
            found.extend(Self::of(node).cloned());
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(found)
    }

    /// The columns of `table` that an optimized plan reads.
    pub fn columns_read(plan: &LogicalPlan, table: Uuid) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        plan.apply_with_subqueries(|node| {
            if let LogicalPlan::TableScan(scan) = node
                && Self::of(node).is_some_and(|it| it.table == table)
            {
                names.extend(scan.projected_schema.fields().iter().map(|it| it.name().clone()));
                names.extend(scan.filters.iter().flat_map(|it| it.column_refs()).map(|it| it.name.clone()));
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(names)
    }

    /// Replaces each unbound table in `plan` by the result of `with`, which must have the same columns.
    pub fn replace_all(plan: LogicalPlan, with: impl Fn(&Self) -> Result<Arc<dyn TableSource>>) -> Result<LogicalPlan> {
        let plan = plan.transform_up_with_subqueries(|node| match (Self::of(&node).map(&with), node) {
            (Some(source), LogicalPlan::TableScan(scan)) => {
                Ok(Transformed::yes(LogicalPlan::TableScan(TableScan { source: source?, ..scan })))
            }
            (_, node) => Ok(Transformed::no(node)),
        })?;
        Ok(plan.data)
    }
}

pub(crate) fn scan(name: &str, rows: RowSet, schema: SchemaRef) -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(rows.provider(schema)), None)?
        .build()?)
}

/// Estimates how many rows an optimized plan reads. A scan of anything but a managed or external table counts as
/// `u64::MAX`.
pub fn estimate_rows(plan: &LogicalPlan) -> u64 {
    let mut rows = 0_u64;
    // The closure never fails.
    let _ = plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            let provider = source_as_provider(&scan.source).ok();
            let files = provider.as_ref().and_then(|provider| provider.downcast_ref::<FileScan>());
            let joined = || Some(provider.as_ref()?.downcast_ref::<RowSetScan>()?.rows.rows());
            let external = || Some(provider.as_ref()?.downcast_ref::<ExternalScan>()?.rows());
            rows = rows.saturating_add(
                files.map(|files| files.rows(&scan.filters)).or_else(external).or_else(joined).unwrap_or(u64::MAX),
            );
        }
        Ok(TreeNodeRecursion::Continue)
    });
    rows
}
