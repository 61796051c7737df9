//! What every file of cases imports: common names, constructors for calls, and shortcuts that set
//! up files.

pub(super) use libc::{
    FALLOC_FL_COLLAPSE_RANGE, FALLOC_FL_INSERT_RANGE, FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE,
    FALLOC_FL_UNSHARE_RANGE, FALLOC_FL_ZERO_RANGE, O_APPEND, O_CREAT, O_DIRECT, O_DIRECTORY,
    O_EXCL, O_NOATIME, O_NOFOLLOW, O_NONBLOCK, O_RDONLY, O_RDWR, O_SYNC, O_TMPFILE, O_TRUNC,
    O_WRONLY, RENAME_EXCHANGE, RENAME_NOREPLACE, RENAME_WHITEOUT, SEEK_CUR, SEEK_DATA, SEEK_END,
    SEEK_HOLE, SEEK_SET, XATTR_CREATE, XATTR_REPLACE,
};

pub(super) use super::{CaseList, SuitePhase};
pub(super) use crate::call::FileKind::{Block, Char, Dir, Fifo, File, Socket, Symlink};
pub(super) use crate::call::FileRef::Fd;
pub(super) use crate::call::FsCall::{
    Access, Bind, Chmod, Chown, Close, Evict, Link, ListXattr, Load, Lock, Mmap, Msync, Munmap,
    Read, Reflink, SetUser, SetXattr, Stat, Truncate, Umask, Utimes, Write,
};
use crate::call::{Acl, FD_SLOTS};
pub(super) use crate::call::{
    FdSlot, FileKind, FileLockApi, FileRef, FsCall, LockArgs, LockMode, NewTime, TestData,
    XattrValue,
};
use crate::call_result::FileStat;
pub(super) use crate::call_result::{CallOutput, describe};
pub(super) use crate::feature::Feature;
pub(super) use crate::identity::TestUser::{Invoker, Member, Regular, Stranger};
pub(super) use crate::identity::{MEMBER, REGULAR, SHARED_GID, STRANGER, TestUser};
pub(super) use crate::session::{CaseResult, CaseSession, CaseStop, FileInspectionSchedule};

pub(super) const F0: FdSlot = FdSlot(0);
pub(super) const F1: FdSlot = FdSlot(1);
pub(super) const F2: FdSlot = FdSlot(2);
/// The slot for a file that is open only briefly.
const TEMP_FD: FdSlot = FdSlot(FD_SLOTS - 1);
pub(super) const PUNCH: i32 = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
pub(super) const OLD_TIMES: [NewTime; 2] =
    [NewTime::At(900_000_000, 123_456_789), NewTime::At(1_000_000_000, 987_654_321)];
/// One caller for each permission class, with the name that the class has in case ids.
pub(super) const PERMISSION_CLASSES: [(&str, TestUser); 3] =
    [("owner", Regular), ("group", Member), ("other", Stranger)];

pub(super) fn path(path: &str) -> FileRef {
    FileRef::Path(path.to_owned())
}

pub(super) fn nofollow(path: &str) -> FileRef {
    FileRef::NoFollow(path.to_owned())
}

pub(crate) fn open(fd: FdSlot, path: &str, flags: i32) -> FsCall {
    FsCall::Open { fd, path: path.to_owned(), flags, mode: 0o644 }
}

pub(super) fn rename(from: &str, to: &str) -> FsCall {
    rename_with(from, to, 0)
}

pub(super) fn rename_with(from: &str, to: &str, flags: u32) -> FsCall {
    FsCall::Rename { from: from.into(), to: to.into(), flags }
}

pub(super) fn unlink(path: &str) -> FsCall {
    FsCall::Unlink(path.into())
}

pub(super) fn rmdir(path: &str) -> FsCall {
    FsCall::Rmdir(path.into())
}

/// The call that removes a file of type `kind`.
pub(super) fn remove_call(path: &str, kind: FileKind) -> FsCall {
    if kind == Dir { rmdir(path) } else { unlink(path) }
}

pub(super) fn get_xattr(target: &FileRef, name: &str, buf_len: usize) -> FsCall {
    FsCall::GetXattr { target: target.clone(), name: name.to_owned(), buf_len }
}

pub(super) fn remove_xattr(target: &FileRef, name: &str) -> FsCall {
    FsCall::RemoveXattr { target: target.clone(), name: name.to_owned() }
}

fn set_xattr_to(target: FileRef, name: &str, value: XattrValue, flags: i32) -> FsCall {
    SetXattr { target, name: name.to_owned(), value, flags: flags.cast_unsigned() }
}

pub(super) fn set_acl(file: &str, name: &str, acl: Acl) -> FsCall {
    set_xattr_to(path(file), name, XattrValue::Acl(acl), 0)
}

pub(super) fn lock_file(fd: FdSlot, kind: FileLockApi, mode: LockMode) -> FsCall {
    Lock(fd, LockArgs { kind, mode, at: 0, len: 0 })
}

