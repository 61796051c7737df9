//! One run of a test, from its seed to its report.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, thread};

use brownout_base::Seed;
use brownout_explore::{
    Crew, DEFAULT_WORKLOAD_LIMIT, Exploring, Globs, Listener, MOST_DEPTH, Performance, Plan,
    Rejection, Remark, Roles, Status, Terms, Voice, WarningKind, Wording, Worker, examine,
};
use brownout_model::{Attrs, Mode, Timeline, Tree};

use super::rig::{Habits, Rig};
use super::step::{Setback, hush_panics};
use super::transcript::Transcript;
use super::watchdog::{Pulse, watch};
use super::{CrashTest, Report};
use crate::sim::Settings;

const SEED_VARIABLE: &str = "BROWNOUT_SEED";
const MOST_JOBS: usize = 1024;
const MOST_TIME: Duration = Duration::from_secs(366 * 86_400);
/// A starting tree with more inodes than this is indexed, so that a state costs only what differs.
const LEAST_SEALED: u32 = 16;

/// Why a test could not run, with the remedy.
type Obstacle = Box<dyn std::error::Error>;

pub(super) fn explore<T>(test: &CrashTest<'_, T>) -> Report {
    hush_panics();
    let seed = choose_seed(test.seed);
    let settings = Settings { seed: *seed.as_ref().unwrap_or(&0), ..test.settings };
    // The test harness names each test's thread after it.
    let replay = match thread::current().name() {
        Some("main") | None => format!("{SEED_VARIABLE}={}", settings.seed),
        Some(test) => format!("{SEED_VARIABLE}={} cargo test {test}", settings.seed),
    };
    let transcript = Transcript::new(settings, &replay, test.chose_faults);
    let ran = seed.and_then(|_| require_sense(test)).and_then(|()| {
        let pulses: Vec<Pulse> = std::iter::repeat_with(Pulse::default).take(test.jobs).collect();
        thread::scope(|scope| {
            let ((_running, over), pulses, replay) = (mpsc::channel(), &pulses, &replay);
            // Where there are no threads, the test runs all the same.
            let _ =
                thread::Builder::new().spawn_scoped(scope, move || watch(pulses, &over, replay));
            run(test, settings, pulses, &transcript)
        })
    });
    transcript.finish(ran.err().map(|obstacle| obstacle.to_string()), test.deny_warnings)
}

fn choose_seed(fixed: Option<u64>) -> Result<u64, Obstacle> {
    let Some(given) = env::var_os(SEED_VARIABLE).filter(|given| !given.is_empty()) else {
        return Ok(fixed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 11));
    };
    let seed = given.to_string_lossy().trim().parse();
    seed.map_err(|_| {
        format!("{SEED_VARIABLE} is {given:?}. Set it to the number in a report, or unset it")
            .into()
    })
}

fn require_sense<T>(test: &CrashTest<'_, T>) -> Result<(), Obstacle> {
    let Exploring { max_states, max_time, min_coverage, depth, .. } = test.exploring;
    let is_time = |time: Duration| !time.is_zero() && time <= MOST_TIME;
    let rules = [
        (
            depth.is_none_or(|depth| (1..=MOST_DEPTH).contains(&depth)),
            "`depth` must be from 1 to 8",
        ),
        (min_coverage.is_none_or(|percent| percent <= 100), "`min_coverage` must be at most 100"),
        (max_states != Some(0), "`max_states` must be at least 1"),
        (max_time.is_none_or(is_time), "`max_time` must be more than zero, and at most a year"),
        (test.timeout.is_none_or(is_time), "`timeout` must be more than zero, and at most a year"),
        ((1..=MOST_JOBS).contains(&test.jobs), "`jobs` must be from 1 to 1,024"),
        (
            test.roles.generations.iter().all(|globs| !globs.is_empty()),
            "a `generation` must have at least one glob",
        ),
    ];
    rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(rule.into()))
}

fn must_succeed(rejection: Rejection) -> Obstacle {
    let remedy = match rejection.is_hang() {
        true => "Make it smaller, or if it needs longer, raise `timeout`.",
        false => "It must succeed when nothing goes wrong: mend it.",
    };
    rejection.into_error(remedy).into()
}

