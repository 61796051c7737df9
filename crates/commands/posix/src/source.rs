//! Calls as C, for people to read and for a maintainer to run without brownout.

mod literals;

use self::literals::{bits, open_flags, string};
use crate::call::{
    Call, DEVICE, Data, Fd, Hold, Listing, Locker, Race, SLOTS, Target, Time, Value,
};
use crate::identity::{Credentials, Who};

/// Definitions, with a blank line after each. One may use those before it.
const HELPERS: &str = include_str!("source/helpers.c");

/// Headers that only some programs need, each with a word that shows it.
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

fn fd(fd: Fd) -> String {
    format!("f{}", fd.0)
}

fn data(Data { start, len }: Data) -> String {
    format!("pattern({start}), {len}")
}

/// The call `name` in its form for `target`, with the arguments `rest`.
fn on(target: &Target, name: &str, rest: &str) -> String {
    match target {
        Target::Path(path) => format!("{name}({}, {rest})", string(path)),
        Target::Link(path) => format!("l{name}({}, {rest})", string(path)),
        Target::Fd(file) => format!("f{name}({}, {rest})", fd(*file)),
    }
}

fn value(value: Value) -> String {
    match value {
        Value::Data(bytes) => data(bytes),
        Value::Acl(acl) => format!(
            "acl({}, {}, \"{}\"), 52",
            Who::FRIEND,
            Who::STRANGER,
            acl.map(|bits| bits.to_string()).concat()
        ),
    }
}

fn times(times: [Time; 2]) -> String {
    let [first, second] = times.map(|time| match time {
        Time::Now => "0, UTIME_NOW".to_owned(),
        Time::Omit => "0, UTIME_OMIT".to_owned(),
        Time::At(seconds, rest) => format!("{seconds}, {rest}"),
    });
    format!("times({first}, {second})")
}

fn lock(file: Fd, by: Locker, hold: Hold, at: u64, len: u64) -> String {
    let (whole, record) =
        [("LOCK_SH", "F_RDLCK"), ("LOCK_EX", "F_WRLCK"), ("LOCK_UN", "F_UNLCK")][hold as usize];
    match by {
        Locker::Flock => format!("flock({}, {whole} | LOCK_NB)", fd(file)),
        Locker::Ofd => format!("lock({}, F_OFD_SETLK, {record}, {at}, {len})", fd(file)),
        Locker::Process => format!("lock({}, F_SETLK, {record}, {at}, {len})", fd(file)),
        Locker::Child => format!("lock_in_child({}, {record}, {at}, {len})", fd(file)),
    }
}

fn race(race: Race) -> String {
    match race {
        Race::Append => "race_to_append()".to_owned(),
        Race::Replace => "race_to_replace()".to_owned(),
        other => format!("race_to_win(\"{}\")", format!("{other:?}").to_lowercase()),
    }
}

