//! Submits each shard to Slurm, waits for it, and resubmits it if its task ends without complete
//! evidence.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use brownout_base::{Check, Progress, Status};
use brownout_report::{Error as ReportError, Run, require_complete_shard};
use brownout_sys::{AtPath, interrupt, wait_until};

use crate::slurm::{self, SlurmTask};
use crate::{ClusterJob, Error};

/// Slurm is polled less often as a job gets older, up to this interval.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(15);
/// How long the Slurm controller may be unreachable, for example while it restarts.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a shard's evidence may take to become visible here after its task has ended. By
/// default an NFS client caches a directory's attributes, and so a missing name, for up to 60 s.
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_SHOWN_FAILURES: usize = 3;

/// Tracks the shards of a running job until each has finished or used up its attempts.
struct ShardMonitor<'a> {
    job: &'a ClusterJob,
    run: &'a Run,
    script: PathBuf,
    progress: Progress,
    /// How often each shard has been submitted, for the shards that have neither finished nor
    /// failed.
    pending: BTreeMap<u32, u32>,
    /// When each shard's latest task was first seen to have ended without complete evidence.
    ended_at: BTreeMap<u32, Instant>,
    failed: usize,
    resubmitted: u64,
    last_status: String,
}

/// Runs every shard of `job`, and returns their evidence directories. On an error, any tasks that
/// are still running are cancelled.
pub fn run_shards(job: &ClusterJob, run: &Run) -> Result<Vec<PathBuf>, Error> {
    let shards = job.options.shards;
    // Query Slurm first, so that nothing is copied on a machine that has no Slurm.
    let tasks = slurm::query_tasks(job)?;
    let mut monitor = ShardMonitor {
        job,
        run,
        script: job.write_script()?,
        progress: run.progress("shards", Some(shards.into())),
        pending: (1..=shards).map(|shard| (shard, 0)).collect(),
        ended_at: BTreeMap::new(),
        failed: 0,
        resubmitted: 0,
        last_status: String::new(),
    };
    let ended = monitor.until_done(tasks);
    drop(monitor.progress);
    run.count("shards_resubmitted_count", monitor.resubmitted);
    match ended {
        Ok(()) if monitor.failed > 0 => Err(Error::ShardsFailed(monitor.failed)),
        Ok(()) => Ok((1..=shards).map(|shard| job.evidence_dir(shard)).collect()),
        Err(error) => Err(match slurm::cancel(job) {
            Ok(()) => error,
            Err(cause) => Error::CancelFailed { cause: cause.into(), name: job.name().to_owned() },
        }),
    }
}

/// The last lines of a task's output.
fn log_tail(path: &Path) -> io::Result<String> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    let start = file.metadata()?.len().saturating_sub(2048);
    file.seek(SeekFrom::Start(start)).and_then(|_| file.read_to_end(&mut bytes))?;
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<&str> = text.lines().collect();
    Ok(lines[lines.len().saturating_sub(6)..].join("\n"))
}

/// Whether `cause` is an error that the shard itself printed in `log`.
fn is_explained_by(cause: &ReportError, log: &str) -> bool {
    let ReportError::UnfinishedShard(_, message) = cause else { return false };
    message.lines().last().is_some_and(|line| log.contains(line.trim()))
}

