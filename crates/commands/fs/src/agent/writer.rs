//! The writer process that `fs matrix` interrupts, and the verification of its files afterwards.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::{AgentResponse, AgentResult, ScanResult, respond, scan};
use crate::Error;
use crate::engine::sync_volume;
use crate::error::StepContext;
use crate::pattern::pattern_bytes;

/// The hidden subcommand that starts the writer process.
pub const WRITER_COMMAND: &str = "__writer";
/// Files per batch. The last file of a batch and its directory are synced, then acknowledged.
const BATCH_FILES: u64 = 8;
const BATCHES_PER_DIR: u64 = 4;

fn dir_of(batch: u64) -> PathBuf {
    format!("d{}", batch / BATCHES_PER_DIR).into()
}

/// The path and contents of the writer's file with this `number`.
fn numbered_file(key: u64, number: u64) -> (PathBuf, Vec<u8>) {
    let bytes = pattern_bytes(key.wrapping_add(number), 0, (1 + number * 7919 % 20_000) as usize);
    (dir_of(number / BATCH_FILES).join(format!("f{number}")), bytes)
}

fn write_batch(root: &Path, key: u64, batch: u64) -> io::Result<()> {
    let dir = root.join(dir_of(batch));
    if batch.is_multiple_of(BATCHES_PER_DIR) {
        // Some filesystems write their redundant headers only on syncfs.
        sync_volume(root)?;
        fs::create_dir(&dir)?;
        File::open(root)?.sync_all()?;
    }
    for nth in 0..BATCH_FILES {
        let (path, bytes) = numbered_file(key, batch * BATCH_FILES + nth);
        let mut file = File::create_new(root.join(path))?;
        file.write_all(&bytes)?;
        if nth == BATCH_FILES - 1 {
            file.sync_all()?;
        }
    }
    File::open(dir)?.sync_all()
}

/// The main function of the writer process. It writes small files under `root` until it is killed
/// or a write fails, which it reports to the supervisor.
///
/// # Errors
/// If stdout is closed.
pub fn serve_writer(root: &Path, key: u64) -> io::Result<()> {
    for batch in 0.. {
        if let Err(cause) = write_batch(root, key, batch) {
            return respond(&AgentResponse::Finished(AgentResult::Failed(
                "writer".to_owned(),
                cause.to_string(),
            )));
        }
        respond(&AgentResponse::Acknowledged(batch + 1))?;
    }
    Ok(())
}

/// The path and contents of the extra file that is written after recovery.
fn extra_file(key: u64) -> (PathBuf, Vec<u8>) {
    ("afterwards".into(), pattern_bytes(key, 0, 100_000))
}

/// The files that must be durable once `acknowledged` batches have been acknowledged.
fn synced_files(key: u64, acknowledged: u64) -> impl Iterator<Item = (PathBuf, Vec<u8>)> {
    (1..=acknowledged).map(move |batch| numbered_file(key, batch * BATCH_FILES - 1))
}

/// Verifies the contents of `files` under `root`. A mismatch is a failure of `step`.
fn verify_files(
    root: &Path,
    files: impl Iterator<Item = (PathBuf, Vec<u8>)>,
    step: &'static str,
) -> Result<(), Error> {
    for (path, bytes) in files {
        let problem = match brownout_sys::if_present(fs::read(root.join(&path))).during("read")? {
            Some(found) if found == bytes => continue,
            Some(found) => {
                format!(
                    "its {} bytes differ from the {} that were written",
                    found.len(),
                    bytes.len()
                )
            }
            None => "it is missing".to_owned(),
        };
        return Err(Error::step(step, format!("{} was synced, but {problem}", path.display())));
    }
    Ok(())
}

/// Verifies a recovered volume: it must be fully readable, hold every acknowledged file, and accept
/// a new file.
pub(super) fn verify_recovery(
    root: &Path,
    key: u64,
    acknowledged: u64,
) -> Result<ScanResult, Error> {
    let scan = scan::scan_volume(root, false);
    if let Some(error) = &scan.first_error {
        return Err(Error::step("read", error));
    }
    verify_files(root, synced_files(key, acknowledged), "comparison")?;
    let (path, bytes) = extra_file(key);
    File::create_new(root.join(path))
        .and_then(|mut file| file.write_all(&bytes).and_then(|()| file.sync_all()))
        .during("further write")?;
    Ok(scan)
}

/// Verifies the files again after a remount. A faulty recovery may have reused the blocks of an
/// acknowledged file for the new file.
pub(super) fn verify_remount(
    root: &Path,
    key: u64,
    acknowledged: u64,
) -> Result<ScanResult, Error> {
    let files = synced_files(key, acknowledged).chain([extra_file(key)]);
    verify_files(root, files, "second comparison").map(|()| ScanResult::default())
}