pub(crate) fn copy(from: FdSlot, from_at: u64, to: FdSlot, to_at: u64, len: u64) -> FsCall {
    FsCall::Copy { from, from_at, to, to_at, len }
}

pub(super) fn link(from: &str, to: &str) -> FsCall {
    Link { from: nofollow(from), to: to.to_owned() }
}

pub(super) fn symlink(target: &str, path: &str) -> FsCall {
    FsCall::Symlink { target: target.to_owned(), path: path.to_owned() }
}

pub(super) fn chmod(name: &str, mode: u32) -> FsCall {
    Chmod { target: path(name), mode }
}

pub(super) fn chown(name: &str, uid: u32, gid: u32) -> FsCall {
    Chown { target: nofollow(name), uid: Some(uid), gid: Some(gid) }
}

pub(crate) fn truncate(fd: FdSlot, size: u64) -> FsCall {
    Truncate { target: Fd(fd), size: size.cast_signed() }
}

pub(crate) fn allocate(fd: FdSlot, mode: i32, at: u64, len: u64) -> FsCall {
    FsCall::Fallocate { fd, mode, at: at.cast_signed(), len: len.cast_signed() }
}

pub(crate) fn seek(fd: FdSlot, offset: u64, whence: i32) -> FsCall {
    FsCall::Seek { fd, offset: offset.cast_signed(), whence }
}

pub(super) fn map(fd: FdSlot, len: u64) -> FsCall {
    Mmap { fd, at: 0, len, shared: true, writable: true }
}

/// The usual call that creates a file of type `kind`. A regular file is left open.
pub(super) fn create_call(name: &str, kind: FileKind, mode: u32) -> FsCall {
    let path = name.to_owned();
    match kind {
        File => FsCall::Open { fd: TEMP_FD, path, flags: O_WRONLY | O_CREAT | O_EXCL, mode },
        Dir => FsCall::Mkdir { path, mode },
        Symlink => symlink("nowhere", name),
        _ => FsCall::Mknod { path, kind, mode },
    }
}

