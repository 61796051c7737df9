//! Cases for extended attributes and access control lists.

use libc::{O_RDONLY, O_WRONLY, XATTR_CREATE, XATTR_REPLACE};

use super::CaseList;
use super::create::create_calls;
use super::helpers::*;
use crate::call::{ACCESS_ACL, Acl, DEFAULT_ACL, FileKind, FileRef, FsCall, XattrValue};
use crate::identity::TestUser;

fn get(target: &FileRef, name: &str, buf_len: usize) -> FsCall {
    FsCall::GetXattr { target: target.clone(), name: name.to_owned(), buf_len }
}

fn remove(target: &FileRef, name: &str) -> FsCall {
    FsCall::RemoveXattr { target: target.clone(), name: name.to_owned() }
}

fn set_acl(file: &str, name: &str, acl: Acl) -> FsCall {
    FsCall::SetXattr {
        target: path(file),
        name: name.to_owned(),
        value: XattrValue::Acl(acl),
        flags: 0,
    }
}

pub(super) fn add(cases: &mut CaseList) {
    cases.rule =
        "extended attributes can be created, replaced, read, listed and removed: setxattr(2)";
    let places = [
        ("file", FileKind::File, path("x")),
        ("dir", FileKind::Dir, path("x")),
        ("descriptor", FileKind::File, FileRef::Fd(F0)),
    ];
    let actions = [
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
    for ((place, kind, target), action) in
        places.iter().flat_map(|place| actions.map(|action| (place.clone(), action)))
    {
        cases.add(format!("xattr/{action}-on-{place}"), move |s| {
            s.create("x", kind)?;
            let first = s.set_xattr(target.clone(), "user.a", 20, 0);
            s.setup([open(F0, "x", O_RDONLY), first])?;
            let mut set =
                |name: &str, len: u64, flags: i32| s.set_xattr(target.clone(), name, len, flags);
            let calls = match action {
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
                "list-size" => vec![FsCall::ListXattr { target: target.clone(), buf_len: 0 }],
                "list-into-too-little" => {
                    vec![FsCall::ListXattr { target: target.clone(), buf_len: 6 }]
                }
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
            s.test_all(calls)
        });
    }
    cases.rule = "an extended attribute is either stored in full, or rejected with its old value \
        intact: setxattr(2)";
    for len in [255, 256, 1000, 4000, 5000, 65_536, 65_537] {
        cases.add(format!("xattr/value-of-{len}-bytes"), move |s| {
            s.create_file("f", 10)?;
            let calls = [
                s.set_xattr(path("f"), "user.a", 20, 0),
                s.set_xattr(path("f"), "user.a", len, 0),
                s.set_xattr(path("f"), "user.b", 9, 0),
            ];
            s.test_all(calls)
        });
    }
    for len in [100, 255, 256] {
        cases.add(format!("xattr/name-of-{len}-bytes"), move |s| {
            let call = s
                .create_file("f", 10)
                .map(|()| s.set_xattr(path("f"), &format!("user.{}", "n".repeat(len - 5)), 9, 0))?;
            s.test(call)
        });
    }
    cases.add("xattr/none-on-a-new-file", |s| {
        s.create_dir("d", 0o755).and_then(|()| s.create_file("d/x", 10))?;
        let sets = ["d", "d/x"].map(|name| s.set_xattr(path(name), "user.a", 9, 0));
        s.setup(sets.into_iter().chain([FsCall::Unlink("d/x".to_owned())]))
            .and_then(|()| s.create_file("d/x", 10))?;
        s.test_all([
            FsCall::ListXattr { target: path("d/x"), buf_len: 1000 },
            get(&path("d/x"), "user.a", 100),
        ])
    });
    cases.add("xattr/many", |s| {
        s.create_file("f", 10)?;
        let sets: Vec<FsCall> = (0..16)
            .map(|number| s.set_xattr(path("f"), &format!("user.{number}"), 10 + 7 * number, 0))
            .collect();
        s.test_all(
            sets.into_iter().chain(
                (0..16).step_by(3).map(|number| remove(&path("f"), &format!("user.{number}"))),
            ),
        )
    });
    cases.rule = "user.* attributes follow the file's permissions, and only root can access \
        trusted.* attributes: xattr(7)";
    for ((class, caller), mode) in
        PERMISSION_CLASSES.into_iter().flat_map(|class| [0o444, 0o222].map(|mode| (class, mode)))
    {
        cases.add(format!("xattr/as-{class}-with-{mode:04o}"), move |s| {
            s.set_user(TestUser::Regular).and_then(|()| s.create_file("f", 10))?;
            let [first, second] = [(); 2].map(|()| s.set_xattr(path("f"), "user.a", 20, 0));
            s.setup([first]).and_then(|()| s.chmod_and_set_user("f", mode, caller))?;
            s.test_all([get(&path("f"), "user.a", 100), second, remove(&path("f"), "user.a")])
        });
    }
    for kind in FileKind::ALL {
        cases.add(format!("xattr/trusted-on-{}", kind.name()), move |s| {
            s.create("x", kind)?;
            let [first, second] = [(); 2].map(|()| s.set_xattr(nofollow("x"), "trusted.a", 20, 0));
            s.test_all([
                first,
                FsCall::SetUser(TestUser::Regular),
                get(&nofollow("x"), "trusted.a", 100),
                FsCall::ListXattr { target: nofollow("x"), buf_len: 1000 },
                second,
            ])
        });
    }
    add_acls(cases);
}

fn add_acls(cases: &mut CaseList) {
    cases.rule = "a user or group named in an ACL gets the permissions of its entry, limited by the mask: \
         acl(5)";
    let lists = [
        ("granting", [6, 6, 0, 6, 6, 0]),
        ("denying", [6, 0, 6, 0, 6, 6]),
        ("masked", [6, 6, 6, 6, 4, 6]),
    ];
    for ((id, acl), (class, caller)) in lists.into_iter().flat_map(|list| {
        [(list, ("user", TestUser::Member)), (list, ("group", TestUser::Stranger))]
    }) {
        cases.add(format!("acl/{id}-a-named-{class}"), move |s| {
            s.create_file("f", 10)
                .and_then(|()| s.setup([set_acl("f", ACCESS_ACL, acl), FsCall::SetUser(caller)]))?;
            s.test_all([open(F0, "f", O_RDONLY), open(F1, "f", O_WRONLY)])
        });
    }
    cases.rule = "the mode bits mirror an ACL's owner, mask and other entries, and chmod updates \
        those entries: acl(5)";
    for kind in [FileKind::File, FileKind::Dir, FileKind::Fifo] {
        cases.add(format!("acl/mode-of-{}", kind.name()), move |s| {
            s.create("x", kind)?;
            s.test_all([
                set_acl("x", ACCESS_ACL, [7, 6, 4, 2, 6, 1]),
                chmod("x", 0o754),
                set_acl("x", DEFAULT_ACL, [7, 6, 4, 2, 6, 1]),
                remove(&path("x"), ACCESS_ACL),
            ])
        });
    }
    cases.add("acl/set-on-a-setgid-program-by-a-non-member", |s| {
        s.create_file("f", 10)?;
        s.setup([
            chown("f", TestUser::REGULAR, TestUser::STRANGER),
            chmod("f", 0o2755),
            FsCall::SetUser(TestUser::Regular),
        ])?;
        s.test(set_acl("f", ACCESS_ACL, [7, 7, 5, 5, 7, 5]))
    });
    cases.add("acl/set-by-non-owner", |s| {
        s.create_file("f", 10).and_then(|()| {
            s.test_all([FsCall::SetUser(TestUser::Member), set_acl("f", ACCESS_ACL, [6; 6])])
        })
    });
    cases.rule = "a new file inherits its directory's default ACL, limited by the requested mode \
        and not by the umask: acl(5)";
    for ((name, create), mode) in create_calls()
        .filter(|(name, _)| *name != "bind")
        .flat_map(|creator| [(creator, 0o777), (creator, 0o640)])
    {
        cases.add(format!("acl/inherited-by-{name}-{mode:04o}"), move |s| {
            s.create_dir("d", 0o777).and_then(|()| {
                s.setup([set_acl("d", DEFAULT_ACL, [7, 6, 5, 4, 7, 5]), FsCall::Umask(0o077)])
            })?;
            s.test(create("d/new", mode))
        });
    }
}
