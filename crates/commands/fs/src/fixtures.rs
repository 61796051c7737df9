//! `fs fixtures`: verifies stored images against their manifests, and creates new fixtures.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use brownout_base::Status;
use brownout_block::{FsCapability, FsStep, ImageDisk, MountRequest, Volume, copy_image};
use brownout_sys::{AtPath, ProcessExit};

use crate::engine::FsEngine;
use crate::error::FsErrorContext;
use crate::manifest::{FixtureManifest, HASH_CONTROL, PathClaim};
use crate::sample::{SAMPLE_BYTES, TestFileWriter};
use crate::tree::{copy_tree, volume_size_for};
use crate::volumes::unmount_and_check;
use crate::{Error, FixturesTask, Result};

const READ_ONLY: MountRequest<'_> =
    MountRequest { is_read_only: true, subvolume: "", origin: "", label: None };

pub(crate) fn fixtures(engine: &FsEngine, task: &FixturesTask) -> Result<()> {
    if task.manifests.is_empty() {
        return create_fixture(engine, task);
    }
    let manifests: Vec<FixtureManifest> =
        task.manifests.iter().map(|path| FixtureManifest::load(path)).collect::<Result<_, _>>()?;
    let mut control_done = false;
    for (path, manifest) in task.manifests.iter().zip(&manifests) {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let (id, image) = (format!("fixtures/{stem}"), task.image_path(path, manifest));
        let reason = match File::open(&image) {
            Err(cause) => format!("cannot open its image {image:?}: {cause}. Use --image-dir"),
            Ok(_) if manifest.is_damaged() && !engine.description.may_mount_damaged() => {
                "its image is deliberately damaged, which is unsafe to mount with this machine's kernel. Use --kernel or a userspace driver".to_owned()
            }
            Ok(_) if !manifest.subvolume.is_empty() && !engine.description.mounts_by_name() => {
                "it names a subvolume, and the description cannot mount one by name. Add `[subvolumes]` to the description".to_owned()
            }
            Ok(file) => {
                if !control_done {
                    control_done = true;
                    driver_control(engine)?;
                }
                engine.begin_phase(format!("verifying {stem}"), None);
                match engine.run_part(&id, || verify_image(engine, file, manifest, &id)) {
                    Err(Error::NothingToTest(cause)) => cause,
                    Err(error @ Error::ControlFailed(_)) => error.to_string(),
                    Err(error) => return Err(error),
                    Ok(()) => continue,
                }
            }
        };
        let message = format!("the manifest ({}) cannot be verified: {reason}", manifest.summary());
        engine.simple_check(id, Status::CouldNotRun, message);
    }
    Ok(())
}

/// The control: a new image must mount. A driver that mounts nothing would pass every fixture that
/// must be refused, and fail all the others.
fn driver_control(engine: &FsEngine) -> Result<()> {
    engine.begin_controls();
    if engine.description.is_writable() {
        let mut volume = engine.new_volume(0)?;
        volume.mount_with(READ_ONLY)?;
        volume.unmount()?;
    } else {
        engine.packing_control()?;
    }
    engine.pass("control/mount", "a new image mounts");
    engine.finish_controls();
    Ok(())
}

/// A volume on a read-only loop device, so that the driver cannot change `image`.
fn read_only_volume(engine: &FsEngine, image: File) -> Result<Volume> {
    let disk = ImageDisk::from_file(&engine.sandbox, image, true)?;
    Ok(Volume::new(&engine.sandbox, &engine.plan.filesystem, vec![disk])?)
}

/// Verifies `image` against `manifest`, and reports a pass as the check `id`.
fn verify_image(
    engine: &FsEngine,
    image: File,
    manifest: &FixtureManifest,
    id: &str,
) -> Result<()> {
    if !manifest.must_be_refused && manifest.hashes().next().is_none() {
        return Err(Error::nothing_to_test("the manifest has no hash. List a file"));
    }
    let mut volume = read_only_volume(engine, image)?;
    let mounted = volume.mount_with(MountRequest { subvolume: &manifest.subvolume, ..READ_ONLY });
    if manifest.must_be_refused {
        let Err(error) = mounted else {
            return Err(Error::step(FsStep::Refusal, "the driver mounted the damaged image"));
        };
        let (_, message) = Error::from(error).into_step()?;
        // A crash or a hang of the driver does not count as refusing the image.
        if volume.last_exit.is_some_and(ProcessExit::is_abnormal) {
            return Err(Error::step(FsStep::Refusal, message));
        }
        let last_line = message.lines().last().unwrap_or_default();
        engine.pass(id, format!("the driver refused the damaged image: {last_line}"));
        return Ok(());
    }
    mounted?;
    manifest.verify_allowing(
        &volume.dir,
        FsStep::Comparison,
        &engine.description.corruption_errors,
    )?;
    volume.unmount()?;
    engine.count("files_verified_count", manifest.hashes().count() as u64);
    let claims = manifest.summary();
    engine.pass(id, format!("the image matches its manifest ({claims}), and {HASH_CONTROL}"));
    Ok(())
}

