//! The matrix: named edge-case tests that are repeated throughout a run, least risky first.
//!
//! Tier 1 sends only valid requests. Tier 2 sends invalid requests that any client might send. Tier
//! 3 sends commands that the target does not advertise, and extreme offsets.

mod bounds;
mod features;
mod lengths;
mod lifecycle;
mod probe;
mod requested;
mod scsi;

use std::collections::BTreeMap;
use std::time::Duration;

use brownout_base::{Check, Status, pluralize};
use brownout_report::name_glob;
use globset::GlobMatcher;

pub(super) use self::features::try_flush;
use self::probe::TestContext;
use self::requested::RequestedTests;
use super::context::EngineContext;
use super::io_queue::IoQueue;
use super::shared::SharedState;
use super::{EarlyExit, EngineResult};
use crate::Error;
use crate::message::EngineMessage;
use crate::options::SoakPlan;

const PASS_INTERVAL: Duration = Duration::from_secs(3);
/// The pause after a pass is at least this many times as long as the pass took.
const PAUSE_FACTOR: u32 = 20;
/// A sequential run must not depend on the clock, so it runs a pass after this many requests.
const SEQUENTIAL_PASS_REQUESTS: u64 = 20_000;

/// Why one run of a matrix test did not pass.
enum TestStop {
    /// The test cannot run on this target, for this reason.
    Skipped(&'static str),
    SkippedByQuirk,
    Failed(String),
    /// The whole pass must stop.
    Exit(EarlyExit),
}

impl From<EarlyExit> for TestStop {
    fn from(exit: EarlyExit) -> Self {
        Self::Exit(exit)
    }
}

/// The result of a matrix test, or of one of its steps.
type TestResult<T = ()> = Result<T, TestStop>;

fn fail<T>(message: impl Into<String>) -> TestResult<T> {
    Err(TestStop::Failed(message.into()))
}

fn skip<T>(reason: &'static str) -> TestResult<T> {
    Err(TestStop::Skipped(reason))
}

/// States a precondition of a test: if `is_unmet`, the test is skipped for `reason`.
fn skip_if(is_unmet: bool, reason: &'static str) -> TestResult {
    if is_unmet { skip(reason) } else { Ok(()) }
}

/// The option that must be given for a matrix test to run, apart from `-Z` for tier 3.
#[derive(Clone, Copy, PartialEq)]
enum TestOption {
    None,
    Boundaries,
    Scsi,
}

/// The function that runs one matrix test.
type TestFn = fn(&mut TestContext<'_>) -> TestResult;

/// Each test's name, tier, required option and function, in the order in which the tests run.
const TESTS: [(&str, u8, TestOption, TestFn); 33] = [
    ("advertised", 1, TestOption::None, features::advertised),
    ("last-sector", 1, TestOption::None, bounds::last_sector),
    ("geometry-stable", 1, TestOption::None, lifecycle::geometry_stable),
    ("transfer-sizes", 1, TestOption::None, lengths::transfer_sizes),
    ("discard", 1, TestOption::None, features::discard),
    ("zero", 1, TestOption::None, features::zero),
    ("zero-data", 1, TestOption::None, features::zero_data),
    ("read-ahead", 1, TestOption::None, lengths::read_ahead),
    ("neighbours", 1, TestOption::None, lengths::neighbours),
    ("aliases", 1, TestOption::None, bounds::aliases),
    ("reopen", 1, TestOption::None, lifecycle::reopen),
    ("boundary-4g", 1, TestOption::Boundaries, bounds::boundary::<0>),
    ("boundary-2t", 1, TestOption::Boundaries, bounds::boundary::<1>),
    ("scsi-inquiry", 1, TestOption::Scsi, scsi::inquiry),
    ("scsi-ready", 1, TestOption::Scsi, scsi::ready),
    ("scsi-capacity", 1, TestOption::Scsi, scsi::capacity),
    ("scsi-read", 1, TestOption::Scsi, scsi::read),
    ("past-end", 2, TestOption::None, bounds::past_end),
    ("straddle", 2, TestOption::None, bounds::straddle),
    ("past-end-write", 2, TestOption::None, bounds::past_end_write),
    ("high-word", 2, TestOption::None, bounds::high_word),
    ("zero-length", 2, TestOption::None, lengths::zero_length),
    ("unaligned-length", 2, TestOption::None, lengths::unaligned_length),
    ("unaligned-offset", 2, TestOption::None, lengths::unaligned_offset),
    ("maxxfer-over", 2, TestOption::None, lengths::over_max_transfer),
    ("bad-unit", 2, TestOption::None, lifecycle::bad_unit),
    ("scsi-short-buffer", 2, TestOption::Scsi, scsi::short_buffer),
    ("scsi-bad-field", 2, TestOption::Scsi, scsi::bad_field),
    ("scsi-bad-opcode", 2, TestOption::Scsi, scsi::bad_opcode),
    ("offset-overflow", 3, TestOption::None, bounds::overflow),
    ("past-end-blank", 3, TestOption::None, bounds::past_end_discard),
    ("unadvertised", 3, TestOption::None, features::unadvertised),
    ("random-cmd", 3, TestOption::None, features::unknown_command),
];

pub(super) fn test_names() -> impl Iterator<Item = &'static str> {
    TESTS.iter().map(|&(name, ..)| name)
}

/// A matrix test that was selected for this run, with its progress.
struct MatrixTest {
    name: &'static str,
    tier: u8,
    run: TestFn,
    times_passed: u64,
    /// Whether the test is left out of later passes.
    is_retired: bool,
}

/// The matrix tests that were selected for this run, and the schedule for repeating them.
#[derive(Default)]
pub(super) struct TestMatrix {
    tests: Vec<MatrixTest>,
    requested: Vec<RequestedTests>,
    /// The reason for each test that cannot run, other than those that the user left out.
    untried: BTreeMap<&'static str, &'static str>,
    passes: u64,
    next_time: Duration,
    next_request: u64,
}

/// Compiles an `--include` or `--exclude` glob, which must match at least one test.
fn matcher(text: &str) -> Result<GlobMatcher, Error> {
    let glob = name_glob(text.strip_prefix("matrix/").unwrap_or(text));
    let matcher = glob.map_err(|error| Error::Glob(error.to_string()))?.compile_matcher();
    if !test_names().any(|name| matcher.is_match(name)) {
        let names = test_names().collect::<Vec<&str>>().join(", ");
        return Err(Error::Glob(format!("{text:?} matches none of the tests: {names}")));
    }
    Ok(matcher)
}

impl TestMatrix {
    /// Selects the tests that the options ask for and that no quirk skips.
    pub(super) fn new(shared: &SharedState) -> Result<Self, Error> {
        let (ctx, options) = (shared.ctx, &shared.ctx.plan.tests);
        let matchers = |globs: &[String]| -> Result<Vec<GlobMatcher>, Error> {
            globs.iter().map(|glob| matcher(glob)).collect()
        };
        let (include, exclude) = (matchers(&options.include)?, matchers(&options.exclude)?);
        let (mut tests, mut untried) = (Vec::new(), BTreeMap::new());
        for (name, tier, switch, run) in TESTS {
            let is_among =
                |matchers: &[GlobMatcher]| matchers.iter().any(|matcher| matcher.is_match(name));
            let scsi_quirk = ctx.quirks().skips("scsi").filter(|_| switch == TestOption::Scsi);
            let missing_option = match switch {
                TestOption::Boundaries if !options.boundaries => Some("needs -B"),
                TestOption::Scsi if !options.scsi => Some("needs -X"),
                _ => (tier == 3 && !options.risky).then_some("needs -Z"),
            };
            let id = format!("matrix/{name}");
            if is_among(&exclude) || !(include.is_empty() || is_among(&include)) {
                ctx.skip(&id, "not selected");
            } else if let Some(reason) = missing_option {
                untried.insert(name, reason);
            } else if let Some(quirk) = ctx.quirks().skips_test(name, tier).or(scsi_quirk) {
                ctx.skip(&id, format!("quirk {quirk}"));
            } else {
                tests.push(MatrixTest { name, tier, run, times_passed: 0, is_retired: false });
            }
        }
        features::assume_advertised(shared);
        let requested = requested::requested_tests(options, &include);
        Ok(Self { tests, requested, untried, ..Self::default() })
    }

