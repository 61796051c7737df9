//! What cases are put together from.

use libc::{O_CREAT, O_EXCL, O_NONBLOCK, O_RDWR, O_WRONLY};

use crate::answer::{Reply, Stat};
use crate::call::{Call, Fd, Kind, SLOTS, Target, Time, Value};
use crate::identity::Who;
use crate::session::{Flow, Session, Stop};

pub(super) const F0: Fd = Fd(0);
pub(super) const F1: Fd = Fd(1);
pub(super) const F2: Fd = Fd(2);
/// For what is open only for a moment.
const SPARE: Fd = Fd(SLOTS - 1);
pub(super) const LONG_AGO: [Time; 2] =
    [Time::At(900_000_000, 123_456_789), Time::At(1_000_000_000, 987_654_321)];
/// Each with the name that it has in ids.
pub(super) const CLASSES: [(&str, Who); 3] =
    [("owner", Who::User), ("group", Who::Friend), ("other", Who::Stranger)];

pub(super) fn path(path: &str) -> Target {
    Target::Path(path.to_owned())
}

pub(super) fn itself(path: &str) -> Target {
    Target::Link(path.to_owned())
}

pub(super) fn open(fd: Fd, path: &str, flags: i32) -> Call {
    Call::Open { fd, path: path.to_owned(), flags, mode: 0o644 }
}

pub(super) fn rename(from: &str, to: &str) -> Call {
    Call::Rename { from: from.to_owned(), to: to.to_owned(), flags: 0 }
}

pub(super) fn link(from: &str, to: &str) -> Call {
    Call::Link { from: itself(from), to: to.to_owned() }
}

pub(super) fn symlink(target: &str, path: &str) -> Call {
    Call::Symlink { target: target.to_owned(), path: path.to_owned() }
}

pub(super) fn chmod(name: &str, mode: u32) -> Call {
    Call::Chmod { target: path(name), mode }
}

pub(super) fn chown(name: &str, uid: u32, gid: u32) -> Call {
    Call::Chown { target: itself(name), uid: Some(uid), gid: Some(gid) }
}

pub(super) fn truncate(fd: Fd, size: u64) -> Call {
    Call::Truncate { target: Target::Fd(fd), size: size.cast_signed() }
}

pub(super) fn allocate(fd: Fd, mode: i32, at: u64, len: u64) -> Call {
    Call::Allocate { fd, mode, at: at.cast_signed(), len: len.cast_signed() }
}

pub(super) fn seek(fd: Fd, offset: u64, whence: i32) -> Call {
    Call::Seek { fd, offset: offset.cast_signed(), whence }
}

pub(super) fn map(fd: Fd, len: u64) -> Call {
    Call::Map { fd, at: 0, len, shared: true, writable: true }
}

/// The usual call that makes a `kind` of file with `mode`. A regular one is left open.
pub(super) fn creation(name: &str, kind: Kind, mode: u32) -> Call {
    let path = name.to_owned();
    match kind {
        Kind::File => Call::Open { fd: SPARE, path, flags: O_WRONLY | O_CREAT | O_EXCL, mode },
        Kind::Dir => Call::Mkdir { path, mode },
        Kind::Symlink => symlink("nowhere", name),
        _ => Call::Mknod { path, kind, mode },
    }
}

/// Gives a call on a path.
pub(super) type OnPath = fn(&str) -> Call;
/// Gives calls, with data that is new to the session.
pub(super) type Script<T = Vec<Call>> = fn(&mut Session<'_>) -> T;

/// What may be found at a name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    Absent,
    Of(Kind),
    FullDir,
    LinkToFile,
    LinkToDir,
    HardLinked,
}

impl Shape {
    pub(super) fn all() -> impl Iterator<Item = Self> + Clone {
        Kind::ALL.map(Self::Of).into_iter().chain([
            Self::Absent,
            Self::FullDir,
            Self::LinkToFile,
            Self::LinkToDir,
            Self::HardLinked,
        ])
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Absent => "absent",
            Self::Of(Kind::Symlink) => "dangling-link",
            Self::Of(kind) => kind.name(),
            Self::FullDir => "nonempty-dir",
            Self::LinkToFile => "link-to-file",
            Self::LinkToDir => "link-to-dir",
            Self::HardLinked => "hard-linked-file",
        }
    }
}

