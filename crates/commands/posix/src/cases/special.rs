//! Cases that verify their own results, because the model cannot predict them: the positions of
//! holes, file handles, running a program, and races.

use brownout_sys::FileExtent;
use libc::{EACCES, EPERM};

use super::helpers::*;
use crate::call::RaceKind;
use crate::call_result::CallResult;
use crate::mismatch::ResultField::{Errno, Offset};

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
    s.setup([truncate(fd, 5 * unit)].into_iter().chain(calls).chain([Evict(fd)]))?;
    s.end_setup();
    let allocated = s.stat(Fd(fd))?.allocated_bytes;
    // Some filesystems free punched blocks lazily, so `st_blocks` is not verified for a punched
    // hole.
    let is_sparse = is_punched || (1..4 * unit).contains(&allocated);
    let expected = "the data to use space and the hole to use none";
    s.precondition(is_sparse, feature, expected, format!("{allocated} bytes allocated"))?;
    Ok((unit, allocated))
}

pub(super) fn test_holes(s: &mut CaseSession<'_>, fd: FdSlot, is_punched: bool) -> CaseResult {
    s.need(Feature::SeekHoles)?;
    let (unit, allocated) = sparse_file(s, fd, is_punched, Feature::SeekHoles)?;
    let first = s.call_for_number(seek(fd, 0, SEEK_HOLE))?.unwrap_or_default();
    let (expected, got) = ("SEEK_HOLE to find the hole", format!("the offset {first}"));
    // lseek(2) allows a filesystem to report no holes at all. But once the probe has found a hole,
    // the filesystem must also report any other hole that `st_blocks` proves.
    if s.probed_feature.is_none() && allocated <= 3 * unit {
        s.require(first < 3 * unit, Offset, expected, got)
    } else {
        s.precondition(first < 3 * unit, Feature::SeekHoles, expected, got)
    }?;
    // A seek that starts inside a reported hole must agree that it is a hole.
    let again = s.call_for_number(seek(fd, first, SEEK_HOLE))?;
    s.require(again == Some(first), Offset, first, format!("{again:?}"))?;
    let inside = s.call_for_number(seek(fd, first + 1, SEEK_HOLE))?;
    s.require(inside == Some(first + 1), Offset, first + 1, format!("{inside:?}"))?;
    let data = s.call_for_number(seek(fd, first, SEEK_DATA))?;
    s.require(data > Some(first), Offset, format!("an offset after {first}"), format!("{data:?}"))
}

fn test_extents(s: &mut CaseSession<'_>, is_punched: bool) -> CaseResult {
    s.need(Feature::Fiemap)?;
    s.open_file(F0, "f", 0)?;
    let (unit, _) = sparse_file(s, F0, is_punched, Feature::Fiemap)?;
    let CallOutput::Extents(extents) = s.call_ok(FsCall::Fiemap(F0))? else { return Ok(()) };
    let ranges: Vec<(u64, u64)> =
        extents.iter().map(|extent| (extent.logical, extent.len)).collect();
    let broken = broken_extent_rule(&extents, unit);
    s.require(broken.is_none(), "extents", broken.unwrap_or_default(), format!("{ranges:?}"))
}

/// The first rule that `extents` violate, for a synced file that [`sparse_file`] laid out.
fn broken_extent_rule(extents: &[FileExtent], unit: u64) -> Option<&'static str> {
    const LAST: u32 = 0x1;
    let is_mapped = |at: u64| {
        extents.iter().any(|extent| at >= extent.logical && at - extent.logical < extent.len)
    };
    if !(0..unit).chain(3 * unit..4 * unit).step_by(512).all(is_mapped) {
        Some("extents that cover all of the data")
    } else if is_mapped(2 * unit) {
        Some("no extent in the hole")
    } else if !extents.is_sorted_by(|a, b| a.logical.saturating_add(a.len) <= b.logical) {
        Some("extents in order")
    } else if extents.iter().all(|extent| extent.physical == 0) {
        // The data is synced and too large to be inline, so no flag excuses a missing address.
        Some("an extent with a physical address")
    } else if extents.iter().rev().skip(1).any(|extent| extent.flags & LAST != 0) {
        Some("FIEMAP_EXTENT_LAST on the last extent only")
    } else {
        None
    }
}

/// What happens between taking a file's handle and opening it.
#[derive(Clone, Copy)]
enum HandleScenario {
    Plain,
    Renamed,
    Removed,
    Forged,
}