    pub(super) fn is_due(&self, plan: &SoakPlan, issued: u64, now: Duration) -> bool {
        if plan.is_sequential() { issued >= self.next_request } else { now >= self.next_time }
    }

    /// Runs each test once on `queue`, which must be idle and has submitted `issued` random
    /// requests. The other queues keep running.
    pub(super) fn run_pass(&mut self, queue: &mut IoQueue, issued: u64) -> EngineResult {
        let (ctx, activity) = (queue.shared.ctx, queue.activity);
        let began = ctx.logs.now();
        for test in self.tests.iter_mut().filter(|test| !test.is_retired) {
            queue.activity = test.name;
            let mut probe = TestContext::new(queue, test.name, test.tier, self.passes);
            let result = (test.run)(&mut probe);
            test.is_retired = probe.finish() || result.is_err();
            let id = format!("matrix/{}", test.name);
            match result {
                Ok(()) => test.times_passed += 1,
                Err(TestStop::Exit(exit)) => return Err(exit),
                Err(TestStop::Failed(message)) => ctx.fail(&id, message),
                Err(TestStop::SkippedByQuirk) => ctx.skip(&id, "a quirk skips the command"),
                Err(TestStop::Skipped(_)) if test.times_passed > 0 => {}
                Err(TestStop::Skipped(reason)) => {
                    self.untried.insert(test.name, reason);
                }
            }
            if self.passes == 0 && test.tier > 1 {
                ctx.supervisor.send(&EngineMessage::Survived(test.name.to_owned()));
            }
            if ctx.must_stop() {
                return Err(EarlyExit::Failed);
            }
        }
        self.report_unmet_requests(ctx);
        let now = ctx.logs.now();
        queue.activity = activity;
        self.passes += 1;
        self.next_time = now + PASS_INTERVAL.max((now - began) * PAUSE_FACTOR);
        self.next_request = issued + SEQUENTIAL_PASS_REQUESTS;
        Ok(())
    }

