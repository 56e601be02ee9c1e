//! FOR SYSTEM_TIME AS OF, and a zipper table's `$history`. Both are planned as scans of files, so that no projection
//! matches them as if they were the current table.

use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use hopgate_manager::CatalogObject;
use hopgate_sql::Settings;
use hopgate_tables::FileScan;
use hopgate_types::time::Nanos;
use hopgate_types::{Result, SqlError, SqlState, in_zone};
use uuid::Uuid;

use crate::catalog::{OpenCatalog, name_of};

/// The suffix that turns a zipper table's name into that of its history.
pub(crate) const HISTORY: &str = "$history";

fn scan(name: &str, files: FileScan) -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(Arc::new(files)), None)?.build()?)
}

impl OpenCatalog {
    pub(crate) fn table_at(&self, object: &CatalogObject, time: Nanos, settings: &Settings) -> Result<LogicalPlan> {
        let (name, open) = (name_of(object), self.named_table(&name_of(object))?.1);
        let Some(table) = open.managed().filter(|_| !open.is_zipper()).cloned() else {
            return Err(SqlError::unsupported(
                "FOR SYSTEM_TIME AS OF a time on a zipper table or one with a connector",
            ));
        };
        table.refresh_blocking()?;
        let files = table.files_at(time).map_err(|error| error.within(format_args!("table \"{name}\"")))?;
        let schema = in_zone(&open.schema, &settings.zone);
        open.definition.plan(scan(&object.name, FileScan { table, files, schema })?, settings)
    }

    pub(crate) fn history_of(&self, object: &CatalogObject, settings: &Settings) -> Result<LogicalPlan> {
        let (name, open) = (name_of(object), self.named_table(&name_of(object))?.1);
        let Some(table) = open.managed().filter(|_| open.is_zipper()).cloned() else {
            return Err(
                SqlState::WrongObjectType.error(format!("\"{name}\" is no zipper table, so it has no {HISTORY}"))
            );
        };
        table.refresh_blocking()?;
        let (files, schema) = (table.snapshot().files.clone(), in_zone(table.layout().schema(), &settings.zone));
        scan(&format!("{}{HISTORY}", object.name), FileScan { table, files, schema })
    }

    /// The tables that a plan reads through FOR SYSTEM_TIME AS OF or `$history`.
    pub(crate) fn pasts_in(&self, plan: &LogicalPlan) -> Result<Vec<Uuid>> {
        let mut found = Vec::new();
        plan.apply_with_subqueries(|node| {
            if let LogicalPlan::TableScan(scan) = node
                && let Ok(provider) = source_as_provider(&scan.source)
                && let Some(FileScan { table, .. }) = provider.downcast_ref()
            {
                found.extend(self.id_of(table));
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(found)
    }
}
