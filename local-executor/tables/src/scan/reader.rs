//! Reads some files row group by row group, skipping as much as the conditions allow.
//!
//! | a row group that is | is narrowed by |
//! |---|---|
//! | anywhere | its range of times, and in a projection that of its keys |
//! | in memory | binary search if it is in time order, and an index on a key |
//! | on disk | the statistics of the row group and of its pages |
//!
//! The output may still hold rows that fail the conditions.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{Array, RecordBatch, RecordBatchOptions, UInt32Array, new_null_array};
use datafusion::arrow::compute::{concat_batches, filter_record_batch, take_record_batch};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::datasource::physical_plan::parquet::{ParquetAccessPlan, RowGroupAccess};
use datafusion::logical_expr::Expr;
use datafusion::parquet::arrow::ProjectionMask;
use datafusion::parquet::arrow::arrow_reader::{ParquetRecordBatchReaderBuilder, RowSelection};
use hopgate_exec::{bytes_of, rows_per_batch};
use hopgate_types::time::Nanos;
use hopgate_types::{Result, SqlError};
use parking_lot::Mutex;

use super::cache::CachedColumn;
use super::footer::Footer;
use super::index::{KeyIndex, KeyLookup, intersection};
use super::pruning::Pruning;
use super::{FileScan, WantedTimes};
use crate::layout::{converted, stored_schema};
use crate::log::{corrupt, unreadable};
use crate::{CachePolicy, DataFile, Table, TimeSpans, conform};

/// Batches that are read as they are asked for, which may block.
pub type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// For each column that is read, its index in the file and its values, if the file has it.
type CachedColumns = Vec<Option<(usize, Arc<CachedColumn>)>>;

/// A scan's columns and conditions, with the files that are left after pruning.
#[derive(Debug)]
pub struct FileReader {
    pub(super) table: Arc<Table>,
    pub(crate) files: Vec<Arc<DataFile>>,
    pub(super) schema: SchemaRef,
    conditions: Vec<Expr>,
    pub(crate) wanted: WantedTimes,
    lookups: Vec<KeyLookup>,
    /// The filters built for the last file read from disk, which usually fit the next file too.
    pruning: Mutex<Option<Pruning>>,
}

/// The read of one row group, which is the unit of parallel work.
pub struct RowGroupRead {
    reading: Arc<FileReader>,
    file: Arc<DataFile>,
    footer: Arc<Footer>,
    pub(crate) row_group: usize,
    source: RowGroupSource,
}

enum RowGroupSource {
    /// The row group is read through the cache, and missing columns are loaded into it.
    Cache,
    Disk(Option<RowSelection>),
}

impl FileScan {
    /// A reader of the scan's columns. Each of `conditions` must hold for all rows that are needed.
    pub fn reading(mut self, conditions: Vec<Expr>) -> FileReader {
        let wanted = self.table.wanted(&conditions);
        let mut passes = self.table.layout().passing(&self.files, &conditions).into_iter();
        self.files.retain(|file| passes.next() == Some(true) && file.rows_wanted(&wanted) > 0);
        let is_hot = self.table.cache_policy == CachePolicy::Hot;
        let lookups = if is_hot { KeyLookup::all(&conditions, &self.schema) } else { Vec::new() };
        let Self { table, files, schema } = self;
        FileReader { table, files, schema, conditions, wanted, lookups, pruning: Mutex::default() }
    }
}

impl FileReader {
    /// The same reader, with more conditions.
    pub fn narrowed(&self, more: impl IntoIterator<Item = Expr>) -> Self {
        let scan = FileScan { table: self.table.clone(), files: self.files.clone(), schema: self.schema.clone() };
        scan.reading(self.conditions.iter().cloned().chain(more).collect())
    }

    /// The estimated work, as a number of narrow rows. A wide row, such as one with a long list, counts as several.
    pub fn effort(&self) -> u64 {
        self.files.iter().map(|file| file.rows_wanted(&self.wanted) * (file.bytes / file.rows.max(1) / 16).max(1)).sum()
    }

