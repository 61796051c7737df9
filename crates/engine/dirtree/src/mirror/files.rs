//! The steps that make one real file what it should be.

use std::ffi::{CString, OsStr};
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use brownout_model::{Body, Content, Node, Span};
use rangemap::RangeSet;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, UTIME_OMIT, XattrFlags};

use crate::{data_extents, read_extended, set_sync_flags};

const CHUNK_BYTES: u64 = 1 << 16;
const NANOS: i64 = 1_000_000_000;

pub(super) fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// Removes `path` and all under it, if it is there.
pub fn remove(path: &Path) -> io::Result<()> {
    brownout_process::remove_tree(CWD, &c_path(path)?)
}

/// Leaves something of `body`'s type at `path`. Says too whether it was there already.
pub(super) fn reuse_or_make(path: &Path, body: &Body) -> io::Result<(Metadata, bool)> {
    match fs::symlink_metadata(path) {
        Ok(found) => {
            // A file with another name may have that name anywhere, so it is never written through.
            let fits = (found.is_dir() || found.nlink() == 1)
                && match body {
                    Body::File(_) => found.is_file(),
                    Body::Dir(_) => found.is_dir(),
                    Body::Symlink(target) => {
                        found.is_symlink() && fs::read_link(path)?.as_os_str().as_bytes() == target
                    }
                    Body::Fifo => found.file_type().is_fifo(),
                    Body::Socket => found.file_type().is_socket(),
                };
            if fits {
                return Ok((found, true));
            }
            remove(path)?;
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    let node = |kind: FileType| rustix::fs::mknodat(CWD, path, kind, Mode::from_raw_mode(0o644), 0);
    match body {
        Body::File(_) => drop(File::create_new(path)?),
        Body::Dir(_) => fs::create_dir(path)?,
        Body::Symlink(target) => std::os::unix::fs::symlink(OsStr::from_bytes(target), path)?,
        Body::Fifo => node(FileType::Fifo)?,
        Body::Socket => node(FileType::Socket)?,
    }
    Ok((fs::symlink_metadata(path)?, false))
}

/// Makes the file hold `content`. If it is known to differ `only` in some places, no others are
/// read. Says whether that changed it or its mode.
pub(super) fn fill(
    path: &Path,
    found: &Metadata,
    content: &Content,
    only: Option<Vec<Span>>,
) -> io::Result<bool> {
    let mut changed = found.mode() & 0o600 != 0o600 && !brownout_sys::is_root();
    if changed {
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
    }
    let file = File::options().read(true).write(true).custom_flags(libc::O_NOFOLLOW).open(path)?;
    let old = Span::at(0, found.len().min(content.size()));
    if found.len() != content.size() {
        file.set_len(content.size())?;
        changed = true;
    }
    let spans = match only {
        Some(spans) => spans,
        None if old.len() <= CHUNK_BYTES => [vec![old], content.allocated()].concat(),
        None => [data_extents(&file, old.len())?, content.allocated()].concat(),
    };
    let inside = spans.into_iter().filter_map(|span| span.overlap(Span::at(0, content.size())));
    let spans: RangeSet<u64> = inside.map(|span| span.start..span.end).collect();
    let mut real = Vec::new();
    for chunk in spans.into_iter().flat_map(|range| Span::from(range).chunks(CHUNK_BYTES)) {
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

pub(super) fn set_attrs(path: &Path, found: &Metadata, node: &Node) -> io::Result<()> {
    let wanted = &*node.attrs;
    let mut mode = found.mode() & 0o7777;
    if found.is_file() || found.is_dir() {
        let held = read_extended(path)?;
        if held != wanted.extended {
            mode |= 0o600;
            fs::set_permissions(path, Permissions::from_mode(mode))?;
            held.keys().try_for_each(|name| rustix::fs::lremovexattr(path, &name[..]))?;
            wanted.extended.iter().try_for_each(|(name, value)| {
                rustix::fs::lsetxattr(path, &name[..], value, XattrFlags::empty())
            })?;
        }
        set_sync_flags(path, wanted.sync_flags)?;
    }
    if (found.uid(), found.gid()) != (wanted.uid, wanted.gid) {
        match std::os::unix::fs::lchown(path, Some(wanted.uid), Some(wanted.gid)) {
            // Only root can give a file away. For others it stays their own.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::EINVAL)) => {}
            done => done.map(|()| mode &= !0o6000)?,
        }
    }
    if mode != wanted.mode && !found.is_symlink() {
        fs::set_permissions(path, Permissions::from_mode(wanted.mode))?;
    }
    Ok(())
}

pub(super) fn set_time(path: &Path, found: &Metadata, time: i64) -> io::Result<()> {
    let wanted = Timespec { tv_sec: time.div_euclid(NANOS), tv_nsec: time.rem_euclid(NANOS) };
    if (found.mtime(), found.mtime_nsec()) != (wanted.tv_sec, wanted.tv_nsec) {
        let times = Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
            last_modification: wanted,
        };
        rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?;
    }
    Ok(())
}
