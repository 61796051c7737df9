//! Renaming, linking and removing.

use libc::{RENAME_EXCHANGE, RENAME_NOREPLACE, RENAME_WHITEOUT};

use super::Catalogue;
use super::kit::*;
use crate::call::{Call, Kind, Target};
use crate::identity::Who;

pub(super) fn add(cases: &mut Catalogue) {
    renames(cases);
    cases.rule =
        "each link is the one file, and the link count is the number of them: link(2), unlink(2)";
    for kind in Kind::ALL.into_iter().filter(|&kind| kind != Kind::Dir) {
        cases.add(format!("link/counts-of-{}", kind.name()), move |s| {
            s.dir("d", 0o755).and_then(|()| s.make_one("a", kind))?;
            let unlink = |name: &str| Call::Unlink(name.to_owned());
            s.tests([
                link("a", "b"),
                link("b", "d/c"),
                unlink("a"),
                rename("d/c", "e"),
                unlink("b"),
                unlink("e"),
            ])
        });
        cases.add(format!("link/attributes-of-{}", kind.name()), move |s| {
            s.make_one("a", kind)?;
            s.all([link("a", "b")])?;
            s.tests([chmod("b", 0o604), chown("a", Who::USER, Who::TEAM)])
        });
    }
    cases.add("link/many", |s| {
        s.file("a", 10)?;
        s.tests((0..40).map(|number| link("a", &format!("link{number}"))))
    });
    for shape in [Shape::LinkToFile, Shape::LinkToDir, Shape::Of(Kind::Symlink)] {
        cases.add(format!("link/following-{}", shape.name()), move |s| {
            s.shape("a", shape)
                .and_then(|()| s.test(Call::Link { from: path("a"), to: "b".to_owned() }))
        });
    }
    cases.rule =
        "a directory's link count is 2 and one for each subdirectory, unless it is 1: inode(7)";
    cases.add("mkdir/link-counts", |s| {
        s.begin();
        ["a", "a/b", "a/c", "d"].into_iter().try_for_each(|name| s.dir(name, 0o755))?;
        s.tests([
            rename("a/b", "d/b"),
            Call::Stat(path("d/b/..")),
            rename("a/c", "d/b"),
            Call::Rmdir("d/b".to_owned()),
        ])
    });
    cases.rule = "a file that is open outlives its name, and is not confused with the next file of that name: unlink(2)";
    let uses: [(&str, Script<Call>); 9] = [
        ("fstat", |_| Call::Stat(Target::Fd(F0))),
        ("write", |s| s.pwrite(F0, 3, 5000)),
        ("ftruncate", |_| truncate(F0, 3)),
        ("fchmod", |_| Call::Chmod { target: Target::Fd(F0), mode: 0o600 }),
        ("fchown", |_| Call::Chown { target: Target::Fd(F0), uid: Some(Who::USER), gid: None }),
        ("futimens", |_| Call::Utimes { target: Target::Fd(F0), times: LONG_AGO }),
        ("fsetxattr", |s| s.set_xattr(Target::Fd(F0), "user.a", 10, 0)),
        ("fsync", |_| Call::Evict(F0)),
        ("linkat", |_| Call::Link { from: Target::Fd(F0), to: "again".to_owned() }),
    ];
    for (name, call) in uses {
        for fate in ["unlinked", "replaced", "made-again", "moved", "parent-moved"] {
            cases.add(format!("open-file/{name}-when-{fate}"), move |s| {
                s.dir("d", 0o755)
                    .and_then(|()| s.open_file(F0, "d/f", 100))
                    .and_then(|()| s.file("g", 20))?;
                s.test(match fate {
                    "replaced" => rename("g", "d/f"),
                    "moved" => rename("d/f", "h"),
                    "parent-moved" => rename("d", "e"),
                    _ => Call::Unlink("d/f".to_owned()),
                })?;
                if fate == "made-again" {
                    s.file("d/f", 30)?;
                }
                let call = call(s);
                s.test(call)
            });
        }
    }
    cases.add("rmdir/after-its-open-file-is-unlinked", |s| {
        s.dir("d", 0o755).and_then(|()| s.open_file(F0, "d/f", 100))?;
        s.tests([Call::Unlink("d/f".to_owned()), Call::Rmdir("d".to_owned())])
    });
    cases.rule = "only an empty directory is removed or replaced: rmdir(2), rename(2)";
    for kind in Kind::ALL {
        for (verb, call) in [("rmdir", Call::Rmdir("d".to_owned())), ("rename", rename("e", "d"))] {
            cases.add(format!("{verb}/dir-that-holds-a-{}", kind.name()), move |s| {
                s.dir("d", 0o755)
                    .and_then(|()| s.dir("e", 0o755))
                    .and_then(|()| s.make_one("d/x", kind))?;
                s.test(call.clone())
            });
        }
    }
}

fn renames(cases: &mut Catalogue) {
    cases.rule =
        "rename(2) moves one name, replaces only its like, and changes nothing if it fails";
    let ways = [
        ("rename/", 0, "b"),
        ("rename/across-", 0, "d/b"),
        ("rename/noreplace-", RENAME_NOREPLACE, "d/b"),
        ("rename/exchange-", RENAME_EXCHANGE, "d/b"),
    ];
    let sources =
        || Shape::all().filter(|shape| !matches!(shape, Shape::Of(Kind::Block) | Shape::LinkToDir));
    for (prefix, flags, to) in ways {
        for (from, onto) in sources().flat_map(|from| Shape::all().map(move |onto| (from, onto))) {
            cases.add(format!("{prefix}{}-onto-{}", from.name(), onto.name()), move |s| {
                if to.contains('/') {
                    s.dir("d", 0o755)?;
                }
                s.shape("a", from).and_then(|()| s.shape(to, onto))?;
                s.test(Call::Rename { from: "a".to_owned(), to: to.to_owned(), flags })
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
        .flat_map(|corner| ways.map(|way| (corner, way)))
        .filter(|(_, way)| way.0 != "rename/across-")
    {
        cases.add(format!("{prefix}{id}"), move |s| {
            s.dir("d", 0o755).and_then(|()| s.shape("d/e", Shape::FullDir))?;
            s.shape("f", if to == "f.other" { Shape::HardLinked } else { Shape::Of(Kind::File) })?;
            s.test(Call::Rename { from: from.to_owned(), to: to.to_owned(), flags })
        });
    }
    for kind in [Kind::File, Kind::Dir, Kind::Symlink] {
        cases.add(format!("rename/whiteout-{}", kind.name()), move |s| {
            s.make_one("a", kind).and_then(|()| {
                s.test(Call::Rename {
                    from: "a".to_owned(),
                    to: "b".to_owned(),
                    flags: RENAME_WHITEOUT,
                })
            })
        });
    }
    cases.add("rename/contrary-flags", |s| {
        s.file("a", 10).and_then(|()| s.file("b", 10))?;
        s.test(Call::Rename {
            from: "a".to_owned(),
            to: "b".to_owned(),
            flags: RENAME_NOREPLACE | RENAME_EXCHANGE,
        })
    });
}
