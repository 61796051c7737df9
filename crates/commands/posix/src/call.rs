//! Defines the calls that cases are made of.
//!
//! Each call is implemented in three places: `execute` makes it, `model` verifies its result, and
//! `c_source` writes it as C.

use std::fmt;
use std::sync::LazyLock;

use libc::{
    FALLOC_FL_COLLAPSE_RANGE, FALLOC_FL_INSERT_RANGE, FALLOC_FL_PUNCH_HOLE, FALLOC_FL_ZERO_RANGE,
    S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFREG, S_IFSOCK,
};
use serde::{Deserialize, Serialize};

use crate::feature::Feature;
use crate::identity::{MEMBER, STRANGER, TestUser};

/// The maximum number of files that a case can have open.
pub(crate) const FD_SLOTS: usize = 6;
/// The smallest page size of any architecture. Mappings use this machine's real page size instead.
pub(crate) const MIN_PAGE: u64 = 4096;
pub(crate) const PATH_MAX: usize = 4096;
pub(crate) const PATTERN_BYTES: usize = (1 << 20) + (1 << 16);
/// The device number of the nodes that cases create. The major number is reserved for local use,
/// and the nodes are never opened.
pub(crate) const TEST_DEVICE: (u32, u32) = (241, 300);
pub(crate) const ACCESS_ACL: &str = "system.posix_acl_access";
pub(crate) const DEFAULT_ACL: &str = "system.posix_acl_default";

/// The index of a slot that holds one of a case's file descriptors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FdSlot(pub(crate) usize);

/// The name of the slot's variable in C.
impl fmt::Display for FdSlot {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "f{}", self.0)
    }
}

/// The type of a file, as in `st_mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FileKind {
    #[default]
    File,
    Dir,
    Symlink,
    Fifo,
    Socket,
    Char,
    Block,
}

impl FileKind {
    pub(crate) const ALL: [Self; 7] =
        [Self::File, Self::Dir, Self::Symlink, Self::Fifo, Self::Socket, Self::Char, Self::Block];

    pub(crate) fn name(self) -> &'static str {
        ["file", "dir", "symlink", "fifo", "socket", "char", "block"][self as usize]
    }

    /// The `S_IF*` bits of this file type.
    pub(crate) fn mode_bits(self) -> u32 {
        [S_IFREG, S_IFDIR, S_IFLNK, S_IFIFO, S_IFSOCK, S_IFCHR, S_IFBLK][self as usize]
    }

    pub(crate) fn from_mode(mode: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.mode_bits() == mode & libc::S_IFMT)
    }

    pub(crate) fn is_device(self) -> bool {
        matches!(self, Self::Char | Self::Block)
    }
}

/// How a call refers to a file. Paths are relative to the case's directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FileRef {
    Path(String),
    /// A path whose final symlink is not followed, as in `lstat`.
    NoFollow(String),
    Fd(FdSlot),
}

/// Test data: a slice of one fixed pseudo-random pattern that contains no zero byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TestData {
    pub(crate) start: u16,
    pub(crate) len: u64,
}

impl TestData {
    pub(crate) fn bytes(self) -> &'static [u8] {
        static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
            // This must match the generator of `pattern()` in helpers.c. Every worker computes the
            // pattern at startup, so 32 steps are computed at once for speed.
            const LANES: usize = 32;
            let step = |state: &u32| Some(state.wrapping_mul(1_103_515_245).wrapping_add(12_345));
            let after = |state: u32, steps: usize| {
                std::iter::successors(Some(state), step).nth(steps).unwrap_or_default()
            };
            let increment = after(0, LANES);
            let mut states = std::array::from_fn(|lane| after(1, lane));
            let multiplier = after(1, LANES).wrapping_sub(increment);
            let mut bytes = vec![0; PATTERN_BYTES];
            for run in bytes.as_chunks_mut::<LANES>().0 {
                *run = states.map(|state: u32| 1 + ((state >> 16) as u16 % 255) as u8);
                states = states.map(|state| state.wrapping_mul(multiplier).wrapping_add(increment));
            }
            bytes
        });
        &PATTERN[self.start.into()..][..self.len as usize]
    }
}

/// The permission bits of six ACL entries: the owner, the named user `MEMBER`, the owning
/// group, the named group `STRANGER`, the mask, and others.
pub(crate) type Acl = [u32; 6];

