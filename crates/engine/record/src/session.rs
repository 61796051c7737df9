//! Runs several programs under one tracer, and lets the caller launch and stop each of them.
//!
//! Only the tracer thread can spawn a tracee, and that thread is busy in `waitpid`. So all of a
//! session's programs are spawned at the start, and held just before `exec` until they are
//! launched.

mod streams;
mod tasks;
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

use brownout_dirtree::FileIdentity;
use brownout_sys::ptrace::{self, LaunchSpec, SeccompRule, Tid};
use brownout_sys::{ProcessExit, ProcessNamespaces, interrupt};

use self::streams::OutputStreams;
use self::tasks::{SharedTasks, TaskTable};
pub(crate) use self::tracer::SyscallHandler;
use crate::RecordError;

/// Stdout is a terminal only to make programs flush each line. These variables ask programs not to
/// use colour or a pager.
const PLAIN_OUTPUT_ENV: [(&str, &str); 4] =
    [("TERM", "dumb"), ("NO_COLOR", "1"), ("PAGER", "cat"), ("GIT_PAGER", "cat")];
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A program to run in a [`PtraceSession`].
#[derive(Debug)]
pub struct TracedProgram {
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// The program's stdin.
    pub stdin: Stdio,
    /// Whether stdout carries acknowledgements. If not, it is captured together with stderr.
    pub acknowledges: bool,
}

impl TracedProgram {
    /// A program whose stdin is `/dev/null` and whose stdout is only captured.
    pub fn new(argv: &[OsString]) -> Self {
        Self { argv: argv.to_vec(), stdin: Stdio::null(), acknowledges: false }
    }
}

/// The working directory, environment and namespaces of a session's programs.
#[derive(Clone, Copy, Debug)]
pub struct SessionConfig<'a> {
    /// The data directory as the programs see it, which is also their working directory.
    pub dir: &'a Path,
    /// Variables to add to the programs' environment.
    pub env: &'a [(OsString, OsString)],
    /// The namespaces that the programs join. By default they stay in ours.
    pub namespaces: Option<ProcessNamespaces>,
}

/// A set of traced programs, identified by index. Dropping it kills them and their descendants.
pub struct PtraceSession {
    tasks: Arc<SharedTasks>,
    streams: Arc<OutputStreams>,
    programs: Vec<(Tid, OsString)>,
    threads: Vec<JoinHandle<()>>,
}

impl PtraceSession {
    /// Spawns `programs`, held until they are launched. `make_handler` is given the identity of the
    /// acknowledgement terminal, if any. The handler's output can be received after the session
    /// ends.
    pub(crate) fn start<W: SyscallHandler>(
        config: SessionConfig<'_>,
        programs: Vec<TracedProgram>,
        rules: Vec<SeccompRule>,
        make_handler: impl FnOnce(Option<FileIdentity>) -> W + Send + 'static,
    ) -> Result<(Self, Receiver<W::Output>), RecordError> {
        let acknowledging = programs.iter().any(|program| program.acknowledges);
        let (acks, terminal): (Option<File>, Option<File>) = acknowledging
            .then(brownout_sys::raw_terminal)
            .transpose()
            .map_err(RecordError::Terminal)?
            .unzip();
        let stdout =
            terminal.as_ref().map(File::metadata).transpose()?.as_ref().map(FileIdentity::from);
        let (mut outputs, mut launches, mut names) = (Vec::new(), Vec::new(), Vec::new());
        for TracedProgram { argv, stdin, acknowledges } in programs {
            let (output, stderr) = io::pipe()?;
            let (stdout, plain): (Stdio, &[(&str, &str)]) =
                match terminal.as_ref().filter(|_| acknowledges) {
                    Some(terminal) => (terminal.try_clone()?.into(), &PLAIN_OUTPUT_ENV),
                    None => (stderr.try_clone()?.into(), &[]),
                };
            let plain = plain.iter().map(|(name, value)| (name.into(), value.into()));
            let env: Vec<(OsString, OsString)> = plain.chain(config.env.iter().cloned()).collect();
            outputs.push(output);
            names.push(argv.first().cloned().unwrap_or_default());
            launches.push((argv, env, [stdin, stdout, stderr.into()]));
        }
        let (tasks, streams) =
            (Arc::new(SharedTasks::default()), Arc::new(OutputStreams::new(acks, outputs)?));
        let ((pid_sender, pids), (output_sender, handler_output), (tracer_done, tracer_alive)) =
            (mpsc::channel(), mpsc::channel(), io::pipe()?);
        let (cwd, namespaces, tracer_tasks) =
            (config.dir.to_owned(), config.namespaces, Arc::clone(&tasks));
        // The tracer has its own thread, because the kernel kills the tracees when that thread
        // ends.
        let tracing = thread::Builder::new().spawn(move || {
            let _guard = TracerExitGuard(&tracer_tasks, tracer_alive);
            let launch =
                |(argv, env, stdio): (Vec<OsString>, Vec<(OsString, OsString)>, [Stdio; 3])| {
                    ptrace::launch(LaunchSpec {
                        argv: &argv,
                        cwd: &cwd,
                        env: &env,
                        stdio,
                        rules: &rules,
                        namespaces,
                    })
                };
            let pids: Result<Vec<Tid>, _> = launches.into_iter().map(launch).collect();
            let Ok(pids) = pids.map_err(|error| tracer_tasks.fail(error.into())) else { return };
            tracer_tasks.add_held(&pids);
            // Sends on either channel fail only if the session has already been dropped.
            let _ = pid_sender.send(pids.clone());
            match tracer::run(&pids, make_handler(stdout), &tracer_tasks) {
                Ok(handler_output) => drop(output_sender.send(handler_output)),
                Err(error) => tracer_tasks.fail(error),
            }
        })?;
        let mut session = Self { tasks, streams, programs: Vec::new(), threads: vec![tracing] };
        let (tasks, streams) = (Arc::clone(&session.tasks), Arc::clone(&session.streams));
        let read_output = move || {
            streams.read_until_closed(&tracer_done).unwrap_or_else(|error| tasks.fail(error))
        };
        session.threads.push(thread::Builder::new().spawn(read_output)?);
        session.programs = pids.recv().unwrap_or_default().into_iter().zip(names).collect();
        session.tasks.table().take_failure()?;
        Ok((session, handler_output))
    }

