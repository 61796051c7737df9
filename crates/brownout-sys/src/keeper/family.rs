//! Ends every descendant of a process that adopts orphans.

use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};

/// Kills this process's children, then those that it inherits from them, until there are none.
pub(super) fn end_all() -> io::Result<()> {
    loop {
        match wait(WaitOptions::NOHANG) {
            Err(Errno::CHILD) => return Ok(()),
            Ok(Some(_)) | Err(Errno::INTR) => continue,
            Ok(None) => {}
            Err(error) => return Err(error.into()),
        }
        // A child keeps its id until we reap it, so these signals cannot reach a stranger.
        for (child, _) in children(std::process::id())? {
            kill_process(child, Signal::KILL)?;
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

/// Whether SIGKILL is pending for this process's parent.
pub(super) fn is_parent_killed() -> bool {
    let status = fs::read(format!("/proc/{}/status", std::os::unix::process::parent_id()))
        .unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let pending = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("ShdPnd:")?.trim(), 16).ok());
    pending.is_some_and(|signals| signals >> (libc::SIGKILL - 1) & 1 == 1)
}

/// Those of the process `parent`, each with whether it has yet to exit.
pub(super) fn children(parent: u32) -> io::Result<Vec<(Pid, bool)>> {
    let me = parent.to_string();
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        // A process that cannot be read has gone. Its name may hold anything, and ends at the last `)`.
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let mut fields =
            stat.rsplit(|&byte| byte == b')').next()?.split(|&byte| byte == b' ').skip(1);
        let (state, parent) = (fields.next()?, fields.next()?);
        (parent == me.as_bytes()).then_some((pid, state != b"Z"))
    };
    fs::read_dir("/proc")?.filter_map(|entry| entry.map(child).transpose()).collect()
}
