//! The tests of subvolumes, snapshots and multi-device volumes in `fs roundtrip`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use brownout_base::Status;
use brownout_block::{MountRequest, SubvolumeCommands, Volume};

use super::{verify_volume, write_files};
use crate::Error;
use crate::engine::{FsEngine, begin_phase, report_status};
use crate::error::StepContext;
use crate::manifest::FixtureManifest;
use crate::sample::{SAMPLE_BYTES, SampleWriter};

const SUBVOLUME_NAMES: [&str; 3] = ["ALPHA", "BETA", "GAMMA"];
const SNAPSHOT: MountRequest<'_> = MountRequest {
    is_read_only: false,
    subvolume: "SNAPSHOT",
    origin: SUBVOLUME_NAMES[0],
    label: None,
};
/// The directory for test files. A snapshot may appear inside its origin, so the root is not used.
const WORK_DIR: &str = "work";
const FILE_BYTES: usize = 4 << 20;

fn named(name: &str) -> MountRequest<'_> {
    MountRequest { subvolume: name, ..MountRequest::default() }
}

/// Mounts the subvolume `access`, calls `write`, and returns the manifest of its files.
fn write_subvolume(
    volume: &mut Volume,
    access: MountRequest<'_>,
    key: u64,
    write: impl FnOnce(&mut SampleWriter) -> std::io::Result<()>,
) -> Result<FixtureManifest, Error> {
    volume.mount_with(access)?;
    let mut writer = SampleWriter::new(&volume.dir.join(WORK_DIR), key);
    write(&mut writer).during("write")?;
    let manifest = writer.manifest()?;
    volume.unmount()?;
    Ok(manifest)
}

/// Mounts the subvolume `access` and verifies it against `manifest`.
fn verify_subvolume(
    volume: &mut Volume,
    access: MountRequest<'_>,
    manifest: &FixtureManifest,
    step: &'static str,
) -> Result<(), Error> {
    volume.mount_with(access)?;
    manifest.verify(&volume.dir.join(WORK_DIR), step)?;
    Ok(volume.unmount()?)
}

pub(super) fn test_subvolumes(
    engine: &FsEngine,
    commands: &SubvolumeCommands,
) -> Result<(), Error> {
    begin_phase("testing subvolumes", None);
    let (mut volume, seed) =
        (engine.new_volume(engine.volume_size(8 * SAMPLE_BYTES), 1)?, engine.plan.seed);
    volume.mount()?;
    SUBVOLUME_NAMES.iter().try_for_each(|name| {
        volume.run("creation", &commands.create, &[("BROWNOUT_NAME", name.into())]).map(drop)
    })?;
    volume.unmount()?;
    // Each subvolume gets different data under the same file names, which exposes aliased
    // subvolumes.
    let keys = (0..).map(|nth: u64| seed.wrapping_add(nth << 32));
    let written = SUBVOLUME_NAMES.iter().zip(keys).map(|(name, key)| {
        write_subvolume(&mut volume, named(name), key, |writer| {
            writer.write_tree("tree", &engine.description)
        })
    });
    let manifests: Vec<FixtureManifest> = written.collect::<Result<_, _>>()?;
    SUBVOLUME_NAMES.iter().zip(&manifests).try_for_each(|(name, manifest)| {
        verify_subvolume(&mut volume, named(name), manifest, "comparison")
    })?;
    volume.run_checker()?;
    report_status(
        "roundtrip/subvolumes",
        Status::Pass,
        format!(
            "each of {} subvolumes mounts by its name and holds its own files",
            SUBVOLUME_NAMES.len()
        ),
    );
    let Some(snapshot) = &commands.snapshot else { return Ok(()) };
    engine.run_part("roundtrip/snapshot", || {
        let origin = named(SNAPSHOT.origin);
        volume.mount_with(origin)?;
        volume.run("creation", snapshot, &[("BROWNOUT_NAME", SNAPSHOT.subvolume.into())])?;
        volume.unmount()?;
        verify_subvolume(&mut volume, SNAPSHOT, &manifests[0], "copy")?;
        let of_snapshot = write_subvolume(&mut volume, SNAPSHOT, !seed, |writer| writer.edit_tree("tree").and_then(|()| writer.write_random("in-the-snapshot", 9000)))?;
        verify_subvolume(&mut volume, origin, &manifests[0], "separation")?;
        let of_origin = write_subvolume(&mut volume, origin, !seed / 2, |writer| writer.write_random("tree/noise/65536", 70_000).and_then(|()| writer.write_random("in-the-origin", 9000)))?;
        verify_subvolume(&mut volume, SNAPSHOT, &of_snapshot, "separation")?;
        verify_subvolume(&mut volume, origin, &of_origin, "comparison")?;
        volume.run_checker()?;
        report_status("roundtrip/snapshot", Status::Pass, "a snapshot starts as a copy of its origin, and later writes to one do not appear in the other");
        Ok(())
    })
}

pub(super) fn test_devices(engine: &FsEngine, count: usize) -> Result<(), Error> {
    begin_phase("filling several devices", None);
    let size = engine.volume_size(4 * SAMPLE_BYTES);
    engine.require_scratch_space(size * count as u64)?;
    let mut volume = engine.new_volume(size, count)?;
    engine.checker_control(&mut volume, "control/devices-checker")?;
    let allocated = |volume: &Volume| -> Result<Vec<u64>, Error> {
        volume
            .disks
            .iter()
            .map(|disk| {
                Ok(disk
                    .image
                    .metadata()
                    .map_err(|cause| engine.sandbox.scratch_error(cause))?
                    .blocks()
                    * 512)
            })
            .collect()
    };
    let (before, dir) = (allocated(&volume)?, volume.dir.clone());
    let manifest = write_files(&mut volume, engine.plan.seed, |writer| {
        writer.write_tree("tree", &engine.description)?;
        // Write three quarters of the free space, so the data cannot all fit on one device.
        let stats = rustix::fs::statvfs(&dir)?;
        let files = stats.f_bavail.saturating_mul(stats.f_frsize).min(size * count as u64) / 4 * 3
            / FILE_BYTES as u64;
        fs::create_dir(dir.join("fill"))?;
        (0..files).try_for_each(|number| writer.write_random(&format!("fill/{number}"), FILE_BYTES))
    })?;
    let grown: Vec<u64> = allocated(&volume)?
        .iter()
        .zip(before)
        .map(|(after, before)| after.saturating_sub(before) >> 20)
        .collect();
    verify_volume(&mut volume, &manifest)?;
    let spread =
        format!("{} MiB", grown.iter().map(u64::to_string).collect::<Vec<String>>().join(" and "));
    if grown.iter().any(|&mib| mib < (FILE_BYTES >> 20) as u64) {
        return Err(Error::NothingToTest(format!(
            "the devices received {spread}, so one of them is not in use. Correct `devices` in the description"
        )));
    }
    report_status(
        "roundtrip/devices",
        Status::Pass,
        format!(
            "a volume on {count} devices, which received {spread}, reads back all {} files",
            manifest.hashes().count()
        ),
    );
    Ok(())
}
