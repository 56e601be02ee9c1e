//! Tracks the cancellation and the memory of one statement or job, for code that has no handle on it.
//!
//! A [`ResourceScope`] is current on each thread that works for it, also in the tasks that DataFusion spawns, and
//! counts what those threads allocate. Operators that can spill still reserve their memory in the pool. All other
//! memory is bounded by the process's resident size: work that would take it past the ceiling fails, and work that
//! holds more fails sooner.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicIsize, AtomicUsize};
use std::time::{Duration, Instant};

use datafusion::common::runtime::{JoinSetTracer, set_join_set_tracer};
use futures::future::BoxFuture;
use hopgate_heap::{allocated_here, release, resident};
use hopgate_types::{Result, SqlState, out_of_memory};

/// A thread checks the process's resident size whenever it has allocated this many more bytes.
const STEP: usize = 1 << 20;
/// Work that holds less is never refused, so that an administrator can still inspect and cancel statements.
const SLIGHT: usize = 2 << 20;

static CEILING: AtomicUsize = AtomicUsize::new(usize::MAX);

thread_local! {
    static CURRENT: RefCell<Option<ResourceScope>> = const { RefCell::new(None) };
    /// The thread's allocated bytes when a scope was last charged. `LOOKED` has them at the last memory check.
    static CHARGED: Cell<isize> = const { Cell::new(0) };
    static LOOKED: Cell<isize> = const { Cell::new(0) };
    static CALLS: Cell<u8> = const { Cell::new(0) };
}

type CancellationCheck = dyn Fn() -> Result<()> + Send + Sync;

/// The allocated bytes and the cancellation check of one statement or job.
#[derive(Clone, Default)]
pub struct ResourceScope {
    bytes: Arc<AtomicIsize>,
    is_wanted: Option<Arc<CancellationCheck>>,
}

impl std::fmt::Debug for ResourceScope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ResourceScope({})", self.bytes())
    }
}

/// Sets the ceiling on resident size for a `--memory-limit`. The ceiling is below the promised process size, to leave
/// room for the program's code and for what can be allocated between two checks.
pub fn limit_memory(limit: usize) {
    CEILING.store(limit.saturating_add(limit / 5 + (95 << 20)), Relaxed);
    // This fails only if the tracer has been set already.
    let _ = set_join_set_tracer(&ScopeInheritance);
}

/// The target size in bytes of a batch of wide rows. A statement holds several copies of a batch at a time.
pub(crate) fn batch_bytes() -> usize {
    (CEILING.load(Relaxed) / 64).min(8 << 20)
}

/// Makes `to` the thread's current scope, and returns the previous one.
fn switch(to: Option<ResourceScope>) -> Option<ResourceScope> {
    charge();
    CURRENT.replace(to)
}

/// Charges the thread's new allocations to the current scope, and returns the bytes that the scope then holds.
fn charge() -> usize {
    let more = allocated_here().wrapping_sub(CHARGED.replace(allocated_here()));
    CURRENT.with_borrow(|current| {
        current.as_ref().map_or(0, |it| it.bytes.fetch_add(more, Relaxed) + more).max(0) as usize
    })
}

impl ResourceScope {
    /// `is_wanted` fails once the work has been cancelled or is overdue.
    pub fn new(is_wanted: impl Fn() -> Result<()> + Send + Sync + 'static) -> Self {
        Self { bytes: Arc::default(), is_wanted: Some(Arc::new(is_wanted)) }
    }

    pub fn current() -> Self {
        CURRENT.with_borrow(Clone::clone).unwrap_or_default()
    }

    /// This scope with a time limit for planning, counted from the call.
    pub fn within(self, time: Duration) -> Self {
        let (began, bytes) = (Instant::now(), self.bytes.clone());
        let is_wanted = move || {
            if began.elapsed() <= time {
                self.is_wanted.as_ref().map_or(Ok(()), |is_wanted| is_wanted())
            } else {
                Err(SqlState::ProgramLimitExceeded.error(format!("planning it takes more than {} s", time.as_secs())))
            }
        };
        Self { bytes, is_wanted: Some(Arc::new(is_wanted)) }
    }

