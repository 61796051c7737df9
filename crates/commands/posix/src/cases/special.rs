//! What the model cannot know: where the holes are, handles, running a program, and races.

use brownout_sys::Extent;
use libc::{EACCES, EPERM, O_RDONLY, SEEK_DATA, SEEK_HOLE};

use super::kit::*;
use super::space::PUNCH;
use super::{Catalogue, Phase};
use crate::answer::{Answer, Reply, describe};
use crate::call::{Call, Fd, Kind, Race, Target};
use crate::feature::Feature;
use crate::identity::Who;
use crate::session::{Flow, Session, Watch};

/// Makes `fd` a unit of data, a hole of two, a unit of data and a hole of one, and proves that the first hole is real.
/// Gives the unit, which is large enough for a filesystem that allocates in clusters, and the bytes stored.
fn sparse_file(
    s: &mut Session<'_>,
    fd: Fd,
    is_punched: bool,
    feature: Feature,
) -> Flow<(u64, u64)> {
    let unit = s.block().max(1 << 16);
    let calls = match is_punched {
        true => [s.pwrite(fd, 0, 4 * unit), allocate(fd, PUNCH, unit, 2 * unit)],
        false => [s.pwrite(fd, 3 * unit, unit), s.pwrite(fd, 0, unit)],
    };
    s.all([truncate(fd, 5 * unit)].into_iter().chain(calls).chain([Call::Evict(fd)]))?;
    s.begin();
    let stored = s.stat(Target::Fd(fd))?.stored_bytes;
    // Some filesystems give back a punched block only later, so that hole is not judged by its count.
    s.premise(
        is_punched || (1..4 * unit).contains(&stored),
        feature,
        "the data to take space, and the hole none",
        format_args!("{stored} bytes stored"),
    )
    .map(|()| (unit, stored))
}

pub(super) fn holes(s: &mut Session<'_>, fd: Fd, is_punched: bool) -> Flow {
    s.need(Feature::SeekHoles)?;
    let (unit, stored) = sparse_file(s, fd, is_punched, Feature::SeekHoles)?;
    let first = s.number(seek(fd, 0, SEEK_HOLE))?.unwrap_or_default();
    let (expected, got) = ("SEEK_HOLE to find the hole", format!("the offset {first}"));
    // lseek(2) lets a filesystem report no holes at all. One whose probe has found a hole must also
    // find any other that the count of blocks proves.
    if s.probes.is_none() && stored <= 3 * unit {
        s.require(first < 3 * unit, "offset", expected, got)
    } else {
        s.premise(first < 3 * unit, Feature::SeekHoles, expected, got)
    }?;
    // Once it has called a place a hole, it must say so from there too.
    let again = s.number(seek(fd, first, SEEK_HOLE))?;
    s.require(again == Some(first), "offset", first, format_args!("{again:?}"))?;
    let inside = s.number(seek(fd, first + 1, SEEK_HOLE))?;
    s.require(inside == Some(first + 1), "offset", first + 1, format_args!("{inside:?}"))?;
    let data = s.number(seek(fd, first, SEEK_DATA))?;
    s.require(
        data > Some(first),
        "offset",
        format_args!("one past {first}"),
        format_args!("{data:?}"),
    )
}

fn extents(s: &mut Session<'_>, is_punched: bool) -> Flow {
    s.need(Feature::Fiemap).and_then(|()| s.open_file(F0, "f", 0))?;
    let (unit, _) = sparse_file(s, F0, is_punched, Feature::Fiemap)?;
    let Reply::Extents(extents) = s.ok(Call::Fiemap(F0))? else { return Ok(()) };
    let shown: Vec<(u64, u64)> = extents.iter().map(|extent| (extent.at, extent.len)).collect();
    let broken = broken_extent_rule(&extents, unit);
    s.require(broken.is_none(), "extents", broken.unwrap_or_default(), format_args!("{shown:?}"))
}

/// The first rule that the `extents` of a synced [`sparse_file`] break.
fn broken_extent_rule(extents: &[Extent], unit: u64) -> Option<&'static str> {
    const LAST: u32 = 0x1;
    let is_mapped = |at: u64| {
        extents
            .iter()
            .any(|extent| at.checked_sub(extent.at).is_some_and(|inside| inside < extent.len))
    };
    let rules = [
        (
            (0..unit).chain(3 * unit..4 * unit).step_by(512).all(is_mapped),
            "extents over all of the data",
        ),
        (!is_mapped(2 * unit), "no extent in the hole"),
        (extents.is_sorted_by(|a, b| a.at.saturating_add(a.len) <= b.at), "extents in order"),
        // The data is synced and too large to be inline, so no flag excuses a missing address.
        (extents.iter().any(|extent| extent.physical != 0), "an extent with a place on the disk"),
        (
            extents.iter().rev().skip(1).all(|extent| extent.flags & LAST == 0),
            "only the last extent to be flagged so",
        ),
    ];
    rules.into_iter().find(|(holds, _)| !holds).map(|(_, rule)| rule)
}

fn ino(answer: &Answer) -> Option<u64> {
    if let Ok(Reply::Stat(stat)) = answer { Some(stat.ino) } else { None }
}

