//! Counts each thread's allocations. Tests run side by side, so one total would mix them up.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// How many, and of how many bytes. It needs no allocation and no destructor of its own.
    static ALLOCATED: Cell<[u64; 2]> = const { Cell::new([0; 2]) };
}

/// An allocator that counts, for [`Work::Allocations`](super::Work::Allocations). The [module](super) has an example.
#[derive(Debug, Default)]
pub struct CountingAllocator<A = System>(A);

impl CountingAllocator {
    /// One over the system's allocator.
    pub const fn new() -> Self {
        Self(System)
    }
}

impl<A> CountingAllocator<A> {
    /// One over `allocator`.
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
        // SAFETY: the caller has made the promises that this needs.
        unsafe { self.0.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: the caller has made the promises that this needs.
        unsafe { self.0.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size);
        // SAFETY: `block` came from the inner allocator, and the caller has promised the rest.
        unsafe { self.0.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `block` came from the inner allocator with this layout.
        unsafe { self.0.dealloc(block, layout) }
    }
}

/// What `work` gives, and what it allocated on this thread if that is being counted.
pub(super) fn measure<T>(work: impl FnOnce() -> T) -> (T, Option<[u64; 2]>) {
    let before = ALLOCATED.get();
    drop(std::hint::black_box(Box::new(0_u8)));
    let is_installed = ALLOCATED.replace(before) != before;
    let (output, after) = (work(), ALLOCATED.get());
    (output, is_installed.then(|| [0, 1].map(|index| after[index].wrapping_sub(before[index]))))
}

/// Leaves out all that this thread allocates until it is dropped.
pub(super) struct Pause([u64; 2]);

impl Pause {
    pub(super) fn new() -> Self {
        Self(ALLOCATED.get())
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        ALLOCATED.set(self.0);
    }
}
