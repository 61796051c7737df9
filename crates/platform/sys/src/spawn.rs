//! Spawns a child process that dies with its parent, even if the parent is killed.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

/// Spawns `command` in a new process group. The kernel kills the child when the calling thread
/// exits. The descriptors in `inherited` stay open in the child, with the same numbers.
pub fn spawn_with_death_signal(
    mut command: Command,
    inherited: &[BorrowedFd<'_>],
) -> io::Result<Child> {
    let raw_fds: Vec<RawFd> = inherited.iter().map(AsRawFd::as_raw_fd).collect();
    let parent = std::process::id().cast_signed();
    // SAFETY: between `fork` and `exec` the closure makes only system calls, and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            let is_ready = libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) == 0
                && raw_fds.iter().all(|&fd| libc::fcntl(fd, libc::F_SETFD, 0) == 0)
                && libc::getppid() == parent;
            if is_ready { Ok(()) } else { Err(io::Error::last_os_error()) }
        });
    }
    command.process_group(0).spawn()
}
