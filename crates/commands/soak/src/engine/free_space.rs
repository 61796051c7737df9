//! Refuses to fill a sparse file whose filesystem has no room for the range.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use brownout_base::format_size;
use nix::libc;

use crate::options::SoakPlan;
use crate::target::TargetInfo;
use crate::{Error, TargetAddress};

/// The errors of a filesystem that cannot report holes.
const NO_SEEK_DATA: [Option<i32>; 2] = [Some(libc::EINVAL), Some(libc::EOPNOTSUPP)];

/// A lower bound on the space that writing `range` allocates.
fn needed_bytes(file: &File, range: Range<u64>) -> io::Result<u64> {
    let metadata = file.metadata()?;
    let allocated = metadata.blocks().saturating_mul(512);
    let size = range.end - range.start;
    let holes = match brownout_sys::data_ranges(file, range) {
        Ok(parts) => size - parts.iter().map(|part| part.end - part.start).sum::<u64>(),
        Err(error) if NO_SEEK_DATA.contains(&error.raw_os_error()) => 0,
        Err(error) => return Err(error),
    };
    // Preallocated space can look like a hole, and a hole can look like data.
    Ok(holes.min(metadata.len().saturating_sub(allocated)).max(size.saturating_sub(allocated)))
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
    let needed = needed_bytes(&file, info.byte_range(plan.range))?;
    let free = space.unreserved_bytes;
    if needed > free {
        return Err(Error::NotEnoughSpace { needed: format_size(needed), free: format_size(free) });
    }
    Ok(())
}
