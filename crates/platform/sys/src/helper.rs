//! Re-executes the brownout binary as a helper process, selected by a hidden subcommand.

use std::os::unix::process::CommandExt;
use std::process::Command;

/// The hidden subcommand that prepares a process for tracing and then executes the workload.
pub const LAUNCH_HELPER: &str = "__launch";

/// Returns a command that runs this binary with the hidden subcommand `name`. It uses
/// `/proc/self/exe`, so it works even if the binary has been replaced on disk.
pub fn helper_command(name: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("brownout").arg(name);
    command
}
