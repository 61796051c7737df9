//! Each treatment of a file after each other one. The worst defects need two features at once.

use libc::{
    FALLOC_FL_COLLAPSE_RANGE, FALLOC_FL_INSERT_RANGE, FALLOC_FL_KEEP_SIZE, FALLOC_FL_ZERO_RANGE,
    O_APPEND, O_CREAT, O_DIRECT, O_RDWR, O_SYNC, O_TMPFILE, O_TRUNC, O_WRONLY, SEEK_SET,
    XATTR_CREATE,
};

use super::Catalogue;
use super::kit::*;
use super::locks::whole;
use super::space::PUNCH;
use crate::call::{Call, Fd, Hold, Locker, Target};
use crate::identity::Who;
use crate::session::{Flow, Session};

/// The file, as one treatment reaches it.
struct Subject {
    fd: Fd,
    name: String,
    /// Which treatment this is, so that those of a pair differ in what they make.
    turn: usize,
}

/// What a treatment has to do with the file's name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Naming {
    None,
    Uses,
    Changes,
    Ends,
}

type Treatment = (&'static str, Naming, fn(&mut Session<'_>, &mut Subject) -> Flow);

const TREATMENTS: [Treatment; 27] = [
    ("overwrite", Naming::None, |s, it| write(s, it, s.block() - 50)),
    ("extend", Naming::None, |s, it| write(s, it, s.model.size_of(it.fd))),
    ("write-past-end", Naming::None, |s, it| write(s, it, s.model.size_of(it.fd) + s.block() + 7)),
    ("append", Naming::Uses, |s, it| reopened(s, it, O_WRONLY | O_APPEND, 0, 100)),
    ("direct", Naming::Uses, |s, it| reopened(s, it, O_WRONLY | O_DIRECT, s.block(), s.block())),
    ("rewrite", Naming::Uses, |s, it| reopened(s, it, O_WRONLY | O_TRUNC, 0, 3 * s.block() + 1)),
    ("shrink", Naming::None, |s, it| s.test(truncate(it.fd, s.model.size_of(it.fd) * 2 / 3))),
    ("grow", Naming::None, |s, it| s.test(truncate(it.fd, s.model.size_of(it.fd) + 2 * s.block()))),
    ("punch-part", Naming::None, |s, it| s.test(allocate(it.fd, PUNCH, s.block(), 100))),
    ("punch-blocks", Naming::None, |s, it| {
        s.test(allocate(it.fd, PUNCH, s.block(), 2 * s.block()))
    }),
    ("zero", Naming::None, |s, it| {
        s.test(allocate(it.fd, FALLOC_FL_ZERO_RANGE, s.block() / 2, 2 * s.block()))
    }),
    ("collapse", Naming::None, |s, it| {
        s.test(allocate(it.fd, FALLOC_FL_COLLAPSE_RANGE, s.block(), s.block()))
    }),
    ("insert", Naming::None, |s, it| {
        s.test(allocate(it.fd, FALLOC_FL_INSERT_RANGE, s.block(), s.block()))
    }),
    ("allocate", Naming::None, |s, it| {
        s.test(allocate(it.fd, 0, s.block(), s.model.size_of(it.fd) + s.block()))
    }),
    ("reserve", Naming::None, |s, it| {
        s.test(allocate(it.fd, FALLOC_FL_KEEP_SIZE, s.model.size_of(it.fd), 3 * s.block()))
    }),
    ("mmap", Naming::None, mapped),
    ("copy", Naming::None, |s, it| {
        donated(s, it, |from, to| Call::Copy { from, from_at: 9, to, to_at: 4000, len: 5000 })
    }),
    ("reflink", Naming::None, |s, it| donated(s, it, |from, to| Call::Reflink { from, to })),
    ("evict", Naming::None, |s, it| s.test(Call::Evict(it.fd))),
    ("xattr", Naming::None, |s, it| {
        let call = s.set_xattr(Target::Fd(it.fd), "user.a", 30, XATTR_CREATE);
        s.test(call)
    }),
    ("chmod", Naming::None, |s, it| {
        s.test(Call::Chmod { target: Target::Fd(it.fd), mode: 0o600 + it.turn as u32 })
    }),
    ("chown", Naming::None, |s, it| {
        s.test(Call::Chown {
            target: Target::Fd(it.fd),
            uid: Some(Who::USER + it.turn as u32),
            gid: None,
        })
    }),
    ("lock", Naming::None, |s, it| s.test(whole(it.fd, Locker::Ofd, Hold::Exclusive))),
    ("rename", Naming::Changes, |s, it| {
        let old = std::mem::replace(&mut it.name, format!("renamed{}", it.turn));
        s.test(rename(&old, &it.name))
    }),
    ("link", Naming::Changes, |s, it| {
        let old = std::mem::replace(&mut it.name, format!("linked{}", it.turn));
        s.test(link(&old, &it.name))
    }),
    ("unlink", Naming::Ends, |s, it| s.test(Call::Unlink(it.name.clone()))),
    ("replace", Naming::Ends, |s, it| {
        s.file("rival", 10).and_then(|()| s.test(rename("rival", &it.name)))
    }),
];

