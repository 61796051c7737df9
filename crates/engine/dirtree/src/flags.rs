//! The inode flags that `chattr +S` and `chattr +D` set, on real files.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use brownout_model::SyncFlags;
use rustix::fs::{IFlags, Mode, OFlags, ioctl_getflags, ioctl_setflags};
use rustix::io::Errno;

/// What a filesystem answers if it has no inode flags, or not the one that was asked for.
const UNSUPPORTED: [Errno; 4] = [Errno::NOTTY, Errno::NOTSUP, Errno::NOSYS, Errno::INVAL];

/// Opens `path` and reads all of its flags. Gives `None` if its filesystem has none, or if its
/// mode or a lease on it keeps us from asking.
fn open(path: &Path) -> io::Result<Option<(OwnedFd, IFlags)>> {
    let how = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = match rustix::fs::open(path, how, Mode::empty()) {
        Err(Errno::ACCESS | Errno::WOULDBLOCK) => return Ok(None),
        file => file?,
    };
    // A FUSE filesystem may refuse an ioctl with any error.
    Ok(ioctl_getflags(&file).ok().map(|flags| (file, flags)))
}

/// The flags of the regular file or directory at `path`, which is followed. Flags that cannot be
/// read count as clear, which can only put more changes at risk.
pub fn read_sync_flags(path: &Path) -> io::Result<SyncFlags> {
    Ok(open(path)?.map_or_else(SyncFlags::default, |(_, flags)| SyncFlags {
        sync: flags.contains(IFlags::SYNC),
        dirsync: flags.contains(IFlags::DIRSYNC),
    }))
}

/// Gives the regular file or directory at `path` the `wanted` flags, if its filesystem has them.
pub fn set_sync_flags(path: &Path, wanted: SyncFlags) -> io::Result<()> {
    let Some((file, old)) = open(path)? else { return Ok(()) };
    let mut new = old;
    new.set(IFlags::SYNC, wanted.sync);
    new.set(IFlags::DIRSYNC, wanted.dirsync);
    if new == old {
        return Ok(());
    }
    match ioctl_setflags(&file, new) {
        Err(errno) if UNSUPPORTED.contains(&errno) => Ok(()),
        done => Ok(done?),
    }
}
