//! One query's view of the memory pool that all queries share.
//!
//! A query may grow while it leaves free a seventh of what it holds. Alone it gets seven eighths of the pool, and
//! however many queries are large, a small one finds room. Past that a query spills, or fails without harming others.
//! Operators hold more than they reserve, so a query must also leave room in the process.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation};

#[derive(Debug)]
pub(crate) struct QueryMemoryPool {
    all: Arc<dyn MemoryPool>,
    limit: usize,
    held: AtomicUsize,
    /// How many of the query's operators can spill. Set only for a frugal plan, where each leaves room for the others.
    spillers: Option<AtomicUsize>,
}

impl QueryMemoryPool {
    pub(crate) fn of(all: &Arc<dyn MemoryPool>, is_frugal: bool) -> Arc<dyn MemoryPool> {
        let limit = if let MemoryLimit::Finite(limit) = all.memory_limit() { limit } else { usize::MAX };
        Arc::new(Self {
            all: all.clone(),
            limit,
            held: AtomicUsize::new(0),
            spillers: is_frugal.then(AtomicUsize::default),
        })
    }
}

impl std::fmt::Display for QueryMemoryPool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for QueryMemoryPool {
    fn name(&self) -> &str {
        "a query's share"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.spillers.iter().filter(|_| consumer.can_spill()).for_each(|count| _ = count.fetch_add(1, Relaxed));
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.spillers.iter().filter(|_| consumer.can_spill()).for_each(|count| _ = count.fetch_sub(1, Relaxed));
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
        let own = reservation.size().saturating_add(additional);
        // A sort's merge takes all that it can get, and does with less in more passes.
        let can_yield =
            reservation.consumer().can_spill() || reservation.consumer().name().starts_with("ExternalSorterMerge");
        let spillers = self.spillers.as_ref().filter(|_| can_yield && reservation.size() > 0);
        // To spill, an operator sorts a copy of what it holds.
        let fits = (fits || self.spillers.is_some() && own <= 1 << 20)
            && spillers.is_none_or(|count| own <= self.limit / (2 * count.load(Relaxed)).clamp(4, 8))
            && super::tracker::check_memory(additional.saturating_add(own / 2)).is_ok();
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
