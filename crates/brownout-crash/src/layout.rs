//! Makes a scratch directory hold a given tree, whatever it held before.
//!
//! Only what differs is written. No link is followed: every directory is known to be one before
//! anything under it is touched, and nothing else is running in the tree.

use std::collections::{HashMap, HashSet};
use std::ffi::{CString, OsStr};
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use brownout_model::{Body, Content, Inode, Node, Span, Tree};
use brownout_record::{data_extents, read_extended};
use rangemap::RangeSet;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, UTIME_OMIT, XattrFlags};

const CHUNK_BYTES: u64 = 1 << 16;
const NANOS: i64 = 1_000_000_000;

/// Lays `tree` out at `root`. Files whose time the trace leaves to the clock get `now`.
pub(crate) fn lay_out(root: &Path, tree: &Tree, now: i64) -> io::Result<()> {
    let below = tree
        .paths()
        .into_iter()
        .map(|(path, _, inode)| (root.join(OsStr::from_bytes(path.as_bytes())), inode));
    let paths: Vec<(PathBuf, Inode)> =
        [(root.to_owned(), Inode::ROOT)].into_iter().chain(below).collect();
    let mut seen = HashSet::new();
    let linked: HashSet<Inode> =
        paths.iter().map(|(_, inode)| *inode).filter(|inode| !seen.insert(*inode)).collect();
    let mut first_names: HashMap<Inode, &Path> = HashMap::new();
    let mut directories = Vec::new();
    for (path, inode) in &paths {
        let Some(node) = tree.node(*inode) else { continue };
        if linked.contains(inode) {
            remove(path)?;
            if let Some(first) = first_names.insert(*inode, path) {
                fs::hard_link(first, path)?;
                continue;
            }
        }
        let found = reuse_or_make(path, &node.body)?;
        match &node.body {
            Body::Dir(entries) => {
                // It may lock us out, so its mode is set after all under it.
                directories.push((path, node));
                brownout_sys::open_own_dir(CWD, &c_path(path)?)?;
                for entry in fs::read_dir(path)? {
                    let entry = entry?;
                    if !entries.contains_key(entry.file_name().as_bytes()) {
                        remove(&entry.path())?;
                    }
                }
            }
            Body::File(content) => {
                let found =
                    if fill(path, &found, content)? { fs::symlink_metadata(path)? } else { found };
                set_attrs(path, &found, node)?;
                set_time(
                    path,
                    &found,
                    node.attrs.modified.filter(|_| !node.written).unwrap_or(now),
                )?;
            }
            Body::Symlink(_) | Body::Fifo | Body::Socket => set_attrs(path, &found, node)?,
        }
    }
    directories
        .into_iter()
        .rev()
        .try_for_each(|(path, node)| set_attrs(path, &fs::symlink_metadata(path)?, node))
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

pub(crate) fn remove(path: &Path) -> io::Result<()> {
    brownout_sys::remove_tree(CWD, &c_path(path)?)
}

/// Leaves something of `body`'s type at `path`.
fn reuse_or_make(path: &Path, body: &Body) -> io::Result<Metadata> {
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
                return Ok(found);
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
    fs::symlink_metadata(path)
}

/// Makes the file hold `content`. Says whether that changed it or its mode.
fn fill(path: &Path, found: &Metadata, content: &Content) -> io::Result<bool> {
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
    let held = if old.len() <= CHUNK_BYTES { vec![old] } else { data_extents(&file, old.len())? };
    let spans: RangeSet<u64> = held
        .into_iter()
        .chain(content.allocated())
        .filter(|span| !span.is_empty())
        .map(|span| span.start..span.end)
        .collect();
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

fn set_attrs(path: &Path, found: &Metadata, node: &Node) -> io::Result<()> {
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

fn set_time(path: &Path, found: &Metadata, time: i64) -> io::Result<()> {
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

/// The time, as [`lay_out`] takes it.
pub(crate) fn now() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as i64)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use brownout_record::{Ownership, snapshot};

    use super::*;

    fn sample(dir: &Path) -> Tree {
        fs::create_dir_all(dir.join("d/locked")).unwrap();
        fs::write(dir.join("d/f"), "inside").unwrap();
        fs::write(dir.join("g"), "plain").unwrap();
        fs::write(dir.join(OsStr::from_bytes(b"odd \n\xff")), vec![7; 200_000]).unwrap();
        fs::hard_link(dir.join("d/f"), dir.join("d/locked/twin")).unwrap();
        File::create(dir.join("sparse")).unwrap().write_all_at(b"x", 1 << 33).unwrap();
        symlink("/nowhere", dir.join("link")).unwrap();
        fs::set_permissions(dir.join("g"), Permissions::from_mode(0o400)).unwrap();
        fs::set_permissions(dir.join("d/locked"), Permissions::from_mode(0o500)).unwrap();
        snapshot(dir, Ownership::Ours).unwrap()
    }

    #[test]
    fn it_repairs_whatever_a_check_did_and_writes_through_no_link() {
        let scratch = brownout_sys::Scratch::new(&std::env::temp_dir()).unwrap();
        let [source, root, outside] =
            ["source", "root", "outside"].map(|name| scratch.path().join(name));
        let tree = sample(&source);
        fs::create_dir_all(outside.join("locked")).unwrap();
        fs::write(outside.join("f"), "precious").unwrap();
        let untouched = snapshot(&outside, Ownership::Ours).unwrap().digest();
        let replace =
            |name: &str| Some(root.join(name)).inspect(|path| remove(path).unwrap()).unwrap();
        let vandals: [&dyn Fn() -> io::Result<()>; 6] = [
            &|| Ok(()),
            &|| symlink(&outside, replace("d")),
            &|| symlink(outside.join("f"), replace("g")),
            &|| fs::hard_link(outside.join("f"), replace("g")),
            &|| {
                File::options()
                    .write(true)
                    .open(root.join("sparse"))?
                    .write_all_at(b"junk", 1 << 20)
            },
            &|| remove(&root).and_then(|()| symlink(&outside, &root)),
        ];
        for vandal in vandals {
            vandal().unwrap();
            lay_out(&root, &tree, 0).unwrap();
            assert_eq!(snapshot(&root, Ownership::Ours).unwrap().digest(), tree.digest());
            assert_eq!(snapshot(&outside, Ownership::Ours).unwrap().digest(), untouched);
        }
    }
}
