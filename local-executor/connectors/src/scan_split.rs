//! Scan splits of an external table: some of its files, for a process that does not have the table open.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use hopgate_exec::{EmitBatch, block_in_place};
use hopgate_types::{ResolvedTable, Result, SqlState};
use serde::{Deserialize, Serialize};

use crate::{ExternalScan, ExternalTable, FieldPaths, SplitSet};

#[derive(Debug, Serialize, Deserialize)]
pub struct ExternalScanSplit {
    table: Arc<ResolvedTable>,
    /// The stamp of each key.
    splits: HashMap<Arc<str>, Arc<str>>,
}

impl ExternalScan {
    /// Divides the files that may meet the conditions into `shares` splits. `None` if other processes cannot read them.
    pub fn scan_splits(&self, conditions: &[Expr], shares: usize) -> Result<Option<Vec<ExternalScanSplit>>> {
        let SplitSet { source_snapshot, mut splits } = self.split_set.clone();
        let Some(table) = &source_snapshot.capabilities.portable else { return Ok(None) };
        source_snapshot.reader.prune(&mut splits, conditions)?;
        splits.sort_by_key(|split| std::cmp::Reverse(split.rows()));
        let share = |share| {
            let splits =
                splits.iter().skip(share).step_by(shares).map(|split| (split.key.clone(), split.stamp.clone()));
            ExternalScanSplit { table: table.clone(), splits: splits.collect() }
        };
        Ok(Some((0..shares).map(share).collect()))
    }
}

impl ExternalScanSplit {
    /// Reads the files and passes their rows to `emit`. Fails if one has changed or is missing here. It blocks.
    pub fn read(mut self, schema: SchemaRef, conditions: &[Expr], emit: EmitBatch<'_>) -> Result<()> {
        if self.splits.is_empty() {
            return Ok(());
        }
        let source_snapshot = block_in_place(ExternalTable::new(&self.table)?.source_snapshot())?;
        let same =
            source_snapshot.splits.iter().filter(|split| self.splits.get(&split.key) == Some(&split.stamp)).cloned();
        let split_set = SplitSet::new(&source_snapshot, same);
        split_set.splits.iter().for_each(|split| _ = self.splits.remove(&split.key));
        if let Some(key) = self.splits.keys().next() {
            return Err(
                SqlState::IoError.error(format!("the file {key} has changed, or this machine does not have it"))
            );
        }
        split_set.read(schema, &FieldPaths::default(), conditions)?.flatten().try_for_each(|chunk| emit(chunk?.batch))
    }
}
