//! A projection's base table, managed or external: a snapshot of it, and sets of rows to read.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use hopgate_connectors::{ExternalScan, SourceSnapshot, SplitSet};
use hopgate_tables::{DataFile, FileScan, RowSelector, Table, TableView};
use hopgate_types::time::{Nanos, TimeRanges};

use crate::definition::SliceLayout;
use crate::join::{JoinSide, StarJoin};
use crate::reader::RowSetScan;

/// What a table holds at one moment.
#[derive(Debug, Clone)]
pub enum BaseSnapshot {
    Managed(TableView),
    External(Arc<SourceSnapshot>),
}

/// Rows to scan.
#[derive(Debug, Clone)]
pub(crate) enum RowSet {
    /// Data files of a managed table.
    Files(Arc<Table>, Vec<Arc<DataFile>>),
    /// Splits of an external table.
    Splits(SplitSet),
    Batches(Vec<RecordBatch>),
    Joined(Box<JoinedRows>),
}

/// Facts with their dimensions.
#[derive(Debug, Clone)]
pub(crate) struct JoinedRows {
    pub(crate) facts: RowSet,
    pub(crate) join: Arc<StarJoin>,
    /// Each fact is joined with each of these.
    pub(crate) sides: Vec<JoinSide>,
    /// If set, only the facts that it chooses count.
    pub(crate) selector: Option<Arc<dyn RowSelector>>,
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
    /// These facts with their dimensions, if the projection has any.
    pub(crate) fn joined(self, join: &Arc<StarJoin>, side: &JoinSide) -> Self {
        if join.dimensions.is_empty() {
            return self;
        }
        Self::Joined(Box::new(JoinedRows {
            facts: self,
            join: join.clone(),
            sides: vec![side.clone()],
            selector: None,
        }))
    }

    /// The rows before any join.
    pub(crate) fn facts(self) -> Self {
        if let Self::Joined(joined) = self { joined.facts } else { self }
    }

    /// About how many rows it has, before any join.
    pub(crate) fn rows(&self) -> u64 {
        match self {
            Self::Files(_, files) => files.iter().map(|file| file.rows).sum(),
            Self::Splits(split_set) => split_set.rows(),
            Self::Batches(batches) => batches.iter().map(|it| it.num_rows() as u64).sum(),
            Self::Joined(joined) => joined.facts.rows(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        match self {
            Self::Files(_, files) => files.is_empty(),
            Self::Splits(split_set) => split_set.splits.is_empty(),
            Self::Batches(batches) => batches.is_empty(),
            Self::Joined(joined) => joined.facts.is_empty(),
        }
    }

    pub(crate) fn files(&self) -> usize {
        match self {
            Self::Files(_, files) => files.len(),
            Self::Splits(split_set) => split_set.splits.len(),
            Self::Batches(_) => 0,
            Self::Joined(joined) => joined.facts.files(),
        }
    }

    pub(crate) fn provider(self, schema: SchemaRef) -> Arc<dyn TableProvider> {
        match self {
            Self::Files(table, files) => Arc::new(FileScan { table, files, schema }),
            Self::Splits(split_set) => Arc::new(ExternalScan::new(split_set, schema)),
            rows => Arc::new(RowSetScan { rows, schema }),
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
            Self::Batches(_) => self.rows(),
            Self::Joined(joined) => joined.facts.narrow(slices, times),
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
