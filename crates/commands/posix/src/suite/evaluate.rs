//! Evaluates each attempt at a case: confirms its defects, diagnoses them, and stores the result.

use std::collections::BTreeSet;

use brownout_base::{Check, Status};

use super::causes::DefectSignature;
use super::confirmation::{failure_check, is_side_effect};
use super::plan::PlannedCase;
use super::stored::{StoredCaseDetail, StoredCaseLine, StoredCaseResult};
use super::workers::CaseAttempt;
use super::{CONTROL_INDEX, SuiteRunner, messages};
use crate::Error;
use crate::cases::CasePhase;
use crate::defect::CaseDefect;
use crate::feature::Feature;
use crate::session::CaseStop;

const INTERMITTENT: &str = "a failure that does not recur when the case runs alone";

/// A check whose message is also its cause, so that the terminal shows each message only once.
fn check_with_cause(entry: &PlannedCase, status: Status, message: &str) -> Check {
    Check::new(&entry.id, status, message).note(Check::CAUSE_LABEL, message)
}

/// Whether the `attempt` of a probe has a defect that makes its feature unusable.
fn has_failed_probe(attempt: &CaseAttempt) -> bool {
    attempt.result.defects.iter().any(|defect| {
        let is_own = defect.last_step().is_some_and(|step| !step.is_observation);
        is_own && matches!(defect.mismatch.field.as_str(), "result" | "precondition")
    })
}

