//! `fs crash --log`: tests the crash images of a write log in the format of dm-log-writes.

use std::collections::HashSet;
use std::fs::File;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use brownout_base::{Check, Status, WarningKind, pluralize, printable};
use brownout_block::{
    BlockCrash, BlockTrace, ImageDisk, Volume, WriteLog, WriteLogEntry, read_image,
};
use brownout_model::FileContent;

use super::harness::{into_violation, read_tree, test_mounted};
use super::summary::FsStateCounts;
use super::tester::fewest_losses;
use super::verifier::FsViolation;
use super::{DEFAULT_MAX_STATES, FloorCounts, finding, lock, report_coverage};
use crate::engine::{
    FsEngine, begin_phase, count, failed_check, has_found_enough, heartbeat, in_parallel,
    is_stopping, note, report_status, send, send_check, stop_after,
};
use crate::message::FsMessage;
use crate::sharding::StoredUnitResult;
use crate::{Error, LogTask};

/// Builds and tests the crash images of the user's write log.
struct LogTester<'a> {
    engine: &'a FsEngine,
    task: &'a LogTask,
    trace: BlockTrace,
    size: u64,
}

fn load(engine: &FsEngine, task: &LogTask) -> Result<(FileContent, WriteLog), Error> {
    let mut start = FileContent::default();
    match (&task.image, engine.plan.filesystem.size) {
        (Some(path), _) => {
            start =
                File::open(path).and_then(|file| read_image(&file)).map_err(Error::file(path))?
        }
        (None, Some(size)) => start.set_size(size),
        (None, None) => {
            return Err(Error::NothingToTest(
                "--log needs --image, or --size if the device started as all zeros".to_owned(),
            ));
        }
    }
    let bytes = File::open(&task.log)
        .and_then(|file| brownout_sys::map_file(&file))
        .map_err(Error::file(&task.log))?;
    let log = WriteLog::parse(&bytes, start.size())?;
    Ok((start, log))
}

impl LogTester<'_> {
    fn new_volume(&self) -> Result<Volume, Error> {
        let dock = &self.engine.sandbox;
        Ok(Volume::new(
            dock,
            &self.engine.plan.filesystem,
            vec![ImageDisk::in_memory(dock, self.size)?],
        )?)
    }

    /// Runs the user's check command in `dir`, for the state after `entries` log entries.
    fn run_check_command(
        &self,
        volume: &mut Volume,
        dir: std::path::PathBuf,
        entries: usize,
    ) -> Result<Option<FsViolation>, Error> {
        let Some(check) = &self.task.check else { return Ok(None) };
        let mark = self.trace.log.entries[..entries].iter().rev().find_map(|entry| {
            if let WriteLogEntry::Mark(text) = entry { Some(printable(text)) } else { None }
        });
        let env = [
            ("BROWNOUT_DIR", dir.into()),
            ("BROWNOUT_MARK", mark.unwrap_or_default().into()),
            ("BROWNOUT_ENTRIES", entries.to_string().into()),
        ];
        volume
            .run("user's check", &format!("cd \"$BROWNOUT_DIR\" || exit; {check}"), &env)
            .map(|_| None)
            .or_else(|error| into_violation(error.into()).map(Some))
    }

    fn test_crash(
        &self,
        volume: &mut Volume,
        crash: &BlockCrash,
        entries: usize,
    ) -> Result<Option<FsViolation>, Error> {
        test_mounted(volume, &self.trace.image(crash), |volume| {
            read_tree(self.engine, &volume.dir)?;
            self.run_check_command(volume, volume.dir.clone(), entries)
        })
    }

    /// Builds the failed check for the `violation` that `crash` caused.
    fn to_check(&self, violation: &FsViolation, crash: &BlockCrash) -> Check {
        let id = format!("crash/{}/log", violation.kind.replace("'s ", "-"));
        let headline =
            format!("after a power cut before entry {}, {}", crash.end + 1, violation.headline());
        failed_check(id, &headline, &violation.detail)
            .note("lost writes", self.trace.describe_losses(crash).join("\n"))
    }

    /// Runs the controls. `start` is the earliest point in the log at which the filesystem exists.
    fn run_controls(&self, start: &BlockCrash) -> Result<(), Error> {
        let (mut volume, all) = (self.new_volume()?, self.trace.log.entries.len());
        if let Some(violation) = self.test_crash(&mut volume, start, start.end)? {
            return Err(Error::ControlFailed(format!(
                "with the starting image, {}: {}\nUse --image for the image that the log was recorded on, or --after for the mark that follows mkfs",
                violation.headline(),
                violation.detail
            )));
        }
        self.engine.checker_control(&mut volume, "control/checker")?;
        if self.task.check.is_some() {
            let empty = self.engine.sandbox.make_dir("empty")?;
            if self.test_crash(&mut volume, start, all)?.is_none()
                && self.run_check_command(&mut volume, empty, all)?.is_none()
            {
                return Err(Error::ControlFailed("--check accepts both the starting image and an empty directory as the state at the end of the log. Make it read the files".to_owned()));
            }
            report_status(
                "control/check",
                Status::Pass,
                "the check command rejects a volume that lacks the workload's files",
            );
        }
        Ok(())
    }
}

