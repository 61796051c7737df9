//! Runs `crash --on` in a child process, so that a hung filesystem driver cannot block the verdict.

use std::process::Command;
use std::time::Duration;

use brownout_block::KernelLogWatch;
use brownout_explore::DEFAULT_WORKLOAD_TIMEOUT;
use brownout_process::{ChildStopReason, LocalProcess, Received, SubprocessError};
use brownout_report::{ChildRun, PARENT_VARIABLE, Run, RunMessage};
use brownout_sys::interrupt;

use crate::workspace::CrashWorkspace;
use crate::{CrashOptions, Error, Result};

/// The time that the child has to kill a command that timed out, before it counts as hung itself.
const KILL_TIMEOUT: Duration = Duration::from_secs(3);

/// Starts brownout again with the same command line, and reports that child's events to `run`.
pub(crate) fn run_in_child(options: &CrashOptions, run: &Run) -> Result<()> {
    let timeout = options.workload_timeout.unwrap_or(DEFAULT_WORKLOAD_TIMEOUT);
    let mut command = Command::new(std::env::current_exe().map_err(Error::OwnProgram)?);
    command.args(std::env::args_os().skip(1)).env(PARENT_VARIABLE, std::process::id().to_string());
    let mut kernel_log = Some(KernelLogWatch::follow());
    let process = LocalProcess::spawn_command(command, Some(timeout + KILL_TIMEOUT));
    let mut child = run.connect_child(process.map_err(SubprocessError::from)?)?;
    let result = forward_events(&mut child, &mut kernel_log, timeout, run);
    // The child kills its FUSE daemons when its stdin closes, which frees a thread that is stuck.
    child.transport.shut_down();
    if let Some(kernel_log) = kernel_log {
        kernel_log.report(run);
    }
    if result.is_err() {
        // Creating a workspace removes the one that the child has abandoned.
        drop(CrashWorkspace::new(options.checking.scratch.as_deref()));
    }
    result
}

/// Serves `child` until it finishes. Reports `kernel_log` once the child has unmounted its volumes.
fn forward_events(
    child: &mut ChildRun<LocalProcess>,
    kernel_log: &mut Option<KernelLogWatch>,
    timeout: Duration,
    run: &Run,
) -> Result<()> {
    // An interrupted child still reports the failures that it has seen, so keep listening to it.
    child.transport.ignores_interrupts = true;
    let mut is_interrupted = false;
    loop {
        if interrupt::is_requested() && !is_interrupted {
            is_interrupted = true;
            child.transport.terminate();
            child.transport.timeout = child.transport.timeout.and(Some(KILL_TIMEOUT));
        }
        match child.receive()? {
            Received::Event(event) => run.report(event),
            Received::Response(RunMessage::NeedsEvidenceDir) => {
                let dir = run.evidence_dir().map_err(|error| error.to_string());
                child.send(&dir.map(Into::into))?;
            }
            Received::Response(RunMessage::Unmounted) => {
                // The checks run on copies of the volume's files, and have timeouts of their own.
                child.transport.timeout = None;
                if let Some(kernel_log) = kernel_log.take() {
                    kernel_log.report(run);
                }
            }
            Received::Response(RunMessage::Finished) => return Ok(()),
            Received::Stopped(_) if is_interrupted => {
                return Err(SubprocessError::Interrupted.into());
            }
            Received::Stopped(ChildStopReason::Exited(exit)) => {
                return Err(Error::ChildFailed(exit, child.output()));
            }
            Received::Stopped(_) => return Err(Error::FsHung(timeout)),
            // `--on` cannot be sharded or resumed, so the child saves no results.
            Received::Response(_) | Received::Output(_) | Received::Idle => {}
        }
    }
}
