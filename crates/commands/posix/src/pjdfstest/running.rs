//! Schedules pjdfstest's test files: runs them in parallel where that is safe, recovers when the
//! filesystem stops working, and reruns unexpected failures.

use std::cmp::Reverse;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use brownout_base::{Check, Status};
use brownout_block::KernelLogWatch;
use brownout_report::Run;
use parking_lot::Mutex;

use super::checkout::TestFile;
use super::file_run::TestFileRun;
use super::summary::PjdfstestSummary;
use super::tap::TestFileResult;
use crate::worker_handle::run_until_disrupted;
use crate::workspace::{FsHealth, FsUnderTest};
use crate::{Error, PjdfstestOptions};

/// The run stops when the filesystem has stopped working this many times.
const MAX_BREAKDOWNS: u32 = 8;

/// A callback for each test file that finishes.
type OnFileDone<'a> = &'a (dyn Fn(&TestFileRun<'_>) + Sync);

/// Runs test files on the filesystem under test, and collects their results.
struct FileScheduler<'a, 'f> {
    fs: &'a mut FsUnderTest,
    options: &'a PjdfstestOptions,
    done: Vec<TestFileRun<'f>>,
    /// Why the run stopped early, and the test files that did not run.
    early_stop: Option<(String, Vec<&'f TestFile>)>,
}

impl<'f> FileScheduler<'_, 'f> {
    /// Runs and removes files from `queue`, until it is empty or the filesystem stops working.
    fn run_queue(
        &self,
        queue: &mut Vec<&'f TestFile>,
        width: usize,
        on_done: OnFileDone<'_>,
    ) -> Result<Vec<TestFileRun<'f>>, Error> {
        let (fs, timeout) = (&*self.fs, self.options.timeout);
        let mut workers: Vec<_> = (0..width).map(|_| fs.workspace.new_worker()).collect();
        let run_file = |worker: &mut _, file: &&'f TestFile| {
            let file_run = TestFileRun::run(file, fs, worker, timeout)?;
            on_done(&file_run);
            Ok(TestFileRun { ran_in_parallel: width > 1, ..file_run })
        };
        let results =
            run_until_disrupted(&mut workers, queue, run_file, |done| done.health_error.is_some())?;
        queue.drain(..results.len());
        Ok(results)
    }

    /// Runs `files`, `jobs` at a time where that is safe. If the filesystem stops working, remounts
    /// it and continues if possible.
    fn run_with_recovery(
        &mut self,
        files: Vec<&'f TestFile>,
        jobs: usize,
        on_done: OnFileDone<'_>,
    ) -> Result<(), Error> {
        let (mut alone, mut together): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| file.must_run_alone || jobs == 1);
        together.sort_by_key(|file| Reverse(file.sleep_count));
        alone.sort_by_key(|file| file.must_run_alone);
        let mut breakdowns = 0;
        while !(alone.is_empty() && together.is_empty()) {
            let (queue, width) =
                if together.is_empty() { (&mut alone, 1) } else { (&mut together, jobs) };
            let file_runs = self.run_queue(queue, width, on_done)?.into_iter();
            let (mut suspects, healthy): (Vec<_>, Vec<_>) =
                file_runs.partition(|file_run| file_run.health_error.is_some());
            self.done.extend(healthy);
            suspects.sort_by_key(|suspect| suspect.finished);
            let Some(error) = suspects.first().and_then(|first| first.health_error.clone()) else {
                continue;
            };
            let daemon_log = self.fs.daemon_log();
            let condition = self.fs.recover()?;
            if condition == FsHealth::Healthy && width > 1 {
                // The filesystem works again, so treat these like any other parallel failure.
                for mut suspect in suspects {
                    suspect.result =
                        TestFileResult::Failed { why: error.clone(), lines: vec![], tests: 0 };
                    (suspect.health_error, suspect.has_stalled) = (None, true);
                    self.done.push(suspect);
                }
                continue;
            }
            let names: Vec<&str> = suspects.iter().map(|suspect| &*suspect.file.id).collect();
            let during = format!(" during {}", names.join(" or "));
            // Blame the file that finished first without rerunning it, because the failure may need
            // concurrency. Rerun the others alone.
            let mut first = suspects.remove(0);
            let (mut why, mut lines, tests) = match first.result {
                TestFileResult::Failed { why, lines, tests } => (why + "; ", lines, tests),
                _ => Default::default(),
            };
            let company = if suspects.is_empty() { "" } else { &during };
            why += &format!("the filesystem stopped working{company}: {error}");
            lines.extend(daemon_log.lines().map(|line| format!("daemon: {line}")));
            first.result = TestFileResult::Failed { why, lines, tests };
            self.done.push(first);
            alone.splice(..0, suspects.iter().rev().map(|suspect| suspect.file));
            breakdowns += 1;
            if condition == FsHealth::Broken || breakdowns >= MAX_BREAKDOWNS {
                let advice = "Mount it again, and skip that file with --exclude";
                let reason = format!("the filesystem stopped working{during}. {advice}");
                self.early_stop = Some((reason, [alone, together].concat()));
                break;
            }
        }
        Ok(())
    }

    /// Reruns `files` alone, to tell the user whether their failures need concurrent callers. A
    /// file fails whatever its second result is.
    fn confirm_alone(
        &mut self,
        files: Vec<&'f TestFile>,
        on_done: OnFileDone<'_>,
    ) -> Result<(), Error> {
        let first_runs = std::mem::take(&mut self.done);
        let result = self.run_with_recovery(files, 1, on_done);
        let reruns = std::mem::replace(&mut self.done, first_runs);
        // A file that was not rerun keeps its first result.
        self.early_stop = None;
        for rerun in reruns {
            match self.done.iter_mut().find(|first| first.file.id == rerun.file.id) {
                Some(first) if rerun.has_failed() => *first = rerun,
                Some(first) => {
                    first.passed_alone = rerun.has_passed();
                    first.output += &format!("alone: {}", rerun.output);
                }
                None => {}
            }
        }
        result
    }
}

