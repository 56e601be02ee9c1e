//! The Delta log. This file says how a commit is serialized as an entry, written durably, and read back.
//!
//! `snapshot` defines what readers see, `committer` is the commit protocol, `sharing` extends it to several processes,
//! and `recovery` opens a log after a restart.
//!
//! Some fields of an entry are Hopgate's own, and other readers ignore them. A file's statistics have `hopgateTimes`,
//! `hopgatePartition` and `hopgateChecksum`. A zipper table has the property [`DAYS`]. The `commitInfo` has the entry's
//! own checksum and then `hopgate`, which holds the commit's [`Effect`].

mod bounds;
mod committer;
mod deletion_vectors;
mod gate;
mod kernel;
pub(crate) mod recovery;
mod sharing;
mod snapshot;
mod time_travel;

use std::sync::Arc;

use datafusion::parquet::errors::ParquetError;
use hopgate_types::time::{MILLISECOND, Nanos};
use hopgate_types::{Result, SqlError, SqlState};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) use bounds::bounds_of;
pub(crate) use committer::{CommitProposal, Committer};
pub(crate) use gate::CommitGate;
pub(crate) use kernel::write_checkpoint;
pub use sharing::{Fence, RemoteLocks, TableLock};
pub(crate) use sharing::{STRAY_AGE, Sharing, changed_meanwhile};
pub(crate) use snapshot::Pins;
pub use snapshot::{Commit, Effect, Snapshot, TableView, Version};

use crate::io::{Checksum, Location, MISMATCH, checksum};
use crate::zipper::Days;
use crate::{DataFile, Partition, TableLayout, TimeSpans};

/// Hopgate's own name in Delta transactions.
pub(crate) const APP_ID: &str = "hopgate";
/// The table property that holds a zipper table's loaded days.
pub(crate) const DAYS: &str = "hopgate.days";

/// An entry begins with `OPENING`, then `CHECKSUM`, then the checksum of all that follows.
const OPENING: &str = r#"{"commitInfo":{"#;
const CHECKSUM: &str = r#""hopgateChecksum":""#;

pub(crate) fn directory(table: &Location) -> Location {
    table.join("_delta_log")
}

fn entry(table: &Location, version: Version) -> Location {
    directory(table).join(&entry_name(version))
}

fn entry_name(version: Version) -> String {
    format!("{:020}.json", version.0)
}

pub(crate) fn has(table: &Location, version: Version) -> Result<bool> {
    entry(table, version).exists()
}

/// Whether `version` is the log's last entry. The next version is checked first, since the log is trimmed from its
/// start.
pub(crate) fn is_last(table: &Location, version: Version) -> Result<bool> {
    Ok(!has(table, version.next())? && has(table, version)?)
}

