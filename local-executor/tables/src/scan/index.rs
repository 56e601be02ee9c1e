//! An in-memory index on a cached column chunk, which finds the rows that have a key without a scan.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, UInt32Array, make_comparator};
use datafusion::arrow::compute::{SortOptions, sort_to_indices, take};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{EmitTo, Expr};
use datafusion::physical_plan::aggregates::group_values::new_group_values;
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use hopgate_exec::ColumnRanges;
use hopgate_types::Result;

/// The only values that a column may have.
#[derive(Debug, Clone)]
pub(crate) struct KeyLookup {
    /// The column's index among the columns that are read.
    pub(crate) column: usize,
    /// The least and the greatest value of each range. NULL leaves that end open.
    ends: [ArrayRef; 2],
}

impl KeyLookup {
    /// The lookups that follow from `conditions`, all of which hold.
    pub(crate) fn all(conditions: &[Expr], schema: &Schema) -> Vec<Self> {
        let one = |ColumnRanges { column, ranges }| {
            let (column, field) = schema.fields().find(&column)?;
            // Timestamps are found by binary search instead.
            let open = ScalarValue::try_from(field.data_type())
                .ok()
                .filter(|it| !matches!(it.data_type(), DataType::Timestamp(..)))?;
            let (least, greatest): (Vec<_>, Vec<_>) = ranges.into_iter().unzip();
            let array = |ends: Vec<Option<_>>| {
                ScalarValue::iter_to_array(ends.into_iter().map(|it| it.unwrap_or(open.clone()))).ok()
            };
            Some(Self { column, ends: [array(least)?, array(greatest)?] })
        };
        ColumnRanges::of(conditions, schema).into_iter().filter_map(one).collect()
    }

    /// Unsets the flag of each row group whose `bounds` rule out all of the values.
    pub(crate) fn prune(&self, [mins, maxes]: &[ArrayRef; 2], is_wanted: &mut [bool]) {
        let [least, greatest] = &self.ends;
        let compare = |bounds: &ArrayRef, ends: &ArrayRef| {
            let is_comparable = bounds.data_type() == ends.data_type();
            is_comparable.then(|| make_comparator(bounds, ends, SortOptions::default()).ok()).flatten()
        };
        let Some((max_to_least, min_to_greatest)) = compare(maxes, least).zip(compare(mins, greatest)) else { return };
        for (row_group, is_wanted) in is_wanted.iter_mut().enumerate() {
            let meets = |end: usize| {
                max_to_least(row_group, end).is_ge()
                    && (greatest.is_null(end) || min_to_greatest(row_group, end).is_le())
            };
            *is_wanted =
                *is_wanted && (mins.is_null(row_group) || maxes.is_null(row_group) || (0..least.len()).any(meets));
        }
    }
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

    pub(crate) fn has_type(&self, data_type: &DataType) -> bool {
        self.keys.data_type() == data_type
    }

    pub(crate) fn size(&self) -> usize {
        self.keys.get_array_memory_size() + (self.starts.capacity() + self.rows.len()) * size_of::<u32>()
    }

    /// The rows that have one of the lookup's values, in parts that share no row.
    pub(crate) fn find(&self, lookup: &KeyLookup) -> Result<Vec<&[u32]>> {
        let [least, greatest] = &lookup.ends;
        let [to_least, to_greatest] =
            [least, greatest].map(|ends| make_comparator(&self.keys, ends, SortOptions::default()));
        let (to_least, to_greatest, keys) = (to_least?, to_greatest?, self.keys.len());
        let range = |end| {
            let past = if greatest.is_null(end) { keys } else { bisect(keys, |key| to_greatest(key, end).is_le()) };
            (bisect(keys, |key| to_least(key, end).is_lt()), past)
        };
        let (mut ranges, mut reached): (Vec<_>, _) = ((0..least.len()).map(range).collect(), 0);
        ranges.sort_unstable();
        let parts = ranges.into_iter().map(|(first, past)| {
            let first = first.max(reached);
            reached = past.max(first);
            &self.rows[self.starts[first] as usize..self.starts[reached] as usize]
        });
        Ok(parts.collect())
    }
}

/// The rows within `runs` that all lookups have `found`, and perhaps others, unless to scan the runs is quicker.
pub(crate) fn intersection(mut found: Vec<Vec<&[u32]>>, runs: &[Range<usize>], rows: usize) -> Option<UInt32Array> {
    /// To gather a row and test it takes about as long as to mark this many.
    const MARKS_PER_ROW: usize = 16;
    let count = |parts: &[&[u32]]| parts.iter().map(|it| it.len()).sum::<usize>();
    found.sort_by_key(|parts| count(parts));
    let (fewest, others) = found.split_first()?;
    let wanted = runs.iter().map(Range::len).sum::<usize>();
    if count(fewest) > (rows / 4).min(MARKS_PER_ROW * wanted) {
        return None;
    }
    let mut left = fewest.concat();
    if wanted < rows {
        left.retain(|row| runs.iter().any(|run| run.contains(&(*row as usize))));
    }
    for parts in others {
        if count(parts) > (MARKS_PER_ROW * left.len()).min(rows / 2) {
            break;
        }
        let mut marks = vec![0_u64; rows.div_ceil(64)];
        parts.iter().copied().flatten().for_each(|row| marks[*row as usize / 64] |= 1 << (row % 64));
        left.retain(|row| marks[*row as usize / 64] >> (row % 64) & 1 == 1);
    }
    (left.len() <= wanted / 4).then(|| left.into())
}

/// How many of the first `count` places are `is_before`.
fn bisect(count: usize, is_before: impl Fn(usize) -> bool) -> usize {
    let mut left = 0..count;
    while !left.is_empty() {
        let middle = left.start.midpoint(left.end);
        if is_before(middle) { left.start = middle + 1 } else { left.end = middle }
    }
    left.start
}
