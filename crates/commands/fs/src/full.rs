//! `fs full`: fills a volume as root and as a user, and verifies that no accepted data is lost.

mod fill;
mod freeze;
mod probes;

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use brownout_base::{Check, Status};
use brownout_block::{FsCapability, Volume};

use self::fill::{FillResult, FillUser};
pub use self::freeze::{THAW_GUARD_COMMAND, serve_thaw_guard};
use crate::Error;
use crate::engine::{
    FsEngine, begin_phase, count, failed_check, heartbeat, pass_or_fail, report_status, sync_volume,
};
use crate::error::StepContext;

const MIN_VOLUME_BYTES: u64 = 128 << 20;
/// How long a filesystem may take to free space in the background.
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(60);
/// The percentage of the filled space that must be free again after the files are deleted.
const MIN_RECLAIMED_PERCENT: u64 = 90;
const WORK_DIR: &str = "work";

pub(crate) fn full(engine: &FsEngine) -> Result<(), Error> {
    let size = engine.volume_size(MIN_VOLUME_BYTES);
    engine.require_scratch_space(size)?;
    begin_phase("running the controls", None);
    let mut volume = engine.new_volume(size, 1)?;
    engine.mount_control(&mut volume)?;
    partial_fill_control(engine, volume)?;
    engine.finish_controls();
    for who in [FillUser::Root, FillUser::Unprivileged] {
        engine.run_part(&format!("full/{who}"), || test_full_volume(engine, who, size))?;
    }
    if engine.description.has(FsCapability::Freeze) {
        engine.run_part("full/freeze", || freeze::test_freeze(engine, size))
    } else {
        report_status(
            "full/freeze",
            Status::Skipped,
            "freezing is not tested, because the description's `lacks` lists it",
        );
        Ok(())
    }
}

/// The free bytes of the filesystem at `dir`, including any reserved for root.
pub(crate) fn free_bytes(dir: &Path) -> Result<u64, Error> {
    rustix::fs::statvfs(dir)
        .map(|stats| stats.f_bfree.saturating_mul(stats.f_frsize))
        .during("statfs")
}

/// The control: after a partial fill every file must read back intact, and one deliberately changed
/// byte must be detected.
fn partial_fill_control(engine: &FsEngine, mut volume: Volume) -> Result<(), Error> {
    volume.mount()?;
    let work = volume.dir.join(WORK_DIR);
    fill::make_dir(engine, &work)?;
    let fill = FillResult::run(engine, &work, FillUser::Root, free_bytes(&work)? / 4)?;
    volume.remount()?;
    let (intact, damaged) = fill.read_back(&work);
    if let Some(error) =
        damaged.first().or(fill.refusals.keys().next()).or(fill.sync_errors.first())
    {
        return Err(Error::ControlFailed(format!(
            "filling a quarter of the volume failed with {error}. Correct the description, or run `brownout posix` on the filesystem"
        )));
    }
    fill.corrupt_one_byte(&work).during("write")?;
    if intact == 0 || fill.read_back(&work).1.len() != 1 {
        return Err(Error::ControlFailed(
            "a file with a changed byte reads back as intact".to_owned(),
        ));
    }
    volume.unmount()?;
    report_status(
        "control/capped",
        Status::Pass,
        format!(
            "a partial fill reads back with {intact} files intact and 0 damaged, and a deliberately changed byte is detected"
        ),
    );
    Ok(())
}