impl SuiteRunner<'_> {
    pub(super) fn report(
        &mut self,
        entry: &PlannedCase,
        mut attempt: CaseAttempt,
    ) -> Result<(), Error> {
        let (calls, is_rechecked) = (attempt.result.calls, attempt.is_rechecked);
        let mut is_wanted = entry.is_selected;
        if let CasePhase::Probe(feature) = entry.phase {
            self.record_probe(feature, entry, &attempt);
            // The random sequences would silently leave out a feature whose probe failed.
            is_wanted |= self.options.random.is_some() && has_failed_probe(&attempt);
        }
        let has_breakdown = attempt.breakdown_time().is_some();
        let is_ours = entry.index == CONTROL_INDEX || self.shard.owns(entry.index);
        let detail = if has_breakdown || (is_wanted && is_ours) {
            self.confirm_alone(entry, &mut attempt)?;
            self.evaluate(entry, &mut attempt)?
        } else {
            StoredCaseDetail { is_silent: true, ..StoredCaseDetail::default() }
        };
        let mut stored = StoredCaseResult::new(calls, is_rechecked, &attempt.result.features_used);
        if detail.is_silent || detail.stop.is_some() || !detail.signatures.is_empty() {
            let kept = attempt.result.kept_dir.as_ref().filter(|_| self.options.location.keep);
            let extra_notes = vec![
                ("kept".to_owned(), kept.map(|dir| dir.display().to_string()).unwrap_or_default()),
                ("run again".to_owned(), messages::rerun_command(self.options, entry)),
            ];
            stored.detail = Some(Box::new(StoredCaseDetail { extra_notes, ..detail }));
        }
        if !is_ours && !has_breakdown {
            return Ok(());
        }
        if entry.index != CONTROL_INDEX {
            let line = if is_ours { StoredCaseLine::Case } else { StoredCaseLine::Breakdown };
            self.run.save_result(&line(entry.index, &stored));
        }
        self.reporter.add_result(entry, stored)
    }

    /// Marks `feature` as absent if its probe was rejected, failed or could not run. Cases that
    /// need it are then blocked.
    fn record_probe(&mut self, feature: Feature, probe: &PlannedCase, attempt: &CaseAttempt) {
        let unreported = match &attempt.result.stop {
            Some(CaseStop::MissingFeature(other)) => self.unreported_probes.get(other).cloned(),
            _ if probe.is_selected || self.options.random.is_some() => None,
            _ => (has_failed_probe(attempt) && attempt.breakdown_time().is_none())
                .then(|| probe.id.clone()),
        };
        self.unreported_probes.extend(unreported.map(|id| (feature, id)));
        let reason = match &attempt.result.stop {
            Some(CaseStop::Unsupported(_, reason)) => reason.clone(),
            Some(CaseStop::MissingFeature(other)) if *other != feature => {
                format!("it needs {}", other.name())
            }
            Some(CaseStop::KernelCrashed) => format!("the kernel crashed during {}", probe.id),
            _ if attempt.breakdown_time().is_some() || has_failed_probe(attempt) => {
                format!("{} failed", probe.id)
            }
            _ => return,
        };
        self.fs.env.features.absent.entry(feature).or_insert(reason);
    }

    /// Reruns a case alone if it found a new kind of defect in a parallel batch, because another
    /// case may have caused the defect.
    fn confirm_alone(
        &mut self,
        entry: &PlannedCase,
        attempt: &mut CaseAttempt,
    ) -> Result<(), Error> {
        let invoker = self.fs.env.invoker.clone();
        let is_new = |defect: &&CaseDefect| {
            !defect.is_after_remount() && !self.reporter.causes.knows(defect, &invoker)
        };
        let new: Vec<&CaseDefect> = attempt.result.defects.iter().filter(is_new).collect();
        if new.is_empty()
            || !attempt.ran_in_parallel
            || attempt.breakdown_time().is_some()
            || self.stop_reason.is_some()
        {
            return Ok(());
        }
        let again = self.rerun_alone(entry)?;
        let Some(unconfirmed) = new.into_iter().find(|defect| {
            !again.result.defects.iter().any(|found| found.is_similar(defect, &invoker))
        }) else {
            return Ok(());
        };
        if again.breakdown_time().is_some() {
            *attempt = again;
        } else if again.result.defects.iter().any(|defect| !defect.is_in_setup) {
            // The first defect did occur, so report it together with the defects of the second run.
            let unconfirmed = unconfirmed.clone();
            *attempt = again;
            attempt.result.defects.push(unconfirmed);
        } else {
            (attempt.result.defects, attempt.is_intermittent) = (vec![unconfirmed.clone()], true);
        }
        Ok(())
    }

    fn evaluate(
        &mut self,
        entry: &PlannedCase,
        attempt: &mut CaseAttempt,
    ) -> Result<StoredCaseDetail, Error> {
        if let Some(mut check) = self.evaluate_breakdown(entry, attempt) {
            if let Some(defect) = attempt.result.defects.last() {
                check = self.verify_reproducer(entry, defect, check)?;
            }
            return Ok(StoredCaseDetail { stop: Some(check), ..StoredCaseDetail::default() });
        }
        let defects = std::mem::take(&mut attempt.result.defects).into_iter();
        let diagnoses = defects.map(|defect| self.diagnose(entry, defect));
        let (mut signatures, mut defects): (Vec<DefectSignature>, Vec<CaseDefect>) =
            diagnoses.collect::<Result<_, _>>()?;
        let mut detail = self.evaluate_stop(entry, attempt.result.stop.take());
        while let Ok(index) = self.reporter.causes.choose(&signatures) {
            let reference = self.replay_on_reference(entry, &defects[index])?;
            // Report the earlier defect instead: it is the one to fix, and only it has a valid
            // reproducer.
            if reference
                .as_ref()
                .is_some_and(|reference| is_side_effect(&defects, index, reference))
            {
                signatures.remove(index);
                defects.remove(index);
                continue;
            }
            let is_other = |signature: &DefectSignature| {
                signature.symptom != signatures[index].symptom
                    && self.reporter.causes.blocker(signature).is_none()
            };
            let others: BTreeSet<String> = (signatures.iter().zip(&defects))
                .filter(|(signature, _)| is_other(signature))
                .map(|(_, defect)| messages::message(defect, &self.fs.env.invoker))
                .collect();
            let failure =
                failure_check(entry, &defects[index], &self.fs.env.invoker, reference.as_ref());
            detail.failure = Some(failure.note("also", Vec::from_iter(others).join("\n")));
            break;
        }
        Ok(StoredCaseDetail { signatures, ..detail })
    }

    /// The check for a case that ran out of space, hung, was disrupted by another case, or failed
    /// only in parallel.
    fn evaluate_breakdown(&mut self, entry: &PlannedCase, attempt: &CaseAttempt) -> Option<Check> {
        let (result, invoker) = (&attempt.result, &self.fs.env.invoker);
        if matches!(result.stop, Some(CaseStop::NoSpace))
            || result.health_error.as_ref().is_some_and(|health_error| health_error.is_full)
        {
            return Some(check_with_cause(
                entry,
                Status::CouldNotRun,
                "the filesystem ran out of space. Give it at least 100 MiB and 5,000 inodes",
            ));
        }
        if let Some(culprit) = &attempt.disrupted_by {
            let message = format!(
                "blocked: this case was running when {culprit} made the filesystem stop working"
            );
            return Some(check_with_cause(entry, Status::CouldNotRun, &message));
        }
        let intermittent = result
            .defects
            .last()
            .filter(|_| attempt.is_intermittent)
            .map(|defect| (messages::defect_check(entry, defect, invoker), String::new()));
        let (check, cause) = messages::breakdown_check(entry, attempt, invoker).or(intermittent)?;
        if !attempt.is_intermittent {
            return Some(check.note(Check::CAUSE_LABEL, cause));
        }
        self.is_serial = true;
        Some(check.note(Check::CAUSE_LABEL, INTERMITTENT).note(
            "so",
            "the failure is intermittent or needs concurrent callers. The remaining cases run \
             one at a time",
        ))
    }

    /// The result that a case has if none of its own defects is reported.
    fn evaluate_stop(&self, entry: &PlannedCase, stop: Option<CaseStop>) -> StoredCaseDetail {
        let features = &self.fs.env.features;
        let skipped = |message: String, missing_feature: Option<(Feature, Option<String>)>| {
            StoredCaseDetail {
                stop: Some(Check::new(&entry.id, Status::Skipped, message)),
                lacks: missing_feature,
                ..StoredCaseDetail::default()
            }
        };
        let unexplained = |message: &str| StoredCaseDetail {
            stop: Some(check_with_cause(entry, Status::CouldNotRun, message)),
            is_unexplained: true,
            ..StoredCaseDetail::default()
        };
        let own = if let CasePhase::Probe(own) = entry.phase { Some(own) } else { None };
        match stop {
            None => StoredCaseDetail::default(),
            Some(CaseStop::MissingFeature(feature)) => {
                let need = format!(
                    "the case needs the feature {} ({})",
                    feature.name(),
                    features.absent.get(&feature).map_or("", String::as_str)
                );
                if let Some(probe) = self.unreported_probes.get(&feature) {
                    let message = format!(
                        "blocked: {need}. Add {probe} to the selection to see that failure, \
                         or declare the feature absent in --capabilities"
                    );
                    let stop = Some(check_with_cause(entry, Status::CouldNotRun, &message));
                    return StoredCaseDetail { stop, ..StoredCaseDetail::default() };
                }
                let Some(own) = own.filter(|own| features.promised.contains(own)) else {
                    return skipped(
                        format!("blocked: {need}"),
                        Some((own.unwrap_or(feature), None)),
                    );
                };
                let message = format!("{} is promised but was not tested: {need}", own.name());
                StoredCaseDetail {
                    stop: Some(check_with_cause(entry, Status::CouldNotRun, &message)),
                    ..StoredCaseDetail::default()
                }
            }
            Some(CaseStop::Unsupported(feature, reason)) => skipped(
                format!("unsupported: {} ({reason})", feature.name()),
                Some((feature, Some(reason))),
            ),
            Some(CaseStop::KernelCrashed) => {
                skipped("blocked: the kernel crashed during this case".to_owned(), None)
            }
            Some(CaseStop::Invalid(what)) => unexplained(&format!(
                "the case cannot continue: {what}. The filesystem is allowed to do that, so skip \
                 the case with --exclude"
            )),
            Some(CaseStop::FatalMismatch | CaseStop::NoSpace) => unexplained(
                "the case ended early for an unknown reason. Report this as a bug in \
                    brownout",
            ),
        }
    }
}