fn run<T>(
    test: &CrashTest<'_, T>,
    settings: Settings,
    pulses: &[Pulse],
    transcript: &Transcript,
) -> Result<(), Obstacle> {
    let (refusals, habits) = (&Globs::new(&test.refusals)?, &Habits::default());
    let rig = |pulse| Rig {
        steps: &test.steps,
        settings,
        refusals,
        habits,
        pulse,
        started: Instant::now(),
    };
    let (mut first, limit) =
        (rig(&pulses[0]), test.timeout.unwrap_or_default().max(DEFAULT_WORKLOAD_LIMIT));
    let mut start = first
        .set_up(Tree::new(Attrs::default()), limit)
        .map_err(|setback: Box<Setback>| must_succeed(setback.rejection))?;
    if start.next_inode().0 > LEAST_SEALED {
        start.seal();
    }
    let (Performance { recording, failure, lingered, .. }, reading) =
        first.perform(&start, Mode::First, limit);
    failure.map_or(Ok(()), |failure| Err(must_succeed(failure)))?;
    if lingered {
        habits.lingers.store(true, Ordering::Relaxed);
        let message = "the filesystem is still held a second after the workload has returned, and whatever is done to it later is not tested. \
                       Join its threads and drop its files: every point is crashed, so there is no need to skip a clean shutdown";
        transcript.remark(Remark::new(
            "recording/left-running",
            Status::Warn(WarningKind::AllowedBehaviour),
            message,
        ));
    }
    let timeline = Arc::new(Timeline::new(recording.trace)?);
    if !timeline.ops().any(|op| timeline.changes_tree(op)) {
        return Err("the workload changed nothing, so there is nothing to crash. Have it use the filesystem that it is given".into());
    }
    let terms = Terms {
        rules: settings.rules(),
        roles: &test.roles,
        reading,
        has_check: true,
        recovers: true,
        check_runs_alone: false,
        check_needs_recovery: true,
        refusals: &test.refusals,
        integrity_only: test.integrity_only,
        acks_are_buffered: false,
        writes_outside: false,
        changes_outside: false,
        timeout: test.timeout,
        wording: &Methods,
    };
    let plan = Plan {
        real: None,
        memory: None,
        exploring: &test.exploring,
        started: Instant::now(),
        seed: Seed(settings.seed),
        workload_timeout: test.timeout,
    };
    let crew: Crew<'_> =
        pulses.iter().map(|pulse| Box::new(rig(pulse)) as Box<dyn Worker>).collect();
    let held = examine(
        &timeline,
        terms,
        plan,
        |_| Ok(crew),
        Voice(transcript),
        &mut |finding, witness| transcript.add_finding(finding, witness),
    )?;
    if !held || transcript.has_failed() {
        return Ok(());
    }
    let has_roles = test.roles != Roles::default();
    let slip = match (!timeline.trace().acks.is_empty(), habits.reads_acks.load(Ordering::Relaxed))
    {
        _ if test.integrity_only => return Ok(()),
        (true, false) if !has_roles => {
            "the workload acknowledges, and the check never calls `fs.acknowledged()`"
        }
        // The controls have tried only a few states, and a check may look in others.
        (false, true) => return Err(Methods.for_missing_acks().into()),
        _ => return Ok(()),
    };
    Err(format!("{slip}, so no loss could be seen. Mend that, or call `integrity_only`").into())
}

/// Advice in terms of this library.
struct Methods;

impl Wording for Methods {
    fn setting(&self, name: &str) -> String {
        format!("`{}`", name.trim_start_matches("workload-").replace('-', "_"))
    }

    fn for_uncrashed(&self, _: &Rejection) -> String {
        "It must succeed on the files that the workload leaves, with all of its acknowledgements."
            .to_owned()
    }

    fn for_blind(&self) -> &'static str {
        "Make it compare what was recovered with `fs.acknowledged()`, and return an error when that is wrong"
    }

    fn for_missing_acks(&self) -> &'static str {
        "the check looks at the acknowledgements, and the workload never calls `fs.acknowledge(..)` \
         after a change, so no loss could be seen. Mend that, or call `integrity_only`"
    }

    fn for_flaky(&self) -> &'static str {
        "Make it depend only on the filesystem that it is given"
    }

    fn for_spent(&self) -> &'static str {
        "Make it do the same each time that it is called"
    }
}
