//! Records a concurrent workload again under other schedules, and keeps the recordings that differ.
//!
//! All schedules are recorded before any is explored, and are stored together. So `--trace`, shards
//! and a resumed run see the same schedules, and never run the workload to get them.
//!
//! A later recording can go wrong because of a race, or because the workload cannot run twice. A
//! repeat of the first schedule tells which, so it is recorded and stored with the others.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use brownout_base::{Reporter, abbreviated_list, pluralize};
use brownout_explore::{DEFAULT_WORKLOAD_TIMEOUT, WorkloadRun, hang_timeout};
use brownout_model::{RecorderFaultMode, Timeline};
use brownout_record::{ChangesOutsideDataDir, RecordError, Schedule, SyncSiteCoverage};

use crate::caveat::CaveatKind;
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
/// No further schedule is tried after this many recordings have failed.
const MAX_PROBLEMS: usize = 2;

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

/// Records the later schedules of the workload whose first recording is `first`. Adds to `scenario`
/// their number, their changes outside the data directory, and a caveat if some recording failed.
/// If [`Scenario::has_repeat`] is then set, the last timeline is a repeat of the first schedule.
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
    let is_required = options.explore.schedules.is_some();
    let protects_files = !is_required && scenario.dirs.here.is_some();
    if protects_files && scenario.changes_users_files() {
        let text = "the workload was recorded only once, because with --here each recording would \
                    change your files outside the --data directories. A race between its threads \
                    or processes may be missed. To record it again anyway, use --schedules N";
        scenario.add_caveat(CaveatKind::FewerSchedules, text, reporter);
        return Ok(Vec::new());
    }
    let progress = reporter.progress("recording other schedules", None);
    let mut recorder = ScheduleRecorder {
        runner: CommandRunner::in_place(workspace, scenario)?,
        scenario,
        options,
        first,
        timing,
        seen: HashSet::new(),
        schedules: Vec::new(),
        repeat: None,
        problems: Vec::new(),
        succeeds_after_problem: false,
        outside: Vec::new(),
        sync_sites: scenario.sync_sites.clone(),
    };
    let is_volatile = recorder.runner.volatile_paths()?;
    let must_stop = |recorder: &ScheduleRecorder<'_>| {
        let mut written = recorder.outside.iter().flat_map(|changes| &changes.remaining);
        protects_files && written.any(|path| !is_volatile(path))
    };
    let started = Instant::now();
    for number in 2..=count {
        let time = if recorder.schedules.is_empty() { TIME_IF_STABLE } else { TIME_IF_VARYING };
        let is_late = !is_required && number > MIN_DEFAULT_SCHEDULES && started.elapsed() > time;
        if recorder.problems.len() == MAX_PROBLEMS || must_stop(&recorder) {
            break;
        }
        if !is_late || recorder.can_hold_missed_site(number) {
            recorder.record(number)?;
        }
    }
    let mut failed_repeats = 0;
    // `--schedules N` allows no further recording, but one of the N may serve as the repeat.
    while !is_required && recorder.needs_repeat() && !must_stop(&recorder) {
        let known_problems = recorder.problems.len();
        recorder.record(1)?;
        failed_repeats += recorder.problems.len() - known_problems;
        if recorder.problems.len() >= MAX_PROBLEMS {
            break;
        }
    }
    let runs_only_once = failed_repeats > 0 && !recorder.succeeds_after_problem;
    let ScheduleRecorder { runner, mut schedules, repeat, problems, outside, sync_sites, .. } =
        recorder;
    drop((runner, progress));
    scenario.sync_sites = sync_sites;
    scenario.add_outside_changes(outside, is_volatile, reporter);
    scenario.later_schedules = schedules.len() as u32;
    scenario.requires_schedules = is_required;
    if let Some(repeat) = repeat.filter(|_| !schedules.is_empty()) {
        scenario.has_repeat = true;
        schedules.push(repeat);
    }
    if let Some(problem) = problems.first() {
        let (kind, advice) = if runs_only_once {
            let advice = "A repeat of the first schedule failed too, so a race between its threads \
                          or processes may be missed. Make it independent of its earlier runs";
            (CaveatKind::FewerSchedules, advice)
        } else if is_required {
            let advice = "Either it has a race, or it depends on its earlier runs. If it timed \
                          out, lower --max-hold";
            (CaveatKind::Unrepeatable, advice)
        } else {
            let advice = "It succeeds in other recordings, so it probably has a race. If it timed \
                          out, lower --max-hold";
            (CaveatKind::Unrepeatable, advice)
        };
        let text = format!(
            "the workload could not be recorded under every schedule: {problem}. {advice}. To \
             record once, use --schedules 1"
        );
        scenario.add_caveat(kind, &text, reporter);
    }
    Ok(schedules)
}

