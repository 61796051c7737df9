//! Explores a trace with the user's check, and says what was covered.

use std::num::NonZeroUsize;

use std::time::{Duration, Instant};

use brownout_core::{Check, Run, Status};
use brownout_model::{Budget, Coverage, Diagnosis, Durability, Rules, Timeline, diagnose};

use crate::checking::{Checker, Rejection};
use crate::command::Steps;
use crate::site::Site;
use crate::{Error, controls, findings, rule};

/// Reports to a run, with a prefix on every id.
#[derive(Clone, Copy)]
pub(crate) struct Voice<'a> {
    pub(crate) run: &'a Run,
    pub(crate) prefix: &'a str,
}

impl Voice<'_> {
    pub(crate) fn check(self, check: Check) {
        self.run.check(Check { id: format!("{}/{}", self.prefix, check.id), ..check });
    }

    pub(crate) fn count(self, name: &str, value: u64) {
        self.run.count(name, value);
    }
}

/// All that decides an exploration, besides the trace.
#[derive(Clone, Copy)]
pub(crate) struct Plan<'a> {
    pub(crate) steps: &'a Steps,
    pub(crate) rules: Rules,
    pub(crate) budget: Budget,
    pub(crate) jobs: NonZeroUsize,
    pub(crate) timeout: Option<Duration>,
}

/// Runs the controls and the exploration. Findings are returned, for the caller to report once
/// they can be replayed. There is no list if the check could not be trusted.
pub(crate) fn examine(
    site: &Site,
    timeline: &Timeline,
    plan: Plan<'_>,
    voice: Voice<'_>,
) -> Result<Option<Vec<Check>>, Error> {
    voice.count("operations_count", u64::from(timeline.end().0));
    if plan.steps.check.is_none() {
        let caveat = "there is no --check, so a built-in rule requires each file to be one whole version. It knows nothing of journals \
                      or of what was promised: write a check before you rely on the verdict";
        voice.run.note("heuristic", caveat);
    }
    let mut checker = Checker::new(site, timeline, plan.steps, plan.jobs, plan.timeout, voice.run)?;
    if !controls::hold(timeline, &mut checker, voice)? {
        return Ok(None);
    }
    let durability = Durability::new(timeline, plan.rules);
    let started = Instant::now();
    let mut diagnosis = diagnose(timeline, plan.rules, plan.budget, &mut checker)?;
    voice.count("enumeration_ns", started.elapsed().saturating_sub(checker.busy).as_nanos() as u64);
    voice.count("checking_ns", checker.busy.as_nanos() as u64);
    let mut confirmed = Vec::new();
    for finding in std::mem::take(&mut diagnosis.findings) {
        if diagnosis.stopped.is_some()
            || checker.confirms(&durability.state(&finding.crash), &finding.rejection)?
        {
            confirmed.push(finding);
        }
    }
    diagnosis.findings = confirmed;
    checker.rest();

    report_coverage(&diagnosis, plan.rules, voice);
    voice.count("states_judged_count", checker.judged);
    if let Some(example) = checker.flakes.first() {
        let message = format!(
            "the {} is flaky: it failed and then passed on the same state, for {} of them. Make it depend only on the data directory \
             and $BROWNOUT_ACKS; if copies of it disturb each other, use --jobs 1",
            example.step,
            checker.flakes.len()
        );
        voice.check(example.annotate(Check::new("flaky", Status::CouldNotRun, message)));
    } else if diagnosis.rejected == 0 {
        voice.check(Check::new(
            "states",
            Status::Pass,
            format!("all {} states pass", diagnosis.coverage.states),
        ));
    }
    if let Some(error) = &diagnosis.stopped {
        voice.check(Check::new(
            "states",
            Status::CouldNotRun,
            format!("the failures were not all explained: {error}"),
        ));
    } else if diagnosis.cut_short
        || (diagnosis.rejected > 0 && diagnosis.findings.is_empty() && checker.flakes.is_empty())
    {
        let message = "the exploration stopped early, because the failures found were slow or large. Mend them and run again";
        voice.check(Check::new("states", Status::CouldNotRun, message));
    }
    if plan.steps.check.is_none() {
        let lines = rule::not_durable_at_exit(&durability);
        voice.check(match lines.is_empty() {
            true => Check::new(
                "durable-at-exit",
                Status::Pass,
                "every change is durable when the workload exits",
            ),
            false => Check::new(
                "durable-at-exit",
                Status::Warn,
                "a crash after the workload has exited can still undo some of its changes",
            )
            .note("not durable", lines.join("\n")),
        });
    }
    Ok(Some(findings::describe(timeline, &diagnosis)))
}

fn report_coverage(diagnosis: &Diagnosis<Rejection, Error>, rules: Rules, voice: Voice<'_>) {
    let Coverage { states, sampled, points, points_visited, points_exhausted, patterns_complete } =
        diagnosis.coverage;
    let how = if diagnosis.cut_short {
        "before it stopped".to_owned()
    } else if diagnosis.coverage.is_exhaustive() {
        format!("exhaustive: every state that the model allows, at all {points} crash points")
    } else if patterns_complete {
        format!(
            "sampled: every simple loss at all {points} crash points, then {sampled} random states. \
             The states of {points_exhausted} points were exhausted"
        )
    } else {
        format!(
            "sampled: some simple losses at {points_visited} of {points} crash points, distinct call sites before repeats. \
             Raise --max-states for more"
        )
    };
    voice.run.note("explored", format!("{states} distinct states under {}, {how}", rules.model));
    for (name, value) in [
        ("states_checked_count", states),
        ("states_rejected_count", diagnosis.rejected),
        ("states_random_count", sampled),
        ("crash_points_count", points),
        ("crash_points_visited_count", points_visited),
        ("crash_points_exhausted_count", points_exhausted),
    ] {
        voice.count(name, value);
    }
}
