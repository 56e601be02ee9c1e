//! Tables whose rows lie outside Hopgate, and the formats that rows come in.
//!
//! An [`External`] table is probed for its [`Head`]: the files that it has now, or the offsets that its
//! partitions have now. Each is a [`Part`]. An [`Extent`] is some of those, and is read in pieces that
//! threads share. A query reads the whole head; a projection remembers which parts it has read.

// The Hudi library's futures are nested more deeply than the default allows.
#![recursion_limit = "256"]

mod columns;
mod consignment;
mod copy;
mod datagen;
mod days;
mod delta;
mod dimension;
mod extent;
mod external;
mod files;
mod formats;
#[cfg(feature = "hudi")]
mod hudi;
mod jdbc;
mod kafka;
mod memo;
mod mysql;
mod mysql_cdc;
mod options;
mod paths;
mod print;
mod scan;
mod sink;
mod tls;

pub use consignment::Consignment;
pub use copy::RowDecoder;
pub use dimension::Dimension;
pub use extent::{Chunk, Chunks, Extent, Head, Part, Pieces, Seal, Wanted};
pub use external::{External, Storage};
pub use memo::Memo;
pub use mysql_cdc::{Changed, LogFeed, LogPosition};
pub use paths::Paths;
pub use scan::ExternalScan;
pub use sink::{Change, Sink, Takes};

/// The option that makes a table external.
pub const CONNECTOR: &str = "connector";
