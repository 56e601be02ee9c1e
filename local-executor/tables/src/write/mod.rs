//! The write path: transactions, Parquet files, primary keys and partitions. Start at [`WriteTransaction`].

mod columns;
mod encodings;
mod keys;
pub(crate) mod partitions;
mod prepared;
mod sequences;
mod transaction;
mod writer;

pub(crate) use keys::SEED;
pub use partitions::Partition;
pub use prepared::PreparedCommit;
pub(crate) use sequences::Sequences;
pub(crate) use transaction::StagedWrites;
pub use transaction::WriteTransaction;
pub(crate) use writer::{PartitionWriters, StagedFile};
