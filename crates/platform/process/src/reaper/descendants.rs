//! Finds and kills the descendants of a subreaper, using `/proc`.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use std::{fs, io};

use brownout_sys::ProcessExit;
use procfs::FromRead;
use procfs::process::Stat;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};

/// A killed process that has not exited after this long is probably waiting for a filesystem.
const STUCK_AFTER: Duration = Duration::from_secs(2);

/// Kills this process's children, then the orphans that it adopts from them, until none remain.
/// Calls `on_stuck` while killed processes are slow to exit.
pub(super) fn kill_all(mut on_stuck: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    let started = Instant::now();
    while any_running()? {
        if started.elapsed() > STUCK_AFTER {
            on_stuck()?;
        }
        // A child's pid is not reused until we reap it, so these signals cannot hit another
        // process.
        for child in children(std::process::id())? {
            kill_process(Pid::from_raw(child.pid).ok_or(Errno::SRCH)?, Signal::KILL)?;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// Whether SIGKILL is pending for this process's parent.
pub(super) fn is_parent_killed() -> bool {
    // `procfs` rejects the status of a process whose name is not UTF-8.
    let status = fs::read(format!("/proc/{}/status", std::os::unix::process::parent_id()))
        // brownout: allow(error-as-fact) the caller checks again within a second
        .unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let pending = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("ShdPnd:")?.trim(), 16).ok());
    pending.is_some_and(|signals| signals >> (libc::SIGKILL - 1) & 1 == 1)
}

/// Lists the ids of the processes in `/proc`.
pub fn process_ids() -> io::Result<Vec<u32>> {
    let mut pids = Vec::new();
    for entry in fs::read_dir("/proc")? {
        if let Ok(pid) = entry?.file_name().to_string_lossy().parse() {
            pids.push(pid);
        }
    }
    Ok(pids)
}

/// Reads the status of process `pid`. `None` if it has gone, or is hidden from this user.
pub fn read_stat(pid: u32) -> Option<Stat> {
    // /proc can hide other users' processes, but never ours, so an error means that it has gone.
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

/// Returns the parent of process `pid`, and whether `pid` is alive rather than a zombie. `None` if
/// the process no longer exists.
pub fn parent_of(pid: u32) -> Option<(u32, bool)> {
    read_stat(pid).map(|stat| (stat.ppid.cast_unsigned(), is_alive(&stat)))
}

pub(super) fn is_alive(process: &Stat) -> bool {
    process.state != 'Z'
}

/// Returns how `process` ended, if it is a zombie.
pub(super) fn zombie_exit(process: &Stat) -> Option<ProcessExit> {
    let status = process.exit_code.filter(|_| !is_alive(process))?;
    Some(ExitStatus::from_raw(status).into())
}

/// Lists the children of process `parent`, including zombies.
pub(super) fn children(parent: u32) -> io::Result<Vec<Stat>> {
    let all = process_ids()?.into_iter().filter_map(read_stat);
    Ok(all.filter(|stat| stat.ppid.cast_unsigned() == parent).collect())
}

/// Reaps the children that have exited, and returns whether any child is still running.
pub(super) fn any_running() -> io::Result<bool> {
    loop {
        match wait(WaitOptions::NOHANG) {
            Err(Errno::CHILD) => return Ok(false),
            Ok(Some(_)) | Err(Errno::INTR) => {}
            Ok(None) => return Ok(true),
            Err(error) => return Err(error.into()),
        }
    }
}
