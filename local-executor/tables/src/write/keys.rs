//! Upserts by PRIMARY KEY. Of the rows that share a key, the last written stays and the others are marked as deleted.

use hopgate_types::print::to_text;
use hopgate_types::time::Zone;
use hopgate_types::{Dialect, SqlState};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{RecordBatch, UInt32Array};
use datafusion::arrow::compute::take_record_batch;
use datafusion::arrow::row::{RowConverter, SortField};
use hopgate_types::{Result, key_of};
use roaring::RoaringTreemap;

use super::transaction::StagedWrites;
use crate::{DataFile, FileScan, conform};

/// About how many new keys are looked up in one pass over the table's keys.
const KEYS_PER_PASS: usize = 1 << 20;

/// A lookup in a file's indexes costs about as much as to hash this many of its keys.
const ROWS_PER_LOOKUP: u64 = 256;

/// The rows of a row group by the hashes of their keys. Each entry has the top of a hash above the number of its row.
struct HashIndex(Vec<u64>);

impl HashIndex {
    const ROW_BITS: u32 = 24;

    fn tag(hash: u128) -> u64 {
        hash as u64 >> Self::ROW_BITS
    }

    fn new(hashes: &[u128]) -> Self {
        let mut entries: Vec<_> =
            hashes.iter().zip(0..).map(|(hash, row)| Self::tag(*hash) << Self::ROW_BITS | row).collect();
        entries.sort_unstable();
        Self(entries)
    }

    /// The rows that may have a key with this hash.
    fn rows(&self, hash: u128) -> impl Iterator<Item = usize> {
        let tag = Self::tag(hash);
        let from = &self.0[self.0.partition_point(|it| it >> Self::ROW_BITS < tag)..];
        from.iter().take_while(move |it| *it >> Self::ROW_BITS == tag).map(|it| (it % (1 << Self::ROW_BITS)) as usize)
    }
}

/// A file that a write transaction added, or keys that it deleted, since it last deduplicated its keys.
#[derive(Debug, Clone)]
pub(crate) enum KeyEvent {
    Came(Arc<str>),
    Went(RecordBatch),
}

/// A set of keys, each represented by a 128-bit hash with a secret seed.
type KeyHashes = std::collections::HashSet<u128, foldhash::fast::RandomState>;

pub(crate) static SEED: LazyLock<u64> = LazyLock::new(|| uuid::Uuid::new_v4().as_u64_pair().0);

fn hashes(keys: &RecordBatch) -> Result<Vec<u128>> {
    let fields = keys.columns().iter().map(|column| SortField::new(column.data_type().clone()));
    let rows =
        RowConverter::new(fields.collect())?.convert_columns(&keys.columns().iter().map(key_of).collect::<Vec<_>>())?;
    Ok(rows.iter().map(|row| xxhash_rust::xxh3::xxh3_128_with_seed(row.as_ref(), *SEED)).collect())
}

impl StagedWrites {
    /// Applies the key events, newest first, so that at most one row is left for each key. The caller holds the table
    /// lock.
    pub(crate) fn settle(&mut self) -> Result<()> {
        self.close_file()?;
        let (mut keys, mut newer) = (KeyHashes::default(), Vec::new());
        while let Some(event) = self.events.pop() {
            match event {
                KeyEvent::Went(rows) => keys.extend(hashes(&conform(&rows, &self.layout.key)?)?),
                KeyEvent::Came(name) => {
                    if let Some(file) = self.own_files().into_iter().find(|file| file.name == name) {
                        self.delete_where(&file, |key| !keys.insert(key))?;
                    }
                    newer.push(name);
                }
            }
            if keys.len() >= KEYS_PER_PASS || self.events.is_empty() {
                let all = self.snapshot();
                let index_bytes =
                    all.files.iter().map(|file| file.stored_rows() as usize * size_of::<u64>()).sum::<usize>();
                for file in all.files.iter().filter(|file| !newer.contains(&file.name)) {
                    if keys.len() as u64 * ROWS_PER_LOOKUP < file.rows && index_bytes <= self.table.cache.capacity() / 2
                    {
                        self.delete_keys(file, &keys)?;
                    } else {
                        self.delete_where(file, |key| keys.contains(&key))?;
                    }
                }
                keys.clear();
            }
        }
        Ok(())
    }

