//! What a full volume must do to a mapping, and for root.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use brownout_base::Status;
use brownout_block::Capability;
use brownout_sys::Mapping;

use super::fill::{Fill, Who, Written, open, pour};
use crate::Error;
use crate::engine::{Engine, say, verdict};
use crate::error::During;
use crate::stuff::stuff;

/// Far more than a fill leaves.
const PROBE_BYTES: u64 = 1 << 20;
/// Far less than any reserve.
const RESERVE_BYTES: u64 = 256 << 10;
const PAGE: u64 = 4096;
const FILES: [&str; 3] = ["written-first", "mapped", "written-last"];

/// Has `who` make the probes' files, all holes, while there is room. The inner error says that `who` may not.
pub(super) fn prepare(work: &Path, who: Who) -> Result<io::Result<()>, Error> {
    match who
        .does(work, |dir| FILES.iter().try_for_each(|name| open(dir, name)?.set_len(PROBE_BYTES)))?
    {
        Err(cause) if who == Who::User && cause.kind() == io::ErrorKind::PermissionDenied => {
            Ok(Err(cause))
        }
        made => made.during("write").map(Ok),
    }
}

/// Writes and syncs `len` bytes of the file `name`. Returns what the file accepted, if it could be
/// opened, and why not all of it was stored.
fn write(dir: &File, name: &str, len: u64) -> (Option<Written>, io::Result<()>) {
    let mut file = match open(dir, name) {
        Ok(file) => file,
        Err(error) => return (None, Err(error)),
    };
    let (accepted, refusal) = pour(&mut file, len, len, 64 << 10);
    let written = Written { name: name.to_owned(), key: len, accepted };
    (Some(written), refusal.map_or_else(|| file.sync_all(), Err))
}

/// How many bytes a mapping takes before one would raise SIGBUS, and what `msync` then says.
fn store(dir: &File, key: u64) -> io::Result<(u64, io::Result<()>)> {
    let mut mapping =
        Mapping::new(open(dir, FILES[1])?.as_fd(), 0, PROBE_BYTES as usize, true, true)?;
    let pages = (0..PROBE_BYTES).step_by(PAGE as usize).take_while(|&at| {
        mapping.store_gently(at as usize, &stuff(key, at, PAGE as usize)).is_ok()
    });
    Ok((pages.count() as u64 * PAGE, mapping.sync()))
}

pub(super) fn mapping(
    engine: &Engine,
    work: &Path,
    who: Who,
    fill: &mut Fill,
    id: &str,
) -> Result<(), Error> {
    if !engine.description.has(Capability::Mmap) {
        say(id, Status::Skipped, "no mapping is tested, as the description lacks mmap");
        return Ok(());
    }
    // Space may come free at any time, so `write` is tried on both sides.
    let ((first_file, first), stored, (last_file, last)) = who.does(work, |dir| {
        (
            write(dir, FILES[0], PROBE_BYTES),
            store(dir, engine.plan.seed),
            write(dir, FILES[2], PROBE_BYTES),
        )
    })?;
    let (accepted, synced) = stored.during("mapping")?;
    fill.files.push(Written { name: FILES[1].to_owned(), key: engine.plan.seed, accepted });
    let msync = synced.map_or_else(|error| error.to_string(), |()| "0".to_owned());
    match (first.is_err() && last.is_err(), accepted < PROBE_BYTES) {
        (true, true) => verdict(
            id,
            true,
            format!("a store to a mapping is refused, as write is, after {accepted} bytes"),
        ),
        (true, false) => verdict(
            id,
            false,
            format!(
                "write is refused, and yet a mapping takes {accepted} bytes with no SIGBUS. msync gives {msync}"
            ),
        ),
        (false, _) => say(
            id,
            Status::Skipped,
            "write still finds room in a file that was sized beforehand, so no refusal is due",
        ),
    }
    fill.files.extend(first_file.into_iter().chain(last_file));
    Ok(())
}

/// A user has filled the volume.
pub(super) fn reserve(
    engine: &Engine,
    work: &Path,
    fill: &mut Fill,
    id: &str,
) -> Result<(), Error> {
    if !engine.description.root_reserve {
        say(
            id,
            Status::Skipped,
            "no reserve for root is tested, as the description has no `root-reserve`",
        );
        return Ok(());
    }
    let (user_file, user) =
        Who::User.does(work, |dir| write(dir, "reserve-user", RESERVE_BYTES))?;
    let (root_file, root) =
        Who::Root.does(work, |dir| write(dir, "reserve-root", RESERVE_BYTES))?;
    match (&user, &root) {
        (Err(_), Ok(())) => {
            verdict(id, true, "after a user's fill the user is refused, and root still writes")
        }
        (Ok(()), _) => verdict(
            id,
            false,
            format!("after being refused 512 bytes, the user can write {RESERVE_BYTES}"),
        ),
        (_, Err(cause)) => {
            verdict(id, false, format!("a user's fill has taken root's reserve: root gets {cause}"))
        }
    }
    fill.files.extend(user_file.into_iter().chain(root_file));
    Ok(())
}
