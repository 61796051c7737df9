//! Turns Ctrl-C into a flag and a pollable descriptor.
//!
//! Interrupted work returns an error instead of exiting, so that its destructors clean up.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

static HANDLER_STATE: OnceLock<(Arc<AtomicBool>, UnixStream)> = OnceLock::new();

/// Makes SIGINT, SIGTERM and SIGHUP request a graceful stop instead of killing this process.
pub fn install_handlers() -> io::Result<()> {
    let flag = Arc::new(AtomicBool::new(false));
    let (readable, writable) = UnixStream::pair()?;
    let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    for signal in [SIGINT, SIGTERM].into_iter().chain(hangup) {
        signal_hook::flag::register(signal, Arc::clone(&flag))?;
        signal_hook::low_level::pipe::register(signal, writable.try_clone()?)?;
    }
    HANDLER_STATE.get_or_init(|| (flag, readable));
    Ok(())
}

/// Whether `signal` is ignored. `nohup` ignores SIGHUP so that a run outlives its terminal.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with a null new action the call only fills it
    // in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Whether the user has asked brownout to stop, for example with Ctrl-C.
pub fn is_requested() -> bool {
    HANDLER_STATE.get().is_some_and(|(flag, _)| flag.load(Ordering::Relaxed))
}

/// A descriptor that becomes readable, and stays readable, once the user asks brownout to stop.
pub fn poll_fd() -> Option<BorrowedFd<'static>> {
    HANDLER_STATE.get().map(|(_, readable)| readable.as_fd())
}

/// Whether more than one stop signal has arrived. Each leaves one unread byte on the socket.
pub fn is_repeated() -> bool {
    poll_fd().is_some_and(|fd| rustix::io::ioctl_fionread(fd).is_ok_and(|bytes| bytes > 1))
}
