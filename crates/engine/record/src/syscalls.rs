//! The table of system calls that change or inspect files, and how to decode their arguments.

use std::collections::HashMap;
use std::sync::LazyLock;

use brownout_model::{ByteSpan, RecordMode, SyncScope};
use brownout_sys::ptrace::SeccompRule;

use crate::numbers::*;

/// A path argument: a pointer to the string, and the directory descriptor for a relative path.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PathArg {
    pub(crate) dir: i32,
    pub(crate) pointer: u64,
}

/// An argument that names an existing file. An empty or null path means the descriptor itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FileArg {
    pub(crate) at: PathArg,
    pub(crate) follow: bool,
}

/// The buffer or `iovec` array of a read or a write, in the tracee's memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum UserBuffer {
    Contiguous { pointer: u64, len: u64 },
    Iovec { pointer: u64, count: u64 },
}

/// The input of an in-kernel copy: `fd`, at the offset stored at `pointer` unless that is null.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CopySource {
    pub(crate) fd: i32,
    pub(crate) pointer: u64,
    /// The index of the call's length argument.
    pub(crate) len_argument: usize,
}

/// A system call with its arguments decoded. Calls with the same effect share a variant.
#[derive(Clone, Copy, Debug)]
pub(crate) enum DecodedCall {
    Open {
        at: PathArg,
        flags: i32,
    },
    Openat2 {
        at: PathArg,
        how: u64,
    },
    /// `mkdir`, `symlink` or `mknod`.
    MakeNode(PathArg),
    Bind {
        pointer: u64,
        len: u64,
    },
    Link {
        from: FileArg,
        to: PathArg,
    },
    Unlink(PathArg),
    Rename {
        from: PathArg,
        to: PathArg,
        flags: u32,
    },
    /// With no `offset`, the write is at the descriptor's position.
    Write {
        fd: i32,
        source: UserBuffer,
        offset: Option<u64>,
        flags: i32,
    },
    /// An in-kernel copy to `fd`, at the offset stored at `pointer` unless that is null.
    Copy {
        fd: i32,
        pointer: u64,
        may_block: bool,
        from: CopySource,
    },
    /// With no `offset`, the read is at the descriptor's position.
    Read {
        fd: i32,
        into: UserBuffer,
        offset: Option<u64>,
    },
    /// `stat`, `access`, `readlink` or `getdents`.
    Inspect(FileArg),
    Close(i32),
    /// `brk`, `mremap` or an anonymous `mmap`. `brk` fails by returning the old break, not an
    /// error.
    AllocateMemory {
        is_brk: bool,
    },
    /// A reflink ioctl. Its effect is read back from the file rather than predicted.
    Reflink(i32),
    Resize {
        target: FileArg,
        size: u64,
    },
    Fallocate {
        fd: i32,
        mode: i32,
        span: ByteSpan,
    },
    Attr {
        target: FileArg,
        sets_time: bool,
    },
    Sync {
        fd: i32,
        scope: SyncScope,
    },
    SyncAll,
    Syncfs(i32),
    SyncFileRange {
        fd: i32,
        /// The range that the call waits for. The call consumes any writeback error in that range,
        /// so the next sync does not report it.
        awaited: Option<ByteSpan>,
    },
    MapShared {
        fd: i32,
        writable: bool,
    },
    /// A private file mapping, which reads the file but cannot change it.
    MapPrivate(i32),
    Mprotect(ByteSpan),
    Msync(ByteSpan),
    IoSubmit {
        context: u64,
        count: u64,
        list: u64,
    },
    IoDestroy(u64),
    IoUringSetup,
}

/// One intercepted system call: its seccomp rule, its name in reports, and its argument decoder.
pub(crate) struct SyscallSpec {
    rule: SeccompRule,
    pub(crate) name: &'static str,
    pub(crate) decode: fn(&[u64; 6]) -> DecodedCall,
}

/// The bit that distinguishes `O_TMPFILE` from `O_DIRECTORY`, which it includes.
pub(crate) const TMPFILE_BIT: i32 = O_TMPFILE & !O_DIRECTORY;
pub(crate) const MODIFYING_OPEN_FLAGS: i32 = O_CREAT | O_TRUNC | TMPFILE_BIT;

fn cwd(pointer: u64) -> PathArg {
    PathArg { dir: AT_FDCWD, pointer }
}

fn at(dir: u64, pointer: u64) -> PathArg {
    PathArg { dir: dir as i32, pointer }
}

fn path(pointer: u64, follow: bool) -> FileArg {
    FileArg { at: cwd(pointer), follow }
}

