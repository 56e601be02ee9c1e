//! Upserts by PRIMARY KEY. Of the rows that share a key, the last written stays and the others are marked as deleted.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::row::{RowConverter, SortField};
use hopgate_types::{Result, key_of};
use roaring::RoaringTreemap;

use super::transaction::StagedWrites;
use crate::{DataFile, FileScan, conform};

/// About how many new keys are looked up in one pass over the table's keys.
const KEYS_PER_PASS: usize = 1 << 20;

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
                for file in all.files.iter().filter(|file| !newer.contains(&file.name)) {
                    self.delete_where(file, |key| keys.contains(&key))?;
                }
                keys.clear();
            }
        }
        Ok(())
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
        self.delete(file, doomed)
    }
}
