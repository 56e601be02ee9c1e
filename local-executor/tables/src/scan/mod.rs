//! The read path. [`FileScan`] presents some of a table's files, a snapshot or the tail, as a DataFusion table.
//!
//! Conditions on time columns and partitions choose the files. Cached files are served from memory. The others are left
//! to DataFusion's Parquet reader, except that [`FileReader`] reads those with deleted or wide rows.

mod cache;
mod footer;
mod index;
mod numbered;
mod pruning;
mod reader;
mod selection;
mod split;

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::DFSchema;
use datafusion::common::stats::{Precision, Statistics};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::parquet::CachedParquetFileReaderFactory;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType, cast, ident};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::union::UnionExec;
use hopgate_exec::{BATCH_ROWS, blocking_scan, compile, rows_per_batch, select_times, spawn_blocking, wide_rows};
use hopgate_types::time::{TimeRanges, Zone};
use hopgate_types::{Convert, Result, SqlError};

pub use cache::FileCache;
pub(crate) use footer::Footer;
pub use numbered::NumberedScan;
pub use reader::{Batches, FileReader, RowGroupRead};
pub use selection::{RowSelector, SelectedRows, SelectiveRead};
pub use split::ScanSplit;

use crate::io::Location;
use crate::layout::stored_schema;
use crate::{DataFile, Table};
use pruning::on_stored;

/// Some files of a table, as a table that DataFusion can scan.
#[derive(Debug, Clone)]
pub struct FileScan {
    pub table: Arc<Table>,
    pub files: Vec<Arc<DataFile>>,
    /// The columns as the query knows them.
    pub schema: SchemaRef,
}

/// For each time column that the conditions restrict, the times that can pass.
pub(crate) type WantedTimes = Vec<(String, TimeRanges)>;

impl Table {
    pub(crate) fn wanted(&self, conditions: &[Expr]) -> WantedTimes {
        let conditions = unnormalize_cols(conditions.iter().cloned());
        let layout = self.layout();
        let wanted = layout.time_columns().iter().map(|time_column| {
            (time_column.name.clone(), select_times(&conditions, &time_column.expr, time_column.unit).times)
        });
        wanted.filter(|(_, times)| !times.is_all()).collect()
    }
}

impl DataFile {
    /// The estimated number of rows with wanted times. It is 0 only if there is certainly none.
    pub(crate) fn rows_wanted(&self, wanted: &[(String, TimeRanges)]) -> u64 {
        wanted.iter().map(|(time_column, times)| self.rows_within(time_column, times)).min().unwrap_or(self.rows.max(1))
    }

    /// The estimated number of rows with one of `times` in this time column. It is 0 only if there is certainly none.
    pub fn rows_within(&self, time_column: &str, times: &TimeRanges) -> u64 {
        match self.times.range(time_column) {
            _ if !self.times.meet(time_column, times) => 0,
            Some(range) => {
                ((self.rows as f64 * times.overlap(&range) as f64 / (range.end - range.start) as f64) as u64).max(1)
            }
            None => self.rows.max(1),
        }
    }
}

impl FileScan {
    /// About how many rows a scan under these conditions reads.
    pub fn rows(&self, conditions: &[Expr]) -> u64 {
        let (wanted, passes) = (self.table.wanted(conditions), self.table.layout().passing(&self.files, conditions));
        self.files.iter().zip(passes).filter(|(_, passes)| *passes).map(|(file, _)| file.rows_wanted(&wanted)).sum()
    }

