//! Scans that produce slices: a table's rows are aggregated into slices, and stored slices are read as they are.
//!
//! A [`ScanPlan`] is compiled once, a [`BoundScan`] adds one statement's rows and values, and a [`MorselQueue`] shares
//! the work among threads.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::{DFSchema, ScalarValue, TableReference};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, LogicalPlan};
use hopgate_connectors::FieldPaths;
use hopgate_exec::pipeline::{ExecutionBudget, Pipeline, PipelineRun, bind};
use hopgate_tables::Batches;
use hopgate_types::Result;
use hopgate_types::time::TimeRanges;
use parking_lot::Mutex;

use crate::base::RowSet;
use crate::definition::{SLICES, SliceColumns, SliceLayout, TimeSlicing};
use crate::dictionary::Dictionary;
use crate::join::KeyNumbering;
use crate::maintenance::ProgressTracker;
use crate::reader::{BatchMorsels, RowReader};
use crate::rewrite::StoredView;

/// Batches of slices, with the execution budget that accounts for their memory.
pub(crate) type SlicedBatches = (Vec<RecordBatch>, ExecutionBudget);

/// A compiled scan that produces some columns of the slices, from either table rows or stored slices.
#[derive(Debug)]
pub(crate) struct ScanPlan {
    /// The conditions that a row must pass. They may have parameters.
    conditions: Vec<Expr>,
    cut: Option<TimeSlicing>,
    is_stored: bool,
    paths: Arc<FieldPaths>,
    pipeline: Arc<Pipeline>,
    /// Merges stored slices that differ only in keys, or a start, that the query does not need.
    folding: Option<Arc<Pipeline>>,
}

/// A scan plan bound to one statement's rows and parameter values.
pub(crate) struct BoundScan {
    rows: RowReader,
    /// Is shown every row that is read from an external table, so no condition is pushed down when this is set.
    pub(crate) tracker: Option<Arc<ProgressTracker>>,
    /// Counts the rows that the morsel queue has read from this scan.
    pub(crate) count: Option<Arc<AtomicU64>>,
    /// Numbers the sets in the columns with these names.
    pub(crate) dictionary: Option<(Arc<Dictionary>, Vec<String>)>,
    /// Turns numbered keys back into the keys themselves.
    pub(crate) numbering: Option<Arc<KeyNumbering>>,
    condition: Option<Expr>,
    values: Arc<[ScalarValue]>,
    pipeline: Arc<Pipeline>,
    folding: Option<Arc<Pipeline>>,
}

/// A pipeline's input with those of `schema`'s columns that `exprs` read.
pub(crate) fn input<'a>(
    qualifier: Option<&str>,
    schema: &Schema,
    exprs: impl IntoIterator<Item = &'a Expr>,
) -> Result<LogicalPlan> {
    let read: BTreeSet<_> = exprs.into_iter().flat_map(Expr::column_refs).map(|column| &column.name).collect();
    let fields = schema.fields().iter().filter(|field| read.contains(field.name()));
    let fields = fields.map(|field| (qualifier.map(TableReference::bare), field.clone()));
    Ok(Pipeline::input(DFSchema::new_with_metadata(fields.collect(), Default::default())?))
}

impl ScanPlan {
    pub(crate) fn of_rows(
        slices: &SliceLayout,
        table: &Schema,
        conditions: &[Expr],
        columns: &SliceColumns,
    ) -> Result<Self> {
        let time = slices.cut.as_ref().map(|cut| &cut.time);
        let keys = columns.keys.iter().map(|index| &slices.keys[*index]);
        let measured = columns.partials.iter().flat_map(|index| slices.partials[*index].inputs());
        let read: Vec<_> = conditions.iter().chain(time).chain(keys).chain(measured).collect();
        let (rows, paths) = (input(None, table, read.iter().copied())?, Arc::new(FieldPaths::of_expressions(read)));
        let pipeline = Arc::new(Pipeline::compile(&slices.of_rows(rows, &[], &TimeRanges::all(), columns)?)?);
        let (conditions, cut) = (conditions.to_vec(), slices.cut.clone());
        Ok(Self { conditions, cut, is_stored: false, paths, pipeline, folding: None })
    }

    /// With `folds`, long runs merge the stored rows that `view` makes alike.
    pub(crate) fn of_stored(
        (slices, columns): (&SliceLayout, &SliceColumns),
        (store, view): (&Schema, &StoredView),
        folds: bool,
    ) -> Result<Self> {
        let start = view.cut.as_ref().map(TimeSlicing::stored_start);
        let stored = input(Some(SLICES), store, view.filter.iter().chain(&start).chain(&view.values))?;
        let stored = view.project(stored, slices.names(columns))?;
        let folding = folds.then(|| Pipeline::compile(&slices.folded(stored.clone(), columns)?)).transpose()?;
        Ok(Self {
            conditions: view.filter.clone(),
            cut: view.cut.clone(),
            is_stored: true,
            paths: Arc::default(),
            pipeline: Arc::new(Pipeline::compile(&stored)?),
            folding: folding.map(Arc::new),
        })
    }

    /// The columns of the slices that the scan produces.
    pub(crate) fn schema(&self) -> &Schema {
        self.pipeline.output_schema()
    }

    /// The columns that the scan reads.
    fn input(&self) -> &DFSchema {
        self.pipeline.input_schema()
    }

