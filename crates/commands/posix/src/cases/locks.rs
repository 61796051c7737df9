//! Cases for the three kinds of file lock: `flock`, open file description locks and POSIX locks.

use super::helpers::*;
use crate::call::LockMode::{Exclusive, Shared, Unlock};

const LOCK_MODES: [(&str, LockMode); 2] = [("shared", Shared), ("exclusive", Exclusive)];

pub(super) fn add(cases: &mut CaseList) {
    let lock_pairs = [
        ("flock", FileLockApi::Flock, FileLockApi::Flock),
        ("ofd", FileLockApi::Ofd, FileLockApi::Ofd),
        ("posix", FileLockApi::Process, FileLockApi::Child),
        ("posix-then-ofd", FileLockApi::Process, FileLockApi::Ofd),
        ("ofd-then-posix", FileLockApi::Ofd, FileLockApi::Child),
    ];
    for (name, first, second) in lock_pairs {
        cases.rule = "a lock applies to a file under all of its names, and only shared locks are \
            compatible: flock(2), fcntl(2)";
        for (held, wanted) in
            LOCK_MODES.into_iter().flat_map(|held| LOCK_MODES.map(|wanted| (held, wanted)))
        {
            for variant in ["same-name", "hard-link", "new-name", "another-file"] {
                cases.add(
                    format!("lock/{name}-{}-then-{}-by-{variant}", held.0, wanted.0),
                    move |s| {
                        s.open_file(F0, "f", 100)?;
                        s.setup([lock_file(F0, first, held.1)])?;
                        match variant {
                            "hard-link" => s.setup([link("f", "g")]),
                            "new-name" => s.setup([rename("f", "g")]),
                            "another-file" => s.create_file("g", 100),
                            _ => Ok(()),
                        }?;
                        s.test_all([
                            open(F1, if variant == "same-name" { "f" } else { "g" }, O_RDWR),
                            lock_file(F1, second, wanted.1),
                        ])
                    },
                );
            }
        }
        cases.rule = "a lock ends when it is unlocked or its descriptor is closed. Closing any \
            descriptor of a file ends the process's POSIX locks on that file: fcntl(2)";
        for end in ["release", "downgrade", "close", "close-of-another"] {
            cases.add(format!("lock/{name}-after-{end}"), move |s| {
                s.open_file(F0, "f", 100)?;
                s.setup([
                    open(F1, "f", O_RDWR),
                    open(F2, "f", O_RDWR),
                    lock_file(F0, first, Exclusive),
                ])?;
                let release = match end {
                    "release" => lock_file(F0, first, Unlock),
                    "downgrade" => lock_file(F0, first, Shared),
                    "close" => Close(F0),
                    _ => Close(F2),
                };
                s.test_all([
                    release,
                    lock_file(F1, second, Shared),
                    lock_file(F1, second, Exclusive),
                ])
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
        for (id, at, len) in ranges.into_iter().filter(|_| first != FileLockApi::Flock) {
            cases.add(format!("lock/{name}-range-{id}"), move |s| {
                let part = |mode: LockMode, at: u64, len: u64| FsCall::Lock {
                    fd: F0,
                    kind: first,
                    mode,
                    at,
                    len,
                };
                s.open_file(F0, "f", 120)?;
                s.setup([open(F1, "f", O_RDWR), part(Exclusive, 100, 100), part(Unlock, 140, 20)])?;
                s.test_all([
                    FsCall::TestLock { fd: F1, at, len },
                    FsCall::Lock { fd: F1, kind: second, mode: Exclusive, at, len },
                ])
            });
        }
    }
    cases.rule = "a shared record lock needs a readable descriptor, and an exclusive lock needs \
        a writable descriptor: fcntl(2)";
    for (name, kind) in [("ofd", FileLockApi::Ofd), ("posix", FileLockApi::Process)] {
        for (id, flags) in [("read-only", O_RDONLY), ("write-only", O_WRONLY)] {
            cases.add(format!("lock/{name}-on-{id}-descriptor"), move |s| {
                s.create_file("f", 10)?;
                s.test_all([
                    open(F0, "f", flags),
                    lock_file(F0, kind, Shared),
                    lock_file(F0, kind, Exclusive),
                ])
            });
        }
    }
}