    fn parquet(
        &self,
        session: &dyn Session,
        files: &[Arc<DataFile>],
        columns: &[usize],
        conditions: &[Expr],
        wanted: &WantedTimes,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let stored = stored_schema(&self.schema);
        let environment = session.runtime_env();
        let url = match &self.table.directory {
            Location::Local(_) => ObjectStoreUrl::local_filesystem(),
            Location::S3(object) => {
                let url = ObjectStoreUrl::parse(format!("s3://{}", object.bucket))?;
                environment.register_object_store(url.as_ref(), object.store.clone());
                url
            }
        };
        let readers = CachedParquetFileReaderFactory::new(
            environment.object_store(&url)?,
            environment.cache_manager.get_file_metadata_cache(),
        );
        let mut source = ParquetSource::new(stored.clone()).with_parquet_file_reader_factory(Arc::new(readers));

        if let Some(condition) = on_stored(&self.schema, &stored, conditions, wanted) {
            source = source.with_predicate(condition);
        }

        let described = files.iter().map(|file| {
            let location = match self.table.directory.join(&file.name) {
                Location::Local(path) => {
                    object_store::path::Path::from_absolute_path(path).map_err(SqlError::internal)?
                }
                Location::S3(object) => object.path,
            };
            let last_modified = chrono::DateTime::UNIX_EPOCH;
            Ok(PartitionedFile::new_from_meta(object_store::ObjectMeta {
                location,
                last_modified,
                size: file.bytes,
                e_tag: None,
                version: None,
            }))
        });
        let rows = files.iter().map(|file| file.rows_wanted(wanted)).sum::<u64>();
        let config = FileScanConfigBuilder::new(url, Arc::new(source))
            .with_file_groups(vec![FileGroup::new(described.collect::<Result<_>>()?)])
            .with_statistics(Statistics::new_unknown(&stored).with_num_rows(Precision::Inexact(rows as usize)))
            .with_projection_indices(Some(columns.to_vec()))?;
        let scan = DataSourceExec::from_data_source(config.build());

        let read = DFSchema::try_from(stored.project(columns)?)?;
        let restored = columns.iter().map(|index| {
            let (from, to) = (stored.field(*index), self.schema.field(*index).data_type());
            let value = match to {
                _ if from.data_type() == to => ident(from.name()),
                datafusion::arrow::datatypes::DataType::Timestamp(..) => {
                    Convert::expr(ident(from.name()), from.data_type(), to, &Zone::default())?
                }
                _ => cast(ident(from.name()), to.clone()),
            };
            Ok((compile(&value, &read)?, from.name().clone()))
        });
        Ok(Arc::new(ProjectionExec::try_new(restored.collect::<Result<Vec<_>>>()?, scan)?))
    }
}

/// Returns the rows of the files that are cached or fit into the cache, and the other files, to be read from disk.
async fn divide(reading: &Arc<FileReader>) -> Result<(Vec<RecordBatch>, Vec<Arc<DataFile>>)> {
    let (mut batches, mut on_disk, mut room) = (Vec::new(), Vec::new(), reading.room());
    for file in &reading.files {
        let mut rows = reading.file_in_memory(file, &mut { usize::MAX })?;
        if rows.is_none() && room > 0 {
            let (reading, file) = (reading.clone(), file.clone());
            (rows, room) = spawn_blocking(move || {
                let morsels = reading.morsels_in(&file, &mut room)?;

                let rows = morsels
                    .iter()
                    .all(RowGroupRead::is_for_cache)
                    .then(|| morsels.into_iter().flat_map(RowGroupRead::read).collect::<Result<Vec<_>>>());
                Ok((rows.transpose()?, room))
            })
            .await?;
        }
        match rows {
            Some(rows) => batches.extend(rows),
            None => on_disk.push(file.clone()),
        }
    }
    Ok((batches, on_disk))
}

#[async_trait]
impl TableProvider for FileScan {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> datafusion::error::Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        conditions: &[Expr],
        _: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let columns = projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        let schema = Arc::new(self.schema.project(&columns)?);
        let reading = Arc::new(Self { schema: schema.clone(), ..self.clone() }.reading(conditions.to_vec()));
        let (batches, on_disk) = divide(&reading).await?;
        let mut plans: Vec<Arc<dyn ExecutionPlan>> = Vec::new();
        let (mut plain, mut ours, mut widest) = (Vec::new(), Vec::new(), 0);
        // Files are verified one at a time, so that a cancelled query stops between them.
        for file in on_disk {
            let (table, reading, own) = (self.table.clone(), reading.clone(), file.clone());
            let row_bytes = spawn_blocking(move || table.path_of(&own).and_then(|_| reading.row_bytes(&own))).await?;
            widest = widest.max(row_bytes);
            if file.deleted.is_none() && rows_per_batch(row_bytes) == BATCH_ROWS { &mut plain } else { &mut ours }
                .push(file);
        }
        if !ours.is_empty() {
            let (reading, threads) = (reading.clone(), ours.len().min(session.config().target_partitions()));
            plans.push(blocking_scan(schema.clone(), threads, move |thread, emit| {
                for file in ours.iter().skip(thread).step_by(threads) {
                    reading
                        .morsels_in(file, &mut 0)?
                        .into_iter()
                        .flat_map(RowGroupRead::read)
                        .try_for_each(|batch| emit(batch?))?;
                }
                Ok(())
            })?);
        }
        if !plain.is_empty() {
            plans.push(self.parquet(session, &plain, &columns, conditions, &reading.wanted)?);
        }
        if !batches.is_empty() || plans.is_empty() {
            plans.push(MemorySourceConfig::try_new_exec(&[batches], schema, None)?);
        }
        let all = UnionExec::try_new(plans)?;
        Ok(if rows_per_batch(widest) < BATCH_ROWS { wide_rows(all, widest) } else { all })
    }
}
