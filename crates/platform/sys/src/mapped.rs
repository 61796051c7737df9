//! Bytes that live in files and are read through mappings, so that they cost little memory.
//!
//! Pages of a mapping that have been read count as this process's memory until they are given up.
//! Once much is mapped, a thread gives them all up whenever too many are held. They stay in the
//! kernel's cache for as long as it has room.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Once, PoisonError, Weak};
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};

/// A spool keeps this much in memory before it needs a file.
const HEAP_BYTES: usize = 8 << 20;
const SEGMENT_BYTES: usize = 256 << 20;
const MOST_RESIDENT_BYTES: u64 = 64 << 20;
const SHED_EVERY: Duration = Duration::from_millis(10);

static MAPPINGS: Mutex<Vec<Weak<MmapRaw>>> = Mutex::new(Vec::new());

/// The bytes of `file`, read as they are touched. It must be a file that nothing writes in place.
pub fn map_file(file: &File) -> io::Result<Bytes> {
    let mapping = map(file, file.metadata()?.len() as usize)?;
    Ok(Bytes::from_owner(Window { range: 0..mapping.len(), mapping }))
}

fn map(file: &File, len: usize) -> io::Result<Arc<MmapRaw>> {
    static SHEDDER: Once = Once::new();
    let mapping = Arc::new(MmapOptions::new().len(len).map_raw_read_only(file)?);
    if len > HEAP_BYTES {
        MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(&mapping));
        // Without the thread all still works, in more memory.
        SHEDDER.call_once(|| drop(std::thread::Builder::new().spawn(shed_for_ever)));
    }
    Ok(mapping)
}

fn shed_for_ever() {
    // The third number is the resident pages that are backed by files.
    let resident =
        // brownout: allow(error-as-fact) it is asked again soon
        || fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(2)?.parse::<u64>().ok();
    loop {
        std::thread::sleep(SHED_EVERY);
        if resident() > Some(MOST_RESIDENT_BYTES / crate::page_bytes()) {
            MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner).retain(|mapping| {
                // SAFETY: the mapping is shared and read-only, so each page reads the same when it comes back.
                let advise = |mapping: Arc<MmapRaw>| unsafe {
                    mapping.unchecked_advise(UncheckedAdvice::DontNeed)
                };
                mapping.upgrade().map(advise).is_some()
            });
        }
    }
}

/// A part of a mapping whose bytes exist and will not change.
struct Window {
    mapping: Arc<MmapRaw>,
    range: Range<usize>,
}

impl AsRef<[u8]> for Window {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range is inside the mapping, which lives as long as this. A spool's file has no
        // name and is written once. Other files are executables that a running program has mapped on
        // the same understanding, and sealed evidence.
        unsafe {
            std::slice::from_raw_parts(
                self.mapping.as_ptr().add(self.range.start),
                self.range.len(),
            )
        }
    }
}

/// Keeps bytes for as long as they are used: a few in memory, and the rest in files with no name.
#[derive(Debug)]
pub struct Spool {
    dir: PathBuf,
    heap_left: usize,
    /// The file that is being filled, its mapping, and how much it holds.
    segment: Option<(File, Arc<MmapRaw>, usize)>,
}

impl Spool {
    /// One whose files are on the disk that holds `dir`.
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), heap_left: HEAP_BYTES, segment: None }
    }

    /// The directory that it was given.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// A lasting copy of `bytes`.
    pub fn keep(&mut self, bytes: &[u8]) -> io::Result<Bytes> {
        if let Some(left) = self.heap_left.checked_sub(bytes.len()) {
            self.heap_left = left;
            return Ok(Bytes::copy_from_slice(bytes));
        }
        let roomy =
            self.segment.take().filter(|(_, mapping, used)| mapping.len() - used >= bytes.len());
        let (file, mapping, used) = self.segment.insert(match roomy {
            Some(segment) => segment,
            None => {
                let file = tempfile::tempfile_in(&self.dir)?;
                let mapping = map(&file, bytes.len().max(SEGMENT_BYTES))?;
                (file, mapping, 0)
            }
        });
        // It is written with a call, because a full disk would answer a store with a signal.
        file.write_all_at(bytes, *used as u64)?;
        let range = *used..*used + bytes.len();
        *used = range.end;
        Ok(Bytes::from_owner(Window { mapping: Arc::clone(mapping), range }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spool_gives_back_what_it_kept_and_leaves_no_name() {
        let dir = tempfile::tempdir().unwrap();
        let mut spool = Spool::new(dir.path());
        let kept: Vec<Bytes> =
            (0..12).map(|letter| spool.keep(&vec![letter; 1_000_003]).unwrap()).collect();
        assert!(spool.segment.is_some());
        drop(spool);
        assert!(kept.iter().zip(0..).all(|(bytes, letter)| bytes[..] == vec![letter; 1_000_003]));
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    }
}
