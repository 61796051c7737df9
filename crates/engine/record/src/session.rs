//! Programs that run under one tracer, each from when it is told to begin.
//!
//! Only the thread that traces may start a tracee, and it is busy waiting for them. So all of a
//! session's programs are started at once, and held just before they execute.

mod family;
mod streams;
mod tracer;

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use brownout_dirtree::Identity;
use brownout_sys::ptrace::{self, Launch, Tid, Trap};
use brownout_sys::{Ending, Namespaces, interrupt};

use self::family::{Family, Members};
use self::streams::Streams;
pub(crate) use self::tracer::Watcher;
use crate::RecordError;

/// Stdout is a terminal only so that lines are not held back. These ask programs not to dress up
/// their output for it, or wait for a reader.
const PLAIN_OUTPUT: [(&str, &str); 4] =
    [("TERM", "dumb"), ("NO_COLOR", "1"), ("PAGER", "cat"), ("GIT_PAGER", "cat")];
const TICK: Duration = Duration::from_millis(50);

/// One program of a session.
#[derive(Debug)]
pub struct Program {
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// Its stdin.
    pub stdin: Stdio,
    /// Whether its stdout is the acknowledgements. If not, it is captured with its stderr.
    pub acknowledges: bool,
}

impl Program {
    /// One that reads nothing and acknowledges nothing.
    pub fn new(argv: &[OsString]) -> Self {
        Self { argv: argv.to_vec(), stdin: Stdio::null(), acknowledges: false }
    }
}

/// Where a session's programs run.
#[derive(Clone, Copy, Debug)]
pub struct Surroundings<'a> {
    /// The data directory as they see it, which is their working directory.
    pub dir: &'a Path,
    /// Variables to add to their environment.
    pub env: &'a [(OsString, OsString)],
    /// The namespaces that they join, if not ours.
    pub namespaces: Option<Namespaces>,
}

/// Traced programs, known by their positions. Dropping it kills them and all that they started.
pub struct Session {
    family: Arc<Family>,
    streams: Arc<Streams>,
    firsts: Vec<(Tid, OsString)>,
    threads: Vec<JoinHandle<()>>,
}

impl Session {
    /// Prepares `programs`. `watcher` is told what the acknowledgements' terminal is, if there is
    /// one. What it learns can be received once the session has ended.
    pub(crate) fn start<W: Watcher>(
        surroundings: Surroundings<'_>,
        programs: Vec<Program>,
        traps: Vec<Trap>,
        watcher: impl FnOnce(Option<Identity>) -> W + Send + 'static,
    ) -> Result<(Self, Receiver<W::Learned>), RecordError> {
        let acknowledging = programs.iter().any(|program| program.acknowledges);
        let (acks, terminal): (Option<File>, Option<File>) = acknowledging
            .then(brownout_sys::raw_terminal)
            .transpose()
            .map_err(RecordError::Terminal)?
            .unzip();
        let stdout =
            terminal.as_ref().map(File::metadata).transpose()?.as_ref().map(Identity::from);
        let (mut outputs, mut launches, mut names) = (Vec::new(), Vec::new(), Vec::new());
        for Program { argv, stdin, acknowledges } in programs {
            let (output, stderr) = io::pipe()?;
            let (stdout, plain): (Stdio, &[(&str, &str)]) =
                match terminal.as_ref().filter(|_| acknowledges) {
                    Some(terminal) => (terminal.try_clone()?.into(), &PLAIN_OUTPUT),
                    None => (stderr.try_clone()?.into(), &[]),
                };
            let plain = plain.iter().map(|(name, value)| (name.into(), value.into()));
            let env: Vec<(OsString, OsString)> =
                plain.chain(surroundings.env.iter().cloned()).collect();
            outputs.push(output);
            names.push(argv.first().cloned().unwrap_or_default());
            launches.push((argv, env, [stdin, stdout, stderr.into()]));
        }
        let (family, streams) =
            (Arc::new(Family::default()), Arc::new(Streams::new(acks, outputs)?));
        let ((launched, firsts), (learned, lesson), (done, still_going)) =
            (mpsc::channel(), mpsc::channel(), io::pipe()?);
        let (cwd, namespaces, theirs) =
            (surroundings.dir.to_owned(), surroundings.namespaces, Arc::clone(&family));
        // It has a thread of its own because the kernel kills all tracees when that ends.
        let tracing = thread::Builder::new().spawn(move || {
            let _over = Over(&theirs, still_going);
            let launch =
                |(argv, env, stdio): (Vec<OsString>, Vec<(OsString, OsString)>, [Stdio; 3])| {
                    ptrace::launch(Launch {
                        argv: &argv,
                        cwd: &cwd,
                        env: &env,
                        stdio,
                        traps: &traps,
                        namespaces,
                    })
                };
            let firsts: Result<Vec<Tid>, _> = launches.into_iter().map(launch).collect();
            let Ok(firsts) = firsts.map_err(|error| theirs.fail(error.into())) else { return };
            theirs.expect(&firsts);
            // Nobody listens to either channel once the session has been dropped.
            let _ = launched.send(firsts.clone());
            match tracer::follow(&firsts, watcher(stdout), &theirs) {
                Ok(lesson) => drop(learned.send(lesson)),
                Err(error) => theirs.fail(error),
            }
        })?;
        let mut session = Self { family, streams, firsts: Vec::new(), threads: vec![tracing] };
        let (family, streams) = (Arc::clone(&session.family), Arc::clone(&session.streams));
        let attend = move || streams.attend(&done).unwrap_or_else(|error| family.fail(error));
        session.threads.push(thread::Builder::new().spawn(attend)?);
        session.firsts = firsts.recv().unwrap_or_default().into_iter().zip(names).collect();
        session.family.members().take_failure()?;
        Ok((session, lesson))
    }

