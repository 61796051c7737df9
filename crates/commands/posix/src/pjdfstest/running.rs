//! Runs pjdfstest's test files, each in its own directory.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use brownout_base::{Check, Progress, Status};
use brownout_block::KernelLogWatch;
use brownout_process::{CommandSpec, Reaper, ReaperError};
use brownout_report::Run;
use brownout_sys::{IsolationConfig, ProcessExit};

use super::checkout::TestFile;
use super::sharding::StoredFileResult;
use super::summary::PjdfstestSummary;
use super::tap::{TapParser, TestFileResult};
use crate::protocol::{HealthError, PosixRequest, TestEnv};
use crate::worker_handle::WorkerHandle;
use crate::workspace::{FsCondition, FsUnderTest, PosixWorkspace, random_name};
use crate::{Error, PjdfstestOptions};

/// The time limit for brownout's own calls on the filesystem.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// The run stops when the filesystem has stopped working this many times.
const MAX_BREAKDOWNS: u32 = 8;
/// Runs a command in the directory `$1`, writing its TAP output to the file `$2` and its exit
/// status to `$3`.
const LAUNCH: &str = r#"cd "$1" || exit; tap=$2 status=$3; shift 3; umask 022; { "$@"; echo $? >"$status"; } | head -c 16777216 >"$tap""#;

/// One run of one pjdfstest test file.
struct TestFileRun<'a> {
    file: &'a TestFile,
    result: TestFileResult,
    /// Everything that the file printed.
    output: String,
    /// Why the filesystem did not work after the file had run, if it did not.
    health_error: Option<String>,
    /// Whether other files ran at the same time.
    ran_in_parallel: bool,
    /// Whether the file failed alongside others, but passed when it ran again alone.
    passed_alone: bool,
    /// Whether the file hung, or the filesystem temporarily stopped working.
    has_stalled: bool,
}

/// Why the run stopped early, and the test files that did not run.
type EarlyStop<'a> = (String, Vec<&'a TestFile>);

/// Runs test files one after another. Each thread has its own runner.
struct TestFileRunner<'a> {
    env: &'a TestEnv,
    workspace: &'a PosixWorkspace,
    options: &'a PjdfstestOptions,
    worker: WorkerHandle,
}