/// The value of an extended attribute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum XattrValue {
    Data(TestData),
    Acl(Acl),
}

impl XattrValue {
    pub(crate) fn bytes(self) -> Vec<u8> {
        let acl = match self {
            Self::Data(data) => return data.bytes().to_vec(),
            Self::Acl(acl) => acl,
        };
        let tags = [1, 2, 4, 8, 16, 32];
        let ids = [u32::MAX, MEMBER, u32::MAX, STRANGER, u32::MAX, u32::MAX];
        let words = (0..acl.len()).flat_map(|entry| [tags[entry] | acl[entry] << 16, ids[entry]]);
        [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect()
    }
}

/// The atime or mtime argument of `utimensat`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum NewTime {
    Now,
    Omit,
    At(i64, i64),
}

/// The kind of file lock that a call takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FileLockApi {
    Flock,
    /// An open file description lock (`F_OFD_SETLK`).
    Ofd,
    /// A POSIX record lock (`F_SETLK`) taken by this process.
    Process,
    /// A POSIX record lock taken by a child process that exits immediately.
    Child,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum LockMode {
    Shared,
    Exclusive,
    Unlock,
}

/// The lock that a call asks for. A length of 0 locks to the end of the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LockArgs {
    pub(crate) kind: FileLockApi,
    pub(crate) mode: LockMode,
    pub(crate) at: u64,
    pub(crate) len: u64,
}

/// How a directory is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ListMode {
    /// Makes a single `getdents64` call.
    OneBatch,
    ToEnd,
    /// Reads to the end, and unlinks each entry as it is returned.
    Removing,
    /// Reads to the end. After the first entry of each batch, it seeks to the next entry's offset.
    Seeking,
}

/// The operation that several threads attempt at once in a `race/*` case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum RaceKind {
    Append,
    Create,
    Mkdir,
    Link,
    Symlink,
    Unlink,
    Rename,
    NoReplace,
    Replace,
}

