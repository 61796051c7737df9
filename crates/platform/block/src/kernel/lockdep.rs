//! Reads the state of lockdep, the kernel's lock validator.

use std::{fs, io};

/// The state of lockdep, which turns itself off after its first report or when its tables fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockdepState {
    /// The kernel was built without lockdep.
    Absent,
    /// Lockdep is checking locks.
    Running,
    /// Lockdep has turned itself off, and stays off until the next boot.
    Stopped,
}

impl LockdepState {
    /// Reads lockdep's current state from `/proc/lockdep_stats`. Needs root.
    pub fn read() -> io::Result<Self> {
        let stats = brownout_sys::if_present(fs::read_to_string("/proc/lockdep_stats"))?;
        Ok(stats.as_deref().map_or(Self::Absent, Self::parse))
    }

    fn parse(stats: &str) -> Self {
        let is_off = |line: &str| line.split_whitespace().eq(["debug_locks:", "0"]);
        if stats.lines().any(is_off) { Self::Stopped } else { Self::Running }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_locks_shows_whether_lockdep_is_running() {
        let stats =
            |value: u8| format!(" lock-classes: 0 [max: 8192]\n debug_locks:     {value}\n");
        assert_eq!(LockdepState::parse(&stats(1)), LockdepState::Running);
        assert_eq!(LockdepState::parse(&stats(0)), LockdepState::Stopped);
    }
}
