//! Reads and sets the inode flags of `chattr +S` and `chattr +D` on real files.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use brownout_model::InodeSyncFlags;
use rustix::fs::{IFlags, Mode, OFlags, ioctl_getflags, ioctl_setflags};
use rustix::io::Errno;

/// The errors from a filesystem that has no inode flags, or lacks the requested flag.
const UNSUPPORTED: [Errno; 4] = [Errno::NOTTY, Errno::NOTSUP, Errno::NOSYS, Errno::INVAL];

/// Opens `path` and reads all of its inode flags. Returns `None` if its filesystem has no flags, or
/// if its mode or a lease prevents opening it.
fn open_with_flags(path: &Path) -> io::Result<Option<(OwnedFd, IFlags)>> {
    let open_flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = match rustix::fs::open(path, open_flags, Mode::empty()) {
        Err(Errno::ACCESS | Errno::WOULDBLOCK) => return Ok(None),
        file => file?,
    };
    // A FUSE filesystem may refuse an ioctl with any error.
    Ok(ioctl_getflags(&file).ok().map(|flags| (file, flags)))
}

/// The sync flags of the regular file or directory at `path`, following symlinks. Unreadable flags
/// count as clear, which is safe: a crash can then only lose more.
pub fn read_sync_flags(path: &Path) -> io::Result<InodeSyncFlags> {
    Ok(open_with_flags(path)?.map_or_else(InodeSyncFlags::default, |(_, flags)| InodeSyncFlags {
        sync: flags.contains(IFlags::SYNC),
        dirsync: flags.contains(IFlags::DIRSYNC),
    }))
}

/// Sets the sync flags of the regular file or directory at `path`, if its filesystem supports them.
pub fn set_sync_flags(path: &Path, wanted: InodeSyncFlags) -> io::Result<()> {
    let Some((file, old)) = open_with_flags(path)? else { return Ok(()) };
    let mut new = old;
    new.set(IFlags::SYNC, wanted.sync);
    new.set(IFlags::DIRSYNC, wanted.dirsync);
    if new == old {
        return Ok(());
    }
    match ioctl_setflags(&file, new) {
        Err(errno) if UNSUPPORTED.contains(&errno) => Ok(()),
        result => Ok(result?),
    }
}
