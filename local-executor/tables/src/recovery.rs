//! Finds a table's latest snapshot on disk, after a stop or a crash.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use hopgate_sql::{Result, SqlError};
use url::Url;

use crate::log::{self, corrupt};
use crate::{Snapshot, Version, disk};

pub(crate) fn url(table: &Path) -> Result<Url> {
    Url::from_directory_path(table)
        .map_err(|()| SqlError::internal(format!("{} is not an absolute path", table.display())))
}

pub(crate) async fn load(table: &Path) -> Result<Snapshot> {
    discard_torn_checkpoints(table)?;
    // The last entry may have been linked but not synced. What is shown from now on must stay.
    disk::sync(&log::directory(table))?;
    let failed = |error| corrupt(table, error);
    let delta = deltalake_core::open_table(url(table)?).await.map_err(failed)?;
    let state = delta.snapshot().map_err(failed)?;
    let files = state.log_data().into_iter().map(|file| {
        (file.modification_time(), log::data_file(&file.path(), file.size().unsigned_abs(), file.stats().as_deref()))
    });
    let mut files: Vec<_> = files.collect();
    files.sort_by_key(|(written, _)| *written);
    Ok(Snapshot {
        version: Version(state.version()),
        files: files.into_iter().map(|(_, file)| file).collect(),
        mark: state.transaction_version(delta.log_store().as_ref(), log::MARK).await.map_err(failed)?,
    })
}

/// A checkpoint is named before it is synced. The log is trimmed only after that, so none is needed.
fn discard_torn_checkpoints(table: &Path) -> Result<()> {
    let directory = log::directory(table);
    let hint = directory.join("_last_checkpoint");
    let mut torn = std::fs::read(&hint).is_ok_and(|text| serde_json::from_slice::<serde_json::Value>(&text).is_err());
    for name in disk::names(&directory)?.iter().filter(|name| name.ends_with(".checkpoint.parquet")) {
        let path = directory.join(name);
        let mut file = disk::on("open", &path, std::fs::File::open(&path))?;
        let mut magic = [0; 4];
        if file.seek(SeekFrom::End(-4)).and_then(|_| file.read_exact(&mut magic)).is_err() || magic != *b"PAR1" {
            tracing::warn!(path = %path.display(), "discarding a checkpoint that was not written to its end");
            disk::remove(&path)?;
            torn = true;
        }
    }
    if torn { disk::remove(&hint) } else { Ok(()) }
}
