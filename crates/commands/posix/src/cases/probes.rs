//! One case for each feature, which finds out whether it is there.

use libc::{
    FALLOC_FL_COLLAPSE_RANGE, FALLOC_FL_INSERT_RANGE, FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE,
    FALLOC_FL_UNSHARE_RANGE, FALLOC_FL_ZERO_RANGE, O_DIRECT, O_RDWR, O_TMPFILE, RENAME_EXCHANGE,
    RENAME_NOREPLACE, RENAME_WHITEOUT,
};

use super::kit::*;
use super::{Catalogue, Phase, room, special};
use crate::call::{ACCESS_ACL, Call, Hold, Kind, Locker, Value};
use crate::feature::Feature;
use crate::identity::Who;
use crate::session::{Flow, Session};

pub(super) fn add(cases: &mut Catalogue) {
    cases.rule = "a feature works as its manual page says, or is refused";
    for (feature, name) in
        Feature::ALL.into_iter().filter(|(feature, _)| *feature != Feature::Persistence)
    {
        cases.phase = Phase::Probe(feature);
        cases.add(format!("feature/{name}"), move |s| probe(s, feature));
    }
}

fn probe(s: &mut Session<'_>, feature: Feature) -> Flow {
    let block = s.block();
    let needs: &[Feature] = match feature {
        Feature::OtherUsers
        | Feature::Owners
        | Feature::Devices
        | Feature::TrustedXattrs
        | Feature::Handles => &[Feature::Root],
        // Root of a user namespace has no ids to name in a list.
        Feature::Acls if s.terms.me.uid == 0 => &[Feature::Root],
        Feature::RenameWhiteout => &[Feature::Devices],
        Feature::SubsecondTimes => &[Feature::Times],
        Feature::LargeFiles | Feature::SeekHoles | Feature::Fiemap => &[Feature::Sparse],
        _ => &[],
    };
    needs.iter().try_for_each(|&feature| s.need(feature))?;
    // Until it is known whether modes are kept, a new file's could be blamed on any feature.
    if feature >= Feature::Modes {
        s.open_file(F0, "f", 3 * block)?;
        s.open_file(F1, "g", 0)?;
    }
    s.probes = Some(feature);
    let lock = |by: Locker| Call::Lock { fd: F0, by, hold: Hold::Exclusive, at: 0, len: 0 };
    let rename =
        |to: &str, flags: u32| Call::Rename { from: "f".to_owned(), to: to.to_owned(), flags };
    let calls = match feature {
        Feature::Root => {
            return s.premise(
                s.terms.me.is_privileged,
                feature,
                "to be run by root",
                "another user",
            );
        }
        Feature::OtherUsers => {
            vec![Call::As(Who::Stranger), Call::Stat(path(".")), Call::Names(".".to_owned())]
        }
        Feature::Modes => {
            s.test(chmod("f", 0o600))?;
            let mode = s.stat(path("f"))?.mode & 0o7777;
            return s.require(
                mode == 0o600,
                "premise",
                "the mode 0600 to be kept, or modes to be declared absent",
                format_args!("{mode:04o}"),
            );
        }
        Feature::ByteNames => vec![Call::Spell(b"caf\xe9\xff\x80".to_vec())],
        Feature::Owners => vec![chown("f", Who::USER, Who::TEAM)],
        Feature::Times => vec![Call::Utimes { target: path("f"), times: LONG_AGO }],
        Feature::Symlinks => vec![symlink("f", "new")],
        Feature::SubsecondTimes => {
            s.test(Call::Utimes { target: path("f"), times: LONG_AGO })?;
            let kept = s.stat(path("f"))?.times[1] % 1_000_000_000;
            return s.premise(
                kept != 0,
                feature,
                "a fraction of a second to be kept",
                "whole seconds",
            );
        }
        Feature::LongSymlinks => {
            s.begin();
            let made = s.call(symlink(&"t/".repeat(2048)[..4095], "new"))?;
            return s.premise(
                made.is_ok(),
                feature,
                "a target of 4,095 bytes to be kept",
                crate::answer::describe(&made),
            );
        }
        Feature::HardLinks => vec![link("f", "new")],
        Feature::Fifos => vec![creation("new", Kind::Fifo, 0o644)],
        Feature::Sockets => vec![Call::Bind("new".to_owned())],
        Feature::Devices => vec![creation("new", Kind::Char, 0o644)],
        Feature::Sparse => return room::sparse(s),
        Feature::LargeFiles => vec![truncate(F1, 5 << 30)],
        Feature::Mmap => vec![map(F0, block), s.store(0, 100), Call::Msync],
        Feature::Direct => vec![open(F2, "f", O_RDWR | O_DIRECT), s.pwrite(F2, 0, block)],
        Feature::Tmpfile => vec![open(F2, ".", O_RDWR | O_TMPFILE)],
        Feature::CopyRange => {
            vec![Call::Copy { from: F0, from_at: 0, to: F1, to_at: 0, len: block }]
        }
        Feature::Reflink => vec![Call::Reflink { from: F0, to: F1 }],
        Feature::RenameNoreplace => vec![rename("new", RENAME_NOREPLACE)],
        Feature::RenameExchange => vec![rename("g", RENAME_EXCHANGE)],
        Feature::RenameWhiteout => vec![rename("new", RENAME_WHITEOUT)],
        Feature::Fallocate => vec![allocate(F1, 0, 0, block)],
        Feature::KeepSize => vec![allocate(F1, FALLOC_FL_KEEP_SIZE, 0, block)],
        Feature::PunchHole => {
            vec![allocate(F0, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, block, block)]
        }
        Feature::ZeroRange => vec![allocate(F0, FALLOC_FL_ZERO_RANGE, block, block)],
        Feature::CollapseRange => vec![allocate(F0, FALLOC_FL_COLLAPSE_RANGE, block, block)],
        Feature::InsertRange => vec![allocate(F0, FALLOC_FL_INSERT_RANGE, block, block)],
        Feature::UnshareRange => vec![allocate(F0, FALLOC_FL_UNSHARE_RANGE, block, block)],
        Feature::SeekHoles => return special::holes(s, F1, false),
        Feature::Fiemap => vec![Call::Fiemap(F0)],
        Feature::Xattrs => vec![s.set_xattr(path("f"), "user.a", 10, 0)],
        Feature::TrustedXattrs => vec![s.set_xattr(path("f"), "trusted.a", 10, 0)],
        Feature::Acls => vec![Call::SetXattr {
            target: path("f"),
            name: ACCESS_ACL.to_owned(),
            value: Value::Acl([6, 4, 4, 0, 4, 4]),
            flags: 0,
        }],
        Feature::Flock => vec![lock(Locker::Flock)],
        Feature::OfdLocks => vec![lock(Locker::Ofd)],
        Feature::PosixLocks => vec![lock(Locker::Process)],
        Feature::Handles => {
            s.test(Call::Handle("f".to_owned()))?;
            let opened = s.call(Call::OpenHandle { forged: 0 })?;
            return s.premise(
                opened.is_ok(),
                feature,
                "a handle to open",
                crate::answer::describe(&opened),
            );
        }
        Feature::Exec => return special::run_a_program(s),
        Feature::Dedup => return room::dedup(s),
        Feature::Persistence => Vec::new(),
    };
    s.tests(calls)
}
