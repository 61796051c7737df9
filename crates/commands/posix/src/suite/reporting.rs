//! Turns case results into checks, in the order of the plan. It does not touch the filesystem, so
//! `merge` uses it too.

use brownout_base::{Check, Progress, Status};
use brownout_report::{Run, command_line};

use super::causes::CauseIndex;
use super::plan::PlannedCase;
use super::stored::{StoredCaseDetail, StoredCaseResult};
use super::summary::CaseCounts;
use crate::Error;

pub(super) const CUT_SHORT: &str = "run/cut-short";

/// Reports each case as a check, groups the failures by cause, and keeps the totals.
pub(super) struct CaseReporter<'a> {
    pub(super) run: &'a Run,
    pub(super) causes: CauseIndex,
    pub(super) counts: CaseCounts,
    pub(super) progress: Progress,
}

impl<'a> CaseReporter<'a> {
    pub(super) fn new(run: &'a Run, entries: Option<u64>) -> Self {
        let progress = run.progress("cases", entries);
        Self { run, causes: CauseIndex::default(), counts: CaseCounts::default(), progress }
    }

    pub(super) fn add_result(
        &mut self,
        case: &PlannedCase,
        mut stored: StoredCaseResult,
    ) -> Result<(), Error> {
        self.counts.calls += stored.calls;
        self.counts.rechecked += u64::from(stored.is_rechecked);
        if stored.is_silent() {
            return Ok(());
        }
        let mut detail = stored.detail.take().map(|detail| *detail).unwrap_or_default();
        let extra_notes = std::mem::take(&mut detail.extra_notes);
        let mut check =
            self.build_check(case, detail).note("rule", case.rule).note("needs", stored.needs());
        let is_expected = self.run.excuses(&check);
        check.quiet = !self.counts.count(case, &check, is_expected);
        if !check.quiet {
            check = self.add_reproducer(check)?;
            check = extra_notes.iter().fold(check, |check, (label, text)| check.note(label, text));
        }
        self.run.check_or_skip(check);
        Ok(())
    }

    fn build_check(&mut self, case: &PlannedCase, mut detail: StoredCaseDetail) -> Check {
        for signature in &mut detail.signatures {
            self.causes.reconcile(signature);
        }
        let chosen = self.causes.choose(&detail.signatures).map(|index| &detail.signatures[index]);
        if let (Some(chosen), Some(failure)) = (chosen, detail.failure) {
            return failure.note(Check::CAUSE_LABEL, self.causes.record(&case.id, chosen));
        }
        if let Some((feature, refusal)) = detail.lacks {
            *self.counts.blocked_by.entry(feature).or_default() += 1;
            if let Some(reason) = refusal {
                self.counts.refusals.entry(feature).or_insert(reason);
            }
        }
        if let Some(chosen) = chosen {
            // The shard attributed this defect to another case, but in the merged order this case
            // shows it first.
            let check = Check::new(&case.id, Status::Fail, &chosen.symptom);
            return check.note(Check::CAUSE_LABEL, self.causes.record(&case.id, chosen));
        }
        match (detail.stop, detail.signatures.last().and_then(|last| self.causes.blocker(last))) {
            (Some(_), Some(blocker)) if detail.is_unexplained => {
                let message =
                    format!("blocked: this case's setup fails in the same way as {blocker}");
                Check::new(&case.id, Status::Skipped, message)
            }
            (Some(stop), _) => stop,
            (None, _) => Check::new(&case.id, Status::Pass, "every result was correct"),
        }
    }

    /// Writes the C reproducer of `check` into the evidence, and adds a note on how to run it.
    fn add_reproducer(&self, check: Check) -> Result<Check, Error> {
        let Some(program) = &check.detail.program else { return Ok(check) };
        let path = self.run.evidence_dir()?.join(check.id.replace('/', "-") + ".c");
        std::fs::write(&path, program).map_err(brownout_report::Error::writing(&path))?;
        let build = command_line(["cc", "-o", "repro", &path.to_string_lossy()]);
        Ok(check.note("reproducer", build + "   # then run it in an empty directory"))
    }

    /// Reports the cases in `rest` as not run, because of `reason`.
    pub(super) fn report_unrun(&mut self, rest: impl Iterator<Item = PlannedCase>, reason: &str) {
        for case in rest.filter(|case| case.is_selected) {
            self.counts.unreached += 1;
            let check = Check::new(case.id, Status::Skipped, format!("blocked: {reason}"));
            self.run.check_or_skip(check.into_quiet());
        }
        if self.counts.unreached > 0 {
            let message = format!("{} cases were not run: {reason}", self.counts.unreached);
            self.run.check(Check::new(CUT_SHORT, Status::CouldNotRun, message));
        }
    }
}
