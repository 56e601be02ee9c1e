//! Keys as integers, and a hash table of those.
//!
//! A single integer, date or timestamp is its own *code*. Any other key's code is a seeded hash of 99 bits, and two
//! keys with one code are taken to be equal, as those of a PRIMARY KEY are.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Int32Array, Int64Array};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::RowCodec;
use hopgate_types::time::raw_values;
use hopgate_types::{Result, key_of};
use xxhash_rust::xxh3::xxh3_128_with_seed;

/// Stands for no row.
pub(super) const NO_ROW: u32 = u32::MAX;

/// The code of each row's key. A NULL key has none.
#[derive(Debug, Clone)]
pub(crate) enum KeyCodes {
    Short(Int32Array),
    Long(Int64Array),
    Hashed(Decimal128Array),
}

/// Runs `$body` with the array of any variant, so that its loop is compiled for that type.
macro_rules! with_array {
    ($codes:expr, $array:ident => $body:expr) => {
        match $codes {
            KeyCodes::Short($array) => $body,
            KeyCodes::Long($array) => $body,
            KeyCodes::Hashed($array) => $body,
        }
    };
}

/// A seeded hash within the range of a `KeyRanges`. This is a stored format.
pub(super) fn hash(bytes: &[u8], seed: u64) -> i128 {
    xxh3_128_with_seed(bytes, seed) as i128 >> 29
}

impl KeyCodes {
    /// The codes of a join's keys, which are NULL if any of their columns is.
    pub(crate) fn of_join(columns: &[ArrayRef], seed: u64) -> Result<Self> {
        let nulls =
            columns.iter().fold(None, |nulls, it| NullBuffer::union(nulls.as_ref(), it.logical_nulls().as_ref()));
        Self::new(columns, nulls, seed)
    }

    /// The codes of groups. Within a key of several columns, NULL is a value like any other.
    pub(crate) fn of_groups(columns: &[ArrayRef], seed: u64) -> Result<Self> {
        Self::new(columns, if let [only] = columns { only.logical_nulls() } else { None }, seed)
    }

    fn new(columns: &[ArrayRef], nulls: Option<NullBuffer>, seed: u64) -> Result<Self> {
        let hashed = |codes: Vec<i128>| Self::Hashed(Decimal128Array::new(codes.into(), nulls.clone()));
        Ok(match (columns, columns[0].data_type()) {
            ([only], DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::Date32) => {
                Self::Short(cast(only, &DataType::Int32)?.as_primitive().clone())
            }
            ([only], DataType::Int64) => Self::Long(only.as_primitive().clone()),
            ([only], DataType::Timestamp(..)) => Self::Long(raw_values(only)?.0),
            ([only], DataType::Utf8 | DataType::Utf8View | DataType::LargeUtf8) => {
                let texts = cast(only, &DataType::Utf8)?;
                hashed(
                    texts.as_string::<i32>().iter().map(|it| hash(it.unwrap_or_default().as_bytes(), seed)).collect(),
                )
            }
            _ => {
                let keys: Vec<_> = columns.iter().map(key_of).collect();
                let rows = RowCodec::new(keys.iter().map(|it| it.data_type().clone()))?.encode(&keys)?;
                hashed((0..keys[0].len()).map(|row| hash(rows.get(row), seed)).collect())
            }
        })
    }

    pub(super) fn len(&self) -> usize {
        with_array!(self, codes => codes.len())
    }

    fn nulls(&self) -> Option<&NullBuffer> {
        with_array!(self, codes => codes.nulls())
    }

    #[inline]
    fn value(&self, row: usize) -> i128 {
        match self {
            Self::Short(codes) => codes.value(row).into(),
            Self::Long(codes) => codes.value(row).into(),
            Self::Hashed(codes) => codes.value(row),
        }
    }

    pub(super) fn get(&self, row: usize) -> Option<i128> {
        self.nulls().is_none_or(|nulls| nulls.is_valid(row)).then(|| self.value(row))
    }

    /// The result of `with` for each row, whatever value lies under a NULL.
    #[inline]
    #[allow(clippy::useless_conversion, reason = "only one of the three types is an i128 already")]
    fn map<T>(&self, with: impl Fn(i128) -> T) -> Vec<T> {
        with_array!(self, codes => codes.values().iter().map(|code| with(i128::from(*code))).collect())
    }
}

