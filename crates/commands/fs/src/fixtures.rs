//! `fs fixtures`: verifies stored images against their manifests, and creates new fixtures.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use brownout_base::Status;
use brownout_block::{FsCapability, ImageDisk, MountRequest, Volume, copy_image};
use brownout_sys::ProcessExit;

use crate::engine::{FsEngine, begin_phase, count, note, report_status};
use crate::error::StepContext;
use crate::manifest::{FixtureManifest, ManifestClaim};
use crate::sample::{SAMPLE_BYTES, SampleWriter};
use crate::tree::{copy_tree, volume_size_for};
use crate::{Error, FixturesTask};

const READ_ONLY: MountRequest<'_> =
    MountRequest { is_read_only: true, subvolume: "", origin: "", label: None };

pub(crate) fn fixtures(engine: &FsEngine, task: &FixturesTask) -> Result<(), Error> {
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
            Err(cause) => format!("its image {image:?} cannot be opened: {cause}. Use --image-dir to say where it is"),
            Ok(_) if manifest.is_damaged() && !engine.description.may_mount_damaged() => {
                "its image is deliberately damaged, which is unsafe to mount with this machine's kernel. Use --kernel or a userspace driver".to_owned()
            }
            Ok(_) if !manifest.subvolume.is_empty() && !engine.description.mounts_by_name() => {
                "it names a subvolume, and the description cannot mount one by name. Add `[subvolumes]` to the description".to_owned()
            }
            Ok(file) => {
                if !std::mem::replace(&mut control_done, true) {
                    driver_control(engine)?;
                }
                begin_phase(format!("verifying {stem}"), None);
                match engine.run_part(&id, || verify_image(engine, file, manifest, &id)) {
                    Err(Error::NothingToTest(cause)) => cause,
                    Err(error @ Error::ControlFailed(_)) => error.to_string(),
                    done => {
                        done?;
                        continue;
                    }
                }
            }
        };
        report_status(
            id,
            Status::CouldNotRun,
            format!(
                "the manifest ({}) cannot be verified: {reason}",
                Some(manifest.summary())
                    .filter(|text| !text.is_empty())
                    .unwrap_or("no claims".to_owned())
            ),
        );
    }
    Ok(())
}

/// The control: a new image must mount. A driver that mounts nothing would pass every fixture that
/// must be refused, and fail all the others.
fn driver_control(engine: &FsEngine) -> Result<(), Error> {
    begin_phase("running the controls", None);
    if engine.description.is_writable() {
        let mut volume = engine.new_volume(engine.volume_size(0), 1)?;
        volume.mount_with(READ_ONLY).and_then(|()| volume.unmount())?;
    } else {
        engine.packing_control()?;
    }
    report_status("control/mount", Status::Pass, "a new image mounts");
    engine.finish_controls();
    Ok(())
}

/// A volume on a read-only loop device, so that the driver cannot change `image`.
fn read_only_volume(engine: &FsEngine, image: File) -> Result<Volume, Error> {
    let disk = ImageDisk::from_file(&engine.sandbox, image, true)?;
    Ok(Volume::new(&engine.sandbox, &engine.plan.filesystem, vec![disk])?)
}

/// Verifies `image` against `manifest`, and reports a pass as the check `id`.
fn verify_image(
    engine: &FsEngine,
    image: File,
    manifest: &FixtureManifest,
    id: &str,
) -> Result<(), Error> {
    if !manifest.must_be_refused && manifest.hashes().next().is_none() {
        return Err(Error::NothingToTest("the manifest has no hash. List a file".to_owned()));
    }
    let mut volume = read_only_volume(engine, image)?;
    let mounted = volume
        .mount_with(MountRequest { subvolume: &manifest.subvolume, ..READ_ONLY })
        .map_err(Error::from);
    if manifest.must_be_refused {
        let Err(error) = mounted else {
            return Err(Error::step(
                "refusal",
                "the driver mounted a damaged image that it must refuse",
            ));
        };
        let message = error.into_step()?.1;
        // A crash or a hang of the driver does not count as refusing the image.
        if volume.last_exit.is_some_and(ProcessExit::is_abnormal) {
            return Err(Error::step("refusal", message));
        }
        report_status(
            id,
            Status::Pass,
            format!(
                "the driver refused the damaged image: {}",
                message.lines().last().unwrap_or_default()
            ),
        );
        return Ok(());
    }
    mounted?;
    manifest.verify_allowing(&volume.dir, "comparison", &engine.description.corruption_errors)?;
    volume.unmount()?;
    count("files_verified_count", manifest.hashes().count() as u64);
    report_status(
        id,
        Status::Pass,
        format!(
            "the image matches its manifest ({}), and a deliberately altered hash is detected",
            manifest.summary()
        ),
    );
    Ok(())
}

