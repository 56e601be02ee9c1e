//! Tables whose rows lie outside Hopgate, and the formats that rows come in.
//!
//! An [`External`] table is probed for its [`Head`]: the files that it has now, or the offsets that its
//! partitions have now. Each is a [`Part`]. An [`Extent`] is some of those, and is read in pieces that
//! threads share. A query reads the whole head; a projection remembers which parts it has read.

mod columns;
mod copy;
mod delta;
mod extent;
mod external;
mod files;
mod formats;
mod kafka;
mod options;
mod paths;
mod scan;

pub use copy::RowDecoder;
pub use extent::{Chunk, Chunks, Extent, Head, Part, Pieces, Seal};
pub use external::External;
pub use files::FileSink;
pub use paths::Paths;
pub use scan::ExternalScan;

/// The option that makes a table external.
pub const CONNECTOR: &str = "connector";
