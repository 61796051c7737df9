//! Runs the workload again with one fault at a time, and crashes each run.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crate::{Error, Remark, findings};
use brownout_model::{Cause, Change, Fault, Finding, Firing, Focus, Mode, OpId, Timeline, Tree};

use super::Examination;
use super::campaign::{Attempt, Campaign, batch_size, unless_runaway};
use super::planner::{Stability, plan};
use crate::checking::hang_limit;
use crate::episode::{Episode, Witness};
use crate::outcome::Rejection;
use crate::standard::{changed, files_of};
use crate::terms::DEFAULT_WORKLOAD_LIMIT;
use crate::worker::{Performance, Worker};

/// How many states each faulted run hands on to have their recoveries disturbed.
pub(super) const WRECKS_PER_RUN: usize = 3;

/// Runs the workload with `fault`, and again with longer if it hangs. One that runs away leaves no recording.
pub fn perform(
    worker: &mut dyn Worker,
    start: &Tree,
    fault: &Fault,
    limit: Duration,
) -> Result<Result<Performance, Rejection>, Error> {
    let mut once = |limit: Duration| {
        unless_runaway("workload", worker.rerun(start, Mode::Inject(fault.clone()), limit))
    };
    match once(limit)? {
        Ok(done) if done.failure.as_ref().is_some_and(Rejection::is_hang) => {
            once(limit.saturating_mul(2))
        }
        done => Ok(done),
    }
}

/// What the workload does with no fault.
struct Habits {
    /// When a run has hung.
    limit: Duration,
    /// The shapes of those files that brownout itself judges and that come out differently each time.
    varying: BTreeSet<String>,
    /// Whether it leaves processes that have to be killed.
    lingers: bool,
}