pub(super) fn run_all(
    fs: &mut FsUnderTest,
    files: Vec<&TestFile>,
    options: &PjdfstestOptions,
    kernel: &mut KernelLogWatch,
    summary: &mut PjdfstestSummary<'_>,
    run: &Run,
) -> Result<(), Error> {
    let progress = run.progress("files", Some(files.len() as u64));
    let (kernel, manifests) = (Mutex::new(kernel), summary.manifests);
    let is_unlisted =
        |file_run: &TestFileRun<'_>| manifests.first_match(&file_run.file.id).is_none();
    let is_unexpected =
        |file_run: &&TestFileRun<'_>| file_run.has_failed() && is_unlisted(file_run);
    let on_done = |file_run: &TestFileRun<'_>| {
        // A resumed run may not reproduce a kernel report or a failure, but must still report it.
        if let Some(check) = kernel.lock().poll_alert() {
            run.save_pending(check);
        }
        let id = &file_run.file.id;
        match &file_run.result {
            TestFileResult::Failed { why, .. } if is_unlisted(file_run) => {
                run.save_pending(Check::new(id, Status::Fail, format!("{id}: {why}")));
            }
            // Any other result is stored at the end, because a rerun may change it.
            TestFileResult::Passed(_) | TestFileResult::Skipped(_)
                if file_run.health_error.is_none() =>
            {
                run.save_result(&file_run.to_stored());
            }
            _ => {}
        }
        progress.advance();
    };
    let mut scheduler = FileScheduler { fs, options, done: Vec::new(), early_stop: None };
    let mut result = scheduler.run_with_recovery(files, options.jobs.get(), &on_done);
    if result.is_ok() && scheduler.early_stop.is_none() {
        let failures = scheduler.done.iter().filter(is_unexpected);
        let in_doubt =
            failures.filter(|first| first.ran_in_parallel && first.health_error.is_none());
        let files: Vec<&TestFile> = in_doubt.map(|first| first.file).collect();
        progress.set_remaining(files.len() as u64);
        result = scheduler.confirm_alone(files, &|_| progress.advance());
    }
    drop(progress);
    let mut done = std::mem::take(&mut scheduler.done);
    done.sort_by_key(|file_run| &file_run.file.id);
    let mut unexpected: Vec<_> =
        done.iter().filter(is_unexpected).map(|failed| failed.file).collect();
    for stored in done.iter().map(TestFileRun::to_stored) {
        run.save_result(&stored);
        summary.add_stored(stored);
    }
    if scheduler.fs.workspace.location.keep || run.has_evidence() || !unexpected.is_empty() {
        summary.add_heading("test log", save_log(run, "tap.log", &done)?.display());
    }
    result?;
    if let Some((reason, rest)) = scheduler.early_stop.take().filter(|(_, rest)| !rest.is_empty()) {
        for file in &rest {
            summary.add_blocked(&file.id, &reason);
        }
        let message = format!("{} files were not run: {reason}", rest.len());
        run.simple_check("run/cut-short", Status::CouldNotRun, message);
    }
    if options.rerun_failures && !unexpected.is_empty() && !scheduler.fs.workspace.is_broken {
        let progress = run.progress("reruns", Some(unexpected.len() as u64));
        let reruns = scheduler.run_queue(&mut unexpected, 1, &|_| progress.advance())?;
        scheduler.fs.workspace.is_broken |= reruns.iter().any(|rerun| rerun.health_error.is_some());
        summary.add_heading("rerun log", save_log(run, "rerun-verbose.log", &reruns)?.display());
        let passed = reruns.iter().filter(|rerun| rerun.has_passed());
        let passed: Vec<&str> = passed.map(|rerun| &*rerun.file.id).collect();
        if !passed.is_empty() {
            summary.add_heading("passed alone", passed.join(", "));
        }
    }
    Ok(())
}

fn save_log(run: &Run, name: &str, file_runs: &[TestFileRun<'_>]) -> Result<PathBuf, Error> {
    let text: String = file_runs.iter().map(|file_run| &*file_run.output).collect();
    let path = run.evidence_dir()?.join(name);
    // Append, because an interrupted run may have written part of the log.
    let file = File::options().create(true).append(true).open(&path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .map_err(brownout_report::Error::writing(&path))?;
    Ok(path)
}
