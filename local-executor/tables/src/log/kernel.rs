//! The two jobs that the Delta kernel does for a managed table: reading its whole log, and writing a checkpoint.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::datatypes::Int64Type;
use delta_kernel::engine::arrow_data::ArrowEngineData;
use delta_kernel::{DeltaResult, Engine, Error, SnapshotRef};
use delta_kernel_engine::DefaultEngine;
use delta_kernel_engine::executor::tokio::TokioMultiThreadExecutor;
use hopgate_exec::spawn_blocking;
use hopgate_types::{Result, SqlError, SqlState};

use super::corrupt;
use super::snapshot::{Snapshot, Version};
use crate::DataFile;
use crate::io::Location;

/// Reads the latest snapshot from the log. Its `app_version` is the last number that `writer` committed.
pub(crate) async fn load(table: &Location, writer: &str) -> Result<Snapshot> {
    let writer = writer.to_owned();
    let read = move |engine: &dyn Engine, snapshot| read_snapshot(engine, snapshot, &writer);
    // Entries that the kernel has listed may be trimmed before it reads them. A checkpoint replaces them by then.
    for _ in 0..3 {
        match with_snapshot(table, None, read.clone()).await {
            Err(error) if error.state == SqlState::DataCorrupted => {}
            outcome => return outcome,
        }
    }
    with_snapshot(table, None, read).await
}

pub(crate) async fn write_checkpoint(table: &Location, version: Version) -> Result<()> {
    let written = with_snapshot(table, Some(version), |engine, snapshot| snapshot.checkpoint(engine, None).map(drop));
    written.await.map_err(|error| SqlState::IoError.error(format!("could not write a checkpoint: {}", error.message)))
}

/// Runs `work` on the table at `version`, or at its latest, on a thread that may block.
async fn with_snapshot<T: Send + 'static>(
    table: &Location,
    version: Option<Version>,
    work: impl FnOnce(&dyn Engine, SnapshotRef) -> DeltaResult<T> + Send + 'static,
) -> Result<T> {
    let ((store, url), table) = (table.as_store()?, table.clone());
    let executor = Arc::new(TokioMultiThreadExecutor::new(tokio::runtime::Handle::current()));
    spawn_blocking(move || {
        let engine = DefaultEngine::builder(store).with_task_executor(executor).build();
        let mut builder = delta_kernel::Snapshot::builder_for(&url);
        if let Some(version) = version {
            builder = builder.at_version(version.0);
        }
        builder.build(&engine).and_then(|snapshot| work(&engine, snapshot)).map_err(|error| failure(&table, error))
    })
    .await
}

fn failure(table: &Location, error: Error) -> SqlError {
    match error {
        Error::Backtraced { source, .. } => failure(table, *source),
        Error::ObjectStore(source) => SqlState::IoError.error(format!("could not read {table}: {source}")),
        error => corrupt(table, error),
    }
}

fn read_snapshot(engine: &dyn Engine, snapshot: SnapshotRef, writer: &str) -> DeltaResult<Snapshot> {
    let mut files = Vec::new();
    for metadata in snapshot.clone().scan_builder().build()?.scan_metadata(engine)? {
        let actions = ArrowEngineData::try_from_engine_data(metadata?.scan_files.apply_selection_vector()?)?;
        files.extend(data_files(actions.record_batch()).ok_or_else(|| Error::generic(super::FOREIGN_VECTOR))?);
    }
    files.sort_by_key(|(written, _)| *written);
    let days = snapshot.metadata_configuration().get(super::DAYS).map(|text| serde_json::from_str(text));
    Ok(Snapshot {
        days: days.transpose()?.unwrap_or_default(),
        version: Version(snapshot.version()),
        columns: snapshot.schema().num_fields(),
        files: files.into_iter().map(|(_, file)| file).collect(),
        app_version: snapshot.get_app_id_version(writer, engine)?,
    })
}

/// The files in a batch of the kernel's `scan_row_schema`, each with the time at which it was written.
fn data_files(actions: &RecordBatch) -> Option<Vec<(i64, Arc<DataFile>)>> {
    let texts = |name| actions.column_by_name(name)?.as_string_opt::<i32>();
    let numbers = |name| actions.column_by_name(name)?.as_primitive_opt::<Int64Type>();
    let (paths, sizes, times, statistics) =
        (texts("path")?, numbers("size")?, numbers("modificationTime")?, texts("stats")?);
    let descriptors = actions.column_by_name("deletionVector")?.as_struct_opt()?;
    let vectors = descriptors.column_by_name("pathOrInlineDv")?.as_string_opt::<i32>()?;
    let file = |row| {
        let statistics = statistics.is_valid(row).then(|| statistics.value(row));
        let vector = (descriptors.is_valid(row) && vectors.is_valid(row)).then(|| vectors.value(row));
        Some((
            times.value(row),
            super::data_file(paths.value(row), sizes.value(row).unsigned_abs(), statistics, vector)?,
        ))
    };
    (0..actions.num_rows()).map(file).collect()
}
