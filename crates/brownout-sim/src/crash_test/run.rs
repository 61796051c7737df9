//! Runs one crash test: validates its settings, records the workload, and calls the explorer.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, thread};

use brownout_base::Seed;
use brownout_explore::{
    CheckConfig, DEFAULT_WORKLOAD_TIMEOUT, ExploreConfig, ExploreOptions, GlobList, MAX_DEPTH,
    Rejection, Remark, Reporter, ReporterRef, RoleOptions, Runner, Status, UserAdvice, WarningKind,
    WorkerPool, WorkloadRun, explore,
};
use brownout_model::{Attrs, FileTree, RecordMode, Timeline};

use super::report_builder::ReportBuilder;
use super::runner::{ClosureRunner, ObservedBehaviour};
use super::step::{StepError, silence_step_panics};
use super::watchdog::{RunnerHeartbeat, watch};
use super::{CrashTest, Report};
use crate::sim::SimConfig;

const SEED_VARIABLE: &str = "BROWNOUT_SEED";
const MAX_JOBS: usize = 1024;
const MAX_TIME: Duration = Duration::from_secs(366 * 86_400);
/// A starting tree with more inodes than this is indexed, so that the cost of a crash state depends
/// only on what changed.
const MIN_INDEXED_INODES: u32 = 16;

/// The reason why a test could not run. Its message includes the remedy.
type CannotRun = Box<dyn std::error::Error>;

pub(super) fn run_test<T>(test: &CrashTest<'_, T>) -> Report {
    silence_step_panics();
    let seed = choose_seed(test.seed);
    let settings = SimConfig { seed: *seed.as_ref().unwrap_or(&0), ..test.settings };
    // The test harness names each test's thread after it.
    let replay = match thread::current().name() {
        Some("main") | None => format!("{SEED_VARIABLE}={}", settings.seed),
        Some(test) => format!("{SEED_VARIABLE}={} cargo test {test}", settings.seed),
    };
    let builder = ReportBuilder::new(settings, &replay, test.has_explicit_faults);
    let ran = seed.and_then(|_| validate(test)).and_then(|()| {
        let heartbeats: Vec<RunnerHeartbeat> =
            std::iter::repeat_with(RunnerHeartbeat::default).take(test.jobs).collect();
        thread::scope(|scope| {
            let ((_running, done), heartbeats, replay) = (mpsc::channel(), &heartbeats, &replay);
            // If the platform has no threads, the test runs without a watchdog.
            let _ = thread::Builder::new()
                .spawn_scoped(scope, move || watch(heartbeats, &done, replay));
            record_and_explore(test, settings, heartbeats, &builder)
        })
    });
    builder.finish(ran.err().map(|error| error.to_string()), test.deny_warnings)
}

fn choose_seed(fixed: Option<u64>) -> Result<u64, CannotRun> {
    let Some(given) = env::var_os(SEED_VARIABLE).filter(|given| !given.is_empty()) else {
        return Ok(fixed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 11));
    };
    let seed = given.to_string_lossy().trim().parse();
    seed.map_err(|_| {
        format!("{SEED_VARIABLE} is {given:?}. Set it to the number in a report, or unset it")
            .into()
    })
}

fn validate<T>(test: &CrashTest<'_, T>) -> Result<(), CannotRun> {
    let ExploreOptions { max_states, max_time, min_coverage, depth, .. } = test.options;
    let is_time = |time: Duration| !time.is_zero() && time <= MAX_TIME;
    let rules = [
        (depth.is_none_or(|depth| (1..=MAX_DEPTH).contains(&depth)), "`depth` must be from 1 to 8"),
        (min_coverage.is_none_or(|percent| percent <= 100), "`min_coverage` must be at most 100"),
        (max_states != Some(0), "`max_states` must be at least 1"),
        (max_time.is_none_or(is_time), "`max_time` must be more than zero, and at most a year"),
        (test.timeout.is_none_or(is_time), "`timeout` must be more than zero, and at most a year"),
        ((1..=MAX_JOBS).contains(&test.jobs), "`jobs` must be from 1 to 1,024"),
        (
            test.roles.generations.iter().all(|globs| !globs.is_empty()),
            "a `generation` must have at least one glob",
        ),
    ];
    rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(rule.into()))
}

fn must_succeed(rejection: Rejection) -> CannotRun {
    let remedy = match rejection.is_hang() {
        true => "Make it smaller, or if it needs longer, raise `timeout`.",
        false => "Fix it: it must succeed when there is no crash or fault.",
    };
    rejection.into_error(remedy).into()
}

