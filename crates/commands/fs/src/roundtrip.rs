//! `fs roundtrip`: two implementations of a filesystem must each read what the other wrote.

mod features;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use brownout_base::Status;
use brownout_block::{FsSpec, ImageDisk, Volume};

use crate::engine::{FsEngine, begin_phase, count, report_status};
use crate::error::StepContext;
use crate::manifest::{FixtureManifest, ManifestClaim, Md5Digest};
use crate::sample::{SAMPLE_BYTES, SampleWriter};
use crate::{Error, RoundtripPeer};

pub(crate) fn roundtrip(engine: &FsEngine, peer: Option<&RoundtripPeer>) -> Result<(), Error> {
    let description = &engine.description;
    let find_peer = |name: &String| {
        FsSpec::find(name).map(|found| {
            RoundtripPeer::Described(FsSpec { limit: engine.plan.filesystem.limit, ..found })
        })
    };
    let peer =
        peer.cloned().map(Ok).or_else(|| description.peer.as_ref().map(find_peer)).transpose()?;
    if peer.is_none() && description.subvolumes.is_none() && description.devices.is_none() {
        return Err(Error::NothingToTest(format!(
            "{} has no peer, subvolumes or devices. Use --peer or --peer-read",
            description.name
        )));
    }
    begin_phase("running the controls", None);
    let (path, size) = (engine.sandbox.unique_path("image"), engine.volume_size(4 * SAMPLE_BYTES));
    let mut volume = Volume::new(
        &engine.sandbox,
        &engine.plan.filesystem,
        vec![ImageDisk::create(&engine.sandbox, &path, size)?],
    )?;
    volume.format()?;
    engine.mount_control(&mut volume)?;
    match &peer {
        Some(RoundtripPeer::Described(other)) => with_described_peer(engine, volume, other)?,
        Some(RoundtripPeer::Commands { read, write }) => {
            engine.finish_controls();
            engine.run_part("roundtrip/peer", || {
                with_peer_commands(engine, volume, &path, read, write.as_deref())
            })?;
        }
        None => {
            engine.finish_controls();
            report_status(
                "roundtrip/peer",
                Status::Skipped,
                "there is no second implementation to read the volume. Use --peer or --peer-read",
            );
        }
    }
    if let Some(commands) = &description.subvolumes {
        engine.run_part("roundtrip/subvolumes", || features::test_subvolumes(engine, commands))?;
    }
    description.devices.as_ref().map_or(Ok(()), |devices| {
        engine.run_part("roundtrip/devices", || features::test_devices(engine, devices.count))
    })
}

/// Mounts `volume`, calls `write`, unmounts it and runs the checker. Returns the manifest of what
/// the volume should now contain.
fn write_files(
    volume: &mut Volume,
    key: u64,
    write: impl FnOnce(&mut SampleWriter) -> std::io::Result<()>,
) -> Result<FixtureManifest, Error> {
    volume.mount()?;
    let mut files = SampleWriter::new(&volume.dir, key);
    write(&mut files).during("write")?;
    let manifest = files.manifest()?;
    volume.unmount()?;
    volume.run_checker()?;
    Ok(manifest)
}

/// Mounts `volume` with nothing cached, verifies it against `manifest`, and runs the checker.
fn verify_volume(volume: &mut Volume, manifest: &FixtureManifest) -> Result<(), Error> {
    volume.disks.iter().try_for_each(ImageDisk::flush_cache)?;
    volume.mount()?;
    manifest.verify(&volume.dir, "comparison")?;
    volume.unmount()?;
    count("files_verified_count", manifest.hashes().count() as u64);
    Ok(volume.run_checker()?)
}

/// Runs the round trip with a peer that brownout mounts from its description.
fn with_described_peer(engine: &FsEngine, mut ours: Volume, other: &FsSpec) -> Result<(), Error> {
    let mut theirs = Volume::new(&engine.sandbox, other, std::mem::take(&mut ours.disks))?;
    if theirs.description.is_writable() {
        // Try the peer on its own volume first, so that a broken peer is not reported as a finding.
        let disk = ImageDisk::in_memory(&engine.sandbox, theirs.description.minimum_size)?;
        let mut own = Volume::new(&engine.sandbox, other, vec![disk])?;
        own.format().and_then(|()| own.mount()).and_then(|()| own.unmount())?;
        engine.checker_control(&mut own, "control/peer-checker")?;
    }
    engine.finish_controls();
    let (seed, both) = (engine.plan.seed, ours.description.intersect(&theirs.description));
    let mut has_sample = false;
    for direction in ["there", "back"] {
        let (writer, reader) =
            if direction == "there" { (&mut ours, &mut theirs) } else { (&mut theirs, &mut ours) };
        let (id, activity) = (
            format!("roundtrip/{direction}"),
            format!("{} writes and {} reads", writer.description.name, reader.description.name),
        );
        if !writer.description.is_writable() || (direction == "back" && !has_sample) {
            report_status(
                id,
                Status::not_run(writer.description.is_writable()),
                format!(
                    "{activity}: not tested, because it needs a peer that can write and that has read the volume correctly"
                ),
            );
            continue;
        }
        begin_phase(&activity, None);
        writer.disks.append(&mut reader.disks);
        engine.run_part(&id, || {
            let manifest =
                write_files(writer, seed.wrapping_add(u64::from(has_sample) << 32), |files| {
                    if has_sample {
                        files.edit_tree("there")?;
                    }
                    files.write_tree(direction, &both)
                })?;
            reader.disks.append(&mut writer.disks);
            verify_volume(reader, &manifest)?;
            has_sample = true;
            report_status(
                &id,
                Status::Pass,
                format!(
                    "{activity}: everything matches ({}), and a deliberately altered hash is detected",
                    manifest.summary()
                ),
            );
            Ok(())
        })?;
    }
    Ok(())
}

