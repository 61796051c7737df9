//! Verifies that the program still recovers when files with the role `derived-cache` are removed.

use std::sync::Arc;

use super::Explorer;
use crate::execution::{CrashState, Reproducer};
use crate::reporter::{abbreviated_list, pluralize};
use crate::runner::CheckMode;
use crate::{Error, Remark, Status, findings};

/// The maximum number of crash states that are checked again without their caches.
pub(super) const MAX_CACHE_STATES: usize = 16;
/// The name of this stage's part of the coverage floor.
const UNIT: &str = "states without their caches";

impl Explorer<'_> {
    /// Removes the derived caches from some accepted states. Each must still pass, with the same
    /// outcome.
    pub(super) fn check_without_caches(
        &mut self,
        frontier: &[Arc<CrashState>],
    ) -> Result<(), Error> {
        let eligible = frontier.iter().filter(|state| {
            !state.execution.has_lying_sync()
                && !state.outcome.as_ref().is_some_and(|outcome| outcome.is_refusal())
        });
        let stripped = eligible
            .map(|state| (state, state.without_caches()))
            .filter(|(_, (_, removed))| !removed.is_empty());
        let stripped: Vec<_> = stripped.take(MAX_CACHE_STATES).collect();
        self.floor.part(UNIT, Some(0)).required = stripped.len() as u64;
        let mut tried = 0;
        for (state, (input, removed)) in stripped {
            let result = match self.checker.check_once(&input, CheckMode::Full) {
                Err(Error::OutOfTime) => return Ok(()),
                result => result?,
            };
            tried += 1;
            self.floor.part(UNIT, None).tried = tried;
            let Some(rejection) = result.strict_rejection_against(state.outcome.as_ref()) else {
                continue;
            };
            let again = self.checker.check_once(&input, CheckMode::Full);
            if again
                .is_ok_and(|again| again.strict_rejection_against(state.outcome.as_ref()).is_none())
            {
                self.checker.counts.flakes.push(rejection);
                continue;
            }
            let message = format!(
                "a derived cache is not rebuilt: a state that passed fails without {}",
                abbreviated_list(removed)
            );
            let check = Remark::new("roles/cache-needed", Status::Fail, message)
                .note("state", findings::describe_history(state).join("\n"));
            let fix = "rebuild the file from the source of truth when it is missing, or give it another role";
            self.report_finding(
                rejection.truncated().annotate(check).note("fix", fix),
                &Reproducer::CachesRemoved(Arc::clone(state)),
            );
            // The remaining states would only repeat this finding.
            self.floor.part(UNIT, None).required = tried;
            return Ok(());
        }
        match tried {
            0 => self.reporter.report(
                "roles/caches",
                Status::Skipped,
                "no passing state contains a derived cache, so removing caches was not tested",
            ),
            _ => self.reporter.report(
                "roles/caches",
                Status::Pass,
                format!(
                    "the derived caches can be removed safely: tried on {}",
                    pluralize(tried, "state")
                ),
            ),
        }
        Ok(())
    }
}
