//! Crashes a run that a fault has struck, and reports what the fault is to blame for.

use std::sync::Arc;

use brownout_base::printable;
use brownout_model::{Cause, Change, Durability, Finding, Floor, Focus, OpId, Timeline};

use super::Examination;
use super::campaign::{Attempt, Campaign};
use crate::episode::{Episode, Exhibit, Witness, Wreck};
use crate::outcome::Rejection;
use crate::{Error, Procedure, Remark, Status, findings, some_of};

/// How many states each faulted run hands on to have their recoveries disturbed.
const WRECKS_PER_RUN: usize = 3;

impl Examination<'_> {
    /// Crashes `episode`, which is the run of `attempt`. The floor of a required fault comes first.
    /// The `allowance` then goes to the end of the run, whatever the focus, and to the points from
    /// the fault on. Says whether the floor was covered.
    pub(super) fn crash_faulted(
        &mut self,
        episode: &Arc<Episode>,
        mut focus: Focus,
        allowance: u64,
        campaign: &mut Campaign,
        attempt: &Attempt,
    ) -> Result<bool, Error> {
        let (timeline, explored) = (&episode.timeline, self.checker.tally.explored);
        let mut is_covered = true;
        if attempt.is_required {
            let durability = Durability::new(timeline, self.checker.terms.rules);
            let floor = Floor::after_fault(timeline, &focus);
            let states = floor.states(&durability, &focus, || false);
            let needed = states.keys.len() as u64 - self.count_judged(episode, &states);
            let plan = (&focus, &floor, needed.min(self.budget.limit()));
            self.probe_faulted(episode, plan, campaign, attempt)?;
            is_covered = self.count_judged(episode, &states) == states.keys.len() as u64
                || self.found.contains(&attempt.id());
        }
        let at_end = focus.at_end(timeline);
        if let Some(fault) = timeline.fault() {
            focus.keep_from(fault.after());
        }
        for (focus, share) in [(at_end, allowance.div_ceil(3).max(2)), (focus, allowance)] {
            let left = allowance.saturating_sub(self.checker.tally.explored - explored);
            let states = share.min(left).min(self.budget.share());
            if states == 0 || self.found.contains(&attempt.id()) {
                break;
            }
            self.probe_faulted(episode, (&focus, &Floor::default(), states), campaign, attempt)?;
        }
        Ok(is_covered)
    }

    /// Crashes `episode` within a focus, beginning with a floor, in up to so many new ways.
    fn probe_faulted(
        &mut self,
        episode: &Arc<Episode>,
        (focus, floor, states): (&Focus, &Floor, u64),
        campaign: &mut Campaign,
        attempt: &Attempt,
    ) -> Result<(), Error> {
        let judged = self.checker.tally.judged;
        let diagnosis = self.probe(episode, focus, floor, states, false);
        let is_news = |finding: &&Finding<Rejection>| {
            self.is_the_faults(&episode.timeline, finding) && !self.may_be_known(finding)
        };
        if let Some(finding) = diagnosis.findings.iter().find(is_news)
            && let Some(wreck) = self.confirmed(episode, finding, diagnosis.stopped.is_some())
        {
            let intact = findings::last_intact(&mut self.checker, episode, &wreck.crash);
            let check = findings::of_fault(attempt.id(), &attempt.fault, &wreck, finding, &intact);
            let check = self.account_for_stray_lines(check, &wreck);
            let check = self.allow_for_expectations(check, finding);
            self.report_fault(campaign, check, &Witness::Crash(wreck));
        }
        self.budget.spend(self.checker.tally.judged - judged);
        self.keep_accepted(episode, diagnosis.accepted, WRECKS_PER_RUN);
        self.resume_after(diagnosis.stopped)
    }

    /// Makes `check` could-not-run if the state of `wreck` passes without the lines that the
    /// workload prints only under a fault. Such a line may be a promise or an error message.
    fn account_for_stray_lines(&mut self, check: Remark, wreck: &Wreck) -> Remark {
        let Some(habits) = self.habits.clone() else { return check };
        let stray = habits.lines.stray(&wreck.exhibit.acks);
        if stray.is_empty() {
            return check;
        }
        let lines = some_of(stray.iter().map(|line| format!("\"{}\"", printable(line))));
        let acks = habits.lines.without_stray(&wreck.exhibit.acks);
        let without =
            self.checker.once(&Exhibit { acks, ..wreck.exhibit.clone() }, Procedure::Full);
        if !without.is_ok_and(|judgement| judgement.rejection.is_none()) {
            return check.note("stdout", format!("{lines} is printed only under a fault"));
        }
        let message = format!(
            "under a fault the workload prints {lines}, and the check fails only because it takes \
             that for an acknowledgement. Print errors to stderr, or have the check count only the \
             lines that are promises"
        );
        let notes = check.notes.into_iter().filter(|(label, _)| label != "fix").collect();
        Remark { status: Status::CouldNotRun, message, notes, ..check }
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
}
