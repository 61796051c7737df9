//! `fs roundtrip`: two implementations of a filesystem must each read what the other wrote.

mod features;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use brownout_base::{Status, pluralize};
use brownout_block::{FsSpec, FsStep, ImageDisk, Volume};

use crate::engine::FsEngine;
use crate::error::FsErrorContext;
use crate::manifest::{FixtureManifest, HASH_CONTROL, Md5Digest, PathClaim};
use crate::sample::{SAMPLE_BYTES, TestFileWriter};
use crate::volumes::unmount_and_check;
use crate::{Error, Result, RoundtripPeer};

pub(crate) fn roundtrip(engine: &FsEngine, peer: Option<&RoundtripPeer>) -> Result<()> {
    let description = &engine.description;
    let peer = match (peer, &description.peer) {
        (None, Some(name)) => Some(RoundtripPeer::Described(engine.find_filesystem(name)?)),
        (given, _) => given.cloned(),
    };
    if peer.is_none() && description.subvolumes.is_none() && description.devices.is_none() {
        return Err(Error::NothingToTest(format!(
            "{} has no peer, subvolumes or devices. Use --peer or --peer-read",
            description.name
        )));
    }
    engine.begin_controls();
    let path = engine.sandbox.unique_path("image");
    let disk = ImageDisk::create(&engine.sandbox, &path, engine.volume_size(4 * SAMPLE_BYTES))?;
    let volume = engine.mount_control(engine.format_volume(vec![disk])?)?;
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
            engine.skip("roundtrip/peer", "there is no peer to test. Use --peer or --peer-read");
        }
    }
    if let Some(commands) = &description.subvolumes {
        engine.run_part("roundtrip/subvolumes", || features::test_subvolumes(engine, commands))?;
    }
    let Some(devices) = &description.devices else { return Ok(()) };
    engine.run_part("roundtrip/devices", || features::test_devices(engine, devices.count))
}

/// Mounts `volume`, calls `write`, unmounts it and runs the checker. Returns the manifest of what
/// the volume should now contain.
fn write_files(
    volume: &mut Volume,
    key: u64,
    write: impl FnOnce(&mut TestFileWriter) -> std::io::Result<()>,
) -> Result<FixtureManifest> {
    volume.mount()?;
    let mut files = TestFileWriter::new(&volume.dir, key);
    write(&mut files).during(FsStep::Write)?;
    let manifest = files.manifest()?;
    unmount_and_check(volume)?;
    Ok(manifest)
}

/// Mounts `volume` with nothing cached, verifies it against `manifest`, and runs the checker.
fn verify_volume(engine: &FsEngine, volume: &mut Volume, manifest: &FixtureManifest) -> Result<()> {
    volume.disks.iter().try_for_each(ImageDisk::flush_cache)?;
    volume.mount()?;
    manifest.verify(&volume.dir, FsStep::Comparison)?;
    engine.count("files_verified_count", manifest.hashes().count() as u64);
    unmount_and_check(volume)
}