fn path_at(dir: u64, pointer: u64, flags: u64) -> FileArg {
    FileArg { at: at(dir, pointer), follow: flags as i32 & AT_SYMLINK_NOFOLLOW == 0 }
}

fn fd(fd: u64) -> FileArg {
    path_at(fd, 0, 0)
}

fn attr(target: FileArg) -> DecodedCall {
    DecodedCall::Attr { target, sets_time: false }
}

fn time(target: FileArg) -> DecodedCall {
    DecodedCall::Attr { target, sets_time: true }
}

fn writev(a: &[u64; 6], offset: Option<u64>, flags: u64) -> DecodedCall {
    DecodedCall::Write {
        fd: a[0] as i32,
        source: UserBuffer::Iovec { pointer: a[1], count: a[2] },
        offset,
        flags: flags as i32,
    }
}

fn read(a: &[u64; 6], offset: Option<u64>) -> DecodedCall {
    DecodedCall::Read {
        fd: a[0] as i32,
        into: UserBuffer::Contiguous { pointer: a[1], len: a[2] },
        offset,
    }
}

fn readv(a: &[u64; 6], offset: Option<u64>) -> DecodedCall {
    DecodedCall::Read {
        fd: a[0] as i32,
        into: UserBuffer::Iovec { pointer: a[1], count: a[2] },
        offset,
    }
}

/// The seccomp rules that stop a tracee at the calls that `mode` needs to see.
pub(crate) fn seccomp_rules(mode: &RecordMode) -> Vec<SeccompRule> {
    let rules_of = |specs: &'static [SyscallSpec]| specs.iter().map(|spec| spec.rule);
    let mut rules: Vec<SeccompRule> = rules_of(MODIFYING_CALLS).collect();
    if !matches!(mode, RecordMode::Plain) {
        rules.extend(rules_of(READ_CALLS).chain([SYS_open, SYS_openat].map(SeccompRule::Always)));
    }
    if matches!(mode, RecordMode::Baseline) {
        rules.push(SeccompRule::AnyBit { number: SYS_mmap, argument: 3, bits: MAP_PRIVATE as u32 });
    }
    if matches!(mode, RecordMode::ListFaultSites | RecordMode::Inject(_)) {
        rules.extend(rules_of(FAULT_ONLY_CALLS).chain([SeccompRule::AnyBit {
            number: SYS_mmap,
            argument: 3,
            bits: MAP_ANONYMOUS as u32,
        }]));
    }
    rules.retain(|rule| rule.number() != ABSENT);
    rules
}

/// Looks up a system call. It may be absent, because the tracee's own filter can stop it too.
pub(crate) fn lookup(number: i64, arguments: &[u64; 6]) -> Option<&'static SyscallSpec> {
    static BY_NUMBER: LazyLock<HashMap<i64, &SyscallSpec>> = LazyLock::new(|| {
        [MODIFYING_CALLS, READ_CALLS, FAULT_ONLY_CALLS]
            .into_iter()
            .flatten()
            .map(|spec| (spec.rule.number(), spec))
            .filter(|(number, _)| *number != ABSENT)
            .collect()
    });
    if number == SYS_ioctl {
        let request = arguments[1] as u32;
        return MODIFYING_CALLS.iter().find(
            |spec| matches!(spec.rule, SeccompRule::Equal { value, .. } if value == request),
        );
    }
    BY_NUMBER.get(&number).copied()
}

const fn always(
    number: i64,
    name: &'static str,
    decode: fn(&[u64; 6]) -> DecodedCall,
) -> SyscallSpec {
    SyscallSpec { rule: SeccompRule::Always(number), name, decode }
}

const fn any_bit(
    number: i64,
    argument: u32,
    bits: i32,
    name: &'static str,
    decode: fn(&[u64; 6]) -> DecodedCall,
) -> SyscallSpec {
    SyscallSpec { rule: SeccompRule::AnyBit { number, argument, bits: bits as u32 }, name, decode }
}

const fn clone_ioctl(request: u32) -> SyscallSpec {
    SyscallSpec {
        rule: SeccompRule::Equal { number: SYS_ioctl, argument: 1, value: request },
        name: "clone",
        decode: |a| DecodedCall::Reflink(a[0] as i32),
    }
}

const fn flags_ioctl(request: u32) -> SyscallSpec {
    SyscallSpec {
        rule: SeccompRule::Equal { number: SYS_ioctl, argument: 1, value: request },
        name: "chattr",
        decode: |a| attr(fd(a[0])),
    }
}

