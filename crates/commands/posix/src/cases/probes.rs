//! The `feature/*` cases, called probes. Each detects whether the filesystem supports one feature.

use libc::{
    FALLOC_FL_COLLAPSE_RANGE, FALLOC_FL_INSERT_RANGE, FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE,
    FALLOC_FL_UNSHARE_RANGE, FALLOC_FL_ZERO_RANGE, O_DIRECT, O_RDWR, O_TMPFILE, RENAME_EXCHANGE,
    RENAME_NOREPLACE, RENAME_WHITEOUT,
};

use super::helpers::*;
use super::{CaseList, CasePhase, special, usage};
use crate::call::{ACCESS_ACL, FileKind, FsCall, LockKind, LockMode, XattrValue};
use crate::feature::Feature;
use crate::identity::TestUser;
use crate::session::{CaseResult, CaseSession};

pub(super) fn add(cases: &mut CaseList) {
    cases.rule =
        "a feature either works as its manual page specifies, or is reported as unsupported";
    for (feature, name) in
        Feature::ALL.into_iter().filter(|(feature, _)| *feature != Feature::Persistence)
    {
        cases.phase = CasePhase::Probe(feature);
        cases.add(format!("feature/{name}"), move |s| probe(s, feature));
    }
}

fn probe(s: &mut CaseSession<'_>, feature: Feature) -> CaseResult {
    let block = s.block();
    let needs: &[Feature] = match feature {
        Feature::OtherUsers
        | Feature::Owners
        | Feature::Devices
        | Feature::TrustedXattrs
        | Feature::Handles => &[Feature::Root],
        // Root in a user namespace has no other mapped ids to put in an ACL.
        Feature::Acls if s.config.invoker.uid == 0 => &[Feature::Root],
        Feature::RenameWhiteout => &[Feature::Devices],
        Feature::SubsecondTimes => &[Feature::Times],
        Feature::LargeFiles | Feature::SeekHoles | Feature::Fiemap => &[Feature::Sparse],
        _ => &[],
    };
    needs.iter().try_for_each(|&feature| s.need(feature))?;
    // The probes before `Modes` create no file, because a wrong mode would be blamed on them.
    if feature >= Feature::Modes {
        s.open_file(F0, "f", 3 * block)?;
        s.open_file(F1, "g", 0)?;
    }
    s.probed_feature = Some(feature);
    let lock =
        |kind: LockKind| FsCall::Lock { fd: F0, kind, mode: LockMode::Exclusive, at: 0, len: 0 };
    let rename =
        |to: &str, flags: u32| FsCall::Rename { from: "f".to_owned(), to: to.to_owned(), flags };
    let calls = match feature {
        Feature::Root => {
            return s.precondition(
                s.config.invoker.is_privileged,
                feature,
                "to run as root",
                "another user",
            );
        }
        Feature::OtherUsers => {
            vec![
                FsCall::SetUser(TestUser::Stranger),
                FsCall::Stat(path(".")),
                FsCall::ListDir(".".to_owned()),
            ]
        }
        Feature::Modes => {
            s.test(chmod("f", 0o600))?;
            let mode = s.stat(path("f"))?.mode & 0o7777;
            return s.require(
                mode == 0o600,
                "precondition",
                "mode 0600 to be stored (or `modes` to be declared absent)",
                format_args!("{mode:04o}"),
            );
        }
        Feature::ByteNames => vec![FsCall::NameRoundTrip(b"caf\xe9\xff\x80".to_vec())],
        Feature::Owners => vec![chown("f", TestUser::REGULAR, TestUser::SHARED_GID)],
        Feature::Times => vec![FsCall::Utimes { target: path("f"), times: OLD_TIMES }],
        Feature::Symlinks => vec![symlink("f", "new")],
        Feature::SubsecondTimes => {
            s.test(FsCall::Utimes { target: path("f"), times: OLD_TIMES })?;
            let fraction = s.stat(path("f"))?.times[1] % 1_000_000_000;
            return s.precondition(
                fraction != 0,
                feature,
                "fractional seconds to be stored",
                "whole seconds",
            );
        }
        Feature::LongSymlinks => {
            s.end_setup();
            let result = s.call(symlink(&"t/".repeat(2048)[..4095], "new"))?;
            return s.precondition(
                result.is_ok(),
                feature,
                "a symlink target of 4,095 bytes to be accepted",
                crate::call_result::describe(&result),
            );
        }
        Feature::HardLinks => vec![link("f", "new")],
        Feature::Fifos => vec![create_call("new", FileKind::Fifo, 0o644)],
        Feature::Sockets => vec![FsCall::Bind("new".to_owned())],
        Feature::Devices => vec![create_call("new", FileKind::Char, 0o644)],
        Feature::Sparse => return usage::probe_sparse(s),
        Feature::LargeFiles => vec![truncate(F1, 5 << 30)],
        Feature::Mmap => vec![map(F0, block), s.store(0, 100), FsCall::Msync],
        Feature::Direct => vec![open(F2, "f", O_RDWR | O_DIRECT), s.pwrite(F2, 0, block)],
        Feature::Tmpfile => vec![open(F2, ".", O_RDWR | O_TMPFILE)],
        Feature::CopyRange => {
            vec![FsCall::Copy { from: F0, from_at: 0, to: F1, to_at: 0, len: block }]
        }
        Feature::Reflink => vec![FsCall::Reflink { from: F0, to: F1 }],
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
        Feature::SeekHoles => return special::test_holes(s, F1, false),
        Feature::Fiemap => vec![FsCall::Fiemap(F0)],
        Feature::Xattrs => vec![s.set_xattr(path("f"), "user.a", 10, 0)],
        Feature::TrustedXattrs => vec![s.set_xattr(path("f"), "trusted.a", 10, 0)],
        Feature::Acls => vec![FsCall::SetXattr {
            target: path("f"),
            name: ACCESS_ACL.to_owned(),
            value: XattrValue::Acl([6, 4, 4, 0, 4, 4]),
            flags: 0,
        }],
        Feature::Flock => vec![lock(LockKind::Flock)],
        Feature::OfdLocks => vec![lock(LockKind::Ofd)],
        Feature::PosixLocks => vec![lock(LockKind::Process)],
        Feature::Handles => {
            s.test(FsCall::GetHandle("f".to_owned()))?;
            let opened = s.call(FsCall::OpenHandle { forged: 0 })?;
            return s.precondition(
                opened.is_ok(),
                feature,
                "open_by_handle_at to succeed",
                crate::call_result::describe(&opened),
            );
        }
        Feature::Exec => return special::test_exec(s),
        Feature::Dedup => return usage::probe_dedup(s),
        Feature::Persistence => Vec::new(),
    };
    s.test_all(calls)
}
