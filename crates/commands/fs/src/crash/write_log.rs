//! `fs crash --log`: tests the crash images of a write log in the format of dm-log-writes.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use brownout_base::{Check, Status, WarningKind, pluralize, printable};
use brownout_block::{
    BlockCrash, BlockTrace, CrashImagePool, FsStep, Volume, WriteLog, WriteLogEntry,
};
use brownout_model::FileContent;
use brownout_sys::AtPath;
use parking_lot::Mutex;

use super::harness::{read_tree, test_mounted};
use super::summary::FsStateCounts;
use super::tester::restore_writes;
use super::verifier::{FsViolation, ViolationKind};
use super::{CoverageFloorCounts, DEFAULT_MAX_STATES, finding, save_result};
use crate::checks::{CHECKER_CONTROL, failed_check};
use crate::engine::FsEngine;
use crate::protocol::FsResponse;
use crate::sharding::StoredUnitResult;
use crate::volumes::load_image;
use crate::{Error, Result, WriteLogReplayTask};

/// Builds and tests the crash images of the user's write log.
struct WriteLogCrashTester<'a> {
    engine: &'a FsEngine,
    task: &'a WriteLogReplayTask,
    trace: BlockTrace,
    image_bytes: u64,
    /// The first log entry at which the power may fail.
    first_entry: usize,
    /// The kinds of violation found so far. Only the first of each kind is shrunk.
    found: Mutex<Vec<ViolationKind>>,
}

impl<'a> WriteLogCrashTester<'a> {
    fn load(engine: &'a FsEngine, task: &'a WriteLogReplayTask) -> Result<Self> {
        let mut start = FileContent::default();
        match (&task.image, engine.plan.filesystem.size) {
            (Some(path), _) => start = load_image(path)?,
            (None, Some(size)) => start.set_size(size),
            (None, None) => {
                let cause = "--log needs --image, or --size if the device started as all zeros";
                return Err(Error::nothing_to_test(cause));
            }
        }
        let image_bytes = start.size();
        let bytes = File::open(&task.log).and_then(|file| brownout_sys::map_file(&file));
        let mut log = WriteLog::parse(&bytes.at(&task.log)?, image_bytes)?;
        let mut first_entry = 0;
        if let Some(mark) = &task.after {
            let is_mark =
                |entry: &_| matches!(entry, WriteLogEntry::Mark(text) if text == mark.as_bytes());
            let Some(index) = log.entries.iter().position(is_mark) else {
                return Err(Error::NothingToTest(format!("the log has no mark {mark:?}")));
            };
            // Treat everything before the mark as durable.
            log.entries.insert(index, WriteLogEntry::Flush);
            first_entry = index + 1;
        }
        let tested = &log.entries[first_entry..];
        let writes = tested.iter().filter_map(WriteLogEntry::span).count();
        let flushes = tested.iter().filter(|entry| **entry == WriteLogEntry::Flush).count();
        if writes == 0 {
            return Err(Error::nothing_to_test("the log contains no writes"));
        }
        engine.note("log", format!("{writes} writes and {flushes} flushes"));
        let may_reorder = flushes > 0 || engine.description.may_mount_damaged();
        let trace = BlockTrace::new(start, log, engine.description.atomic_unit, may_reorder);
        Ok(Self { engine, task, trace, image_bytes, first_entry, found: Mutex::default() })
    }

    /// Runs the user's check command in `dir`, for the state after `entries` log entries.
    fn run_check_command(
        &self,
        volume: &mut Volume,
        dir: &Path,
        entries: usize,
    ) -> Result<Option<FsViolation>> {
        let Some(check) = &self.task.check else { return Ok(None) };
        let mark = self.trace.log.entries[..entries].iter().rev().find_map(|entry| {
            if let WriteLogEntry::Mark(text) = entry { Some(printable(text)) } else { None }
        });
        let env = [
            ("BROWNOUT_DIR", dir.into()),
            ("BROWNOUT_MARK", mark.unwrap_or_default().into()),
            ("BROWNOUT_ENTRIES", entries.to_string().into()),
        ];
        match volume.run(FsStep::UserCheck, &format!("cd \"$BROWNOUT_DIR\" || exit; {check}"), &env)
        {
            Ok(_) => Ok(None),
            Err(error) => FsViolation::from_error(error.into()).map(Some),
        }
    }

