//! Sees each shard through: submits it, waits for it, and submits it again if it is lost.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use brownout_base::{Check, Status};
use brownout_report::{Progress, Run, require_whole_shard};
use brownout_sys::interrupt;

use crate::slurm::{self, Task};
use crate::{Error, Job};

/// The controller is asked less often as a job goes on, down to once in so long.
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// How long it may fail to answer, as when it restarts.
const PATIENCE: Duration = Duration::from_secs(600);
/// How long a shard's evidence may take to become visible here after its task has ended. By
/// default an NFS client caches a directory's attributes, and so a missing name, for up to 60 s.
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(120);
const MOST_SHOWN: usize = 3;

struct Watch<'a> {
    job: &'a Job,
    run: &'a Run,
    script: PathBuf,
    progress: Progress,
    /// For each shard that is neither done nor given up, how often it has been submitted.
    open: BTreeMap<u32, u32>,
    /// When each shard's latest task was first seen to have ended without complete evidence.
    ended: BTreeMap<u32, Instant>,
    lost: usize,
    resubmitted: u64,
    last_said: String,
}

/// Has every shard of `job` finish, and returns their evidence directories. If it cannot, no task is left.
pub fn run_shards(job: &Job, run: &Run) -> Result<Vec<PathBuf>, Error> {
    let shards = job.options.shards;
    // First, so that nothing is copied on a machine with no Slurm.
    let tasks = slurm::tasks(job)?;
    let mut watch = Watch {
        job,
        run,
        script: job.prepare()?,
        progress: run.progress("shards", Some(shards.into())),
        open: (1..=shards).map(|shard| (shard, 0)).collect(),
        ended: BTreeMap::new(),
        lost: 0,
        resubmitted: 0,
        last_said: String::new(),
    };
    let ended = watch.until_done(tasks);
    drop(watch.progress);
    run.count("shards_resubmitted_count", watch.resubmitted);
    match ended {
        Ok(()) if watch.lost > 0 => Err(Error::Lost(watch.lost)),
        Ok(()) => Ok((1..=shards).map(|shard| job.evidence(shard)).collect()),
        Err(error) => Err(match slurm::cancel(job) {
            Ok(()) => error,
            Err(cause) => Error::Abandoned { cause: cause.into(), name: job.name().to_owned() },
        }),
    }
}

/// The last lines of a task's output.
fn tail(path: &Path) -> io::Result<String> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    let start = file.metadata()?.len().saturating_sub(2048);
    file.seek(SeekFrom::Start(start)).and_then(|_| file.read_to_end(&mut bytes))?;
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<&str> = text.lines().collect();
    Ok(lines[lines.len().saturating_sub(6)..].join("\n"))
}

/// Whether `cause` is an error that the shard itself printed in `log`.
fn is_explained_by(cause: &brownout_report::Error, log: &str) -> bool {
    let brownout_report::Error::UnfinishedShard(_, message) = cause else { return false };
    message.lines().last().is_some_and(|line| log.contains(line.trim()))
}

