//! Reads everything on a volume that may be corrupt, and optionally writes to it.
//!
//! Corruption can make a directory contain itself, make a file endless, or turn a file into a
//! symbolic link or a device. So every loop is bounded, only regular files are opened, and no link
//! is followed.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::pattern::pattern_bytes;
use crate::protocol::VolumeScanResult;

const MAX_NAMES: u64 = 20_000;
const MAX_DEPTH: usize = 32;
const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_TOTAL_BYTES: u64 = 256 << 20;
const WRITTEN_BYTES: usize = 256 << 10;
const SAFE_OPEN_FLAGS: i32 = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).bits().cast_signed();

struct VolumeScanner<'a> {
    root: &'a Path,
    result: VolumeScanResult,
    buffer: Vec<u8>,
    /// The regular files in the root directory, which the write test may modify.
    files: Vec<PathBuf>,
}

/// Scans the volume at `root`. The scan continues after errors, and records the first.
pub(super) fn scan_volume(root: &Path, writes: bool) -> VolumeScanResult {
    let buffer = vec![0; 128 << 10];
    let mut scanner =
        VolumeScanner { root, result: VolumeScanResult::default(), buffer, files: Vec::new() };
    scanner.record(root, rustix::fs::statvfs(root).map_err(Into::into));
    scanner.scan_dir(root, 0);
    if writes {
        scanner.write();
    }
    scanner.result
}

impl VolumeScanner<'_> {
    /// Returns the value of `result`, or records its error against `path`.
    fn record<T>(&mut self, path: &Path, result: io::Result<T>) -> Option<T> {
        let cause = match result {
            Ok(value) => return Some(value),
            Err(cause) => cause,
        };
        self.result.driver_exited |=
            matches!(Errno::from_io_error(&cause), Some(Errno::NOTCONN | Errno::CONNABORTED));
        let relative = path.strip_prefix(self.root).unwrap_or(path);
        self.result.first_error.get_or_insert_with(|| format!("/{}: {cause}", relative.display()));
        None
    }

    fn scan_dir(&mut self, dir: &Path, depth: usize) {
        let Some(entries) = self.record(dir, fs::read_dir(dir)) else { return };
        for entry in entries {
            let Some(entry) = self.record(dir, entry).filter(|_| self.result.names < MAX_NAMES)
            else {
                return;
            };
            self.result.names += 1;
            let path = entry.path();
            let Some(metadata) = self.record(&path, entry.metadata()) else { continue };
            let read = self.read(&path, &metadata).and_then(|()| self.read_xattrs(&path));
            self.record(&path, read);
            if metadata.is_dir() && depth < MAX_DEPTH {
                self.scan_dir(&path, depth + 1);
            } else if metadata.is_file() && depth == 0 {
                self.files.push(path);
            }
        }
    }

    fn read(&mut self, path: &Path, metadata: &fs::Metadata) -> io::Result<()> {
        if metadata.is_symlink() {
            fs::read_link(path)?;
        } else if metadata.is_file() {
            let limit = MAX_FILE_BYTES.min(MAX_TOTAL_BYTES.saturating_sub(self.result.bytes));
            let mut file =
                File::options().read(true).custom_flags(SAFE_OPEN_FLAGS).open(path)?.take(limit);
            while let len @ 1.. = file.read(&mut self.buffer)? {
                self.result.bytes += len as u64;
            }
        }
        Ok(())
    }

    fn read_xattrs(&mut self, path: &Path) -> io::Result<()> {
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

    /// Creates, removes, appends to and renames files, in the root directory only.
    fn write(&mut self) {
        let (root, data) = (self.root, pattern_bytes(0, 0, WRITTEN_BYTES));
        let (new, dir) = (root.join("brownout-file"), root.join("brownout-dir"));
        self.record(&new, File::create_new(&new).and_then(|mut file| file.write_all(&data)));
        self.record(&dir, fs::create_dir(&dir));
        self.files.sort();
        if let Some(last) = self.files.pop() {
            self.record(&last, fs::remove_file(&last));
        }
        if let Some(other) = self.files.pop() {
            let file = File::options().append(true).custom_flags(SAFE_OPEN_FLAGS).open(&other);
            self.record(&other, file.and_then(|mut file| file.write_all(&data[..5000])));
            self.record(&other, fs::rename(&other, root.join("brownout-moved")));
        }
        self.record(root, crate::volumes::sync_volume(root));
    }
}