    fn test_crash(
        &self,
        volume: &mut Volume,
        crash: &BlockCrash,
        entries: usize,
    ) -> Result<Option<FsViolation>> {
        test_mounted(volume, &self.trace.image(crash), |volume| {
            let dir = volume.dir.clone();
            read_tree(self.engine, &dir)?;
            self.run_check_command(volume, &dir, entries)
        })
    }

    /// Tests the crash with this `number`, and sends any violation to the supervisor. The
    /// supervisor drops a repeat, unless an expectation excuses only one of the two.
    fn test_unit(&self, volume: &mut Volume, number: u64, crash: &BlockCrash) -> Result<()> {
        let engine = self.engine;
        let Some(mut violation) = self.test_crash(volume, crash, crash.end)? else {
            save_result(engine, StoredUnitResult::Passed(number, FsStateCounts::default()));
            return Ok(());
        };
        // The lock is held until the end, so that no repeat arrives before the shrunk finding.
        let mut found = self.found.lock();
        engine.supervisor.send(&FsResponse::Unshrunk(number, self.to_check(&violation, crash)));
        let mut crash = crash.clone();
        if !found.contains(&violation.kind) {
            found.push(violation.kind);
            restore_writes(engine, &self.trace, &mut crash, &mut violation, |crash| {
                self.test_crash(volume, crash, crash.end)
            })?;
        }
        finding::send(engine, self.to_check(&violation, &crash), |dir| {
            finding::save_image(dir, "crash.img", &self.trace.image(&crash))
        })?;
        engine.supervisor.send(&FsResponse::ShrinkDone(number));
        Ok(())
    }

    /// Builds the failed check for the `violation` that `crash` caused.
    fn to_check(&self, violation: &FsViolation, crash: &BlockCrash) -> Check {
        let headline =
            format!("after a power cut before entry {}, {}", crash.end + 1, violation.headline());
        failed_check(format!("crash/{}/log", violation.id()), &headline, &violation.detail)
            .note("lost writes", self.trace.describe_losses(crash).join("\n"))
    }

    fn run_controls(&self) -> Result<()> {
        let FsEngine { sandbox, plan, .. } = self.engine;
        let mut volume = Volume::in_memory(sandbox, &plan.filesystem, self.image_bytes)?;
        // The earliest point in the log at which the filesystem exists: just after any mark.
        let end = self.first_entry + usize::from(self.task.after.is_some());
        let start = BlockCrash { flushed: self.first_entry, end, persisted: Vec::new() };
        if let Some(violation) = self.test_crash(&mut volume, &start, end)? {
            return Err(Error::ControlFailed(format!(
                "with the starting image, {violation}\nUse --image for the image that the log was recorded on, or --after for the mark that follows mkfs"
            )));
        }
        self.engine.checker_control(&mut volume, CHECKER_CONTROL)?;
        if self.task.check.is_none() {
            return Ok(());
        }
        let all = self.trace.log.entries.len();
        if self.test_crash(&mut volume, &start, all)?.is_none()
            && self.run_check_command(&mut volume, &sandbox.make_dir("empty")?, all)?.is_none()
        {
            return Err(Error::control_failed(
                "--check accepts both the starting image and an empty directory as the state at the end of the log. Make it read the files",
            ));
        }
        let message = "the check command rejects a volume that lacks the workload's files";
        self.engine.pass("control/check", message);
        Ok(())
    }
}

