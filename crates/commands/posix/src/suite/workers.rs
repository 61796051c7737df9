//! Runs a batch of cases on a pool of worker processes.

use brownout_block::kernel::begin_case;

use super::SuiteRunner;
use super::plan::PlannedCase;
use crate::Error;
use crate::protocol::{FileRetentionPolicy, PosixRequest, WorkItemResult};
use crate::session::CaseStop;
use crate::worker_handle::{WorkerHandle, run_until_disrupted};

/// A worker's result for one case, with what the main process has learned about it since.
pub(super) struct CaseAttempt {
    pub(super) case: PlannedCase,
    pub(super) result: WorkItemResult,
    /// The id of the pool's worker that ran the case, and that holds the model of its files.
    pub(super) worker: Option<u64>,
    /// Whether the case's files were verified again after a remount.
    pub(super) is_rechecked: bool,
    pub(super) ran_in_parallel: bool,
    /// Whether the failure did not recur when the case ran again alone.
    pub(super) is_intermittent: bool,
    /// The id of another case that stopped the filesystem while this case was running.
    pub(super) disrupted_by: Option<String>,
    /// Extra notes for the report, if this case stopped the filesystem.
    pub(super) notes: Vec<(&'static str, String)>,
}

impl CaseAttempt {
    pub(super) fn new(case: &PlannedCase, result: WorkItemResult) -> Self {
        Self {
            case: case.clone(),
            result,
            worker: None,
            is_rechecked: false,
            ran_in_parallel: false,
            is_intermittent: false,
            disrupted_by: None,
            notes: Vec::new(),
        }
    }
}

impl SuiteRunner<'_> {
    /// Runs `batch` on `width` workers, and returns the attempts at its first cases. Once the
    /// filesystem or a worker has failed, no further case starts.
    pub(super) fn run_on_workers(
        &mut self,
        batch: &[PlannedCase],
        width: usize,
        keep: FileRetentionPolicy,
    ) -> Result<Vec<CaseAttempt>, Error> {
        let width = width.min(batch.len());
        let (env, progress) = (&self.fs.env, &self.reporter.progress);
        let run_case = |worker: &mut WorkerHandle, case: &PlannedCase| {
            let result = if begin_case(&case.id) {
                worker.run(PosixRequest::Run(env.clone(), case.item.clone(), keep))?
            } else {
                WorkItemResult::stopped(CaseStop::KernelCrashed)
            };
            progress.advance();
            let attempt = CaseAttempt::new(case, result);
            Ok(CaseAttempt { worker: Some(worker.id), ran_in_parallel: width > 1, ..attempt })
        };
        let workers = self.fs.workspace.pool(width);
        let attempts =
            run_until_disrupted(workers, batch, run_case, |done| done.result.is_disrupted())?;
        begin_case("");
        Ok(attempts)
    }
}
