//! Listing with small buffers, with seeks, and while the directory changes.

use libc::{O_DIRECTORY, SEEK_SET};

use super::Catalogue;
use super::kit::*;
use crate::call::{Call, Kind, Listing};

fn list(room: usize, how: Listing) -> Call {
    Call::List { fd: F0, dir: "d".to_owned(), room, how }
}

pub(super) fn add(cases: &mut Catalogue) {
    cases.rule = "a listing has each entry that is there throughout exactly once, however it is read and whatever else changes: readdir(3)";
    let sizes =
        [(0, 1, 64), (5, 1, 64), (100, 3, 64), (600, 4, 1024), (600, 4, 32_768), (60, 200, 512)];
    for (count, width, room) in sizes {
        cases.is_costly = count > 5;
        for way in
            ["plain", "seeking", "removing", "rewound", "while-adding", "while-removing-others"]
                .into_iter()
                .take(if count == 0 { 1 } else { 6 })
        {
            cases.add(format!("listing/{way}-{count}-entries-in-{room}-bytes"), move |s| {
                let width = width.min(s.terms.facts.name_max - "new".len());
                let many = |prefix: &str, stride: usize, removes: bool| Call::Many {
                    prefix: prefix.to_owned(),
                    count,
                    width,
                    stride,
                    removes,
                };
                s.dir("d", 0o755)
                    .and_then(|()| s.all([many("d/e", 1, false), open(F0, "d", O_DIRECTORY)]))?;
                let (first, rest) = (list(room, Listing::OneBatch), list(room, Listing::ToEnd));
                s.tests(match way {
                    "plain" => vec![rest],
                    "seeking" => vec![list(room.min(1024), Listing::Seeking)],
                    "removing" => vec![
                        list(room, Listing::Removing),
                        Call::Close(F0),
                        Call::Rmdir("d".to_owned()),
                    ],
                    "rewound" => vec![
                        rest.clone(),
                        many("d/new", 4, false),
                        many("d/e", 3, true),
                        seek(F0, 0, SEEK_SET),
                        rest,
                    ],
                    "while-adding" => vec![first, many("d/a", 2, false), rest],
                    _ => vec![first, many("d/e", 2, true), rest],
                })
            });
        }
    }
    cases.is_costly = false;
    cases.rule = "an entry's number is the one that stat gives, and its type is right or unknown: readdir(3)";
    for kind in Kind::ALL {
        for (id, moves) in [("new", false), ("renamed", true)] {
            cases.add(format!("listing/entry-of-{id}-{}", kind.name()), move |s| {
                s.dir("d", 0o755)
                    .and_then(|()| s.file("d/x", 0))
                    .and_then(|()| s.make_one(if moves { "y" } else { "d/y" }, kind))?;
                s.all(moves.then(|| rename("y", if kind == Kind::Dir { "d/y" } else { "d/x" })))?;
                s.observe().and_then(|()| {
                    s.tests([open(F0, "d", O_DIRECTORY), list(4096, Listing::ToEnd)])
                })
            });
        }
    }
    cases.rule = "a directory that is open can be listed after it has moved, and is empty once it is removed: rmdir(2)";
    cases.add("listing/of-a-moved-dir", |s| {
        s.shape("d", Shape::FullDir).and_then(|()| {
            s.tests([open(F0, "d", O_DIRECTORY), rename("d", "e"), list(4096, Listing::ToEnd)])
        })
    });
    cases.add("open-file/fstat-of-a-removed-dir", |s| {
        s.dir("d", 0o755)
            .and_then(|()| s.tests([open(F0, "d", O_DIRECTORY), Call::Rmdir("d".to_owned())]))
    });
    cases.add("listing/of-a-removed-dir", |s| {
        s.dir("d", 0o755).and_then(|()| s.all([open(F0, "d", O_DIRECTORY)]))?;
        // What `fstat` says of it is for the case above.
        s.watch = crate::session::Watch::Never;
        s.tests([Call::Rmdir("d".to_owned()), list(4096, Listing::ToEnd)])
    });
}
