//! Reads a directory with `getdents64` itself, so that the buffer is as small as a case wants.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, FileType, RawDir, SeekFrom};

use super::Outcome;
use crate::answer::{Entry, Reply, is_dots};
use crate::call::{Kind, Listing};
use crate::pulse::Pulse;

pub(super) const USUAL_ROOM: usize = 32 << 10;
/// A listing that goes round in circles is cut off here, which is more than any case makes.
const MOST_ENTRIES: usize = 20_000;

/// Reads on in `fd`, which is the directory `dir`.
pub(super) fn list(
    fd: BorrowedFd<'_>,
    dir: &str,
    room: usize,
    how: Listing,
    pulse: &Pulse,
) -> Outcome {
    let (mut buffer, mut entries) = (vec![MaybeUninit::<u8>::uninit(); room], Vec::new());
    while entries.len() < MOST_ENTRIES {
        pulse.beat();
        let (mut batch, before) = (RawDir::new(fd, &mut buffer), entries.len());
        while let Some(entry) = batch.next().transpose()? {
            let kind = Some(entry.file_type())
                .filter(|kind| *kind != FileType::Unknown)
                .and_then(|kind| Kind::of(kind.as_raw_mode()));
            entries.push(Entry {
                name: entry.file_name().to_string_lossy().into_owned(),
                ino: entry.ino(),
                kind,
            });
            if how == Listing::Seeking {
                fs::seek(fd, SeekFrom::Start(entry.next_entry_cookie()))?;
                break;
            }
            if batch.is_buffer_empty() {
                break;
            }
        }
        if entries.len() == before || how == Listing::OneBatch {
            return Ok(Reply::Entries(std::mem::take(&mut entries), how != Listing::OneBatch));
        }
        // A name is the filesystem's word, and must not lead out of the directory.
        let doomed = entries[before..].iter().filter(|entry| {
            how == Listing::Removing && !is_dots(&entry.name) && !entry.name.contains('/')
        });
        for entry in doomed.inspect(|_| pulse.beat()) {
            // One that is listed twice is the finding, and not that it has gone.
            match fs::unlink(format!("{dir}/{}", entry.name)) {
                Err(rustix::io::Errno::NOENT) => {}
                removed => removed?,
            }
        }
    }
    Ok(Reply::Entries(entries, true))
}

/// Gives what is listed in a new directory once the file `name` has been made there.
pub(super) fn spell(name: &[u8]) -> Outcome {
    let path = Path::new("spelt").join(OsStr::from_bytes(name));
    std::fs::create_dir("spelt")?;
    std::fs::File::create_new(&path)?;
    let mut listed = Vec::new();
    for entry in std::fs::read_dir("spelt")?.take(MOST_ENTRIES) {
        listed.extend(entry?.file_name().as_bytes());
    }
    std::fs::remove_file(path)?;
    std::fs::remove_dir("spelt")?;
    Ok(Reply::Bytes(listed))
}