/// A chained hash table from codes to the rows that have them.
#[derive(Debug)]
pub(super) struct KeyTable {
    pub(super) codes: KeyCodes,
    /// The first row of each slot's chain, and for each row the next in its chain.
    heads: Vec<u32>,
    next: Vec<u32>,
    /// Set if the codes are dense enough for each to have a slot of its own, counted from this one.
    least: Option<i64>,
}

impl KeyTable {
    /// Up to this many slots cost little, however few of them are used.
    const FEW_SLOTS: usize = 1 << 16;

    /// `spread` is the number of slots for each row. With more, a code that is absent is turned away sooner.
    pub(super) fn new(codes: KeyCodes, spread: usize) -> Self {
        let rows = codes.len();
        let bounds =
            (0..rows).filter_map(|row| codes.get(row)).map(|it| (it, it)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        let dense = bounds.and_then(|(least, most)| {
            let slots = usize::try_from(most - least + 1)
                .ok()
                .filter(|it| *it <= (2 * spread * rows).max(Self::FEW_SLOTS.min(64 * rows)))?;
            i64::try_from(least).ok().zip(i64::try_from(most).ok()).map(|(least, _)| (least, slots))
        });
        let slots = dense.map_or((spread * rows).max(2).next_power_of_two(), |(_, slots)| slots);
        let mut table =
            Self { codes, heads: vec![NO_ROW; slots], next: vec![NO_ROW; rows], least: dense.map(|it| it.0) };
        for row in 0..rows {
            if let Some(slot) = table.codes.get(row).map(|code| table.slot(code)) {
                table.next[row] = std::mem::replace(&mut table.heads[slot], row as u32);
            }
        }
        table
    }

    pub(super) fn size(&self) -> usize {
        with_array!(&self.codes, codes => codes.get_array_memory_size()) + 4 * (self.heads.len() + self.next.len())
    }

    /// The slot of a code. It lies past the last if no row can have the code.
    #[inline]
    fn slot(&self, code: i128) -> usize {
        match self.least {
            Some(least) => usize::try_from(code - i128::from(least)).unwrap_or(usize::MAX),
            // Multiplying by the golden ratio spreads neighbouring values evenly.
            None => {
                ((code as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - self.heads.len().trailing_zeros())) as usize
            }
        }
    }

    #[inline]
    fn first_from(&self, mut row: u32, code: i128) -> u32 {
        while row != NO_ROW && self.least.is_none() && self.codes.value(row as usize) != code {
            row = self.next[row as usize];
        }
        row
    }

    #[inline]
    fn first(&self, code: i128) -> u32 {
        self.first_from(self.heads.get(self.slot(code)).copied().unwrap_or(NO_ROW), code)
    }

    /// The rows that have a code.
    pub(super) fn rows_with(&self, code: i128) -> impl Iterator<Item = u32> {
        let some = |row: u32| (row != NO_ROW).then_some(row);
        std::iter::successors(some(self.first(code)), move |row| some(self.first_from(self.next[*row as usize], code)))
    }

    /// For each of `wanted`, one row that has that code, or [`NO_ROW`].
    pub(super) fn first_of_each(&self, wanted: &KeyCodes) -> Vec<u32> {
        let mut rows = wanted.map(|code| self.first(code));
        wanted.nulls().iter().for_each(|nulls| (!nulls.inner()).set_indices().for_each(|row| rows[row] = NO_ROW));
        rows
    }
}

/// A set of keys, which may have NULL.
#[derive(Debug)]
pub(crate) struct KeySet {
    members: KeyMembers,
    has_null: bool,
}

#[derive(Debug)]
enum KeyMembers {
    /// A bit for each code from `least` on. The last word is 0, and stands for all codes out of range.
    Bitmap {
        least: i64,
        words: Vec<u64>,
    },
    Hashed(KeyTable),
}

impl KeySet {
    /// A bitmap of this many bits fits in a processor's own cache.
    const FEW_BITS: usize = 1 << 22;

