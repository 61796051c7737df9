//! Ends every descendant of a process that adopts orphans.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{fs, io};

use brownout_sys::Ending;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};

/// Kills this process's children, then those that it inherits from them, until there are none.
pub(super) fn end_all() -> io::Result<()> {
    while has_any()? {
        // A child keeps its id until we reap it, so these signals cannot reach a stranger.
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
        // brownout: allow(error-as-fact) it is asked again in a second
        .unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let pending = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("ShdPnd:")?.trim(), 16).ok());
    pending.is_some_and(|signals| signals >> (libc::SIGKILL - 1) & 1 == 1)
}

/// The fields of `/proc/PID/stat` that follow the process's name.
fn stat_fields(pid: u32) -> Option<String> {
    // Its name may hold anything, and ends at the last `)`.
    // brownout: allow(error-as-fact) /proc may hide the processes of others, and never ours
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok().map(str::to_owned)
}

/// The parent of the process `pid`, and whether it has yet to exit. One that cannot be read has gone.
pub fn parent_of(pid: u32) -> Option<(u32, bool)> {
    let rest = stat_fields(pid)?;
    let mut fields = rest.split_whitespace();
    let state = fields.next()?;
    Some((fields.next()?.parse().ok()?, state != "Z"))
}

/// How the zombie `pid` ended. One that cannot be read has been reaped.
pub(super) fn ending_of(pid: Pid) -> Option<Ending> {
    let rest = stat_fields(pid.as_raw_pid().cast_unsigned())?;
    // `exit_code` is field 52, and the name is field 2.
    Some(ExitStatus::from_raw(rest.split_whitespace().nth(49)?.parse().ok()?).into())
}

/// Those of the process `parent`, each with whether it has yet to exit.
pub(super) fn children(parent: u32) -> io::Result<Vec<(Pid, bool)>> {
    let child = |entry: fs::DirEntry| {
        let pid: u32 = entry.file_name().to_str()?.parse().ok()?;
        let (_, is_alive) = parent_of(pid).filter(|&(found, _)| found == parent)?;
        Some((Pid::from_raw(pid.cast_signed())?, is_alive))
    };
    fs::read_dir("/proc")?.filter_map(|entry| entry.map(child).transpose()).collect()
}

/// Whether a child of this process is still running. Those that have exited are reaped.
pub(super) fn has_any() -> io::Result<bool> {
    loop {
        match wait(WaitOptions::NOHANG) {
            Err(Errno::CHILD) => return Ok(false),
            Ok(Some(_)) | Err(Errno::INTR) => {}
            Ok(None) => return Ok(true),
            Err(error) => return Err(error.into()),
        }
    }
}
