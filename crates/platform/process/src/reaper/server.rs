//! The single-threaded main loop of the reaper process.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use brownout_sys::{IsolationConfig, ProcessExit};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use serde::Serialize;

use super::{CommandResult, CommandSpec, OutputLog, descendants};
use crate::CapturedOutput;

/// How often orphans are reaped during a command. A command that waits for its daemon to disappear
/// sees a zombie until then.
const REAP_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) fn serve(arguments: &[OsString]) -> io::Result<()> {
    let served = serve_requests(arguments);
    descendants::kill_all().and(served)
}

fn serve_requests(arguments: &[OsString]) -> io::Result<()> {
    reply(prepare(arguments))?;
    // The output pipes of kept daemons, which would get SIGPIPE if these were closed.
    let mut daemon_pipes: Vec<PipeReader> = Vec::new();
    while wait_for_request(&mut daemon_pipes)?
        && let Some(request) = io::stdin().lines().next()
    {
        let (spec, log): (Option<CommandSpec>, Option<OutputLog>) =
            serde_json::from_str(&request?)?;
        let result = spec.as_ref().map(|spec| run(spec, log, &mut daemon_pipes)).transpose();
        let succeeded = matches!(&result, Ok(Some(result)) if result.exit.is_success());
        if !(succeeded && spec.is_some_and(|spec| spec.keep_daemons)) {
            descendants::kill_all()?;
            daemon_pipes.clear();
        }
        reply(result)?;
    }
    Ok(())
}

/// Waits for the next request, and discards the daemons' output so that they do not block.
///
/// Returns false if brownout has a pending SIGKILL. Its socket would never close if one of its
/// threads is waiting for a FUSE daemon that this reaper keeps alive.
fn wait_for_request(daemon_pipes: &mut Vec<PipeReader>) -> io::Result<bool> {
    let (stdin, second) = (io::stdin(), Timespec { tv_sec: 1, tv_nsec: 0 });
    loop {
        let watched = [stdin.as_fd()].into_iter().chain(daemon_pipes.iter().map(AsFd::as_fd));
        let mut poll_fds: Vec<PollFd<'_>> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut poll_fds, Some(&second)))?;
        let ready: Vec<bool> = poll_fds.iter().map(|wait| !wait.revents().is_empty()).collect();
        let mut ready = ready.into_iter();
        if ready.next() == Some(true) {
            return Ok(true);
        }
        if descendants::is_parent_killed() {
            return Ok(false);
        }
        daemon_pipes.retain_mut(|pipe| {
            ready.next() != Some(true) || pipe.read(&mut [0; 1 << 16]).is_ok_and(|len| len > 0)
        });
    }
}

fn reply<T: Serialize>(result: io::Result<T>) -> io::Result<()> {
    let line = serde_json::to_string(&result.map_err(|error| error.to_string()))? + "\n";
    io::stdout().write_all(line.as_bytes())
}

fn prepare(arguments: &[OsString]) -> io::Result<()> {
    // Start a new session, so that a signal to brownout's process group leaves us alive to clean
    // up.
    rustix::process::setsid()?;
    rustix::process::set_child_subreaper(Some(getpid()))?;
    let isolation = arguments.first().ok_or(io::ErrorKind::InvalidInput)?;
    serde_json::from_slice::<IsolationConfig>(isolation.as_encoded_bytes())?.enter()
}

fn run(
    spec: &CommandSpec,
    log: Option<OutputLog>,
    daemon_pipes: &mut Vec<PipeReader>,
) -> io::Result<CommandResult> {
    let mut log = log
        .map(|(path, max_bytes)| File::create(path).map(|file| (file, max_bytes)))
        .transpose()?;
    let mut logged = Ok(());
    let (program, arguments) = spec.argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let (pipe, writer) = io::pipe()?;
    let mut command = Command::new(program);
    command.args(arguments).current_dir(&spec.cwd).envs(spec.env.iter().cloned()).process_group(0);
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let started = Instant::now();
    let child = command.spawn().map_err(|error| {
        io::Error::new(error.kind(), format!("cannot start {program:?} in {:?}: {error}", spec.cwd))
    })?;
    // `command` still holds the pipe's write end, so the child's exit wakes `poll` only once.
    let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    let (stdin, mut output) = (io::stdin(), CapturedOutput::default());
    let (mut pipe, mut buffer) = (Some(pipe), [0; 1 << 16]);
    let (exit, usage, elapsed) = loop {
        let Some(left) = spec.timeout.checked_sub(started.elapsed()) else {
            break (ProcessExit::TimedOut(spec.timeout), None, started.elapsed());
        };
        let watched = [stdin.as_fd(), pidfd.as_fd()]
            .into_iter()
            .chain(pipe.iter().chain(&*daemon_pipes).map(AsFd::as_fd));
        let mut poll_fds: Vec<PollFd<'_>> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let poll_timeout = Timespec::try_from(left.min(REAP_INTERVAL)).ok();
        rustix::io::retry_on_intr(|| poll(&mut poll_fds, poll_timeout.as_ref()))?;
        let elapsed = started.elapsed();
        let ready: Vec<bool> = poll_fds.iter().map(|wait| !wait.revents().is_empty()).collect();
        let mut ready = ready.into_iter();
        let (is_stdin_closed, exited) = (ready.next() == Some(true), ready.next() == Some(true));
        if is_stdin_closed {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        // One read empties a pipe, so nothing that the command wrote before exiting is missed. The
        // pipes of earlier daemons are read too, or the daemons would block when they filled.
        let mut stays_open = |pipe: &mut PipeReader| {
            ready.next() != Some(true)
                || pipe
                    .read(&mut buffer)
                    .inspect(|&len| {
                        if let Some((file, remaining)) = log.as_mut().filter(|_| logged.is_ok()) {
                            let len = (len as u64).min(*remaining);
                            *remaining -= len;
                            logged = file.write_all(&buffer[..len as usize]);
                        }
                    })
                    .and_then(|len| output.write(&buffer[..len]))
                    .is_ok_and(|len| len > 0)
        };
        pipe.take_if(|pipe| !stays_open(pipe));
        daemon_pipes.retain_mut(stays_open);
        if exited {
            let (exit, usage) = brownout_sys::reap(child)?;
            break (exit, Some(usage), elapsed);
        }
        brownout_sys::reap_orphans(&child)?;
    };
    daemon_pipes.extend(pipe);
    logged?;
    Ok(CommandResult {
        exit,
        output: output.text(),
        elapsed,
        usage,
        left_running: descendants::any_running()?,
    })
}
