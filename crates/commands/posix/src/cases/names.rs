//! Cases that rename, link and remove files.

use libc::{RENAME_EXCHANGE, RENAME_NOREPLACE, RENAME_WHITEOUT};

use super::CaseList;
use super::helpers::*;
use crate::call::{FileKind, FileRef, FsCall};
use crate::identity::TestUser;

pub(super) fn add(cases: &mut CaseList) {
    add_renames(cases);
    cases.rule =
        "all hard links refer to the same file, and st_nlink counts them: link(2), unlink(2)";
    for kind in FileKind::ALL.into_iter().filter(|&kind| kind != FileKind::Dir) {
        cases.add(format!("link/counts-of-{}", kind.name()), move |s| {
            s.create_dir("d", 0o755).and_then(|()| s.create("a", kind))?;
            let unlink = |name: &str| FsCall::Unlink(name.to_owned());
            s.test_all([
                link("a", "b"),
                link("b", "d/c"),
                unlink("a"),
                rename("d/c", "e"),
                unlink("b"),
                unlink("e"),
            ])
        });
        cases.add(format!("link/attributes-of-{}", kind.name()), move |s| {
            s.create("a", kind)?;
            s.setup([link("a", "b")])?;
            s.test_all([chmod("b", 0o604), chown("a", TestUser::REGULAR, TestUser::SHARED_GID)])
        });
    }
    cases.add("link/many", |s| {
        s.create_file("a", 10)?;
        s.test_all((0..40).map(|number| link("a", &format!("link{number}"))))
    });
    for fixture in
        [FileFixture::LinkToFile, FileFixture::LinkToDir, FileFixture::Plain(FileKind::Symlink)]
    {
        cases.add(format!("link/following-{}", fixture.name()), move |s| {
            s.create_fixture("a", fixture)
                .and_then(|()| s.test(FsCall::Link { from: path("a"), to: "b".to_owned() }))
        });
    }
    cases.rule = "a directory's link count is either 2 plus the number of its subdirectories, or 1: \
         inode(7)";
    cases.add("mkdir/link-counts", |s| {
        s.end_setup();
        ["a", "a/b", "a/c", "d"].into_iter().try_for_each(|name| s.create_dir(name, 0o755))?;
        s.test_all([
            rename("a/b", "d/b"),
            FsCall::Stat(path("d/b/..")),
            rename("a/c", "d/b"),
            FsCall::Rmdir("d/b".to_owned()),
        ])
    });
    cases.rule = "an open file stays usable after it loses its name, and is not confused with a \
        new file of that name: unlink(2)";
    let uses: [(&str, CallBuilder<FsCall>); 9] = [
        ("fstat", |_| FsCall::Stat(FileRef::Fd(F0))),
        ("write", |s| s.pwrite(F0, 3, 5000)),
        ("ftruncate", |_| truncate(F0, 3)),
        ("fchmod", |_| FsCall::Chmod { target: FileRef::Fd(F0), mode: 0o600 }),
        ("fchown", |_| FsCall::Chown {
            target: FileRef::Fd(F0),
            uid: Some(TestUser::REGULAR),
            gid: None,
        }),
        ("futimens", |_| FsCall::Utimes { target: FileRef::Fd(F0), times: OLD_TIMES }),
        ("fsetxattr", |s| s.set_xattr(FileRef::Fd(F0), "user.a", 10, 0)),
        ("fsync", |_| FsCall::Evict(F0)),
        ("linkat", |_| FsCall::Link { from: FileRef::Fd(F0), to: "again".to_owned() }),
    ];
    for (name, call) in uses {
        for scenario in ["unlinked", "replaced", "made-again", "moved", "parent-moved"] {
            cases.add(format!("open-file/{name}-when-{scenario}"), move |s| {
                s.create_dir("d", 0o755)
                    .and_then(|()| s.open_file(F0, "d/f", 100))
                    .and_then(|()| s.create_file("g", 20))?;
                s.test(match scenario {
                    "replaced" => rename("g", "d/f"),
                    "moved" => rename("d/f", "h"),
                    "parent-moved" => rename("d", "e"),
                    _ => FsCall::Unlink("d/f".to_owned()),
                })?;
                if scenario == "made-again" {
                    s.create_file("d/f", 30)?;
                }
                let call = call(s);
                s.test(call)
            });
        }
    }
    cases.add("rmdir/after-its-open-file-is-unlinked", |s| {
        s.create_dir("d", 0o755).and_then(|()| s.open_file(F0, "d/f", 100))?;
        s.test_all([FsCall::Unlink("d/f".to_owned()), FsCall::Rmdir("d".to_owned())])
    });
    cases.rule = "only an empty directory can be removed or replaced: rmdir(2), rename(2)";
    for kind in FileKind::ALL {
        for (verb, call) in [("rmdir", FsCall::Rmdir("d".to_owned())), ("rename", rename("e", "d"))]
        {
            cases.add(format!("{verb}/dir-that-holds-a-{}", kind.name()), move |s| {
                s.create_dir("d", 0o755)
                    .and_then(|()| s.create_dir("e", 0o755))
                    .and_then(|()| s.create("d/x", kind))?;
                s.test(call.clone())
            });
        }
    }
}

