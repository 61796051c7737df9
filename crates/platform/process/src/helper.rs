//! The entry point of the helper processes: the reaper and the ptrace launcher.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use brownout_sys::{LAUNCH_HELPER, ptrace};

use crate::reaper;

pub(crate) const REAPER_HELPER: &str = "__reaper";

/// If this process was started as a helper, runs the helper and returns its exit code.
pub fn run_if_helper() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    let helper = arguments.next()?;
    let arguments: Vec<OsString> = arguments.collect();
    let result = match helper.to_str()? {
        REAPER_HELPER => reaper::serve(),
        LAUNCH_HELPER => Err(ptrace::become_tracee(&arguments)),
        _ => return None,
    };
    let Err(error) = result else { return Some(ExitCode::SUCCESS) };
    // The parent reads stderr. If the parent has exited, the error cannot be reported.
    let _ = write!(std::io::stderr(), "{error}");
    Some(ExitCode::from(127))
}
