//! Cases for modes, owners and set-id bits.

use libc::{O_APPEND, O_RDONLY, O_RDWR, O_WRONLY};

use super::CaseList;
use super::helpers::*;
use crate::call::{FileKind, FileRef, FsCall};
use crate::feature::Feature;
use crate::identity::TestUser;

pub(super) fn add(cases: &mut CaseList) {
    let kinds = || FileKind::ALL.into_iter().filter(|&kind| kind != FileKind::Symlink);
    for kind in kinds() {
        cases.rule = "chmod(2) sets all twelve mode bits and changes nothing else";
        for mode in [0, 0o111, 0o246, 0o777, 0o1755, 0o2755, 0o4755, 0o7777] {
            cases.add(format!("chmod/{}-to-{mode:04o}", kind.name()), move |s| {
                s.create("x", kind).and_then(|()| s.test(chmod("x", mode)))
            });
        }
        cases.rule = "only the owner may change a file's mode, and may set the set-group-ID bit \
            only as a member of the file's group: chmod(2)";
        for (id, owner, group) in [
            ("owner-in-group", TestUser::REGULAR, TestUser::SHARED_GID),
            ("owner-not-in-group", TestUser::REGULAR, TestUser::STRANGER),
            ("non-owner", TestUser::MEMBER, TestUser::SHARED_GID),
        ] {
            cases.add(format!("chmod/{}-by-{id}", kind.name()), move |s| {
                s.need(Feature::Owners).and_then(|()| s.create("x", kind))?;
                s.setup([chown("x", owner, group), FsCall::SetUser(TestUser::Regular)])?;
                s.test_all([chmod("x", 0o2755), chmod("x", 0o1644)])
            });
        }
    }
    cases.rule = "only root may change a file's owner, and the owner may change its group to any group \
         that they belong to: chown(2)";
    let changes = [
        ("both-by-root", TestUser::Invoker, Some(TestUser::MEMBER), Some(TestUser::STRANGER)),
        ("user-by-root", TestUser::Invoker, Some(TestUser::MEMBER), None),
        ("group-by-root", TestUser::Invoker, None, Some(TestUser::SHARED_GID)),
        ("nothing-by-root", TestUser::Invoker, None, None),
        ("back-to-root", TestUser::Invoker, Some(0), Some(0)),
        (
            "ids-past-16-bits",
            TestUser::Invoker,
            Some(1 << 16 | TestUser::MEMBER),
            Some(1 << 17 | TestUser::SHARED_GID),
        ),
        ("own-group-by-owner", TestUser::Regular, None, Some(TestUser::SHARED_GID)),
        (
            "same-user-by-owner",
            TestUser::Regular,
            Some(TestUser::REGULAR),
            Some(TestUser::SHARED_GID),
        ),
        ("foreign-group-by-owner", TestUser::Regular, None, Some(TestUser::STRANGER)),
        ("user-by-owner", TestUser::Regular, Some(TestUser::MEMBER), None),
        ("group-by-non-owner", TestUser::Member, None, Some(TestUser::SHARED_GID)),
        ("user-by-non-owner", TestUser::Member, Some(TestUser::MEMBER), None),
        ("nothing-by-non-owner", TestUser::Member, None, None),
    ];
    for (kind, (id, caller, uid, gid)) in
        FileKind::ALL.into_iter().flat_map(|kind| changes.map(|change| (kind, change)))
    {
        cases.add(format!("chown/{}-{id}", kind.name()), move |s| {
            s.need(Feature::Owners).and_then(|()| s.create("x", kind))?;
            s.setup([chown("x", TestUser::REGULAR, TestUser::REGULAR), FsCall::SetUser(caller)])?;
            s.test(FsCall::Chown { target: nofollow("x"), uid, gid })
        });
    }
    cases.rule = "an executable loses its set-id bits, and no others, when its owner changes or \
        another user writes to it: chown(2), chmod(2)";
    let actions: [(&str, TestUser, CallBuilder); 10] = [
        ("chown-by-root", TestUser::Invoker, |_| {
            vec![chown("x", TestUser::MEMBER, TestUser::SHARED_GID)]
        }),
        ("chgrp-by-owner", TestUser::Regular, |_| {
            vec![FsCall::Chown { target: path("x"), uid: None, gid: Some(TestUser::SHARED_GID) }]
        }),
        ("write-by-other", TestUser::Stranger, |s| vec![open(F0, "x", O_WRONLY), s.write(F0, 1)]),
        ("append-by-other", TestUser::Stranger, |s| {
            vec![open(F0, "x", O_RDWR | O_APPEND), s.write(F0, 1)]
        }),
        ("write-by-owner", TestUser::Regular, |s| vec![open(F0, "x", O_WRONLY), s.write(F0, 1)]),
        ("truncate-by-other", TestUser::Stranger, |_| {
            vec![FsCall::Truncate { target: path("x"), size: 1 }]
        }),
        ("open-trunc-by-other", TestUser::Stranger, |_| {
            vec![open(F0, "x", O_WRONLY | libc::O_TRUNC)]
        }),
        ("punch-by-other", TestUser::Stranger, |_| {
            vec![open(F0, "x", O_WRONLY), allocate(F0, super::fallocate::PUNCH, 0, 5)]
        }),
        ("copy-by-other", TestUser::Stranger, |_| {
            vec![
                open(F0, "x", O_RDWR),
                FsCall::Copy { from: F0, from_at: 0, to: F0, to_at: 5, len: 5 },
            ]
        }),
        ("rename-by-owner", TestUser::Regular, |_| vec![rename("x", "y")]),
    ];
    for (mode, (id, caller, calls)) in [0o4777, 0o2777, 0o6777, 0o6666]
        .into_iter()
        .flat_map(|mode| actions.map(|action| (mode, action)))
    {
        cases.add(format!("setid/{mode:04o}-{id}"), move |s| {
            s.need(Feature::Owners).and_then(|()| s.create_file("x", 10))?;
            s.setup([
                chown("x", TestUser::REGULAR, TestUser::REGULAR),
                chmod("x", mode),
                FsCall::SetUser(caller),
            ])?;
            let calls = calls(s);
            s.test_all(calls)
        });
    }
    cases.rule = "fchmod and fchown have the same effect as chmod and chown";
    for kind in [FileKind::File, FileKind::Dir] {
        let calls = [
            ("fchmod", FsCall::Chmod { target: FileRef::Fd(F0), mode: 0o710 }),
            (
                "fchown",
                FsCall::Chown {
                    target: FileRef::Fd(F0),
                    uid: Some(TestUser::REGULAR),
                    gid: Some(TestUser::SHARED_GID),
                },
            ),
        ];
        for (verb, call) in calls {
            cases.add(format!("{verb}/{}", kind.name()), move |s| {
                s.create("x", kind)
                    .and_then(|()| s.test_all([open(F0, "x", O_RDONLY), call.clone()]))
            });
        }
    }
    cases.rule = "statx(2) with AT_STATX_FORCE_SYNC returns the same attributes as stat";
    for shape in FileFixture::all() {
        cases.add(format!("statx/{}", shape.name()), move |s| {
            s.create_fixture("x", shape).and_then(|()| s.test(FsCall::Statx("x".to_owned())))
        });
    }
}
