//! One recording, from the starting snapshot to the proof.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use brownout_model::Trace;
use brownout_sys::Ending;
use brownout_sys::ptrace::{self, Launch, Trap};

use crate::attendant::{Cut, Family, attend};
use crate::calls::TABLE;
use crate::log::Log;
use crate::observer::Observer;
use crate::snapshot::{Ownership, snapshot, snapshot_with_identities};
use crate::{Outside, RecordError, proof, tracer};

/// Stdout is a terminal only so that lines are not held back. These ask programs not to dress up
/// their output for it, or wait for a reader.
const PLAIN_OUTPUT: [(&str, &str); 4] =
    [("TERM", "dumb"), ("NO_COLOR", "1"), ("PAGER", "cat"), ("GIT_PAGER", "cat")];

/// A program to record.
#[derive(Clone, Copy, Debug)]
pub struct Workload<'a> {
    /// The program and its arguments.
    pub argv: &'a [OsString],
    /// The data directory, which is its working directory. It must be scratch space.
    pub dir: &'a Path,
    /// Variables to add to its environment.
    pub env: &'a [(OsString, OsString)],
    /// Whether it gets our stdin. It never gets a terminal there.
    pub stdin: bool,
    /// How long it may run.
    pub limit: Duration,
}

/// What a workload did.
#[derive(Debug)]
pub struct Recording {
    /// Its operations on the data directory, with its stdout as the acknowledgements. Unless it
    /// ran out of time, they have been proved to give the tree that it left.
    pub trace: Trace,
    /// How its first process ended.
    pub ending: Ending,
    /// The start and the end of its stderr.
    pub stderr: String,
    /// How long it ran.
    pub elapsed: Duration,
    /// What it changed elsewhere.
    pub outside: Outside,
    /// Whether it asked for io_uring, and was told that there is none.
    pub refused_ring: bool,
    /// Whether some of its stdout came through a pipe and another process, which can delay it.
    pub relayed: bool,
    /// How long processes outlasted the first before they were killed, if any had to be.
    pub killed_after: Option<Duration>,
}

/// Runs `workload` and records it. Nothing that it started is left running.
pub fn record(workload: Workload<'_>) -> Result<Recording, RecordError> {
    let (start, known) = snapshot_with_identities(workload.dir, Ownership::Ours)?;
    let (stdout, their_stdout) = brownout_sys::raw_terminal().map_err(RecordError::Terminal)?;
    let ((stderr, their_stderr), (done, still_going)) = (io::pipe()?, io::pipe()?);
    let (device, terminal) =
        (fs::metadata(workload.dir)?.dev(), (&their_stdout.metadata()?).into());
    let stdin =
        if workload.stdin && !io::stdin().is_terminal() { Stdio::inherit() } else { Stdio::null() };
    let mut env: Vec<(OsString, OsString)> =
        PLAIN_OUTPUT.iter().map(|(name, value)| (name.into(), value.into())).collect();
    env.extend_from_slice(workload.env);
    let traps: Vec<Trap> = TABLE.iter().map(|entry| entry.trap).collect();
    let launch = Launch {
        argv: workload.argv,
        cwd: workload.dir,
        env: &env,
        stdio: [stdin, their_stdout.into(), their_stderr.into()],
        traps: &traps,
    };

    let (family, started) = (&Family::default(), Instant::now());
    let (traced, attended) = thread::scope(|scope| {
        // It has a thread of its own because the kernel kills all tracees when that ends.
        let tracing = scope.spawn(move || {
            let _over = Over(family, still_going);
            let mut observer = Observer::new(Log::new(start, known), device, terminal);
            let followed = tracer::follow(ptrace::launch(launch)?, &mut observer, family)?;
            Ok::<_, RecordError>((followed, started.elapsed(), observer.finish()?))
        });
        let [stderr, done] = [stderr, done].map(|pipe| File::from(OwnedFd::from(pipe)));
        let attended =
            attend(family, stdout, stderr, done, workload.limit).inspect_err(|_| family.kill());
        (tracing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), attended)
    });
    let attended = attended?;
    match attended.cut {
        Some(Cut::Interrupted) => return Err(RecordError::Interrupted),
        Some(Cut::TooMuchOutput) => return Err(RecordError::Limit("64 MiB on stdout")),
        _ => {}
    }
    let (followed, elapsed, observed) = traced?;
    if !followed.executed {
        return Err(RecordError::NotExecuted {
            program: workload.argv.first().cloned().unwrap_or_default(),
            cause: attended.stderr.text(),
        });
    }
    let ending = followed
        .ending
        .filter(|_| attended.cut != Some(Cut::OutOfTime))
        .unwrap_or(Ending::TimedOut(workload.limit));
    if !matches!(ending, Ending::TimedOut(_)) {
        if observed.acked != attended.stdout.len() {
            return Err(RecordError::Acks { written: observed.acked, read: attended.stdout.len() });
        }
        proof::prove(&observed.tree, &snapshot(workload.dir, Ownership::Ours)?)?;
    }
    Ok(Recording {
        trace: Trace { acks: attended.stdout.into(), ..observed.trace },
        ending,
        stderr: attended.stderr.text(),
        elapsed,
        outside: observed.outside,
        refused_ring: observed.refused_ring,
        relayed: observed.relayed,
        killed_after: (attended.cut == Some(Cut::Lingering)).then_some(crate::attendant::GRACE),
    })
}

/// Tells the attendant that the tracer has finished, however that came about.
struct Over<'a>(&'a Family, #[allow(dead_code, reason = "it is held to be closed")] io::PipeWriter);

impl Drop for Over<'_> {
    fn drop(&mut self) {
        self.0.all_have_ended();
    }
}
