//! `fs roundtrip`: what one implementation writes another reads, and the reverse.

mod parts;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use brownout_base::Status;
use brownout_block::{Disk, Filesystem, Volume};

use crate::engine::{Engine, count, doing, say};
use crate::error::During;
use crate::manifest::{Claim, Digest, Manifest};
use crate::sample::{SAMPLE_BYTES, Scribe};
use crate::{Error, Peer};

pub(crate) fn roundtrip(engine: &Engine, peer: Option<&Peer>) -> Result<(), Error> {
    let description = &engine.description;
    let usual = |name: &String| {
        Filesystem::find(name).map(|found| {
            Peer::Described(Filesystem { limit: engine.plan.filesystem.limit, ..found })
        })
    };
    let peer =
        peer.cloned().map(Ok).or_else(|| description.peer.as_ref().map(usual)).transpose()?;
    if peer.is_none() && description.subvolumes.is_none() && description.devices.is_none() {
        return Err(Error::Empty(format!(
            "{} has no peer, subvolumes or devices. Give --peer or --peer-read",
            description.name
        )));
    }
    doing("trying the controls", None);
    let (path, size) = (engine.dock.path("image"), engine.size(4 * SAMPLE_BYTES));
    let mut volume = Volume::new(
        &engine.dock,
        &engine.plan.filesystem,
        vec![Disk::create(&engine.dock, &path, size)?],
    )?;
    volume.format()?;
    engine.try_out(&mut volume)?;
    match &peer {
        Some(Peer::Described(other)) => with_described(engine, volume, other)?,
        Some(Peer::Commands { read, write }) => {
            engine.trust();
            engine.attempt("roundtrip/peer", || {
                with_commands(engine, volume, &path, read, write.as_deref())
            })?;
        }
        None => {
            engine.trust();
            say(
                "roundtrip/peer",
                Status::Skipped,
                "no other implementation reads the volume. Give --peer or --peer-read",
            );
        }
    }
    if let Some(commands) = &description.subvolumes {
        engine.attempt("roundtrip/subvolumes", || parts::subvolumes(engine, commands))?;
    }
    description.devices.as_ref().map_or(Ok(()), |devices| {
        engine.attempt("roundtrip/devices", || parts::devices(engine, devices.count))
    })
}

/// Mounts `volume`, has `write` change it, and returns its manifest once it is unmounted and checked.
fn written(
    volume: &mut Volume,
    key: u64,
    write: impl FnOnce(&mut Scribe) -> std::io::Result<()>,
) -> Result<Manifest, Error> {
    volume.mount()?;
    let mut scribe = Scribe::new(&volume.dir, key);
    write(&mut scribe).during("write")?;
    let manifest = scribe.manifest()?;
    volume.unmount()?;
    volume.check()?;
    Ok(manifest)
}

/// Holds `volume` to `manifest` from the media, and then has it checked.
fn verified(volume: &mut Volume, manifest: &Manifest) -> Result<(), Error> {
    volume.disks.iter().try_for_each(Disk::settle)?;
    volume.mount()?;
    manifest.verify(&volume.dir, "comparison")?;
    volume.unmount()?;
    count("files_verified_count", manifest.hashes().count() as u64);
    Ok(volume.check()?)
}

fn with_described(engine: &Engine, mut ours: Volume, other: &Filesystem) -> Result<(), Error> {
    let mut theirs = Volume::new(&engine.dock, other, std::mem::take(&mut ours.disks))?;
    if theirs.description.is_writable() {
        // On a volume of its own, so that a peer that cannot work at all is not taken for a finding.
        let disk = Disk::in_memory(&engine.dock, theirs.description.minimum_size)?;
        let mut own = Volume::new(&engine.dock, other, vec![disk])?;
        own.format().and_then(|()| own.mount()).and_then(|()| own.unmount())?;
        engine.try_checker(&mut own, "control/peer-checker")?;
    }
    engine.trust();
    let (seed, both) = (engine.plan.seed, ours.description.shared_with(&theirs.description));
    let mut has_sample = false;
    for way in ["there", "back"] {
        let (writer, reader) =
            if way == "there" { (&mut ours, &mut theirs) } else { (&mut theirs, &mut ours) };
        let (id, story) = (
            format!("roundtrip/{way}"),
            format!("{} writes and {} reads", writer.description.name, reader.description.name),
        );
        if !writer.description.is_writable() || (way == "back" && !has_sample) {
            say(
                id,
                Status::untried(writer.description.is_writable()),
                format!("{story}: that needs a peer that can write, and that has read the volume"),
            );
            continue;
        }
        doing(&story, None);
        writer.disks.append(&mut reader.disks);
        engine.attempt(&id, || {
            let manifest =
                written(writer, seed.wrapping_add(u64::from(has_sample) << 32), |scribe| {
                    if has_sample {
                        scribe.edit("there")?;
                    }
                    scribe.sample(way, &both)
                })?;
            reader.disks.append(&mut writer.disks);
            verified(reader, &manifest)?;
            has_sample = true;
            say(
                &id,
                Status::Pass,
                format!(
                    "{story}: all agrees ({}), and an altered hash is noticed",
                    manifest.summary()
                ),
            );
            Ok(())
        })?;
    }
    Ok(())
}