    /// Lets `program` begin.
    pub fn begin(&self, program: usize) {
        self.family.release(self.firsts[program].0);
    }

    /// What `look` sees, once it sees anything or `limit` has passed.
    fn until<T>(
        &self,
        limit: Duration,
        mut look: impl FnMut(&Members) -> Option<T>,
    ) -> Result<Option<T>, RecordError> {
        let (started, mut members) = (Instant::now(), self.family.members());
        loop {
            if interrupt::requested() {
                return Err(RecordError::Interrupted);
            }
            members.take_failure()?;
            match (look(&members), limit.saturating_sub(started.elapsed())) {
                (None, left) if !left.is_zero() => {
                    members = self.family.wait(members, left.min(TICK))
                }
                (seen, _) => return Ok(seen),
            }
        }
    }

    /// How the first process of `program` ended, if it does so within `limit`.
    pub fn wait(&self, program: usize, limit: Duration) -> Result<Option<Ending>, RecordError> {
        let (first, name) = &self.firsts[program];
        match self.until(limit, |members| members.fate(*first))? {
            Some((_, false)) => {
                Err(RecordError::NotExecuted { program: name.clone(), cause: self.output(program) })
            }
            fate => Ok(fate.map(|(ending, _)| ending)),
        }
    }

    /// Whether all that has begun, and all that it started, ends within `limit`.
    pub fn falls_idle(&self, limit: Duration) -> Result<bool, RecordError> {
        Ok(self.until(limit, |members| members.running().next().is_none().then_some(()))?.is_some())
    }

    /// The start and the end of what `program` has printed, besides acknowledgements.
    pub fn output(&self, program: usize) -> String {
        self.streams.output(program)
    }

    /// Sends SIGTERM to the servers among what is running, and kills what is left after `grace`.
    /// Says whether all ended of its own accord.
    pub fn stop(&self, grace: Duration) -> Result<bool, RecordError> {
        let (started, mut asked) = (Instant::now(), HashSet::new());
        while started.elapsed() < grace {
            self.family.members().terminate_servers(&mut asked)?;
            if self.falls_idle(TICK)? {
                return Ok(true);
            }
        }
        self.clear().map(|()| false)
    }

    /// Kills all that is running. Programs that have not begun still can.
    pub fn clear(&self) -> Result<(), RecordError> {
        self.until(Duration::MAX, |members| {
            (members.running().inspect(|tid| tid.kill()).count() == 0).then_some(())
        })
        .map(drop)
    }

    /// Kills everything, and returns the acknowledgements.
    pub(crate) fn end(mut self) -> Result<Vec<u8>, RecordError> {
        self.join();
        self.until(Duration::ZERO, |_| Some(()))?;
        self.streams.acks()
    }

    fn join(&mut self) {
        self.family.kill();
        self.threads.drain(..).for_each(|thread| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.join();
    }
}

/// Tells the other threads that the tracer has finished, however that came about.
struct Over<'a>(&'a Family, #[allow(dead_code, reason = "it is held to be closed")] io::PipeWriter);

impl Drop for Over<'_> {
    fn drop(&mut self) {
        self.0.all_have_ended();
    }
}
