//! Lists directories by calling `getdents64` directly, so that a case can choose the buffer size.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use brownout_process::heartbeat;
use rustix::fs::{self, RawDir, SeekFrom};

use super::SyscallResult;
use crate::call::{FileKind, ListMode};
use crate::call_result::{CallOutput, ListedEntry, is_dot_entry};

pub(super) const DEFAULT_BUF_LEN: usize = 32 << 10;
/// Stops a listing that loops forever. No case creates this many entries.
const MAX_ENTRIES: usize = 20_000;

/// Continues listing `fd` from its current offset. `dir` is the directory's path.
pub(super) fn list(fd: BorrowedFd<'_>, dir: &str, buf_len: usize, mode: ListMode) -> SyscallResult {
    let mut buffer = vec![MaybeUninit::<u8>::uninit(); buf_len];
    let mut entries = Vec::new();
    while entries.len() < MAX_ENTRIES {
        heartbeat();
        let mut batch = RawDir::new(fd, &mut buffer);
        let before = entries.len();
        while let Some(entry) = batch.next().transpose()? {
            let name = entry.file_name().to_string_lossy().into_owned();
            let kind = FileKind::from_mode(entry.file_type().as_raw_mode());
            entries.push(ListedEntry { name, ino: entry.ino(), kind });
            if mode == ListMode::Seeking {
                fs::seek(fd, SeekFrom::Start(entry.next_entry_cookie()))?;
                break;
            }
            if batch.is_buffer_empty() {
                break;
            }
        }
        if entries.len() == before || mode == ListMode::OneBatch {
            return Ok(CallOutput::Entries(entries, mode != ListMode::OneBatch));
        }
        // Names come from the filesystem under test, so skip any that would escape the directory.
        let to_remove = entries[before..].iter().filter(|entry| {
            mode == ListMode::Removing && !is_dot_entry(&entry.name) && !entry.name.contains('/')
        });
        for entry in to_remove {
            heartbeat();
            // If an entry is listed twice, report the duplicate rather than the second unlink's
            // ENOENT.
            match fs::unlink(format!("{dir}/{}", entry.name)) {
                Err(rustix::io::Errno::NOENT) => {}
                removed => removed?,
            }
        }
    }
    Ok(CallOutput::Entries(entries, true))
}

/// Creates the file `name` in a new directory, and returns the names that listing the directory
/// shows.
pub(super) fn name_round_trip(name: &[u8]) -> SyscallResult {
    let path = Path::new("round-trip").join(OsStr::from_bytes(name));
    std::fs::create_dir("round-trip")?;
    std::fs::File::create_new(&path)?;
    let mut listed = Vec::new();
    for entry in std::fs::read_dir("round-trip")?.take(MAX_ENTRIES) {
        listed.extend(entry?.file_name().as_bytes());
    }
    std::fs::remove_file(path)?;
    std::fs::remove_dir("round-trip")?;
    Ok(CallOutput::Bytes(listed))
}
