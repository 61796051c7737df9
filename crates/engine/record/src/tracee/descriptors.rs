//! Duplicates a tracee's descriptors, and names our duplicates as if they were the tracee's.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::Tracee;

/// No descriptor is this large, so numbers from here can stand for our own descriptors.
const FIRST_BORROWED_FD: i32 = 1 << 30;
/// `PIDFD_THREAD`, which needs Linux 6.9.
const PIDFD_THREAD: PidfdFlags = PidfdFlags::from_bits_retain(libc::O_EXCL as u32);

/// A number by which every [`Tracee`] finds our own `file`, as it finds its descriptors. A fixed
/// file of io_uring has no other.
pub(crate) fn borrowed_fd(file: &impl AsRawFd) -> i32 {
    FIRST_BORROWED_FD + file.as_raw_fd()
}

/// The descriptors of one tracee.
pub(crate) struct DescriptorTable(OwnedFd);

impl DescriptorTable {
    /// A descriptor of ours for the same open file as the tracee's `fd`.
    pub(crate) fn duplicate(&self, fd: i32) -> io::Result<OwnedFd> {
        Ok(pidfd_getfd(&self.0, fd, PidfdGetfdFlags::empty())?)
    }
}

impl Tracee {
    pub(crate) fn descriptors(self) -> io::Result<DescriptorTable> {
        let open = |tid: i32, flags| pidfd_open(Pid::from_raw(tid).ok_or(Errno::SRCH)?, flags);
        Ok(DescriptorTable(match open(self.0.0, PIDFD_THREAD) {
            Err(Errno::INVAL) => open(self.leader()?.0, PidfdFlags::empty())?,
            opened => opened?,
        }))
    }

    /// The entry for `fd` in the directory `dir` of `/proc`, which is `fd` or `fdinfo`.
    pub(super) fn fd_entry(self, dir: &str, fd: i32) -> PathBuf {
        match fd {
            FIRST_BORROWED_FD.. => format!("/proc/self/{dir}/{}", fd - FIRST_BORROWED_FD).into(),
            _ => self.proc_path(format_args!("{dir}/{fd}")),
        }
    }
}