/// The check for a log with no flush, whose writes cannot safely be reordered on the host.
fn reordering_untried(task: &LogTask) -> Check {
    let message = "the log has no flush, so a power cut could keep any subset of its writes. Only prefixes of the log are tried, because other images could crash this machine's kernel. Use --kernel, or accept this with a lower --min-coverage";
    let check = Check::new("coverage/reordering", Status::CouldNotRun, message);
    if task.limits.min_coverage < 100 {
        check.into_warning(WarningKind::AcceptedByUser)
    } else {
        check
    }
}

/// The passing check for a log in which none of the `states` failed.
pub(crate) fn log_pass_check(task: &LogTask, states: u64) -> Check {
    let check_clause = if task.check.is_some() { ", pass the check command" } else { "" };
    let states = pluralize(states, "state");
    let message = format!(
        "all {states} mount, can be read{check_clause}, accept a write and unmount cleanly"
    );
    Check::new("crash/states", Status::Pass, message)
}

pub(crate) fn crash_log(engine: &FsEngine, task: &LogTask) -> Result<(), Error> {
    let (start, log) = load(engine, task)?;
    let is_mark = |entry: &WriteLogEntry| matches!(entry, WriteLogEntry::Mark(text) if Some(&text[..]) == task.after.as_ref().map(String::as_bytes));
    let first = match &task.after {
        Some(mark) => {
            log.entries
                .iter()
                .position(is_mark)
                .ok_or_else(|| Error::NothingToTest(format!("the log has no mark {mark:?}")))?
                + 1
        }
        None => 0,
    };
    let (description, size) = (&engine.description, start.size());
    let [writes, flushes] = [
        |entry: &&WriteLogEntry| entry.span().is_some(),
        |entry: &&WriteLogEntry| **entry == WriteLogEntry::Flush,
    ]
    .map(|is: fn(&&WriteLogEntry) -> bool| log.entries[first..].iter().filter(is).count());
    if writes == 0 {
        return Err(Error::NothingToTest("the log contains no writes".to_owned()));
    }
    note("log", format!("{writes} writes and {flushes} flushes"));
    // Treat everything before the mark as durable.
    let mut log = log;
    if first > 0 {
        log.entries.insert(first - 1, WriteLogEntry::Flush);
    }
    let tester = LogTester {
        engine,
        task,
        size,
        trace: BlockTrace::new(
            start,
            log,
            description.atomic_unit,
            flushes > 0 || description.may_mount_damaged(),
        ),
    };
    begin_phase("running the controls", None);
    tester.run_controls(&BlockCrash {
        flushed: first,
        end: first + usize::from(first > 0),
        persisted: Vec::new(),
    })?;
    engine.finish_controls();
    stop_after(task.limits.max_time);
    if !tester.trace.may_reorder {
        send_check(reordering_untried(task));
    }

    let (assignment, started) = (&engine.plan.assignment, Instant::now());
    let floor = tester.trace.floor_crashes(first, |_| ());
    let floor_size = floor.len() as u64;
    let max_states = task.max_states.unwrap_or(DEFAULT_MAX_STATES.max(floor_size)) as usize;
    let mut sampled = tester.trace.sample_crashes(first, max_states, &mut engine.random("cuts"));
    sampled.retain(|crash| !floor.contains(crash));
    let crashes = (0..).zip(floor.into_iter().chain(sampled).take(max_states));
    let crashes: Vec<(u64, BlockCrash)> =
        crashes.filter(|(number, _)| assignment.is_pending(*number)).collect();
    let floor_tried = assignment.passed.iter().filter(|(number, _)| *number < floor_size).count();
    let floor_tried = AtomicU64::new(floor_tried as u64);
    begin_phase("checking states", Some(crashes.len() as u64));
    let (next, checked, seen_kinds) = (
        AtomicUsize::new(0),
        AtomicU64::new(assignment.passed.len() as u64),
        Mutex::new(HashSet::new()),
    );
    let result = in_parallel(
        if description.mounts_clones { engine.plan.jobs.min(crashes.len()) } else { 1 },
        |_| {
            let mut volume = tester.new_volume()?;
            while let Some((number, crash)) =
                crashes.get(next.fetch_add(1, Ordering::Relaxed)).filter(|_| !is_stopping())
            {
                let violation = tester.test_crash(&mut volume, crash, crash.end)?;
                checked.fetch_add(1, Ordering::Relaxed);
                floor_tried.fetch_add((*number < floor_size).into(), Ordering::Relaxed);
                heartbeat(1);
                if violation.is_none() {
                    send(&FsMessage::Result(StoredUnitResult::Passed(
                        *number,
                        FsStateCounts::default(),
                    )));
                }
                let Some(violation) =
                    violation.filter(|violation| lock(&seen_kinds).insert(violation.kind))
                else {
                    continue;
                };
                send(&FsMessage::Unshrunk(*number, tester.to_check(&violation, crash)));
                let (violation, crash) =
                    fewest_losses(&tester.trace, crash.clone(), violation, |crash| {
                        tester.test_crash(&mut volume, crash, crash.end)
                    })?;
                send(&FsMessage::Finding(
                    tester.to_check(&violation, &crash),
                    finding::save_images(engine, None, Some(tester.trace.image(&crash)))?,
                ));
                send(&FsMessage::ShrinkDone(*number));
            }
            Ok(())
        },
    );
    let checked = checked.into_inner();
    count("states_checked_count", checked);
    result?;
    let findings = lock(&seen_kinds).len() as u64;
    send(&FsMessage::Result(StoredUnitResult::Cuts(
        assignment.shard().index(),
        findings,
        has_found_enough(),
    )));
    let own_floor =
        (0..floor_size).filter(|&number| assignment.shard().owns(number)).count() as u64;
    let tried = floor_tried.into_inner();
    let coverage =
        FloorCounts { tried, missed: own_floor.saturating_sub(tried), ..FloorCounts::default() };
    report_coverage(engine, coverage, task.limits, started.elapsed());
    match (findings, checked) {
        (0, 0) if assignment.shard.is_some() => send(&FsMessage::IdleShard),
        (0, 0) => {
            return Err(Error::NothingToTest("no state was checked. Raise --max-time".to_owned()));
        }
        (0, _) => send_check(log_pass_check(task, checked)),
        _ => {}
    }
    if task.check.is_none() {
        note(
            "scope",
            "a write log does not say which data was synced, so lost data is not detected. Use --check to test for that",
        );
    }
    Ok(())
}