/// A call that takes a path.
#[derive(Clone, Copy)]
pub(super) struct Verb {
    pub(super) name: &'static str,
    /// It may use the file `source`, and the free name `free`.
    pub(super) call: OnPath,
}

impl Verb {
    /// Whether it can make the name that it is given.
    pub(super) fn creates(self) -> bool {
        (self.call)("x").names().last().is_some_and(|name| *name == "x")
            && !matches!(self.name, "unlink" | "rmdir")
    }

    pub(super) fn opens(self) -> bool {
        self.name.starts_with("open")
    }

    /// Makes what it needs besides its path.
    pub(super) fn prepare(self, session: &mut Session<'_>) -> Flow {
        if self.name.ends_with("-to") { session.file("source", 10) } else { Ok(()) }
    }
}

pub(super) fn verbs() -> impl Iterator<Item = Verb> {
    fn value() -> Value {
        Value::Data(crate::call::Data { start: 7, len: 20 })
    }
    let table: [(&str, OnPath); 27] = [
        ("stat", |name| Call::Stat(path(name))),
        ("lstat", |name| Call::Stat(itself(name))),
        ("access", |name| Call::Access { path: name.to_owned(), mode: 6 }),
        ("readlink", |name| Call::ReadLink(name.to_owned())),
        ("chmod", |name| chmod(name, 0o751)),
        ("chown", |name| Call::Chown {
            target: path(name),
            uid: Some(Who::FRIEND),
            gid: Some(Who::TEAM),
        }),
        ("lchown", |name| chown(name, Who::FRIEND, Who::TEAM)),
        ("utimensat", |name| Call::Utimes { target: path(name), times: LONG_AGO }),
        ("truncate", |name| Call::Truncate { target: path(name), size: 3 }),
        ("getxattr", |name| Call::GetXattr {
            target: path(name),
            name: "user.a".to_owned(),
            room: 100,
        }),
        ("setxattr", |name| Call::SetXattr {
            target: path(name),
            name: "user.a".to_owned(),
            value: value(),
            flags: 0,
        }),
        ("open-read", |name| open(F0, name, O_NONBLOCK)),
        ("open-write", |name| open(F0, name, O_WRONLY | O_NONBLOCK)),
        ("open-trunc", |name| open(F0, name, O_RDWR | libc::O_TRUNC | O_NONBLOCK)),
        ("unlink", |name| Call::Unlink(name.to_owned())),
        ("rmdir", |name| Call::Rmdir(name.to_owned())),
        ("link-from", |name| link(name, "free")),
        ("rename-from", |name| rename(name, "free")),
        ("rename-to", |name| rename("source", name)),
        ("link-to", |name| link("source", name)),
        ("symlink", |name| symlink("nowhere", name)),
        ("mkfifo", |name| creation(name, Kind::Fifo, 0o644)),
        ("mknod", |name| creation(name, Kind::Char, 0o644)),
        ("bind", |name| Call::Bind(name.to_owned())),
        ("open-create", |name| open(F0, name, O_RDWR | O_CREAT | O_NONBLOCK)),
        ("open-excl", |name| open(F0, name, O_RDWR | O_CREAT | O_EXCL | O_NONBLOCK)),
        ("mkdir", |name| creation(name, Kind::Dir, 0o755)),
    ];
    table.into_iter().map(|(name, call)| Verb { name, call })
}