/// Runs a command of the user's on the image at `path`, and reads what it prints.
fn listing(
    engine: &Engine,
    volume: &mut Volume,
    path: &Path,
    (option, script): (&'static str, &str),
) -> Result<Manifest, Error> {
    let listing = engine.dock.path("listing");
    let env: [(&str, OsString); 2] =
        [("BROWNOUT_IMAGE", path.into()), ("BROWNOUT_LISTING", listing.clone().into())];
    volume.disks[0].settle()?;
    // A link that is down is no finding.
    volume
        .run(option, &format!("exec >\"$BROWNOUT_LISTING\"; {script}"), &env)
        .map_err(|error| Error::Peer(error.to_string()))?;
    volume.disks[0].settle()?;
    let listed = Manifest::parse(&brownout_report::read_bytes(&listing, 512)?, Path::new(option))?;
    if listed.hashes().next().is_none() {
        Err(Error::Peer(format!("{option} printed no hash")))
    } else {
        Ok(listed)
    }
}

/// How a peer's listing departs from what was `meant`.
fn disagreements(meant: &BTreeMap<&Path, Digest>, listed: &Manifest) -> Vec<String> {
    let listed: BTreeMap<&Path, Digest> = listed.hashes().collect();
    let wrong = meant.iter().filter_map(|(path, digest)| match listed.get(path) {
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
            listed.keys().filter(|path| !meant.contains_key(*path)).map(|path| {
                format!("{}: the peer lists it, and it was never written", path.display())
            }),
        )
        .collect()
}

fn with_commands(
    engine: &Engine,
    mut volume: Volume,
    path: &Path,
    read: &str,
    write: Option<&str>,
) -> Result<(), Error> {
    doing("the peer reads", None);
    let ours = written(&mut volume, engine.plan.seed, |scribe| {
        scribe.sample("there", &engine.description)
    })?;
    let (listed, mut meant) = (
        listing(engine, &mut volume, path, ("--peer-read", read))?,
        ours.hashes().collect::<BTreeMap<&Path, Digest>>(),
    );
    let wrong = disagreements(&meant, &listed);
    if !wrong.is_empty() {
        return Err(Error::step("peer's reading", wrong.join("\n")));
    }
    meant.values_mut().take(1).for_each(|digest| digest[0] = !digest[0]);
    if disagreements(&meant, &listed).is_empty() {
        return Err(Error::Blind("an altered hash matches the peer's listing too".to_owned()));
    }
    volume.check()?;
    count("files_verified_count", meant.len() as u64);
    say(
        "roundtrip/there",
        Status::Pass,
        format!(
            "the peer reads all {} files as they were written, and an altered hash is noticed",
            meant.len()
        ),
    );
    let Some(write) = write else {
        say("roundtrip/back", Status::Skipped, "there is no --peer-write");
        return Ok(());
    };
    doing("the peer writes", None);
    let mut theirs = listing(engine, &mut volume, path, ("--peer-write", write))?;
    let listed: BTreeMap<&Path, Digest> = theirs.hashes().collect();
    let added = listed.keys().filter(|path| !meant.contains_key(*path)).count();
    if added == 0 {
        return Err(Error::Peer("--peer-write listed no new file".to_owned()));
    }
    let untouched: Vec<_> = ours
        .hashes()
        .filter(|(path, _)| !listed.contains_key(path))
        .map(|(path, digest)| (path.to_owned(), Claim::Md5(digest)))
        .collect();
    theirs.rows.extend(untouched);
    volume.check()?;
    verified(&mut volume, &theirs)?;
    say(
        "roundtrip/back",
        Status::Pass,
        format!(
            "the {added} files that the peer added read as it listed them, and the others are intact"
        ),
    );
    Ok(())
}