/// The version that a file in the log belongs to.
pub(crate) fn version_of(name: &str) -> Option<Version> {
    name.get(..20)?.parse().ok().map(Version)
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct FileStatistics {
    num_records: u64,
    #[serde(flatten)]
    bounds: bounds::ColumnBounds,
    /// Set to false once a deleted row may have been the one at a bound.
    #[serde(skip_serializing_if = "Option::is_none")]
    tight_bounds: Option<bool>,
    hopgate_times: TimeSpans,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    hopgate_partition: Partition,
    #[serde(skip_serializing_if = "Option::is_none")]
    hopgate_checksum: Option<String>,
}

/// Builds a data file from the fields of a Delta action. Returns `None` if Hopgate did not write its deletion vector.
pub(crate) fn data_file(
    name: &str,
    bytes: u64,
    statistics: Option<&str>,
    vector: Option<&str>,
) -> Option<Arc<DataFile>> {
    let FileStatistics {
        num_records: rows,
        hopgate_times: times,
        hopgate_partition: partition,
        hopgate_checksum,
        bounds,
        ..
    } = statistics.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let file = DataFile {
        name: name.into(),
        bytes,
        rows,
        times,
        partition,
        bounds: bounds.packed(),
        deleted: None,
        checksum: Checksum::new(hopgate_checksum),
    };
    Some(Arc::new(if let Some(vector) = vector { file.without(deletion_vectors::parse(vector)?) } else { file }))
}

impl DataFile {
    /// Adds to `fields` what Delta's `add` and `remove` actions both say about a file.
    fn action(&self, mut fields: Value) -> Value {
        let (hopgate_times, hopgate_partition) = (self.times.clone(), self.partition.clone());
        let statistics = json!(FileStatistics {
            num_records: self.stored_rows(),
            bounds: bounds::ColumnBounds::unpacked(self.bounds.as_deref()),
            tight_bounds: self.deleted.as_ref().map(|_| false),
            hopgate_times,
            hopgate_partition,
            hopgate_checksum: self.checksum.value.clone()
        });
        (fields["path"], fields["size"], fields["partitionValues"]) = (json!(self.name), json!(self.bytes), json!({}));
        fields["stats"] = statistics.to_string().into();
        if let Some(deleted) = &self.deleted {
            fields["deletionVector"] = deletion_vectors::descriptor(deleted);
        }
        fields
    }

    fn of_action(action: &Value) -> Option<Arc<Self>> {
        let vector = action["deletionVector"]["pathOrInlineDv"].as_str();
        data_file(action["path"].as_str()?, action["size"].as_u64()?, action["stats"].as_str(), vector)
    }

    /// The file as the JSON of a Delta action. This is a stored format.
    pub fn to_text(&self) -> String {
        self.action(json!({})).to_string()
    }

    pub fn from_text(text: &str) -> Option<Arc<Self>> {
        Self::of_action(&serde_json::from_str(text).ok()?)
    }
}

/// The contents of a log entry that is to be written.
pub(crate) struct LogEntry<'a> {
    pub(crate) commit: &'a Commit,
    pub(crate) removed: &'a [Arc<DataFile>],
    pub(crate) app_version: Option<i64>,
    /// For an idempotent commit: the writer's name, and the number by which it can tell that this was committed.
    pub(crate) once: Option<&'a (String, i64)>,
    /// How many values each of the table's sequences has given.
    pub(crate) sequences: &'a [(String, i64)],
    /// The table's identity, columns and days, when one of them is new.
    pub(crate) columns: Option<(&'a str, &'a TableLayout, &'a Days)>,
}

impl LogEntry<'_> {
    pub(crate) fn text(&self) -> String {
        let Commit { at, effect, added } = self.commit;
        let (at, data_change) = ((at / MILLISECOND) as i64, *effect != Effect::Rearrange);
        let operation = match effect {
            Effect::Rearrange if self.columns.is_some() => "SET COLUMNS",
            Effect::Append | Effect::Change { .. } => "WRITE",
            Effect::Expire { .. } => "DELETE",
            Effect::Rearrange => "OPTIMIZE",
        };
        let engine = concat!("Hopgate/", env!("CARGO_PKG_VERSION"));
        let mut actions = vec![
            json!({"commitInfo": {"timestamp": at, "operation": operation, "engineInfo": engine, "hopgate": effect}}),
        ];
        if let Some((id, layout, days)) = self.columns {
            let mut properties = json!({
                // Otherwise checkpoints would keep tombstones with their deletion vectors. Vacuum needs no tombstones.
            "delta.deletedFileRetentionDuration": "interval 0 hour",
                "delta.enableDeletionVectors": layout.marks_deletions().to_string(),
            });
            if layout.zipper.is_some() {
                properties[DAYS] = json!(days).to_string().into();
            }
            let mut features = vec!["timestampNtz"];
            features.extend(layout.marks_deletions().then_some("deletionVectors"));
            if let Some(count) = layout.mapped_columns {
                features.push("columnMapping");
                properties["delta.columnMapping.mode"] = "name".into();
                properties["delta.columnMapping.maxColumnId"] = count.to_string().into();
            }
            actions.push(json!({"protocol": {
                "minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features, "writerFeatures": features,
            }}));
            actions.push(json!({"metaData": {
                "id": id, "format": {"provider": "parquet", "options": {}}, "schemaString": layout.delta_schema,
                "partitionColumns": [], "configuration": properties,
            }}));
        }
        actions.extend(self.app_version.map(|app_version| json!({"txn": {"appId": APP_ID, "version": app_version}})));
        let numbers = self.once.into_iter().chain(self.sequences);
        actions.extend(numbers.map(|(writer, number)| json!({"txn": {"appId": writer, "version": number}})));
        let removal = json!({"deletionTimestamp": at, "dataChange": data_change, "extendedFileMetadata": true});
        actions.extend(self.removed.iter().map(|file| json!({"remove": file.action(removal.clone())})));
        let addition = json!({"modificationTime": at, "dataChange": data_change});
        actions.extend(added.iter().map(|file| json!({"add": file.action(addition.clone())})));
        let text: String = actions.iter().map(|action| format!("{action}\n")).collect();
        let rest = text.strip_prefix(OPENING).unwrap_or_default();
        format!("{OPENING}{CHECKSUM}{}\",{rest}", checksum(rest.as_bytes()))
    }
}

/// Writes the entry for `version` unless that version is taken, and returns the text of whichever entry has it. The
/// name appears only after the contents are on disk. The caller then syncs the directory.
pub(crate) fn claim(table: &Location, version: Version, text: &str) -> Result<Vec<u8>> {
    directory(table).claim(&entry_name(version), text.as_bytes())
}

