//! Creates a crash test's scratch space: the data directory, and a directory for each runner.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use brownout_dirtree::{
    DirOwner, DirSnapshot, SnapshotError, TreeLocation, snapshot, snapshot_location,
};
use brownout_process::ScratchDir;
use brownout_sys::ByteSpool;

use crate::{Error, Result};

const DATA_DIR: &str = "data";
/// With less free space than this, a command's failure may be caused by the full disk.
const MIN_FREE_BYTES: u64 = 128 << 10;

/// A crash test's scratch directory, which contains the data directory. Removed when dropped.
pub(crate) struct CrashWorkspace {
    scratch: ScratchDir,
    data_dir: PathBuf,
}

impl CrashWorkspace {
    pub(crate) fn new(parent: Option<&Path>) -> Result<Self> {
        let parent = parent.map_or_else(std::env::temp_dir, Path::to_owned);
        ScratchDir::new(&parent)
            .and_then(Self::within)
            .map_err(|cause| Error::Scratch { path: parent, cause })
    }

    /// Recreates the workspace whose data directory was `data`, for a recording that may contain
    /// that path.
    pub(crate) fn recreate(data: &Path) -> Result<Self> {
        let scratch = ScratchDir::recreate(data.parent().unwrap_or(data));
        scratch
            .and_then(Self::within)
            .map_err(|cause| Error::RecordedPath { path: data.to_owned(), cause })
    }

    fn within(scratch: ScratchDir) -> io::Result<Self> {
        let data = scratch.path().join(DATA_DIR);
        fs::create_dir(&data)?;
        // A `chattr +S` or `+D` flag inherited from the parent would hide every missing sync.
        brownout_dirtree::set_sync_flags(&data, Default::default())?;
        Ok(Self { scratch, data_dir: data })
    }

    /// The scratch directory itself.
    pub(crate) fn root(&self) -> &Path {
        self.scratch.path()
    }

    /// The data directory, where the workload runs and where every check finds its crash state.
    pub(crate) fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// Creates a runner's private directory and the data tree inside it, and returns both paths.
    pub(crate) fn create_runner_dir(&self, runner: usize) -> Result<(PathBuf, PathBuf)> {
        let dir = self.scratch.path().join(format!("worker-{runner}"));
        let tree = dir.join(DATA_DIR);
        // A command that switches to another user must still be able to read $BROWNOUT_ACKS.
        let open = || fs::set_permissions(&dir, fs::Permissions::from_mode(0o711));
        fs::create_dir_all(&tree)
            .and_then(|()| open())
            .map_err(|cause| self.scratch_error(cause))?;
        Ok((dir, tree))
    }

    /// Creates a spool file in the scratch directory, for data too large to keep in memory.
    pub(crate) fn spool(&self) -> ByteSpool {
        ByteSpool::new(self.scratch.path())
    }

    /// Reads `dir`, which is scratch space, into a tree.
    pub(crate) fn snapshot(&self, dir: &Path) -> Result<DirSnapshot, SnapshotError> {
        snapshot(dir, DirOwner::Brownout, &mut self.spool())
    }

    /// Reads the directories of `location`, which are scratch space, into one tree.
    pub(crate) fn snapshot_all(
        &self,
        location: &TreeLocation,
    ) -> Result<DirSnapshot, SnapshotError> {
        snapshot_location(location, &mut self.spool())
    }

    pub(crate) fn scratch_error(&self, cause: io::Error) -> Error {
        Error::Scratch { path: self.scratch.path().to_owned(), cause }
    }

    /// Fails if the disk is full. Call this before reporting a command's failure as a finding.
    pub(crate) fn require_free_space(&self) -> Result<()> {
        let is_full = brownout_sys::is_nearly_full(self.root(), MIN_FREE_BYTES)
            .map_err(|cause| self.scratch_error(cause))?;
        if is_full { Err(Error::ScratchFull(self.scratch.path().to_owned())) } else { Ok(()) }
    }
}
