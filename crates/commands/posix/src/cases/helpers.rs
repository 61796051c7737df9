//! Helpers for writing cases: constructors for calls, and shortcuts that set up files.

use libc::{O_CREAT, O_EXCL, O_NONBLOCK, O_RDWR, O_WRONLY};

use crate::call::{FD_SLOTS, FdSlot, FileKind, FileRef, FsCall, NewTime, XattrValue};
use crate::call_result::{CallOutput, FileStat};
use crate::identity::TestUser;
use crate::session::{CaseResult, CaseSession, CaseStop};

pub(super) const F0: FdSlot = FdSlot(0);
pub(super) const F1: FdSlot = FdSlot(1);
pub(super) const F2: FdSlot = FdSlot(2);
/// The slot for a file that is open only briefly.
const TEMP_FD: FdSlot = FdSlot(FD_SLOTS - 1);
pub(super) const OLD_TIMES: [NewTime; 2] =
    [NewTime::At(900_000_000, 123_456_789), NewTime::At(1_000_000_000, 987_654_321)];
/// One caller for each permission class, with the name that the class has in case ids.
pub(super) const PERMISSION_CLASSES: [(&str, TestUser); 3] =
    [("owner", TestUser::Regular), ("group", TestUser::Member), ("other", TestUser::Stranger)];

pub(super) fn path(path: &str) -> FileRef {
    FileRef::Path(path.to_owned())
}

pub(super) fn nofollow(path: &str) -> FileRef {
    FileRef::NoFollow(path.to_owned())
}

pub(super) fn open(fd: FdSlot, path: &str, flags: i32) -> FsCall {
    FsCall::Open { fd, path: path.to_owned(), flags, mode: 0o644 }
}

pub(super) fn rename(from: &str, to: &str) -> FsCall {
    FsCall::Rename { from: from.to_owned(), to: to.to_owned(), flags: 0 }
}

pub(super) fn link(from: &str, to: &str) -> FsCall {
    FsCall::Link { from: nofollow(from), to: to.to_owned() }
}

pub(super) fn symlink(target: &str, path: &str) -> FsCall {
    FsCall::Symlink { target: target.to_owned(), path: path.to_owned() }
}

pub(super) fn chmod(name: &str, mode: u32) -> FsCall {
    FsCall::Chmod { target: path(name), mode }
}

pub(super) fn chown(name: &str, uid: u32, gid: u32) -> FsCall {
    FsCall::Chown { target: nofollow(name), uid: Some(uid), gid: Some(gid) }
}

pub(super) fn truncate(fd: FdSlot, size: u64) -> FsCall {
    FsCall::Truncate { target: FileRef::Fd(fd), size: size.cast_signed() }
}

pub(super) fn allocate(fd: FdSlot, mode: i32, at: u64, len: u64) -> FsCall {
    FsCall::Fallocate { fd, mode, at: at.cast_signed(), len: len.cast_signed() }
}

pub(super) fn seek(fd: FdSlot, offset: u64, whence: i32) -> FsCall {
    FsCall::Seek { fd, offset: offset.cast_signed(), whence }
}

pub(super) fn map(fd: FdSlot, len: u64) -> FsCall {
    FsCall::Mmap { fd, at: 0, len, shared: true, writable: true }
}

/// The usual call that creates a file of type `kind`. A regular file is left open.
pub(super) fn create_call(name: &str, kind: FileKind, mode: u32) -> FsCall {
    let path = name.to_owned();
    match kind {
        FileKind::File => {
            FsCall::Open { fd: TEMP_FD, path, flags: O_WRONLY | O_CREAT | O_EXCL, mode }
        }
        FileKind::Dir => FsCall::Mkdir { path, mode },
        FileKind::Symlink => symlink("nowhere", name),
        _ => FsCall::Mknod { path, kind, mode },
    }
}

/// Builds a call that acts on the given path.
pub(super) type PathCallFn = fn(&str) -> FsCall;
/// Builds calls that need fresh test data from the session.
pub(super) type CallBuilder<T = Vec<FsCall>> = fn(&mut CaseSession<'_>) -> T;

/// What a case puts at a path before it makes the call under test.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FileFixture {
    Missing,
    Plain(FileKind),
    NonEmptyDir,
    LinkToFile,
    LinkToDir,
    HardLinked,
}

impl FileFixture {
    pub(super) fn all() -> impl Iterator<Item = Self> + Clone {
        FileKind::ALL.map(Self::Plain).into_iter().chain([
            Self::Missing,
            Self::NonEmptyDir,
            Self::LinkToFile,
            Self::LinkToDir,
            Self::HardLinked,
        ])
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Missing => "absent",
            Self::Plain(FileKind::Symlink) => "dangling-link",
            Self::Plain(kind) => kind.name(),
            Self::NonEmptyDir => "nonempty-dir",
            Self::LinkToFile => "link-to-file",
            Self::LinkToDir => "link-to-dir",
            Self::HardLinked => "hard-linked-file",
        }
    }
}

