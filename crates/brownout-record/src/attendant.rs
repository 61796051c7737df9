//! Runs beside the tracer: takes the workload's output, and ends it when its time is up.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use brownout_sys::ptrace::Tid;
use brownout_sys::{Output, interrupt};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// How long background processes may outlast the one that was started.
pub(crate) const GRACE: Duration = Duration::from_secs(5);
const MOST_ACK_BYTES: usize = 64 << 20;
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// The live tracees, shared by the thread that follows them and the one that may kill them.
#[derive(Default)]
pub(crate) struct Family(Mutex<Members>);

#[derive(Default)]
struct Members {
    threads: HashSet<Tid>,
    doomed: bool,
    first_ended: Option<Instant>,
    all_ended: bool,
}

impl Family {
    fn members(&self) -> MutexGuard<'_, Members> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn add(&self, tid: Tid) {
        let mut members = self.members();
        members.threads.insert(tid);
        if members.doomed {
            tid.kill();
        }
    }

    pub(crate) fn remove(&self, tid: Tid) {
        self.members().threads.remove(&tid);
    }

    /// Kills every member, and any that appears later.
    pub(crate) fn kill(&self) {
        let mut members = self.members();
        members.doomed = true;
        members.threads.iter().for_each(|tid| tid.kill());
    }

    pub(crate) fn first_has_ended(&self) {
        self.members().first_ended = Some(Instant::now());
    }

    pub(crate) fn all_have_ended(&self) {
        self.members().all_ended = true;
    }
}

/// Why the attendant killed the family.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cut {
    Interrupted,
    OutOfTime,
    Lingering,
    TooMuchOutput,
}

#[derive(Default)]
pub(crate) struct Attended {
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: Output,
    pub(crate) cut: Option<Cut>,
}

/// Returns once the family has gone and its output has been read. `done` is a pipe that closes then.
pub(crate) fn attend(
    family: &Family,
    stdout: File,
    stderr: File,
    done: File,
    limit: Duration,
) -> io::Result<Attended> {
    let started = Instant::now();
    let mut attended = Attended::default();
    let mut sources = [Some(stdout), Some(stderr), Some(done)];
    let mut buffer = vec![0; 1 << 16];
    loop {
        let Members { first_ended, all_ended, .. } = *family.members();
        let mut waits: Vec<PollFd<'_>> =
            sources.iter().flatten().map(|source| PollFd::new(source, PollFlags::IN)).collect();
        // A stranger that was handed a descriptor could hold it open for ever, so the end is when
        // there is nothing to read, and not when the writers have closed.
        if rustix::io::retry_on_intr(|| {
            poll(
                &mut waits,
                Some(if all_ended { &Timespec { tv_sec: 0, tv_nsec: 0 } } else { &TICK }),
            )
        })? == 0
            && all_ended
        {
            return Ok(attended);
        }
        let ready: Vec<bool> = waits.iter().map(|wait| !wait.revents().is_empty()).collect();
        let open = sources.iter_mut().enumerate().filter(|(_, source)| source.is_some());
        for ((which, source), _) in open.zip(ready).filter(|(_, ready)| *ready) {
            match source.as_mut().map(|source| source.read(&mut buffer)) {
                Some(Ok(len @ 1..)) if which == 0 => {
                    attended.stdout.extend_from_slice(&buffer[..len])
                }
                Some(Ok(len @ 1..)) => attended.stderr.write_all(&buffer[..len])?,
                Some(Err(error)) if error.raw_os_error() != Some(libc::EIO) => return Err(error),
                _ => *source = None,
            }
        }
        let cut = match first_ended {
            _ if interrupt::requested() => Some(Cut::Interrupted),
            _ if attended.stdout.len() > MOST_ACK_BYTES => Some(Cut::TooMuchOutput),
            _ if all_ended => None,
            Some(ended) => (ended.elapsed() > GRACE).then_some(Cut::Lingering),
            None => (started.elapsed() > limit).then_some(Cut::OutOfTime),
        };
        if attended.cut.is_none() && cut.is_some() {
            attended.cut = cut;
            family.kill();
        }
    }
}
