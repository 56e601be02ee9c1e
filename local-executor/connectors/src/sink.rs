//! What it takes to write to a table with a connector.

use datafusion::arrow::array::RecordBatch;
use hopgate_formats::RowKind;
use hopgate_types::Result;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SinkMode {
    Inserts,
    /// The last row for each PRIMARY KEY, or its deletion.
    Upserts,
    /// Any changelog, and promises nothing about it.
    Changes,
}

/// All of it blocks.
pub trait Sink: Send {
    /// Columns are found by name. With no changes, all rows are inserts.
    fn write(&mut self, batch: &RecordBatch, changes: Option<&[RowKind]>) -> Result<()>;

    /// Afterwards the rows are as durable as the connector can make them.
    fn commit(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
