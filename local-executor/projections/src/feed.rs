//! Turns files into slices with pipelines: a table's rows by slicing them, stored slices as they are.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::{DFSchema, ScalarValue, TableReference};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder};
use hopgate_sql::pipeline::{Meter, Pipeline, Run, bind};
use hopgate_sql::time::TimeRanges;
use hopgate_sql::{Result, Window};
use hopgate_tables::{Batches, DataFile, FileScan, Reading, Table};
use parking_lot::Mutex;

use crate::slices::{Columns, SLICES, START, Slices, column};

/// Slices, with the meter that accounts for them.
pub(crate) type Sliced = (Vec<RecordBatch>, Meter);

/// How to get some columns of slices from one kind of file.
#[derive(Debug)]
pub(crate) struct Feed {
    /// What a row must pass. They may have parameters.
    conditions: Vec<Expr>,
    time: Option<(Expr, DataType)>,
    pipeline: Arc<Pipeline>,
    /// For stored slices of which some keys are not needed: it merges those that differ only in them.
    folding: Option<Arc<Pipeline>>,
}

/// A feed with its files, for one statement.
pub(crate) struct Supply {
    pub(crate) reading: Arc<Reading>,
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
        let rows = input(None, table, conditions.iter().chain(time).chain(keys).chain(measured))?;
        let time = time.map(|time| time.get_type(rows.schema()).map(|it| (time.clone(), it))).transpose()?;
        let pipeline = Pipeline::compile(&slices.of_rows(rows, &[], &TimeRanges::all(), columns)?)?;
        Ok(Self { conditions: conditions.to_vec(), time, pipeline: Arc::new(pipeline), folding: None })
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
            pipeline: Arc::new(Pipeline::compile(&LogicalPlanBuilder::new(stored).project(given)?.build()?)?),
            folding: folding.map(Arc::new),
        })
    }

    /// The columns of the slices that it gives.
    pub(crate) fn schema(&self) -> &Schema {
        self.pipeline.output_schema()
    }

    pub(crate) fn conditions(&self, values: &[ScalarValue]) -> Result<Vec<Expr>> {
        self.conditions.iter().map(|condition| bind(condition, self.pipeline.input_schema(), values)).collect()
    }

    /// For those rows of `files` whose time is among `times`.
    pub(crate) fn open(
        &self,
        table: &Arc<Table>,
        files: Vec<Arc<DataFile>>,
        times: &TimeRanges,
        values: &Arc<[ScalarValue]>,
    ) -> Result<Supply> {
        let mut conditions = self.conditions(values)?;
        let time = self.time.as_ref().filter(|_| !times.is_all());
        conditions.extend(time.map(|(time, data_type)| times.condition(time, data_type)));
        let scan = FileScan { table: table.clone(), files, schema: self.pipeline.input_schema().inner().clone() };
        Ok(Supply {
            condition: conjunction(conditions.iter().cloned()),
            reading: Arc::new(scan.reading(conditions)),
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

    /// The slices of rows that its reading had in memory.
    pub(crate) fn slice(&self, rows: &[RecordBatch], meter: Meter) -> Result<Sliced> {
        let mut run = self.start(rows.iter().map(RecordBatch::num_rows).sum::<usize>() >= Self::FOLD_FROM, meter)?;
        rows.iter().try_for_each(|batch| run.push(batch))?;
        run.finish()
    }
}

/// The blocks of some supplies, which threads take in turn.
pub(crate) struct Workload {
    supplies: Vec<Supply>,
    /// Each with the index of its supply. The first thread to come lists them.
    blocks: Mutex<Option<VecDeque<(usize, Batches)>>>,
}

impl Workload {
    pub(crate) fn new(supplies: Vec<Supply>) -> Arc<Self> {
        Arc::new(Self { supplies, blocks: Mutex::default() })
    }

    /// As so many plain rows.
    pub(crate) fn effort(&self) -> u64 {
        self.supplies.iter().map(|supply| supply.reading.effort()).sum()
    }

    pub(crate) fn is_done(&self) -> bool {
        self.blocks.lock().as_ref().is_some_and(VecDeque::is_empty)
    }

    fn next(&self) -> Result<Option<(usize, Batches)>> {
        let mut blocks = self.blocks.lock();
        if blocks.is_none() {
            let mut all = VecDeque::new();
            for (index, supply) in self.supplies.iter().enumerate() {
                all.extend(supply.reading.pieces()?.into_iter().map(|piece| (index, piece.read())));
            }
            *blocks = Some(all);
        }
        Ok(blocks.as_mut().and_then(VecDeque::pop_front))
    }

    /// One thread's share. It ends when no block is left, or when a lenient meter is full.
    pub(crate) fn work(&self, meter: &Meter) -> Result<Vec<Sliced>> {
        let mut runs: Vec<_> = self.supplies.iter().map(|_| None).collect();
        'blocks: while let Some((index, mut batches)) = self.next()? {
            let run = match &mut runs[index] {
                Some(run) => run,
                none => none.insert(self.supplies[index].start(true, meter.another())?),
            };
            while let Some(batch) = batches.next() {
                run.push(&batch?)?;
                if run.is_full() {
                    self.blocks.lock().get_or_insert_default().push_front((index, batches));
                    break 'blocks;
                }
            }
        }
        runs.into_iter().flatten().map(Run::finish).collect()
    }
}
