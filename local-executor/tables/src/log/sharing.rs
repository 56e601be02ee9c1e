//! Optimistic concurrency control, table locks and fencing for a table that several processes write.
//!
//! The log decides: a commit that finds its version taken reads the entries it has missed, checks them for conflicts,
//! and tries the next version. [`RemoteLocks`] only makes conflicts rare for writers that remove rows.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use hopgate_exec::{block_in_place, spawn_blocking};
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::committer::CommitProposal;
use super::snapshot::{Effect, Snapshot, Version};
use crate::Table;

/// The age at which a shared table's file that no commit names is an orphan. Another process's transaction may still
/// own a younger one, since a transaction may last half this long.
pub(crate) const STRAY_AGE: Duration = Duration::from_secs(48 * 3600);
/// The Delta transaction ID whose presence in the log says that the table is sealed, because another replaces it.
pub(crate) const SEAL: &str = "hopgate-sealed";

/// Gives a table's lock to one process at a time, on a best-effort basis.
#[async_trait]
pub trait RemoteLocks: std::fmt::Debug + Send + Sync {
    /// Waits for the lock, which is held until the returned value is dropped.
    async fn take(&self, table: &str) -> Box<dyn Any + Send + Sync>;
}

/// The extra state of a table that several processes write.
#[derive(Debug)]
pub(crate) struct Sharing {
    remote_locks: Option<Arc<dyn RemoteLocks>>,
    /// The last committed transaction number of each writer that has been asked about.
    numbers: Mutex<HashMap<String, Option<i64>>>,
}

/// The exclusive right to remove a table's rows or change its columns. Appends need no lock.
#[derive(Debug)]
pub struct TableLock {
    _here: OwnedMutexGuard<()>,
    _elsewhere: Option<Box<dyn Any + Send + Sync>>,
    /// The table's latest version when the lock was granted.
    since: Version,
}

/// A fencing token: the epoch of a lease. Once a table's log has a later epoch of the same name, commits that carry
/// this fence are refused.
#[derive(Debug)]
pub struct Fence {
    name: String,
    pub epoch: i64,
    /// The highest known epoch once this one is over, and 0 until then.
    lost_to: AtomicI64,
}

impl Fence {
    pub fn new(holding: uuid::Uuid, epoch: i64) -> Arc<Self> {
        Arc::new(Self { name: format!("hopgate-epoch-{holding}"), epoch, lost_to: AtomicI64::new(0) })
    }

    /// The highest epoch that is known, if this one is over.
    pub fn lost_to(&self) -> Option<i64> {
        Some(self.lost_to.load(Ordering::SeqCst)).filter(|it| *it > 0)
    }

    pub fn give_up(&self) {
        self.lost_to.fetch_max(self.epoch, Ordering::SeqCst);
    }

    pub fn check(&self) -> Result<()> {
        match self.lost_to() {
            Some(_) => Err(SqlState::ObjectNotInPrerequisiteState.error("this executor has lost its lease")),
            None => Ok(()),
        }
    }
}

pub(crate) fn changed_meanwhile() -> SqlError {
    SqlState::SerializationFailure.error("the rows were changed by another statement").with_hint("Try again.")
}

impl Table {
    /// Marks the table as shared. It then expects other processes' commits, and leaves obsolete files alone until
    /// [`Self::adopt`].
    pub async fn share(self: &Arc<Self>, remote_locks: Option<Arc<dyn RemoteLocks>>) -> Result<()> {
        let can_be_sealed = remote_locks.is_some() && !self.layout().partitions.fields().is_empty();
        self.sharing.get_or_init(|| Sharing { remote_locks, numbers: Mutex::default() });
        self.history.lock().retired = None;
        if can_be_sealed { self.number_of(SEAL).await.map(drop) } else { Ok(()) }
    }

    pub fn is_shared(&self) -> bool {
        self.sharing.get().is_some()
    }

    /// Brings the snapshot up to date with all that any process has committed before the call.
    pub async fn refresh(self: &Arc<Self>) -> Result<()> {
        if !self.is_shared() {
            return Ok(());
        }
        let table = self.clone();
        spawn_blocking(move || table.refresh_blocking()).await
    }

    pub fn refresh_blocking(&self) -> Result<()> {
        if !self.is_shared() || super::is_last(&self.directory, self.snapshot().version)? {
            return Ok(());
        }
        let _no_commits = self.committer.lock_guard.lock();
        self.catch_up()
    }

    /// Reads and publishes the entries that other processes have committed. The caller holds the commit lock.
    pub(crate) fn catch_up(&self) -> Result<()> {
        let Some(sharing) = self.sharing.get() else { return Ok(()) };
        loop {
            let before = self.snapshot();
            let mut entries = Vec::new();
            while entries.len() < 256
                && let Some(entry) =
                    super::read_whole(&self.directory, Version(before.version.0 + 1 + entries.len() as u64))?
            {
                entries.push(entry);
            }
            // The log is trimmed from its start, so if the snapshot's own entry is still there, none after it is
            // missing.
            if !super::has(&self.directory, before.version)? {
                return self.reload(sharing);
            } else if entries.is_empty() {
                return Ok(());
            }
            // The entries' writers may not have synced them yet, and what is published must be durable.
            super::directory(&self.directory).sync()?;
            for entry in entries {
                let before = self.snapshot();
                let mut after =
                    Snapshot { version: before.version.next(), ..before.with(&entry.removed, &entry.commit.added) };
                if let Some((columns, days)) = entry.description {
                    (after.columns, after.days) = (columns, Arc::new(days));
                }
                for (writer, number) in &entry.numbers {
                    after.app_version = (writer == super::APP_ID).then_some(*number).or(after.app_version);
                    self.note_number(writer, *number);
                }
                // Use the snapshot's own `Arc`s for the removed files, since vacuum counts readers through them.
                let removed =
                    entry.removed.iter().map(|it| before.files.iter().find(|own| own.name == it.name).unwrap_or(it));
                self.unsummarized.fetch_add(entry.bytes, Ordering::Relaxed);
                self.publish(after, &entry.commit, &removed.cloned().collect::<Vec<_>>());
            }
        }
    }

