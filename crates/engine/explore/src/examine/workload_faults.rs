//! Runs the workload again with one fault at a time, and crashes each run.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_base::printable;
use brownout_model::{Fault, Firing, Mode, Sighting, Timeline, Tree};

use super::Examination;
use super::campaign::{Attempt, Campaign, batch_size, unless_runaway};
use super::planner::{Stability, plan};
use super::stray_acks::UsualLines;
use crate::checking::{hang_limit, has_passed};
use crate::episode::{Episode, Witness};
use crate::outcome::Rejection;
use crate::standard::{changed, files_of};
use crate::terms::DEFAULT_WORKLOAD_LIMIT;
use crate::worker::{Performance, Worker};
use crate::{Error, Remark, findings, some_of};

/// The most distinct lines that are remembered for the note on stray acknowledgements.
const MAX_STRAY_LINES: usize = 100;
/// What this stage's part of the floor counts.
const UNIT: &str = "faults in the workload";
/// A required fault costs at most the states of [`Floor::after_fault`], and at least one.
pub(super) const MAX_STATES_PER_FAULT: u64 = 6;

/// Runs the workload with `fault`, and again with longer if it hangs and the time has not come to
/// its `end`. One that runs away leaves no recording.
pub fn perform(
    worker: &mut dyn Worker,
    start: &Tree,
    fault: &Fault,
    limit: Duration,
    end: Option<Instant>,
) -> Result<Result<Performance, Rejection>, Error> {
    let mut once = |limit: Duration| {
        unless_runaway("workload", worker.rerun(start, Mode::Inject(fault.clone()), limit))
    };
    match once(limit)? {
        Ok(done) if done.failure.as_ref().is_some_and(Rejection::is_hang) => {
            if has_passed(end) {
                Err(Error::OutOfTime)
            } else {
                once(limit.saturating_mul(2))
            }
        }
        done => Ok(done),
    }
}

/// What the workload does with no fault.
pub(super) struct Habits {
    /// When a run has hung.
    limit: Duration,
    /// The shapes of those files that brownout itself judges and that come out differently each time.
    varying: BTreeSet<String>,
    /// Whether it leaves processes that have to be killed.
    lingers: bool,
    pub(super) lines: UsualLines,
    /// Two runs, each with the calls that a fault could strike.
    runs: Vec<(Timeline, Vec<Sighting>)>,
}

