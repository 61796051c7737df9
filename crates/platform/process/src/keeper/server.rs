//! The keeper process itself. It has one thread.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use brownout_sys::{Ending, Isolation};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use serde::Serialize;

use super::{Job, Log, Outcome, family};
use crate::Output;

/// A job that waits for a daemon of its own to go would see a zombie until then.
const REAP_EVERY: Duration = Duration::from_millis(50);

pub(crate) fn serve(arguments: &[OsString]) -> io::Result<()> {
    let served = answer_all(arguments);
    family::end_all().and(served)
}

fn answer_all(arguments: &[OsString]) -> io::Result<()> {
    reply(prepare(arguments))?;
    // The pipes of spared processes, which would get SIGPIPE if these were closed.
    let mut spared: Vec<PipeReader> = Vec::new();
    while await_request(&mut spared)?
        && let Some(request) = io::stdin().lines().next()
    {
        let (job, log): (Option<Job>, Option<Log>) = serde_json::from_str(&request?)?;
        let outcome = job.as_ref().map(|job| run(job, log, &mut spared)).transpose();
        let succeeded = matches!(&outcome, Ok(Some(outcome)) if outcome.ending.is_success());
        if !(succeeded && job.is_some_and(|job| job.spare_descendants)) {
            family::end_all()?;
            spared.clear();
        }
        reply(outcome)?;
    }
    Ok(())
}

/// False if brownout has been killed, and cannot close our stdin as a thread of it waits for a FUSE daemon of ours.
/// What the `spared` print meanwhile is dropped, or they would block.
fn await_request(spared: &mut Vec<PipeReader>) -> io::Result<bool> {
    let (stdin, second) = (io::stdin(), Timespec { tv_sec: 1, tv_nsec: 0 });
    loop {
        let watched = [stdin.as_fd()].into_iter().chain(spared.iter().map(AsFd::as_fd));
        let mut waits: Vec<PollFd<'_>> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut waits, Some(&second)))?;
        let ready: Vec<bool> = waits.iter().map(|wait| !wait.revents().is_empty()).collect();
        let mut ready = ready.into_iter();
        if ready.next() == Some(true) {
            return Ok(true);
        }
        if family::is_parent_killed() {
            return Ok(false);
        }
        spared.retain_mut(|pipe| {
            ready.next() != Some(true) || pipe.read(&mut [0; 1 << 16]).is_ok_and(|len| len > 0)
        });
    }
}

fn reply<T: Serialize>(result: io::Result<T>) -> io::Result<()> {
    let line = serde_json::to_string(&result.map_err(|error| error.to_string()))? + "\n";
    io::stdout().write_all(line.as_bytes())
}

fn prepare(arguments: &[OsString]) -> io::Result<()> {
    // A signal to brownout's process group must leave us alive to clear up.
    rustix::process::setsid()?;
    rustix::process::set_child_subreaper(Some(getpid()))?;
    let isolation = arguments.first().ok_or(io::ErrorKind::InvalidInput)?;
    serde_json::from_slice::<Isolation>(isolation.as_encoded_bytes())?.enter()
}

fn run(job: &Job, log: Option<Log>, spared: &mut Vec<PipeReader>) -> io::Result<Outcome> {
    let mut log =
        log.map(|(path, most)| File::create(path).map(|file| (file, most))).transpose()?;
    let mut logged = Ok(());
    let (program, arguments) = job.argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let (pipe, their_end) = io::pipe()?;
    let mut command = Command::new(program);
    command.args(arguments).current_dir(&job.cwd).envs(job.env.iter().cloned()).process_group(0);
    command.stdin(Stdio::null()).stdout(their_end.try_clone()?).stderr(their_end);
    let started = Instant::now();
    let child = command.spawn().map_err(|error| {
        io::Error::new(error.kind(), format!("cannot start {program:?} in {:?}: {error}", job.cwd))
    })?;
    // `command` keeps the pipe open, so that the job's exit wakes us once.
    let exit = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    let (stdin, mut output) = (io::stdin(), Output::default());
    let (mut pipe, mut buffer) = (Some(pipe), [0; 1 << 16]);
    let (ending, usage, elapsed) = loop {
        let Some(left) = job.limit.checked_sub(started.elapsed()) else {
            break (Ending::TimedOut(job.limit), None, started.elapsed());
        };
        let watched = [stdin.as_fd(), exit.as_fd()]
            .into_iter()
            .chain(pipe.iter().chain(&*spared).map(AsFd::as_fd));
        let mut waits: Vec<PollFd<'_>> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let nap = Timespec::try_from(left.min(REAP_EVERY)).ok();
        rustix::io::retry_on_intr(|| poll(&mut waits, nap.as_ref()))?;
        let elapsed = started.elapsed();
        let ready: Vec<bool> = waits.iter().map(|wait| !wait.revents().is_empty()).collect();
        let mut ready = ready.into_iter();
        let (orphaned, exited) = (ready.next() == Some(true), ready.next() == Some(true));
        if orphaned {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        // One read empties a pipe, so all that the job wrote before it exited is seen. What an
        // earlier job left running is heard too, or it would block once its pipe was full.
        let mut stays_open = |pipe: &mut PipeReader| {
            ready.next() != Some(true)
                || pipe
                    .read(&mut buffer)
                    .inspect(|&len| {
                        if let Some((file, room)) = log.as_mut().filter(|_| logged.is_ok()) {
                            let len = (len as u64).min(*room);
                            *room -= len;
                            logged = file.write_all(&buffer[..len as usize]);
                        }
                    })
                    .and_then(|len| output.write(&buffer[..len]))
                    .is_ok_and(|len| len > 0)
        };
        pipe.take_if(|pipe| !stays_open(pipe));
        spared.retain_mut(stays_open);
        if exited {
            let (ending, usage) = brownout_sys::reap(child)?;
            break (ending, Some(usage), elapsed);
        }
        brownout_sys::reap_orphans(&child)?;
    };
    spared.extend(pipe);
    logged?;
    Ok(Outcome { ending, output: output.text(), elapsed, usage, left_running: family::has_any()? })
}
