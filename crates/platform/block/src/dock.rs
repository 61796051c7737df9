//! Where a run's volumes are: a private mount namespace, and scratch space.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use brownout_process::Scratch;
use brownout_sys::{Device, LoopId};
use rustix::mount::{UnmountFlags, unmount};

use crate::Error;

/// When the last process in it has gone, so have its mounts, and with them their loop devices.
pub struct Dock {
    dir: PathBuf,
    outside: File,
    names: AtomicU32,
    on_attach: fn(&LoopId),
}

/// A path by which another process opens what `file` has open.
pub fn shared_path(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

/// New scratch space for a dock, under `parent`.
pub fn scratch(parent: &Path) -> Result<Scratch, Error> {
    Scratch::new(parent).map_err(|cause| Error::Scratch { path: parent.to_owned(), cause })
}

impl Dock {
    /// Moves this thread into a new one, whose files go in the scratch directory `dir`.
    pub fn enter(dir: &Path, on_attach: fn(&LoopId)) -> Result<Self, Error> {
        if !brownout_sys::is_root() {
            return Err(Error::NotRoot);
        }
        let outside = brownout_sys::hide_mounts().map_err(Error::Namespace)?;
        Ok(Self { dir: dir.to_owned(), outside, names: AtomicU32::new(0), on_attach })
    }

    /// The scratch directory.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// A path in it that nothing else has.
    pub fn path(&self, stem: &str) -> PathBuf {
        self.dir.join(format!("{stem}-{}", self.names.fetch_add(1, Ordering::Relaxed)))
    }

    /// A new directory in it.
    pub fn make_dir(&self, stem: &str) -> Result<PathBuf, Error> {
        let path = self.path(stem);
        fs::create_dir(&path).map_err(|cause| self.unusable(cause)).map(|()| path)
    }

    /// The error for a `cause` that lies in the scratch space.
    pub fn unusable(&self, cause: std::io::Error) -> Error {
        Error::Scratch { path: self.dir.clone(), cause }
    }

    /// Fails if the scratch space is all but full, in which case a volume's failure proves nothing.
    pub fn require_room(&self) -> Result<(), Error> {
        let room = rustix::fs::statvfs(&self.dir).map_err(|cause| self.unusable(cause.into()))?;
        let is_full = room.f_blocks > 0 && room.f_bfree.saturating_mul(room.f_frsize) < 32 << 20;
        if is_full { Err(self.unusable(std::io::ErrorKind::StorageFull.into())) } else { Ok(()) }
    }

    /// The namespace that this one was made from.
    pub(crate) fn outside(&self) -> String {
        shared_path(&self.outside)
    }

    pub(crate) fn attach(&self, file: &File, is_read_only: bool) -> Result<Device, Error> {
        let (device, id) = Device::attach(file.as_fd(), is_read_only).map_err(Error::Loop)?;
        (self.on_attach)(&id);
        Ok(device)
    }
}

impl Drop for Dock {
    /// A mount command that was killed can leave a mount of its own, which would keep the scratch space from being removed.
    fn drop(&mut self) {
        // brownout: allow(dropped-entries) a destructor has nobody to tell, and the mounts go with the namespace
        for entry in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            while unmount(entry.path(), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
        }
    }
}