/// Fills a new volume as `who`, tests it while it is full, then empties it.
fn test_full_volume(engine: &FsEngine, who: FillUser, size: u64) -> Result<(), Error> {
    begin_phase(format!("filling as {who}"), None);
    let (mut volume, id) = (engine.new_volume(size, 1)?, |what: &str| format!("full/{who}/{what}"));
    volume.mount()?;
    let work = volume.dir.join(WORK_DIR);
    fill::make_dir(engine, &work)?;
    if let Err(cause) = probes::create_files(&work, who)? {
        report_status(
            format!("full/{who}"),
            // Without file modes, the volume cannot be made writable for another user.
            Status::not_run(engine.description.has(FsCapability::Modes)),
            format!(
                "{who} cannot write to the empty volume: {cause}. A FUSE driver needs allow_other"
            ),
        );
        return Ok(());
    }
    let empty = free_bytes(&work)?;
    let mut fill = FillResult::run(engine, &work, who, size.saturating_mul(2))?;
    engine.sandbox.require_free_space()?;
    let (taken, accepted) = (empty.saturating_sub(free_bytes(&work)?), fill.accepted());
    count("accepted_bytes", accepted);
    if accepted < empty / 4 && fill.refusals.keys().all(|refusal| fill::is_space_error(refusal)) {
        return Err(Error::NothingToTest(format!(
            "the volume accepted only {} MiB of its {} MiB of free space. Raise --size",
            accepted >> 20,
            empty >> 20
        )));
    }
    crate::engine::send_check(fill.to_check(id("refusal"), who, empty - taken));
    probes::test_mapping(engine, &work, who, &mut fill, &id("mapping"))?;
    if who == FillUser::Unprivileged {
        probes::test_reserve(engine, &work, &mut fill, &id("reserve"))?;
    }

    begin_phase("reading back", None);
    volume.unmount()?;
    volume.run_checker()?;
    volume.disks[0].flush_cache()?;
    volume.mount()?;
    let (intact, damaged) = fill.read_back(&work);
    let counts = format!("{intact} files intact and {} damaged", damaged.len());
    count("files_intact_count", intact);
    count("files_damaged_count", damaged.len() as u64);
    if damaged.is_empty() {
        let message = format!("all data that write accepted reads back from the disk: {counts}");
        report_status(id("read-back"), Status::Pass, message);
    } else {
        let detail = format!("{counts}\n{}", damaged.join("\n"));
        crate::engine::send_check(failed_check(
            id("read-back"),
            "data that write accepted is lost",
            &detail,
        ));
    }

    begin_phase("freeing the space", None);
    test_reclaim(engine, &mut volume, (empty, taken), &id("reclaim"))?;
    volume.unmount()?;
    volume.run_checker()?;
    report_status(
        id("clean"),
        Status::Pass,
        format!(
            "the volume unmounts{}, both when full and after it is emptied",
            if volume.description.has_checker() {
                " and passes the filesystem checker"
            } else {
                ""
            }
        ),
    );
    Ok(())
}

/// Runs the description's `reclaim` command, if any, then waits up to `timeout` for `wanted` bytes
/// to be free. Returns the free bytes.
pub(crate) fn wait_for_space(
    volume: &mut Volume,
    wanted: u64,
    timeout: Duration,
) -> Result<u64, Error> {
    let started = Instant::now();
    sync_volume(&volume.dir).during("sync")?;
    if let Some(script) = volume.description.reclaim.clone() {
        volume.run("reclaim", &script, &[])?;
    }
    loop {
        let free =
            sync_volume(&volume.dir).during("sync").and_then(|()| free_bytes(&volume.dir))?;
        if free >= wanted || started.elapsed() > timeout {
            return Ok(free);
        }
        heartbeat(0);
        std::thread::sleep(Duration::from_millis(200));
    }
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
    (empty, taken): (u64, u64),
    id: &str,
) -> Result<(), Error> {
    let work = volume.dir.join(WORK_DIR);
    fs::remove_dir_all(&work).during("removal")?;
    let (free_when_full, mut before_reclaim) = (empty - taken, String::new());
    if engine.description.reclaim.is_some() {
        sync_volume(&volume.dir).during("sync")?;
        let freed = free_bytes(&volume.dir)?.saturating_sub(free_when_full).min(taken);
        before_reclaim = format!(" ({} before `reclaim` ran)", freed >> 20);
        if engine.description.needs_reclaim {
            crate::engine::send_check(removal_control(id, freed, taken));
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
        pass_or_fail(
            id,
            false,
            format!(
                "{reclaimed}. If the filesystem needs a command to free space, set it as `reclaim` in the description"
            ),
        );
        return Ok(());
    }
    fill::make_dir(engine, &work)?;
    let again = FillResult::run(engine, &work, FillUser::Root, taken / 2)?;
    match again.refusals.keys().chain(&again.sync_errors).next() {
        None => {
            pass_or_fail(id, true, format!("{reclaimed}, and half of that can be written again"))
        }
        Some(error) => pass_or_fail(
            id,
            false,
            format!(
                "{reclaimed}, but writing again fails after {} MiB with {error}",
                again.accepted() >> 20
            ),
        ),
    }
    Ok(())
}
