//! Commits proposals, one log entry at a time. Appends that wait together share an entry and a file (group commit).
//!
//! The order is: sync the data files and their directory, sync the entry, link it to its name, sync the log's
//! directory. Only then is the new snapshot published and the proposer answered.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use datafusion::arrow::array::RecordBatch;
use hopgate_exec::spawn_blocking;
use hopgate_types::time::now;
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::sharing::{Fence, SEAL, TableLock, changed_meanwhile};
use super::snapshot::{Commit, Effect, Snapshot, Version};
use crate::io::Location;
use crate::write::{PartitionWriters, StagedFile};
use crate::zipper::Days;
use crate::{DataFile, Table, TableLayout};

/// How often a commit is tried while other processes keep taking its version.
const MOST_TRIES: usize = 1000;

/// A change that is ready to be committed.
#[derive(Debug)]
pub(crate) struct CommitProposal {
    pub(crate) layout: Arc<TableLayout>,
    pub(crate) effect: Effect,
    pub(crate) added: Vec<StagedFile>,
    /// Rows too few for a file of their own.
    pub(crate) rows: Vec<RecordBatch>,
    pub(crate) removed: Vec<Arc<DataFile>>,
    pub(crate) app_version: Option<i64>,
    pub(crate) once: Option<(String, i64)>,
    pub(crate) sets_columns: bool,
    pub(crate) days: Option<Arc<Days>>,
    /// The table lock, held here so that it outlasts a proposer that stops waiting.
    pub(crate) removal: Option<Arc<TableLock>>,
    pub(crate) fence: Option<Arc<Fence>>,
}

impl CommitProposal {
    pub(crate) fn new(layout: Arc<TableLayout>, effect: Effect) -> Self {
        Self {
            layout,
            effect,
            added: Vec::new(),
            rows: Vec::new(),
            removed: Vec::new(),
            app_version: None,
            once: None,
            sets_columns: false,
            days: None,
            removal: None,
            fence: None,
        }
    }

    fn can_share_with(&self, other: &Self) -> bool {
        let plain = |it: &Self| {
            it.effect == Effect::Append
                && it.app_version.is_none()
                && it.once.is_none()
                && it.days.is_none()
                && it.fence.is_none()
        };
        plain(self)
            && plain(other)
            && Arc::ptr_eq(&self.layout, &other.layout)
            && self.removal.is_none()
            && other.removal.is_none()
    }
}

type CommitReply = oneshot::Sender<Result<Arc<Snapshot>>>;

/// A table's queue of commit proposals, and the lock that serializes its commits.
#[derive(Debug, Default)]
pub(crate) struct Committer {
    /// Each writer waits for its answer, so this holds at most one proposal for each connection.
    waiting: Mutex<VecDeque<(CommitProposal, CommitReply)>>,
    /// The commit lock, held while committing. It guards the in-doubt commit, if there is one.
    pub(crate) lock_guard: Mutex<Option<InDoubtCommit>>,
}

/// A commit whose failure left the state of the log unknown. No other commit proceeds until it is resolved.
#[derive(Debug)]
pub(crate) enum InDoubtCommit {
    /// The log could not be synced, or the table is sealed. Every further commit fails with this error.
    Lasting(SqlError),
    /// The store did not answer. It may have the entry already, or may still receive it.
    Unanswered(Box<SentEntry>),
}

/// A log entry that was sent to the store, and the snapshot to publish once the entry is in the log.
#[derive(Debug)]
pub(crate) struct SentEntry {
    text: String,
    commit: Commit,
    removed: Vec<Arc<DataFile>>,
    after: Snapshot,
}

impl Table {
    pub(crate) async fn propose(self: &Arc<Self>, proposal: CommitProposal) -> Result<Arc<Snapshot>> {
        let (reply, answer) = oneshot::channel();
        self.committer.waiting.lock().push_back((proposal, reply));
        let table = self.clone();
        // The commit goes on even if the proposer stops waiting, since other proposals may share it.
        tokio::task::spawn_blocking(move || table.commit_waiting());
        answer.await.map_err(SqlError::internal)?
    }

    /// Resolves an in-doubt commit, if there is one, so that the snapshot is the latest.
    pub async fn settle(self: &Arc<Self>) -> Result<()> {
        let table = self.clone();
        spawn_blocking(move || table.resolve(&mut table.committer.lock_guard.lock())).await
    }

