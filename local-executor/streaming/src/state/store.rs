//! The key-value store that holds checkpointed state: its trait, the local store on fjall, and operation statistics.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use fjall::config::{BloomConstructionPolicy, CompressionPolicy, FilterPolicy, FilterPolicyEntry, PartitioningPolicy};
use fjall::{CompressionType, Database, Keyspace, KeyspaceCreateOptions, PersistMode, Slice};
use hopgate_exec::RowKey;
use hopgate_tables::io::Location;
use hopgate_types::{Result, SqlError, SqlState};

/// An atomic batch of writes. No key appears in it twice.
#[derive(Default)]
pub(crate) struct Writes {
    pub(super) entries: Vec<(Slice, Option<Slice>)>,
    merges: u64,
}

impl Writes {
    pub(crate) fn put(&mut self, key: &[u8], value: &[u8]) {
        self.entries.push((key.into(), Some(value.into())));
    }

    /// Puts a record that extends the value under a shorter key, without reading or rewriting that value.
    pub(super) fn merge(&mut self, key: &[u8], value: &[u8]) {
        self.merges += 1;
        self.put(key, value);
    }

    pub(super) fn delete(&mut self, key: &[u8]) {
        self.entries.push((key.into(), None));
    }

    pub(crate) fn extend(&mut self, other: Self) {
        self.merges += other.merges;
        self.entries.extend(other.entries);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

pub(crate) type Entries = Box<dyn Iterator<Item = Result<(Slice, Slice)>>>;

/// An ordered map of bytes.
pub(crate) trait Store: Send + Sync {
    fn get(&self, key: &[u8]) -> Result<Option<Slice>>;
    fn range(&self, keys: std::ops::Range<RowKey>) -> Entries;
    /// Applies the writes atomically. They are durable on return, unless the store is temporary.
    fn write(&self, writes: Writes) -> Result<()>;
}

const LONGEST_STALL: Duration = Duration::from_secs(10);

pub(crate) struct Fjall {
    directory: PathBuf,
    /// The store's memory budget.
    bytes: usize,
    /// A temporary store is created only on its first write, and is removed with its run.
    is_temporary: bool,
    open: OnceLock<(Keyspace, Database)>,
}

fn failed(error: fjall::Error) -> SqlError {
    match error {
        fjall::Error::Io(cause) => SqlError::io("use the job's state", &cause),
        other => SqlState::IoError.error(format!("could not use the job's state: {other}")),
    }
}

impl Fjall {
    pub(crate) fn new(directory: PathBuf, bytes: usize, is_temporary: bool) -> Result<Self> {
        let store = Self { directory, bytes, is_temporary, open: OnceLock::new() };
        if !is_temporary {
            store.open()?;
        }
        Ok(store)
    }

    /// The size in bytes of the block cache, and also of the memtable.
    fn half(&self) -> u64 {
        (self.bytes as u64 / 2).clamp(1 << 20, 64 << 20)
    }

    fn open(&self) -> Result<&(Keyspace, Database)> {
        if let Some(open) = self.open.get() {
            return Ok(open);
        }
        let half = self.half();
        let database =
            Database::builder(&self.directory).cache_size(half).worker_threads(1).temporary(self.is_temporary);
        let database = database.max_journaling_size(64 << 20).open().map_err(failed)?;
        let options = || {
            KeyspaceCreateOptions::default()
                .max_memtable_size(half)
                .filter_policy(FilterPolicy::all(FilterPolicyEntry::Bloom(BloomConstructionPolicy::BitsPerKey(10.0))))
                .data_block_compression_policy(CompressionPolicy::all(CompressionType::Lz4))
                .index_block_partitioning_policy(PartitioningPolicy::all(true))
                .filter_block_partitioning_policy(PartitioningPolicy::all(true))
        };
        let keyspace = database.keyspace("state", options).map_err(failed)?;
        if !self.is_temporary {
            // A checkpoint whose sync failed or never ran is still read and its rows delivered, so sync it first.
            database.persist(PersistMode::SyncAll).map_err(failed)?;
            // fjall does not sync the names of its keyspaces.
            self.directory
                .join("keyspaces")
                .ancestors()
                .take(3)
                .try_for_each(|it| Location::Local(it.into()).sync())?;
        }
        Ok(self.open.get_or_init(|| (keyspace, database)))
    }
}

impl Store for Fjall {
    fn get(&self, key: &[u8]) -> Result<Option<Slice>> {
        self.open.get().map_or(Ok(None), |(keyspace, _)| keyspace.get(key).map_err(failed))
    }

    fn range(&self, keys: std::ops::Range<RowKey>) -> Entries {
        let entries = self.open.get().map(|(keyspace, _)| keyspace.range(&*keys.start..&*keys.end));
        Box::new(entries.into_iter().flatten().map(|entry| entry.into_inner().map_err(failed)))
    }

    fn write(&self, writes: Writes) -> Result<()> {
        let (keyspace, database) = self.open()?;
        let mut batch = database.batch().durability((!self.is_temporary).then_some(PersistMode::SyncAll));
        for (key, value) in writes.entries {
            match value {
                Some(value) => batch.insert(keyspace, key, value),
                None => batch.remove(keyspace, key),
            }
        }
        batch.commit().map_err(failed)?;
        // Wait for fjall's one worker thread, which may be compacting while the write buffer grows.
        let began = Instant::now();
        while database.write_buffer_size() > self.half() * 3 / 2 && began.elapsed() < LONGEST_STALL {
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }
}

/// The count and total duration of one kind of store operation.
#[derive(Debug, Default)]
pub(crate) struct OperationStats {
    count: AtomicU64,
    nanos: AtomicU64,
}

impl OperationStats {
    pub(crate) const NAMES: [&str; 6] = ["get", "seek", "next", "put", "merge", "delete"];

    fn add(&self, count: u64, took: Duration) {
        self.count.fetch_add(count, Ordering::Relaxed);
        self.nanos.fetch_add(took.as_nanos() as u64, Ordering::Relaxed);
    }

    fn timed<T>(&self, work: impl FnOnce() -> T) -> T {
        let (began, outcome) = (Instant::now(), work());
        self.add(1, began.elapsed());
        outcome
    }

    pub(crate) fn totals(&self) -> (u64, Duration) {
        (self.count.load(Ordering::Relaxed), Duration::from_nanos(self.nanos.load(Ordering::Relaxed)))
    }
}

pub(crate) struct MeasuredStore {
    pub(crate) store: Box<dyn Store>,
    /// In the order of [`OperationStats::NAMES`].
    pub(crate) operations: Arc<[OperationStats; 6]>,
}

impl MeasuredStore {
    pub(crate) fn get(&self, key: &[u8]) -> Result<Option<Slice>> {
        self.operations[0].timed(|| self.store.get(key))
    }

    pub(super) fn range(&self, keys: std::ops::Range<RowKey>) -> impl Iterator<Item = Result<(Slice, Slice)>> {
        let ([_, seek, next, ..], mut entries) = (&*self.operations, None::<Entries>);
        std::iter::from_fn(move || match &mut entries {
            None => seek.timed(|| entries.insert(self.store.range(keys.clone())).next()),
            Some(entries) => next.timed(|| entries.next()),
        })
    }

    /// Writes a batch, and divides its duration evenly among its entries for the statistics.
    pub(crate) fn write(&self, writes: Writes) -> Result<()> {
        let (all, merges, began) = (writes.entries.len() as u64, writes.merges, Instant::now());
        let deletes = writes.entries.iter().filter(|(_, value)| value.is_none()).count() as u64;
        self.store.write(writes)?;
        for (operation, count) in self.operations[3..].iter().zip([all - merges - deletes, merges, deletes]) {
            operation.add(count, began.elapsed().mul_f64(count as f64 / all.max(1) as f64));
        }
        Ok(())
    }
}
