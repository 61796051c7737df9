//! Modes, owners and set-id bits.

use libc::{O_APPEND, O_RDONLY, O_RDWR, O_WRONLY};

use super::Catalogue;
use super::kit::*;
use crate::call::{Call, Kind, Target};
use crate::feature::Feature;
use crate::identity::Who;

pub(super) fn add(cases: &mut Catalogue) {
    let kinds = || Kind::ALL.into_iter().filter(|&kind| kind != Kind::Symlink);
    for kind in kinds() {
        cases.rule = "chmod(2) sets all twelve bits, and nothing else";
        for mode in [0, 0o111, 0o246, 0o777, 0o1755, 0o2755, 0o4755, 0o7777] {
            cases.add(format!("chmod/{}-to-{mode:04o}", kind.name()), move |s| {
                s.make_one("x", kind).and_then(|()| s.test(chmod("x", mode)))
            });
        }
        cases.rule = "only its owner changes a file's mode, and sets its set-group-ID bit only if they are in its group: chmod(2)";
        for (id, owner, group) in [
            ("owner-in-group", Who::USER, Who::TEAM),
            ("owner-not-in-group", Who::USER, Who::STRANGER),
            ("non-owner", Who::FRIEND, Who::TEAM),
        ] {
            cases.add(format!("chmod/{}-by-{id}", kind.name()), move |s| {
                s.need(Feature::Owners).and_then(|()| s.make_one("x", kind))?;
                s.all([chown("x", owner, group), Call::As(Who::User)])?;
                s.tests([chmod("x", 0o2755), chmod("x", 0o1644)])
            });
        }
    }
    cases.rule =
        "only root gives a file away, and its owner may give it any of their own groups: chown(2)";
    let changes = [
        ("both-by-root", Who::Me, Some(Who::FRIEND), Some(Who::STRANGER)),
        ("user-by-root", Who::Me, Some(Who::FRIEND), None),
        ("group-by-root", Who::Me, None, Some(Who::TEAM)),
        ("nothing-by-root", Who::Me, None, None),
        ("back-to-root", Who::Me, Some(0), Some(0)),
        ("ids-past-16-bits", Who::Me, Some(1 << 16 | Who::FRIEND), Some(1 << 17 | Who::TEAM)),
        ("own-group-by-owner", Who::User, None, Some(Who::TEAM)),
        ("same-user-by-owner", Who::User, Some(Who::USER), Some(Who::TEAM)),
        ("foreign-group-by-owner", Who::User, None, Some(Who::STRANGER)),
        ("user-by-owner", Who::User, Some(Who::FRIEND), None),
        ("group-by-non-owner", Who::Friend, None, Some(Who::TEAM)),
        ("user-by-non-owner", Who::Friend, Some(Who::FRIEND), None),
        ("nothing-by-non-owner", Who::Friend, None, None),
    ];
    for (kind, (id, who, uid, gid)) in
        Kind::ALL.into_iter().flat_map(|kind| changes.map(|change| (kind, change)))
    {
        cases.add(format!("chown/{}-{id}", kind.name()), move |s| {
            s.need(Feature::Owners).and_then(|()| s.make_one("x", kind))?;
            s.all([chown("x", Who::USER, Who::USER), Call::As(who)])?;
            s.test(Call::Chown { target: itself("x"), uid, gid })
        });
    }
    cases.rule = "a program loses its set-id bits when it changes hands or someone else writes it, and keeps its other bits: chown(2), chmod(2)";
    let acts: [(&str, Who, Script); 10] = [
        ("chown-by-root", Who::Me, |_| vec![chown("x", Who::FRIEND, Who::TEAM)]),
        ("chgrp-by-owner", Who::User, |_| {
            vec![Call::Chown { target: path("x"), uid: None, gid: Some(Who::TEAM) }]
        }),
        ("write-by-other", Who::Stranger, |s| vec![open(F0, "x", O_WRONLY), s.write(F0, 1)]),
        ("append-by-other", Who::Stranger, |s| {
            vec![open(F0, "x", O_RDWR | O_APPEND), s.write(F0, 1)]
        }),
        ("write-by-owner", Who::User, |s| vec![open(F0, "x", O_WRONLY), s.write(F0, 1)]),
        ("truncate-by-other", Who::Stranger, |_| {
            vec![Call::Truncate { target: path("x"), size: 1 }]
        }),
        ("open-trunc-by-other", Who::Stranger, |_| vec![open(F0, "x", O_WRONLY | libc::O_TRUNC)]),
        ("punch-by-other", Who::Stranger, |_| {
            vec![open(F0, "x", O_WRONLY), allocate(F0, super::space::PUNCH, 0, 5)]
        }),
        ("copy-by-other", Who::Stranger, |_| {
            vec![
                open(F0, "x", O_RDWR),
                Call::Copy { from: F0, from_at: 0, to: F0, to_at: 5, len: 5 },
            ]
        }),
        ("rename-by-owner", Who::User, |_| vec![rename("x", "y")]),
    ];
    for (mode, (id, who, calls)) in
        [0o4777, 0o2777, 0o6777, 0o6666].into_iter().flat_map(|mode| acts.map(|act| (mode, act)))
    {
        cases.add(format!("setid/{mode:04o}-{id}"), move |s| {
            s.need(Feature::Owners).and_then(|()| s.file("x", 10))?;
            s.all([chown("x", Who::USER, Who::USER), chmod("x", mode), Call::As(who)])?;
            let calls = calls(s);
            s.tests(calls)
        });
    }
    cases.rule = "a call on a descriptor does what the call on a path does";
    for kind in [Kind::File, Kind::Dir] {
        let calls = [
            ("fchmod", Call::Chmod { target: Target::Fd(F0), mode: 0o710 }),
            (
                "fchown",
                Call::Chown { target: Target::Fd(F0), uid: Some(Who::USER), gid: Some(Who::TEAM) },
            ),
        ];
        for (verb, call) in calls {
            cases.add(format!("{verb}/{}", kind.name()), move |s| {
                s.make_one("x", kind)
                    .and_then(|()| s.tests([open(F0, "x", O_RDONLY), call.clone()]))
            });
        }
    }
    cases.rule = "statx(2) says what stat does, even when it is made to ask afresh";
    for shape in Shape::all() {
        cases.add(format!("statx/{}", shape.name()), move |s| {
            s.shape("x", shape).and_then(|()| s.test(Call::Statx("x".to_owned())))
        });
    }
}