/// A named call that takes a path, so that cases can try it on many kinds of path.
#[derive(Clone, Copy)]
pub(super) struct PathCall {
    pub(super) name: &'static str,
    /// Builds the call. The call may also use the existing file `source` and the unused name
    /// `free`.
    pub(super) call: PathCallFn,
}

impl PathCall {
    /// Whether the call can create the path that it is given.
    pub(super) fn creates(self) -> bool {
        (self.call)("x").changed_paths().last().is_some_and(|name| *name == "x")
            && !matches!(self.name, "unlink" | "rmdir")
    }

    pub(super) fn opens(self) -> bool {
        self.name.starts_with("open")
    }

    /// Creates the file `source`, if the call needs it.
    pub(super) fn prepare(self, session: &mut CaseSession<'_>) -> CaseResult {
        if self.name.ends_with("-to") { session.create_file("source", 10) } else { Ok(()) }
    }
}

pub(super) fn path_calls() -> impl Iterator<Item = PathCall> {
    fn value() -> XattrValue {
        XattrValue::Data(crate::call::TestData { start: 7, len: 20 })
    }
    let table: [(&str, PathCallFn); 27] = [
        ("stat", |name| FsCall::Stat(path(name))),
        ("lstat", |name| FsCall::Stat(nofollow(name))),
        ("access", |name| FsCall::Access { path: name.to_owned(), mode: 6 }),
        ("readlink", |name| FsCall::ReadLink(name.to_owned())),
        ("chmod", |name| chmod(name, 0o751)),
        ("chown", |name| FsCall::Chown {
            target: path(name),
            uid: Some(TestUser::MEMBER),
            gid: Some(TestUser::SHARED_GID),
        }),
        ("lchown", |name| chown(name, TestUser::MEMBER, TestUser::SHARED_GID)),
        ("utimensat", |name| FsCall::Utimes { target: path(name), times: OLD_TIMES }),
        ("truncate", |name| FsCall::Truncate { target: path(name), size: 3 }),
        ("getxattr", |name| FsCall::GetXattr {
            target: path(name),
            name: "user.a".to_owned(),
            buf_len: 100,
        }),
        ("setxattr", |name| FsCall::SetXattr {
            target: path(name),
            name: "user.a".to_owned(),
            value: value(),
            flags: 0,
        }),
        ("open-read", |name| open(F0, name, O_NONBLOCK)),
        ("open-write", |name| open(F0, name, O_WRONLY | O_NONBLOCK)),
        ("open-trunc", |name| open(F0, name, O_RDWR | libc::O_TRUNC | O_NONBLOCK)),
        ("unlink", |name| FsCall::Unlink(name.to_owned())),
        ("rmdir", |name| FsCall::Rmdir(name.to_owned())),
        ("link-from", |name| link(name, "free")),
        ("rename-from", |name| rename(name, "free")),
        ("rename-to", |name| rename("source", name)),
        ("link-to", |name| link("source", name)),
        ("symlink", |name| symlink("nowhere", name)),
        ("mkfifo", |name| create_call(name, FileKind::Fifo, 0o644)),
        ("mknod", |name| create_call(name, FileKind::Char, 0o644)),
        ("bind", |name| FsCall::Bind(name.to_owned())),
        ("open-create", |name| open(F0, name, O_RDWR | O_CREAT | O_NONBLOCK)),
        ("open-excl", |name| open(F0, name, O_RDWR | O_CREAT | O_EXCL | O_NONBLOCK)),
        ("mkdir", |name| create_call(name, FileKind::Dir, 0o755)),
    ];
    table.into_iter().map(|(name, call)| PathCall { name, call })
}

