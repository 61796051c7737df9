//! Runs the workload again with one fault at a time, and crashes each run.

use std::sync::Arc;
use std::time::Duration;

use brownout_model::{Focus, Timeline, Tree};
use brownout_record::{Fault, Mode};

use super::Examination;
use super::campaign::{Attempt, Campaign, unless_runaway};
use super::planner::{Stability, plan};
use crate::checking::hang_limit;
use crate::episode::{Episode, Witness};
use crate::outcome::Rejection;
use crate::standard::files_of;
use crate::worker::{Performance, Worker};
use crate::{Error, findings};

/// Runs are made in batches of up to this many, or of this many operations. Neither depends on the
/// number of cores, so no result does.
const BATCH: [usize; 2] = [32, 100_000];
/// How many states each faulted run hands on to have their recoveries disturbed.
pub(super) const WRECKS_PER_RUN: usize = 3;

/// Runs the workload with `fault`. If it hangs, and does so again when given longer, that is all that is said.
pub(crate) fn perform(
    worker: &mut Worker<'_>,
    start: &Tree,
    fault: &Fault,
    limit: Duration,
) -> Result<Result<Performance, Rejection>, Error> {
    let mut once = |limit: Duration| {
        let performance =
            unless_runaway("workload", worker.rerun(start, Mode::Inject(fault.clone()), limit))?;
        Ok::<_, Error>(
            performance.and_then(|done| {
                done.failure.clone().filter(Rejection::is_hang).map_or(Ok(done), Err)
            }),
        )
    };
    once(limit)?.map_or_else(|_| once(limit.saturating_mul(2)), |done| Ok(Ok(done)))
}

/// What two runs with no fault have shown.
struct Survey {
    campaign: Campaign,
    /// When a run has hung.
    limit: Duration,
    /// Whether the files that brownout itself judges come out differently each time.
    varies: bool,
}