#[rustfmt::skip]
const MODIFYING_CALLS: &[SyscallSpec] = &[
    always(SYS_write, "write", |a| DecodedCall::Write { fd: a[0] as i32, source: UserBuffer::Contiguous { pointer: a[1], len: a[2] }, offset: None, flags: 0 }),
    always(SYS_pwrite64, "write", |a| DecodedCall::Write { fd: a[0] as i32, source: UserBuffer::Contiguous { pointer: a[1], len: a[2] }, offset: Some(a[3]), flags: 0 }),
    always(SYS_writev, "write", |a| writev(a, None, 0)),
    always(SYS_pwritev, "write", |a| writev(a, Some(a[3]), 0)),
    always(SYS_pwritev2, "write", |a| writev(a, Some(a[3]).filter(|&offset| offset != u64::MAX), a[5])),
    always(SYS_sendfile, "sendfile", |a| DecodedCall::Copy { fd: a[0] as i32, pointer: 0, may_block: true, from: CopySource { fd: a[1] as i32, pointer: a[2], len_argument: 3 } }),
    always(SYS_splice, "splice", |a| DecodedCall::Copy { fd: a[2] as i32, pointer: a[3], may_block: true, from: CopySource { fd: a[0] as i32, pointer: a[1], len_argument: 4 } }),
    always(SYS_copy_file_range, "copy", |a| DecodedCall::Copy { fd: a[2] as i32, pointer: a[3], may_block: false, from: CopySource { fd: a[0] as i32, pointer: a[1], len_argument: 4 } }),
    clone_ioctl(FICLONE as u32),
    clone_ioctl(FICLONERANGE as u32),
    always(SYS_truncate, "truncate", |a| DecodedCall::Resize { target: path(a[0], true), size: a[1] }),
    always(SYS_ftruncate, "truncate", |a| DecodedCall::Resize { target: fd(a[0]), size: a[1] }),
    always(SYS_fallocate, "fallocate", |a| DecodedCall::Fallocate { fd: a[0] as i32, mode: a[1] as i32, span: ByteSpan::at(a[2], a[3]) }),

    any_bit(SYS_open, 1, MODIFYING_OPEN_FLAGS, "open", |a| DecodedCall::Open { at: cwd(a[0]), flags: a[1] as i32 }),
    any_bit(SYS_openat, 2, MODIFYING_OPEN_FLAGS, "open", |a| DecodedCall::Open { at: at(a[0], a[1]), flags: a[2] as i32 }),
    always(SYS_openat2, "open", |a| DecodedCall::Openat2 { at: at(a[0], a[1]), how: a[2] }),
    always(SYS_creat, "open", |a| DecodedCall::Open { at: cwd(a[0]), flags: O_CREAT | O_TRUNC }),
    always(SYS_mkdir, "mkdir", |a| DecodedCall::MakeNode(cwd(a[0]))),
    always(SYS_mkdirat, "mkdir", |a| DecodedCall::MakeNode(at(a[0], a[1]))),
    always(SYS_mknod, "mknod", |a| DecodedCall::MakeNode(cwd(a[0]))),
    always(SYS_mknodat, "mknod", |a| DecodedCall::MakeNode(at(a[0], a[1]))),
    always(SYS_symlink, "symlink", |a| DecodedCall::MakeNode(cwd(a[1]))),
    always(SYS_symlinkat, "symlink", |a| DecodedCall::MakeNode(at(a[1], a[2]))),
    always(SYS_bind, "bind", |a| DecodedCall::Bind { pointer: a[1], len: a[2] }),
    always(SYS_link, "link", |a| DecodedCall::Link { from: path(a[0], false), to: cwd(a[1]) }),
    always(SYS_linkat, "link", |a| DecodedCall::Link {
        from: FileArg { at: at(a[0], a[1]), follow: a[4] as i32 & AT_SYMLINK_FOLLOW != 0 },
        to: at(a[2], a[3]),
    }),
    always(SYS_unlink, "unlink", |a| DecodedCall::Unlink(cwd(a[0]))),
    always(SYS_unlinkat, "unlink", |a| DecodedCall::Unlink(at(a[0], a[1]))),
    always(SYS_rmdir, "rmdir", |a| DecodedCall::Unlink(cwd(a[0]))),
    always(SYS_rename, "rename", |a| DecodedCall::Rename { from: cwd(a[0]), to: cwd(a[1]), flags: 0 }),
    always(SYS_renameat, "rename", |a| DecodedCall::Rename { from: at(a[0], a[1]), to: at(a[2], a[3]), flags: 0 }),
    always(SYS_renameat2, "rename", |a| DecodedCall::Rename { from: at(a[0], a[1]), to: at(a[2], a[3]), flags: a[4] as u32 }),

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

    always(SYS_fsync, "fsync", |a| DecodedCall::Sync { fd: a[0] as i32, scope: SyncScope::Full }),
    always(SYS_fdatasync, "fdatasync", |a| DecodedCall::Sync { fd: a[0] as i32, scope: SyncScope::Data }),
    always(SYS_sync, "sync", |_| DecodedCall::SyncAll),
    always(SYS_syncfs, "syncfs", |a| DecodedCall::Syncfs(a[0] as i32)),
    always(SYS_sync_file_range, "sync_file_range", |a| DecodedCall::SyncFileRange {
        fd: a[0] as i32,
        awaited: (a[3] as u32 & (SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WAIT_AFTER) != 0)
            .then(|| if a[2] == 0 { ByteSpan { start: a[1].min(ByteSpan::ALL.end), ..ByteSpan::ALL } } else { ByteSpan::at(a[1], a[2]) }),
    }),

    any_bit(SYS_mmap, 3, MAP_SHARED, "store", |a| match a[3] as i32 & MAP_ANONYMOUS {
        0 if a[3] as i32 & MAP_SHARED == 0 => DecodedCall::MapPrivate(a[4] as i32),
        0 => DecodedCall::MapShared { fd: a[4] as i32, writable: a[2] as i32 & PROT_WRITE != 0 },
        _ => DecodedCall::AllocateMemory { is_brk: false },
    }),
    any_bit(SYS_mprotect, 2, PROT_WRITE, "store", |a| DecodedCall::Mprotect(ByteSpan::at(a[0], a[1]))),
    any_bit(SYS_pkey_mprotect, 2, PROT_WRITE, "store", |a| DecodedCall::Mprotect(ByteSpan::at(a[0], a[1]))),
    any_bit(SYS_msync, 2, MS_SYNC, "msync", |a| DecodedCall::Msync(ByteSpan::at(a[0], a[1]))),

    always(SYS_io_submit, "io_submit", |a| DecodedCall::IoSubmit { context: a[0], count: a[1], list: a[2] }),
    always(SYS_io_destroy, "io_destroy", |a| DecodedCall::IoDestroy(a[0])),
    always(SYS_io_uring_setup, "io_uring_setup", |_| DecodedCall::IoUringSetup),
];

