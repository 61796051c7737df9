//! The errors that [`SimFs`](super::SimFs) returns, by their Linux names.

use std::io::{self, ErrorKind};

/// An error's number on Linux, and the `ErrorKind` that stands for it on other platforms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SimErrno(i32, ErrorKind);

pub(super) const EPERM: SimErrno = SimErrno(1, ErrorKind::PermissionDenied);
pub(super) const ENOENT: SimErrno = SimErrno(2, ErrorKind::NotFound);
pub(super) const EINTR: SimErrno = SimErrno(4, ErrorKind::Interrupted);
pub(super) const EIO: SimErrno = SimErrno(5, ErrorKind::Other);
pub(super) const EBADF: SimErrno = SimErrno(9, ErrorKind::Other);
pub(super) const ENOMEM: SimErrno = SimErrno(12, ErrorKind::OutOfMemory);
pub(super) const EACCES: SimErrno = SimErrno(13, ErrorKind::PermissionDenied);
pub(super) const EBUSY: SimErrno = SimErrno(16, ErrorKind::ResourceBusy);
pub(super) const EEXIST: SimErrno = SimErrno(17, ErrorKind::AlreadyExists);
pub(super) const ENOTDIR: SimErrno = SimErrno(20, ErrorKind::NotADirectory);
pub(super) const EISDIR: SimErrno = SimErrno(21, ErrorKind::IsADirectory);
pub(super) const EINVAL: SimErrno = SimErrno(22, ErrorKind::InvalidInput);
pub(super) const EFBIG: SimErrno = SimErrno(27, ErrorKind::FileTooLarge);
pub(super) const ENOSPC: SimErrno = SimErrno(28, ErrorKind::StorageFull);
pub(super) const ENAMETOOLONG: SimErrno = SimErrno(36, ErrorKind::InvalidFilename);
pub(super) const ENOTEMPTY: SimErrno = SimErrno(39, ErrorKind::DirectoryNotEmpty);
pub(super) const ELOOP: SimErrno = SimErrno(40, ErrorKind::Other);
pub(super) const EDQUOT: SimErrno = SimErrno(122, ErrorKind::QuotaExceeded);

impl From<SimErrno> for io::Error {
    fn from(SimErrno(number, kind): SimErrno) -> Self {
        // Linux uses different numbers for some errors on MIPS and SPARC.
        let is_usual =
            !cfg!(any(target_arch = "mips", target_arch = "mips64", target_arch = "sparc64"));
        if cfg!(target_os = "linux") && is_usual {
            Self::from_raw_os_error(number)
        } else {
            kind.into()
        }
    }
}

/// Fails with `errno` if `condition` is true.
pub(super) fn fail_if(condition: bool, errno: SimErrno) -> Result<(), SimErrno> {
    if condition { Err(errno) } else { Ok(()) }
}