/// Runs the round trip with a peer that brownout mounts from its description.
fn with_described_peer(engine: &FsEngine, mut ours: Volume, other: &FsSpec) -> Result<()> {
    let mut theirs = Volume::new(&engine.sandbox, other, std::mem::take(&mut ours.disks))?;
    if theirs.description.is_writable() {
        // Try the peer on its own volume first, so that a broken peer is not reported as a finding.
        let mut own = Volume::in_memory(&engine.sandbox, other, theirs.description.minimum_size)?;
        own.format().and_then(|()| own.mount()).and_then(|()| own.unmount())?;
        engine.checker_control(&mut own, "control/peer-checker")?;
    }
    engine.finish_controls();
    let (seed, both) = (engine.plan.seed, ours.description.intersect(&theirs.description));
    let mut has_sample = false;
    for (direction, is_back) in [("there", false), ("back", true)] {
        let (writer, reader) =
            if is_back { (&mut theirs, &mut ours) } else { (&mut ours, &mut theirs) };
        let id = format!("roundtrip/{direction}");
        let activity =
            format!("{} writes and {} reads", writer.description.name, reader.description.name);
        let can_write = writer.description.is_writable();
        if !can_write || (is_back && !has_sample) {
            let reason = "that needs a peer which can write, and which read the volume correctly";
            engine.simple_check(id, Status::not_run(can_write), format!("{activity}: {reason}"));
            continue;
        }
        engine.begin_phase(&activity, None);
        writer.disks.append(&mut reader.disks);
        engine.run_part(&id, || {
            let key = seed.wrapping_add(u64::from(is_back) << 32);
            let manifest = write_files(writer, key, |files| {
                if is_back {
                    files.edit_tree("there")?;
                }
                files.write_tree(direction, &both)
            })?;
            reader.disks.append(&mut writer.disks);
            verify_volume(engine, reader, &manifest)?;
            has_sample = true;
            let claims = manifest.summary();
            engine.pass(&id, format!("{activity}: all files match ({claims}), and {HASH_CONTROL}"));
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
    option: FsStep,
    script: &str,
) -> Result<FixtureManifest> {
    let listing = engine.sandbox.unique_path("listing");
    let env: [(&str, OsString); 2] =
        [("BROWNOUT_IMAGE", path.into()), ("BROWNOUT_LISTING", listing.clone().into())];
    volume.disks[0].flush_cache()?;
    // A failed peer command, such as one that lost its network link, is could-not-run.
    volume
        .run(option, &format!("exec >\"$BROWNOUT_LISTING\"; {script}"), &env)
        .map_err(|error| Error::Peer(error.to_string()))?;
    volume.disks[0].flush_cache()?;
    let text = brownout_report::read_bytes(&listing, 512)?;
    let listed = FixtureManifest::parse(&text, option.to_string().as_ref())?;
    if listed.hashes().next().is_none() {
        return Err(Error::Peer(format!("{option} printed no hash")));
    }
    Ok(listed)
}

/// Describes each difference between the `expected` hashes and a peer's listing.
fn listing_mismatches(
    expected: &BTreeMap<&Path, Md5Digest>,
    listed: &FixtureManifest,
) -> Vec<String> {
    let listed: BTreeMap<&Path, Md5Digest> = listed.hashes().collect();
    let mut lines = Vec::new();
    for (path, digest) in expected {
        let problem = match listed.get(path) {
            Some(other) if other == digest => continue,
            Some(other) => {
                format!("the peer's MD5 is {}, not {}", hex::encode(other), hex::encode(digest))
            }
            None => "the peer does not list it".to_owned(),
        };
        lines.push(format!("{}: {problem}", path.display()));
    }
    for path in listed.keys().filter(|path| !expected.contains_key(*path)) {
        lines.push(format!("{}: the peer lists it, but it was never written", path.display()));
    }
    lines
}

/// Runs the round trip with the user's `--peer-read` and `--peer-write` commands.
fn with_peer_commands(
    engine: &FsEngine,
    mut volume: Volume,
    path: &Path,
    read: &str,
    write: Option<&str>,
) -> Result<()> {
    engine.begin_phase("running --peer-read", None);
    let ours = write_files(&mut volume, engine.plan.seed, |files| {
        files.write_tree("there", &engine.description)
    })?;
    let listed = run_peer_command(engine, &mut volume, path, FsStep::PeerRead, read)?;
    let mut expected: BTreeMap<&Path, Md5Digest> = ours.hashes().collect();
    let wrong = listing_mismatches(&expected, &listed);
    if !wrong.is_empty() {
        return Err(Error::step(FsStep::PeerListing, wrong.join("\n")));
    }
    if let Some(digest) = expected.values_mut().next() {
        digest[0] = !digest[0];
    }
    if listing_mismatches(&expected, &listed).is_empty() {
        return Err(Error::control_failed(
            "the peer's listing also matches a deliberately altered hash",
        ));
    }
    volume.run_checker()?;
    let files = expected.len();
    engine.count("files_verified_count", files as u64);
    engine.pass("roundtrip/there", format!("the peer reads all {files} files, and {HASH_CONTROL}"));
    let Some(write) = write else {
        engine.skip("roundtrip/back", "the peer does not write, because there is no --peer-write");
        return Ok(());
    };
    engine.begin_phase("running --peer-write", None);
    let mut theirs = run_peer_command(engine, &mut volume, path, FsStep::PeerWrite, write)?;
    let listed: BTreeMap<&Path, Md5Digest> = theirs.hashes().collect();
    let added = listed.keys().filter(|path| !expected.contains_key(*path)).count();
    if added == 0 {
        return Err(Error::Peer("--peer-write listed no new file".to_owned()));
    }
    let untouched = ours.hashes().filter(|(path, _)| !listed.contains_key(path));
    let untouched: Vec<_> =
        untouched.map(|(path, md5)| (path.to_owned(), PathClaim::Md5(md5))).collect();
    theirs.rows.extend(untouched);
    volume.run_checker()?;
    verify_volume(engine, &mut volume, &theirs)?;
    let added = pluralize(added, "file");
    engine
        .pass("roundtrip/back", format!("the peer added {added}, and every file reads correctly"));
    Ok(())
}
