//! `fs full`: fills a volume as root and as a user, and verifies that no accepted data is lost.

mod fill;
mod freeze;
mod probes;

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use brownout_base::{Check, Status};
use brownout_block::{FsCapability, FsStep, Volume};
use brownout_process::heartbeat;
use brownout_sys::wait_until;

use self::fill::{FillError, FillResult, FillUser};
pub use self::freeze::{THAW_GUARD_COMMAND, serve_thaw_guard};
use crate::checks::{and_passes_checker, failed_check};
use crate::engine::FsEngine;
use crate::error::FsErrorContext;
use crate::volumes::{WORK_DIR, sync_volume, unmount_and_check};
use crate::{Error, Result};

const MIN_VOLUME_BYTES: u64 = 128 << 20;
/// How long a filesystem may take to free space in the background.
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(60);
/// The percentage of the filled space that must be free again after the files are deleted.
const MIN_RECLAIMED_PERCENT: u64 = 90;

pub(crate) fn full(engine: &FsEngine) -> Result<()> {
    let size = engine.volume_size(MIN_VOLUME_BYTES);
    engine.require_scratch_space(size)?;
    engine.begin_controls();
    partial_fill_control(engine, engine.mount_control(engine.new_volume(size)?)?)?;
    engine.finish_controls();
    for who in [FillUser::Root, FillUser::Unprivileged] {
        engine.run_part(&format!("full/{who}"), || test_full_volume(engine, who, size))?;
    }
    if !engine.has(FsCapability::Freeze) {
        engine.skip("full/freeze", "freezing is not tested: the description's `lacks` lists it");
        return Ok(());
    }
    engine.run_part("full/freeze", || freeze::test_freeze(engine, size))
}

/// The free bytes of the filesystem at `dir`, including any reserved for root.
pub(crate) fn free_bytes(dir: &Path) -> Result<u64> {
    let stats = rustix::fs::statvfs(dir).during(FsStep::Statfs)?;
    Ok(stats.f_bfree.saturating_mul(stats.f_frsize))
}

/// The control: after a partial fill every file must read back intact, and one deliberately changed
/// byte must be detected.
fn partial_fill_control(engine: &FsEngine, mut volume: Volume) -> Result<()> {
    volume.mount()?;
    let work = volume.dir.join(WORK_DIR);
    fill::make_dir(engine, &work)?;
    let fill = FillResult::run(engine, &work, FillUser::Root, free_bytes(&work)? / 4)?;
    volume.remount()?;
    let (intact, damaged) = fill.read_back(&work);
    if let Some(error) = damaged.first().cloned().or(fill.first_error()) {
        return Err(Error::ControlFailed(format!(
            "filling a quarter of the volume failed with {error}. Correct the description, or run `brownout posix` on the filesystem"
        )));
    }
    fill.corrupt_one_byte(&work).during(FsStep::Write)?;
    if intact == 0 || fill.read_back(&work).1.len() != 1 {
        return Err(Error::control_failed("a file with a changed byte reads back as intact"));
    }
    volume.unmount()?;
    let message = format!(
        "a partial fill reads back with {intact} files intact and 0 damaged, and a deliberately changed byte is detected"
    );
    engine.pass("control/capped", message);
    Ok(())
}

/// Fills a new volume as `who`, tests it while it is full, then empties it.
fn test_full_volume(engine: &FsEngine, who: FillUser, size: u64) -> Result<()> {
    engine.begin_phase(format!("filling as {who}"), None);
    let mut volume = engine.new_volume(size)?;
    let id = |name: &str| format!("full/{who}/{name}");
    volume.mount()?;
    let work = volume.dir.join(WORK_DIR);
    fill::make_dir(engine, &work)?;
    if let Err(cause) = probes::create_files(&work, who)? {
        let message = format!(
            "{who} cannot write to the empty volume: {cause}. A FUSE driver needs allow_other"
        );
        // Without file modes, the volume cannot be made writable for another user.
        let status = Status::not_run(engine.has(FsCapability::Modes));
        engine.simple_check(format!("full/{who}"), status, message);
        return Ok(());
    }
    let empty = free_bytes(&work)?;
    let mut fill = FillResult::run(engine, &work, who, size.saturating_mul(2))?;
    engine.sandbox.require_free_space()?;
    let (taken, accepted) = (empty.saturating_sub(free_bytes(&work)?), fill.accepted());
    engine.count("accepted_bytes", accepted);
    if accepted < empty / 4 && fill.refusals.iter().all(FillError::is_no_space) {
        let (accepted, empty) = (accepted >> 20, empty >> 20);
        let cause =
            format!("the volume accepted only {accepted} of {empty} free MiB. Raise --size");
        return Err(Error::NothingToTest(cause));
    }
    engine.check(fill.to_check(id("refusal"), who, empty - taken));
    probes::test_mapping(engine, &work, who, &mut fill, &id("mapping"))?;
    if who == FillUser::Unprivileged {
        probes::test_reserve(engine, &work, &mut fill, &id("reserve"))?;
    }

    engine.begin_phase("reading back", None);
    unmount_and_check(&mut volume)?;
    volume.disks[0].flush_cache()?;
    volume.mount()?;
    let (intact, damaged) = fill.read_back(&work);
    let counts = format!("{intact} files intact and {} damaged", damaged.len());
    engine.count("files_intact_count", intact);
    engine.count("files_damaged_count", damaged.len() as u64);
    if damaged.is_empty() {
        let message = format!("all data that write accepted reads back from the disk: {counts}");
        engine.pass(id("read-back"), message);
    } else {
        let detail = format!("{counts}\n{}", damaged.join("\n"));
        engine.check(failed_check(id("read-back"), "data that write accepted is lost", &detail));
    }

    engine.begin_phase("freeing the space", None);
    test_reclaim(engine, &mut volume, empty, taken, &id("reclaim"))?;
    unmount_and_check(&mut volume)?;
    let checked = and_passes_checker(&volume.description);
    let message = format!("the volume unmounts{checked}, both when full and when emptied");
    engine.pass(id("clean"), message);
    Ok(())
}