/// Removes an entry that may have landed in the trimmed part of the log, where another process could take it for the
/// last. The entry stays unless a later checkpoint exists, since it is needed until then.
pub(crate) fn withdraw(table: &Location, version: Version) -> Result<()> {
    let is_later = |(name, _): &(String, _)| name.ends_with(".checkpoint.parquet") && version_of(name) > Some(version);
    if directory(table).entries()?.iter().any(is_later) { entry(table, version).remove() } else { Ok(()) }
}

/// The error for a version that turns out to be taken in a table that is not shared.
pub(crate) fn taken(table: &Location) -> SqlError {
    SqlState::ObjectNotInPrerequisiteState
        .error(format!("another program has written to the managed table in {table}"))
        .with_hint("Only Hopgate may write to it. Restart the server to take up that write.")
}

/// Reads a commit and the files that it removes, or `None` if the entry has been trimmed. An entry that Hopgate did not
/// write counts as having changed rows at any time.
pub(crate) fn read(table: &Location, version: Version) -> Result<Option<(Commit, Vec<Arc<DataFile>>)>> {
    Ok(read_whole(table, version)?.map(|entry| (entry.commit, entry.removed)))
}

/// A log entry that has been read back.
pub(crate) struct ParsedEntry {
    pub(crate) commit: Commit,
    pub(crate) removed: Vec<Arc<DataFile>>,
    /// The entry's Delta transactions (`txn`), as writer and number.
    pub(crate) numbers: Vec<(String, i64)>,
    /// The number of columns and a zipper table's days, if the entry has a `metaData` action.
    pub(crate) description: Option<(usize, Days)>,
    pub(crate) bytes: usize,
}

pub(crate) fn read_whole(table: &Location, version: Version) -> Result<Option<ParsedEntry>> {
    let path = entry(table, version);
    let Some(text) = path.read()? else { return Ok(None) };
    let text = String::from_utf8(text).map_err(|error| corrupt(&path, error))?;
    let claimed = text
        .split_once(CHECKSUM)
        .filter(|(before, _)| !before.contains('\n'))
        .and_then(|(before, it)| Some((before, it.split_once("\",")?)));
    if text.is_empty()
        || claimed.is_some_and(|(before, (claimed, rest))| before != OPENING || claimed != checksum(rest.as_bytes()))
    {
        return Err(corrupt(&path, MISMATCH));
    }
    let mut commit = Commit { at: 0, effect: Effect::Change { touched: TimeSpans::default() }, added: Vec::new() };
    let (mut removed, mut numbers, mut description) = (Vec::new(), Vec::new(), None);
    for line in text.lines() {
        let action: Value = serde_json::from_str(line).map_err(|error| corrupt(&path, error))?;
        numbers.extend(action["txn"]["appId"].as_str().map(String::from).zip(action["txn"]["version"].as_i64()));
        if let Some(schema) = action["metaData"]["schemaString"].as_str() {
            let schema: Value = serde_json::from_str(schema).map_err(|error| corrupt(&path, error))?;
            let days = action["metaData"]["configuration"][DAYS].as_str().map(serde_json::from_str).transpose();
            description = Some((
                schema["fields"].as_array().map_or(0, Vec::len),
                days.map_err(|error| corrupt(&path, error))?.unwrap_or_default(),
            ));
        }
        let info = &action["commitInfo"];
        if let (Some(at), Ok(effect)) = (info["timestamp"].as_i64(), Effect::deserialize(&info["hopgate"])) {
            (commit.at, commit.effect) = (Nanos::from(at) * MILLISECOND, effect);
        }
        for (files, action) in [(&mut commit.added, &action["add"]), (&mut removed, &action["remove"])] {
            if action["size"].is_u64() {
                files.push(DataFile::of_action(action).ok_or_else(|| corrupt(&path, FOREIGN_VECTOR))?);
            }
        }
    }
    Ok(Some(ParsedEntry { commit, removed, numbers, description, bytes: text.len() }))
}

pub(crate) const FOREIGN_VECTOR: &str = "it has a deletion vector that Hopgate did not write";

/// Converts a Parquet read error. A failure of the store is kept as it is, and not reported as a corrupt file.
pub(crate) fn unreadable(path: &Location, error: ParquetError) -> SqlError {
    match &error {
        ParquetError::External(cause) if let Some(own) = cause.downcast_ref::<SqlError>() => own.clone(),
        _ => corrupt(path, error),
    }
}

pub(crate) fn corrupt(path: &Location, cause: impl std::fmt::Display) -> SqlError {
    let message = format!("could not read {path}: {cause}");
    // The libraries turn OS errors into text. Such errors may be transient, so they get a state that a job retries.
    if message.contains("(os error ") { SqlState::IoError } else { SqlState::DataCorrupted }.error(message)
}
