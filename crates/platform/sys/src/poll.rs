//! Waits for a condition by polling it.

use std::time::{Duration, Instant};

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
