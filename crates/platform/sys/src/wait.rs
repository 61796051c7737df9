//! Reaps child processes, and collects their resource usage.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::time::Duration;

use rustix::process::{Pid, WaitOptions};
use serde::{Deserialize, Serialize};

use crate::ProcessExit;
use crate::files::check_errno;

/// The CPU time and memory that a process and its reaped descendants used.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ResourceUsage {
    /// CPU time in user mode.
    pub user: Duration,
    /// CPU time in the kernel.
    pub system: Duration,
    /// The peak resident size of the largest process. This includes the size that the child
    /// inherited from its parent before `exec`.
    pub peak_rss_bytes: u64,
}

/// Reaps `child`, which has exited, and returns its exit status and resource usage.
pub fn reap(child: Child) -> io::Result<(ProcessExit, ResourceUsage)> {
    let mut status = 0;
    // SAFETY: `rusage` is all integers, and the call writes only it and `status`.
    let rusage = unsafe {
        let mut rusage: libc::rusage = std::mem::zeroed();
        check_errno(libc::wait4(child.id().cast_signed(), &raw mut status, 0, &raw mut rusage))?;
        rusage
    };
    let time = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
    };
    let usage = ResourceUsage {
        user: time(rusage.ru_utime),
        system: time(rusage.ru_stime),
        peak_rss_bytes: rusage.ru_maxrss as u64 * 1024,
    };
    Ok((ExitStatus::from_raw(status).into(), usage))
}

/// Reaps the adopted orphans that have exited, as `init` would. Leaves `main_child` for [`reap`].
pub fn reap_orphans(main_child: &Child) -> io::Result<()> {
    loop {
        // SAFETY: `siginfo_t` is all integers, and the call writes nothing else. Its pid stays 0 if
        // no child has exited.
        let pid = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
            check_errno(libc::waitid(libc::P_ALL, 0, &raw mut info, options))?;
            info.si_pid()
        };
        let Some(orphan) = Pid::from_raw(pid).filter(|&pid| pid != Pid::from_child(main_child))
        else {
            return Ok(());
        };
        rustix::process::waitpid(Some(orphan), WaitOptions::NOHANG)?;
    }
}