    /// Binds the plan to parameter values and to those `rows` whose time is in `times`.
    pub(crate) fn open(&self, rows: RowSet, times: &TimeRanges, values: &Arc<[ScalarValue]>) -> Result<BoundScan> {
        let mut conditions =
            self.conditions.iter().map(|it| bind(it, self.input(), values)).collect::<Result<Vec<_>>>()?;
        conditions.extend(match &self.cut {
            Some(cut) if self.is_stored => cut.on_slices(times, self.input())?,
            Some(cut) => cut.on_rows(times, self.input())?,
            None => None,
        });
        Ok(BoundScan {
            condition: conjunction(conditions.iter().cloned()),
            rows: RowReader::new(rows, self.input().inner().clone(), &self.paths, conditions)?,
            tracker: None,
            count: None,
            dictionary: None,
            numbering: None,
            values: values.clone(),
            pipeline: self.pipeline.clone(),
            folding: self.folding.clone(),
        })
    }
}

impl BoundScan {
    /// Folding fewer rows than this saves less than it costs.
    const FOLD_FROM: usize = 4096;

    fn start(&self, is_long: bool, budget: ExecutionBudget) -> Result<PipelineRun> {
        let pipeline = self.folding.as_ref().filter(|_| is_long).unwrap_or(&self.pipeline);
        pipeline.start(self.condition.as_ref(), &self.values, budget)
    }

    /// The scan's rows, if all are in memory and fit in `room` bytes. Their size is subtracted from `room`.
    pub(crate) fn in_memory(&self, room: &mut usize) -> Result<Option<Vec<RecordBatch>>> {
        let is_cached = self.dictionary.iter().all(|(dictionary, _)| dictionary.is_cached());
        if is_cached { self.rows.in_memory(room) } else { Ok(None) }
    }

    fn finish(&self, run: PipelineRun) -> Result<SlicedBatches> {
        let (mut batches, budget) = run.finish()?;
        if let Some(numbering) = &self.numbering {
            batches = batches.into_iter().map(|it| numbering.restore(it)).collect::<Result<_>>()?;
        }
        let Some((dictionary, sets)) = &self.dictionary else { return Ok((batches, budget)) };
        Ok((batches.iter().map(|it| dictionary.number(it, sets)).collect::<Result<_>>()?, budget))
    }

    /// Computes the slices of `rows`, which [`Self::in_memory`] returned.
    pub(crate) fn slice(&self, rows: &[RecordBatch], budget: ExecutionBudget) -> Result<SlicedBatches> {
        let mut run = self.start(rows.iter().map(RecordBatch::num_rows).sum::<usize>() >= Self::FOLD_FROM, budget)?;
        rows.iter().try_for_each(|batch| run.push(batch))?;
        self.finish(run)
    }
}

/// The morsels (row groups, or pieces of splits) of some bound scans, which threads take one at a time.
pub(crate) struct MorselQueue {
    bound_scans: Vec<BoundScan>,
    queue: Mutex<MorselCursor>,
}

#[derive(Default)]
struct MorselCursor {
    /// Partly read morsels that were put back, each with the index of its scan.
    begun: Vec<(usize, Batches)>,
    /// The index of the scan being handed out. `morsels_of` has its morsels once a thread has opened it.
    bound_scan: usize,
    morsels_of: Option<BatchMorsels>,
}

impl MorselQueue {
    pub(crate) fn new(bound_scans: Vec<BoundScan>) -> Arc<Self> {
        Arc::new(Self { bound_scans, queue: Mutex::default() })
    }

    /// Estimated cost, in narrow rows of a managed table.
    pub(crate) fn effort(&self) -> u64 {
        self.bound_scans.iter().map(|it| it.rows.effort()).fold(0, u64::saturating_add)
    }

    pub(crate) fn is_done(&self) -> bool {
        let queue = self.queue.lock();
        queue.begun.is_empty() && queue.bound_scan == self.bound_scans.len()
    }

    fn next(&self) -> Result<Option<(usize, Batches)>> {
        let MorselCursor { begun, bound_scan, morsels_of } = &mut *self.queue.lock();
        while begun.is_empty() && *bound_scan < self.bound_scans.len() {
            match morsels_of.as_mut().map(Iterator::next) {
                None => {
                    let BoundScan { rows, tracker, .. } = &self.bound_scans[*bound_scan];
                    *morsels_of = Some(rows.morsels(tracker.clone())?)
                }
                Some(None) => (*bound_scan, *morsels_of) = (*bound_scan + 1, None),
                Some(Some(row_group)) => return Ok(Some((*bound_scan, row_group))),
            }
        }
        Ok(begun.pop())
    }

    /// Does one thread's share of the work. It ends when no morsel is left, or when a lenient budget is full.
    pub(crate) fn work(&self, budget: &ExecutionBudget) -> Result<Vec<SlicedBatches>> {
        let mut runs: Vec<_> = self.bound_scans.iter().map(|_| None).collect();
        'blocks: while let Some((index, mut batches)) = self.next()? {
            let run = match &mut runs[index] {
                Some(run) => run,
                none => none.insert(self.bound_scans[index].start(true, budget.another())?),
            };
            while let Some(batch) = batches.next().transpose()? {
                run.push(&batch)?;
                self.bound_scans[index]
                    .count
                    .iter()
                    .for_each(|it| _ = it.fetch_add(batch.num_rows() as u64, Ordering::Relaxed));
                if run.is_full() {
                    self.queue.lock().begun.push((index, batches));
                    break 'blocks;
                }
            }
        }
        runs.into_iter().zip(&self.bound_scans).filter_map(|(run, scan)| Some(scan.finish(run?))).collect()
    }
}
