//! A Parquet file's footer: its row groups, their time ranges, and where their pages are.

use std::sync::OnceLock;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::datatypes::{DataType, Schema, TimeUnit};
use datafusion::parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use datafusion::parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use datafusion::parquet::errors::ParquetError;
use datafusion::parquet::file::metadata::{PageIndexPolicy, RowGroupMetaData};
use hopgate_types::Result;
use hopgate_types::time::{Nanos, raw_values, tick, ticks};

use super::cache::ChunkIndex;
use crate::TimeSpans;
use crate::file::TimeSpan;
use crate::io::Location;
use crate::log::unreadable;

#[derive(Debug)]
pub(crate) struct Footer {
    pub(crate) parquet: ArrowReaderMetadata,
    /// For each row group, the time spans of its timestamp columns.
    pub(crate) times: Vec<TimeSpans>,
    /// For each column, the least and the greatest value of each row group, once they have been asked for.
    bounds: Vec<OnceLock<Option<[ArrayRef; 2]>>>,
}

impl Footer {
    pub(crate) fn read(path: &Location, size: u64) -> Result<Self> {
        let options = ArrowReaderOptions::new().with_page_index_policy(PageIndexPolicy::Optional);
        ArrowReaderMetadata::load(&path.open(size)?, options)
            .and_then(Self::new)
            .map_err(|error| unreadable(path, error))
    }

    fn new(parquet: ArrowReaderMetadata) -> Result<Self, ParquetError> {
        let row_groups = parquet.metadata().row_groups();
        let mut times = vec![TimeSpans::default(); row_groups.len()];
        for field in parquet.schema().fields().iter().filter(|it| matches!(it.data_type(), DataType::Timestamp(..))) {
            let statistics = StatisticsConverter::try_new(field.name(), parquet.schema(), parquet.parquet_schema())?
                .with_missing_null_counts_as_zero(false);
            let (firsts, lasts) = (statistics.row_group_mins(row_groups)?, statistics.row_group_maxes(row_groups)?);
            let nulls = statistics.row_group_null_counts(row_groups)?;
            for (row_group, spans) in times.iter_mut().enumerate() {
                if let Some(millis) = millis(&firsts, row_group).zip(millis(&lasts, row_group)) {
                    let nulls = nulls.is_null(row_group) || nulls.value(row_group) > 0;
                    spans.0.insert(field.name().clone(), TimeSpan { millis: Some(millis), nulls });
                }
            }
        }
        Ok(Self { bounds: vec![OnceLock::new(); parquet.schema().fields().len()], parquet, times })
    }

    /// The least and the greatest value that each row group may have in a column. NULL means that it is not known.
    pub(crate) fn bounds(&self, name: &str) -> Option<&[ArrayRef; 2]> {
        let read = || {
            let (file, row_groups) = (&self.parquet, self.parquet.metadata().row_groups());
            let statistics = StatisticsConverter::try_new(name, file.schema(), file.parquet_schema()).ok()?;
            Some([statistics.row_group_mins(row_groups).ok()?, statistics.row_group_maxes(row_groups).ok()?])
        };
        self.bounds[self.column(name)?].get_or_init(read).as_ref()
    }

    pub(crate) fn size(&self) -> usize {
        self.parquet.metadata().memory_size() + 512 * (self.times.len() + self.parquet.schema().fields().len())
    }

    pub(crate) fn row_group(&self, row_group: usize) -> &RowGroupMetaData {
        self.parquet.metadata().row_group(row_group)
    }

    pub(crate) fn rows(&self, row_group: usize) -> usize {
        self.row_group(row_group).num_rows() as usize
    }

    /// The index of a column in the file, unless it was added to the table after the file was written.
    pub(crate) fn column(&self, name: &str) -> Option<usize> {
        self.parquet.schema().fields().find(name).map(|(column, _)| column)
    }

    /// The estimated size of a column chunk once it is decoded.
    pub(crate) fn decoded_bytes(&self, (row_group, column): ChunkIndex) -> usize {
        let leaves = self.row_group(row_group).columns().iter().enumerate();
        let leaves = leaves.filter(|(leaf, _)| self.parquet.parquet_schema().get_column_root_idx(*leaf) == column);
        leaves.map(|(_, it)| it.num_values() * 16 + it.unencoded_byte_array_data_bytes().unwrap_or(0)).sum::<i64>()
            as usize
    }

    /// The estimated decoded size of one row of a row group, counting only the non-primitive columns of `schema`.
    pub(crate) fn row_bytes(&self, row_group: usize, schema: &Schema) -> usize {
        let columns =
            schema.fields().iter().filter(|it| !it.data_type().is_primitive()).filter_map(|it| self.column(it.name()));
        columns.map(|column| self.decoded_bytes((row_group, column))).sum::<usize>() / self.rows(row_group).max(1)
    }

    pub(crate) fn places(&self) -> impl Iterator<Item = ChunkIndex> {
        let columns = self.parquet.schema().fields().len();
        (0..self.times.len()).flat_map(move |row_group| (0..columns).map(move |column| (row_group, column)))
    }
}

fn millis(times: &ArrayRef, row: usize) -> Option<i64> {
    let (times, unit) = raw_values(times).ok().filter(|_| times.is_valid(row))?;
    ticks(Nanos::from(times.value(row)) * tick(unit), TimeUnit::Millisecond).ok()
}

impl Footer {
    /// The range of row numbers, within the file, that a row group holds.
    pub(crate) fn rows_in(&self, row_group: usize) -> std::ops::Range<u64> {
        let first = (0..row_group).map(|earlier| self.rows(earlier) as u64).sum();
        first..first + self.rows(row_group) as u64
    }
}