/// Adds a caveat if some call site of a sync had no useful hold in any recording.
pub(crate) fn report_missed_sites(
    scenario: &mut Scenario,
    options: &CrashOptions,
    reporter: &Reporter,
) {
    let sites = &scenario.sync_sites;
    if sites.missed_count() == 0 {
        return;
    }
    // A site that does not recur cannot be held later, as when its file has a random name.
    let has_reached_limit = sites.has_recurring_miss()
        && options.explore.schedules.is_none()
        && !scenario.has_caveat(CaveatKind::FewerSchedules);
    let kind =
        if has_reached_limit { CaveatKind::TooManySyncSites } else { CaveatKind::UnheldSyncs };
    let remedy = match options.on {
        Some(_) => "To hold them, also test without --on",
        None => "To hold them, record more schedules with --schedules N",
    };
    let text = format!(
        "the syncs from {} were held only briefly or not at all, so a race with them may be \
         missed: {}. {remedy}",
        pluralize(sites.missed_count() as u64, "call site"),
        abbreviated_list(sites.missed_labels())
    );
    scenario.add_caveat(kind, &text, reporter);
}

/// Makes the recordings after the first, and sorts them by their results.
struct ScheduleRecorder<'a> {
    runner: CommandRunner<'a>,
    scenario: &'a Scenario,
    options: &'a CrashOptions,
    first: &'a Timeline,
    timing: FirstRunTiming,
    /// The hashes of `schedules`.
    seen: HashSet<u64>,
    /// The recordings that differ from the first and from each other.
    schedules: Vec<Timeline>,
    /// The latest recording that had the first one's schedule, or its order of calls.
    repeat: Option<Timeline>,
    /// What went wrong in each recording that failed.
    problems: Vec<String>,
    /// Whether a recording succeeded after one had failed. Nothing was used up, if so.
    succeeds_after_problem: bool,
    outside: Vec<ChangesOutsideDataDir>,
    sync_sites: SyncSiteCoverage,
}

impl ScheduleRecorder<'_> {
    /// Whether only a repeat of the first schedule can tell a race from a workload that cannot run
    /// twice: for a recording that failed, or for one whose result the check may reject.
    fn needs_repeat(&self) -> bool {
        let has_open_problem = !self.problems.is_empty() && !self.succeeds_after_problem;
        has_open_problem || (self.repeat.is_none() && !self.schedules.is_empty())
    }

    fn workload_timeout(&self) -> Duration {
        self.options.workload_timeout.unwrap_or(DEFAULT_WORKLOAD_TIMEOUT)
    }

    fn schedule(&self, number: u32) -> Schedule {
        Schedule::numbered(number, self.options.seed, self.scenario.max_hold(), &self.sync_sites)
            .within(self.workload_timeout())
    }

    /// Whether schedule `number` would hold a site that the recordings so far had no time for.
    fn can_hold_missed_site(&self, number: u32) -> bool {
        self.sync_sites.has_recurring_miss()
            && !self.schedule(number).max_time_for_missed_sites().is_zero()
    }

    /// Records the workload under schedule `number`.
    fn record(&mut self, number: u32) -> Result<()> {
        let schedule = self.schedule(number);
        let max_timeout =
            self.workload_timeout().saturating_add(schedule.max_time_for_missed_sites());
        let timeout = hang_timeout(self.timing.elapsed) + schedule.max_added_time();
        self.runner.schedule = Some(schedule);
        match self.run(timeout.min(max_timeout))? {
            Ok(timeline) => {
                self.succeeds_after_problem |= !self.problems.is_empty();
                let hash = timeline.schedule_hash();
                if number == 1 {
                    // A recording with the first one's order of calls is the better repeat.
                    self.repeat.get_or_insert(timeline);
                } else if hash == self.first.schedule_hash() {
                    self.repeat = Some(timeline);
                } else if self.seen.insert(hash) {
                    self.schedules.push(timeline);
                }
            }
            Err(problem) => self.problems.push(format!("under schedule {number}, {problem}")),
        }
        Ok(())
    }

    /// Records the workload once more. Returns a description instead, if the run did not repeat the
    /// work of the first.
    fn run(&mut self, timeout: Duration) -> Result<Result<Timeline, String>> {
        let start = &self.first.trace().start;
        let run = self.runner.record_from(start, RecorderFaultMode::Baseline, timeout);
        let (WorkloadRun { recording, failure, left_processes, .. }, details) = match run {
            Err(Error::Record(RecordError::Limit(limit))) => {
                return Ok(Err(format!("it exceeded the limit of {limit}")));
            }
            Err(Error::Record(RecordError::NotExecuted { .. })) => {
                return Ok(Err("it could not be executed".to_owned()));
            }
            run => run?,
        };
        self.outside.push(details.outside);
        if let Some(failure) = failure {
            let how = failure.failure.as_ref().map_or("failed", |how| how.description.as_str());
            return Ok(Err(format!("the {} {how}", failure.step)));
        }
        let timeline = Timeline::new(recording.trace)?;
        let problem = if left_processes && self.scenario.commands.server.is_none() {
            "it left processes running"
        } else if !timeline.has_changes() {
            "it changed nothing"
        } else if timeline.trace().acks.is_empty() && !self.first.trace().acks.is_empty() {
            "it printed nothing"
        } else {
            self.sync_sites.merge(details.scheduling.sync_sites);
            return Ok(Ok(timeline));
        };
        Ok(Err(problem.to_owned()))
    }
}
