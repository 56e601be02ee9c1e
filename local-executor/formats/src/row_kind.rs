//! What a row of a changelog means.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowKind {
    Insert,
    /// The old row of an update. `After` is the new row.
    Before,
    After,
    Delete,
}

impl RowKind {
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
