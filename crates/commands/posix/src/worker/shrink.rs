//! Shrinks a defect to the fewest steps that still reproduce it.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use brownout_base::{RemovalOrder, RetestResult, ddmin};

use super::PosixWorker;
use crate::call::{FD_SLOTS, FdSlot, FsCall};
use crate::defect::CaseDefect;
use crate::mismatch::ResultField;
use crate::protocol::{FileRetentionPolicy, TestSandboxConfig, WorkItemResult, WorkerTestUnit};
use crate::session::{CaseStep, FileInspectionSchedule};

/// The time limit for shrinking one defect. The shortest result so far is then used.
const SHRINK_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_STEPS_TO_SEARCH: usize = 20;

impl PosixWorker {
    /// Replays `steps`, and returns the defects that they produce.
    fn replay(
        &mut self,
        env: &TestSandboxConfig,
        steps: Vec<CaseStep>,
        mode: FileInspectionSchedule,
    ) -> Vec<CaseDefect> {
        let mut result = WorkItemResult::default();
        self.run_once(
            env,
            &WorkerTestUnit::Replay(steps),
            mode,
            FileRetentionPolicy::default(),
            &mut result,
        );
        result.defects
    }

    fn reproduce(
        &mut self,
        env: &TestSandboxConfig,
        defect: &CaseDefect,
        steps: Vec<CaseStep>,
    ) -> Option<CaseDefect> {
        self.replay(env, steps, FileInspectionSchedule::Never)
            .into_iter()
            .find(|new| new.is_similar(defect))
    }

    /// Removes every step that is not needed to reproduce the defect. The wrong call stays last.
    fn minimise(
        &mut self,
        env: &TestSandboxConfig,
        mut best: CaseDefect,
        deadline: Instant,
    ) -> CaseDefect {
        let leading = |defect: &CaseDefect| defect.steps[..defect.steps.len() - 1].to_vec();
        // Work backwards, because a step can be removed only after the steps that depend on it.
        let Ok(_) =
            ddmin::<_, Infallible>(leading(&best), RemovalOrder::LastToFirst, |mut steps| {
                if Instant::now() > deadline {
                    return Ok(RetestResult::Stop);
                }
                steps.extend(best.last_step().cloned());
                match self.reproduce(env, &best, steps) {
                    Some(shorter) if shorter.steps.len() < best.steps.len() => best = shorter,
                    _ => return Ok(RetestResult::NotReproduced),
                }
                Ok(RetestResult::StillFails(leading(&best)))
            });
        best
    }

    /// Finds the earliest step after which the data is wrong, by evicting the page cache after each
    /// step. The cache can hide wrong data until a later call happens to drop it.
    fn find_earlier_corruption(
        &mut self,
        env: &TestSandboxConfig,
        defect: &CaseDefect,
    ) -> Option<CaseDefect> {
        let is_wrong_data = |defect: &CaseDefect| defect.mismatch.field == ResultField::Data;
        let culprit = defect.culprit_index()?;
        if !is_wrong_data(defect) || culprit > MAX_STEPS_TO_SEARCH {
            return None;
        }
        let evict = |slot| CaseStep {
            call: FsCall::Evict(FdSlot(slot)),
            is_observation: false,
            errno: None,
        };
        (1..=culprit).find_map(|len| {
            let steps = defect.steps[..len].iter().cloned().chain((0..FD_SLOTS).map(evict));
            self.replay(env, steps.collect(), FileInspectionSchedule::AtEnd)
                .into_iter()
                .find(is_wrong_data)
        })
    }

    pub(super) fn shrink(&mut self, env: &TestSandboxConfig, defect: CaseDefect) -> WorkItemResult {
        let deadline = Instant::now() + SHRINK_TIMEOUT;
        let reproduced = self
            .reproduce(env, &defect, defect.unobserved_steps())
            .or_else(|| self.reproduce(env, &defect, defect.steps.clone()));
        let mut defects = Vec::new();
        if let Some(reproduced) = reproduced {
            let mut minimal = self.minimise(env, reproduced, deadline);
            if let Some(earlier) = self.find_earlier_corruption(env, &minimal) {
                minimal = self.minimise(env, earlier, deadline);
            }
            defects.push(minimal);
        }
        WorkItemResult {
            defects,
            health_error: self.check_health(env),
            ..WorkItemResult::default()
        }
    }
}
