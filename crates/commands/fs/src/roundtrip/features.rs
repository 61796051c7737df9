//! The tests of subvolumes, snapshots and multi-device volumes in `fs roundtrip`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use brownout_block::{FsStep, MountRequest, SubvolumeCommands, Volume};

use super::{verify_volume, write_files};
use crate::engine::FsEngine;
use crate::error::FsErrorContext;
use crate::manifest::FixtureManifest;
use crate::sample::{SAMPLE_BYTES, TestFileWriter};
use crate::volumes::WORK_DIR;
use crate::{Error, Result};

const SUBVOLUME_NAMES: [&str; 3] = ["ALPHA", "BETA", "GAMMA"];
const SNAPSHOT: MountRequest<'_> = MountRequest {
    is_read_only: false,
    subvolume: "SNAPSHOT",
    origin: SUBVOLUME_NAMES[0],
    label: None,
};
const FILE_BYTES: usize = 4 << 20;

fn named(name: &str) -> MountRequest<'_> {
    MountRequest { subvolume: name, ..MountRequest::default() }
}

/// Mounts the subvolume `access`, calls `write`, and returns the manifest of its files.
fn write_subvolume(
    volume: &mut Volume,
    access: MountRequest<'_>,
    key: u64,
    write: impl FnOnce(&mut TestFileWriter) -> std::io::Result<()>,
) -> Result<FixtureManifest> {
    volume.mount_with(access)?;
    let mut writer = TestFileWriter::new(&volume.dir.join(WORK_DIR), key);
    write(&mut writer).during(FsStep::Write)?;
    let manifest = writer.manifest()?;
    volume.unmount()?;
    Ok(manifest)
}

/// Mounts the subvolume `access` and verifies it against `manifest`.
fn verify_subvolume(
    volume: &mut Volume,
    access: MountRequest<'_>,
    manifest: &FixtureManifest,
    step: FsStep,
) -> Result<()> {
    volume.mount_with(access)?;
    manifest.verify(&volume.dir.join(WORK_DIR), step)?;
    Ok(volume.unmount()?)
}

pub(super) fn test_subvolumes(engine: &FsEngine, commands: &SubvolumeCommands) -> Result<()> {
    engine.begin_phase("testing subvolumes", None);
    let seed = engine.plan.seed;
    let mut volume = engine.new_volume(8 * SAMPLE_BYTES)?;
    volume.mount()?;
    for name in SUBVOLUME_NAMES {
        volume.run(FsStep::Creation, &commands.create, &[("BROWNOUT_NAME", name.into())])?;
    }
    volume.unmount()?;
    // Each subvolume gets different data under the same file names, which exposes aliases.
    let mut manifests = Vec::new();
    for (name, nth) in SUBVOLUME_NAMES.into_iter().zip(0_u64..) {
        let write = |files: &mut TestFileWriter| files.write_tree("tree", &engine.description);
        let key = seed.wrapping_add(nth << 32);
        manifests.push(write_subvolume(&mut volume, named(name), key, write)?);
    }
    for (name, manifest) in SUBVOLUME_NAMES.into_iter().zip(&manifests) {
        verify_subvolume(&mut volume, named(name), manifest, FsStep::Comparison)?;
    }
    volume.run_checker()?;
    engine.pass("roundtrip/subvolumes", "three subvolumes mount by name and hold their own files");
    let Some(command) = &commands.snapshot else { return Ok(()) };
    engine.run_part("roundtrip/snapshot", || {
        test_snapshot(engine, &mut volume, command, &manifests[0])
    })
}

/// Takes a snapshot with `command`, of the subvolume whose files are in `manifest`.
fn test_snapshot(
    engine: &FsEngine,
    volume: &mut Volume,
    command: &str,
    manifest: &FixtureManifest,
) -> Result<()> {
    let origin = named(SNAPSHOT.origin);
    volume.mount_with(origin)?;
    volume.run(FsStep::Creation, command, &[("BROWNOUT_NAME", SNAPSHOT.subvolume.into())])?;
    volume.unmount()?;
    verify_subvolume(volume, SNAPSHOT, manifest, FsStep::Copy)?;
    let of_snapshot = write_subvolume(volume, SNAPSHOT, !engine.plan.seed, |files| {
        files.edit_tree("tree")?;
        files.write_random("in-the-snapshot", 9000)
    })?;
    verify_subvolume(volume, origin, manifest, FsStep::Separation)?;
    let of_origin = write_subvolume(volume, origin, !engine.plan.seed / 2, |files| {
        files.write_random("tree/noise/65536", 70_000)?;
        files.write_random("in-the-origin", 9000)
    })?;
    verify_subvolume(volume, SNAPSHOT, &of_snapshot, FsStep::Separation)?;
    verify_subvolume(volume, origin, &of_origin, FsStep::Comparison)?;
    volume.run_checker()?;
    let message = "a snapshot starts as a copy of its origin, and later writes affect only one";
    engine.pass("roundtrip/snapshot", message);
    Ok(())
}

pub(super) fn test_devices(engine: &FsEngine, count: usize) -> Result<()> {
    engine.begin_phase("filling several devices", None);
    let size = engine.volume_size(4 * SAMPLE_BYTES);
    engine.require_scratch_space(size * count as u64)?;
    let disks = (0..count).map(|_| engine.new_disk(size)).collect::<Result<_, _>>()?;
    let mut volume = engine.format_volume(disks)?;
    engine.checker_control(&mut volume, "control/devices-checker")?;
    let allocated = |volume: &Volume| {
        let bytes = volume.disks.iter().map(|disk| Ok(disk.image.metadata()?.blocks() * 512));
        bytes.collect::<std::io::Result<Vec<u64>>>().map_err(|cause| engine.scratch_error(cause))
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
    let sizes = allocated(&volume)?.into_iter().zip(before);
    let grown: Vec<u64> = sizes.map(|(after, before)| after.saturating_sub(before) >> 20).collect();
    verify_volume(engine, &mut volume, &manifest)?;
    let spread =
        format!("{} MiB", grown.iter().map(u64::to_string).collect::<Vec<String>>().join(" and "));
    if grown.iter().any(|&mib| mib < (FILE_BYTES >> 20) as u64) {
        return Err(Error::NothingToTest(format!(
            "the devices received {spread}, so one of them is not in use. Correct `devices` in the description"
        )));
    }
    let files = manifest.hashes().count();
    let message = format!("{count} devices received {spread}, and all {files} files read back");
    engine.pass("roundtrip/devices", message);
    Ok(())
}
