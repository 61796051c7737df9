//! Turns each attempt into a check.

use std::collections::BTreeSet;

use brownout_core::{Check, Status, command_line};

use super::causes::Diagnosis;
use super::crew::Attempt;
use super::plan::Entry;
use super::reference::Opinion;
use super::{Suite, wording};
use crate::Error;
use crate::cases::Phase;
use crate::defect::Defect;
use crate::feature::Feature;
use crate::protocol::Item;
use crate::session::Stop;

/// The fields that the few words on an answer show.
const DESCRIBED: [&str; 10] = [
    "result",
    "type",
    "mode",
    "owner",
    "group",
    "link count",
    "size",
    "count",
    "offset",
    "entries",
];
const UNREPEATED: &str = "a failure that does not happen again when the case runs alone";

/// A check that the terminal shows once for each message.
fn remark(entry: &Entry, status: Status, message: &str) -> Check {
    Check::new(&entry.id, status, message).note(Check::CAUSE, message)
}

impl Suite<'_> {
    pub(super) fn report(&mut self, entry: &Entry, mut attempt: Attempt) -> Result<(), Error> {
        self.tally.calls += attempt.trial.calls;
        if let Phase::Probe(feature) = entry.phase {
            self.learn(feature, entry, &attempt);
        }
        if !entry.is_selected && attempt.trouble().is_none() {
            return Ok(());
        }
        self.confirm(entry, &mut attempt)?;
        let needs: Vec<&str> = attempt.trial.needs.iter().map(|feature| feature.name()).collect();
        let mut check = self
            .judge(entry, &mut attempt)?
            .note("rule", entry.rule)
            .note("needs", needs.join(", "));
        let is_expected = self.run.excuses(&check);
        check.quiet = !self.tally.count(entry, &check, is_expected);
        if !check.quiet {
            let kept = attempt
                .trial
                .left
                .as_ref()
                .filter(|_| self.options.place.keep)
                .map(|dir| dir.display().to_string());
            check = self.add_reproducer(check)?.note("kept", kept.unwrap_or_default());
            check = check.note("run again", wording::rerun(self.options, entry));
        }
        if check.status == Status::Skipped {
            self.run.leave_out_id(&entry.id);
        }
        self.say(check);
        Ok(())
    }

    /// A feature that is refused, or whose probe cannot even be made, blocks what needs it.
    fn learn(&mut self, feature: Feature, probe: &Entry, attempt: &Attempt) {
        let is_refused = |defect: &Defect| {
            let is_own = defect.last().is_some_and(|step| !step.is_observation);
            is_own && matches!(defect.mismatch.field.as_str(), "result" | "premise")
        };
        let reason = match &attempt.trial.stop {
            Some(Stop::Unsupported(_, reason)) => reason.clone(),
            Some(Stop::Blocked(other)) if *other != feature => format!("it needs {}", other.name()),
            Some(Stop::Felled) => format!("the kernel went down in {}", probe.id),
            _ if attempt.trouble().is_some() || attempt.trial.defects.iter().any(is_refused) => {
                format!("{} failed", probe.id)
            }
            _ => return,
        };
        self.site.ground.features.absent.entry(feature).or_insert(reason);
    }

    /// A new kind of defect that was found in company may be another case's doing, so it is looked for again alone.
    fn confirm(&mut self, entry: &Entry, attempt: &mut Attempt) -> Result<(), Error> {
        let me = self.site.ground.me.clone();
        let is_new =
            |defect: &&Defect| !defect.is_after_remount() && !self.causes.knows(defect, &me);
        let new: Vec<&Defect> = attempt.trial.defects.iter().filter(is_new).collect();
        if new.is_empty()
            || !attempt.had_company
            || attempt.trouble().is_some()
            || self.halt.is_some()
        {
            return Ok(());
        }
        let again = self.alone(entry)?;
        let Some(lost) = new
            .into_iter()
            .find(|defect| !again.trial.defects.iter().any(|found| found.is_like(defect, &me)))
        else {
            return Ok(());
        };
        if again.trouble().is_some() || again.trial.defects.iter().any(|defect| !defect.is_in_setup)
        {
            *attempt = again;
        } else {
            (attempt.trial.defects, attempt.is_unrepeated) = (vec![lost.clone()], true);
        }
        Ok(())
    }

    fn judge(&mut self, entry: &Entry, attempt: &mut Attempt) -> Result<Check, Error> {
        let (trial, me) = (&attempt.trial, &self.site.ground.me);
        if matches!(trial.stop, Some(Stop::Full))
            || trial.sickness.as_ref().is_some_and(|sickness| sickness.is_full)
        {
            return Ok(remark(
                entry,
                Status::CouldNotRun,
                "the filesystem ran out of room. Give it 100 MiB and 5,000 inodes",
            ));
        }
        if let Some(culprit) = &attempt.victim_of {
            return Ok(Check::new(
                &entry.id,
                Status::Skipped,
                format!("blocked: it was running when {culprit} stopped the filesystem"),
            ));
        }
        let unrepeated = trial
            .defects
            .last()
            .filter(|_| attempt.is_unrepeated)
            .map(|defect| (wording::failure(entry, defect, me), String::new()));
        if let Some((check, cause)) = wording::trouble(entry, attempt, me).or(unrepeated) {
            if !attempt.is_unrepeated {
                return Ok(check.note(Check::CAUSE, cause));
            }
            self.is_serial = true;
            return Ok(check.note(Check::CAUSE, UNREPEATED).note(
                "so",
                "callers disturb each other, or it comes and goes. The rest run one at a time",
            ));
        }
        let (mut diagnoses, mut blocker) = (Vec::new(), None);
        for defect in std::mem::take(&mut attempt.trial.defects) {
            let diagnosis = self.diagnose(entry, defect)?;
            // What went wrong in the set-up, and has been reported, is not this case's failure.
            match self.causes.lead(&diagnosis.symptom).filter(|_| diagnosis.is_in_setup) {
                Some(lead) => blocker = Some(lead.to_owned()),
                None => diagnoses.push(diagnosis),
            }
        }
        let is_new = |diagnosis: &Diagnosis| self.causes.lead(&diagnosis.symptom).is_none();
        if let Some(index) = diagnoses.iter().rposition(is_new).or(diagnoses.len().checked_sub(1)) {
            let diagnosis = diagnoses.swap_remove(index);
            let others: BTreeSet<String> = diagnoses
                .iter()
                .filter(|other| other.symptom != diagnosis.symptom)
                .map(|other| wording::message(&other.defect, &self.site.ground.me))
                .collect();
            return Ok(self
                .failure(entry, &diagnosis)?
                .note("also", Vec::from_iter(others).join("\n")));
        }
        Ok(self.judge_stop(entry, attempt.trial.stop.take(), blocker))
    }

    /// The check for a case with no defect of its own. `blocker` is a case that fails as its set-up did.
    fn judge_stop(&mut self, entry: &Entry, stop: Option<Stop>, blocker: Option<String>) -> Check {
        let (features, skipped) = (&self.site.ground.features, |message: String| {
            Check::new(&entry.id, Status::Skipped, message)
        });
        let own = if let Phase::Probe(own) = entry.phase { Some(own) } else { None };
        match (stop, blocker) {
            (None, _) => Check::new(&entry.id, Status::Pass, "it behaves"),
            (Some(Stop::Blocked(feature)), _) => {
                let need = format!(
                    "it needs {} ({})",
                    feature.name(),
                    features.absent.get(&feature).map_or("", String::as_str)
                );
                if let Some(own) = own.filter(|own| features.promised.contains(own)) {
                    return remark(
                        entry,
                        Status::Warn,
                        &format!("{} is promised and was not tested: {need}", own.name()),
                    );
                }
                *self.tally.blocked_by.entry(own.unwrap_or(feature)).or_default() += 1;
                skipped(format!("blocked: {need}"))
            }
            (Some(Stop::Unsupported(feature, reason)), _) => {
                *self.tally.blocked_by.entry(feature).or_default() += 1;
                self.tally.refusals.entry(feature).or_insert(reason.clone());
                skipped(format!("unsupported: {} ({reason})", feature.name()))
            }
            (Some(Stop::Felled), _) => skipped("blocked: the kernel went down in it".to_owned()),
            (Some(_), Some(blocker)) => {
                skipped(format!("blocked: its set-up fails as {blocker} does"))
            }
            (Some(Stop::Invalid(what)), None) => remark(
                entry,
                Status::CouldNotRun,
                &format!(
                    "the case cannot go on: {what}. That is allowed, so leave the case out with --exclude"
                ),
            ),
            (Some(Stop::Lost | Stop::Full), None) => remark(
                entry,
                Status::CouldNotRun,
                "the case ended early for no known reason. Report this",
            ),
        }
    }

    fn failure(&mut self, entry: &Entry, diagnosis: &Diagnosis) -> Result<Check, Error> {
        let (ground, me, defect) = (&self.site.ground, &self.site.ground.me, &diagnosis.defect);
        let (check, cause) =
            (wording::failure(entry, defect, me), self.causes.enter(entry, diagnosis, me));
        // A case may know rules that its steps alone do not.
        let item =
            if defect.is_by_model { Item::Steps(defect.steps.clone()) } else { entry.item.clone() };
        let check = match self.references.ask(&item, defect, ground)? {
            Some(Opinion { name, trial }) if trial.defects.is_empty() => {
                let answer = trial.last_answer.filter(|_| {
                    defect.is_by_model && DESCRIBED.contains(&defect.mismatch.field.as_str())
                });
                check.note(
                    "reference",
                    format!("{name} gives {}", answer.as_deref().unwrap_or("what is expected")),
                )
            }
            Some(Opinion { name, .. }) => {
                let message = format!(
                    "{name} fails the same way, so the test or this environment is at fault: {}",
                    check.message
                );
                Check { status: Status::CouldNotRun, message, ..check }
            }
            None => check.note(
                "reference",
                "no other filesystem here could try it. Name a good one with --reference",
            ),
        };
        Ok(check.note(Check::CAUSE, cause))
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
}
