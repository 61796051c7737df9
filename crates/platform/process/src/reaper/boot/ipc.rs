//! Discards the System V objects and POSIX message queues of a reaper's commands.

use std::path::{Path, PathBuf};
use std::{fs, io};

use brownout_sys::if_present;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

/// The tables of the reader's System V objects. Each has one line of headings.
const SYSTEM_V_TABLES: [&str; 3] = ["/proc/sysvipc/shm", "/proc/sysvipc/sem", "/proc/sysvipc/msg"];
const USUAL_QUEUE_DIR: &str = "/dev/mqueue";

/// This process's private IPC namespace. Objects are never removed one by one: the kernel frees
/// them with their namespace, so the host's objects are out of reach.
pub(super) struct IpcNamespace {
    /// Where the namespace's message queues are mounted. `None` if the kernel has no such queues.
    queue_dir: Option<PathBuf>,
}

impl IpcNamespace {
    /// Mounts the message queues over the host's, or at `fallback` if the host has no such mount.
    pub(super) fn new(fallback: &Path) -> io::Result<Self> {
        let dir = if fs::exists(USUAL_QUEUE_DIR)? { USUAL_QUEUE_DIR.as_ref() } else { fallback };
        fs::create_dir_all(dir)?;
        match mount_queues(dir) {
            Ok(()) => Ok(Self { queue_dir: Some(dir.to_owned()) }),
            Err(Errno::NODEV) => Ok(Self { queue_dir: None }),
            Err(error) => Err(error.into()),
        }
    }

    /// Whether the namespace holds any object.
    pub(super) fn is_used(&self) -> io::Result<bool> {
        for path in SYSTEM_V_TABLES {
            if if_present(fs::read_to_string(path))?.is_some_and(|table| table.lines().count() > 1)
            {
                return Ok(true);
            }
        }
        match &self.queue_dir {
            Some(dir) => Ok(fs::read_dir(dir)?.next().is_some()),
            None => Ok(false),
        }
    }

    /// Moves this process into an empty IPC namespace.
    pub(super) fn replace(&self) -> io::Result<()> {
        brownout_sys::unshare_ipc()?;
        if let Some(dir) = &self.queue_dir {
            unmount(dir, UnmountFlags::DETACH)?;
            mount_queues(dir)?;
        }
        Ok(())
    }
}

fn mount_queues(dir: &Path) -> Result<(), Errno> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("mqueue", dir, "mqueue", flags, None)
}
