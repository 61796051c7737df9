//! Queries about this machine and this process, and lookup of programs on `PATH`.

use std::ffi::OsStr;
use std::io;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Access, access};

/// The argument that brownout adds to the command line of every guest kernel that it boots.
pub const GUEST_KERNEL_ARG: &str = "brownout.guest=1";

/// The file that holds a random id, which changes each time the kernel boots.
pub const BOOT_ID_FILE: &str = "/proc/sys/kernel/random/boot_id";

/// Whether this process is running in a disposable guest that brownout booted.
pub fn is_guest() -> bool {
    std::fs::read_to_string("/proc/cmdline")
        // brownout: allow(error-as-fact) assuming that this is a real host is the safe default
        .is_ok_and(|line| line.split_whitespace().any(|word| word == GUEST_KERNEL_ARG))
}

/// Whether the effective user is root.
pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The memory page size in bytes. On aarch64 it can be 4, 16 or 64 KiB.
pub fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}

/// The running kernel's release, as `uname -r` prints it.
pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// The free space of a filesystem. A resource that has no fixed total, as on some FUSE
/// filesystems, is reported as `u64::MAX`.
#[derive(Clone, Copy, Debug)]
pub struct FreeSpace {
    /// The free bytes, including those that are reserved for root.
    pub bytes: u64,
    /// The free bytes that any user may fill.
    pub unreserved_bytes: u64,
    /// The number of free inodes.
    pub inodes: u64,
}

/// The free space of the filesystem that holds `path`.
pub fn free_space(path: impl AsRef<Path>) -> io::Result<FreeSpace> {
    let stats = rustix::fs::statvfs(path.as_ref())?;
    let bytes = |blocks: u64| {
        if stats.f_blocks == 0 { u64::MAX } else { blocks.saturating_mul(stats.f_frsize) }
    };
    let inodes = if stats.f_files == 0 { u64::MAX } else { stats.f_ffree };
    Ok(FreeSpace { bytes: bytes(stats.f_bfree), unreserved_bytes: bytes(stats.f_bavail), inodes })
}

/// Whether the filesystem that holds `path` has no free inode, or fewer than `min_bytes` that this
/// user may fill.
pub fn is_nearly_full(path: &Path, min_bytes: u64) -> io::Result<bool> {
    let space = free_space(path)?;
    let free = if is_root() { space.bytes } else { space.unreserved_bytes };
    Ok(free < min_bytes || space.inodes == 0)
}

/// Whether `path` is relative and has no `..`. Symlinks are not examined.
pub fn is_plain_relative(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// Turns a "file not found" error into `None`, and passes every other error on.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    use io::ErrorKind::{NotADirectory, NotFound};
    match result {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
        result => result.map(Some),
    }
}

/// Finds the executable that `program` refers to when run from `cwd`, searching `PATH` as a shell
/// does.
pub fn find_program(program: &OsStr, cwd: &Path) -> Option<PathBuf> {
    // brownout: allow(error-as-fact, exists) a shell also skips paths that it cannot access
    let runnable = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(cwd.join(program)).filter(runnable);
    }
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|dir| cwd.join(dir).join(program))
        .find(runnable)
}
