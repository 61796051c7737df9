//! The three kinds of lock.

use libc::{O_RDONLY, O_RDWR, O_WRONLY};

use super::Catalogue;
use super::kit::*;
use crate::call::{Call, Fd, Hold, Locker};

const HOLDS: [(&str, Hold); 2] = [("shared", Hold::Shared), ("exclusive", Hold::Exclusive)];

pub(super) fn whole(fd: Fd, by: Locker, hold: Hold) -> Call {
    Call::Lock { fd, by, hold, at: 0, len: 0 }
}

pub(super) fn add(cases: &mut Catalogue) {
    let rivals = [
        ("flock", Locker::Flock, Locker::Flock),
        ("ofd", Locker::Ofd, Locker::Ofd),
        ("posix", Locker::Process, Locker::Child),
        ("posix-then-ofd", Locker::Process, Locker::Ofd),
        ("ofd-then-posix", Locker::Ofd, Locker::Child),
    ];
    for (name, first, second) in rivals {
        cases.rule = "a lock is on the file, by whatever name, and only shared locks go together: flock(2), fcntl(2)";
        let holds = HOLDS.into_iter().flat_map(|held| HOLDS.map(|wanted| (held, wanted)));
        for ((held, wanted), way) in holds.flat_map(|holds| {
            ["same-name", "hard-link", "new-name", "another-file"].map(|way| (holds, way))
        }) {
            cases.add(format!("lock/{name}-{}-then-{}-by-{way}", held.0, wanted.0), move |s| {
                s.open_file(F0, "f", 100).and_then(|()| s.all([whole(F0, first, held.1)]))?;
                match way {
                    "hard-link" => s.all([link("f", "g")]),
                    "new-name" => s.all([rename("f", "g")]),
                    "another-file" => s.file("g", 100),
                    _ => Ok(()),
                }?;
                s.tests([
                    open(F1, if way == "same-name" { "f" } else { "g" }, O_RDWR),
                    whole(F1, second, wanted.1),
                ])
            });
        }
        cases.rule = "a lock ends when it is released, or with its descriptor. Closing any descriptor of a file ends a process's locks on it: fcntl(2)";
        for end in ["release", "downgrade", "close", "close-of-another"] {
            cases.add(format!("lock/{name}-after-{end}"), move |s| {
                s.open_file(F0, "f", 100).and_then(|()| {
                    s.all([
                        open(F1, "f", O_RDWR),
                        open(F2, "f", O_RDWR),
                        whole(F0, first, Hold::Exclusive),
                    ])
                })?;
                let ending = match end {
                    "release" => whole(F0, first, Hold::Release),
                    "downgrade" => whole(F0, first, Hold::Shared),
                    "close" => Call::Close(F0),
                    _ => Call::Close(F2),
                };
                s.tests([
                    ending,
                    whole(F1, second, Hold::Shared),
                    whole(F1, second, Hold::Exclusive),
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
        for (id, at, len) in ranges.into_iter().filter(|_| first != Locker::Flock) {
            cases.add(format!("lock/{name}-range-{id}"), move |s| {
                let part =
                    |hold: Hold, at: u64, len: u64| Call::Lock { fd: F0, by: first, hold, at, len };
                s.open_file(F0, "f", 120).and_then(|()| {
                    s.all([
                        open(F1, "f", O_RDWR),
                        part(Hold::Exclusive, 100, 100),
                        part(Hold::Release, 140, 20),
                    ])
                })?;
                s.tests([
                    Call::TestLock { fd: F1, at, len },
                    Call::Lock { fd: F1, by: second, hold: Hold::Exclusive, at, len },
                ])
            });
        }
    }
    cases.rule = "a shared record lock needs a descriptor for reading, and an exclusive one for writing: fcntl(2)";
    for (name, by) in [("ofd", Locker::Ofd), ("posix", Locker::Process)] {
        for (id, flags) in [("read-only", O_RDONLY), ("write-only", O_WRONLY)] {
            cases.add(format!("lock/{name}-on-{id}-descriptor"), move |s| {
                s.file("f", 10).and_then(|()| {
                    s.tests([
                        open(F0, "f", flags),
                        whole(F0, by, Hold::Shared),
                        whole(F0, by, Hold::Exclusive),
                    ])
                })
            });
        }
    }
}
