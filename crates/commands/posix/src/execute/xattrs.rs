//! Makes the calls on extended attributes.

use rustix::fs::{self, XattrFlags};
use rustix::io::{self, Errno};

use super::{DONE, Executor, Outcome};
use crate::answer::Reply;
use crate::call::{Call, Target};

/// What `get` puts in a buffer of `room` bytes. With none, the `size` that it would need.
fn filled(
    room: usize,
    size: impl FnOnce() -> io::Result<usize>,
    get: impl FnOnce(&mut [u8]) -> io::Result<usize>,
) -> Outcome {
    if room == 0 {
        return Ok(Reply::Number(size()? as u64));
    }
    let mut buffer = vec![0; room];
    let len = get(&mut buffer)?;
    buffer.truncate(len);
    Ok(Reply::Bytes(buffer))
}

impl Executor<'_> {
    pub(super) fn on_xattrs(&self, call: &Call) -> Outcome {
        match call {
            Call::SetXattr { target, name, value, flags } => {
                let (value, flags) = (&value.bytes(), XattrFlags::from_bits_retain(*flags));
                match target {
                    Target::Path(path) => fs::setxattr(path, name, value, flags),
                    Target::Link(path) => fs::lsetxattr(path, name, value, flags),
                    Target::Fd(fd) => fs::fsetxattr(self.fd(*fd)?, name, value, flags),
                }?;
            }
            Call::RemoveXattr { target: Target::Path(path), name } => fs::removexattr(path, name)?,
            Call::RemoveXattr { target: Target::Link(path), name } => fs::lremovexattr(path, name)?,
            Call::RemoveXattr { target: Target::Fd(fd), name } => {
                fs::fremovexattr(self.fd(*fd)?, name)?
            }
            Call::GetXattr { target, name, room } => return self.get_xattr(target, name, *room),
            Call::ListXattr { target, room } => return self.list_xattrs(target, *room),
            _ => return Err(Errno::NOSYS.into()),
        }
        Ok(DONE)
    }

    fn get_xattr(&self, target: &Target, name: &str, room: usize) -> Outcome {
        match target {
            Target::Path(path) => filled(
                room,
                || fs::getxattr_query(path, name),
                |buffer| fs::getxattr(path, name, buffer),
            ),
            Target::Link(path) => filled(
                room,
                || fs::lgetxattr_query(path, name),
                |buffer| fs::lgetxattr(path, name, buffer),
            ),
            Target::Fd(fd) => {
                let fd = self.fd(*fd)?;
                filled(
                    room,
                    || fs::fgetxattr_query(fd, name),
                    |buffer| fs::fgetxattr(fd, name, buffer),
                )
            }
        }
    }

    fn list_xattrs(&self, target: &Target, room: usize) -> Outcome {
        match target {
            Target::Path(path) => {
                filled(room, || fs::listxattr_query(path), |buffer| fs::listxattr(path, buffer))
            }
            Target::Link(path) => {
                filled(room, || fs::llistxattr_query(path), |buffer| fs::llistxattr(path, buffer))
            }
            Target::Fd(fd) => {
                let fd = self.fd(*fd)?;
                filled(room, || fs::flistxattr_query(fd), |buffer| fs::flistxattr(fd, buffer))
            }
        }
    }
}
