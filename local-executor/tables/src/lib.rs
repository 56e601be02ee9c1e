//! Managed tables: Delta Lake tables on local disk or S3, for users' rows and for projections' slices.
//!
//! Start at [`Table`]. Readers take a [`TableView`], which never changes. Writers fill a [`WriteTransaction`] and
//! commit it; the commit is on disk before any view shows it. [`TableView::commits_after`] tells a projection what has
//! happened since its position, and a [`Pin`] keeps that history from being vacuumed.
//!
//! `log` holds the Delta log and the commit protocol, `scan` the read path and its cache, `write` the write path,
//! `maintenance` compaction and vacuum, and [`io`] file access. [`zipper`] stores daily partitions as a slowly changing
//! dimension of type 2.

mod file;
pub mod io;
mod layout;
mod log;
mod maintenance;
mod scan;
mod table;
mod write;
pub mod zipper;

pub use file::{DataFile, TimeSpans};
pub use layout::{TableLayout, conform};
pub use log::{Commit, Effect, Fence, RemoteLocks, Snapshot, TableLock, TableView, Version};
pub use scan::{
    Batches, FileCache, FileReader, FileScan, NumberedScan, RowGroupRead, RowSelector, ScanSplit, SelectedRows,
    SelectiveRead,
};
pub use table::{CachePolicy, Pin, Table};
pub use write::PreparedCommit;
pub use write::{Partition, WriteTransaction};
