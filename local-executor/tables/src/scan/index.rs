//! An in-memory index on a cached column chunk, which finds the rows that have a key without a scan.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, UInt32Array, make_comparator};
use datafusion::arrow::compute::{SortOptions, sort_to_indices, take};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, EmitTo, Expr, Operator};
use datafusion::physical_plan::aggregates::group_values::new_group_values;
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use hopgate_types::Result;

/// A condition that names the only values that a column may have.
#[derive(Debug, Clone)]
pub(crate) struct KeyLookup {
    /// The column's index among the columns that are read.
    pub(crate) column: usize,
    values: ArrayRef,
}

impl KeyLookup {
    /// The lookups among `conditions`, which are the terms of a conjunction.
    pub(crate) fn all(conditions: &[Expr], schema: &Schema) -> Vec<Self> {
        let one = |condition| {
            let mut values = Vec::new();
            let (column, field) = schema.fields().find(named_values(condition, &mut values)?)?;
            let values = ScalarValue::iter_to_array(values.into_iter().cloned()).ok()?;
            // Equal floats can differ in their bits, and timestamps are found by binary search instead.
            let is_exact =
                field.data_type().is_integer() || matches!(field.data_type(), DataType::Utf8 | DataType::Date32);
            (is_exact && values.data_type() == field.data_type()).then_some(Self { column, values })
        };
        conditions.iter().filter_map(one).collect()
    }
}

fn named_values<'a>(condition: &'a Expr, values: &mut Vec<&'a ScalarValue>) -> Option<&'a str> {
    let column = match condition {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            return named_values(left, values).filter(|name| named_values(right, values) == Some(name));
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => {
            values.push(right.as_literal()?);
            left
        }
        Expr::InList(it) if !it.negated => {
            values.extend(it.list.iter().map(Expr::as_literal).collect::<Option<Vec<_>>>()?);
            &it.expr
        }
        _ => return None,
    };
    Some(&column.try_as_col()?.name)
}

/// An inverted index from the values of a column chunk to their rows.
#[derive(Debug)]
pub(crate) struct KeyIndex {
    /// The distinct values, in order.
    keys: ArrayRef,
    /// The rows of `keys[i]` are `rows[starts[i]..starts[i + 1]]`, in order.
    starts: Vec<u32>,
    rows: Vec<u32>,
}

impl KeyIndex {
    /// A row group with fewer rows is scanned as quickly as it is looked up.
    pub(crate) const FEWEST_ROWS: usize = 2048;

    pub(crate) fn new(column: &ArrayRef) -> Result<Self> {
        let schema = Schema::new(vec![Field::new("key", column.data_type().clone(), true)]);
        let (mut distinct, mut numbers) = (new_group_values(Arc::new(schema), &GroupOrdering::None)?, Vec::new());
        distinct.intern(std::slice::from_ref(column), &mut numbers)?;
        let keys = distinct.emit(EmitTo::All)?.remove(0);
        let order = sort_to_indices(&keys, None, None)?;

        let mut next = vec![0; keys.len()];
        numbers.iter().for_each(|number| next[*number] += 1);
        let mut starts = vec![0];
        for number in order.values() {
            let start = starts[starts.len() - 1];
            starts.push(start + std::mem::replace(&mut next[*number as usize], start));
        }
        let mut rows = vec![0; numbers.len()];
        for (row, number) in numbers.into_iter().enumerate() {
            rows[next[number] as usize] = row as u32;
            next[number] += 1;
        }
        Ok(Self { keys: take(&keys, &order, None)?, starts, rows })
    }

    pub(crate) fn size(&self) -> usize {
        self.keys.get_array_memory_size() + (self.starts.capacity() + self.rows.len()) * size_of::<u32>()
    }

    /// The rows within `runs` that have one of the lookup's values, unless there are more than `most`.
    pub(crate) fn find(&self, lookup: &KeyLookup, runs: &[Range<usize>], most: usize) -> Result<Option<UInt32Array>> {
        let compare = make_comparator(&self.keys, &lookup.values, SortOptions::default())?;
        let mut keys: Vec<_> =
            (0..lookup.values.len()).filter_map(|value| bisect(self.keys.len(), |key| compare(key, value))).collect();
        keys.sort_unstable();
        keys.dedup();
        let mut found = Vec::new();
        for key in keys {
            let rows = &self.rows[self.starts[key] as usize..self.starts[key + 1] as usize];
            let before = |end: usize| rows.partition_point(|row| (*row as usize) < end);
            for rows in runs.iter().map(|run| &rows[before(run.start)..before(run.end)]) {
                if found.len() + rows.len() > most {
                    return Ok(None);
                }
                found.extend_from_slice(rows);
            }
        }
        Ok(Some(found.into()))
    }
}

fn bisect(count: usize, compare: impl Fn(usize) -> Ordering) -> Option<usize> {
    let mut left = 0..count;
    while !left.is_empty() {
        let middle = left.start.midpoint(left.end);
        match compare(middle) {
            Ordering::Less => left.start = middle + 1,
            Ordering::Equal => return Some(middle),
            Ordering::Greater => left.end = middle,
        }
    }
    None
}
