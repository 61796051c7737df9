//! Cases for extended attributes and access control lists.

use super::create::create_calls;
use super::helpers::*;
use crate::call::{ACCESS_ACL, DEFAULT_ACL};

/// Sets the attribute `name` of `file`.
fn set(s: &CaseSession<'_>, file: &FileRef, name: &str, len: u64, flags: i32) -> FsCall {
    s.set_xattr(file.clone(), name, len, flags)
}

/// Builds calls on a file that has the attribute `user.a`, of 20 bytes.
type XattrAction = fn(&CaseSession<'_>, &FileRef) -> Vec<FsCall>;

const ACTIONS: [(&str, XattrAction); 16] = [
    ("create-new", |s, file| vec![set(s, file, "user.b", 9, XATTR_CREATE)]),
    ("create-existing", |s, file| vec![set(s, file, "user.a", 9, XATTR_CREATE)]),
    ("replace-existing", |s, file| vec![set(s, file, "user.a", 20, XATTR_REPLACE)]),
    ("replace-absent", |s, file| vec![set(s, file, "user.b", 9, XATTR_REPLACE)]),
    ("overwrite-shorter", |s, file| vec![set(s, file, "user.a", 3, 0)]),
    ("overwrite-longer", |s, file| vec![set(s, file, "user.a", 150, 0)]),
    ("empty-value", |s, file| vec![set(s, file, "user.b", 0, 0), set(s, file, "user.a", 0, 0)]),
    ("get-absent", |_, file| vec![get_xattr(file, "user.b", 100)]),
    ("get-size", |_, file| vec![get_xattr(file, "user.a", 0)]),
    ("get-into-too-little", |_, file| vec![get_xattr(file, "user.a", 19)]),
    ("get-into-just-enough", |_, file| vec![get_xattr(file, "user.a", 20)]),
    ("list-size", |_, file| vec![ListXattr { target: file.clone(), buf_len: 0 }]),
    ("list-into-too-little", |_, file| vec![ListXattr { target: file.clone(), buf_len: 6 }]),
    ("remove", |s, file| {
        let (remove, get) = (remove_xattr(file, "user.a"), get_xattr(file, "user.a", 100));
        vec![set(s, file, "user.b", 9, 0), remove, get, set(s, file, "user.a", 5, XATTR_CREATE)]
    }),
    ("remove-absent", |_, file| vec![remove_xattr(file, "user.b")]),
    ("names-that-are-prefixes", |s, file| {
        let lengths = [("user.aa", 5), ("user.A", 6), ("user.a.b", 7)];
        let sets = lengths.map(|(name, len)| set(s, file, name, len, 0));
        sets.into_iter().chain([remove_xattr(file, "user.aa")]).collect()
    }),
];

pub(super) fn add(cases: &mut CaseList) {
    cases.rule =
        "extended attributes can be created, replaced, read, listed and removed: setxattr(2)";
    let places = [("file", File, path("x")), ("dir", Dir, path("x")), ("descriptor", File, Fd(F0))];
    for (place, kind, target) in places {
        for (action, calls) in ACTIONS {
            let target = target.clone();
            cases.add(format!("xattr/{action}-on-{place}"), move |s| {
                s.create("x", kind)?;
                s.setup([open(F0, "x", O_RDONLY), set(s, &target, "user.a", 20, 0)])?;
                s.test_all(calls(s, &target))
            });
        }
    }
    cases.rule = "an extended attribute is either stored in full, or rejected with its old value \
        intact: setxattr(2)";
    for len in [255, 256, 1000, 4000, 5000, 65_536, 65_537] {
        cases.add(format!("xattr/value-of-{len}-bytes"), move |s| {
            s.create_file("f", 10)?;
            let lengths = [("user.a", 20), ("user.a", len), ("user.b", 9)];
            s.test_all(lengths.map(|(name, len)| s.set_xattr(path("f"), name, len, 0)))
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
        let list = ListXattr { target: path("d/x"), buf_len: 1000 };
        s.test_all([list, get_xattr(&path("d/x"), "user.a", 100)])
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
                let file = path("f");
                s.setup([set(s, &file, "user.a", 20, 0)])?;
                s.chmod_and_set_user("f", mode, caller)?;
                let (get, remove) =
                    (get_xattr(&file, "user.a", 100), remove_xattr(&file, "user.a"));
                s.test_all([get, set(s, &file, "user.a", 20, 0), remove])
            });
        }
    }
    for kind in FileKind::ALL {
        cases.add(format!("xattr/trusted-on-{}", kind.name()), move |s| {
            s.create("x", kind)?;
            let file = nofollow("x");
            let [first, second] = [(); 2].map(|()| set(s, &file, "trusted.a", 20, 0));
            let get = get_xattr(&file, "trusted.a", 100);
            let list = ListXattr { target: file, buf_len: 1000 };
            s.test_all([first, SetUser(Regular), get, list, second])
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
