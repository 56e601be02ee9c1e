//! Tables whose rows lie outside Hopgate, and the formats that rows come in.
//!
//! An [`External`] table is probed for its [`Head`]: the files that it has now, or the offsets that its
//! partitions have now. Each is a [`Part`]. An [`Extent`] is some of those, and is read in pieces that
//! threads share. A query reads the whole head; a projection remembers which parts it has read.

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
mod print;
mod registry;
mod scan;
mod scan_split;
mod sink;
mod splits;
mod tls;
mod zipper;

pub use change_stream::{ChangeBatch, ChangePosition, ChangeStream};
pub use external::{ExternalTable, Storage};
pub use field_paths::FieldPaths;
pub use lookup::LookupTable;
pub use memo::ConnectorMemo;
pub use scan::ExternalScan;
pub use scan_split::ExternalScanSplit;
pub use sink::{Sink, SinkMode};
pub use splits::{Chunk, Chunks, Morsels, RecordFingerprint, SourceSnapshot, Split, SplitSet, WantedVersion};
