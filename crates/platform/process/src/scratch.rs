//! Scratch space, and removing it without ever leaving it.

use std::ffi::{CStr, CString};
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, FlockOperation, Mode, OFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;

/// Others may pass through, so that a workload can drop to another user, and cannot list it.
const MODE: u32 = 0o711;
const PREFIX: &str = "brownout-";
/// A file that is made once the directory is locked.
const MARK: &str = ".brownout-scratch";

/// A directory of this process's own, which goes when this is dropped.
#[derive(Debug)]
pub struct Scratch {
    path: PathBuf,
    /// Locked, to tell a live run's directory from one that a killed run left.
    _lock: OwnedFd,
}

impl Scratch {
    /// Makes a new one in `parent`, and removes any that killed runs left there.
    pub fn new(parent: &Path) -> io::Result<Self> {
        let parent = parent.canonicalize()?;
        // brownout: allow(dropped-entries) a directory that cannot be listed may still be written to
        fs::read_dir(&parent)
            .into_iter()
            .flatten()
            // brownout: allow(dropped-entries) what is not cleared up now is left to a later run
            .flatten()
            .for_each(|entry| remove_if_abandoned(&entry.path()));
        let dir = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(Permissions::from_mode(MODE))
            .tempdir_in(parent)?;
        Self::lock(dir.keep())
    }

    /// Makes one at `path` again, which an earlier [`Scratch::new`] chose. It fails if a live run,
    /// or anything else, is there.
    pub fn again(path: &Path) -> io::Result<Self> {
        if !has_our_name(path) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "it is not a scratch directory's name",
            ));
        }
        remove_if_abandoned(path);
        fs::DirBuilder::new().mode(MODE).create(path)?;
        Self::lock(path.to_owned())
    }

    /// Whether a run of this user's has one at `path`. After [`Self::again`] has failed, that is a live one.
    pub fn is_taken(path: &Path) -> bool {
        has_our_name(path) && is_mine(path) && is_mine(&path.join(MARK))
    }

    fn lock(path: PathBuf) -> io::Result<Self> {
        let dir = rustix::fs::open(&path, DIRECTORY, Mode::empty())?;
        rustix::fs::flock(&dir, FlockOperation::NonBlockingLockExclusive)?;
        let scratch = Self { path, _lock: dir };
        fs::set_permissions(&scratch.path, Permissions::from_mode(MODE))?;
        fs::write(scratch.path.join(MARK), "")?;
        Ok(scratch)
    }

    /// Its path, which has no link in it.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What cannot be removed, such as a mount that a workload made, is better left than forced.
        if let Ok(path) = CString::new(self.path.as_os_str().as_encoded_bytes()) {
            let _ = remove_tree(CWD, &path);
        }
    }
}

fn has_our_name(path: &Path) -> bool {
    let random = path.file_name().and_then(|name| name.to_str()?.strip_prefix(PREFIX));
    path.is_absolute() && random.is_some_and(|random| random.len() == 6)
}

fn is_mine(path: &Path) -> bool {
    rustix::fs::lstat(path)
        // brownout: allow(error-as-fact) one that is not shown to be ours is left alone
        .is_ok_and(|found| found.st_uid == rustix::process::geteuid().as_raw())
}

/// Removes `path` if it has our name, bears our mark, belongs to this user and is not locked.
fn remove_if_abandoned(path: &Path) {
    if Scratch::is_taken(path) {
        drop(Scratch::lock(path.to_owned()));
    }
}

const DIRECTORY: OFlags =
    OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Opens the scratch directory `name` for changing, whatever its mode. It fails on a link or a
/// mount point. Returns the mode that the directory now has as well.
pub fn open_own_dir(parent: BorrowedFd<'_>, name: &CStr) -> io::Result<(OwnedFd, u32)> {
    let found = rustix::fs::statx(
        parent,
        name,
        AtFlags::SYMLINK_NOFOLLOW,
        StatxFlags::MODE | StatxFlags::TYPE,
    )?;
    let mode = u32::from(found.stx_mode);
    if mode & libc::S_IFMT != libc::S_IFDIR {
        return Err(Errno::NOTDIR.into());
    }
    if found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
        return Err(io::Error::new(
            io::ErrorKind::CrossesDevices,
            format!("{name:?} is a mount point"),
        ));
    }
    if mode & 0o700 != 0o700 {
        rustix::fs::chmodat(parent, name, Mode::from_raw_mode(mode | 0o700), AtFlags::empty())?;
    }
    Ok((rustix::fs::openat(parent, name, DIRECTORY, Mode::empty())?, (mode | 0o700) & 0o7777))
}

