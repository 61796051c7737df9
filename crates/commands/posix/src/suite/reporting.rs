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
        let (causes, counts) = Default::default();
        Self { run, causes, counts, progress: run.progress("cases", entries) }
    }

    pub(super) fn report(&self, check: Check) {
        if check.quiet { self.run.check(check) } else { self.run.check(check) }
    }

    pub(super) fn add_result(
        &mut self,
        entry: &PlannedCase,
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
            self.build_check(entry, detail).note("rule", entry.rule).note("needs", stored.needs());
        let is_expected = self.run.excuses(&check);
        check.quiet = !self.counts.count(entry, &check, is_expected);
        if !check.quiet {
            check = self.add_reproducer(check)?;
            check = extra_notes.iter().fold(check, |check, (label, text)| check.note(label, text));
        }
        if check.status == Status::Skipped {
            self.run.mark_id_not_run(&entry.id);
        }
        self.report(check);
        Ok(())
    }

    fn build_check(&mut self, entry: &PlannedCase, mut detail: StoredCaseDetail) -> Check {
        detail.signatures.iter_mut().for_each(|signature| self.causes.reconcile(signature));
        let choice = self.causes.choose(&detail.signatures);
        if let (Ok(index), Some(failure)) = (&choice, detail.failure) {
            return failure.note(
                Check::CAUSE_LABEL,
                self.causes.record(&entry.id, &detail.signatures[*index]),
            );
        }
        if let Some((feature, refusal)) = detail.lacks {
            *self.counts.blocked_by.entry(feature).or_default() += 1;
            if let Some(reason) = refusal {
                self.counts.refusals.entry(feature).or_insert(reason);
            }
        }
        match (detail.stop, choice) {
            (Some(_), Err(Some(blocker))) if detail.is_unexplained => Check::new(
                &entry.id,
                Status::Skipped,
                format!("blocked: the setup of this case fails in the same way as {blocker}"),
            ),
            // The shard attributed this defect to another case, but in the merged order this case
            // shows it first.
            (_, Ok(index)) => {
                let cause = self.causes.record(&entry.id, &detail.signatures[index]);
                Check::new(&entry.id, Status::Fail, &detail.signatures[index].symptom)
                    .note(Check::CAUSE_LABEL, cause)
            }
            (Some(stop), _) => stop,
            (None, _) => {
                Check::new(&entry.id, Status::Pass, "every call returned an allowed result")
            }
        }
    }

    /// Writes the C reproducer of `check` into the evidence, and adds a note on how to run it.
    fn add_reproducer(&self, check: Check) -> Result<Check, Error> {
        let Some(program) = &check.detail.program else { return Ok(check) };
        let path = self.run.evidence_dir()?.join(check.id.replace('/', "-") + ".c");
        std::fs::write(&path, program)
            .map_err(|cause| Error::Write { path: path.clone(), cause })?;
        let build = command_line(["cc", "-o", "repro", &path.to_string_lossy()]);
        Ok(check.note("reproducer", build + "   # then run it in an empty directory"))
    }

    /// Reports the cases in `rest` as not run, because of `reason`.
    pub(super) fn report_unrun(&mut self, rest: impl Iterator<Item = PlannedCase>, reason: &str) {
        for entry in rest.filter(|entry| entry.is_selected) {
            self.counts.unreached += 1;
            self.run.mark_id_not_run(&entry.id);
            self.report(
                Check::new(entry.id, Status::Skipped, format!("blocked: {reason}")).into_quiet(),
            );
        }
        if self.counts.unreached > 0 {
            let message = format!("{} cases were not run: {reason}", self.counts.unreached);
            self.report(Check::new(CUT_SHORT, Status::CouldNotRun, message));
        }
    }
}
