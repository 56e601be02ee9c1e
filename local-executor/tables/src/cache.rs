//! Whole files in memory, decoded, within one budget for all tables.

use std::sync::Arc;

use datafusion::arrow::array::{Array, Int64Array, RecordBatch};
use hopgate_sql::time::{Nanos, TimeRanges, raw_values, tick};

use crate::{DataFile, Layout};

/// Files never change and their names are never used again, so an entry cannot be stale.
#[derive(Debug, Clone)]
pub struct FileCache {
    files: moka::sync::Cache<String, Arc<Cached>>,
    capacity: usize,
}

#[derive(Debug)]
pub(crate) struct Cached {
    batch: RecordBatch,
    /// If the rows are in the order of a clock, NULLs first: its name, its values and their tick.
    order: Option<(String, Int64Array, Nanos)>,
}

impl FileCache {
    pub fn new(capacity: usize) -> Self {
        let weigh = |_: &String, file: &Arc<Cached>| {
            u32::try_from(file.batch.get_array_memory_size() + 512).unwrap_or(u32::MAX)
        };
        let files = moka::sync::Cache::builder().max_capacity(capacity as u64).weigher(weigh);
        Self { files: files.eviction_policy(moka::policy::EvictionPolicy::lru()).build(), capacity }
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn largest_entry(&self) -> usize {
        (self.capacity / 4).min(1 << 30)
    }

    pub(crate) fn get(&self, file: &DataFile) -> Option<Arc<Cached>> {
        self.files.get(&file.name)
    }

    pub(crate) fn insert(&self, file: &DataFile, batch: RecordBatch, layout: &Layout) -> Arc<Cached> {
        let order = layout.clocks().first().and_then(|clock| {
            let (times, unit) = raw_values(&layout.read_clock(0, &batch).ok()?).ok()?;
            times.iter().is_sorted().then(|| (clock.name.clone(), times, tick(unit)))
        });
        let cached = Arc::new(Cached { batch, order });
        self.files.insert(file.name.clone(), cached.clone());
        cached
    }

    pub(crate) fn forget(&self, file: &DataFile) {
        self.files.invalidate(&file.name);
    }
}

impl Cached {
    /// At least the rows whose times are `wanted`. Those of a sorted file are found by bisection.
    pub(crate) fn rows(&self, wanted: &[(String, TimeRanges)]) -> Vec<RecordBatch> {
        let order =
            self.order.as_ref().and_then(|order| Some((order, &wanted.iter().find(|(clock, _)| *clock == order.0)?.1)));
        let Some(((_, times, tick), wanted)) = order else {
            return vec![self.batch.clone()];
        };
        let nulls = times.null_count();
        let row_of =
            |time: Nanos| nulls + times.values()[nulls..].partition_point(|value| Nanos::from(*value) * tick < time);
        let runs = wanted.ranges().iter().map(|range| row_of(range.start)..row_of(range.end));
        let runs = wanted.has_null().then_some(0..nulls).into_iter().chain(runs);
        runs.filter(|run| !run.is_empty()).map(|run| self.batch.slice(run.start, run.len())).collect()
    }
}
