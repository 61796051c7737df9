//! Extended attributes and access control lists.

use libc::{O_RDONLY, O_WRONLY, XATTR_CREATE, XATTR_REPLACE};

use super::Catalogue;
use super::create::creators;
use super::kit::*;
use crate::call::{ACCESS_ACL, Acl, Call, DEFAULT_ACL, Kind, Target, Value};
use crate::identity::Who;

fn get(target: &Target, name: &str, room: usize) -> Call {
    Call::GetXattr { target: target.clone(), name: name.to_owned(), room }
}

fn remove(target: &Target, name: &str) -> Call {
    Call::RemoveXattr { target: target.clone(), name: name.to_owned() }
}

fn set_acl(file: &str, name: &str, acl: Acl) -> Call {
    Call::SetXattr { target: path(file), name: name.to_owned(), value: Value::Acl(acl), flags: 0 }
}

pub(super) fn add(cases: &mut Catalogue) {
    cases.rule =
        "an attribute is made, replaced, read, listed and removed as setxattr(2) and its kin say";
    let places = [
        ("file", Kind::File, path("x")),
        ("dir", Kind::Dir, path("x")),
        ("descriptor", Kind::File, Target::Fd(F0)),
    ];
    let acts = [
        "create-new",
        "create-existing",
        "replace-existing",
        "replace-absent",
        "overwrite-shorter",
        "overwrite-longer",
        "empty-value",
        "get-absent",
        "get-size",
        "get-into-too-little",
        "get-into-just-enough",
        "list-size",
        "list-into-too-little",
        "remove",
        "remove-absent",
        "names-that-are-prefixes",
    ];
    for ((place, kind, target), act) in
        places.iter().flat_map(|place| acts.map(|act| (place.clone(), act)))
    {
        cases.add(format!("xattr/{act}-on-{place}"), move |s| {
            s.make_one("x", kind)?;
            let first = s.set_xattr(target.clone(), "user.a", 20, 0);
            s.all([open(F0, "x", O_RDONLY), first])?;
            let mut set =
                |name: &str, len: u64, flags: i32| s.set_xattr(target.clone(), name, len, flags);
            let calls = match act {
                "create-new" => vec![set("user.b", 9, XATTR_CREATE)],
                "create-existing" => vec![set("user.a", 9, XATTR_CREATE)],
                "replace-existing" => vec![set("user.a", 20, XATTR_REPLACE)],
                "replace-absent" => vec![set("user.b", 9, XATTR_REPLACE)],
                "overwrite-shorter" => vec![set("user.a", 3, 0)],
                "overwrite-longer" => vec![set("user.a", 150, 0)],
                "empty-value" => vec![set("user.b", 0, 0), set("user.a", 0, 0)],
                "get-absent" => vec![get(&target, "user.b", 100)],
                "get-size" => vec![get(&target, "user.a", 0)],
                "get-into-too-little" => vec![get(&target, "user.a", 19)],
                "get-into-just-enough" => vec![get(&target, "user.a", 20)],
                "list-size" => vec![Call::ListXattr { target: target.clone(), room: 0 }],
                "list-into-too-little" => vec![Call::ListXattr { target: target.clone(), room: 6 }],
                "remove" => vec![
                    set("user.b", 9, 0),
                    remove(&target, "user.a"),
                    get(&target, "user.a", 100),
                    set("user.a", 5, XATTR_CREATE),
                ],
                "remove-absent" => vec![remove(&target, "user.b")],
                _ => vec![
                    set("user.aa", 5, 0),
                    set("user.A", 6, 0),
                    set("user.a.b", 7, 0),
                    remove(&target, "user.aa"),
                ],
            };
            s.tests(calls)
        });
    }
    cases.rule = "an attribute is stored whole, or is refused and the old one stays: setxattr(2)";
    for len in [255, 256, 1000, 4000, 5000, 65_536, 65_537] {
        cases.add(format!("xattr/value-of-{len}-bytes"), move |s| {
            s.file("f", 10)?;
            let calls = [
                s.set_xattr(path("f"), "user.a", 20, 0),
                s.set_xattr(path("f"), "user.a", len, 0),
                s.set_xattr(path("f"), "user.b", 9, 0),
            ];
            s.tests(calls)
        });
    }
    for len in [100, 255, 256] {
        cases.add(format!("xattr/name-of-{len}-bytes"), move |s| {
            let call = s
                .file("f", 10)
                .map(|()| s.set_xattr(path("f"), &format!("user.{}", "n".repeat(len - 5)), 9, 0))?;
            s.test(call)
        });
    }
    cases.add("xattr/none-on-a-new-file", |s| {
        s.dir("d", 0o755).and_then(|()| s.file("d/x", 10))?;
        let sets = ["d", "d/x"].map(|name| s.set_xattr(path(name), "user.a", 9, 0));
        s.all(sets.into_iter().chain([Call::Unlink("d/x".to_owned())]))
            .and_then(|()| s.file("d/x", 10))?;
        s.tests([
            Call::ListXattr { target: path("d/x"), room: 1000 },
            get(&path("d/x"), "user.a", 100),
        ])
    });
    cases.add("xattr/many", |s| {
        s.file("f", 10)?;
        let sets: Vec<Call> = (0..16)
            .map(|number| s.set_xattr(path("f"), &format!("user.{number}"), 10 + 7 * number, 0))
            .collect();
        s.tests(
            sets.into_iter().chain(
                (0..16).step_by(3).map(|number| remove(&path("f"), &format!("user.{number}"))),
            ),
        )
    });
    cases.rule = "user attributes follow the file's permissions, and trusted ones are root's alone: xattr(7)";
    for ((class, who), mode) in
        CLASSES.into_iter().flat_map(|class| [0o444, 0o222].map(|mode| (class, mode)))
    {
        cases.add(format!("xattr/as-{class}-with-{mode:04o}"), move |s| {
            s.be(Who::User).and_then(|()| s.file("f", 10))?;
            let [first, second] = [(); 2].map(|()| s.set_xattr(path("f"), "user.a", 20, 0));
            s.all([first]).and_then(|()| s.face("f", mode, who))?;
            s.tests([get(&path("f"), "user.a", 100), second, remove(&path("f"), "user.a")])
        });
    }
    for kind in Kind::ALL {
        cases.add(format!("xattr/trusted-on-{}", kind.name()), move |s| {
            s.make_one("x", kind)?;
            let [first, second] = [(); 2].map(|()| s.set_xattr(itself("x"), "trusted.a", 20, 0));
            s.tests([
                first,
                Call::As(Who::User),
                get(&itself("x"), "trusted.a", 100),
                Call::ListXattr { target: itself("x"), room: 1000 },
                second,
            ])
        });
    }
    acls(cases);
}

