//! Reads a list of a table's files for a query: a snapshot, or the tail.
//!
//! Conditions on the table's clocks choose the files. Cached files are served from memory; the
//! others are read as Parquet, skipping the row groups that the conditions rule out.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::compute::concat_batches;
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
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType, cast, ident};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::union::UnionExec;
use hopgate_sql::time::{TimeRanges, Zone, select_times};
use hopgate_sql::{Convert, Result, SqlError, compile, unblocked};

use crate::cache::Cached;
use crate::layout::{conform, stored_schema};
use crate::{DataFile, Residence, Table};

/// Some files of a table, as a table that DataFusion can scan.
#[derive(Debug, Clone)]
pub struct FileScan {
    pub table: Arc<Table>,
    pub files: Vec<Arc<DataFile>>,
    /// The columns as the query knows them.
    pub schema: SchemaRef,
}

/// For each clock that the conditions restrict, the times that can pass.
pub(crate) type Wanted = Vec<(String, TimeRanges)>;

impl Table {
    pub(crate) fn wanted(&self, conditions: &[Expr]) -> Wanted {
        let conditions = unnormalize_cols(conditions.iter().cloned());
        let layout = self.layout();
        let wanted = layout
            .clocks()
            .iter()
            .map(|clock| (clock.name.clone(), select_times(&conditions, &clock.expr, clock.unit).times));
        wanted.filter(|(_, times)| !times.is_all()).collect()
    }
}

impl DataFile {
    /// About how many of the rows are wanted. It is 0 only if none is.
    pub(crate) fn rows_wanted(&self, wanted: &[(String, TimeRanges)]) -> u64 {
        let share = |(clock, wanted): &(String, TimeRanges)| {
            let held = self.times.on(clock);
            match held.ranges() {
                _ if held.intersect(wanted).is_empty() => 0,
                [range] if range.end < TimeRanges::END => {
                    let share = wanted.overlap(range) as f64 / (range.end - range.start) as f64;
                    ((self.rows as f64 * share) as u64).max(1)
                }
                _ => self.rows.max(1),
            }
        };
        wanted.iter().map(share).min().unwrap_or(self.rows.max(1))
    }

    /// About how many of the rows have one of these times on this clock. It is 0 only if none has.
    pub fn rows_within(&self, clock: &str, times: &TimeRanges) -> u64 {
        self.rows_wanted(&[(clock.to_owned(), times.clone())])
    }
}

impl FileScan {
    /// About how many rows a scan under these conditions reads.
    pub fn rows(&self, conditions: &[Expr]) -> u64 {
        let wanted = self.table.wanted(conditions);
        self.files.iter().map(|file| file.rows_wanted(&wanted)).sum()
    }

    async fn load(&self, file: &Arc<DataFile>) -> Result<Arc<Cached>> {
        let (table, file) = (self.table.clone(), file.clone());
        unblocked(move || {
            let layout = table.layout();
            let batches = table.read(&file, layout.schema().clone())?.collect::<Result<Vec<_>>>()?;
            Ok(table.cache.insert(&file, concat_batches(layout.schema(), &batches)?, &layout))
        })
        .await
    }

    fn parquet(
        &self,
        session: &dyn Session,
        files: &[&Arc<DataFile>],
        columns: &[usize],
        conditions: &[Expr],
        wanted: &Wanted,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let stored = stored_schema(&self.schema);
        let (url, environment) = (ObjectStoreUrl::local_filesystem(), session.runtime_env());
        let readers = CachedParquetFileReaderFactory::new(
            environment.object_store(&url)?,
            environment.cache_manager.get_file_metadata_cache(),
        );
        let mut source = ParquetSource::new(stored.clone()).with_parquet_file_reader_factory(Arc::new(readers));

        let is_stored_as_is = |name: &str| stored.field_with_name(name).ok() == self.schema.field_with_name(name).ok();
        let plain = conditions.iter().filter(|it| it.column_refs().iter().all(|column| is_stored_as_is(&column.name)));
        let ranges = wanted.iter().filter_map(|(clock, times)| {
            Some(times.clone().coarsened(8).condition(&ident(clock), stored.field_with_name(clock).ok()?.data_type()))
        });
        if let Some(condition) = conjunction(unnormalize_cols(plain.cloned()).into_iter().chain(ranges)) {
            source = source.with_predicate(compile(&condition, &DFSchema::try_from(stored.clone())?)?);
        }

        let described = files.iter().map(|file| {
            let location = object_store::path::Path::from_absolute_path(self.table.directory.join(&file.name))
                .map_err(SqlError::internal)?;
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
        let wanted = self.table.wanted(conditions);
        let (mut batches, mut on_disk) = (Vec::new(), Vec::new());
        // One scan may bring in half of the cache, so that a large table does not chase its own tail.
        let mut room = if self.table.residence == Residence::Hot { self.table.cache.capacity() / 2 } else { 0 };
        for file in self.files.iter().filter(|file| file.rows_wanted(&wanted) > 0) {
            let size = (file.rows as usize * 16 * self.schema.fields().len()).max(file.bytes as usize * 4);
            let fits = size <= room.min(self.table.cache.largest_entry());
            room -= if fits { size } else { 0 };
            let cached = match self.table.cache.get(file) {
                Some(cached) => cached,
                None if fits => self.load(file).await?,
                None => {
                    on_disk.push(file);
                    continue;
                }
            };
            for batch in cached.rows(&wanted) {
                batches.push(conform(&batch, &schema)?);
            }
        }
        let mut plans: Vec<Arc<dyn ExecutionPlan>> = Vec::new();
        if !on_disk.is_empty() {
            plans.push(self.parquet(session, &on_disk, &columns, conditions, &wanted)?);
        }
        if !batches.is_empty() || plans.is_empty() {
            plans.push(MemorySourceConfig::try_new_exec(&[batches], schema, None)?);
        }
        UnionExec::try_new(plans)
    }
}
