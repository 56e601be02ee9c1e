//! Keyed state: write-back caches over one store for each run. Start with [`KeyedState`], which holds a task's `values`
//! and `timers`. The store is local (`store`) or on the warehouse (`remote`).
//!
//! The store changes only at a checkpoint, in one atomic batch, so it never holds anything to undo. When the caches
//! outgrow their share of memory, the run takes a checkpoint early and empties them. Keys in the store do not name a
//! task, so a job can resume with any parallelism.

mod bloom_filter;
mod list;
mod remote;
mod store;
mod timers;
mod values;

use std::sync::Arc;

use hopgate_exec::RowKey;
use hopgate_types::{Result, SqlError, SqlState};

pub(crate) use list::{ListItem, ListState};
pub(crate) use remote::Slate;
pub(crate) use store::{Entries, Fjall, MeasuredStore, OperationStats, Store, Writes};
pub(crate) use timers::Timers;
pub(crate) use values::ValueState;

/// What an operator keeps for one key. Its bytes are a stored format.
pub(crate) trait Stored: Default + Send + Sized {
    /// Whether the value is empty. An empty value is not stored.
    fn is_empty(&self) -> bool;
    /// The approximate heap size of the value, in bytes. This must be quick.
    fn size(&self) -> usize;
    fn encode(&self, out: &mut Vec<u8>) -> Result<()>;
    fn decode(bytes: &[u8]) -> Result<Self>;

    /// Whether the value holds rows that have yet to be emitted. Such a value does not expire.
    fn is_owed(&self) -> bool {
        false
    }

    /// The value's encoding, if adding to the value only appends to it. Appended bytes get a record of their own.
    fn appendable(&self) -> Option<&[u8]> {
        None
    }
}

pub(crate) fn damaged(cause: impl std::fmt::Display) -> SqlError {
    SqlState::DataCorrupted.error(format!("the job's state is damaged: {cause}"))
}

/// Implements the encoding of a [`Stored`] type through serde.
macro_rules! by_serde {
    () => {
        fn encode(&self, out: &mut Vec<u8>) -> ::hopgate_types::Result<()> {
            *out = postcard::to_extend(self, std::mem::take(out)).map_err(::hopgate_types::SqlError::internal)?;
            Ok(())
        }

        fn decode(bytes: &[u8]) -> ::hopgate_types::Result<Self> {
            postcard::from_bytes(bytes).map_err($crate::state::damaged)
        }
    };
}
pub(crate) use by_serde;

impl Stored for i64 {
    by_serde!();

    fn is_empty(&self) -> bool {
        *self == 0
    }

    fn size(&self) -> usize {
        0
    }
}

/// The keys of the store that share a prefix: two bytes for the operator, and one for the kind of state.
#[derive(Clone)]
pub(crate) struct Keyspace {
    store: Arc<MeasuredStore>,
    prefix: [u8; 3],
}

impl Keyspace {
    /// A longer key is cut to this length and followed by its hash, since the store limits the length of keys.
    const LONGEST: usize = 512;

    /// Builds a store key. `time` is the encoded time of a timer, and is empty for a value.
    fn key(&self, time: &[u8], key: &[u8]) -> RowKey {
        if key.len() <= Self::LONGEST {
            RowKey::of(&[&self.prefix, time, key])
        } else {
            RowKey::of(&[&self.prefix, time, &key[..Self::LONGEST], &xxhash_rust::xxh3::xxh3_128(key).to_be_bytes()])
        }
    }

    fn end(&self) -> RowKey {
        RowKey::of(&[&self.prefix[..2], &[self.prefix[2] + 1]])
    }
}

/// Assigns keys to tasks: a key hashes to a key group, and each task owns a range of key groups.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Router {
    pub(crate) tasks: usize,
    pub(crate) key_groups: usize,
}

impl Router {
    /// The task that owns `key`. The empty key belongs to the first task.
    pub(crate) fn task(self, key: &[u8]) -> usize {
        if self.tasks == 1 || key.is_empty() {
            return 0;
        }
        let group = ((xxhash_rust::xxh3::xxh3_64(key) >> 32) * self.key_groups as u64) >> 32;
        (group as u32 * self.tasks as u32 / self.key_groups as u32) as usize
    }
}

/// All state of one task of one operator.
pub(crate) struct KeyedState<V> {
    pub(crate) task: usize,
    pub(crate) values: ValueState<V>,
    pub(crate) counts: ValueState<i64>,
    pub(crate) timers: Timers,
}

impl<V: Stored> KeyedState<V> {
    /// Operators are numbered from 1, since the prefix 0 holds the run's checkpoint.
    pub(crate) fn new(
        store: &Arc<MeasuredStore>,
        operator: u16,
        task: usize,
        router: Router,
        ttl: Option<i64>,
    ) -> Result<Self> {
        let [high, low] = operator.to_be_bytes();
        let space = |kind| Keyspace { store: store.clone(), prefix: [high, low, kind] };
        Ok(Self {
            task,
            values: ValueState::new(space(0), ttl)?,
            counts: ValueState::new(space(1), ttl)?,
            timers: Timers::new(space(2), router, task),
        })
    }

    pub(crate) fn set_clock(&mut self, now: i64) {
        (self.values.now, self.counts.now) = (now, now);
    }

    pub(crate) fn bytes(&self) -> usize {
        self.values.bytes() + self.counts.bytes() + self.timers.bytes()
    }

    pub(crate) fn is_dirty(&self) -> bool {
        self.values.is_dirty() || self.counts.is_dirty() || self.timers.is_dirty()
    }

    /// Adds all changes to `writes`, which must be written before the state is used again. `evicts` empties the caches.
    pub(crate) fn flush(&mut self, writes: &mut Writes, evicts: bool) -> Result<()> {
        self.timers.flush(writes);
        self.values.flush(writes, evicts).and(self.counts.flush(writes, evicts))
    }

    /// Adds to `writes` the deletion of some entries whose time to live is over.
    pub(crate) fn sweep(&mut self, writes: &mut Writes) -> Result<()> {
        self.values.sweep(writes).and(self.counts.sweep(writes))
    }
}
