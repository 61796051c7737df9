//! The calls on files that have no safe wrapper elsewhere.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};

/// A request of no size that Linux has given to no driver and no filesystem.
pub const UNASSIGNED_IOCTL: u32 = 0xe77f;
const FS_IOC_FIEMAP: u32 = 0xc020_660b;
const MOST_EXTENTS: usize = 256;
const MOST_HANDLE_BYTES: usize = 128;

pub(crate) fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Closes `fd`, and says if that fails.
pub fn close(fd: OwnedFd) -> io::Result<()> {
    // SAFETY: the descriptor was ours alone, and is given up.
    checked(unsafe { libc::close(fd.into_raw_fd()) }).map(drop)
}

/// `truncate(2)`.
pub fn truncate(path: &str, size: i64) -> io::Result<()> {
    let path = CString::new(path)?;
    // SAFETY: the string outlives the call.
    checked(unsafe { libc::truncate(path.as_ptr(), size) }).map(drop)
}

/// Freezes the filesystem that `fd` is on.
pub fn freeze(fd: BorrowedFd<'_>) -> io::Result<()> {
    const FIFREEZE: u32 = 0xc004_5877;
    // SAFETY: the request does not use its argument.
    checked(unsafe { libc::ioctl(fd.as_raw_fd(), FIFREEZE as _, 0) }).map(drop)
}

/// Undoes [`freeze`].
pub fn thaw(fd: BorrowedFd<'_>) -> io::Result<()> {
    const FITHAW: u32 = 0xc004_5878;
    // SAFETY: the request does not use its argument.
    checked(unsafe { libc::ioctl(fd.as_raw_fd(), FITHAW as _, 0) }).map(drop)
}

/// Makes the request [`UNASSIGNED_IOCTL`].
pub fn unassigned_ioctl(fd: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the argument is null, so whatever answers can reach none of our memory.
    checked(unsafe { libc::ioctl(fd.as_raw_fd(), UNASSIGNED_IOCTL as _, 0) }).map(drop)
}

/// One extent of a file, as `struct fiemap_extent`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Extent {
    /// Its offset in the file.
    pub at: u64,
    /// Its offset on the disk.
    pub physical: u64,
    /// Its length.
    pub len: u64,
    reserved: [u64; 2],
    /// Its `FIEMAP_EXTENT_` flags.
    pub flags: u32,
    more_reserved: [u32; 3],
}

/// The first extents of a file, once it has been synced.
pub fn extents(fd: BorrowedFd<'_>) -> io::Result<Vec<Extent>> {
    extents_from(fd, 0)
}

/// The first of those that end after `offset`.
pub fn extents_from(fd: BorrowedFd<'_>, offset: u64) -> io::Result<Vec<Extent>> {
    #[repr(C)]
    struct Request {
        range: [u64; 2],
        flags: u32,
        mapped: u32,
        room: [u32; 2],
        extents: [Extent; MOST_EXTENTS],
    }
    let mut request = Request {
        range: [offset, u64::MAX - offset],
        flags: 1,
        mapped: 0,
        room: [MOST_EXTENTS as u32, 0],
        extents: [Extent::default(); MOST_EXTENTS],
    };
    // SAFETY: it is laid out as `struct fiemap`, with room for as many extents as it says.
    checked(unsafe { libc::ioctl(fd.as_raw_fd(), FS_IOC_FIEMAP as _, &raw mut request) })?;
    Ok(request.extents.into_iter().take(request.mapped as usize).collect())
}

/// What `name_to_handle_at(2)` gives.
#[derive(Clone, Debug)]
pub struct FileHandle {
    kind: libc::c_int,
    /// They mean something only to the filesystem.
    pub bytes: Vec<u8>,
}

/// `struct file_handle`, with room for the longest.
#[repr(C)]
struct RawHandle {
    len: libc::c_uint,
    kind: libc::c_int,
    bytes: [u8; MOST_HANDLE_BYTES],
}

impl FileHandle {
    /// That of `path`.
    pub fn of(path: &str) -> io::Result<Self> {
        let (path, mut mount) = (CString::new(path)?, 0 as libc::c_int);
        let mut raw =
            RawHandle { len: MOST_HANDLE_BYTES as u32, kind: 0, bytes: [0; MOST_HANDLE_BYTES] };
        // SAFETY: all three pointers outlive the call, and the handle has the room that it says.
        checked(unsafe {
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

    /// Opens it with `O_PATH`, which reads and changes nothing, on the filesystem of the working directory.
    pub fn open_path(&self) -> io::Result<OwnedFd> {
        let mut raw = RawHandle {
            len: self.bytes.len().min(MOST_HANDLE_BYTES) as u32,
            kind: self.kind,
            bytes: [0; MOST_HANDLE_BYTES],
        };
        raw.bytes.iter_mut().zip(&self.bytes).for_each(|(to, from)| *to = *from);
        // SAFETY: the handle outlives the call and is no longer than it says. A descriptor that it returns is new.
        unsafe {
            let fd = libc::syscall(
                libc::SYS_open_by_handle_at,
                libc::AT_FDCWD,
                &raw const raw,
                libc::O_PATH | libc::O_CLOEXEC,
            );
            Ok(OwnedFd::from_raw_fd(checked(fd as libc::c_int)?))
        }
    }
}

/// A lock on a range of bytes, for `fcntl(2)`. None of its calls waits.
#[derive(Clone, Copy)]
pub struct RecordLock(libc::flock);

impl RecordLock {
    /// One of `kind`, which is `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub fn new(kind: libc::c_int, at: u64, len: u64) -> Self {
        Self(libc::flock {
            l_type: kind as libc::c_short,
            l_whence: 0,
            l_start: at.cast_signed(),
            l_len: len.cast_signed(),
            l_pid: 0,
        })
    }

    fn request(mut self, fd: BorrowedFd<'_>, command: libc::c_int) -> io::Result<libc::flock> {
        // SAFETY: each command that is used here takes a pointer to one `flock`.
        checked(unsafe { libc::fcntl(fd.as_raw_fd(), command, &raw mut self.0) }).map(|_| self.0)
    }

    /// Takes it for the open file.
    pub fn set_for_file(self, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.request(fd, libc::F_OFD_SETLK).map(drop)
    }

    /// Takes it for this process.
    pub fn set_for_process(self, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.request(fd, libc::F_SETLK).map(drop)
    }

    /// Takes it for a child, which then exits.
    pub fn set_in_child(self, fd: BorrowedFd<'_>) -> io::Result<()> {
        let mut status = 0;
        // SAFETY: the child makes one system call and exits, with no allocation and no lock. The parent waits for that child alone.
        unsafe {
            let child = checked(libc::fork())?;
            if child == 0 {
                libc::_exit(
                    self.set_for_process(fd)
                        .err()
                        .and_then(|error| error.raw_os_error())
                        .unwrap_or(0),
                );
            }
            checked(libc::waitpid(child, &raw mut status, 0))?;
        }
        match (libc::WIFEXITED(status), libc::WEXITSTATUS(status)) {
            (true, 0) => Ok(()),
            (exited, errno) => {
                Err(io::Error::from_raw_os_error(if exited { errno } else { libc::EINTR }))
            }
        }
    }

    /// The start and the length of a lock that would keep the open file from having it.
    pub fn blocker(self, fd: BorrowedFd<'_>) -> io::Result<Option<(u64, u64)>> {
        let found = self.request(fd, libc::F_OFD_GETLK)?;
        Ok((i32::from(found.l_type) != libc::F_UNLCK)
            .then_some((found.l_start.cast_unsigned(), found.l_len.cast_unsigned())))
    }
}
