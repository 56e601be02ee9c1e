//! The `delta` connector: a Delta Lake table that others write, read through the Delta kernel.
//!
//! A part is a data file together with its deletion vector, so a DELETE shows as a file that has changed.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use delta_kernel::engine::arrow_data::ArrowEngineData;
use delta_kernel::scan::Scan;
use delta_kernel::scan::state::{ScanFile, transform_to_logical};
use delta_kernel::{DeltaResult, Engine, FileMeta, Snapshot};
use delta_kernel_engine::DefaultEngine;
use hopgate_sql::time::{MILLISECOND, Nanos};
use hopgate_sql::{Result, SqlError, SqlState};
use hopgate_tables::storage::Location;
use parking_lot::Mutex;

use crate::columns::{Columns, find, missing};
use crate::extent::{Reader, lazily};
use crate::external::{Connector, Traits};
use crate::options::Given;
use crate::{Chunk, Part, Pieces};

struct Delta {
    place: Location,
    /// Its files need not be listed again while it is the latest.
    latest: Mutex<Option<Arc<Version>>>,
}

struct Version {
    engine: Arc<dyn Engine>,
    snapshot: Arc<Snapshot>,
    parts: Vec<Part>,
}

pub(crate) fn connect(given: &Given<'_>, columns: Columns) -> Result<(Arc<dyn Connector>, Traits)> {
    columns.check(true, &[])?;
    let traits = Traits {
        is_endless: given.get("source.monitor-interval").is_some(),
        removes_rows: true,
        interval: crate::files::interval(given)?,
        ..Traits::default()
    };
    Ok((Arc::new(Delta { place: given.location()?, latest: Mutex::default() }), traits))
}

fn failed(error: delta_kernel::Error) -> SqlError {
    SqlState::IoError.error(format!("could not read the Delta table: {error}"))
}

fn files(scan: &Scan, engine: &dyn Engine) -> DeltaResult<Vec<ScanFile>> {
    scan.scan_metadata(engine)?
        .try_fold(Vec::new(), |files, more| more?.visit_scan_files(files, |files, file| files.push(file)))
}

impl Connector for Delta {
    fn probe(self: Arc<Self>) -> Result<(Vec<Part>, Arc<dyn Reader>)> {
        let ((store, url), latest) = (self.place.as_store()?, self.latest.lock().clone());
        let engine = latest
            .as_ref()
            .map_or_else(|| Arc::new(DefaultEngine::builder(store).build()) as _, |it| it.engine.clone());
        let snapshot =
            Snapshot::builder_for(&url).build(engine.as_ref()).map_err(|error| failed(error).within(&url))?;
        // A table that was made anew may have reached the same version.
        let identity = |it: &Snapshot| (it.version(), it.table_configuration().metadata().id().to_owned());
        let version = match latest.filter(|latest| identity(&latest.snapshot) == identity(&snapshot)) {
            Some(same) => same,
            None => Arc::new(Version::new(engine, snapshot).map_err(failed)?),
        };
        *self.latest.lock() = Some(version.clone());
        Ok((version.parts.clone(), version))
    }
}

impl Version {
    fn new(engine: Arc<dyn Engine>, snapshot: Arc<Snapshot>) -> DeltaResult<Self> {
        // A column that is renamed, or dropped and added again, gives other rows from the same files.
        let schema = {
            let mut sum = flate2::Crc::new();
            sum.update(snapshot.table_configuration().metadata().schema_string().as_bytes());
            sum.sum()
        };
        let parts = files(&snapshot.clone().scan_builder().build()?, engine.as_ref())?.into_iter().map(|file| Part {
            stamp: format!("{} {schema} {:?}", file.size, file.dv_info).into(),
            offsets: 0..1,
            is_trimmed: false,
            first: 0,
            density: file.stats.map_or(file.size.unsigned_abs() / 10, |stats| stats.num_records).max(1),
            arrived: Some(Nanos::from(file.modification_time) * MILLISECOND),
            key: file.path.into(),
        });
        Ok(Self { parts: parts.collect(), engine, snapshot })
    }

    fn batches(
        &self,
        scan: Arc<Scan>,
        file: ScanFile,
    ) -> DeltaResult<impl Iterator<Item = DeltaResult<RecordBatch>> + use<>> {
        let (engine, root) = (self.engine.clone(), self.snapshot.table_root());
        // It may end before the file does, and the rows after it are kept.
        let mut kept = file.dv_info.get_selection_vector(engine.as_ref(), root)?.map(Vec::into_iter);
        let location = FileMeta { location: root.join(&file.path)?, last_modified: 0, size: file.size.unsigned_abs() };
        let stored = engine.parquet_handler().read_parquet_files(&[location], scan.physical_schema().clone(), None)?;
        Ok(stored.map(move |stored| {
            let rows = transform_to_logical(
                engine.as_ref(),
                stored?,
                scan.physical_schema(),
                scan.logical_schema(),
                file.transform.clone(),
            )?;
            let rows = RecordBatch::from(ArrowEngineData::try_from_engine_data(rows)?);
            let Some(kept) = &mut kept else { return Ok(rows) };
            let kept: Vec<_> = (0..rows.num_rows()).map(|_| kept.next().unwrap_or(true)).collect();
            Ok(filter_record_batch(&rows, &kept.into())?)
        }))
    }
}

impl Reader for Version {
    fn read(self: Arc<Self>, parts: Vec<Part>, schema: SchemaRef, _: &[Expr]) -> Result<Pieces> {
        let all = self.snapshot.schema();
        let names: Vec<_> = all.fields().map(|field| field.name()).collect();
        let wanted = schema.fields().iter().map(|field| {
            let found = find(names.iter().copied(), field.name()).map(|index| names[index]);
            found.ok_or_else(|| missing(field.name(), names.iter().copied()).within(self.snapshot.table_root()))
        });
        let mut wanted = wanted.collect::<Result<Vec<_>>>()?;
        // The kernel counts rows by a column that the files have.
        let partitions = self.snapshot.table_configuration().metadata().partition_columns();
        if wanted.iter().all(|name| partitions.contains(name)) {
            wanted.extend(names.iter().find(|name| !partitions.contains(name)));
        }
        let scan =
            all.project(&wanted).and_then(|schema| self.snapshot.clone().scan_builder().with_schema(schema).build());
        let (scan, keys): (_, HashSet<_>) =
            (Arc::new(scan.map_err(failed)?), parts.into_iter().map(|part| part.key).collect());
        let files = files(&scan, self.engine.as_ref())
            .map_err(failed)?
            .into_iter()
            .filter(move |file| keys.contains(file.path.as_str()));
        Ok(Box::new(files.map(move |file| {
            let (version, scan, key) = (self.clone(), scan.clone(), Arc::<str>::from(file.path.as_str()));
            lazily(move || {
                let batches = version.batches(scan, file).map_err(|error| failed(error).within(&key))?;
                Ok(batches.map(move |batch| {
                    Ok(Chunk {
                        changes: None,
                        batch: batch.map_err(|error| failed(error).within(&key))?,
                        key: key.clone(),
                        offsets: 0..1,
                        skipped: 0,
                        seal: None,
                    })
                }))
            })
        })))
    }
}
