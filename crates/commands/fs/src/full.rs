//! `fs full`: fills a volume as root and as a user, and requires it to keep all that it accepted.

mod fill;
mod freeze;
mod probes;

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use brownout_base::{Check, Status};
use brownout_block::{Capability, Volume};

use self::fill::{Fill, Who};
pub use self::freeze::{GUARDIAN, guard};
use crate::Error;
use crate::engine::{Engine, advance, count, doing, failure, say, sync_volume, verdict};
use crate::error::During;

const LEAST_SIZE: u64 = 128 << 20;
/// How long a filesystem may take to free space in the background.
const FREEING: Duration = Duration::from_secs(60);
/// How much of the space that a fill took must come back, in hundredths.
const RETURNED: u64 = 90;
const WORK: &str = "work";

pub(crate) fn full(engine: &Engine) -> Result<(), Error> {
    let size = engine.size(LEAST_SIZE);
    engine.require_room(size)?;
    doing("trying the controls", None);
    let mut volume = engine.volume(size, 1)?;
    engine.try_out(&mut volume)?;
    capped(engine, volume)?;
    engine.trust();
    for who in [Who::Root, Who::User] {
        engine.attempt(&format!("full/{who}"), || to_the_brim(engine, who, size))?;
    }
    if engine.description.has(Capability::Freeze) {
        engine.attempt("full/freeze", || freeze::freeze(engine, size))
    } else {
        say("full/freeze", Status::Skipped, "freezing is not tested, as the description lacks it");
        Ok(())
    }
}

/// Bytes that nobody has, root included.
pub(crate) fn free_bytes(dir: &Path) -> Result<u64, Error> {
    rustix::fs::statvfs(dir).map(|room| room.f_bfree.saturating_mul(room.f_frsize)).during("statfs")
}

/// With room to spare all must read back, and one changed byte must not.
fn capped(engine: &Engine, mut volume: Volume) -> Result<(), Error> {
    volume.mount()?;
    let work = volume.dir.join(WORK);
    fill::make_dir(engine, &work)?;
    let fill = Fill::run(engine, &work, Who::Root, free_bytes(&work)? / 4)?;
    volume.remount()?;
    let (intact, damaged) = fill.read_back(&work);
    if let Some(trouble) =
        damaged.first().or(fill.refusals.keys().next()).or(fill.sync_errors.first())
    {
        return Err(Error::Blind(format!(
            "a fill that left room gave {trouble}. Correct the description, or run `brownout posix` on the filesystem"
        )));
    }
    fill.spoil(&work).during("write")?;
    if intact == 0 || fill.read_back(&work).1.len() != 1 {
        return Err(Error::Blind("a file with a changed byte reads back as intact".to_owned()));
    }
    volume.unmount()?;
    say(
        "control/capped",
        Status::Pass,
        format!(
            "a fill that leaves room reads back with {intact} files intact and 0 damaged, and a changed byte is noticed"
        ),
    );
    Ok(())
}

fn to_the_brim(engine: &Engine, who: Who, size: u64) -> Result<(), Error> {
    doing(format!("filling as {who}"), None);
    let (mut volume, id) = (engine.volume(size, 1)?, |what: &str| format!("full/{who}/{what}"));
    volume.mount()?;
    let work = volume.dir.join(WORK);
    fill::make_dir(engine, &work)?;
    if let Err(cause) = probes::prepare(&work, who)? {
        say(
            format!("full/{who}"),
            // Without modes, the volume cannot be opened up to another user.
            Status::untried(engine.description.has(Capability::Modes)),
            format!(
                "{who} cannot write to the empty volume: {cause}. A FUSE driver needs allow_other"
            ),
        );
        return Ok(());
    }
    let empty = free_bytes(&work)?;
    let mut fill = Fill::run(engine, &work, who, size.saturating_mul(2))?;
    engine.dock.require_room()?;
    let (taken, accepted) = (empty.saturating_sub(free_bytes(&work)?), fill.accepted());
    count("accepted_bytes", accepted);
    if accepted < empty / 4 && fill.refusals.keys().all(|refusal| fill::is_about_space(refusal)) {
        return Err(Error::Empty(format!(
            "the volume took only {} of its {} free MiB. Raise --size",
            accepted >> 20,
            empty >> 20
        )));
    }
    crate::engine::check(fill.report(id("refusal"), who, empty - taken));
    probes::mapping(engine, &work, who, &mut fill, &id("mapping"))?;
    if who == Who::User {
        probes::reserve(engine, &work, &mut fill, &id("reserve"))?;
    }

    doing("reading back", None);
    volume.unmount()?;
    volume.check()?;
    volume.disks[0].settle()?;
    volume.mount()?;
    let (intact, damaged) = fill.read_back(&work);
    let counts = format!("{intact} files intact and {} damaged", damaged.len());
    count("files_intact_count", intact);
    count("files_damaged_count", damaged.len() as u64);
    if damaged.is_empty() {
        let message = format!("all that was accepted reads back from the media: {counts}");
        say(id("read-back"), Status::Pass, message);
    } else {
        let said = format!("{counts}\n{}", damaged.join("\n"));
        crate::engine::check(failure(id("read-back"), "what was accepted is lost", &said));
    }

    doing("freeing the space", None);
    reclaim(engine, &mut volume, (empty, taken), &id("reclaim"))?;
    volume.unmount()?;
    volume.check()?;
    say(
        id("clean"),
        Status::Pass,
        format!(
            "full and emptied, the volume unmounts{}",
            if volume.description.has_checker() { " and checks clean" } else { "" }
        ),
    );
    Ok(())
}

