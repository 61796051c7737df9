//! Cases for extended attributes and access control lists.

use super::create::create_calls;
use super::helpers::*;
use crate::call::{ACCESS_ACL, DEFAULT_ACL};

pub(super) fn add(cases: &mut CaseList) {
    cases.rule =
        "extended attributes can be created, replaced, read, listed and removed: setxattr(2)";
    let places = [("file", File, path("x")), ("dir", Dir, path("x")), ("descriptor", File, Fd(F0))];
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
    for (place, kind, target) in places {
        for action in actions {
            let target = target.clone();
            cases.add(format!("xattr/{action}-on-{place}"), move |s| {
                s.create("x", kind)?;
                let first = s.set_xattr(target.clone(), "user.a", 20, 0);
                s.setup([open(F0, "x", O_RDONLY), first])?;
                let set = |name: &str, len: u64, flags: i32| {
                    s.set_xattr(target.clone(), name, len, flags)
                };
                s.test_all(match action {
                    "create-new" => vec![set("user.b", 9, XATTR_CREATE)],
                    "create-existing" => vec![set("user.a", 9, XATTR_CREATE)],
                    "replace-existing" => vec![set("user.a", 20, XATTR_REPLACE)],
                    "replace-absent" => vec![set("user.b", 9, XATTR_REPLACE)],
                    "overwrite-shorter" => vec![set("user.a", 3, 0)],
                    "overwrite-longer" => vec![set("user.a", 150, 0)],
                    "empty-value" => vec![set("user.b", 0, 0), set("user.a", 0, 0)],
                    "get-absent" => vec![get_xattr(&target, "user.b", 100)],
                    "get-size" => vec![get_xattr(&target, "user.a", 0)],
                    "get-into-too-little" => vec![get_xattr(&target, "user.a", 19)],
                    "get-into-just-enough" => vec![get_xattr(&target, "user.a", 20)],
                    "list-size" => vec![FsCall::ListXattr { target: target.clone(), buf_len: 0 }],
                    "list-into-too-little" => {
                        vec![FsCall::ListXattr { target: target.clone(), buf_len: 6 }]
                    }
                    "remove" => vec![
                        set("user.b", 9, 0),
                        remove_xattr(&target, "user.a"),
                        get_xattr(&target, "user.a", 100),
                        set("user.a", 5, XATTR_CREATE),
                    ],
                    "remove-absent" => vec![remove_xattr(&target, "user.b")],
                    _ => vec![
                        set("user.aa", 5, 0),
                        set("user.A", 6, 0),
                        set("user.a.b", 7, 0),
                        remove_xattr(&target, "user.aa"),
                    ],
                })
            });
        }
    }
    cases.rule = "an extended attribute is either stored in full, or rejected with its old value \
        intact: setxattr(2)";
    for len in [255, 256, 1000, 4000, 5000, 65_536, 65_537] {
        cases.add(format!("xattr/value-of-{len}-bytes"), move |s| {
            s.create_file("f", 10)?;
            s.test_all([
                s.set_xattr(path("f"), "user.a", 20, 0),
                s.set_xattr(path("f"), "user.a", len, 0),
                s.set_xattr(path("f"), "user.b", 9, 0),
            ])
        });
    }
    for len in [100, 255, 256] {
        cases.add(format!("xattr/name-of-{len}-bytes"), move |s| {
            s.create_file("f", 10)?;
            s.test(s.set_xattr(path("f"), &format!("user.{}", "n".repeat(len - 5)), 9, 0))
        });
    }
    cases.add("xattr/none-on-a-new-file", |s| {
        s.create_dir("d", 0o755)?;
        s.create_file("d/x", 10)?;
        let sets = ["d", "d/x"].map(|name| s.set_xattr(path(name), "user.a", 9, 0));
        s.setup(sets.into_iter().chain([unlink("d/x")]))?;
        s.create_file("d/x", 10)?;
        s.test_all([
            FsCall::ListXattr { target: path("d/x"), buf_len: 1000 },
            get_xattr(&path("d/x"), "user.a", 100),
        ])
    });
    cases.add("xattr/many", |s| {
        s.create_file("f", 10)?;
        for number in 0..16 {
            s.test(s.set_xattr(path("f"), &format!("user.{number}"), 10 + 7 * number, 0))?;
        }
        s.test_all(
            (0..16).step_by(3).map(|number| remove_xattr(&path("f"), &format!("user.{number}"))),
        )
    });
    cases.rule = "user.* attributes follow the file's permissions, and only root can access \
        trusted.* attributes: xattr(7)";
    for (class, caller) in PERMISSION_CLASSES {
        for mode in [0o444, 0o222] {
            cases.add(format!("xattr/as-{class}-with-{mode:04o}"), move |s| {
                s.set_user(Regular)?;
                s.create_file("f", 10)?;
                let [first, second] = [(); 2].map(|()| s.set_xattr(path("f"), "user.a", 20, 0));
                s.setup([first])?;
                s.chmod_and_set_user("f", mode, caller)?;
                s.test_all([
                    get_xattr(&path("f"), "user.a", 100),
                    second,
                    remove_xattr(&path("f"), "user.a"),
                ])
            });
        }
    }
    for kind in FileKind::ALL {
        cases.add(format!("xattr/trusted-on-{}", kind.name()), move |s| {
            s.create("x", kind)?;
            let [first, second] = [(); 2].map(|()| s.set_xattr(nofollow("x"), "trusted.a", 20, 0));
            s.test_all([
                first,
                SetUser(Regular),
                get_xattr(&nofollow("x"), "trusted.a", 100),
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
    for (id, acl) in lists {
        for (class, caller) in [("user", Member), ("group", Stranger)] {
            cases.add(format!("acl/{id}-a-named-{class}"), move |s| {
                s.create_file("f", 10)?;
                s.setup([set_acl("f", ACCESS_ACL, acl), SetUser(caller)])?;
                s.test_all([open(F0, "f", O_RDONLY), open(F1, "f", O_WRONLY)])
            });
        }
    }
    cases.rule = "the mode bits mirror an ACL's owner, mask and other entries, and chmod updates \
        those entries: acl(5)";
    for kind in [File, Dir, Fifo] {
        cases.add(format!("acl/mode-of-{}", kind.name()), move |s| {
            s.create("x", kind)?;
            s.test_all([
                set_acl("x", ACCESS_ACL, [7, 6, 4, 2, 6, 1]),
                chmod("x", 0o754),
                set_acl("x", DEFAULT_ACL, [7, 6, 4, 2, 6, 1]),
                remove_xattr(&path("x"), ACCESS_ACL),
            ])
        });
    }
    cases.add("acl/set-on-a-setgid-program-by-a-non-member", |s| {
        s.create_file("f", 10)?;
        s.setup([chown("f", REGULAR, STRANGER), chmod("f", 0o2755), SetUser(Regular)])?;
        s.test(set_acl("f", ACCESS_ACL, [7, 7, 5, 5, 7, 5]))
    });
    cases.add("acl/set-by-non-owner", |s| {
        s.create_file("f", 10)?;
        s.test_all([SetUser(Member), set_acl("f", ACCESS_ACL, [6; 6])])
    });
    cases.rule = "a new file inherits its directory's default ACL, limited by the requested mode \
        and not by the umask: acl(5)";
    for (name, create) in create_calls().into_iter().filter(|(name, _)| *name != "bind") {
        for mode in [0o777, 0o640] {
            cases.add(format!("acl/inherited-by-{name}-{mode:04o}"), move |s| {
                s.create_dir("d", 0o777)?;
                s.setup([set_acl("d", DEFAULT_ACL, [7, 6, 5, 4, 7, 5]), Umask(0o077)])?;
                s.test(create("d/new", mode))
            });
        }
    }
}
