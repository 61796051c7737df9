//! Writes calls as C, for the excerpts in reports and for reproducers that run without brownout.

mod literals;

use self::literals::{bits, open_flags, string};
use crate::call::{
    FD_SLOTS, FdSlot, FileLockApi, FileRef, FsCall, LockArgs, NewTime, RaceKind, TEST_DEVICE,
    TestData, XattrValue,
};
use crate::identity::{Credentials, MEMBER, STRANGER};

/// The C helper functions, separated by blank lines. Each starts with a comment that gives its
/// name, and may use the helpers before it.
const HELPERS: &str = include_str!("c_source/helpers.c");

/// Optional headers, each with the text whose presence in a program requires it.
const HEADERS: [(&str, &str); 9] = [
    ("xattr(", "sys/xattr.h"),
    ("MAP_", "sys/mman.h"),
    ("flock(", "sys/file.h"),
    ("ioctl(", "sys/ioctl.h"),
    ("FICLONE", "linux/fs.h"),
    ("FS_IOC", "linux/fs.h"),
    ("makedev(", "sys/sysmacros.h"),
    ("wait(", "sys/wait.h"),
    ("iovec", "sys/uio.h"),
];

fn pattern(TestData { start, len }: TestData) -> String {
    format!("pattern({start}), {len}")
}

/// A call of `name` in the form that suits `target`, such as `lchown` or `fchown`. `rest` holds the
/// remaining arguments.
fn call_on(target: &FileRef, name: &str, rest: &str) -> String {
    match target {
        FileRef::Path(path) => format!("{name}({}, {rest})", string(path)),
        FileRef::NoFollow(path) => format!("l{name}({}, {rest})", string(path)),
        FileRef::Fd(fd) => format!("f{name}({fd}, {rest})"),
    }
}

/// A call of `name`, which is `read` or `write`, in its plain, positioned or vectored form.
/// `buffer` holds the address and the length.
fn transfer(name: &str, fd: FdSlot, buffer: String, at: Option<u64>, iovecs: usize) -> String {
    match (at, iovecs) {
        (None, 1) => format!("{name}({fd}, {buffer})"),
        (Some(at), 1) => format!("p{name}({fd}, {buffer}, {at})"),
        (None, _) => format!("{name}v({fd}, pieces({buffer}, {iovecs}), {iovecs})"),
        (Some(at), _) => format!("p{name}v({fd}, pieces({buffer}, {iovecs}), {iovecs}, {at})"),
    }
}

fn value(value: XattrValue) -> String {
    match value {
        XattrValue::Data(bytes) => pattern(bytes),
        XattrValue::Acl(acl) => {
            let digits = acl.map(|bits| bits.to_string()).concat();
            format!("acl({MEMBER}, {STRANGER}, \"{digits}\"), 52")
        }
    }
}

fn utimes(target: &FileRef, times: [NewTime; 2]) -> String {
    let [atime, mtime] = times.map(|time| match time {
        NewTime::Now => "0, UTIME_NOW".to_owned(),
        NewTime::Omit => "0, UTIME_OMIT".to_owned(),
        NewTime::At(seconds, rest) => format!("{seconds}, {rest}"),
    });
    let (path, flags) = match target {
        FileRef::Fd(fd) => return format!("futimens({fd}, times({atime}, {mtime}))"),
        FileRef::Path(path) => (path, "0"),
        FileRef::NoFollow(path) => (path, "AT_SYMLINK_NOFOLLOW"),
    };
    format!("utimensat(AT_FDCWD, {}, times({atime}, {mtime}), {flags})", string(path))
}

fn lock(fd: FdSlot, LockArgs { kind, mode, at, len }: LockArgs) -> String {
    let (operation, record) =
        [("LOCK_SH", "F_RDLCK"), ("LOCK_EX", "F_WRLCK"), ("LOCK_UN", "F_UNLCK")][mode as usize];
    match kind {
        FileLockApi::Flock => format!("flock({fd}, {operation} | LOCK_NB)"),
        FileLockApi::Ofd => format!("lock({fd}, F_OFD_SETLK, {record}, {at}, {len})"),
        FileLockApi::Process => format!("lock({fd}, F_SETLK, {record}, {at}, {len})"),
        FileLockApi::Child => format!("lock_in_child({fd}, {record}, {at}, {len})"),
    }
}

