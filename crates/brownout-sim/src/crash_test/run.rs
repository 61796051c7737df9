//! Runs one crash test: validates its settings, records the workload, and calls the explorer.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, thread};

use brownout_base::{Check, Reporter, Seed, Status, WarningKind, ensure};
use brownout_explore::{
    CheckConfig, CheckKind, Checker, DEFAULT_WORKLOAD_TIMEOUT, ExploreConfig, ExploreOptions,
    FileRoleOptions, GlobList, MAX_DEPTH, Rejection, Runner, RunnerSpecificMessage, WorkloadRun,
    explore,
};
use brownout_model::{RecorderFaultMode, Timeline};

use super::report_builder::ReportBuilder;
use super::runner::{ClosureRunner, ObservedClosureUsage};
use super::step::silence_step_panics;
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
    let builder = Arc::new(ReportBuilder::new(settings, replay, test.has_explicit_faults));
    let reporter = Reporter::new(builder.clone());
    let result = seed.and_then(|_| Ok(validate(test)?)).and_then(|()| {
        let heartbeats: Vec<_> = (0..test.jobs).map(|_| RunnerHeartbeat::default()).collect();
        let (heartbeats, builder) = (&heartbeats, &*builder);
        thread::scope(|scope| {
            let (_running, done) = mpsc::channel();
            let watchdog = move || watch(heartbeats, &done, &builder.replay);
            // If the platform has no threads, the test runs without a watchdog.
            let _ = thread::Builder::new().spawn_scoped(scope, watchdog);
            record_and_explore(test, heartbeats, builder, &reporter)
        })
    });
    if let Err(error) = result {
        reporter.simple_check("run", Status::CouldNotRun, error);
    }
    builder.finish(test.deny_warnings)
}

fn choose_seed(fixed: Option<u64>) -> Result<u64, CannotRun> {
    let Some(given) = env::var_os(SEED_VARIABLE).filter(|given| !given.is_empty()) else {
        return Ok(fixed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 11));
    };
    let remedy = "Set it to the number in a report, or unset it";
    let seed = given.to_string_lossy().trim().parse();
    Ok(seed.map_err(|_| format!("{SEED_VARIABLE} is {given:?}. {remedy}"))?)
}

fn validate<T>(test: &CrashTest<'_, T>) -> Result<(), String> {
    let ExploreOptions { max_states, max_time, min_coverage, depth, .. } = test.options;
    ensure!((1..=MAX_DEPTH).contains(&depth.unwrap_or(1)), "`depth` must be from 1 to 8");
    ensure!(min_coverage.unwrap_or(100) <= 100, "`min_coverage` must be at most 100");
    ensure!(max_states != Some(0), "`max_states` must be at least 1");
    for (name, time) in [("max_time", max_time), ("timeout", test.timeout)] {
        let is_valid = time.is_none_or(|time| !time.is_zero() && time <= MAX_TIME);
        ensure!(is_valid, "`{name}` must be more than zero, and at most a year");
    }
    ensure!((1..=MAX_JOBS).contains(&test.jobs), "`jobs` must be from 1 to 1,024");
    let have_globs = test.roles.generations.iter().all(|globs| !globs.is_empty());
    ensure!(have_globs, "a `generation` must have at least one glob");
    Ok(())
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
    heartbeats: &[RunnerHeartbeat],
    builder: &ReportBuilder,
    reporter: &Reporter,
) -> Result<(), CannotRun> {
    let allowed = &GlobList::new(&test.allowed_refusals)?;
    let (steps, observed, started) =
        (&test.steps, &ObservedClosureUsage::default(), Instant::now());
    let new_runner =
        |heartbeat| ClosureRunner { steps, builder, allowed, observed, heartbeat, started };
    let mut runners: Vec<_> = heartbeats.iter().map(new_runner).collect();
    let timeout = test.timeout.unwrap_or_default().max(DEFAULT_WORKLOAD_TIMEOUT);
    let mut start = runners[0].set_up(timeout).map_err(|error| must_succeed(error.rejection))?;
    if start.next_inode().0 > MIN_INDEXED_INODES {
        start.mark_as_base();
    }
    let (WorkloadRun { recording, failure, left_processes, .. }, read_counts) =
        runners[0].run_workload(&start, RecorderFaultMode::Baseline, timeout);
    if let Some(failure) = failure {
        return Err(must_succeed(failure));
    }
    if left_processes {
        observed.leaks_filesystem.store(true, Ordering::Relaxed);
        let message = "the filesystem is still in use one second after the workload returned, and \
                       later changes to it are not tested. Join the workload's threads and drop \
                       its files. Every point is crashed, so a clean shutdown hides nothing";
        let kind = WarningKind::AllowedBehaviour;
        reporter.check(Check::warning("recording/left-running", kind, message));
    }
    let timeline = Arc::new(Timeline::new(recording.trace)?);
    if !timeline.has_changes() {
        let message = "the workload changed nothing, so there is nothing to crash. Have it use \
                       the filesystem that it is given";
        return Err(message.into());
    }
    let check_config = CheckConfig {
        rules: builder.settings.rules(),
        roles: &test.roles,
        read_counts,
        kind: CheckKind::OfRecoveredValue,
        ack_filter: None,
        has_recovery: true,
        allowed_refusals: &test.allowed_refusals,
        integrity_only: test.integrity_only,
        acks_are_buffered: false,
        writes_outside: false,
        changes_outside: false,
        timeout: test.timeout,
    };
    let mut config = ExploreConfig::new(&test.options, Seed(builder.settings.seed));
    config.workload_timeout = test.timeout;
    let checker = Checker::new(&mut runners, check_config, reporter);
    if !explore(&timeline, checker, config)? || reporter.has_failed() || test.integrity_only {
        return Ok(());
    }
    if observed.has_recovery_acks.load(Ordering::Relaxed)
        && !observed.reads_recovery_acks.load(Ordering::Relaxed)
    {
        let message = "the recovery acknowledges, and the check never calls \
                       `fs.acknowledged_in_recovery()`, so no loss of that work could be \
                       detected. Fix that, or call `integrity_only`";
        return Err(message.into());
    }
    // The controls tried only a few states, and the check may read acknowledgements in others.
    let has_acks = !timeline.trace().acks.is_empty();
    match (has_acks, observed.reads_acks.load(Ordering::Relaxed)) {
        (false, true) => Err(runners[0].advise(RunnerSpecificMessage::MissingAcks).into()),
        (true, false) if test.roles == FileRoleOptions::default() => {
            let message = "the workload acknowledges, and the check never calls \
                           `fs.acknowledged()`, so no loss could be detected. Fix that, or call \
                           `integrity_only`";
            Err(message.into())
        }
        _ => Ok(()),
    }
}
