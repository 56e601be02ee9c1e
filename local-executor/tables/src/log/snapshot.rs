//! A table at one version, and the commits that led there.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use hopgate_types::Result;
use hopgate_types::time::Nanos;
use serde::{Deserialize, Serialize};

use crate::zipper::Days;
use crate::{DataFile, Table, TimeSpans};

/// The number of a commit in a table's log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version(pub(crate) u64);

impl Version {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// The versions after this one, as far as `last`.
    pub fn up_to(self, last: Self) -> impl DoubleEndedIterator<Item = Self> {
        (self.0 + 1..=last.0).map(Self)
    }
}

impl From<Version> for u64 {
    fn from(version: Version) -> Self {
        version.0
    }
}

/// The files that make up a table at one version.
#[derive(Debug, Clone, Default)]
pub struct Snapshot {
    pub version: Version,
    pub files: Vec<Arc<DataFile>>,
    /// The version of the last Delta transaction (`txn`) in Hopgate's own name.
    pub(crate) app_version: Option<i64>,
    /// The loaded days of a zipper table. It is empty for other tables.
    pub days: Arc<Days>,
    /// The number of columns in the log's schema.
    pub(crate) columns: usize,
}

impl Snapshot {
    /// In a user's table: retention has dropped the rows before this millisecond.
    pub fn retention_cutoff_ms(&self) -> Option<i64> {
        self.app_version
    }

    /// In a projection's slices: the number of the position that they cover.
    pub fn position_id(&self) -> Option<i64> {
        self.app_version
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.bytes).sum()
    }

    pub(crate) fn with(&self, removed: &[Arc<DataFile>], added: &[Arc<DataFile>]) -> Self {
        let removed: HashSet<&str> = removed.iter().map(|file| &*file.name).collect();
        let kept = self.files.iter().filter(|file| !removed.contains(&*file.name));
        Self { files: kept.chain(added).cloned().collect(), days: self.days.clone(), ..*self }
    }
}

/// What a commit did to the table's rows.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "effect")]
pub enum Effect {
    /// The rows of the added files are new, and no row was removed.
    Append,
    /// Rows were removed and perhaps added, all of them within these times.
    Change { touched: TimeSpans },
    /// Retention dropped the rows whose time column `time_column` is before the millisecond `before`.
    Expire {
        #[serde(rename = "clock")]
        time_column: String,
        before: i64,
    },
    /// The rows are the same as before, as after compaction.
    Rearrange,
}

/// One entry of a table's log.
#[derive(Debug, Clone)]
pub struct Commit {
    pub at: Nanos,
    pub effect: Effect,
    pub added: Vec<Arc<DataFile>>,
}

/// What one statement sees of a table: a snapshot, with its own transaction's writes on top.
///
/// While it lives, none of its files is vacuumed.
#[derive(Debug, Clone)]
pub struct TableView {
    pub table: Arc<Table>,
    pub snapshot: Arc<Snapshot>,
    pub(crate) uncommitted: Option<Arc<Commit>>,
}

impl TableView {
    /// The commits after `version` that this view has, oldest first. A commit that was trimmed from the log is `None`.
    pub fn commits_after(&self, version: Version) -> impl Iterator<Item = Result<Option<Arc<Commit>>>> {
        let committed = version.up_to(self.snapshot.version).map(|version| self.table.commit_at(version));
        committed.chain(self.uncommitted.clone().map(|commit| Ok(Some(commit))))
    }
}

/// The pins that hold a table's history, by number.
pub(crate) type Pins = BTreeMap<u64, Version>;

impl TableView {
    /// Whether the table has the same rows now as in this view, though perhaps in other files. It blocks.
    pub fn is_current(&self) -> Result<bool> {
        for version in self.snapshot.version.up_to(self.table.snapshot().version) {
            if self.table.commit_at(version)?.is_none_or(|it| it.effect != Effect::Rearrange) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The views of several tables at one moment.
    pub fn of_all(tables: &[Arc<Table>]) -> Vec<Self> {
        loop {
            // A commit takes far longer than a pass, so two passes soon agree.
            let views: Vec<_> = tables.iter().map(Table::view).collect();
            if views.iter().all(|it| it.table.snapshot().version == it.snapshot.version) {
                return views;
            }
        }
    }
}
