//! Who may do what.

use libc::{O_NOATIME, O_NONBLOCK, O_RDONLY, O_RDWR, O_TRUNC, O_WRONLY};

use super::Catalogue;
use super::kit::*;
use crate::call::{Call, Kind, Target, Time};
use crate::feature::Feature;
use crate::identity::Who;

/// A mode that gives `bits` to the class at `index`, and the opposite to the others.
fn only(bits: u32, index: usize) -> u32 {
    (0..3).map(|class| (if class == index { bits } else { !bits & 7 }) << (6 - 3 * class)).sum()
}

pub(super) fn add(cases: &mut Catalogue) {
    for (index, (class, who)) in CLASSES.into_iter().enumerate() {
        cases.rule =
            "a caller has the permissions of their own class, and of no other: path_resolution(7)";
        let uses = [
            ("read", open(F0, "x", O_NONBLOCK)),
            ("write", open(F0, "x", O_WRONLY | O_NONBLOCK)),
            ("read-write", open(F0, "x", O_RDWR | O_NONBLOCK)),
            ("truncate", Call::Truncate { target: path("x"), size: 1 }),
            ("open-trunc", open(F0, "x", O_WRONLY | O_TRUNC | O_NONBLOCK)),
            ("touch", Call::Utimes { target: path("x"), times: [Time::Now; 2] }),
            ("set-times", Call::Utimes { target: path("x"), times: LONG_AGO }),
            ("access", Call::Access { path: "x".to_owned(), mode: 6 }),
            ("noatime", open(F0, "x", O_NOATIME | O_NONBLOCK)),
        ];
        for (kind, taken) in [(Kind::File, 9), (Kind::Fifo, 3), (Kind::Dir, 1)] {
            for ((id, call), bits) in uses
                .iter()
                .take(taken)
                .flat_map(|used| [1, 2, 4, 6].map(|bits| (used.clone(), bits)))
            {
                cases.add(
                    format!("permission/{id}-{}-as-{class}-with-{bits}", kind.name()),
                    move |s| {
                        s.be(Who::User)
                            .and_then(|()| s.make_one("x", kind))
                            .and_then(|()| s.face("x", only(bits, index), who))?;
                        s.test(call.clone())
                    },
                );
            }
        }
        cases.rule = "a path needs search permission on each directory, and a change of name needs write permission on the last: path_resolution(7)";
        for verb in verbs() {
            let changes_names = !(verb.call)("x").names().is_empty();
            for (lacking, bits) in [("unsearchable", 6), ("unwritable", 5), ("unreadable", 3)]
                .into_iter()
                .take(if changes_names { 3 } else { 1 })
            {
                cases.add(format!("{}/in-{lacking}-dir-as-{class}", verb.name), move |s| {
                    s.be(who)
                        .and_then(|()| verb.prepare(s))
                        .and_then(|()| s.be(Who::User))
                        .and_then(|()| s.dir("d", 0o777))?;
                    if !verb.creates() {
                        s.be(who)
                            .and_then(|()| {
                                s.make_one(
                                    "d/x",
                                    if verb.name == "rmdir" { Kind::Dir } else { Kind::File },
                                )
                            })
                            .and_then(|()| s.be(Who::User))?;
                    }
                    s.face("d", only(bits, index), who).and_then(|()| s.test((verb.call)("d/x")))
                });
            }
        }
    }
    cases.rule = "in a sticky directory only the file's owner, the directory's and root take a name away: inode(7)";
    let owners = [
        ("neither", Who::FRIEND, Who::STRANGER),
        ("the-file", Who::FRIEND, Who::USER),
        ("the-dir", Who::USER, Who::STRANGER),
    ];
    for (kind, (owning, dir, file)) in
        Kind::ALL.into_iter().flat_map(|kind| owners.map(|owner| (kind, owner)))
    {
        let remove = if kind == Kind::Dir {
            Call::Rmdir("d/x".to_owned())
        } else {
            Call::Unlink("d/x".to_owned())
        };
        for (id, call) in [
            ("remove", remove),
            ("rename", rename("d/x", "d/y")),
            ("replace", rename("mine", "d/x")),
        ] {
            cases.add(format!("sticky/{id}-{}-owning-{owning}", kind.name()), move |s| {
                s.need(Feature::Owners)
                    .and_then(|()| s.dir("d", 0o777))
                    .and_then(|()| s.make_one("d/x", kind))
                    .and_then(|()| s.make_one("mine", kind))?;
                s.all([
                    chown("d", dir, dir),
                    chmod("d", 0o1777),
                    chown("d/x", file, file),
                    chown("mine", Who::USER, Who::USER),
                    Call::As(Who::User),
                ])?;
                s.test(call.clone())
            });
        }
    }
    cases.rule = "whoever may write a directory may take any name in it away, whatever that file's own permissions: unlink(2), rename(2)";
    for kind in Kind::ALL {
        let remove = if kind == Kind::Dir {
            Call::Rmdir("d/x".to_owned())
        } else {
            Call::Unlink("d/x".to_owned())
        };
        for (id, call) in [
            ("remove", remove),
            ("rename", rename("d/x", "d/y")),
            ("move", rename("d/x", "y")),
            ("replace", rename("d/other", "d/x")),
        ] {
            cases.add(format!("permission/{id}-anothers-{}", kind.name()), move |s| {
                s.dir("d", 0o777)
                    .and_then(|()| s.make_one("d/x", kind))
                    .and_then(|()| s.make_one("d/other", kind))?;
                s.be(Who::Stranger).and_then(|()| s.test(call.clone()))
            });
        }
    }
    cases.rule = "root may read, write and search anything";
    for (id, call) in [
        ("write", open(F0, "d/f", O_RDWR)),
        ("list", Call::Names("d".to_owned())),
        ("create", creation("d/new", Kind::Dir, 0)),
        ("unlink", Call::Unlink("d/f".to_owned())),
    ] {
        cases.add(format!("permission/{id}-as-root-with-0"), move |s| {
            s.need(Feature::Owners)
                .and_then(|()| s.dir("d", 0o755))
                .and_then(|()| s.file("d/f", 10))?;
            s.all(
                ["d/f", "d"]
                    .into_iter()
                    .flat_map(|name| [chown(name, Who::USER, Who::USER), chmod(name, 0)]),
            )?;
            s.test(call.clone())
        });
    }
    cases.rule = "permission is checked when a file is opened, and not again: open(2)";
    cases.add("permission/descriptor-outlives-chmod", |s| {
        s.be(Who::User).and_then(|()| s.open_file(F0, "f", 100))?;
        let calls = [
            chmod("f", 0),
            s.pwrite(F0, 50, 100),
            Call::Truncate { target: Target::Fd(F0), size: 70 },
            Call::Evict(F0),
            open(F1, "f", O_RDONLY),
        ];
        s.tests(calls)
    });
    cases.rule = "a directory's own permissions do not keep it from being renamed in place or removed: rename(2), rmdir(2)";
    for (id, call) in [("rename", rename("d", "e")), ("rmdir", Call::Rmdir("d".to_owned()))] {
        cases.add(format!("{id}/dir-of-mode-0"), move |s| {
            s.be(Who::User).and_then(|()| s.dir("d", 0)).and_then(|()| s.test(call.clone()))
        });
    }
}
