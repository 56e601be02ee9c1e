//! Keeps the process within its memory limit.

mod pool;
mod tracker;

pub(crate) use pool::QueryMemoryPool;
pub use tracker::{ResourceScope, check_memory, checkpoint, limit_memory, make_room};
pub(crate) use tracker::{batch_bytes, check_wanted};
