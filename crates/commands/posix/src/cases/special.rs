//! Cases that verify their own results, because the model cannot predict them: the positions of
//! holes, file handles, running a program, and races.

use brownout_sys::FileExtent;
use libc::{EACCES, EPERM, O_RDONLY, SEEK_DATA, SEEK_HOLE};

use super::fallocate::PUNCH;
use super::helpers::*;
use super::{CaseList, CasePhase};
use crate::call::{FdSlot, FileKind, FileRef, FsCall, RaceKind};
use crate::call_result::{CallOutput, CallResult, describe};
use crate::feature::Feature;
use crate::identity::TestUser;
use crate::session::{CaseResult, CaseSession, ObserveMode};

/// Lays out `fd` as 1 unit of data, a hole of 2 units, 1 unit of data and a hole of 1 unit, and
/// confirms that an unwritten hole uses no space.
///
/// Returns the unit, which is large enough for a filesystem that allocates in clusters, and the
/// bytes allocated to the file.
fn sparse_file(
    s: &mut CaseSession<'_>,
    fd: FdSlot,
    is_punched: bool,
    feature: Feature,
) -> CaseResult<(u64, u64)> {
    let unit = s.block().max(1 << 16);
    let calls = match is_punched {
        true => [s.pwrite(fd, 0, 4 * unit), allocate(fd, PUNCH, unit, 2 * unit)],
        false => [s.pwrite(fd, 3 * unit, unit), s.pwrite(fd, 0, unit)],
    };
    s.setup([truncate(fd, 5 * unit)].into_iter().chain(calls).chain([FsCall::Evict(fd)]))?;
    s.end_setup();
    let allocated = s.stat(FileRef::Fd(fd))?.allocated_bytes;
    // Some filesystems free punched blocks lazily, so `st_blocks` is not verified for a punched
    // hole.
    s.precondition(
        is_punched || (1..4 * unit).contains(&allocated),
        feature,
        "the data to use space and the hole to use none",
        format_args!("{allocated} bytes allocated"),
    )
    .map(|()| (unit, allocated))
}

pub(super) fn test_holes(s: &mut CaseSession<'_>, fd: FdSlot, is_punched: bool) -> CaseResult {
    s.need(Feature::SeekHoles)?;
    let (unit, allocated) = sparse_file(s, fd, is_punched, Feature::SeekHoles)?;
    let first = s.call_for_number(seek(fd, 0, SEEK_HOLE))?.unwrap_or_default();
    let (expected, got) = ("SEEK_HOLE to find the hole", format!("the offset {first}"));
    // lseek(2) allows a filesystem to report no holes at all. But once the probe has found a hole,
    // the filesystem must also report any other hole that `st_blocks` proves.
    if s.probed_feature.is_none() && allocated <= 3 * unit {
        s.require(first < 3 * unit, "offset", expected, got)
    } else {
        s.precondition(first < 3 * unit, Feature::SeekHoles, expected, got)
    }?;
    // A seek that starts inside a reported hole must agree that it is a hole.
    let again = s.call_for_number(seek(fd, first, SEEK_HOLE))?;
    s.require(again == Some(first), "offset", first, format_args!("{again:?}"))?;
    let inside = s.call_for_number(seek(fd, first + 1, SEEK_HOLE))?;
    s.require(inside == Some(first + 1), "offset", first + 1, format_args!("{inside:?}"))?;
    let data = s.call_for_number(seek(fd, first, SEEK_DATA))?;
    s.require(
        data > Some(first),
        "offset",
        format_args!("an offset after {first}"),
        format_args!("{data:?}"),
    )
}

fn test_extents(s: &mut CaseSession<'_>, is_punched: bool) -> CaseResult {
    s.need(Feature::Fiemap).and_then(|()| s.open_file(F0, "f", 0))?;
    let (unit, _) = sparse_file(s, F0, is_punched, Feature::Fiemap)?;
    let CallOutput::Extents(extents) = s.call_ok(FsCall::Fiemap(F0))? else { return Ok(()) };
    let ranges: Vec<(u64, u64)> =
        extents.iter().map(|extent| (extent.logical, extent.len)).collect();
    let broken = broken_extent_rule(&extents, unit);
    s.require(broken.is_none(), "extents", broken.unwrap_or_default(), format_args!("{ranges:?}"))
}