fn acls(cases: &mut Catalogue) {
    cases.rule =
        "a named user or group has its entry's permissions, as far as the mask allows: acl(5)";
    let lists = [
        ("granting", [6, 6, 0, 6, 6, 0]),
        ("denying", [6, 0, 6, 0, 6, 6]),
        ("masked", [6, 6, 6, 6, 4, 6]),
    ];
    for ((id, acl), (class, who)) in lists
        .into_iter()
        .flat_map(|list| [(list, ("user", Who::Friend)), (list, ("group", Who::Stranger))])
    {
        cases.add(format!("acl/{id}-a-named-{class}"), move |s| {
            s.file("f", 10).and_then(|()| s.all([set_acl("f", ACCESS_ACL, acl), Call::As(who)]))?;
            s.tests([open(F0, "f", O_RDONLY), open(F1, "f", O_WRONLY)])
        });
    }
    cases.rule = "the mode shows a list's owner, mask and others, and chmod changes those: acl(5)";
    for kind in [Kind::File, Kind::Dir, Kind::Fifo] {
        cases.add(format!("acl/mode-of-{}", kind.name()), move |s| {
            s.make_one("x", kind)?;
            s.tests([
                set_acl("x", ACCESS_ACL, [7, 6, 4, 2, 6, 1]),
                chmod("x", 0o754),
                set_acl("x", DEFAULT_ACL, [7, 6, 4, 2, 6, 1]),
                remove(&path("x"), ACCESS_ACL),
            ])
        });
    }
    cases.add("acl/set-on-a-setgid-program-by-a-non-member", |s| {
        s.file("f", 10)?;
        s.all([chown("f", Who::USER, Who::STRANGER), chmod("f", 0o2755), Call::As(Who::User)])?;
        s.test(set_acl("f", ACCESS_ACL, [7, 7, 5, 5, 7, 5]))
    });
    cases.add("acl/set-by-non-owner", |s| {
        s.file("f", 10)
            .and_then(|()| s.tests([Call::As(Who::Friend), set_acl("f", ACCESS_ACL, [6; 6])]))
    });
    cases.rule = "a new file takes its directory's default list, narrowed by its mode and not by the umask: acl(5)";
    for ((name, create), mode) in creators()
        .filter(|(name, _)| *name != "bind")
        .flat_map(|creator| [(creator, 0o777), (creator, 0o640)])
    {
        cases.add(format!("acl/inherited-by-{name}-{mode:04o}"), move |s| {
            s.dir("d", 0o777).and_then(|()| {
                s.all([set_acl("d", DEFAULT_ACL, [7, 6, 5, 4, 7, 5]), Call::Umask(0o077)])
            })?;
            s.test(create("d/new", mode))
        });
    }
}
