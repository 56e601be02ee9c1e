//! The two kinds of table that a projection can be on, and some of the rows of either.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use hopgate_connectors::{Extent, ExternalScan, Head};
use hopgate_tables::{DataFile, FileScan, Table, View};
use hopgate_types::time::{Nanos, TimeRanges};

use crate::slices::Slices;

/// What a table holds at one moment.
#[derive(Debug, Clone)]
pub enum Base {
    Managed(View),
    External(Arc<Head>),
}

#[derive(Debug, Clone)]
pub(crate) enum Portion {
    Files(Arc<Table>, Vec<Arc<DataFile>>),
    Extent(Extent),
}

impl Base {
    pub(crate) fn whole(&self) -> Portion {
        match self {
            Self::Managed(view) => Portion::Files(view.table.clone(), view.snapshot.files.clone()),
            Self::External(head) => Portion::Extent(Extent::whole(head)),
        }
    }

    /// All of its rows, with the columns of `schema`.
    pub fn provider(&self, schema: SchemaRef) -> Arc<dyn TableProvider> {
        self.whole().provider(schema)
    }
}

impl Portion {
    pub(crate) fn is_empty(&self) -> bool {
        match self {
            Self::Files(_, files) => files.is_empty(),
            Self::Extent(extent) => extent.parts.is_empty(),
        }
    }

    pub(crate) fn files(&self) -> usize {
        match self {
            Self::Files(_, files) => files.len(),
            Self::Extent(extent) => extent.parts.len(),
        }
    }

    pub(crate) fn provider(self, schema: SchemaRef) -> Arc<dyn TableProvider> {
        match self {
            Self::Files(table, files) => Arc::new(FileScan { table, files, schema }),
            Self::Extent(extent) => Arc::new(ExternalScan::new(extent, schema)),
        }
    }

    /// Leaves out what is known to have no row of these times, and gives about how many rows are then read.
    pub(crate) fn narrow(&mut self, slices: &Slices, times: &TimeRanges) -> u64 {
        match self {
            Self::Files(_, files) if files.is_empty() => 0,
            Self::Files(table, files) => {
                narrow_files(files, &slices.clock(table).map(|it| it.name).unwrap_or_default(), times)
            }
            Self::Extent(extent) => {
                extent.parts.retain(|_| !times.is_empty());
                extent.rows()
            }
        }
    }

    /// Whether some rows may have one of `times` that is before the slices begin to fit a zone.
    pub(crate) fn is_irregular(&self, slices: &Slices, times: &TimeRanges, valid_from: Nanos) -> bool {
        let early = times.intersect(&TimeRanges::of(-TimeRanges::END..valid_from));
        !early.is_empty() && self.clone().narrow(slices, &early) > 0
    }
}

pub(crate) fn narrow_files(files: &mut Vec<Arc<DataFile>>, clock: &str, times: &TimeRanges) -> u64 {
    let mut rows = 0;
    files.retain(|file| {
        let wanted = file.rows_within(clock, times);
        rows += wanted;
        wanted > 0
    });
    rows
}
