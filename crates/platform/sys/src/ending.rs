//! How a process ended.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How a process ended. It reads as the rest of a sentence about the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// It exited with this status.
    Exited(i32),
    /// This signal killed it.
    Signalled(i32),
    /// It was killed because it ran for longer than this.
    TimedOut(Duration),
}

impl Ending {
    /// Whether it exited with status 0.
    pub fn is_success(self) -> bool {
        self == Self::Exited(0)
    }

    /// Whether it hung or was killed, or is a shell whose command was.
    pub fn is_abnormal(self) -> bool {
        !matches!(self, Self::Exited(..=128 | 160..))
    }

    /// One word for it, such as `sigsegv`.
    pub fn name(self) -> String {
        let signal = match self {
            Self::Exited(status) => status - 128,
            Self::Signalled(signal) => signal,
            Self::TimedOut(_) => return "hang".to_owned(),
        };
        signal_hook::low_level::signal_name(signal).unwrap_or("exit").to_lowercase()
    }
}

impl From<ExitStatus> for Ending {
    fn from(status: ExitStatus) -> Self {
        status.signal().map_or(Self::Exited(status.code().unwrap_or(-1)), Self::Signalled)
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = signal_hook::low_level::signal_name;
        match *self {
            // A shell reports that its command was killed by exiting with 128 plus the signal.
            Self::Exited(status) => match name(status - 128) {
                Some(signal) => {
                    write!(out, "exited with status {status} (a shell's report of {signal})")
                }
                None => write!(out, "exited with status {status}"),
            },
            Self::Signalled(signal) => match name(signal) {
                Some(signal) => write!(out, "was killed by {signal}"),
                None => write!(out, "was killed by signal {signal}"),
            },
            Self::TimedOut(limit) => write!(out, "hung: it was still running after {limit:.1?}"),
        }
    }
}
