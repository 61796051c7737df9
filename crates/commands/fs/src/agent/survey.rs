//! Reads all of a volume that may be damaged, and perhaps writes to it.
//!
//! Damage can make a directory hold itself, a file endless, or a name a link or a device. So all is
//! bounded, only regular files are opened, and no link is followed.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::Seen;
use crate::stuff::stuff;

const MOST_NAMES: u64 = 20_000;
const MOST_DEPTH: usize = 32;
const MOST_FILE_BYTES: u64 = 16 << 20;
const MOST_BYTES: u64 = 256 << 20;
const WRITTEN_BYTES: usize = 256 << 10;
const CAREFULLY: i32 = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).bits().cast_signed();

struct Survey<'a> {
    root: &'a Path,
    seen: Seen,
    buffer: Vec<u8>,
    /// The regular files in the root.
    files: Vec<PathBuf>,
}

/// Every call may fail, and the rest are made all the same.
pub(super) fn survey(root: &Path, writes: bool) -> Seen {
    let mut survey =
        Survey { root, seen: Seen::default(), buffer: vec![0; 128 << 10], files: Vec::new() };
    survey.note(root, rustix::fs::statvfs(root).map_err(Into::into));
    survey.list(root, 0);
    if writes {
        survey.write();
    }
    survey.seen
}

impl Survey<'_> {
    fn note<T>(&mut self, path: &Path, result: io::Result<T>) -> Option<T> {
        let cause = match result {
            Ok(value) => return Some(value),
            Err(cause) => cause,
        };
        self.seen.is_orphaned |=
            matches!(Errno::from_io_error(&cause), Some(Errno::NOTCONN | Errno::CONNABORTED));
        let below = path.strip_prefix(self.root).unwrap_or(path);
        self.seen.error.get_or_insert_with(|| format!("/{}: {cause}", below.display()));
        None
    }

    fn list(&mut self, dir: &Path, depth: usize) {
        let Some(entries) = self.note(dir, fs::read_dir(dir)) else { return };
        for entry in entries {
            let Some(entry) = self.note(dir, entry).filter(|_| self.seen.names < MOST_NAMES) else {
                return;
            };
            self.seen.names += 1;
            let path = entry.path();
            let Some(found) = self.note(&path, entry.metadata()) else { continue };
            let read = self.read(&path, &found).and_then(|()| self.read_attributes(&path));
            self.note(&path, read);
            if found.is_dir() && depth < MOST_DEPTH {
                self.list(&path, depth + 1);
            } else if found.is_file() && depth == 0 {
                self.files.push(path);
            }
        }
    }

    fn read(&mut self, path: &Path, found: &fs::Metadata) -> io::Result<()> {
        if found.is_symlink() {
            fs::read_link(path)?;
        } else if found.is_file() {
            let most = MOST_FILE_BYTES.min(MOST_BYTES.saturating_sub(self.seen.bytes));
            let mut file =
                File::options().read(true).custom_flags(CAREFULLY).open(path)?.take(most);
            while let len @ 1.. = file.read(&mut self.buffer)? {
                self.seen.bytes += len as u64;
            }
        }
        Ok(())
    }

    fn read_attributes(&mut self, path: &Path) -> io::Result<()> {
        let (names, value) = self.buffer.split_at_mut(4096);
        let len = match rustix::fs::llistxattr(path, &mut *names) {
            Err(Errno::NOTSUP) => 0,
            listed => listed?,
        };
        for name in names[..len].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
            rustix::fs::lgetxattr(path, name, &mut value[..4096])?;
        }
        Ok(())
    }

    /// Allocates, frees and renames, in the root alone.
    fn write(&mut self) {
        let (root, data) = (self.root, stuff(0, 0, WRITTEN_BYTES));
        let (new, dir) = (root.join("brownout-file"), root.join("brownout-dir"));
        self.note(&new, File::create_new(&new).and_then(|mut file| file.write_all(&data)));
        self.note(&dir, fs::create_dir(&dir));
        self.files.sort();
        if let Some(last) = self.files.pop() {
            self.note(&last, fs::remove_file(&last));
        }
        if let Some(other) = self.files.pop() {
            let file = File::options().append(true).custom_flags(CAREFULLY).open(&other);
            self.note(&other, file.and_then(|mut file| file.write_all(&data[..5000])));
            self.note(&other, fs::rename(&other, root.join("brownout-moved")));
        }
        self.note(root, crate::engine::sync_volume(root));
    }
}
