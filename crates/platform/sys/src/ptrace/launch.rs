//! Starts a program as a tracee.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, WaitOptions, getpid, getppid, kill_process, waitpid};

use super::{Tid, Trap, filter};
use crate::{Namespaces, helper};

/// A program to trace, and its surroundings.
#[derive(Debug)]
pub struct Launch<'a> {
    /// The program and its arguments.
    pub argv: &'a [OsString],
    /// Its working directory.
    pub cwd: &'a Path,
    /// Variables to add to its environment.
    pub env: &'a [(OsString, OsString)],
    /// Its stdin, stdout and stderr.
    pub stdio: [Stdio; 3],
    /// The calls at which it stops.
    pub traps: &'a [Trap],
    /// Where it runs, if not where we do.
    pub namespaces: Option<Namespaces>,
}

/// Why a program could not be traced.
#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    /// The helper did not start.
    #[error(
        "cannot start brownout's helper process: {0}. Check that /proc is mounted and that a process can be created"
    )]
    Spawn(io::Error),
    /// The kernel refused to trace it.
    #[error(
        "ptrace is forbidden here: {0}. Do not run brownout under `strace -f` or a debugger; in a container add \
         `--cap-add SYS_PTRACE`; on a host check that `sysctl kernel.yama.ptrace_scope` is 0 or 1"
    )]
    Forbidden(io::Error),
}

/// Prepares the program in a session of its own, traced by this thread. It waits for [`Tid::release`].
///
/// If it cannot be executed, it writes why to its stderr and exits with no [`Stop::Executed`](super::Stop).
pub fn launch(launch: Launch<'_>) -> Result<Tid, LaunchError> {
    let [stdin, stdout, stderr] = launch.stdio;
    let traps = serde_json::to_string(&(launch.traps, launch.namespaces))
        .map_err(|error| LaunchError::Spawn(error.into()))?;
    let mut command = helper::helper_command(helper::LAUNCH);
    command.arg(getpid().as_raw_nonzero().to_string()).arg(traps).arg(launch.cwd).args(launch.argv);
    command.envs(launch.env.iter().cloned()).stdin(stdin).stdout(stdout).stderr(stderr);
    let mut child = command.spawn().map_err(LaunchError::Spawn)?;
    let pid = Pid::from_child(&child);
    let stopped = rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::UNTRACED));
    if !stopped
        .map_err(|error| LaunchError::Spawn(error.into()))?
        .is_some_and(|(_, status)| status.stopped())
    {
        return Err(LaunchError::Spawn(io::Error::other("it ended at once")));
    }
    let tid = Tid(pid.as_raw_nonzero().get());
    tid.seize().map(|()| tid).map_err(|error| {
        // The refusal is the error worth reporting, and the child cannot resist these.
        let _ = child.kill().and_then(|()| child.wait());
        LaunchError::Forbidden(error)
    })
}

/// The helper's side: waits to be traced, installs the filter and becomes the program.
pub fn become_tracee(arguments: &[OsString]) -> io::Error {
    let [parent, traps, cwd, program, arguments @ ..] = arguments else {
        return io::ErrorKind::InvalidInput.into();
    };
    let prepare = || -> io::Result<()> {
        let (traps, namespaces): (Vec<Trap>, Option<Namespaces>) =
            serde_json::from_slice(traps.as_encoded_bytes())?;
        // Joining a user namespace would undo the next step, so it comes first.
        let joined = namespaces.map_or(Ok(()), Namespaces::join);
        // Until the tracer has taken hold, this is what ends us if it dies.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if parent.to_str() != Some(&Pid::as_raw(getppid()).to_string()) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        rustix::process::setsid()?;
        kill_process(getpid(), Signal::STOP)?;
        joined.map_err(|error| io::Error::other(format!("cannot join its namespaces: {error}")))?;
        std::env::set_current_dir(cwd)?;
        filter::install(&traps).map_err(|error| {
            io::Error::other(format!("the kernel refuses a seccomp filter: {error}"))
        })
    };
    prepare().err().unwrap_or_else(|| Command::new(program).args(arguments).exec())
}
