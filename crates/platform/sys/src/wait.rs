//! Waits for child processes.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::time::Duration;

use rustix::process::{Pid, WaitOptions};
use serde::{Deserialize, Serialize};

use crate::Ending;

/// What a process used in its whole life.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    /// Time on a CPU, outside the kernel.
    pub user: Duration,
    /// Time on a CPU, in the kernel.
    pub system: Duration,
    /// The resident set of the largest process. Until its `exec` that is the keeper's.
    pub peak_rss_bytes: u64,
}

/// Waits for `child`, which has exited.
pub fn reap(child: Child) -> io::Result<(Ending, Usage)> {
    let mut status = 0;
    // SAFETY: `rusage` is all integers, and the call writes only it and `status`.
    let used = unsafe {
        let mut used: libc::rusage = std::mem::zeroed();
        if libc::wait4(child.id().cast_signed(), &raw mut status, 0, &raw mut used) < 0 {
            return Err(io::Error::last_os_error());
        }
        used
    };
    let time = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
    };
    let usage = Usage {
        user: time(used.ru_utime),
        system: time(used.ru_stime),
        peak_rss_bytes: used.ru_maxrss as u64 * 1024,
    };
    Ok((ExitStatus::from_raw(status).into(), usage))
}

/// Reaps the orphans that have exited, as `init` would, and leaves `job` for [`reap`].
pub fn reap_orphans(job: &Child) -> io::Result<()> {
    loop {
        // SAFETY: `siginfo_t` is all integers, and the call writes only it. Its pid stays 0 if no child has exited.
        let pid = unsafe {
            let mut found: libc::siginfo_t = std::mem::zeroed();
            if libc::waitid(
                libc::P_ALL,
                0,
                &raw mut found,
                libc::WEXITED | libc::WNOHANG | libc::WNOWAIT,
            ) < 0
            {
                return Err(io::Error::last_os_error());
            }
            found.si_pid()
        };
        let Some(orphan) = Pid::from_raw(pid).filter(|&pid| pid != Pid::from_child(job)) else {
            return Ok(());
        };
        rustix::process::waitpid(Some(orphan), WaitOptions::NOHANG)?;
    }
}
