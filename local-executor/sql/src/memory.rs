//! One query's claim on the memory that all share.
//!
//! A query may grow while it leaves free a seventh of what it holds. Alone it gets seven eighths of
//! all, and however many are large, a small one finds room. Past that it spills, or fails alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool, MemoryReservation};

#[derive(Debug)]
pub(crate) struct Share {
    all: Arc<dyn MemoryPool>,
    limit: usize,
    held: AtomicUsize,
}

impl Share {
    pub(crate) fn of(all: &Arc<dyn MemoryPool>) -> Arc<dyn MemoryPool> {
        let limit = if let MemoryLimit::Finite(limit) = all.memory_limit() { limit } else { usize::MAX };
        Arc::new(Self { all: all.clone(), limit, held: AtomicUsize::new(0) })
    }
}

impl std::fmt::Display for Share {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for Share {
    fn name(&self) -> &str {
        "a query's share"
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.all.grow(reservation, additional);
        self.held.fetch_add(additional, Relaxed);
    }

    fn shrink(&self, reservation: &MemoryReservation, shrink: usize) {
        self.all.shrink(reservation, shrink);
        self.held.fetch_sub(shrink, Relaxed);
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        let (held, free) = (self.reserved(), self.limit.saturating_sub(self.all.reserved()));
        let fits = held.saturating_add(additional) / 7 <= free.saturating_sub(additional);
        if !fits || self.all.try_grow(reservation, additional).is_err() {
            return Err(DataFusionError::ResourcesExhausted(format!(
                "It holds {} kB, and {} wants {} kB more. {} kB are free, of which some are kept for other queries.",
                held >> 10,
                reservation.consumer().name(),
                additional >> 10,
                free >> 10,
            )));
        }
        self.held.fetch_add(additional, Relaxed);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.held.load(Relaxed)
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.limit / 8 * 7)
    }
}
