//! `fs fixtures`: holds images to their manifests, and makes new ones.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use brownout_base::Status;
use brownout_block::{Access, Capability, Disk, Volume, copy_image};
use brownout_sys::Ending;

use crate::engine::{Engine, count, doing, note, say};
use crate::error::During;
use crate::manifest::{Claim, Manifest};
use crate::sample::{SAMPLE_BYTES, Scribe};
use crate::tree::{copy_tree, weigh};
use crate::{Error, FixturesTask};

const READ_ONLY: Access<'_> = Access { is_read_only: true, name: "", origin: "", label: None };

pub(crate) fn fixtures(engine: &Engine, task: &FixturesTask) -> Result<(), Error> {
    if task.manifests.is_empty() {
        return make(engine, task);
    }
    let manifests: Vec<Manifest> =
        task.manifests.iter().map(|path| Manifest::load(path)).collect::<Result<_, _>>()?;
    let mut has_tried = false;
    for (path, manifest) in task.manifests.iter().zip(&manifests) {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let (id, image) = (format!("fixtures/{stem}"), task.image_of(path, manifest));
        let obstacle = match File::open(&image) {
            Err(cause) => format!("its image {image:?} cannot be opened: {cause}. Say where it is with --image-dir"),
            Ok(_) if manifest.is_damaged() && !engine.description.takes_damage() => {
                "its image is damaged on purpose, and this machine's kernel may not mount that. Give --kernel, or use a userspace driver".to_owned()
            }
            Ok(_) if !manifest.label.is_empty() && !engine.description.mounts_by_name() => {
                "it has a label, and the description cannot mount by name. Give it `[subvolumes]`".to_owned()
            }
            Ok(file) => {
                if !std::mem::replace(&mut has_tried, true) {
                    try_driver(engine)?;
                }
                doing(format!("verifying {stem}"), None);
                match engine.attempt(&id, || hold_to(engine, file, manifest, &id)) {
                    Err(Error::Empty(cause)) => cause,
                    Err(error @ Error::Blind(_)) => error.to_string(),
                    done => {
                        done?;
                        continue;
                    }
                }
            }
        };
        say(
            id,
            Status::CouldNotRun,
            format!(
                "it claims {}, but {obstacle}",
                Some(manifest.summary())
                    .filter(|text| !text.is_empty())
                    .unwrap_or("nothing".to_owned())
            ),
        );
    }
    Ok(())
}

/// A driver that mounts nothing would pass every image that must be refused, and fail all the rest.
fn try_driver(engine: &Engine) -> Result<(), Error> {
    doing("trying the controls", None);
    if engine.description.is_writable() {
        let mut volume = engine.volume(engine.size(0), 1)?;
        volume.mount_as(READ_ONLY).and_then(|()| volume.unmount())?;
    } else {
        engine.try_packing()?;
    }
    say("control/mount", Status::Pass, "a new image mounts");
    engine.trust();
    Ok(())
}

/// A volume on a device that refuses writes, so that no driver can change `image`.
fn read_only(engine: &Engine, image: File) -> Result<Volume, Error> {
    let disk = Disk::over(&engine.dock, image, true)?;
    Ok(Volume::new(&engine.dock, &engine.plan.filesystem, vec![disk])?)
}

