//! When the filesystem hangs or stops working: which case did it, and whether the run can go on.

use super::Suite;
use super::crew::Attempt;
use super::plan::Entry;
use crate::Error;
use crate::cases::Phase;
use crate::protocol::{Leave, Request};
use crate::site::Recovery;

/// A wreck takes one from this. A hang takes more, since each costs the whole time limit.
pub(super) const PATIENCE: u32 = 24;
const COST_OF_A_HANG: u32 = 8;

impl Suite<'_> {
    /// Gets the filesystem working again after what `id` did, or else halts the run.
    pub(super) fn recover(&mut self, id: &str, attempt: &mut Attempt) -> Result<Recovery, Error> {
        attempt.notes.push(("daemon said", self.site.last_words()));
        let is_full = attempt.trial.sickness.as_ref().is_some_and(|sickness| sickness.is_full);
        let recovery = self.site.recover()?;
        if recovery == Recovery::Remounted {
            self.crew.0.clear();
        }
        self.halt = self.halt.take().or((recovery == Recovery::Wrecked).then(|| match (is_full, &self.site.premises.mount) {
            (true, _) => "the filesystem is full. Give it 100 MiB and 5,000 inodes".to_owned(),
            (false, Some(_)) => format!("the filesystem stopped working in {id}, and mounting it again did not help. Repair it, and --exclude that case"),
            (false, None) if self.volume.is_some() => format!("the filesystem stopped working in {id}. Run the rest with --exclude for that case"),
            (false, None) => format!("the filesystem stopped working in {id}. Mount it again and --exclude that case, or give --mount"),
        }));
        Ok(recovery)
    }

    /// Runs `entry` again with nothing beside it, and recovers from any trouble.
    pub(super) fn alone(&mut self, entry: &Entry) -> Result<Attempt, Error> {
        let request = Request::Try(
            &self.site.ground,
            entry.item.clone(),
            Leave { failed: self.options.place.keep, passed: false },
        );
        let mut attempt = Attempt::new(self.site.premises.caretaker.ask(&request)?, 0);
        if attempt.trouble().is_some() {
            self.recover(&entry.id, &mut attempt)?;
        }
        Ok(attempt)
    }

    /// Several cases may have met what one did. This leaves trouble only with those that are to blame.
    pub(super) fn find_culprits(&mut self, done: &mut [(Entry, Attempt)]) -> Result<(), Error> {
        let mut suspects: Vec<usize> =
            (0..done.len()).filter(|&index| done[index].1.trouble().is_some()).collect();
        // A daemon takes calls in order, so the first that went unanswered is the likeliest.
        suspects.sort_by_key(|&index| done[index].1.trouble());
        let Some((&first, others)) = suspects.split_first() else { return Ok(()) };
        let (entry, attempt) = &mut done[first];
        let (culprit, has_hung, is_probe) =
            (entry.id.clone(), attempt.lapse.is_some(), matches!(entry.phase, Phase::Probe(_)));
        let has_passed_off = self.recover(&culprit, attempt)? == Recovery::Well && !has_hung;
        let (is_in_doubt, mut again) =
            (!others.is_empty() || (has_passed_off && attempt.had_company), Vec::new());
        for &index in suspects.iter().filter(|_| is_in_doubt) {
            if self.halt.is_none() {
                again.push((index, self.alone(&done[index].0)?));
            }
        }
        let proved = again
            .iter()
            .find(|(_, attempt)| attempt.trouble().is_some())
            .map(|(index, _)| done[*index].0.id.clone());
        others.iter().for_each(|&index| {
            done[index].1.victim_of = Some(proved.clone().unwrap_or(culprit.clone()))
        });
        if proved.is_none() {
            let names: Vec<&str> =
                others.iter().take(8).map(|&index| done[index].0.id.as_str()).collect();
            let advice = if again.is_empty() && !names.is_empty() {
                " (--jobs 1 tells which is to blame)"
            } else {
                ""
            };
            let note = names.join(", ") + advice;
            done[first].1.notes.push(("also running", note));
            done[first].1.is_unrepeated = !again.is_empty();
        }
        for (index, attempt) in
            again.into_iter().filter(|(index, _)| proved.is_some() || *index != first)
        {
            done[index].1 = attempt;
        }
        // A probe that does this blocks its feature, so it will not happen again.
        self.patience = self.patience.saturating_sub(if is_probe {
            0
        } else if has_hung {
            COST_OF_A_HANG
        } else {
            1
        });
        if self.patience == 0 {
            self.halt.get_or_insert(format!("the filesystem keeps hanging or dying, last in {culprit}. --exclude such cases, or declare their feature absent"));
        }
        Ok(())
    }
}
