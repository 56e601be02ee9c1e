//! Keeps the process within its memory limit.
//!
//! `pool` shares out the memory that DataFusion's operators reserve. `tracker` bounds all other allocations, and
//! carries a statement's cancellation check.

mod pool;
mod tracker;

pub(crate) use pool::QueryMemoryPool;
pub use tracker::{ResourceScope, block_while_wanted, check_memory, checkpoint, limit_memory, make_room};
pub(crate) use tracker::{batch_bytes, check_wanted};