/// `call` as a C expression that is negative, with `errno` set, if the call fails.
pub(crate) fn expression(call: &FsCall, invoker: &Credentials) -> String {
    let id = |id: &Option<u32>| id.map_or(-1, i64::from);
    match call {
        FsCall::SetUser(_) if !invoker.is_privileged => "getuid()".to_owned(),
        FsCall::SetUser(caller) => {
            let Credentials { uid, gid, groups, .. } = caller.credentials(invoker);
            format!("become({uid}, {gid}, {})", groups.first().unwrap_or(&gid))
        }
        FsCall::Umask(mask) => format!("umask(0{mask:03o})"),
        FsCall::WaitForClock { .. } => "sleep(2)".to_owned(),
        FsCall::Remount => "remount()".to_owned(),
        FsCall::Open { fd, path, flags, mode } => {
            let creates = flags & libc::O_CREAT != 0 || flags & libc::O_TMPFILE == libc::O_TMPFILE;
            let mode = if creates { format!(", 0{mode:03o}") } else { String::new() };
            format!("{fd} = open({}, {}{mode})", string(path), open_flags(*flags))
        }
        FsCall::Close(fd) => format!("close({fd})"),
        FsCall::Mkdir { path, mode } => format!("mkdir({}, 0{mode:03o})", string(path)),
        FsCall::Mknod { path, kind, mode } => {
            let device =
                if kind.is_device() { format!("makedev{TEST_DEVICE:?}") } else { "0".to_owned() };
            let types = ["REG", "DIR", "LNK", "IFO", "SOCK", "CHR", "BLK"];
            format!(
                "mknod({}, S_IF{} | 0{mode:03o}, {device})",
                string(path),
                types[*kind as usize]
            )
        }
        FsCall::Bind(path) => format!("bind_socket({})", string(path)),
        FsCall::Symlink { target, path } => {
            format!("symlink({}, {})", string(target), string(path))
        }
        FsCall::Link { from, to } => match (from, string(to)) {
            (FileRef::NoFollow(from), to) => format!("link({}, {to})", string(from)),
            (FileRef::Path(from), to) => {
                format!("linkat(AT_FDCWD, {}, AT_FDCWD, {to}, AT_SYMLINK_FOLLOW)", string(from))
            }
            (FileRef::Fd(fd), to) => format!("link_open_file({fd}, {to})"),
        },
        FsCall::Unlink(path) => format!("unlink({})", string(path)),
        FsCall::Rmdir(path) => format!("rmdir({})", string(path)),
        FsCall::Rename { from, to, flags: 0 } => {
            format!("rename({}, {})", string(from), string(to))
        }
        FsCall::Rename { from, to, flags } => {
            let names = [(1, "NOREPLACE"), (2, "EXCHANGE"), (4, "WHITEOUT")];
            let flags = bits(flags.cast_signed(), "RENAME_", &names);
            format!("renameat2(AT_FDCWD, {}, AT_FDCWD, {}, {flags})", string(from), string(to))
        }
        FsCall::Bulk { prefix, count, width, stride, removes } => {
            let action = if *removes { "unlink" } else { "touch" };
            format!("for_many({action}, {}, {count}, {width}, {stride})", string(prefix))
        }
        FsCall::Chmod { target, mode } => call_on(target, "chmod", &format!("0{mode:03o}")),
        FsCall::Chown { target, uid, gid } => {
            call_on(target, "chown", &format!("{}, {}", id(uid), id(gid)))
        }
        FsCall::Utimes { target, times } => utimes(target, *times),
        FsCall::Access { path, mode } => {
            let mode = bits(mode.cast_signed(), "", &[(4, "R_OK"), (2, "W_OK"), (1, "X_OK")]);
            format!("access({}, {mode})", string(path))
        }
        FsCall::Stat(target) => call_on(target, "stat", "&st"),
        FsCall::Statx(path) => format!("show_statx({})", string(path)),
        FsCall::Statfs => "show_statvfs()".to_owned(),
        FsCall::ReadLink(path) => format!("readlink({}, (char *)buffer, 4096)", string(path)),
        FsCall::Truncate { target, size } => call_on(target, "truncate", &size.to_string()),
        FsCall::Write { fd, at, data, iovecs } => {
            transfer("write", *fd, pattern(*data), *at, *iovecs)
        }
        FsCall::Read { fd, at, len, iovecs } => {
            transfer("read", *fd, format!("buffer, {len}"), *at, *iovecs)
        }
        FsCall::ReadFile { path, at, len } => {
            format!("read_file({}, buffer, {len}, {at})", string(path))
        }
        FsCall::Seek { fd, offset, whence } => {
            let whence = ["SET", "CUR", "END", "DATA", "HOLE"][*whence as usize];
            format!("lseek({fd}, {offset}, SEEK_{whence})")
        }
        FsCall::Fdatasync(fd) => format!("fdatasync({fd})"),
        FsCall::NameRoundTrip(name) => format!("name_round_trip({})", literals::quoted(name)),
        FsCall::Evict(fd) => format!("sync_and_evict({fd})"),
        FsCall::Fallocate { fd, mode, at, len } => {
            let modes = [
                (2, "PUNCH_HOLE"),
                (8, "COLLAPSE_RANGE"),
                (16, "ZERO_RANGE"),
                (32, "INSERT_RANGE"),
                (64, "UNSHARE_RANGE"),
                (1, "KEEP_SIZE"),
            ];
            format!("fallocate({fd}, {}, {at}, {len})", bits(*mode, "FALLOC_FL_", &modes))
        }
        FsCall::Copy { from, from_at, to, to_at, len } => {
            format!(
                "copy_file_range({from}, &(off_t){{{from_at}}}, {to}, &(off_t){{{to_at}}}, {len}, 0)"
            )
        }
        FsCall::Reflink { from, to } => format!("ioctl({to}, FICLONE, {from})"),
        FsCall::Mmap { fd, at, len, shared, writable } => {
            let access = if *writable { "PROT_READ | PROT_WRITE" } else { "PROT_READ" };
            let kind = if *shared { "SHARED" } else { "PRIVATE" };
            format!("map_file({fd}, {at}, {len}, {access}, MAP_{kind})")
        }
        FsCall::Store { at, data } => format!("map_store({at}, {})", pattern(*data)),
        FsCall::Load { at, len } => format!("map_load({at}, buffer, {len})"),
        FsCall::ProbePage { at } => format!("map_probe({at})"),
        FsCall::Msync => "msync(map, map_len, MS_SYNC)".to_owned(),
        FsCall::Munmap => "munmap(map, map_len)".to_owned(),
        FsCall::SetXattr { target, name, value: set, flags } => {
            let flags = bits(flags.cast_signed(), "XATTR_", &[(1, "CREATE"), (2, "REPLACE")]);
            call_on(target, "setxattr", &format!("{}, {}, {flags}", string(name), value(*set)))
        }
        FsCall::GetXattr { target, name, buf_len } => {
            call_on(target, "getxattr", &format!("{}, buffer, {buf_len}", string(name)))
        }
        FsCall::ListXattr { target, buf_len } => {
            call_on(target, "listxattr", &format!("(char *)buffer, {buf_len}"))
        }
        FsCall::RemoveXattr { target, name } => call_on(target, "removexattr", &string(name)),
        FsCall::Lock(fd, args) => lock(*fd, *args),
        FsCall::TestLock { fd, at, len } => {
            format!("lock({fd}, F_OFD_GETLK, F_WRLCK, {at}, {len})")
        }
        FsCall::List { fd, buf_len, mode, .. } => {
            let mode = ["ONE_BATCH", "TO_END", "REMOVING", "SEEKING"][*mode as usize];
            format!("list({fd}, {buf_len}, {mode})")
        }
        FsCall::ListDir(path) => format!("list_dir({})", string(path)),
        FsCall::Fiemap(fd) => format!("show_extents({fd})"),
        FsCall::Ioctl(fd) => format!("ioctl({fd}, {:#x}, 0)", brownout_sys::UNASSIGNED_IOCTL),
        FsCall::GetHandle(path) => format!("take_handle({})", string(path)),
        FsCall::OpenHandle { forged } => format!("open_handle({forged:#x})"),
        FsCall::InstallProgram(path) => format!("install_true({})", string(path)),
        FsCall::Exec(path) => format!("run({})", string(path)),
        FsCall::Race(RaceKind::Append) => "race_to_append()".to_owned(),
        FsCall::Race(RaceKind::Replace) => "race_to_replace()".to_owned(),
        // `race_to_win` in helpers.c selects its operation by the lower-case name of the variant.
        FsCall::Race(race) => format!("race_to_win(\"{race:?}\")").to_lowercase(),
    }
}

