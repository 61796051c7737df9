//! Waits for a condition by polling it, or for descriptors to become readable.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// A polling interval for a condition that is cheap to test, and is expected soon.
pub const FAST_POLL: Duration = Duration::from_millis(2);

/// Tests `condition` every `interval` until it is true. Returns false if `timeout` passes first.
pub fn wait_until<E>(
    timeout: Duration,
    interval: Duration,
    mut condition: impl FnMut() -> Result<bool, E>,
) -> Result<bool, E> {
    let started = Instant::now();
    while !condition()? {
        if started.elapsed() > timeout {
            return Ok(false);
        }
        std::thread::sleep(interval);
    }
    Ok(true)
}

/// Waits up to `timeout` until a read of one of `fds` would not block. Returns whether that is so
/// for each of them.
pub fn wait_readable<'a>(
    fds: impl Iterator<Item = BorrowedFd<'a>>,
    timeout: Duration,
) -> io::Result<Vec<bool>> {
    let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
    rustix::io::retry_on_intr(|| poll(&mut fds, Some(&timeout)))?;
    Ok(fds.iter().map(|fd| !fd.revents().is_empty()).collect())
}
