//! Unmounts the filesystems that a reaper's commands have mounted.

use std::io;

use brownout_sys::{MountEntry, MountTableFile, cached_device};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};

/// Tells the commands' mounts from the others in this process's private mount namespace.
pub(super) struct CommandMounts {
    own: MountTableFile,
    /// The table of brownout's namespace, whose new mounts may propagate to this one.
    host: MountTableFile,
    /// The mounts that the commands did not make.
    kept: Vec<MountEntry>,
}

impl CommandMounts {
    pub(super) fn new(host: MountTableFile) -> io::Result<Self> {
        let own = MountTableFile::open()?;
        Ok(Self { kept: own.read()?, own, host })
    }

    /// Exempts all the current mounts from [`Self::remove`].
    pub(super) fn keep_current(&mut self) -> io::Result<()> {
        self.kept = self.own.read()?;
        Ok(())
    }

    /// Unmounts the commands' mounts, and aborts their FUSE connections.
    pub(super) fn remove(&mut self) -> io::Result<()> {
        if !self.own.has_changed()? {
            return Ok(());
        }
        let mut mounts = self.own.read()?;
        let is_kept = |mount: &MountEntry| {
            self.kept.iter().any(|kept| kept.id == mount.id && is_same_place(kept, mount))
        };
        mounts.retain(|mount| !is_kept(mount));
        if mounts.is_empty() {
            return Ok(());
        }
        let host = self.host.read()?;
        for mount in mounts.iter().rev() {
            if host.iter().any(|other| is_same_place(other, mount)) {
                continue;
            }
            // A forced unmount aborts the connection in every namespace, so it must never reach a
            // filesystem of the host: through a bind mount, or one that covers this mount.
            let is_private = !host.iter().chain(&self.kept).any(|old| old.device == mount.device);
            let aborts = mount.is_fuse()
                && is_private
                && cached_device(&mount.dir, false) == Ok(mount.device);
            let mut flags = UnmountFlags::DETACH | UnmountFlags::NOFOLLOW;
            flags.set(UnmountFlags::FORCE, aborts);
            match unmount(&mount.dir, flags) {
                // The mount goes with the mount that it is under, or its daemon has just removed it.
                Ok(()) | Err(Errno::INVAL | Errno::NOENT | Errno::NOTCONN) => {}
                Err(error) => {
                    return Err(io::Error::other(format!(
                        "cannot unmount {:?}: {error}",
                        mount.dir
                    )));
                }
            }
        }
        Ok(())
    }
}

fn is_same_place(a: &MountEntry, b: &MountEntry) -> bool {
    a.device == b.device && a.dir == b.dir
}
