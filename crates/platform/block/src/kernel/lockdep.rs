//! Whether the running kernel's lock validator still works.

use std::{fs, io};

/// The state of lockdep. It turns itself off after its first report, or when it runs out of room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lockdep {
    /// The kernel was built without it.
    Absent,
    /// It is checking locks.
    Running,
    /// It has turned itself off, and stays off until the next boot.
    Stopped,
}

impl Lockdep {
    /// Reads the current state. Only root may.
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
    fn debug_locks_says_whether_it_runs() {
        let stats =
            |value: u8| format!(" lock-classes: 0 [max: 8192]\n debug_locks:     {value}\n");
        assert_eq!(Lockdep::parse(&stats(1)), Lockdep::Running);
        assert_eq!(Lockdep::parse(&stats(0)), Lockdep::Stopped);
    }
}
