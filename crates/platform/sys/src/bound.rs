//! A child that cannot outlive us, even if we are killed.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

/// Starts `command`, which has each of `inherited` under the same number. The kernel kills it when the calling thread ends.
pub fn spawn_bound(mut command: Command, inherited: &[BorrowedFd<'_>]) -> io::Result<Child> {
    let numbers: Vec<RawFd> = inherited.iter().map(AsRawFd::as_raw_fd).collect();
    let parent = std::process::id().cast_signed();
    // SAFETY: between `fork` and `exec` the closure makes only system calls, and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            let is_ready = libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) == 0
                && numbers.iter().all(|&fd| libc::fcntl(fd, libc::F_SETFD, 0) == 0)
                && libc::getppid() == parent;
            if is_ready { Ok(()) } else { Err(io::Error::last_os_error()) }
        });
    }
    command.process_group(0).spawn()
}
