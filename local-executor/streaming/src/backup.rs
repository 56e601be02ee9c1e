//! Copies a job's state at a checkpoint, and makes a local state of such a copy.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hopgate_exec::RowKey;
use hopgate_tables::io::Location;
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::MutexGuard;

use crate::Job;
use crate::run::Checkpoint;

use crate::state::{Entries, Fjall, MeasuredStore, Store, Writes, damaged};

/// A job that takes no checkpoint and delivers no rows while this lives.
pub struct PausedJob<'a> {
    job: &'a Job,
    _between_checkpoints: MutexGuard<'a, ()>,
}

/// A job's state as of one checkpoint. The job may go on meanwhile.
pub struct StateCopy {
    entries: Entries,
    /// The checkpoint's rows that may not have reached their sinks, with the names of their files.
    pub outboxes: Vec<(String, File)>,
    _store: Arc<MeasuredStore>,
}

impl Job {
    /// Waits for the checkpoint that is under way. It blocks.
    pub fn pause(&self, patience: Duration) -> Result<PausedJob<'_>> {
        let busy = || {
            SqlState::LockNotAvailable
                .error("it has not finished its checkpoint in time")
                .with_hint("A transaction may have the lock of its table.")
        };
        Ok(PausedJob { job: self, _between_checkpoints: self.checkpointing.try_lock_for(patience).ok_or_else(busy)? })
    }
}

impl PausedJob<'_> {
    /// A remote outbox is downloaded to `scratch` first.
    pub fn copy(&self, scratch: &Path) -> Result<StateCopy> {
        let store = self.job.store(None)?;
        let open = |path: &Path| File::open(path).map_err(|error| SqlError::io("read the job's outbox", &error));
        let outboxes =
            self.job.undelivered(&Checkpoint::read(&store)?)?.into_iter().map(|(name, location)| match location {
                Location::Local(path) => Ok((name, open(&path)?)),
                remote => {
                    let copy = scratch.join(uuid::Uuid::new_v4().to_string());
                    let file = remote.download(&copy).and_then(|()| open(&copy))?;
                    Location::Local(copy).remove().map(|()| (name, file))
                }
            });
        let outboxes = outboxes.collect::<Result<_>>()?;
        // An iterator sees the store as of its creation. No operator has the highest number.
        let entries = store.store.range(RowKey::of(&[&[0]])..RowKey::of(&[&[u8::MAX, u8::MAX]]));
        Ok(StateCopy { entries, outboxes, _store: store })
    }
}

impl StateCopy {
    /// The next few megabytes of entries: keys and values in turn, each after its length. This is a stored format.
    pub fn next_part(&mut self) -> Result<Option<Vec<u8>>> {
        let mut part = Vec::new();
        while part.len() < 8 << 20
            && let Some((key, value)) = self.entries.next().transpose()?
        {
            for bytes in [key, value] {
                part.extend((bytes.len() as u32).to_le_bytes());
                part.extend_from_slice(&bytes);
            }
        }
        Ok(Some(part).filter(|it| !it.is_empty()))
    }
}

/// The local state of a job that is being restored.
pub struct RestoredState(Fjall);

impl RestoredState {
    pub fn new(directory: &Path) -> Result<Self> {
        Fjall::new(directory.join("state"), 64 << 20, false).map(Self)
    }

    /// Adds what [`StateCopy::next_part`] gave.
    pub fn add(&self, mut part: impl Read) -> Result<()> {
        fn take<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
            let length = u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?);
            rest.split_off(..length as usize)
        }
        let (mut bytes, mut writes) = (Vec::new(), Writes::default());
        part.read_to_end(&mut bytes).map_err(damaged)?;
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let (key, value) = take(&mut rest)
                .zip(take(&mut rest))
                .filter(|(key, _)| (1..=u16::MAX.into()).contains(&key.len()))
                .ok_or_else(|| damaged("an entry is cut short"))?;
            writes.put(key, value);
        }
        self.0.write(writes)
    }
}