    fn reload(&self, sharing: &Sharing) -> Result<()> {
        let snapshot = block_in_place(super::kernel::load(&self.directory, super::APP_ID))?;
        super::directory(&self.directory).sync()?;
        let writers: Vec<_> = sharing.numbers.lock().keys().cloned().collect();
        for writer in writers {
            block_in_place(super::kernel::load(&self.directory, &writer))?
                .app_version
                .into_iter()
                .for_each(|it| self.note_number(&writer, it));
        }
        self.leap_to(snapshot);
        Ok(())
    }

    pub(crate) fn note_number(&self, writer: &str, number: i64) {
        self.sequences.note(writer, number);
        if let Some(sharing) = self.sharing.get()
            && let Some(known) = sharing.numbers.lock().get_mut(writer)
        {
            *known = Some(number).max(*known);
        }
    }

    fn known_number(&self, writer: &str) -> Option<i64> {
        *self.sharing.get()?.numbers.lock().get(writer)?
    }

    /// Reads a writer's last transaction number from the log. A shared table keeps track of it from then on.
    pub(crate) async fn number_of(&self, writer: &str) -> Result<Option<i64>> {
        self.sharing.get().into_iter().for_each(|it| _ = it.numbers.lock().entry(writer.into()).or_default());
        let number = super::kernel::load(&self.directory, writer).await?.app_version;
        Ok(number.inspect(|number| self.note_number(writer, *number)))
    }

    /// Commits the fence's epoch, which fences off all earlier epochs.
    pub async fn raise(self: &Arc<Self>, fence: &Arc<Fence>) -> Result<()> {
        self.number_of(&fence.name).await?;
        let (once, fence) = (Some((fence.name.clone(), fence.epoch)), Some(fence.clone()));
        self.propose(CommitProposal { once, fence, ..CommitProposal::new(self.layout(), Effect::Rearrange) })
            .await
            .map(drop)
    }

    /// Fails if the fence is lost, as it is once the table has seen a later epoch in its log.
    pub fn check_fence(&self, fence: &Fence) -> Result<()> {
        if let Some(later) = self.known_number(&fence.name).filter(|epoch| *epoch > fence.epoch) {
            fence.lost_to.fetch_max(later, Ordering::SeqCst);
        }
        fence.check()
    }

    /// Waits for the table lock. Waiters get it in order of arrival.
    pub async fn lock(self: &Arc<Self>) -> Result<Arc<TableLock>> {
        let _here = self.removal.clone().lock_owned().await;
        let _elsewhere = match self.sharing.get().and_then(|it| it.remote_locks.as_ref()) {
            Some(remote_locks) => Some(remote_locks.take(&self.id).await),
            None => None,
        };
        self.refresh().await?;
        Ok(Arc::new(TableLock { _here, _elsewhere, since: self.snapshot().version }))
    }

    /// Checks a proposal for conflicts with other processes' commits. Returns false if it has been committed already.
    pub(crate) fn check_shared(&self, proposal: &CommitProposal, before: &Snapshot) -> Result<bool> {
        proposal.fence.iter().try_for_each(|fence| self.check_fence(fence))?;
        if proposal.once.as_ref().is_some_and(|(writer, number)| self.known_number(writer) >= Some(*number)) {
            return Ok(false);
        } else if self.known_number(SEAL).is_some() && proposal.once.as_ref().is_none_or(|it| it.0 != SEAL) {
            return Err(SqlState::SerializationFailure
                .error("the table is being turned into a zipper table")
                .with_hint("Try again. If that ALTER TABLE has failed, run it again first."));
        }
        let Some(removal) = &proposal.removal else { return Ok(true) };
        // Rows that this proposal rewrote would lose the values of the columns that it does not know.
        if !proposal.sets_columns
            && self.sharing.get().is_some_and(|it| it.remote_locks.is_some())
            && before.columns > proposal.layout.schema().fields().len()
        {
            return Err(SqlState::SerializationFailure
                .error("the table's files have a column that its definition lacks")
                .with_hint("Try again. If an ALTER TABLE has failed or a backup was restored, add the column again."));
        }
        let reads_keys = proposal.layout.has_key() && proposal.effect != Effect::Rearrange;
        for version in removal.since.0 + 1..=before.version.0 {
            match self.commit_at(Version(version))?.as_ref().map(|it| &it.effect) {
                _ if proposal.layout.zipper.is_some() => return Err(changed_meanwhile()),
                Some(Effect::Rearrange) => {}
                Some(Effect::Append) if !reads_keys => {}
                _ => return Err(changed_meanwhile()),
            }
        }
        Ok(true)
    }
}
