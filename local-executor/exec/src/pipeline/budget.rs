//! What a pipeline's run may use: memory from the queries' pool, and time until it is abandoned.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use datafusion::execution::memory_pool::MemoryReservation;
use hopgate_types::{Result, SqlState};

/// The memory reservation, cancellation flag and deadline of a pipeline's run.
#[derive(Debug)]
pub struct ExecutionBudget {
    reservation: MemoryReservation,
    limit: usize,
    /// If set, a run past the limit does not fail. It is marked as full, and its owner finishes it.
    is_lenient: bool,
    abandoned: Arc<AtomicBool>,
    deadline: Option<Instant>,
}

/// A guard that, when dropped, cancels the runs of a budget and of its copies.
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

    /// A budget for another run of the same work, with its own reservation and the same cancellation flag.
    pub fn another(&self) -> Self {
        Self { reservation: self.reservation.new_empty(), abandoned: self.abandoned.clone(), ..*self }
    }

    /// A budget for work that may take `limit` bytes, and fails beyond that.
    pub fn limited(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// The same budget, with room for `bytes` if it had less.
    pub fn at_least(self, bytes: usize) -> Self {
        Self { limit: self.limit.max(bytes), ..self }
    }

    /// Accounts for batches that are held until the budget is dropped.
    pub fn holding(self, batches: &[RecordBatch]) -> Result<Self> {
        self.hold(batches.iter().map(crate::bytes_of).sum()).map(|_| self)
    }

    /// A budget for work that can be cut into parts of about `limit` bytes.
    pub fn lenient(self, limit: usize) -> Self {
        Self { limit, is_lenient: true, ..self }
    }

    /// A budget with a deadline, for work that cannot be cancelled because it occupies the thread that would do so.
    pub fn until(self, deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// A budget with a cancellation flag of its own, and the guard that sets the flag.
    pub(crate) fn with_cancel_guard(&self) -> (Self, CancelOnDrop) {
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
