//! Describes what the processes of a hung command are waiting for, using `/proc`.
//!
//! Nothing here makes a request to a filesystem that the command uses, because that may be what has
//! hung. The description is only a diagnostic, so whatever cannot be read is left out.

mod blocked_call;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use brownout_base::{abbreviated_lines, abbreviated_list, pluralize, printable};
use procfs::process::Stat;

use self::blocked_call::{BlockedCall, WaitTarget};
use crate::{process_ids, read_stat};

const MAX_PROCESSES: usize = 12;
/// The maximum number of different waits that are listed for the threads of one process.
const MAX_WAITS: usize = 4;
/// The maximum number of processes, and of threads and descriptors in each, that are inspected.
const MAX_INSPECTED: usize = 256;

/// One live process of a hung command.
struct HungProcess {
    stat: Stat,
    dir: PathBuf,
    /// What each descriptor refers to, as `/proc` names it.
    files: BTreeMap<u64, PathBuf>,
    /// The files on which the process holds a lock.
    locked: Vec<PathBuf>,
}

/// Describes the descendants of the process `ancestor`, as [`describe_hung_processes`] does.
pub(crate) fn describe_descendants(ancestor: u32) -> String {
    let all: Vec<Stat> = process_ids().into_iter().flatten().filter_map(read_stat).collect();
    let (mut found, mut next) = (vec![ancestor], 0);
    while let Some(&parent) = found.get(next).filter(|_| next < MAX_INSPECTED) {
        let children = all.iter().filter(|stat| stat.ppid.cast_unsigned() == parent);
        found.extend(children.map(|stat| stat.pid.cast_unsigned()));
        next += 1;
    }
    describe_hung_processes(&found[1..])
}

/// Returns a line for each live process in `pids` that says what it waits for. A child is indented
/// below its parent. Arguments are left out, because they may hold secrets.
pub fn describe_hung_processes(pids: &[u32]) -> String {
    let mut processes: Vec<HungProcess> =
        pids.iter().take(MAX_INSPECTED).filter_map(|&pid| HungProcess::read(pid)).collect();
    processes.sort_by_key(|process| (process.stat.starttime, process.stat.pid));
    let is_root = |process: &&HungProcess| {
        processes.iter().all(|parent| parent.stat.pid != process.stat.ppid)
    };
    let mut pending: Vec<(&HungProcess, usize)> =
        processes.iter().rev().filter(is_root).map(|root| (root, 0)).collect();
    let mut lines = Vec::new();
    while let Some((process, depth)) = pending.pop() {
        let indent = "  ".repeat(depth);
        let text = process.describe(&processes).replace('\n', &format!("\n{indent}    "));
        lines.push(format!("{indent}{text}"));
        pending.extend(process.children(&processes).rev().map(|child| (child, depth + 1)));
    }
    abbreviated_lines(lines, MAX_PROCESSES).join("\n")
}

