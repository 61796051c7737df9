//! Tracing a family of processes, with a seccomp filter that stops them only at chosen calls.
//!
//! The kernel takes requests about a tracee from the thread that traces it and no other. So
//! [`launch`], [`wait`] and the methods of [`Tid`] that control a thread are all for one thread.
//! If that thread ends, for whatever reason, the kernel kills every tracee.

mod filter;
mod launch;
mod thread;

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

pub use self::filter::Trap;
pub use self::launch::{Launch, LaunchError, become_tracee, launch};
pub use self::thread::{Registers, Syscall, Tid, Unmade};
use crate::Ending;

/// Why a thread has stopped, or that it has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It is about to make a call that the filter traps.
    Entering,
    /// It is returning from the call that it was told to finish.
    Returning,
    /// Its process runs a new program. It has taken the leader's id, if it did not have it.
    Executed,
    /// It is exiting, and still has its memory and descriptors.
    Exiting,
    /// This signal is about to be delivered to it.
    Signal(i32),
    /// Its process was stopped by a signal, and should stay so: see [`Tid::listen`].
    Suspended,
    /// It has made a thread or a process: see [`Tid::other_id`].
    Spawned,
    /// It is new, or was continued. It only needs resuming.
    Other,
    /// It no longer exists.
    Gone(Ending),
}

/// Waits for the next of this thread's tracees to stop. There is none once all have gone.
///
/// It polls for `spin` before it sleeps. Most calls take less time than waking an idle core does.
pub fn wait(spin: Duration) -> io::Result<Option<(Tid, Stop)>> {
    let (mut status, started) = (0, Instant::now());
    let tid = loop {
        let polling = if started.elapsed() < spin { libc::WNOHANG } else { 0 };
        // SAFETY: the only pointer is to a live integer.
        let tid = unsafe {
            libc::waitpid(-1, &raw mut status, libc::__WALL | libc::__WNOTHREAD | polling)
        };
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            _ if tid > 0 => break Tid(tid),
            // The tracee may be waiting for this very core.
            _ if tid == 0 => std::thread::yield_now(),
            Some(libc::EINTR) => {}
            Some(libc::ECHILD) => return Ok(None),
            _ => return Err(error),
        }
    };
    if !libc::WIFSTOPPED(status) {
        return Ok(Some((tid, Stop::Gone(ExitStatus::from_raw(status).into()))));
    }
    let stop = match (status >> 16, libc::WSTOPSIG(status)) {
        (0, signal) if signal == libc::SIGTRAP | 0x80 => Stop::Returning,
        (0, signal) => Stop::Signal(signal),
        (libc::PTRACE_EVENT_SECCOMP, _) => Stop::Entering,
        (libc::PTRACE_EVENT_EXEC, _) => Stop::Executed,
        (libc::PTRACE_EVENT_EXIT, _) => Stop::Exiting,
        (libc::PTRACE_EVENT_CLONE | libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK, _) => {
            Stop::Spawned
        }
        (
            libc::PTRACE_EVENT_STOP,
            libc::SIGSTOP | libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU,
        ) => Stop::Suspended,
        _ => Stop::Other,
    };
    Ok(Some((tid, stop)))
}