/// Removes `name` and all under it. It follows no link, enters no mount, and needs no more
/// descriptors or stack however deep the tree is.
pub fn remove_tree(parent: BorrowedFd<'_>, name: &CStr) -> io::Result<()> {
    remove_tree_while(parent, name, &mut || Ok(()))
}

/// As [`remove_tree`], asking `go_on` before each entry.
pub fn remove_tree_while(
    parent: BorrowedFd<'_>,
    name: &CStr,
    go_on: &mut dyn FnMut() -> io::Result<()>,
) -> io::Result<()> {
    match rustix::fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        Err(Errno::NOENT) => return Ok(()),
        done => return Ok(done?),
    }
    let mut dir = open_own_dir(parent, name)?.0;
    // For each open level, its name and the subdirectories that are left in it.
    let mut levels = vec![(name.to_owned(), remove_files(&dir, go_on)?)];
    while let Some((_, left)) = levels.last_mut() {
        if let Some(child) = left.pop() {
            dir = open_own_dir(dir.as_fd(), &child)?.0;
            levels.push((child, remove_files(&dir, go_on)?));
        } else if let Some((emptied, _)) = levels.pop().filter(|_| !levels.is_empty()) {
            dir = rustix::fs::openat(&dir, c"..", DIRECTORY, Mode::empty())?;
            rustix::fs::unlinkat(&dir, &emptied, AtFlags::REMOVEDIR)?;
        }
    }
    Ok(rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

/// Unlinks all in `dir` but its subdirectories, and returns their names.
fn remove_files(
    dir: &OwnedFd,
    go_on: &mut dyn FnMut() -> io::Result<()>,
) -> io::Result<Vec<CString>> {
    let mut subdirectories = Vec::new();
    for entry in Dir::read_from(dir)? {
        let entry = go_on().and(Ok(entry?))?;
        if ![c".", c".."].contains(&entry.file_name()) {
            match rustix::fs::unlinkat(dir, entry.file_name(), AtFlags::empty()) {
                Err(Errno::ISDIR) => subdirectories.push(entry.file_name().to_owned()),
                done => done?,
            }
        }
    }
    Ok(subdirectories)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dropping_removes_locked_directories_and_spares_what_links_point_to() {
        let outside = tempfile::tempdir().unwrap();
        fs::write(outside.path().join("precious"), "x").unwrap();
        let scratch = Scratch::new(outside.path()).unwrap();
        let path = scratch.path().to_owned();
        fs::create_dir_all(path.join("a/b/c")).unwrap();
        std::os::unix::fs::symlink(outside.path(), path.join("a/b/link")).unwrap();
        fs::set_permissions(path.join("a/b"), Permissions::from_mode(0o000)).unwrap();
        drop(scratch);
        assert!(!path.exists() && outside.path().join("precious").exists());
    }

    #[test]
    fn a_path_is_taken_again_only_if_it_is_free_or_a_dead_runs() {
        let parent = tempfile::tempdir().unwrap();
        let live = Scratch::new(parent.path()).unwrap();
        let path = live.path().to_owned();
        assert_eq!(Scratch::again(&path).unwrap_err().kind(), io::ErrorKind::AlreadyExists);
        drop(live);
        fs::create_dir(&path).unwrap();
        fs::write(path.join("theirs"), "x").unwrap();
        assert!(Scratch::again(&path).is_err() && path.join("theirs").exists());
        fs::write(path.join(MARK), "").unwrap();
        assert!(Scratch::again(&path).is_ok_and(|_held| !path.join("theirs").exists()));
        assert!(Scratch::again(&parent.path().join("home")).is_err());
    }
}
