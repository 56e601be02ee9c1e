//! Gives each distinct row of some columns a number.
//!
//! DataFusion's hash table decides what is distinct. In front of it stands a small direct-mapped cache of recent rows
//! of integers, times and short texts. Events come in time order with few keys at once, so most rows are found in the
//! cache, at a fraction of the cost.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, StringArray, UInt32Array};
use datafusion::arrow::buffer::ScalarBuffer;
use datafusion::arrow::compute::take_arrays;
use datafusion::arrow::datatypes::{DataType, Date32Type, Int8Type, Int16Type, Int32Type, Int64Type, SchemaRef};
use datafusion::error::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use hopgate_types::time::raw_values;

/// The bounds on the cache's number of slots. The cache grows while it misses many rows.
const PLACES: std::ops::RangeInclusive<usize> = 1 << 12..=1 << 16;
/// Fewer rows than this do not pay for clearing the cache.
const FEWEST_ROWS: usize = 1024;
const EMPTY: u32 = u32::MAX;
/// Marks an entry as an index into the batch's cache misses, which have yet to get their numbers.
const PENDING: u32 = 1 << 31;

pub struct Interner {
    all: Box<dyn GroupValues>,
    /// For each cache slot, a row's columns. `recent_numbers` has the row's number.
    recent_rows: Vec<i64>,
    recent_numbers: Vec<u32>,
    places: usize,
    /// How many more batches bypass the cache, because it has been of little use.
    resting: u32,
    /// How many consecutive batches have mostly missed the cache.
    failures: u32,
}