impl Session<'_> {
    pub(super) fn block(&self) -> u64 {
        self.terms.facts.block_bytes
    }

    pub(super) fn all(&mut self, calls: impl IntoIterator<Item = Call>) -> Flow {
        calls.into_iter().try_for_each(|call| self.ok(call).map(drop))
    }

    pub(super) fn tests(&mut self, calls: impl IntoIterator<Item = Call>) -> Flow {
        calls.into_iter().try_for_each(|call| self.test(call))
    }

    pub(super) fn be(&mut self, who: Who) -> Flow {
        self.all([Call::As(who)])
    }

    pub(super) fn pwrite(&mut self, fd: Fd, at: u64, len: u64) -> Call {
        Call::Write { fd, at: Some(at), data: self.data(len), pieces: 1 }
    }

    pub(super) fn write(&mut self, fd: Fd, len: u64) -> Call {
        Call::Write { fd, at: None, data: self.data(len), pieces: 1 }
    }

    pub(super) fn store(&mut self, at: u64, len: u64) -> Call {
        Call::Store { at, data: self.data(len) }
    }

    pub(super) fn set_xattr(&mut self, target: Target, name: &str, len: u64, flags: i32) -> Call {
        Call::SetXattr {
            target,
            name: name.to_owned(),
            value: Value::Data(self.data(len)),
            flags: flags.cast_unsigned(),
        }
    }

    /// Makes a file of `len` bytes, and leaves it open for reading and writing.
    pub(super) fn open_file(&mut self, fd: Fd, name: &str, len: u64) -> Flow {
        let fill = (len > 0).then(|| self.pwrite(fd, 0, len));
        self.all([open(fd, name, O_RDWR | O_CREAT | O_EXCL)].into_iter().chain(fill))
    }

    pub(super) fn file(&mut self, name: &str, len: u64) -> Flow {
        self.open_file(SPARE, name, len)?;
        self.all([Call::Close(SPARE)])
    }

    pub(super) fn make_one(&mut self, name: &str, kind: Kind) -> Flow {
        match kind {
            Kind::File => self.file(name, 10),
            _ => self.all([creation(name, kind, if kind == Kind::Dir { 0o755 } else { 0o644 })]),
        }
    }

    pub(super) fn dir(&mut self, name: &str, mode: u32) -> Flow {
        // One that is for others to write in must be so, even where mkdir gets modes wrong.
        let widen =
            (mode == 0o777 && self.has(crate::feature::Feature::Modes)).then(|| chmod(name, mode));
        self.all([creation(name, Kind::Dir, mode)].into_iter().chain(widen))
    }

    /// Makes `name` have `shape`. What goes with it is beside it.
    pub(super) fn shape(&mut self, name: &str, shape: Shape) -> Flow {
        let other = format!("{name}.other");
        match shape {
            Shape::Absent => Ok(()),
            Shape::Of(kind) => self.make_one(name, kind),
            Shape::FullDir => {
                self.dir(name, 0o755).and_then(|()| self.file(&format!("{name}/inside"), 10))
            }
            Shape::HardLinked => self.file(name, 10).and_then(|()| self.all([link(name, &other)])),
            Shape::LinkToFile | Shape::LinkToDir => {
                self.make_one(
                    &other,
                    if shape == Shape::LinkToDir { Kind::Dir } else { Kind::File },
                )?;
                self.all([symlink(other.rsplit('/').next().unwrap_or_default(), name)])
            }
        }
    }

    /// Gives `name`, which is the user's, `mode` and the group that `who` needs to be of their class. Then becomes `who`.
    pub(super) fn face(&mut self, name: &str, mode: u32, who: Who) -> Flow {
        let share = (who != Who::User).then(|| Call::Chown {
            target: path(name),
            uid: None,
            gid: Some(Who::TEAM),
        });
        if share.is_some() {
            self.need(crate::feature::Feature::OtherUsers)?;
        }
        self.all(share.into_iter().chain([chmod(name, mode), Call::As(who)]))
    }

    pub(super) fn stat(&mut self, target: Target) -> Flow<Stat> {
        match self.ok(Call::Stat(target))? {
            Reply::Stat(stat) => Ok(stat),
            other => Err(Stop::Invalid(format!("stat gave {other:?}"))),
        }
    }

    /// The number that `call` gives, if it succeeds.
    pub(super) fn number(&mut self, call: Call) -> Flow<Option<u64>> {
        Ok(if let Ok(Reply::Number(number)) = self.call(call)? { Some(number) } else { None })
    }
}
