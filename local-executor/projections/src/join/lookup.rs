//! Joins batches of facts with dimensions, one dimension after another. No batch grows much beyond the usual size.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, RecordBatchOptions, UInt32Array};
use datafusion::arrow::compute::take_arrays;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use hopgate_exec::{BATCH_ROWS, bytes_of, rows_per_batch};
use hopgate_tables::{Batches, TableView, conform};
use hopgate_types::{Result, numbered};

use super::StarJoin;
use super::dangling::DanglingKeys;
use super::dimension_rows::{DimensionRows, DimensionVersion};
use super::keys::{KeyCodes, NO_ROW};
use crate::definition::{DimensionSet, columns_read, dimension_of};

/// The column of the joined row that holds its side's sign.
pub(crate) fn sign_field() -> FieldRef {
    Arc::new(Field::new(numbered("sign", 0), DataType::Int64, true))
}

/// One version of each dimension, for facts to be joined with.
#[derive(Debug, Clone)]
pub(crate) struct JoinSide {
    pub(crate) dimensions: Vec<Arc<DimensionVersion>>,
    /// 1 if the joined rows are added to slices, and -1 if they are taken away.
    pub(crate) sign: i64,
    /// Where to record the keys that find no row.
    pub(crate) dangling: Option<Arc<DanglingKeys>>,
}

impl JoinSide {
    pub(crate) fn of(views: &[TableView]) -> Self {
        let dimensions =
            views.iter().map(|view| DimensionVersion::new(view.table.clone(), view.snapshot.files.clone()));
        Self { dimensions: dimensions.collect(), sign: 1, dangling: None }
    }
}

/// The lookups that give some columns of the joined row.
#[derive(Debug)]
pub(crate) struct Lookups {
    join: Arc<StarJoin>,
    /// The dimensions to look up, each with the columns that it adds.
    steps: Vec<(usize, Vec<FieldRef>)>,
    output: SchemaRef,
    /// The names of the fact's columns that the output or a join reads.
    pub(crate) fact_columns: BTreeSet<String>,
}

/// `rows` with more columns.
pub(super) fn beside(rows: &RecordBatch, fields: &[FieldRef], columns: Vec<ArrayRef>) -> Result<RecordBatch> {
    let typed = fields
        .iter()
        .zip(&columns)
        .map(|(field, it)| Arc::new(field.as_ref().clone().with_data_type(it.data_type().clone())));
    let schema = Schema::new(rows.schema().fields().iter().cloned().chain(typed).collect::<Vec<_>>());
    let count = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
    Ok(RecordBatch::try_new_with_options(Arc::new(schema), [rows.columns(), &columns].concat(), &count)?)
}

pub(super) fn take_rows(rows: &RecordBatch, numbers: Vec<u32>) -> Result<RecordBatch> {
    let count = RecordBatchOptions::new().with_row_count(Some(numbers.len()));
    let columns = take_arrays(rows.columns(), &UInt32Array::from(numbers), None)?;
    Ok(RecordBatch::try_new_with_options(rows.schema(), columns, &count)?)
}

impl Lookups {
    /// Looks up the dimensions that `output` needs, and those in `also`.
    pub(crate) fn new(join: &Arc<StarJoin>, output: SchemaRef, also: DimensionSet) -> Arc<Self> {
        let needed = also.with_columns(output.fields().iter().map(|it| it.name()), &join.dimensions);
        let dimensions = join.dimensions.iter().filter(|it| needed.has(it.index));
        let read = columns_read(dimensions.clone().flat_map(|it| it.reads()));
        let mut fields = output.fields().to_vec();
        fields.extend(
            join.schema
                .fields()
                .iter()
                .filter(|it| read.contains(it.name()) && output.index_of(it.name()).is_err())
                .cloned(),
        );
        let of = |index| fields.iter().filter(move |it| dimension_of(it.name()) == index);
        let steps = dimensions.map(|it| (it.index, of(Some(it.index)).cloned().collect())).collect();
        Arc::new(Self {
            join: join.clone(),
            steps,
            output,
            fact_columns: of(None).map(|it| it.name().clone()).collect(),
        })
    }

    /// The lookups for all rows of the projection's join.
    pub(crate) fn of_join(join: &Arc<StarJoin>, output: SchemaRef) -> Arc<Self> {
        let deciding = join.dimensions.iter().filter(|it| !it.is_optional());
        Self::new(join, output, deciding.map(|it| it.index).fold(DimensionSet::default(), DimensionSet::with))
    }

    pub(crate) fn is_cached(&self, side: &JoinSide) -> bool {
        self.steps.iter().all(|(index, _)| side.dimensions[*index].is_cached(&self.join, *index))
    }