impl CaseSession<'_> {
    /// The filesystem's block size in bytes.
    pub(super) fn block(&self) -> u64 {
        self.config.params.block_bytes
    }

    /// Makes setup calls, which must all succeed.
    pub(super) fn setup(&mut self, calls: impl IntoIterator<Item = FsCall>) -> CaseResult {
        calls.into_iter().try_for_each(|call| self.call_ok(call).map(drop))
    }

    /// Makes the calls under test. Each may fail, if the model allows that.
    pub(super) fn test_all(&mut self, calls: impl IntoIterator<Item = FsCall>) -> CaseResult {
        calls.into_iter().try_for_each(|call| self.test(call))
    }

    pub(super) fn set_user(&mut self, caller: TestUser) -> CaseResult {
        self.setup([FsCall::SetUser(caller)])
    }

    pub(super) fn pwrite(&mut self, fd: FdSlot, at: u64, len: u64) -> FsCall {
        FsCall::Write { fd, at: Some(at), data: self.data(len), iovecs: 1 }
    }

    pub(super) fn write(&mut self, fd: FdSlot, len: u64) -> FsCall {
        FsCall::Write { fd, at: None, data: self.data(len), iovecs: 1 }
    }

    pub(super) fn store(&mut self, at: u64, len: u64) -> FsCall {
        FsCall::Store { at, data: self.data(len) }
    }

    pub(super) fn set_xattr(
        &mut self,
        target: FileRef,
        name: &str,
        len: u64,
        flags: i32,
    ) -> FsCall {
        FsCall::SetXattr {
            target,
            name: name.to_owned(),
            value: XattrValue::Data(self.data(len)),
            flags: flags.cast_unsigned(),
        }
    }

    /// Creates a file of `len` bytes, and leaves it open for reading and writing.
    pub(super) fn open_file(&mut self, fd: FdSlot, name: &str, len: u64) -> CaseResult {
        let fill = (len > 0).then(|| self.pwrite(fd, 0, len));
        self.setup([open(fd, name, O_RDWR | O_CREAT | O_EXCL)].into_iter().chain(fill))
    }

    pub(super) fn create_file(&mut self, name: &str, len: u64) -> CaseResult {
        self.open_file(TEMP_FD, name, len)?;
        self.setup([FsCall::Close(TEMP_FD)])
    }

    pub(super) fn create(&mut self, name: &str, kind: FileKind) -> CaseResult {
        match kind {
            FileKind::File => self.create_file(name, 10),
            _ => self.setup([create_call(
                name,
                kind,
                if kind == FileKind::Dir { 0o755 } else { 0o644 },
            )]),
        }
    }

    pub(super) fn create_dir(&mut self, name: &str, mode: u32) -> CaseResult {
        // Other users must be able to write to a 0777 directory, even if mkdir applies the wrong
        // mode.
        let widen = (mode == 0o777 && self.has_feature(crate::feature::Feature::Modes))
            .then(|| chmod(name, mode));
        self.setup([create_call(name, FileKind::Dir, mode)].into_iter().chain(widen))
    }

    /// Creates `fixture` at `name`. A link's target or second name is `name` plus `.other`.
    pub(super) fn create_fixture(&mut self, name: &str, fixture: FileFixture) -> CaseResult {
        let other = format!("{name}.other");
        match fixture {
            FileFixture::Missing => Ok(()),
            FileFixture::Plain(kind) => self.create(name, kind),
            FileFixture::NonEmptyDir => self
                .create_dir(name, 0o755)
                .and_then(|()| self.create_file(&format!("{name}/inside"), 10)),
            FileFixture::HardLinked => {
                self.create_file(name, 10).and_then(|()| self.setup([link(name, &other)]))
            }
            FileFixture::LinkToFile | FileFixture::LinkToDir => {
                self.create(
                    &other,
                    if fixture == FileFixture::LinkToDir { FileKind::Dir } else { FileKind::File },
                )?;
                self.setup([symlink(other.rsplit('/').next().unwrap_or_default(), name)])
            }
        }
    }

    /// Sets the mode of `name`, which `TestUser::Regular` owns, and then becomes `caller`. For any
    /// other caller, the file first gets the shared group, so that the group or other bits apply.
    pub(super) fn chmod_and_set_user(
        &mut self,
        name: &str,
        mode: u32,
        caller: TestUser,
    ) -> CaseResult {
        let chgrp = (caller != TestUser::Regular).then(|| FsCall::Chown {
            target: path(name),
            uid: None,
            gid: Some(TestUser::SHARED_GID),
        });
        if chgrp.is_some() {
            self.need(crate::feature::Feature::OtherUsers)?;
        }
        self.setup(chgrp.into_iter().chain([chmod(name, mode), FsCall::SetUser(caller)]))
    }

    pub(super) fn stat(&mut self, target: FileRef) -> CaseResult<FileStat> {
        match self.call_ok(FsCall::Stat(target))? {
            CallOutput::Stat(stat) => Ok(stat),
            other => Err(CaseStop::Invalid(format!("stat returned {other:?}"))),
        }
    }

    /// Makes `call`, and returns its numeric result if it succeeds.
    pub(super) fn call_for_number(&mut self, call: FsCall) -> CaseResult<Option<u64>> {
        Ok(if let Ok(CallOutput::Number(number)) = self.call(call)? { Some(number) } else { None })
    }
}
