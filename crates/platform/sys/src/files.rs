//! Safe wrappers for the file system calls that `std` and `rustix` do not cover.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// An ioctl number that no Linux driver or filesystem uses. It encodes no argument size.
pub const UNASSIGNED_IOCTL: u32 = 0xe77f;
const FIFREEZE: u32 = 0xc004_5877;
const FITHAW: u32 = 0xc004_5878;
const FS_IOC_FIEMAP: u32 = 0xc020_660b;
const FIEMAP_FLAG_SYNC: u32 = 1;
const MAX_EXTENTS: usize = 256;
const MAX_HANDLE_BYTES: usize = 128;

/// Converts the negative result of a libc call into its `errno`.
pub(crate) fn check_errno<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Issues the ioctl `request` with a null argument.
pub(crate) fn plain_ioctl(fd: BorrowedFd<'_>, request: u32) -> io::Result<libc::c_int> {
    // SAFETY: the argument is null, so no handler can reach this process's memory.
    check_errno(unsafe { libc::ioctl(fd.as_raw_fd(), request as _, 0) })
}

/// Closes `fd` and returns any error from `close(2)`, which dropping it would ignore.
pub fn close(fd: OwnedFd) -> io::Result<()> {
    // SAFETY: `fd` was owned, and ownership passes to the call.
    check_errno(unsafe { libc::close(fd.into_raw_fd()) }).map(drop)
}

/// `truncate(2)`.
pub fn truncate(path: &str, size: i64) -> io::Result<()> {
    let path = CString::new(path)?;
    // SAFETY: the string outlives the call.
    check_errno(unsafe { libc::truncate(path.as_ptr(), size) }).map(drop)
}

/// Calls `sync_file_range`, which starts or waits for writeback and makes nothing durable.
pub fn sync_file_range(fd: BorrowedFd<'_>, offset: u64, len: u64, flags: u32) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::sync_file_range(fd.as_raw_fd(), offset as i64, len as i64, flags) };
    check_errno(result).map(drop)
}

/// Freezes the filesystem that contains `fd`, with `FIFREEZE`.
pub fn freeze(fd: BorrowedFd<'_>) -> io::Result<()> {
    plain_ioctl(fd, FIFREEZE).map(drop)
}

/// Thaws the frozen filesystem that contains `fd`, with `FITHAW`.
pub fn thaw(fd: BorrowedFd<'_>) -> io::Result<()> {
    plain_ioctl(fd, FITHAW).map(drop)
}

/// Issues [`UNASSIGNED_IOCTL`] on `fd`, to see how a filesystem rejects an unknown ioctl.
pub fn unassigned_ioctl(fd: BorrowedFd<'_>) -> io::Result<()> {
    plain_ioctl(fd, UNASSIGNED_IOCTL).map(drop)
}

/// One extent of a file, laid out as `struct fiemap_extent`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct FileExtent {
    /// The extent's byte offset in the file.
    pub logical: u64,
    /// The extent's byte offset on the disk.
    pub physical: u64,
    /// The extent's length in bytes.
    pub len: u64,
    reserved: [u64; 2],
    /// The extent's `FIEMAP_EXTENT_*` flags.
    pub flags: u32,
    more_reserved: [u32; 3],
}

/// The parts of `range` that are not holes, according to `SEEK_DATA` and `SEEK_HOLE`.
pub fn data_ranges(file: &File, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    let (mut parts, mut at) = (Vec::new(), range.start);
    while at < range.end {
        let start = match seek(file, SeekFrom::Data(at)) {
            Ok(start) if start < range.end => start.max(at),
            Ok(_) | Err(Errno::NXIO) => break,
            Err(errno) => return Err(errno.into()),
        };
        // Advance even if a faulty filesystem reports a hole where it has just reported data.
        at = seek(file, SeekFrom::Hole(start))?.clamp(start + 1, range.end);
        parts.push(start..at);
    }
    Ok(parts)
}

/// Syncs a file and returns its first extents, up to 256.
pub fn extents(fd: BorrowedFd<'_>) -> io::Result<Vec<FileExtent>> {
    extents_from(fd, 0)
}

/// Syncs a file and returns up to 256 extents, starting with the first that ends after `offset`.
pub fn extents_from(fd: BorrowedFd<'_>, offset: u64) -> io::Result<Vec<FileExtent>> {
    #[repr(C)]
    struct Fiemap {
        range: [u64; 2],
        flags: u32,
        mapped: u32,
        capacity: [u32; 2],
        extents: [FileExtent; MAX_EXTENTS],
    }
    let mut request = Fiemap {
        range: [offset, u64::MAX - offset],
        flags: FIEMAP_FLAG_SYNC,
        mapped: 0,
        capacity: [MAX_EXTENTS as u32, 0],
        extents: [FileExtent::default(); MAX_EXTENTS],
    };
    // SAFETY: `request` is laid out as `struct fiemap`, with room for as many extents as it
    // declares.
    check_errno(unsafe { libc::ioctl(fd.as_raw_fd(), FS_IOC_FIEMAP as _, &raw mut request) })?;
    Ok(request.extents.into_iter().take(request.mapped as usize).collect())
}