fn handle(s: &mut Session<'_>, kind: Kind, fate: &str) -> Flow {
    s.need(Feature::Handles)
        .and_then(|()| s.make_one("other", kind))
        .and_then(|()| s.make_one("x", kind))?;
    let number = s.stat(itself("x"))?.ino;
    s.begin();
    let (Reply::Bytes(other), Reply::Bytes(own)) =
        (s.ok(Call::Handle("other".to_owned()))?, s.ok(Call::Handle("x".to_owned()))?)
    else {
        return Ok(());
    };
    s.require(own != other, "handle", "two files to have two handles", "one")?;
    // The words in which two files' handles differ are those that say which file is meant.
    let forged = own
        .chunks(4)
        .zip(other.chunks(4))
        .enumerate()
        .filter(|(_, (a, b))| a != b && fate == "forged")
        .map(|(word, _)| 1 << word)
        .sum();
    match fate {
        "renamed" => s.all([rename("x", "y")]),
        "removed" => s.all([Call::Unlink("x".to_owned())]).and_then(|()| s.file("x", 10)),
        _ => Ok(()),
    }?;
    let opened = s.call(Call::OpenHandle { forged })?;
    match (fate, &opened) {
        // The kernel may still hold the old file, which then has no link.
        ("removed", Ok(Reply::Stat(stat))) => {
            s.require(stat.links == 0, "result", "ESTALE", describe(&opened))
        }
        ("removed" | "forged", _) => {
            s.require(opened.is_err(), "result", "the handle to be refused", describe(&opened))
        }
        _ => s.require(
            ino(&opened) == Some(number),
            "result",
            "the file that it was taken from",
            describe(&opened),
        ),
    }
}

pub(super) fn run_a_program(s: &mut Session<'_>) -> Flow {
    s.watch = Watch::Never;
    s.need(Feature::Exec).and_then(|()| s.all([Call::Install("./program".to_owned())]))?;
    s.begin();
    let ran = s.call(Call::Run("./program".to_owned()))?;
    s.premise(
        !matches!(ran, Err(EACCES | EPERM)),
        Feature::Exec,
        "leave to run a program",
        describe(&ran),
    )?;
    s.require(matches!(ran, Ok(Reply::Number(0))), "result", "it to exit with 0", describe(&ran))
}

pub(super) fn add(cases: &mut Catalogue) {
    cases.rule = "where holes are reported at all, each answer agrees with the others: lseek(2)";
    cases.add("lseek/finds-a-punched-hole", |s| {
        s.open_file(F0, "f", 0).and_then(|()| holes(s, F0, true))
    });
    cases.rule = "FIEMAP maps all of the data, in order, and none of a real hole";
    cases.add("fiemap/sparse-file", |s| extents(s, false));
    cases.add("fiemap/punched-file", |s| extents(s, true));
    cases.rule =
        "a handle opens the file that it was taken from, and no other: open_by_handle_at(2)";
    for (kind, fate) in [
        (Kind::File, "plain"),
        (Kind::Dir, "plain"),
        (Kind::File, "renamed"),
        (Kind::Dir, "renamed"),
        (Kind::File, "removed"),
    ] {
        cases.add(format!("handle/{fate}-{}", kind.name()), move |s| handle(s, kind, fate));
    }
    cases.rule = "an ioctl that nothing implements gives ENOTTY: ioctl(2)";
    for kind in [Kind::File, Kind::Dir] {
        cases.add(format!("ioctl/unassigned-on-{}", kind.name()), move |s| {
            s.make_one("x", kind).and_then(|()| s.tests([open(F0, "x", O_RDONLY), Call::Ioctl(F0)]))
        });
    }
    cases.rule = "a program runs from the filesystem, for whoever may execute it: execve(2)";
    cases.add("exec/by-a-stranger", |s| {
        run_a_program(s).and_then(|()| s.be(Who::Stranger))?;
        let ran = s.call(Call::Run("./program".to_owned()))?;
        s.require(
            matches!(ran, Ok(Reply::Number(0))),
            "result",
            "it to exit with 0",
            describe(&ran),
        )
    });
    cases.add("exec/without-permission", |s| {
        s.need(Feature::Exec)
            .and(s.need(Feature::Modes))
            .and_then(|()| s.file("f", 100))
            .map(|()| s.begin())?;
        let ran = s.call(Call::Run("./f".to_owned()))?;
        s.require(matches!(ran, Err(EACCES)), "result", "EACCES", describe(&ran))
    });
    cases.phase = Phase::Alone;
    cases.rule = "appending, creating, linking, removing and renaming are each one step, however many do them at once";
    let races = [
        ("append", Race::Append),
        ("exclusive-create", Race::Create),
        ("mkdir", Race::Mkdir),
        ("link", Race::Link),
        ("symlink", Race::Symlink),
        ("unlink", Race::Unlink),
        ("rename", Race::Rename),
        ("rename-noreplace", Race::NoReplace),
        ("rename-over", Race::Replace),
    ];
    for (id, race) in races {
        cases.add(format!("race/{id}"), move |s| {
            s.watch = Watch::Never;
            s.begin();
            let broken = s.number(Call::Race(race))?.unwrap_or_default();
            s.require(
                broken == 0,
                "atomicity",
                "no lost record, second winner or missing file",
                broken,
            )
        });
    }
}

/// This has crashed daemons, so it comes last of all.
pub(super) fn add_forgery(cases: &mut Catalogue) {
    cases.phase = Phase::Alone;
    cases.rule = "a handle that the filesystem never gave is refused: open_by_handle_at(2)";
    cases.add("handle/forged", |s| handle(s, Kind::File, "forged"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flag_excuses_synced_extents_without_an_address() {
        const UNIT: u64 = 1 << 16;
        let map = |physical: u64, flags: u32| {
            [0, 3 * UNIT].map(|at| {
                let mut extent = Extent::default();
                (extent.at, extent.len, extent.physical, extent.flags) =
                    (at, UNIT, physical, flags);
                extent
            })
        };
        assert_eq!(broken_extent_rule(&map(1 << 20, 0), UNIT), None);
        // None, unknown, delayed and inline.
        for flags in [0, 0x2, 0x6, 0x300] {
            let broken = broken_extent_rule(&map(0, flags), UNIT);
            assert_eq!(broken, Some("an extent with a place on the disk"));
        }
    }
}
