//! The first phase of a commit that must happen together with others.
//!
//! A prepared commit has its files on disk, and is a text that says what to do with them. Once that text is stored
//! durably, any process can complete the commit, and to do so twice changes nothing.

use std::sync::Arc;

use hopgate_types::{Result, SqlError, SqlState};
use serde::{Deserialize, Serialize};

use super::transaction::StagedWrites;
use super::writer::StagedFile;
use crate::log::{CommitProposal, changed_meanwhile};
use crate::zipper::Days;
use crate::{DataFile, Effect, Table, TableLayout, TableLock, WriteTransaction};

/// The Delta transaction whose number says which prepared commits are complete.
const WRITER: &str = "hopgate-prepared";

/// This is a stored format.
#[derive(Serialize, Deserialize)]
struct CommitRecord {
    number: i64,
    effect: Effect,
    added: Vec<String>,
    removed: Vec<String>,
    days: Option<Arc<Days>>,
    sets_columns: bool,
    sequences: Vec<(String, i64)>,
}

/// It holds the table's lock. Unless it is kept, dropping it removes its files.
pub struct PreparedCommit {
    pub text: String,
    table: Arc<Table>,
    layout: Arc<TableLayout>,
    lock: Option<Arc<TableLock>>,
    files: Vec<StagedFile>,
}

impl WriteTransaction {
    /// Writes all files of a transaction that holds the table's lock.
    pub async fn prepare(mut self) -> Result<PreparedCommit> {
        self.table().settle().await?;
        self.table().refresh().await?;
        self.finish_files().await?;
        self.blocking(|work| if work.has_missed_appends()? { Err(changed_meanwhile()) } else { Ok(()) }).await?;
        self.blocking(|work| work.close_file().and_then(|()| work.table.directory.sync())).await?;
        let (work, lock) = self.into_parts()?;
        let (effect, latest) = (work.effect(), work.table.snapshot());
        let StagedWrites { table, layout, added: files, removed, days, sets_columns, .. } = work;
        if !removed.iter().all(|old| latest.files.iter().any(|it| it.name == old.name && it.rows == old.rows)) {
            return Err(changed_meanwhile());
        }
        let record = CommitRecord {
            number: u64::from(latest.version.next()) as i64,
            effect,
            added: files.iter().map(|it| it.file.to_text()).collect(),
            removed: removed.iter().map(|it| it.to_text()).collect(),
            days,
            sets_columns,
            sequences: table.sequences.counts(),
        };
        if table.is_shared() {
            table.number_of(WRITER).await?;
        }
        Ok(PreparedCommit {
            text: serde_json::to_string(&record).map_err(SqlError::internal)?,
            table,
            layout,
            lock,
            files,
        })
    }
}

impl PreparedCommit {
    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// Leaves the files on disk from now on, since the text may have been stored.
    pub fn keep(&self) {
        self.files.iter().cloned().for_each(StagedFile::keep);
    }

    /// Takes note that the text may or may not have been stored. A shared table learns which from the catalog. Any
    /// other takes no commit that could conflict with this one.
    pub fn doubt(&self, error: &SqlError) {
        if !self.table.is_shared() {
            self.table.refuse_commits(error.clone());
        }
    }

    /// If this fails, the table takes no other commit, so that this one can still be completed when it is next opened.
    pub async fn commit(&self) -> Result<()> {
        let outcome = self.table.commit_record(read(&self.text)?, self.layout.clone(), self.lock.clone()).await;
        outcome.map_err(|error| {
            let error = error
                .with_detail("The transaction is committed, but this table does not have its part yet.")
                .with_hint("Remove the cause and restart the server, which completes it.");
            self.table.refuse_commits(error.clone());
            error
        })
    }
}

fn read(text: &str) -> Result<CommitRecord> {
    serde_json::from_str(text).map_err(damaged)
}

fn damaged(cause: impl std::fmt::Display) -> SqlError {
    SqlState::DataCorrupted.error(format!("a prepared commit is damaged: {cause}"))
}

impl Table {
    /// Completes the prepared commit that has this text, unless that has been done.
    pub async fn complete(self: &Arc<Self>, text: &str) -> Result<()> {
        let record = read(text)?;
        if self.number_of(WRITER).await? >= Some(record.number) {
            return self.refresh().await;
        }
        self.commit_record(record, self.layout(), None).await
    }

    async fn commit_record(
        self: &Arc<Self>,
        record: CommitRecord,
        layout: Arc<TableLayout>,
        removal: Option<Arc<TableLock>>,
    ) -> Result<()> {
        let CommitRecord { number, effect, added, removed, days, sets_columns, sequences } = record;
        sequences.iter().for_each(|(name, count)| self.sequences.note(name, *count));
        let (latest, file) = (self.snapshot(), |text: &String| DataFile::from_text(text).ok_or_else(|| damaged(text)));
        // Vacuum counts a file's readers through the snapshot's own `Arc`.
        let own = |old: Arc<DataFile>| latest.files.iter().find(|it| ***it == *old).cloned().unwrap_or(old);
        let proposal = CommitProposal {
            added: added.iter().map(|it| file(it).map(StagedFile::again)).collect::<Result<_>>()?,
            removed: removed.iter().map(|it| file(it).map(own)).collect::<Result<_>>()?,
            once: Some((WRITER.into(), number)),
            days,
            sets_columns,
            removal,
            ..CommitProposal::new(layout.clone(), effect)
        };
        self.propose(proposal).await?;
        if sets_columns {
            self.show_layout(layout);
        }
        Ok(())
    }
}
