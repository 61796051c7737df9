//! Shows that what the user calls a cache can vanish.

use std::sync::Arc;

use super::Examination;
use crate::episode::{Witness, Wreck};
use crate::voice::{counted, some_of};
use crate::worker::Procedure;
use crate::{Error, Remark, Status, findings};

pub(super) const MOST_TRIED: usize = 16;
/// What this part of the floor counts.
const UNIT: &str = "states without their caches";

impl Examination<'_> {
    /// Takes the caches out of some states that pass, and requires them to end as they did.
    pub(super) fn without_caches(&mut self, wrecks: &[Arc<Wreck>]) -> Result<(), Error> {
        let honest = wrecks.iter().filter(|wreck| {
            !wreck.episode.was_lied_to()
                && !wreck.class.as_ref().is_some_and(|class| class.is_refusal())
        });
        let bereft = honest
            .map(|wreck| (wreck, wreck.without_caches()))
            .filter(|(_, (_, gone))| !gone.is_empty());
        let bereft: Vec<_> = bereft.take(MOST_TRIED).collect();
        self.floors.part(UNIT, Some(0)).required = bereft.len() as u64;
        let mut tried = 0;
        for (wreck, (exhibit, gone)) in bereft {
            let judgement = match self.checker.once(&exhibit, Procedure::Full) {
                Err(Error::OutOfTime) => return Ok(()),
                judgement => judgement?,
            };
            tried += 1;
            self.floors.part(UNIT, None).tried = tried;
            let Some(rejection) = judgement.without_refusal(wreck.class.as_ref()) else { continue };
            let again = self.checker.once(&exhibit, Procedure::Full);
            if again.is_ok_and(|again| again.without_refusal(wreck.class.as_ref()).is_none()) {
                self.checker.tally.flakes.push(rejection);
                continue;
            }
            let message = format!(
                "a derived cache is needed: a state that passes fails without {}",
                some_of(gone)
            );
            let check = Remark::new("roles/cache-needed", Status::Fail, message)
                .note("state", findings::history(wreck).join("\n"));
            let fix =
                "rebuild it from the source of truth when it is missing, or give it another role";
            self.report(
                rejection.abridged().annotate(check).note("fix", fix),
                &Witness::Bereft(Arc::clone(wreck)),
            );
            // The other states would show the same.
            self.floors.part(UNIT, None).required = tried;
            return Ok(());
        }
        match tried {
            0 => self.voice.say(
                "roles/caches",
                Status::Skipped,
                "no state that passes holds a derived cache, so none was taken away",
            ),
            _ => self.voice.say(
                "roles/caches",
                Status::Pass,
                format!("the derived caches can vanish: tried on {}", counted(tried, "state")),
            ),
        }
        Ok(())
    }
}