impl Interner {
    pub fn new(schema: SchemaRef) -> Result<Self> {
        let all = new_group_values(schema, &GroupOrdering::None)?;
        Ok(Self {
            all,
            recent_rows: Vec::new(),
            recent_numbers: Vec::new(),
            places: *PLACES.start(),
            resting: 0,
            failures: 0,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn size(&self) -> usize {
        self.all.size() + size_of_val(self.recent_rows.as_slice()) + size_of_val(self.recent_numbers.as_slice())
    }

    /// The distinct rows, in the order of their numbers. The interner is not to be used after this.
    pub fn take(&mut self) -> Result<Vec<ArrayRef>> {
        self.all.emit(EmitTo::All)
    }

    /// Fills `numbers` with the number of each row of `columns`.
    pub fn intern(&mut self, columns: &[ArrayRef], numbers: &mut Vec<usize>) -> Result<()> {
        self.resting = self.resting.saturating_sub(1);
        let rows = columns[0].len();
        let pays = self.resting == 0 && rows >= FEWEST_ROWS && self.len() + rows < (PENDING - 1) as usize;
        let words = pays.then(|| all_words(columns)).flatten();
        match words.as_deref() {
            Some([a]) if come_in_runs(a) => self.intern_runs(a, columns, numbers),
            Some([a]) => self.intern_words([a], columns, numbers),
            Some([a, b]) => self.intern_words([a, b], columns, numbers),
            Some([a, b, c]) => self.intern_words([a, b, c], columns, numbers),
            Some([a, b, c, d]) => self.intern_words([a, b, c, d], columns, numbers),
            Some([a, b, c, d, e]) => self.intern_words([a, b, c, d, e], columns, numbers),
            Some([a, b, c, d, e, f]) => self.intern_words([a, b, c, d, e, f], columns, numbers),
            _ => self.all.intern(columns, numbers),
        }
    }

    /// Looks up only the first row of each run of equal values.
    fn intern_runs(&mut self, words: &[i64], columns: &[ArrayRef], numbers: &mut Vec<usize>) -> Result<()> {
        let lengths: Vec<_> = words.chunk_by(|a, b| a == b).map(<[i64]>::len).collect();
        let firsts = lengths.iter().scan(0, |next, length| Some(std::mem::replace(next, *next + length) as u32));
        let mut found = Vec::new();
        self.all.intern(&take_arrays(columns, &UInt32Array::from_iter_values(firsts), None)?, &mut found)?;
        numbers.clear();
        found.into_iter().zip(lengths).for_each(|(number, length)| numbers.resize(numbers.len() + length, number));
        Ok(())
    }

    fn intern_words<const N: usize>(
        &mut self,
        words: [&[i64]; N],
        columns: &[ArrayRef],
        numbers: &mut Vec<usize>,
    ) -> Result<()> {
        let size = self.places;
        if size > self.recent_numbers.len() {
            (self.recent_rows, self.recent_numbers) = (vec![0; N * size], vec![EMPTY; size]);
        }
        let recent_rows = &mut self.recent_rows.as_chunks_mut::<N>().0[..size];
        let recent_numbers = &mut self.recent_numbers[..size];
        let rows = words[0].len();
        let words = words.map(|column| &column[..rows]);
        let (mut missed, mut places) = (Vec::new(), Vec::new());
        numbers.resize(rows, 0);
        for (row, number) in numbers.iter_mut().enumerate() {
            let values = words.map(|column| column[row]);
            // Multiplying by the golden ratio spreads neighbouring values evenly.
            let hash =
                values.iter().fold(0_u64, |hash, it| hash.wrapping_add(*it as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
            let place = (hash >> (64 - size.trailing_zeros())) as usize;
            let differs =
                recent_rows[place].iter().zip(values).fold(0, |bits, (held, value)| bits | (held ^ value)) != 0;
            if differs || recent_numbers[place] == EMPTY {
                (recent_rows[place], recent_numbers[place]) = (values, PENDING | missed.len() as u32);
                missed.push(row as u32);
                places.push(place);
            }
            *number = recent_numbers[place] as usize;
        }
        if missed.len() > rows / 3 {
            self.places = (size * 4).min(*PLACES.end());
        }
        self.failures = if missed.len() > rows / 4 * 3 { self.failures + 1 } else { 0 };
        if self.failures == 8 {
            (self.failures, self.resting) = (0, 64);
        }
        if missed.is_empty() {
            return Ok(());
        }
        let mut found = Vec::new();
        self.all.intern(&take_arrays(columns, &UInt32Array::from(missed), None)?, &mut found)?;
        // If two rows took the same slot, the later one keeps it.
        places.into_iter().zip(&found).for_each(|(place, number)| recent_numbers[place] = *number as u32);
        for number in numbers {
            let settled = found.get(number.wrapping_sub(PENDING as usize));
            *number = settled.copied().unwrap_or(*number);
        }
        Ok(())
    }
}

/// Whether equal values are mostly adjacent, judging by a few samples.
pub fn come_in_runs<T: PartialEq>(values: &[T]) -> bool {
    let alike = values.chunks_exact((values.len() / 8).max(8)).filter(|part| part[..8].iter().all(|it| *it == part[0]));
    alike.count() >= 6
}

/// The columns as 64-bit words, which are equal just if the values are.
fn all_words(columns: &[ArrayRef]) -> Option<Vec<ScalarBuffer<i64>>> {
    let mut all = Vec::new();
    for column in columns {
        match column.as_string_opt() {
            Some(texts) => all.extend(text_words(texts)?),
            None => all.push(words(column)?),
        }
    }
    Some(all)
}

/// Each text in two words, with its length in the last byte, unless one has more than 15 bytes.
fn text_words(texts: &StringArray) -> Option<[ScalarBuffer<i64>; 2]> {
    let (offsets, bytes) = (texts.value_offsets(), texts.value_data());
    if offsets.windows(2).fold(0, |longest, ends| longest.max(ends[1] - ends[0])) > 15 {
        return None;
    }
    let (mut low, mut high) = (vec![0; texts.len()], vec![0; texts.len()]);
    for ((ends, low), high) in offsets.windows(2).zip(&mut low).zip(&mut high) {
        let (rest, length) = (&bytes[ends[0] as usize..], (ends[1] - ends[0]) as u32 & 15);
        let loaded = match rest.first_chunk() {
            Some(chunk) => u128::from_le_bytes(*chunk),
            None => rest.iter().rev().fold(0, |word, byte| word << 8 | u128::from(*byte)),
        };
        let word = loaded & ((1 << (8 * length)) - 1) | u128::from(length) << 120;
        (*low, *high) = (word as i64, (word >> 64) as i64);
    }
    for row in texts.nulls().map(|nulls| !nulls.inner()).iter().flat_map(|nulls| nulls.set_indices()) {
        (low[row], high[row]) = (-1, -1);
    }
    Some([low.into(), high.into()])
}

/// A column's values as 64-bit integers, if they are such and none is NULL.
fn words(column: &ArrayRef) -> Option<ScalarBuffer<i64>> {
    fn widened(values: &[impl Into<i64> + Copy]) -> ScalarBuffer<i64> {
        values.iter().map(|value| (*value).into()).collect::<Vec<_>>().into()
    }
    Some(match column.data_type() {
        _ if column.null_count() > 0 => return None,
        DataType::Boolean => column.as_boolean().values().iter().map(i64::from).collect(),
        DataType::Int8 => widened(column.as_primitive::<Int8Type>().values()),
        DataType::Int16 => widened(column.as_primitive::<Int16Type>().values()),
        DataType::Int32 => widened(column.as_primitive::<Int32Type>().values()),
        DataType::Date32 => widened(column.as_primitive::<Date32Type>().values()),
        DataType::Int64 => column.as_primitive::<Int64Type>().values().clone(),
        DataType::Timestamp(..) => raw_values(column).ok()?.0.values().clone(),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::Arc;

    use datafusion::arrow::array::Int64Array;
    use datafusion::arrow::datatypes::{Field, Schema};
    use fastrand::Rng;

    use super::*;

    #[test]
    fn texts_have_the_same_number_just_if_they_are_equal() {
        let mut rng = Rng::with_seed(1);
        let schema = Schema::new(vec![Field::new("text", DataType::Utf8, true)]);
        let (mut interner, mut known) = (Interner::new(Arc::new(schema)).unwrap(), HashMap::new());
        for longest in [1, 7, 8, 15, 16, 15, 3] {
            let mut text = || {
                let last = rng.choice(["", "\0", "b"]).unwrap();
                (rng.u8(0..9) > 0).then(|| "a".repeat(rng.usize(0..longest)) + last)
            };
            let texts: Vec<_> = (0..3000).map(|_| text()).collect();
            let (column, mut numbers) = (StringArray::from(texts.clone()).slice(5, 2995), Vec::new());
            interner.intern(&[Arc::new(column)], &mut numbers).unwrap();
            for (text, number) in texts.into_iter().skip(5).zip(numbers) {
                assert_eq!(*known.entry(text).or_insert(number), number);
            }
        }
        assert_eq!(interner.len(), known.len());
    }

    #[test]
    fn rows_have_the_same_number_just_if_they_are_equal() {
        for seed in 0..30 {
            let mut rng = Rng::with_seed(seed);
            let width = rng.usize(1..=5);
            let fields: Vec<_> = (0..width).map(|index| Field::new(index.to_string(), DataType::Int64, true)).collect();
            let (mut interner, mut known) = (Interner::new(Arc::new(Schema::new(fields))).unwrap(), HashMap::new());
            for _ in 0..12 {
                // Each choice leads to another path: few rows or many, runs, a table that misses, and NULLs.
                let (length, run) = (rng.choice([10, 2000, 2000]).unwrap(), rng.choice([1, 1, 250]).unwrap());
                let (spread, has_nulls) = (rng.choice([2, 50, 1 << 40]).unwrap(), rng.u8(0..6) == 0);
                let mut value = || Some(rng.i64(-spread..spread)).filter(|value| !has_nulls || *value != 0);
                let distinct: Vec<Vec<_>> = (0..=length / run).map(|_| (0..width).map(|_| value()).collect()).collect();
                let rows: Vec<_> = (0..length).map(|row| &distinct[row / run]).collect();
                let column =
                    |index: usize| Arc::new(rows.iter().map(|row| row[index]).collect::<Int64Array>()) as ArrayRef;
                let mut numbers = vec![7; 3];
                interner.intern(&(0..width).map(column).collect::<Vec<_>>(), &mut numbers).unwrap();
                assert_eq!(numbers.len(), length);
                for (row, number) in rows.into_iter().zip(numbers) {
                    assert_eq!(*known.entry(row.clone()).or_insert(number), number, "seed {seed}");
                }
            }
            assert_eq!(interner.len(), known.len(), "seed {seed}");
            let columns = interner.take().unwrap();
            for (row, number) in known {
                let held =
                    columns.iter().map(|it| it.is_valid(number).then(|| it.as_primitive::<Int64Type>().value(number)));
                assert!(held.eq(row), "seed {seed}");
            }
        }
    }
}