/// `call` as an expression that is negative, with `errno` set, if it fails.
pub(crate) fn expression(call: &Call, me: &Credentials) -> String {
    let id = |id: &Option<u32>| id.map_or(-1, i64::from);
    match call {
        Call::As(_) if !me.is_privileged => "getuid()".to_owned(),
        Call::As(who) => {
            let Credentials { uid, gid, groups, .. } = who.credentials(me);
            format!("become({uid}, {gid}, {})", groups.first().unwrap_or(&gid))
        }
        Call::Umask(mask) => format!("umask(0{mask:03o})"),
        Call::Tick { .. } => "sleep(2)".to_owned(),
        Call::Remount => "remount()".to_owned(),
        Call::Open { fd: file, path, flags, mode }
            if flags & libc::O_CREAT != 0 || flags & libc::O_TMPFILE == libc::O_TMPFILE =>
        {
            format!("{} = open({}, {}, 0{mode:03o})", fd(*file), string(path), open_flags(*flags))
        }
        Call::Open { fd: file, path, flags, .. } => {
            format!("{} = open({}, {})", fd(*file), string(path), open_flags(*flags))
        }
        Call::Close(file) => format!("close({})", fd(*file)),
        Call::Mkdir { path, mode } => format!("mkdir({}, 0{mode:03o})", string(path)),
        Call::Mknod { path, kind, mode } => {
            let device =
                if kind.is_device() { format!("makedev{DEVICE:?}") } else { "0".to_owned() };
            let format =
                ["S_IFREG", "S_IFDIR", "S_IFLNK", "S_IFIFO", "S_IFSOCK", "S_IFCHR", "S_IFBLK"]
                    [*kind as usize];
            format!("mknod({}, {format} | 0{mode:03o}, {device})", string(path))
        }
        Call::Bind(path) => format!("bind_socket({})", string(path)),
        Call::Symlink { target, path } => format!("symlink({}, {})", string(target), string(path)),
        Call::Link { from: Target::Link(from), to } => {
            format!("link({}, {})", string(from), string(to))
        }
        Call::Link { from: Target::Path(from), to } => format!(
            "linkat(AT_FDCWD, {}, AT_FDCWD, {}, AT_SYMLINK_FOLLOW)",
            string(from),
            string(to)
        ),
        Call::Link { from: Target::Fd(file), to } => {
            format!("link_open_file({}, {})", fd(*file), string(to))
        }
        Call::Unlink(path) => format!("unlink({})", string(path)),
        Call::Rmdir(path) => format!("rmdir({})", string(path)),
        Call::Rename { from, to, flags: 0 } => format!("rename({}, {})", string(from), string(to)),
        Call::Rename { from, to, flags } => {
            let flags = bits(
                flags.cast_signed(),
                "RENAME_",
                &[(1, "NOREPLACE"), (2, "EXCHANGE"), (4, "WHITEOUT")],
            );
            format!("renameat2(AT_FDCWD, {}, AT_FDCWD, {}, {flags})", string(from), string(to))
        }
        Call::Many { prefix, count, width, stride, removes } => {
            format!(
                "for_many({}, {}, {count}, {width}, {stride})",
                if *removes { "unlink" } else { "touch" },
                string(prefix)
            )
        }
        Call::Chmod { target, mode } => on(target, "chmod", &format!("0{mode:03o}")),
        Call::Chown { target, uid, gid } => {
            on(target, "chown", &format!("{}, {}", id(uid), id(gid)))
        }
        Call::Utimes { target: Target::Fd(file), times: set } => {
            format!("futimens({}, {})", fd(*file), times(*set))
        }
        Call::Utimes { target: Target::Path(path), times: set } => {
            format!("utimensat(AT_FDCWD, {}, {}, 0)", string(path), times(*set))
        }
        Call::Utimes { target: Target::Link(path), times: set } => {
            format!("utimensat(AT_FDCWD, {}, {}, AT_SYMLINK_NOFOLLOW)", string(path), times(*set))
        }
        Call::Access { path, mode } => format!(
            "access({}, {})",
            string(path),
            bits(mode.cast_signed(), "", &[(4, "R_OK"), (2, "W_OK"), (1, "X_OK")])
        ),
        Call::Stat(target) => on(target, "stat", "&st"),
        Call::Statx(path) => format!("show_statx({})", string(path)),
        Call::Statfs => "show_statvfs()".to_owned(),
        Call::ReadLink(path) => format!("readlink({}, (char *)buffer, 4096)", string(path)),
        Call::Truncate { target, size } => on(target, "truncate", &size.to_string()),
        Call::Write { fd: file, at: None, data: bytes, pieces: 1 } => {
            format!("write({}, {})", fd(*file), data(*bytes))
        }
        Call::Write { fd: file, at: Some(at), data: bytes, pieces: 1 } => {
            format!("pwrite({}, {}, {at})", fd(*file), data(*bytes))
        }
        Call::Write { fd: file, at: None, data: bytes, pieces } => {
            format!("writev({}, pieces({}, {pieces}), {pieces})", fd(*file), data(*bytes))
        }
        Call::Write { fd: file, at: Some(at), data: bytes, pieces } => {
            format!("pwritev({}, pieces({}, {pieces}), {pieces}, {at})", fd(*file), data(*bytes))
        }
        Call::Read { fd: file, at: None, len, pieces: 1 } => {
            format!("read({}, buffer, {len})", fd(*file))
        }
        Call::Read { fd: file, at: Some(at), len, pieces: 1 } => {
            format!("pread({}, buffer, {len}, {at})", fd(*file))
        }
        Call::Read { fd: file, at: None, len, pieces } => {
            format!("readv({}, pieces(buffer, {len}, {pieces}), {pieces})", fd(*file))
        }
        Call::Read { fd: file, at: Some(at), len, pieces } => {
            format!("preadv({}, pieces(buffer, {len}, {pieces}), {pieces}, {at})", fd(*file))
        }
        Call::Contents { path, at, len } => {
            format!("read_file({}, buffer, {len}, {at})", string(path))
        }
        Call::Seek { fd: file, offset, whence } => {
            format!(
                "lseek({}, {offset}, SEEK_{})",
                fd(*file),
                ["SET", "CUR", "END", "DATA", "HOLE"][*whence as usize]
            )
        }
        Call::SyncData(file) => format!("fdatasync({})", fd(*file)),
        Call::Spell(name) => format!("spell({})", literals::plain(name)),
        Call::Evict(file) => format!("sync_and_evict({})", fd(*file)),
        Call::Allocate { fd: file, mode, at, len } => {
            let modes = [
                (2, "PUNCH_HOLE"),
                (8, "COLLAPSE_RANGE"),
                (16, "ZERO_RANGE"),
                (32, "INSERT_RANGE"),
                (64, "UNSHARE_RANGE"),
                (1, "KEEP_SIZE"),
            ];
            format!("fallocate({}, {}, {at}, {len})", fd(*file), bits(*mode, "FALLOC_FL_", &modes))
        }
        Call::Copy { from, from_at, to, to_at, len } => {
            format!(
                "copy_file_range({}, &(off_t){{{from_at}}}, {}, &(off_t){{{to_at}}}, {len}, 0)",
                fd(*from),
                fd(*to)
            )
        }
        Call::Reflink { from, to } => format!("ioctl({}, FICLONE, {})", fd(*to), fd(*from)),
        Call::Map { fd: file, at, len, shared, writable } => {
            let (access, kind) = (
                if *writable { "PROT_READ | PROT_WRITE" } else { "PROT_READ" },
                if *shared { "SHARED" } else { "PRIVATE" },
            );
            format!("map_file({}, {at}, {len}, {access}, MAP_{kind})", fd(*file))
        }
        Call::Store { at, data: bytes } => format!("map_store({at}, {})", data(*bytes)),
        Call::Load { at, len } => format!("map_load({at}, buffer, {len})"),
        Call::Touch { at } => format!("map_probe({at})"),
        Call::Msync => "msync(map, map_len, MS_SYNC)".to_owned(),
        Call::Unmap => "munmap(map, map_len)".to_owned(),
        Call::SetXattr { target, name, value: set, flags } => on(
            target,
            "setxattr",
            &format!(
                "{}, {}, {}",
                string(name),
                value(*set),
                bits(flags.cast_signed(), "XATTR_", &[(1, "CREATE"), (2, "REPLACE")])
            ),
        ),
        Call::GetXattr { target, name, room } => {
            on(target, "getxattr", &format!("{}, buffer, {room}", string(name)))
        }
        Call::ListXattr { target, room } => {
            on(target, "listxattr", &format!("(char *)buffer, {room}"))
        }
        Call::RemoveXattr { target, name } => on(target, "removexattr", &string(name)),
        Call::Lock { fd: file, by, hold, at, len } => lock(*file, *by, *hold, *at, *len),
        Call::TestLock { fd: file, at, len } => {
            format!("lock({}, F_OFD_GETLK, F_WRLCK, {at}, {len})", fd(*file))
        }
        Call::List { fd: file, room, how, .. } => {
            let how = match how {
                Listing::OneBatch => "ONE_BATCH",
                Listing::ToEnd => "TO_END",
                Listing::Removing => "REMOVING",
                Listing::Seeking => "SEEKING",
            };
            format!("list({}, {room}, {how})", fd(*file))
        }
        Call::Names(path) => format!("list_dir({})", string(path)),
        Call::Fiemap(file) => format!("show_extents({})", fd(*file)),
        Call::Ioctl(file) => {
            format!("ioctl({}, {:#x}, 0)", fd(*file), brownout_sys::UNASSIGNED_IOCTL)
        }
        Call::Handle(path) => format!("take_handle({})", string(path)),
        Call::OpenHandle { forged } => format!("open_handle({forged:#x})"),
        Call::Install(path) => format!("install_true({})", string(path)),
        Call::Run(path) => format!("run({})", string(path)),
        Call::Race(which) => race(*which),
    }
}

