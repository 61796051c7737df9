//! Creates scratch directories, and removes them without following links or crossing mounts.

use std::ffi::{CStr, CString};
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, FlockOperation, Mode, OFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;

/// Other users can traverse a scratch directory, so that a workload can switch user, but cannot
/// list it.
const MODE: u32 = 0o711;
const PREFIX: &str = "brownout-";
/// The file that marks a directory as brownout's. It is created after the directory is locked.
const MARKER_FILE: &str = ".brownout-scratch";

/// A temporary directory owned by this process, which is removed on drop.
#[derive(Debug)]
pub struct ScratchDir {
    path: PathBuf,
    /// An `flock` on the directory, which tells a live run's directory from a killed run's.
    _lock: OwnedFd,
}

impl ScratchDir {
    /// Creates a scratch directory in `parent`, and removes any that killed runs left there.
    pub fn new(parent: &Path) -> io::Result<Self> {
        let parent = parent.canonicalize()?;
        // brownout: allow(dropped-entries) a later run removes whatever cannot be listed now
        for entry in fs::read_dir(&parent).into_iter().flatten().flatten() {
            remove_if_abandoned(&entry.path());
        }
        let dir = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(Permissions::from_mode(MODE))
            .tempdir_in(parent)?;
        Self::lock(dir.keep())
    }

    /// Creates a scratch directory at a `path` that an earlier [`ScratchDir::new`] chose. Fails if
    /// anything other than an abandoned scratch directory is there.
    pub fn recreate(path: &Path) -> io::Result<Self> {
        if !has_scratch_name(path) {
            let cause = "the path is not named like a brownout scratch directory";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        remove_if_abandoned(path);
        fs::DirBuilder::new().mode(MODE).create(path)?;
        Self::lock(path.to_owned())
    }

    /// Whether `path` is a scratch directory owned by this user. If [`Self::recreate`] has just
    /// failed, the directory belongs to a live run.
    pub fn exists_at(path: &Path) -> bool {
        has_scratch_name(path)
            && is_owned_by_user(path)
            && is_owned_by_user(&path.join(MARKER_FILE))
    }

    fn lock(path: PathBuf) -> io::Result<Self> {
        let dir = rustix::fs::open(&path, DIR_FLAGS, Mode::empty())?;
        rustix::fs::flock(&dir, FlockOperation::NonBlockingLockExclusive)?;
        let scratch = Self { path, _lock: dir };
        fs::set_permissions(&scratch.path, Permissions::from_mode(MODE))?;
        fs::write(scratch.path.join(MARKER_FILE), "")?;
        Ok(scratch)
    }

    /// The directory's canonical path, which contains no symbolic links.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for ScratchDir {
    fn drop(&mut self) {
        // Leave behind whatever cannot be removed, such as a mount that a workload made.
        if let Ok(path) = CString::new(self.path.as_os_str().as_encoded_bytes()) {
            let _ = remove_tree(CWD, &path);
        }
    }
}

fn has_scratch_name(path: &Path) -> bool {
    let random = path.file_name().and_then(|name| name.to_str()?.strip_prefix(PREFIX));
    path.is_absolute() && random.is_some_and(|random| random.len() == 6)
}

fn is_owned_by_user(path: &Path) -> bool {
    rustix::fs::lstat(path)
        // brownout: allow(error-as-fact) a path that is not shown to be ours is left alone
        .is_ok_and(|stat| stat.st_uid == rustix::process::geteuid().as_raw())
}

/// Removes `path` if it is an unlocked scratch directory owned by this user.
fn remove_if_abandoned(path: &Path) {
    if ScratchDir::exists_at(path) {
        drop(ScratchDir::lock(path.to_owned()));
    }
}

const DIR_FLAGS: OFlags =
    OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Opens the directory `name` in scratch space, first giving its owner full access if necessary.
/// Returns the descriptor and the new mode. Fails on a symbolic link or a mount point.
pub fn open_dir_writable(parent: BorrowedFd<'_>, name: &CStr) -> io::Result<(OwnedFd, u32)> {
    let wanted = StatxFlags::MODE | StatxFlags::TYPE;
    let stat = rustix::fs::statx(parent, name, AtFlags::SYMLINK_NOFOLLOW, wanted)?;
    let mode = u32::from(stat.stx_mode);
    if mode & libc::S_IFMT != libc::S_IFDIR {
        return Err(Errno::NOTDIR.into());
    }
    if stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
        let cause = format!("{name:?} is a mount point");
        return Err(io::Error::new(io::ErrorKind::CrossesDevices, cause));
    }
    if mode & 0o700 != 0o700 {
        rustix::fs::chmodat(parent, name, Mode::from_raw_mode(mode | 0o700), AtFlags::empty())?;
    }
    Ok((rustix::fs::openat(parent, name, DIR_FLAGS, Mode::empty())?, (mode | 0o700) & 0o7777))
}

