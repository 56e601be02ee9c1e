//! External tables, whose rows lie outside Hopgate, and the connectors that read and write them.
//!
//! Start at [`ExternalTable`]. Probing one gives a [`SourceSnapshot`]: its current files, or the current offsets of its
//! partitions. Each is a [`Split`]. A [`SplitSet`] is some of those splits, and is read in [`Morsels`] that threads
//! share. A query reads the whole snapshot; a projection remembers which splits it has read.
//!
//! A database's log is read as a [`ChangeStream`] instead, and rows are written through a [`Sink`]. The trait that each
//! connector implements is in `connector`, and `registry` lists the connectors by name.

// The Hudi library's futures are nested more deeply than the default allows.
#![recursion_limit = "256"]

mod change_stream;
mod columns;
mod connector;
mod datagen;
mod delta;
mod external;
mod field_paths;
mod files;
#[cfg(feature = "hudi")]
mod hudi;
mod jdbc;
mod kafka;
mod lookup;
mod memo;
mod mysql;
mod mysql_cdc;
mod postgres;
mod postgres_cdc;
mod print;
mod registry;
mod scan;
mod scan_split;
mod sink;
mod splits;
mod tls;
mod tuning;
mod zipper;

pub use change_stream::{ChangeBatch, ChangePosition, ChangeStream, FollowRequest};
pub use external::{ExternalTable, Storage};
pub use field_paths::FieldPaths;
pub use lookup::LookupTable;
pub use memo::ConnectorMemo;
pub use scan::ExternalScan;
pub use scan_split::ExternalScanSplit;
pub use sink::{Sink, SinkMode};
pub use splits::{Chunk, Chunks, Morsels, RecordFingerprint, SourceSnapshot, Split, SplitSet, WantedVersion};
