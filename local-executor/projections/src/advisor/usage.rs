//! What a projection has cost and saved since the server started.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::UpkeepReport;

/// What a projection has done for queries.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct UsageCounts {
    pub hits: u64,
    pub misses: u64,
    /// The time saved by those hits whose query had also been timed without a projection.
    pub seconds_saved: Option<f64>,
}

impl std::ops::Add for UsageCounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let seconds_saved = self.seconds_saved.into_iter().chain(other.seconds_saved).reduce(|a, b| a + b);
        Self { hits: self.hits + other.hits, misses: self.misses + other.misses, seconds_saved }
    }
}

/// One projection's usage counts, upkeep time and backfill progress.
#[derive(Debug)]
pub struct Usage {
    pub since: Instant,
    own: Mutex<UsageCounts>,
    /// The counts reported by the other processes of a deployment.
    pub elsewhere: Mutex<UsageCounts>,
    /// The time spent on upkeep, in microseconds.
    upkeep: AtomicU64,
    /// How many source rows upkeep has read. `to_read` is the expected count at the end of the current backfill.
    pub(crate) read: std::sync::Arc<AtomicU64>,
    to_read: AtomicU64,
    /// The lease holder's report, if another process holds the lease.
    pub(crate) reported: Mutex<Option<UpkeepReport>>,
}

impl Usage {
    pub(crate) fn new() -> Self {
        let (own, elsewhere, upkeep, read, to_read, reported) = Default::default();
        Self { since: Instant::now(), own, elsewhere, upkeep, read, to_read, reported }
    }

    pub fn hit(&self) {
        self.own.lock().hits += 1;
    }

    /// Counts a query that no projection answered, and for which this one was the nearest candidate.
    pub fn miss(&self) {
        self.own.lock().misses += 1;
    }

    /// Records the time saved by a hit: the query ran in `took`, and has taken `plain` without a projection.
    pub fn compare(&self, plain: Duration, took: Duration) {
        *self.own.lock().seconds_saved.get_or_insert_default() += plain.as_secs_f64() - took.as_secs_f64();
    }

    pub(crate) fn work(&self, since: Instant) {
        self.upkeep.fetch_add(since.elapsed().as_micros() as u64, Relaxed);
    }

    /// Records that a backfill has about `rows` rows left. `starts` resets the count of rows read.
    pub(crate) fn expect(&self, rows: u64, starts: bool) {
        if starts {
            self.read.store(0, Relaxed);
        }
        self.to_read.store(self.read.load(Relaxed).saturating_add(rows), Relaxed);
    }

    pub fn own(&self) -> UsageCounts {
        *self.own.lock()
    }

    pub fn all(&self) -> UsageCounts {
        self.own() + *self.elsewhere.lock()
    }

    pub fn upkeep_seconds(&self) -> f64 {
        self.reported.lock().as_ref().map_or(self.upkeep.load(Relaxed) as f64 / 1e6, |it| it.upkeep_seconds)
    }

    /// About how much of the present backfill is done, from 0 to 1.
    pub fn backfilled(&self) -> f64 {
        let own = (self.read.load(Relaxed) as f64 / self.to_read.load(Relaxed).max(1) as f64).min(1.0);
        self.reported.lock().as_ref().map_or(own, |it| it.backfilled)
    }
}
