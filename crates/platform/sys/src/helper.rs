//! Starts the binary again, for one of its hidden jobs.

use std::os::unix::process::CommandExt;
use std::process::Command;

/// The hidden job that prepares a tracee and executes its program.
pub const LAUNCH: &str = "__launch";

/// The command that starts the helper `job`. It works even if the binary has since been replaced.
pub fn helper_command(job: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("brownout").arg(job);
    command
}
