//! Shrinks a defect to the fewest steps that still reproduce it.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use brownout_base::{RemovalOrder, RetestResult, ddmin};

use super::run_item::ItemRunner;
use crate::call::{FD_SLOTS, FdSlot, FsCall};
use crate::defect::CaseDefect;
use crate::mismatch::ResultField;
use crate::protocol::{WorkItemResult, WorkerTestUnit};
use crate::session::{CaseStep, FileInspectionSchedule};

/// The time limit for shrinking one defect. The shortest result so far is then used.
const SHRINK_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_STEPS_TO_SEARCH: usize = 20;

impl ItemRunner<'_> {
    /// Replays `steps`, and returns the defects that they produce.
    fn replay(&mut self, steps: Vec<CaseStep>, mode: FileInspectionSchedule) -> Vec<CaseDefect> {
        self.run_once(&WorkerTestUnit::Replay(steps), mode);
        std::mem::take(&mut self.result).defects
    }

    fn reproduce(&mut self, defect: &CaseDefect, steps: Vec<CaseStep>) -> Option<CaseDefect> {
        let found = self.replay(steps, FileInspectionSchedule::Never);
        found.into_iter().find(|new| new.is_similar(defect))
    }

    /// Removes every step that is not needed to reproduce the defect. The wrong call stays last.
    fn minimise(&mut self, mut best: CaseDefect, deadline: Instant) -> CaseDefect {
        let leading = |defect: &CaseDefect| defect.steps[..defect.steps.len() - 1].to_vec();
        // Work backwards, because a step can be removed only after the steps that depend on it.
        let Ok(_) =
            ddmin::<_, Infallible>(leading(&best), RemovalOrder::LastToFirst, |mut steps| {
                if Instant::now() > deadline {
                    return Ok(RetestResult::Stop);
                }
                steps.extend(best.last_step().cloned());
                match self.reproduce(&best, steps) {
                    Some(shorter) if shorter.steps.len() < best.steps.len() => best = shorter,
                    _ => return Ok(RetestResult::NotReproduced),
                }
                Ok(RetestResult::StillFails(leading(&best)))
            });
        best
    }

    /// Finds the earliest step after which the data is wrong, by evicting the page cache after each
    /// step. The cache can hide wrong data until a later call happens to drop it.
    fn find_earlier_corruption(&mut self, defect: &CaseDefect) -> Option<CaseDefect> {
        let is_wrong_data = |defect: &CaseDefect| defect.mismatch.field == ResultField::Data;
        let culprit = defect.culprit_index()?;
        if !is_wrong_data(defect) || culprit > MAX_STEPS_TO_SEARCH {
            return None;
        }
        let evict = |call| CaseStep { call, is_observation: false, errno: None };
        let evictions = (0..FD_SLOTS).map(|slot| evict(FsCall::Evict(FdSlot(slot))));
        (1..=culprit).find_map(|len| {
            let steps = defect.steps[..len].iter().cloned().chain(evictions.clone());
            let found = self.replay(steps.collect(), FileInspectionSchedule::AtEnd);
            found.into_iter().find(is_wrong_data)
        })
    }

    pub(super) fn shrink(mut self, defect: CaseDefect) -> WorkItemResult {
        let deadline = Instant::now() + SHRINK_TIMEOUT;
        let reproduced = self.reproduce(&defect, defect.unobserved_steps());
        if let Some(found) = reproduced.or_else(|| self.reproduce(&defect, defect.steps.clone())) {
            let mut minimal = self.minimise(found, deadline);
            if let Some(earlier) = self.find_earlier_corruption(&minimal) {
                minimal = self.minimise(earlier, deadline);
            }
            self.result.defects.push(minimal);
        }
        self.finish()
    }
}