    pub(crate) fn new(keys: impl IntoIterator<Item = Option<i128>>) -> Self {
        let mut has_null = false;
        let mut codes: Vec<_> = keys.into_iter().inspect(|it| has_null |= it.is_none()).flatten().collect();
        let end = |code: Option<&i128>| i64::try_from(*code?).ok();
        if let Some((least, most)) = end(codes.iter().min()).zip(end(codes.iter().max()))
            && most.abs_diff(least) < Self::FEW_BITS.max(64 * codes.len()) as u64
        {
            let mut words = vec![0; most.abs_diff(least) as usize / 64 + 2];
            codes
                .iter()
                .map(|code| (*code as i64).abs_diff(least) as usize)
                .for_each(|bit| words[bit / 64] |= 1 << (bit % 64));
            return Self { members: KeyMembers::Bitmap { least, words }, has_null };
        }
        codes.sort_unstable();
        codes.dedup();
        let spread = (KeyTable::FEW_SLOTS / codes.len().max(1)).clamp(4, 4096);
        Self { members: KeyMembers::Hashed(KeyTable::new(KeyCodes::Hashed(codes.into()), spread)), has_null }
    }

    pub(crate) fn of_groups(columns: &[ArrayRef], seed: u64) -> Result<Self> {
        let codes = KeyCodes::of_groups(columns, seed)?;
        Ok(Self::new((0..codes.len()).map(|row| codes.get(row))))
    }

    /// Which of `wanted` it has.
    #[allow(clippy::useless_conversion, reason = "only one of the three types is an i128 already")]
    pub(crate) fn has_each(&self, wanted: &KeyCodes) -> BooleanBuffer {
        let found = with_array!(wanted, codes => {
            let codes = &codes.values()[..];
            match &self.members {
                KeyMembers::Bitmap { least, words } => each_bit(codes, |code| {
                    let bit = i64::try_from(i128::from(code)).map_or(u64::MAX, |it| it.wrapping_sub(*least) as u64);
                    words[((bit / 64) as usize).min(words.len() - 1)] >> (bit % 64) & 1 == 1
                }),
                KeyMembers::Hashed(table) => each_bit(codes, |code| table.first(i128::from(code)) != NO_ROW),
            }
        });
        match wanted.nulls() {
            Some(nulls) if self.has_null => &found | &!nulls.inner(),
            Some(nulls) => &found & nulls.inner(),
            None => found,
        }
    }
}

#[inline]
fn each_bit<T: Copy>(codes: &[T], test: impl Fn(T) -> bool) -> BooleanBuffer {
    let word = |codes: &[T]| codes.iter().rev().fold(0_u64, |word, code| word << 1 | u64::from(test(*code)));
    BooleanBuffer::new(codes.chunks(64).map(word).collect::<Vec<_>>().into(), 0, codes.len())
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    #[test]
    fn a_table_finds_just_the_rows_that_have_a_code() {
        for seed in 0..200 {
            let mut rng = Rng::with_seed(seed);
            // The first two spreads are dense, and the others are hashed.
            let spread = rng.choice([3, 500, 1 << 40, i64::MAX]).unwrap();
            let mut keys = |count| -> Vec<_> {
                (0..count).map(|_| (rng.u8(0..9) > 0).then(|| rng.i64(-spread..=spread))).collect()
            };
            let (held, absent) = (keys(seed as usize), keys(50));
            let wanted: Vec<_> = held.iter().chain(&absent).copied().collect();
            let codes = |keys: &[Option<i64>]| KeyCodes::Long(keys.iter().copied().collect());
            let (table, set) = (KeyTable::new(codes(&held), 2), KeySet::new(held.iter().map(|it| it.map(i128::from))));
            let (firsts, found) = (table.first_of_each(&codes(&wanted)), set.has_each(&codes(&wanted)));
            for (place, key) in wanted.iter().enumerate() {
                let expected: Vec<_> =
                    (0..held.len() as u32).rev().filter(|row| key.is_some() && held[*row as usize] == *key).collect();
                assert_eq!(
                    key.iter().flat_map(|key| table.rows_with((*key).into())).collect::<Vec<_>>(),
                    expected,
                    "seed {seed}"
                );
                assert_eq!(firsts[place], expected.first().copied().unwrap_or(NO_ROW), "seed {seed}");
                assert_eq!(found.value(place), held.contains(key), "seed {seed}");
            }
        }
    }
}
