//! Cases that verify which calls update which timestamps, and which calls must not.

use super::create::create_calls;
use super::helpers::*;
use crate::clock::{MAX_CLOCK_SKEW_NS, clock_ns};

/// Waits for the filesystem's clock to advance, and then tests `calls`.
fn test_after_tick(s: &mut CaseSession<'_>, calls: impl IntoIterator<Item = FsCall>) -> CaseResult {
    s.wait_for_clock()?;
    s.test_all(calls)
}

pub(super) fn add(cases: &mut CaseList) {
    cases.phase = SuitePhase::Timed;
    cases.rule = "adding or removing a name updates the directory's mtime and ctime, and \
        changing a link count updates the file's ctime: inode(7)";
    for (name, create) in create_calls() {
        cases.add(format!("times/{name}"), move |s| {
            s.create_dir("d", 0o755)?;
            test_after_tick(s, [create("d/new", 0o644)])
        });
    }
    for kind in FileKind::ALL {
        let remove = remove_call("d/x", kind);
        let actions = [
            ("remove", false, remove.clone()),
            ("rename", false, rename("d/x", "e/y")),
            ("link", false, link("d/x", "e/y")),
            ("unlink-one-name", true, remove),
            ("replace-one-name", true, rename("e/z", "d/x")),
        ];
        for (id, is_linked, call) in actions.into_iter().take(if kind == Dir { 2 } else { 5 }) {
            cases.add(format!("times/{id}-{}", kind.name()), move |s| {
                s.create_dir("d", 0o755)?;
                s.create_dir("e", 0o755)?;
                s.create("d/x", kind)?;
                if is_linked {
                    s.create_file("e/z", 0)?;
                    s.setup([link("d/x", "other")])?;
                }
                test_after_tick(s, [call.clone()])
            });
        }
    }
    cases.rule = "changing a file's mode, owner or times updates its ctime, and has no side \
        effect on other timestamps: inode(7), utimensat(2)";
    for kind in FileKind::ALL {
        let actions = [
            ("chmod", chmod("x", 0o600)),
            ("chown", chown("x", REGULAR, SHARED_GID)),
            ("utimensat", Utimes { target: nofollow("x"), times: OLD_TIMES }),
        ];
        for (id, call) in actions.into_iter().skip(usize::from(kind == Symlink)) {
            cases.add(format!("times/{id}-{}", kind.name()), move |s| {
                s.create("x", kind)?;
                test_after_tick(s, [call.clone()])
            });
        }
    }
    cases.rule =
        "utimensat(2) stores each given time, rounded down to the filesystem's granularity";
    let settings = [
        ("now", [NewTime::Now; 2]),
        ("atime-alone", [NewTime::At(5000, 5), NewTime::Omit]),
        ("mtime-alone", [NewTime::Omit, NewTime::At(5000, 5)]),
        ("mtime-now", [NewTime::Omit, NewTime::Now]),
        ("neither", [NewTime::Omit; 2]),
        ("epoch", [NewTime::At(0, 0); 2]),
        ("last-nanosecond", [NewTime::At(1_500_000_001, 999_999_999); 2]),
        ("future", [NewTime::At(i32::MAX.into(), 0); 2]),
        ("past-2038", [NewTime::At(1 << 31, 0), NewTime::At(1 << 32, 0)]),
        ("before-1970", [NewTime::At(-86_400, 0); 2]),
        ("malformed", [NewTime::At(5, 1_000_000_000); 2]),
    ];
    for (id, times) in settings {
        for (op, target) in [("utimensat", path("f")), ("futimens", Fd(F0))] {
            cases.add(format!("{op}/{id}"), move |s| {
                s.open_file(F0, "f", 10)?;
                s.setup([Utimes { target: path("f"), times: OLD_TIMES }])?;
                test_after_tick(s, [Utimes { target: target.clone(), times }])
            });
        }
    }
    cases.rule = "changing a file's data updates its mtime and ctime, and opening, closing or \
        syncing it updates neither: inode(7)";
    let actions: [(&str, CallBuilder); 13] = [
        ("overwrite", |s| vec![s.pwrite(F0, 0, 10)]),
        ("append", |s| vec![open(F1, "f", O_WRONLY | O_APPEND), s.write(F1, 10)]),
        ("write-nothing", |s| vec![s.pwrite(F0, 0, 0)]),
        ("truncate", |_| vec![Truncate { target: path("f"), size: 5 }]),
        ("ftruncate", |_| vec![truncate(F0, 50_000)]),
        ("open-trunc", |_| vec![open(F1, "f", O_WRONLY | O_TRUNC)]),
        ("open-existing", |_| vec![open(F1, "f", O_RDWR | O_CREAT), Close(F1)]),
        ("punch", |_| vec![allocate(F0, PUNCH, 0, 4096)]),
        ("copy", |_| vec![copy(F0, 0, F0, 5000, 100)]),
        ("setxattr", |s| vec![s.set_xattr(path("f"), "user.a", 5, 0)]),
        ("fsync", |_| vec![Evict(F0)]),
        ("close", |_| vec![Close(F0)]),
        ("set-then-close", |s| {
            vec![s.pwrite(F0, 0, 10), Utimes { target: Fd(F0), times: OLD_TIMES }, Close(F0)]
        }),
    ];
    for (id, calls) in actions {
        cases.add(format!("times/{id}"), move |s| {
            s.open_file(F0, "f", 9000)?;
            s.setup([Evict(F0)])?;
            let calls = calls(s);
            test_after_tick(s, calls)
        });
    }
    cases.add("times/open-trunc-of-an-empty-file", |s| {
        s.create_file("f", 0)?;
        test_after_tick(s, [open(F0, "f", O_WRONLY | O_TRUNC)])
    });
    cases.add("times/removexattr", |s| {
        s.create_file("f", 10)?;
        s.setup([s.set_xattr(path("f"), "user.a", 5, 0)])?;
        test_after_tick(s, [remove_xattr(&path("f"), "user.a")])
    });
    cases.rule = "a store to a shared mapping updates the mtime before msync returns: mmap(2)";
    cases.add("times/store-and-msync", |s| {
        s.open_file(F0, "f", 9000)?;
        s.setup([Evict(F0), map(F0, 9000)])?;
        let (before, store) = (s.stat(path("f"))?.times[1], s.store(0, 10));
        test_after_tick(s, [store, Msync, FsCall::Statx("f".to_owned())])?;
        let is_updated = s.stat(path("f"))?.times[1] > before;
        s.require(is_updated, "mtime", "a later time", "the time from before the store")
    });
    cases.rule = "a new file's timestamps are the current time: inode(7)";
    cases.add("times/clock", |s| {
        let start = clock_ns();
        s.end_setup();
        s.create_file("f", 10)?;
        let [_, modified, changed] = s.stat(path("f"))?.times;
        let present = start - MAX_CLOCK_SKEW_NS..clock_ns() + MAX_CLOCK_SKEW_NS;
        for time in [modified, changed] {
            let got = format!("a time that is off by {:+} s", (time - start) / 1_000_000_000);
            s.require(present.contains(&time), "clock", "this machine's time", got)?;
        }
        Ok(())
    });
    cases.rule = "a failed call updates no timestamp";
    for op in path_calls().filter(|op| !(op.call)("x").is_read_only()) {
        cases.add(format!("times/refused-{}", op.name), move |s| {
            s.need(Feature::OtherUsers)?;
            op.prepare(s)?;
            s.create_dir("d", 0o755)?;
            s.create("d/x", op.target_kind())?;
            s.set_user(Stranger)?;
            test_after_tick(s, [(op.call)(if op.creates() { "d/new" } else { "d/x" })])
        });
    }
}
