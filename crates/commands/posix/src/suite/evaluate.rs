//! Evaluates each attempt at a case: confirms its defects, diagnoses them, and stores the result.

use std::collections::BTreeSet;

use brownout_base::{Check, Status};

use super::plan::PlannedCase;
use super::reference::with_reference;
use super::stored::{StoredCaseDetail, StoredCaseLine, StoredCaseResult};
use super::workers::CaseAttempt;
use super::{CONTROL_INDEX, SuiteRunner, messages};
use crate::Error;
use crate::cases::SuitePhase;
use crate::defect::CaseDefect;
use crate::feature::Feature;
use crate::mismatch::ResultField;
use crate::session::CaseStop;

/// The message is also the check's cause, so that the terminal shows each message only once.
fn could_not_run(case: &PlannedCase, message: &str) -> Check {
    Check::new(&case.id, Status::CouldNotRun, message).note(Check::CAUSE_LABEL, message)
}

/// Whether the `attempt` of a probe has a defect that makes its feature unusable.
fn has_failed_probe(attempt: &CaseAttempt) -> bool {
    attempt.result.defects.iter().any(|defect| {
        let is_own = defect.last_step().is_some_and(|step| !step.is_observation);
        is_own && matches!(defect.mismatch.field, ResultField::Errno | ResultField::Precondition)
    })
}