/// Creates an unmounted volume that holds the tree `from`, or the sample tree. Also returns the
/// manifest of what it should contain.
fn populate(engine: &FsEngine, from: Option<&Path>) -> Result<(Volume, FixtureManifest), Error> {
    let (description, sandbox) = (&engine.description, &engine.sandbox);
    let sample = |dir: &Path| {
        let mut writer = SampleWriter::new(dir, engine.plan.seed);
        writer.write_tree("sample", description).map(|()| writer)
    };
    let given = from
        .map(|dir| FixtureManifest::from_dir(dir, false).map_err(Error::file(dir)))
        .transpose()?
        .map(|mut manifest| {
            let keeps_stat =
                description.has(FsCapability::Modes) && description.has(FsCapability::HardLinks);
            manifest
                .rows
                .retain(|(_, claim)| keeps_stat || !matches!(claim, ManifestClaim::Stat(_)));
            FixtureManifest { entries: None, ..manifest }
        });
    if !description.is_writable() {
        let tree = from.map_or_else(|| sandbox.make_dir("tree"), |dir| Ok(dir.to_owned()))?;
        let manifest = given.map_or_else(
            || sample(&tree).map_err(|cause| sandbox.scratch_error(cause))?.manifest(),
            Ok,
        )?;
        engine.packing_control()?;
        engine.finish_controls();
        let mut volume = engine.pack(&tree)?;
        volume.run_checker()?;
        return Ok((volume, manifest));
    }
    let mut volume = engine
        .new_volume(engine.volume_size(from.map_or(Ok(2 * SAMPLE_BYTES), volume_size_for)?), 1)?;
    engine.mount_control(&mut volume)?;
    engine.finish_controls();
    volume.mount()?;
    let manifest = match from.zip(given) {
        Some((dir, manifest)) => copy_tree(dir, &volume.dir, description).map(|()| manifest)?,
        None => sample(&volume.dir).during("write")?.manifest()?,
    };
    volume.unmount()?;
    volume.run_checker()?;
    Ok((volume, manifest))
}

fn create_fixture(engine: &FsEngine, task: &FixturesTask) -> Result<(), Error> {
    let outputs = task.output_paths();
    for path in outputs.iter().flatten() {
        if brownout_sys::if_present(path.symlink_metadata()).map_err(Error::file(path))?.is_some() {
            return Err(Error::Exists(path.clone()));
        }
    }
    begin_phase("writing a fixture", None);
    let (volume, expected) = populate(engine, task.from.as_deref())?;
    begin_phase("verifying the fixture", None);
    volume.disks[0].flush_cache()?;
    let image = volume.disks[0].image.try_clone()?;
    drop(volume);
    // Take the manifest from a read-only device, as a later verification will. The available space
    // in `statfs` can depend on whether the device is writable.
    let mut volume = read_only_volume(engine, image.try_clone()?)?;
    volume.mount_with(READ_ONLY)?;
    expected.verify(&volume.dir, "comparison")?;
    let exact = FixtureManifest {
        image: task
            .save
            .as_ref()
            .and_then(|stem| Some(stem.file_name()?.to_string_lossy().into_owned())),
        writer: format!("{} on Linux {}", engine.description.name, brownout_sys::kernel_release()),
        ..FixtureManifest::from_dir(&volume.dir, true).during("read")?
    };
    volume.unmount()?;
    let text = exact.to_string();
    drop(volume);
    verify_image(
        engine,
        image.try_clone()?,
        &FixtureManifest::parse(text.as_bytes(), Path::new("the new manifest"))?,
        "fixtures/new",
    )?;
    if let Some([image_path, manifest_path]) = outputs {
        image_path
            .parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| copy_image(&image, &File::create_new(&image_path)?))
            .map_err(Error::file(&image_path))?;
        File::create_new(&manifest_path)
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .map_err(Error::file(&manifest_path))?;
        note("written", format!("{} and {}", image_path.display(), manifest_path.display()));
    }
    Ok(())
}
