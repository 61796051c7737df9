//! Tests on a full volume: stores to a memory mapping must fail, and root must keep its reserve.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use brownout_block::{FsCapability, FsStep};
use brownout_sys::FileMapping;

use super::fill::{FillResult, FillUser, FilledFile, open, write_pattern};
use crate::Result;
use crate::engine::FsEngine;
use crate::error::FsErrorContext;
use crate::pattern::pattern_bytes;

/// The size of a probe file, far more than the space that a fill leaves free.
const PROBE_BYTES: u64 = 1 << 20;
/// The size of the write that tests root's reserve, far less than any real reserve.
const RESERVE_BYTES: u64 = 256 << 10;
const PAGE_BYTES: u64 = 4096;
const PROBE_FILES: [&str; 3] = ["written-first", "mapped", "written-last"];

/// Creates the sparse probe files as `who`, before the volume is full. The inner error means that
/// `who` has no permission to write.
pub(super) fn create_files(work: &Path, who: FillUser) -> Result<io::Result<()>> {
    let create =
        |dir: &File| PROBE_FILES.iter().try_for_each(|name| open(dir, name)?.set_len(PROBE_BYTES));
    let may_be_denied = who == FillUser::Unprivileged;
    match who.run(work, create)? {
        Err(cause) if may_be_denied && cause.kind() == io::ErrorKind::PermissionDenied => {
            Ok(Err(cause))
        }
        created => created.during(FsStep::Write).map(Ok),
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
) -> Result<()> {
    if !engine.has(FsCapability::Mmap) {
        engine.skip(id, "memory mappings are not tested: the description's `lacks` lists mmap");
        return Ok(());
    }
    // Space may be freed at any time, so try `write` both before and after the mapping.
    let key = engine.plan.seed;
    let (first_file, first) =
        who.run(work, |dir| write_and_sync(dir, PROBE_FILES[0], PROBE_BYTES))?;
    let (accepted, synced) =
        who.run(work, |dir| store_to_mapping(dir, key))?.during(FsStep::Mapping)?;
    let (last_file, last) =
        who.run(work, |dir| write_and_sync(dir, PROBE_FILES[2], PROBE_BYTES))?;
    fill.files.push(FilledFile { name: PROBE_FILES[1].to_owned(), key, accepted });
    if first.is_ok() || last.is_ok() {
        engine.skip(id, "memory mappings are not tested: write to a sparse file still succeeds");
    } else if accepted < PROBE_BYTES {
        let message = format!(
            "write fails, and a store to a memory mapping also fails after {accepted} bytes"
        );
        engine.pass(id, message);
    } else {
        let msync = synced.map_or_else(|error| error.to_string(), |()| "0".to_owned());
        let message =
            format!("write fails, but a memory mapping accepts {accepted} bytes without SIGBUS");
        engine.fail(id, format!("{message}. msync returned {msync}"));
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
) -> Result<()> {
    if !engine.description.root_reserve {
        engine.skip(id, "root's reserve is not tested: the description has no `root-reserve`");
        return Ok(());
    }
    let (user_file, user) = FillUser::Unprivileged
        .run(work, |dir| write_and_sync(dir, "reserve-user", RESERVE_BYTES))?;
    let (root_file, root) =
        FillUser::Root.run(work, |dir| write_and_sync(dir, "reserve-root", RESERVE_BYTES))?;
    match (user, root) {
        (Err(_), Ok(())) => engine.pass(id, "after a user fills the volume, only root can write"),
        (Ok(()), _) => engine
            .fail(id, format!("the user was refused 512 bytes, but then wrote {RESERVE_BYTES}")),
        (_, Err(cause)) => {
            engine.fail(id, format!("a user filled root's reserved space: root gets {cause}"))
        }
    }
    fill.files.extend(user_file.into_iter().chain(root_file));
    Ok(())
}
