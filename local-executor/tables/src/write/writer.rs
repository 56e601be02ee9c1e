//! Writes and reads a table's Parquet files. All I/O here blocks.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::parquet::arrow::arrow_reader::{ParquetRecordBatchReaderBuilder, RowSelection};
use datafusion::parquet::arrow::{ArrowWriter, ProjectionMask};
use datafusion::parquet::errors::ParquetError;
use hopgate_exec::{bytes_of, rows_per_batch};
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;

use super::encodings::encodings;
use super::partitions::Partition;
use crate::io::{Checksum, FileOutput, Location};
use crate::log::{bounds_of, corrupt, unreadable};
use crate::scan::Footer;
use crate::{Batches, CachePolicy, DataFile, FileCache, Table, TableLayout, TimeSpans, conform};

/// A new file's rows go straight into the cache if they take at most this many bytes.
const RETAINED_BYTES: usize = 4 << 20;

/// A row group ends once its rows take this many bytes in memory. The open ones of all partitions share this much.
const ROW_GROUP_BYTES: usize = 32 << 20;

/// Removes a file that never made it into a commit from its directory and from the cache.
#[derive(Debug)]
struct OrphanFileGuard(Mutex<Option<(Location, String, FileCache)>>);

impl Drop for OrphanFileGuard {
    fn drop(&mut self) {
        if let Some((path, name, cache)) = self.0.get_mut().take() {
            cache.forget(&name);
            path.discard(Location::remove);
        }
    }
}

/// A file that is on disk but in no commit yet. It is removed unless it is kept.
#[derive(Debug, Clone)]
pub(crate) struct StagedFile {
    pub(crate) file: Arc<DataFile>,
    orphan_guard: Arc<OrphanFileGuard>,
}

impl StagedFile {
    /// Stages a file that is in the table already, and so must survive a rollback.
    pub(crate) fn again(file: Arc<DataFile>) -> Self {
        Self { file, orphan_guard: Arc::new(OrphanFileGuard(Mutex::new(None))) }
    }

    pub(crate) fn is_new(&self) -> bool {
        self.orphan_guard.0.lock().is_some()
    }

    pub(crate) fn keep(self) {
        *self.orphan_guard.0.lock() = None;
    }
}

/// The files that are being written, one for each partition, with the most recently written last.
#[derive(Default)]
pub(crate) struct PartitionWriters(Vec<FileWriter>);

impl PartitionWriters {
    const MOST_OPEN: usize = 16;

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Writes rows to their partitions' files, and returns any files that were finished on the way.
    pub(crate) fn write(
        &mut self,
        table: &Table,
        layout: &Arc<TableLayout>,
        batches: &[RecordBatch],
    ) -> Result<Vec<StagedFile>> {
        let (mut lots, mut finished) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for batch in batches {
            layout
                .split(batch)?
                .into_iter()
                .for_each(|(partition, rows)| lots.entry(partition).or_default().push(rows));
        }
        for (partition, rows) in lots.iter().flat_map(|(partition, lot)| lot.iter().map(move |rows| (partition, rows)))
        {
            let mut writer = match self.0.iter().position(|it| it.partition == *partition) {
                Some(place) => self.0.remove(place),
                None => FileWriter::new(table, layout.clone(), partition.clone(), rows)?,
            };
            writer.write(rows)?;
            if writer.is_full() {
                finished.push(writer.finish(table)?);
            } else {
                self.0.push(writer);
            }
            if self.0.len() > Self::MOST_OPEN {
                finished.push(self.0.remove(0).finish(table)?);
            }
            let buffered = |writer: &FileWriter| writer.parquet.in_progress_size();
            if self.0.iter().map(buffered).sum::<usize>() > ROW_GROUP_BYTES
                && let Some(largest) = self.0.iter_mut().max_by_key(|writer| buffered(writer))
            {
                largest.parquet.flush().map_err(failed)?;
                largest.row_group_bytes = 0;
            }
        }
        Ok(finished)
    }

    /// Ends the current row group of each open file.
    pub(crate) fn end_row_group(&mut self) -> Result<()> {
        self.0.iter_mut().try_for_each(|writer| writer.parquet.flush().map_err(failed))
    }

    pub(crate) fn finish(&mut self, table: &Table) -> Result<Vec<StagedFile>> {
        self.0.drain(..).map(|writer| writer.finish(table)).collect()
    }
}

struct FileWriter {
    layout: Arc<TableLayout>,
    partition: Partition,
    name: String,
    parquet: ArrowWriter<FileOutput>,
    orphan_guard: OrphanFileGuard,
    rows: u64,
    row_group_bytes: usize,
    times: Option<TimeSpans>,
    /// The rows so far, while they are few enough for the cache, and how many more bytes may come.
    retained: Option<(Vec<RecordBatch>, usize)>,
}

fn failed(error: ParquetError) -> SqlError {
    match &error {
        ParquetError::External(cause) if let Some(cause) = cause.downcast_ref() => {
            SqlError::io("write a data file", cause)
        }
        _ => SqlState::IoError.error(format!("could not write a data file: {error}")),
    }
}

