//! The system calls that can change a file or look at one, and what their arguments mean.

use std::collections::HashMap;
use std::sync::LazyLock;

use brownout_model::{Mode, Span, SyncScope};
use brownout_sys::ptrace::Trap;

use crate::numbers::*;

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

/// Where the bytes of a read or a write are in the caller's memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    Buffer { pointer: u64, len: u64 },
    Vector { pointer: u64, count: u64 },
}

/// What a copy reads: `fd`, at the offset that `pointer` points to unless it is null.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tap {
    pub(crate) fd: i32,
    pub(crate) pointer: u64,
    /// Which of the call's arguments is the length.
    pub(crate) len_at: usize,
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
        from: Tap,
    },
    /// With no `offset` it reads at the descriptor's position.
    Read {
        fd: i32,
        into: Source,
        offset: Option<u64>,
    },
    /// Learns something of a file or directory, besides a file's bytes.
    Look(Target),
    Close(i32),
    /// Asks for memory. `brk` says no by returning the old break, and not an error.
    Grow {
        is_brk: bool,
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
    Hint {
        fd: i32,
        /// The bytes whose errors it waits for, and so takes from the next sync.
        awaited: Option<Span>,
    },
    Map {
        fd: i32,
        writable: bool,
    },
    /// Maps a file privately, which reads it and cannot change it.
    MapPrivately(i32),
    MakeWritable(Span),
    SyncMapping(Span),
    Submit {
        context: u64,
        count: u64,
        list: u64,
    },
    DestroyContext(u64),
    SetUpRing,
}

/// A trapped call, with the name that reports give it.
pub(crate) struct Entry {
    trap: Trap,
    pub(crate) name: &'static str,
    pub(crate) decode: fn(&[u64; 6]) -> Call,
}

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

fn read(a: &[u64; 6], offset: Option<u64>) -> Call {
    Call::Read { fd: a[0] as i32, into: Source::Buffer { pointer: a[1], len: a[2] }, offset }
}

fn scatter(a: &[u64; 6], offset: Option<u64>) -> Call {
    Call::Read { fd: a[0] as i32, into: Source::Vector { pointer: a[1], count: a[2] }, offset }
}

/// The calls at which programs stop in `mode`.
pub(crate) fn traps(mode: &Mode) -> Vec<Trap> {
    let of = |entries: &'static [Entry]| entries.iter().map(|entry| entry.trap);
    let mut traps: Vec<Trap> = of(CHANGES).collect();
    if !matches!(mode, Mode::Plain) {
        traps.extend(of(READS).chain([SYS_open, SYS_openat].map(Trap::Always)));
    }
    if matches!(mode, Mode::First) {
        traps.push(Trap::AnyBit { number: SYS_mmap, argument: 3, bits: MAP_PRIVATE as u32 });
    }
    if matches!(mode, Mode::Survey | Mode::Inject(_)) {
        traps.extend(of(OTHERS).chain([Trap::AnyBit {
            number: SYS_mmap,
            argument: 3,
            bits: MAP_ANONYMOUS as u32,
        }]));
    }
    traps.retain(|trap| trap.number() != ABSENT);
    traps
}

/// The call with this number. A filter of the program's own can stop it at others too.
pub(crate) fn entry(number: i64, arguments: &[u64; 6]) -> Option<&'static Entry> {
    static BY_NUMBER: LazyLock<HashMap<i64, &Entry>> = LazyLock::new(|| {
        [CHANGES, READS, OTHERS]
            .into_iter()
            .flatten()
            .map(|entry| (entry.trap.number(), entry))
            .filter(|(number, _)| *number != ABSENT)
            .collect()
    });
    if number == SYS_ioctl {
        let request = arguments[1] as u32;
        return CHANGES
            .iter()
            .find(|entry| matches!(entry.trap, Trap::Equal { value, .. } if value == request));
    }
    BY_NUMBER.get(&number).copied()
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

const fn flags_ioctl(request: u32) -> Entry {
    Entry {
        trap: Trap::Equal { number: SYS_ioctl, argument: 1, value: request },
        name: "chattr",
        decode: |a| attr(fd(a[0])),
    }
}

