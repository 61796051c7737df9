//! The crash matrix's writer, and what must be left of its work.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::{Outcome, Reply, Seen, reply, survey};
use crate::Error;
use crate::engine::sync_volume;
use crate::error::During;
use crate::stuff::stuff;

/// The hidden command that is the writer.
pub const WRITER: &str = "__writer";
/// The last file of each batch is synced, with its directory, and acknowledged.
const BATCH: u64 = 8;
const BATCHES_IN_A_DIRECTORY: u64 = 4;

fn dir_of(batch: u64) -> PathBuf {
    format!("d{}", batch / BATCHES_IN_A_DIRECTORY).into()
}

/// The path and the bytes of a file.
fn file(key: u64, number: u64) -> (PathBuf, Vec<u8>) {
    let bytes = stuff(key.wrapping_add(number), 0, (1 + number * 7919 % 20_000) as usize);
    (dir_of(number / BATCH).join(format!("f{number}")), bytes)
}

fn write_batch(root: &Path, key: u64, batch: u64) -> io::Result<()> {
    let dir = root.join(dir_of(batch));
    if batch.is_multiple_of(BATCHES_IN_A_DIRECTORY) {
        // Some filesystems write their headers only for this.
        sync_volume(root)?;
        fs::create_dir(&dir)?;
        File::open(root)?.sync_all()?;
    }
    for nth in 0..BATCH {
        let (path, bytes) = file(key, batch * BATCH + nth);
        let mut file = File::create_new(root.join(path))?;
        file.write_all(&bytes)?;
        if nth == BATCH - 1 {
            file.sync_all()?;
        }
    }
    File::open(dir)?.sync_all()
}

/// Writes small files under `root` until it is killed. If it cannot, it says so.
///
/// # Errors
/// If nobody is listening.
pub fn write_for_ever(root: &Path, key: u64) -> io::Result<()> {
    for batch in 0.. {
        if let Err(cause) = write_batch(root, key, batch) {
            return reply(&Reply::Outcome(Outcome::Refused(
                "writer".to_owned(),
                cause.to_string(),
            )));
        }
        reply(&Reply::Acknowledged(batch + 1))?;
    }
    Ok(())
}

/// The file that is written after recovery.
fn further(key: u64) -> (PathBuf, Vec<u8>) {
    ("afterwards".into(), stuff(key, 0, 100_000))
}

/// The files of so many `acknowledged` batches.
fn synced(key: u64, acknowledged: u64) -> impl Iterator<Item = (PathBuf, Vec<u8>)> {
    (1..=acknowledged).map(move |batch| file(key, batch * BATCH - 1))
}

/// Requires `files` to be under `root`. If one is not, that `step` has failed.
fn compare(
    root: &Path,
    files: impl Iterator<Item = (PathBuf, Vec<u8>)>,
    step: &'static str,
) -> Result<(), Error> {
    for (path, bytes) in files {
        let how = match brownout_sys::if_present(fs::read(root.join(&path))).during("read")? {
            Some(found) if found == bytes => continue,
            Some(found) => {
                format!("it holds {} bytes that are not the {} written", found.len(), bytes.len())
            }
            None => "it is missing".to_owned(),
        };
        return Err(Error::step(step, format!("{} was synced, and {how}", path.display())));
    }
    Ok(())
}

/// Requires the volume at `root` to read whole, to hold the files of so many `acknowledged` batches, and to take another.
pub(super) fn recover(root: &Path, key: u64, acknowledged: u64) -> Result<Seen, Error> {
    let seen = survey::survey(root, false);
    if let Some(error) = &seen.error {
        return Err(Error::step("read", error));
    }
    compare(root, synced(key, acknowledged), "comparison")?;
    let (path, bytes) = further(key);
    File::create_new(root.join(path))
        .and_then(|mut file| file.write_all(&bytes).and_then(|()| file.sync_all()))
        .during("further write")?;
    Ok(seen)
}

/// Requires it to hold all of those still, as it may have given their space to the last.
pub(super) fn confirm(root: &Path, key: u64, acknowledged: u64) -> Result<Seen, Error> {
    let files = synced(key, acknowledged).chain([further(key)]);
    compare(root, files, "second comparison").map(|()| Seen::default())
}
