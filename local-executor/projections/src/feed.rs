//! Turns rows into slices with pipelines: a table's rows by slicing them, stored slices as they are.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::{DFSchema, ScalarValue, TableReference};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder};
use hopgate_connectors::{Chunk, Extent, Paths};
use hopgate_exec::Window;
use hopgate_exec::pipeline::{Meter, Pipeline, Run, bind};
use hopgate_tables::{Batches, FileScan, Piece, Reading};
use hopgate_types::Result;
use hopgate_types::time::TimeRanges;
use parking_lot::Mutex;

use crate::base::Portion;
use crate::slices::{Columns, SLICES, START, Slices, column};
use crate::tap::Tap;

/// Slices, with the meter that accounts for them.
pub(crate) type Sliced = (Vec<RecordBatch>, Meter);

/// How to get some columns of slices from one kind of file.
#[derive(Debug)]
pub(crate) struct Feed {
    /// What a row must pass. They may have parameters.
    conditions: Vec<Expr>,
    time: Option<(Expr, DataType)>,
    paths: Arc<Paths>,
    pipeline: Arc<Pipeline>,
    /// For stored slices of which some keys are not needed: it merges those that differ only in them.
    folding: Option<Arc<Pipeline>>,
}

enum Rows {
    Files(Arc<Reading>),
    /// With the fields that are used, and what a row must pass.
    Extent(Extent, Arc<Paths>, Vec<Expr>),
}

/// A feed with its rows, for one statement.
pub(crate) struct Supply {
    rows: Rows,
    /// It is shown every row of an extent.
    pub(crate) tap: Option<Arc<Tap>>,
    /// Of the rows that a workload has taken from it.
    pub(crate) count: Option<Arc<AtomicU64>>,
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

impl Feed {
    pub(crate) fn of_rows(slices: &Slices, table: &Schema, conditions: &[Expr], columns: &Columns) -> Result<Self> {
        let time = slices.cut.as_ref().map(|cut| &cut.time);
        let keys = columns.keys.iter().map(|index| &slices.keys[*index]);
        let measured = columns.measures.iter().flat_map(|index| slices.measures[*index].inputs());
        let read: Vec<_> = conditions.iter().chain(time).chain(keys).chain(measured).collect();
        let (rows, paths) = (input(None, table, read.iter().copied())?, Arc::new(Paths::of_expressions(read)));
        let time = time.map(|time| time.get_type(rows.schema()).map(|it| (time.clone(), it))).transpose()?;
        let pipeline = Pipeline::compile(&slices.of_rows(rows, &[], &TimeRanges::all(), columns)?)?;
        Ok(Self { conditions: conditions.to_vec(), time, paths, pipeline: Arc::new(pipeline), folding: None })
    }

    pub(crate) fn of_stored(slices: &Slices, store: &Schema, conditions: &[Expr], columns: &Columns) -> Result<Self> {
        let given: Vec<_> = slices.names(columns).into_iter().map(column).collect();
        let time = slices.cut.as_ref().map(|_| column(START));
        let stored = input(Some(SLICES), store, conditions.iter().chain(&time).chain(&given))?;
        let drops_keys = columns.keys.len() < slices.keys.len() || slices.cut.is_some() && !columns.start;
        let folding = drops_keys.then(|| Pipeline::compile(&slices.folded(stored.clone(), columns)?)).transpose()?;
        Ok(Self {
            conditions: conditions.to_vec(),
            time: time.map(|time| (time, Window::BOUND_TYPE)),
            paths: Arc::default(),
            pipeline: Arc::new(Pipeline::compile(&LogicalPlanBuilder::new(stored).project(given)?.build()?)?),
            folding: folding.map(Arc::new),
        })
    }

    /// The columns of the slices that it gives.
    pub(crate) fn schema(&self) -> &Schema {
        self.pipeline.output_schema()
    }

    /// The columns that it reads.
    pub(crate) fn input(&self) -> &DFSchema {
        self.pipeline.input_schema()
    }

    pub(crate) fn conditions(&self, values: &[ScalarValue]) -> Result<Vec<Expr>> {
        self.conditions.iter().map(|condition| bind(condition, self.pipeline.input_schema(), values)).collect()
    }

    /// For those `rows` whose time is among `times`.
    pub(crate) fn open(&self, rows: Portion, times: &TimeRanges, values: &Arc<[ScalarValue]>) -> Result<Supply> {
        let mut conditions = self.conditions(values)?;
        let time = self.time.as_ref().filter(|_| !times.is_all());
        conditions.extend(time.map(|(time, data_type)| times.condition(time, data_type)));
        let schema = self.input().inner().clone();
        Ok(Supply {
            condition: conjunction(conditions.iter().cloned()),
            rows: match rows {
                Portion::Files(table, files) => {
                    Rows::Files(Arc::new(FileScan { table, files, schema }.reading(conditions)))
                }
                Portion::Extent(extent) => Rows::Extent(extent, self.paths.clone(), conditions),
            },
            tap: None,
            count: None,
            values: values.clone(),
            pipeline: self.pipeline.clone(),
            folding: self.folding.clone(),
        })
    }
}

impl Supply {
    /// Folding fewer rows than this saves less than it costs.
    const FOLD_FROM: usize = 4096;

