//! Counts allocations for each thread. Tests run in parallel, so a global count would mix them up.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// This thread's number of allocations and their total bytes. It is a plain `Cell`, so that
    /// using it never allocates.
    static ALLOCATED: Cell<[u64; 2]> = const { Cell::new([0; 2]) };
}

/// A global allocator that counts allocations, for [`Work::Allocations`](super::Work::Allocations).
/// The [module](super) has an example.
#[derive(Debug, Default)]
pub struct CountingAllocator<A = System>(A);

impl CountingAllocator {
    /// Wraps the system allocator.
    pub const fn new() -> Self {
        Self(System)
    }
}

impl<A> CountingAllocator<A> {
    /// Wraps `allocator`.
    pub const fn over(allocator: A) -> Self {
        Self(allocator)
    }
}

fn count(bytes: usize) {
    let [calls, total] = ALLOCATED.get();
    ALLOCATED.set([calls.wrapping_add(1), total.wrapping_add(bytes as u64)]);
}

// SAFETY: every call is passed on unchanged to an allocator that keeps the same contract, and
// counting neither allocates nor unwinds.
#[allow(unsafe_code, reason = "an allocator cannot be written without it")]
unsafe impl<A: GlobalAlloc> GlobalAlloc for CountingAllocator<A> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc`.
        unsafe { self.0.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc_zeroed`.
        unsafe { self.0.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size);
        // SAFETY: `block` came from the inner allocator, and the caller upholds the other
        // conditions.
        unsafe { self.0.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `block` came from the inner allocator with this layout.
        unsafe { self.0.dealloc(block, layout) }
    }
}

/// Runs `work`, and returns its output with its allocations on this thread. The counts are `None`
/// unless [`CountingAllocator`] is installed.
pub(super) fn measure<T>(work: impl FnOnce() -> T) -> (T, Option<[u64; 2]>) {
    let before = ALLOCATED.get();
    drop(std::hint::black_box(Box::new(0_u8)));
    let is_installed = ALLOCATED.replace(before) != before;
    let (output, after) = (work(), ALLOCATED.get());
    (output, is_installed.then(|| [0, 1].map(|index| after[index].wrapping_sub(before[index]))))
}

/// Excludes this thread's allocations from the count, until it is dropped.
pub(super) struct CountingPause([u64; 2]);

impl CountingPause {
    pub(super) fn new() -> Self {
        Self(ALLOCATED.get())
    }
}

impl Drop for CountingPause {
    fn drop(&mut self) {
        ALLOCATED.set(self.0);
    }
}