/// A callback for each test file that finishes.
type OnFileDone<'a> = &'a (dyn Fn(&TestFileRun<'_>) + Sync);

impl TestFileRun<'_> {
    fn to_stored(&self) -> StoredFileResult {
        StoredFileResult {
            id: self.file.id.clone(),
            outcome: self.result.clone(),
            passed_alone: self.passed_alone,
            is_grave: self.has_stalled || self.health_error.is_some(),
        }
    }

    fn has_failed(&self) -> bool {
        matches!(self.result, TestFileResult::Failed { .. })
    }
}

impl TestFileRunner<'_> {
    fn run<'a>(&mut self, file: &'a TestFile) -> Result<TestFileRun<'a>, Error> {
        let name = random_name().map_err(Error::Worker)?;
        let dir =
            Path::new(&self.env.work_dir).join(format!("{}-{name}", file.id.replace('/', "-")));
        let made = self
            .worker
            .request::<Result<(), String>>(&PosixRequest::MakeDir(dir.clone().into()))?;
        if let Err(cause) = made.unwrap_or_else(|failure| Err(failure.to_string())) {
            let health_error = format!("creating a directory failed: {cause}");
            return Ok(TestFileRun {
                file,
                result: TestFileResult::Unjudged(health_error.clone()),
                output: String::new(),
                health_error: Some(health_error),
                ran_in_parallel: false,
                passed_alone: false,
                has_stalled: false,
            });
        }
        let [tap, status] = ["tap", "status"]
            .map(|kind| self.workspace.scratch.path().join(format!("{name}.{kind}")));
        [&tap, &status]
            .into_iter()
            .try_for_each(|path| fs::write(path, ""))
            .map_err(Error::Scratch)?;
        let head = ["sh", "-c", LAUNCH, "sh"]
            .map(OsString::from)
            .into_iter()
            .chain([&dir, &tap, &status].map(OsString::from));
        let argv = head
            .chain(file.interpreter.iter().map(OsString::from))
            .chain([file.path.clone().into()])
            .collect();
        let job = CommandSpec {
            argv,
            cwd: "/".into(),
            env: Vec::new(),
            timeout: self.options.timeout,
            keep_daemons: false,
        };
        let (exit, stderr) = match Reaper::spawn(&IsolationConfig {
            joins: self.workspace.namespaces(),
            ..IsolationConfig::default()
        })?
        .run(&job)
        {
            Ok(result) => (result.exit, result.output),
            Err(ReaperError::Unkillable) => (ProcessExit::TimedOut(job.timeout), String::new()),
            Err(error) => return Err(error.into()),
        };
        let read = |path: &PathBuf| {
            fs::read(path)
                .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
                .map_err(Error::Scratch)
        };
        let (text, exit) = (
            read(&tap)?,
            read(&status)?
                .trim()
                .parse()
                .ok()
                .filter(|_| exit.is_success())
                .map_or(exit, ProcessExit::Exited),
        );
        let result = TapParser::read(&text).result((!exit.is_success()).then(|| exit.to_string()));
        let health =
            self.worker.request::<Option<HealthError>>(&PosixRequest::CheckHealth(self.env))?;
        let health_error = health.map_or_else(
            |failure| Some(failure.to_string()),
            |health_error| health_error.map(|health_error| health_error.message),
        );
        if health_error.is_none() && !self.workspace.location.keep {
            // If this fails, removing the sandbox will fail too, and that is reported.
            drop(self.worker.request::<Result<(), String>>(&PosixRequest::Remove(dir.into()))?);
        }
        Ok(TestFileRun {
            file,
            result,
            output: format!("{} ..\n{text}{stderr}\n", file.id),
            health_error,
            ran_in_parallel: false,
            passed_alone: false,
            has_stalled: matches!(exit, ProcessExit::TimedOut(_)),
        })
    }
}