/// One filesystem operation in a case. Most variants are a single system call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FsCall {
    /// Changes the user who makes the following calls.
    SetUser(TestUser),
    /// `umask`.
    Umask(u32),
    /// Waits until any new timestamp will be later than `after`, in nanoseconds since the epoch.
    WaitForClock { after: i128 },
    /// Marks the point at which the main process remounted the filesystem. It closes every file.
    Remount,
    /// `open`, which puts the descriptor in the slot `fd`.
    Open { fd: FdSlot, path: String, flags: i32, mode: u32 },
    /// `close`.
    Close(FdSlot),
    /// `mkdir`.
    Mkdir { path: String, mode: u32 },
    /// `mknod`. A device node gets the number [`TEST_DEVICE`].
    Mknod { path: String, kind: FileKind, mode: u32 },
    /// Binds a Unix socket to this path.
    Bind(String),
    /// `symlink`.
    Symlink { target: String, path: String },
    /// `linkat`. A descriptor is linked through `/proc/self/fd`.
    Link { from: FileRef, to: String },
    /// `unlink`.
    Unlink(String),
    /// `rmdir`.
    Rmdir(String),
    /// `renameat2`.
    Rename { from: String, to: String, flags: u32 },
    /// Creates or removes empty files named `prefix` plus a number of `width` digits. The numbers
    /// run from 0 to below `count`, in steps of `stride`.
    Bulk { prefix: String, count: usize, width: usize, stride: usize, removes: bool },
    /// `chmod` or `fchmod`.
    Chmod { target: FileRef, mode: u32 },
    /// `fchownat`. `None` leaves that id unchanged.
    Chown { target: FileRef, uid: Option<u32>, gid: Option<u32> },
    /// `utimensat`, with the atime and then the mtime.
    Utimes { target: FileRef, times: [NewTime; 2] },
    /// `access`.
    Access { path: String, mode: u32 },
    /// `stat`, `lstat` or `fstat`.
    Stat(FileRef),
    /// `statx` with `AT_STATX_FORCE_SYNC`.
    Statx(String),
    /// `statvfs` of the case's directory.
    Statfs,
    /// `readlink`.
    ReadLink(String),
    /// `truncate` or `ftruncate`.
    Truncate { target: FileRef, size: i64 },
    /// `write`, or `pwrite` if `at` is set. With several `iovecs` it is the vectored form.
    Write { fd: FdSlot, at: Option<u64>, data: TestData, iovecs: usize },
    /// `read`, or `pread` if `at` is set. With several `iovecs` it is the vectored form.
    Read { fd: FdSlot, at: Option<u64>, len: u64, iovecs: usize },
    /// Opens a file, reads from it and closes it.
    ReadFile { path: String, at: u64, len: u64 },
    /// `lseek`.
    Seek { fd: FdSlot, offset: i64, whence: i32 },
    /// Calls `fsync`, and then drops the file's pages from the page cache.
    Evict(FdSlot),
    /// `fdatasync`.
    Fdatasync(FdSlot),
    /// `fallocate`.
    Fallocate { fd: FdSlot, mode: i32, at: i64, len: i64 },
    /// `copy_file_range`.
    Copy { from: FdSlot, from_at: u64, to: FdSlot, to_at: u64, len: u64 },
    /// The `FICLONE` ioctl.
    Reflink { from: FdSlot, to: FdSlot },
    /// Maps a file. A case has one mapping at a time, and `Store` and `Load` use file offsets.
    Mmap { fd: FdSlot, at: u64, len: u64, shared: bool, writable: bool },
    /// Writes through the mapping.
    Store { at: u64, data: TestData },
    /// Reads through the mapping.
    Load { at: u64, len: u64 },
    /// Tests an address in the mapping, and fails with `EFAULT` if a load would raise `SIGBUS`.
    ProbePage { at: u64 },
    /// `msync` of the whole mapping.
    Msync,
    /// `munmap` of the whole mapping.
    Munmap,
    /// `setxattr`.
    SetXattr { target: FileRef, name: String, value: XattrValue, flags: u32 },
    /// `getxattr`. A `buf_len` of 0 asks for the size.
    GetXattr { target: FileRef, name: String, buf_len: usize },
    /// `listxattr`. A `buf_len` of 0 asks for the size.
    ListXattr { target: FileRef, buf_len: usize },
    /// `removexattr`.
    RemoveXattr { target: FileRef, name: String },
    /// Takes or releases a lock without blocking.
    Lock(FdSlot, LockArgs),
    /// Asks which lock would conflict with an exclusive lock on this descriptor (`F_OFD_GETLK`).
    TestLock { fd: FdSlot, at: u64, len: u64 },
    /// `getdents64` on `fd`, whose path is `dir`.
    List { fd: FdSlot, dir: String, buf_len: usize, mode: ListMode },
    /// Opens a directory, lists it and closes it.
    ListDir(String),
    /// Creates a file with this name in a new directory, returns the name that the listing shows,
    /// and removes both.
    NameRoundTrip(Vec<u8>),
    /// The `FS_IOC_FIEMAP` ioctl.
    Fiemap(FdSlot),
    /// Issues an ioctl that no filesystem implements.
    Ioctl(FdSlot),
    /// Returns the file's handle, from `name_to_handle_at`.
    GetHandle(String),
    /// Opens the most recent handle with `O_PATH`, and returns the result of `fstat`. Each bit set
    /// in `forged` first corrupts one 32-bit word of the handle.
    OpenHandle { forged: u32 },
    /// Copies `/bin/true` to this path.
    InstallProgram(String),
    /// Runs this program, and returns its exit status.
    Exec(String),
    /// Runs a race in a new directory named `race`, and returns the number of atomicity violations.
    Race(RaceKind),
}

