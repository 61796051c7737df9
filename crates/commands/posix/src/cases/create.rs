//! Making files of every type: their modes, owners and groups.

use libc::{
    O_APPEND, O_CREAT, O_DIRECTORY, O_EXCL, O_NOFOLLOW, O_NONBLOCK, O_RDWR, O_SYNC, O_TMPFILE,
    O_WRONLY,
};

use super::Catalogue;
use super::kit::*;
use crate::call::{Call, Kind, Target};
use crate::identity::Who;

type Creator = fn(&str, u32) -> Call;

/// The calls that make something with a mode, by their names in ids.
pub(super) fn creators() -> impl Iterator<Item = (&'static str, Creator)> {
    let table: [(&str, Creator); 9] = [
        ("open", |name, mode| creation(name, Kind::File, mode)),
        ("mkdir", |name, mode| creation(name, Kind::Dir, mode)),
        ("mkfifo", |name, mode| creation(name, Kind::Fifo, mode)),
        ("mknod-file", |name, mode| Call::Mknod { path: name.to_owned(), kind: Kind::File, mode }),
        ("mknod-socket", |name, mode| creation(name, Kind::Socket, mode)),
        ("mknod-char", |name, mode| creation(name, Kind::Char, mode)),
        ("mknod-block", |name, mode| creation(name, Kind::Block, mode)),
        ("bind", |name, _| Call::Bind(name.to_owned())),
        ("symlink", |name, _| symlink("nowhere", name)),
    ];
    table.into_iter()
}

pub(super) fn add(cases: &mut Catalogue) {
    for (name, create) in creators() {
        cases.rule = "a new file has the mode that was asked for, less the umask: open(2), mkdir(2), mknod(2)";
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
        for (mode, mask) in modes
            .into_iter()
            .take(if name == "symlink" { 0 } else { usize::MAX })
            .filter(|(mode, mask)| name != "bind" || *mask != 0 || *mode == 0)
        {
            cases.add(format!("{name}/mode-{mode:04o}-umask-{mask:03o}"), move |s| {
                s.tests([Call::Umask(mask), create("new", mode)])
            });
        }
        cases.rule = "a new file is its creator's, and has their group or its directory's: open(2), inode(7)";
        for (class, who) in [("user", Who::User), ("stranger", Who::Stranger)] {
            cases.add(format!("{name}/by-{class}"), move |s| {
                s.be(who).and_then(|()| s.test(create("new", 0o644)))
            });
        }
        cases.rule = "a set-group-ID directory hands down its group, and to a directory that bit too: inode(7)";
        for (class, who) in
            [("root", Who::Me), ("member", Who::Friend), ("stranger", Who::Stranger)]
        {
            cases.add(format!("{name}/in-setgid-dir-by-{class}"), move |s| {
                s.need(crate::feature::Feature::Owners)?;
                s.dir("d", 0o777)?;
                s.all([chown("d", Who::USER, Who::TEAM), chmod("d", 0o2777), Call::As(who)])?;
                s.test(create("d/new", if name == "open" { 0o2755 } else { 0o755 }))
            });
        }
        cases.rule =
            "a name that has been removed can be made anew, and keeps nothing of the old file";
        for kind in [Kind::File, Kind::Dir, Kind::Symlink] {
            cases.add(format!("{name}/where-a-{}-was", kind.name()), move |s| {
                s.make_one("x", kind)?;
                s.all([if kind == Kind::Dir {
                    Call::Rmdir("x".to_owned())
                } else {
                    Call::Unlink("x".to_owned())
                }])?;
                s.test(create("x", 0o700))
            });
        }
    }
    cases.rule =
        "whoever creates a file may use the descriptor, whatever mode they gave it: open(2)";
    for mode in [0, 0o444, 0o200] {
        cases.add(format!("open/use-new-file-of-mode-{mode:04o}"), move |s| {
            s.be(Who::User)?;
            let calls = [
                Call::Open { fd: F0, path: "f".to_owned(), flags: O_RDWR | O_CREAT, mode },
                s.write(F0, 100),
                truncate(F0, 50),
                Call::Evict(F0),
            ];
            s.tests(calls)
        });
    }
    cases.rule = "the flags of open(2) refuse what they say";
    let flags = [
        ("directory", O_DIRECTORY),
        ("nofollow", O_NOFOLLOW),
        ("nofollow-create", O_NOFOLLOW | O_CREAT | O_WRONLY),
        ("read-write", O_RDWR),
        ("append", O_WRONLY | O_APPEND),
        ("sync", O_WRONLY | O_SYNC),
    ];
    for ((name, flags), shape) in
        flags.into_iter().flat_map(|flag| Shape::all().map(move |shape| (flag, shape)))
    {
        if !matches!(shape, Shape::Of(kind) if kind.is_device()) {
            cases.add(format!("open/{name}-on-{}", shape.name()), move |s| {
                s.shape("x", shape).and_then(|()| s.test(open(F0, "x", flags | O_NONBLOCK)))
            });
        }
    }
    cases.add("open/fifo-with-a-reader", |s| {
        s.make_one("x", Kind::Fifo)?;
        s.tests([open(F0, "x", O_NONBLOCK), open(F1, "x", O_WRONLY | O_NONBLOCK)])
    });
    cases.rule = "O_TMPFILE makes a file with no name, which can be given one unless O_EXCL was set: open(2)";
    for (name, flags) in
        [("linked", O_RDWR), ("exclusive", O_RDWR | O_EXCL), ("write-only", O_WRONLY)]
    {
        cases.add(format!("tmpfile/{name}"), move |s| {
            let calls = [
                Call::Umask(0o027),
                open(F0, ".", flags | O_TMPFILE),
                s.write(F0, 5000),
                Call::Link { from: Target::Fd(F0), to: "f".to_owned() },
                Call::Close(F0),
            ];
            s.tests(calls)
        });
    }
    cases.add("tmpfile/read-only", |s| s.test(open(F0, ".", O_TMPFILE)));
    cases.add("tmpfile/in-a-file", |s| {
        s.file("f", 0).and_then(|()| s.test(open(F0, "f", O_RDWR | O_TMPFILE)))
    });
    cases.rule =
        "a name is any bytes but a slash and a zero, and names that differ are different files";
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
            s.begin();
            names.iter().try_for_each(|name| s.file(name, 10))?;
            s.tests([rename(names[0], "moved"), Call::Unlink(names[1].to_owned())])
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
            s.tests([symlink(target, "x"), Call::Stat(path("x"))])
        });
    }
}