    /// All of the rows, if they are cached and take at most `room` bytes. Their size is subtracted from `room`.
    pub fn in_memory(&self, room: &mut usize) -> Result<Option<Vec<RecordBatch>>> {
        let mut batches = Vec::new();
        for file in &self.files {
            let Some(rows) = self.file_in_memory(file, room)? else { return Ok(None) };
            batches.extend(rows);
        }
        Ok(Some(batches))
    }

    pub(crate) fn file_in_memory(&self, file: &DataFile, room: &mut usize) -> Result<Option<Vec<RecordBatch>>> {
        let Some(footer) = self.table.cache.footer(file) else { return Ok(None) };
        let mut batches = Vec::new();
        for row_group in self.row_groups(&footer) {
            let Some(rows) = self.cached(file, &footer, row_group, false)? else { return Ok(None) };
            let Some(left) = room.checked_sub(rows.iter().map(bytes_of).sum()) else { return Ok(None) };
            *room = left;
            batches.extend(rows);
        }
        Ok(Some(batches))
    }

    /// One read for each row group that survives pruning, for threads to share. This blocks.
    pub fn morsels(self: &Arc<Self>) -> Result<Vec<RowGroupRead>> {
        let (mut morsels, mut room) = (Vec::new(), self.room());
        for file in &self.files {
            morsels.extend(self.morsels_in(file, &mut room)?);
        }
        Ok(morsels)
    }

    /// The bytes that a scan may load into the cache: half of it, so that a large scan does not evict its own data.
    pub(crate) fn room(&self) -> usize {
        if self.table.cache_policy == CachePolicy::Hot { self.table.cache.capacity() / 2 } else { 0 }
    }

    pub(crate) fn morsels_in(self: &Arc<Self>, file: &Arc<DataFile>, room: &mut usize) -> Result<Vec<RowGroupRead>> {
        let footer = self.table.footer(file)?;
        let (mut morsels, mut access) = (Vec::new(), None);
        for row_group in self.row_groups(&footer) {
            let places = || self.columns(&footer).flatten().map(|column| (row_group, column));
            let left = room.checked_sub(places().map(|place| footer.decoded_bytes(place)).sum());
            *room = left.unwrap_or(0);
            let source = if left.is_some() || places().all(|place| self.table.cache.column(file, place).is_some()) {
                RowGroupSource::Cache
            } else {
                match &access.get_or_insert_with(|| self.access(&footer)).inner()[row_group] {
                    RowGroupAccess::Skip => continue,
                    RowGroupAccess::Scan => RowGroupSource::Disk(None),
                    RowGroupAccess::Selection(rows) => RowGroupSource::Disk(Some(rows.clone())),
                }
            };
            morsels.push(RowGroupRead {
                reading: self.clone(),
                file: file.clone(),
                footer: footer.clone(),
                row_group,
                source,
            });
        }
        Ok(morsels)
    }

    /// The estimated bytes per row in the file's widest wanted row group. This blocks.
    pub(crate) fn row_bytes(&self, file: &DataFile) -> Result<usize> {
        if self.schema.fields().iter().all(|field| field.data_type().is_primitive()) {
            return Ok(0);
        }
        let footer = self.table.footer(file)?;
        Ok(self.row_groups(&footer).map(|row_group| footer.row_bytes(row_group, &self.schema)).max().unwrap_or(0))
    }

    fn access(&self, footer: &Footer) -> ParquetAccessPlan {
        let mut pruning = self.pruning.lock();
        pruning.take_if(|it| !it.fits(footer));
        let pruning = pruning.get_or_insert_with(|| Pruning::new(&self.schema, footer, &self.conditions, &self.wanted));
        pruning.access(footer, self.row_groups(footer))
    }

    /// The row groups that may have wanted times and keys.
    pub(super) fn row_groups(&self, footer: &Footer) -> impl Iterator<Item = usize> + use<> {
        let has_times = |spans: &TimeSpans| self.wanted.iter().all(|(column, times)| spans.meet(column, times));
        let mut is_wanted: Vec<_> = footer.times.iter().map(has_times).collect();
        for lookup in self.lookups.iter().filter(|_| footer.times.len() > 1) {
            if let Some(bounds) = footer.bounds(self.schema.field(lookup.column).name()) {
                lookup.prune(bounds, &mut is_wanted);
            }
        }
        (0..is_wanted.len()).filter(move |row_group| is_wanted[*row_group])
    }

