//! Describes how a process ended: by exiting, by a signal or by a timeout.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How a process ended. Its `Display` text completes a sentence: "the check *was killed by
/// SIGSEGV*".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessExit {
    /// The process exited with this status.
    Exited(i32),
    /// The process was killed by this signal.
    Signalled(i32),
    /// brownout killed the process because it ran for longer than this timeout.
    TimedOut(Duration),
}

impl ProcessExit {
    /// Whether the process exited with status 0.
    pub fn is_success(self) -> bool {
        self == Self::Exited(0)
    }

    /// Whether the process timed out or died of a signal. An exit status of 129 to 159 counts too,
    /// because that is how a shell reports a signal.
    pub fn is_abnormal(self) -> bool {
        !matches!(self, Self::Exited(..=128 | 160..))
    }

    /// One lowercase word for use in a check id: `hang`, a signal name such as `sigsegv`, or
    /// `exit`.
    pub fn name(self) -> String {
        let signal = match self {
            Self::Exited(status) => status - 128,
            Self::Signalled(signal) => signal,
            Self::TimedOut(_) => return "hang".to_owned(),
        };
        signal_hook::low_level::signal_name(signal).unwrap_or("exit").to_lowercase()
    }
}

impl From<ExitStatus> for ProcessExit {
    fn from(status: ExitStatus) -> Self {
        status.signal().map_or(Self::Exited(status.code().unwrap_or(-1)), Self::Signalled)
    }
}

impl fmt::Display for ProcessExit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = signal_hook::low_level::signal_name;
        match *self {
            // A shell reports that its command was killed by exiting with 128 plus the signal.
            Self::Exited(status) => {
                write!(out, "exited with status {status}")?;
                let Some(signal) = name(status - 128) else { return Ok(()) };
                write!(out, " (which is how a shell reports {signal})")
            }
            Self::Signalled(signal) => match name(signal) {
                Some(signal) => write!(out, "was killed by {signal}"),
                None => write!(out, "was killed by signal {signal}"),
            },
            Self::TimedOut(timeout) => {
                write!(out, "hung: it was still running after {timeout:.1?}")
            }
        }
    }
}