    /// Reports could-not-run for each option none of whose tests ran. This happens after the first
    /// pass, so that the user need not wait for the end of a long run.
    fn report_unmet_requests(&mut self, ctx: &EngineContext) {
        let has_run = |name: &&str| {
            self.tests.iter().any(|test| test.name == *name) && !self.untried.contains_key(name)
        };
        let mut requested = std::mem::take(&mut self.requested);
        requested.retain(|request| !request.tests.iter().any(has_run));
        for RequestedTests { option, tests: names } in requested {
            for name in names {
                if let Some(reason) = self.untried.remove(name) {
                    ctx.cannot_run(&format!("matrix/{name}"), &option, reason);
                }
            }
        }
    }

    pub(super) fn report(&self, ctx: &EngineContext) {
        for (name, reason) in &self.untried {
            ctx.skip(&format!("matrix/{name}"), reason);
        }
        let mut passed = 0;
        for &MatrixTest { name, times_passed, .. } in &self.tests {
            let id = format!("matrix/{name}");
            if times_passed > 0 && !ctx.has_reported(&id) {
                let message = format!("{name} passed {}", pluralize(times_passed, "time"));
                let check = Check::new(id, Status::Pass, message);
                ctx.check(Check { quiet: !ctx.plan.is_verbose, ..check });
                passed += 1;
            }
        }
        ctx.count("matrix_passes_count", self.passes);
        let rounds = pluralize(self.passes, "round");
        ctx.note("matrix", format!("{} passed, in {rounds}", pluralize(passed, "test")));
    }
}