/// After a removal, returns the free bytes once there are `wanted`, or it is plain that there will not be.
pub(crate) fn await_space(
    volume: &mut Volume,
    wanted: u64,
    patience: Duration,
) -> Result<u64, Error> {
    let started = Instant::now();
    sync_volume(&volume.dir).during("sync")?;
    if let Some(script) = volume.description.reclaim.clone() {
        volume.run("reclaim", &script, &[])?;
    }
    loop {
        let free =
            sync_volume(&volume.dir).during("sync").and_then(|()| free_bytes(&volume.dir))?;
        if free >= wanted || started.elapsed() > patience {
            return Ok(free);
        }
        advance(0);
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// Requires removal alone to have `freed` little of the bytes that a fill has `taken`. Otherwise
/// the check `reclaim_id` would pass even if the description's `reclaim` did nothing.
fn removal_control(reclaim_id: &str, freed: u64, taken: u64) -> Check {
    let id = format!("{reclaim_id}-control");
    let amount = format!("removal alone frees {} of {} MiB", freed >> 20, taken >> 20);
    if freed <= taken / 100 * (100 - RETURNED) {
        return Check::new(id, Status::Pass, amount);
    }
    let message = format!(
        "{amount}, so `reclaim` is not what is measured. If that is intended, take `needs-reclaim` out of the description"
    );
    Check::new(id, Status::CouldNotRun, message)
}

/// `empty` bytes were free before a fill, which has `taken` some.
fn reclaim(
    engine: &Engine,
    volume: &mut Volume,
    (empty, taken): (u64, u64),
    id: &str,
) -> Result<(), Error> {
    let work = volume.dir.join(WORK);
    fs::remove_dir_all(&work).during("removal")?;
    let (free_when_full, mut unaided) = (empty - taken, String::new());
    if engine.description.reclaim.is_some() {
        sync_volume(&volume.dir).during("sync")?;
        let freed = free_bytes(&volume.dir)?.saturating_sub(free_when_full).min(taken);
        unaided = format!(" ({} before `reclaim` ran)", freed >> 20);
        if engine.description.needs_reclaim {
            crate::engine::check(removal_control(id, freed, taken));
        }
    }
    let wanted = free_when_full + taken / 100 * RETURNED;
    let free = await_space(volume, wanted, FREEING.min(engine.plan.filesystem.limit))?;
    let back = format!(
        "after removal {} of {} MiB are back{unaided}",
        free.saturating_sub(free_when_full).min(taken) >> 20,
        taken >> 20
    );
    if free < wanted {
        verdict(
            id,
            false,
            format!("{back}. If a command frees them, name it as `reclaim` in the description"),
        );
        return Ok(());
    }
    fill::make_dir(engine, &work)?;
    let again = Fill::run(engine, &work, Who::Root, taken / 2)?;
    match again.refusals.keys().chain(&again.sync_errors).next() {
        None => verdict(id, true, format!("{back}, and half of that can be written again")),
        Some(trouble) => verdict(
            id,
            false,
            format!(
                "{back}, but after {} MiB writing again gives {trouble}",
                again.accepted() >> 20
            ),
        ),
    }
    Ok(())
}