/// Removes `name` recursively, without following links or entering mounts. It uses a constant
/// number of descriptors and constant stack, however deep the tree is.
pub fn remove_tree(parent: BorrowedFd<'_>, name: &CStr) -> io::Result<()> {
    remove_tree_while(parent, name, &mut || Ok(()))
}

/// Like [`remove_tree`], but calls `before_entry` for each entry, and stops if that fails.
pub fn remove_tree_while(
    parent: BorrowedFd<'_>,
    name: &CStr,
    before_entry: &mut dyn FnMut() -> io::Result<()>,
) -> io::Result<()> {
    match rustix::fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        Err(Errno::NOENT) => return Ok(()),
        result => return Ok(result?),
    }
    let mut dir = open_dir_writable(parent, name)?.0;
    // For each directory on the current path: its name, and the subdirectories still to remove.
    let mut levels = vec![(name.to_owned(), remove_files(&dir, before_entry)?)];
    while let Some((_, left)) = levels.last_mut() {
        if let Some(child) = left.pop() {
            dir = open_dir_writable(dir.as_fd(), &child)?.0;
            levels.push((child, remove_files(&dir, before_entry)?));
        } else if let Some((emptied, _)) = levels.pop().filter(|_| !levels.is_empty()) {
            dir = rustix::fs::openat(&dir, c"..", DIR_FLAGS, Mode::empty())?;
            rustix::fs::unlinkat(&dir, &emptied, AtFlags::REMOVEDIR)?;
        }
    }
    Ok(rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

/// Unlinks everything in `dir` except subdirectories, and returns the subdirectories' names.
fn remove_files(
    dir: &OwnedFd,
    before_entry: &mut dyn FnMut() -> io::Result<()>,
) -> io::Result<Vec<CString>> {
    let mut subdirectories = Vec::new();
    for entry in Dir::read_from(dir)? {
        let entry = entry?;
        before_entry()?;
        if ![c".", c".."].contains(&entry.file_name()) {
            match rustix::fs::unlinkat(dir, entry.file_name(), AtFlags::empty()) {
                Err(Errno::ISDIR) => subdirectories.push(entry.file_name().to_owned()),
                result => result?,
            }
        }
    }
    Ok(subdirectories)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drop_removes_unreadable_directories_and_does_not_follow_links() {
        let outside = tempfile::tempdir().unwrap();
        fs::write(outside.path().join("precious"), "x").unwrap();
        let scratch = ScratchDir::new(outside.path()).unwrap();
        let path = scratch.path().to_owned();
        fs::create_dir_all(path.join("a/b/c")).unwrap();
        std::os::unix::fs::symlink(outside.path(), path.join("a/b/link")).unwrap();
        fs::set_permissions(path.join("a/b"), Permissions::from_mode(0o000)).unwrap();
        drop(scratch);
        assert!(!path.exists() && outside.path().join("precious").exists());
    }

    #[test]
    fn recreate_succeeds_only_on_a_free_or_abandoned_path() {
        let parent = tempfile::tempdir().unwrap();
        let live = ScratchDir::new(parent.path()).unwrap();
        let path = live.path().to_owned();
        assert_eq!(ScratchDir::recreate(&path).unwrap_err().kind(), io::ErrorKind::AlreadyExists);
        drop(live);
        fs::create_dir(&path).unwrap();
        fs::write(path.join("theirs"), "x").unwrap();
        assert!(ScratchDir::recreate(&path).is_err() && path.join("theirs").exists());
        fs::write(path.join(MARKER_FILE), "").unwrap();
        assert!(ScratchDir::recreate(&path).is_ok_and(|_held| !path.join("theirs").exists()));
        assert!(ScratchDir::recreate(&parent.path().join("home")).is_err());
    }
}