impl Examination<'_> {
    pub(super) fn workload_faults(&mut self, base: &Arc<Episode>) -> Result<(), Error> {
        self.begin_stage();
        self.checker.announce("injecting faults");
        let Survey { mut campaign, limit, varies } = self.survey(base)?;
        let (start, size) = (
            &base.timeline.trace().start,
            (BATCH[1] / base.timeline.end().index().max(1)).clamp(1, BATCH[0]),
        );
        while self.can_go_on() {
            let batch = campaign.next_batch(size.min(self.purse.left() as usize), &self.found);
            if batch.is_empty() {
                break;
            }
            let runs = self
                .checker
                .in_time(&batch, |worker, attempt| perform(worker, start, &attempt.fault, limit))?;
            for (attempt, run) in batch.iter().zip(runs) {
                if self.purse.left() == 0 {
                    break;
                }
                let judged = self.checker.tally.judged;
                self.assess(base, &mut campaign, attempt, run, varies)?;
                self.purse.spend((self.checker.tally.judged - judged).max(1));
            }
        }
        self.report_campaign(&campaign, "inject/workload", "the workload");
        Ok(())
    }

    fn survey(&mut self, base: &Episode) -> Result<Survey, Error> {
        let (start, most) = (&base.timeline.trace().start, self.plan.workload_limit);
        let mut runs = Vec::new();
        for Performance { recording, failure, elapsed, .. } in self.checker.share_out(
            &[(); 2],
            || false,
            |worker, ()| worker.rerun(start, Mode::Survey, most),
        )? {
            if let Some(Rejection { step, ending: Some(ending), said }) = failure {
                let remedy = "This was when it ran again with no fault, from the same data. Make it depend on nothing that its first run changes or uses up.";
                return Err(Error::Step { step, ending, remedy: remedy.to_owned(), output: said });
            }
            runs.push((Timeline::new(recording.trace)?, recording.sightings, elapsed));
        }
        let ((timeline, sightings, _), (_, again, _)) = (&runs[0], &runs[runs.len() - 1]);
        if !timeline.ops().any(|op| timeline.changes_tree(op)) {
            return Err(Error::Unrepeatable("run again, the workload changed nothing. If it reads stdin, record it with --inject".to_owned()));
        }
        let standard = &base.standard;
        let result = |timeline: &Timeline| {
            files_of(&timeline.tree_at(timeline.end()), |path| {
                standard.concerns(path) && !standard.casting.is_expendable(path)
            })
        };
        let varies = !standard.is_empty()
            && runs.iter().any(|(timeline, ..)| result(timeline) != result(&base.timeline));
        if varies && self.checker.scenario.steps.check.is_none() {
            let cause = "the workload writes other bytes each time, so the built-in rule cannot tell damage from them. Give a --check";
            return Err(Error::Unrepeatable(cause.to_owned()));
        }
        let planned = plan(
            sightings,
            &Stability::new(start, sightings, again),
            &self.plan.exploring.inject,
            self.aim.calls(timeline, true),
        );
        let sites = planned.iter().map(|planned| planned.site).collect();
        let attempts = planned.into_iter().map(|planned| Attempt {
            fault: planned.fault,
            site: planned.site,
            leads: planned.rank == 0,
            wreck: None,
        });
        let slowest = runs.iter().map(|(.., elapsed)| *elapsed).max().unwrap_or_default();
        Ok(Survey {
            campaign: Campaign::new(attempts.collect(), sites, &self.checker.tally),
            limit: hang_limit(slowest).min(most),
            varies,
        })
    }

    fn assess(
        &mut self,
        base: &Episode,
        campaign: &mut Campaign,
        attempt: &Attempt,
        run: Result<Performance, Rejection>,
        varies: bool,
    ) -> Result<(), Error> {
        let fault = &attempt.fault;
        let Performance { recording, failure, .. } = match run {
            Ok(performance) => performance,
            Err(hang) => {
                self.take_in(
                    campaign,
                    attempt,
                    Some(brownout_record::Firing { recurs: false }),
                    false,
                );
                self.report_fault(
                    campaign,
                    findings::of_hang(attempt.id(), fault, &hang),
                    &Witness::Hang(fault.clone()),
                );
                return Ok(());
            }
        };
        if !self.take_in(campaign, attempt, recording.firing, failure.is_some()) {
            return Ok(());
        }
        let timeline = Arc::new(Timeline::new(recording.trace)?);
        let standard = if varies {
            Arc::new(base.standard.for_rerun(&timeline))
        } else {
            Arc::clone(&base.standard)
        };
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
        firing: Option<brownout_record::Firing>,
        reported: bool,
    ) -> bool {
        self.fired.extend(firing.map(|_| attempt.fault.kind));
        campaign.note(attempt, firing, reported)
    }

    /// Reports `check` unless a fault like it has been.
    pub(super) fn report_fault(
        &mut self,
        campaign: &mut Campaign,
        check: brownout_core::Check,
        witness: &Witness,
    ) {
        if !self.found.contains(&check.id) {
            campaign.note_finding();
            self.report(check, witness);
        }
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
        let mut at_end = Focus::default();
        at_end.keep_from(timeline.end());
        timeline.fault().inspect(|fault| focus.keep_from(fault.after()));
        for (focus, share) in [(at_end, allowance.div_ceil(3).max(2)), (focus, allowance)] {
            let states =
                share.min(allowance.saturating_sub(self.checker.tally.explored - explored));
            if states == 0 || self.found.contains(&attempt.id()) {
                break;
            }
            let mut diagnosis = self.probe(episode, focus, states, false)?;
            // What fails with no fault is not the fault's doing.
            let is_new = |id: &str| {
                !self.found.contains(id) && !self.found.contains(&findings::later_id(id, false))
            };
            if let Some(finding) = diagnosis.findings.iter().find(|finding| is_new(&finding.id))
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
