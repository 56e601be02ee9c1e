//! The allocator: mimalloc, with a count for each thread. This is the only crate that has unsafe code.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;

use mimalloc::MiMalloc;

thread_local! {
    /// It has no destructor, so to use it allocates nothing, and works until the thread's very end.
    static ALLOCATED: Cell<isize> = const { Cell::new(0) };
}

pub struct Allocator;

#[inline]
fn count(bytes: isize) {
    ALLOCATED.set(ALLOCATED.get().wrapping_add(bytes));
}

// SAFETY: each call is passed on unchanged, and its caller has made the promises that mimalloc needs.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { MiMalloc.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        unsafe { MiMalloc.dealloc(block, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        unsafe { MiMalloc.realloc(block, layout, size) }
    }
}

/// The bytes that this thread has allocated, less those that it has freed. Only differences mean anything.
#[inline]
pub fn allocated_here() -> isize {
    ALLOCATED.get()
}

/// Gives freed memory back to the system now, which mimalloc otherwise does after a delay.
pub fn release() {
    // SAFETY: it may be called at any time, on any thread.
    unsafe { libmimalloc_sys::mi_collect(true) }
}

/// The process's resident bytes, without the pages of its own code, which the system can drop. Only Linux tells.
pub fn resident() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let (_, rest) = status.split_once("RssAnon:")?;
    rest.split_whitespace().next()?.parse::<usize>().ok().map(|kilobytes| kilobytes << 10)
}
