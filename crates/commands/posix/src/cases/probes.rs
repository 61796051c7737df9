//! The `feature/*` cases, called probes. Each detects whether the filesystem supports one feature.

use super::helpers::*;
use super::{special, usage};
use crate::call::ACCESS_ACL;
use crate::mismatch::ResultField::Precondition;

pub(super) fn add(cases: &mut CaseList) {
    cases.rule =
        "a feature either works as its manual page specifies, or is reported as unsupported";
    for (feature, name) in Feature::ALL {
        if feature != Feature::Persistence {
            cases.phase = SuitePhase::Probe(feature);
            cases.add(format!("feature/{name}"), move |s| probe(s, feature));
        }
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
        Feature::Acls if s.env.invoker.uid == 0 => &[Feature::Root],
        Feature::RenameWhiteout => &[Feature::Devices],
        Feature::SubsecondTimes => &[Feature::Times],
        Feature::LargeFiles | Feature::SeekHoles | Feature::Fiemap => &[Feature::Sparse],
        _ => &[],
    };
    for &needed in needs {
        s.need(needed)?;
    }
    // The probes before `Modes` create no file, because a wrong mode would be blamed on them.
    if feature >= Feature::Modes {
        s.open_file(F0, "f", 3 * block)?;
        s.open_file(F1, "g", 0)?;
    }
    s.probed_feature = Some(feature);
    let lock = |kind: FileLockApi| lock_file(F0, kind, LockMode::Exclusive);

    let calls = match feature {
        Feature::Root => {
            let is_root = s.env.invoker.is_privileged;
            return s.precondition(is_root, feature, "to run as root", "another user");
        }
        Feature::OtherUsers => {
            vec![SetUser(Stranger), Stat(path(".")), FsCall::ListDir(".".to_owned())]
        }
        Feature::Modes => {
            s.test(chmod("f", 0o600))?;
            let mode = s.stat(path("f"))?.mode & 0o7777;
            let expected = "mode 0600 to be stored (or `modes` to be declared absent)";
            return s.require(mode == 0o600, Precondition, expected, format!("{mode:04o}"));
        }
        Feature::ByteNames => vec![FsCall::NameRoundTrip(b"caf\xe9\xff\x80".to_vec())],
        Feature::Owners => vec![chown("f", REGULAR, SHARED_GID)],
        Feature::Times => vec![Utimes { target: path("f"), times: OLD_TIMES }],
        Feature::Symlinks => vec![symlink("f", "new")],
        Feature::SubsecondTimes => {
            s.test(Utimes { target: path("f"), times: OLD_TIMES })?;
            let fraction = s.stat(path("f"))?.times[1] % 1_000_000_000;
            let expected = "fractional seconds to be stored";
            return s.precondition(fraction != 0, feature, expected, "whole seconds");
        }
        Feature::LongSymlinks => {
            s.end_setup();
            let result = s.call(symlink(&"t/".repeat(2048)[..4095], "new"))?;
            let expected = "a symlink target of 4,095 bytes to be accepted";
            return s.precondition(result.is_ok(), feature, expected, describe(&result));
        }
        Feature::HardLinks => vec![link("f", "new")],
        Feature::Fifos => vec![create_call("new", Fifo, 0o644)],
        Feature::Sockets => vec![Bind("new".to_owned())],
        Feature::Devices => vec![create_call("new", Char, 0o644)],
        Feature::Sparse => return usage::probe_sparse(s),
        Feature::LargeFiles => vec![truncate(F1, 5 << 30)],
        Feature::Mmap => vec![map(F0, block), s.store(0, 100), Msync],
        Feature::Direct => vec![open(F2, "f", O_RDWR | O_DIRECT), s.pwrite(F2, 0, block)],
        Feature::Tmpfile => vec![open(F2, ".", O_RDWR | O_TMPFILE)],
        Feature::CopyRange => vec![copy(F0, 0, F1, 0, block)],
        Feature::Reflink => vec![Reflink { from: F0, to: F1 }],
        Feature::RenameNoreplace => vec![rename_with("f", "new", RENAME_NOREPLACE)],
        Feature::RenameExchange => vec![rename_with("f", "g", RENAME_EXCHANGE)],
        Feature::RenameWhiteout => vec![rename_with("f", "new", RENAME_WHITEOUT)],
        Feature::Fallocate => vec![allocate(F1, 0, 0, block)],
        Feature::KeepSize => vec![allocate(F1, FALLOC_FL_KEEP_SIZE, 0, block)],
        Feature::PunchHole => vec![allocate(F0, PUNCH, block, block)],
        Feature::ZeroRange => vec![allocate(F0, FALLOC_FL_ZERO_RANGE, block, block)],
        Feature::CollapseRange => vec![allocate(F0, FALLOC_FL_COLLAPSE_RANGE, block, block)],
        Feature::InsertRange => vec![allocate(F0, FALLOC_FL_INSERT_RANGE, block, block)],
        Feature::UnshareRange => vec![allocate(F0, FALLOC_FL_UNSHARE_RANGE, block, block)],
        Feature::SeekHoles => return special::test_holes(s, F1, false),
        Feature::Fiemap => vec![FsCall::Fiemap(F0)],
        Feature::Xattrs => vec![s.set_xattr(path("f"), "user.a", 10, 0)],
        Feature::TrustedXattrs => vec![s.set_xattr(path("f"), "trusted.a", 10, 0)],
        Feature::Acls => vec![set_acl("f", ACCESS_ACL, [6, 4, 4, 0, 4, 4])],
        Feature::Flock => vec![lock(FileLockApi::Flock)],
        Feature::OfdLocks => vec![lock(FileLockApi::Ofd)],
        Feature::PosixLocks => vec![lock(FileLockApi::Process)],
        Feature::Handles => {
            s.test(FsCall::GetHandle("f".to_owned()))?;
            let opened = s.call(FsCall::OpenHandle { forged: 0 })?;
            let expected = "open_by_handle_at to succeed";
            return s.precondition(opened.is_ok(), feature, expected, describe(&opened));
        }
        Feature::Exec => return special::test_exec(s),
        Feature::Dedup => return usage::probe_dedup(s),
        Feature::Persistence => Vec::new(),
    };
    s.test_all(calls)
}
