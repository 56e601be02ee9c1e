//! A projection's base table, managed or external: a snapshot of it, and subsets of its rows.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use hopgate_connectors::{ExternalScan, SourceSnapshot, SplitSet};
use hopgate_tables::{DataFile, FileScan, Table, TableView};
use hopgate_types::time::{Nanos, TimeRanges};

use crate::definition::SliceLayout;

/// What a table holds at one moment.
#[derive(Debug, Clone)]
pub enum BaseSnapshot {
    Managed(TableView),
    External(Arc<SourceSnapshot>),
}

/// Rows to scan: data files of a managed table, or splits of an external table.
#[derive(Debug, Clone)]
pub(crate) enum RowSet {
    Files(Arc<Table>, Vec<Arc<DataFile>>),
    Splits(SplitSet),
}

impl BaseSnapshot {
    pub(crate) fn whole(&self) -> RowSet {
        match self {
            Self::Managed(view) => RowSet::Files(view.table.clone(), view.snapshot.files.clone()),
            Self::External(source_snapshot) => RowSet::Splits(SplitSet::whole(source_snapshot)),
        }
    }

    /// A provider that scans the whole snapshot, with the columns of `schema`.
    pub fn provider(&self, schema: SchemaRef) -> Arc<dyn TableProvider> {
        self.whole().provider(schema)
    }
}

impl RowSet {
    pub(crate) fn is_empty(&self) -> bool {
        match self {
            Self::Files(_, files) => files.is_empty(),
            Self::Splits(split_set) => split_set.splits.is_empty(),
        }
    }

    pub(crate) fn files(&self) -> usize {
        match self {
            Self::Files(_, files) => files.len(),
            Self::Splits(split_set) => split_set.splits.len(),
        }
    }

    pub(crate) fn provider(self, schema: SchemaRef) -> Arc<dyn TableProvider> {
        match self {
            Self::Files(table, files) => Arc::new(FileScan { table, files, schema }),
            Self::Splits(split_set) => Arc::new(ExternalScan::new(split_set, schema)),
        }
    }

    /// Prunes the files or splits known to have no row in `times`, and estimates how many rows remain to be read.
    pub(crate) fn narrow(&mut self, slices: &SliceLayout, times: &TimeRanges) -> u64 {
        match self {
            Self::Files(_, files) if files.is_empty() => 0,
            Self::Files(table, files) => {
                narrow_files(files, &slices.time_column(table).map(|it| it.name).unwrap_or_default(), times)
            }
            Self::Splits(split_set) => {
                split_set.splits.retain(|_| !times.is_empty());
                split_set.rows()
            }
        }
    }

    /// Whether some row may have a time in `times` that is before `valid_from`, from which on the slices line up with
    /// the query's time zone.
    pub(crate) fn is_irregular(&self, slices: &SliceLayout, times: &TimeRanges, valid_from: Nanos) -> bool {
        let early = times.intersect(&TimeRanges::of(-TimeRanges::END..valid_from));
        !early.is_empty() && self.clone().narrow(slices, &early) > 0
    }
}

pub(crate) fn narrow_files(files: &mut Vec<Arc<DataFile>>, time_column: &str, times: &TimeRanges) -> u64 {
    let mut rows = 0;
    files.retain(|file| {
        let wanted = file.rows_within(time_column, times);
        rows += wanted;
        wanted > 0
    });
    rows
}