    /// Makes the table refuse further commits. Fails if there has been a commit since `version`. It blocks.
    pub fn seal(&self, version: Version) -> Result<()> {
        let mut uncertain_commit = self.committer.lock_guard.lock();
        self.resolve(&mut uncertain_commit)?;
        self.catch_up()?;
        let overtaken = || SqlState::SerializationFailure.error("rows were inserted meanwhile").with_hint("Try again.");
        if self.snapshot().version != version {
            return Err(overtaken());
        } else if self.is_shared() {
            let (nothing, once) =
                (Commit { at: now(), effect: Effect::Rearrange, added: Vec::new() }, (SEAL.into(), 1));
            let text = super::LogEntry {
                commit: &nothing,
                removed: &[],
                app_version: None,
                once: Some(&once),
                sequences: &[],
                columns: None,
            }
            .text();
            let is_sealed = super::claim(&self.directory, version.next(), &text)? == text.as_bytes();
            return self.catch_up().and(if is_sealed { Ok(()) } else { Err(overtaken()) });
        }
        let sealed =
            SqlState::SerializationFailure.error("the table's layout was changed meanwhile").with_hint("Try again.");
        *uncertain_commit = Some(InDoubtCommit::Lasting(sealed));
        Ok(())
    }

    /// Makes every further commit of this process fail with `error`.
    pub(crate) fn refuse_commits(&self, error: SqlError) {
        *self.committer.lock_guard.lock() = Some(InDoubtCommit::Lasting(error));
    }

    /// Resolves an in-doubt commit by claiming its version with an empty entry. Whichever entry arrives first wins.
    fn resolve(&self, uncertain_commit: &mut Option<InDoubtCommit>) -> Result<()> {
        let sent = match uncertain_commit {
            None => return Ok(()),
            Some(InDoubtCommit::Lasting(error)) => return Err(error.clone()),
            Some(InDoubtCommit::Unanswered(sent)) => sent,
        };
        let (version, nothing) =
            (sent.after.version, Commit { at: sent.commit.at, effect: Effect::Rearrange, added: Vec::new() });
        let empty = super::LogEntry {
            commit: &nothing,
            removed: &[],
            app_version: None,
            once: None,
            sequences: &[],
            columns: None,
        }
        .text();
        if self.is_shared() {
            self.catch_up()?;
            if self.snapshot().version < version {
                super::claim(&self.directory, version, &empty)?;
            }
            return self.catch_up().map(|()| *uncertain_commit = None);
        }
        match super::claim(&self.directory, version, &empty)? {
            found if found == sent.text.as_bytes() => self.publish(sent.after.clone(), &sent.commit, &sent.removed),
            found if found == empty.as_bytes() => {
                self.publish(Snapshot { version, ..Snapshot::clone(&self.snapshot()) }, &nothing, &[])
            }
            _ => return Err(super::taken(&self.directory)),
        }
        *uncertain_commit = None;
        Ok(())
    }

    /// Takes the commit lock and commits the first waiting proposal, with those behind it that can share its entry.
    fn commit_waiting(&self) {
        let mut uncertain_commit = self.committer.lock_guard.lock();
        let mut waiting = self.committer.waiting.lock();
        let Some((mut proposal, reply)) = waiting.pop_front() else {
            return;
        };
        let mut replies = vec![reply];
        while let Some((other, reply)) = waiting.pop_front_if(|(other, _)| proposal.can_share_with(other)) {
            proposal.added.extend(other.added);
            proposal.rows.extend(other.rows);
            replies.push(reply);
        }
        drop(waiting);
        let outcome = self.commit(proposal, &mut uncertain_commit);
        for reply in replies {
            // A proposer that has gone needs no answer.
            let _ = reply.send(outcome.clone());
        }
    }

