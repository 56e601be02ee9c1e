//! Commits proposals, one log entry at a time. Appends that wait together share an entry and a file.
//!
//! The order is: data files, their directory, the entry, its name, the log's directory. Only then
//! is the new snapshot shown and the proposer answered.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use datafusion::arrow::array::RecordBatch;
use hopgate_sql::time::now;
use hopgate_sql::{Result, SqlError, SqlState, unblocked};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::storage::Location;
use crate::writer::{Staged, Writers};
use crate::zipper::Days;
use crate::{Commit, DataFile, Effect, Layout, Snapshot, Table, Version, log};

/// A change that is ready to be committed.
#[derive(Debug)]
pub(crate) struct Proposal {
    pub(crate) layout: Arc<Layout>,
    pub(crate) effect: Effect,
    pub(crate) added: Vec<Staged>,
    /// Rows too few for a file of their own.
    pub(crate) rows: Vec<RecordBatch>,
    pub(crate) removed: Vec<Arc<DataFile>>,
    pub(crate) mark: Option<i64>,
    pub(crate) once: Option<(String, i64)>,
    pub(crate) sets_columns: bool,
    pub(crate) days: Option<Arc<Days>>,
    /// The right to remove rows, which must outlast a proposer that stops waiting.
    pub(crate) _removal: Option<Arc<tokio::sync::OwnedMutexGuard<()>>>,
}

impl Proposal {
    pub(crate) fn new(layout: Arc<Layout>, effect: Effect) -> Self {
        Self {
            layout,
            effect,
            added: Vec::new(),
            rows: Vec::new(),
            removed: Vec::new(),
            mark: None,
            once: None,
            sets_columns: false,
            days: None,
            _removal: None,
        }
    }

    fn can_share_with(&self, other: &Self) -> bool {
        let plain =
            |it: &Self| it.effect == Effect::Append && it.mark.is_none() && it.once.is_none() && it.days.is_none();
        plain(self) && plain(other) && Arc::ptr_eq(&self.layout, &other.layout)
    }
}

type Reply = oneshot::Sender<Result<Arc<Snapshot>>>;

#[derive(Debug, Default)]
pub(crate) struct Committer {
    /// Each writer waits for its answer, so this holds at most one proposal for each connection.
    waiting: Mutex<VecDeque<(Proposal, Reply)>>,
    /// Held while committing.
    turn: Mutex<Option<Doubt>>,
}

/// What is left of a failure after which the state of the log is unknown.
#[derive(Debug)]
enum Doubt {
    /// The disk could not be synced, or the table is sealed.
    Lasting(SqlError),
    /// The store did not answer, and may have this entry or get it yet.
    Unanswered(Box<Sent>),
}

/// An entry, and what to show once it is in the log.
#[derive(Debug)]
struct Sent {
    text: String,
    commit: Commit,
    removed: Vec<Arc<DataFile>>,
    after: Snapshot,
}

impl Table {
    pub(crate) async fn propose(self: &Arc<Self>, proposal: Proposal) -> Result<Arc<Snapshot>> {
        let (reply, answer) = oneshot::channel();
        self.committer.waiting.lock().push_back((proposal, reply));
        let table = self.clone();
        // This goes on even if the proposer stops waiting: others may share its commit.
        tokio::task::spawn_blocking(move || table.take_turn());
        answer.await.map_err(SqlError::internal)?
    }

    /// Finds out what has become of a commit that the store did not answer, so that the snapshot is the latest.
    pub async fn settle(self: &Arc<Self>) -> Result<()> {
        let table = self.clone();
        unblocked(move || table.resolve(&mut table.committer.turn.lock())).await
    }

    /// Refuses further commits, unless there has been one since `version`. It blocks.
    pub fn seal(&self, version: Version) -> Result<()> {
        let mut doubt = self.committer.turn.lock();
        self.resolve(&mut doubt)?;
        if self.snapshot().version != version {
            return Err(SqlState::SerializationFailure.error("rows were inserted meanwhile").with_hint("Try again."));
        }
        let sealed =
            SqlState::SerializationFailure.error("the table's layout was changed meanwhile").with_hint("Try again.");
        *doubt = Some(Doubt::Lasting(sealed));
        Ok(())
    }