/// Creates an unmounted volume that holds the tree `from`, or the sample tree. Also returns the
/// manifest of what it should contain.
fn populate(engine: &FsEngine, from: Option<&Path>) -> Result<(Volume, FixtureManifest)> {
    let sample = |dir: &Path| {
        let mut writer = TestFileWriter::new(dir, engine.plan.seed);
        writer.write_tree("sample", &engine.description).map(|()| writer)
    };
    let mut source = None;
    if let Some(dir) = from {
        let mut manifest = FixtureManifest::from_dir(dir, false).at(dir)?;
        manifest.entries = None;
        if !(engine.has(FsCapability::Modes) && engine.has(FsCapability::HardLinks)) {
            manifest.rows.retain(|(_, claim)| !matches!(claim, PathClaim::Stat(_)));
        }
        source = Some((dir.to_owned(), manifest));
    }
    if !engine.description.is_writable() {
        let (tree, manifest) = match source {
            Some(source) => source,
            None => {
                let tree = engine.sandbox.make_dir("tree")?;
                let writer = sample(&tree).map_err(|cause| engine.scratch_error(cause))?;
                (tree, writer.manifest()?)
            }
        };
        engine.packing_control()?;
        engine.finish_controls();
        let mut volume = engine.pack(&engine.plan.filesystem, &tree)?;
        volume.run_checker()?;
        return Ok((volume, manifest));
    }
    let min_bytes = from.map_or(Ok(2 * SAMPLE_BYTES), volume_size_for)?;
    let mut volume = engine.mount_control(engine.new_volume(min_bytes)?)?;
    engine.finish_controls();
    volume.mount()?;
    let manifest = match source {
        Some((dir, manifest)) => copy_tree(engine, &dir, &volume.dir).map(|()| manifest)?,
        None => sample(&volume.dir).during(FsStep::Write)?.manifest()?,
    };
    unmount_and_check(&mut volume)?;
    Ok((volume, manifest))
}

fn create_fixture(engine: &FsEngine, task: &FixturesTask) -> Result<()> {
    let outputs = task.output_paths();
    for path in outputs.iter().flatten() {
        if brownout_sys::if_present(path.symlink_metadata()).at(path)?.is_some() {
            return Err(Error::Exists(path.clone()));
        }
    }
    engine.begin_phase("writing a fixture", None);
    let (volume, expected) = populate(engine, task.from.as_deref())?;
    engine.begin_phase("verifying the fixture", None);
    volume.disks[0].flush_cache()?;
    let image = volume.disks[0].image.try_clone()?;
    drop(volume);
    // Take the manifest from a read-only device, as a later verification will. The available space
    // in `statfs` can depend on whether the device is writable.
    let mut volume = read_only_volume(engine, image.try_clone()?)?;
    volume.mount_with(READ_ONLY)?;
    expected.verify(&volume.dir, FsStep::Comparison)?;
    let stem = task.save.as_deref().and_then(Path::file_name);
    let exact = FixtureManifest {
        image: stem.map(|stem| stem.to_string_lossy().into_owned()),
        writer: format!("{} on Linux {}", engine.description.name, brownout_sys::kernel_release()),
        ..FixtureManifest::from_dir(&volume.dir, true).during(FsStep::Read)?
    };
    volume.unmount()?;
    let text = exact.to_string();
    drop(volume);
    let parsed = FixtureManifest::parse(text.as_bytes(), Path::new("the new manifest"))?;
    verify_image(engine, image.try_clone()?, &parsed, "fixtures/new")?;
    if let Some([image_path, manifest_path]) = outputs {
        fs::create_dir_all(image_path.parent().unwrap_or(Path::new("")))
            .and_then(|()| copy_image(&image, &File::create_new(&image_path)?))
            .at(&image_path)?;
        File::create_new(&manifest_path)
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .at(&manifest_path)?;
        engine.note("written", format!("{} and {}", image_path.display(), manifest_path.display()));
    }
    Ok(())
}