/// The check for a log with no flush, whose writes cannot safely be reordered on the host.
fn reordering_untried(task: &WriteLogReplayTask) -> Check {
    let message = "the log has no flush, so a power cut could keep any subset of its writes. Only prefixes of the log are tried, because other images could crash this machine's kernel. Use --kernel, or accept this with a lower --min-coverage";
    let check = Check::new("coverage/reordering", Status::CouldNotRun, message);
    let is_accepted = task.limits.min_coverage < 100;
    if is_accepted { check.into_warning(WarningKind::AcceptedByUser) } else { check }
}

/// The passing check for a log in which none of the `states` failed.
pub(crate) fn log_pass_check(task: &WriteLogReplayTask, states: u64) -> Check {
    let checked = if task.check.is_some() { ", pass the check command" } else { "" };
    let states = pluralize(states, "state");
    let message =
        format!("all {states} mount, can be read{checked}, accept a write and unmount cleanly");
    Check::new("crash/states", Status::Pass, message)
}

pub(crate) fn crash_log(engine: &FsEngine, task: &WriteLogReplayTask) -> Result<()> {
    let tester = WriteLogCrashTester::load(engine, task)?;
    let WriteLogCrashTester { trace, first_entry, image_bytes, .. } = &tester;
    engine.begin_controls();
    tester.run_controls()?;
    engine.finish_controls();
    if !trace.may_reorder {
        engine.check(reordering_untried(task));
    }

    let started = Instant::now();
    let assignment = &engine.plan.assignment;
    let floor = trace.floor_crashes(*first_entry, |_| ());
    let floor_size = floor.len() as u64;
    let max_states = task.max_states.unwrap_or(DEFAULT_MAX_STATES.max(floor_size)) as usize;
    let mut sampled = trace.sample_crashes(*first_entry, max_states, &mut engine.random("cuts"));
    sampled.retain(|crash| !floor.contains(crash));
    let crashes = (0..).zip(floor.into_iter().chain(sampled).take(max_states));
    let crashes: Vec<_> = crashes.filter(|(number, _)| assignment.is_pending(*number)).collect();
    engine.begin_phase("checking states", Some(crashes.len() as u64));
    let checked = AtomicU64::new(assignment.passed.len() as u64);
    let images = CrashImagePool {
        sandbox: &engine.sandbox,
        filesystem: &engine.plan.filesystem,
        image_bytes: *image_bytes,
        max_threads: engine.plan.jobs,
    };
    let tested = images.run(&crashes, |volume, (number, crash)| -> Result<_> {
        if engine.is_stopping() {
            return Ok(None);
        }
        tester.test_unit(volume, *number, crash)?;
        checked.fetch_add(1, Ordering::Relaxed);
        engine.advance();
        Ok(Some(*number))
    });
    let checked = checked.into_inner();
    engine.count("states_checked_count", checked);
    let tested = tested?;

    let findings = tester.found.lock().len() as u64;
    let shard = assignment.shard().index();
    save_result(engine, StoredUnitResult::Cuts(shard, findings, engine.has_found_enough()));
    let done = assignment.passed.keys().chain(&tested);
    let tried = done.filter(|&&number| number < floor_size).count() as u64;
    let missed = assignment.owned_below(floor_size).saturating_sub(tried);
    let coverage = CoverageFloorCounts { tried, missed, ..CoverageFloorCounts::default() };
    coverage.report(engine, task.limits, started.elapsed());
    match (findings, checked) {
        (0, 0) if assignment.shard.is_some() => engine.supervisor.send(&FsResponse::IdleShard),
        (0, 0) => return Err(Error::nothing_to_test("no state was checked. Raise --max-time")),
        (0, _) => engine.check(log_pass_check(task, checked)),
        _ => {}
    }
    if task.check.is_none() {
        let text = "a write log does not say which data was synced, so lost data is not detected. Use --check to test for that";
        engine.note("scope", text);
    }
    Ok(())
}