impl Examination<'_> {
    pub(super) fn workload_faults(&mut self, base: &Arc<Episode>) -> Result<(), Error> {
        self.begin_stage();
        self.checker.announce("injecting faults");
        let (mut campaign, habits) = self.survey(base)?;
        let (start, size) =
            (&base.timeline.trace().start, batch_size(Some(base.timeline.end().index())));
        while self.can_go_on() {
            let batch = campaign.next_batch(size.min(self.purse.left() as usize), &self.found);
            if batch.is_empty() {
                break;
            }
            let runs = self.checker.in_time(&batch, |worker, attempt| {
                perform(worker, start, &attempt.fault, habits.limit)
            })?;
            for (attempt, run) in batch.iter().zip(runs) {
                if self.purse.left() == 0 {
                    break;
                }
                let judged = self.checker.tally.judged;
                self.assess(base, &mut campaign, attempt, run, &habits)?;
                self.purse.spend((self.checker.tally.judged - judged).max(1));
            }
        }
        self.report_campaign(&campaign, "inject/workload", "the workload");
        Ok(())
    }

    fn survey(&mut self, base: &Episode) -> Result<(Campaign, Habits), Error> {
        let (start, most) = (
            &base.timeline.trace().start,
            self.plan.workload_timeout.unwrap_or(DEFAULT_WORKLOAD_LIMIT),
        );
        let (mut runs, mut lingers) = (Vec::new(), false);
        for Performance { recording, failure, elapsed, lingered } in self.checker.share_out(
            &[(); 2],
            || false,
            |worker, ()| worker.rerun(start, Mode::Survey, most),
        )? {
            if let Some(failure) = failure {
                let remedy = "This was when it ran again with no fault, from the same data. Make it depend on nothing that its first run changes or uses up.";
                return Err(failure.into_error(remedy));
            }
            lingers |= lingered;
            runs.push((Timeline::new(recording.trace)?, recording.sightings, elapsed));
        }
        let ((timeline, sightings, _), (_, again, _)) = (&runs[0], &runs[runs.len() - 1]);
        if !timeline.ops().any(|op| timeline.changes_tree(op)) {
            return Err(Error::Unrepeatable(format!(
                "run again, the workload changed nothing. {}",
                self.checker.terms.wording.for_spent()
            )));
        }
        let standard = &base.standard;
        let result = |timeline: &Timeline| {
            files_of(&timeline.tree_at(timeline.end()), |path| {
                standard.concerns(path) && !standard.casting.is_expendable(path)
            })
        };
        let judged = runs.iter().filter(|_| !standard.is_empty());
        let varying: BTreeSet<String> = judged
            .flat_map(|(timeline, ..)| changed(&result(timeline), &result(&base.timeline)))
            .collect();
        if !varying.is_empty() && !self.checker.terms.has_check {
            let cause = "the workload writes other bytes each time, so the built-in rule cannot tell damage from them. Give a --check";
            return Err(Error::Unrepeatable(cause.to_owned()));
        }
        let planned = plan(
            sightings,
            &Stability::new(start, sightings, again),
            &self.plan.exploring.inject,
            self.aim.calls(timeline, true),
            self.purse.bounty(),
        );
        let sites = planned.iter().map(|planned| planned.site).collect();
        let attempts = planned.into_iter().map(|planned| Attempt {
            fault: planned.fault,
            site: planned.site,
            leads: planned.rank == 0,
            wreck: None,
        });
        let slowest = runs.iter().map(|(.., elapsed)| *elapsed).max().unwrap_or_default();
        let limit = self.plan.workload_timeout.unwrap_or(hang_limit(slowest).min(most));
        Ok((
            Campaign::new(attempts.collect(), sites, &self.checker.tally),
            Habits { limit, varying, lingers },
        ))
    }

    fn assess(
        &mut self,
        base: &Episode,
        campaign: &mut Campaign,
        attempt: &Attempt,
        run: Result<Performance, Rejection>,
        habits: &Habits,
    ) -> Result<(), Error> {
        let fault = &attempt.fault;
        let (firing, failure) = match &run {
            Ok(done) => (done.recording.firing, done.failure.clone()),
            Err(runaway) => (Some(Firing { recurs: false }), Some(runaway.clone())),
        };
        let hang = failure.clone().filter(|failure| run.is_err() || failure.is_hang());
        if !self.take_in(campaign, attempt, firing, failure.is_some() && hang.is_none()) {
            return Ok(());
        }
        let (Ok(Performance { recording, lingered, .. }), None) = (run, &hang) else {
            hang.inspect(|hang| {
                self.report_fault(
                    campaign,
                    findings::of_hang(attempt.id(), fault, hang, &self.setting("workload-timeout")),
                    &Witness::Hang(fault.clone()),
                )
            });
            return Ok(());
        };
        // A server may refuse to stop until its data is safe, so this is only a warning.
        let id = format!("{}/left-running", attempt.id());
        if lingered && !habits.lingers && self.found.insert(id.clone()) {
            self.checker.aside(|| self.voice.remark(findings::of_lingering(id, fault)));
        }
        let timeline = Arc::new(Timeline::new(recording.trace)?);
        let standard = Arc::new(base.standard.for_rerun(&timeline, &habits.varying));
        let (focus, allowance) =
            (self.aim.workload(&timeline), campaign.allowance(attempt, self.purse.left()));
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
        self.fired.extend(firing.map(|_| attempt.fault.kind));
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

    /// What fails with no fault is not the fault's doing. But if the user has excused that, it must
    /// not excuse the loss of what a failed sync dropped.
    fn is_the_faults(&self, timeline: &Timeline, finding: &Finding<Rejection>) -> bool {
        let is_known = self.found.contains(&finding.id)
            || self.found.contains(&findings::later_id(&finding.id, false));
        let was_dropped = |lost: OpId| {
            let mut later = (lost.0..finding.crash.point.0).map(OpId);
            later.any(|op| {
                matches!(timeline.change(op), Change::FailedSync { .. })
                    && timeline.path(op) == timeline.path(lost)
            })
        };
        !is_known
            || (!self.voice.0.has_failed()
                && matches!(finding.cause, Cause::NotDurable { loss, .. } if was_dropped(loss.op)))
    }

    /// Crashes `episode`, which is the run of `attempt`: at its end, whatever the focus, and then from the fault on.
    pub(super) fn crash_faulted(
        &mut self,
        episode: &Arc<Episode>,
        mut focus: Focus,
        allowance: u64,
        campaign: &mut Campaign,
        attempt: &Attempt,
    ) -> Result<(), Error> {
        let (timeline, explored) = (&episode.timeline, self.checker.tally.explored);
        let at_end = focus.at_end(timeline);
        timeline.fault().inspect(|fault| focus.keep_from(fault.after()));
        for (focus, share) in [(at_end, allowance.div_ceil(3).max(2)), (focus, allowance)] {
            let states =
                share.min(allowance.saturating_sub(self.checker.tally.explored - explored));
            if states == 0 || self.found.contains(&attempt.id()) {
                break;
            }
            let mut diagnosis = self.probe(episode, focus, states, false)?;
            if let Some(finding) =
                diagnosis.findings.iter().find(|finding| self.is_the_faults(timeline, finding))
                && let Some(wreck) =
                    self.confirmed(episode, finding, diagnosis.stopped.is_some())?
            {
                let intact = if diagnosis.stopped.is_some() {
                    String::new()
                } else {
                    findings::last_intact(&mut self.checker, episode, &wreck.crash)?
                };
                let check =
                    findings::of_fault(attempt.id(), &attempt.fault, &wreck, finding, &intact);
                self.report_fault(campaign, check, &Witness::Crash(wreck));
            }
            self.salvage(episode, &mut diagnosis, WRECKS_PER_RUN);
            diagnosis.stopped.map_or(Ok(()), Err)?;
        }
        Ok(())
    }
}
