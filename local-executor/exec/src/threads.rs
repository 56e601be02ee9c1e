//! The threads for long work: large queries, backfills and compaction.
//!
//! They are separate from the threads that serve connections and have a lower priority, so the system takes a core from
//! them as soon as a short query wants it. The helpers for blocking inside async code are here too.

use std::time::Duration;

use hopgate_types::{Result, SqlError};
use tokio::runtime::{Builder, Handle, Runtime};

/// The stack size. Plans are walked recursively, and this fits the deepest that the parser lets through. Unused stack
/// costs nothing.
pub const STACK_BYTES: usize = 256 << 20;
/// How long an idle thread for blocking work stays alive. Each holds megabytes of allocator memory, and they take work
/// in rotation, so with a longer wait a trickle of work would keep alive all the threads of a burst.
pub const SPARE_THREAD_WAIT: Duration = Duration::from_millis(100);
/// Added to the process's nice value. Against a busy thread of normal priority, a thread gets about a tenth of a core.
const NICENESS: i32 = 10;

/// Runs work that computes for long between its waits. The thread's other connections move to another
/// thread meanwhile. The work cannot be dropped, so whatever is to cancel it must be part of it.
pub fn block_in_place<T>(work: impl Future<Output = T>) -> T {
    tokio::task::block_in_place(|| Handle::current().block_on(work))
}

/// Threads of a lower priority. Dropping this ends the tasks on them.
pub struct BackgroundThreads {
    pub handle: Handle,
    runtime: Option<Runtime>,
}

impl BackgroundThreads {
    /// Starts `count` threads, but no more than there are cores.
    pub fn start(count: usize) -> Result<Self> {
        let niceness = rustix::process::getpriority_process(None).unwrap_or(0) + NICENESS;
        let step_back = move || {
            // Only on Linux has a thread a priority of its own. Without a lower one, it still works.
            if cfg!(target_os = "linux") {
                let _ = rustix::process::setpriority_process(None, niceness);
            }
        };
        let mut threads = Builder::new_multi_thread();
        threads.worker_threads(count.clamp(1, std::thread::available_parallelism().map_or(1, usize::from)));
        // With the default interval, a busy thread would notice shutdown only after 61 more polls.
        threads.event_interval(1).thread_keep_alive(SPARE_THREAD_WAIT);
        threads.enable_all().thread_name("background").thread_stack_size(STACK_BYTES).on_thread_start(step_back);
        let runtime = threads.build().map_err(|error| SqlError::io("start the background threads", &error))?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }
}

impl Drop for BackgroundThreads {
    fn drop(&mut self) {
        // To wait for the threads, as a plain drop does, is not allowed within a task.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Runs work that blocks without holding up the threads that serve connections.
pub async fn spawn_blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    datafusion::common::runtime::SpawnedTask::spawn_blocking(work).await.map_err(SqlError::internal)?
}