/// Runs files from `queue` on `width` threads, until the queue is empty or the filesystem stops
/// working.
fn run_queue<'a>(
    fs: &FsUnderTest,
    queue: &mut VecDeque<&'a TestFile>,
    width: usize,
    options: &PjdfstestOptions,
    on_done: OnFileDone<'_>,
) -> Result<Vec<TestFileRun<'a>>, Error> {
    let shared = Mutex::new((queue, Vec::<TestFileRun<'a>>::new()));
    let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
    let next = || {
        Some(lock())
            .filter(|shared| shared.1.iter().all(|file_run| file_run.health_error.is_none()))
            .and_then(|mut shared| shared.0.pop_front())
    };
    let work = || {
        let mut runner = TestFileRunner {
            env: &fs.env,
            workspace: &fs.workspace,
            options,
            worker: fs.workspace.new_worker(),
        };
        while let Some(file) = next() {
            let file_run = runner.run(file)?;
            on_done(&file_run);
            lock().1.push(TestFileRun { ran_in_parallel: width > 1, ..file_run });
        }
        Ok::<(), Error>(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..width).map(|_| scope.spawn(work)).collect();
        threads.into_iter().try_for_each(|thread| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })?;
    Ok(std::mem::take(&mut lock().1))
}

/// Runs `files`, `jobs` at a time where that is safe. If the filesystem stops working, remounts it
/// and continues if possible.
fn run_with_recovery<'a>(
    fs: &mut FsUnderTest,
    files: Vec<&'a TestFile>,
    jobs: usize,
    options: &PjdfstestOptions,
    done: &mut Vec<TestFileRun<'a>>,
    on_done: OnFileDone<'_>,
) -> Result<Option<EarlyStop<'a>>, Error> {
    let (mut alone, mut together): (VecDeque<&TestFile>, VecDeque<&TestFile>) =
        files.into_iter().partition(|file| file.must_run_alone || jobs == 1);
    together.make_contiguous().sort_by_key(|file| std::cmp::Reverse(file.sleep_count));
    alone.make_contiguous().sort_by_key(|file| file.must_run_alone);
    let mut breakdowns = 0;
    while !(alone.is_empty() && together.is_empty()) {
        let (queue, width) =
            if together.is_empty() { (&mut alone, 1) } else { (&mut together, jobs) };
        let (mut suspects, healthy): (Vec<TestFileRun<'a>>, Vec<TestFileRun<'a>>) =
            run_queue(fs, queue, width, options, on_done)?
                .into_iter()
                .partition(|file_run| file_run.health_error.is_some());
        done.extend(healthy);
        let names = suspects
            .iter()
            .map(|file_run| file_run.file.id.as_str())
            .collect::<Vec<&str>>()
            .join(" or ");
        let Some(health_error) =
            suspects.first().and_then(|file_run| file_run.health_error.clone())
        else {
            continue;
        };
        let daemon_log = fs.daemon_log();
        let recovery = fs.recover()?;
        if recovery == FsCondition::Healthy && width > 1 {
            // The filesystem works again, so treat these like any other failure in a parallel run.
            let failed = |file_run: TestFileRun<'a>| TestFileRun {
                result: TestFileResult::Failed {
                    why: health_error.clone(),
                    lines: Vec::new(),
                    tests: 0,
                },
                health_error: None,
                has_stalled: true,
                ..file_run
            };
            done.extend(suspects.into_iter().map(failed));
            continue;
        }
        breakdowns += 1;
        let can_go_on = recovery != FsCondition::Broken && breakdowns < MAX_BREAKDOWNS;
        // Blame the file that finished first without rerunning it, because the failure may need
        // concurrency. Rerun the others alone.
        let mut first = suspects.remove(0);
        let (why, lines, tests) = if let TestFileResult::Failed { why, lines, tests } = first.result
        {
            (format!("{why}; "), lines, tests)
        } else {
            Default::default()
        };
        let lines = lines
            .into_iter()
            .chain(daemon_log.lines().map(|line| format!("daemon: {line}")))
            .collect();
        let during = if suspects.is_empty() { String::new() } else { format!(" during {names}") };
        first.result = TestFileResult::Failed {
            why: format!("{why}the filesystem stopped working{during}: {health_error}"),
            lines,
            tests,
        };
        done.push(first);
        suspects.into_iter().for_each(|file_run| alone.push_front(file_run.file));
        if !can_go_on {
            let reason = format!(
                "the filesystem stopped working during {names}. Mount it again, and skip that \
                 file with --exclude"
            );
            return Ok(Some((reason, alone.into_iter().chain(together).collect())));
        }
    }
    Ok(None)
}

/// Reruns each unexpected failure alone, to tell the user whether it needs concurrent callers. The
/// file fails whatever the second result is.
fn rerun_failures_alone<'a>(
    fs: &mut FsUnderTest,
    options: &PjdfstestOptions,
    done: &mut Vec<TestFileRun<'a>>,
    summary: &PjdfstestSummary<'_>,
    progress: &Progress,
) -> Result<Option<EarlyStop<'a>>, Error> {
    let needs_rerun = |file_run: &&TestFileRun<'_>| {
        file_run.ran_in_parallel
            && file_run.health_error.is_none()
            && file_run.has_failed()
            && !summary.is_in_a_manifest(&file_run.file.id)
    };
    let (files, mut again): (Vec<&TestFile>, _) =
        (done.iter().filter(needs_rerun).map(|file_run| file_run.file).collect(), Vec::new());
    progress.set_remaining(files.len() as u64);
    let early_stop = run_with_recovery(fs, files, 1, options, &mut again, &|_| progress.advance())?;
    for second in again {
        let Some(first) = done.iter_mut().find(|file_run| file_run.file.id == second.file.id)
        else {
            continue;
        };
        if second.has_failed() {
            *first = second;
        } else {
            first.passed_alone = matches!(second.result, TestFileResult::Passed(_));
            first.output += &format!("alone: {}", second.output);
        }
    }
    // A file that was not rerun keeps its first result.
    Ok(early_stop.map(|(reason, _)| (reason, Vec::new())))
}

