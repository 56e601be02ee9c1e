//! What a projection has cost and saved since the server started.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::Report;

#[derive(Debug)]
pub struct Usage {
    pub since: Instant,
    hits: AtomicU64,
    misses: AtomicU64,
    /// The hits for which there was a time to compare with, and the microseconds that they saved.
    compared: AtomicU64,
    saved: AtomicI64,
    upkeep: AtomicU64,
    /// The source's rows that upkeep has read, and how many that will be when the present backfill ends.
    pub(crate) read: std::sync::Arc<AtomicU64>,
    to_read: AtomicU64,
    /// From the other processes of a deployment.
    pub hits_elsewhere: AtomicU64,
    pub(crate) reported: Mutex<Option<Report>>,
}

impl Usage {
    pub(crate) fn new() -> Self {
        let (hits, misses, compared, saved, upkeep, read, to_read, hits_elsewhere, reported) = Default::default();
        Self { since: Instant::now(), hits, misses, compared, saved, upkeep, read, to_read, hits_elsewhere, reported }
    }

    pub fn hit(&self) {
        self.hits.fetch_add(1, Relaxed);
    }

    /// For a query that no projection answered, and of which this one came nearest.
    pub fn miss(&self) {
        self.misses.fetch_add(1, Relaxed);
    }

    /// For a hit that `took` so long, where the same query has taken `plain` with no projection.
    pub fn compare(&self, plain: Duration, took: Duration) {
        self.compared.fetch_add(1, Relaxed);
        self.saved.fetch_add(plain.as_micros() as i64 - took.as_micros() as i64, Relaxed);
    }

    pub(crate) fn work(&self, since: Instant) {
        self.upkeep.fetch_add(since.elapsed().as_micros() as u64, Relaxed);
    }

    /// A backfill has about so many rows left.
    pub(crate) fn expect(&self, rows: u64, starts: bool) {
        if starts {
            self.read.store(0, Relaxed);
        }
        self.to_read.store(self.read.load(Relaxed).saturating_add(rows), Relaxed);
    }

    pub fn hits(&self) -> u64 {
        self.own_hits() + self.hits_elsewhere.load(Relaxed)
    }

    pub fn own_hits(&self) -> u64 {
        self.hits.load(Relaxed)
    }

    pub fn misses(&self) -> u64 {
        self.misses.load(Relaxed)
    }

    pub fn seconds_saved(&self) -> Option<f64> {
        (self.compared.load(Relaxed) > 0).then(|| self.saved.load(Relaxed) as f64 / 1e6)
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
