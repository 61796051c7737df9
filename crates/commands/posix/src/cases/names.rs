//! Cases that rename, link and remove files.

use super::helpers::FileFixture::{HardLinked, LinkToDir, LinkToFile, NonEmptyDir, Plain};
use super::helpers::*;

pub(super) fn add(cases: &mut CaseList) {
    add_renames(cases);
    cases.rule =
        "all hard links refer to the same file, and st_nlink counts them: link(2), unlink(2)";
    for kind in FileKind::ALL.into_iter().filter(|&kind| kind != Dir) {
        cases.add(format!("link/counts-of-{}", kind.name()), move |s| {
            s.create_dir("d", 0o755)?;
            s.create("a", kind)?;
            s.test_all([link("a", "b"), link("b", "d/c"), unlink("a"), rename("d/c", "e")])?;
            s.test_all([unlink("b"), unlink("e")])
        });
        cases.add(format!("link/attributes-of-{}", kind.name()), move |s| {
            s.create("a", kind)?;
            s.setup([link("a", "b")])?;
            s.test_all([chmod("b", 0o604), chown("a", REGULAR, SHARED_GID)])
        });
    }
    cases.add("link/many", |s| {
        s.create_file("a", 10)?;
        s.test_all((0..40).map(|number| link("a", &format!("link{number}"))))
    });
    for fixture in [LinkToFile, LinkToDir, Plain(Symlink)] {
        cases.add(format!("link/following-{}", fixture.name()), move |s| {
            s.create_fixture("a", fixture)?;
            s.test(Link { from: path("a"), to: "b".to_owned() })
        });
    }
    cases.rule = "a directory's link count is either 2 plus the number of its subdirectories, or 1: \
         inode(7)";
    cases.add("mkdir/link-counts", |s| {
        s.end_setup();
        for name in ["a", "a/b", "a/c", "d"] {
            s.create_dir(name, 0o755)?;
        }
        s.test_all([rename("a/b", "d/b"), Stat(path("d/b/..")), rename("a/c", "d/b"), rmdir("d/b")])
    });
    cases.rule = "an open file stays usable after it loses its name, and is not confused with a \
        new file of that name: unlink(2)";
    let uses: [(&str, CallBuilder<FsCall>); 9] = [
        ("fstat", |_| Stat(Fd(F0))),
        ("write", |s| s.pwrite(F0, 3, 5000)),
        ("ftruncate", |_| truncate(F0, 3)),
        ("fchmod", |_| Chmod { target: Fd(F0), mode: 0o600 }),
        ("fchown", |_| Chown { target: Fd(F0), uid: Some(REGULAR), gid: None }),
        ("futimens", |_| Utimes { target: Fd(F0), times: OLD_TIMES }),
        ("fsetxattr", |s| s.set_xattr(Fd(F0), "user.a", 10, 0)),
        ("fsync", |_| Evict(F0)),
        ("linkat", |_| Link { from: Fd(F0), to: "again".to_owned() }),
    ];
    let scenarios = [
        ("unlinked", unlink("d/f"), false),
        ("replaced", rename("g", "d/f"), false),
        ("made-again", unlink("d/f"), true),
        ("moved", rename("d/f", "h"), false),
        ("parent-moved", rename("d", "e"), false),
    ];
    for (name, call) in uses {
        for (scenario, lose_name, is_recreated) in scenarios.clone() {
            cases.add(format!("open-file/{name}-when-{scenario}"), move |s| {
                s.create_dir("d", 0o755)?;
                s.open_file(F0, "d/f", 100)?;
                s.create_file("g", 20)?;
                s.test(lose_name.clone())?;
                if is_recreated {
                    s.create_file("d/f", 30)?;
                }
                s.test(call(s))
            });
        }
    }
    cases.add("rmdir/after-its-open-file-is-unlinked", |s| {
        s.create_dir("d", 0o755)?;
        s.open_file(F0, "d/f", 100)?;
        s.test_all([unlink("d/f"), rmdir("d")])
    });
    cases.rule = "only an empty directory can be removed or replaced: rmdir(2), rename(2)";
    for kind in FileKind::ALL {
        for (verb, call) in [("rmdir", rmdir("d")), ("rename", rename("e", "d"))] {
            cases.add(format!("{verb}/dir-that-holds-a-{}", kind.name()), move |s| {
                s.create_dir("d", 0o755)?;
                s.create_dir("e", 0o755)?;
                s.create("d/x", kind)?;
                s.test(call.clone())
            });
        }
    }
}

fn add_renames(cases: &mut CaseList) {
    cases.rule = "rename(2) moves one name, replaces a directory only with a directory and a file only \
         with a file, and changes nothing if it fails";
    let plain = ("rename/", 0, "b");
    let noreplace = ("rename/noreplace-", RENAME_NOREPLACE, "d/b");
    let exchange = ("rename/exchange-", RENAME_EXCHANGE, "d/b");
    let sources =
        || FileFixture::all().filter(|fixture| !matches!(fixture, Plain(Block) | LinkToDir));
    for (prefix, flags, to) in [plain, ("rename/across-", 0, "d/b"), noreplace, exchange] {
        for from in sources() {
            for onto in FileFixture::all() {
                cases.add(format!("{prefix}{}-onto-{}", from.name(), onto.name()), move |s| {
                    if to.contains('/') {
                        s.create_dir("d", 0o755)?;
                    }
                    s.create_fixture("a", from)?;
                    s.create_fixture(to, onto)?;
                    s.test(rename_with("a", to, flags))
                });
            }
        }
    }
    let corners = [
        ("onto-itself", "f", "f"),
        ("onto-its-other-link", "f", "f.other"),
        ("dir-onto-itself", "d", "d"),
        ("dir-into-itself", "d", "d/new"),
        ("dir-deep-into-itself", "d", "d/e/new"),
        ("dir-onto-its-child", "d", "d/e"),
        ("dir-onto-its-parent", "d/e", "d"),
        ("dir-up", "d/e", "new"),
        ("dir-with-slashes", "d/", "new/"),
        ("letter-case-only", "f", "F"),
    ];
    for (id, from, to) in corners {
        for (prefix, flags, _) in [plain, noreplace, exchange] {
            cases.add(format!("{prefix}{id}"), move |s| {
                s.create_dir("d", 0o755)?;
                s.create_fixture("d/e", NonEmptyDir)?;
                let is_linked = to == "f.other";
                s.create_fixture("f", if is_linked { HardLinked } else { Plain(File) })?;
                s.test(rename_with(from, to, flags))
            });
        }
    }
    for kind in [File, Dir, Symlink] {
        cases.add(format!("rename/whiteout-{}", kind.name()), move |s| {
            s.create("a", kind)?;
            s.test(rename_with("a", "b", RENAME_WHITEOUT))
        });
    }
    cases.add("rename/contrary-flags", |s| {
        s.create_file("a", 10)?;
        s.create_file("b", 10)?;
        s.test(rename_with("a", "b", RENAME_NOREPLACE | RENAME_EXCHANGE))
    });
}
