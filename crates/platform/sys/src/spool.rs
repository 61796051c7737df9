//! Keeps large immutable byte strings in memory-mapped files, to bound brownout's resident size.
//!
//! Mapped pages count towards the resident size once they are read. So after the first large
//! mapping, a background thread evicts all mapped pages whenever too many are resident. The pages
//! stay in the kernel's page cache while it has room.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once, Weak};
use std::time::Duration;
use std::{fs, io, slice};

use bytes::Bytes;
use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use parking_lot::Mutex;

/// A spool stores this many bytes on the heap before it starts using files.
const MAX_HEAP_BYTES: usize = 8 << 20;
const SEGMENT_BYTES: usize = 256 << 20;
const MAX_RESIDENT_BYTES: u64 = 64 << 20;
const EVICT_INTERVAL: Duration = Duration::from_millis(10);

static MAPPINGS: Mutex<Vec<Weak<MmapRaw>>> = Mutex::new(Vec::new());

/// Maps `file` read-only and returns its contents. Nothing may modify the file while it is mapped.
pub fn map_file(file: &File) -> io::Result<Bytes> {
    let mapping = map(file, file.metadata()?.len() as usize)?;
    Ok(Bytes::from_owner(MappedRange { range: 0..mapping.len(), mapping }))
}

fn map(file: &File, len: usize) -> io::Result<Arc<MmapRaw>> {
    static EVICTION_THREAD: Once = Once::new();
    let mapping = Arc::new(MmapOptions::new().len(len).map_raw_read_only(file)?);
    if len > MAX_HEAP_BYTES {
        MAPPINGS.lock().push(Arc::downgrade(&mapping));
        // If the thread cannot be spawned, the mappings still work and only use more memory.
        EVICTION_THREAD.call_once(|| drop(std::thread::Builder::new().spawn(evict_pages_forever)));
    }
    Ok(mapping)
}

fn evict_pages_forever() {
    // The third field of `statm` is the number of resident file-backed pages.
    let resident =
        // brownout: allow(error-as-fact) the next iteration reads it again
        || fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(2)?.parse::<u64>().ok();
    loop {
        std::thread::sleep(EVICT_INTERVAL);
        if resident() > Some(MAX_RESIDENT_BYTES / crate::page_bytes()) {
            MAPPINGS.lock().retain(|mapping| {
                // SAFETY: the mapping is shared and read-only, so an evicted page is read back with
                // the same contents.
                let advise = |mapping: Arc<MmapRaw>| unsafe {
                    mapping.unchecked_advise(UncheckedAdvice::DontNeed)
                };
                mapping.upgrade().map(advise).is_some()
            });
        }
    }
}

/// A range of a mapping whose bytes have been written and will never change.
struct MappedRange {
    mapping: Arc<MmapRaw>,
    range: Range<usize>,
}

impl AsRef<[u8]> for MappedRange {
    fn as_ref(&self) -> &[u8] {
        let Range { start, end } = self.range;
        // SAFETY: the range is inside the mapping, which `self` keeps alive. The bytes do not
        // change: a spool's file is anonymous and written once. The other mapped files are sealed
        // evidence, and executables that a running program already relies on not to change.
        unsafe { slice::from_raw_parts(self.mapping.as_ptr().add(start), end - start) }
    }
}

/// Append-only storage for byte strings. The first 8 MiB go on the heap, and the rest into
/// anonymous temporary files.
#[derive(Debug)]
pub struct ByteSpool {
    dir: PathBuf,
    heap_left: usize,
    /// The file that is being filled, its mapping, and the number of bytes used.
    segment: Option<(File, Arc<MmapRaw>, usize)>,
}

impl ByteSpool {
    /// Creates an empty spool that will put its temporary files in `dir`.
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), heap_left: MAX_HEAP_BYTES, segment: None }
    }

    /// The directory for the spool's temporary files.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Stores a copy of `bytes`. The copy stays valid after the spool is dropped.
    pub fn store(&mut self, bytes: &[u8]) -> io::Result<Bytes> {
        if let Some(left) = self.heap_left.checked_sub(bytes.len()) {
            self.heap_left = left;
            return Ok(Bytes::copy_from_slice(bytes));
        }
        let usable =
            self.segment.take().filter(|(_, mapping, used)| mapping.len() - used >= bytes.len());
        let (file, mapping, used) = self.segment.insert(match usable {
            Some(segment) => segment,
            None => {
                let file = tempfile::tempfile_in(&self.dir)?;
                let mapping = map(&file, bytes.len().max(SEGMENT_BYTES))?;
                (file, mapping, 0)
            }
        });
        // Use a system call, because on a full disk a write through the mapping would raise SIGBUS.
        file.write_all_at(bytes, *used as u64)?;
        let range = *used..*used + bytes.len();
        *used = range.end;
        Ok(Bytes::from_owner(MappedRange { mapping: Arc::clone(mapping), range }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_bytes_outlive_the_spool_and_leave_no_files() {
        let dir = tempfile::tempdir().unwrap();
        let mut spool = ByteSpool::new(dir.path());
        let stored: Vec<Bytes> =
            (0..12).map(|letter| spool.store(&vec![letter; 1_000_003]).unwrap()).collect();
        assert!(spool.segment.is_some());
        drop(spool);
        assert!(stored.iter().zip(0..).all(|(bytes, letter)| bytes[..] == vec![letter; 1_000_003]));
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    }
}
