//! Reads the mount table, as `proc_pid_mountinfo(5)` specifies it.
//!
//! The `procfs` crate cannot do this: it fails if any mount point is not UTF-8, and it leaves the
//! escapes in paths.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, CWD, StatxFlags, makedev};

use crate::ProcessNamespaces;

/// One line of a mount table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MountEntry {
    /// The mount's id, which `statx` returns as `stx_mnt_id`.
    pub id: u64,
    /// The filesystem's device number, which `stat` returns as `st_dev`.
    pub device: u64,
    /// The directory of the filesystem that appears at the mount point.
    pub root: PathBuf,
    /// The mount point.
    pub dir: PathBuf,
    /// The filesystem's type, such as `ext4` or `fuse.sshfs`.
    pub fs_type: String,
    /// The options of the filesystem's superblock, separated by commas.
    pub options: String,
}

impl MountEntry {
    /// Whether a FUSE daemon serves the filesystem.
    pub fn is_fuse(&self) -> bool {
        matches!(self.fs_type.split('.').next(), Some("fuse" | "fuseblk"))
    }
}

/// An open mount table. It stays that of the namespace in which it was opened.
#[derive(Debug)]
pub struct MountTableFile(File);

impl MountTableFile {
    /// Opens the table of the calling thread's mount namespace.
    pub fn open() -> io::Result<Self> {
        File::open("/proc/thread-self/mountinfo").map(Self)
    }

    /// Reads the current mounts.
    pub fn read(&self) -> io::Result<Vec<MountEntry>> {
        let (mut file, mut table) = (&self.0, Vec::new());
        file.rewind()?;
        file.read_to_end(&mut table)?;
        let lines = table.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        lines
            .map(|line| parse(line).ok_or_else(|| io::Error::other("malformed mountinfo")))
            .collect()
    }

    /// Whether anything was mounted or unmounted since the last call, or since the table was opened.
    pub fn has_changed(&self) -> io::Result<bool> {
        let mut fds = [PollFd::new(&self.0, PollFlags::PRI)];
        Ok(rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())))? > 0)
    }
}

/// Reads the mount table of the calling thread's mount namespace.
pub fn mount_table() -> io::Result<Vec<MountEntry>> {
    MountTableFile::open()?.read()
}

/// The device number of the file at `path`. Unlike `stat`, this sends no request to the file's FUSE
/// daemon, although the lookup of a name under a FUSE mount does.
pub fn cached_device(path: &Path, follow: bool) -> rustix::io::Result<u64> {
    let mut flags = AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
    flags.set(AtFlags::SYMLINK_NOFOLLOW, !follow);
    // With an empty mask, FUSE gives the device even to a user who may not access the mount.
    let stat = rustix::fs::statx(CWD, path, flags, StatxFlags::empty())?;
    Ok(makedev(stat.stx_dev_major, stat.stx_dev_minor))
}

/// Finds the mount with `id` in the calling thread's mount namespace.
pub fn find_mount(id: u64) -> io::Result<Option<MountEntry>> {
    Ok(mount_table()?.into_iter().find(|mount| mount.id == id))
}

impl ProcessNamespaces {
    /// Reads the mount table of these namespaces.
    pub fn mount_table(self) -> io::Result<Vec<MountEntry>> {
        MountTableFile(File::open(format!("/proc/{}/mountinfo", self.0))?).read()
    }
}

fn parse(line: &[u8]) -> Option<MountEntry> {
    let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
    let separator = fields.iter().position(|field| *field == b"-")?;
    let text = |index: usize| Some(String::from_utf8_lossy(fields.get(index)?).into_owned());
    let path = |index: usize| Some(OsString::from_vec(unescape(fields.get(index)?)?).into());
    let device = text(2)?;
    let (major, minor) = device.split_once(':')?;
    Some(MountEntry {
        device: makedev(major.parse().ok()?, minor.parse().ok()?),
        id: text(0)?.parse().ok()?,
        root: path(3)?,
        dir: path(4)?,
        fs_type: text(separator + 1)?,
        options: text(separator + 3)?,
    })
}

/// Decodes the octal escapes with which the table writes white space and backslashes.
fn unescape(field: &[u8]) -> Option<Vec<u8>> {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut bytes = parts.next()?.to_vec();
    for part in parts {
        let (digits, rest) = part.split_at_checked(3)?;
        bytes.push(u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()?);
        bytes.extend(rest);
    }
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_may_have_escapes_and_bytes_that_are_not_utf_8() {
        let line = b"36 35 98:0 / /a\\040b\\134\xff rw master:1 - fuse.x  rw,allow_other";
        let mount = parse(line).unwrap();
        assert!(mount.is_fuse() && mount.device == makedev(98, 0));
        assert_eq!(mount.dir.into_os_string().into_vec(), b"/a b\\\xff");
        assert_eq!((mount.id, &*mount.fs_type, &*mount.options), (36, "fuse.x", "rw,allow_other"));
        assert!(!mount_table().unwrap().is_empty());
    }
}
