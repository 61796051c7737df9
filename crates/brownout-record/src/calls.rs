//! The system calls that can change a file, and what their arguments mean.

use brownout_model::{Span, SyncScope};
use brownout_sys::ptrace::Trap;
use libc::*;

/// A path as a call gives it: a pointer, and the descriptor that a relative one starts from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct At {
    pub(crate) dir: i32,
    pub(crate) pointer: u64,
}

/// An existing file. An empty or null path means the descriptor itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub(crate) at: At,
    pub(crate) follow: bool,
}

/// Where a write's bytes are in the writer's memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    Buffer { pointer: u64, len: u64 },
    Vector { pointer: u64, count: u64 },
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Call {
    Open {
        at: At,
        flags: i32,
    },
    OpenHow {
        at: At,
        how: u64,
    },
    /// Makes a directory, a link or a node.
    Make(At),
    Bind {
        pointer: u64,
        len: u64,
    },
    Link {
        from: Target,
        to: At,
    },
    Unlink(At),
    Rename {
        from: At,
        to: At,
        flags: u32,
    },
    /// With no `offset` it writes at the descriptor's position.
    Write {
        fd: i32,
        source: Source,
        offset: Option<u64>,
        flags: i32,
    },
    /// Writes bytes that are not in memory, at the offset that `pointer` points to unless it is null.
    Copy {
        fd: i32,
        pointer: u64,
        may_block: bool,
    },
    /// Changes a file in a way that is easier to read back than to predict.
    Reshape(i32),
    Resize {
        target: Target,
        size: u64,
    },
    Allocate {
        fd: i32,
        mode: i32,
        span: Span,
    },
    Attr {
        target: Target,
        sets_time: bool,
    },
    Sync {
        fd: i32,
        scope: SyncScope,
    },
    SyncAll,
    SyncFilesystem(i32),
    Hint(i32),
    Map {
        fd: i32,
        writable: bool,
    },
    MakeWritable(Span),
    SyncMapping(Span),
    Submit {
        context: u64,
        count: u64,
        list: u64,
    },
    DestroyContext,
    SetUpRing,
}

/// A trapped call, with the name that reports give it.
pub(crate) struct Entry {
    pub(crate) trap: Trap,
    pub(crate) name: &'static str,
    pub(crate) decode: fn(&[u64; 6]) -> Call,
}

impl Entry {
    pub(crate) fn number(&self) -> i64 {
        let (Trap::Always(number) | Trap::AnyBit { number, .. } | Trap::Equal { number, .. }) =
            self.trap;
        number
    }
}

const SYS_SETXATTRAT: i64 = 463;
const SYS_REMOVEXATTRAT: i64 = 466;
/// `O_TMPFILE` includes `O_DIRECTORY`, which alone changes nothing.
pub(crate) const UNNAMED: i32 = O_TMPFILE & !O_DIRECTORY;
pub(crate) const OPEN_CHANGES: i32 = O_CREAT | O_TRUNC | UNNAMED;

fn cwd(pointer: u64) -> At {
    At { dir: AT_FDCWD, pointer }
}

fn at(dir: u64, pointer: u64) -> At {
    At { dir: dir as i32, pointer }
}

fn path(pointer: u64, follow: bool) -> Target {
    Target { at: cwd(pointer), follow }
}

fn path_at(dir: u64, pointer: u64, flags: u64) -> Target {
    Target { at: at(dir, pointer), follow: flags as i32 & AT_SYMLINK_NOFOLLOW == 0 }
}

fn fd(fd: u64) -> Target {
    path_at(fd, 0, 0)
}

fn attr(target: Target) -> Call {
    Call::Attr { target, sets_time: false }
}

fn time(target: Target) -> Call {
    Call::Attr { target, sets_time: true }
}

fn vector(a: &[u64; 6], offset: Option<u64>, flags: u64) -> Call {
    Call::Write {
        fd: a[0] as i32,
        source: Source::Vector { pointer: a[1], count: a[2] },
        offset,
        flags: flags as i32,
    }
}

