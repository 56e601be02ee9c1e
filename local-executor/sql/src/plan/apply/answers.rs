//! A subquery's results for each number of its domain, kept in the form that its [`SubqueryKind`] needs.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use datafusion::arrow::compute::{SortOptions, cast, interleave};
use datafusion::arrow::datatypes::{DataType, Schema, UInt32Type};
use datafusion::arrow::row::{RowConverter, Rows, SortField};
use datafusion::logical_expr::Operator;
use hopgate_exec::bytes_of;
use hopgate_types::{Result, SqlState, key_of};

use super::node::SubqueryKind;
use crate::functions::satisfies;

/// The index of one of the subquery's batches, and of a row in that batch.
pub(super) type BatchRow = (usize, usize);

/// A row's values, each as bytes that sort as the value does. A NULL is `None`.
type EncodedValues = Box<[Option<Box<[u8]>>]>;

/// What ANY needs to know about the subquery's rows for one domain number.
#[derive(Default)]
struct Candidates {
    whole: HashSet<EncodedValues>,
    with_nulls: HashSet<EncodedValues>,
    /// The extremes, which serve comparisons other than equality. Such comparisons have one column.
    least: Option<EncodedValues>,
    greatest: Option<EncodedValues>,
}

pub(super) struct Answers {
    question: SubqueryKind,
    types: Vec<DataType>,
    /// The arrays of each of the subquery's columns, one for each batch. The first array is a single NULL.
    columns: Vec<Vec<ArrayRef>>,
    places: Vec<Vec<BatchRow>>,
    candidates: Vec<Candidates>,
    converters: Vec<RowConverter>,
}

impl Answers {
    pub(super) const NULL: BatchRow = (0, 0);

    pub(super) fn new(question: SubqueryKind, schema: &Schema, numbers: usize) -> Result<Self> {
        let types: Vec<_> =
            schema.fields().iter().take(schema.fields().len() - 1).map(|it| it.data_type().clone()).collect();
        let is_any = matches!(question, SubqueryKind::Any(_));
        let order = SortOptions { descending: false, nulls_first: false };
        let converter = |it: &DataType| RowConverter::new(vec![SortField::new_with_options(it.clone(), order)]);
        Ok(Self {
            question,
            columns: types.iter().map(|it| vec![new_null_array(it, 1)]).collect(),
            places: vec![Vec::new(); if is_any { 0 } else { numbers }],
            candidates: std::iter::repeat_with(Candidates::default).take(if is_any { numbers } else { 0 }).collect(),
            converters: types.iter().filter(|_| is_any).map(converter).collect::<Result<_, _>>()?,
            types,
        })
    }

    /// The approximate bytes that each domain number takes before it has any rows.
    pub(super) fn bytes_per_number(question: SubqueryKind) -> usize {
        if matches!(question, SubqueryKind::Any(_)) { size_of::<Candidates>() } else { size_of::<Vec<BatchRow>>() }
    }

    fn encode(&self, columns: &[ArrayRef]) -> Result<impl Fn(usize) -> EncodedValues + use<>> {
        let one = |((column, converter), to): ((&ArrayRef, &RowConverter), &DataType)| {
            Ok((column.logical_nulls(), converter.convert_columns(&[key_of(&cast(column, to)?)])?))
        };
        let encoded: Vec<(_, Rows)> =
            columns.iter().zip(&self.converters).zip(&self.types).map(one).collect::<Result<_>>()?;
        Ok(move |row: usize| {
            let value = |(nulls, rows): &(Option<datafusion::arrow::buffer::NullBuffer>, Rows)| {
                nulls.as_ref().is_none_or(|it| it.is_valid(row)).then(|| rows.row(row).data().into())
            };
            encoded.iter().map(value).collect()
        })
    }

