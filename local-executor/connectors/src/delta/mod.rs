//! The `delta` connector: a Delta Lake table that others write, read through the Delta kernel.
//!
//! A split is a data file together with its deletion vector, so a DELETE shows as a file that has changed.

mod skipping;

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::{Schema, SchemaRef, TimeUnit};
use datafusion::logical_expr::Expr;
use datafusion::parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use delta_kernel::engine::arrow_data::ArrowEngineData;
use delta_kernel::engine::arrow_utils::{fixup_parquet_read, parquet_read_plan};
use delta_kernel::scan::Scan;
use delta_kernel::scan::state::{ScanFile, transform_to_logical};
use delta_kernel::{DeltaResult, Engine, Snapshot};
use delta_kernel_engine::DefaultEngine;
use hopgate_exec::{ColumnRanges, block_in_place};
use hopgate_formats::parquet::{read_group, unreadable, with_int96};
use hopgate_formats::{OptionReader, find, missing};
use hopgate_tables::io::{FileInput, Location};
use hopgate_types::time::{MILLISECOND, Nanos};
use hopgate_types::{Result, SqlError, SqlState};
use object_store::{ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::columns::ExternalColumns;
use crate::connector::{Capabilities, Connector};
use crate::splits::{SplitReader, lazily};
use crate::{Chunk, Morsels, Split, WantedVersion};

/// A job reads at most this many commits at a time.
const MOST_COMMITS: u64 = 1000;
const PHYSICAL_NAME: &str = "delta.columnMapping.physicalName";

struct Delta {
    place: Location,
    /// The latest version seen, cached so that its files need not be listed again.
    latest: Mutex<Option<Arc<DeltaVersion>>>,
}

#[derive(Clone)]
struct DeltaVersion {
    engine: Arc<dyn Engine>,
    store: Arc<dyn ObjectStore>,
    snapshot: Arc<Snapshot>,
    splits: Vec<Split>,
    rearranged: Vec<Arc<str>>,
}

pub(crate) fn connect(
    options: &OptionReader<'_>,
    columns: ExternalColumns,
) -> Result<(Arc<dyn Connector>, Capabilities)> {
    columns.check(true, &[])?;
    let capabilities = Capabilities {
        can_be_portable: true,
        is_endless: options.get("source.monitor-interval").is_some(),
        removes_rows: true,
        // Releases with stored format 1 read INT96 timestamps differently, so the fingerprint has a revision.
        decoding_fingerprint: if columns.has_times() { "revision 2" } else { "" }.into(),
        interval: crate::files::interval(options)?,
        ..Capabilities::default()
    };
    Ok((Arc::new(Delta { place: options.location()?, latest: Mutex::default() }), capabilities))
}

fn failed(error: delta_kernel::Error) -> SqlError {
    SqlState::IoError.error(format!("could not read the Delta table: {error}"))
}

fn files(scan: &Scan, engine: &dyn Engine) -> DeltaResult<Vec<ScanFile>> {
    scan.scan_metadata(engine)?
        .try_fold(Vec::new(), |files, more| more?.visit_scan_files(files, |files, file| files.push(file)))
}

/// The part of a commit's line that tells whether rows have changed.
#[derive(Deserialize)]
struct DeltaAction {
    #[serde(alias = "remove")]
    add: Option<FileAction>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FileAction {
    path: Arc<str>,
    data_change: bool,
}

impl Delta {
    /// Loads the table at version `number`, or at its latest.
    fn version(&self, number: Option<u64>) -> Result<Arc<DeltaVersion>> {
        let ((store, url), latest) = (self.place.as_store()?, self.latest.lock().clone());
        let engine = latest
            .as_ref()
            .map_or_else(|| Arc::new(DefaultEngine::builder(store.clone()).build()) as _, |it| it.engine.clone());
        let builder = number.into_iter().fold(Snapshot::builder_for(&url), |builder, it| builder.at_version(it));
        let snapshot = builder.build(engine.as_ref()).map_err(|error| failed(error).within(&url))?;
        // A table that was made anew may have reached the same version.
        let identity = |it: &Snapshot| (it.version(), it.table_configuration().metadata().id().to_owned());
        let version = match latest.filter(|latest| identity(&latest.snapshot) == identity(&snapshot)) {
            Some(same) => same,
            None => Arc::new(DeltaVersion::new(engine, store, snapshot).map_err(failed)?),
        };
        if number.is_none() {
            *self.latest.lock() = Some(version.clone());
        }
        Ok(version)
    }

    /// The files that a commit removed and added, if it changed no rows, and otherwise none. `None` if the log no
    /// longer has the commit.
    fn rearranged(&self, number: u64) -> Result<Option<Vec<Arc<str>>>> {
        let commit = self.place.join("_delta_log").join(&format!("{number:020}.json"));
        let Some(text) = commit.read()? else { return Ok(None) };
        let actions = serde_json::Deserializer::from_slice(&text)
            .into_iter::<DeltaAction>()
            .collect::<serde_json::Result<Vec<_>>>();
        let actions =
            actions.map_err(|error| SqlState::DataException.error(format!("{commit} cannot be read: {error}")))?;
        let files: Vec<_> = actions.into_iter().filter_map(|it| it.add).collect();
        Ok(Some(if files.iter().any(|it| it.data_change) {
            Vec::new()
        } else {
            files.into_iter().map(|it| it.path).collect()
        }))
    }
}

impl Connector for Delta {
    fn probe(self: Arc<Self>) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
        self.version(None).map(|version| (version.splits.clone(), version as _))
    }

    /// If the log no longer reaches back, this gives the latest version, and the job checks whether it can follow that.
    fn probe_version(self: Arc<Self>, wanted: WantedVersion) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
        let latest = self.version(None)?;
        let (last, mut rearranged) = (latest.snapshot.version(), Vec::new());
        let number = match wanted {
            WantedVersion::At(number) if number < last && self.rearranged(number)?.is_some() => number,
            WantedVersion::At(_) => last,
            WantedVersion::After(read) => {
                let mut number = read;
                while number < last && number - read < MOST_COMMITS && rearranged.is_empty() {
                    match self.rearranged(number + 1)? {
                        None => number = last,
                        Some(files) if files.is_empty() || number == read => (number, rearranged) = (number + 1, files),
                        Some(_) => break,
                    }
                }
                number.min(last)
            }
        };
        let mut version = if number == last { latest } else { self.version(Some(number))? };
        if !rearranged.is_empty() {
            version = Arc::new(DeltaVersion { rearranged, ..DeltaVersion::clone(&version) });
        }
        Ok((version.splits.clone(), version))
    }
}

