//! Late materialization: reads a few columns of each row group to choose rows, and the other columns only for those.
//!
//! Such a search tends to be repeated, as for each change to a dimension. So the columns that it chooses by go into the
//! cache if they fit in half of it, and the others too if all do.

use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{concat_batches, filter_record_batch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::parquet::arrow::arrow_reader::RowSelection;
use hopgate_exec::rows_per_batch;
use hopgate_types::Result;

use super::FileScan;
use super::footer::Footer;
use super::reader::{Batches, FileReader};
use crate::DataFile;

/// Chooses rows by some of their columns.
pub trait RowSelector: std::fmt::Debug + Send + Sync {
    fn columns(&self) -> &SchemaRef;

    /// A bit for each of `rows`, which may include deleted ones.
    fn select(&self, rows: &RecordBatch) -> Result<BooleanBuffer>;
}

/// What all row groups of one search share.
struct SelectiveScan {
    selector: Arc<dyn RowSelector>,
    /// The readers of the selector's columns and of the scan's, each with whether it may fill the cache.
    keys: (FileReader, bool),
    rest: (Arc<FileReader>, bool),
}

/// The search of one row group, which is the unit of parallel work.
pub struct SelectiveRead {
    scan: Arc<SelectiveScan>,
    file: Arc<DataFile>,
    footer: Arc<Footer>,
    row_group: usize,
}

/// The live rows that were chosen in one row group.
pub struct SelectedRows {
    pub file: Arc<DataFile>,
    pub batches: Batches,
    first_row: u64,
    mask: BooleanBuffer,
}

impl SelectedRows {
    /// Their row numbers within the file.
    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        self.mask.set_indices().map(|row| self.first_row + row as u64)
    }
}

impl FileReader {
    /// One search for each row group that has wanted times. This blocks.
    pub fn selective_morsels(self: &Arc<Self>, selector: Arc<dyn RowSelector>) -> Result<Vec<SelectiveRead>> {
        let keys = FileScan { table: self.table.clone(), files: Vec::new(), schema: selector.columns().clone() };
        let keys = keys.reading(Vec::new());
        let (mut row_groups, mut key_bytes, mut all_bytes) = (Vec::new(), 0, 0);
        for file in &self.files {
            let footer = self.table.footer(file)?;
            for row_group in self.row_groups(&footer) {
                key_bytes += keys.decoded_bytes(&footer, row_group);
                all_bytes += self.decoded_bytes(&footer, row_group);
                row_groups.push((file.clone(), footer.clone(), row_group));
            }
        }
        let room = self.table.cache.capacity() / 2;
        let scan = Arc::new(SelectiveScan {
            selector,
            keys: (keys, key_bytes <= room),
            rest: (self.clone(), key_bytes + all_bytes <= room),
        });
        let read = |(file, footer, row_group)| SelectiveRead { scan: scan.clone(), file, footer, row_group };
        Ok(row_groups.into_iter().map(read).collect())
    }

    fn decoded_bytes(&self, footer: &Footer, row_group: usize) -> usize {
        let columns = self.schema.fields().iter().zip(self.columns(footer));
        let bytes = columns.map(|(field, column)| match field.data_type().primitive_width() {
            Some(width) => width * footer.rows(row_group),
            None => column.map_or(0, |column| footer.decoded_bytes((row_group, column))),
        });
        bytes.sum()
    }
}

impl SelectiveRead {
    /// Returns `None` if no row is chosen. This blocks, and so does advancing the batches.
    pub fn read(self) -> Result<Option<SelectedRows>> {
        let Self { scan, file, footer, row_group } = self;
        let ((keys, caches_keys), (rest, caches_rest)) = (&scan.keys, &scan.rest);
        let (numbers, rows) = (footer.rows_in(row_group), footer.rows(row_group));
        let key_columns = if *caches_keys {
            keys.stored_row_group(&file, &footer, row_group)?
        } else {
            let batches = keys.decode(&file, &footer, row_group, keys.schema.clone(), None, rows)?;
            concat_batches(&keys.schema, &batches.collect::<Result<Vec<_>>>()?)?
        };
        let chosen = scan.selector.select(&key_columns)?;
        let mask = file.mask(numbers.clone()).map_or_else(|| chosen.clone(), |live| live.values() & &chosen);
        if mask.count_set_bits() == 0 {
            return Ok(None);
        }
        let filter = BooleanArray::from(mask.clone());
        let batches: Batches = if *caches_rest {
            Box::new(std::iter::once(Ok(filter_record_batch(
                &rest.stored_row_group(&file, &footer, row_group)?,
                &filter,
            )?)))
        } else {
            let batch_rows = rows_per_batch(footer.row_bytes(row_group, &rest.schema));
            rest.decode(
                &file,
                &footer,
                row_group,
                rest.schema.clone(),
                Some(RowSelection::from_filters(&[filter])),
                batch_rows,
            )?
        };
        Ok(Some(SelectedRows { file, batches, first_row: numbers.start, mask }))
    }
}
