//! Counts the filesystem calls and allocations that code makes, so that a test can set limits on
//! them without measuring time.
//!
//! ```
//! use brownout_sim::work::{Counted, CountingAllocator, Work};
//! use brownout_sim::{Fs, RealFs};
//!
//! // This is needed only to count allocations.
//! #[global_allocator]
//! static ALLOCATOR: CountingAllocator = CountingAllocator::new();
//!
//! # let dir = tempfile::tempdir()?;
//! # let path = dir.path().join("config");
//! let fs = Counted::new(RealFs);
//! let (saved, receipt) = fs.measure(|| fs.publish(&path, "threads = 4"));
//! saved?;
//! receipt.assert_within(&[(Work::Renames, 1), (Work::WrittenBytes, 11), (Work::Allocations, 20)]);
//! println!("{}", receipt.to_json());
//! # Ok::<(), std::io::Error>(())
//! ```

mod allocator;
mod counted;
mod receipt;

pub use self::allocator::CountingAllocator;
pub use self::counted::{Counted, CountedFile};
pub use self::receipt::{Receipt, Work};