    /// Lets the held `program` execute.
    pub fn launch(&self, program: usize) {
        self.tasks.release(self.programs[program].0);
    }

    /// Waits until `probe` returns a value, for at most `timeout`.
    fn wait_until<T>(
        &self,
        timeout: Duration,
        mut probe: impl FnMut(&TaskTable) -> Option<T>,
    ) -> Result<Option<T>, RecordError> {
        let (started, mut table) = (Instant::now(), self.tasks.table());
        loop {
            if interrupt::is_requested() {
                return Err(RecordError::Interrupted);
            }
            table.take_failure()?;
            match (probe(&table), timeout.saturating_sub(started.elapsed())) {
                (None, left) if !left.is_zero() => {
                    table = self.tasks.wait(table, left.min(POLL_INTERVAL))
                }
                (value, _) => return Ok(value),
            }
        }
    }

    /// Waits up to `timeout` for the first process of `program` to exit, and returns how it exited.
    pub fn wait(
        &self,
        program: usize,
        timeout: Duration,
    ) -> Result<Option<ProcessExit>, RecordError> {
        let (pid, name) = &self.programs[program];
        match self.wait_until(timeout, |table| table.exit_status(*pid))? {
            Some((_, false)) => {
                Err(RecordError::NotExecuted { program: name.clone(), cause: self.output(program) })
            }
            status => Ok(status.map(|(exit, _)| exit)),
        }
    }

    /// Waits up to `timeout` for every launched program and its descendants to exit. Returns
    /// whether they did.
    pub fn wait_idle(&self, timeout: Duration) -> Result<bool, RecordError> {
        Ok(self
            .wait_until(timeout, |table| table.running().next().is_none().then_some(()))?
            .is_some())
    }

    /// The start and the end of what `program` has printed, apart from acknowledgements.
    pub fn output(&self, program: usize) -> String {
        self.streams.output(program)
    }

    /// Sends SIGTERM to the running servers, and kills whatever remains after `grace`. Returns
    /// whether everything exited without being killed.
    pub fn terminate_tracees(&self, grace: Duration) -> Result<bool, RecordError> {
        let (started, mut signalled) = (Instant::now(), HashSet::new());
        while started.elapsed() < grace {
            self.tasks.table().terminate_servers(&mut signalled)?;
            if self.wait_idle(POLL_INTERVAL)? {
                return Ok(true);
            }
        }
        self.kill_tracees().map(|()| false)
    }

    /// Kills every running tracee. Programs that are still held can be launched afterwards.
    pub fn kill_tracees(&self) -> Result<(), RecordError> {
        self.wait_until(Duration::MAX, |table| {
            (table.running().inspect(|tid| tid.kill()).count() == 0).then_some(())
        })
        .map(drop)
    }

    /// Kills every tracee, including held ones, and returns the acknowledged text.
    pub(crate) fn finish(mut self) -> Result<Vec<u8>, RecordError> {
        self.kill_and_join();
        self.wait_until(Duration::ZERO, |_| Some(()))?;
        self.streams.acks()
    }

    fn kill_and_join(&mut self) {
        self.tasks.kill_all();
        self.threads.drain(..).for_each(|thread| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
    }
}

impl Drop for PtraceSession {
    fn drop(&mut self) {
        self.kill_and_join();
    }
}

/// Tells the other threads that the tracer thread has finished, even if it failed or panicked.
struct TracerExitGuard<'a>(
    &'a SharedTasks,
    #[allow(dead_code, reason = "dropping it closes the pipe")] io::PipeWriter,
);

impl Drop for TracerExitGuard<'_> {
    fn drop(&mut self) {
        self.0.mark_all_exited();
    }
}
