//! What a pipeline's run may use: memory from the queries' pool, and time until it is abandoned.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use datafusion::execution::memory_pool::MemoryReservation;
use hopgate_types::{Result, SqlState};

#[derive(Debug)]
pub struct ExecutionBudget {
    reservation: MemoryReservation,
    limit: usize,
    /// Past the limit the run is only marked as full, and its owner finishes it.
    is_lenient: bool,
    abandoned: Arc<AtomicBool>,
    deadline: Option<Instant>,
}

/// Abandons the runs of a meter and of its copies when it is dropped.
pub(crate) struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl ExecutionBudget {
    pub(crate) fn new(reservation: MemoryReservation, limit: usize) -> Self {
        Self { reservation, limit, is_lenient: false, abandoned: Arc::default(), deadline: None }
    }

    /// A meter for another run of the same work.
    pub fn another(&self) -> Self {
        Self { reservation: self.reservation.new_empty(), abandoned: self.abandoned.clone(), ..*self }
    }

    /// A meter for work that can be cut into parts of about `limit` bytes.
    pub fn lenient(self, limit: usize) -> Self {
        Self { limit, is_lenient: true, ..self }
    }

    /// A meter for work that nobody can abandon, because it holds the thread that would.
    pub fn until(self, deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    pub(crate) fn leashed(&self) -> (Self, CancelOnDrop) {
        let abandoned = Arc::<AtomicBool>::default();
        (Self { abandoned: abandoned.clone(), ..self.another() }, CancelOnDrop(abandoned))
    }

    /// Fails once nobody waits for the work, or its time is up.
    pub(super) fn check(&self) -> Result<()> {
        if self.abandoned.load(Ordering::Relaxed) || self.deadline.is_some_and(|it| it < Instant::now()) {
            Err(SqlState::QueryCanceled.error("the work was abandoned"))
        } else {
            Ok(())
        }
    }

    /// Accounts for what the run holds now, and tells whether there is room for it.
    pub(super) fn hold(&self, bytes: usize) -> Result<bool> {
        match bytes <= self.limit && self.reservation.try_resize(bytes).is_ok() {
            false if !self.is_lenient => Err(SqlState::OutOfMemory.error("the pipeline has outgrown its memory")),
            fits => Ok(fits),
        }
    }
}