fn write(s: &mut Session<'_>, it: &Subject, at: u64) -> Flow {
    let call = s.pwrite(it.fd, at, 100);
    s.test(call)
}

fn reopened(s: &mut Session<'_>, it: &Subject, flags: i32, at: u64, len: u64) -> Flow {
    let calls =
        [open(F2, &it.name, flags), seek(F2, at, SEEK_SET), s.write(F2, len), Call::Close(F2)];
    s.tests(calls)
}

/// The first leaves its mapping, for the second treatment to work under.
fn mapped(s: &mut Session<'_>, it: &mut Subject) -> Flow {
    let size = s.model.size_of(it.fd);
    let unmap = s.model.admits(&Call::Unmap).then_some(Call::Unmap);
    let calls = [
        map(it.fd, size),
        Call::Load { at: 0, len: size },
        s.store(size / 3, size / 2),
        Call::Msync,
    ];
    s.tests(unmap.into_iter().chain(calls))
}

fn donated(s: &mut Session<'_>, it: &Subject, call: fn(Fd, Fd) -> Call) -> Flow {
    s.open_file(F2, &format!("donor{}", it.turn), 2 * s.block())?;
    s.tests([call(F2, it.fd), Call::Close(F2)])
}

/// Reads back what is cached, and then what is stored.
fn finish(s: &mut Session<'_>) -> Flow {
    let load = Call::Load { at: 0, len: s.model.size_of(F0).min(2 * s.block()) };
    let ending =
        [load, Call::Unmap].into_iter().filter(|call| s.model.admits(call)).collect::<Vec<Call>>();
    s.tests(ending.into_iter().chain([Call::Evict(F0)]))
}

pub(super) fn add(cases: &mut Catalogue) {
    cases.rule = "two calls on one file each do what they would alone";
    let subject = |fd: Fd, name: &str, turn: usize| Subject { fd, name: name.to_owned(), turn };
    for (first, first_naming, before) in TREATMENTS {
        for (second, naming, after) in TREATMENTS {
            if first_naming != Naming::Ends || naming == Naming::None {
                cases.add(format!("pair/{first}-then-{second}"), move |s| {
                    let mut it = subject(F0, "f", 0);
                    s.open_file(F0, "f", 4 * s.block() + 100).and_then(|()| before(s, &mut it))?;
                    after(s, &mut Subject { turn: 1, ..it }).and_then(|()| finish(s))
                });
            }
            if [first_naming, naming]
                .iter()
                .all(|naming| matches!(naming, Naming::None | Naming::Uses))
            {
                cases.add(format!("pair/{first}-then-{second}-through-a-hard-link"), move |s| {
                    s.open_file(F0, "f", 4 * s.block() + 100)
                        .and_then(|()| s.all([link("f", "g"), open(F1, "g", O_RDWR)]))?;
                    before(s, &mut subject(F0, "f", 0))
                        .and_then(|()| after(s, &mut subject(F1, "g", 1)))
                        .and_then(|()| finish(s))
                });
            }
        }
        for (way, name, flags) in [
            ("append", "f", O_CREAT | O_APPEND),
            ("sync", "f", O_CREAT | O_SYNC),
            ("tmpfile", ".", O_TMPFILE),
        ] {
            if first_naming == Naming::None {
                cases.add(format!("pair/opened-{way}-then-{first}"), move |s| {
                    let calls = [open(F0, name, O_RDWR | flags), s.write(F0, 4 * s.block() + 100)];
                    s.all(calls)
                        .and_then(|()| before(s, &mut subject(F0, name, 0)))
                        .and_then(|()| finish(s))
                });
            }
        }
    }
}
