//! Cases for modes, owners and set-id bits.

use super::helpers::*;

pub(super) fn add(cases: &mut CaseList) {
    for kind in FileKind::ALL.into_iter().filter(|&kind| kind != Symlink) {
        cases.rule = "chmod(2) sets all twelve mode bits and changes nothing else";
        for mode in [0, 0o111, 0o246, 0o777, 0o1755, 0o2755, 0o4755, 0o7777] {
            cases.add(format!("chmod/{}-to-{mode:04o}", kind.name()), move |s| {
                s.create("x", kind)?;
                s.test(chmod("x", mode))
            });
        }
        cases.rule = "only the owner may change a file's mode, and may set the set-group-ID bit \
            only as a member of the file's group: chmod(2)";
        for (id, owner, group) in [
            ("owner-in-group", REGULAR, SHARED_GID),
            ("owner-not-in-group", REGULAR, STRANGER),
            ("non-owner", MEMBER, SHARED_GID),
        ] {
            cases.add(format!("chmod/{}-by-{id}", kind.name()), move |s| {
                s.need(Feature::Owners)?;
                s.create("x", kind)?;
                s.setup([chown("x", owner, group), SetUser(Regular)])?;
                s.test_all([chmod("x", 0o2755), chmod("x", 0o1644)])
            });
        }
    }
    cases.rule = "only root may change a file's owner, and the owner may change its group to any group \
         that they belong to: chown(2)";
    let changes = [
        ("both-by-root", Invoker, Some(MEMBER), Some(STRANGER)),
        ("user-by-root", Invoker, Some(MEMBER), None),
        ("group-by-root", Invoker, None, Some(SHARED_GID)),
        ("nothing-by-root", Invoker, None, None),
        ("back-to-root", Invoker, Some(0), Some(0)),
        ("ids-past-16-bits", Invoker, Some(1 << 16 | MEMBER), Some(1 << 17 | SHARED_GID)),
        ("own-group-by-owner", Regular, None, Some(SHARED_GID)),
        ("same-user-by-owner", Regular, Some(REGULAR), Some(SHARED_GID)),
        ("foreign-group-by-owner", Regular, None, Some(STRANGER)),
        ("user-by-owner", Regular, Some(MEMBER), None),
        ("group-by-non-owner", Member, None, Some(SHARED_GID)),
        ("user-by-non-owner", Member, Some(MEMBER), None),
        ("nothing-by-non-owner", Member, None, None),
    ];
    for kind in FileKind::ALL {
        for (id, caller, uid, gid) in changes {
            cases.add(format!("chown/{}-{id}", kind.name()), move |s| {
                s.need(Feature::Owners)?;
                s.create("x", kind)?;
                s.setup([chown("x", REGULAR, REGULAR), SetUser(caller)])?;
                s.test(Chown { target: nofollow("x"), uid, gid })
            });
        }
    }
    cases.rule = "an executable loses its set-id bits, and no others, when its owner changes or \
        another user writes to it: chown(2), chmod(2)";
    let actions: [(&str, TestUser, CallBuilder); 10] = [
        ("chown-by-root", Invoker, |_| vec![chown("x", MEMBER, SHARED_GID)]),
        ("chgrp-by-owner", Regular, |_| {
            vec![Chown { target: path("x"), uid: None, gid: Some(SHARED_GID) }]
        }),
        ("write-by-other", Stranger, |s| vec![open(F0, "x", O_WRONLY), s.write(F0, 1)]),
        ("append-by-other", Stranger, |s| vec![open(F0, "x", O_RDWR | O_APPEND), s.write(F0, 1)]),
        ("write-by-owner", Regular, |s| vec![open(F0, "x", O_WRONLY), s.write(F0, 1)]),
        ("truncate-by-other", Stranger, |_| vec![Truncate { target: path("x"), size: 1 }]),
        ("open-trunc-by-other", Stranger, |_| vec![open(F0, "x", O_WRONLY | O_TRUNC)]),
        ("punch-by-other", Stranger, |_| vec![open(F0, "x", O_WRONLY), allocate(F0, PUNCH, 0, 5)]),
        ("copy-by-other", Stranger, |_| vec![open(F0, "x", O_RDWR), copy(F0, 0, F0, 5, 5)]),
        ("rename-by-owner", Regular, |_| vec![rename("x", "y")]),
    ];
    for mode in [0o4777, 0o2777, 0o6777, 0o6666] {
        for (id, caller, calls) in actions {
            cases.add(format!("setid/{mode:04o}-{id}"), move |s| {
                s.need(Feature::Owners)?;
                s.create_file("x", 10)?;
                s.setup([chown("x", REGULAR, REGULAR), chmod("x", mode), SetUser(caller)])?;
                s.test_all(calls(s))
            });
        }
    }
    cases.rule = "fchmod and fchown have the same effect as chmod and chown";
    for kind in [File, Dir] {
        let calls = [
            ("fchmod", Chmod { target: Fd(F0), mode: 0o710 }),
            ("fchown", Chown { target: Fd(F0), uid: Some(REGULAR), gid: Some(SHARED_GID) }),
        ];
        for (verb, call) in calls {
            cases.add(format!("{verb}/{}", kind.name()), move |s| {
                s.create("x", kind)?;
                s.test_all([open(F0, "x", O_RDONLY), call.clone()])
            });
        }
    }
    cases.rule = "statx(2) with AT_STATX_FORCE_SYNC returns the same attributes as stat";
    for fixture in FileFixture::all() {
        cases.add(format!("statx/{}", fixture.name()), move |s| {
            s.create_fixture("x", fixture)?;
            s.test(FsCall::Statx("x".to_owned()))
        });
    }
}
