//! A table that several processes write.
//!
//! The log decides: a commit that finds its version taken reads what it has missed, checks that it still holds, and
//! tries the next. [`RemoteLocks`] only spares those who remove rows from finding that it does not.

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

/// A file that no commit names may be part of another process's transaction for half of this.
pub(crate) const STRAY_AGE: Duration = Duration::from_secs(48 * 3600);
/// The writer whose number says that the table has been replaced.
pub(crate) const SEAL: &str = "hopgate-sealed";

/// Gives the right to remove a table's rows to one process at a time, as well as it can.
#[async_trait]
pub trait RemoteLocks: std::fmt::Debug + Send + Sync {
    /// The turn lasts as long as the value.
    async fn take(&self, table: &str) -> Box<dyn Any + Send + Sync>;
}

#[derive(Debug)]
pub(crate) struct Sharing {
    turns: Option<Arc<dyn RemoteLocks>>,
    /// The last number of each writer that has been asked about.
    numbers: Mutex<HashMap<String, Option<i64>>>,
}

/// The sole right to remove a table's rows or change its columns. To append needs none.
#[derive(Debug)]
pub struct TableLock {
    _here: OwnedMutexGuard<()>,
    _elsewhere: Option<Box<dyn Any + Send + Sync>>,
    /// The latest when it was given.
    since: Version,
}

/// A lease's epoch. Once a later one of its name is in a table's log, no commit behind this one gets there.
#[derive(Debug)]
pub struct Fence {
    name: String,
    pub epoch: i64,
    /// 0 while it stands.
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
    /// From now on it expects others' commits, and leaves obsolete files alone until [`Self::adopt`].
    pub async fn share(self: &Arc<Self>, turns: Option<Arc<dyn RemoteLocks>>) -> Result<()> {
        let can_be_sealed = turns.is_some() && !self.layout().partitions.fields().is_empty();
        self.sharing.get_or_init(|| Sharing { turns, numbers: Mutex::default() });
        self.history.lock().retired = None;
        if can_be_sealed { self.number_of(SEAL).await.map(drop) } else { Ok(()) }
    }

    pub fn is_shared(&self) -> bool {
        self.sharing.get().is_some()
    }

    /// Shows all that has been committed before the call.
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
        let _no_commits = self.committer.turn.lock();
        self.catch_up()
    }

    /// The caller has the committer's turn.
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
            // The log is trimmed from its start, so while it has this entry, it lacks none after it.
            if !super::has(&self.directory, before.version)? {
                return self.reload(sharing);
            } else if entries.is_empty() {
                return Ok(());
            }
            // Their writers may not have come so far. What is shown must stay.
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
                // Those of the snapshot, whose readers are counted.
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
        if let Some(sharing) = self.sharing.get()
            && let Some(known) = sharing.numbers.lock().get_mut(writer)
        {
            *known = Some(number).max(*known);
        }
    }

    fn known_number(&self, writer: &str) -> Option<i64> {
        *self.sharing.get()?.numbers.lock().get(writer)?
    }

    /// Reads a writer's last number from the log. If the table is shared, each commit then knows it.
    pub(crate) async fn number_of(&self, writer: &str) -> Result<Option<i64>> {
        self.sharing.get().into_iter().for_each(|it| _ = it.numbers.lock().entry(writer.into()).or_default());
        let number = super::kernel::load(&self.directory, writer).await?.app_version;
        Ok(number.inspect(|number| self.note_number(writer, *number)))
    }

    /// Commits the epoch, which ends all earlier ones.
    pub async fn raise(self: &Arc<Self>, fence: &Arc<Fence>) -> Result<()> {
        self.number_of(&fence.name).await?;
        let (once, fence) = (Some((fence.name.clone(), fence.epoch)), Some(fence.clone()));
        self.propose(CommitProposal { once, fence, ..CommitProposal::new(self.layout(), Effect::Rearrange) })
            .await
            .map(drop)
    }

    /// Fails if a snapshot that it has shown is of a later epoch.
    pub fn check_fence(&self, fence: &Fence) -> Result<()> {
        if let Some(later) = self.known_number(&fence.name).filter(|epoch| *epoch > fence.epoch) {
            fence.lost_to.fetch_max(later, Ordering::SeqCst);
        }
        fence.check()
    }

    /// Those who wait get it in their order.
    pub async fn lock(self: &Arc<Self>) -> Result<Arc<TableLock>> {
        let _here = self.removal.clone().lock_owned().await;
        let _elsewhere = match self.sharing.get().and_then(|it| it.turns.as_ref()) {
            Some(turns) => Some(turns.take(&self.id).await),
            None => None,
        };
        self.refresh().await?;
        Ok(Arc::new(TableLock { _here, _elsewhere, since: self.snapshot().version }))
    }

    /// Whether a proposal is still to be committed on top of what others have. It is not if it has been already.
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
        // Its rewritten rows would lack the values of the others.
        if !proposal.sets_columns
            && self.sharing.get().is_some_and(|it| it.turns.is_some())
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
