//! Finds a table's latest snapshot in its log, after a stop or a crash.

use std::io::{Read, Seek, SeekFrom};

use hopgate_types::{Result, SqlError, SqlState, ambiguous_field};

use super::corrupt;
use super::snapshot::{Commit, Effect, Snapshot, Version};
use crate::TableLayout;
use crate::io::{Location, MISMATCH, checksum};

pub(crate) async fn recover(table: &Location) -> Result<Snapshot> {
    discard_torn_checkpoints(table)?;
    let unchecked = check_log(table)?;
    // The last entry may have been linked but not synced. It must be durable before any reader sees it.
    super::directory(table).sync()?;
    super::kernel::load(table, super::APP_ID).await.map_err(|error| match unchecked {
        Some(checkpoint) if error.state == SqlState::DataCorrupted => {
            corrupt(&checkpoint, format_args!("it has no checksum yet, and may be damaged: {}", error.message))
        }
        _ => error,
    })
}

/// Stored format 1 could log struct fields whose names differ only by case, which the Delta kernel refuses, so such a
/// log has no checkpoint either. This appends an entry with a readable schema, and returns whether it did.
pub(crate) fn describe_again(table: &Location, id: &str, layout: &TableLayout) -> Result<bool> {
    if layout.schema().fields().iter().all(|field| ambiguous_field(field.data_type()).is_none()) {
        return Ok(false);
    }
    let (mut version, mut days) = (Version(0), Default::default());
    while let Some(entry) = super::read_whole(table, version)? {
        (version, days) = (version.next(), entry.description.map_or(days, |(_, days)| days));
    }
    let is_whole = super::directory(table).entries()?.iter().all(|(name, _)| super::version_of(name) < Some(version));
    let commit = Commit { at: hopgate_types::time::now(), effect: Effect::Rearrange, added: Vec::new() };
    let entry = super::LogEntry {
        commit: &commit,
        removed: &[],
        app_version: None,
        once: None,
        sequences: &[],
        columns: Some((id, layout, &days)),
    };
    Ok(is_whole && super::claim(table, version, &entry.text()).map(|_| true)?)
}

/// The name of the file with a checkpoint's checksum, which is written once the checkpoint is synced.
pub(crate) fn checksum_of(checkpoint: &str) -> String {
    format!("{checkpoint}.hopgate")
}

/// Verifies the checksums of a local log's last checkpoint and of the entries after it. The Delta kernel would accept
/// damage that still parses, and its errors name no file. Returns the last checkpoint if its writer stopped before
/// writing its checksum.
fn check_log(table: &Location) -> Result<Option<Location>> {
    let directory = super::directory(table);
    let Location::Local(_) = directory else { return Ok(None) };
    let mut names: Vec<_> = directory.entries()?.into_iter().map(|(name, _)| name).collect();
    names.sort();
    let checkpoint = names.iter().rfind(|name| name.ends_with(".checkpoint.parquet"));
    let mut unchecked = checkpoint.map(|name| directory.join(name));
    if let Some(name) = checkpoint
        && let Some(claimed) = directory.join(&checksum_of(name)).read()?.filter(|it| it.len() == 16)
        && let Some(file) = unchecked.take()
        && file.read()?.is_some_and(|bytes| checksum(&bytes).as_bytes() != claimed)
    {
        return Err(corrupt(&file, MISMATCH));
    }
    let since = checkpoint.and_then(|name| super::version_of(name));
    let versions = names.iter().filter(|name| name.ends_with(".json")).filter_map(|name| super::version_of(name));
    versions.filter(|version| Some(*version) > since).try_for_each(|version| super::read(table, version).map(drop))?;
    Ok(unchecked)
}

/// Removes checkpoints that a crash left incomplete: on local disk a checkpoint gets its name before it is synced. The
/// log is trimmed only after that sync, so a torn checkpoint is never needed.
fn discard_torn_checkpoints(table: &Location) -> Result<()> {
    let directory = super::directory(table);
    let (Location::Local(local), hint) = (&directory, directory.join("_last_checkpoint")) else { return Ok(()) };
    let mut torn = hint.read()?.is_some_and(|text| serde_json::from_slice::<serde_json::Value>(&text).is_err());
    for (name, _) in directory.entries()?.iter().filter(|(name, _)| name.ends_with(".checkpoint.parquet")) {
        if directory.join(&checksum_of(name)).exists()? {
            continue;
        }
        let (path, mut magic) = (directory.join(name), [0; 4]);
        let mut file =
            std::fs::File::open(local.join(name)).map_err(|error| SqlError::io(format_args!("open {path}"), &error))?;
        if file.seek(SeekFrom::End(-4)).and_then(|_| file.read_exact(&mut magic)).is_err() || magic != *b"PAR1" {
            tracing::warn!(%path, "discarding a checkpoint that was not written to its end");
            path.remove()?;
            torn = true;
        }
    }
    if torn { hint.remove() } else { Ok(()) }
}