const fn always(number: i64, name: &'static str, decode: fn(&[u64; 6]) -> Call) -> Entry {
    Entry { trap: Trap::Always(number), name, decode }
}

const fn any_bit(
    number: i64,
    argument: u32,
    bits: i32,
    name: &'static str,
    decode: fn(&[u64; 6]) -> Call,
) -> Entry {
    Entry { trap: Trap::AnyBit { number, argument, bits: bits as u32 }, name, decode }
}

const fn clone_ioctl(request: u32) -> Entry {
    Entry {
        trap: Trap::Equal { number: SYS_ioctl, argument: 1, value: request },
        name: "clone",
        decode: |a| Call::Reshape(a[0] as i32),
    }
}

#[rustfmt::skip]
pub(crate) const TABLE: &[Entry] = &[
    always(SYS_write, "write", |a| Call::Write { fd: a[0] as i32, source: Source::Buffer { pointer: a[1], len: a[2] }, offset: None, flags: 0 }),
    always(SYS_pwrite64, "write", |a| Call::Write { fd: a[0] as i32, source: Source::Buffer { pointer: a[1], len: a[2] }, offset: Some(a[3]), flags: 0 }),
    always(SYS_writev, "write", |a| vector(a, None, 0)),
    always(SYS_pwritev, "write", |a| vector(a, Some(a[3]), 0)),
    always(SYS_pwritev2, "write", |a| vector(a, Some(a[3]).filter(|&offset| offset != u64::MAX), a[5])),
    always(SYS_sendfile, "sendfile", |a| Call::Copy { fd: a[0] as i32, pointer: 0, may_block: true }),
    always(SYS_splice, "splice", |a| Call::Copy { fd: a[2] as i32, pointer: a[3], may_block: true }),
    always(SYS_copy_file_range, "copy", |a| Call::Copy { fd: a[2] as i32, pointer: a[3], may_block: false }),
    clone_ioctl(FICLONE as u32),
    clone_ioctl(FICLONERANGE as u32),
    always(SYS_truncate, "truncate", |a| Call::Resize { target: path(a[0], true), size: a[1] }),
    always(SYS_ftruncate, "truncate", |a| Call::Resize { target: fd(a[0]), size: a[1] }),
    always(SYS_fallocate, "fallocate", |a| Call::Allocate { fd: a[0] as i32, mode: a[1] as i32, span: Span::at(a[2], a[3]) }),

    any_bit(SYS_open, 1, OPEN_CHANGES, "open", |a| Call::Open { at: cwd(a[0]), flags: a[1] as i32 }),
    any_bit(SYS_openat, 2, OPEN_CHANGES, "open", |a| Call::Open { at: at(a[0], a[1]), flags: a[2] as i32 }),
    always(SYS_openat2, "open", |a| Call::OpenHow { at: at(a[0], a[1]), how: a[2] }),
    always(SYS_creat, "open", |a| Call::Open { at: cwd(a[0]), flags: O_CREAT | O_TRUNC }),
    always(SYS_mkdir, "mkdir", |a| Call::Make(cwd(a[0]))),
    always(SYS_mkdirat, "mkdir", |a| Call::Make(at(a[0], a[1]))),
    always(SYS_mknod, "mknod", |a| Call::Make(cwd(a[0]))),
    always(SYS_mknodat, "mknod", |a| Call::Make(at(a[0], a[1]))),
    always(SYS_symlink, "symlink", |a| Call::Make(cwd(a[1]))),
    always(SYS_symlinkat, "symlink", |a| Call::Make(at(a[1], a[2]))),
    always(SYS_bind, "bind", |a| Call::Bind { pointer: a[1], len: a[2] }),
    always(SYS_link, "link", |a| Call::Link { from: path(a[0], false), to: cwd(a[1]) }),
    always(SYS_linkat, "link", |a| Call::Link {
        from: Target { at: at(a[0], a[1]), follow: a[4] as i32 & AT_SYMLINK_FOLLOW != 0 },
        to: at(a[2], a[3]),
    }),
    always(SYS_unlink, "unlink", |a| Call::Unlink(cwd(a[0]))),
    always(SYS_unlinkat, "unlink", |a| Call::Unlink(at(a[0], a[1]))),
    always(SYS_rmdir, "rmdir", |a| Call::Unlink(cwd(a[0]))),
    always(SYS_rename, "rename", |a| Call::Rename { from: cwd(a[0]), to: cwd(a[1]), flags: 0 }),
    always(SYS_renameat, "rename", |a| Call::Rename { from: at(a[0], a[1]), to: at(a[2], a[3]), flags: 0 }),
    always(SYS_renameat2, "rename", |a| Call::Rename { from: at(a[0], a[1]), to: at(a[2], a[3]), flags: a[4] as u32 }),

    always(SYS_chmod, "chmod", |a| attr(path(a[0], true))),
    always(SYS_fchmod, "chmod", |a| attr(fd(a[0]))),
    always(SYS_fchmodat, "chmod", |a| attr(path_at(a[0], a[1], 0))),
    always(SYS_fchmodat2, "chmod", |a| attr(path_at(a[0], a[1], a[3]))),
    always(SYS_chown, "chown", |a| attr(path(a[0], true))),
    always(SYS_lchown, "chown", |a| attr(path(a[0], false))),
    always(SYS_fchown, "chown", |a| attr(fd(a[0]))),
    always(SYS_fchownat, "chown", |a| attr(path_at(a[0], a[1], a[4]))),
    always(SYS_utime, "utime", |a| time(path(a[0], true))),
    always(SYS_utimes, "utime", |a| time(path(a[0], true))),
    always(SYS_futimesat, "utime", |a| time(path_at(a[0], a[1], 0))),
    always(SYS_utimensat, "utime", |a| time(path_at(a[0], a[1], a[3]))),
    always(SYS_setxattr, "setxattr", |a| attr(path(a[0], true))),
    always(SYS_lsetxattr, "setxattr", |a| attr(path(a[0], false))),
    always(SYS_fsetxattr, "setxattr", |a| attr(fd(a[0]))),
    always(SYS_SETXATTRAT, "setxattr", |a| attr(path_at(a[0], a[1], a[2]))),
    always(SYS_removexattr, "removexattr", |a| attr(path(a[0], true))),
    always(SYS_lremovexattr, "removexattr", |a| attr(path(a[0], false))),
    always(SYS_fremovexattr, "removexattr", |a| attr(fd(a[0]))),
    always(SYS_REMOVEXATTRAT, "removexattr", |a| attr(path_at(a[0], a[1], a[2]))),

    always(SYS_fsync, "fsync", |a| Call::Sync { fd: a[0] as i32, scope: SyncScope::Full }),
    always(SYS_fdatasync, "fdatasync", |a| Call::Sync { fd: a[0] as i32, scope: SyncScope::Data }),
    always(SYS_sync, "sync", |_| Call::SyncAll),
    always(SYS_syncfs, "syncfs", |a| Call::SyncFilesystem(a[0] as i32)),
    always(SYS_sync_file_range, "sync_file_range", |a| Call::Hint(a[0] as i32)),

    any_bit(SYS_mmap, 3, MAP_SHARED, "store", |a| Call::Map {
        fd: if a[3] as i32 & MAP_ANONYMOUS == 0 { a[4] as i32 } else { -1 },
        writable: a[2] as i32 & PROT_WRITE != 0,
    }),
    any_bit(SYS_mprotect, 2, PROT_WRITE, "store", |a| Call::MakeWritable(Span::at(a[0], a[1]))),
    any_bit(SYS_pkey_mprotect, 2, PROT_WRITE, "store", |a| Call::MakeWritable(Span::at(a[0], a[1]))),
    any_bit(SYS_msync, 2, MS_SYNC, "msync", |a| Call::SyncMapping(Span::at(a[0], a[1]))),

    always(SYS_io_submit, "io_submit", |a| Call::Submit { context: a[0], count: a[1], list: a[2] }),
    always(SYS_io_destroy, "io_destroy", |_| Call::DestroyContext),
    always(SYS_io_uring_setup, "io_uring_setup", |_| Call::SetUpRing),
];
