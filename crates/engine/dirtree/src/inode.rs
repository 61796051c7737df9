//! What one real file is, in the model's terms.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use brownout_model::{Attrs, Kind, Span};
use bytes::Bytes;
use rustix::fs::SeekFrom;
use rustix::io::Errno;

use crate::{SnapshotError, read_sync_flags};

/// What the kernel knows a file by. It can be used again once the file has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    device: u64,
    inode: u64,
}

impl From<&Metadata> for Identity {
    fn from(metadata: &Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }
}

/// The type of the file at `path`.
pub fn kind_of(path: &Path, metadata: &Metadata) -> Result<Kind, SnapshotError> {
    Ok(match metadata.file_type() {
        kind if kind.is_file() => Kind::File,
        kind if kind.is_dir() => Kind::Dir,
        kind if kind.is_fifo() => Kind::Fifo,
        kind if kind.is_socket() => Kind::Socket,
        kind if kind.is_symlink() => {
            let target = fs::read_link(path)
                .map_err(|cause| SnapshotError::Read { path: path.to_owned(), cause })?;
            Kind::Symlink(target.into_os_string().into_vec().into())
        }
        _ => return Err(SnapshotError::Device(path.to_owned())),
    })
}

/// The attributes that `metadata` gives, which leave out the time, the flags and the extended ones.
pub fn basic_attrs(metadata: &Metadata) -> Attrs {
    Attrs {
        mode: metadata.mode() & 0o7777,
        uid: metadata.uid(),
        gid: metadata.gid(),
        ..Attrs::default()
    }
}

pub(crate) fn attrs_of(path: &Path, metadata: &Metadata, reads_flags: bool) -> io::Result<Attrs> {
    let mut attrs = basic_attrs(metadata);
    if metadata.is_file() || metadata.is_dir() {
        attrs.extended = read_extended(path)?;
        if reads_flags {
            attrs.sync_flags = read_sync_flags(path)?;
        }
    }
    Ok(attrs)
}

/// The modification time, in nanoseconds since 1970.
pub fn modified(metadata: &Metadata) -> i64 {
    metadata.mtime().saturating_mul(1_000_000_000).saturating_add(metadata.mtime_nsec())
}

/// The `user.` extended attributes of `path`, which is followed. The others belong to the system.
pub fn read_extended(path: &Path) -> io::Result<BTreeMap<Bytes, Bytes>> {
    /// The kernel's limit on a list of names, and on a value.
    const MOST: usize = 1 << 16;
    match rustix::fs::listxattr_query(path) {
        Ok(0) | Err(Errno::NOTSUP) => return Ok(BTreeMap::new()),
        listed => listed?,
    };
    let (mut names, mut value) = (vec![0; MOST], vec![0; MOST]);
    let len = rustix::fs::listxattr(path, &mut names[..])?;
    let read = |name: &[u8]| {
        let len = rustix::fs::getxattr(path, name, &mut value[..])?;
        Ok((Bytes::copy_from_slice(name), Bytes::copy_from_slice(&value[..len])))
    };
    names[..len]
        .split(|&byte| byte == 0)
        .filter(|name| name.starts_with(b"user."))
        .map(read)
        .collect()
}

/// The parts of `file`, which has `size` bytes, that are not holes.
pub fn data_extents(file: &File, size: u64) -> io::Result<Vec<Span>> {
    let mut extents = Vec::new();
    let mut at = 0;
    while at < size {
        let start = match rustix::fs::seek(file, SeekFrom::Data(at)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        at = rustix::fs::seek(file, SeekFrom::Hole(start))?;
        extents.extend(Span { start, end: at }.overlap(Span::at(0, size)));
    }
    Ok(extents)
}

/// The time, as [`modified`] gives it.
pub fn now() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as i64)
}
