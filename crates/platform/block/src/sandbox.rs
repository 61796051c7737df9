//! The private mount namespace and scratch directory in which a run mounts its volumes.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use brownout_process::ScratchDir;
use brownout_sys::{BlockDevice, LoopDeviceId};
use rustix::mount::{UnmountFlags, unmount};

use crate::Error;

/// A private mount namespace with a scratch directory. When its last process exits, the kernel
/// removes its mounts, which detaches their loop devices.
pub struct MountSandbox {
    dir: PathBuf,
    parent_namespace: File,
    next_id: AtomicU32,
    on_attach: Box<dyn Fn(&LoopDeviceId) + Send + Sync>,
}

/// Returns a `/proc` path through which another process can open `file`.
pub fn shared_path(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

/// Creates a scratch directory for a [`MountSandbox`], under `parent`.
pub fn create_scratch(parent: &Path) -> Result<ScratchDir, Error> {
    ScratchDir::new(parent).map_err(|cause| Error::Scratch { path: parent.to_owned(), cause })
}

impl MountSandbox {
    /// Moves this thread into a new mount namespace that uses the scratch directory `dir`.
    /// `on_attach` is called for each loop device that is attached. Needs root.
    pub fn enter(
        dir: &Path,
        on_attach: impl Fn(&LoopDeviceId) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        if !brownout_sys::is_root() {
            return Err(Error::NotRoot);
        }
        let parent_namespace = brownout_sys::unshare_mounts().map_err(Error::Namespace)?;
        let on_attach = Box::new(on_attach);
        Ok(Self { dir: dir.to_owned(), parent_namespace, next_id: AtomicU32::new(0), on_attach })
    }

    /// The sandbox's scratch directory.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Returns an unused path in the scratch directory, whose name starts with `stem`.
    pub fn unique_path(&self, stem: &str) -> PathBuf {
        self.dir.join(format!("{stem}-{}", self.next_id.fetch_add(1, Ordering::Relaxed)))
    }

    /// Creates a new subdirectory of the scratch directory, whose name starts with `stem`.
    pub fn make_dir(&self, stem: &str) -> Result<PathBuf, Error> {
        let path = self.unique_path(stem);
        fs::create_dir(&path).map_err(|cause| self.scratch_error(cause)).map(|()| path)
    }

    /// Wraps an I/O error that happened in the scratch directory.
    pub fn scratch_error(&self, cause: std::io::Error) -> Error {
        Error::Scratch { path: self.dir.clone(), cause }
    }

    /// Fails if the scratch space has under 32 MiB free, or no free inode. A volume may then fail
    /// for lack of space, which says nothing about the filesystem under test.
    pub fn require_free_space(&self) -> Result<(), Error> {
        match brownout_sys::is_nearly_full(&self.dir, 32 << 20) {
            Ok(false) => Ok(()),
            Ok(true) => Err(self.scratch_error(std::io::ErrorKind::StorageFull.into())),
            Err(cause) => Err(self.scratch_error(cause)),
        }
    }

    /// A path to the mount namespace that this sandbox was created from.
    pub(crate) fn parent_namespace(&self) -> String {
        shared_path(&self.parent_namespace)
    }

    pub(crate) fn attach_loop(&self, file: &File, read_only: bool) -> Result<BlockDevice, Error> {
        let (device, id) =
            BlockDevice::attach_loop(file.as_fd(), read_only).map_err(Error::Loop)?;
        (self.on_attach)(&id);
        Ok(device)
    }
}

impl Drop for MountSandbox {
    /// Unmounts anything that a killed mount command left, so that the scratch directory can be
    /// removed.
    fn drop(&mut self) {
        // brownout: allow(dropped-entries) drop cannot report errors, and mounts end with the
        // namespace
        for entry in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            while unmount(entry.path(), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
        }
    }
}