impl Examination<'_> {
    pub(super) fn workload_faults(&mut self, base: &Arc<Episode>) -> Result<(), Error> {
        const ID: &str = "inject/workload";
        self.begin_stage();
        self.checker.announce("injecting faults");
        let known = self.campaigns.remove(ID);
        let is_first_pass = known.is_none();
        let mut campaign = known.unwrap_or_else(|| Campaign::new(UNIT.to_owned()));
        if is_first_pass {
            self.habits = self.survey(base)?.map(Rc::new);
        }
        let required = match self.habits.clone() {
            Some(habits) => self.plan_workload_faults(base, &habits, &mut campaign, is_first_pass),
            // The time ended before the faults were known. There is at least one.
            None => u64::from(is_first_pass),
        };
        self.floors.part(UNIT, Some(MAX_STATES_PER_FAULT)).required += required;
        if let Some(habits) = self.habits.clone() {
            let (start, end) = (&base.timeline.trace().start, self.checker.end);
            let size = batch_size(Some(base.timeline.end().index()));
            self.run_campaign(
                &mut campaign,
                |_| size,
                |this, campaign, batch| {
                    let limit = habits.limit;
                    let runs = this.checker.in_time(batch, |worker, attempt| {
                        perform(worker, start, &attempt.fault, limit, end)
                    })?;
                    for (attempt, run) in batch.iter().zip(runs) {
                        if !this.has_room_for(attempt) {
                            break;
                        }
                        let spent = this.budget.spent;
                        let is_tried = this.assess(base, campaign, attempt, run, &habits)?;
                        this.budget.spend(u64::from(this.budget.spent == spent));
                        if is_tried {
                            campaign.note_covered(attempt);
                        }
                    }
                    Ok(())
                },
            )?;
        }
        if !self.budget.is_floor_only {
            self.report_campaign(&campaign, ID, "the workload");
            self.report_stray_lines();
        }
        self.campaigns.insert(ID.to_owned(), campaign);
        Ok(())
    }

    /// Fills `campaign` with the faults for this pass, and returns how many of them are required.
    /// A second pass repeats the faults of the floor, to crash their runs in more ways.
    fn plan_workload_faults(
        &self,
        base: &Episode,
        habits: &Habits,
        campaign: &mut Campaign,
        is_first_pass: bool,
    ) -> u64 {
        let ((timeline, sightings), (_, again)) = (&habits.runs[0], &habits.runs[1]);
        let planned = plan(
            sightings,
            &Stability::new(&base.timeline.trace().start, sightings, again),
            &self.plan.exploring.inject,
            self.aim.calls(timeline, true),
            self.budget.surplus(),
        );
        let sites: Vec<u64> = planned.iter().map(|planned| planned.site).collect();
        let attempts: Vec<Attempt> = (planned.into_iter())
            .map(|planned| Attempt {
                fault: planned.fault,
                site: planned.site,
                leads: planned.rank == 0,
                is_required: planned.is_required && is_first_pass,
                wreck: None,
            })
            .collect();
        let required = attempts.iter().filter(|attempt| attempt.is_required).count();
        campaign.refill(attempts, sites);
        required as u64
    }

    fn report_stray_lines(&self) {
        if !self.stray_lines.is_empty() {
            let text = format!(
                "under a fault the workload printed {}, which it never prints otherwise. The check \
                 gets all of stdout as acknowledgements, so print errors to stderr",
                some_of(&self.stray_lines)
            );
            self.voice.note("stdout", text);
        }
    }

    /// Runs the workload twice with no fault. It gives nothing if the time ends first.
    fn survey(&mut self, base: &Episode) -> Result<Option<Habits>, Error> {
        let (start, most) = (
            &base.timeline.trace().start,
            self.plan.workload_timeout.unwrap_or(DEFAULT_WORKLOAD_LIMIT),
        );
        let (mut runs, mut lingers) = (Vec::new(), false);
        let mut slowest = Duration::ZERO;
        let surveys = self.checker.share_out(
            &[(); 2],
            || false,
            |worker, ()| worker.rerun(start, Mode::Survey, most),
        );
        for Performance { recording, failure, elapsed, lingered } in surveys.into_prefix()? {
            if let Some(failure) = failure {
                let remedy = "This was when it ran again with no fault, from the same data. Make it depend on nothing that its first run changes or uses up.";
                return Err(failure.into_error(remedy));
            }
            lingers |= lingered;
            slowest = slowest.max(elapsed);
            runs.push((Timeline::new(recording.trace)?, recording.sightings));
        }
        let [(timeline, _), _] = &runs[..] else { return Ok(None) };
        if !timeline.ops().any(|op| timeline.changes_tree(op)) {
            return Err(Error::Unrepeatable(format!(
                "run again, the workload changed nothing. {}",
                self.checker.terms.wording.for_spent()
            )));
        }
        let standard = &base.standard;
        let result = |timeline: &Timeline| {
            files_of(&timeline.tree_at(timeline.end()), |path| {
                (standard.rule.is_some() || standard.concerns(path))
                    && !standard.casting.is_expendable(path)
            })
        };
        let judged = runs.iter().filter(|_| standard.has_roles() || standard.rule.is_some());
        let varying: BTreeSet<String> = judged
            .flat_map(|(timeline, ..)| changed(&result(timeline), &result(&base.timeline)))
            .collect();
        if !varying.is_empty() && !self.checker.terms.has_check {
            let cause = "the workload writes other bytes each time, so the built-in rule cannot tell damage from them. Give a --check";
            return Err(Error::Unrepeatable(cause.to_owned()));
        }
        let limit = self.plan.workload_timeout.unwrap_or(hang_limit(slowest).min(most));
        let timelines = runs.iter().map(|(timeline, _)| timeline).chain([&*base.timeline]);
        let lines = UsualLines::new(timelines.map(|timeline| &timeline.trace().acks));
        Ok(Some(Habits { limit, varying, lingers, lines, runs }))
    }

    /// Judges the `run` that `attempt` gave. Says whether that covered the floor of the run.
    fn assess(
        &mut self,
        base: &Episode,
        campaign: &mut Campaign,
        attempt: &Attempt,
        run: Result<Performance, Rejection>,
        habits: &Habits,
    ) -> Result<bool, Error> {
        let fault = &attempt.fault;
        let (firing, failure) = match &run {
            Ok(done) => (done.recording.firing, done.failure.clone()),
            Err(runaway) => (Some(Firing { recurs: false }), Some(runaway.clone())),
        };
        let hang = failure.clone().filter(|failure| run.is_err() || failure.is_hang());
        if !self.take_in(campaign, attempt, firing, failure.is_some() && hang.is_none()) {
            return Ok(true);
        }
        let (Ok(Performance { recording, lingered, .. }), None) = (run, &hang) else {
            hang.inspect(|hang| {
                self.report_fault(
                    campaign,
                    findings::of_hang(attempt.id(), fault, hang, &self.setting("workload-timeout")),
                    &Witness::Hang(fault.clone()),
                )
            });
            return Ok(true);
        };
        // A server may refuse to stop until its data is safe, so this is only a warning.
        let id = format!("{}/left-running", attempt.id());
        if lingered && !habits.lingers && self.found.insert(id.clone()) {
            self.checker.aside(|| self.voice.remark(findings::of_lingering(id, fault)));
        }
        let timeline = Arc::new(Timeline::new(recording.trace)?);
        for line in habits.lines.stray(&timeline.trace().acks) {
            if self.stray_lines.len() < MAX_STRAY_LINES {
                self.stray_lines.insert(format!("\"{}\"", printable(line)));
            }
        }
        let standard = Arc::new(base.standard.for_rerun(&timeline, &habits.varying));
        let (focus, allowance) =
            (self.aim.workload(&timeline), campaign.allowance(attempt, self.budget.share()));
        self.crash_faulted(
            &Arc::new(Episode::workload(timeline, Some(fault.clone()), standard)),
            focus,
            allowance,
            campaign,
            attempt,
        )
    }

    /// As [`Campaign::note`].
    pub(super) fn take_in(
        &mut self,
        campaign: &mut Campaign,
        attempt: &Attempt,
        firing: Option<Firing>,
        reported: bool,
    ) -> bool {
        if firing.is_some() { &mut self.fired } else { &mut self.unfired }
            .insert(attempt.fault.kind);
        campaign.note(attempt, firing, reported)
    }

    /// Reports `check` unless a fault like it has been.
    pub(super) fn report_fault(
        &mut self,
        campaign: &mut Campaign,
        check: Remark,
        witness: &Witness,
    ) {
        if !self.found.contains(&check.id) {
            campaign.note_finding();
            self.report(check, witness);
        }
    }
}