    fn commit(
        &self,
        mut proposal: CommitProposal,
        uncertain_commit: &mut Option<InDoubtCommit>,
    ) -> Result<Arc<Snapshot>> {
        if !matches!(uncertain_commit, Some(InDoubtCommit::Lasting(_))) {
            self.check_alive()?;
        }
        // The in-doubt commit may have added or deleted keys that this proposal was not checked against.
        let is_blind = uncertain_commit.is_some() && proposal.layout.has_key();
        self.resolve(uncertain_commit)?;
        if is_blind {
            return Err(changed_meanwhile());
        }
        let mut writers = PartitionWriters::default();
        proposal.added.extend(writers.write(self, &proposal.layout, &proposal.rows)?);
        proposal.added.extend(writers.finish(self)?);
        if !proposal.added.is_empty() {
            self.directory.sync()?;
        }
        for _ in 0..MOST_TRIES {
            self.catch_up()?;
            let before = self.snapshot();
            if self.is_shared() && !self.check_shared(&proposal, &before)? {
                return Ok(before);
            }
            let present: HashSet<_> = before
                .files
                .iter()
                .filter(|_| !proposal.removed.is_empty())
                .map(|file| (&file.name, file.rows))
                .collect();
            if !proposal.removed.iter().all(|file| present.contains(&(&file.name, file.rows))) {
                return Err(changed_meanwhile());
            }
            if self.send(&mut proposal, &before, uncertain_commit)? {
                return Ok(self.snapshot());
            }
        }
        Err(SqlState::SerializationFailure.error("too many others are committing to the table").with_hint("Try again."))
    }

    /// Tries to commit the proposal as the version after `before`. Returns whether that version was still free.
    fn send(
        &self,
        proposal: &mut CommitProposal,
        before: &Snapshot,
        uncertain_commit: &mut Option<InDoubtCommit>,
    ) -> Result<bool> {
        let added = proposal.added.iter().map(|staged| staged.file.clone()).collect();
        let commit = Commit { at: now(), effect: proposal.effect.clone(), added };
        let is_described = proposal.sets_columns || proposal.days.is_some();
        let days = proposal.days.clone().unwrap_or_else(|| before.days.clone());
        let columns = is_described.then_some((self.id.as_str(), proposal.layout.as_ref(), days.as_ref()));
        let entry = super::LogEntry {
            commit: &commit,
            removed: &proposal.removed,
            app_version: proposal.app_version,
            once: proposal.once.as_ref(),
            sequences: &self.sequences.counts(),
            columns,
        };
        let (version, text, app_version) =
            (before.version.next(), entry.text(), proposal.app_version.or(before.app_version));
        let columns = if is_described { proposal.layout.schema().fields().len() } else { before.columns };
        let after = Snapshot { version, app_version, days, columns, ..before.with(&proposal.removed, &commit.added) };
        let sent = SentEntry { text, commit, removed: proposal.removed.clone(), after };
        let in_doubt = |error: SqlError| {
            error.with_detail("The commit may have reached the store even so. If it has, it will show.")
        };
        match super::claim(&self.directory, version, &sent.text) {
            Ok(found) if found == sent.text.as_bytes() => proposal.added.drain(..).for_each(StagedFile::keep),
            Ok(_) if self.is_shared() => return Ok(false),
            Ok(_) => return Err(super::taken(&self.directory)),
            Err(error) if matches!(self.directory, Location::Local(_)) => return Err(error),
            Err(error) => {
                proposal.added.drain(..).for_each(StagedFile::keep);
                *uncertain_commit = Some(InDoubtCommit::Unanswered(Box::new(sent)));
                return Err(in_doubt(error));
            }
        }
        super::directory(&self.directory).sync().map_err(|error| {
            let error = error.with_detail("The commit may or may not be on disk, so the table takes no more.");
            let error = error.with_hint("Check the disk and restart the server.");
            *uncertain_commit = Some(InDoubtCommit::Lasting(error.clone()));
            error
        })?;
        // If this process stood still for long, the version may have been free only because the log was trimmed.
        if self.is_shared() && !super::has(&self.directory, before.version).map_err(in_doubt)? {
            super::withdraw(&self.directory, version).map_err(in_doubt)?;
            return Err(in_doubt(SqlState::IoError.error("the log was trimmed during the commit")));
        }
        proposal.once.iter().for_each(|(writer, number)| self.note_number(writer, *number));
        self.unsummarized.fetch_add(sent.text.len(), Ordering::Relaxed);
        if proposal.sets_columns {
            self.show_layout(proposal.layout.clone());
        }
        self.publish(sent.after, &sent.commit, &sent.removed);
        Ok(true)
    }
}