#[rustfmt::skip]
const CHANGES: &[Entry] = &[
    always(SYS_write, "write", |a| Call::Write { fd: a[0] as i32, source: Source::Buffer { pointer: a[1], len: a[2] }, offset: None, flags: 0 }),
    always(SYS_pwrite64, "write", |a| Call::Write { fd: a[0] as i32, source: Source::Buffer { pointer: a[1], len: a[2] }, offset: Some(a[3]), flags: 0 }),
    always(SYS_writev, "write", |a| vector(a, None, 0)),
    always(SYS_pwritev, "write", |a| vector(a, Some(a[3]), 0)),
    always(SYS_pwritev2, "write", |a| vector(a, Some(a[3]).filter(|&offset| offset != u64::MAX), a[5])),
    always(SYS_sendfile, "sendfile", |a| Call::Copy { fd: a[0] as i32, pointer: 0, may_block: true, from: Tap { fd: a[1] as i32, pointer: a[2], len_at: 3 } }),
    always(SYS_splice, "splice", |a| Call::Copy { fd: a[2] as i32, pointer: a[3], may_block: true, from: Tap { fd: a[0] as i32, pointer: a[1], len_at: 4 } }),
    always(SYS_copy_file_range, "copy", |a| Call::Copy { fd: a[2] as i32, pointer: a[3], may_block: false, from: Tap { fd: a[0] as i32, pointer: a[1], len_at: 4 } }),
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
    flags_ioctl(FS_IOC_SETFLAGS as u32),
    flags_ioctl(FS_IOC_FSSETXATTR),
    always(SYS_FILE_SETATTR, "chattr", |a| attr(path_at(a[0], a[1], a[4]))),

    always(SYS_fsync, "fsync", |a| Call::Sync { fd: a[0] as i32, scope: SyncScope::Full }),
    always(SYS_fdatasync, "fdatasync", |a| Call::Sync { fd: a[0] as i32, scope: SyncScope::Data }),
    always(SYS_sync, "sync", |_| Call::SyncAll),
    always(SYS_syncfs, "syncfs", |a| Call::SyncFilesystem(a[0] as i32)),
    always(SYS_sync_file_range, "sync_file_range", |a| Call::Hint {
        fd: a[0] as i32,
        awaited: (a[3] as u32 & (SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WAIT_AFTER) != 0)
            .then(|| if a[2] == 0 { Span { start: a[1].min(Span::ALL.end), ..Span::ALL } } else { Span::at(a[1], a[2]) }),
    }),

    any_bit(SYS_mmap, 3, MAP_SHARED, "store", |a| match a[3] as i32 & MAP_ANONYMOUS {
        0 if a[3] as i32 & MAP_SHARED == 0 => Call::MapPrivately(a[4] as i32),
        0 => Call::Map { fd: a[4] as i32, writable: a[2] as i32 & PROT_WRITE != 0 },
        _ => Call::Grow { is_brk: false },
    }),
    any_bit(SYS_mprotect, 2, PROT_WRITE, "store", |a| Call::MakeWritable(Span::at(a[0], a[1]))),
    any_bit(SYS_pkey_mprotect, 2, PROT_WRITE, "store", |a| Call::MakeWritable(Span::at(a[0], a[1]))),
    any_bit(SYS_msync, 2, MS_SYNC, "msync", |a| Call::SyncMapping(Span::at(a[0], a[1]))),

    always(SYS_io_submit, "io_submit", |a| Call::Submit { context: a[0], count: a[1], list: a[2] }),
    always(SYS_io_destroy, "io_destroy", |a| Call::DestroyContext(a[0])),
    always(SYS_io_uring_setup, "io_uring_setup", |_| Call::SetUpRing),
];

#[rustfmt::skip]
const READS: &[Entry] = &[
    always(SYS_read, "read", |a| read(a, None)),
    always(SYS_pread64, "read", |a| read(a, Some(a[3]))),
    always(SYS_readv, "read", |a| scatter(a, None)),
    always(SYS_preadv, "read", |a| scatter(a, Some(a[3]))),
    always(SYS_preadv2, "read", |a| scatter(a, Some(a[3]).filter(|&offset| offset != u64::MAX))),
];

/// These matter only because they can fail.
#[rustfmt::skip]
const OTHERS: &[Entry] = &[
    always(SYS_stat, "stat", |a| Call::Look(path(a[0], true))),
    always(SYS_lstat, "stat", |a| Call::Look(path(a[0], false))),
    always(SYS_fstat, "stat", |a| Call::Look(fd(a[0]))),
    always(SYS_newfstatat, "stat", |a| Call::Look(path_at(a[0], a[1], a[3]))),
    always(SYS_statx, "stat", |a| Call::Look(path_at(a[0], a[1], a[2]))),
    always(SYS_access, "access", |a| Call::Look(path(a[0], true))),
    always(SYS_faccessat, "access", |a| Call::Look(path_at(a[0], a[1], 0))),
    always(SYS_faccessat2, "access", |a| Call::Look(path_at(a[0], a[1], a[3]))),
    always(SYS_readlink, "readlink", |a| Call::Look(path(a[0], false))),
    always(SYS_readlinkat, "readlink", |a| Call::Look(Target { at: at(a[0], a[1]), follow: false })),
    always(SYS_getdents, "readdir", |a| Call::Look(fd(a[0]))),
    always(SYS_getdents64, "readdir", |a| Call::Look(fd(a[0]))),
    always(SYS_close, "close", |a| Call::Close(a[0] as i32)),
    always(SYS_brk, "allocate", |_| Call::Grow { is_brk: true }),
    always(SYS_mremap, "allocate", |_| Call::Grow { is_brk: false }),
];
