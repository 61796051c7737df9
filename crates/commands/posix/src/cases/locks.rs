//! Cases for the three kinds of file lock: `flock`, open file description locks and POSIX locks.

use super::helpers::*;
use crate::call::FileLockApi::{Child, Flock, Ofd, Process};
use crate::call::LockMode::{Exclusive, Shared, Unlock};

const LOCK_MODES: [(&str, LockMode); 2] = [("shared", Shared), ("exclusive", Exclusive)];

/// Sets up the name through which a case takes its second lock.
type NameSetup = fn(&mut CaseSession<'_>) -> CaseResult;

const SECOND_NAMES: [(&str, &str, NameSetup); 4] = [
    ("same-name", "f", |_| Ok(())),
    ("hard-link", "g", |s| s.setup([link("f", "g")])),
    ("new-name", "g", |s| s.setup([rename("f", "g")])),
    ("another-file", "g", |s| s.create_file("g", 100)),
];

pub(super) fn add(cases: &mut CaseList) {
    let lock_pairs = [
        ("flock", Flock, Flock),
        ("ofd", Ofd, Ofd),
        ("posix", Process, Child),
        ("posix-then-ofd", Process, Ofd),
        ("ofd-then-posix", Ofd, Child),
    ];
    for (name, first, second) in lock_pairs {
        cases.rule = "a lock applies to a file under all of its names, and only shared locks are \
            compatible: flock(2), fcntl(2)";
        for (held_id, held) in LOCK_MODES {
            for (wanted_id, wanted) in LOCK_MODES {
                for (id, path, prepare) in SECOND_NAMES {
                    let id = format!("lock/{name}-{held_id}-then-{wanted_id}-by-{id}");
                    cases.add(id, move |s| {
                        s.open_file(F0, "f", 100)?;
                        s.setup([lock_file(F0, first, held)])?;
                        prepare(s)?;
                        s.test_all([open(F1, path, O_RDWR), lock_file(F1, second, wanted)])
                    });
                }
            }
        }
        cases.rule = "a lock ends when it is unlocked or its descriptor is closed. Closing any \
            descriptor of a file ends the process's POSIX locks on that file: fcntl(2)";
        let ends = [
            ("release", lock_file(F0, first, Unlock)),
            ("downgrade", lock_file(F0, first, Shared)),
            ("close", Close(F0)),
            ("close-of-another", Close(F2)),
        ];
        for (id, end) in ends {
            cases.add(format!("lock/{name}-after-{id}"), move |s| {
                s.open_file(F0, "f", 100)?;
                s.setup([F1, F2].map(|fd| open(fd, "f", O_RDWR)))?;
                s.setup([lock_file(F0, first, Exclusive)])?;
                s.test(end.clone())?;
                s.test_all([Shared, Exclusive].map(|mode| lock_file(F1, second, mode)))
            });
        }
        cases.rule =
            "a record lock covers its bytes and no others, even past the end of the file: fcntl(2)";
        let ranges = [
            ("before", 0, 100),
            ("first-byte", 50, 51),
            ("in-the-gap", 140, 20),
            ("last-byte", 199, 5),
            ("after", 200, 0),
            ("past-4-gib", (1 << 32) + 100, 10),
        ];
        for (id, at, len) in ranges.into_iter().filter(|_| first != Flock) {
            cases.add(format!("lock/{name}-range-{id}"), move |s| {
                let part = |mode, at, len| Lock(F0, LockArgs { kind: first, mode, at, len });
                s.open_file(F0, "f", 120)?;
                s.setup([open(F1, "f", O_RDWR), part(Exclusive, 100, 100), part(Unlock, 140, 20)])?;
                s.test_all([
                    FsCall::TestLock { fd: F1, at, len },
                    Lock(F1, LockArgs { kind: second, mode: Exclusive, at, len }),
                ])
            });
        }
    }
    cases.rule = "a shared record lock needs a readable descriptor, and an exclusive lock needs \
        a writable descriptor: fcntl(2)";
    for (name, kind) in [("ofd", Ofd), ("posix", Process)] {
        for (id, flags) in [("read-only", O_RDONLY), ("write-only", O_WRONLY)] {
            cases.add(format!("lock/{name}-on-{id}-descriptor"), move |s| {
                s.create_file("f", 10)?;
                s.test(open(F0, "f", flags))?;
                s.test_all([Shared, Exclusive].map(|mode| lock_file(F0, kind, mode)))
            });
        }
    }
}