/// Builds a call that acts on the given path.
pub(super) type PathCallFn = fn(&str) -> FsCall;
/// Builds calls that need fresh test data from the session.
pub(crate) type CallBuilder<T = Vec<FsCall>> = fn(&CaseSession<'_>) -> T;
/// Like [`CallBuilder`], for calls that depend on an argument such as an offset.
pub(super) type CallsWith<A> = fn(&CaseSession<'_>, A) -> Vec<FsCall>;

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
        let others =
            [Self::Missing, Self::NonEmptyDir, Self::LinkToFile, Self::LinkToDir, Self::HardLinked];
        FileKind::ALL.map(Self::Plain).into_iter().chain(others)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Missing => "absent",
            Self::Plain(Symlink) => "dangling-link",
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

    /// The type of file that the call acts on, if it does not create one.
    pub(super) fn target_kind(self) -> FileKind {
        if self.name == "rmdir" { Dir } else { File }
    }

    /// Creates the file `source`, if the call needs it.
    pub(super) fn prepare(self, session: &mut CaseSession<'_>) -> CaseResult {
        if self.name.ends_with("-to") { session.create_file("source", 10) } else { Ok(()) }
    }
}

pub(super) fn path_calls() -> impl Iterator<Item = PathCall> {
    const VALUE: XattrValue = XattrValue::Data(TestData { start: 7, len: 20 });
    let table: [(&str, PathCallFn); 27] = [
        ("stat", |name| Stat(path(name))),
        ("lstat", |name| Stat(nofollow(name))),
        ("access", |name| Access { path: name.to_owned(), mode: 6 }),
        ("readlink", |name| FsCall::ReadLink(name.to_owned())),
        ("chmod", |name| chmod(name, 0o751)),
        ("chown", |name| Chown { target: path(name), uid: Some(MEMBER), gid: Some(SHARED_GID) }),
        ("lchown", |name| chown(name, MEMBER, SHARED_GID)),
        ("utimensat", |name| Utimes { target: path(name), times: OLD_TIMES }),
        ("truncate", |name| Truncate { target: path(name), size: 3 }),
        ("getxattr", |name| get_xattr(&path(name), "user.a", 100)),
        ("setxattr", |name| set_xattr_to(path(name), "user.a", VALUE, 0)),
        ("open-read", |name| open(F0, name, O_NONBLOCK)),
        ("open-write", |name| open(F0, name, O_WRONLY | O_NONBLOCK)),
        ("open-trunc", |name| open(F0, name, O_RDWR | O_TRUNC | O_NONBLOCK)),
        ("unlink", |name| unlink(name)),
        ("rmdir", |name| rmdir(name)),
        ("link-from", |name| link(name, "free")),
        ("rename-from", |name| rename(name, "free")),
        ("rename-to", |name| rename("source", name)),
        ("link-to", |name| link("source", name)),
        ("symlink", |name| symlink("nowhere", name)),
        ("mkfifo", |name| create_call(name, Fifo, 0o644)),
        ("mknod", |name| create_call(name, Char, 0o644)),
        ("bind", |name| Bind(name.to_owned())),
        ("open-create", |name| open(F0, name, O_RDWR | O_CREAT | O_NONBLOCK)),
        ("open-excl", |name| open(F0, name, O_RDWR | O_CREAT | O_EXCL | O_NONBLOCK)),
        ("mkdir", |name| create_call(name, Dir, 0o755)),
    ];
    table.into_iter().map(|(name, call)| PathCall { name, call })
}

impl CaseSession<'_> {
    /// The filesystem's block size in bytes.
    pub(super) fn block(&self) -> u64 {
        self.env.params.block_bytes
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
        self.setup([SetUser(caller)])
    }

    pub(super) fn pwrite(&self, fd: FdSlot, at: u64, len: u64) -> FsCall {
        Write { fd, at: Some(at), data: self.data(len), iovecs: 1 }
    }

    pub(super) fn write(&self, fd: FdSlot, len: u64) -> FsCall {
        Write { fd, at: None, data: self.data(len), iovecs: 1 }
    }

    pub(super) fn store(&self, at: u64, len: u64) -> FsCall {
        FsCall::Store { at, data: self.data(len) }
    }

    pub(super) fn set_xattr(&self, target: FileRef, name: &str, len: u64, flags: i32) -> FsCall {
        set_xattr_to(target, name, XattrValue::Data(self.data(len)), flags)
    }

    /// Creates a file of `len` bytes, and leaves it open for reading and writing.
    pub(super) fn open_file(&mut self, fd: FdSlot, name: &str, len: u64) -> CaseResult {
        self.setup([open(fd, name, O_RDWR | O_CREAT | O_EXCL)])?;
        self.setup((len > 0).then(|| self.pwrite(fd, 0, len)))
    }

    pub(super) fn create_file(&mut self, name: &str, len: u64) -> CaseResult {
        self.open_file(TEMP_FD, name, len)?;
        self.setup([Close(TEMP_FD)])
    }

    pub(super) fn create(&mut self, name: &str, kind: FileKind) -> CaseResult {
        match kind {
            File => self.create_file(name, 10),
            Dir => self.create_dir(name, 0o755),
            _ => self.setup([create_call(name, kind, 0o644)]),
        }
    }

    pub(super) fn create_dir(&mut self, name: &str, mode: u32) -> CaseResult {
        self.setup([create_call(name, Dir, mode)])?;
        // Other users must be able to write to a 0777 directory, even if mkdir applies the wrong
        // mode.
        if mode == 0o777 && self.has_feature(Feature::Modes) {
            self.setup([chmod(name, mode)])?;
        }
        Ok(())
    }

    /// Creates `fixture` at `name`. A link's target or second name is `name` plus `.other`.
    pub(super) fn create_fixture(&mut self, name: &str, fixture: FileFixture) -> CaseResult {
        let other = format!("{name}.other");
        match fixture {
            FileFixture::Missing => Ok(()),
            FileFixture::Plain(kind) => self.create(name, kind),
            FileFixture::NonEmptyDir => {
                self.create_dir(name, 0o755)?;
                self.create_file(&format!("{name}/inside"), 10)
            }
            FileFixture::HardLinked => {
                self.create_file(name, 10)?;
                self.setup([link(name, &other)])
            }
            FileFixture::LinkToFile | FileFixture::LinkToDir => {
                self.create(&other, if fixture == FileFixture::LinkToDir { Dir } else { File })?;
                self.setup([symlink(other.rsplit('/').next().unwrap_or_default(), name)])
            }
        }
    }

    /// Sets the mode of `name`, which `Regular` owns, and then becomes `caller`. For any
    /// other caller, the file first gets the shared group, so that the group or other bits apply.
    pub(super) fn chmod_and_set_user(
        &mut self,
        name: &str,
        mode: u32,
        caller: TestUser,
    ) -> CaseResult {
        if caller != Regular {
            self.need(Feature::OtherUsers)?;
            self.setup([Chown { target: path(name), uid: None, gid: Some(SHARED_GID) }])?;
        }
        self.setup([chmod(name, mode), SetUser(caller)])
    }

    pub(super) fn stat(&mut self, target: FileRef) -> CaseResult<FileStat> {
        match self.call_ok(Stat(target))? {
            CallOutput::Stat(stat) => Ok(stat),
            other => Err(CaseStop::Invalid(format!("stat returned {other:?}"))),
        }
    }

    /// Makes `call`, and returns its numeric result if it succeeds.
    pub(super) fn call_for_number(&mut self, call: FsCall) -> CaseResult<Option<u64>> {
        Ok(if let Ok(CallOutput::Number(number)) = self.call(call)? { Some(number) } else { None })
    }
}
