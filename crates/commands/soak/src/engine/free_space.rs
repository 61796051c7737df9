//! Refuses to fill a sparse file whose filesystem has no room for the range.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use brownout_base::format_size;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::options::SoakPlan;
use crate::target::TargetInfo;
use crate::{Error, TargetAddress};

/// Counts the bytes of `range` that are in holes. Returns 0 if the filesystem cannot report holes.
fn hole_bytes(file: &File, range: &Range<u64>) -> io::Result<u64> {
    let (mut at, mut total) = (range.start, 0);
    while at < range.end {
        let data = match seek(file, SeekFrom::Data(at)) {
            Ok(data) => data.clamp(at, range.end),
            Err(Errno::NXIO) => range.end,
            Err(Errno::INVAL | Errno::OPNOTSUPP) => return Ok(0),
            Err(errno) => return Err(errno.into()),
        };
        total += data - at;
        if data == range.end {
            break;
        }
        at = seek(file, SeekFrom::Hole(data))?.max(data + 1);
    }
    Ok(total)
}

/// A lower bound on the space that writing `range` allocates.
fn needed_bytes(file: &File, range: &Range<u64>) -> io::Result<u64> {
    let metadata = file.metadata()?;
    let allocated = metadata.blocks().saturating_mul(512);
    // Preallocated space can look like a hole, and a hole can look like data.
    let holes = hole_bytes(file, range)?.min(metadata.len().saturating_sub(allocated));
    Ok(holes.max((range.end - range.start).saturating_sub(allocated)))
}

/// Returns an error, before anything is written, if the target is a file and its range cannot fit.
pub(super) fn check_free_space(plan: &SoakPlan, info: &TargetInfo) -> Result<(), Error> {
    let TargetAddress::Local(path) = &plan.target.address else { return Ok(()) };
    if !info.is_file {
        return Ok(());
    }
    let file = File::open(path)?;
    // A FUSE filesystem may not implement statfs.
    let Ok(space) = brownout_sys::free_space(path) else { return Ok(()) };
    let range = info.offset(plan.range.first)..info.offset(plan.range.end());
    let (needed, free) = (needed_bytes(&file, &range)?, space.unreserved_bytes);
    if needed > free {
        return Err(Error::NotEnoughSpace { needed: format_size(needed), free: format_size(free) });
    }
    Ok(())
}
