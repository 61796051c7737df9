//! Finds and kills the descendants of a subreaper, using `/proc`.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{fs, io};

use brownout_sys::ProcessExit;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};

/// Kills this process's children, then the orphans that it adopts from them, until none remain.
pub(super) fn kill_all() -> io::Result<()> {
    while any_running()? {
        // A child's pid is not reused until we reap it, so these signals cannot hit another
        // process.
        for (child, _) in children(std::process::id())? {
            kill_process(child, Signal::KILL)?;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// Whether SIGKILL is pending for this process's parent.
pub(super) fn is_parent_killed() -> bool {
    let status = fs::read(format!("/proc/{}/status", std::os::unix::process::parent_id()))
        // brownout: allow(error-as-fact) the caller checks again within a second
        .unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let pending = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("ShdPnd:")?.trim(), 16).ok());
    pending.is_some_and(|signals| signals >> (libc::SIGKILL - 1) & 1 == 1)
}

/// The fields of `/proc/PID/stat` that follow the process's name.
fn stat_fields(pid: u32) -> Option<String> {
    // The process name can contain any character, and ends at the last `)`.
    // brownout: allow(error-as-fact) /proc can hide other users' processes, but never ours
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok().map(str::to_owned)
}

/// Returns the parent of process `pid`, and whether `pid` is alive rather than a zombie. `None` if
/// the process no longer exists.
pub fn parent_of(pid: u32) -> Option<(u32, bool)> {
    let rest = stat_fields(pid)?;
    let mut fields = rest.split_whitespace();
    let state = fields.next()?;
    Some((fields.next()?.parse().ok()?, state != "Z"))
}

/// Returns how the zombie `pid` ended, or `None` if it has been reaped.
pub(super) fn zombie_exit(pid: Pid) -> Option<ProcessExit> {
    let rest = stat_fields(pid.as_raw_pid().cast_unsigned())?;
    // `exit_code` is field 52, and the name is field 2.
    Some(ExitStatus::from_raw(rest.split_whitespace().nth(49)?.parse().ok()?).into())
}

/// Lists the children of process `parent`, and whether each is alive rather than a zombie.
pub(super) fn children(parent: u32) -> io::Result<Vec<(Pid, bool)>> {
    let child = |entry: fs::DirEntry| {
        let pid: u32 = entry.file_name().to_str()?.parse().ok()?;
        let (_, is_alive) = parent_of(pid).filter(|&(found, _)| found == parent)?;
        Some((Pid::from_raw(pid.cast_signed())?, is_alive))
    };
    fs::read_dir("/proc")?.filter_map(|entry| entry.map(child).transpose()).collect()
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
