//! Copies the rows of a batch into their windows, a bounded batch at a time.

use std::sync::Arc;

use datafusion::arrow::array::{Array, Int64Array, RecordBatch, TimestampMillisecondArray, UInt32Array};
use datafusion::arrow::compute::take_arrays;
use datafusion::arrow::datatypes::{SchemaRef, TimeUnit};
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use hopgate_types::time::{Grid, Nanos, TimeRanges, raw_values, tick, ticks};

use super::spec::WindowSpec;
use crate::{bytes_of, rows_per_batch};

/// An iterator over the rows of one input batch, each repeated for every window it is in, with the window's bounds.
pub struct WindowCopies {
    schema: SchemaRef,
    spec: WindowSpec,
    ends: Arc<TimeRanges>,
    batch: RecordBatch,
    times: Int64Array,
    unit: TimeUnit,
    row: usize,
    /// The next end of `row`'s windows, if the last batch filled up among them.
    resume_at: Option<Nanos>,
}

impl WindowCopies {
    /// Only the windows with these `ends` are made.
    pub fn new(
        batch: RecordBatch,
        time: &dyn PhysicalExpr,
        spec: WindowSpec,
        ends: Arc<TimeRanges>,
        schema: SchemaRef,
    ) -> Result<Self> {
        let (times, unit) = raw_values(&time.evaluate(&batch)?.into_array(batch.num_rows())?)?;
        Ok(Self { schema, spec, ends, batch, times, unit, row: 0, resume_at: None })
    }

    fn fill(&mut self) -> Result<RecordBatch> {
        let (mut rows, mut starts, mut ends) = (Vec::new(), Vec::new(), Vec::new());
        // Neighbouring rows are mostly in one slice, and so in the same windows.
        let mut previous: Option<(std::ops::Range<Nanos>, std::ops::Range<usize>)> = None;
        let (grid, most) = (self.spec.grid(), rows_per_batch(bytes_of(&self.batch) / self.times.len()));
        'rows: while self.row < self.times.len() && rows.len() < most {
            let time = Nanos::from(self.times.value(self.row)) * tick(self.unit);
            let first = rows.len();
            match &previous {
                _ if self.times.is_null(self.row) => {}
                Some((slice, made)) if slice.contains(&time) => {
                    starts.extend_from_within(made.clone());
                    ends.extend_from_within(made.clone());
                    rows.resize(starts.len(), self.row as u32);
                }
                _ => {
                    let holding = self.spec.ends_holding(time);
                    let resumed = self.resume_at.take();
                    for wanted in self.ends.ranges() {
                        let mut end = resumed.unwrap_or(holding.start);
                        if end < wanted.start {
                            end = Grid::new(self.spec.stride(), end).ceil(wanted.start);
                        }
                        while end < holding.end.min(wanted.end) {
                            if rows.len() - first >= most {
                                self.resume_at = Some(end);
                                break 'rows;
                            }
                            rows.push(self.row as u32);
                            starts.push(ticks(self.spec.start_of(end), TimeUnit::Millisecond)?);
                            ends.push(ticks(end, TimeUnit::Millisecond)?);
                            end += self.spec.stride();
                        }
                    }
                    previous = resumed
                        .is_none()
                        .then(|| (grid.floor(time)..grid.floor(time) + grid.width(), first..rows.len()));
                }
            }
            self.row += 1;
        }
        let mut columns = take_arrays(self.batch.columns(), &UInt32Array::from(rows), None)?;
        columns.extend([starts, ends].map(|bounds| Arc::new(TimestampMillisecondArray::from(bounds)) as _));
        Ok(RecordBatch::try_new(self.schema.clone(), columns)?)
    }
}

impl Iterator for WindowCopies {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        (self.row < self.times.len()).then(|| self.fill().inspect_err(|_| self.row = usize::MAX))
    }
}
