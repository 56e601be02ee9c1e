//! What it takes to write to a table with a connector.

use datafusion::arrow::array::RecordBatch;
use hopgate_types::Result;

/// What a row of a changelog means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Insert,
    /// The two halves of an update.
    Before,
    After,
    Delete,
}

impl Change {
    pub fn adds(self) -> bool {
        matches!(self, Self::Insert | Self::After)
    }

    /// As Flink prints it.
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Insert => "+I",
            Self::Before => "-U",
            Self::After => "+U",
            Self::Delete => "-D",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Takes {
    Inserts,
    /// The last row for each PRIMARY KEY, or its deletion.
    Upserts,
    /// Any changelog, and promises nothing about it.
    Changes,
}

/// All of it blocks.
pub trait Sink: Send {
    /// Columns are found by name. With no changes, all rows are inserts.
    fn write(&mut self, batch: &RecordBatch, changes: Option<&[Change]>) -> Result<()>;

    /// Afterwards the rows are as durable as the connector can make them.
    fn commit(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
