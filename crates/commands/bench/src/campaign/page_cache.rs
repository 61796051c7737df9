//! Makes a sample's files warm or cold in the page cache, and proves that cold files are cold.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;
use std::time::Instant;

use crate::family::PageCacheState;
use crate::records::{SampleFailure, SampleFailureKind, SampleRow};
use crate::tree::{evict, walk};

/// Loads the files in `dir` into the page cache, or evicts them, as `state` requires. `image` is
/// the file behind their loop device, if any. Returns a fault if cold files cannot be proved cold.
pub(super) fn set_page_cache(
    dir: &Path,
    image: Option<&Path>,
    state: PageCacheState,
    row: &mut SampleRow,
) -> io::Result<Option<SampleFailure>> {
    let started = Instant::now();
    let (mut pages, mut cached) = (0, 0);
    for entry in walk(dir) {
        let entry = entry?;
        if !entry.file_type().is_file() {
            continue;
        }
        let file = File::open(entry.path())?;
        if state == PageCacheState::Cold {
            pages += file.metadata()?.len().div_ceil(brownout_sys::page_bytes());
            cached += evict(&file)?;
        } else {
            // Sync first, so that the file's writeback does not slow the sample.
            file.sync_all()?;
            io::copy(&mut BufReader::with_capacity(1 << 17, file), &mut io::sink())?;
        }
    }
    if state == PageCacheState::Cold {
        // A loop device reads through the page cache of its image file. The filesystem may read
        // a few blocks into that cache at any time, so tolerate a small remainder.
        let image_pages = match image {
            Some(image) => evict(&File::open(image)?)?,
            None => 0,
        };
        if image_pages > pages / 20 + 16 {
            cached = cached.max(image_pages.min(pages));
        }
        row.set_metric("evicted_pages_count", pages.saturating_sub(cached));
    }
    row.set_time("cache_ns", started.elapsed());
    let reason = match (state, pages, cached) {
        (PageCacheState::Cold, 0, _) => {
            "the sample's directory holds no file data to evict".to_owned()
        }
        (_, _, 0) => return Ok(None),
        _ => format!(
            "{cached} of {pages} pages stay in memory after eviction, as on tmpfs, so reads would be at cache speed. Use a directory on a disk"
        ),
    };
    Ok(Some(SampleFailureKind::Unproved.fault(format!("the page cache is not cold: {reason}"))))
}
