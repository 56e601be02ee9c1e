//! How much of its source a projection's slices cover, and how that is kept on disk.
//!
//! A Delta commit can carry one number. So a position is written to a file first, and the commit
//! of the slices then names that file. A crash in between leaves a file that nothing names.

use std::sync::Arc;

use hopgate_sql::Revisions;
use hopgate_tables::io::checksum;
use hopgate_tables::{Snapshot, Table, Version};
use hopgate_types::time::{MILLISECOND, Nanos, TimeRanges};
use hopgate_types::{Result, SqlError, SqlState};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::source_progress::SourceProgress;
use crate::ProjectionProgress;
use crate::join::KeyRanges;

/// How much of the source the slices cover. Times are in milliseconds since 1970. This is a stored format: a new field
/// needs a default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(crate) source: Uuid,
    /// The slices hold the source's rows as of this version.
    pub(crate) version: Version,
    /// The names and types of the slices' columns.
    pub(crate) columns: Vec<String>,
    /// The revisions of the functions that the slices were computed with.
    #[serde(default)]
    pub(crate) revisions: Revisions,
    /// The number of the rebuild that the slices come from.
    pub(crate) generation: u64,
    /// The latest event time in the source at that version.
    pub(crate) newest: Option<i64>,
    /// The source has dropped its rows before this, and their slices remain.
    pub(crate) expired_before: Option<i64>,
    /// The source dropped its rows before this when there were no slices of them to keep.
    pub(crate) missed_before: Option<i64>,
    /// The slices in which rows may have changed when it was too late to compute them again.
    #[serde(default, with = "super::source_progress::stored_times")]
    pub(crate) outdated: TimeRanges,
    /// The projection has dropped its slices before this.
    pub(crate) dropped_before: Option<i64>,
    /// What has been read of an external table. It takes the place of `version`, `newest` and `expired_before`.
    #[serde(default)]
    #[serde(rename = "ledger")]
    pub(crate) source_progress: SourceProgress,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) dimensions: Vec<DimensionPosition>,
}

/// The version of a dimension that the slices were joined with. This is a stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DimensionPosition {
    pub(crate) table: Uuid,
    pub(crate) version: Version,
    /// It has every key that a fact of the slices has looked up in vain.
    pub(crate) dangling: KeyRanges,
}

/// All times before `millis`, or no times for `None`.
pub(crate) fn before(millis: Option<i64>) -> TimeRanges {
    millis.map(|millis| -TimeRanges::END..Nanos::from(millis) * MILLISECOND).into_iter().collect()
}

const DIRECTORY: &str = "_hopgate";

fn name(position_id: i64) -> String {
    format!("position-{position_id}.json")
}

impl Position {
    /// Whether there are slices of records that a log no longer has.
    pub(crate) fn has_expired_records(&self) -> bool {
        !self.source_progress.expired().without(&before(self.dropped_before)).is_empty()
    }

    fn text(&self) -> Result<String> {
        let text = serde_json::to_string(self).map_err(SqlError::internal)?;
        Ok(format!("{text}\n{}", checksum(text.as_bytes())))
    }

    pub(crate) fn write(&self, store: &Table, position_id: i64) -> Result<()> {
        let directory = store.directory().join(DIRECTORY);
        directory.write_durably(&name(position_id), self.text()?.as_bytes())?;
        // Removes old position files. The one in force stays until the commit. Ids skip numbers when a lease moves, so
        // the directory is listed then, and every 64th time. A file left behind does no harm.
        let in_force = store.snapshot().position_id().unwrap_or(0).min(position_id - 1);
        let numbers: Vec<_> = if position_id % 64 == 0 || position_id > in_force + 1 {
            directory
                .entries()
                .unwrap_or_default()
                .iter()
                .filter_map(|(name, _)| name.strip_prefix("position-")?.strip_suffix(".json")?.parse().ok())
                .collect()
        } else {
            vec![in_force - 1]
        };
        numbers
            .into_iter()
            .filter(|number| *number < in_force)
            .for_each(|number| _ = directory.join(&name(number)).remove());
        Ok(())
    }

    /// The outer error is a failure of the store. The inner error says why the file is unusable.
    pub(crate) fn read(store: &Table, position_id: i64) -> Result<Result<Self>> {
        let file = store.directory().join(DIRECTORY).join(&name(position_id));
        let position = file.read()?.map_or(Err("it is missing".into()), |bytes| {
            let mut lines = bytes.splitn(2, |byte| *byte == b'\n');
            let text = lines.next().unwrap_or_default();
            if lines.next().is_none_or(|claimed| claimed == checksum(text).as_bytes()) {
                serde_json::from_slice(text).map_err(|it| it.to_string())
            } else {
                Err("its checksum does not match".into())
            }
        });
        Ok(position.map_err(|cause| SqlState::DataCorrupted.error(format!("could not read {file}: {cause}"))))
    }
}

impl ProjectionProgress {
    /// For a backup: the slices, and the path and text of their position's file. Upkeep may remove that file at any
    /// time.
    pub fn stored(&self) -> Result<Option<(Arc<Snapshot>, String, String)>> {
        let Some((covered, position_id)) = self.covered.as_ref().and_then(|it| Some((it, it.slices.position_id()?)))
        else {
            return Ok(None);
        };
        Ok(Some((covered.slices.clone(), format!("{DIRECTORY}/{}", name(position_id)), covered.position.text()?)))
    }
}
