//! Cases for permission checks and the sticky bit.

use super::helpers::*;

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
            ("truncate", Truncate { target: path("x"), size: 1 }),
            ("open-trunc", open(F0, "x", O_WRONLY | O_TRUNC | O_NONBLOCK)),
            ("touch", Utimes { target: path("x"), times: [NewTime::Now; 2] }),
            ("set-times", Utimes { target: path("x"), times: OLD_TIMES }),
            ("access", Access { path: "x".to_owned(), mode: 6 }),
            ("noatime", open(F0, "x", O_NOATIME | O_NONBLOCK)),
        ];
        for (kind, count) in [(File, 9), (Fifo, 3), (Dir, 1)] {
            for (id, call) in &uses[..count] {
                for bits in [1, 2, 4, 6] {
                    let id = format!("permission/{id}-{}-as-{class}-with-{bits}", kind.name());
                    let call = call.clone();
                    cases.add(id, move |s| {
                        s.set_user(Regular)?;
                        s.create("x", kind)?;
                        s.chmod_and_set_user("x", mode_for_class(bits, index), caller)?;
                        s.test(call.clone())
                    });
                }
            }
        }
        cases.rule = "a lookup needs search permission on each directory, and adding or removing \
            a name needs write permission on its parent: path_resolution(7)";
        for op in path_calls() {
            let changes_names = !(op.call)("x").changed_paths().is_empty();
            let denials = [("unsearchable", 6), ("unwritable", 5), ("unreadable", 3)];
            for (lacking, bits) in denials.into_iter().take(if changes_names { 3 } else { 1 }) {
                cases.add(format!("{}/in-{lacking}-dir-as-{class}", op.name), move |s| {
                    s.set_user(caller)?;
                    op.prepare(s)?;
                    s.set_user(Regular)?;
                    s.create_dir("d", 0o777)?;
                    if !op.creates() {
                        s.set_user(caller)?;
                        s.create("d/x", op.target_kind())?;
                        s.set_user(Regular)?;
                    }
                    s.chmod_and_set_user("d", mode_for_class(bits, index), caller)?;
                    s.test((op.call)("d/x"))
                });
            }
        }
    }
    cases.rule = "in a sticky directory only root and the owners of the file and the directory \
        may remove or rename a file: inode(7)";
    let owners = [
        ("neither", MEMBER, STRANGER),
        ("the-file", MEMBER, REGULAR),
        ("the-dir", REGULAR, STRANGER),
    ];
    for kind in FileKind::ALL {
        for (owning, dir, file) in owners {
            for (id, call) in [
                ("remove", remove_call("d/x", kind)),
                ("rename", rename("d/x", "d/y")),
                ("replace", rename("mine", "d/x")),
            ] {
                cases.add(format!("sticky/{id}-{}-owning-{owning}", kind.name()), move |s| {
                    s.need(Feature::Owners)?;
                    s.create_dir("d", 0o777)?;
                    s.create("d/x", kind)?;
                    s.create("mine", kind)?;
                    s.setup([
                        chown("d", dir, dir),
                        chmod("d", 0o1777),
                        chown("d/x", file, file),
                        chown("mine", REGULAR, REGULAR),
                        SetUser(Regular),
                    ])?;
                    s.test(call.clone())
                });
            }
        }
    }
    cases.rule = "a user who can write to a directory may remove or rename any file in it, \
        whatever the file's permissions: unlink(2), rename(2)";
    for kind in FileKind::ALL {
        for (id, call) in [
            ("remove", remove_call("d/x", kind)),
            ("rename", rename("d/x", "d/y")),
            ("move", rename("d/x", "y")),
            ("replace", rename("d/other", "d/x")),
        ] {
            cases.add(format!("permission/{id}-anothers-{}", kind.name()), move |s| {
                s.create_dir("d", 0o777)?;
                s.create("d/x", kind)?;
                s.create("d/other", kind)?;
                s.set_user(Stranger)?;
                s.test(call.clone())
            });
        }
    }
    cases.rule = "root may read, write and search any file or directory";
    for (id, call) in [
        ("write", open(F0, "d/f", O_RDWR)),
        ("list", FsCall::ListDir("d".to_owned())),
        ("create", create_call("d/new", Dir, 0)),
        ("unlink", unlink("d/f")),
    ] {
        cases.add(format!("permission/{id}-as-root-with-0"), move |s| {
            s.need(Feature::Owners)?;
            s.create_dir("d", 0o755)?;
            s.create_file("d/f", 10)?;
            for name in ["d/f", "d"] {
                s.setup([chown(name, REGULAR, REGULAR), chmod(name, 0)])?;
            }
            s.test(call.clone())
        });
    }
    cases.rule = "permission is checked when a file is opened, and not again: open(2)";
    cases.add("permission/descriptor-outlives-chmod", |s| {
        s.set_user(Regular)?;
        s.open_file(F0, "f", 100)?;
        s.test_all([chmod("f", 0), s.pwrite(F0, 50, 100), truncate(F0, 70), Evict(F0)])?;
        s.test(open(F1, "f", O_RDONLY))
    });
    cases.rule = "a directory's own permissions do not prevent removing it, or renaming it \
        within its parent: rename(2), rmdir(2)";
    for (id, call) in [("rename", rename("d", "e")), ("rmdir", rmdir("d"))] {
        cases.add(format!("{id}/dir-of-mode-0"), move |s| {
            s.set_user(Regular)?;
            s.create_dir("d", 0)?;
            s.test(call.clone())
        });
    }
}