    /// Adds the subquery's next batch, and returns about how many more bytes are held.
    pub(super) fn add(&mut self, batch: &RecordBatch) -> Result<usize> {
        let Some((numbers, columns)) = batch.columns().split_last() else { return Ok(0) };
        let numbers = numbers.as_primitive::<UInt32Type>().values().iter().map(|it| *it as usize);
        let mut bytes = 0;
        match self.question {
            SubqueryKind::Any(op) => {
                let values = self.encode(columns)?;
                for (row, number) in numbers.enumerate() {
                    bytes += self.candidates[number].add(values(row), op);
                }
            }
            SubqueryKind::Exists => numbers.for_each(|number| self.places[number].resize(1, Self::NULL)),
            SubqueryKind::Value | SubqueryKind::Rows { .. } => {
                let batch_place = self.columns.first().map_or(0, Vec::len);
                for (row, number) in numbers.enumerate() {
                    // Two rows are enough to tell that a scalar subquery has too many.
                    if self.question != SubqueryKind::Value || self.places[number].len() < 2 {
                        self.places[number].push((batch_place, row));
                        bytes += 2 * size_of::<BatchRow>();
                    }
                }
                if bytes > 0 {
                    for ((kept, column), to) in self.columns.iter_mut().zip(columns).zip(&self.types) {
                        kept.push(cast(column, to)?);
                    }
                    bytes += bytes_of(batch);
                }
            }
        }
        Ok(bytes)
    }

    pub(super) fn rows_of(&self, number: Option<u32>) -> &[BatchRow] {
        number.map_or(&[], |number| &self.places[number as usize])
    }

    pub(super) fn columns_at(&self, places: &[BatchRow]) -> Result<Vec<ArrayRef>> {
        let column = |batches: &Vec<ArrayRef>| {
            interleave(&batches.iter().map(|it| it.as_ref()).collect::<Vec<&dyn Array>>(), places)
        };
        Ok(self.columns.iter().map(column).collect::<Result<_, _>>()?)
    }

    /// The answer for each outer row. A row with a NULL number failed its guard, and was not evaluated.
    pub(super) fn answer(&self, numbers: &UInt32Array, probes: &[ArrayRef]) -> Result<ArrayRef> {
        let truths: BooleanArray = match self.question {
            SubqueryKind::Exists => numbers.iter().map(|number| Some(!self.rows_of(number).is_empty())).collect(),
            SubqueryKind::Any(op) => {
                let values = self.encode(probes)?;
                numbers
                    .iter()
                    .enumerate()
                    .map(|(row, number)| self.candidates[number? as usize].any(&values(row), op))
                    .collect()
            }
            SubqueryKind::Value | SubqueryKind::Rows { .. } => {
                let only = |number| match self.rows_of(number) {
                    [] => Ok(Self::NULL),
                    [only] => Ok(*only),
                    _ => Err(SqlState::CardinalityViolation
                        .error("a subquery that stands for a value has given more than one row")),
                };
                return Ok(self.columns_at(&numbers.iter().map(only).collect::<Result<Vec<_>>>()?)?.swap_remove(0));
            }
        };
        Ok(Arc::new(truths))
    }
}

impl Candidates {
    fn add(&mut self, values: EncodedValues, op: Operator) -> usize {
        let bytes = 32 + values.iter().map(|it| 32 + it.as_ref().map_or(0, |it| it.len())).sum::<usize>();
        if values.contains(&None) || op == Operator::Eq {
            let set = if values.contains(&None) { &mut self.with_nulls } else { &mut self.whole };
            return if set.insert(values) { bytes } else { 0 };
        }
        let is_first = self.least.is_none();
        if self.least.as_ref().is_none_or(|least| values < *least) {
            self.least = Some(values.clone());
        }
        if self.greatest.as_ref().is_none_or(|greatest| values > *greatest) {
            self.greatest = Some(values);
        }
        if is_first { 2 * bytes } else { 0 }
    }

    /// Evaluates ANY. The result is unknown if no row satisfies the comparison, but one could if its NULLs or the
    /// probe's were values.
    fn any(&self, probe: &EncodedValues, op: Operator) -> Option<bool> {
        let (has_null, extremes) = (probe.contains(&None), || self.least.iter().chain(&self.greatest));
        if !has_null && (self.whole.contains(probe) || extremes().any(|it| satisfies(op, probe.cmp(it)))) {
            return Some(true);
        }
        let could_match = |row: &EncodedValues| {
            row.iter().zip(probe).all(|(own, other)| own.is_none() || other.is_none() || own == other)
        };
        let others = self.whole.iter().chain(extremes()).take_while(|_| has_null);
        if self.with_nulls.iter().chain(others).any(could_match) { None } else { Some(false) }
    }
}
