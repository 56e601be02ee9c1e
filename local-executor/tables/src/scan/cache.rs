//! An LRU cache of decoded Parquet data, with one memory budget for all tables.
//!
//! The unit is a column chunk: one column of one row group. So a query brings in only the columns and the times that it
//! reads, however large the file.

use std::any::Any;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, Int64Array};
use hopgate_types::time::{Nanos, raw_values, tick};

use super::footer::Footer;
use super::index::KeyIndex;
use crate::{DataFile, Table};

/// Cached footers, column chunks, key indexes, and what others derive from a file. Files never change and their names
/// are never reused, so an entry cannot be stale.
#[derive(Debug, Clone)]
pub struct FileCache {
    entries: moka::sync::Cache<(Arc<str>, CacheKey), CacheEntry>,
    capacity: usize,
}

/// A column chunk, as the indexes of its row group and its column in the file.
pub(crate) type ChunkIndex = (usize, usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum CacheKey {
    Footer,
    Column(ChunkIndex),
    Index(ChunkIndex),
    Derived(u64),
}

#[derive(Debug, Clone)]
enum CacheEntry {
    Footer(Arc<Footer>),
    Column(Arc<CachedColumn>),
    Index(Arc<KeyIndex>),
    /// A value and its size in bytes.
    Derived(Arc<dyn Any + Send + Sync>, usize),
}

#[derive(Debug)]
pub(crate) struct CachedColumn {
    pub(crate) values: ArrayRef,
    /// Set if the values are sorted times, NULLs first: the times as integers, and the length of their unit.
    pub(crate) order: Option<(Int64Array, Nanos)>,
}

impl FileCache {
    pub fn new(capacity: usize) -> Self {
        let weigh = |_: &_, entry: &CacheEntry| {
            let bytes = match entry {
                CacheEntry::Footer(footer) => footer.size(),
                CacheEntry::Column(column) => column.values.get_array_memory_size(),
                CacheEntry::Index(index) => index.size(),
                CacheEntry::Derived(_, bytes) => *bytes,
            };
            u32::try_from(bytes + 512).unwrap_or(u32::MAX)
        };
        let entries = moka::sync::Cache::builder().max_capacity(capacity as u64).weigher(weigh);
        Self { entries: entries.eviction_policy(moka::policy::EvictionPolicy::lru()).build(), capacity }
    }

    /// The number of bytes in the cache.
    pub fn bytes(&self) -> usize {
        self.entries.run_pending_tasks();
        self.entries.weighted_size() as usize
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    fn get(&self, file: &DataFile, part: CacheKey) -> Option<CacheEntry> {
        self.entries.get(&(file.name.clone(), part))
    }

    fn insert(&self, file: &DataFile, part: CacheKey, entry: CacheEntry) {
        self.entries.insert((file.name.clone(), part), entry);
        // Left to itself, the cache evicts only after many more entries, which may be large.
        self.entries.run_pending_tasks();
    }

    pub(crate) fn footer(&self, file: &DataFile) -> Option<Arc<Footer>> {
        if let CacheEntry::Footer(footer) = self.get(file, CacheKey::Footer)? { Some(footer) } else { None }
    }

    pub(crate) fn column(&self, file: &DataFile, place: ChunkIndex) -> Option<Arc<CachedColumn>> {
        if let CacheEntry::Column(column) = self.get(file, CacheKey::Column(place))? { Some(column) } else { None }
    }

    pub(crate) fn index(&self, file: &DataFile, place: ChunkIndex) -> Option<Arc<KeyIndex>> {
        if let CacheEntry::Index(index) = self.get(file, CacheKey::Index(place))? { Some(index) } else { None }
    }

    pub(crate) fn keep_footer(&self, file: &DataFile, footer: Footer) -> Arc<Footer> {
        let footer = Arc::new(footer);
        self.insert(file, CacheKey::Footer, CacheEntry::Footer(footer.clone()));
        footer
    }

    pub(crate) fn keep_column(&self, file: &DataFile, place: ChunkIndex, values: ArrayRef) -> Arc<CachedColumn> {
        let times = values.data_type().is_temporal().then(|| raw_values(&values).ok()).flatten();
        let order = times.filter(|(times, _)| times.iter().is_sorted()).map(|(times, unit)| (times, tick(unit)));
        let column = Arc::new(CachedColumn { values, order });
        self.insert(file, CacheKey::Column(place), CacheEntry::Column(column.clone()));
        column
    }

    pub(crate) fn keep_index(&self, file: &DataFile, place: ChunkIndex, index: KeyIndex) -> Arc<KeyIndex> {
        let index = Arc::new(index);
        self.insert(file, CacheKey::Index(place), CacheEntry::Index(index.clone()));
        index
    }

    /// Evicts a file's entries early. Any that this misses are evicted when they are the least recently used.
    pub(crate) fn forget(&self, name: &str) {
        let name = Arc::<str>::from(name);
        if let Some(CacheEntry::Footer(footer)) = self.entries.remove(&(name.clone(), CacheKey::Footer)) {
            for part in footer.places().flat_map(|place| [CacheKey::Column(place), CacheKey::Index(place)]) {
                self.entries.invalidate(&(name.clone(), part));
            }
        }
    }
}

impl Table {
    /// The bytes that the cache may hold, for all tables together.
    pub fn cache_capacity(&self) -> usize {
        self.cache.capacity
    }

    /// What [`Self::keep_derived`] was given for this file and `purpose`, if it is still cached.
    pub fn derived<T: Any + Send + Sync>(&self, file: &DataFile, purpose: u64) -> Option<Arc<T>> {
        let CacheEntry::Derived(value, _) = self.cache.get(file, CacheKey::Derived(purpose))? else { return None };
        value.downcast().ok()
    }

    /// Caches a value that was computed from all rows of a file, the deleted ones too.
    pub fn keep_derived<T: Any + Send + Sync>(&self, file: &DataFile, purpose: u64, value: Arc<T>, bytes: usize) {
        self.cache.insert(file, CacheKey::Derived(purpose), CacheEntry::Derived(value, bytes));
    }
}