/// The first rule that `extents` violate, for a synced file that [`sparse_file`] laid out.
fn broken_extent_rule(extents: &[FileExtent], unit: u64) -> Option<&'static str> {
    const LAST: u32 = 0x1;
    let is_mapped = |at: u64| {
        extents
            .iter()
            .any(|extent| at.checked_sub(extent.logical).is_some_and(|inside| inside < extent.len))
    };
    let rules = [
        (
            (0..unit).chain(3 * unit..4 * unit).step_by(512).all(is_mapped),
            "extents that cover all of the data",
        ),
        (!is_mapped(2 * unit), "no extent in the hole"),
        (
            extents.is_sorted_by(|a, b| a.logical.saturating_add(a.len) <= b.logical),
            "extents in order",
        ),
        // The data is synced and too large to be inline, so no flag excuses a missing address.
        (extents.iter().any(|extent| extent.physical != 0), "an extent with a physical address"),
        (
            extents.iter().rev().skip(1).all(|extent| extent.flags & LAST == 0),
            "FIEMAP_EXTENT_LAST on the last extent only",
        ),
    ];
    rules.into_iter().find(|(holds, _)| !holds).map(|(_, rule)| rule)
}

fn ino(result: &CallResult) -> Option<u64> {
    if let Ok(CallOutput::Stat(stat)) = result { Some(stat.ino) } else { None }
}

fn test_handle(s: &mut CaseSession<'_>, kind: FileKind, scenario: &str) -> CaseResult {
    s.need(Feature::Handles)
        .and_then(|()| s.create("other", kind))
        .and_then(|()| s.create("x", kind))?;
    let number = s.stat(nofollow("x"))?.ino;
    s.end_setup();
    let (CallOutput::Bytes(other), CallOutput::Bytes(own)) = (
        s.call_ok(FsCall::GetHandle("other".to_owned()))?,
        s.call_ok(FsCall::GetHandle("x".to_owned()))?,
    ) else {
        return Ok(());
    };
    s.require(own != other, "handle", "different handles for two files", "the same handle")?;
    // The words that differ between two files' handles identify the file, so corrupt those words.
    let forged = own
        .chunks(4)
        .zip(other.chunks(4))
        .enumerate()
        .filter(|(_, (a, b))| a != b && scenario == "forged")
        .map(|(word, _)| 1 << word)
        .sum();
    match scenario {
        "renamed" => s.setup([rename("x", "y")]),
        "removed" => {
            s.setup([FsCall::Unlink("x".to_owned())]).and_then(|()| s.create_file("x", 10))
        }
        _ => Ok(()),
    }?;
    let opened = s.call(FsCall::OpenHandle { forged })?;
    match (scenario, &opened) {
        // The kernel may still cache the removed file, which must then have a link count of 0.
        ("removed", Ok(CallOutput::Stat(stat))) => {
            s.require(stat.links == 0, "result", "ESTALE", describe(&opened))
        }
        ("removed" | "forged", _) => {
            s.require(opened.is_err(), "result", "the handle to be rejected", describe(&opened))
        }
        _ => s.require(
            ino(&opened) == Some(number),
            "result",
            "the file that the handle refers to",
            describe(&opened),
        ),
    }
}

pub(super) fn test_exec(s: &mut CaseSession<'_>) -> CaseResult {
    s.observe_mode = ObserveMode::Never;
    s.need(Feature::Exec)
        .and_then(|()| s.setup([FsCall::InstallProgram("./program".to_owned())]))?;
    s.end_setup();
    let result = s.call(FsCall::Exec("./program".to_owned()))?;
    s.precondition(
        !matches!(result, Err(EACCES | EPERM)),
        Feature::Exec,
        "permission to run a program",
        describe(&result),
    )?;
    s.require(
        matches!(result, Ok(CallOutput::Number(0))),
        "result",
        "exit status 0",
        describe(&result),
    )
}

