//! Managed tables: Delta Lake tables on local disk or S3, for users' rows and for projections' slices.
//!
//! Readers take a [`View`], which never changes. Writers fill a [`Draft`] and commit it; the
//! commit is on disk before any view shows it. [`View::commits_after`] tells a projection what
//! has happened since its position, and a [`Pin`] keeps that history from being vacuumed.

mod cache;
mod committer;
mod consignment;
mod deletions;
mod draft;
mod dropping;
mod file;
mod footer;
mod index;
mod kernel;
mod keys;
mod layout;
mod log;
mod maintenance;
mod numbered;
mod partitions;
mod past;
mod pruning;
mod reading;
mod recovery;
mod scan;
mod sharing;
mod snapshot;
mod soundness;
mod storage;
mod table;
mod writer;
pub mod zipper;

pub use cache::FileCache;
pub use consignment::Consignment;
pub use draft::Draft;
pub use file::{DataFile, Spans};
pub use layout::{Layout, conform};
pub use numbered::NumberedScan;
pub use partitions::Partition;
pub use reading::{Batches, Piece, Reading};
pub use scan::FileScan;
pub use sharing::{Fence, TableLock, Turns};
pub use snapshot::{Commit, Effect, Snapshot, Version, View};
pub use soundness::checksum;
pub use storage::{Input, Location, Object, Output, make_private};
pub use table::{Pin, Residence, Table};