/// The numbers that name the first entries of `dir`, such as descriptors or threads.
fn numbered_entries(dir: &Path) -> Vec<u64> {
    // brownout: allow(dropped-entries) the entries only add detail to a reported hang
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().take(MAX_INSPECTED);
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The text of a file in `/proc`. It is empty if the process has gone or may not be inspected.
fn read_proc(path: &Path) -> String {
    // brownout: allow(error-as-fact) the text only adds detail to a reported hang
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

impl HungProcess {
    fn read(pid: u32) -> Option<Self> {
        // A process whose first thread has exited is a zombie, and its other threads may still run.
        let stat = read_stat(pid).filter(|stat| stat.state != 'Z' || stat.num_threads > 1)?;
        let dir = PathBuf::from(format!("/proc/{pid}"));
        let (mut files, mut locked) = (BTreeMap::new(), Vec::new());
        for fd in numbered_entries(&dir.join("fd")) {
            // brownout: allow(wildcard-error) the process may be closing its descriptors
            let Ok(target) = fs::read_link(dir.join(format!("fd/{fd}"))) else { continue };
            if read_proc(&dir.join(format!("fdinfo/{fd}"))).contains("\nlock:")
                && !locked.contains(&target)
            {
                locked.push(target.clone());
            }
            files.insert(fd, target);
        }
        Some(Self { stat, dir, files, locked })
    }

    fn name(&self) -> String {
        printable(self.stat.comm.as_bytes())
    }

    fn children<'a>(&self, all: &'a [Self]) -> impl DoubleEndedIterator<Item = &'a Self> + use<'a> {
        let pid = self.stat.pid;
        all.iter().filter(move |child| child.stat.ppid == pid)
    }

    /// `path`, relative to the process's working directory if it is inside that.
    fn show_path(&self, path: &Path) -> String {
        let relative = match fs::read_link(self.dir.join("cwd")) {
            Ok(cwd) if cwd == path => Path::new("."),
            Ok(cwd) => path.strip_prefix(cwd).unwrap_or(path),
            Err(_) => path,
        };
        printable(relative.as_os_str().as_encoded_bytes())
    }

    /// The process's name and what it waits for. Threads that wait differently get a line each.
    fn describe(&self, all: &[Self]) -> String {
        let mut waits: Vec<(String, u64)> = Vec::new();
        for thread in numbered_entries(&self.dir.join("task")) {
            let wait = self.describe_thread(&self.dir.join(format!("task/{thread}")), all);
            match waits.iter_mut().find(|(known, _)| *known == wait) {
                Some((_, threads)) => *threads += 1,
                None => waits.push((wait, 1)),
            }
        }
        let mut text = self.name();
        if !self.locked.is_empty() {
            let paths = abbreviated_list(self.locked.iter().map(|path| self.show_path(path)));
            text += &format!(", which holds a lock on {paths}");
        }
        if let [(wait, 1)] = &waits[..] {
            return format!("{text}: {wait}");
        }
        let lines = waits
            .iter()
            .map(|(wait, threads)| format!("{}: {wait}", pluralize(*threads, "thread")));
        format!("{text}:\n{}", abbreviated_lines(lines, MAX_WAITS).join("\n"))
    }

    /// What the thread whose directory in `/proc` is `dir` waits for.
    fn describe_thread(&self, dir: &Path, all: &[Self]) -> String {
        let (status, syscall) = (read_proc(&dir.join("status")), read_proc(&dir.join("syscall")));
        let state = status.split_once("\nState:\t").and_then(|(_, rest)| rest.chars().next());
        match (state, BlockedCall::parse(&syscall)) {
            (Some('T'), _) => "stopped by a signal".to_owned(),
            (Some('Z'), _) | (None, _) => "exited".to_owned(),
            // The tracer stops a busy thread at many calls, and stops one that has SIGSTOP too.
            (Some('t'), Some(call)) => format!("running or stopped, last seen in {}", call.name),
            (Some('R' | 't'), _) => "running, and not blocked".to_owned(),
            (_, Some(call)) => {
                let target = self.describe_target(&call.target, dir, all);
                format!("waits in {} {target}", call.name).trim_end().to_owned()
            }
            // Without permission to trace the thread, only the kernel's function is known.
            (_, None) => match read_proc(&dir.join("wchan")).trim() {
                "" | "0" => "waits in the kernel".to_owned(),
                function => format!("waits in the kernel's {function}"),
            },
        }
    }

    fn describe_target(&self, target: &WaitTarget, thread_dir: &Path, all: &[Self]) -> String {
        let others_that = |test: &dyn Fn(&Self) -> bool| {
            let others = all.iter().filter(|other| other.stat.pid != self.stat.pid && test(other));
            abbreviated_list(others.map(Self::name))
        };
        match target {
            WaitTarget::Unknown => String::new(),
            WaitTarget::Described(text) => (*text).to_owned(),
            WaitTarget::Child => match abbreviated_list(self.children(all).map(Self::name)) {
                names if names.is_empty() => "for a child".to_owned(),
                names => format!("for its child {names}"),
            },
            WaitTarget::Path(address) => match blocked_call::read_path(thread_dir, *address) {
                Some(path) => format!("on {}", self.show_path(&path)),
                None => String::new(),
            },
            WaitTarget::Lock(fd) => {
                let Some(file) = self.files.get(fd) else { return "for a lock".to_owned() };
                let holder = match others_that(&|other| other.locked.contains(file)) {
                    names if names.is_empty() && self.locked.contains(file) => String::new(),
                    names if names.is_empty() => ", held by a process not listed here".to_owned(),
                    names => format!(", held by {names}"),
                };
                format!("for a lock on {}{holder}", self.show_path(file))
            }
            WaitTarget::Descriptor(fd) => {
                let Some(file) = self.files.get(fd) else { return String::new() };
                // The inode number in "pipe:[123]" means nothing once the processes are gone.
                let kind = match file.to_str().and_then(|name| name.split_once(":[")) {
                    Some((kind @ ("pipe" | "socket"), _)) => kind,
                    _ => return format!("on {}", self.show_path(file)),
                };
                match others_that(&|other| other.files.values().any(|open| open == file)) {
                    names if names.is_empty() => format!("on a {kind}"),
                    names => format!("on a {kind} that is also open in {names}"),
                }
            }
        }
    }
}