#[rustfmt::skip]
const READ_CALLS: &[SyscallSpec] = &[
    always(SYS_read, "read", |a| read(a, None)),
    always(SYS_pread64, "read", |a| read(a, Some(a[3]))),
    always(SYS_readv, "read", |a| readv(a, None)),
    always(SYS_preadv, "read", |a| readv(a, Some(a[3]))),
    always(SYS_preadv2, "read", |a| readv(a, Some(a[3]).filter(|&offset| offset != u64::MAX))),
];

/// Calls that are intercepted only so that faults can be injected into them.
#[rustfmt::skip]
const FAULT_ONLY_CALLS: &[SyscallSpec] = &[
    always(SYS_stat, "stat", |a| DecodedCall::Inspect(path(a[0], true))),
    always(SYS_lstat, "stat", |a| DecodedCall::Inspect(path(a[0], false))),
    always(SYS_fstat, "stat", |a| DecodedCall::Inspect(fd(a[0]))),
    always(SYS_newfstatat, "stat", |a| DecodedCall::Inspect(path_at(a[0], a[1], a[3]))),
    always(SYS_statx, "stat", |a| DecodedCall::Inspect(path_at(a[0], a[1], a[2]))),
    always(SYS_access, "access", |a| DecodedCall::Inspect(path(a[0], true))),
    always(SYS_faccessat, "access", |a| DecodedCall::Inspect(path_at(a[0], a[1], 0))),
    always(SYS_faccessat2, "access", |a| DecodedCall::Inspect(path_at(a[0], a[1], a[3]))),
    always(SYS_readlink, "readlink", |a| DecodedCall::Inspect(path(a[0], false))),
    always(SYS_readlinkat, "readlink", |a| DecodedCall::Inspect(FileArg { at: at(a[0], a[1]), follow: false })),
    always(SYS_getdents, "readdir", |a| DecodedCall::Inspect(fd(a[0]))),
    always(SYS_getdents64, "readdir", |a| DecodedCall::Inspect(fd(a[0]))),
    always(SYS_close, "close", |a| DecodedCall::Close(a[0] as i32)),
    always(SYS_brk, "allocate", |_| DecodedCall::AllocateMemory { is_brk: true }),
    always(SYS_mremap, "allocate", |_| DecodedCall::AllocateMemory { is_brk: false }),
];