pub(super) fn add(cases: &mut CaseList) {
    cases.rule = "if a filesystem reports holes, the results of SEEK_HOLE and SEEK_DATA are \
        consistent: lseek(2)";
    cases.add("lseek/finds-a-punched-hole", |s| {
        s.open_file(F0, "f", 0).and_then(|()| test_holes(s, F0, true))
    });
    cases.rule = "FIEMAP maps all of the data, in order, and maps no part of a hole";
    cases.add("fiemap/sparse-file", |s| test_extents(s, false));
    cases.add("fiemap/punched-file", |s| test_extents(s, true));
    cases.rule =
        "a file handle opens the file that it was obtained for, and no other: open_by_handle_at(2)";
    for (kind, scenario) in [
        (FileKind::File, "plain"),
        (FileKind::Dir, "plain"),
        (FileKind::File, "renamed"),
        (FileKind::Dir, "renamed"),
        (FileKind::File, "removed"),
    ] {
        cases.add(format!("handle/{scenario}-{}", kind.name()), move |s| {
            test_handle(s, kind, scenario)
        });
    }
    cases.rule = "an ioctl that is not implemented fails with ENOTTY: ioctl(2)";
    for kind in [FileKind::File, FileKind::Dir] {
        cases.add(format!("ioctl/unassigned-on-{}", kind.name()), move |s| {
            s.create("x", kind)
                .and_then(|()| s.test_all([open(F0, "x", O_RDONLY), FsCall::Ioctl(F0)]))
        });
    }
    cases.rule = "a program on the filesystem can be run by exactly the users who have execute \
        permission: execve(2)";
    cases.add("exec/by-a-stranger", |s| {
        test_exec(s).and_then(|()| s.set_user(TestUser::Stranger))?;
        let result = s.call(FsCall::Exec("./program".to_owned()))?;
        s.require(
            matches!(result, Ok(CallOutput::Number(0))),
            "result",
            "exit status 0",
            describe(&result),
        )
    });
    cases.add("exec/without-permission", |s| {
        s.need(Feature::Exec)
            .and(s.need(Feature::Modes))
            .and_then(|()| s.create_file("f", 100))
            .map(|()| s.end_setup())?;
        let result = s.call(FsCall::Exec("./f".to_owned()))?;
        s.require(matches!(result, Err(EACCES)), "result", "EACCES", describe(&result))
    });
    cases.phase = CasePhase::Exclusive;
    cases.rule = "appending, creating, linking, removing and renaming are atomic, even with \
        concurrent callers";
    let races = [
        ("append", RaceKind::Append),
        ("exclusive-create", RaceKind::Create),
        ("mkdir", RaceKind::Mkdir),
        ("link", RaceKind::Link),
        ("symlink", RaceKind::Symlink),
        ("unlink", RaceKind::Unlink),
        ("rename", RaceKind::Rename),
        ("rename-noreplace", RaceKind::NoReplace),
        ("rename-over", RaceKind::Replace),
    ];
    for (id, race) in races {
        cases.add(format!("race/{id}"), move |s| {
            s.observe_mode = ObserveMode::Never;
            s.end_setup();
            let broken = s.call_for_number(FsCall::Race(race))?.unwrap_or_default();
            s.require(
                broken == 0,
                "atomicity",
                "no lost record, second winner or missing file",
                broken,
            )
        });
    }
}

/// Adds the case that opens a forged file handle. It has crashed FUSE daemons, so it runs last.
pub(super) fn add_forged_handle(cases: &mut CaseList) {
    cases.phase = CasePhase::Exclusive;
    cases.rule = "a forged file handle is rejected: open_by_handle_at(2)";
    cases.add("handle/forged", |s| test_handle(s, FileKind::File, "forged"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn synced_extents_need_a_physical_address_whatever_their_flags() {
        const UNIT: u64 = 1 << 16;
        let map = |physical: u64, flags: u32| {
            [0, 3 * UNIT].map(|at| {
                let mut extent = FileExtent::default();
                (extent.logical, extent.len, extent.physical, extent.flags) =
                    (at, UNIT, physical, flags);
                extent
            })
        };
        assert_eq!(broken_extent_rule(&map(1 << 20, 0), UNIT), None);
        // No flags, UNKNOWN, UNKNOWN | DELALLOC, and NOT_ALIGNED | DATA_INLINE.
        for flags in [0, 0x2, 0x6, 0x300] {
            let broken = broken_extent_rule(&map(0, flags), UNIT);
            assert_eq!(broken, Some("an extent with a physical address"));
        }
    }
}
