//! Writing to local disk so that it survives a loss of power.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use hopgate_sql::{Result, SqlError};

/// Names the file in the error of an operation on it.
pub(crate) fn on<T>(doing: &str, path: &Path, result: std::io::Result<T>) -> Result<T> {
    result.map_err(|cause| SqlError::io(format_args!("{doing} {}", path.display()), &cause))
}

/// Syncs a file, or the names in a directory.
pub(crate) fn sync(path: &Path) -> Result<()> {
    on("sync", path, File::open(path).and_then(|file| file.sync_all()))
}

pub(crate) fn write_synced(path: &Path, bytes: &[u8]) -> Result<()> {
    on("write", path, File::create(path).and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all())))
}

pub(crate) fn create_directory(path: &Path) -> Result<()> {
    if let Some(parent) = path.parent().filter(|_| !path.is_dir()) {
        create_directory(parent)?;
        on("create", path, std::fs::create_dir_all(path))?;
        sync(parent)?;
    }
    Ok(())
}

/// Writes a file and the directories above it. Its contents and its name are on disk afterwards.
pub fn write_durably(path: &Path, bytes: &[u8]) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    create_directory(parent)?;
    write_synced(path, bytes)?;
    sync(parent)
}

/// The names in a directory.
pub(crate) fn names(directory: &Path) -> Result<Vec<String>> {
    let entries = on("list", directory, std::fs::read_dir(directory).and_then(Iterator::collect::<Result<Vec<_>, _>>))?;
    Ok(entries.into_iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

pub(crate) fn remove(path: &Path) -> Result<()> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        result => on("remove", path, result),
    }
}