impl Watch<'_> {
    fn until_done(&mut self, mut tasks: BTreeMap<u32, Task>) -> Result<(), Error> {
        let started = Instant::now();
        loop {
            self.take_stock(&tasks)?;
            if self.open.is_empty() {
                return Ok(());
            }
            let heard = Instant::now();
            tasks = loop {
                pause((started.elapsed() / 20).clamp(Duration::from_millis(500), LONGEST_PAUSE))?;
                match slurm::tasks(self.job) {
                    Err(error @ Error::Slurm(..)) if heard.elapsed() < PATIENCE => {
                        self.say(error.to_string())
                    }
                    tasks => break tasks?,
                }
            };
        }
    }

    fn say(&mut self, line: String) {
        if line != self.last_said {
            self.progress.aside(|| self.run.status(&line));
            self.last_said = line;
        }
    }

    fn take_stock(&mut self, tasks: &BTreeMap<u32, Task>) -> Result<(), Error> {
        let (mut due, mut live) = (Vec::new(), BTreeMap::<String, u32>::new());
        // Opening the directory makes an NFS client revalidate it, and drop cached missing names.
        File::open(&self.job.options.dir)
            .map_err(|cause| Error::Dir { path: self.job.options.dir.clone(), cause })?;
        for (shard, submitted) in self.open.clone() {
            let task = tasks.get(&shard);
            if let Some(Task { state, place, .. }) = task.filter(|task| task.is_live) {
                let why = if state == "PENDING" { format!(" {place}") } else { String::new() };
                *live.entry(state.to_lowercase() + &why).or_default() += 1;
                continue;
            }
            let Err(cause) = require_whole_shard(&self.job.evidence(shard)) else {
                self.open.remove(&shard);
                self.progress.advance();
                continue;
            };
            if submitted > 0 && self.may_be_delayed(shard, task, submitted, &cause) {
                let ended = self.ended.entry(shard).or_insert_with(Instant::now);
                if ended.elapsed() < VISIBILITY_TIMEOUT {
                    *live.entry("ended, with evidence not yet visible".to_owned()).or_default() +=
                        1;
                    continue;
                }
            }
            self.ended.remove(&shard);
            let how = task
                .map_or("it has left the queue".to_owned(), |Task { state, place, .. }| {
                    format!("its task ended as {state} {place}")
                });
            if submitted == self.job.options.attempts {
                self.give_up(shard, &how, &cause);
                continue;
            }
            if submitted > 0 {
                self.resubmitted += 1;
                self.say(format!("shard {shard} is lost: {how}"));
            }
            self.open.insert(shard, submitted + 1);
            due.push(shard);
        }
        if !due.is_empty() {
            let array = slurm::submit(self.job, &self.script, &due)?;
            self.say(format!("submitted shards {array}"));
        } else if !live.is_empty() {
            let done = self.job.options.shards as usize - self.open.len() - self.lost;
            let live: String =
                live.iter().map(|(state, count)| format!(", {count} {state}")).collect();
            self.say(format!("shards: {done} done{live}"));
        }
        Ok(())
    }

    /// Whether the shard may have finished although its evidence, which has the flaw `cause`,
    /// looks incomplete from this machine.
    fn may_be_delayed(
        &self,
        shard: u32,
        task: Option<&Task>,
        submitted: u32,
        cause: &brownout_report::Error,
    ) -> bool {
        if task.is_some_and(|task| task.state == "COMPLETED") {
            return true;
        }
        // The log can be delayed too. Submitting a finished shard again does no harm, so an
        // unreadable log matters only when there is no attempt left.
        let log = tail(&self.job.log(shard)).unwrap_or_default();
        let verdict = log.lines().last().and_then(|line| line.strip_prefix("brownout: RESULT "));
        match verdict {
            Some("PASS" | "WARN" | "FAIL") => true,
            // The shard explained why it stopped, and its evidence says the same.
            Some(_) if is_explained_by(cause, &log) => false,
            _ => submitted == self.job.options.attempts,
        }
    }

    fn give_up(&mut self, shard: u32, how: &str, cause: &brownout_report::Error) {
        self.open.remove(&shard);
        self.lost += 1;
        let (log, attempts) = (self.job.log(shard), self.job.options.attempts);
        let message = format!("shard {shard} has not finished after attempt {attempts}: {how}");
        let check = Check::new(format!("cluster/shard-{shard}"), Status::CouldNotRun, message);
        let check = match tail(&log) {
            Ok(said) => check.note("it said", said).note("log", log.display()),
            Err(error) => check.note("evidence", cause).note(
                "no log",
                format!("{error}. Check that its node has {:?}", self.job.options.dir),
            ),
        };
        self.progress.aside(|| self.run.check(Check { quiet: self.lost > MOST_SHOWN, ..check }));
    }
}

fn pause(time: Duration) -> Result<(), Error> {
    let started = Instant::now();
    while !interrupt::requested() {
        if started.elapsed() >= time {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    Err(Error::Interrupted)
}
