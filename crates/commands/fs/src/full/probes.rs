//! Tests on a full volume: stores to a memory mapping must fail, and root must keep its reserve.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use brownout_base::Status;
use brownout_block::FsCapability;
use brownout_sys::FileMapping;

use super::fill::{FillResult, FillUser, FilledFile, open, write_pattern};
use crate::Error;
use crate::engine::{FsEngine, pass_or_fail, report_status};
use crate::error::StepContext;
use crate::pattern::pattern_bytes;

/// The size of a probe file, far more than the space that a fill leaves free.
const PROBE_BYTES: u64 = 1 << 20;
/// The size of the write that tests root's reserve, far less than any real reserve.
const RESERVE_BYTES: u64 = 256 << 10;
const PAGE_BYTES: u64 = 4096;
const PROBE_FILES: [&str; 3] = ["written-first", "mapped", "written-last"];

/// Creates the sparse probe files as `who`, before the volume is full. The inner error means that
/// `who` has no permission to write.
pub(super) fn create_files(work: &Path, who: FillUser) -> Result<io::Result<()>, Error> {
    match who.run(work, |dir| {
        PROBE_FILES.iter().try_for_each(|name| open(dir, name)?.set_len(PROBE_BYTES))
    })? {
        Err(cause)
            if who == FillUser::Unprivileged && cause.kind() == io::ErrorKind::PermissionDenied =>
        {
            Ok(Err(cause))
        }
        made => made.during("write").map(Ok),
    }
}

/// Writes and syncs `len` bytes to the file `name`. Returns what the file accepted, if it could be
/// opened, and the first error.
fn write_and_sync(dir: &File, name: &str, len: u64) -> (Option<FilledFile>, io::Result<()>) {
    let mut file = match open(dir, name) {
        Ok(file) => file,
        Err(error) => return (None, Err(error)),
    };
    let (accepted, refusal) = write_pattern(&mut file, len, len, 64 << 10);
    let written = FilledFile { name: name.to_owned(), key: len, accepted };
    (Some(written), refusal.map_or_else(|| file.sync_all(), Err))
}

/// Stores pages to a mapping until one would raise SIGBUS. Returns the number of bytes stored and
/// the result of `msync`.
fn store_to_mapping(dir: &File, key: u64) -> io::Result<(u64, io::Result<()>)> {
    let mut mapping =
        FileMapping::new(open(dir, PROBE_FILES[1])?.as_fd(), 0, PROBE_BYTES as usize, true, true)?;
    let pages = (0..PROBE_BYTES).step_by(PAGE_BYTES as usize).take_while(|&at| {
        mapping.store_checked(at as usize, &pattern_bytes(key, at, PAGE_BYTES as usize)).is_ok()
    });
    Ok((pages.count() as u64 * PAGE_BYTES, mapping.sync()))
}

/// Verifies that a store to a mapping fails on a volume where `write` fails.
pub(super) fn test_mapping(
    engine: &FsEngine,
    work: &Path,
    who: FillUser,
    fill: &mut FillResult,
    id: &str,
) -> Result<(), Error> {
    if !engine.description.has(FsCapability::Mmap) {
        report_status(
            id,
            Status::Skipped,
            "memory mappings are not tested, because the description's `lacks` lists mmap",
        );
        return Ok(());
    }
    // Space may be freed at any time, so try `write` both before and after the mapping.
    let ((first_file, first), stored, (last_file, last)) = who.run(work, |dir| {
        (
            write_and_sync(dir, PROBE_FILES[0], PROBE_BYTES),
            store_to_mapping(dir, engine.plan.seed),
            write_and_sync(dir, PROBE_FILES[2], PROBE_BYTES),
        )
    })?;
    let (accepted, synced) = stored.during("mapping")?;
    fill.files.push(FilledFile {
        name: PROBE_FILES[1].to_owned(),
        key: engine.plan.seed,
        accepted,
    });
    let msync = synced.map_or_else(|error| error.to_string(), |()| "0".to_owned());
    match (first.is_err() && last.is_err(), accepted < PROBE_BYTES) {
        (true, true) => pass_or_fail(
            id,
            true,
            format!(
                "on the full volume write fails, and a store to a memory mapping also fails after {accepted} bytes"
            ),
        ),
        (true, false) => pass_or_fail(
            id,
            false,
            format!(
                "on the full volume write fails, but a memory mapping accepts {accepted} bytes without SIGBUS. msync returned {msync}"
            ),
        ),
        (false, _) => report_status(
            id,
            Status::Skipped,
            "memory mappings are not tested, because write to a sparse file still succeeds on the full volume",
        ),
    }
    fill.files.extend(first_file.into_iter().chain(last_file));
    Ok(())
}

/// Verifies that root can still write after an unprivileged user has filled the volume.
pub(super) fn test_reserve(
    engine: &FsEngine,
    work: &Path,
    fill: &mut FillResult,
    id: &str,
) -> Result<(), Error> {
    if !engine.description.root_reserve {
        report_status(
            id,
            Status::Skipped,
            "root's reserved space is not tested, because the description does not set `root-reserve`",
        );
        return Ok(());
    }
    let (user_file, user) = FillUser::Unprivileged
        .run(work, |dir| write_and_sync(dir, "reserve-user", RESERVE_BYTES))?;
    let (root_file, root) =
        FillUser::Root.run(work, |dir| write_and_sync(dir, "reserve-root", RESERVE_BYTES))?;
    match (&user, &root) {
        (Err(_), Ok(())) => pass_or_fail(
            id,
            true,
            "after a user fills the volume, that user cannot write but root still can",
        ),
        (Ok(()), _) => pass_or_fail(
            id,
            false,
            format!(
                "the user could not write 512 bytes to the full volume, but then wrote {RESERVE_BYTES} bytes"
            ),
        ),
        (_, Err(cause)) => pass_or_fail(
            id,
            false,
            format!("a user filled the space reserved for root: root's write failed with {cause}"),
        ),
    }
    fill.files.extend(user_file.into_iter().chain(root_file));
    Ok(())
}
