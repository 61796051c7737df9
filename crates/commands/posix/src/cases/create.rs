//! Cases that create files of every type, and verify their modes, owners and groups.

use super::helpers::*;

/// Builds a call that creates a file from a path and a mode.
type CreateFn = fn(&str, u32) -> FsCall;

/// Every call that creates a file, with the name that the call has in case ids.
pub(super) fn create_calls() -> [(&'static str, CreateFn); 9] {
    [
        ("open", |name, mode| create_call(name, File, mode)),
        ("mkdir", |name, mode| create_call(name, Dir, mode)),
        ("mkfifo", |name, mode| create_call(name, Fifo, mode)),
        ("mknod-file", |name, mode| FsCall::Mknod { path: name.to_owned(), kind: File, mode }),
        ("mknod-socket", |name, mode| create_call(name, Socket, mode)),
        ("mknod-char", |name, mode| create_call(name, Char, mode)),
        ("mknod-block", |name, mode| create_call(name, Block, mode)),
        ("bind", |name, _| Bind(name.to_owned())),
        ("symlink", |name, _| symlink("nowhere", name)),
    ]
}

pub(super) fn add(cases: &mut CaseList) {
    for (name, create) in create_calls() {
        cases.rule = "a new file has the requested mode, minus the bits in the umask: open(2), \
            mkdir(2), mknod(2)";
        let modes = [
            (0o755, 0),
            (0o777, 0),
            (0o151, 0),
            (0, 0),
            (0o777, 0o022),
            (0o151, 0o077),
            (0o345, 0o070),
            (0o345, 0o501),
            (0o1777, 0),
            (0o6755, 0o002),
        ];
        for (mode, mask) in modes {
            // A symlink has no mode, and `bind` takes none.
            if name == "symlink" || (name == "bind" && mask == 0 && mode != 0) {
                continue;
            }
            cases.add(format!("{name}/mode-{mode:04o}-umask-{mask:03o}"), move |s| {
                s.test_all([Umask(mask), create("new", mode)])
            });
        }
        cases.rule = "a new file is owned by its creator, and has the group of its creator or of \
            its directory: open(2), inode(7)";
        for (class, caller) in [("user", Regular), ("stranger", Stranger)] {
            cases.add(format!("{name}/by-{class}"), move |s| {
                s.set_user(caller)?;
                s.test(create("new", 0o644))
            });
        }
        cases.rule = "a new file in a set-group-ID directory inherits the group, and a new \
            subdirectory also inherits the bit: inode(7)";
        for (class, caller) in [("root", Invoker), ("member", Member), ("stranger", Stranger)] {
            cases.add(format!("{name}/in-setgid-dir-by-{class}"), move |s| {
                s.need(Feature::Owners)?;
                s.create_dir("d", 0o777)?;
                s.setup([chown("d", REGULAR, SHARED_GID), chmod("d", 0o2777), SetUser(caller)])?;
                s.test(create("d/new", if name == "open" { 0o2755 } else { 0o755 }))
            });
        }
        cases.rule =
            "a removed name can be reused, and the new file inherits nothing from the old file";
        for kind in [File, Dir, Symlink] {
            cases.add(format!("{name}/where-a-{}-was", kind.name()), move |s| {
                s.create("x", kind)?;
                s.setup([remove_call("x", kind)])?;
                s.test(create("x", 0o700))
            });
        }
    }
    cases.rule = "the descriptor that creates a file is usable whatever the file's mode: open(2)";
    for mode in [0, 0o444, 0o200] {
        cases.add(format!("open/use-new-file-of-mode-{mode:04o}"), move |s| {
            s.set_user(Regular)?;
            let create =
                FsCall::Open { fd: F0, path: "f".to_owned(), flags: O_RDWR | O_CREAT, mode };
            s.test_all([create, s.write(F0, 100), truncate(F0, 50), Evict(F0)])
        });
    }
    cases.rule = "open(2) succeeds or fails on each type of file as its flags require";
    let flags = [
        ("directory", O_DIRECTORY),
        ("nofollow", O_NOFOLLOW),
        ("nofollow-create", O_NOFOLLOW | O_CREAT | O_WRONLY),
        ("read-write", O_RDWR),
        ("append", O_WRONLY | O_APPEND),
        ("sync", O_WRONLY | O_SYNC),
    ];
    for (name, flags) in flags {
        for fixture in FileFixture::all() {
            if !matches!(fixture, FileFixture::Plain(kind) if kind.is_device()) {
                cases.add(format!("open/{name}-on-{}", fixture.name()), move |s| {
                    s.create_fixture("x", fixture)?;
                    s.test(open(F0, "x", flags | O_NONBLOCK))
                });
            }
        }
    }
    cases.add("open/fifo-with-a-reader", |s| {
        s.create("x", Fifo)?;
        s.test_all([open(F0, "x", O_NONBLOCK), open(F1, "x", O_WRONLY | O_NONBLOCK)])
    });
    cases.rule =
        "O_TMPFILE creates an unnamed file, which can be linked unless O_EXCL was set: open(2)";
    let modes = [("linked", O_RDWR), ("exclusive", O_RDWR | O_EXCL), ("write-only", O_WRONLY)];
    for (name, flags) in modes {
        cases.add(format!("tmpfile/{name}"), move |s| {
            let (create, link) =
                (open(F0, ".", flags | O_TMPFILE), Link { from: Fd(F0), to: "f".into() });
            s.test_all([Umask(0o027), create, s.write(F0, 5000), link, Close(F0)])
        });
    }
    cases.add("tmpfile/read-only", |s| s.test(open(F0, ".", O_TMPFILE)));
    cases.add("tmpfile/in-a-file", |s| {
        s.create_file("f", 0)?;
        s.test(open(F0, "f", O_RDWR | O_TMPFILE))
    });
    cases.rule = "a name may contain any byte except a slash or NUL, and different names are different \
         files";
    let names: [(&str, &[&str]); 6] = [
        ("letter-case", &["name", "Name", "NAME"]),
        ("spaces-and-dots", &[" a", "a ", "a", "a.", "...", ".a"]),
        ("punctuation", &["a:b", "a\\b", "*?", "\"'<>|", "-", "%41"]),
        ("control-characters", &["a\nb", "\t", "\u{1}", "\u{7f}"]),
        ("unicode-forms", &["\u{e9}", "e\u{301}", "\u{1f4be}"]),
        ("prefixes", &["a", "aa", "aaa", "aaaa", "aaaaa"]),
    ];
    for (id, names) in names {
        cases.add(format!("names/{id}"), move |s| {
            s.end_setup();
            for name in names {
                s.create_file(name, 10)?;
            }
            s.test_all([rename(names[0], "moved"), unlink(names[1])])
        });
    }
    cases.rule = "a symbolic link keeps its target byte for byte: symlink(2)";
    for len in [1, 59, 60, 61, 127, 128, 255] {
        cases.add(format!("symlink/target-of-{len}-bytes"), move |s| {
            s.test(symlink(&"t".repeat(len), "x"))
        });
    }
    for (id, target) in [("with-slashes", "a//b/./c/"), ("to-itself", "x"), ("empty", "")] {
        cases.add(format!("symlink/target-{id}"), move |s| {
            s.test_all([symlink(target, "x"), Stat(path("x"))])
        });
    }
}
