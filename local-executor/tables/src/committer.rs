//! Commits proposals, one log entry at a time. Appends that wait together share an entry and a file.
//!
//! The order is: data files, their directory, the entry, its name, the log's directory. Only then
//! is the new snapshot shown and the proposer answered.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use hopgate_sql::time::now;
use hopgate_sql::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::writer::{FileWriter, Staged};
use crate::{Commit, DataFile, Effect, Layout, Snapshot, Table, disk, log};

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
    pub(crate) sets_columns: bool,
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
            sets_columns: false,
        }
    }

    fn can_share_with(&self, other: &Self) -> bool {
        let plain = |it: &Self| it.effect == Effect::Append && it.mark.is_none();
        plain(self) && plain(other) && Arc::ptr_eq(&self.layout, &other.layout)
    }
}

type Reply = oneshot::Sender<Result<Arc<Snapshot>>>;

#[derive(Debug, Default)]
pub(crate) struct Committer {
    /// Each writer waits for its answer, so this holds at most one proposal for each connection.
    waiting: Mutex<VecDeque<(Proposal, Reply)>>,
    /// Held while committing. It keeps a failure after which the state of the log is unknown.
    turn: Mutex<Option<SqlError>>,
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

    fn commit(&self, mut proposal: Proposal, doubt: &mut Option<SqlError>) -> Result<Arc<Snapshot>> {
        self.check_alive()?;
        doubt.clone().map_or(Ok(()), Err)?;
        let before = self.snapshot();
        if before.with(&proposal.removed, &[]).files.len() + proposal.removed.len() != before.files.len() {
            return Err(SqlState::SerializationFailure
                .error("the rows were changed by another statement")
                .with_hint("Try again."));
        }
        if !proposal.rows.is_empty() {
            let mut writer = FileWriter::new(self, proposal.layout.clone())?;
            proposal.rows.iter().try_for_each(|batch| writer.write(batch))?;
            proposal.added.push(writer.finish(self)?);
        }
        if !proposal.added.is_empty() {
            disk::sync(&self.directory)?;
        }
        let added = proposal.added.iter().map(|staged| staged.file.clone()).collect();
        let commit = Commit { at: now(), effect: proposal.effect, added };
        let columns = proposal.sets_columns.then_some((self.id.as_str(), proposal.layout.as_ref()));
        let entry = log::Entry { commit: &commit, removed: &proposal.removed, mark: proposal.mark, columns };
        let version = before.version.next();
        log::link(&self.directory, version, &entry.text())?;
        proposal.added.into_iter().for_each(Staged::keep);
        disk::sync(&log::directory(&self.directory)).map_err(|error| {
            let error = error.with_detail("The commit may or may not be on disk, so the table takes no more.");
            doubt.insert(error.with_hint("Check the disk and restart the server.")).clone()
        })?;
        let after =
            Snapshot { version, mark: proposal.mark.or(before.mark), ..before.with(&proposal.removed, &commit.added) };
        self.publish(after, &commit, &proposal.removed);
        Ok(self.snapshot())
    }
}