    /// The index in the file of each column that is read.
    pub(super) fn columns(&self, footer: &Footer) -> impl Iterator<Item = Option<usize>> {
        self.schema.fields().iter().map(|field| footer.column(field.name()))
    }

    /// A row group's columns from the cache. A missing column is loaded if `loads` is set, and otherwise the result is
    /// `None`.
    fn row_group(
        &self,
        file: &DataFile,
        footer: &Footer,
        row_group: usize,
        loads: bool,
    ) -> Result<Option<(RecordBatch, CachedColumns)>> {
        let (cache, rows) = (&self.table.cache, footer.rows(row_group));
        let mut columns = Vec::with_capacity(self.schema.fields().len());
        for column in self.columns(footer) {
            columns.push(match column.map(|column| (column, cache.column(file, (row_group, column)))) {
                None => None,
                Some((column, Some(cached))) => Some((column, cached)),
                Some((column, None)) if loads => Some((column, self.load(file, footer, row_group, column)?)),
                Some((_, None)) => return Ok(None),
            });
        }
        let arrays = self.schema.fields().iter().zip(&columns).map(|(field, column)| match column {
            Some((_, cached)) => converted(&cached.values, field.data_type()),
            None => Ok(new_null_array(field.data_type(), rows)),
        });
        let count = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(Some((
            RecordBatch::try_new_with_options(self.schema.clone(), arrays.collect::<Result<_>>()?, &count)?,
            columns,
        )))
    }

    /// A whole row group, including its deleted rows, read through the cache.
    pub(crate) fn stored_row_group(&self, file: &DataFile, footer: &Footer, row_group: usize) -> Result<RecordBatch> {
        self.row_group(file, footer, row_group, true)?
            .map(|it| it.0)
            .ok_or_else(|| SqlError::internal("a row group was not loaded"))
    }

    /// The live rows of a cached row group that may meet the conditions. `loads` allows filling the cache.
    fn cached(
        &self,
        file: &DataFile,
        footer: &Footer,
        row_group: usize,
        loads: bool,
    ) -> Result<Option<Vec<RecordBatch>>> {
        let Some((batch, columns)) = self.row_group(file, footer, row_group, loads)? else { return Ok(None) };
        let (cache, rows) = (&self.table.cache, batch.num_rows());
        let runs = self.runs(&columns).unwrap_or_else(|| std::iter::once(0..rows).collect());

        let mut indexes = Vec::new();
        for lookup in self.lookups.iter().filter(|_| rows >= KeyIndex::FEWEST_ROWS) {
            let field = self.schema.field(lookup.column);
            let cached = columns[lookup.column].as_ref().filter(|(_, it)| it.values.data_type() == field.data_type());
            let Some((column, cached)) = cached else { continue };
            let index = match cache.index(file, (row_group, *column)) {
                Some(index) => index,
                None if loads => cache.keep_index(file, (row_group, *column), KeyIndex::new(&cached.values)?),
                None => return Ok(None),
            };
            indexes.extend(index.has_type(field.data_type()).then_some((index, lookup)));
        }
        let found = indexes.iter().map(|(index, lookup)| index.find(lookup)).collect::<Result<_>>()?;
        let found = intersection(found, &runs, rows);
        Ok(Some(match (found, file.deleted.as_ref().and_then(|_| file.mask(footer.rows_in(row_group)))) {
            (Some(found), _) if found.is_empty() => Vec::new(),
            (Some(found), None) => vec![take_record_batch(&batch, &found)?],
            (None, None) => runs.into_iter().map(|run| batch.slice(run.start, run.len())).collect(),
            (Some(found), Some(mask)) => {
                let live: UInt32Array =
                    found.values().iter().copied().filter(|row| mask.value(*row as usize)).collect();
                vec![take_record_batch(&batch, &live)?]
            }
            (None, Some(mask)) => {
                let live = |run: Range<usize>| {
                    filter_record_batch(&batch.slice(run.start, run.len()), &mask.slice(run.start, run.len()))
                };
                runs.into_iter().map(live).collect::<Result<_, _>>()?
            }
        }))
    }