fn hold_to(engine: &Engine, image: File, manifest: &Manifest, id: &str) -> Result<(), Error> {
    if !manifest.is_refused && manifest.hashes().next().is_none() {
        return Err(Error::Empty("the manifest has no hash. List a file".to_owned()));
    }
    let mut volume = read_only(engine, image)?;
    let mounted =
        volume.mount_as(Access { name: &manifest.label, ..READ_ONLY }).map_err(Error::from);
    if manifest.is_refused {
        let Err(error) = mounted else {
            return Err(Error::step("refusal", "the image is damaged, and it was mounted"));
        };
        let said = error.into_step()?.1;
        // A driver that crashes or hangs has refused nothing.
        if volume.last_ending.is_some_and(Ending::is_abnormal) {
            return Err(Error::step("refusal", said));
        }
        say(
            id,
            Status::Pass,
            format!("it is refused: {}", said.lines().last().unwrap_or_default()),
        );
        return Ok(());
    }
    mounted?;
    manifest.verify_allowing(&volume.dir, "comparison", &engine.description.corruption_errors)?;
    volume.unmount()?;
    count("files_verified_count", manifest.hashes().count() as u64);
    say(
        id,
        Status::Pass,
        format!("all its claims hold ({}), and an altered hash is noticed", manifest.summary()),
    );
    Ok(())
}

/// A volume that is not mounted, and the manifest of what was put in it.
fn fill(engine: &Engine, from: Option<&Path>) -> Result<(Volume, Manifest), Error> {
    let (description, dock) = (&engine.description, &engine.dock);
    let sample = |dir: &Path| {
        let mut scribe = Scribe::new(dir, engine.plan.seed);
        scribe.sample("sample", description).map(|()| scribe)
    };
    let given = from
        .map(|dir| Manifest::take(dir, false).map_err(Error::file(dir)))
        .transpose()?
        .map(|mut manifest| {
            let keeps_stat =
                description.has(Capability::Modes) && description.has(Capability::HardLinks);
            manifest.rows.retain(|(_, claim)| keeps_stat || !matches!(claim, Claim::Stat(_)));
            Manifest { entries: None, ..manifest }
        });
    if !description.is_writable() {
        let tree = from.map_or_else(|| dock.make_dir("tree"), |dir| Ok(dir.to_owned()))?;
        let manifest = given
            .map_or_else(|| sample(&tree).map_err(|cause| dock.unusable(cause))?.manifest(), Ok)?;
        engine.try_packing()?;
        engine.trust();
        let mut volume = engine.pack(&tree)?;
        volume.check()?;
        return Ok((volume, manifest));
    }
    let mut volume = engine.volume(engine.size(from.map_or(Ok(2 * SAMPLE_BYTES), weigh)?), 1)?;
    engine.try_out(&mut volume)?;
    engine.trust();
    volume.mount()?;
    let manifest = match from.zip(given) {
        Some((dir, manifest)) => copy_tree(dir, &volume.dir, description).map(|()| manifest)?,
        None => sample(&volume.dir).during("write")?.manifest()?,
    };
    volume.unmount()?;
    volume.check()?;
    Ok((volume, manifest))
}

fn make(engine: &Engine, task: &FixturesTask) -> Result<(), Error> {
    let outputs = task.outputs();
    for path in outputs.iter().flatten() {
        if brownout_sys::if_present(path.symlink_metadata()).map_err(Error::file(path))?.is_some() {
            return Err(Error::Exists(path.clone()));
        }
    }
    doing("writing a fixture", None);
    let (volume, meant) = fill(engine, task.from.as_deref())?;
    doing("verifying it", None);
    volume.disks[0].settle()?;
    let image = volume.disks[0].image.try_clone()?;
    drop(volume);
    // As it will be verified: what statfs calls available can depend on whether the device is writable.
    let mut volume = read_only(engine, image.try_clone()?)?;
    volume.mount_as(READ_ONLY)?;
    meant.verify(&volume.dir, "comparison")?;
    let exact = Manifest {
        image: task
            .write
            .as_ref()
            .and_then(|stem| Some(stem.file_name()?.to_string_lossy().into_owned())),
        writer: format!("{} on Linux {}", engine.description.name, brownout_sys::kernel_release()),
        ..Manifest::take(&volume.dir, true).during("read")?
    };
    volume.unmount()?;
    let text = exact.to_string();
    drop(volume);
    hold_to(
        engine,
        image.try_clone()?,
        &Manifest::parse(text.as_bytes(), Path::new("the new manifest"))?,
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