/// Runs a peer command on the image at `path`, and parses the hashes that it prints.
fn run_peer_command(
    engine: &FsEngine,
    volume: &mut Volume,
    path: &Path,
    (option, script): (&'static str, &str),
) -> Result<FixtureManifest, Error> {
    let listing = engine.sandbox.unique_path("listing");
    let env: [(&str, OsString); 2] =
        [("BROWNOUT_IMAGE", path.into()), ("BROWNOUT_LISTING", listing.clone().into())];
    volume.disks[0].flush_cache()?;
    // A failed peer command, such as one that lost its network link, is could-not-run.
    volume
        .run(option, &format!("exec >\"$BROWNOUT_LISTING\"; {script}"), &env)
        .map_err(|error| Error::Peer(error.to_string()))?;
    volume.disks[0].flush_cache()?;
    let listed =
        FixtureManifest::parse(&brownout_report::read_bytes(&listing, 512)?, Path::new(option))?;
    if listed.hashes().next().is_none() {
        Err(Error::Peer(format!("{option} printed no hash")))
    } else {
        Ok(listed)
    }
}

/// Describes each difference between the `expected` hashes and a peer's listing.
fn listing_mismatches(
    expected: &BTreeMap<&Path, Md5Digest>,
    listed: &FixtureManifest,
) -> Vec<String> {
    let listed: BTreeMap<&Path, Md5Digest> = listed.hashes().collect();
    let wrong = expected.iter().filter_map(|(path, digest)| match listed.get(path) {
        None => Some(format!("{}: the peer does not list it", path.display())),
        Some(other) => (other != digest).then(|| {
            format!(
                "{}: the peer's MD5 is {}, not {}",
                path.display(),
                hex::encode(other),
                hex::encode(digest)
            )
        }),
    });
    wrong
        .chain(
            listed.keys().filter(|path| !expected.contains_key(*path)).map(|path| {
                format!("{}: the peer lists it, but it was never written", path.display())
            }),
        )
        .collect()
}

/// Runs the round trip with the user's `--peer-read` and `--peer-write` commands.
fn with_peer_commands(
    engine: &FsEngine,
    mut volume: Volume,
    path: &Path,
    read: &str,
    write: Option<&str>,
) -> Result<(), Error> {
    begin_phase("running --peer-read", None);
    let ours = write_files(&mut volume, engine.plan.seed, |files| {
        files.write_tree("there", &engine.description)
    })?;
    let (listed, mut expected) = (
        run_peer_command(engine, &mut volume, path, ("--peer-read", read))?,
        ours.hashes().collect::<BTreeMap<&Path, Md5Digest>>(),
    );
    let wrong = listing_mismatches(&expected, &listed);
    if !wrong.is_empty() {
        return Err(Error::step("peer's reading", wrong.join("\n")));
    }
    expected.values_mut().take(1).for_each(|digest| digest[0] = !digest[0]);
    if listing_mismatches(&expected, &listed).is_empty() {
        return Err(Error::ControlFailed(
            "the peer's listing also matches a deliberately altered hash".to_owned(),
        ));
    }
    volume.run_checker()?;
    count("files_verified_count", expected.len() as u64);
    report_status(
        "roundtrip/there",
        Status::Pass,
        format!(
            "the peer reads all {} files as they were written, and a deliberately altered hash is detected",
            expected.len()
        ),
    );
    let Some(write) = write else {
        report_status(
            "roundtrip/back",
            Status::Skipped,
            "writing by the peer is not tested, because --peer-write was not given",
        );
        return Ok(());
    };
    begin_phase("running --peer-write", None);
    let mut theirs = run_peer_command(engine, &mut volume, path, ("--peer-write", write))?;
    let listed: BTreeMap<&Path, Md5Digest> = theirs.hashes().collect();
    let added = listed.keys().filter(|path| !expected.contains_key(*path)).count();
    if added == 0 {
        return Err(Error::Peer("--peer-write listed no new file".to_owned()));
    }
    let untouched: Vec<_> = ours
        .hashes()
        .filter(|(path, _)| !listed.contains_key(path))
        .map(|(path, digest)| (path.to_owned(), ManifestClaim::Md5(digest)))
        .collect();
    theirs.rows.extend(untouched);
    volume.run_checker()?;
    verify_volume(&mut volume, &theirs)?;
    report_status(
        "roundtrip/back",
        Status::Pass,
        format!(
            "the {added} files that the peer added match the hashes that it listed, and the other files are intact"
        ),
    );
    Ok(())
}
