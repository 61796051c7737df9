//! Ctrl-C, as something to wait for. Work stops by returning an error, so that it cleans up.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

static WATCH: OnceLock<(Arc<AtomicBool>, UnixStream)> = OnceLock::new();

/// From now on SIGINT, SIGTERM and SIGHUP ask this process to stop instead of ending it.
pub fn watch() -> io::Result<()> {
    let flag = Arc::new(AtomicBool::new(false));
    let (readable, writable) = UnixStream::pair()?;
    for signal in [SIGINT, SIGTERM, SIGHUP]
        .into_iter()
        .filter(|&signal| signal != SIGHUP || !is_ignored(signal))
    {
        signal_hook::flag::register(signal, Arc::clone(&flag))?;
        signal_hook::low_level::pipe::register(signal, writable.try_clone()?)?;
    }
    WATCH.get_or_init(|| (flag, readable));
    Ok(())
}

/// `nohup` asks for a run to outlive its terminal by ignoring SIGHUP.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with a null new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Whether the user has asked to stop.
pub fn requested() -> bool {
    WATCH.get().is_some_and(|(flag, _)| flag.load(Ordering::Relaxed))
}

/// A descriptor that is readable for good once the user has asked to stop.
pub fn descriptor() -> Option<BorrowedFd<'static>> {
    WATCH.get().map(|(_, readable)| readable.as_fd())
}

/// Whether the user has asked to stop more than once. Each signal leaves a byte that is never read.
pub fn is_repeated() -> bool {
    descriptor().is_some_and(|fd| rustix::io::ioctl_fionread(fd).is_ok_and(|bytes| bytes > 1))
}