impl FileWriter {
    fn new(table: &Table, layout: Arc<TableLayout>, partition: Partition, sample: &RecordBatch) -> Result<Self> {
        let name = format!("part-{}.parquet", uuid::Uuid::new_v4());
        let path = table.directory.join(&name);
        let file = path.create()?;
        let orphan_guard = OrphanFileGuard(Mutex::new(Some((path, name.clone(), table.cache.clone()))));
        // A column chunk is cached whole, so a hot table has small row groups.
        let (rows, bytes) = match table.cache_policy {
            CachePolicy::Fresh => (128 << 10, ROW_GROUP_BYTES),
            CachePolicy::Hot => (64 << 10, 1 << 20),
        };
        let properties = encodings(&layout.stored, sample)
            .map_err(failed)?
            .set_max_row_group_row_count(Some(rows))
            .set_max_row_group_bytes(Some(bytes));
        let parquet = ArrowWriter::try_new(file, layout.stored.clone(), Some(properties.build())).map_err(failed)?;
        let room = RETAINED_BYTES.min(table.cache.capacity() / 4);
        Ok(Self {
            layout,
            partition,
            name,
            parquet,
            orphan_guard,
            rows: 0,
            row_group_bytes: 0,
            times: None,
            retained: Some((Vec::new(), room)),
        })
    }

    fn is_full(&self) -> bool {
        self.rows >= Table::FULL_ROWS
            || (self.parquet.bytes_written() + self.parquet.in_progress_size()) as u64 >= Table::FULL_BYTES
    }

    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let batch = conform(batch, self.layout.schema())?;
        TimeSpans::include(&mut self.times, &self.layout.stored_spans(&batch)?);
        let (stored, step) =
            (conform(&batch, &self.layout.stored)?, rows_per_batch(bytes_of(&batch) / batch.num_rows().max(1)));
        for first in (0..stored.num_rows()).step_by(step) {
            let morsel = stored.slice(first, step.min(stored.num_rows() - first));
            self.parquet.write(&morsel).map_err(failed)?;
            // The Parquet writer limits a row group by its encoded size, which may be a thousandth of its size in
            // memory.
            self.row_group_bytes = if self.parquet.in_progress_rows() < morsel.num_rows() {
                0
            } else {
                self.row_group_bytes + bytes_of(&morsel)
            };
            if self.row_group_bytes >= ROW_GROUP_BYTES {
                self.parquet.flush().map_err(failed)?;
                self.row_group_bytes = 0;
            }
        }
        self.rows += batch.num_rows() as u64;
        self.retained = self.retained.take().and_then(|(mut batches, room)| {
            let room = room.checked_sub(bytes_of(&batch))?;
            batches.push(batch);
            Some((batches, room))
        });
        Ok(())
    }

    fn finish(mut self, table: &Table) -> Result<StagedFile> {
        self.parquet.flush().map_err(failed)?;
        let bounds = bounds_of(&self.layout.stored, self.parquet.flushed_row_groups());
        let path = table.directory.join(&self.name);
        let output = self.parquet.into_inner().map_err(failed)?;
        let (hash, bytes) = (output.hash(), output.finish()?);
        let file = Arc::new(DataFile {
            name: self.name.into(),
            bytes,
            rows: self.rows,
            times: self.times.unwrap_or_default(),
            partition: self.partition,
            bounds,
            deleted: None,
            checksum: Checksum::of_own(hash, &path),
        });
        if let Some((batches, _)) = self.retained {
            let footer = table.cache.keep_footer(&file, Footer::read(&path, bytes)?);
            let (rows, mut first) = (concat_batches(self.layout.schema(), &batches)?, 0);
            for row_group in 0..footer.times.len() {
                for (column, values) in rows.columns().iter().enumerate() {
                    table.cache.keep_column(&file, (row_group, column), values.slice(first, footer.rows(row_group)));
                }
                first += footer.rows(row_group);
            }
        }
        Ok(StagedFile { file, orphan_guard: Arc::new(self.orphan_guard) })
    }
}

impl Table {
    /// A file is full at this many rows or bytes.
    pub(crate) const FULL_ROWS: u64 = 2 * 1024 * 1024;
    pub(crate) const FULL_BYTES: u64 = 128 << 20;

    pub(crate) fn footer(&self, file: &DataFile) -> Result<Arc<Footer>> {
        let read = || Footer::read(&self.path_of(file)?, file.bytes).map(|footer| self.cache.keep_footer(file, footer));
        self.cache.footer(file).map_or_else(read, Ok)
    }

    /// Reads all live rows of a file, in order, as the columns of `schema`.
    pub fn read(
        &self,
        file: &DataFile,
        schema: SchemaRef,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let path = self.path_of(file)?;
        let footer = Footer::read(&path, file.bytes)?;
        let file = file.clone();
        let row_groups = (0..footer.times.len()).map(move |row_group| -> Result<Batches> {
            let columns = schema.fields().iter().filter_map(|field| footer.column(field.name()));
            let mask = ProjectionMask::roots(footer.parquet.parquet_schema(), columns);
            let opened = path.open(file.bytes)?.with_columns(footer.row_group(row_group).columns().iter())?;
            let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(opened, footer.parquet.clone())
                .with_projection(mask);
            let mut reader = reader
                .with_row_groups(vec![row_group])
                .with_batch_size(rows_per_batch(footer.row_bytes(row_group, &schema)));
            if let Some(mask) = file.mask(footer.rows_in(row_group)) {
                reader = reader.with_row_selection(RowSelection::from_filters(&[mask]));
            }
            let reader = reader.build();
            let (reader, path, schema) =
                (reader.map_err(|error| unreadable(&path, error))?, path.clone(), schema.clone());
            Ok(Box::new(reader.map(move |batch| conform(&batch.map_err(|error| corrupt(&path, error))?, &schema))))
        });
        Ok(row_groups.flat_map(|row_group| row_group.unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))))
    }
}
