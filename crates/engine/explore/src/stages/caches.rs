//! Verifies that the program still recovers when files with the role `derived-cache` are removed.

use std::sync::Arc;

use brownout_base::{Check, Status, abbreviated_list, pluralize};

use super::{Explorer, FloorUnit, SearchEffect};
use crate::findings::describe_history;
use crate::{CrashState, Error, FindingReport, RecoveryOutcome, Reproducer, Result};

/// The maximum number of crash states that are checked again without their caches.
pub(super) const MAX_CACHE_STATES: usize = 16;
const UNIT: FloorUnit = FloorUnit::StatesWithoutCaches;

impl Explorer<'_> {
    /// Removes the derived caches from some accepted states. Each must still pass, with the same
    /// outcome.
    pub(super) fn check_without_caches(&mut self, frontier: &[Arc<CrashState>]) -> Result<()> {
        let stripped: Vec<_> = (frontier.iter())
            .filter(|state| !state.execution.has_lying_sync())
            .filter(|state| !state.outcome.as_ref().is_some_and(RecoveryOutcome::is_refusal))
            .map(|state| (state, state.without_caches()))
            .filter(|(_, (_, removed))| !removed.is_empty())
            .take(MAX_CACHE_STATES)
            .collect();
        let total = stripped.len() as u64;
        self.floor.part(UNIT).required = total;
        for (state, (input, removed)) in stripped {
            let mut check_once = || -> Result<_> {
                let result = self.checker.check_once(&input)?;
                Ok(result.strict_rejection_against(state.outcome.as_ref()))
            };
            let first = match check_once() {
                Err(Error::OutOfTime) => return Ok(()),
                result => result?,
            };
            let is_flaky = first.is_some() && matches!(check_once(), Ok(None));
            let floor = self.floor.part(UNIT);
            floor.tried += 1;
            let Some(rejection) = first else { continue };
            if is_flaky {
                self.checker.counts.flakes.push(rejection);
                continue;
            }
            // The remaining states would only repeat this finding.
            floor.required = floor.tried;
            let message = format!(
                "a derived cache is not rebuilt: a state that passed fails without {}",
                abbreviated_list(removed)
            );
            let check = Check::new("roles/cache-needed", Status::Fail, message)
                .note("state", describe_history(state).join("\n"));
            let fix = "rebuild the file from the source of truth when it is missing, or give it \
                       another role";
            let check = rejection.truncated().annotate(check).note("fix", fix);
            let reproducer = Reproducer::CachesRemoved(Arc::clone(state));
            self.report_finding(
                FindingReport::new(check, rejection, reproducer),
                SearchEffect::Ends,
            );
            return Ok(());
        }
        if total == 0 {
            let message =
                "no passing state contains a derived cache, so removing caches was not tested";
            self.reporter.simple_check("roles/caches", Status::Skipped, message);
        } else {
            let states = pluralize(total, "state");
            let message = format!("the derived caches can be removed safely: tried on {states}");
            self.reporter.simple_check("roles/caches", Status::Pass, message);
        }
        Ok(())
    }
}
