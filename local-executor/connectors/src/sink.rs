//! The [`Sink`] trait, by which rows are written to an external table.

use datafusion::arrow::array::RecordBatch;
use hopgate_formats::RowKind;
use hopgate_types::Result;

/// Which changes a sink accepts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SinkMode {
    Inserts,
    /// The last row for each PRIMARY KEY, or its deletion.
    Upserts,
    /// Any changelog, in its order.
    Changes,
    /// Any changelog, with no promise: rows are written at once, and again after a restart.
    Unchecked,
}

/// Writes one commit's rows to an external table. Its methods block.
pub trait Sink: Send {
    /// Writes rows, whose columns are found by name. If `changes` is `None`, all rows are inserts.
    fn write(&mut self, batch: &RecordBatch, changes: Option<&[RowKind]>) -> Result<()>;

    /// Afterwards the rows are as durable as the connector can make them.
    fn commit(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
