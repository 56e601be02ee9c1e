//! The files that a table had at a time or a version, found by undoing its commits from the last.

use std::collections::HashSet;
use std::sync::Arc;

use hopgate_types::time::Nanos;
use hopgate_types::{Result, SqlState};

use super::snapshot::{Effect, Snapshot, Version};
use crate::table::RetiredFile;
use crate::{DataFile, Table};

impl Table {
    /// The table's files as of a version that the caller has pinned. `None` if the log does not reach it. It blocks.
    pub fn files_of(&self, version: Version) -> Result<Option<Vec<Arc<DataFile>>>> {
        let latest = self.snapshot();
        let mut then = Snapshot::clone(&latest);
        for later in version.up_to(latest.version).rev() {
            then = match self.commit_at(later)? {
                Some(commit) if commit.effect == Effect::Append => then.with(&commit.added, &[]),
                _ if let Some((commit, removed)) = super::read(&self.directory, later)? => {
                    then.with(&commit.added, &removed)
                }
                _ => return Ok(None),
            };
        }
        Ok((version <= latest.version).then_some(then.files))
    }

    /// The table's files as of the last commit at or before `time`. It blocks.
    pub fn files_at(self: &Arc<Self>, time: Nanos) -> Result<Vec<Arc<DataFile>>> {
        let (_pin, latest) = (self.pin(Version(0)), self.snapshot());
        let gone = || {
            SqlState::ObjectNotInPrerequisiteState
                .error("its history no longer reaches back to that time")
                .with_hint("To keep more from now on, set the table's option 'history', for instance to '7 d'.")
        };
        let mut then = Snapshot::clone(&latest);
        for version in (0..=latest.version.0).rev() {
            let (commit, removed) = super::read(&self.directory, Version(version))?.ok_or_else(gone)?;
            if commit.at > time {
                then = then.with(&commit.added, &removed);
                continue;
            }
            // Files read from the log are new `Arc`s. Register them, so that vacuum knows of their readers.
            let own: HashSet<_> = latest.files.iter().map(Arc::as_ptr).collect();
            let copies = then.files.iter().filter(|file| !own.contains(&Arc::as_ptr(file)));
            let read = copies.map(|it| RetiredFile {
                name: it.name.to_string(),
                readers: Arc::downgrade(it),
                version: Version(0),
                at: 0,
            });
            if let Some(retired) = &mut self.history.lock().retired {
                retired.extend(read);
            }
            let retired = then.with(&latest.files, &[]).files;
            let present = if retired.is_empty() { Vec::new() } else { self.directory.entries()? };
            let present: HashSet<_> = present.iter().map(|(name, _)| name.as_str()).collect();
            return if retired.iter().all(|file| present.contains(&*file.name)) { Ok(then.files) } else { Err(gone()) };
        }
        Err(SqlState::ObjectNotInPrerequisiteState.error("it did not exist at that time"))
    }
}
