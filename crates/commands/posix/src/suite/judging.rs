//! Turns each attempt into an outcome.

use std::collections::BTreeSet;

use brownout_base::{Check, Status};

use super::causes::Lead;
use super::crew::Attempt;
use super::outcome::{Line, Outcome, Story};
use super::plan::Entry;
use super::second_opinion::{failure, is_side_effect};
use super::{CONTROL_PLACE, Suite, wording};
use crate::Error;
use crate::cases::Phase;
use crate::defect::Defect;
use crate::feature::Feature;
use crate::session::Stop;

const UNREPEATED: &str = "a failure that does not happen again when the case runs alone";

/// A check that the terminal shows once for each message.
fn remark(entry: &Entry, status: Status, message: &str) -> Check {
    Check::new(&entry.id, status, message).note(Check::CAUSE, message)
}

/// Whether the `attempt` of a probe has a defect that makes its feature unusable.
fn has_failed_probe(attempt: &Attempt) -> bool {
    attempt.trial.defects.iter().any(|defect| {
        let is_own = defect.last().is_some_and(|step| !step.is_observation);
        is_own && matches!(defect.mismatch.field.as_str(), "result" | "premise")
    })
}

impl Suite<'_> {
    pub(super) fn report(&mut self, entry: &Entry, mut attempt: Attempt) -> Result<(), Error> {
        let (calls, is_rechecked) = (attempt.trial.calls, attempt.is_rechecked);
        let mut is_wanted = entry.is_selected;
        if let Phase::Probe(feature) = entry.phase {
            self.learn(feature, entry, &attempt);
            // The random sequences would silently leave out a feature whose probe failed.
            is_wanted |= self.options.random.is_some() && has_failed_probe(&attempt);
        }
        let has_trouble = attempt.trouble().is_some();
        let is_ours = entry.place == CONTROL_PLACE || self.shard.owns(entry.place);
        let story = if has_trouble || (is_wanted && is_ours) {
            self.confirm(entry, &mut attempt)?;
            self.judge(entry, &mut attempt)?
        } else {
            Story { is_silent: true, ..Story::default() }
        };
        let mut outcome = Outcome::new(calls, is_rechecked, &attempt.trial.needs);
        if story.is_silent || story.stop.is_some() || !story.leads.is_empty() {
            let kept = attempt.trial.left.as_ref().filter(|_| self.options.place.keep);
            let if_shown = vec![
                ("kept".to_owned(), kept.map(|dir| dir.display().to_string()).unwrap_or_default()),
                ("run again".to_owned(), wording::rerun(self.options, entry)),
            ];
            outcome.story = Some(Box::new(Story { if_shown, ..story }));
        }
        if !is_ours && !has_trouble {
            return Ok(());
        }
        if entry.place != CONTROL_PLACE {
            let line = if is_ours { Line::Case } else { Line::Trouble };
            self.run.keep_result(&line(entry.place, &outcome));
        }
        self.book.enter(entry, outcome)
    }

    /// A feature that is refused, or whose probe cannot even be made, blocks what needs it.
    fn learn(&mut self, feature: Feature, probe: &Entry, attempt: &Attempt) {
        let unreported = match &attempt.trial.stop {
            Some(Stop::Blocked(other)) => self.unreported_probes.get(other).cloned(),
            _ if probe.is_selected || self.options.random.is_some() => None,
            _ => {
                (has_failed_probe(attempt) && attempt.trouble().is_none()).then(|| probe.id.clone())
            }
        };
        self.unreported_probes.extend(unreported.map(|id| (feature, id)));
        let reason = match &attempt.trial.stop {
            Some(Stop::Unsupported(_, reason)) => reason.clone(),
            Some(Stop::Blocked(other)) if *other != feature => format!("it needs {}", other.name()),
            Some(Stop::Felled) => format!("the kernel went down in {}", probe.id),
            _ if attempt.trouble().is_some() || has_failed_probe(attempt) => {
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
            |defect: &&Defect| !defect.is_after_remount() && !self.book.causes.knows(defect, &me);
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
        if again.trouble().is_some() {
            *attempt = again;
        } else if again.trial.defects.iter().any(|defect| !defect.is_in_setup) {
            // It was seen once, so it stands beside what the second run found.
            let lost = lost.clone();
            *attempt = again;
            attempt.trial.defects.push(lost);
        } else {
            (attempt.trial.defects, attempt.is_unrepeated) = (vec![lost.clone()], true);
        }
        Ok(())
    }

    fn judge(&mut self, entry: &Entry, attempt: &mut Attempt) -> Result<Story, Error> {
        if let Some(mut check) = self.judge_trouble(entry, attempt) {
            if let Some(defect) = attempt.trial.defects.last() {
                check = self.verify_reproducer(entry, defect, check)?;
            }
            return Ok(Story { stop: Some(check), ..Story::default() });
        }
        let defects = std::mem::take(&mut attempt.trial.defects).into_iter();
        let diagnoses = defects.map(|defect| self.diagnose(entry, defect));
        let (mut leads, mut defects): (Vec<Lead>, Vec<Defect>) =
            diagnoses.collect::<Result<_, _>>()?;
        let mut story = self.judge_stop(entry, attempt.trial.stop.take());
        while let Ok(index) = self.book.causes.choose(&leads) {
            let opinion = self.ask_reference(entry, &defects[index])?;
            // The earlier defect is the one to fix, and only it has a reproducer.
            if opinion.as_ref().is_some_and(|opinion| is_side_effect(&defects, index, opinion)) {
                leads.remove(index);
                defects.remove(index);
                continue;
            }
            let is_other = |lead: &Lead| {
                lead.symptom != leads[index].symptom && self.book.causes.blocker(lead).is_none()
            };
            let others: BTreeSet<String> = (leads.iter().zip(&defects))
                .filter(|(lead, _)| is_other(lead))
                .map(|(_, defect)| wording::message(defect, &self.site.ground.me))
                .collect();
            let failure = failure(entry, &defects[index], &self.site.ground.me, opinion.as_ref());
            story.failure = Some(failure.note("also", Vec::from_iter(others).join("\n")));
            break;
        }
        Ok(Story { leads, ..story })
    }

    /// The check for a case that had no room, hung, was caught up in a wreck, or failed only in company.
    fn judge_trouble(&mut self, entry: &Entry, attempt: &Attempt) -> Option<Check> {
        let (trial, me) = (&attempt.trial, &self.site.ground.me);
        if matches!(trial.stop, Some(Stop::Full))
            || trial.sickness.as_ref().is_some_and(|sickness| sickness.is_full)
        {
            return Some(remark(
                entry,
                Status::CouldNotRun,
                "the filesystem ran out of room. Give it 100 MiB and 5,000 inodes",
            ));
        }
        if let Some(culprit) = &attempt.victim_of {
            let message = format!("blocked: it was running when {culprit} stopped the filesystem");
            return Some(remark(entry, Status::CouldNotRun, &message));
        }
        let unrepeated = trial
            .defects
            .last()
            .filter(|_| attempt.is_unrepeated)
            .map(|defect| (wording::failure(entry, defect, me), String::new()));
        let (check, cause) = wording::trouble(entry, attempt, me).or(unrepeated)?;
        if !attempt.is_unrepeated {
            return Some(check.note(Check::CAUSE, cause));
        }
        self.is_serial = true;
        Some(check.note(Check::CAUSE, UNREPEATED).note(
            "so",
            "callers disturb each other, or it comes and goes. The rest run one at a time",
        ))
    }

    /// What a case comes to if it has no defect of its own.
    fn judge_stop(&self, entry: &Entry, stop: Option<Stop>) -> Story {
        let features = &self.site.ground.features;
        let skipped = |message: String, lacks: Option<(Feature, Option<String>)>| Story {
            stop: Some(Check::new(&entry.id, Status::Skipped, message)),
            lacks,
            ..Story::default()
        };
        let unexplained = |message: &str| Story {
            stop: Some(remark(entry, Status::CouldNotRun, message)),
            is_unexplained: true,
            ..Story::default()
        };
        let own = if let Phase::Probe(own) = entry.phase { Some(own) } else { None };
        match stop {
            None => Story::default(),
            Some(Stop::Blocked(feature)) => {
                let need = format!(
                    "it needs {} ({})",
                    feature.name(),
                    features.absent.get(&feature).map_or("", String::as_str)
                );
                if let Some(probe) = self.unreported_probes.get(&feature) {
                    let message = format!(
                        "blocked: {need}. Add {probe} to the selection to see that failure, \
                         or declare the feature absent in --capabilities"
                    );
                    let stop = Some(remark(entry, Status::CouldNotRun, &message));
                    return Story { stop, ..Story::default() };
                }
                let Some(own) = own.filter(|own| features.promised.contains(own)) else {
                    return skipped(
                        format!("blocked: {need}"),
                        Some((own.unwrap_or(feature), None)),
                    );
                };
                let message = format!("{} is promised and was not tested: {need}", own.name());
                Story {
                    stop: Some(remark(entry, Status::CouldNotRun, &message)),
                    ..Story::default()
                }
            }
            Some(Stop::Unsupported(feature, reason)) => skipped(
                format!("unsupported: {} ({reason})", feature.name()),
                Some((feature, Some(reason))),
            ),
            Some(Stop::Felled) => skipped("blocked: the kernel went down in it".to_owned(), None),
            Some(Stop::Invalid(what)) => unexplained(&format!(
                "the case cannot go on: {what}. That is allowed, so leave the case out with --exclude"
            )),
            Some(Stop::Lost | Stop::Full) => {
                unexplained("the case ended early for no known reason. Report this")
            }
        }
    }
}