impl DeltaVersion {
    fn new(engine: Arc<dyn Engine>, store: Arc<dyn ObjectStore>, snapshot: Arc<Snapshot>) -> DeltaResult<Self> {
        // A column that is renamed, or dropped and added again, gives other rows from the same files.
        let schema = {
            let mut sum = flate2::Crc::new();
            sum.update(snapshot.table_configuration().metadata().schema_string().as_bytes());
            sum.sum()
        };
        let splits = files(&snapshot.clone().scan_builder().build()?, engine.as_ref())?.into_iter().map(|file| Split {
            stamp: format!("{} {schema} {:?}", file.size, file.dv_info).into(),
            offsets: 0..1,
            is_trimmed: false,
            first: 0,
            after: None,
            density: file.stats.map_or(file.size.unsigned_abs() / 10, |stats| stats.num_records).max(1),
            arrived: Some(Nanos::from(file.modification_time) * MILLISECOND),
            key: file.path.into(),
        });
        Ok(Self { splits: splits.collect(), engine, store, snapshot, rearranged: Vec::new() })
    }

    /// Reads a file's physical rows. The kernel's own reader is not used: it reads INT96 as nanoseconds, which
    /// overflow.
    fn stored(&self, file: &ScanFile, scan: &Scan) -> Result<impl Iterator<Item = Result<ArrowEngineData>> + use<>> {
        let url = self.snapshot.table_root().join(&file.path).map_err(|error| failed(error.into()))?;
        let path = object_store::path::Path::from_url_path(url.path())
            .map_err(|error| SqlState::DataException.error(error.to_string()))?;
        let (store, size, schema) = (self.store.clone(), file.size.unsigned_abs(), scan.physical_schema().clone());
        let input = move || {
            let (store, path) = (store.clone(), path.clone());
            FileInput::ranged(size, move |range| {
                block_in_place(store.get_range(&path, range))
                    .map_err(|error| SqlState::IoError.error(format!("could not read it: {error}")))
            })
        };
        let metadata = ArrowReaderMetadata::load(&input(), ArrowReaderOptions::new().with_skip_arrow_metadata(true));
        let (metadata, _) = metadata.and_then(|it| with_int96(it, TimeUnit::Microsecond)).map_err(unreadable)?;
        let (order, mask) = parquet_read_plan(&schema, &metadata).map_err(failed)?;
        let leaves: Vec<_> = (0..metadata.parquet_schema().num_columns())
            .filter(|leaf| mask.as_ref().is_none_or(|it| it.leaf_included(*leaf)))
            .collect();
        let batches = (0..metadata.metadata().num_row_groups()).flat_map(move |group| {
            let (input, metadata, leaves) = (input(), metadata.clone(), leaves.clone());
            lazily(move || read_group(input, &metadata, &leaves, group))
        });
        Ok(batches.map(move |batch| fixup_parquet_read(batch?, &order, None, None, Some(&schema)).map_err(failed)))
    }

