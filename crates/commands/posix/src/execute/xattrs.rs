//! Makes the system calls for extended attributes.

use rustix::fs::{self, XattrFlags};
use rustix::io::{self, Errno};

use super::{CallExecutor, SUCCESS, SyscallResult};
use crate::call::{FileRef, FsCall};
use crate::call_result::CallOutput;

/// Returns what `get` writes to a buffer of `buf_len` bytes. If `buf_len` is 0, returns the size
/// that `size` says is needed.
fn get_or_size(
    buf_len: usize,
    size: impl FnOnce() -> io::Result<usize>,
    get: impl FnOnce(&mut [u8]) -> io::Result<usize>,
) -> SyscallResult {
    if buf_len == 0 {
        return Ok(CallOutput::Number(size()? as u64));
    }
    let mut buffer = vec![0; buf_len];
    let len = get(&mut buffer)?;
    buffer.truncate(len);
    Ok(CallOutput::Bytes(buffer))
}

impl CallExecutor<'_> {
    pub(super) fn execute_xattr(&self, call: &FsCall) -> SyscallResult {
        match call {
            FsCall::SetXattr { target, name, value, flags } => {
                let (value, flags) = (&value.bytes(), XattrFlags::from_bits_retain(*flags));
                match target {
                    FileRef::Path(path) => fs::setxattr(path, name, value, flags),
                    FileRef::NoFollow(path) => fs::lsetxattr(path, name, value, flags),
                    FileRef::Fd(fd) => fs::fsetxattr(self.fd(*fd)?, name, value, flags),
                }?;
            }
            FsCall::RemoveXattr { target: FileRef::Path(path), name } => {
                fs::removexattr(path, name)?
            }
            FsCall::RemoveXattr { target: FileRef::NoFollow(path), name } => {
                fs::lremovexattr(path, name)?
            }
            FsCall::RemoveXattr { target: FileRef::Fd(fd), name } => {
                fs::fremovexattr(self.fd(*fd)?, name)?
            }
            FsCall::GetXattr { target, name, buf_len } => {
                return self.get_xattr(target, name, *buf_len);
            }
            FsCall::ListXattr { target, buf_len } => return self.list_xattrs(target, *buf_len),
            _ => return Err(Errno::NOSYS.into()),
        }
        Ok(SUCCESS)
    }

    fn get_xattr(&self, target: &FileRef, name: &str, buf_len: usize) -> SyscallResult {
        match target {
            FileRef::Path(path) => get_or_size(
                buf_len,
                || fs::getxattr_query(path, name),
                |buffer| fs::getxattr(path, name, buffer),
            ),
            FileRef::NoFollow(path) => get_or_size(
                buf_len,
                || fs::lgetxattr_query(path, name),
                |buffer| fs::lgetxattr(path, name, buffer),
            ),
            FileRef::Fd(fd) => {
                let fd = self.fd(*fd)?;
                get_or_size(
                    buf_len,
                    || fs::fgetxattr_query(fd, name),
                    |buffer| fs::fgetxattr(fd, name, buffer),
                )
            }
        }
    }

    fn list_xattrs(&self, target: &FileRef, buf_len: usize) -> SyscallResult {
        match target {
            FileRef::Path(path) => get_or_size(
                buf_len,
                || fs::listxattr_query(path),
                |buffer| fs::listxattr(path, buffer),
            ),
            FileRef::NoFollow(path) => get_or_size(
                buf_len,
                || fs::llistxattr_query(path),
                |buffer| fs::llistxattr(path, buffer),
            ),
            FileRef::Fd(fd) => {
                let fd = self.fd(*fd)?;
                get_or_size(
                    buf_len,
                    || fs::flistxattr_query(fd),
                    |buffer| fs::flistxattr(fd, buffer),
                )
            }
        }
    }
}