pub(super) fn run_all(
    fs: &mut FsUnderTest,
    files: Vec<&TestFile>,
    options: &PjdfstestOptions,
    kernel: &Mutex<KernelLogWatch>,
    summary: &mut PjdfstestSummary<'_>,
    run: &Run,
) -> Result<(), Error> {
    let (mut done, progress) = (Vec::new(), run.progress("files", Some(files.len() as u64)));
    // A pass is stored immediately. A failure is stored at the end, after it has been rerun.
    let manifests = summary.manifests;
    let on_done = |file_run: &TestFileRun<'_>| {
        // A resumed run may not reproduce these failures, but must still report them.
        if let Some(check) = kernel.lock().unwrap_or_else(PoisonError::into_inner).poll_alert() {
            run.save_pending(check);
        }
        if let TestFileResult::Failed { why, .. } = &file_run.result
            && manifests.first_match(&file_run.file.id).is_none()
        {
            let id = &file_run.file.id;
            run.save_pending(Check::new(id, Status::Fail, format!("{id}: {why}")));
        }
        if file_run.health_error.is_none()
            && matches!(file_run.result, TestFileResult::Passed(_) | TestFileResult::Skipped(_))
        {
            run.save_result(&file_run.to_stored());
        }
        progress.advance();
    };
    let mut early_stop =
        run_with_recovery(fs, files, options.jobs.get(), options, &mut done, &on_done);
    if matches!(early_stop, Ok(None)) {
        early_stop = rerun_failures_alone(fs, options, &mut done, summary, &progress);
    }
    drop(progress);
    done.sort_by_key(|file_run| &file_run.file.id);
    let unexpected: Vec<&TestFile> = done
        .iter()
        .filter(|file_run| file_run.has_failed() && !summary.is_in_a_manifest(&file_run.file.id))
        .map(|file_run| file_run.file)
        .collect();
    let log: String = done.iter().map(|file_run| file_run.output.as_str()).collect();
    for line in done.iter().map(TestFileRun::to_stored) {
        run.save_result(&line);
        summary.add_stored(line);
    }
    if fs.workspace.location.keep || run.has_evidence() || !unexpected.is_empty() {
        summary.add_heading("test log", save_log(run, "tap.log", &log)?.display());
    }
    if let Some((reason, rest)) = early_stop?.filter(|(_, rest)| !rest.is_empty()) {
        rest.iter().for_each(|file| summary.add_blocked(&file.id, &reason));
        run.check(Check::new(
            "run/cut-short",
            Status::CouldNotRun,
            format!("{} files were not run: {reason}", rest.len()),
        ));
    }
    if options.rerun_failures && !unexpected.is_empty() && !fs.workspace.is_broken {
        let progress = run.progress("reruns", Some(unexpected.len() as u64));
        let again = run_queue(fs, &mut unexpected.into(), 1, options, &|_| progress.advance())?;
        drop(progress);
        fs.workspace.is_broken |= again.iter().any(|file_run| file_run.health_error.is_some());
        summary.add_heading(
            "rerun log",
            save_log(
                run,
                "rerun-verbose.log",
                &again.iter().map(|file_run| file_run.output.as_str()).collect::<String>(),
            )?
            .display(),
        );
        let passed: Vec<&str> = again
            .iter()
            .filter(|file_run| matches!(file_run.result, TestFileResult::Passed(_)))
            .map(|file_run| file_run.file.id.as_str())
            .collect();
        if !passed.is_empty() {
            summary.add_heading("passed alone", passed.join(", "));
        }
    }
    Ok(())
}

fn save_log(run: &Run, name: &str, text: &str) -> Result<PathBuf, Error> {
    let path = run.evidence_dir()?.join(name);
    // Append, because an interrupted run may have written part of the log.
    let file = fs::File::options().create(true).append(true).open(&path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .map_err(|cause| Error::Write { path: path.clone(), cause })?;
    Ok(path)
}