    fn start(&self, is_long: bool, meter: Meter) -> Result<Run> {
        let pipeline = self.folding.as_ref().filter(|_| is_long).unwrap_or(&self.pipeline);
        pipeline.start(self.condition.as_ref(), &self.values, meter)
    }

    /// All of its rows, if they are in memory and take at most `room` bytes, which are taken off it.
    pub(crate) fn in_memory(&self, room: &mut usize) -> Result<Option<Vec<RecordBatch>>> {
        if let Rows::Files(reading) = &self.rows { reading.in_memory(room) } else { Ok(None) }
    }

    /// This blocks, and so does taking the next.
    fn blocks(&self) -> Result<Box<dyn Iterator<Item = Batches> + Send>> {
        let (extent, paths, conditions) = match &self.rows {
            Rows::Files(reading) => return Ok(Box::new(reading.pieces()?.into_iter().map(Piece::read))),
            Rows::Extent(extent, paths, conditions) => (extent, paths, conditions),
        };
        let (schema, tap) = (self.pipeline.input_schema().inner().clone(), self.tap.clone());
        let pieces = extent.read(schema, paths, if tap.is_some() { &[] } else { conditions })?;
        Ok(Box::new(pieces.map(move |chunks| -> Batches {
            let tap = tap.clone();
            let tapped = move |chunk: Chunk| {
                tap.iter().for_each(|tap| tap.note(&chunk));
                chunk.batch
            };
            Box::new(chunks.map(move |chunk| chunk.map(&tapped)))
        })))
    }

    /// The slices of rows that it had in memory.
    pub(crate) fn slice(&self, rows: &[RecordBatch], meter: Meter) -> Result<Sliced> {
        let mut run = self.start(rows.iter().map(RecordBatch::num_rows).sum::<usize>() >= Self::FOLD_FROM, meter)?;
        rows.iter().try_for_each(|batch| run.push(batch))?;
        run.finish()
    }
}

/// The blocks of some supplies, which threads take in turn.
pub(crate) struct Workload {
    supplies: Vec<Supply>,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    /// Blocks that were put back, each with the index of its supply.
    begun: Vec<(usize, Batches)>,
    /// The index of the supply whose turn it is, and its blocks once a thread has come for them.
    supply: usize,
    blocks: Option<Box<dyn Iterator<Item = Batches> + Send>>,
}

impl Workload {
    pub(crate) fn new(supplies: Vec<Supply>) -> Arc<Self> {
        Arc::new(Self { supplies, queue: Mutex::default() })
    }

    /// As so many plain rows.
    pub(crate) fn effort(&self) -> u64 {
        let efforts = self.supplies.iter().map(|supply| match &supply.rows {
            Rows::Files(reading) => reading.effort(),
            // They have to be parsed.
            Rows::Extent(extent, ..) => extent.rows().saturating_mul(4),
        });
        efforts.fold(0, u64::saturating_add)
    }

    pub(crate) fn is_done(&self) -> bool {
        let queue = self.queue.lock();
        queue.begun.is_empty() && queue.supply == self.supplies.len()
    }

    fn next(&self) -> Result<Option<(usize, Batches)>> {
        let Queue { begun, supply, blocks } = &mut *self.queue.lock();
        while begun.is_empty() && *supply < self.supplies.len() {
            match blocks.as_mut().map(Iterator::next) {
                None => *blocks = Some(self.supplies[*supply].blocks()?),
                Some(None) => (*supply, *blocks) = (*supply + 1, None),
                Some(Some(block)) => return Ok(Some((*supply, block))),
            }
        }
        Ok(begun.pop())
    }

    /// One thread's share. It ends when no block is left, or when a lenient meter is full.
    pub(crate) fn work(&self, meter: &Meter) -> Result<Vec<Sliced>> {
        let mut runs: Vec<_> = self.supplies.iter().map(|_| None).collect();
        'blocks: while let Some((index, mut batches)) = self.next()? {
            let run = match &mut runs[index] {
                Some(run) => run,
                none => none.insert(self.supplies[index].start(true, meter.another())?),
            };
            while let Some(batch) = batches.next().transpose()? {
                run.push(&batch)?;
                self.supplies[index]
                    .count
                    .iter()
                    .for_each(|it| _ = it.fetch_add(batch.num_rows() as u64, Ordering::Relaxed));
                if run.is_full() {
                    self.queue.lock().begun.push((index, batches));
                    break 'blocks;
                }
            }
        }
        runs.into_iter().flatten().map(Run::finish).collect()
    }
}
