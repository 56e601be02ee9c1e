//! Some of a table's files, for a process that does not have the table open.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use hopgate_exec::{Emit, apart};
use hopgate_types::{ResolvedTable, Result, SqlState};
use serde::{Deserialize, Serialize};

use crate::{Extent, External, ExternalScan, Paths};

#[derive(Debug, Serialize, Deserialize)]
pub struct Consignment {
    table: Arc<ResolvedTable>,
    /// The stamp of each key.
    parts: HashMap<Arc<str>, Arc<str>>,
}

impl ExternalScan {
    /// Divides the files that may meet the conditions into so many shares, if others can read them.
    pub fn consign(&self, conditions: &[Expr], shares: usize) -> Result<Option<Vec<Consignment>>> {
        let Extent { head, mut parts } = self.extent.clone();
        let Some(table) = &head.traits.portable else { return Ok(None) };
        head.reader.prune(&mut parts, conditions)?;
        parts.sort_by_key(|part| std::cmp::Reverse(part.rows()));
        let share = |share| {
            let parts = parts.iter().skip(share).step_by(shares).map(|part| (part.key.clone(), part.stamp.clone()));
            Consignment { table: table.clone(), parts: parts.collect() }
        };
        Ok(Some((0..shares).map(share).collect()))
    }
}

impl Consignment {
    /// It blocks.
    pub fn read(mut self, schema: SchemaRef, conditions: &[Expr], emit: Emit<'_>) -> Result<()> {
        if self.parts.is_empty() {
            return Ok(());
        }
        let head = apart(External::new(&self.table)?.head())?;
        let same = head.parts.iter().filter(|part| self.parts.get(&part.key) == Some(&part.stamp)).cloned();
        let extent = Extent::new(&head, same);
        extent.parts.iter().for_each(|part| _ = self.parts.remove(&part.key));
        if let Some(key) = self.parts.keys().next() {
            return Err(
                SqlState::IoError.error(format!("the file {key} has changed, or this machine does not have it"))
            );
        }
        extent.read(schema, &Paths::default(), conditions)?.flatten().try_for_each(|chunk| emit(chunk?.batch))
    }
}
