//! The write path: transactions, Parquet files, primary keys and partitions. Start at [`WriteTransaction`].

mod encodings;
mod keys;
pub(crate) mod partitions;
mod transaction;
mod writer;

pub(crate) use keys::SEED;
pub use partitions::Partition;
pub(crate) use transaction::StagedWrites;
pub use transaction::WriteTransaction;
pub(crate) use writer::{PartitionWriters, StagedFile};