    /// About how many bytes its work holds.
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed).max(0) as usize
    }

    /// Runs `work` with this scope as the thread's current one.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        struct RestoreScope(Option<ResourceScope>);
        impl Drop for RestoreScope {
            fn drop(&mut self) {
                switch(self.0.take());
            }
        }
        let _restore = RestoreScope(switch(Some(self.clone())));
        work()
    }

    /// Makes this scope the current one during each poll of `work`.
    pub async fn over<T>(self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        std::future::poll_fn(|task| self.during(|| work.as_mut().poll(task))).await
    }
}

/// Fails if the work is cancelled, overdue or out of memory. Planning calls this because it never awaits, and so cannot
/// be cancelled by dropping its future.
pub fn checkpoint() -> Result<()> {
    check_wanted().and_then(|()| check_memory(0))
}

/// Runs the cancellation check on every eighth call. Once it has failed, the work is sure to end at a later checkpoint.
pub(crate) fn check_wanted() -> Result<()> {
    if CALLS.replace(CALLS.get().wrapping_add(1)).is_multiple_of(8)
        && let Some(is_wanted) = CURRENT.with_borrow(|current| current.as_ref()?.is_wanted.clone())
    {
        is_wanted()?;
    }
    Ok(())
}

/// Waits for `work` in code that cannot await, such as planning. The wait ends once the current scope is cancelled.
pub fn block_while_wanted<T>(work: impl Future<Output = T>) -> Result<T> {
    let is_wanted = ResourceScope::current().is_wanted;
    crate::block_in_place(async {
        let mut work = std::pin::pin!(work);
        loop {
            match tokio::time::timeout(Duration::from_millis(10), &mut work).await {
                Ok(outcome) => return Ok(outcome),
                Err(_) => is_wanted.as_ref().map_or(Ok(()), |is_wanted| is_wanted())?,
            }
        }
    })
}

/// Fails unless `bytes` may be allocated at once.
pub fn make_room(bytes: usize) -> Result<()> {
    if bytes > STEP { look(bytes) } else { check_memory(bytes) }
}

/// A cheap check for memory that grows gradually. Fails if the thread has allocated `STEP` more bytes since the last
/// check, and fewer than `spare` bytes are left.
pub fn check_memory(spare: usize) -> Result<()> {
    LOOKED.set(LOOKED.get().min(allocated_here()));
    if allocated_here().abs_diff(LOOKED.get()) < STEP { Ok(()) } else { look(spare) }
}

fn look(wanted: usize) -> Result<()> {
    let (held, ceiling) = (charge(), CEILING.load(Relaxed));
    let claim = held.saturating_add(wanted);
    let fits = || resident().unwrap_or(held).saturating_add(wanted).saturating_add(claim.min(ceiling) / 8) <= ceiling;
    let has_room = claim <= SLIGHT || fits() || {
        release();
        fits()
    };
    if !has_room {
        return Err(out_of_memory(format!(
            "It holds about {} MB, and needs {} MB more.",
            held >> 20,
            (wanted >> 20) + 1
        )));
    }
    LOOKED.set(allocated_here());
    Ok(())
}

/// Makes a task that DataFusion spawns inherit the resource scope of its parent.
struct ScopeInheritance;

type TaskOutput = Box<dyn Any + Send>;

impl JoinSetTracer for ScopeInheritance {
    fn trace_future(&self, work: BoxFuture<'static, TaskOutput>) -> BoxFuture<'static, TaskOutput> {
        Box::pin(ResourceScope::current().over(work))
    }

    fn trace_block(&self, work: Box<dyn FnOnce() -> TaskOutput + Send>) -> Box<dyn FnOnce() -> TaskOutput + Send> {
        let resource_scope = ResourceScope::current();
        Box::new(move || resource_scope.during(work))
    }
}
