//! Records in the source progress each chunk that upkeep reads, with the slices that its rows fall in.

use std::sync::Arc;

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::arrow::compute::max;
use datafusion::common::DFSchema;
use hopgate_connectors::Chunk;

use hopgate_types::Result;
use hopgate_types::time::{Grid, Nanos, TimeRanges, now, raw_values, tick};
use parking_lot::Mutex;

use super::source_progress::{MOST_RANGES, SourceProgress};
use crate::definition::SliceLayout;
use crate::join::PortableExprs;

pub(crate) struct ProgressTracker {
    source_progress: Arc<Mutex<SourceProgress>>,
    /// `None` if a chunk's own columns do not tell its slices.
    cut: Option<(PortableExprs, Grid)>,
}

impl ProgressTracker {
    /// Creates a tracker for slices that are computed from the columns of `schema`.
    pub(crate) fn new(
        source_progress: Arc<Mutex<SourceProgress>>,
        slices: &SliceLayout,
        schema: &DFSchema,
    ) -> Result<Self> {
        let cut = slices
            .fact_time()
            .map(|cut| PortableExprs::new(std::slice::from_ref(&cut.time), schema).map(|time| (time, cut.grid)));
        Ok(Self { source_progress, cut: cut.transpose()? })
    }

    pub(crate) fn note(&self, chunk: &Chunk) {
        let (times, newest) = match &self.cut {
            _ if chunk.batch.num_rows() == 0 => (TimeRanges::none(), None),
            // The time expression may fail on a row that the projection's filter drops, so an error counts as all
            // times. If it fails on any other row, slicing reports the error.
            Some((time, grid)) if let Ok(found) = cells(time, *grid, &chunk.batch) => found,
            _ => (TimeRanges::all(), None),
        };
        self.source_progress.lock().note(chunk, times, newest, now());
    }
}

/// The cells of the grid that the rows are in, and their latest time.
fn cells(time: &PortableExprs, grid: Grid, rows: &RecordBatch) -> Result<(TimeRanges, Option<Nanos>)> {
    let (values, unit) = raw_values(&time.evaluate(rows)?[0])?;
    let (mut cells, mut last, tick) = (Vec::new(), 0..0, tick(unit));
    for time in values.iter().flatten().map(|value| Nanos::from(value) * tick) {
        if !last.contains(&time) {
            last = grid.floor(time)..grid.ceil(time + 1);
            cells.push(last.clone());
        }
    }
    let cells = cells.into_iter().collect::<TimeRanges>().coarsened(MOST_RANGES);
    Ok((cells.with_null(values.null_count() > 0), max(&values).map(|value| Nanos::from(value) * tick)))
}
