//! Updates one real file's type, contents, attributes and mtime to match an inode of a tree.

use std::ffi::{CString, OsStr};
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use brownout_model::{ByteSpan, FileContent, InodeKind, InodeState};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, UTIME_OMIT, XattrFlags};

use crate::inode::read_kind;
use crate::{data_extents, merged_chunks, read_xattrs, set_sync_flags};

const CHUNK_BYTES: u64 = 1 << 16;
const NANOS: i64 = 1_000_000_000;

pub(super) fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// Removes `path` and everything under it, if it exists.
pub fn remove_all(path: &Path) -> io::Result<()> {
    brownout_process::remove_tree(CWD, &c_path(path)?)
}

/// Ensures that `path` has the type `kind`. Returns its metadata, and whether it was reused.
pub(super) fn reuse_or_create(path: &Path, kind: &InodeKind) -> io::Result<(Metadata, bool)> {
    if let Some(metadata) = brownout_sys::if_present(fs::symlink_metadata(path))? {
        // A file with another hard link is never reused, because that link could be anywhere.
        let has_one_name = metadata.is_dir() || metadata.nlink() == 1;
        if has_one_name && read_kind(path, &metadata)?.as_ref() == Some(kind) {
            return Ok((metadata, true));
        }
        remove_all(path)?;
    }
    let node = |kind: FileType| rustix::fs::mknodat(CWD, path, kind, Mode::from_raw_mode(0o644), 0);
    match kind {
        InodeKind::File => drop(File::create_new(path)?),
        InodeKind::Dir => fs::create_dir(path)?,
        InodeKind::Symlink(target) => std::os::unix::fs::symlink(OsStr::from_bytes(target), path)?,
        InodeKind::Fifo => node(FileType::Fifo)?,
        InodeKind::Socket => node(FileType::Socket)?,
    }
    Ok((fs::symlink_metadata(path)?, false))
}

/// Makes the file at `path` hold `content`. If `only` is given, no other ranges can differ, and
/// none are read. Returns whether the file or its mode was changed.
pub(super) fn write_content(
    path: &Path,
    metadata: &Metadata,
    content: &FileContent,
    only: Option<Vec<ByteSpan>>,
) -> io::Result<bool> {
    let mut changed = metadata.mode() & 0o600 != 0o600 && !brownout_sys::is_root();
    if changed {
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
    }
    let file = File::options().read(true).write(true).custom_flags(libc::O_NOFOLLOW).open(path)?;
    let old = ByteSpan::at(0, metadata.len().min(content.size()));
    if metadata.len() != content.size() {
        file.set_len(content.size())?;
        changed = true;
    }
    let spans = match only {
        Some(spans) => spans,
        None if old.len() <= CHUNK_BYTES => [vec![old], content.allocated_runs()].concat(),
        None => [data_extents(&file, old.len())?, content.allocated_runs()].concat(),
    };
    let mut real = Vec::new();
    for chunk in merged_chunks(&spans, ByteSpan::at(0, content.size()), CHUNK_BYTES) {
        let wanted = content.read(chunk);
        real.resize(wanted.len(), 0);
        if chunk.start >= old.end
            || file.read_exact_at(&mut real, chunk.start).map(|()| real != wanted)?
        {
            file.write_all_at(&wanted, chunk.start)?;
            changed = true;
        }
    }
    Ok(changed)
}

pub(super) fn set_attrs(path: &Path, metadata: &Metadata, node: &InodeState) -> io::Result<()> {
    let wanted = &*node.attrs;
    let mut mode = metadata.mode() & 0o7777;
    if metadata.is_file() || metadata.is_dir() {
        let current = read_xattrs(path)?;
        if current != wanted.xattrs {
            mode |= 0o600;
            fs::set_permissions(path, Permissions::from_mode(mode))?;
            for name in current.keys() {
                rustix::fs::lremovexattr(path, &name[..])?;
            }
            for (name, value) in &wanted.xattrs {
                rustix::fs::lsetxattr(path, &name[..], value, XattrFlags::empty())?;
            }
        }
        set_sync_flags(path, wanted.sync_flags)?;
    }
    if (metadata.uid(), metadata.gid()) != (wanted.uid, wanted.gid) {
        match std::os::unix::fs::lchown(path, Some(wanted.uid), Some(wanted.gid)) {
            // Only root can give a file away. Other users keep ownership.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::EINVAL)) => {}
            Err(error) => return Err(error),
            // `chown` clears the set-id bits.
            Ok(()) => mode &= !0o6000,
        }
    }
    if mode != wanted.mode && !metadata.is_symlink() {
        fs::set_permissions(path, Permissions::from_mode(wanted.mode))?;
    }
    Ok(())
}

pub(super) fn set_mtime(path: &Path, metadata: &Metadata, time: i64) -> io::Result<()> {
    let wanted = Timespec { tv_sec: time.div_euclid(NANOS), tv_nsec: time.rem_euclid(NANOS) };
    if (metadata.mtime(), metadata.mtime_nsec()) != (wanted.tv_sec, wanted.tv_nsec) {
        let last_access = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };
        let times = Timestamps { last_access, last_modification: wanted };
        rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?;
    }
    Ok(())
}
