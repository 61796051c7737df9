//! Makes the system calls for extended attributes.

use rustix::fs::{self, XattrFlags};

use super::{CallExecutor, SyscallResult};
use crate::call::FileRef;
use crate::call_result::CallOutput;

/// The result of a call that wrote `len` bytes to `buffer`. If the buffer is empty, `len` is the
/// size that it would need.
fn filled(mut buffer: Vec<u8>, len: usize) -> CallOutput {
    if buffer.is_empty() {
        return CallOutput::Number(len as u64);
    }
    buffer.truncate(len);
    CallOutput::Bytes(buffer)
}

impl CallExecutor<'_> {
    pub(super) fn set_xattr(
        &self,
        target: &FileRef,
        name: &str,
        value: &[u8],
        flags: u32,
    ) -> SyscallResult<()> {
        let flags = XattrFlags::from_bits_retain(flags);
        Ok(match target {
            FileRef::Path(path) => fs::setxattr(path, name, value, flags),
            FileRef::NoFollow(path) => fs::lsetxattr(path, name, value, flags),
            FileRef::Fd(fd) => fs::fsetxattr(self.fd(*fd)?, name, value, flags),
        }?)
    }

    pub(super) fn remove_xattr(&self, target: &FileRef, name: &str) -> SyscallResult<()> {
        Ok(match target {
            FileRef::Path(path) => fs::removexattr(path, name),
            FileRef::NoFollow(path) => fs::lremovexattr(path, name),
            FileRef::Fd(fd) => fs::fremovexattr(self.fd(*fd)?, name),
        }?)
    }

    pub(super) fn get_xattr(&self, target: &FileRef, name: &str, buf_len: usize) -> SyscallResult {
        let mut buffer = vec![0; buf_len];
        let len = match (target, buf_len) {
            (FileRef::Path(path), 0) => fs::getxattr_query(path, name),
            (FileRef::NoFollow(path), 0) => fs::lgetxattr_query(path, name),
            (FileRef::Fd(fd), 0) => fs::fgetxattr_query(self.fd(*fd)?, name),
            (FileRef::Path(path), _) => fs::getxattr(path, name, &mut buffer[..]),
            (FileRef::NoFollow(path), _) => fs::lgetxattr(path, name, &mut buffer[..]),
            (FileRef::Fd(fd), _) => fs::fgetxattr(self.fd(*fd)?, name, &mut buffer[..]),
        }?;
        Ok(filled(buffer, len))
    }

    pub(super) fn list_xattrs(&self, target: &FileRef, buf_len: usize) -> SyscallResult {
        let mut buffer = vec![0; buf_len];
        let len = match (target, buf_len) {
            (FileRef::Path(path), 0) => fs::listxattr_query(path),
            (FileRef::NoFollow(path), 0) => fs::llistxattr_query(path),
            (FileRef::Fd(fd), 0) => fs::flistxattr_query(self.fd(*fd)?),
            (FileRef::Path(path), _) => fs::listxattr(path, &mut buffer[..]),
            (FileRef::NoFollow(path), _) => fs::llistxattr(path, &mut buffer[..]),
            (FileRef::Fd(fd), _) => fs::flistxattr(self.fd(*fd)?, &mut buffer[..]),
        }?;
        Ok(filled(buffer, len))
    }
}