/// The name of the function that `expression` calls.
pub(crate) fn verb(expression: &str) -> &str {
    expression.split('(').next().and_then(|head| head.rsplit(' ').next()).unwrap_or_default()
}

/// A program that makes `calls` and prints what each gives. It ends by saying the `verdict` on the last.
pub(crate) fn program(
    calls: &[Call],
    me: &Credentials,
    verdict: &str,
    offset: Option<u64>,
) -> String {
    // Each look at the file that was found wrong is shown, so that a change can be seen.
    let line = |call: &Call| match (expression(call, me), call) {
        (text, Call::Stat(_)) if Some(call) == calls.last() => {
            format!("  if (TRY({text}) == 0) show_stat();\n")
        }
        (text, _) => format!("  TRY({text});\n"),
    };
    let mut body: String = calls.iter().map(line).collect();
    body += &match (calls.last(), offset) {
        (Some(Call::ListXattr { .. } | Call::ReadLink(_)), _) => "  show_text();\n".to_owned(),
        (_, Some(offset)) => format!("  show_bytes({offset});\n"),
        _ => String::new(),
    };
    let slots: Vec<String> = (0..SLOTS)
        .map(|slot| fd(Fd(slot)))
        .filter(|name| body.contains(&format!("TRY({name} =")))
        .collect();
    let declared =
        if slots.is_empty() { String::new() } else { format!("  int {};\n", slots.join(", ")) };
    let mut text = format!(
        "int main(void) {{\n{declared}  umask(0), chmod(\".\", 0777);\n{body}  puts({});\n}}\n",
        literals::plain(verdict)
    );
    for helper in HELPERS.rsplit("\n\n") {
        let (names, definition) = helper.trim().split_once('\n').unwrap_or_default();
        let is_word = |name: &str| {
            text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_')
                .any(|word| word == name)
        };
        if names.split(' ').skip(1).any(is_word) {
            text = format!("{definition}\n{text}");
        }
    }
    let more = HEADERS.iter().filter(|(word, _)| text.contains(word)).map(|(_, header)| *header);
    let headers =
        ["errno.h", "fcntl.h", "stdio.h", "stdlib.h", "string.h", "sys/stat.h", "unistd.h"]
            .into_iter()
            .chain(more);
    let includes: String = headers.map(|header| format!("#include <{header}>\n")).collect();
    format!(
        "// Build with cc, and run in an empty directory{}.\n#define _GNU_SOURCE\n{includes}{text}",
        if me.is_privileged { ", as root" } else { "" }
    )
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;
    use crate::call::Kind;

    /// One call for each helper, and for each header that is not always there.
    #[test]
    fn a_program_of_any_one_call_compiles() {
        let (file, name, data) = (Fd(0), || "x".to_owned(), Data { start: 1, len: 9 });
        let map = Call::Map { fd: file, at: 0, len: 9, shared: true, writable: true };
        let calls = [
            Call::As(Who::Friend),
            Call::Remount,
            Call::Bind(name()),
            Call::Mknod { path: "n".repeat(300), kind: Kind::Char, mode: 0 },
            Call::Link { from: Target::Fd(file), to: name() },
            Call::Rename { from: name(), to: name(), flags: 2 },
            Call::Many { prefix: name(), count: 1, width: 1, stride: 1, removes: false },
            Call::Utimes { target: Target::Fd(file), times: [Time::Now; 2] },
            Call::Stat(Target::Fd(file)),
            Call::Statx(name()),
            Call::Statfs,
            Call::ReadLink(name()),
            Call::Write { fd: file, at: Some(1), data, pieces: 2 },
            Call::Contents { path: name(), at: 0, len: 9 },
            Call::Evict(file),
            Call::Spell(vec![0xff]),
            Call::Allocate { fd: file, mode: 3, at: 0, len: 1 },
            Call::Copy { from: file, from_at: 0, to: file, to_at: 1, len: 1 },
            Call::Reflink { from: file, to: file },
            Call::Store { at: 0, data },
            Call::Load { at: 0, len: 1 },
            Call::Touch { at: 0 },
            Call::Msync,
            Call::SetXattr {
                target: Target::Fd(file),
                name: name(),
                value: Value::Acl([6; 6]),
                flags: 1,
            },
            Call::Lock { fd: file, by: Locker::Child, hold: Hold::Shared, at: 0, len: 0 },
            Call::Lock { fd: file, by: Locker::Flock, hold: Hold::Shared, at: 0, len: 0 },
            Call::Names(name()),
            Call::Fiemap(file),
            Call::Ioctl(file),
            Call::Handle(name()),
            Call::OpenHandle { forged: 1 },
            Call::Install(name()),
            Call::Run(name()),
            Call::Race(Race::Append),
            Call::Race(Race::Replace),
            Call::Race(Race::Link),
        ];
        let me = Credentials { uid: 0, gid: 0, groups: Vec::new(), is_privileged: true };
        for call in calls {
            let map = matches!(
                call,
                Call::Store { .. } | Call::Load { .. } | Call::Touch { .. } | Call::Msync
            )
            .then(|| map.clone());
            let calls: Vec<Call> = [Call::Open { fd: file, path: name(), flags: 0, mode: 0 }]
                .into_iter()
                .chain(map)
                .chain([call])
                .collect();
            let text = program(&calls, &me, "\"said\"", Some(0));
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
