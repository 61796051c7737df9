//! The writer process that `fs matrix` interrupts, and the verification of its files afterwards.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use brownout_block::FsStep;

use super::scan::scan_volume;
use crate::engine::SupervisorConnection;
use crate::error::FsErrorContext;
use crate::pattern::pattern_bytes;
use crate::protocol::{DiskResult, FsResponse};
use crate::volumes::sync_volume;
use crate::{Error, Result};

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

/// Writes small files under `root` until this process is killed or a write fails.
pub(crate) fn run_writer(supervisor: SupervisorConnection, root: &Path, key: u64) -> Result<()> {
    for batch in 0.. {
        match write_batch(root, key, batch) {
            Ok(()) => supervisor.send(&FsResponse::Acknowledged(batch + 1)),
            Err(cause) if cause.kind() == io::ErrorKind::StorageFull => {
                return Err(Error::VolumeTooSmall(cause.to_string()));
            }
            Err(cause) => {
                let result = DiskResult::Failed(FsStep::Writer, cause.to_string());
                supervisor.send(&FsResponse::DiskDone(result));
                break;
            }
        }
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
    step: FsStep,
) -> Result<()> {
    for (path, bytes) in files {
        let problem =
            match brownout_sys::if_present(fs::read(root.join(&path))).during(FsStep::Read)? {
                Some(found) if found == bytes => continue,
                Some(found) => {
                    format!("its {} bytes differ from the {} written", found.len(), bytes.len())
                }
                None => "it is missing".to_owned(),
            };
        return Err(Error::step(step, format!("{} was synced, but {problem}", path.display())));
    }
    Ok(())
}

/// Verifies a recovered volume: it must be fully readable, hold every acknowledged file, and accept
/// a new file.
pub(super) fn verify_recovery(root: &Path, key: u64, acknowledged: u64) -> Result<()> {
    if let Some(error) = scan_volume(root, false).first_error {
        return Err(Error::step(FsStep::Read, error));
    }
    verify_files(root, synced_files(key, acknowledged), FsStep::Comparison)?;
    let (path, bytes) = extra_file(key);
    let mut file = File::create_new(root.join(path)).during(FsStep::FurtherWrite)?;
    file.write_all(&bytes).and_then(|()| file.sync_all()).during(FsStep::FurtherWrite)
}

/// Verifies the files again after a remount. A faulty recovery may have reused the blocks of an
/// acknowledged file for the new file.
pub(super) fn verify_remount(root: &Path, key: u64, acknowledged: u64) -> Result<()> {
    let files = synced_files(key, acknowledged).chain([extra_file(key)]);
    verify_files(root, files, FsStep::SecondComparison)
}
