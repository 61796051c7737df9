//! Which calls move which times, and which must not.

use libc::{O_APPEND, O_CREAT, O_RDWR, O_TRUNC, O_WRONLY};

use super::create::creators;
use super::kit::*;
use super::{Catalogue, Phase};
use crate::call::{Call, Kind, Target, Time};
use crate::clock::{CLOCK_SLACK_NS, clock_ns};
use crate::feature::Feature;
use crate::identity::Who;
use crate::session::{Flow, Session};

/// Waits for the filesystem's clock, and then makes `calls`.
fn later(s: &mut Session<'_>, calls: impl IntoIterator<Item = Call>) -> Flow {
    s.tick()?;
    s.tests(calls)
}

pub(super) fn add(cases: &mut Catalogue) {
    cases.phase = Phase::Timed;
    cases.rule = "a change of name moves its directory's mtime and ctime, and a change of link count the file's ctime: inode(7)";
    for (name, create) in creators() {
        cases.add(format!("times/{name}"), move |s| {
            s.dir("d", 0o755).and_then(|()| later(s, [create("d/new", 0o644)]))
        });
    }
    for kind in Kind::ALL {
        let remove = if kind == Kind::Dir {
            Call::Rmdir("d/x".to_owned())
        } else {
            Call::Unlink("d/x".to_owned())
        };
        let acts = [
            ("remove", false, remove.clone()),
            ("rename", false, rename("d/x", "e/y")),
            ("link", false, link("d/x", "e/y")),
            ("unlink-one-name", true, remove),
            ("replace-one-name", true, rename("e/z", "d/x")),
        ];
        for (id, is_linked, call) in acts.into_iter().take(if kind == Kind::Dir { 2 } else { 5 }) {
            cases.add(format!("times/{id}-{}", kind.name()), move |s| {
                s.dir("d", 0o755)
                    .and_then(|()| s.dir("e", 0o755))
                    .and_then(|()| s.make_one("d/x", kind))?;
                if is_linked {
                    s.file("e/z", 0).and_then(|()| s.all([link("d/x", "other")]))?;
                }
                later(s, [call.clone()])
            });
        }
    }
    cases.rule = "a change of mode, owner or times moves the ctime and no other time: inode(7), utimensat(2)";
    for kind in Kind::ALL {
        let acts = [
            ("chmod", chmod("x", 0o600)),
            ("chown", chown("x", Who::USER, Who::TEAM)),
            ("utimensat", Call::Utimes { target: itself("x"), times: LONG_AGO }),
        ];
        for (id, call) in acts.into_iter().skip(usize::from(kind == Kind::Symlink)) {
            cases.add(format!("times/{id}-{}", kind.name()), move |s| {
                s.make_one("x", kind).and_then(|()| later(s, [call.clone()]))
            });
        }
    }
    cases.rule = "utimensat(2) sets each time to the greatest that the filesystem has and that is not later than the one given";
    let settings = [
        ("now", [Time::Now; 2]),
        ("atime-alone", [Time::At(5000, 5), Time::Omit]),
        ("mtime-alone", [Time::Omit, Time::At(5000, 5)]),
        ("mtime-now", [Time::Omit, Time::Now]),
        ("neither", [Time::Omit; 2]),
        ("epoch", [Time::At(0, 0); 2]),
        ("last-nanosecond", [Time::At(1_500_000_001, 999_999_999); 2]),
        ("future", [Time::At(i32::MAX.into(), 0); 2]),
        ("past-2038", [Time::At(1 << 31, 0), Time::At(1 << 32, 0)]),
        ("before-1970", [Time::At(-86_400, 0); 2]),
        ("malformed", [Time::At(5, 1_000_000_000); 2]),
    ];
    for ((id, times), (verb, target)) in settings.into_iter().flat_map(|setting| {
        [(setting, ("utimensat", path("f"))), (setting, ("futimens", Target::Fd(F0)))]
    }) {
        cases.add(format!("{verb}/{id}"), move |s| {
            s.open_file(F0, "f", 10)
                .and_then(|()| s.all([Call::Utimes { target: path("f"), times: LONG_AGO }]))?;
            later(s, [Call::Utimes { target: target.clone(), times }])
        });
    }
    cases.rule = "a change of bytes moves the mtime and the ctime, and a look or a sync moves neither: inode(7)";
    let acts: [(&str, Script); 13] = [
        ("overwrite", |s| vec![s.pwrite(F0, 0, 10)]),
        ("append", |s| vec![open(F1, "f", O_WRONLY | O_APPEND), s.write(F1, 10)]),
        ("write-nothing", |s| vec![s.pwrite(F0, 0, 0)]),
        ("truncate", |_| vec![Call::Truncate { target: path("f"), size: 5 }]),
        ("ftruncate", |_| vec![truncate(F0, 50_000)]),
        ("open-trunc", |_| vec![open(F1, "f", O_WRONLY | O_TRUNC)]),
        ("open-existing", |_| vec![open(F1, "f", O_RDWR | O_CREAT), Call::Close(F1)]),
        ("punch", |_| vec![allocate(F0, super::space::PUNCH, 0, 4096)]),
        ("copy", |_| vec![Call::Copy { from: F0, from_at: 0, to: F0, to_at: 5000, len: 100 }]),
        ("setxattr", |s| vec![s.set_xattr(path("f"), "user.a", 5, 0)]),
        ("fsync", |_| vec![Call::Evict(F0)]),
        ("close", |_| vec![Call::Close(F0)]),
        ("set-then-close", |s| {
            vec![
                s.pwrite(F0, 0, 10),
                Call::Utimes { target: Target::Fd(F0), times: LONG_AGO },
                Call::Close(F0),
            ]
        }),
    ];
    for (id, calls) in acts {
        cases.add(format!("times/{id}"), move |s| {
            s.open_file(F0, "f", 9000).and_then(|()| s.all([Call::Evict(F0)]))?;
            let calls = calls(s);
            later(s, calls)
        });
    }
    cases.add("times/open-trunc-of-an-empty-file", |s| {
        s.file("f", 0).and_then(|()| later(s, [open(F0, "f", O_WRONLY | O_TRUNC)]))
    });
    cases.add("times/removexattr", |s| {
        let set = s.file("f", 10).map(|()| s.set_xattr(path("f"), "user.a", 5, 0))?;
        s.all([set]).and_then(|()| {
            later(s, [Call::RemoveXattr { target: path("f"), name: "user.a".to_owned() }])
        })
    });
    cases.rule =
        "a store to a shared mapping has moved the mtime by the time that msync returns: mmap(2)";
    cases.add("times/store-and-msync", |s| {
        s.open_file(F0, "f", 9000).and_then(|()| s.all([Call::Evict(F0), map(F0, 9000)]))?;
        let (before, store) = (s.stat(path("f"))?.times[1], s.store(0, 10));
        later(s, [store, Call::Msync, Call::Statx("f".to_owned())])?;
        let has_moved = s.stat(path("f"))?.times[1] > before;
        s.require(has_moved, "mtime", "a later one", "the one from before the store")
    });
    cases.rule = "a new file has the present time: inode(7)";
    cases.add("times/clock", |s| {
        let start = clock_ns();
        s.begin();
        let [_, modified, changed] = s.file("f", 10).and_then(|()| s.stat(path("f")))?.times;
        let present = start - CLOCK_SLACK_NS..clock_ns() + CLOCK_SLACK_NS;
        [modified, changed].into_iter().try_for_each(|time| {
            s.require(
                present.contains(&time),
                "clock",
                "this machine's time",
                format_args!("one that is {:+} s from it", (time - start) / 1_000_000_000),
            )
        })
    });
    cases.rule = "a call that fails moves no time";
    for verb in verbs().filter(|verb| !(verb.call)("x").only_looks()) {
        cases.add(format!("times/refused-{}", verb.name), move |s| {
            s.need(Feature::OtherUsers)
                .and_then(|()| verb.prepare(s))
                .and_then(|()| s.dir("d", 0o755))?;
            s.make_one("d/x", if verb.name == "rmdir" { Kind::Dir } else { Kind::File })
                .and_then(|()| s.be(Who::Stranger))?;
            later(s, [(verb.call)(if verb.creates() { "d/new" } else { "d/x" })])
        });
    }
}