impl ShardMonitor<'_> {
    fn until_done(&mut self, mut tasks: BTreeMap<u32, SlurmTask>) -> Result<(), Error> {
        let started = Instant::now();
        loop {
            self.update(&tasks)?;
            if self.pending.is_empty() {
                return Ok(());
            }
            let last_contact = Instant::now();
            tasks = loop {
                let interval = started.elapsed() / 20;
                interruptible_sleep(interval.clamp(Duration::from_millis(500), MAX_POLL_INTERVAL))?;
                match slurm::query_tasks(self.job) {
                    Err(error @ Error::Slurm(..))
                        if last_contact.elapsed() < CONTROLLER_TIMEOUT =>
                    {
                        self.show_status(error.to_string())
                    }
                    tasks => break tasks?,
                }
            };
        }
    }

    fn show_status(&mut self, line: String) {
        if line != self.last_status {
            self.run.print_status(&line);
            self.last_status = line;
        }
    }

    fn update(&mut self, tasks: &BTreeMap<u32, SlurmTask>) -> Result<(), Error> {
        let (mut to_submit, mut live) = (Vec::new(), BTreeMap::<String, u32>::new());
        // Opening the directory makes an NFS client revalidate it, and drop cached missing names.
        File::open(&self.job.options.dir).at(&self.job.options.dir)?;
        for (shard, submitted) in self.pending.clone() {
            let task = tasks.get(&shard);
            if let Some(SlurmTask { state, node_or_reason, .. }) = task.filter(|task| task.is_live)
            {
                let why =
                    if state == "PENDING" { format!(" {node_or_reason}") } else { String::new() };
                *live.entry(state.to_lowercase() + &why).or_default() += 1;
                continue;
            }
            let Err(cause) = require_complete_shard(&self.job.evidence_dir(shard)) else {
                self.pending.remove(&shard);
                self.progress.advance();
                continue;
            };
            if submitted > 0
                && self.may_be_delayed(shard, task, &cause)
                && self.ended_at.entry(shard).or_insert_with(Instant::now).elapsed()
                    < VISIBILITY_TIMEOUT
            {
                *live.entry("ended, with evidence not yet visible".to_owned()).or_default() += 1;
                continue;
            }
            self.ended_at.remove(&shard);
            let how = match task {
                Some(task) => format!("its task ended as {} {}", task.state, task.node_or_reason),
                None => "its task is no longer in Slurm's queue".to_owned(),
            };
            if submitted == self.job.options.max_attempts {
                self.give_up(shard, &how, &cause);
                continue;
            }
            if submitted > 0 {
                self.resubmitted += 1;
                let line = format!("resubmitting shard {shard}, which did not finish: {how}");
                self.show_status(line);
            }
            self.pending.insert(shard, submitted + 1);
            to_submit.push(shard);
        }
        if !to_submit.is_empty() {
            let array = slurm::submit(self.job, &self.script, &to_submit)?;
            self.show_status(format!("submitted shards {array}"));
        } else if !live.is_empty() {
            let done = self.job.options.shards as usize - self.pending.len() - self.failed;
            let live: String =
                live.iter().map(|(state, count)| format!(", {count} {state}")).collect();
            self.show_status(format!("shards: {done} done{live}"));
        }
        Ok(())
    }

    /// Whether the shard may have finished, although its evidence looks incomplete from this
    /// machine. `cause` is what is wrong with the evidence.
    fn may_be_delayed(&self, shard: u32, task: Option<&SlurmTask>, cause: &ReportError) -> bool {
        if task.is_some_and(|task| task.state == "COMPLETED") {
            return true;
        }
        // The log can be delayed too. Submitting a finished shard again does no harm, so an
        // unreadable log matters only when there is no attempt left.
        let log = log_tail(&self.job.log_path(shard)).unwrap_or_default();
        let verdict = log.lines().last().and_then(|line| line.strip_prefix("brownout: RESULT "));
        match verdict {
            Some("PASS" | "WARN" | "FAIL") => true,
            // The shard explained why it stopped, and its evidence says the same.
            Some(_) if is_explained_by(cause, &log) => false,
            _ => self.pending[&shard] == self.job.options.max_attempts,
        }
    }

    fn give_up(&mut self, shard: u32, how: &str, cause: &ReportError) {
        self.pending.remove(&shard);
        self.failed += 1;
        let (log, attempts) = (self.job.log_path(shard), self.job.options.max_attempts);
        let message = format!("shard {shard} did not finish by attempt {attempts}: {how}");
        let check = Check::new(format!("cluster/shard-{shard}"), Status::CouldNotRun, message);
        let check = match log_tail(&log) {
            Ok(output) => check.note("it said", output).note("log", log.display()),
            Err(error) => {
                let dir = &self.job.options.dir;
                let advice = format!("{error}. Check that the shard's node can access {dir:?}");
                check.note("evidence", cause).note("no log", advice)
            }
        };
        self.run.check(Check { quiet: self.failed > MAX_SHOWN_FAILURES, ..check });
    }
}

fn interruptible_sleep(time: Duration) -> Result<(), Error> {
    let is_interrupted = || Ok::<_, Error>(interrupt::is_requested());
    let was_interrupted = wait_until(time, Duration::from_millis(50), is_interrupted)?;
    if was_interrupted { Err(Error::Interrupted) } else { Ok(()) }
}
