//! Turns outcomes into checks, in the order of the plan. It touches no filesystem, so `merge` uses it too.

use brownout_base::{Check, Status};
use brownout_report::{Progress, Run, command_line};

use super::causes::Causes;
use super::outcome::{Outcome, Story};
use super::plan::Entry;
use super::summary::Tally;
use crate::Error;

pub(super) const CUT_SHORT: &str = "run/cut-short";

pub(super) struct Book<'a> {
    pub(super) run: &'a Run,
    pub(super) causes: Causes,
    pub(super) tally: Tally,
    pub(super) progress: Progress,
}

impl<'a> Book<'a> {
    pub(super) fn new(run: &'a Run, entries: Option<u64>) -> Self {
        let (causes, tally) = Default::default();
        Self { run, causes, tally, progress: run.progress("cases", entries) }
    }

    pub(super) fn say(&self, check: Check) {
        if check.quiet {
            self.run.check(check)
        } else {
            self.progress.aside(|| self.run.check(check))
        }
    }

    pub(super) fn enter(&mut self, entry: &Entry, mut outcome: Outcome) -> Result<(), Error> {
        self.tally.calls += outcome.calls;
        self.tally.rechecked += u64::from(outcome.is_rechecked);
        if outcome.is_silent() {
            return Ok(());
        }
        let mut story = outcome.story.take().map(|story| *story).unwrap_or_default();
        let if_shown = std::mem::take(&mut story.if_shown);
        let mut check =
            self.decide(entry, story).note("rule", entry.rule).note("needs", outcome.needs());
        let is_expected = self.run.excuses(&check);
        check.quiet = !self.tally.count(entry, &check, is_expected);
        if !check.quiet {
            check = self.add_reproducer(check)?;
            check = if_shown.iter().fold(check, |check, (label, text)| check.note(label, text));
        }
        if check.status == Status::Skipped {
            self.run.leave_out_id(&entry.id);
        }
        self.say(check);
        Ok(())
    }

    fn decide(&mut self, entry: &Entry, mut story: Story) -> Check {
        story.leads.iter_mut().for_each(|lead| self.causes.reconcile(lead));
        let choice = self.causes.choose(&story.leads);
        if let (Ok(index), Some(failure)) = (&choice, story.failure) {
            return failure.note(Check::CAUSE, self.causes.enter(&entry.id, &story.leads[*index]));
        }
        if let Some((feature, refusal)) = story.lacks {
            *self.tally.blocked_by.entry(feature).or_default() += 1;
            if let Some(reason) = refusal {
                self.tally.refusals.entry(feature).or_insert(reason);
            }
        }
        match (story.stop, choice) {
            (Some(_), Err(Some(blocker))) if story.is_unexplained => Check::new(
                &entry.id,
                Status::Skipped,
                format!("blocked: its set-up fails as {blocker} does"),
            ),
            // Its own shard took a defect for another case's, and that case is not to blame here.
            (_, Ok(index)) => {
                let cause = self.causes.enter(&entry.id, &story.leads[index]);
                Check::new(&entry.id, Status::Fail, &story.leads[index].symptom)
                    .note(Check::CAUSE, cause)
            }
            (Some(stop), _) => stop,
            (None, _) => Check::new(&entry.id, Status::Pass, "it behaves"),
        }
    }

    /// Writes the program of `check` into the evidence, and says how to run it.
    fn add_reproducer(&self, check: Check) -> Result<Check, Error> {
        let Some(program) = &check.detail.program else { return Ok(check) };
        let path = self.run.evidence_dir()?.join(check.id.replace('/', "-") + ".c");
        std::fs::write(&path, program)
            .map_err(|cause| Error::Write { path: path.clone(), cause })?;
        let build = command_line(["cc", "-o", "repro", &path.to_string_lossy()]);
        Ok(check.note("reproducer", build + "   # then run it in an empty directory"))
    }

    /// Reports `rest` as not run, for one `reason`.
    pub(super) fn give_up(&mut self, rest: impl Iterator<Item = Entry>, reason: &str) {
        for entry in rest.filter(|entry| entry.is_selected) {
            self.tally.unreached += 1;
            self.run.leave_out_id(&entry.id);
            self.say(Check::new(entry.id, Status::Skipped, format!("blocked: {reason}")).quietly());
        }
        if self.tally.unreached > 0 {
            let message = format!("{} cases were not run: {reason}", self.tally.unreached);
            self.say(Check::new(CUT_SHORT, Status::CouldNotRun, message));
        }
    }
}