fn record_and_explore<T>(
    test: &CrashTest<'_, T>,
    settings: SimConfig,
    heartbeats: &[RunnerHeartbeat],
    builder: &ReportBuilder,
) -> Result<(), CannotRun> {
    let (refusals, observed) =
        (&GlobList::new(&test.allowed_refusals)?, &ObservedBehaviour::default());
    let new_runner = |heartbeat| ClosureRunner {
        steps: &test.steps,
        settings,
        allowed_refusals: refusals,
        observed,
        heartbeat,
        started: Instant::now(),
    };
    let (mut first, timeout) = (
        new_runner(&heartbeats[0]),
        test.timeout.unwrap_or_default().max(DEFAULT_WORKLOAD_TIMEOUT),
    );
    let mut start = first
        .set_up(FileTree::new(Attrs::default()), timeout)
        .map_err(|error: Box<StepError>| must_succeed(error.rejection))?;
    if start.next_inode().0 > MIN_INDEXED_INODES {
        start.mark_as_base();
    }
    let (WorkloadRun { recording, failure, left_processes, .. }, read_counts) =
        first.run_workload(&start, RecordMode::Baseline, timeout);
    failure.map_or(Ok(()), |failure| Err(must_succeed(failure)))?;
    if left_processes {
        observed.leaks_filesystem.store(true, Ordering::Relaxed);
        let message = "the filesystem is still in use one second after the workload returned, and \
                       later changes to it are not tested. Join the workload's threads and drop \
                       its files. Every point is crashed, so a clean shutdown hides nothing";
        builder.check(Remark::new(
            "recording/left-running",
            Status::Warn(WarningKind::AllowedBehaviour),
            message,
        ));
    }
    let timeline = Arc::new(Timeline::new(recording.trace)?);
    if !timeline.ops().any(|op| timeline.changes_tree(op)) {
        let message = "the workload changed nothing, so there is nothing to crash. Have it use \
                       the filesystem that it is given";
        return Err(message.into());
    }
    let check_config = CheckConfig {
        rules: settings.rules(),
        roles: &test.roles,
        read_counts,
        has_check: true,
        has_recovery: true,
        check_runs_alone: false,
        check_needs_recovery: true,
        allowed_refusals: &test.allowed_refusals,
        integrity_only: test.integrity_only,
        acks_are_buffered: false,
        writes_outside: false,
        changes_outside: false,
        timeout: test.timeout,
        advice: &LibraryAdvice,
    };
    let config = ExploreConfig {
        real_crashes: None,
        store: None,
        options: &test.options,
        started: Instant::now(),
        seed: Seed(settings.seed),
        workload_timeout: test.timeout,
    };
    let runners: WorkerPool<'_> = heartbeats
        .iter()
        .map(|heartbeat| Box::new(new_runner(heartbeat)) as Box<dyn Runner>)
        .collect();
    let controls_passed = explore(
        &timeline,
        check_config,
        config,
        |_| Ok(runners),
        ReporterRef(builder),
        &mut |finding, reproducer| builder.add_finding(finding, reproducer),
    )?;
    if !controls_passed || builder.has_failed() {
        return Ok(());
    }
    let has_roles = test.roles != RoleOptions::default();
    let mistake =
        match (!timeline.trace().acks.is_empty(), observed.reads_acks.load(Ordering::Relaxed)) {
            _ if test.integrity_only => return Ok(()),
            (true, false) if !has_roles => {
                "the workload acknowledges, and the check never calls `fs.acknowledged()`"
            }
            // The controls tried only a few states, and the check may read acknowledgements in others.
            (false, true) => return Err(LibraryAdvice.missing_acks().into()),
            _ => return Ok(()),
        };
    Err(format!("{mistake}, so no loss could be detected. Fix that, or call `integrity_only`")
        .into())
}

/// Remedies that name the methods of [`CrashTest`], rather than command-line options.
struct LibraryAdvice;

impl UserAdvice for LibraryAdvice {
    fn setting_name(&self, name: &str) -> String {
        format!("`{}`", name.trim_start_matches("workload-").replace('-', "_"))
    }

    fn uncrashed_failure(&self, _: &Rejection) -> String {
        "It must succeed on the files that the workload leaves, with all of its acknowledgements."
            .to_owned()
    }

    fn check_cannot_fail(&self) -> &'static str {
        "Make it compare the recovered data with `fs.acknowledged()`, and return an error when \
         the data is wrong"
    }

    fn missing_acks(&self) -> &'static str {
        "the check reads the acknowledgements, but the workload never calls `fs.acknowledge(..)` \
         after a change, so no loss could be detected. Fix that, or call `integrity_only`"
    }

    fn flaky_step(&self) -> &'static str {
        "Make it depend only on the filesystem that it is given"
    }

    fn unrepeatable_workload(&self) -> &'static str {
        "Make it make the same changes on every run"
    }
}