impl SuiteRunner<'_> {
    pub(super) fn report(&mut self, mut attempt: CaseAttempt) -> Result<(), Error> {
        let case = &attempt.case.clone();
        let (calls, is_rechecked) = (attempt.result.calls, attempt.is_rechecked);
        let mut is_wanted = case.is_selected;
        if let SuitePhase::Probe(feature) = case.phase {
            self.record_probe(feature, &attempt);
            // The random sequences would silently leave out a feature whose probe failed.
            is_wanted |= self.options.random.is_some() && has_failed_probe(&attempt);
        }
        let has_breakdown = attempt.result.has_breakdown();
        let is_ours = case.index == CONTROL_INDEX || self.shard.owns(case.index);
        if !is_ours && !has_breakdown {
            return Ok(());
        }
        let mut detail = StoredCaseDetail { is_silent: true, ..StoredCaseDetail::default() };
        if has_breakdown || is_wanted {
            self.confirm_alone(&mut attempt)?;
            detail = self.evaluate(&mut attempt)?;
        }
        let mut stored = StoredCaseResult::new(calls, is_rechecked, &attempt.result.features_used);
        if detail.is_silent || detail.stop.is_some() || !detail.signatures.is_empty() {
            let kept = attempt.result.kept_dir.filter(|_| self.options.location.keep);
            detail.extra_notes = vec![
                ("kept".to_owned(), kept.unwrap_or_default().display().to_string()),
                ("run again".to_owned(), messages::rerun_command(self.options, case)),
            ];
            stored.detail = Some(Box::new(detail));
        }
        if case.index != CONTROL_INDEX {
            let line = if is_ours { StoredCaseLine::Case } else { StoredCaseLine::Breakdown };
            self.run.save_result(&line(case.index, &stored));
        }
        self.reporter.add_result(case, stored)
    }

    /// Marks `feature` as absent if its probe was rejected, failed or could not run. Cases that
    /// need it are then blocked.
    fn record_probe(&mut self, feature: Feature, attempt: &CaseAttempt) {
        let CaseAttempt { case: probe, result, .. } = attempt;
        let has_failed = has_failed_probe(attempt);
        let is_reported =
            probe.is_selected || self.options.random.is_some() || result.has_breakdown();
        if let Some(CaseStop::MissingFeature(other)) = &result.stop {
            if let Some(id) = self.unreported_probes.get(other) {
                self.unreported_probes.insert(feature, id.clone());
            }
        } else if has_failed && !is_reported {
            self.unreported_probes.insert(feature, probe.id.clone());
        }
        let reason = match &result.stop {
            Some(CaseStop::Unsupported(_, reason)) => reason.clone(),
            Some(CaseStop::MissingFeature(other)) if *other != feature => {
                format!("it needs {other}")
            }
            Some(CaseStop::KernelCrashed) => format!("the kernel crashed during {}", probe.id),
            _ if result.has_breakdown() || has_failed => format!("{} failed", probe.id),
            _ => return,
        };
        self.fs.env.features.absent.entry(feature).or_insert(reason);
    }

    /// Reruns a case alone if it found a new kind of defect in a parallel batch, because another
    /// case may have caused the defect.
    fn confirm_alone(&mut self, attempt: &mut CaseAttempt) -> Result<(), Error> {
        let is_new = |defect: &&CaseDefect| {
            !defect.is_after_remount() && !self.reporter.causes.knows(defect)
        };
        let new: Vec<&CaseDefect> = attempt.result.defects.iter().filter(is_new).collect();
        let can_rerun = !attempt.result.has_breakdown() && self.stop_reason.is_none();
        if new.is_empty() || !attempt.ran_in_parallel || !can_rerun {
            return Ok(());
        }
        let rerun = self.rerun_alone(&attempt.case)?;
        let recurs = |defect| rerun.result.defects.iter().any(|found| found.is_similar(defect));
        let Some(unconfirmed) = new.into_iter().find(|defect| !recurs(defect)).cloned() else {
            return Ok(());
        };
        if rerun.result.has_breakdown() {
            *attempt = rerun;
        } else if rerun.result.defects.iter().any(|defect| !defect.is_in_setup) {
            // The first defect did occur, so report it together with the defects of the second run.
            *attempt = rerun;
            attempt.result.defects.push(unconfirmed);
        } else {
            attempt.result.defects = vec![unconfirmed];
            attempt.is_intermittent = true;
        }
        Ok(())
    }

    fn evaluate(&mut self, attempt: &mut CaseAttempt) -> Result<StoredCaseDetail, Error> {
        let case = &attempt.case;
        if let Some(mut check) = self.evaluate_breakdown(attempt) {
            if let (Some(defect), Some(_)) = (attempt.result.defects.last(), &check.detail.program)
            {
                let reference = self.references.replay(case, defect, &self.fs.env)?;
                check = with_reference(check, defect, reference.as_ref());
            }
            return Ok(StoredCaseDetail { stop: Some(check), ..StoredCaseDetail::default() });
        }
        let found = std::mem::take(&mut attempt.result.defects).into_iter();
        let (mut signatures, mut defects): (Vec<_>, Vec<_>) =
            found.map(|defect| self.diagnose(case, defect)).collect::<Result<_, _>>()?;
        let mut detail = self.evaluate_stop(case, attempt.result.stop.take());
        let (causes, env) = (&self.reporter.causes, &self.fs.env);
        while let Some(index) = causes.choose(&signatures) {
            let defect = &defects[index];
            let reference = self.references.replay(case, defect, env)?;
            // Report the earlier defect instead: it is the one to fix, and only it has a valid
            // reproducer.
            if reference.as_ref().is_some_and(|it| it.is_side_effect(defect, &defects[..index])) {
                signatures.remove(index);
                defects.remove(index);
                continue;
            }
            let mut others = BTreeSet::new();
            for (other, defect) in signatures.iter().zip(&defects) {
                if other.symptom != signatures[index].symptom && causes.blocker(other).is_none() {
                    others.insert(defect.message());
                }
            }
            let mut check = messages::defect_check(case, defect, &env.invoker);
            check = with_reference(check, defect, reference.as_ref());
            if let Some(reference) = reference.filter(|reference| reference.shares_defect) {
                check.status = Status::CouldNotRun;
                check.message = format!(
                    "{} fails the same way, so the fault is in the test or this environment: {}",
                    reference.name, check.message
                );
            }
            detail.failure = Some(check.note("also", Vec::from_iter(others).join("\n")));
            break;
        }
        Ok(StoredCaseDetail { signatures, ..detail })
    }

    /// The check for a case that ran out of space, hung, was disrupted by another case, or failed
    /// only in parallel.
    fn evaluate_breakdown(&mut self, attempt: &CaseAttempt) -> Option<Check> {
        let CaseAttempt { case, result, .. } = attempt;
        if matches!(result.stop, Some(CaseStop::NoSpace)) || result.is_fs_full() {
            let message =
                "the filesystem ran out of space. Give it at least 100 MiB and 5,000 inodes";
            return Some(could_not_run(case, message));
        }
        if let Some(culprit) = &attempt.disrupted_by {
            let message =
                format!("blocked: this case was running when {culprit} broke the filesystem");
            return Some(could_not_run(case, &message));
        }
        let invoker = &self.fs.env.invoker;
        let check = match messages::breakdown_check(attempt, invoker) {
            Some((check, _)) if attempt.is_intermittent => check,
            Some((check, cause)) => return Some(check.note(Check::CAUSE_LABEL, cause)),
            None if attempt.is_intermittent => {
                messages::defect_check(case, result.defects.last()?, invoker)
            }
            None => return None,
        };
        self.is_serial = true;
        let cause = "a failure that does not recur when the case runs alone";
        let meaning = "the failure is intermittent or needs concurrent callers. The remaining \
            cases run one at a time";
        Some(check.note(Check::CAUSE_LABEL, cause).note("so", meaning))
    }

    /// The result that a case has if none of its own defects is reported.
    fn evaluate_stop(&self, case: &PlannedCase, stop: Option<CaseStop>) -> StoredCaseDetail {
        let mut detail = StoredCaseDetail::default();
        let Some(stop) = stop else { return detail };
        let skipped = |message: &str| Check::new(&case.id, Status::Skipped, message);
        let features = &self.fs.env.features;
        detail.stop = Some(match stop {
            CaseStop::MissingFeature(feature) => {
                let reason = features.absent.get(&feature).map_or("", String::as_str);
                let need = format!("the case needs the feature {feature} ({reason})");
                let own = if let SuitePhase::Probe(own) = case.phase { Some(own) } else { None };
                if let Some(probe) = self.unreported_probes.get(&feature) {
                    let message = format!(
                        "blocked: {need}. Add {probe} to the selection to see that failure, or \
                         declare the feature absent in --capabilities"
                    );
                    could_not_run(case, &message)
                } else if let Some(own) = own.filter(|own| features.promised.contains(own)) {
                    could_not_run(case, &format!("{own} is promised but was not tested: {need}"))
                } else {
                    detail.lacks = Some((own.unwrap_or(feature), None));
                    skipped(&format!("blocked: {need}"))
                }
            }
            CaseStop::Unsupported(feature, reason) => {
                detail.lacks = Some((feature, Some(reason.clone())));
                skipped(&format!("unsupported: {feature} ({reason})"))
            }
            CaseStop::KernelCrashed => skipped("blocked: the kernel crashed during this case"),
            CaseStop::Invalid(what) => {
                detail.is_unexplained = true;
                let message = format!(
                    "the case cannot continue: {what}. The filesystem is allowed to do that, so \
                     skip the case with --exclude"
                );
                could_not_run(case, &message)
            }
            CaseStop::FatalMismatch | CaseStop::NoSpace => {
                detail.is_unexplained = true;
                could_not_run(case, "the case ended for no known reason. This is a bug in brownout")
            }
        });
        detail
    }
}