    /// Joins some facts. Advancing the batches blocks until the dimensions have been read.
    pub(crate) fn run(self: &Arc<Self>, facts: &RecordBatch, side: &JoinSide) -> Batches {
        let (facts, this, sign) = (facts.clone(), self.clone(), side.sign);
        let starts = (0..facts.num_rows()).step_by(BATCH_ROWS);
        let mut batches: Batches =
            Box::new(starts.map(move |start| Ok(facts.slice(start, BATCH_ROWS.min(facts.num_rows() - start)))));
        for step in 0..self.steps.len() {
            let (this, side) = (self.clone(), side.clone());
            batches = Box::new(batches.flat_map(move |rows| -> Batches {
                match rows.and_then(|rows| LookupCursor::new(this.clone(), step, &side, rows)) {
                    Ok(cursor) => Box::new(cursor),
                    Err(error) => Box::new(std::iter::once(Err(error))),
                }
            }));
        }
        Box::new(batches.map(move |rows| {
            let (rows, field) = (rows?, sign_field());
            if this.output.index_of(field.name()).is_err() {
                return conform(&rows, &this.output);
            }
            conform(
                &beside(&rows, &[field], vec![Arc::new(Int64Array::from_value(sign, rows.num_rows()))])?,
                &this.output,
            )
        }))
    }
}

/// One batch on its way through one dimension.
struct LookupCursor {
    lookups: Arc<Lookups>,
    step: usize,
    dimension: Arc<DimensionRows>,
    rows: RecordBatch,
    codes: KeyCodes,
    /// For each row, one row of the dimension that has its key.
    firsts: Vec<u32>,
    next: usize,
    /// The partners of row `next` that the last batch had no room for, and whether that row has had a match.
    waiting: Vec<u32>,
    has_matched: bool,
}

impl LookupCursor {
    fn new(lookups: Arc<Lookups>, step: usize, side: &JoinSide, rows: RecordBatch) -> Result<Self> {
        let (join, index) = (&lookups.join, lookups.steps[step].0);
        let dimension = side.dimensions[index].rows(join, index)?;
        let codes = KeyCodes::of_join(&join.steps[index].outer_keys.evaluate(&rows)?, join.seed)?;
        let firsts = dimension.first_of_each(&codes);
        if let Some(dangling) = side.dangling.as_ref().filter(|_| firsts.contains(&NO_ROW)) {
            dangling
                .add(index, (0..firsts.len()).filter(|row| firsts[*row] == NO_ROW).filter_map(|row| codes.get(row)));
        }
        Ok(Self { lookups, step, dimension, rows, codes, firsts, next: 0, waiting: Vec::new(), has_matched: false })
    }

    fn joined(&self, outer: &RecordBatch, partners: &[u32]) -> Result<RecordBatch> {
        let fields = &self.lookups.steps[self.step].1;
        beside(outer, fields, self.dimension.gather(fields, partners)?)
    }

    fn advance(&mut self) -> Result<RecordBatch> {
        let (join, index) = (&self.lookups.join, self.lookups.steps[self.step].0);
        let (dimension, condition, first) = (&join.dimensions[index], &join.steps[index].condition, self.next);
        let most = rows_per_batch(bytes_of(&self.rows) / self.rows.num_rows() + self.dimension.row_bytes());
        if dimension.is_unique && condition.is_none() && (dimension.is_left || !self.firsts.contains(&NO_ROW)) {
            self.next = self.rows.num_rows().min(first + most);
            return self.joined(&self.rows.slice(first, self.next - first), &self.firsts[first..self.next]);
        }
        let mut pairs = Vec::new();
        while self.next < self.rows.num_rows() && pairs.len() < most {
            let row = self.next as u32;
            match (self.firsts[self.next], self.codes.get(self.next)) {
                (NO_ROW, _) | (_, None) => {}
                (only, _) if dimension.is_unique => pairs.push((row, only)),
                (_, Some(code)) => {
                    if self.waiting.is_empty() {
                        self.waiting.extend(self.dimension.rows_with(code));
                    }
                    let left = self.waiting.len().saturating_sub(most - pairs.len());
                    pairs.extend(self.waiting.drain(left..).map(|partner| (row, partner)));
                }
            }
            self.next += usize::from(self.waiting.is_empty());
        }
        let mut has_matched = false;
        let of_pairs = |pairs: &[(u32, u32)]| {
            let (outer, partners): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
            self.joined(&take_rows(&self.rows, outer)?, &partners)
        };
        if let Some(condition) = condition {
            let holds = condition.evaluate(&of_pairs(&pairs)?)?.remove(0);
            let mut holds = holds.as_boolean_opt().into_iter().flatten();
            pairs.retain(|_| holds.next() == Some(Some(true)));
        }
        if dimension.is_left {
            let mut is_matched = vec![false; self.next - first + 1];
            is_matched[0] = self.has_matched;
            pairs.iter().for_each(|(row, _)| is_matched[*row as usize - first] = true);
            has_matched = is_matched[self.next - first];
            pairs.extend((first..self.next).filter(|row| !is_matched[row - first]).map(|row| (row as u32, NO_ROW)));
        }
        let joined = of_pairs(&pairs);
        self.has_matched = has_matched;
        joined
    }
}

impl Iterator for LookupCursor {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        (self.next < self.rows.num_rows()).then(|| self.advance())
    }
}
