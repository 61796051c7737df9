//! Creates a missing mount point that only the current mount namespace sees.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, mount, mount_bind_recursive};

use crate::if_present;

/// Each entry of a replaced directory costs one mount, and a namespace may have 100,000.
const MAX_ENTRIES: usize = 10_000;

/// Creates the directory `path` if it is missing, without writing to any existing filesystem.
/// `path` must be absolute and have no symlink, and the mount namespace must be private.
///
/// The nearest ancestor that exists is covered with a tmpfs, in which each of the ancestor's
/// entries is mounted again. So everything else stays at its path.
pub(crate) fn create_privately(path: &Path) -> io::Result<()> {
    for ancestor in path.ancestors() {
        if if_present(fs::symlink_metadata(ancestor))?.is_none() {
            continue;
        }
        if ancestor != path {
            cover_with_tmpfs(ancestor)?;
            fs::create_dir_all(path)?;
        }
        break;
    }
    Ok(())
}

fn cover_with_tmpfs(dir: &Path) -> io::Result<()> {
    let entries: Vec<fs::DirEntry> = fs::read_dir(dir)?.collect::<io::Result<_>>()?;
    if entries.len() > MAX_ENTRIES {
        return Err(io::Error::other(format!("{dir:?} has more than {MAX_ENTRIES} entries")));
    }
    let covered = File::open(dir)?;
    let covered_path = PathBuf::from(format!("/proc/self/fd/{}", covered.as_raw_fd()));
    let options =
        std::ffi::CString::new(format!("mode={:o}", covered.metadata()?.mode() & 0o7777))?;
    mount("tmpfs", dir, "tmpfs", MountFlags::empty(), &*options)?;
    // A lookup starts below any mount on the root directory, and enters that mount only at `..`.
    let is_root = dir.parent().is_none();
    let tmpfs = if is_root { Path::new("/..") } else { dir };
    for entry in entries {
        let name = entry.file_name();
        // Another process may have removed the entry since it was listed.
        if_present(mount_again(&covered_path.join(&name), &tmpfs.join(&name)))?;
    }
    if is_root {
        std::os::unix::fs::chroot(tmpfs)?;
    }
    Ok(())
}

/// Makes the file or directory `source` appear at the new path `target`.
fn mount_again(source: &Path, target: &Path) -> io::Result<()> {
    let metadata = fs::symlink_metadata(source)?;
    if metadata.is_symlink() {
        return symlink(fs::read_link(source)?, target);
    } else if metadata.is_dir() {
        fs::create_dir(target)?;
    } else {
        File::create_new(target)?;
    }
    Ok(mount_bind_recursive(source, target)?)
}
