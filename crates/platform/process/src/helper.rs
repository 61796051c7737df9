//! Runs the hidden jobs for which the binary starts itself.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use brownout_sys::{LAUNCH, ptrace};

use crate::keeper;

pub(crate) const KEEPER: &str = "__keeper";

/// If this process was started as a helper, does its job and returns the status to exit with.
pub fn run_if_helper() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    let job = arguments.next()?;
    let arguments: Vec<OsString> = arguments.collect();
    let done = match job.to_str()? {
        KEEPER => keeper::serve(&arguments),
        LAUNCH => Err(ptrace::become_tracee(&arguments)),
        _ => return None,
    };
    Some(done.map_or_else(
        |error| {
            // The parent reads this. If it has gone there is nobody to tell.
            let _ = write!(std::io::stderr(), "{error}");
            ExitCode::from(127)
        },
        |()| ExitCode::SUCCESS,
    ))
}