    /// An empty entry takes the place of the one in doubt, unless that has got there first.
    fn resolve(&self, doubt: &mut Option<Doubt>) -> Result<()> {
        let sent = match doubt {
            None => return Ok(()),
            Some(Doubt::Lasting(error)) => return Err(error.clone()),
            Some(Doubt::Unanswered(sent)) => sent,
        };
        let (version, nothing) =
            (sent.after.version, Commit { at: sent.commit.at, effect: Effect::Rearrange, added: Vec::new() });
        let empty = log::Entry { commit: &nothing, removed: &[], mark: None, once: None, columns: None }.text();
        match log::claim(&self.directory, version, &empty)? {
            found if found == sent.text.as_bytes() => self.publish(sent.after.clone(), &sent.commit, &sent.removed),
            found if found == empty.as_bytes() => {
                self.publish(Snapshot { version, ..Snapshot::clone(&self.snapshot()) }, &nothing, &[])
            }
            _ => return Err(log::taken(&self.directory)),
        }
        *doubt = None;
        Ok(())
    }

    fn take_turn(&self) {
        let mut doubt = self.committer.turn.lock();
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
        let outcome = self.commit(proposal, &mut doubt);
        for reply in replies {
            // A proposer that has gone needs no answer.
            let _ = reply.send(outcome.clone());
        }
    }

    fn commit(&self, mut proposal: Proposal, doubt: &mut Option<Doubt>) -> Result<Arc<Snapshot>> {
        if !matches!(doubt, Some(Doubt::Lasting(_))) {
            self.check_alive()?;
        }
        // What was in doubt may have brought rows with the same keys, or deleted others.
        let is_blind = doubt.is_some() && proposal.layout.has_key();
        self.resolve(doubt)?;
        let before = self.snapshot();
        if is_blind || before.with(&proposal.removed, &[]).files.len() + proposal.removed.len() != before.files.len() {
            return Err(SqlState::SerializationFailure
                .error("the rows were changed by another statement")
                .with_hint("Try again."));
        }
        let mut writers = Writers::default();
        proposal.added.extend(writers.write(self, &proposal.layout, &proposal.rows)?);
        proposal.added.extend(writers.finish(self)?);
        if !proposal.added.is_empty() {
            self.directory.sync()?;
        }
        let added = proposal.added.iter().map(|staged| staged.file.clone()).collect();
        let commit = Commit { at: now(), effect: proposal.effect, added };
        let is_described = proposal.sets_columns || proposal.days.is_some();
        let days = proposal.days.unwrap_or_else(|| before.days.clone());
        let columns = is_described.then_some((self.id.as_str(), proposal.layout.as_ref(), days.as_ref()));
        let entry = log::Entry {
            commit: &commit,
            removed: &proposal.removed,
            mark: proposal.mark,
            once: proposal.once.as_ref(),
            columns,
        };
        let (version, text, mark) = (before.version.next(), entry.text(), proposal.mark.or(before.mark));
        let after = Snapshot { version, mark, days, ..before.with(&proposal.removed, &commit.added) };
        let sent = Sent { text, commit, removed: proposal.removed, after };
        match log::claim(&self.directory, version, &sent.text) {
            Ok(found) if found == sent.text.as_bytes() => proposal.added.into_iter().for_each(Staged::keep),
            Ok(_) => return Err(log::taken(&self.directory)),
            Err(error) if matches!(self.directory, Location::Local(_)) => return Err(error),
            Err(error) => {
                proposal.added.into_iter().for_each(Staged::keep);
                *doubt = Some(Doubt::Unanswered(Box::new(sent)));
                return Err(
                    error.with_detail("The commit may have reached the store even so. If it has, it will show.")
                );
            }
        }
        log::directory(&self.directory).sync().map_err(|error| {
            let error = error.with_detail("The commit may or may not be on disk, so the table takes no more.");
            let error = error.with_hint("Check the disk and restart the server.");
            *doubt = Some(Doubt::Lasting(error.clone()));
            error
        })?;
        self.unsummarized.fetch_add(sent.text.len(), Ordering::Relaxed);
        self.publish(sent.after, &sent.commit, &sent.removed);
        Ok(self.snapshot())
    }
}
