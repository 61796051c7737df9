//! Records a concurrent workload again under other schedules, and keeps the recordings that differ.
//!
//! All schedules are recorded before any is explored, and are stored together. So `--trace`, shards
//! and a resumed run see the same schedules, and never run the workload to get them.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use brownout_base::Reporter;
use brownout_explore::{DEFAULT_WORKLOAD_TIMEOUT, WorkloadRun, hang_timeout};
use brownout_model::{RecorderFaultMode, Timeline};
use brownout_record::{RecordError, Schedule};

use crate::caveat::{CaveatKind, RecordingCaveat};
use crate::runner::CommandRunner;
use crate::scenario::Scenario;
use crate::workspace::CrashWorkspace;
use crate::{CrashOptions, Error, Result};

/// The most recordings that `--schedules` allows.
pub const MAX_SCHEDULES: u32 = 100;
/// By default a concurrent workload is recorded at least this often: with held syncs, with its
/// tasks in two opposite orders, and with no pauses.
const MIN_DEFAULT_SCHEDULES: u32 = 4;
/// A bug that shows in three recordings of five is missed by this many in one test of 10,000.
const MAX_DEFAULT_SCHEDULES: u32 = 10;
/// The schedules beyond the minimum start only within this time, if the recordings have differed.
const TIME_IF_VARYING: Duration = Duration::from_secs(15);
/// The same, while all recordings have been alike.
const TIME_IF_STABLE: Duration = Duration::from_secs(1);

/// What the first recording of a workload showed about its timing.
#[derive(Clone, Copy)]
pub(crate) struct FirstRunTiming {
    pub(crate) elapsed: Duration,
    pub(crate) is_concurrent: bool,
}

/// How many times to record the workload at most, including the first time.
pub(crate) fn max_recordings(options: &CrashOptions, timing: FirstRunTiming) -> u32 {
    match options.explore.schedules {
        Some(count) => count,
        // A real filesystem's block log belongs to one recording.
        None if timing.is_concurrent && options.on.is_none() => MAX_DEFAULT_SCHEDULES,
        None => 1,
    }
}

/// Records the later schedules of the workload whose first recording is `first`. Adds their number
/// to `scenario`, and a caveat if some recording failed.
pub(crate) fn record_later_schedules(
    workspace: &CrashWorkspace,
    scenario: &mut Scenario,
    first: &Timeline,
    timing: FirstRunTiming,
    options: &CrashOptions,
    reporter: &Reporter,
) -> Result<Vec<Timeline>> {
    let count = max_recordings(options, timing);
    if count == 1 || scenario.has_caveat(CaveatKind::LeftRunning) {
        return Ok(Vec::new());
    }
    let progress = reporter.progress("recording other schedules", None);
    let is_required = options.explore.schedules.is_some();
    let max_timeout = options.workload_timeout.unwrap_or(DEFAULT_WORKLOAD_TIMEOUT);
    let mut runner = CommandRunner::in_place(workspace, scenario)?;
    let (started, mut seen) = (Instant::now(), HashSet::from([first.schedule_hash()]));
    let (mut schedules, mut problems) = (Vec::new(), Vec::new());
    for number in 2..=count {
        let time = if schedules.is_empty() { TIME_IF_STABLE } else { TIME_IF_VARYING };
        if !is_required && number > MIN_DEFAULT_SCHEDULES && started.elapsed() > time {
            break;
        }
        let schedule =
            Schedule::numbered(number, options.seed, scenario.max_hold()).within(max_timeout);
        let timeout = (hang_timeout(timing.elapsed) + schedule.max_added_time()).min(max_timeout);
        runner.schedule = Some(schedule);
        match record_again(&mut runner, first, scenario, timeout)? {
            Ok(timeline) if seen.insert(timeline.schedule_hash()) => schedules.push(timeline),
            Ok(_) => {}
            Err(problem) => problems.push(format!("in recording {number}, {problem}")),
        }
        // One failure may be due to its schedule, but two suggest that the workload runs only once.
        if problems.len() == 2 {
            break;
        }
    }
    drop((runner, progress));
    scenario.later_schedules = schedules.len() as u32;
    if let Some(problem) = problems.first() {
        let text = format!(
            "the workload could not be recorded under every schedule, so a race between its \
             threads or processes may be missed: {problem}. Make it independent of its earlier \
             runs, or lower --max-hold if it timed out. Input from a pipe is given to every \
             recording only with --schedules N. To record once, use --schedules 1"
        );
        let kind = if is_required { CaveatKind::Unrepeatable } else { CaveatKind::FewerSchedules };
        let caveat = RecordingCaveat::new(kind, &text);
        caveat.report(reporter);
        scenario.caveats.push(caveat);
    }
    Ok(schedules)
}

/// Records the workload once more. Returns a description instead, if the run did not repeat the
/// work of the `first`.
fn record_again(
    runner: &mut CommandRunner<'_>,
    first: &Timeline,
    scenario: &Scenario,
    timeout: Duration,
) -> Result<Result<Timeline, String>> {
    let run = runner.record_from(&first.trace().start, RecorderFaultMode::Baseline, timeout);
    let WorkloadRun { recording, failure, left_processes, .. } = match run {
        Err(Error::Record(RecordError::Limit(limit))) => {
            return Ok(Err(format!("it exceeded the limit of {limit}")));
        }
        Err(Error::Record(RecordError::NotExecuted { .. })) => {
            return Ok(Err("it could not be executed".to_owned()));
        }
        run => run?,
    };
    if let Some(failure) = failure {
        let verb = if failure.is_hang() { "hung" } else { "failed" };
        return Ok(Err(format!("the {} {verb}", failure.step)));
    }
    let timeline = Timeline::new(recording.trace)?;
    let problem = if left_processes && scenario.commands.server.is_none() {
        "it left processes running"
    } else if !timeline.has_changes() {
        "it changed nothing"
    } else if timeline.trace().acks.is_empty() && !first.trace().acks.is_empty() {
        "it printed nothing"
    } else {
        return Ok(Ok(timeline));
    };
    Ok(Err(problem.to_owned()))
}
