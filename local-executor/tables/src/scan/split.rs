//! Scan splits: parts of a scan that can be sent to a process that does not have the table open.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use hopgate_exec::EmitBatch;
use hopgate_types::{Result, SqlError};
use serde::{Deserialize, Serialize};

use super::cache::FileCache;
use super::reader::RowGroupRead;
use super::{FileScan, WantedTimes};
use crate::io::Location;
use crate::{CachePolicy, DataFile, Snapshot, Table, TableLayout};

#[derive(Debug, Serialize, Deserialize)]
pub struct ScanSplit {
    directory: String,
    /// Each file as text, with a remainder. The split reads the row groups whose index modulo `stride` is that
    /// remainder.
    files: Vec<(String, usize)>,
    stride: usize,
    wanted: WantedTimes,
}

impl FileScan {
    /// Divides the rows that may meet the conditions into `shares` splits.
    pub fn scan_splits(&self, conditions: &[Expr], shares: usize) -> Vec<ScanSplit> {
        let mut reading = self.clone().reading(conditions.to_vec());
        reading.files.sort_by_key(|file| std::cmp::Reverse(file.rows));
        let (directory, stride) = (self.table.directory.to_string(), shares.div_ceil(reading.files.len().max(1)));
        let all = || reading.files.iter().flat_map(|file| (0..stride).map(move |remainder| (file, remainder)));
        let share = |share| {
            let files =
                all().skip(share).step_by(shares).map(|(file, remainder)| (file.to_text(), remainder)).collect();
            ScanSplit { directory: directory.clone(), files, stride, wanted: reading.wanted.clone() }
        };
        (0..shares).map(share).collect()
    }
}

impl ScanSplit {
    /// Reads the split's rows and passes them to `emit`. It blocks.
    pub fn read(self, schema: SchemaRef, conditions: &[Expr], cache: FileCache, emit: EmitBatch<'_>) -> Result<()> {
        let (directory, layout) =
            (Location::parse(&self.directory, &|_| None)?, TableLayout::new(schema.clone(), Vec::new())?);
        let table = Table::new(directory, String::new(), layout, cache, CachePolicy::Fresh, Snapshot::default());
        let mut reading = FileScan { table, files: Vec::new(), schema }.reading(conditions.to_vec());
        reading.wanted = self.wanted;
        let reading = Arc::new(reading);
        for (file, remainder) in self.files {
            let file = DataFile::from_text(&file).ok_or_else(|| SqlError::internal("a scan split names no file"))?;
            let morsels =
                reading.morsels_in(&file, &mut 0)?.into_iter().filter(|it| it.row_group % self.stride == remainder);
            morsels.flat_map(RowGroupRead::read).try_for_each(|batch| emit(batch?))?;
        }
        Ok(())
    }
}