    /// Deletes rows whose keys newer rows have, or fails if the transaction refuses duplicates.
    fn replace(&mut self, file: &Arc<DataFile>, doomed: RoaringTreemap) -> Result<()> {
        let Some(first) = doomed.min().filter(|_| self.refuses_duplicates) else { return self.delete(file, doomed) };
        let scan = FileScan { table: self.table.clone(), files: Vec::new(), schema: self.layout.key.clone() };
        let footer = self.table.footer(file)?;
        let row_group = (0..footer.times.len()).find(|it| footer.rows_in(*it).contains(&first)).unwrap_or_default();
        let keys = scan.reading(Vec::new()).stored_row_group(file, &footer, row_group)?;
        let key = keys.slice((first - footer.rows_in(row_group).start) as usize, 1);
        let values =
            key.columns().iter().map(|it| Ok(to_text(it, Dialect::Postgres, &Zone::default())?.value(0).into()));
        Err(SqlState::UniqueViolation.error(values.collect::<Result<Vec<String>>>()?.join(", ")))
    }

    /// Deletes the live rows of a file that have one of a few keys.
    fn delete_keys(&mut self, file: &Arc<DataFile>, keys: &KeyHashes) -> Result<()> {
        let scan = FileScan { table: self.table.clone(), files: Vec::new(), schema: self.layout.key.clone() };
        let (reading, footer, mut doomed) = (scan.reading(Vec::new()), self.table.footer(file)?, RoaringTreemap::new());
        // The hashes are of the key's types, which can be widened.
        let first_index = BuildHasherDefault::<DefaultHasher>::default().hash_one(self.layout.key.fields());
        for row_group in 0..footer.times.len() {
            let (stored, purpose) =
                (|| reading.stored_row_group(file, &footer, row_group), first_index.wrapping_add(row_group as u64));
            let index = match self.table.derived::<HashIndex>(file, purpose) {
                Some(index) => index,
                None => {
                    let index = Arc::new(HashIndex::new(&hashes(&stored()?)?));
                    self.table.keep_derived(file, purpose, index.clone(), size_of_val(&index.0[..]));
                    index
                }
            };
            let first = footer.rows_in(row_group).start;
            let is_live = |row: &u32| file.deleted.as_ref().is_none_or(|it| !it.contains(first + u64::from(*row)));
            let rows: UInt32Array =
                keys.iter().flat_map(|key| index.rows(*key)).map(|row| row as u32).filter(is_live).collect();
            if !rows.is_empty() {
                let found = hashes(&take_record_batch(&stored()?, &rows)?)?.into_iter().zip(rows.values());
                doomed.extend(found.filter(|(key, _)| keys.contains(key)).map(|(_, row)| first + u64::from(*row)));
            }
        }
        self.replace(file, doomed)
    }

    /// Deletes the live rows of a file whose key hash `goes` accepts. Rows are visited from the last to the first.
    fn delete_where(&mut self, file: &Arc<DataFile>, mut goes: impl FnMut(u128) -> bool) -> Result<()> {
        let scan = FileScan { table: self.table.clone(), files: Vec::new(), schema: self.layout.key.clone() };
        let (reading, footer, mut doomed) = (scan.reading(Vec::new()), self.table.footer(file)?, RoaringTreemap::new());
        for row_group in (0..footer.times.len()).rev() {
            let places = footer.rows_in(row_group);
            let (mask, keys) =
                (file.mask(places.clone()), hashes(&reading.stored_row_group(file, &footer, row_group)?)?);
            let counted =
                keys.into_iter().enumerate().rev().filter(|(row, _)| mask.as_ref().is_none_or(|it| it.value(*row)));
            let found: Vec<_> =
                counted.filter(|(_, key)| goes(*key)).map(|(row, _)| places.start + row as u64).collect();
            doomed.extend(found.into_iter().rev());
        }
        self.replace(file, doomed)
    }
}
