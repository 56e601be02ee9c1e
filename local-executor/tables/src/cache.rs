//! Parts of files in memory, decoded, within one budget for all tables.
//!
//! The unit is one column of one *block*, which is a row group of the Parquet file. So a query brings
//! in only the columns and the times that it reads, however large the file.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, Int64Array};
use hopgate_types::time::{Nanos, raw_values, tick};

use crate::DataFile;
use crate::footer::Footer;
use crate::index::Index;

/// Files never change and their names are never used again, so an entry cannot be stale.
#[derive(Debug, Clone)]
pub struct FileCache {
    entries: moka::sync::Cache<(Arc<str>, Part), Entry>,
    capacity: usize,
}

/// A block and a column, by their places in the file.
pub(crate) type Place = (usize, usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Part {
    Footer,
    Column(Place),
    Index(Place),
}

#[derive(Debug, Clone)]
enum Entry {
    Footer(Arc<Footer>),
    Column(Arc<Cached>),
    Index(Arc<Index>),
}

#[derive(Debug)]
pub(crate) struct Cached {
    pub(crate) values: ArrayRef,
    /// If they are times in order, NULLs first: the same as numbers, and their tick.
    pub(crate) order: Option<(Int64Array, Nanos)>,
}

impl FileCache {
    pub fn new(capacity: usize) -> Self {
        let weigh = |_: &_, entry: &Entry| {
            let bytes = match entry {
                Entry::Footer(footer) => footer.size(),
                Entry::Column(column) => column.values.get_array_memory_size(),
                Entry::Index(index) => index.size(),
            };
            u32::try_from(bytes + 512).unwrap_or(u32::MAX)
        };
        let entries = moka::sync::Cache::builder().max_capacity(capacity as u64).weigher(weigh);
        Self { entries: entries.eviction_policy(moka::policy::EvictionPolicy::lru()).build(), capacity }
    }

    /// What it holds now.
    pub fn bytes(&self) -> usize {
        self.entries.run_pending_tasks();
        self.entries.weighted_size() as usize
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    fn get(&self, file: &DataFile, part: Part) -> Option<Entry> {
        self.entries.get(&(file.name.clone(), part))
    }

    fn insert(&self, file: &DataFile, part: Part, entry: Entry) {
        self.entries.insert((file.name.clone(), part), entry);
        // Left to itself, the cache evicts only after many more entries, which may be large.
        self.entries.run_pending_tasks();
    }

    pub(crate) fn footer(&self, file: &DataFile) -> Option<Arc<Footer>> {
        if let Entry::Footer(footer) = self.get(file, Part::Footer)? { Some(footer) } else { None }
    }

    pub(crate) fn column(&self, file: &DataFile, place: Place) -> Option<Arc<Cached>> {
        if let Entry::Column(column) = self.get(file, Part::Column(place))? { Some(column) } else { None }
    }

    pub(crate) fn index(&self, file: &DataFile, place: Place) -> Option<Arc<Index>> {
        if let Entry::Index(index) = self.get(file, Part::Index(place))? { Some(index) } else { None }
    }

    pub(crate) fn keep_footer(&self, file: &DataFile, footer: Footer) -> Arc<Footer> {
        let footer = Arc::new(footer);
        self.insert(file, Part::Footer, Entry::Footer(footer.clone()));
        footer
    }

    pub(crate) fn keep_column(&self, file: &DataFile, place: Place, values: ArrayRef) -> Arc<Cached> {
        let times = values.data_type().is_temporal().then(|| raw_values(&values).ok()).flatten();
        let order = times.filter(|(times, _)| times.iter().is_sorted()).map(|(times, unit)| (times, tick(unit)));
        let column = Arc::new(Cached { values, order });
        self.insert(file, Part::Column(place), Entry::Column(column.clone()));
        column
    }

    pub(crate) fn keep_index(&self, file: &DataFile, place: Place, index: Index) -> Arc<Index> {
        let index = Arc::new(index);
        self.insert(file, Part::Index(place), Entry::Index(index.clone()));
        index
    }

    /// Makes room early. What this misses leaves when it is the oldest.
    pub(crate) fn forget(&self, name: &str) {
        let name = Arc::<str>::from(name);
        if let Some(Entry::Footer(footer)) = self.entries.remove(&(name.clone(), Part::Footer)) {
            for part in footer.places().flat_map(|place| [Part::Column(place), Part::Index(place)]) {
                self.entries.invalidate(&(name.clone(), part));
            }
        }
    }
}