fn add_renames(cases: &mut CaseList) {
    cases.rule = "rename(2) moves one name, replaces a directory only with a directory and a file only \
         with a file, and changes nothing if it fails";
    let variants = [
        ("rename/", 0, "b"),
        ("rename/across-", 0, "d/b"),
        ("rename/noreplace-", RENAME_NOREPLACE, "d/b"),
        ("rename/exchange-", RENAME_EXCHANGE, "d/b"),
    ];
    let sources = || {
        FileFixture::all().filter(|fixture| {
            !matches!(fixture, FileFixture::Plain(FileKind::Block) | FileFixture::LinkToDir)
        })
    };
    for (prefix, flags, to) in variants {
        for (from, onto) in
            sources().flat_map(|from| FileFixture::all().map(move |onto| (from, onto)))
        {
            cases.add(format!("{prefix}{}-onto-{}", from.name(), onto.name()), move |s| {
                if to.contains('/') {
                    s.create_dir("d", 0o755)?;
                }
                s.create_fixture("a", from).and_then(|()| s.create_fixture(to, onto))?;
                s.test(FsCall::Rename { from: "a".to_owned(), to: to.to_owned(), flags })
            });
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
    for ((id, from, to), (prefix, flags, _)) in corners
        .into_iter()
        .flat_map(|corner| variants.map(|variant| (corner, variant)))
        .filter(|(_, variant)| variant.0 != "rename/across-")
    {
        cases.add(format!("{prefix}{id}"), move |s| {
            s.create_dir("d", 0o755)
                .and_then(|()| s.create_fixture("d/e", FileFixture::NonEmptyDir))?;
            s.create_fixture(
                "f",
                if to == "f.other" {
                    FileFixture::HardLinked
                } else {
                    FileFixture::Plain(FileKind::File)
                },
            )?;
            s.test(FsCall::Rename { from: from.to_owned(), to: to.to_owned(), flags })
        });
    }
    for kind in [FileKind::File, FileKind::Dir, FileKind::Symlink] {
        cases.add(format!("rename/whiteout-{}", kind.name()), move |s| {
            s.create("a", kind).and_then(|()| {
                s.test(FsCall::Rename {
                    from: "a".to_owned(),
                    to: "b".to_owned(),
                    flags: RENAME_WHITEOUT,
                })
            })
        });
    }
    cases.add("rename/contrary-flags", |s| {
        s.create_file("a", 10).and_then(|()| s.create_file("b", 10))?;
        s.test(FsCall::Rename {
            from: "a".to_owned(),
            to: "b".to_owned(),
            flags: RENAME_NOREPLACE | RENAME_EXCHANGE,
        })
    });
}
