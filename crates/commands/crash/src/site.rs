//! A run's scratch space: the data directory, and room for the workers' own trees.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use brownout_process::Scratch;
use brownout_sys::Spool;

use crate::Error;

const DATA: &str = "data";
/// With less free than this, a command that fails may have failed for want of space.
const LEAST_FREE_BYTES: u64 = 128 << 10;

pub(crate) struct Site {
    scratch: Scratch,
    data: PathBuf,
}

impl Site {
    pub(crate) fn new(parent: Option<&Path>) -> Result<Self, Error> {
        let parent = parent.map_or_else(std::env::temp_dir, Path::to_owned);
        Scratch::new(&parent)
            .and_then(Self::within)
            .map_err(|cause| Error::Scratch { path: parent, cause })
    }

    /// The site whose data directory was `data`, for a recording that may hold that path.
    pub(crate) fn again(data: &Path) -> Result<Self, Error> {
        let scratch = Scratch::again(data.parent().unwrap_or(data));
        scratch
            .and_then(Self::within)
            .map_err(|cause| Error::RecordedPath { path: data.to_owned(), cause })
    }

    fn within(scratch: Scratch) -> io::Result<Self> {
        let data = scratch.path().join(DATA);
        fs::create_dir(&data)?;
        // Inherited from the scratch space, `chattr +S` or `+D` would hide every missing sync.
        brownout_dirtree::set_sync_flags(&data, Default::default())?;
        Ok(Self { scratch, data })
    }

    /// The scratch directory itself.
    pub(crate) fn root(&self) -> &Path {
        self.scratch.path()
    }

    /// Where the workload runs, and where every check finds its state.
    pub(crate) fn data(&self) -> &Path {
        &self.data
    }

    /// Makes a directory for one worker, and in it one for that worker's tree.
    pub(crate) fn room(&self, worker: usize) -> Result<(PathBuf, PathBuf), Error> {
        let room = self.scratch.path().join(format!("worker-{worker}"));
        let tree = room.join(DATA);
        // A command that drops to another user must still reach its acknowledgements.
        let open = || fs::set_permissions(&room, fs::Permissions::from_mode(0o711));
        fs::create_dir_all(&tree).and_then(|()| open()).map_err(|cause| self.unusable(cause))?;
        Ok((room, tree))
    }

    /// A place for bytes that are too many for memory.
    pub(crate) fn spool(&self) -> Spool {
        Spool::new(self.scratch.path())
    }

    pub(crate) fn unusable(&self, cause: io::Error) -> Error {
        Error::Scratch { path: self.scratch.path().to_owned(), cause }
    }

    /// Fails if the disk is full. Asked before a command's failure is believed.
    pub(crate) fn require_room(&self) -> Result<(), Error> {
        let disk = rustix::fs::statvfs(self.scratch.path())
            .map_err(|cause| self.unusable(cause.into()))?;
        let free = if brownout_sys::is_root() { disk.f_bfree } else { disk.f_bavail };
        // A filesystem with no fixed number of blocks or inodes reports none at all.
        let full = (disk.f_blocks > 0 && free.saturating_mul(disk.f_frsize) < LEAST_FREE_BYTES)
            || (disk.f_files > 0 && disk.f_ffree == 0);
        if full { Err(Error::ScratchFull(self.scratch.path().to_owned())) } else { Ok(()) }
    }
}
