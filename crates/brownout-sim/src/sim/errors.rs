//! Errors, by Linux's names.

use std::io::{self, ErrorKind};

/// An error's number on Linux, and its kind elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Errno(i32, ErrorKind);

pub(super) const EPERM: Errno = Errno(1, ErrorKind::PermissionDenied);
pub(super) const ENOENT: Errno = Errno(2, ErrorKind::NotFound);
pub(super) const EINTR: Errno = Errno(4, ErrorKind::Interrupted);
pub(super) const EIO: Errno = Errno(5, ErrorKind::Other);
pub(super) const EBADF: Errno = Errno(9, ErrorKind::Other);
pub(super) const ENOMEM: Errno = Errno(12, ErrorKind::OutOfMemory);
pub(super) const EACCES: Errno = Errno(13, ErrorKind::PermissionDenied);
pub(super) const EBUSY: Errno = Errno(16, ErrorKind::ResourceBusy);
pub(super) const EEXIST: Errno = Errno(17, ErrorKind::AlreadyExists);
pub(super) const ENOTDIR: Errno = Errno(20, ErrorKind::NotADirectory);
pub(super) const EISDIR: Errno = Errno(21, ErrorKind::IsADirectory);
pub(super) const EINVAL: Errno = Errno(22, ErrorKind::InvalidInput);
pub(super) const EFBIG: Errno = Errno(27, ErrorKind::FileTooLarge);
pub(super) const ENOSPC: Errno = Errno(28, ErrorKind::StorageFull);
pub(super) const ENAMETOOLONG: Errno = Errno(36, ErrorKind::InvalidFilename);
pub(super) const ENOTEMPTY: Errno = Errno(39, ErrorKind::DirectoryNotEmpty);
pub(super) const ELOOP: Errno = Errno(40, ErrorKind::Other);
pub(super) const EDQUOT: Errno = Errno(122, ErrorKind::QuotaExceeded);

impl From<Errno> for io::Error {
    fn from(Errno(number, kind): Errno) -> Self {
        // Linux numbers some errors otherwise on MIPS and SPARC.
        let is_usual =
            !cfg!(any(target_arch = "mips", target_arch = "mips64", target_arch = "sparc64"));
        if cfg!(target_os = "linux") && is_usual {
            Self::from_raw_os_error(number)
        } else {
            kind.into()
        }
    }
}

/// Fails with `errno` if `applies`.
pub(super) fn refuse(applies: bool, errno: Errno) -> Result<(), Errno> {
    if applies { Err(errno) } else { Ok(()) }
}