impl FsCall {
    /// The optional feature that this call requires, if any.
    pub(crate) fn required_feature(&self) -> Option<Feature> {
        Some(match self {
            Self::SetUser(TestUser::Member | TestUser::Stranger) => Feature::OtherUsers,
            Self::Open { flags, .. } if flags & libc::O_TMPFILE == libc::O_TMPFILE => {
                Feature::Tmpfile
            }
            Self::Open { flags, .. } if flags & libc::O_DIRECT != 0 => Feature::Direct,
            Self::Mknod { kind: FileKind::Fifo, .. } => Feature::Fifos,
            Self::Mknod { kind: FileKind::Socket, .. } | Self::Bind(_) => Feature::Sockets,
            Self::Mknod { kind: FileKind::Char | FileKind::Block, .. } => Feature::Devices,
            Self::Symlink { .. } | Self::Race(RaceKind::Symlink) => Feature::Symlinks,
            Self::Link { .. } | Self::Race(RaceKind::Link) => Feature::HardLinks,
            Self::Rename { flags: libc::RENAME_NOREPLACE, .. }
            | Self::Race(RaceKind::NoReplace) => Feature::RenameNoreplace,
            Self::Rename { flags: libc::RENAME_EXCHANGE, .. } => Feature::RenameExchange,
            Self::Rename { flags: libc::RENAME_WHITEOUT, .. } => Feature::RenameWhiteout,
            Self::Chmod { .. } => Feature::Modes,
            Self::Chown { .. } => Feature::Owners,
            Self::Utimes { .. } => Feature::Times,
            Self::Fallocate { mode, .. } if mode & FALLOC_FL_PUNCH_HOLE != 0 => Feature::PunchHole,
            Self::Fallocate { mode, .. } if mode & FALLOC_FL_ZERO_RANGE != 0 => Feature::ZeroRange,
            Self::Fallocate { mode: FALLOC_FL_COLLAPSE_RANGE, .. } => Feature::CollapseRange,
            Self::Fallocate { mode: FALLOC_FL_INSERT_RANGE, .. } => Feature::InsertRange,
            Self::Fallocate { mode: libc::FALLOC_FL_UNSHARE_RANGE, .. } => Feature::UnshareRange,
            Self::Fallocate { mode: libc::FALLOC_FL_KEEP_SIZE, .. } => Feature::KeepSize,
            Self::Fallocate { .. } => Feature::Fallocate,
            Self::Copy { .. } => Feature::CopyRange,
            Self::Reflink { .. } => Feature::Reflink,
            Self::Mmap { .. } => Feature::Mmap,
            Self::SetXattr { name, .. }
            | Self::GetXattr { name, .. }
            | Self::RemoveXattr { name, .. } => match name.split('.').next() {
                Some("system") => Feature::Acls,
                Some("trusted") => Feature::TrustedXattrs,
                _ => Feature::Xattrs,
            },
            Self::Lock(_, lock) => match lock.kind {
                FileLockApi::Flock => Feature::Flock,
                FileLockApi::Ofd => Feature::OfdLocks,
                FileLockApi::Process | FileLockApi::Child => Feature::PosixLocks,
            },
            Self::TestLock { .. } => Feature::OfdLocks,
            Self::NameRoundTrip(_) => Feature::ByteNames,
            Self::Fiemap(_) => Feature::Fiemap,
            Self::GetHandle(_) | Self::OpenHandle { .. } => Feature::Handles,
            Self::Exec(_) => Feature::Exec,
            _ => return None,
        })
    }

    /// Whether this kind of call never changes a file.
    pub(crate) fn is_read_only(&self) -> bool {
        matches!(
            self,
            Self::SetUser(_)
                | Self::Umask(_)
                | Self::WaitForClock { .. }
                | Self::Access { .. }
                | Self::Stat(_)
                | Self::Statx(_)
                | Self::Statfs
                | Self::ReadLink(_)
                | Self::Read { .. }
                | Self::ReadFile { .. }
                | Self::Seek { .. }
                | Self::Load { .. }
                | Self::ProbePage { .. }
                | Self::GetXattr { .. }
                | Self::ListXattr { .. }
                | Self::Lock(..)
                | Self::TestLock { .. }
                | Self::ListDir(_)
                | Self::List { mode: ListMode::OneBatch | ListMode::ToEnd | ListMode::Seeking, .. }
        )
    }

    /// The paths that this call creates or removes if it succeeds.
    pub(crate) fn changed_paths(&self) -> Vec<&String> {
        match self {
            Self::Rename { from, to, .. } => vec![from, to],
            Self::Open { path, flags, .. } if flags & libc::O_CREAT != 0 => vec![path],
            Self::Mkdir { path, .. }
            | Self::Mknod { path, .. }
            | Self::Bind(path)
            | Self::Symlink { path, .. }
            | Self::Link { to: path, .. }
            | Self::Unlink(path)
            | Self::Rmdir(path) => vec![path],
            _ => Vec::new(),
        }
    }
}

/// The file names that an [`FsCall::Bulk`] creates or removes.
pub(crate) fn bulk_names(
    prefix: &str,
    count: usize,
    width: usize,
    stride: usize,
) -> impl Iterator<Item = String> {
    (0..count).step_by(stride).map(move |number| format!("{prefix}{number:0width$}"))
}