fn test_handle(s: &mut CaseSession<'_>, kind: FileKind, scenario: HandleScenario) -> CaseResult {
    s.need(Feature::Handles)?;
    s.create("other", kind)?;
    s.create("x", kind)?;
    let number = s.stat(nofollow("x"))?.ino;
    s.end_setup();
    let other = s.call_ok(FsCall::GetHandle("other".to_owned()))?;
    let own = s.call_ok(FsCall::GetHandle("x".to_owned()))?;
    let (CallOutput::Bytes(other), CallOutput::Bytes(own)) = (other, own) else { return Ok(()) };
    s.require(own != other, "handle", "different handles for two files", "the same handle")?;
    let mut forged = 0;
    match scenario {
        HandleScenario::Plain => {}
        HandleScenario::Renamed => s.setup([rename("x", "y")])?,
        HandleScenario::Removed => {
            s.setup([unlink("x")])?;
            s.create_file("x", 10)?;
        }
        HandleScenario::Forged => {
            // The words that differ between two files' handles identify the file, so corrupt them.
            for (word, (own, other)) in own.chunks(4).zip(other.chunks(4)).enumerate() {
                forged |= u32::from(own != other) << word;
            }
        }
    }
    let opened = s.call(FsCall::OpenHandle { forged })?;
    let stat = if let Ok(CallOutput::Stat(stat)) = &opened { Some(stat) } else { None };
    let (holds, expected) = match (scenario, stat) {
        // The kernel may still cache the removed file, which must then have a link count of 0.
        (HandleScenario::Removed, Some(stat)) => (stat.links == 0, "ESTALE"),
        (HandleScenario::Removed | HandleScenario::Forged, _) => {
            (opened.is_err(), "the handle to be rejected")
        }
        _ => (stat.is_some_and(|stat| stat.ino == number), "the file that the handle refers to"),
    };
    s.require(holds, Errno, expected, describe(&opened))
}

pub(super) fn test_exec(s: &mut CaseSession<'_>) -> CaseResult {
    s.observe_mode = FileInspectionSchedule::Never;
    s.need(Feature::Exec)?;
    s.setup([FsCall::InstallProgram("./program".to_owned())])?;
    s.end_setup();
    let result = s.call(FsCall::Exec("./program".to_owned()))?;
    let is_allowed = !matches!(result, Err(EACCES | EPERM));
    s.precondition(is_allowed, Feature::Exec, "permission to run a program", describe(&result))?;
    require_exit_0(s, &result)
}

fn require_exit_0(s: &mut CaseSession<'_>, result: &CallResult) -> CaseResult {
    let is_zero = matches!(result, Ok(CallOutput::Number(0)));
    s.require(is_zero, Errno, "exit status 0", describe(result))
}

pub(super) fn add(cases: &mut CaseList) {
    cases.rule = "if a filesystem reports holes, the results of SEEK_HOLE and SEEK_DATA are \
        consistent: lseek(2)";
    cases.add("lseek/finds-a-punched-hole", |s| {
        s.open_file(F0, "f", 0)?;
        test_holes(s, F0, true)
    });
    cases.rule = "FIEMAP maps all of the data, in order, and maps no part of a hole";
    cases.add("fiemap/sparse-file", |s| test_extents(s, false));
    cases.add("fiemap/punched-file", |s| test_extents(s, true));
    cases.rule =
        "a file handle opens the file that it was obtained for, and no other: open_by_handle_at(2)";
    for (id, kind, scenario) in [
        ("plain-file", File, HandleScenario::Plain),
        ("plain-dir", Dir, HandleScenario::Plain),
        ("renamed-file", File, HandleScenario::Renamed),
        ("renamed-dir", Dir, HandleScenario::Renamed),
        ("removed-file", File, HandleScenario::Removed),
    ] {
        cases.add(format!("handle/{id}"), move |s| test_handle(s, kind, scenario));
    }
    cases.rule = "an ioctl that is not implemented fails with ENOTTY: ioctl(2)";
    for kind in [File, Dir] {
        cases.add(format!("ioctl/unassigned-on-{}", kind.name()), move |s| {
            s.create("x", kind)?;
            s.test_all([open(F0, "x", O_RDONLY), FsCall::Ioctl(F0)])
        });
    }
    cases.rule = "a program on the filesystem can be run by exactly the users who have execute \
        permission: execve(2)";
    cases.add("exec/by-a-stranger", |s| {
        test_exec(s)?;
        s.set_user(Stranger)?;
        let result = s.call(FsCall::Exec("./program".to_owned()))?;
        require_exit_0(s, &result)
    });
    cases.add("exec/without-permission", |s| {
        s.need(Feature::Exec).and(s.need(Feature::Modes))?;
        s.create_file("f", 100)?;
        s.end_setup();
        let result = s.call(FsCall::Exec("./f".to_owned()))?;
        s.require(matches!(result, Err(EACCES)), Errno, "EACCES", describe(&result))
    });
    cases.phase = SuitePhase::Exclusive;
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
            s.observe_mode = FileInspectionSchedule::Never;
            s.end_setup();
            let broken = s.call_for_number(FsCall::Race(race))?.unwrap_or_default();
            let expected = "no lost record, second winner or missing file";
            s.require(broken == 0, "atomicity", expected, broken)
        });
    }
}

/// Adds the case that opens a forged file handle. It has crashed FUSE daemons, so it runs last.
pub(super) fn add_forged_handle(cases: &mut CaseList) {
    cases.phase = SuitePhase::Exclusive;
    cases.rule = "a forged file handle is rejected: open_by_handle_at(2)";
    cases.add("handle/forged", |s| test_handle(s, File, HandleScenario::Forged));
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