    fn batches(&self, scan: Arc<Scan>, file: ScanFile) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let (engine, root) = (self.engine.clone(), self.snapshot.table_root());
        // The selection vector may be shorter than the file. The rows after its end are kept.
        let mut kept = file.dv_info.get_selection_vector(engine.as_ref(), root).map_err(failed)?.map(Vec::into_iter);
        Ok(self.stored(&file, &scan)?.map(move |stored| {
            let (physical, logical) = (scan.physical_schema(), scan.logical_schema());
            let rows =
                transform_to_logical(engine.as_ref(), Box::new(stored?), physical, logical, file.transform.clone());
            let rows = RecordBatch::from(rows.and_then(ArrowEngineData::try_from_engine_data).map_err(failed)?);
            let Some(kept) = &mut kept else { return Ok(rows) };
            let kept: Vec<_> = (0..rows.num_rows()).map(|_| kept.next().unwrap_or(true)).collect();
            Ok(filter_record_batch(&rows, &kept.into())?)
        }))
    }
}

impl SplitReader for DeltaVersion {
    /// Hashes the physical names that these columns have in the files.
    fn digest(&self, _: &Split, schema: &Schema) -> Result<Option<u64>> {
        let (all, mut digest) = (self.snapshot.schema(), xxhash_rust::xxh3::Xxh3::new());
        let fields: Vec<_> = all.fields().collect();
        for wanted in schema.fields() {
            let field = find(fields.iter().map(|it| it.name()), wanted.name()).map(|place| fields[place]);
            let physical =
                field.map(|it| it.metadata().get(PHYSICAL_NAME).map_or(it.name().clone(), ToString::to_string));
            digest.update(format!("{}\n", physical.unwrap_or_default()).as_bytes());
        }
        Ok(Some(digest.digest()))
    }

    /// If there is a digest, the stamp's schema checksum is ignored, so columns that are not read may change.
    fn stable_stamp<'a>(&self, stamp: &'a str, has_digest: bool) -> Vec<&'a str> {
        stamp.splitn(3, ' ').enumerate().filter(|(place, _)| *place != 1 || !has_digest).map(|(_, it)| it).collect()
    }

    fn version(&self) -> Option<u64> {
        Some(self.snapshot.version())
    }

    fn rearranged(&self) -> &[Arc<str>] {
        &self.rearranged
    }

    fn read(self: Arc<Self>, splits: Vec<Split>, schema: SchemaRef, conditions: &[Expr]) -> Result<Morsels> {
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
        let predicate = skipping::predicate(&ColumnRanges::of(conditions, &schema), &all).map(Arc::new);
        let builder = self.snapshot.clone().scan_builder().with_predicate(predicate);
        let scan = all.project(&wanted).and_then(|schema| builder.with_schema(schema).build());
        let (scan, keys): (_, HashSet<_>) =
            (Arc::new(scan.map_err(failed)?), splits.into_iter().map(|split| split.key).collect());
        let files = files(&scan, self.engine.as_ref())
            .map_err(failed)?
            .into_iter()
            .filter(move |file| keys.contains(file.path.as_str()));
        Ok(Box::new(files.map(move |file| {
            let (version, scan, key) = (self.clone(), scan.clone(), Arc::<str>::from(file.path.as_str()));
            lazily(move || {
                let batches = version.batches(scan, file).map_err(|error| error.within(&key))?;
                Ok(batches.map(move |batch| {
                    Ok(Chunk {
                        changes: None,
                        batch: batch.map_err(|error| error.within(&key))?,
                        key: key.clone(),
                        offsets: 0..1,
                        skipped: 0,
                        record_fingerprint: None,
                    })
                }))
            })
        })))
    }
}
