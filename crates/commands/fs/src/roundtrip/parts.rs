//! Subvolumes, snapshots, and volumes on several devices.

use std::fs;
use std::os::unix::fs::MetadataExt;

use brownout_base::Status;
use brownout_block::{Access, Subvolumes, Volume};

use super::{verified, written};
use crate::Error;
use crate::engine::{Engine, doing, say};
use crate::error::During;
use crate::manifest::Manifest;
use crate::sample::{SAMPLE_BYTES, Scribe};

const NAMES: [&str; 3] = ["ALPHA", "BETA", "GAMMA"];
const SNAPSHOT: Access<'_> =
    Access { is_read_only: false, name: "SNAPSHOT", origin: NAMES[0], label: None };
/// A snapshot may appear inside its origin, so files go in a directory beside it.
const WORK: &str = "work";
const FILE_BYTES: usize = 4 << 20;

fn named(name: &str) -> Access<'_> {
    Access { name, ..Access::default() }
}

/// Has `write` change what `access` mounts, and returns its manifest.
fn change(
    volume: &mut Volume,
    access: Access<'_>,
    key: u64,
    write: impl FnOnce(&mut Scribe) -> std::io::Result<()>,
) -> Result<Manifest, Error> {
    volume.mount_as(access)?;
    let mut scribe = Scribe::new(&volume.dir.join(WORK), key);
    write(&mut scribe).during("write")?;
    let manifest = scribe.manifest()?;
    volume.unmount()?;
    Ok(manifest)
}

fn hold(
    volume: &mut Volume,
    access: Access<'_>,
    manifest: &Manifest,
    step: &'static str,
) -> Result<(), Error> {
    volume.mount_as(access)?;
    manifest.verify(&volume.dir.join(WORK), step)?;
    Ok(volume.unmount()?)
}

pub(super) fn subvolumes(engine: &Engine, commands: &Subvolumes) -> Result<(), Error> {
    doing("testing subvolumes", None);
    let (mut volume, seed) = (engine.volume(engine.size(8 * SAMPLE_BYTES), 1)?, engine.plan.seed);
    volume.mount()?;
    NAMES.iter().try_for_each(|name| {
        volume.run("creation", &commands.create, &[("BROWNOUT_NAME", name.into())]).map(drop)
    })?;
    volume.unmount()?;
    // Each has other bytes under the same names, so two names for one subvolume cannot pass.
    let keys = (0..).map(|nth: u64| seed.wrapping_add(nth << 32));
    let written = NAMES.iter().zip(keys).map(|(name, key)| {
        change(&mut volume, named(name), key, |scribe| scribe.sample("tree", &engine.description))
    });
    let manifests: Vec<Manifest> = written.collect::<Result<_, _>>()?;
    NAMES
        .iter()
        .zip(&manifests)
        .try_for_each(|(name, manifest)| hold(&mut volume, named(name), manifest, "comparison"))?;
    volume.check()?;
    say(
        "roundtrip/subvolumes",
        Status::Pass,
        format!("each of {} subvolumes mounts by its name, and holds its own files", NAMES.len()),
    );
    let Some(snapshot) = &commands.snapshot else { return Ok(()) };
    engine.attempt("roundtrip/snapshot", || {
        let origin = named(SNAPSHOT.origin);
        volume.mount_as(origin)?;
        volume.run("creation", snapshot, &[("BROWNOUT_NAME", SNAPSHOT.name.into())])?;
        volume.unmount()?;
        hold(&mut volume, SNAPSHOT, &manifests[0], "copy")?;
        let of_snapshot = change(&mut volume, SNAPSHOT, !seed, |scribe| scribe.edit("tree").and_then(|()| scribe.noise("in-the-snapshot", 9000)))?;
        hold(&mut volume, origin, &manifests[0], "separation")?;
        let of_origin = change(&mut volume, origin, !seed / 2, |scribe| scribe.noise("tree/noise/65536", 70_000).and_then(|()| scribe.noise("in-the-origin", 9000)))?;
        hold(&mut volume, SNAPSHOT, &of_snapshot, "separation")?;
        hold(&mut volume, origin, &of_origin, "comparison")?;
        volume.check()?;
        say("roundtrip/snapshot", Status::Pass, "a snapshot starts as its origin, and what is then written to either stays out of the other");
        Ok(())
    })
}

pub(super) fn devices(engine: &Engine, count: usize) -> Result<(), Error> {
    doing("filling several devices", None);
    let size = engine.size(4 * SAMPLE_BYTES);
    engine.require_room(size * count as u64)?;
    let mut volume = engine.volume(size, count)?;
    engine.try_checker(&mut volume, "control/devices-checker")?;
    let stored = |volume: &Volume| -> Result<Vec<u64>, Error> {
        volume
            .disks
            .iter()
            .map(|disk| {
                Ok(disk.image.metadata().map_err(|cause| engine.dock.unusable(cause))?.blocks()
                    * 512)
            })
            .collect()
    };
    let (before, dir) = (stored(&volume)?, volume.dir.clone());
    let manifest = written(&mut volume, engine.plan.seed, |scribe| {
        scribe.sample("tree", &engine.description)?;
        // Most of what is free, which is more than one device takes if they are filled in turn.
        let room = rustix::fs::statvfs(&dir)?;
        let files = room.f_bavail.saturating_mul(room.f_frsize).min(size * count as u64) / 4 * 3
            / FILE_BYTES as u64;
        fs::create_dir(dir.join("fill"))?;
        (0..files).try_for_each(|number| scribe.noise(&format!("fill/{number}"), FILE_BYTES))
    })?;
    let grown: Vec<u64> = stored(&volume)?
        .iter()
        .zip(before)
        .map(|(after, before)| after.saturating_sub(before) >> 20)
        .collect();
    verified(&mut volume, &manifest)?;
    let spread =
        format!("{} MiB", grown.iter().map(u64::to_string).collect::<Vec<String>>().join(" and "));
    if grown.iter().any(|&mib| mib < (FILE_BYTES >> 20) as u64) {
        return Err(Error::Empty(format!(
            "the devices took {spread}, so one is not in use. Correct `devices` in the description"
        )));
    }
    say(
        "roundtrip/devices",
        Status::Pass,
        format!(
            "a volume on {count} devices, which took {spread}, reads back all {} files",
            manifest.hashes().count()
        ),
    );
    Ok(())
}