    /// The ranges of rows whose times are wanted, if one of the restricted time columns is sorted.
    fn runs(&self, columns: &[Option<(usize, Arc<CachedColumn>)>]) -> Option<Vec<Range<usize>>> {
        let (wanted, (times, tick)) = self.wanted.iter().find_map(|(time_column, wanted)| {
            Some((wanted, columns[self.schema.fields().find(time_column)?.0].as_ref()?.1.order.as_ref()?))
        })?;
        let nulls = times.null_count();
        let row_of =
            |time: Nanos| nulls + times.values()[nulls..].partition_point(|value| Nanos::from(*value) * tick < time);
        let runs = wanted.ranges().iter().map(|range| row_of(range.start)..row_of(range.end));
        Some(wanted.has_null().then_some(0..nulls).into_iter().chain(runs).filter(|run| !run.is_empty()).collect())
    }

    fn load(&self, file: &DataFile, footer: &Footer, row_group: usize, column: usize) -> Result<Arc<CachedColumn>> {
        let field = footer.parquet.schema().field(column);
        let schema = Arc::new(Schema::new(vec![field.clone()]));
        let batches = self.decode(file, footer, row_group, schema.clone(), None, footer.rows(row_group))?;
        let mut values = concat_batches(&schema, &batches.collect::<Result<Vec<_>>>()?)?.remove_column(0);
        // The cache serves readers that may know the column by a narrower or a wider type, so nothing may be lost.
        let (wanted, stored) = (self.schema.field_with_name(field.name())?, field.data_type());
        if stored_schema(&Schema::new(vec![wanted.clone()])).field(0).data_type() == stored {
            let own = converted(&values, wanted.data_type())?;
            if !stored.is_temporal() || *converted(&own, stored)? == *values {
                values = own;
            }
        }
        values.shrink_to_fit();
        Ok(self.table.cache.keep_column(file, (row_group, column), values))
    }

    pub(super) fn decode(
        &self,
        file: &DataFile,
        footer: &Footer,
        row_group: usize,
        schema: SchemaRef,
        rows: Option<RowSelection>,
        batch_rows: usize,
    ) -> Result<Batches> {
        let path = self.table.path_of(file)?;
        let columns = schema.fields().iter().filter_map(|field| footer.column(field.name()));
        let mask = ProjectionMask::roots(footer.parquet.parquet_schema(), columns);
        let leaves =
            footer.row_group(row_group).columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
        let opened = path.open(file.bytes)?.with_columns(leaves.map(|(_, leaf)| leaf))?;
        let mut reader = ParquetRecordBatchReaderBuilder::new_with_metadata(opened, footer.parquet.clone())
            .with_projection(mask)
            .with_row_groups(vec![row_group])
            .with_batch_size(batch_rows);
        if let Some(rows) = rows {
            reader = reader.with_row_selection(rows);
        }
        let reader = reader.build().map_err(|error| unreadable(&path, error))?;
        Ok(Box::new(reader.map(move |batch| conform(&batch.map_err(|error| corrupt(&path, error))?, &schema))))
    }
}

impl RowGroupRead {
    pub(crate) fn is_for_cache(&self) -> bool {
        matches!(self.source, RowGroupSource::Cache)
    }

    /// Nothing is read before the first batch is asked for.
    pub fn read(self) -> Batches {
        Box::new(
            std::iter::once(self)
                .flat_map(|morsel| morsel.open().unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))),
        )
    }

    fn open(self) -> Result<Batches> {
        let Self { reading, file, footer, row_group, source } = self;
        match source {
            RowGroupSource::Cache => {
                Ok(Box::new(reading.cached(&file, &footer, row_group, true)?.into_iter().flatten().map(Ok)))
            }
            RowGroupSource::Disk(rows) => {
                let live = file.mask(footer.rows_in(row_group)).map(|mask| RowSelection::from_filters(&[mask]));
                let rows = rows.into_iter().chain(live).reduce(|a, b| a.intersection(&b));
                let batch_rows = rows_per_batch(footer.row_bytes(row_group, &reading.schema));
                reading.decode(&file, &footer, row_group, reading.schema.clone(), rows, batch_rows)
            }
        }
    }
}