/// Runs the description's `reclaim` command, if any, then waits up to `timeout` for `wanted` bytes
/// to be free. Returns the free bytes.
pub(crate) fn wait_for_space(volume: &mut Volume, wanted: u64, timeout: Duration) -> Result<u64> {
    let started = Instant::now();
    sync_volume(&volume.dir).during(FsStep::Sync)?;
    if let Some(script) = volume.description.reclaim.clone() {
        volume.run(FsStep::Reclaim, &script, &[])?;
    }
    let mut free = 0;
    let remaining = timeout.saturating_sub(started.elapsed());
    wait_until::<Error>(remaining, Duration::from_millis(200), || {
        sync_volume(&volume.dir).during(FsStep::Sync)?;
        free = free_bytes(&volume.dir)?;
        heartbeat();
        Ok(free >= wanted)
    })?;
    Ok(free)
}

/// The control for `needs-reclaim`: deletion alone must have `freed` few of the `taken` bytes.
/// Otherwise the check `reclaim_id` would pass even if the `reclaim` command did nothing.
fn removal_control(reclaim_id: &str, freed: u64, taken: u64) -> Check {
    let id = format!("{reclaim_id}-control");
    let amount = format!("deleting the files alone frees {} of {} MiB", freed >> 20, taken >> 20);
    if freed <= taken / 100 * (100 - MIN_RECLAIMED_PERCENT) {
        return Check::new(id, Status::Pass, amount);
    }
    let message = format!(
        "{amount}, so the test does not show that `reclaim` works. If that is intended, remove `needs-reclaim` from the description"
    );
    Check::new(id, Status::CouldNotRun, message)
}

/// Deletes the files, and verifies that their space can be used again. `empty` is the number of
/// free bytes before the fill, and `taken` is the number that the fill used.
fn test_reclaim(
    engine: &FsEngine,
    volume: &mut Volume,
    empty: u64,
    taken: u64,
    id: &str,
) -> Result<()> {
    let work = volume.dir.join(WORK_DIR);
    fs::remove_dir_all(&work).during(FsStep::Removal)?;
    let (free_when_full, mut before_reclaim) = (empty - taken, String::new());
    if engine.description.reclaim.is_some() {
        sync_volume(&volume.dir).during(FsStep::Sync)?;
        let freed = free_bytes(&volume.dir)?.saturating_sub(free_when_full).min(taken);
        before_reclaim = format!(" ({} before `reclaim` ran)", freed >> 20);
        if engine.description.needs_reclaim {
            engine.check(removal_control(id, freed, taken));
        }
    }
    let wanted = free_when_full + taken / 100 * MIN_RECLAIMED_PERCENT;
    let free = wait_for_space(volume, wanted, RECLAIM_TIMEOUT.min(engine.plan.filesystem.limit))?;
    let reclaimed = format!(
        "after the files are deleted, {} of {} MiB are free again{before_reclaim}",
        free.saturating_sub(free_when_full).min(taken) >> 20,
        taken >> 20
    );
    if free < wanted {
        let remedy = "If the filesystem needs a command to free space, set it as `reclaim`";
        engine.fail(id, format!("{reclaimed}. {remedy} in the description"));
        return Ok(());
    }
    fill::make_dir(engine, &work)?;
    let again = FillResult::run(engine, &work, FillUser::Root, taken / 2)?;
    let written = again.accepted() >> 20;
    match again.first_error() {
        None => engine.pass(id, format!("{reclaimed}, and half of that can be written again")),
        Some(error) => engine
            .fail(id, format!("{reclaimed}, but after {written} MiB writing again fails: {error}")),
    }
    Ok(())
}