/// A persistent reference to a file, from `name_to_handle_at(2)`.
#[derive(Clone, Debug)]
pub struct FileHandle {
    kind: libc::c_int,
    /// The opaque handle, which only the filesystem can interpret.
    pub bytes: Vec<u8>,
}

/// `struct file_handle`, with room for the longest possible handle.
#[repr(C)]
struct RawFileHandle {
    len: libc::c_uint,
    kind: libc::c_int,
    bytes: [u8; MAX_HANDLE_BYTES],
}

impl FileHandle {
    /// Returns the handle of the file at `path`.
    pub fn of_path(path: &str) -> io::Result<Self> {
        let (path, mut mount) = (CString::new(path)?, 0 as libc::c_int);
        let mut raw =
            RawFileHandle { len: MAX_HANDLE_BYTES as u32, kind: 0, bytes: [0; MAX_HANDLE_BYTES] };
        // SAFETY: all three pointers outlive the call, and `raw` has the capacity that it declares.
        check_errno(unsafe {
            libc::syscall(
                libc::SYS_name_to_handle_at,
                libc::AT_FDCWD,
                path.as_ptr(),
                &raw mut raw,
                &raw mut mount,
                0,
            )
        } as libc::c_int)?;
        Ok(Self { kind: raw.kind, bytes: raw.bytes.into_iter().take(raw.len as usize).collect() })
    }

    /// Opens the handle on the filesystem of the working directory. It uses `O_PATH`, so the file
    /// is neither read nor changed.
    pub fn open_path(&self) -> io::Result<OwnedFd> {
        let len = self.bytes.len().min(MAX_HANDLE_BYTES);
        let mut raw =
            RawFileHandle { len: len as u32, kind: self.kind, bytes: [0; MAX_HANDLE_BYTES] };
        raw.bytes[..len].copy_from_slice(&self.bytes[..len]);
        // SAFETY: `raw` outlives the call and holds as many bytes as it declares. The returned
        // descriptor is new, so nothing else owns it.
        unsafe {
            let fd = libc::syscall(
                libc::SYS_open_by_handle_at,
                libc::AT_FDCWD,
                &raw const raw,
                libc::O_PATH | libc::O_CLOEXEC,
            );
            Ok(OwnedFd::from_raw_fd(check_errno(fd as libc::c_int)?))
        }
    }
}

/// An `fcntl(2)` lock on a byte range. None of its methods blocks.
#[derive(Clone, Copy)]
pub struct RecordLock(libc::flock);

impl RecordLock {
    /// Describes a lock on `len` bytes at `offset`. `kind` is `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub fn new(kind: libc::c_int, offset: u64, len: u64) -> Self {
        Self(libc::flock {
            l_type: kind as libc::c_short,
            l_whence: 0,
            l_start: offset.cast_signed(),
            l_len: len.cast_signed(),
            l_pid: 0,
        })
    }

    fn fcntl(mut self, fd: BorrowedFd<'_>, command: libc::c_int) -> io::Result<libc::flock> {
        // SAFETY: each command that is used here takes a pointer to one `flock`.
        check_errno(unsafe { libc::fcntl(fd.as_raw_fd(), command, &raw mut self.0) })?;
        Ok(self.0)
    }

    /// Sets the lock for the open file description, with `F_OFD_SETLK`.
    pub fn set_ofd(self, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.fcntl(fd, libc::F_OFD_SETLK).map(drop)
    }

    /// Sets the lock for this process, with `F_SETLK`.
    pub fn set_for_process(self, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.fcntl(fd, libc::F_SETLK).map(drop)
    }

    /// Tries to set the lock in a forked child, which then exits. Returns the child's result.
    pub fn set_in_child(self, fd: BorrowedFd<'_>) -> io::Result<()> {
        let mut status = 0;
        // SAFETY: the child makes one system call and exits, without allocating or taking a mutex.
        // The parent waits for that child only.
        unsafe {
            let child = check_errno(libc::fork())?;
            if child == 0 {
                let errno = self.set_for_process(fd).err().and_then(|error| error.raw_os_error());
                libc::_exit(errno.unwrap_or(0));
            }
            check_errno(libc::waitpid(child, &raw mut status, 0))?;
        }
        match (libc::WIFEXITED(status), libc::WEXITSTATUS(status)) {
            (true, 0) => Ok(()),
            (true, errno) => Err(io::Error::from_raw_os_error(errno)),
            (false, _) => Err(io::Error::from_raw_os_error(libc::EINTR)),
        }
    }

    /// Returns the start and length of an existing lock that conflicts with this lock, if any.
    pub fn conflicting_range(self, fd: BorrowedFd<'_>) -> io::Result<Option<(u64, u64)>> {
        let conflict = self.fcntl(fd, libc::F_OFD_GETLK)?;
        Ok((i32::from(conflict.l_type) != libc::F_UNLCK)
            .then_some((conflict.l_start.cast_unsigned(), conflict.l_len.cast_unsigned())))
    }
}
