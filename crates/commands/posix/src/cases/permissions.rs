//! Cases for permission checks and the sticky bit.

use libc::{O_NOATIME, O_NONBLOCK, O_RDONLY, O_RDWR, O_TRUNC, O_WRONLY};

use super::CaseList;
use super::helpers::*;
use crate::call::{FileKind, FileRef, FsCall, NewTime};
use crate::feature::Feature;
use crate::identity::TestUser;

/// A mode in which one class (0 is owner, 1 is group, 2 is other) has `bits`, and the other two
/// classes have the opposite bits.
fn mode_for_class(bits: u32, index: usize) -> u32 {
    (0..3).map(|class| (if class == index { bits } else { !bits & 7 }) << (6 - 3 * class)).sum()
}

pub(super) fn add(cases: &mut CaseList) {
    for (index, (class, caller)) in PERMISSION_CLASSES.into_iter().enumerate() {
        cases.rule = "only the permission bits of the caller's own class (owner, group or other) apply: \
             path_resolution(7)";
        let uses = [
            ("read", open(F0, "x", O_NONBLOCK)),
            ("write", open(F0, "x", O_WRONLY | O_NONBLOCK)),
            ("read-write", open(F0, "x", O_RDWR | O_NONBLOCK)),
            ("truncate", FsCall::Truncate { target: path("x"), size: 1 }),
            ("open-trunc", open(F0, "x", O_WRONLY | O_TRUNC | O_NONBLOCK)),
            ("touch", FsCall::Utimes { target: path("x"), times: [NewTime::Now; 2] }),
            ("set-times", FsCall::Utimes { target: path("x"), times: OLD_TIMES }),
            ("access", FsCall::Access { path: "x".to_owned(), mode: 6 }),
            ("noatime", open(F0, "x", O_NOATIME | O_NONBLOCK)),
        ];
        for (kind, count) in [(FileKind::File, 9), (FileKind::Fifo, 3), (FileKind::Dir, 1)] {
            for ((id, call), bits) in uses
                .iter()
                .take(count)
                .flat_map(|used| [1, 2, 4, 6].map(|bits| (used.clone(), bits)))
            {
                cases.add(
                    format!("permission/{id}-{}-as-{class}-with-{bits}", kind.name()),
                    move |s| {
                        s.set_user(TestUser::Regular).and_then(|()| s.create("x", kind)).and_then(
                            |()| s.chmod_and_set_user("x", mode_for_class(bits, index), caller),
                        )?;
                        s.test(call.clone())
                    },
                );
            }
        }
        cases.rule = "a lookup needs search permission on each directory, and adding or removing \
            a name needs write permission on its parent: path_resolution(7)";
        for op in path_calls() {
            let changes_names = !(op.call)("x").changed_paths().is_empty();
            for (lacking, bits) in [("unsearchable", 6), ("unwritable", 5), ("unreadable", 3)]
                .into_iter()
                .take(if changes_names { 3 } else { 1 })
            {
                cases.add(format!("{}/in-{lacking}-dir-as-{class}", op.name), move |s| {
                    s.set_user(caller)
                        .and_then(|()| op.prepare(s))
                        .and_then(|()| s.set_user(TestUser::Regular))
                        .and_then(|()| s.create_dir("d", 0o777))?;
                    if !op.creates() {
                        s.set_user(caller)
                            .and_then(|()| {
                                s.create(
                                    "d/x",
                                    if op.name == "rmdir" { FileKind::Dir } else { FileKind::File },
                                )
                            })
                            .and_then(|()| s.set_user(TestUser::Regular))?;
                    }
                    s.chmod_and_set_user("d", mode_for_class(bits, index), caller)
                        .and_then(|()| s.test((op.call)("d/x")))
                });
            }
        }
    }
    cases.rule = "in a sticky directory only root and the owners of the file and the directory \
        may remove or rename a file: inode(7)";
    let owners = [
        ("neither", TestUser::MEMBER, TestUser::STRANGER),
        ("the-file", TestUser::MEMBER, TestUser::REGULAR),
        ("the-dir", TestUser::REGULAR, TestUser::STRANGER),
    ];
    for (kind, (owning, dir, file)) in
        FileKind::ALL.into_iter().flat_map(|kind| owners.map(|owner| (kind, owner)))
    {
        let remove = if kind == FileKind::Dir {
            FsCall::Rmdir("d/x".to_owned())
        } else {
            FsCall::Unlink("d/x".to_owned())
        };
        for (id, call) in [
            ("remove", remove),
            ("rename", rename("d/x", "d/y")),
            ("replace", rename("mine", "d/x")),
        ] {
            cases.add(format!("sticky/{id}-{}-owning-{owning}", kind.name()), move |s| {
                s.need(Feature::Owners)
                    .and_then(|()| s.create_dir("d", 0o777))
                    .and_then(|()| s.create("d/x", kind))
                    .and_then(|()| s.create("mine", kind))?;
                s.setup([
                    chown("d", dir, dir),
                    chmod("d", 0o1777),
                    chown("d/x", file, file),
                    chown("mine", TestUser::REGULAR, TestUser::REGULAR),
                    FsCall::SetUser(TestUser::Regular),
                ])?;
                s.test(call.clone())
            });
        }
    }
    cases.rule = "a user who can write to a directory may remove or rename any file in it, \
        whatever the file's permissions: unlink(2), rename(2)";
    for kind in FileKind::ALL {
        let remove = if kind == FileKind::Dir {
            FsCall::Rmdir("d/x".to_owned())
        } else {
            FsCall::Unlink("d/x".to_owned())
        };
        for (id, call) in [
            ("remove", remove),
            ("rename", rename("d/x", "d/y")),
            ("move", rename("d/x", "y")),
            ("replace", rename("d/other", "d/x")),
        ] {
            cases.add(format!("permission/{id}-anothers-{}", kind.name()), move |s| {
                s.create_dir("d", 0o777)
                    .and_then(|()| s.create("d/x", kind))
                    .and_then(|()| s.create("d/other", kind))?;
                s.set_user(TestUser::Stranger).and_then(|()| s.test(call.clone()))
            });
        }
    }
    cases.rule = "root may read, write and search any file or directory";
    for (id, call) in [
        ("write", open(F0, "d/f", O_RDWR)),
        ("list", FsCall::ListDir("d".to_owned())),
        ("create", create_call("d/new", FileKind::Dir, 0)),
        ("unlink", FsCall::Unlink("d/f".to_owned())),
    ] {
        cases.add(format!("permission/{id}-as-root-with-0"), move |s| {
            s.need(Feature::Owners)
                .and_then(|()| s.create_dir("d", 0o755))
                .and_then(|()| s.create_file("d/f", 10))?;
            s.setup(["d/f", "d"].into_iter().flat_map(|name| {
                [chown(name, TestUser::REGULAR, TestUser::REGULAR), chmod(name, 0)]
            }))?;
            s.test(call.clone())
        });
    }
    cases.rule = "permission is checked when a file is opened, and not again: open(2)";
    cases.add("permission/descriptor-outlives-chmod", |s| {
        s.set_user(TestUser::Regular).and_then(|()| s.open_file(F0, "f", 100))?;
        let calls = [
            chmod("f", 0),
            s.pwrite(F0, 50, 100),
            FsCall::Truncate { target: FileRef::Fd(F0), size: 70 },
            FsCall::Evict(F0),
            open(F1, "f", O_RDONLY),
        ];
        s.test_all(calls)
    });
    cases.rule = "a directory's own permissions do not prevent removing it, or renaming it \
        within its parent: rename(2), rmdir(2)";
    for (id, call) in [("rename", rename("d", "e")), ("rmdir", FsCall::Rmdir("d".to_owned()))] {
        cases.add(format!("{id}/dir-of-mode-0"), move |s| {
            s.set_user(TestUser::Regular)
                .and_then(|()| s.create_dir("d", 0))
                .and_then(|()| s.test(call.clone()))
        });
    }
}