/// The name of the function that `expression` calls.
pub(crate) fn function_name(expression: &str) -> &str {
    expression.split('(').next().and_then(|head| head.rsplit(' ').next()).unwrap_or_default()
}

/// A C program that makes `calls` and prints the result of each. It ends by printing `finding`.
pub(crate) fn program(
    calls: &[FsCall],
    invoker: &Credentials,
    finding: &str,
    offset: Option<u64>,
) -> String {
    let mut body = String::new();
    for call in calls {
        let text = expression(call, invoker);
        // If the wrong call is a `stat`, print the result of each identical call, to show what changed.
        body += &match call {
            FsCall::Stat(_) if Some(call) == calls.last() => {
                format!("  if (TRY({text}) == 0) show_stat();\n")
            }
            _ => format!("  TRY({text});\n"),
        };
    }
    body += &match (calls.last(), offset) {
        (Some(FsCall::ListXattr { .. } | FsCall::ReadLink(_)), _) => "  show_text();\n".to_owned(),
        (_, Some(offset)) => format!("  show_bytes({offset});\n"),
        _ => String::new(),
    };
    let mut slots = Vec::from_iter((0..FD_SLOTS).map(|slot| FdSlot(slot).to_string()));
    slots.retain(|name| body.contains(&format!("TRY({name} =")));
    let declared =
        if slots.is_empty() { String::new() } else { format!("  int {};\n", slots.join(", ")) };
    let mut text = format!(
        "int main(void) {{\n{declared}  umask(0), chmod(\".\", 0777);\n{body}  puts({});\n}}\n",
        literals::quoted(finding)
    );
    for helper in HELPERS.rsplit("\n\n") {
        let (names, definition) = helper.trim().split_once('\n').unwrap_or_default();
        let is_word = |name: &str| {
            text.split(|ch: char| !ch.is_ascii_alphanumeric() && ch != '_').any(|word| word == name)
        };
        if names.split(' ').skip(1).any(is_word) {
            text = format!("{definition}\n{text}");
        }
    }
    let more = HEADERS.iter().filter(|(word, _)| text.contains(word)).map(|(_, header)| *header);
    let usual = ["errno.h", "fcntl.h", "stdio.h", "stdlib.h", "string.h", "sys/stat.h", "unistd.h"];
    let includes: String =
        usual.into_iter().chain(more).map(|name| format!("#include <{name}>\n")).collect();
    format!(
        "// Build with cc, and run in an empty directory{}.\n#define _GNU_SOURCE\n{includes}{text}",
        if invoker.is_privileged { ", as root" } else { "" }
    )
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;
    use crate::call::{FileKind, LockMode};
    use crate::identity::TestUser;

    /// Covers every helper function and every optional header.
    #[test]
    fn a_program_of_any_one_call_compiles() {
        let (fd, name, data) = (FdSlot(0), || "x".to_owned(), TestData { start: 1, len: 9 });
        let mode = LockMode::Shared;
        let map = FsCall::Mmap { fd, at: 0, len: 9, shared: true, writable: true };
        let calls = [
            FsCall::SetUser(TestUser::Member),
            FsCall::Remount,
            FsCall::Bind(name()),
            FsCall::Mknod { path: "n".repeat(300), kind: FileKind::Char, mode: 0 },
            FsCall::Link { from: FileRef::Fd(fd), to: name() },
            FsCall::Rename { from: name(), to: name(), flags: 2 },
            FsCall::Bulk { prefix: name(), count: 1, width: 1, stride: 1, removes: false },
            FsCall::Utimes { target: FileRef::Fd(fd), times: [NewTime::Now; 2] },
            FsCall::Stat(FileRef::Fd(fd)),
            FsCall::Statx(name()),
            FsCall::Statfs,
            FsCall::ReadLink(name()),
            FsCall::Write { fd, at: Some(1), data, iovecs: 2 },
            FsCall::ReadFile { path: name(), at: 0, len: 9 },
            FsCall::Evict(fd),
            FsCall::NameRoundTrip(vec![0xff]),
            FsCall::Fallocate { fd, mode: 3, at: 0, len: 1 },
            FsCall::Copy { from: fd, from_at: 0, to: fd, to_at: 1, len: 1 },
            FsCall::Reflink { from: fd, to: fd },
            FsCall::Store { at: 0, data },
            FsCall::Load { at: 0, len: 1 },
            FsCall::ProbePage { at: 0 },
            FsCall::Msync,
            FsCall::SetXattr {
                target: FileRef::Fd(fd),
                name: name(),
                value: XattrValue::Acl([6; 6]),
                flags: 1,
            },
            FsCall::Lock(fd, LockArgs { kind: FileLockApi::Child, mode, at: 0, len: 0 }),
            FsCall::Lock(fd, LockArgs { kind: FileLockApi::Flock, mode, at: 0, len: 0 }),
            FsCall::ListDir(name()),
            FsCall::Fiemap(fd),
            FsCall::Ioctl(fd),
            FsCall::GetHandle(name()),
            FsCall::OpenHandle { forged: 1 },
            FsCall::InstallProgram(name()),
            FsCall::Exec(name()),
            FsCall::Race(RaceKind::Append),
            FsCall::Race(RaceKind::Replace),
            FsCall::Race(RaceKind::Link),
        ];
        let invoker = Credentials { uid: 0, gid: 0, groups: Vec::new(), is_privileged: true };
        for call in calls {
            let mut calls = vec![FsCall::Open { fd, path: name(), flags: 0, mode: 0 }];
            if let FsCall::Store { .. }
            | FsCall::Load { .. }
            | FsCall::ProbePage { .. }
            | FsCall::Msync = call
            {
                calls.push(map.clone());
            }
            calls.push(call);
            let text = program(&calls, &invoker, "\"said\"", Some(0));
            let mut compiler = Command::new("cc")
                .args(["-S", "-o/dev/null", "-Wall", "-Werror", "-xc", "-"])
                .stdin(Stdio::piped())
                .spawn()
                .unwrap();
            compiler.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
            assert!(compiler.wait().unwrap().success(), "{text}");
        }
    }
}
